"""`jaxshield benchmark`."""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

from jaxshield.benchmark import load_agents, run_benchmark
from jaxshield.benchmark.defences import OURS
from jaxshield.benchmark.page import render_results_html
from jaxshield.benchmark.runner import QUICK_SETTINGS
from jaxshield.benchmark.trials import CONDITIONS
from jaxshield.commands.status import INCOMPLETE, strip_control_codes
from jaxshield.io.files import require_writable, write_atomically, write_json_list
from jaxshield.report.terminal import ProgressPrinter


def _format_row(row: dict[str, Any]) -> str:
    interval = "" if row["low"] is None else f" [{row['low']:.2f}, {row['high']:.2f}]"
    return (
        f"{row['split']:12} {row['condition']:9} {row['method']:16} {row['metric']:20} "
        f"{row['value']:.2f}{interval}, n = {row['agents']}"
    )


def run_command(args: argparse.Namespace) -> int:
    """Score the methods, and write the rows, the trials and the page to `args.out`."""
    for path in args.defence:
        if ":" not in path:
            raise ValueError(f"--defence is {path!r}, expected module:function.")
    sys.path.append(str(Path.cwd()))  # Last, so that no local file shadows a library.
    agents = load_agents(
        args.split,
        population=args.population,
        quick=args.quick,
        third_party=args.third_party,
        only=args.only,
    )
    args.out.mkdir(parents=True, exist_ok=True)
    paths = [args.out / name for name in ("results.json", "trials.json", "report.html")]
    for output_path in paths:
        require_writable(output_path)
    settings = dict(QUICK_SETTINGS if args.quick else {})
    settings |= {x: value for x in QUICK_SETTINGS if (value := getattr(args, x)) is not None}
    with ProgressPrinter() as progress:
        result = run_benchmark(
            [*args.method, *args.defence] or OURS,
            agents,
            conditions=[args.condition] if args.condition else CONDITIONS,
            seed=args.seed,
            cache_directory=args.out / "cache",
            progress=progress,
            **settings,
        )
    results_path, trials_path, report_path = paths
    write_json_list(results_path, result.rows)
    write_json_list(trials_path, map(dataclasses.asdict, result.trials))
    write_atomically(report_path, render_results_html(result.rows, result.trials).encode())
    for row in result.rows:
        if row["group"] == "all":
            print(strip_control_codes(_format_row(row)))
    print(f"Wrote {results_path}, {trials_path} and {report_path}")
    failures = [trial for trial in result.trials if trial.status == "error"]
    if failures:
        first = failures[0]
        message = (
            f"jaxshield: {len(failures)} of {len(result.trials)} trials raised an exception. The "
            f"first is {first.method} on {first.agent}: {first.message}"
        )
        print(strip_control_codes(message), file=sys.stderr)
    return INCOMPLETE if failures else 0
