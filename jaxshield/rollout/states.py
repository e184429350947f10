"""Single states of a trajectory, which can be edited and passed to a policy again."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from jaxshield.distributions import Distribution
from jaxshield.policy import ActionMask, Policy
from jaxshield.rollout.collection import Transition


class States(NamedTuple):
    """A batch of states. Each is a window of observations, oldest first, and an action mask."""

    windows: Shaped[Array, "states window *obs"]
    legal: ActionMask

    @property
    def observations(self) -> Shaped[Array, "states *obs"]:
        """The newest observation of each state."""
        return self.windows[:, -1]


def flatten_steps(x: Shaped[Array, "time num_envs *rest"]) -> Shaped[Array, "steps *rest"]:
    """Merge a trajectory's two leading axes. All step indices count in this order."""
    return x.reshape(-1, *x.shape[2:])


def get_window_indices(
    first: Bool[Array, "time num_envs"], indices: Int[Array, " states"], window: int
) -> Int[Array, "states window"]:
    """Return the `window` step indices that end at each index, padded with the episode's first."""
    if window == 1:
        return indices[:, None]
    num_steps, num_envs = first.shape
    episode_start = jax.lax.cummax(jnp.where(first, jnp.arange(num_steps)[:, None], 0))
    time, env_index = jnp.divmod(indices[:, None], num_envs)
    times = jnp.maximum(time + jnp.arange(1 - window, 1), episode_start[time, env_index])
    return times * num_envs + env_index


def gather_states(trajectory: Transition, indices: Int[Array, " states"], window: int) -> States:
    """Return the states at the given step indices."""
    window_indices = get_window_indices(trajectory.first, indices, window)
    legal = None if trajectory.legal is None else flatten_steps(trajectory.legal)[indices]
    return States(flatten_steps(trajectory.observation)[window_indices], legal)


def apply_policy(policy: Policy, states: States) -> Distribution:
    """Return the policy's action distribution in each state."""
    return jax.vmap(policy.respond)(*states).distribution
