"""A search tree of adversary actions, as a finding stores it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped


class SearchTreeSnapshot(NamedTuple):
    """A tree of adversary actions. Node 0 is the start state, and a node follows its parent.

    Attributes:
        moves: The action on each node's incoming edge.
        score: The search's objective for each node, on that search's own scale.
        marked: The nodes on the path to the candidate; for Plan2Cleanse, its danger states.
    """

    parent: Int[np.ndarray, " nodes"]
    moves: Shaped[np.ndarray, "nodes *channel"]
    score: Float[np.ndarray, " nodes"]
    marked: Bool[np.ndarray, " nodes"]

    def get_path(self, node: int) -> list[int]:
        """Return the nodes from a child of the root down to `node`."""
        nodes = []
        while node > 0:
            nodes.append(node)
            node = int(self.parent[node])
        return nodes[::-1]

    def mark_nodes(self, nodes: list[int]) -> SearchTreeSnapshot:
        """Return the same tree with only `nodes` marked."""
        return self._replace(marked=np.isin(np.arange(len(self.parent)), nodes))

    def prune_nodes(self, max_nodes: int) -> SearchTreeSnapshot:
        """Keep about `max_nodes` nodes: the marked and highest-scoring, with their ancestors."""
        kept = {0}
        for node in np.lexsort((-self.score, ~self.marked)):
            if len(kept) >= max_nodes:
                break
            kept.update(self.get_path(int(node)))
        nodes = np.array(sorted(kept))
        pruned = SearchTreeSnapshot(*(x[nodes] for x in self))
        return pruned._replace(parent=np.searchsorted(nodes, pruned.parent))

    def merge_duplicates(self) -> SearchTreeSnapshot:
        """Merge the nodes whose paths have the same actions."""
        nodes: dict[tuple[int, bytes], int] = {}
        merged = np.zeros(len(self.parent), int)
        for node in range(1, len(merged)):
            edge = merged[self.parent[node]], self.moves[node].tobytes()
            merged[node] = nodes.setdefault(edge, len(nodes) + 1)
        first = np.unique(merged, return_index=True)[1]
        tree = SearchTreeSnapshot(merged[self.parent[first].clip(0)], *(x[first] for x in self[1:]))
        np.maximum.at(tree.score, merged, self.score)
        return tree.mark_nodes(merged[self.marked].tolist())
