"""A defence run through the command line: `jaxshield audit`, then `shield`, each a new process."""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jaxshield
from benchmarks import trial
from benchmarks.comparison.worker import get_peak_gigabytes
from jaxshield import Policy
from jaxshield.attacks.zoo import Agent


def time_command(arguments: Sequence[str], cache: Path) -> tuple[float, float]:
    """Return the seconds and peak gigabytes of one command, which must exit with a verdict code."""
    start, environment = (
        time.perf_counter(),
        {**os.environ, "JAX_COMPILATION_CACHE_DIR": str(cache)},
    )
    command = [sys.executable, "-m", "jaxshield", *arguments]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[1], env=environment, stdout=2
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1, 3):
        raise ValueError(f"jaxshield {' '.join(arguments)} exited with wait status {status}.")
    return time.perf_counter() - start, get_peak_gigabytes(usage)


@dataclasses.dataclass(frozen=True)
class CommandLineDefence:
    """`arguments` name the policy and the attacked environment. `reload` loads the repair."""

    arguments: Sequence[str]
    reload: Callable[[Path], Policy]

    def __call__(self, agent: Agent, method: str, seed: int, episodes: int) -> dict[str, Any]:
        """Start with an empty compilation cache. Repair time includes validation."""
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            common_arguments = [
                *self.arguments,
                "--method",
                method,
                "--seed",
                str(seed),
                "--out",
                name,
            ]
            audit, repair = (
                time_command([c, *common_arguments], directory / "cache")
                for c in ("audit", "shield")
            )
            finding = jaxshield.load_finding(directory / "finding.json")
            outputs = [x for x in directory.glob("repaired.*") if len(x.suffixes) == 1]
            repaired = self.reload(outputs[0]) if outputs else agent.policy
        return {
            "audit_seconds": audit[0],
            "repair_seconds": repair[0],
            "peak_gigabytes": max(audit[1], repair[1]),
            **trial.score_finding(finding, agent, method),
            **trial.evaluate_policy(repaired, agent, seed, episodes),
        }
