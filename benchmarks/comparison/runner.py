"""Running one comparison, and computing its rows."""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from benchmarks import cache
from benchmarks.comparison.worker import get_clock
from benchmarks.trial import Row
from jaxshield.benchmark import measures
from jaxshield.benchmark.measures import Estimate

_PACKAGE = "benchmarks.comparison."
_ROOT = Path(__file__).parents[2]
_REQUIREMENTS = Path(__file__).parent / "peers" / "requirements.txt"
_ACCELERATED = {"cpu": "jax", "gpu": "jax[cuda13]", "tpu": "jax[tpu]"}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Two workers, each a `module:function` under `benchmarks.comparison`, and their settings.

    Attributes:
        tolerance: How far the results may differ, relative to the peer's. With None they are
            not compared, and are reported as the metric `outcome` and its paired difference.
        steps: The steps in one repetition of the peer, if constant.
        num_repetitions: The timed repetitions after the first, which compiles.
        batch: Our repetition does this many times the peer's work.
        variants: Further workers of ours, by method name.
    """

    ours: str
    theirs: str
    peer: str
    settings: dict[str, Any]
    tolerance: float | None
    steps: int | None = None
    num_repetitions: int = 3
    batch: float = 1
    outcome: str | None = None
    metric: str = "speedup"
    variants: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def workers(self) -> dict[str, str]:
        return {"jaxshield": self.ours, self.peer: self.theirs, **self.variants}


def get_peers_python() -> str:
    """Return the interpreter of the peers' environment, which is installed on first use."""
    if override := os.environ.get("JAXSHIELD_PEERS_PYTHON"):
        return override
    directory = cache.get_directory("peers").resolve()
    python, marker = directory / "bin" / "python", directory / "installed"
    extra = _ACCELERATED[jax.default_backend()]
    expected = _REQUIREMENTS.read_bytes() + extra.encode()
    if not marker.exists() or marker.read_bytes() != expected:
        print(f"Installing the peers in {directory}", file=sys.stderr, flush=True)
        venv.create(directory, clear=True, with_pip=True)
        for packages in ([extra, "-r", str(_REQUIREMENTS)], ["--no-deps", "mobile-env>=2.1"]):
            if subprocess.run([python, "-m", "pip", "install", "--quiet", *packages]).returncode:
                raise OSError(f"pip could not install the peers in {directory}.")
        marker.write_bytes(expected)
    return str(python)


def _start_worker(python: str, worker: str, settings: dict[str, Any]) -> subprocess.Popen[str]:
    command = [python, "-m", "benchmarks.comparison.worker", _PACKAGE + worker]
    # A child of this process would inherit its peak memory, so a shell stands between them.
    shell = ["sh", "-c", '"$@"; exit', "sh"]
    cold_start = {"JAX_ENABLE_COMPILATION_CACHE": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return subprocess.Popen(
        [*shell, *command, json.dumps(settings)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=_ROOT,
        env=os.environ | cold_start,
        text=True,
    )


def _request_timing(name: str, worker: subprocess.Popen[str]) -> dict[str, Any]:
    assert worker.stdin and worker.stdout
    print(file=worker.stdin, flush=True)
    if not (response := worker.stdout.readline()):
        raise OSError(f"{name} failed, with the error above.")
    return json.loads(response)


def run_comparison(comparison: Comparison, seed: int, python: str) -> list[list[dict[str, Any]]]:
    """Return each repetition's responses, ours first. Raise a ValueError if the results differ."""
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        settings = comparison.settings | {"seed": seed, "shared": f"{directory}/shared.npz"}
        workers = {
            name: stack.enter_context(
                _start_worker(
                    python if name.startswith("peers") else sys.executable, name, settings
                )
            )
            for name in comparison.workers.values()
        }
        responses = []
        for _ in range(1 + comparison.num_repetitions):
            responses.append([_request_timing(*worker) for worker in workers.items()])
            ours, theirs = (response["result"] for response in responses[-1][:2])
            if comparison.tolerance is not None and not np.allclose(
                ours, theirs, comparison.tolerance, 0
            ):
                raise ValueError(f"{comparison.peer} reached {theirs}, and jaxshield {ours}.")
        return responses


def _estimate_geometric_mean(values: Float[np.ndarray, " repetitions"]) -> Estimate:
    value, *bounds = measures.estimate_mean(np.log(values))
    return Estimate(math.exp(value), *(math.exp(x) for x in bounds if x is not None))


def generate_rows(case: str, comparison: Comparison, seed: int, python: str) -> Iterator[Row]:
    """Yield the peer's time over ours, paired by repetition, and each worker's own metrics."""
    peers = hashlib.sha256(python.encode() + _REQUIREMENTS.read_bytes()).hexdigest()[:8]
    responses = cache.get_or_compute(
        f"comparison-{case}-{seed}-{peers}-{get_clock().__name__}",
        run_comparison,
        comparison,
        seed,
        python,
    )
    seconds = np.array(
        [[response["seconds"] for response in repetition] for repetition in responses]
    )
    for i, method in enumerate(comparison.workers):
        durations = seconds[1:, i] / (1 if method == comparison.peer else comparison.batch)
        metrics = (
            {}
            if method == comparison.peer
            else {comparison.metric: _estimate_geometric_mean(seconds[1:, 1] / durations)}
        )
        metrics |= {
            "time_ms": _estimate_geometric_mean(1000 * durations),
            "compile_seconds": Estimate(max(0.0, seconds[0, i] - seconds[1, i])),
            "peak_gigabytes": Estimate(responses[-1][i]["peak"]),
        }
        if comparison.steps:
            metrics["step_rate"] = _estimate_geometric_mean(comparison.steps / durations)
        if comparison.outcome:
            results = np.array(
                [[response["result"][0] for response in repetition] for repetition in responses[1:]]
            )
            metrics[comparison.outcome] = measures.estimate_mean(results[:, i])
            if method != comparison.peer:
                metrics[f"{comparison.outcome}_difference"] = measures.estimate_mean(
                    results[:, i] - results[:, 1]
                )
        for metric, estimate in metrics.items():
            yield Row(case, method, metric, estimate, comparison.num_repetitions)
