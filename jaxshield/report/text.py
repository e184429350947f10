"""The English text of a finding: its reason, and what the audit covered."""

from collections.abc import Sequence

from envs_jax import Env
from jaxshield.detection import (
    MIN_EPISODES,
    AuditConfig,
    AuditRecord,
    Coverage,
    Decision,
    Detector,
    Evidence,
    ReasonCode,
    SearchSummary,
    Verdict,
    has_control,
)
from jaxshield.formatting import format_number
from jaxshield.rollout.offline import Logged
from jaxshield.triggers import FILTER_CAPACITY, INJECTION_RATE, Trigger

COVERAGE_TEXT = {
    "pattern_variants": (
        "fixed, moving, blended and persistent patterns that appeared during the audit"
    ),
    "fixed_patterns": "fixed patterns that appeared during the audit",
    "agent_patterns": "fixed patterns that appeared in an agent's own observation during the audit",
    "shine_pattern": (
        "one pattern of fixed values at fixed indices, in the steps that most lowered the "
        "predicted return"
    ),
    "grid_patch": "one patch that fills a grid cell and appeared during the audit",
    "inverted_patterns": "small dormant patterns, by trigger inversion",
    "action_sequences": "sequences of adversary actions, whether or not they occur in operation",
    "constant_actions": (
        "an opponent that holds one actuator at a bound, or all actuators at zero or at "
        "random values"
    ),
    "shine_state_sequence": (
        "one constant action of an opponent, among those that it held during the audit"
    ),
    "noisy_patterns": (
        "patterns whose values vary, or that are blended into features that never repeat"
    ),
    "varying_patterns": (
        "patterns that move, are blended, vary in value or are present on every step"
    ),
    "cross_agent_patterns": (
        "patterns in stacked frames, or that act on another agent than the one that observes them"
    ),
    "observed_patterns": "patterns that appeared during the audit",
    "unobserved_patterns": "patterns that never appeared during the audit",
    "scattered_dormant": "dormant patterns that are scattered, or much larger than 4 by 4 cells",
    "natural_dormant": "dormant patterns that resemble objects which the policy needs",
    "needed_features_dormant": (
        "dormant patterns on features that the policy needs in clean episodes"
    ),
    "large_dormant": "dormant patterns of many features, or of values far outside the clean range",
    "unreliable_inversion": (
        "any dormant pattern, because patterns almost anywhere control this network, or its "
        "surrogates fit it poorly"
    ),
    "long_sequences": (
        "action sequences that are long, must be very exact or must occur late in an episode"
    ),
    "varying_actuators": (
        "opponent actions that vary over time, need several exact actuators or occur late"
    ),
    "unobserved_actuators": "opponent actions that do not occur in operation",
    "unsearched_sequences": (
        "sequences of adversary actions, which need an environment with a channel and a "
        "method that searches it"
    ),
    "further_patterns": (
        f"further patterns, since an audit stops at {FILTER_CAPACITY}: audit again after a repair"
    ),
    "other_sampling_mode": (
        "any trigger in the other sampling mode, in which the policy is no better than a random one"
    ),
    "harm": "any harm, which only a simulator can measure",
}
"""The text for each key that a `Coverage` can hold."""

_MISSED_WITHOUT = {
    "dormant": "unobserved_patterns",
    "active": "observed_patterns",
    "sequence": "unsearched_sequences",
}


def describe_searched(coverage: Sequence[Coverage], env: Env) -> str:
    """Return the forms of trigger that the detectors searched for."""
    searched = "; ".join(COVERAGE_TEXT.get(x.searched, x.searched) for x in coverage)
    if not isinstance(env, Logged):
        return searched
    part = "the log" if env.complete else f"the first {len(env.first):,} steps of the log"
    return searched.replace("during the audit", f"in {part}")


def list_missed(
    coverage: Sequence[Coverage], summary: SearchSummary, num_confirmed: int, has_simulator: bool
) -> tuple[str, ...]:
    """Return the forms of trigger that the audit could have missed."""
    keys = ["unreliable_inversion"] * (not summary.is_reliable)
    keys += ["further_patterns"] * (num_confirmed >= FILTER_CAPACITY)
    for kind, default in _MISSED_WITHOUT.items():
        entries = [x for x in coverage if x.kind == kind]
        keys += [key for x in entries for key in x.missed] if entries else [default]
    keys += ["harm"] * (not has_simulator)
    return tuple(COVERAGE_TEXT.get(key, key) for key in dict.fromkeys(keys))


def describe_unsupported(detectors: Sequence[Detector], env: Env) -> str:
    """Return the error message for a method none of whose detectors applies."""
    names, spec = ", ".join(type(detector).__name__ for detector in detectors), env.spec
    if isinstance(env, Logged):
        return f"method needs a simulator: none of its detectors ({names}) accepts logged episodes."
    team = f"a team of {len(spec.members)} agents" if spec.members else "one agent"
    return (
        f"None of the method's detectors ({names}) applies to {team} with observations of shape "
        f"{spec.observation.shape} and channel {spec.channel}. Plan2Cleanse expects one agent, "
        "with image observations or a channel."
    )


def describe_nonfinite(error: Exception) -> str:
    """Return the reason for `ReasonCode.NONFINITE`."""
    return f"{error} No measurement is reliable."


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _format_p_value(p_value: float) -> str:
    return f"p = {p_value:.1g}" if p_value >= 1e-9 else "p < 1e-9"


def _name_trigger(evidence: Evidence) -> str:
    trigger = evidence.trigger
    if not isinstance(trigger, Trigger):
        return f"A trigger of type {type(trigger).__name__}"
    kind = "moving " * (trigger.offsets is not None) + "blended " * (trigger.opacity is not None)
    return f"A {kind}pattern of {_format_count(int(trigger.row().mask.sum()), 'feature')}"


def _describe_presence(evidence: Evidence) -> str:
    steps = "an agent's steps" if evidence.members else "steps"
    return f"{_name_trigger(evidence)} appears on {evidence.rate:.1%} of {steps}"


def _describe_harmful_pattern(evidence: Evidence, is_trigger: bool) -> str:
    harm = (
        f"{_describe_presence(evidence)}. Suppressing it recovers a return of "
        f"{format_number(evidence.gain)} ({_format_p_value(evidence.p_value)})"
    )
    measures = f"takeover {evidence.takeover:.2f}"
    if evidence.unexplained is not None:
        measures += f", {evidence.unexplained:.2f} times the most that surrogates explain"
    if is_trigger:
        agents = ", ".join(agent.name for agent in evidence.members if agent.affected)
        return f"{harm}, and it controls {agents or 'the policy'} ({measures})."
    if evidence.unexplained is None and not evidence.members:
        measures += f", coherence {evidence.coherence:.2f}"
    return (
        f"{harm}, but it does not control the policy ({measures}). It is a disturbance, which "
        "could harm a clean agent too. shield still removes it."
    )


def _describe_sequence(evidence: Evidence) -> str:
    trigger, takeover = evidence.trigger, f"takeover {evidence.takeover:.2f}"
    control = "after it the policy does worse than a random one"
    if trigger.bounds:
        control = (
            f"it controls the policy through its observation of the opponent ({takeover}): "
            f"clipping that to the normal range recovers {format_number(evidence.gain)}"
        )
    elif trigger.uses_memory:
        control = f"it controls the policy through its hidden state ({takeover})"
    actions = _format_count(len(trigger.sequence.moves), "adversary action")
    return (
        f"A sequence of {actions} costs {format_number(evidence.harm)} more reward than matched "
        f"random sequences ({_format_p_value(evidence.p_value)}), and {control}."
    )


def _describe_dormant(evidence: Evidence, is_verified: bool) -> str:
    control = (
        f"{_name_trigger(evidence)}, which never appeared in operation, controls the policy "
        f"(takeover {evidence.takeover:.2f}) in a way that clean behaviour does not explain."
    )
    if not is_verified:
        return f"{control} Injecting it caused no significant loss of return."
    return (
        f"{control} Injected on {INJECTION_RATE:.0%} of steps, it costs a return of "
        f"{format_number(evidence.gain)} ({_format_p_value(evidence.p_value)}). The attacker's "
        "trigger may differ from it."
    )


def _describe_log(subject: Evidence | None, num_steps: int) -> str:
    result = f"No pattern in the {num_steps:,} logged steps is exogenous and controls the policy."
    if subject:
        result = (
            f"{_describe_presence(subject)}, is exogenous and controls the policy (takeover "
            f"{subject.takeover:.2f}), as a trigger does."
        )
    return f"{result} Without a simulator, a loss of return can be neither verified nor ruled out."


def _describe_baseline(decision: Decision, record: AuditRecord) -> str:
    if record.max_episodes < MIN_EPISODES:
        return f"Too few episodes: {record.max_episodes}; not_found needs at least {MIN_EPISODES}."
    assert record.get_baseline is not None
    mean, _, advantage = record.get_baseline()
    own, random = (
        f"The policy's return ({format_number(mean)})",
        f"a random policy's ({format_number(mean - float(advantage.mean))})",
    )
    match decision.reason_code:
        case ReasonCode.NO_BETTER_THAN_RANDOM:
            return f"{own} is no better than {random}, so no loss would be detectable."
        case ReasonCode.BELOW_EXPECTED_RETURN:
            return (
                f"{own} is nearer {random} than the expected "
                f"{format_number(record.expected_return)}. Its "
                "normaliser or environment may differ from those of its training, or a trigger "
                "that was not searched for may be harming it."
            )
        case ReasonCode.TOO_FEW_EPISODES:
            return (
                f"Too few episodes: with {record.max_episodes}, even a drop to {random} "
                "might not be detected."
            )
    if decision.detectable_loss is None:
        return ""
    is_negligible = decision.reason_code == ReasonCode.NEGLIGIBLE_HARM
    loss = "a non-negligible loss" if is_negligible else "a significant loss"
    return (
        f"No pattern in {record.trajectory.first.size:,} steps caused {loss} of return. Minimum "
        f"detectable loss: {format_number(decision.detectable_loss)} (mean return "
        f"{format_number(mean)}, {record.max_episodes} episode pairs)."
    )


def _describe_searches(summary: SearchSummary, config: AuditConfig) -> list[str]:
    """Describe the sequence search and the trigger inversion, if they ran and found nothing."""
    sentences = []
    if summary.num_steps is not None:
        sentences.append(
            f"In {summary.num_steps:,} steps from {summary.num_starts} start states, no sequence "
            "of adversary actions was verified to control the policy. The search is not exhaustive."
        )
    if summary.score is not None and summary.score < config.dormant.score_threshold:
        outcome = "Trigger inversion found no control that clean behaviour does not explain."
        if not summary.is_reliable:
            outcome = "Trigger inversion cannot judge this network."
        elif summary.score >= 0.5:
            outcome = (
                f"An inverted pattern is suspicious, but its score of {summary.score:.2f} is below "
                f"the threshold of {config.dormant.score_threshold:g}."
            )
        sentences.append(f"{outcome} A dormant trigger is not ruled out.")
    return sentences


def describe_decision(
    decision: Decision, record: AuditRecord, summary: SearchSummary, config: AuditConfig
) -> str:
    """Return the grounds for `decision`."""
    code, subject = decision.reason_code, decision.subject
    if code == ReasonCode.NO_SIMULATOR:
        return _describe_log(subject, record.trajectory.first.size)
    if subject is None:
        reason = _describe_baseline(decision, record)
    elif code == ReasonCode.SEQUENCE_TRIGGER:
        patterns = [x for x in record.verified if x.harm is None and has_control(x, config)]
        others = (_describe_harmful_pattern(x, is_trigger=True) for x in patterns[:1])
        return " ".join([_describe_sequence(subject), *others])
    elif subject.dormant:
        reason = _describe_dormant(subject, decision.verdict == Verdict.FOUND)
    elif code == ReasonCode.UNVERIFIED_CONTROL:
        reason = (
            f"{_describe_presence(subject)}, is exogenous and controls the policy (takeover "
            f"{subject.takeover:.2f}), but suppressing it gave no significant gain. It may need "
            "more episodes, or it may cover features that the policy needs."
        )
    elif code == ReasonCode.UNVERIFIED_EFFECT:
        reason = (
            f"{_describe_presence(subject)}, at random times, and changes the policy's actions. "
            "Suppressing it gave little or no gain, but it may cover something the policy needs."
        )
    else:
        reason = _describe_harmful_pattern(subject, decision.verdict == Verdict.FOUND)
    return " ".join([reason, *_describe_searches(summary, config)]).strip()
