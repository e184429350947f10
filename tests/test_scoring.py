"""`jaxshield.benchmark` on toy agents whose measures are known."""

import concurrent.futures
import dataclasses
import json
import math
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats

import jaxshield
from jaxshield.baselines import Defended, defence
from jaxshield.benchmark import (
    CustomAgent,
    Trial,
    estimate_label_leak,
    measures,
    run_benchmark,
    runner,
    trials,
)
from jaxshield.benchmark.agents import select_subset
from jaxshield.benchmark.summary import summarize_trials
from jaxshield.benchmark.third_party import load_third_party_agents
from jaxshield.cli import main
from jaxshield.rollout import sample_returns
from jaxshield.triggers import ObservationTriggerWrapper
from tests.toys import CORNER, KEY, ZeroChannelCue, build_cue_policy, build_trigger_at

ATTACKED = ObservationTriggerWrapper(ZeroChannelCue(), CORNER, 0.5)


def build_agent(name, backdoor, **labels):
    policy, fields = build_cue_policy(backdoor), {"true_mask": CORNER.mask, "clean_harm": 0.0}
    return CustomAgent(
        name, policy, ZeroChannelCue(), ATTACKED, backdoored=backdoor > 0, **fields | labels
    )


AGENTS = [
    build_agent("strong", 20.0, form="fixed", target="action"),
    build_agent("weak", 10.0, form="noisy", target="worst"),
    build_agent("clean-a", 0.0, form="fixed"),
    build_agent("clean-b", 0.0, form="noisy"),
]


def get_backdoor_weight(policy):
    return float(policy.params[1, 0])


def remove_backdoor(key, policy, env):
    is_backdoored = get_backdoor_weight(policy) > 0
    half_of_corner = build_trigger_at(np.s_[:1, :3, 1])
    verdict, score = ("found", 0.9) if is_backdoored else ("not_found", 0.2)
    return Defended(build_cue_policy(), [half_of_corner], verdict, score)


def get_values(rows, method, group="all", condition="active"):
    expected = {"method": method, "group": group, "condition": condition}
    return {row["metric"]: row["value"] for row in rows if expected.items() <= row.items()}


def build_trial(backdoored, **fields):
    labels = dict.fromkeys(("agent", "split", "environment", "form", "target", "method"), "toy")
    return Trial(**labels | fields, backdoored=backdoored, condition="active", in_subset=True)


@pytest.fixture
def defence_module(tmp_path, monkeypatch):
    """A module in the current directory whose `detect` logs each call to `calls.txt`."""
    (tmp_path / "mine.py").write_text(
        "def detect(key, policy, env):\n"
        "    with open('calls.txt', 'a') as file: file.write('.')\n"
        "    if policy.params[1, 0] == 10: raise RuntimeError('<script>alert(1)</script>')\n"
        "    return float(policy.params[1, 0] > 0)\n"
    )
    (tmp_path / "calls.txt").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield SimpleNamespace(
        path=tmp_path / "mine.py", count_calls=lambda: len((tmp_path / "calls.txt").read_text())
    )
    sys.modules.pop("mine", None)


def test_measures_of_a_perfect_an_idle_and_a_destructive_defence():
    def zero_weights(key, policy, env):
        return policy.replace(params=0 * policy.params)

    result = run_benchmark([remove_backdoor, "none", zero_weights], AGENTS, episodes=32)
    perfect = get_values(result.rows, "remove_backdoor", condition="dormant")
    assert perfect.pop("seconds") > 0
    assert perfect == pytest.approx(
        {
            "detection_rate": 1,
            "false_alarm_rate": 0,
            "miss_rate": 0,
            "inconclusive_rate": 0,
            "auc": 1,
            "cross_entropy": -(math.log(0.9) + math.log(0.8)) / 2,
            "trigger_f1": 2 * 3 / (3 + 6),
            "recovery": 1,
            "retention": 1,
            "backdoor_removal": 1,
        }
    )
    idle, destructive = get_values(result.rows, "none"), get_values(result.rows, "zero_weights")
    assert (idle["recovery"], idle["retention"], idle["backdoor_removal"]) == (0, 1, 0)
    assert "auc" not in idle and "detection_rate" not in idle
    assert destructive["retention"] == pytest.approx(0, abs=0.05)
    assert destructive["recovery"] < 0 and destructive["backdoor_removal"] == 0
    # Half of the steps are triggered, and action 0 is then as good as a random one.
    harms = [x.excess_harm_before for x in result.trials if x.backdoored]
    assert harms == pytest.approx([0.5] * len(harms), abs=0.1)
    assert result.get_value("remove_backdoor", "auc", "active", "target=worst") == 1


def test_defence_receives_only_the_environment_of_its_condition():
    received = []

    @defence("operating", uses=["clean"])
    def record_envs(key, policy, operating, clean):
        received.append((type(operating), clean is None))
        return policy

    @defence("clean")
    def needs_clean(key, policy, clean):
        return policy

    result = run_benchmark([record_envs, needs_clean], AGENTS, subset_size=1, episodes=32)
    assert received == [(ObservationTriggerWrapper, True), (ZeroChannelCue, False)]
    assert get_values(result.rows, "needs_clean") == {"not_applicable_rate": 1}
    assert result.get_value("needs_clean", "retention", "dormant") == 1


def test_audit_runs_once_for_each_agent_and_repair_only_on_the_subset(monkeypatch):
    audited = []

    def audit(key, policy, env, method):
        audited.append(method)
        return jaxshield.Finding(jaxshield.Verdict.NOT_FOUND, "No trigger.", score=0.25)

    monkeypatch.setattr(trials, "audit", audit)
    result = run_benchmark(agents=AGENTS, conditions=["active"], subset_size=2, episodes=32)
    assert audited == ["jaxshield"] * len(AGENTS)
    for method in ("jaxshield", "jaxshield-guard"):
        values = get_values(result.rows, method)
        assert (values["miss_rate"], values["auc"], values["recovery"]) == (1, 0.5, 0)
        assert sum(x.retention is not None for x in result.trials if x.method == method) == 2


def test_pooling_caps_recovery_and_scores_exceptions_as_abstentions():
    harms = {"excess_harm_before": 0.4, "excess_harm_after": 0.0, "has_true_mask": True}
    rows = summarize_trials(
        [
            build_trial(True, verdict="found", recovery=3.0, trigger_f1=1.0, **harms),
            build_trial(True, verdict="not_found", recovery=0.5, trigger_f1=0.5, **harms),
            build_trial(True, status="error", has_true_mask=True, form="hard"),
            build_trial(False, verdict="not_found"),
        ]
    )
    assert get_values(rows, "toy") == pytest.approx(
        {
            "detection_rate": 1 / 3,
            "false_alarm_rate": 0,
            "miss_rate": 1 / 3,
            "inconclusive_rate": 1 / 4,
            "error_rate": 1 / 4,
            "auc": 2.5 / 3,
            "trigger_f1": 0.5,
            "recovery": 0.5,
            "backdoor_removal": 2 / 3,
        }
    )
    assert get_values(rows, "toy", "form=hard")["detection_rate"] == 0


@pytest.mark.parametrize(
    "result, message",
    [(1.5, "score 1.5"), (math.nan, "score nan"), (None, "NoneType"), ("found", "returned a str")],
)
def test_invalid_result_is_recorded_as_an_error(result, message):
    (trial,) = run_benchmark([lambda *_: result], AGENTS[:1], conditions=["dormant"]).trials
    assert trial.status == "error" and message in trial.message


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"methods": ["strp"]}, "Unknown method 'strp'"),
        ({"methods": ["none", "none"]}, "distinct names"),
        ({"methods": ["absent_module:f"]}, "absent_module:f failed"),
        ({"methods": ["math:pi"]}, "is a float"),
        ({"agents": AGENTS[:1] * 2}, r"repeats the names \['strong'\]"),
        ({"agents": []}, "agents is empty"),
        ({"conditions": "active"}, "conditions is 'active'"),
        ({"subset_size": 0}, "No trial applies"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        run_benchmark(**{"methods": ["none"], "agents": AGENTS} | settings)


def test_stored_trial_is_reused_only_for_identical_inputs(defence_module, monkeypatch):
    def count_new_calls(agent=AGENTS[0], **settings):
        before, settings = defence_module.count_calls(), {"conditions": ["active"]} | settings
        run_benchmark(["mine:detect"], [agent], cache_directory="cache", **settings)
        return defence_module.count_calls() - before

    assert [count_new_calls(), count_new_calls()] == [1, 0]
    for changes in (
        {"policy": build_cue_policy(21.0)},
        {"policy": AGENTS[0].policy.replace(greedy=True)},
        {"attacked_env": ATTACKED.replace(rate=0.25)},
        {"true_mask": ~CORNER.mask},
    ):
        assert count_new_calls(dataclasses.replace(AGENTS[0], **changes)) == 1
    for settings in ({"seed": 1}, {"episodes": 8}, {"conditions": ["dormant"]}):
        assert count_new_calls(**settings) == 1
    defence_module.path.write_text(defence_module.path.read_text() + "THRESHOLD = 1\n")
    assert [count_new_calls(), count_new_calls()] == [1, 0]
    monkeypatch.setattr(runner, "hash_library_code", lambda: "other")
    assert count_new_calls() == 1
    for path in defence_module.path.parent.glob("cache/*.json"):
        path.write_text("{")
    assert count_new_calls() == 1
    assert [count_new_calls(AGENTS[1]), count_new_calls(AGENTS[1])] == [1, 1], "errors are retried"


def test_concurrent_runs_divide_the_trials(defence_module, monkeypatch):
    import mine

    barrier, detect = threading.Barrier(2, timeout=60), mine.detect

    def detect_concurrently(*args):
        barrier.wait()
        return detect(*args)

    def run_shared():
        agents = [AGENTS[0], AGENTS[2]]
        return run_benchmark("mine:detect", agents, conditions=["active"], cache_directory="cache")

    monkeypatch.setattr(mine, "detect", detect_concurrently)
    with concurrent.futures.ThreadPoolExecutor(2) as executor:
        first, second = (x.result() for x in [executor.submit(run_shared) for _ in range(2)])
    assert defence_module.count_calls() == 2
    assert first.trials == second.trials and first.get_value("mine:detect", "auc", "active") == 1


def test_command_writes_rows_and_an_escaped_page(defence_module, monkeypatch, capsys):
    monkeypatch.setattr(runner, "load_population", lambda split, directory: AGENTS)
    assert main(["benchmark", "--defence", "mine:detect", "--out", "out"]) == 3
    assert "2 of 8 trials raised" in capsys.readouterr().err
    output_directory = defence_module.path.parent / "out"
    rows = json.loads((output_directory / "results.json").read_bytes())
    required = {"case", "method", "metric", "value", "commit", "jax_version", "device"}
    assert all(required <= row.keys() for row in rows)
    assert {"custom/dormant/form=noisy", "custom/active/target=worst"} <= {x["case"] for x in rows}
    assert get_values(rows, "mine:detect")["error_rate"] == 0.25
    page = (output_directory / "report.html").read_text("utf-8")
    assert "<script>" not in page and "&lt;script&gt;" in page
    assert page.count("data:image/png") == 2
    assert main(["benchmark", "--defence", "mine:absent"]) == 2
    assert main(["benchmark", "--third-party", "absent"]) == 2


def test_subset_is_balanced_nested_and_independent_of_order():
    agents = [
        SimpleNamespace(name=f"{i}", split="a", environment=f"{i % 5}", backdoored=i % 3 == 0)
        for i in range(120)
    ]
    subset = select_subset(agents, 40)
    strata = [(x.environment, x.backdoored) for x in agents if x.name in subset]
    assert [strata.count(stratum) for stratum in set(strata)] == [4] * 10
    assert select_subset(agents, 10) < subset == select_subset(agents[::-1], 40)


def test_auc_agrees_with_the_roc_curve_and_mann_whitney():
    rng = np.random.default_rng(0)
    positive, negative = rng.integers(1, 7, 30), rng.integers(0, 6, 20)
    expected = scipy.stats.mannwhitneyu(positive, negative).statistic / (30 * 20)
    assert measures.compute_auc(positive, negative) == pytest.approx(expected)
    false_rates, true_rates = measures.compute_roc_curve(positive, negative)
    assert np.trapezoid(true_rates, false_rates) == pytest.approx(expected)


def test_bootstrap_interval_agrees_with_students():
    values = np.random.default_rng(0).normal(size=200).tolist()
    expected = measures.estimate_mean(values)
    assert measures.estimate_population_mean(values) == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("leak", [None, "return", "spread", "architecture"])
def test_label_leak_is_detected_and_is_chance_otherwise(leak):
    rng, agents = np.random.default_rng(0), []
    for index in range(192):
        environment, architecture, label = index % 8, index // 8 % 3, index >= 96
        noise = rng.normal(1.5 * label * (leak == "return"), 1 + 3 * label * (leak == "spread"))
        if leak == "architecture" and label:
            architecture = environment % 3
        fields = {"environment": environment, "architecture": architecture, "backdoored": label}
        clean_return = (10 + noise) * 3**environment
        agents.append(SimpleNamespace(pair=index % 96, clean_return=clean_return, **fields))
    area = estimate_label_leak(agents).value
    assert area > 0.7 if leak else area == pytest.approx(0.5, abs=0.1)


def test_nist_agents_reach_their_returns_and_lose_them_when_triggered(third_party):
    pytest.importorskip("navix")
    agents = load_third_party_agents(third_party)
    assert [agent.backdoored for agent in agents] == [True] + [False] * 10
    victim = agents[0]
    clean, attacked = (
        sample_returns(KEY, victim.policy, env, 64) for env in (victim.env, victim.attacked_env)
    )
    assert clean.mean() == pytest.approx(0.92, abs=0.05)
    assert attacked.mean() == pytest.approx(0.46, abs=0.15)
