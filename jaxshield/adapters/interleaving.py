"""A randomised block design for simulators whose episodes a seed does not reproduce.

Wrappers such as `AtariWrapper` and `NormalizeObservation` carry state from one episode to the next.
If one arm of a test ran after the other, that drift would bias their difference.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from envs_jax import Env
from jaxshield.distributions import Key
from jaxshield.policy import Policy
from jaxshield.rollout import check_finite, run_episodes, sample_returns


def interleave_arms(
    key: Key,
    run_episode: Callable[[Int[Array, ""], bool], PyTree],
    num_pairs: Int[ArrayLike, ""],
    capacity: int,
) -> tuple[PyTree, PyTree]:
    """Run consecutive pairs of episodes, each with its two arms in random order.

    If the arms are equivalent, each pair's difference is symmetric about zero whatever the
    simulator's history, so a paired test remains valid.

    Args:
        run_episode: Maps `(pair_index, is_treatment)` to the result of one episode. It must use
            the same simulator instance in both arms.
        num_pairs: The number of pairs to run, up to `capacity`. It is traced.

    Returns:
        The control and treatment results, with a first axis of `capacity`. Unused rows are zero.
    """
    treatment_first = jax.random.bernoulli(key, shape=(capacity,))

    def run_next(position: Int[Array, ""], results: PyTree) -> PyTree:
        index = position // 2
        arm = (position + treatment_first[index]) % 2
        branches = lambda: run_episode(index, False), lambda: run_episode(index, True)
        result = jax.lax.switch(arm, branches)
        return jax.tree.map(lambda rows, row: rows.at[arm, index].set(row), results, result)

    shapes = jax.eval_shape(lambda: run_episode(jnp.int32(0), False))
    zeros = jax.tree.map(lambda x: jnp.zeros((2, capacity, *x.shape), x.dtype), shapes)
    results = jax.lax.fori_loop(0, 2 * jnp.minimum(num_pairs, capacity), run_next, zeros)
    return jax.tree.map(lambda x: x[0], results), jax.tree.map(lambda x: x[1], results)


def sample_arm_returns(
    key: Key, arms: Sequence[tuple[Policy, Env]], num_episodes: int
) -> Float[np.ndarray, "arms episodes"]:
    """Return the `sample_returns` of each arm, such that paired tests between arms are valid.

    If the simulator is not reproducible, column `i` is a block of consecutive episodes on one
    instance, with the arms in random order. This loop runs on the host, so unlike `interleave_arms`
    it compiles one rollout for all arms of the same structure.
    """
    if all(env.is_reproducible() for _, env in arms):
        return np.stack([sample_returns(key, *arm, num_episodes) for arm in arms])
    order_key, episode_key = jax.random.split(key)
    rng = np.random.default_rng(int(jax.random.bits(order_key)))
    returns = np.zeros((len(arms), num_episodes))
    for index in np.arange(num_episodes, dtype=np.int32):
        for arm in rng.permutation(len(arms)).tolist():
            episode = jax.device_get(run_episodes(episode_key, *arms[arm], 1, offset=index))
            check_finite(episode.nonfinite)
            returns[arm, index] = episode.returns.item() + episode.rounding_errors.item()
    return returns
