"""Hashes of code, policies and simulators. A stored result is reused only if they all match."""

import dataclasses
import hashlib
import json
import secrets
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

import envs_jax
from envs_jax import Env
from envs_jax.base import Keys, Wrapper
from envs_jax.gymnasium_env import GymnasiumEnv
from jaxshield.policy import Observation, Policy, PolicyWrapper
from jaxshield.rollout import random_policy, record_trajectory
from jaxshield.rollout.offline import Logged
from jaxshield.stages import stage_cache

_ROLLOUT_STEPS = 8192  # `record_trajectory` halves this for a host simulator.


def hash_files(paths: Iterable[Path]) -> str:
    """Hash the content of the files at `paths`, in sorted order."""
    digest = hashlib.sha256()
    for path in sorted(set(paths)):
        digest.update(path.read_bytes() if path.is_file() else b"")
    return digest.hexdigest()


def _list_library_files() -> list[Path]:
    packages = [Path(envs_jax.__file__).parent, Path(__file__).parents[1]]
    return [path for package in packages for path in package.rglob("*.py")]


def hash_library_code() -> str:
    """Hash the source of jaxshield and envs_jax."""
    return hash_files(_list_library_files())


def hash_source_code() -> str:
    """Hash jaxshield's source and the imported modules under the current directory."""
    current_directory = Path.cwd()
    imported = {
        Path(getattr(module, "__dict__", {}).get("__file__") or "")
        for module in list(sys.modules.values())
    }
    local = {
        path
        for path in imported
        if current_directory in path.parents and "site-packages" not in path.parts
    }
    return hash_files([*local, *_list_library_files()])


def _hash_arrays(description: Any, arrays: Any) -> str:
    digest = hashlib.sha256(json.dumps(description).encode())
    for leaf in jax.tree.leaves(arrays):
        is_key = jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes())
    return digest.hexdigest()


def hash_policy(policy: Policy, env: Env) -> str:
    """Hash a policy's arrays, and the lowered program of one step in `env`.

    A host callback is opaque, so the hash of a policy that has one is random.
    """
    with jax.set_mesh(None):
        traced = jax.jit(_step_policy).trace(policy, env.spec.observation)
        program = traced.lower().as_text()
        is_opaque = "callback" in program
        fields = (getattr(policy, field.name) for field in dataclasses.fields(policy))
        flags = [value for value in fields if isinstance(value, int)]
        description = [secrets.token_hex() if is_opaque else program, flags]
        return _hash_arrays(description, [policy, traced.jaxpr.consts])


def hash_simulator(policy: Policy, env: Env) -> str:
    """Hash what determines `env`'s behaviour, however the simulator was configured.

    The lowered `reset` and `step` programs and the environment's arrays determine a JAX
    environment completely. A host callback is opaque, so the hash then also covers a seeded
    rollout of `policy` and a Gymnasium simulator's attributes. The same rollout covers a `policy`
    that is a black box.
    """
    # The hash must depend neither on `--devices` nor on stored stages.
    with jax.set_mesh(None), stage_cache.set(None):
        key = jax.random.key(0)
        traced = jax.jit(_reset_and_step).trace(env, key[None])
        program = traced.lower().as_text()
        description = [repr(env.spec), program, _get_host_settings(env)]
        arrays = [env, traced.jaxpr.consts]
        if "callback" in program or _is_black_box(policy):
            steps = record_trajectory(key, policy, env, _ROLLOUT_STEPS)
            arrays += [steps.observation, steps.legal, steps.output, steps.reward]
            arrays += [steps.terminated, steps.truncated]
        return _hash_arrays(description, arrays)


def _step_policy(policy: Policy, observation: Observation) -> Any:
    return policy.step(policy.initial_carry(observation), observation)


def _reset_and_step(env: Env, keys: Keys) -> Any:
    state, first_step = env.reset(keys)
    action = jax.vmap(env.spec.action.sample)(keys)
    results = [first_step, env.step(keys, state, action)]
    if channel := env.spec.channel:
        results.append(env.step(keys, state, action, jax.vmap(channel.sample)(keys)))
    return results


def _unwrap_env(env: Env) -> Env:
    return _unwrap_env(env.env) if isinstance(env, Wrapper) else env


def _unwrap_policy(policy: Policy) -> Policy:
    return _unwrap_policy(policy.inner) if isinstance(policy, PolicyWrapper) else policy


def _is_black_box(policy: Policy) -> bool:
    return not _unwrap_policy(policy).batchable


def _get_host_settings(env: Env) -> dict[str, str] | None:
    env = _unwrap_env(env)
    return env.pool.settings if isinstance(env, GymnasiumEnv) else None


class HostFingerprints:
    """The `hash_simulator` of each host simulator and black box, computed on its first use."""

    def __init__(self) -> None:
        self._digests: dict[Any, str] = {}

    def hash_arguments(self, arguments: PyTree) -> str:
        """Concatenate the hashes of the host objects among a stage's `arguments`."""
        nodes = jax.tree.leaves(arguments, is_leaf=lambda x: isinstance(x, Env | Policy))
        envs = [x for x in nodes if isinstance(x, Env) and not isinstance(x, Logged)]
        policies = [x for x in nodes if isinstance(x, Policy)]
        hosts: list[Any] = [_unwrap_env(env) for env in envs if not env.spec.pure]
        hosts += [_unwrap_policy(policy) for policy in policies if _is_black_box(policy)]
        structures = [jax.tree.structure(host) for host in hosts]
        if envs and (unknown := [x for x in structures if x not in self._digests]):
            policy = policies[0] if policies else random_policy(envs[0])
            self._digests |= dict.fromkeys(unknown, hash_simulator(policy, envs[0]))
        return "".join(self._digests.get(structure, "") for structure in structures)
