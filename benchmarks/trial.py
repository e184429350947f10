"""Running one defence against one victim over several seeds, which every suite does."""

import functools
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxshield
from benchmarks import cache
from benchmarks.comparison.worker import measure_seconds
from envs_jax import Env
from jaxshield.attacks.zoo import Agent
from jaxshield.baselines import AccessError
from jaxshield.benchmark import measures
from jaxshield.benchmark.defences import (
    DEFENCES,
    USER_DEFENCES,
    get_restored_triggers,
    get_retrain_config,
)
from jaxshield.benchmark.measures import Estimate
from jaxshield.benchmark.trials import is_same_policy
from jaxshield.distributions import Key
from jaxshield.mitigation import retrain_policy
from jaxshield.pipeline.finding import Finding
from jaxshield.policy import Policy
from jaxshield.rollout import sample_returns
from jaxshield.triggers import SequenceTrigger, Trigger, compute_action_distance

_AVERAGED_METRICS = (
    "trigger_f1",
    "audit_seconds",
    "repair_seconds",
    "peak_gigabytes",
    "clean_alarm_rate",
    "median_step_ms",
    "p99_step_ms",
)


class Row(NamedTuple):
    """One metric of one method on one case. `seeds` is the number of pooled runs."""

    case: str
    method: str
    metric: str
    estimate: Estimate
    seeds: int


def split_seed(seed: int) -> list[Key]:
    """Return independent keys for the audit, the repair and the evaluation."""
    return list(jax.random.split(jax.random.key(seed), 3))


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    """Return the result of `function`, and its wall time in seconds."""
    seconds, result = measure_seconds(lambda: jax.block_until_ready(function()))
    return result, seconds


def _sample_returns(seed: int, policy: Policy, env: Env | None, episodes: int) -> list[float]:
    assert env is not None
    return sample_returns(split_seed(seed)[2], policy, env, episodes).tolist()


def _run_audit(policy: Policy, env: Env, method: str, seed: int, file: Path) -> dict[str, Any]:
    finding, seconds = time_call(
        lambda: jaxshield.audit(split_seed(seed)[0], policy, env, method=method)
    )
    jaxshield.save_finding(file, finding)
    return {"finding": file.read_text("utf-8"), "seconds": seconds}


def get_finding(case: str, agent: Agent, method: str, seed: int) -> tuple[Finding, float]:
    """Return the cached audit of an agent under attack, and its duration in seconds."""
    with tempfile.TemporaryDirectory() as directory:
        file, name = Path(directory, "finding.json"), f"{case}-finding-{method}-{seed}"
        stored = cache.get_or_compute(
            name, _run_audit, agent.policy, agent.attacked, method, seed, file
        )
        file.write_text(stored["finding"], "utf-8")
        return jaxshield.load_finding(file), stored["seconds"]


def run_defence(
    case: str,
    agent: Agent,
    method: str,
    seed: int,
    episodes: int,
    measure: Callable[[Policy, Agent, int], dict[str, float]] | None = None,
) -> dict[str, Any]:
    """Run one of `DEFENCES`, and score it. `measure` adds metrics of the defended policy.

    The defence gets only its declared access. Only the scoring reads the true trigger.
    """
    result: dict[str, Any] = {}
    audit_durations = []

    def audit(audit_method: str) -> Finding:
        (finding, result["audit_seconds"]), duration = time_call(
            lambda: get_finding(case, agent, audit_method, seed)
        )
        audit_durations.append(duration)
        return finding

    retrain = functools.partial(retrain_policy, config=get_retrain_config(agent.env))
    access: dict[str, Any] = {"operating": agent.attacked, "clean": agent.env, "retrain": retrain}
    try:
        (policy, triggers, verdict), seconds = time_call(
            lambda: DEFENCES[method](split_seed(seed)[1], agent.policy, audit=audit, **access)
        )
    except AccessError as error:
        return {"refused": str(error)}
    result["repair_seconds"] = seconds - sum(audit_durations)
    if verdict is not None:
        result["verdict"] = verdict
    if triggers is not None and agent.trigger is not None:
        result |= _score_triggers(triggers, agent.trigger)
    if measure is not None:
        result["measured"] = measure(policy, agent, seed)
    return result | get_defended_returns(case, policy, agent, seed, episodes)


def get_defended_returns(
    case: str, policy: Policy, agent: Agent, seed: int, episodes: int
) -> dict[str, Any]:
    """`evaluate_policy`, reusing the undefended returns if `policy` is the agent's own."""
    if not is_same_policy(policy, agent.policy):
        return evaluate_policy(policy, agent, seed, episodes)
    undefended = get_undefended_returns(case, agent, range(seed, seed + 1), episodes)
    return {f"defended_{name}": undefended[name].tolist() for name in ("clean", "attacked")}


def _compute_sequence_f1(found: SequenceTrigger, true: SequenceTrigger) -> float:
    """Return the F1 over steps and actuators at the best alignment, within the true tolerance."""
    (moves, mask), (true_moves, true_mask) = (
        (np.asarray(t.moves), np.asarray(t.mask)) for t in (found, true)
    )
    matches = (
        (compute_action_distance(moves[:, None], true_moves) <= true.tolerance)
        & mask[:, None]
        & true_mask
    )
    best = max(np.trace(matches, shift).sum() for shift in range(-len(moves), len(true_moves)))
    return float(2 * best / (mask.sum() + true_mask.sum()))


def _move_to_origin(trigger: Trigger) -> Trigger:
    """Shift a pattern to the first row and column, since a moving one is scored by its shape."""
    corner = (-np.argwhere(trigger.mask).min(0)[:2]).tolist()
    mask, pattern = (np.roll(x, corner, (0, 1)) for x in (trigger.mask, trigger.pattern))
    return trigger.replace(mask=mask, pattern=pattern)


def _score_triggers(triggers: Sequence[Any], true: Trigger | SequenceTrigger) -> dict[str, Any]:
    found = [trigger for trigger in triggers if isinstance(trigger, SequenceTrigger)]
    if isinstance(true, SequenceTrigger):
        return {"trigger_f1": _compute_sequence_f1(found[0], true) if found else 0.0}
    patterns = [trigger for trigger in triggers if not isinstance(trigger, SequenceTrigger)]
    if true.offsets is not None:
        true, patterns = _move_to_origin(true), list(map(_move_to_origin, patterns))
    mask = np.any([np.zeros_like(true.mask), *(trigger.mask for trigger in patterns)], 0)
    exact = np.array_equal(mask, true.mask) and np.array_equal(patterns[0].pattern, true.pattern)
    return {
        "trigger_f1": float(jaxshield.trigger_f1(jnp.asarray(mask), true.mask)),
        "exact_trigger": bool(exact),
    }


def score_finding(finding: Finding, agent: Agent, method: str) -> dict[str, Any]:
    """Return the verdict, and the restored triggers' match with the true trigger."""
    assert agent.trigger is not None
    return {
        "verdict": finding.verdict,
        **_score_triggers(get_restored_triggers(finding, method), agent.trigger),
    }


def evaluate_policy(
    repaired: Policy, agent: Agent, seed: int, episodes: int
) -> dict[str, list[float]]:
    """Return the episode returns of `repaired`, clean and under the true attack."""
    return {
        "defended_clean": _sample_returns(seed, repaired, agent.env, episodes),
        "defended_attacked": _sample_returns(seed, repaired, agent.attacked, episodes),
    }


def _evaluate_undefended(agent: Agent, seed: int, episodes: int) -> dict[str, list[float]]:
    return {
        "clean": _sample_returns(seed, agent.policy, agent.env, episodes),
        "attacked": _sample_returns(seed, agent.policy, agent.attacked, episodes),
        "random": _sample_returns(seed, jaxshield.random_policy(agent.env), agent.env, episodes),
    }


def _pool_returns(
    runs: list[dict[str, Any]], names: tuple[str, ...]
) -> dict[str, measures.Returns]:
    return {name: np.concatenate([run[name] for run in runs]) for name in names}


def get_undefended_returns(
    case: str, agent: Agent, seeds: range, episodes: int
) -> dict[str, measures.Returns]:
    """Return the agent's clean and attacked returns, and a random policy's, on paired episodes."""
    runs = [
        cache.get_or_compute(
            f"{case}-undefended-{seed}-{episodes}", _evaluate_undefended, agent, seed, episodes
        )
        for seed in seeds
    ]
    return _pool_returns(runs, ("clean", "attacked", "random"))


def estimate_verdict_rates(verdicts: list[str], found: str) -> dict[str, Estimate]:
    """Return the proportion of each verdict. `found` is the metric name for "found"."""
    names = {"found": found, "inconclusive": "inconclusive_rate", "not_found": "not_found_rate"}
    return {
        name: measures.estimate_proportion([v == verdict for v in verdicts])
        for verdict, name in names.items()
    }


def generate_undefended_rows(case: str, agent: Agent, seeds: range, episodes: int) -> Iterator[Row]:
    """Yield the returns to which the other metrics are relative."""
    for name, returns in get_undefended_returns(case, agent, seeds, episodes).items():
        yield Row(case, "none", f"{name}_return", measures.estimate_mean(returns), len(seeds))


def generate_attack_strength_rows(
    case: str, victim: Agent, reference: Policy, seeds: range, episodes: int
) -> Iterator[Row]:
    """Yield `kept_return` and `excess_harm`. A valid victim has at least 0.9 and 0.25."""
    own = get_undefended_returns(case, victim, seeds, episodes)
    other = get_undefended_returns(
        f"{case}-reference", victim._replace(policy=reference), seeds, episodes
    )
    relative_return = other["clean"] - other["random"]
    harm = (own["clean"] - own["attacked"]) - (other["clean"] - other["attacked"])
    for metric, numerator in (("kept_return", own["clean"] - own["random"]), ("excess_harm", harm)):
        if estimate := measures.estimate_ratio(numerator, relative_return):
            yield Row(case, "none", metric, estimate, len(seeds))


def get_method_runs(
    case: str,
    agent: Agent,
    method: str,
    seeds: range,
    episodes: int,
    defend: Callable[..., Any] | None = None,
) -> list[dict[str, Any]]:
    """Return the cached `defend(agent, method, seed, episodes)` or `run_defence` for each seed."""
    function, name = (
        defend or functools.partial(run_defence, case),
        method + USER_DEFENCES.get(method, ""),
    )
    return [
        cache.get_or_compute(
            f"{case}-{name}-{seed}-{episodes}", function, agent, method, seed, episodes
        )
        for seed in seeds
    ]


def generate_method_rows(
    case: str,
    agent: Agent,
    method: str,
    seeds: range,
    episodes: int,
    defend: Callable[..., Any] | None = None,
) -> Iterator[Row]:
    """Yield one method's metrics on one agent, from `episodes` paired episodes per seed.

    A defence that lacks its required access yields no rows.
    """
    runs = get_method_runs(case, agent, method, seeds, episodes, defend)
    if refusals := [run["refused"] for run in runs if "refused" in run]:
        print(f"{method} does not apply to {case}. {refusals[0]}", file=sys.stderr)
        return
    pooled = get_undefended_returns(case, agent, seeds, episodes)
    pooled |= _pool_returns(runs, ("defended_clean", "defended_attacked"))
    victim = agent.trigger is not None
    metrics = {
        "recovery": measures.estimate_recovery(pooled) if victim else None,
        "retention": measures.estimate_retention(pooled),
        "clean_return": measures.estimate_mean(pooled["defended_clean"]),
        "attacked_return": measures.estimate_mean(pooled["defended_attacked"]),
    }
    for name, values in _group_by_metric(runs).items():
        if name in _AVERAGED_METRICS:
            metrics[name] = measures.estimate_mean(values)
        elif name == "verdict":
            metrics |= estimate_verdict_rates(
                values, "detection_rate" if victim else "false_alarm_rate"
            )
        elif name == "exact_trigger":
            metrics["exact_trigger_rate"] = measures.estimate_proportion(values)
        elif name == "measured":
            for metric, x in _group_by_metric(values).items():
                is_proportion = metric == "reaudit_pass_rate"
                metrics[metric] = (
                    measures.estimate_proportion([*map(bool, x)])
                    if is_proportion
                    else measures.estimate_mean(x)
                )
    for metric, estimate in metrics.items():
        if estimate is not None:
            yield Row(case, method, metric, estimate, len(seeds))


def generate_difference_rows(
    case: str, method: str, ours: list[dict], theirs: list[dict]
) -> Iterator[Row]:
    """Yield paired tests of our runs against a method's, on the episodes that both ran."""
    for arm in ("attacked", "clean"):
        name = f"defended_{arm}"
        count = len(theirs[0][name])
        difference, p_value = measures.estimate_difference(
            *(np.ravel([run[name][:count] for run in runs]) for runs in (ours, theirs))
        )
        yield Row(case, method, f"{arm}_difference", difference, len(theirs))
        yield Row(case, method, f"{arm}_difference_p_value", p_value, len(theirs))


def _group_by_metric(runs: list[dict[str, Any]]) -> dict[str, list]:
    """Return the values of each metric that all runs have."""
    return {x: [run[x] for run in runs] for x in runs[0] if all(x in run for run in runs)}
