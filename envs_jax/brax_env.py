"""The adapter for brax environments."""

import math
import warnings
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Shaped

from envs_jax.base import Box, Env, EnvState, JaxEnv, Spec, TimeStep
from envs_jax.extras import import_quietly
from envs_jax.features import get_feature_names

_MAX_STEPS = 1000  # brax's own default.
_EPISODE_LENGTHS = {"inverted_double_pendulum": 200}


class BraxEnv(JaxEnv):
    """`env` is wrapped in `EpisodeWrapper`, which separates truncation from termination."""

    env: Any = struct.field(pytree_node=False)
    _spec: Spec = struct.field(pytree_node=False)

    @property
    def spec(self) -> Spec:
        return self._spec

    @jax.jit  # The physics takes seconds to trace; `jit` caches the trace.
    def reset_one(self, key: Shaped[Array, "..."]) -> tuple[EnvState, TimeStep]:
        state = self.env.reset(key)
        return state, TimeStep.first(state.obs)

    @jax.jit
    def step_one(
        self,
        key: Shaped[Array, "..."],
        state: EnvState,
        action: Float[Array, " action"],
        adversary: Shaped[Array, "*channel"] | None,
    ) -> tuple[EnvState, TimeStep]:
        next_state = self.env.step(state, action)
        # A weakly typed `done` would make every loop over these states compile twice.
        state = next_state.replace(done=jnp.asarray(next_state.done, state.done.dtype))
        truncated = state.info["truncation"] > 0
        terminated = (state.done > 0) & ~truncated
        return state, TimeStep(state.obs, jnp.float32(state.reward), terminated, truncated)


def _import_brax_envs() -> ModuleType:
    return import_quietly("brax.envs", "brax")


def from_brax(env: Any, max_steps: int | None = None) -> Env:
    """Adapt a brax environment: `from_brax(brax.envs.get_environment("hopper"))`.

    brax's batching and automatic resets are removed, because they reuse one initial state and
    drop the final observation. Episodes are truncated after `max_steps` inner
    steps: by default its `episode_length`, or else 1,000.
    """
    envs = _import_brax_envs()
    if not isinstance(env, envs.Env):
        raise TypeError(f"env is a {type(env).__name__}, expected a brax environment.")
    training = envs.training
    training_wrappers = training.AutoResetWrapper, training.VmapWrapper, training.EpisodeWrapper
    repeat = getattr(env, "action_repeat", 1)
    max_steps = getattr(env, "episode_length", _MAX_STEPS) if max_steps is None else max_steps
    if max_steps < 1:
        raise ValueError(f"max_steps is {max_steps}, expected at least 1.")
    while isinstance(env, training_wrappers):
        env = env.env
    inner = env
    while isinstance(inner, envs.Wrapper):
        if isinstance(inner := inner.env, training_wrappers):
            raise ValueError(
                f"env has {type(env).__name__} outside brax's {type(inner).__name__}, "
                "expected every other wrapper inside the training wrappers."
            )
    observation = jax.eval_shape(env.reset, jax.random.key(0)).obs
    if not isinstance(observation, jax.ShapeDtypeStruct):
        raise ValueError(
            f"env's observation is a {type(observation).__name__}, expected one array."
        )
    names = getattr(env, "feature_names", None)
    spec = Spec(
        jax.ShapeDtypeStruct(observation.shape, observation.dtype),
        Box.between(-1.0, 1.0, (env.action_size,)),
        math.ceil(max_steps / repeat),
        features=get_feature_names(type(inner).__name__, observation.shape, names),
    )
    return BraxEnv(training.EpisodeWrapper(env, max_steps, repeat), spec)


def make_brax(name: str) -> Env:
    """Build a brax task on the spring back end, which is the fastest on a CPU."""
    envs = _import_brax_envs()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Brax System")  # A deprecation notice.
        try:
            env = envs.get_environment(name, backend="spring")
        except KeyError:
            raise ValueError(
                f"name is {name!r}, expected a task registered in brax.envs."
            ) from None
    return from_brax(env, _EPISODE_LENGTHS.get(name))
