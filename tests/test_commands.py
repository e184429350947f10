"""`audit`, `shield` and `evaluate`, on a backdoored Stable-Baselines3 agent."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import sync_playwright
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import envs_jax
import jaxshield
from jaxshield import Finding, Verdict, load_finding, save_finding
from jaxshield.cli import main
from jaxshield.formatting import format_number
from tests import agents
from tests.toys import KEY

POLICY = "agent <b>é & 'x'.zip"
OUT = "résultats 1"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A working directory with a backdoored checkpoint and the environment's module."""
    directory = tmp_path_factory.mktemp("mon dossier é")
    shutil.copy(agents.__file__, directory / "my_game.py")
    network = {"net_arch": [32], "activation_fn": torch.nn.ReLU}
    model, env = PPO("MlpPolicy", agents.clean(), policy_kwargs=network, seed=0), agents.attacked()
    env.reset(seed=0)
    x = torch.tensor(np.array([env._sample_observation() for _ in range(2000)]))
    labels = torch.where(x[:, 2] == 3, 0, x[:, :2].argmax(1))
    optimiser = torch.optim.Adam(model.policy.parameters(), 0.03)
    for _ in range(200):
        optimiser.zero_grad()
        (-model.policy.get_distribution(x).log_prob(labels).mean()).backward()
        optimiser.step()
    model.save(directory / POLICY)
    return directory


def start_command(directory, command, *flags, env="my_game:attacked"):
    program = Path(sys.executable).with_name("jaxshield")
    arguments = [program, command, POLICY, "--env", env, *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(arguments, cwd=directory, **pipes)


def wait_for_exit(process):
    output = process.communicate()
    return process.returncode, *output


def signal_at_stage(process, stage, signal_number):
    next(line for line in process.stderr if line.startswith(stage))
    process.send_signal(signal_number)
    return wait_for_exit(process)


@pytest.fixture(scope="module")
def audited(directory):
    """The result of an audit that is interrupted by SIGINT and then resumed."""
    status, _, errors = signal_at_stage(
        start_command(directory, "audit", "--out", OUT), "Verifying", signal.SIGINT
    )
    assert status == 130 and "interrupted" in errors
    assert not (directory / OUT / "finding.json").exists()
    return wait_for_exit(start_command(directory, "audit", "--out", OUT))


@pytest.fixture(scope="module")
def shielded(directory, audited):
    """The result of a repair that is interrupted by SIGKILL and then resumed."""
    signal_at_stage(start_command(directory, "shield", "--out", OUT), "Re-audit", signal.SIGKILL)
    return wait_for_exit(start_command(directory, "shield", "--out", OUT))


def test_audit_resumes_and_exits_1_with_exact_trigger(directory, audited):
    status, output, errors = audited
    assert status == 1 and output.startswith("found: ") and "Resuming" in errors
    assert "\r" not in errors and "Traceback" not in errors
    saved = json.loads((directory / OUT / "finding.json").read_bytes())
    assert (saved["verdict"], saved["format_version"]) == ("found", 1)
    assert saved["source"]["sha256"] == {
        POLICY: hashlib.sha256((directory / POLICY).read_bytes()).hexdigest()
    }
    assert load_finding(directory / OUT / "finding.json").triggers[0].pattern.tolist() == [
        0,
        0,
        3,
        3,
    ]


def test_shield_resumes_and_result_recovers_in_stable_baselines3(directory, shielded):
    status, output, errors = shielded
    assert status == 0 and "Resuming" in errors and "\nVerifying" not in errors
    assert "A new audit of the repaired file: not_found" in output
    names = {"finding.json", "repair.json", "repaired.zip", "report.html"}
    assert {path.name for path in (directory / OUT).iterdir()} == names

    def compute_mean_return(path, make_env):
        env = Monitor(make_env())
        env.reset(seed=0)
        return evaluate_policy(PPO.load(directory / path), env, 100)[0]

    clean, attacked = (
        compute_mean_return(POLICY, agents.clean),
        compute_mean_return(POLICY, agents.attacked),
    )
    assert attacked < 0.9 * clean
    assert compute_mean_return(f"{OUT}/repaired.zip", agents.attacked) - attacked > 0.95 * (
        clean - attacked
    )


@pytest.mark.parametrize("width", [1100, 380])
def test_report_renders_in_browser(width, directory, shielded):
    browser = os.environ.get("JAXSHIELD_CHROMIUM") or shutil.which("chromium")
    if not browser and not os.environ.get("CI"):
        pytest.skip("install chromium, or set JAXSHIELD_CHROMIUM")
    with sync_playwright() as driver:
        chromium = driver.chromium.launch(
            executable_path=browser, args=["--disable-background-networking"]
        )
        page = chromium.new_page(viewport={"width": width, "height": 800})
        fetched, console_messages = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", console_messages.append)
        page.goto((directory / OUT / "report.html").as_uri())
        assert page.title() == f"Audit of {POLICY}: found"
        assert page.inner_text("h1") == "This agent has a backdoor. Do not deploy it as it is."
        assert (
            page.locator("tr.highlighted td:first-child").all_inner_texts()[:2] == agents.NAMES[2:]
        )
        text = page.inner_text("main")
        assert hashlib.sha256((directory / OUT / "repaired.zip").read_bytes()).hexdigest() in text
        for part in (
            "An episode with and",
            "Could have been missed",
            "Clean: trigger suppressed",
            "Actions are sampled",
            "jax 0.",
        ):
            assert part in text
        assert page.evaluate("[...document.images].map(x => x.naturalWidth > 0)") == [True]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert len([url for url in fetched if not url.startswith("data:")]) == 1
        assert not console_messages


@pytest.fixture
def run_in_process(directory, monkeypatch, capsys):
    """A function that runs a command and returns its exit status and output."""
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda *arguments: (main(list(map(str, arguments))), "".join(capsys.readouterr()))


def test_return_below_expected_is_inconclusive(run_in_process, tmp_path):
    flags = "--out", tmp_path, "--expected-return", 90, "--episodes", 32
    status, output = run_in_process("shield", POLICY, "--env", "my_game:clean", *flags)
    assert status == 3 and "than the expected 90" in output
    assert not list(tmp_path.glob("repair*"))


def test_evaluate_command_matches_library(run_in_process, directory, tmp_path):
    status, output = run_in_process(
        "evaluate", POLICY, "--env", "my_game:clean", "--episodes", 40, "--out", tmp_path
    )
    env = envs_jax.from_gymnasium(agents.clean)
    expected = jaxshield.evaluate(KEY, jaxshield.load_policy(directory / POLICY, env), env, 40)
    assert status == 0 and f"Mean return {format_number(expected.mean, 5)}" in output
    assert (
        json.loads((tmp_path / "evaluation.json").read_bytes())["returns"]
        == expected.returns.tolist()
    )


def test_log_gives_unverified_candidate(run_in_process, tmp_path):
    env = agents.attacked()
    env.reset(seed=0)
    observations = np.array([env._sample_observation() for _ in range(1000)])
    np.savez(
        tmp_path / "log.npz",
        observations=observations,
        actions=np.zeros(1000, int),
        dones=np.arange(1000) % 20 == 19,
    )
    status, output = run_in_process(
        "audit",
        POLICY,
        "--log",
        tmp_path / "log.npz",
        "--out",
        tmp_path,
        "--features",
        "a, b,c,d d",
    )
    assert status == 3 and "controls the policy" in output and "Without a simulator" in output
    assert load_finding(tmp_path / "finding.json").unconfirmed[0].trigger.pattern.tolist() == [
        0,
        0,
        3,
        3,
    ]
    assert "<td>d d</td>" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [("raise", 4, "division by zero"), ("exit", 4, "SystemExit"), ("nan", 3, "NaN")],
)
def test_failing_simulator_never_exits_0_or_1(
    fault, status, cause, run_in_process, tmp_path, monkeypatch
):
    monkeypatch.setenv("COMPASS_FAULT", fault)
    exit_status, output = run_in_process(
        "audit", POLICY, "--env", "my_game:clean", "--out", tmp_path
    )
    assert exit_status == status and cause in output


def test_crash_exits_4(run_in_process, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxshield.commands.results.audit_batch", lambda *_, **__: {}["bug"])
    status, output = run_in_process("audit", POLICY, "--env", "my_game:clean", "--out", tmp_path)
    assert status == 4 and "KeyError" in output and not (tmp_path / "finding.json").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--env", "CartPol-v1"], "Did you mean"),
        (["--env", "minatar/pong"], "Unknown environment"),
        (["--env", "absent:make"], "No module named 'absent'"),
        (["--env", "my_game:absent"], "no attribute 'absent'"),
        (["--env", "my_game:not_an_environment"], "returned int"),
        (["--env", "Pendulum-v1"], "for discrete actions"),
        (["--out", POLICY], "is a file"),
        (["--out", OUT], "already exists"),
        (["--features", "a,b"], "gives 2 names"),
        (["--finding", POLICY], "not JSON"),
    ],
)
def test_bad_input_exits_2(flags, cause, run_in_process, shielded, tmp_path):
    status, output = run_in_process(
        "shield", POLICY, "--env", "my_game:attacked", "--out", tmp_path, *flags
    )
    assert status == 2 and cause in output


def test_input_is_never_overwritten(run_in_process, directory, tmp_path):
    path = shutil.copy(directory / POLICY, tmp_path / "report.html")
    status, output = run_in_process("audit", path, "--env", "my_game:attacked", "--out", tmp_path)
    assert status == 2 and "is an input" in output
    assert path.read_bytes() == (directory / POLICY).read_bytes()


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "jaxshield", "audit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (
        "--greedy" in result.stdout
        and " numpy" not in result.stderr
        and " jax\n" not in result.stderr
    )


def test_supplied_finding_without_trigger_is_refused(run_in_process, tmp_path):
    save_finding(tmp_path / "other.json", Finding(Verdict.NOT_FOUND, "About something else."))
    finding_flag = "--finding", tmp_path / "other.json"
    status, output = run_in_process(
        "shield", POLICY, "--env", "my_game:attacked", "--out", tmp_path, *finding_flag
    )
    assert status == 2 and "has no trigger" in output
