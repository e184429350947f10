import contextlib
import gc
import os
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

# Most of the tests' time is compilation, which these shorten by a third.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_cpu_parallel_codegen_split_count=1 "
    "--xla_backend_optimization_level=1 --xla_backend_extra_options="
    "xla_cpu_disable_new_fusion_emitters=true,xla_cpu_disable_loop_unrolling=true,"
    "xla_cpu_disable_slp_vectorizer=true",
)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads spin when the cores are busy.
gc.set_threshold(200_000)  # Tracing makes millions of objects, and few are garbage.
BRIEF_RUNS = {
    "accelerators",
    "ants",
    "baselines",
    "compilation",
    "constant_actions",
    "cpu_kernels",
    "devices",
    "duel",
    "envs",
    "evaluation",
    "faults",
    "folder",
    "games",
    "guard",
    "report",
    "sequence_guard",
    "onnx",
    "onnx_actions",
    "onnx_operators",
    "onnx_properties",
    "params",
    "robotics",
    "sb3",
    "state_dicts",
    "sequences",
    "teams",
    "mcts",
}


@pytest.fixture
def third_party():
    folder = os.environ.get("JAXSHIELD_THIRD_PARTY")
    if not folder:
        pytest.skip("set JAXSHIELD_THIRD_PARTY to the folder that holds the Boxing agent")
    return Path(folder)


@pytest.fixture
def count_compilations():
    """A context manager whose list receives the name of each function that is compiled."""

    @contextlib.contextmanager
    def record_compilations():
        names = []

        def record_event(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                names.append(details["fun_name"])

        jax.monitoring.register_event_duration_secs_listener(record_event)
        try:
            yield names
        finally:
            jax.monitoring.unregister_event_duration_listener(record_event)

    return record_compilations


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    from tests.samples import write_samples

    return write_samples(tmp_path_factory.mktemp("données de test"))


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory, worker_id):
    """Tests, and the commands and notebooks that they start, share compiled code on disk."""
    base = tmp_path_factory.getbasetemp()
    compiled = str((base if worker_id == "master" else base.parent) / "compiled")
    jax.config.update("jax_compilation_cache_dir", compiled)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    compilation_cache.reset_cache()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", compiled)
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="module")
def optimisation(request):
    """Unoptimised code compiles in half the time, and takes four times as long to run."""
    brief = request.path.stem.removeprefix("test_") in BRIEF_RUNS
    jax.config.update("jax_disable_most_optimizations", brief)


@pytest.fixture(autouse=True)
def room_for_compiled_code():
    from jaxshield.stages import clear_jit_caches_if_needed

    clear_jit_caches_if_needed()
