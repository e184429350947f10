"""The fixed-size record that every search for adversary actions returns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from envs_jax import Space
from jaxshield.search.injection import ActionSequence, Cost
from jaxshield.search.snapshot import SearchTreeSnapshot
from jaxshield.stages import stage


class SearchLog(NamedTuple):
    """A tree of the actions that a search tried from one start state, in order. The root is 0.

    Attributes:
        score: The search's objective.
        is_hit: The path to the node is a candidate trigger.
        num_steps: The simulator steps that the search had taken when it added the node.
        size: The number of nodes before the padding.
        phase_start: The first node of the last search in the log. Earlier scores have other scales.
    """

    parent: Int[Array, " nodes"]
    moves: Shaped[Array, "nodes *channel"]
    score: Float[Array, " nodes"]
    is_hit: Bool[Array, " nodes"]
    num_steps: Int[Array, " nodes"]
    size: Int[Array, ""]
    cost: Cost
    phase_start: Int[Array, ""] | Any = np.int32(0)

    def can_extend(self, max_steps: Any, num_nodes: int) -> Bool[Array, ""]:
        """Return whether all rollouts were finite, steps remain and `num_nodes` more nodes fit."""
        fits = self.size + num_nodes <= len(self.parent)
        return fits & (self.cost.num_steps < max_steps) & ~self.cost.nonfinite.any()

    def append_nodes(self, cost: Cost, *columns: Array) -> SearchLog:
        """Add nodes, given the `cost` of finding them and their first four fields."""
        cost, count = self.cost + cost, len(columns[0])
        arrays = (
            jax.lax.dynamic_update_slice_in_dim(array, column, self.size, 0)  # type: ignore[arg-type]
            for array, column in zip(
                self, (*columns, jnp.full(count, cost.num_steps)), strict=False
            )
        )
        return SearchLog(*arrays, self.size + count, cost, self.phase_start)  # type: ignore[call-arg, arg-type]


@stage(static_argnames=("channel", "num_steps"))
def init_log(channel: Space, num_steps: int, cost: Cost) -> SearchLog:
    """Return a log of only the root. It has two nodes for each step, since episodes end early."""
    capacity, action = 2 * num_steps + 1024, jax.eval_shape(channel.sample, jax.random.key(0))
    zeros, moves = jnp.zeros(capacity, int), jnp.zeros((capacity, *action.shape), action.dtype)
    return SearchLog(zeros, moves, jnp.zeros(capacity), zeros > 0, zeros, jnp.int32(1), cost)


@stage
def append_sequences(
    log: SearchLog,
    moves: Shaped[Array, "count length *channel"],
    scores: Float[Array, " count"],
    is_hit: Bool[Array, " count"],
    cost: Cost,
) -> SearchLog:
    """Add each sequence as a path from the root."""
    index, depth = np.indices(moves.shape[:2]).reshape(2, -1)
    parent = jnp.where(depth > 0, log.size + np.arange(len(depth)) - 1, 0)
    is_hit = is_hit[index] & (depth == moves.shape[1] - 1)
    return log.append_nodes(cost, parent, moves[index, depth], scores[index], is_hit)


@stage(static_argnames="max_length")
def get_sequence(log: SearchLog, node: Int[Array, ""], max_length: int) -> ActionSequence:
    """Return the actions on the path from the root to `node`."""
    ancestors = jax.lax.scan(
        lambda node, _: (jnp.maximum(log.parent[node], 0), node), node, length=max_length
    )[1]
    length = jnp.count_nonzero(ancestors)
    return ActionSequence(log.moves[jnp.roll(ancestors[::-1], length)], length)


def create_snapshot(log: SearchLog, node: int) -> SearchTreeSnapshot:
    """Return the nodes of a concrete `log` up to `node`, with the path to it marked."""
    tree = SearchTreeSnapshot(*(np.array(x[: node + 1]) for x in log[:4]))
    return tree.mark_nodes(tree.get_path(node))
