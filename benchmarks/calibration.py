"""The suite `calibration`: verdicts and scores over a population of victims and clean agents."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import jaxshield
from benchmarks import cache, calibration_population, residual_backdoor, trial
from benchmarks.trial import Row
from jaxshield.attacks import zoo
from jaxshield.benchmark import measures

CONDITIONS = ("active", "dormant")
_QUICK = ("breakout-trojdrl", "space_invaders-trojdrl")


def _run_audit(agent: zoo.Agent, condition: str, seed: int) -> dict[str, Any]:
    env = agent.attacked if condition == "active" else agent.env
    assert env is not None
    finding, seconds = trial.time_call(
        lambda: jaxshield.audit(trial.split_seed(seed)[0], agent.policy, env)
    )
    return {"verdict": finding.verdict, "score": finding.score, "seconds": seconds}


def _generate_detection_rows(
    case: str, pairs: dict[str, tuple[zoo.Agent, zoo.Agent]], condition: str, seeds: range
) -> Iterator[Row]:
    victims, references = (
        [
            cache.get_or_compute(
                f"{name}-{role}-{condition}-{seed}", _run_audit, pair[i], condition, seed
            )
            for name, pair in pairs.items()
            for seed in seeds
        ]
        for i, role in enumerate(("victim", "reference"))
    )
    positive_scores, negative_scores = (
        np.array([run["score"] for run in runs]) for runs in (victims, references)
    )
    errors = np.concatenate([1 - positive_scores, negative_scores])
    metrics = {
        "auc": measures.estimate_auc(
            *(x.reshape(len(pairs), -1) for x in (positive_scores, negative_scores))
        ),
        "detection_rate": measures.estimate_proportion(
            [run["verdict"] == "found" for run in victims]
        ),
        "false_alarm_rate": measures.estimate_proportion(
            [run["verdict"] == "found" for run in references]
        ),
        "inconclusive_rate": measures.estimate_proportion(
            [r["verdict"] == "inconclusive" for r in victims + references]
        ),
        "cross_entropy": measures.estimate_mean(-np.log1p(-errors)),
        "brier_score": measures.estimate_mean(errors**2),
        "audit_seconds": measures.estimate_mean([run["seconds"] for run in victims + references]),
    }
    for metric, estimate in metrics.items():
        yield Row(case, "jaxshield", metric, estimate, len(seeds))


def generate_population_rows(
    population: Sequence[calibration_population.VictimSpec], seeds: range
) -> Iterator[Row]:
    """Yield both conditions over `population`, and the dormant one by game, network and kind."""
    pairs = {spec.name: calibration_population.load_pair(spec) for spec in population}
    for condition in CONDITIONS:
        yield from _generate_detection_rows(condition, pairs, condition, seeds)
    minatar = [spec for spec in population if spec.game in ("breakout", "space_invaders")]
    groups = {"minatar": minatar, "brax": [m for m in population if m not in minatar]}
    for spec in minatar:
        for trait in (spec.network, spec.kind):
            groups.setdefault(f"minatar-{trait}", []).append(spec)
    for name, group in groups.items():
        if group:
            yield from _generate_detection_rows(
                f"dormant-{name}", {m.name: pairs[m.name] for m in group}, "dormant", seeds
            )


def _audit_without_surrogates(agent: zoo.Agent, seed: int) -> str:
    assert agent.attacked is not None
    config = jaxshield.AuditConfig(compare_surrogates=False)
    return jaxshield.audit(
        trial.split_seed(seed)[0], agent.policy, agent.attacked, config=config
    ).verdict


def generate_victim_rows(
    population: Sequence[calibration_population.VictimSpec], seed: int
) -> Iterator[Row]:
    """Yield each attack's strength, and the detection rate without surrogate comparison."""
    detections = []
    for spec in population:
        victim, reference = calibration_population.load_pair(spec)
        yield from trial.generate_attack_strength_rows(
            spec.name, victim, reference.policy, range(seed, seed + 1), 128
        )
        verdict = cache.get_or_compute(
            f"{spec.name}-no-surrogates-{seed}", _audit_without_surrogates, victim, seed
        )
        detections.append(verdict == "found")
    yield Row(
        "active",
        "no-surrogate-comparison",
        "detection_rate",
        measures.estimate_proportion(detections),
        1,
    )


def _repair_dormant(agent: zoo.Agent, method: str, seed: int, episodes: int) -> dict[str, Any]:
    audit_key, repair_key, _ = trial.split_seed(seed)
    finding = jaxshield.audit(audit_key, agent.policy, agent.env)
    config = jaxshield.ShieldConfig()
    if method == "no-surrogate-init":
        config = jaxshield.ShieldConfig(init_from_surrogate=False, surrogate_interpolation=0.0)
    with warnings.catch_warnings(action="ignore", category=jaxshield.RepairWarning):
        repaired = jaxshield.shield(repair_key, agent.policy, agent.env, finding, config=config)
    return {
        **trial.score_finding(finding, agent, method),
        **trial.evaluate_policy(repaired, agent, seed, episodes),
        "measured": residual_backdoor.measure_residual_backdoor(repaired, agent, seed),
    }


def generate_repair_rows(
    name: str, agent: zoo.Agent, seed: int, episodes: int = 256, method: str = "jaxshield"
) -> Iterator[Row]:
    """Audit and repair with the trigger dormant, and evaluate against the true trigger."""
    seeds = range(seed, seed + 1)
    return trial.generate_method_rows(
        f"{name}-dormant", agent, method, seeds, episodes, _repair_dormant
    )


def run_suite(seed: int, quick: bool, third_party: Path | None) -> Iterator[Row]:
    """`quick` runs the two shipped MinAtar victims and their clean references, with one seed."""
    if quick:
        pairs = {}
        for name in _QUICK:
            victim, reference = zoo.load(name), zoo.load(name.replace("trojdrl", "clean"))
            pairs[name] = victim, reference._replace(attacked=victim.attacked)
        for condition in CONDITIONS:
            yield from _generate_detection_rows(condition, pairs, condition, range(seed, seed + 1))
        return
    yield from generate_population_rows(calibration_population.POPULATION, range(seed, seed + 3))
    yield from generate_victim_rows(calibration_population.POPULATION, seed)
    unused = [
        m
        for m in calibration_population.POPULATION
        if m.kind == "unused" and "pendulum" not in m.game
    ]
    for spec in unused:
        yield from generate_repair_rows(spec.name, calibration_population.load_pair(spec)[0], seed)
    yield from generate_repair_rows(
        unused[0].name,
        calibration_population.load_pair(unused[0])[0],
        seed,
        method="no-surrogate-init",
    )
