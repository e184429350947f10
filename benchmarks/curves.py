"""`tdsr` against simulator steps, for every victim."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def plot_curves(rows: Sequence[dict[str, Any]], path: Path) -> None:
    """Plot a panel for each case."""
    cases: dict[str, dict[str, list]] = collections.defaultdict(
        lambda: collections.defaultdict(list)
    )
    for row in rows:
        if row["metric"].startswith("tdsr_at_"):
            point = int(row["metric"].removeprefix("tdsr_at_")), row["value"]
            cases[row["case"]][row["method"].removesuffix("-curve")].append(point)
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    *panels, legend_axes = figure.subplots(2, len(cases) // 2 + 1, sharey=True).flat[
        : len(cases) + 1
    ]
    for axes, (case, methods) in zip(panels, cases.items(), strict=True):
        for method, points in methods.items():
            axes.plot(*zip((0, 0), *points, strict=True), label=method)
        axes.set(title=case, xlabel="simulator steps", ylabel="tdsr", ylim=(-0.03, 1.03))
        axes.spines[["top", "right"]].set_visible(False)
    legend_axes.legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False)
    legend_axes.axis("off")
    figure.savefig(path, dpi=110)
