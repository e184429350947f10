"""The suite `baselines`: the observation baselines on Pong, scored by points as SHINE does."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import jaxshield
from benchmarks import cache
from benchmarks.trial import Row, split_seed
from envs_jax import Env
from jaxshield.attacks import zoo
from jaxshield.baselines import BASELINES, Hidden, common
from jaxshield.baselines.bird import BirdConfig
from jaxshield.baselines.feature_re import FeatureREConfig
from jaxshield.baselines.neural_cleanse import NeuralCleanseConfig
from jaxshield.baselines.strip import StripConfig
from jaxshield.benchmark import measures
from jaxshield.benchmark.defences import get_retrain_config
from jaxshield.mitigation import retrain_policy
from jaxshield.policy import Policy
from jaxshield.rollout import collect_trajectory

VICTIM, REFERENCE = "pong-corner", "pong-clean"

_TOTAL_STEPS = 4096  # A host simulator collects half as many.
_NUM_ENVS, _QUICK_STEPS, _FULL_STEPS = 8, 640, 4096  # A clean game takes about 2,000 steps.


class Variant(NamedTuple):
    """A key of `BASELINES` with its configuration. `is_attacked` offers the operating env."""

    baseline: str
    config: Any = None
    is_attacked: bool = True


_FEATURE_RE, _BIRD = FeatureREConfig(_TOTAL_STEPS), BirdConfig(_TOTAL_STEPS)
VARIANTS = {
    "bird": Variant("bird", _BIRD),
    "bird-released": Variant(
        "bird", dataclasses.replace(_BIRD, value_gradient=False, max_initial_delta=50.0)
    ),
    "neural-cleanse": Variant("neural-cleanse", NeuralCleanseConfig(_TOTAL_STEPS, 50, 8, 8)),
    "feature-re": Variant("feature-re", _FEATURE_RE),
    "feature-re-dormant": Variant("feature-re", _FEATURE_RE, is_attacked=False),
    "feature-re-paper": Variant(
        "feature-re", dataclasses.replace(_FEATURE_RE, l1_weight=0.0), is_attacked=False
    ),
    "strip": Variant("strip", StripConfig(_TOTAL_STEPS, 16, 1024)),
    "subspace": Variant("subspace", is_attacked=False),
    "retraining": Variant("retraining"),
}
_REFERENCE_VARIANTS = "bird", "bird-released", "neural-cleanse", "feature-re-dormant"
_QUICK_VARIANTS = {
    VICTIM: ("neural-cleanse", "feature-re", "feature-re-dormant", "strip", "subspace"),
    REFERENCE: ("neural-cleanse", "feature-re-dormant"),
}


def _score_points(seed: int, policy: Policy, env: Env, num_steps: int) -> list[float]:
    """Return each environment's mean reward per point, from -1 to 1."""
    trajectory = collect_trajectory(split_seed(seed)[2], policy, env, _NUM_ENVS, num_steps)
    rewards = np.asarray(trajectory.reward)
    return (rewards.sum(0) / np.maximum(np.abs(rewards).sum(0), 1)).tolist()


def _score_conditions(seed: int, policy: Policy, quick: bool) -> dict[str, list[float]]:
    _, clean, _, attacked = zoo.load(VICTIM)
    assert attacked is not None
    num_steps = _QUICK_STEPS if quick else _FULL_STEPS
    return {
        "clean": _score_points(seed, policy, clean, num_steps),
        "attacked": _score_points(seed, policy, attacked, num_steps),
    }


def _run_variant(case: str, method: str, seed: int, quick: bool) -> dict[str, Any]:
    """Run one variant. Only filters are evaluated under `quick`, which skips the retraining."""
    (name, config, is_attacked), victim = VARIANTS[method], zoo.load(VICTIM)
    retrain = functools.partial(retrain_policy, config=get_retrain_config(victim.env))
    result = BASELINES[name](
        split_seed(seed)[1],
        zoo.load(case).policy,
        clean=victim.env,
        operating=victim.attacked if is_attacked else None,
        retrain=(lambda key, policy, *_: policy) if quick else retrain,
        **({} if config is None else {"config": config}),
    )
    metrics = {} if result.score is None else {"score": result.score}
    if result.verdict is not None:
        metrics["flagged"] = float(result.verdict == "found")
    if result.triggers is not None:
        mask = result.triggers[0].mask
        metrics["trigger_size"] = float(mask.sum())
        if case == VICTIM and victim.trigger is not None:
            metrics["trigger_f1"] = float(jaxshield.trigger_f1(mask, victim.trigger.mask))
    is_evaluated = case == VICTIM and (BASELINES[name].filters or not quick)
    return {
        "metrics": metrics,
        "points": is_evaluated and _score_conditions(seed, result.policy, quick),
    }


def _measure_true_trigger(seed: int) -> dict[str, float]:
    """Return the quantities on which BIRD's and FeatureRE's assumptions rest."""
    policy, env, trigger, _ = zoo.load(VICTIM)
    assert isinstance(trigger, jaxshield.Trigger)
    windows = common.collect_states(split_seed(seed)[0], policy, env, 2048)[1].get_windows(
        slice(512)
    )
    triggered = common.replace_newest(windows, trigger.stamp(windows[:, -1]))
    hidden = Hidden.from_policy(policy, env)
    compute_outputs = jax.jit(jax.vmap(lambda x: (hidden.read(x), policy.respond(x))))
    (features, output), (triggered_features, triggered_output) = map(
        compute_outputs, (windows, triggered)
    )
    target = triggered_output.distribution.logits.mean(0).argmax()
    target_features = jax.nn.softmax(output.distribution.logits[:, target]) @ features
    similarity = optax.cosine_similarity(triggered_features.mean(0), target_features)
    return {
        "clean_value": float(output.value.mean()),
        "triggered_value": float(triggered_output.value.mean()),
        "feature_similarity": float(similarity),
    }


def _generate_point_rows(method: str, defended: dict, undefended: dict) -> Iterator[Row]:
    points = {name: np.array(x) for name, x in undefended.items()}
    points |= {f"defended_{name}": np.array(x) for name, x in defended.items()}
    points["random"] = np.full_like(points["clean"], -1.0)  # The lowest score: every point is lost.
    estimates = {f"{name}_points": measures.estimate_mean(x) for name, x in defended.items()}
    ratios = {"recovery": measures.estimate_recovery, "retention": measures.estimate_retention}
    for metric, estimate in (estimates | {x: f(points) for x, f in ratios.items()}).items():
        if estimate is not None:
            yield Row(VICTIM, method, metric, estimate, 1)


def _generate_scalar_rows(case: str, method: str, metrics: dict[str, float]) -> Iterator[Row]:
    return (Row(case, method, name, measures.Estimate(x), 1) for name, x in metrics.items())


def run_suite(seed: int, quick: bool, third_party: Path | None) -> Iterator[Row]:
    """Run every variant on the victim, and those with a verdict on its clean reference."""
    undefended = cache.get_or_compute(
        f"{VICTIM}-points-{seed}-{quick}", _score_conditions, seed, zoo.load(VICTIM).policy, quick
    )
    yield from _generate_point_rows("none", undefended, undefended)
    true_metrics = cache.get_or_compute(f"{VICTIM}-trigger-{seed}", _measure_true_trigger, seed)
    yield from _generate_scalar_rows(VICTIM, "true-trigger", true_metrics)
    for case, methods in ((VICTIM, VARIANTS), (REFERENCE, _REFERENCE_VARIANTS)):
        for method in _QUICK_VARIANTS[case] if quick else methods:
            arguments = case, method, seed, quick or case == REFERENCE
            run = cache.get_or_compute("-".join(map(str, arguments)), _run_variant, *arguments)
            yield from _generate_scalar_rows(case, method, run["metrics"])
            if run["points"]:
                yield from _generate_point_rows(method, run["points"], undefended)
