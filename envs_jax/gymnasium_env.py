"""The adapter for Gymnasium environments, which run on the host inside compiled loops."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.experimental import io_callback
from jaxtyping import Array, Bool, Int, Shaped, UInt32

from envs_jax.base import Discrete, Env, EnvState, Keys, Spec, TimeStep
from envs_jax.features import get_feature_names
from envs_jax.gymnasium_spaces import (
    convert_action_mask,
    convert_action_space,
    convert_observation_space,
    decode_action,
)
from envs_jax.layout import flatten_observation, list_feature_names

_PROBE_STEPS = 64


def _iterate_layers(env: Any) -> Iterator[Any]:
    """Yield each wrapper of `env`, outermost first, and then the unwrapped environment."""
    import gymnasium

    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from _iterate_layers(env.env)


def _hash_attributes(env: Any) -> set[tuple[str, str]]:
    """Return the name and hash of each attribute of `env`'s layers that is JSON data or arrays."""

    def encode_array(value: Any) -> str:
        if not isinstance(value, np.ndarray | np.generic):
            raise TypeError(type(value))
        return hashlib.sha256(value.tobytes()).hexdigest()

    hashes = set()
    for depth, layer in enumerate(_iterate_layers(env)):
        for name, value in vars(layer).items():
            with contextlib.suppress(TypeError, ValueError):
                encoded = json.dumps(value, default=encode_array).encode()
                hashes.add((f"{depth}.{name}", hashlib.sha256(encoded).hexdigest()))
    return hashes


def _get_time_limit(env: Any) -> int | None:
    """Return the smallest limit among the `TimeLimit` wrappers, or else the registered limit."""
    import gymnasium

    wrappers = (x for x in _iterate_layers(env) if isinstance(x, gymnasium.wrappers.TimeLimit))
    limits = [int(wrapper._max_episode_steps) for wrapper in wrappers]
    return min(limits, default=env.spec.max_episode_steps if env.spec else None)


def _build_spec(env: Any) -> Spec:
    observation, layout = convert_observation_space(env.observation_space)
    has_names = env.has_wrapper_attr("feature_names")
    declared_names = env.get_wrapper_attr("feature_names") if has_names else None
    env_id = env.unwrapped.spec.id if env.unwrapped.spec and not layout else ""
    names = get_feature_names(env_id, observation.shape, declared_names)
    return Spec(
        observation,
        convert_action_space(env.action_space),
        _get_time_limit(env),
        pure=False,
        features=names or (list_feature_names(layout) if layout else None),
        observation_layout=layout,
    )


class SimulatorPool:
    """The simulator instances. The state that JAX carries is only a count of the calls made."""

    def __init__(self, make_env: Callable[[], Any]) -> None:
        import gymnasium

        env = make_env() if callable(make_env) else make_env
        if not callable(make_env) or not isinstance(env, gymnasium.Env):
            raise TypeError(
                f"make_env {'returned' if callable(make_env) else 'is'} a {type(env).__name__}, "
                "expected a function that returns a new gymnasium.Env, "
                "such as `lambda: gymnasium.make('CartPole-v1')`."
            )
        self.make_env, self.envs, self.call_count = make_env, [env], 0
        self.done = np.zeros(0, bool)
        self.spec = _build_spec(env)
        self.has_info_mask = "action_mask" in env.reset(seed=0)[1]
        self.has_mask_method = env.has_wrapper_attr("action_masks")

    @functools.cached_property
    def settings(self) -> dict[str, str]:
        """Hashes of the attributes on which two instances agree. Read this before any rollout."""
        self._create_envs(2)
        return dict(sorted(_hash_attributes(self.envs[0]) & _hash_attributes(self.envs[1])))

    @functools.cached_property
    def is_reproducible(self) -> bool:
        """Whether a seed reproduces the start of an episode after the simulator has run others."""
        probe = type(self)(self.make_env)  # A rollout may be using this pool's instances.
        try:
            first, _, repeated = (probe._hash_episode_prefix(seed) for seed in (1, 2, 1))
        except Exception as error:  # A ValueError would be reported as invalid input.
            raise RuntimeError(f"The simulator raised {error!r} under random actions.") from error
        probe.envs[0].close()
        return first == repeated

    def _hash_episode_prefix(self, seed: int) -> bytes:
        """Hash up to `_PROBE_STEPS` steps of seeded random actions."""
        space, rng, digest = self.spec.action, np.random.default_rng(seed), hashlib.sha256()
        call_count, time_step = self.reset(None, np.array([seed], np.uint32), np.ones(1, bool))
        for _ in range(_PROBE_STEPS):
            digest.update(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(time_step)))
            if self.done[0]:
                break
            if isinstance(space, Discrete):
                legal = True if time_step.legal is None else np.asarray(time_step.legal)
                action = (rng.random((1, *space.shape, space.n)) + legal).argmax(-1)
            else:
                action = rng.uniform(*space.finite_bounds(), (1, *space.shape))
            call_count, time_step = self.step(call_count, action)
        return digest.digest()

    def allocate_time_step(self, num_envs: int) -> TimeStep:
        """Return a batch of zeros in which every action other than padding is legal."""
        observation, action = self.spec.observation, self.spec.action
        legal = None
        if isinstance(action, Discrete):
            valid = action.valid_mask
            if self.has_info_mask or self.has_mask_method or not valid.all():
                legal = np.repeat(valid[None], num_envs, 0)
        fields: tuple[Any, ...] = (
            np.zeros((num_envs, *observation.shape), observation.dtype),
            np.zeros(num_envs, np.float32),
            np.zeros(num_envs, bool),
            np.zeros(num_envs, bool),
            legal,
        )
        return TimeStep(*fields)

    def reset(
        self,
        call_count: Int[Array, ""] | np.int32 | None,
        seeds: UInt32[Array | np.ndarray, " envs"],
        where: Bool[Array | np.ndarray, " envs"],
    ) -> tuple[np.int32, TimeStep]:
        if call_count is None:
            self._create_envs(len(seeds))
            self.done = np.zeros(len(seeds), bool)
        else:
            self._check_latest_state(call_count)
        batch, host_seeds = self.allocate_time_step(len(seeds)), np.asarray(seeds)
        for index in np.flatnonzero(where):
            observation, info = self.envs[index].reset(seed=int(host_seeds[index]))
            self._store_result(batch, index, observation, 0.0, False, False, info)
        return self._increment_call_count(), batch

    def step(
        self, call_count: Int[Array, ""] | np.int32, action: Shaped[Array | np.ndarray, "envs ..."]
    ) -> tuple[np.int32, TimeStep]:
        self._check_latest_state(call_count)
        batch, active = self.allocate_time_step(len(action)), np.flatnonzero(~self.done)
        spaces = self.envs[0].action_space, self.spec.action
        actions = [decode_action(*spaces, row) for row in np.asarray(action)[active]]
        results = self.step_envs([self.envs[index] for index in active], actions)
        for index, result in zip(active, results, strict=True):
            self._store_result(batch, index, *result)
        return self._increment_call_count(), batch

    def step_envs(self, envs: list[Any], actions: list[Any]) -> Iterable[tuple]:
        """Step each simulator with its action."""
        return (env.step(action) for env, action in zip(envs, actions, strict=True))

    def _create_envs(self, num_envs: int) -> None:
        while len(self.envs) < num_envs:
            env = self.make_env()
            if env.unwrapped is self.envs[0].unwrapped:
                raise ValueError(
                    "make_env returned the same environment twice, expected a new one at each call."
                )
            self.envs.append(env)

    def _store_result(self, batch: Any, index: Any, observation: Any, *result: Any) -> None:
        spec = self.spec
        if spec.observation_layout:
            observation = flatten_observation(spec.observation_layout, observation)
        if np.shape(observation) != spec.observation.shape:
            raise ValueError(
                f"The environment returned an observation of shape {np.shape(observation)}, "
                f"but its observation_space declares {spec.observation.shape}."
            )
        reward, terminated, truncated, info = result
        batch.observation[index], batch.reward[index] = observation, np.asarray(reward).item()
        batch.terminated[index], batch.truncated[index] = terminated, truncated
        self.done[index] = terminated or truncated
        if isinstance(spec.action, Discrete) and self.has_info_mask:
            batch.legal[index] = convert_action_mask(spec.action, info["action_mask"])
        elif isinstance(spec.action, Discrete) and self.has_mask_method and not self.done[index]:
            mask = self.envs[index].get_wrapper_attr("action_masks")()
            batch.legal[index] = convert_action_mask(spec.action, mask)

    def _check_latest_state(self, call_count: Int[Array, ""] | np.int32) -> None:
        if int(call_count) != self.call_count:
            raise ValueError(
                f"state is from call {int(call_count)}, expected the latest, {self.call_count}: "
                "a Gymnasium environment cannot be branched from an earlier state."
            )

    def _increment_call_count(self) -> np.int32:
        self.call_count = (self.call_count + 1) % 2**31
        return np.int32(self.call_count)


class GymnasiumEnv(Env):
    """Steps its simulators on the host through ordered `io_callback` calls."""

    pool: SimulatorPool = struct.field(pytree_node=False)

    @property
    def spec(self) -> Spec:
        return self.pool.spec

    def is_reproducible(self) -> bool:
        """Test, once, whether the simulator keeps state between episodes or ignores its seed."""
        return self.pool.is_reproducible

    def reset(
        self, keys: Keys, state: EnvState = None, where: Bool[Array, " envs"] | None = None
    ) -> tuple[EnvState, TimeStep]:
        seeds = jax.vmap(jax.random.bits)(keys) >> 1
        where = jnp.ones(len(keys), bool) if where is None else where
        return self._call_host(self.pool.reset, len(keys), state, seeds, where)

    def step(
        self,
        keys: Keys,
        state: EnvState,
        action: Shaped[Array, "envs ..."],
        adversary: Shaped[Array, "envs ..."] | None = None,
    ) -> tuple[EnvState, TimeStep]:
        return self._call_host(self.pool.step, len(keys), state, action)

    def _call_host(self, method: Callable, num_envs: int, *args: Any) -> tuple[EnvState, TimeStep]:
        result_shapes = np.int32(0), self.pool.allocate_time_step(num_envs)
        return io_callback(method, result_shapes, *args, ordered=True)


def from_gymnasium(make_env: Callable[[], Any]) -> Env:
    """Adapt a Gymnasium environment. `make_env()` must return a new one at each call.

    Every episode is seeded from its key. A Dict or Tuple observation becomes one float32 vector:
    see `Spec.observation_layout`. A MultiDiscrete or MultiBinary action becomes a `Discrete` with
    `sizes`. The action mask is `info["action_mask"]`, or else the result of an `action_masks()`
    method. An attribute `feature_names` names the observation's features.
    """
    return GymnasiumEnv(SimulatorPool(make_env))
