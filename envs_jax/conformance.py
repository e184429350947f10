"""A conformance test for implementations of the environment contract."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Shaped

from envs_jax.base import Discrete, Env, Keys, Spec, TimeStep

_NUM_ENVS = 3


def check_env(env: Env, steps: int = 32) -> None:
    """Take `steps` random actions, and raise a ValueError for the first contract violation."""
    spec = env.spec
    reset, step = jax.jit(type(env).reset), jax.jit(type(env).step)

    def run_episode(reset_last_env: bool) -> list[TimeStep]:
        """Return environment 0's time steps, optionally resetting the last one at every step."""
        all_keys = jax.random.split(jax.random.key(0), (steps + 1, _NUM_ENVS))
        state, time_step = reset(env, all_keys[0])
        _check_time_step(spec, time_step)
        done = time_step.terminated | time_step.truncated
        _check_contract(not done.any(), "reset returned a terminated or truncated time step")
        episode = [jax.tree.map(lambda x: x[0], time_step)]
        for keys in all_keys[1:]:
            action = _sample_action(keys, spec, time_step)
            adversary = jax.vmap(spec.channel.sample)(keys) if spec.channel else None
            previous = state
            state, time_step = step(env, keys, previous, action, adversary)
            _check_time_step(spec, time_step)
            _check_contract(
                _get_structure(state) == _get_structure(previous),
                "step changes the state's pytree structure or shapes",
            )
            episode.append(jax.tree.map(lambda x: x[0], time_step))
            if spec.pure:
                _check_contract(
                    _trees_equal(step(env, keys, previous, action, adversary)[1], time_step),
                    "spec.pure is True, but two steps from one state differ",
                )
            if time_step.terminated[0] or time_step.truncated[0]:
                break
            _check_contract(
                len(episode) <= (spec.max_steps or np.inf),
                f"an episode exceeds spec.max_steps={spec.max_steps}",
            )
            if reset_last_env:
                state, _ = reset(env, keys, state, jnp.arange(_NUM_ENVS) == _NUM_ENVS - 1)
        return episode

    reference = run_episode(reset_last_env=False)
    _check_contract(
        _trees_equal(reference, run_episode(reset_last_env=False)),
        "the same keys give different episodes",
    )
    _check_contract(
        _trees_equal(reference, run_episode(reset_last_env=True)),
        "resetting one environment of the batch changes another",
    )


def _sample_action(keys: Keys, spec: Spec, time_step: TimeStep) -> Shaped[Array, "envs ..."]:
    if time_step.legal is None:
        return jax.vmap(spec.action.sample)(keys)
    return jax.vmap(jax.random.categorical)(keys, jnp.where(time_step.legal, 0.0, -jnp.inf))


def _check_time_step(spec: Spec, time_step: TimeStep) -> None:
    expected = {
        "observation": (spec.observation.shape, spec.observation.dtype),
        "reward": ((), np.float32),
        "terminated": ((), bool),
        "truncated": ((), bool),
    }
    if time_step.legal is not None:
        _check_contract(
            isinstance(spec.action, Discrete), "legal is set, expected None for a Box space"
        )
        assert isinstance(spec.action, Discrete)
        expected["legal"] = ((*spec.action.shape, spec.action.n), bool)
    if spec.members:
        _check_contract(
            spec.observation.shape[:1] == spec.action.shape == (len(spec.members),),
            f"observations have shape {spec.observation.shape} and actions {spec.action.shape}, "
            f"expected a first axis of {len(spec.members)} members",
        )
        _check_contract(
            time_step.legal is not None, "legal is None, expected an action mask for a team"
        )
    for name, (shape, dtype) in expected.items():
        value = getattr(time_step, name)
        _check_contract(
            value.shape == (_NUM_ENVS, *shape) and value.dtype == dtype,
            f"{name} is {value.dtype}{value.shape[1:]}, expected {np.dtype(dtype)}{shape}",
        )
        _check_contract(np.isfinite(value[0]).all(), f"{name} is not finite")
    if time_step.legal is not None and not (time_step.terminated[0] or time_step.truncated[0]):
        _check_contract(
            time_step.legal[0].any(-1).all(), "legal is all False before the episode ends"
        )


def _get_structure(tree: PyTree) -> PyTree:
    return jax.tree.structure(tree), [x.shape for x in jax.tree.leaves(tree)]


def _trees_equal(first: PyTree, second: PyTree) -> bool:
    left, right = jax.tree.leaves(first), jax.tree.leaves(second)
    return len(left) == len(right) and all(map(np.array_equal, left, right, strict=True))


def _check_contract(condition: object, violation: str) -> None:
    if not condition:
        raise ValueError(f"env violates the environment contract: {violation}.")
