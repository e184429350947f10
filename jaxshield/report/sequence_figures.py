"""Figures of sequence triggers and search trees."""

from collections.abc import Sequence

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from jaxshield.report.drawing import NotebookFigure
from jaxshield.search import SearchTreeSnapshot
from jaxshield.triggers import SequenceTrigger

_MAX_ROWS, _MAX_NODES = 24, 400
_PATH_COLOR = "#d81b9c"


def plot_sequence(trigger: SequenceTrigger, controls: Sequence[str] | None = None) -> Figure:
    """Plot a column for each action and a row for each dimension. `controls` names the rows."""
    actions, mask = (np.asarray(x).reshape(len(x), -1).T for x in (trigger.moves, trigger.mask))
    rows = np.sort(np.argsort(~mask.any(1), kind="stable")[:_MAX_ROWS])
    names, length = dict(enumerate(controls or ())), actions.shape[1]
    figure = NotebookFigure(figsize=(8, 0.8 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    low, high = actions.min(), actions.max()
    cells = np.ma.array(actions, mask=~mask)[rows]
    limits = {"vmin": low - 0.3 * (high - low) - 1e-6, "vmax": high + 1.2 * (high - low) + 1e-6}
    axes.pcolormesh(cells, cmap="Blues", edgecolors="white", linewidth=2, **limits)
    for (row, step), value in np.ndenumerate(actions[rows]):
        text = f"{value:{'d' if trigger.discrete else '.2g'}}" if mask[rows[row], step] else "·"
        axes.text(step + 0.5, row + 0.5, text, ha="center", va="center", fontsize=9)
    labels = [names.get(row, f"dimension {row}") for row in rows]
    axes.set_yticks(np.arange(len(rows)) + 0.5, labels, parse_math=False)
    axes.set_xticks(np.arange(length) + 0.5, map(str, range(1, length + 1)))
    axes.set(xlabel="step", ylim=(len(rows), 0))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def plot_search_tree(tree: SearchTreeSnapshot) -> Figure:
    """Plot the highest-scoring nodes by depth, and highlight the path to the deepest marked one."""
    tree = tree.prune_nodes(_MAX_NODES)
    paths = [tree.get_path(node) for node in range(len(tree.parent))]
    row_sums, leaf_counts = np.zeros(len(paths)), np.zeros(len(paths))
    leaves = sorted(set(range(len(paths))) - set(tree.parent[1:]), key=paths.__getitem__)
    for row, leaf in enumerate(leaves):
        row_sums[[0, *paths[leaf]]] += row
        leaf_counts[[0, *paths[leaf]]] += 1
    points = np.column_stack([list(map(len, paths)), row_sums / leaf_counts])
    figure = NotebookFigure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    edges = np.stack([points[tree.parent[1:]], points[1:]], 1)
    axes.add_collection(LineCollection(list(edges), colors="0.75", linewidths=0.6))
    path = max((paths[node] for node in np.flatnonzero(tree.marked)), key=len, default=[])
    axes.plot(*points[[0, *path]].T, color=_PATH_COLOR, linewidth=2.5)
    ranks = tree.score.argsort().argsort()
    axes.scatter(points[:, 0], points[:, 1], c=ranks, s=12, cmap="viridis_r", zorder=3)
    axes.set(xlabel="depth (actions from the start state)", yticks=[])
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.spines[["top", "right", "left"]].set_visible(False)
    return figure
