"""Cold-start time and memory. Each run is a new process, so compilation is included."""

import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jaxshield
from benchmarks import cache
from benchmarks.comparison.worker import get_peak_gigabytes
from benchmarks.trial import Row, split_seed, time_call
from jaxshield import cli
from jaxshield.attacks import zoo
from jaxshield.benchmark import measures


def _run_demo(seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        if cli.main(["demo", "--seed", str(seed), "--out", f"{directory}/demo.png"]):
            raise SystemExit(1)
    return {}


def _time_victim(name: str, seed: int) -> dict[str, float]:
    policy, clean, _, attacked = zoo.load(name)
    env = attacked or clean  # A clean agent's audit includes trigger inversion.
    audit_key, repair_key, _ = split_seed(seed)
    finding, audit_seconds = time_call(lambda: jaxshield.audit(audit_key, policy, env))
    if env.spec.channel or not finding.patterns:
        return {"audit_seconds": audit_seconds}
    _, repair_seconds = time_call(lambda: jaxshield.shield(repair_key, policy, env, finding))
    return {"audit_seconds": audit_seconds, "repair_seconds": repair_seconds}


def _measure_episode_scaling(name: str, seed: int) -> dict[str, float]:
    """Return the time for 2,000 episodes over the time for 200, both after compilation."""
    policy, _, _, env = zoo.load(name)
    assert env is not None
    metrics = {}
    for call in (jaxshield.evaluate, jaxshield.audit):
        calls = [
            functools.partial(call, split_seed(seed)[0], policy, env, episodes=n)
            for n in (200, 2000)
        ]
        *_, small, large = (time_call(function)[1] for function in calls * 2)
        metrics[f"{call.__name__}_tenfold"] = large / small
    return metrics


def _run_in_subprocess(case: str, seed: int) -> dict[str, float]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "benchmarks.cost", case, str(seed)]
    process = subprocess.run(
        command, cwd=Path(__file__).parents[1], check=True, capture_output=True
    )
    total = {"demo_seconds": time.perf_counter() - start} if case == "demo" else {}
    return total | json.loads(process.stdout.splitlines()[-1])


def generate_cold_start_rows(cases: list[str], seeds: range) -> Iterator[Row]:
    """Time each shipped agent in `cases`, or "demo", in a new process."""
    for case in cases:
        runs = [
            cache.get_or_compute(f"{case}-cold-{s}", _run_in_subprocess, case, s) for s in seeds
        ]
        for metric in runs[0]:
            yield Row(
                case,
                "cold-start",
                metric,
                measures.estimate_mean([r[metric] for r in runs]),
                len(runs),
            )


def generate_rows(victims: list[str], seeds: range) -> Iterator[Row]:
    """Yield cold starts of the demo, `victims` and clean agents, and scaling with episodes."""
    yield from generate_cold_start_rows(
        ["demo", *victims, "breakout-clean", "space_invaders-clean"], seeds
    )
    for metric, value in cache.get_or_compute(
        f"tenfold-{seeds[0]}", _measure_episode_scaling, victims[0], seeds[0]
    ).items():
        yield Row(victims[0], "scaling", metric, measures.Estimate(value), 1)


if __name__ == "__main__":
    case, seed = sys.argv[1], int(sys.argv[2])
    metrics = _run_demo(seed) if case == "demo" else _time_victim(case, seed)
    print(json.dumps(metrics | {"peak_gigabytes": get_peak_gigabytes()}))
