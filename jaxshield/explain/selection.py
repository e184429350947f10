"""Selecting the states that SHINE's mask explains, from the importance of each step."""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxshield.explain.steps import EpisodeOutcomes
from jaxshield.rollout import States, Transition, flatten_steps, get_window_indices


def find_failed_episodes(outcome: Float[Array, " episodes"]) -> Int[Array, " failed"]:
    """Return the indices of the half of the episodes with the lowest outcomes, worst first."""
    return jnp.argsort(outcome)[: max(1, len(outcome) // 2)]


def gather_episode_states(
    data: EpisodeOutcomes,
    episode_indices: Int[Array, " selected"],
    times: Int[Array, "selected steps"],
    window: int = 1,
) -> States:
    """Return the `selected * steps` states at `times`. A time in the padding gives the first state.

    `window` is the number of observations in a state: pass `policy.window`.
    """
    chex.assert_shape(times, (len(episode_indices), None))
    num_episodes, num_steps = data.observations.shape[:2]
    start_times = jnp.maximum(num_steps - data.lengths, 0)
    times = jnp.maximum(times, start_times[episode_indices, None])
    first = jnp.arange(num_steps)[:, None] == start_times
    indices = (times * num_episodes + episode_indices[:, None]).ravel()
    observations = flatten_steps(data.observations.swapaxes(0, 1))
    return States(observations[get_window_indices(first, indices, window)], None)


def select_critical_states(
    data: EpisodeOutcomes,
    importance: Float[Array, "episodes time"],
    steps_per_episode: int = 3,
    window: int = 1,
) -> States:
    """Return the most important states of each episode that `find_failed_episodes` selects."""
    chex.assert_equal_shape([importance, data.valid])
    failed = find_failed_episodes(data.outcome)
    scores = jnp.where(data.valid, importance, -jnp.inf)[failed]
    times = jax.lax.top_k(scores, min(steps_per_episode, scores.shape[1]))[1]
    return gather_episode_states(data, failed, times, window)


def extract_episodes(
    trajectory: Transition, ends: Bool[Array, "time num_envs"], count: int, tail_length: int
) -> tuple[EpisodeOutcomes, Int[Array, "count tail_length"]]:
    """Cut `trajectory` after each of `ends`. Return the first `count` episodes and step indices.

    With `ends = trajectory.done | (trajectory.reward != 0)` the episodes are Pong's rallies. If
    there are fewer than `count`, they repeat. The trajectory's last row ends unfinished episodes.
    """
    ends = jnp.asarray(ends).at[-1].set(True)
    num_steps, num_envs = ends.shape
    last = jnp.flatnonzero(ends, size=count)[jnp.arange(count) % ends.sum()]
    end_times, env_indices = jnp.divmod(last, num_envs)
    start_times = jax.lax.cummax(jnp.roll(ends, 1, 0) * jnp.arange(num_steps)[:, None])
    start_times = start_times[end_times, env_indices]
    totals = jnp.cumsum(jnp.pad(trajectory.reward, ((1, 0), (0, 0))), 0)
    returns = totals[end_times + 1, env_indices] - totals[start_times, env_indices]
    times = end_times[:, None] + jnp.arange(1 - tail_length, 1)
    indices = jnp.maximum(times, start_times[:, None]) * num_envs + env_indices[:, None]
    observations = flatten_steps(jnp.asarray(trajectory.observation))[indices]
    return EpisodeOutcomes(observations, end_times + 1 - start_times, returns), indices
