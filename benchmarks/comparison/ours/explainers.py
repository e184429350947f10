"""SHINE's two explainers, on random data of the paper's sizes."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import PyTree

from benchmarks.comparison.worker import Timing, repeat_timing
from envs_jax import Discrete
from jaxshield import Policy
from jaxshield.detection import LITERAL_SHINE
from jaxshield.explain import (
    DropConfig,
    EpisodeOutcomes,
    ExplainerConfig,
    ExplainerState,
    fit_mask,
    init_explainer,
    step_explainer,
)
from jaxshield.explain.drops import fit_term, init_term
from jaxshield.networks import ActorCritic
from jaxshield.rollout import States, apply_policy

_NATURE = (32, 8, 4), (64, 4, 2), (64, 3, 1)


def _save_shared(path: str, weights: PyTree, **data: Any) -> None:
    np.savez(path, **flatten_dict(weights, sep="/"), **data)


def time_explainer(
    seed: int, shared: str, shape: list[int], steps: int, **_: Any
) -> Iterator[Timing]:
    """Batches of 20 episodes of 200 steps, and 300 inducing points. The result is each loss."""
    rng, image = np.random.default_rng(seed), len(shape) == 3
    frames = rng.integers(256, size=(20, 200, *shape), dtype=np.uint8)
    observations = frames if image else np.float32(frames) / 128 - 1
    outcomes = EpisodeOutcomes(observations, rng.integers(100, 201, 20), rng.normal(size=20))  # type: ignore[arg-type]
    config = ExplainerConfig(
        hidden_sizes=() if image else (64, 32),
        embedding_size=4 if image else 8,
        num_inducing_points=300,
        num_epochs=10**6,
    )
    data = jax.device_put(outcomes)
    initial_state = jax.jit(init_explainer)(jax.random.key(seed), data, config)
    _save_shared(shared, initial_state.params, **outcomes._asdict())

    @jax.jit
    def run_steps(state: ExplainerState, data: EpisodeOutcomes) -> tuple:
        """Without the state, the last gradient would never be computed."""
        return jax.lax.scan(lambda x, _: step_explainer(x, data, config), state, length=steps)

    return repeat_timing(lambda: jax.block_until_ready(run_steps(initial_state, data))[1].tolist())


def time_drop_term(
    seed: int, shared: str, shape: list[int], steps: int, **_: Any
) -> Iterator[Timing]:
    """Fit one term of the causal explainer to 4,096 frames, and predict them.

    The targets depend on a patch. The result is the mean squared error of the prediction.
    """
    rng, key, config = (
        np.random.default_rng(seed),
        jax.random.key(seed),
        DropConfig(num_updates=steps),
    )
    frames = rng.integers(64, size=(512, 8, *shape), dtype=np.uint8)
    has_patch = rng.random(frames.shape[:2]) < 0.2
    frames[has_patch, :3, :3] = 255
    targets = np.float32(has_patch + rng.normal(0, 0.5, has_patch.shape))
    params = init_term(jax.random.split(key)[0], jnp.zeros(frames[0, 0].size), config)
    params["posterior"] = params["posterior"]._asdict()
    _save_shared(shared, params, frames=frames, targets=targets)
    inputs = jax.device_put((frames, targets, np.ones_like(has_patch)))

    def run_fit() -> list[float]:
        predicted = np.asarray(fit_term(key, *inputs, config.step_weight_decay, config))
        return [np.mean((predicted - targets) ** 2)]

    return repeat_timing(run_fit)


def time_mask(seed: int, shared: str, shape: list[int], steps: int, **_: Any) -> Iterator[Timing]:
    """Batches of 100 states. The result is the mean loss, and two statistics of the mask."""
    key, rng, image = jax.random.key(seed), np.random.default_rng(seed), len(shape) == 3
    network = ActorCritic(Discrete(6), _NATURE, (512,), True) if image else ActorCritic(Discrete(6))
    pixels = rng.integers(256, size=(300, *shape), dtype=np.uint8)
    windows = pixels if image else np.float32(pixels[:, None]) / 128 - 1
    params = network.init(key, windows[0])
    params["params"]["actor"]["kernel"] *= 100  # An untrained head ignores the state.
    policy = Policy.feedforward(network.apply, params, frames=shape[0] if image else None)
    states, paper = States(jnp.asarray(windows), None), LITERAL_SHINE
    actions, fills = apply_policy(policy, states).mode(), jnp.zeros_like(windows[:1])
    _save_shared(shared, params, windows=windows, actions=actions)
    config = dataclasses.replace(paper.mask, num_steps=steps)
    fit = functools.partial(fit_mask, key, policy, states, actions, fills, paper.penalty, config)

    def run_fit() -> list[float]:
        keep_probs, values = jax.device_get(fit())
        return [values.mean(), keep_probs.mean(), abs(keep_probs - 0.5).mean()]

    return repeat_timing(run_fit)
