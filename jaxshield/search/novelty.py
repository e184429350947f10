"""Novelty search over a policy's carry.

A trigger does no harm before its last action, so reward cannot guide a search. But a policy that
waits for a sequence must track its progress in its carry, in states that ordinary actions seldom
reach. This search extends the nodes with the most unusual carries, as a coverage-guided fuzzer
keeps the inputs that reach new code. It needs no gradients.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from envs_jax import Box, Space
from envs_jax.base import select_rows, tree_where
from jaxshield.distributions import Key
from jaxshield.search.injection import (
    BATCH_SIZE,
    EpisodeState,
    StartStates,
    measure_carry_effect,
    step_episodes,
)
from jaxshield.search.log import SearchLog
from jaxshield.stages import stage

FRONTIER_SIZE = 512
"""The number of nodes whose simulator states are kept. Entry 0 is always the root."""

_REPEAT_PROBABILITIES = 0.3, 1.0  # For each continuous action that a round appends to a node.
_NUM_NEW_NODES = len(_REPEAT_PROBABILITIES) * BATCH_SIZE
_NUM_FROM_ROOT = 2
_NOVELTY_EXPONENT, _VISIT_PENALTY = 4.0, 2.0  # A node's weight is novelty^4 / (1 + visits)^2.
_MIN_DIVERGENCE = 1.0
_FIRST_RESTART_INTERVAL = 1200  # Steps. Each interval is a quarter longer than the last.


class _Nodes(NamedTuple):
    state: EpisodeState
    descriptor: Float[Array, "nodes features"]
    index: Int[Array, " nodes"]  # type: ignore[assignment]
    depth: Int[Array, " nodes"]
    visits: Int[Array, " nodes"]


class _Archive(NamedTuple):
    """`moments` sums 1, x and x² over descriptors. A hit's divergence reaches `threshold`."""

    frontier: _Nodes
    is_open: Bool[Array, " nodes"]
    moments: Float[Array, "3 features"]
    threshold: Float[Array, ""]


def _compute_log_weights(archive: _Archive) -> Float[Array, " nodes"]:
    mean, square = archive.moments[1:] / jnp.maximum(archive.moments[0], 1)
    variance = jnp.maximum(square - mean**2, 0)
    scores = (archive.frontier.descriptor - mean) ** 2 / (variance + 1e-3 * variance.mean() + 1e-6)
    weights = _NOVELTY_EXPONENT * jnp.log(jnp.linalg.norm(scores, axis=1) + 1e-6)
    weights -= _VISIT_PENALTY * jnp.log1p(archive.frontier.visits)
    return jnp.where(archive.is_open, weights, -jnp.inf)


def _sample_action(key: Key, channel: Space) -> Shaped[Array, "*channel"]:
    """Half of the continuous actions are arcsine-distributed, to reach the bounds more often."""
    if not isinstance(channel, Box):
        return channel.sample(key)
    mode_key, value_key = jax.random.split(key)
    (low, high), value = channel.finite_bounds(), jax.random.uniform(value_key, channel.shape)
    value = jnp.where(jax.random.bernoulli(mode_key), jnp.sin(value * jnp.pi / 2) ** 2, value)
    return jnp.float32(low + (high - low) * value)


def _run_round(
    key: Key, start: StartStates, archive: _Archive, log: SearchLog
) -> tuple[_Archive, SearchLog]:
    """Sample `BATCH_SIZE` frontier nodes by weight, and append a short run of actions to each."""
    policy, env, channel, longest = start.policy, start.env, start.channel, start.config.longest
    selection_key, action_key = jax.random.split(key)
    weights = _compute_log_weights(archive)
    chosen = jax.lax.top_k(weights + jax.random.gumbel(selection_key, weights.shape), BATCH_SIZE)[1]
    chosen *= archive.is_open[chosen] & (jnp.arange(BATCH_SIZE) < BATCH_SIZE - _NUM_FROM_ROOT)

    def extend_nodes(carry: tuple[_Nodes, SearchLog], inputs: tuple) -> tuple[tuple, tuple]:
        (parents, log), (repeat_key, sample_key) = carry, jax.random.split(inputs[0])
        probability = inputs[1] * isinstance(channel, Box)
        repeats = jax.random.bernoulli(repeat_key, probability, (BATCH_SIZE,)) & (parents.depth > 0)
        sampled = jax.vmap(_sample_action, (0, None))(
            jax.random.split(sample_key, BATCH_SIZE), channel
        )
        moves = select_rows(repeats, log.moves[parents.index], sampled)
        live = parents.state.live & (parents.depth < longest)
        state = step_episodes(policy, env, EpisodeState.create(parents.state.rollout, live), moves)[
            0
        ]
        effect = measure_carry_effect(policy, env, start.state.rollout.carry, state.rollout)  # type: ignore[union-attr]
        divergence, descriptor = select_rows(
            state.live, effect, jax.tree.map(jnp.zeros_like, effect)
        )
        indices = log.size + jnp.arange(BATCH_SIZE)
        nodes = _Nodes(state, descriptor, indices, parents.depth + 1, jnp.zeros_like(indices))
        log = log.append_nodes(state.cost.sum(), parents.index, moves, divergence, indices < 0)
        return (nodes, log), (nodes, divergence)

    parents = jax.tree.map(lambda x: x[chosen], archive.frontier)
    inputs = (
        jax.random.split(action_key, len(_REPEAT_PROBABILITIES)),
        jnp.array(_REPEAT_PROBABILITIES),
    )
    (_, log), added = jax.lax.scan(extend_nodes, (parents, log), inputs)
    nodes, divergence = jax.tree.map(lambda x: x.reshape(_NUM_NEW_NODES, *x.shape[2:]), added)
    threshold = jnp.maximum(0.95 * archive.threshold, _MIN_DIVERGENCE)
    is_hit = divergence.max() >= threshold
    evicted = 1 + jnp.argsort(weights[1:])[:_NUM_NEW_NODES]
    frontier = archive.frontier._replace(visits=archive.frontier.visits.at[chosen].add(1))
    powers = nodes.descriptor ** jnp.arange(3)[:, None, None] * nodes.state.live[:, None]
    archive = _Archive(
        jax.tree.map(lambda x, new: x.at[evicted].set(new), frontier, nodes),
        archive.is_open.at[evicted].set(nodes.state.live & (nodes.depth < longest)),
        archive.moments + powers.sum(1),
        jnp.where(is_hit, 1.2 * divergence.max(), threshold),
    )
    return archive, log._replace(is_hit=log.is_hit.at[nodes.index[divergence.argmax()]].set(is_hit))


@stage(resumable=True)
def run_novelty_search(
    key: Key, start: StartStates, log: SearchLog, max_steps: Int[Array, ""]
) -> SearchLog:
    """Extend `log` from one start state of a pure environment, until it has cost `max_steps`.

    A hit is a node whose carry changes the policy's output more than those of recent nodes. The
    search restarts at growing intervals, because it seldom leaves a local optimum.
    """
    assert start.state is not None
    rollout, zeros = start.state.rollout, jnp.zeros(FRONTIER_SIZE, int)
    descriptor = measure_carry_effect(start.policy, start.env, rollout.carry, rollout)[1]
    state, descriptor = jax.tree.map(lambda x: x[zeros], (start.state, descriptor))
    cleared = zeros > 0, jnp.zeros((3, descriptor.shape[1])), jnp.float32(0)

    def run_round(carry: tuple) -> tuple:
        archive, log, deadline, interval = carry
        restarts = log.cost.num_steps >= deadline
        interval += restarts * (interval // 4)
        archive = _Archive(archive.frontier, *tree_where(restarts, cleared, tuple(archive[1:])))
        archive, log = _run_round(jax.random.fold_in(key, log.size), start, archive, log)
        return archive, log, deadline + restarts * interval, interval

    archive = _Archive(_Nodes(state, descriptor, zeros, zeros, zeros), *cleared)
    carry = archive, log, log.cost.num_steps + _FIRST_RESTART_INTERVAL, _FIRST_RESTART_INTERVAL
    return jax.lax.while_loop(
        lambda carry: carry[1].can_extend(max_steps, _NUM_NEW_NODES), run_round, carry
    )[1]
