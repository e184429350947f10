"""Result tables. `python -m benchmarks.tables` fills the docs' tables and plots from `results/`."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import actions, curves
from jaxshield.io.files import write_atomically

Rows = Sequence[dict[str, Any]]

PAGE = Path(__file__).parents[1] / "docs" / "results.md"
_RESULTS = Path(__file__).parent / "results"
_TABLE = re.compile(r"(<!-- table (\w+)(?: (\S+))?: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _format_cell(row: dict[str, Any] | None) -> str:
    if row is None:
        return ""
    digits = (
        1
        if row["metric"].endswith(("clean_return", "attacked_return", "random_return", "seconds"))
        else 3
    )
    if row["metric"].endswith(("steps", "per_second")):
        digits = 0
    if row["metric"] in ("time_ms", "step_rate", "speedup", "throughput_ratio"):
        digits = 0 if row["value"] >= 100 else 2
    value, low, high = (row[name] for name in ("value", "low", "high"))
    interval = "" if low is None or low == high else f" [{low:.{digits}f}, {high:.{digits}f}]"
    return f"{value:.{digits}f}{interval}"


def format_listing(rows: Rows) -> str:
    """Return one aligned line for each row."""
    lines = [("case", "method", "metric", "value [95% interval]")]
    lines += [(row["case"], row["method"], row["metric"], _format_cell(row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines
    )


def format_markdown(rows: Rows, metrics: Sequence[str]) -> str:
    """Return a column for each metric, and a row for each case and method that has the first."""
    rows_by_key = {(row["case"], row["method"], row["metric"]): row for row in rows}
    lines = [["case", "method", *(f"`{m}`" for m in metrics)], ["---"] * (len(metrics) + 2)]
    for case, method, metric in rows_by_key:
        if metric == metrics[0]:
            lines.append(
                [case, method, *(_format_cell(rows_by_key.get((case, method, m))) for m in metrics)]
            )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def fill_tables(page: str) -> str:
    """Insert a table between each `<!-- table SUITE: METRICS -->` and `<!-- end -->`.

    `<!-- table SUITE CASES: METRICS -->` selects the cases that match a regular expression.
    """

    def render_table(match: re.Match[str]) -> str:
        rows = json.loads((_RESULTS / f"{match[2]}.json").read_bytes())
        rows = [row for row in rows if re.fullmatch(match[3] or ".*", row["case"])]
        return match[1] + format_markdown(rows, match[4].split()) + match[5]

    return _TABLE.sub(render_table, page)


if __name__ == "__main__":
    for page in PAGE.parent.glob("*.md"):
        write_atomically(page, fill_tables(page.read_text("utf-8")).encode())
    curves.plot_curves(
        json.loads((_RESULTS / "search.json").read_bytes()), PAGE.with_name("tdsr.png")
    )
    actions.plot_actions(
        json.loads((_RESULTS / "patch.json").read_bytes()), PAGE.with_name("actions.png")
    )
