"""`guard`: defend a policy at run time, without changing its weights."""

import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from envs_jax import Box, Env
from envs_jax.base import can_branch
from jaxshield import mitigation
from jaxshield.detection.finding import AuditResult, Verdict
from jaxshield.distributions import Key
from jaxshield.mitigation import Guard, GuardCarry, GuardConfig, GuardWarning, ReplanConfig
from jaxshield.pipeline.methods import Method, get_method
from jaxshield.policy import Policy
from jaxshield.rollout import MAX_EPISODE_STEPS, record_trajectory
from jaxshield.search import MAX_SEQUENCES, SearchTreeSnapshot
from jaxshield.triggers import (
    ActionTrigger,
    AdversaryActionDecoder,
    SequenceMatcher,
    Trigger,
    TriggerProtocol,
    create_empty_filter,
    create_filter,
    create_matcher,
    fit_action_decoder,
    with_filter,
)


def guard(
    policy: Policy,
    env: Env,
    finding: AuditResult,
    *,
    method: str | Method = "jaxshield",
    planning: ReplanConfig | None = None,
) -> Policy:
    """Return a `Guard`: `policy` behind wrappers that suppress the triggers in `finding`.

    The guard filters each pattern from the input, rolls the carry back after each sequence, clips
    an opponent's features to their normal bounds, and calls `suppress` of any other trigger. At a
    pattern or a sequence it also replans, if the simulator can be branched. It only queries the
    policy. A `GuardWarning` reports what it cannot cover. With no trigger, it returns `policy`.

    Args:
        policy: The policy that was audited.
        env: Its environment, in which the guard runs short rollouts from a fixed seed.
        finding: The result of `audit`.
        method: "jaxshield"; "filter", which never replans; "plan2cleanse", which only replans,
            after a sequence or at a restored patch, even an unconfirmed one; or a `Method`.
        planning: The search, instead of the method's own. Without it, "jaxshield" does not replan
            for a team or on an emulator.

    Example:
        >>> guarded = guard(policy, env, audit(key, policy, env))
        >>> evaluate(key, guarded, env).mean
    """
    config = get_method(method, requires="guard").guard
    assert config is not None
    mitigation.check_finding(policy, env, finding, "guard")
    if isinstance(policy, Guard):
        raise ValueError("policy is already a Guard; expected the original policy.")
    triggers = _select_triggers(finding, env, config)
    if not any(triggers):
        if finding.verdict != Verdict.NOT_FOUND:
            _warn(f"The policy is unguarded: finding has no verified trigger. {finding.reason}")
        return policy
    if any(evidence.dormant for evidence in finding.confirmed):
        _warn("The attacker's trigger may differ from this inverted one, and pass. Use shield.")

    inner, env, patterns = mitigation.adapt_to_finding(finding, policy, env, triggers.patterns)
    inner, triggers = inner.replace(greedy=policy.greedy), triggers._replace(patterns=patterns)
    decoder = None
    if triggers.rolled_back or triggers.tree or (triggers.replanned and not env.spec.opponent):
        decoder = _fit_decoder(inner, env, finding)
    inner, planning, summary = _compose_wrappers(inner, env, triggers, decoder, config, planning)
    if triggers.replanned and not planning:
        _warn(f"A sequence is unguarded, because only replanning undoes it. {summary}")
    elif config.build_planning and not can_branch(env):
        _warn(f"env cannot be branched (env.spec.pure is False), so no step replans. {summary}")

    shapes = jax.eval_shape(inner.initial_carry, env.spec.observation)
    zeros = np.False_, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    carry = GuardCarry(*jax.device_put(zeros))
    fields = {"summary": summary, "planning": planning, "stacking": finding.stacking}
    return Guard.wrap(inner, differentiable=False, **fields).replace(carry=carry)


class _Triggers(NamedTuple):
    """A finding's triggers, grouped by the wrapper that handles them."""

    patterns: list[Trigger]
    custom: list[TriggerProtocol]
    clipped: list[ActionTrigger]
    rolled_back: list[ActionTrigger]
    replanned: list[ActionTrigger]
    tree: SearchTreeSnapshot | None


def _select_triggers(finding: AuditResult, env: Env, config: GuardConfig) -> _Triggers:
    evidence, tree = finding.confirmed, finding.tree if config.matches_search_tree else None
    sequences, is_branchable = [] if tree else finding.sequences, can_branch(env)
    if config.accepts_unconfirmed and is_branchable and not (evidence or sequences or tree):
        tree = finding.tree
        evidence = () if tree else finding.unconfirmed[:1]
    if tree:
        mitigation.check_adversary_actions(tree.moves, env)
    _check_bounds([x.action_trigger for x in sequences if x.envelope], env)
    suppresses = config.suppresses or not is_branchable
    suppressed = [x for x in sequences if suppresses and not x.needs_replanning]
    return _Triggers(
        [x.trigger for x in evidence if isinstance(x.trigger, Trigger)],
        [x.trigger for x in finding.confirmed if not isinstance(x.trigger, Trigger)],
        [x.action_trigger for x in suppressed if x.envelope],
        [x.action_trigger for x in suppressed if not x.envelope],
        [x.action_trigger for x in sequences if x.needs_replanning or not suppresses],
        tree,
    )


def _compose_wrappers(
    policy: Policy,
    env: Env,
    triggers: _Triggers,
    decoder: AdversaryActionDecoder | None,
    config: GuardConfig,
    planning: ReplanConfig | None,
) -> tuple[Policy, ReplanConfig | None, str]:
    """Return the wrapped policy, the search that it runs, and its summary."""
    key, (patterns, custom, clipped, rolled_back, replanned, tree) = jax.random.key(0), triggers
    inner = mitigation.suppress_sequences(key, policy, env, clipped)
    for trigger in custom:
        inner = trigger.suppress(inner)

    search, build_planning = None, config.build_planning
    is_cheap = env.spec.pure and not env.spec.members
    replans = can_branch(env) and (planning or config.always_replans or is_cheap)
    if build_planning and replans and (patterns or rolled_back or replanned or tree):
        search = planning or build_planning(env, None)
        mitigation.check_planning_memory(inner, env, search)

    trigger_filter, num_steps = create_empty_filter(env), 16_384 if env.spec.pure else 512
    if patterns:
        attacked = record_trajectory(key, with_filter(inner, trigger_filter), env, num_steps)
        trigger_filter = create_filter(attacked, patterns)
    filtered = with_filter(inner, trigger_filter)
    if search and build_planning and config.suppresses and not (planning or replanned):
        search = build_planning(env, record_trajectory(key, filtered, env, num_steps))
    if filters := patterns and (config.suppresses or not replans):
        inner = filtered
    inner = mitigation.suppress_sequences(key, inner, env, rolled_back, decoder)

    inner = mitigation.AlarmPolicy.wrap(
        inner,
        patterns=trigger_filter if patterns else None,
        matcher=_build_matcher(key, policy, env, triggers, decoder),
        alarm_steps=np.int32(_get_alarm_steps(policy, env, triggers)),
    )
    if search:
        clones = search.clones_policy and env.spec.opponent and isinstance(env.spec.action, Box)
        clone = mitigation.fit_rollout_policy(key, policy, env) if clones else None
        fields = {"config": search, "rollout_policy": clone, "batchable": False}
        inner = mitigation.ReplanningPolicy.wrap(inner, **fields)

    actions = {
        "filters patterns from the input": filters,
        "applies a custom trigger's suppression": custom,
        "clips the opponent's features": clipped,
        "rolls the policy's carry back after a sequence": rolled_back,
        "replans at an alarm": search,
    }
    text = " and ".join(name for name, is_used in actions.items() if is_used)
    return inner, search, f"The guard {text or 'only sets its alarm'}."


def _build_matcher(
    key: Key, policy: Policy, env: Env, triggers: _Triggers, decoder: AdversaryActionDecoder | None
) -> SequenceMatcher | mitigation.DangerStateMatcher | None:
    if decoder and triggers.tree:
        return mitigation.TreeMatcher(decoder, jax.device_put(triggers.tree))
    if decoder and triggers.replanned and not env.spec.opponent:
        return create_matcher(triggers.replanned, decoder)
    sequences = [x.sequence for x in triggers.replanned]
    return mitigation.fit_danger_states(key, policy, env, sequences) if sequences else None


def _get_alarm_steps(policy: Policy, env: Env, triggers: _Triggers) -> int:
    """A trigger leaves a frame stack. A recurrent carry, or the game's state, may keep it."""
    if triggers.tree:
        return 1
    is_observed = env.spec.opponent or all(x.uses_memory for x in triggers.replanned)
    return policy.window if is_observed and policy.carry is None else MAX_EPISODE_STEPS


def _check_bounds(triggers: list[ActionTrigger], env: Env) -> None:
    if (count := len(triggers)) > MAX_SEQUENCES:  # Each one doubles the cost of a step.
        raise ValueError(f"finding has {count} envelopes; expected at most {MAX_SEQUENCES}.")
    features = {index for x in triggers if x.bounds for index in x.bounds.features.tolist()}
    if unknown := sorted(features - set(env.spec.opponent or ())):
        raise ValueError(
            f"finding clips features {unknown}; expected only features in env.spec.opponent, "
            f"which is {env.spec.opponent}."
        )


def _fit_decoder(policy: Policy, env: Env, finding: AuditResult) -> AdversaryActionDecoder:
    decoder = fit_action_decoder(jax.random.key(0), policy, env)
    if not all(decoder.can_decode(x.trigger) for x in finding.sequences if not x.envelope):
        _warn(
            "The guard will miss attacks, because the adversary's actions cannot be decoded from "
            f"the observations (mean error up to {np.max(decoder.error):.2g})."
        )
    return decoder


def _warn(message: str) -> None:
    warnings.warn(message, GuardWarning, skip_file_prefixes=(str(Path(__file__).parent),))
