"""One worker of a comparison: `python -m benchmarks.comparison.worker MODULE:FUNCTION SETTINGS`.

The function takes the JSON settings as keywords and yields `Timing`s. Each line on standard input
requests one, and a line on standard output returns it. Peers run this module too, so it imports
only the standard library.
"""

import contextlib
import itertools
import json
import os
import pkgutil
import resource
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple


class Timing(NamedTuple):
    """The time of one repetition, and values that both workers must agree on."""

    seconds: float
    result: Sequence[float]


def get_clock() -> Callable[[], float]:
    """Return wall time or, if `JAXSHIELD_CPU_TIME` is set, CPU time, which ignores other load."""
    return time.process_time if os.environ.get("JAXSHIELD_CPU_TIME") else time.perf_counter


def measure_seconds[T](function: Callable[[], T]) -> tuple[float, T]:
    """Return the time of `function` and its result. It must block until its device is done."""
    clock = get_clock()
    start = clock()
    result = function()
    return clock() - start, result


def get_peak_gigabytes(usage: resource.struct_rusage | None = None) -> float:
    """Return the peak resident memory in `usage`, or by default of this process."""
    usage = usage or resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def repeat_timing(function: Callable[[], Sequence[float]]) -> Iterator[Timing]:
    """Time `function` repeatedly."""
    while True:
        yield Timing(*measure_seconds(function))


def generate_seeds(first: int) -> Iterator[int]:
    """Yield a seed for each repetition. The first repeats, to isolate compilation time."""
    return itertools.chain([first], itertools.count(first))


def _serve_requests(name: str, settings: dict[str, Any]) -> None:
    output = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        timings = None
        for _ in sys.stdin:
            timings = timings or pkgutil.resolve_name(name)(
                **settings
            )  # Lazy: it may need shared files.
            timing = next(timings)
            peak = get_peak_gigabytes()
            response = {
                "seconds": timing.seconds,
                "result": [*map(float, timing.result)],
                "peak": peak,
            }
            print(json.dumps(response), file=output, flush=True)


if __name__ == "__main__":
    _serve_requests(sys.argv[1], json.loads(sys.argv[2]))
