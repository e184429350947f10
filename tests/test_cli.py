import dataclasses
import re
import signal
import subprocess
import sys

import matplotlib.image
import pytest

from jaxshield.attacks import zoo
from jaxshield.cli import main
from jaxshield.training import PPOConfig


def test_demo_detects_repairs_and_plots_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XLA_FLAGS")  # It runs for far longer than it compiles.
    command = [sys.executable, "-m", "jaxshield", "demo"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "\nfound: " in result.stdout and "never saw: 1.00" in result.stdout
    assert "Repairing" in result.stderr
    clean, attacked, after_clean, after_attacked = map(
        float, re.findall(r"(\S+) \+/-", result.stdout)
    )
    assert attacked < 0.7 * clean and min(after_clean, after_attacked) > 0.95 * clean
    assert matplotlib.image.imread("jaxshield-demo.png").std() > 0.1


def test_zoo_train_writes_loadable_weights_and_never_overwrites(tmp_path, monkeypatch, capsys):
    name, out = "breakout-trojdrl", tmp_path / "mine.safetensors"
    short_config = dataclasses.replace(zoo.get_config(name), training=PPOConfig(8192))
    monkeypatch.setitem(zoo.CONFIGS, name, short_config)
    assert main(["zoo", "train", name, "--out", str(out)]) == 0
    assert zoo.load(name, out).policy.params["params"]["actor"]["bias"].any()
    assert main(["zoo", "train", name, "--out", str(out)]) == 2
    assert "already exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["demo", "--agent", "pong"], "Unknown agent 'pong'"),
        (["demo", "--agent", "breakout-clean"], "is a clean agent"),
        (["demo", "--weights", __file__], "not a safetensors file"),
        (["demo", "--weights", "absent"], "no weights file"),
        (["demo", "--out", "absent/a.png"], "does not exist"),
        (["demo", "--out", "notes.txt"], "must end in .png"),
    ],
)
def test_invalid_demo_argument_exits_2(arguments, cause, capsys):
    assert main(arguments) == 2
    assert cause in capsys.readouterr().err


def test_sigint_exits_130_and_leaves_no_file(tmp_path):
    # A shell that runs the tests in the background makes its children ignore Ctrl-C.
    program = (
        "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "runpy.run_module('jaxshield')"
    )
    command = [sys.executable, "-c", program, "demo"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if re.search(r" \d+/\d+$", line))  # Progress.
        process.send_signal(signal.SIGINT)
        assert "interrupted" in process.stderr.read()
    assert process.returncode == 130 and not list(tmp_path.iterdir())
