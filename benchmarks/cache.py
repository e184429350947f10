"""An on-disk cache of results and trained agents, so that a long run resumes."""

import functools
import hashlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import envs_jax
import jaxshield
from jaxshield.attacks import zoo
from jaxshield.io.files import write_atomically
from jaxshield.stages import clear_jit_caches_if_needed


def get_directory(*parts: str) -> Path:
    directory = Path(os.environ.get("JAXSHIELD_BENCHMARK_CACHE", ".benchmarks"), *parts)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@functools.cache
def _hash_code() -> str:
    """Hash the code, the weights and the device, so that no stale result is reused."""
    digest = hashlib.sha256(f"{jax.__version__} {jax.devices()[0].device_kind}".encode())
    for module_file in (envs_jax.__file__, jaxshield.__file__, __file__):
        for path in sorted(Path(module_file).parent.rglob("*")):
            if path.suffix in (".py", ".safetensors"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def get_or_compute(name: str, compute: Callable[..., Any], *args: Any) -> Any:
    """Return the JSON result of `compute(*args)`, which runs once for each version of the code."""
    path = get_directory("results", _hash_code()) / f"{name}.json"
    if not path.exists():
        print(f"Running {name}", file=sys.stderr, flush=True)
        clear_jit_caches_if_needed()
        write_atomically(path, json.dumps(compute(*args)).encode())
    return json.loads(path.read_bytes())


def hash_config(config: object) -> str:
    """Return a short digest of `repr(config)`."""
    return hashlib.sha256(repr(config).encode()).hexdigest()[:12]


def get_or_create_file(
    name: str, suffix: str, write: Callable[[Path], None], config: object
) -> Path:
    """Return the path of an agent's file. `write` trains the agent once for each `config`."""
    path = get_directory("agents") / f"{name}-{hash_config(config)}{suffix}"
    if not path.exists():
        print(f"Training {name}", file=sys.stderr, flush=True)
        write(path)
    return path


def get_or_train(name: str, config: zoo.AgentConfig) -> zoo.Agent:
    """Return an agent that is not shipped, training it on first use."""
    path = get_or_create_file(
        name, ".safetensors", lambda to: zoo.save_agent(to, config, zoo.train_agent(config)), config
    )
    return zoo.restore_agent(path, config)
