"""Every public function, command and notebook, on inputs of many sizes, on one core."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks import cache, profiling, workloads
from benchmarks.synthetic import Size
from benchmarks.trial import Row
from jaxshield.benchmark.measures import Estimate

SIZES = {
    "usual": Size((10, 10, 4), 100, 50_000),
    "wide": Size((20, 20, 10), 100, 500_000),
    "long": Size((10, 10, 4), 1000, 50_000),
    "widest": Size((84, 84, 4), 100, 5_000_000),
    "longest": Size((4,), 10_000, 10_000),
}
_TENFOLD = "wide", "long"
_WIDTHS = "usual", "wide", "widest"

WORKLOADS = {
    workloads.audit: tuple(SIZES),
    workloads.audit_clean: tuple(SIZES),
    workloads.audit_log: _WIDTHS,
    workloads.audit_channel: ("usual", *_TENFOLD),
    workloads.audit_folder: ("usual",),
    workloads.shield: ("usual", *_TENFOLD, "longest"),
    workloads.guard: tuple(SIZES),
    workloads.evaluate: tuple(SIZES),
    workloads.random_policy: ("usual", "long"),
    workloads.black_box: ("usual", *_TENFOLD),
    workloads.resumable: _WIDTHS,
    workloads.mine_patterns: _WIDTHS,
    workloads.screen_masks: ("usual", "wide"),
    workloads.fit_mask: _WIDTHS,
    workloads.explain_steps: ("usual", *_TENFOLD, "longest"),
    workloads.distill_policy: _WIDTHS,
    workloads.train: _WIDTHS,
    workloads.fit_action_decoder: _WIDTHS,
    workloads.policy_file: _WIDTHS,
    workloads.onnx_file: _WIDTHS,
    workloads.finding_file: _WIDTHS,
    workloads.report: tuple(SIZES),
}
"""The sizes at which each workload is profiled."""

_AGENT = "zoo/breakout-trojdrl --env zoo/breakout-trojdrl"
_COMMANDS = {
    "help": "--help",
    "zoo-list": "zoo list",
    "evaluate": f"evaluate {_AGENT}",
    "audit": f"audit {_AGENT} --out results",
    "shield": f"shield {_AGENT} --out results",
    "demo": "demo",
    "zoo-train": "zoo train inverted_double_pendulum-clean",
}
_IMPORTS = {
    "package": "import jaxshield",
    "jax": "import jax",
    "audit": "from jaxshield import audit",
    "everything": "from jaxshield import *",
}
_NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
_EXECUTE = "import sys, nbclient, nbformat; nbclient.execute(nbformat.read(sys.argv[1], 4))"

PROGRAMS = {
    **{f"import/{name}": ["-c", line] for name, line in _IMPORTS.items()},
    **{f"command/{name}": ["-m", "jaxshield", *x.split()] for name, x in _COMMANDS.items()},
    **{f"notebook/{path.stem}": ["-c", _EXECUTE, str(path)] for path in _NOTEBOOKS},
}
"""The interpreter's arguments for each program."""

_QUICK = (
    "import/audit",
    "command/help",
    "command/evaluate",
    "audit/usual",
    "audit/wide",
    "evaluate/usual",
    "evaluate/long",
    "policy_file/usual",
    "policy_file/wide",
)
_TIMEOUT_SECONDS = 600


def profile_case(case: str, seed: int, seconds: float = _TIMEOUT_SECONDS) -> profiling.Metrics:
    """Profile one of `PROGRAMS`, or "workload/size", for at most `seconds` of CPU time."""
    if case in PROGRAMS:
        return profiling.profile_command(
            PROGRAMS[case], seconds, repeat=case.startswith("command/")
        )
    workload, size = case.split("/")
    return profiling.profile_call(getattr(workloads, workload), SIZES[size], seed, seconds)


def generate_rows(method: str, metrics: Mapping[str, profiling.Metrics]) -> Iterator[Row]:
    """Yield each case's metrics and, at ten times the "usual" size, their growth."""
    for case, values in metrics.items():
        workload, size = case.split("/")
        baseline = metrics.get(f"{workload}/usual", {})
        if size in _TENFOLD and "repeat_s" in values and "repeat_s" in baseline:
            values = values | {
                "time_growth": values["repeat_s"] / baseline["repeat_s"],
                "memory_growth": values["peak_gigabytes"] / baseline["peak_gigabytes"],
            }
        yield from (Row(case, method, metric, Estimate(x), 1) for metric, x in values.items())


def run_suite(seed: int, quick: bool, third_party: Path | None) -> Iterator[Row]:
    """Run one process at a time, pinned to one core where the system allows it."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    calls = (
        f"{workload.__name__}/{size}" for workload, sizes in WORKLOADS.items() for size in sizes
    )
    metrics = {
        case: cache.get_or_compute(
            f"breadth-{case.replace('/', '-')}-{seed}", profile_case, case, seed
        )
        for case in (_QUICK if quick else (*calls, *PROGRAMS))
    }
    return generate_rows("cold-start", metrics)
