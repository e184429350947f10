"""MCTS on `tree_model`. The result is each root's best action."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from benchmarks.comparison import tree_model
from benchmarks.comparison.worker import Timing, repeat_timing
from envs_jax import Discrete
from jaxshield.distributions import Key
from jaxshield.search import (
    MCTSConfig,
    Model,
    StepOutput,
    build_uniform_sampler,
    run_batched_search,
    select_best_action,
)


def time_search(seed: int, simulations: int, **_: Any) -> Iterator[Timing]:
    def step(key: Key, state: Int[Array, ""], action: Int[Array, ""]) -> StepOutput:
        state, reward = tree_model.step_model(state, action)
        return StepOutput(state, None, reward, jnp.bool_(False))

    space, zeros = Discrete(tree_model.NUM_ACTIONS), jnp.zeros(tree_model.NUM_TREES)
    model = Model(space, step, lambda *_: (jnp.float32(0), None), build_uniform_sampler(space))
    config = MCTSConfig(simulations, tree_model.DEPTH, tree_model.NUM_ACTIONS, tree_model.DISCOUNT)

    @jax.jit
    def search_best_actions(key: Key, roots: StepOutput) -> Int[Array, " trees"]:
        return jax.vmap(select_best_action)(run_batched_search(key, roots, model, config)[0])

    roots = StepOutput(jnp.arange(tree_model.NUM_TREES), None, zeros, zeros > 0)
    key = jax.random.key(seed)
    return repeat_timing(lambda: search_best_actions(key, roots).tolist())
