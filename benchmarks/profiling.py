"""CPU time and peak memory of a call or a command, measured in a new process with limits."""

import contextlib
import itertools
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import jax
import psutil

import jaxshield
from benchmarks import synthetic, workloads

Metrics = dict[str, float]
Workload = Callable[[workloads.Case], workloads.Call]

_MAX_GIGABYTES = 7
_MAX_REPEATED_SECONDS = 120  # A call that takes more seconds than this is not repeated.


def _monitor_process(pid: int, is_running: Callable[[], bool], seconds: float) -> Metrics:
    """Sample a process and its children until it exits. Kill them past the time or memory limit."""
    peak, processes = 0.0, []
    for sample in itertools.takewhile(lambda _: is_running(), itertools.count()):
        with contextlib.suppress(psutil.NoSuchProcess):
            if sample % 50 == 0:  # Finding children reads every process of the machine.
                processes = [process := psutil.Process(pid), *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in processes) / 1e9)
            cpu_seconds = sum(sum(member.cpu_times()[:2]) for member in processes)
            if cpu_seconds > seconds or peak > _MAX_GIGABYTES:
                for member in processes:
                    member.kill()
                return {"peak_gigabytes": peak, "stopped_s": cpu_seconds}
        time.sleep(0.1)
    return {"peak_gigabytes": peak}


def _time_calls(
    workload: Workload, size: synthetic.Size, seed: int, directory: Path, out: Connection
) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    call = workload(workloads.Case(size, seed, directory))
    jax.block_until_ready(jax.live_arrays())
    for metric in ("first_s", "repeat_s"):
        start = time.process_time()
        result = jax.block_until_ready(call())
        out.send({metric: (seconds := time.process_time() - start)})
        if isinstance(result, jaxshield.Finding):
            out.send({"found": float(result.verdict == "found")})
        if seconds > _MAX_REPEATED_SECONDS:
            break


def profile_call(workload: Workload, size: synthetic.Size, seed: int, seconds: float) -> Metrics:
    """Profile a first call, which compiles, and a second. Imports are excluded."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as directory, receiver, sender:
        arguments = workload, size, seed, Path(directory), sender
        child = context.Process(target=_time_calls, args=arguments, daemon=True)
        child.start()
        assert child.pid is not None
        metrics = _monitor_process(child.pid, child.is_alive, seconds)
        child.join()
        while receiver.poll():
            metrics |= receiver.recv()
    if child.exitcode and "stopped_s" not in metrics:
        raise ValueError(f"{workload.__name__} failed at {size} with exit code {child.exitcode}.")
    return metrics


def profile_command(arguments: Sequence[str], seconds: float, repeat: bool) -> Metrics:
    """Profile `python ARGUMENTS` with an empty compilation cache and, if `repeat`, a warm one."""

    def get_child_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    metrics: Metrics = {}
    with tempfile.TemporaryDirectory() as cache:
        environment = {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PLATFORMS": "cpu"}
        environment["PYTHONPATH"] = str(Path(jaxshield.__file__).parents[1])
        environment |= {
            k: x for k, x in os.environ.items() if k not in environment and k[:4] != "JAX_"
        }
        for metric in ("first_s", "repeat_s")[: 1 + repeat]:
            with tempfile.TemporaryDirectory() as directory:
                start, command = get_child_seconds(), [sys.executable, *arguments]
                child = subprocess.Popen(
                    command, cwd=directory, env=environment, stdout=subprocess.DEVNULL
                )
                usage = _monitor_process(child.pid, lambda: child.poll() is None, seconds)  # noqa: B023
                status = child.wait()
            metrics = usage | metrics
            if "stopped_s" in usage:
                break
            if status not in ((0, 1, 3) if arguments[0] == "-m" else (0,)):  # Verdict codes.
                raise ValueError(f"python {' '.join(arguments)} exited with status {status}.")
            metrics[metric] = get_child_seconds() - start
    return metrics
