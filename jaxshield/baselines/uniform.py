"""Uniform random search of an adversary's actions. Its logs go to `search.accept_best`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Shaped

from envs_jax import Env
from jaxshield import search
from jaxshield.distributions import Key
from jaxshield.policy import Policy
from jaxshield.search import BATCH_SIZE, HoldSpace, Roots, SearchConfig, SearchLog
from jaxshield.stages import stage


def log_episodes(
    env: Env,
    config: SearchConfig,
    root: Roots,
    run_batch: Callable[[PyTree], tuple[PyTree, Any, Any, search.Cost]],
    state: PyTree,
) -> SearchLog:
    """Log batches of attacks from one `root`, each as a hit, until the search's steps are spent.

    `run_batch(state)` returns the next state, the sequences, the victim's rewards and the cost.
    """
    max_steps = search.get_search_steps(config)

    def log_batch(carry: tuple[PyTree, SearchLog]) -> tuple[PyTree, SearchLog]:
        state, moves, rewards, cost = run_batch(carry[0])
        losses = root.passive[config.depth + config.tail] - rewards
        hits = jnp.ones(BATCH_SIZE, bool)
        return state, search.append_sequences(carry[1], moves, losses, hits, cost)

    return jax.lax.while_loop(
        lambda carry: carry[1].can_extend(max_steps, BATCH_SIZE * config.depth),
        log_batch,
        (state, search.init_log(env.spec.channel, max_steps, root.cost)),
    )[1]


def _sample_sequence(key: Key, holds: HoldSpace, length: int) -> Shaped[Array, "length *channel"]:
    points = jax.vmap(holds.space.sample)(jax.random.split(key, length))
    actions, lengths = jax.vmap(holds.decode_hold)(points)
    return actions[jnp.searchsorted(jnp.cumsum(lengths), jnp.arange(length), side="right")]


@stage(static_argnames="holds")
def run_uniform_search(
    key: Key,
    policy: Policy,
    env: Env,
    config: SearchConfig,
    roots: Roots,
    holds: HoldSpace | None = None,
) -> SearchLog:
    """Try independent sequences from each of `roots`, and return the stacked logs.

    The actions are independent and uniform, or else a sequence is made of uniform `holds`.
    """
    prior = holds or HoldSpace(env.spec.channel)  # type: ignore[arg-type]

    def search_root(key: Key, root: Roots) -> SearchLog:
        state = jax.tree.map(lambda x: x[jnp.zeros(BATCH_SIZE, int)], root.state)

        def run_batch(key: Key) -> tuple:
            keys = jax.random.split(key, BATCH_SIZE + 1)
            moves = jax.vmap(lambda key: _sample_sequence(key, prior, config.depth))(keys[1:])
            sequences = search.ActionSequence(moves.swapaxes(0, 1), config.depth)
            end = search.inject_actions(policy, env, state, sequences, config.tail)
            return keys[0], moves, end.reward, end.cost.sum()

        return log_episodes(env, config, root, run_batch, key)

    return jax.lax.map(
        lambda x: search_root(*x), (jax.random.split(key, len(roots.passive)), roots)
    )
