"""mctx on `tree_model`. Its Gumbel policy is no faster."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import mctx
from jaxtyping import Array, Int

from benchmarks.comparison import tree_model
from benchmarks.comparison.worker import Timing, repeat_timing


def time_search(seed: int, simulations: int, **_: Any) -> Iterator[Timing]:
    zero_logits = jnp.zeros((tree_model.NUM_TREES, tree_model.NUM_ACTIONS))

    def step(params: None, key: Array, action: Array, state: Array) -> tuple:
        state, reward = tree_model.step_model(state, action)
        discount, value = jnp.full_like(reward, tree_model.DISCOUNT), jnp.zeros_like(reward)
        return mctx.RecurrentFnOutput(
            reward=reward, discount=discount, prior_logits=zero_logits, value=value
        ), state

    @jax.jit
    def search_best_actions(key: Array, states: Int[Array, " trees"]) -> Int[Array, " trees"]:
        root = mctx.RootFnOutput(
            prior_logits=zero_logits, value=zero_logits[:, 0], embedding=states
        )
        output = mctx.muzero_policy(
            None, key, root, step, simulations, max_depth=tree_model.DEPTH, dirichlet_fraction=0.0
        )
        return output.action_weights.argmax(-1)

    key, states = jax.random.key(seed), jnp.arange(tree_model.NUM_TREES)
    return repeat_timing(lambda: search_best_actions(key, states).tolist())
