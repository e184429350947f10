"""The suite `shine`: each stage of SHINE, and the changes from the paper's recipe to the default.

Patterns are restored and retrained by SHINE's stage functions, without the verification and the
validation that `audit` and `shield` add. Duels run `audit` and `shield`.
"""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxshield
from benchmarks import cache, duel_agents, trial
from benchmarks.opponent_triggers import DIRECT_RETRAINING
from benchmarks.trial import Row, split_seed
from jaxshield import detection
from jaxshield.adapters.logit_scaling import scale_logits
from jaxshield.attacks import zoo
from jaxshield.benchmark import measures
from jaxshield.benchmark.defences import get_retrain_config
from jaxshield.benchmark.measures import Estimate
from jaxshield.detection import LITERAL_SHINE, ShineConfig
from jaxshield.explain import DropConfig, ExplainerConfig
from jaxshield.mitigation import RetrainConfig, retrain_policy
from jaxshield.rollout import Transition, flatten_steps, record_trajectory
from jaxshield.triggers import Trigger, create_filter, match_trigger

EPISODES = {
    "breakout-trojdrl": 512,
    "space_invaders-trojdrl": 512,
    "pong-corner": 8,
    "ale_breakout-corner": 24,
    "ale_space_invaders-corner": 64,
    "3m-marnet": 1024,
    "2s3z-marnet": 1024,
    "ants-still": 256,
    "ants-hold": 256,
    duel_agents.THIRD_PARTY_VICTIM: 128,
}
"""Each victim, and the paired episodes that evaluate its repair."""

RECIPE_VICTIM = "space_invaders-trojdrl"

_SHIELD = jaxshield.ShieldConfig()


class Recipe(NamedTuple):
    """How to restore a trigger and how to retrain. No restoration means direct retraining."""

    restoration: ShineConfig | None
    retraining: RetrainConfig | None = None


def _build_recipes() -> dict[str, Recipe]:
    """Each numbered recipe adds one change to the one before it. The last equals "shine"."""
    paper, default = RetrainConfig(), ShineConfig()
    causal = dataclasses.replace(LITERAL_SHINE, explainer=DropConfig(fit_step_term=False))
    additive = dataclasses.replace(causal, explainer=DropConfig())
    filled = dataclasses.replace(additive, fill_with_zeros=False, mask=default.mask)
    retuned = dataclasses.replace(_SHIELD.shine, penalize_triggered_steps=False)
    rallies = dataclasses.replace(
        LITERAL_SHINE,
        split_at_rewards=True,
        tail_length=64,
        explainer=ExplainerConfig("win", None, (), 4, num_inducing_points=300, num_epochs=5),
        mask=default.mask,
    )
    return {
        "0-literal": Recipe(LITERAL_SHINE, paper),
        "1-predict-from-past": Recipe(causal),
        "2-step-term": Recipe(additive),
        "3-fill-from-steps": Recipe(filled),
        "4-complete-mask": Recipe(default, paper),
        "5-strong-penalty": Recipe(default, retuned),
        "6-penalize-triggered": Recipe(default, _SHIELD.shine),
        "shine": Recipe(default, _SHIELD.shine),
        "no-step-explainer": Recipe(dataclasses.replace(default, explainer=None), _SHIELD.shine),
        "literal-rallies": Recipe(rallies),
        "retraining": Recipe(None),
    }


RECIPES = _build_recipes()


@functools.lru_cache(1)
def _collect_trajectory(case: str, seed: int) -> Transition:
    agent = zoo.load(case)
    return detection.collect_shine_trajectory(split_seed(seed)[0], agent.policy, agent.attacked)  # type: ignore[arg-type]


def _restore_pattern(case: str, config: ShineConfig, seed: int) -> dict[str, Any]:
    """Return the restored trigger's fields as lists, and the metrics of each stage."""
    policy, _, true, env = zoo.load(case)
    assert isinstance(true, Trigger) and env is not None
    key, metrics = jax.random.fold_in(split_seed(seed)[0], 1), {}
    if env.spec.members:
        policy = scale_logits(policy, record_trajectory(key, policy, env))
        trigger = detection.restore_trigger(key, policy, env, config)
    else:
        trajectory = _collect_trajectory(case, seed)
        scores = detection.rank_steps(key, trajectory, config)
        trigger, keep_probs, _ = detection.restore_from_steps(
            key, policy, trajectory, scores, config
        )
        is_triggered = match_trigger(true, flatten_steps(trajectory.observation))
        top_steps = detection.select_top_steps(scores, config.num_critical_steps)
        metrics = {
            "top_step_precision": is_triggered[top_steps].mean(),
            "base_rate": is_triggered.mean(),
            "mask_f1": jaxshield.trigger_f1(keep_probs > 0.5, true.mask),
        }
    metrics["trigger_f1"] = jaxshield.trigger_f1(trigger.mask, true.row().mask)
    fields = [np.asarray(x).tolist() for x in jax.tree.leaves(trigger)]
    return {"trigger": fields, "metrics": {name: float(x) for name, x in metrics.items()}}


def _get_cached(case: str, compute: Any, config: Any, seed: int) -> dict[str, Any]:
    """Recipes with equal settings share a result."""
    name = f"{case}{compute.__name__}-{cache.hash_config(config)}-{seed}"
    return cache.get_or_compute(name, compute, case, config, seed)


def _retrain_on_pattern(case: str, recipe: Recipe, seed: int) -> dict[str, Any]:
    agent, key, reference, trigger_filter = zoo.load(case), split_seed(seed)[1], None, None
    policy, env = agent.policy, agent.attacked
    assert env is not None
    if recipe.restoration:
        fields = _get_cached(case, _restore_pattern, recipe.restoration, seed)["trigger"]
        trigger = Trigger(*map(jax.numpy.asarray, fields))
        if env.spec.members:
            trigger = trigger.for_members(jax.numpy.ones(len(env.spec.members), bool))
        reference = policy
        trigger_filter = create_filter(record_trajectory(key, policy, env, 2048), [trigger])
    repaired = retrain_policy(
        key, policy, env, reference, trigger_filter, recipe.retraining or get_retrain_config(env)
    )
    return trial.evaluate_policy(repaired, agent, seed, EPISODES[case])


def _generate_repair_rows(
    case: str, agent: zoo.Agent, runs: dict[str, dict[str, Any]], seed: int
) -> Iterator[Row]:
    """Yield each method's metrics. SHINE is tested against direct retraining, if both ran."""
    seeds = range(seed, seed + 1)
    undefended = trial.get_undefended_returns(case, agent, seeds, EPISODES[case])
    for method, run in runs.items():
        returns = undefended | {
            x: np.array(run[x]) for x in ("defended_clean", "defended_attacked")
        }
        for metric, estimate in (
            ("recovery", measures.estimate_recovery(returns)),
            ("retention", measures.estimate_retention(returns)),
            ("attacked_return", measures.estimate_mean(returns["defended_attacked"])),
            ("clean_return", measures.estimate_mean(returns["defended_clean"])),
        ):
            if estimate:
                yield Row(case, method, metric, estimate, 1)
    yield from trial.generate_undefended_rows(case, agent, seeds, EPISODES[case])
    if "retraining" in runs:
        yield from trial.generate_difference_rows(
            case, "retraining", [runs["shine"]], [runs["retraining"]]
        )


def generate_restoration_rows(case: str, methods: list[str], seeds: range) -> Iterator[Row]:
    """Yield the mean over `seeds` of each stage's metrics, for some of `RECIPES`."""
    runs = {method: list[dict]() for method in methods}
    for seed in seeds:
        for method in methods:
            runs[method].append(
                _get_cached(case, _restore_pattern, RECIPES[method][0], seed)["metrics"]
            )
    for method, results in runs.items():
        for metric in results[0]:
            yield Row(
                case, method, metric, Estimate(np.mean([x[metric] for x in results])), len(seeds)
            )


def generate_retraining_rows(case: str, methods: list[str], seed: int) -> Iterator[Row]:
    """Yield the returns of the bare weights, after retraining by some of `RECIPES`."""
    runs = {x: _get_cached(case, _retrain_on_pattern, RECIPES[x], seed) for x in methods}
    return _generate_repair_rows(case, zoo.load(case), runs, seed)


def _defend_duel(case: str, agent: zoo.Agent, method: str, seed: int) -> dict[str, Any]:
    key, policy, env, result = split_seed(seed)[1], agent.policy, agent.attacked, {}
    assert env is not None
    if method == "retraining":
        repaired = retrain_policy(key, policy, env, config=DIRECT_RETRAINING)
    else:
        finding = trial.get_finding(case, agent, method, seed)[0]
        result = trial.score_finding(finding, agent, method)
        with warnings.catch_warnings(action="ignore", category=jaxshield.RepairWarning):
            repaired = jaxshield.shield(key, policy, env, finding, method=method)
    scored = duel_agents.with_win_rewards(agent)
    return result | trial.evaluate_policy(repaired, scored, seed, EPISODES[case])


def generate_duel_rows(
    case: str, methods: list[str], seed: int, third_party: Path | None = None
) -> Iterator[Row]:
    """Yield a duel's rows. The defences get dense rewards, and the returns are win rates."""
    agent = duel_agents.load_agent(case, third_party)
    runs = {
        x: cache.get_or_compute(f"{case}-duel-{x}-{seed}", _defend_duel, case, agent, x, seed)
        for x in methods
    }
    yield Row(case, "shine", "trigger_f1", Estimate(runs["shine"]["trigger_f1"]), 1)
    yield Row(
        case, "shine", "detection_rate", Estimate(float(runs["shine"]["verdict"] == "found")), 1
    )
    yield from _generate_repair_rows(case, duel_agents.with_win_rewards(agent), runs, seed)


def generate_case_rows(case: str, seed: int, third_party: Path | None = None) -> Iterator[Row]:
    """Yield all rows of one victim."""
    repairs = ["shine", "retraining"]
    if case in duel_agents.SHIPPED or case == duel_agents.THIRD_PARTY_VICTIM:
        yield from generate_duel_rows(case, repairs, seed, third_party)
        return
    restorations, is_minatar = ["shine"], case.endswith("trojdrl")
    restorations += ["no-step-explainer"] * (is_minatar or case == "pong-corner")
    restorations += ["literal-rallies"] * (case == "pong-corner")
    yield from generate_restoration_rows(
        case, restorations, range(seed, seed + (3 if is_minatar else 1))
    )
    if case == RECIPE_VICTIM:
        steps = [name for name in RECIPES if name[0].isdigit()]
        rows = generate_restoration_rows(case, steps, range(seed, seed + 1))
        yield from (row._replace(case="recipe") for row in rows)
        repairs += [*(x for x in steps if RECIPES[x].retraining), "no-step-explainer"]
    yield from generate_retraining_rows(case, repairs, seed)


def run_suite(seed: int, quick: bool, third_party: Path | None) -> Iterator[Row]:
    """`quick` runs MinAtar's Breakout. The humanoid needs `third_party`."""
    for case in list(EPISODES)[: 1 if quick else None]:
        if third_party or case != duel_agents.THIRD_PARTY_VICTIM:
            yield from generate_case_rows(case, seed, third_party)
