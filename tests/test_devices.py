"""Two CPU devices, and two processes on loopback, against one device."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxshield import devices, resumable
from jaxshield.cli import main
from jaxshield.stages import ignore_progress, stage_cache
from tests import sharded_jobs
from tests.toys import CORNER


def run_processes(count, *arguments, module="tests.sharded_jobs", **variables):
    """Run a process for each list of `arguments`, with `count` devices. Return exit codes."""
    env = (
        os.environ
        | variables
        | {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(count),
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
            "JAX_ENABLE_COMPILATION_CACHE": "0",
        }
    )
    command, root = [sys.executable, "-m", module], Path(__file__).parents[1]
    processes = [
        subprocess.Popen(
            [*command, *process_arguments], cwd=root, env=env | {"JAX_PROCESS_ID": str(i)}
        )
        for i, process_arguments in enumerate(arguments)
    ]
    try:
        return [process.wait(900) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def single_device():
    return sharded_jobs.audit_and_train(None)


@pytest.fixture(scope="module")
def two_devices(tmp_path_factory):
    directory = tmp_path_factory.mktemp("devices")
    assert run_processes(2, [directory]) == [-signal.SIGKILL]
    return pickle.loads((directory / "results").read_bytes()) | {"stages": directory / "stages"}


def assert_agrees(sharded, single_device):
    assert sharded["finding"] == single_device["finding"] and not sharded["committed"]
    assert sharded["finding"][:2] == ("found", CORNER.mask.tolist())
    np.testing.assert_allclose(sharded["evidence"], single_device["evidence"], rtol=1e-4)
    np.testing.assert_allclose(sharded["weights"], single_device["weights"], atol=1e-5)
    assert np.abs(single_device["weights"]).max() > 0.02


def test_two_devices_give_the_finding_and_the_training_of_one(two_devices, single_device):
    assert_agrees(two_devices["whole"], single_device)


def test_a_killed_run_resumes_to_exactly_the_uninterrupted_result(two_devices, single_device):
    recomputed = []
    with resumable(two_devices["stages"]):
        cache = stage_cache.get()

        def record_misses(traced, arguments, compute):
            return cache(traced, arguments, lambda: recomputed.append(traced.fun_name) or compute())

        with stage_cache.set(record_misses):
            resumed = sharded_jobs.run_training(None, ignore_progress)
    assert recomputed == ["run_updates"] * 2
    np.testing.assert_array_equal(resumed.params.ravel(), single_device["weights"])


def test_odd_counts_of_episodes_trees_and_seeds_are_sharded(two_devices):
    expected, program = sharded_jobs.run_small_jobs(None)
    jax.tree.map(np.testing.assert_array_equal, two_devices["small"], expected)
    assert "manual_computation" in two_devices["search"] and "manual_computation" not in program


def test_each_device_trains_on_half_of_the_environments_and_of_each_minibatch(two_devices):
    """The rows of the products that give logits: 21 environments, and minibatches of 70 steps."""
    rows = set(map(int, two_devices["products"]))
    assert {11, 35} <= rows and not {21, 70} & rows


def test_a_host_simulator_is_refused(two_devices):
    assert "Only a pure JAX environment" in two_devices["refusal"]


@pytest.fixture
def port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def test_two_processes_agree_with_one_device_and_resume_from_the_first_ones_files(
    single_device, port, tmp_path
):
    assert run_processes(1, *([tmp_path / index, index, port] for index in "01")) == [0, 0]
    first, second = (pickle.loads((tmp_path / index / "results").read_bytes()) for index in "01")
    assert first["num_stored"] > 4 and second["num_stored"] == 0
    assert_agrees(first["resumed"], single_device)
    np.testing.assert_equal(second["resumed"], first["resumed"])


def test_a_cluster_runs_the_episodes_of_one_device_and_only_its_first_process_writes(
    port, tmp_path
):
    command = [
        "evaluate",
        "zoo/breakout-clean",
        "--env",
        "minatar/breakout",
        "--episodes",
        "5",
        "--out",
    ]
    address = f"127.0.0.1:{port}"
    cluster = {
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "JAX_NUM_PROCESSES": "2",
    }
    arguments = ([*command, tmp_path / index, "--devices", "cluster"] for index in "01")
    assert run_processes(1, *arguments, module="jaxshield", **cluster) == [0, 0]
    assert main([*command, str(tmp_path / "single_device")]) == 0 and not (tmp_path / "1").exists()
    sharded, single_device = (
        json.loads((tmp_path / x / "evaluation.json").read_bytes()) for x in ("0", "single_device")
    )
    assert sharded["returns"] == single_device["returns"]


@pytest.mark.parametrize(
    ("selection", "cause"),
    [(0, "positive"), (True, "positive"), ("gpu", "positive"), ([], "positive"), (999, "JAX has")],
)
def test_an_invalid_device_selection_is_refused(selection, cause):
    with pytest.raises(ValueError, match=cause):
        devices.select_devices(selection)


def test_devices_cannot_be_chosen_under_jit():
    with pytest.raises(ValueError, match="outer call"):
        jax.jit(lambda x: devices.run_on_devices(1, abs, x))(1.0)
