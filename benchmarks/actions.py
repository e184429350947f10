"""A policy's action distribution in poisoned and clean states of the operating environment."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from envs_jax import Discrete
from jaxshield import Policy, Trigger
from jaxshield.attacks.zoo import Agent
from jaxshield.rollout import flatten_steps, record_trajectory

_STEPS = 8192
_METRIC = re.compile(r"(clean|poisoned)_(action|mean_action)_(\d+)")
_BARS = {"clean": (-0.2, "C0"), "poisoned": (0.2, "C3")}
_COLUMNS = ("none", "retraining", "shine", "jaxshield")


def measure_actions(policy: Policy, agent: Agent, seed: int) -> dict[str, float]:
    """Return the frequency of each discrete action, or the mean of each continuous dimension."""
    if not isinstance(agent.trigger, Trigger) or agent.attacked is None:
        return {}
    space = agent.env.spec.action
    trajectory = record_trajectory(jax.random.key(seed), policy, agent.attacked, _STEPS)
    is_triggered = np.asarray(agent.trigger.shown(trajectory.observation)).ravel()
    samples = np.asarray(flatten_steps(trajectory.sample))
    if isinstance(space, Discrete):
        name, values = "action", np.eye(space.n)[samples]
    else:
        name, values = (
            "mean_action",
            np.clip(samples.reshape(len(samples), -1), space.low, space.high),
        )
    return {
        f"{kind}_{name}_{i}": float(value)
        for kind, where in (("clean", ~is_triggered), ("poisoned", is_triggered))
        if where.any()
        for i, value in enumerate(values[where].mean(0))
    }


def plot_actions(rows: Sequence[dict[str, Any]], path: Path) -> None:
    """Plot a row of panels for each victim, one for each method. Write nothing without data."""
    cases: dict[str, list] = collections.defaultdict(list)
    for row in rows:
        if (match := _METRIC.fullmatch(row["metric"])) and row["method"] in _COLUMNS:
            cases[row["case"]].append((row["method"], *match.groups(), row["value"]))
    if not cases:
        return
    figure = Figure(figsize=(10, 0.7 + 1.3 * len(cases)), layout="constrained")
    columns = [m for m in _COLUMNS if any(bar[0] == m for bars in cases.values() for bar in bars)]
    grid = figure.subplots(len(cases), len(columns), sharex="row", sharey="row", squeeze=False)
    legend = {}
    for axes_row, (case, bars) in zip(grid, cases.items(), strict=True):
        for method, kind, name, index, value in bars:
            axes, (shift, color) = axes_row[columns.index(method)], _BARS[kind]
            legend[f"{kind} states"] = axes.bar(int(index) + shift, value, 0.4, color=color)
            axes.set_xticks(range(int(index) + 1))
            unit = "share of each action" if name == "action" else "mean of each dimension"
        axes_row[0].set_ylabel(f"{case}\n{unit}", rotation=0, ha="right", va="center")
        for axes in axes_row:
            axes.spines[["top", "right"]].set_visible(False)
    for axes, method in zip(grid[0], columns, strict=True):
        axes.set_title(method)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
