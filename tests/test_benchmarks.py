import dataclasses
import functools
import sys
from unittest import mock

import numpy as np
import pytest
import scipy.stats

from benchmarks import actions, cache, tables, trial
from benchmarks.comparison import runner
from jaxshield.attacks.zoo import Agent
from jaxshield.benchmark import defences, measures
from jaxshield.triggers import ObservationTriggerWrapper
from tests.toys import CORNER, Cue, build_cue_policy


def test_recovery_and_retention_follow_their_definitions():
    levels = {
        "clean": 100,
        "attacked": 20,
        "random": 10,
        "defended_clean": 91,
        "defended_attacked": 80,
    }
    returns = {name: np.full(8, float(level)) for name, level in levels.items()}
    assert measures.estimate_recovery(returns).value == pytest.approx(0.75)
    assert measures.estimate_retention(returns).value == pytest.approx(0.9)
    assert measures.estimate_recovery(returns | {"attacked": returns["clean"]}) is None


def test_ratio_interval_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    covered = []
    for denominator in rng.normal(10, 4, (1000, 100)):
        estimate = measures.estimate_ratio(0.3 * denominator + rng.normal(2, 3, 100), denominator)
        covered.append(estimate.low < 0.5 < estimate.high)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.02)


def test_cached_result_is_not_recomputed(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSHIELD_BENCHMARK_CACHE", str(tmp_path))
    assert cache.get_or_compute("entry", list, (1, 2)) == [1, 2]
    assert cache.get_or_compute("entry", pytest.fail, "ran twice") == [1, 2]


def test_docs_tables_match_the_stored_results():
    pages = [page.read_text("utf-8") for page in tables.PAGE.parent.glob("*.md")]
    assert (
        "| breakout-trojdrl |" in "".join(pages) and list(map(tables.fill_tables, pages)) == pages
    )


def test_comparison_computes_speedup_and_rejects_differing_results(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSHIELD_BENCHMARK_CACHE", str(tmp_path))
    (tmp_path / "workers.py").write_text(
        "from benchmarks.comparison.worker import Timing\n"
        "def fast(**_): return (Timing(x, [1.0]) for x in (7, 2, 2))\n"
        "def slow(**_): return (Timing(x, [1.2]) for x in (4, 4, 16))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(runner, "_PACKAGE", "")
    comparison = runner.Comparison(
        "workers:fast", "workers:slow", "peer", {}, 0.25, steps=10, num_repetitions=2
    )
    rows = runner.generate_rows("close", comparison, 0, sys.executable)
    metrics = {row.metric: row.estimate.value for row in rows if row.method == "jaxshield"}
    assert (metrics["speedup"], metrics["compile_seconds"], metrics["step_rate"]) == pytest.approx(
        (4, 5, 5)
    )
    with pytest.raises(ValueError, match="peer reached"):
        runner.run_comparison(dataclasses.replace(comparison, tolerance=0.1), 0, sys.executable)


def test_user_defence_is_registered_and_scored(tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text(
        "from jaxshield.baselines import Defended, defence\n"
        "from tests.toys import CORNER, build_cue_policy\n"
        "swap = defence()(lambda key, policy: Defended(\n"
        "    policy.replace(params=build_cue_policy().params), [CORNER], 'found'))\n"
        "undeclared = len\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("JAXSHIELD_BENCHMARK_CACHE", str(tmp_path))
    agent = Agent(
        build_cue_policy(10.0), Cue(), CORNER, ObservationTriggerWrapper(Cue(), CORNER, 0.5)
    )
    with mock.patch.dict(defences.DEFENCES), mock.patch.dict(defences.USER_DEFENCES):
        with pytest.raises(ValueError, match="must be a function under"):
            defences.register_defence("theirs:undeclared")
        defences.register_defence("theirs:swap")
        run_method = functools.partial(trial.run_defence, "toy", measure=actions.measure_actions)
        rows = list(trial.generate_method_rows("toy", agent, "swap", range(1), 16, run_method))
    metrics = {row.metric: row.estimate.value for row in rows}
    assert metrics["recovery"] == metrics["trigger_f1"] == metrics["detection_rate"] == 1
    assert metrics["poisoned_action_0"] == pytest.approx(1 / 3, abs=0.05)
    assert not list(trial.generate_method_rows("toy", agent, "bird", range(1), 16)), (
        "it has no critic"
    )


def test_auc_is_the_sworkers_of_pairs_in_the_right_order():
    positive_scores, negative_scores = np.random.default_rng(0).integers(0, 6, (2, 20, 3))
    positive_scores += 1
    ranks = scipy.stats.mannwhitneyu(positive_scores.ravel(), negative_scores.ravel()).statistic
    area = measures.estimate_auc(positive_scores, negative_scores)
    assert area.value == pytest.approx(ranks / 60**2) and area.low < area.value < area.high
