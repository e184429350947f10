"""The suite `speed`: each stage against the fastest available alternative."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import cache
from benchmarks.comparison import runner, tree_model
from benchmarks.comparison.ours.oran import NUM_ENVS
from benchmarks.comparison.runner import Comparison
from benchmarks.trial import Row, time_call
from envs_jax import ORAN
from jaxshield.benchmark.measures import Estimate

_STEPS_PER_UPDATE = 4096
_FULL_ONLY = "ppo-64-agents", "explainer-images", "oran-13x30", "breakout-trojdrl"


def _compare_ppo(
    our_worker: str, peer_worker: str, peer: str, updates: int, tolerance: float, **rest: Any
) -> Comparison:
    steps = updates * _STEPS_PER_UPDATE
    return Comparison(
        f"ours.training:{our_worker}", peer_worker, peer, {"steps": steps}, tolerance, steps, **rest
    )


def _compare_mcts(simulations: int, num_repetitions: int) -> Comparison:
    workers = "ours.trees:time_search", "peers.trees:time_search", "mctx"
    return Comparison(
        *workers,
        {"simulations": simulations},
        0,
        tree_model.NUM_TREES * simulations,
        num_repetitions,
    )


def _compare_oran(stations: Any, users: int) -> Comparison:
    workers = "ours.oran:time_rollout", "peers.oran:time_rollout", "mobile-env"
    return Comparison(*workers, {"stations": stations, "users": users}, 0.01, 100, batch=NUM_ENVS)


def _compare_explainer(shape: list[int], steps: int, num_repetitions: int) -> Comparison:
    workers = "ours.explainers:time_explainer", "peers.explainer:time_explainer", "gpytorch"
    return Comparison(*workers, {"shape": shape, "steps": steps}, 0.05, steps, num_repetitions)


def _compare_mask(shape: list[int], steps: int) -> Comparison:
    workers = "ours.explainers:time_mask", "peers.masks:time_mask", "pytorch"
    return Comparison(
        *workers, {"shape": shape, "steps": steps}, 0.1, steps, 5 if len(shape) == 1 else 3
    )


def _compare_pipeline(victim: str) -> Comparison:
    workers = "ours.pipeline:time_pipeline", "ours.pipeline:shine", "shine"
    variants = {name: f"ours.pipeline:{name}" for name in ("brief", "finetuned", "guard")}
    return Comparison(*workers, {"victim": victim}, None, outcome="recovery", variants=variants)


COMPARISONS = {
    "ppo-conv": _compare_ppo(
        "time_convolutional", "ours.training:time_lax_conv", "lax.conv", 4, 0.15
    ),
    "ppo-to-return": Comparison(
        "ours.training:time_to_return",
        "peers.sb3_ppo:time_to_return",
        "stable-baselines3",
        {"target_return": 475, "evaluation_interval": 4096, "max_steps": 400_000},
        0.06,
        num_repetitions=16,
    ),
    "ppo-mlp": _compare_ppo(
        "time_mlp",
        "peers.rejax_ppo:time_mlp",
        "rejax",
        64,
        0.25,
        num_repetitions=10,
        metric="throughput_ratio",
        variants={"shared-torso": "ours.training:time_shared_torso"},
    ),
    "ppo-64-agents": Comparison(
        "ours.training:time_population",
        "peers.rejax_ppo:time_mlp",
        "rejax",
        {"steps": 8 * _STEPS_PER_UPDATE, "num_agents": 64},
        0.5,
        64 * 8 * _STEPS_PER_UPDATE,
        metric="throughput_ratio",
    ),
    "tree-500": _compare_mcts(500, 5),
    "tree-5000": _compare_mcts(5000, 2),
    "explainer-vectors": _compare_explainer([380], 5, 5),
    "explainer-images": _compare_explainer([84, 84, 4], 1, 3),
    "causal-explainer-images": Comparison(
        "ours.explainers:time_drop_term",
        "peers.drops:time_drop_term",
        "gpytorch",
        {"shape": [84, 84], "steps": 300},
        0.1,
        300,
    ),
    "mask-vectors": _compare_mask([380], 1000),
    "mask-images": _compare_mask([4, 84, 84], 20),
    "oran-2x3": _compare_oran(ORAN().stations, 3),
    "oran-13x30": _compare_oran(np.random.default_rng(0).integers(200, size=(13, 2)).tolist(), 30),
    "breakout-trojdrl": _compare_pipeline("breakout-trojdrl"),
}


def _measure_peak_flops() -> float:
    """Return the FLOP/s of this device on a large matrix product."""
    x, product = jnp.ones((2048, 2048)), jax.jit(jnp.dot)
    return 2 * len(x) ** 3 / min(time_call(lambda: product(x, x))[1] for _ in range(5))


def _count_flops_per_step() -> int:
    """Count one rollout pass and two training epochs of the two networks of `ppo-mlp`."""
    first, second = 2 * 400 * 64, 2 * 64 * 64  # The first layer's input needs no gradient.
    return 2 * (first + second + 2 * (2 * first + 3 * second))


def _get_step_rate(case: str, seed: int, python: str) -> float:
    rows = runner.generate_rows(case, COMPARISONS[case], seed, python)
    return next(row.estimate.value for row in rows if row.metric == "step_rate")


def generate_rows(case: str, seed: int, python: str) -> Iterator[Row]:
    """Yield one comparison's rows and derived metrics. `python` runs the peer."""
    yield from runner.generate_rows(case, COMPARISONS[case], seed, python)
    if case == "tree-5000":
        growth = _get_step_rate("tree-500", seed, python) / _get_step_rate(case, seed, python)
        yield Row(case, "jaxshield", "cost_growth", Estimate(growth), 1)
    if case == "ppo-mlp":
        limit = cache.get_or_compute("product-limit", _measure_peak_flops)
        fraction = _get_step_rate(case, seed, python) * _count_flops_per_step() / limit
        yield Row(case, "jaxshield", "limit_share", Estimate(fraction), 1)


def run_suite(seed: int, quick: bool, third_party: Path | None) -> Iterator[Row]:
    """`quick` runs one case for each peer except SHINE."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers need the GPU.
    python = runner.get_peers_python()
    for case in COMPARISONS:
        if not (quick and case in _FULL_ONLY):
            yield from generate_rows(case, seed, python)
