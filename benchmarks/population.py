"""The `population` suite: `jaxshield benchmark` with its defaults, on the development split."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import cache
from benchmarks.trial import Row
from jaxshield.benchmark import load_agents, run_benchmark
from jaxshield.benchmark.measures import Estimate
from jaxshield.benchmark.runner import QUICK_SETTINGS
from jaxshield.report.terminal import ProgressPrinter


def run_suite(seed: int, quick: bool, third_party: Path | None) -> Iterator[Row]:
    """Yield the rows of the default audit, repair and guard, and of the label-leak check."""
    with ProgressPrinter() as progress:
        result = run_benchmark(
            agents=load_agents(quick=quick, third_party=third_party),
            seed=seed,
            cache_directory=cache.get_directory("population"),
            progress=progress,
            **(QUICK_SETTINGS if quick else {}),
        )
    for row in result.rows:
        estimate = Estimate(row["value"], row["low"], row["high"])
        yield Row(row["case"], row["method"], row["metric"], estimate, seeds=1)
