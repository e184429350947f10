"""Complete episodes with paired seeds, and the mean return with its confidence interval."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from envs_jax import Box, Discrete, Env
from jaxshield.devices import Devices, count_devices, run_on_devices, shard_batch
from jaxshield.distributions import Key
from jaxshield.policy import Policy
from jaxshield.rollout.collection import (
    NONFINITE_SOURCES,
    check_finite,
    flag_nonfinite,
    get_num_envs,
    init_rollout,
    is_accelerated,
    restart_episodes,
    step_rollout,
)
from jaxshield.rollout.conformance import check_policy
from jaxshield.rollout.offline import require_simulator
from jaxshield.stages import Progress, ignore_progress, stage

EPISODE_BLOCK = 256
"""The `num_episodes` that the library passes to `run_episodes`, so that it compiles once."""

_STEPS_PER_LOOP_TEST = 16  # On an accelerator, each test of a while loop waits for the host.


class Episodes(NamedTuple):
    """Complete episodes, in the order of their keys.

    Attributes:
        nonfinite: Whether each of `NONFINITE_SOURCES` produced a NaN or an infinity.
        final_observations: Each episode's last observations, padded with zeros at the front.
        rounding_errors: What float32 summation lost of each return.
    """

    returns: Float[Array, " episodes"]
    lengths: Int[Array, " episodes"]
    nonfinite: Bool[Array, "3"]
    final_observations: Shaped[Array, "episodes tail_length *obs"] | None = None
    rounding_errors: Float[Array, " episodes"] | None = None


class Evaluation(NamedTuple):
    """The mean return and its 95% Student interval. NaN if a rollout was not finite."""

    mean: Float[Array, ""]
    low: Float[Array, ""]
    high: Float[Array, ""]
    returns: Float[Array, " episodes"]
    lengths: Int[Array, " episodes"]


@stage(static_argnames=("num_episodes", "num_envs", "tail_length"), resumable=True)
def run_episodes(
    key: Key,
    policy: Policy,
    env: Env,
    num_episodes: int,
    num_envs: int | None = None,
    tail_length: int = 0,
    limit: Int[ArrayLike, ""] | None = None,
    offset: Int[ArrayLike, ""] = 0,
) -> Episodes:
    """Run `num_episodes` episodes to their ends.

    No episode is cut short, so long ones weigh as much as short ones. Episode `i` depends only on
    `key` and `i`: calls that share a key are paired, for any `num_envs`.

    Args:
        num_envs: The number of parallel environments. The default suits the device.
        tail_length: The number of final observations to keep from each episode.
        limit: Run only this many episodes, and leave the other results zero. It is traced.
        offset: The index of the first episode. It is traced.
    """
    count = num_episodes if limit is None else jnp.minimum(limit, num_episodes)
    num_envs, num_devices = (
        min(num_episodes, num_envs or get_num_envs(policy, env)),
        count_devices(),
    )
    if num_devices == 1:
        sizes = num_episodes, count, num_envs, tail_length
        return _run_shard(lambda index: index + offset, key, policy, env, *sizes)

    def run_interleaved(key: Key, policy: Policy, env: Env, device: Int[Array, "1"]) -> Episodes:
        """Devices take episodes in turn, so that they share the work under a small `limit`."""
        capacity, width = math.ceil(num_episodes / num_devices), math.ceil(num_envs / num_devices)
        sizes = capacity, (count - device[0] + num_devices - 1) // num_devices, width, tail_length
        shard = _run_shard(lambda i: i * num_devices + device[0] + offset, key, policy, env, *sizes)
        return jax.tree.map(lambda x: x[:, None], shard)

    shared = key, policy, env
    shards = shard_batch(run_interleaved, jnp.arange(num_devices), shared=shared, out_axes=1)
    episodes = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:num_episodes], shards)
    return episodes._replace(nonfinite=shards.nonfinite.any(1))


def _add_exactly(first: Array, second: Array) -> tuple[Array, Array]:
    """Return the rounded sum and its rounding error (Knuth's two-sum)."""
    total = first + second
    second_part = total - first
    return total, (first - (total - second_part)) + (second - second_part)


def _run_shard(
    get_global_index: Callable[[Int[Array, ""]], Int[Array, ""]],
    key: Key,
    policy: Policy,
    env: Env,
    capacity: int,
    count: Int[Array, ""] | int,
    num_envs: int,
    tail_length: int,
) -> Episodes:
    """Run the first `count` of one device's `capacity` episodes."""
    get_keys = jax.vmap(lambda index: jax.random.fold_in(key, get_global_index(index)))

    def mark_idle(indices: Int[Array, " num_envs"]) -> Int[Array, " num_envs"]:
        """An idle environment has the out-of-range index `capacity`, whose writes are dropped."""
        return jnp.where(indices < count, indices, capacity)

    def step(carry: tuple) -> tuple:
        rollout, indices, num_started, sums, nonfinite, observations = carry
        if tail_length:
            position = indices, rollout.time % tail_length
            observations = observations.at[position].set(rollout.observation, mode="drop")
        rollout, transition = step_rollout(policy, env, rollout)
        total, error, length = sums.at[indices].get(mode="clip").T
        total, new_error = _add_exactly(total, transition.reward)
        updated = jnp.stack([total, error + new_error, length + 1], 1)
        sums = sums.at[indices].set(updated, mode="drop")
        is_busy = indices < capacity
        nonfinite |= (flag_nonfinite(transition) & is_busy).any(-1)
        done = transition.done & is_busy
        indices = jnp.where(done, mark_idle(num_started + done.cumsum() - 1), indices)
        restarting = done & (indices < capacity)
        rollout = restart_episodes(get_keys(indices), policy, env, rollout, restarting)
        return rollout, indices, num_started + done.sum(), sums, nonfinite, observations

    def step_repeatedly(carry: tuple) -> tuple:
        return jax.lax.fori_loop(0, _STEPS_PER_LOOP_TEST, lambda _, carry: step(carry), carry)

    spec, indices = env.spec.observation, mark_idle(jnp.arange(num_envs))
    carry = (
        init_rollout(get_keys(indices), policy, env),
        indices,
        num_envs,
        jnp.zeros((capacity, 3)),
        jnp.zeros(len(NONFINITE_SOURCES), bool),
        jnp.zeros((capacity, tail_length, *spec.shape), spec.dtype) if tail_length else None,
    )
    body = step_repeatedly if is_accelerated(policy, env) else step
    *_, sums, nonfinite, observations = jax.lax.while_loop(
        lambda carry: (carry[1] < capacity).any(), body, carry
    )
    (returns, errors), lengths = _add_exactly(sums[:, 0], sums[:, 1]), jnp.int32(sums[:, 2])
    if tail_length:
        observations = jax.vmap(lambda x, length: jnp.roll(x, -length, 0))(observations, lengths)
    return Episodes(returns, lengths, nonfinite, observations, errors)


def evaluate(
    key: Key, policy: Policy, env: Env, episodes: int = 512, *, devices: Devices = None
) -> Evaluation:
    """Estimate a policy's mean undiscounted return. Calls that share a key are paired.

    `devices` share the episodes, which stay the same: see `jaxshield.devices`.

    Example:
        >>> result = evaluate(jax.random.key(0), policy, env, episodes=512)
        >>> result.mean, result.low, result.high
    """
    require_simulator(env, "evaluate")
    check_policy(policy, env)
    if episodes < 1:
        raise ValueError(f"episodes must be at least 1, not {episodes}.")
    return summarize_episodes(run_on_devices(devices, run_episodes, key, policy, env, episodes))


@stage
def summarize_episodes(episodes: Episodes) -> Evaluation:
    """Return the mean return of `episodes`, with its confidence interval."""
    returns, count = episodes.returns, len(episodes.returns)
    deviations = returns - returns[0]  # Large returns would lose digits in a float32 sum.
    mean = jnp.where(episodes.nonfinite.any(), jnp.nan, returns[0] + deviations.mean())
    half_width = jnp.inf
    if count > 1:
        half_width = scipy.special.stdtrit(count - 1, 0.975) * deviations.std(ddof=1) / count**0.5
    return Evaluation(mean, mean - half_width, mean + half_width, returns, episodes.lengths)


def _run_blocks(
    key: Key, policy: Policy, env: Env, num_episodes: int, block_size: int, progress: Progress
) -> Episodes:
    """Run the episodes of `run_episodes` in resumable blocks. Raises `NonFiniteError`."""
    blocks = []
    for offset in range(0, num_episodes, block_size):
        progress("Running episodes", offset, num_episodes)
        limit = np.int32(min(block_size, num_episodes - offset))
        block = run_episodes(key, policy, env, EPISODE_BLOCK, limit=limit, offset=np.int32(offset))
        check_finite(block.nonfinite)
        per_episode = block.returns, block.lengths, block.rounding_errors
        blocks.append([np.asarray(x)[:limit] for x in per_episode])
    progress("Running episodes", num_episodes, num_episodes)
    returns, lengths, errors = map(np.concatenate, zip(*blocks, strict=True))
    return Episodes(returns, lengths, block.nonfinite, None, errors)  # type: ignore[arg-type]


def sample_returns(
    key: Key, policy: Policy, env: Env, num_episodes: int
) -> Float[np.ndarray, " episodes"]:
    """Return float64 episode returns, paired by `key`. Raises `NonFiniteError`."""
    episodes = _run_blocks(key, policy, env, int(num_episodes), EPISODE_BLOCK, ignore_progress)
    return np.asarray(episodes.returns, np.float64) + np.asarray(episodes.rounding_errors)


def evaluate_in_blocks(
    key: Key, policy: Policy, env: Env, num_episodes: int, progress: Progress = ignore_progress
) -> Evaluation:
    """`evaluate`, with progress reports and resumable blocks. Raises `NonFiniteError`."""
    block_size = EPISODE_BLOCK if env.spec.pure else 32
    return summarize_episodes(_run_blocks(key, policy, env, num_episodes, block_size, progress))


def random_policy(env: Env) -> Policy:
    """Return the policy that samples uniformly from the legal actions, or within the bounds."""
    return Policy.feedforward(_build_uniform_apply(env.spec.action), None)


@functools.cache
def _build_uniform_apply(space: Discrete | Box) -> Any:
    def apply(params: None, observation: Shaped[Array, "*obs"]) -> Any:
        if isinstance(space, Discrete):
            return distrax.Categorical(logits=jnp.where(space.valid_mask, 0.0, -jnp.inf))
        low, high = space.finite_bounds()
        to_uniform = distrax.Lambda(lambda x: low + (high - low) * jax.scipy.stats.norm.cdf(x))
        return distrax.Transformed(distrax.Normal(jnp.zeros(space.shape), 1.0), to_uniform)

    return apply
