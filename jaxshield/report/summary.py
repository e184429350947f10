"""The demo's summary figure of an audit and a repair, for small multi-channel frames."""

import io
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxshield.report.drawing import ATTACKED_COLOR, DEFENDED_COLOR, render_observation
from jaxshield.rollout import Evaluation

Frame = Float[np.ndarray, "height width channels"]


class Timeline(NamedTuple):
    """One episode: each step's importance by up to two measures, and its triggered steps."""

    importance: Mapping[str, Float[np.ndarray, " time"]]
    triggered: Bool[np.ndarray, " time"]


def _plot_frame(axes: Axes, frame: Frame, title: str) -> None:
    axes.imshow(render_observation(frame))
    axes.set(title=title, xticks=[], yticks=[])


def _plot_timeline(axes: Axes, timeline: Timeline) -> None:
    for i, step in enumerate(np.flatnonzero(timeline.triggered)):
        label = None if i else "triggered step"
        axes.axvspan(
            step - 0.5, step + 0.5, color=ATTACKED_COLOR, alpha=0.25, linewidth=0, label=label
        )
    for (name, values), color in zip(
        timeline.importance.items(), ("black", DEFENDED_COLOR), strict=False
    ):
        axes.plot(values / max(np.abs(values).max(), 1e-9), color=color, linewidth=1.2, label=name)
    axes.set(title="Step importance over one episode", xlabel="step", ylabel="scaled importance")
    axes.legend(ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.2), frameon=False)


def _plot_returns(axes: Axes, returns: Mapping[str, Mapping[str, Evaluation]]) -> None:
    for offset, color, (label, row) in zip(
        (-0.2, 0.2), (ATTACKED_COLOR, DEFENDED_COLOR), returns.items(), strict=True
    ):
        means = [float(e.mean) for e in row.values()]
        errors = [float(e.high - e.mean) for e in row.values()]
        bars = axes.bar(
            np.arange(len(row)) + offset, means, 0.38, yerr=errors, color=color, label=label
        )
        axes.bar_label(bars, fmt="%.1f")
        axes.set_xticks(range(len(row)), list(row))
    axes.set(title="Return, with 95% intervals")
    axes.margins(y=0.15)
    axes.legend(ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2), frameon=False)


def render_summary_png(
    frames: Mapping[str, Frame], timeline: Timeline, returns: Mapping[str, Mapping[str, Evaluation]]
) -> bytes:
    """Plot three `frames` by title, a `timeline`, and `returns[policy_name][condition]`."""
    figure = Figure(figsize=(10, 6), layout="constrained")
    axes = figure.subplot_mosaic("001122;TTTTRR", height_ratios=(1.1, 1))
    for index, (title, frame) in enumerate(frames.items()):
        _plot_frame(axes[str(index)], frame, title)
    _plot_timeline(axes["T"], timeline)
    _plot_returns(axes["R"], returns)
    for name in "TR":
        axes[name].spines[["top", "right"]].set_visible(False)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=110)
    return content.getvalue()
