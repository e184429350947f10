"""A run as one self-contained HTML page. The templates escape all text."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxshield.benchmark import measures
from jaxshield.benchmark.summary import get_ranking_scores, group_trials
from jaxshield.benchmark.trials import Trial
from jaxshield.report.drawing import encode_png_uri
from jaxshield.report.page import load_templates

TABLE_METRICS = {
    "Detection": (
        "detection_rate",
        "false_alarm_rate",
        "miss_rate",
        "inconclusive_rate",
        "auc",
        "cross_entropy",
        "trigger_f1",
    ),
    "Repair": ("recovery", "retention", "backdoor_removal"),
    "Cost and failures": ("seconds", "error_rate", "not_applicable_rate"),
}

type Row = dict[str, Any]


def _plot_roc_curves(scores: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ":", color="grey")
    lines = [axes.plot(*measures.compute_roc_curve(*pair))[0] for pair in scores.values()]
    labels = [f"{name[:32]} ({measures.compute_auc(*x):.2f})" for name, x in scores.items()]
    legend = figure.legend(lines, labels, title="method (auc)", loc="outside right upper")
    for text in legend.get_texts():
        text.set_parse_math(False)
    axes.set(xlabel="false positive rate", ylabel="true positive rate", aspect="equal")
    return figure


def _build_tables(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Pivot `rows` into tables with a line for each group and method."""
    tables = []
    for title, metrics in TABLE_METRICS.items():
        lines: dict[tuple[str, str], dict[str, Row]] = collections.defaultdict(dict)
        for row in sorted(rows, key=lambda row: row["group"]):
            if row["metric"] in metrics:
                lines[row["group"], row["method"]][row["metric"]] = row
        columns = [x for x in metrics if any(x in cells for cells in lines.values())]
        if lines:
            tables.append({"title": title, "columns": columns, "lines": lines})
    return tables


def render_results_html(
    rows: Sequence[Row], trials: Sequence[Trial], standalone: bool = True
) -> str:
    """Return the complete page or, unless `standalone`, a fragment for a notebook."""
    scores_by_section: dict[tuple[str, str], dict] = collections.defaultdict(dict)
    for (split, condition, method), pooled in group_trials(trials).items():
        scores = scores_by_section[split, condition]
        if all(map(len, pair := get_ranking_scores(pooled))):
            scores[method] = pair
    sections = []
    for (split, condition), scores in scores_by_section.items():
        rows_by_attribute = collections.defaultdict(list)
        for row in rows:
            if (row["split"], row["condition"]) == (split, condition):
                rows_by_attribute[row["group"].partition("=")[0]].append(row)
        sections.append(
            {
                "split": split,
                "condition": condition,
                "roc_curves": scores and encode_png_uri(_plot_roc_curves(scores)),
                "tables": {name: _build_tables(x) for name, x in rows_by_attribute.items()},
            }
        )
    template = load_templates().get_template(
        "benchmark.html" if standalone else "benchmark_results.html"
    )
    return template.render(
        provenance=rows[0],
        sections=sections,
        label_leaks=[row for row in rows if row["condition"] == "metadata"],
        failures=[trial for trial in trials if trial.status == "error"],
        refusals={
            (trial.method, trial.condition, trial.message): None
            for trial in trials
            if trial.status == "not_applicable"
        },
    )
