"""The model for the MCTS comparison. It is trivial, so that the search dominates the time."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

NUM_TREES, NUM_ACTIONS, DEPTH, DISCOUNT = 16, 8, 10, 0.5


def step_model(
    state: Int[Array, "..."], action: Int[Array, "..."]
) -> tuple[Array, Float[Array, "..."]]:
    """Return the next state and the reward. Each state has one clearly best action."""
    next_state = (state * 31 + action + 1) % 10_007
    return next_state, (action == state % NUM_ACTIONS) + 0.1 * jnp.sin(jnp.float32(next_state))
