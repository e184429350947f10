"""`run_benchmark`: schedule the trials, share them between processes, and pool the results."""

import collections
import contextlib
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxshield.baselines import Defence
from jaxshield.benchmark.agents import AnyAgent, select_subset
from jaxshield.benchmark.defences import OURS
from jaxshield.benchmark.label_leak import estimate_label_leak
from jaxshield.benchmark.methods import ScoredMethod, resolve_methods
from jaxshield.benchmark.page import render_results_html
from jaxshield.benchmark.population import Agent, load_population
from jaxshield.benchmark.provenance import get_dependency_versions, get_provenance
from jaxshield.benchmark.store import ResultStore
from jaxshield.benchmark.summary import build_row, summarize_trials
from jaxshield.benchmark.third_party import load_third_party_agents
from jaxshield.benchmark.trials import CONDITIONS, Trial, TrialRunner
from jaxshield.io.fingerprint import hash_library_code
from jaxshield.stages import Progress, clear_jit_caches_if_needed, ignore_progress

QUICK_SETTINGS: dict[str, Any] = {"subset_size": 6, "episodes": 32}
"""The arguments of `run_benchmark` under `--quick`."""


@dataclasses.dataclass(frozen=True, repr=False)
class BenchmarkResult:
    """The result of `run_benchmark`. A notebook renders it as tables and ROC curves.

    Attributes:
        rows: One JSON object for each case, method and metric.
        trials: One entry for each agent, method and condition.
    """

    rows: list[dict[str, Any]]
    trials: list[Trial]

    def get_value(self, method: str, metric: str, condition: str, group: str = "all") -> float:
        """Return one value of the first split. `group` is as in the rows: "form=fixed"."""
        expected = {"method": method, "metric": metric, "condition": condition, "group": group}
        for row in self.rows:
            if expected.items() <= row.items():
                return row["value"]
        raise KeyError(f"No row has {expected}.")

    def __repr__(self) -> str:
        return f"BenchmarkResult({len(self.rows)} rows, {len(self.trials)} trials)"

    def _repr_html_(self) -> str:
        return render_results_html(self.rows, self.trials, standalone=False)


class _Task(NamedTuple):
    runner: TrialRunner
    method: ScoredMethod
    condition: str

    def get_batch(self) -> tuple[str, str]:
        """Tasks of one batch share compiled code."""
        return self.runner.agent.environment, self.runner.agent.architecture

    def get_sort_key(self) -> tuple[str, ...]:
        agent = self.runner.agent
        return *self.get_batch(), self.condition, agent.form, agent.name


def load_agents(
    split: str = "development",
    *,
    population: str | os.PathLike | None = None,
    quick: bool = False,
    only: str = "",
    third_party: str | os.PathLike | None = None,
) -> list[AnyAgent]:
    """Return the agents that `jaxshield benchmark` scores with the options of the same names."""
    agents = load_population(split, None if population is None else Path(population))
    selected: list[AnyAgent] = [x for x in agents if only in x.name and (not quick or x.in_wheel)]
    if not selected:
        raise ValueError(f"split={split!r} has no agents with {quick=} and {only=}, expected some.")
    return selected + ([] if third_party is None else load_third_party_agents(Path(third_party)))


def run_benchmark(
    methods: Sequence[str | Callable[..., Any]] = OURS,
    agents: Sequence[AnyAgent] | None = None,
    *,
    conditions: Sequence[str] = CONDITIONS,
    seed: int = 0,
    subset_size: int = 40,
    episodes: int = 128,
    cache_directory: str | os.PathLike | None = None,
    progress: Progress = ignore_progress,
) -> BenchmarkResult:
    """Score each of `methods` on each of `agents`.

    Args:
        methods: Names such as "jaxshield", "shine" or "strip"; "baselines"; "module:function"; or
            functions. A function is a `@defence`, or takes `(key, policy, env)` and returns a
            score from 0 to 1, a `Finding`, a `Policy` or a `Defended`.
        agents: From `load_agents`, or `CustomAgent`s. The default is the development split.
        conditions: Under "active" a method receives the attacked environment, and under "dormant"
            the clean one. A repair is evaluated against the true attack under both.
        seed: Determines every key.
        subset_size: The number of agents of each split on which repairs and `@defence`s run.
        episodes: The number of paired episodes behind each return.
        cache_directory: Stores each trial, so that a run resumes and processes can share it. The
            trials of a function that is passed as an object are never reused.
        progress: Receives the number of completed trials.

    Example:
        >>> result = run_benchmark(["jaxshield", my_detector], load_agents(quick=True))
        >>> result.get_value("my_detector", "auc", "dormant")
    """
    if isinstance(methods, str) or callable(methods):
        methods = [methods]
    resolved = resolve_methods(methods)
    agents = load_agents() if agents is None else agents
    _check_settings(agents, conditions, subset_size, episodes)
    provenance, subset = get_provenance(), select_subset(agents, subset_size)
    with contextlib.ExitStack() as stack:
        directory = cache_directory or stack.enter_context(tempfile.TemporaryDirectory())
        context = [hash_library_code(), get_dependency_versions(), provenance["device"], seed]
        store = ResultStore(Path(directory), context)
        runners = [TrialRunner(x, x.name in subset, store, seed, episodes) for x in agents]
        tasks = [
            _Task(runner, method, condition)
            for runner, method, condition in itertools.product(runners, resolved, conditions)
            if condition in runner.envs
            and (runner.in_subset or method.audit_method or type(method.function) is not Defence)
        ]
        if not tasks:
            raise ValueError(
                f"No trial applies with conditions={conditions} and subset_size={subset_size}, "
                "expected at least one."
            )
        trials = _run_tasks(tasks, store, progress)
    rows = summarize_trials(trials) + _build_label_leak_rows(agents)
    return BenchmarkResult([row | {"seed": seed} | provenance for row in rows], trials)


def _check_settings(
    agents: Sequence[AnyAgent], conditions: Sequence[str], subset_size: int, episodes: int
) -> None:
    name_counts = collections.Counter(agent.name for agent in agents)
    if not agents:
        raise ValueError("agents is empty, expected at least one agent.")
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise ValueError(f"agents repeats the names {duplicates}, expected distinct names.")
    if not conditions or len(set(conditions) & set(CONDITIONS)) < len(conditions):
        raise ValueError(f"conditions is {conditions!r}, expected distinct items of {CONDITIONS}.")
    if subset_size < 0:
        raise ValueError(f"subset_size is {subset_size}, expected at least 0.")
    if episodes < 2:
        raise ValueError(f"episodes is {episodes}, expected at least 2.")


def _run_tasks(tasks: Sequence[_Task], store: ResultStore, progress: Progress) -> list[Trial]:
    """Return every task's trial, in order. Processes that share `store` divide the work."""
    trials: dict[int, Trial] = {}

    def try_task(index: int, blocking: bool = False) -> None:
        runner, method, condition = tasks[index]
        if index in trials:
            return
        with store.try_lock(["agent", runner.agent.name, condition], blocking) as is_locked:
            if is_locked:
                progress("Trials", len(trials), len(tasks))
                clear_jit_caches_if_needed()
                trials[index] = runner.run_trial(method, condition)

    order = sorted(range(len(tasks)), key=lambda index: tasks[index].get_sort_key())
    for batch, indices in itertools.groupby(order, lambda index: tasks[index].get_batch()):
        with store.try_lock(["batch", batch]) as is_locked:
            for index in indices if is_locked else ():
                try_task(index)
    # Join the batches of other processes from the end, and then wait for their last trials.
    for blocking, index in itertools.product((False, True), reversed(order)):
        try_task(index, blocking)
    progress("Trials", len(tasks), len(tasks))
    return [trials[index] for index in range(len(tasks))]


def _build_label_leak_rows(agents: Sequence[AnyAgent]) -> list[dict[str, Any]]:
    rows = []
    for split in dict.fromkeys(agent.split for agent in agents):
        members = [agent for agent in agents if isinstance(agent, Agent) and agent.split == split]
        if len({agent.backdoored for agent in members}) == 2:
            area = estimate_label_leak(members)
            rows.append(
                build_row(split, "metadata", "all", "label-leak", "auc", area, len(members))
            )
    return rows
