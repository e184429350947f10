"""The adapter for gymnax environments."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, PyTree, Shaped

from envs_jax.base import Box, Discrete, Env, EnvState, JaxEnv, Space, Spec, TimeStep
from envs_jax.features import get_feature_names


class GymnaxEnv(JaxEnv):
    """Calls the public `reset` and `step`, so that gymnax wrappers apply."""

    params: PyTree
    env: Any = struct.field(pytree_node=False)
    _spec: Spec = struct.field(pytree_node=False)

    @property
    def spec(self) -> Spec:
        return self._spec

    def reset_one(self, key: Shaped[Array, "..."]) -> tuple[EnvState, TimeStep]:
        observation, state = self.env.reset(key, self.params)
        return state, TimeStep.first(observation)

    def step_one(
        self,
        key: Shaped[Array, "..."],
        state: EnvState,
        action: Shaped[Array, "*action"],
        adversary: Shaped[Array, "*channel"] | None,
    ) -> tuple[EnvState, TimeStep]:
        observation, state, reward, terminated, truncated, info = self.env.step(
            key, state, action, self.params
        )
        terminated, truncated = jnp.bool_(terminated), jnp.bool_(truncated)
        final_observation = (
            info["final_observation"].reshape(observation.shape).astype(observation.dtype)
        )
        observation = jnp.where(terminated | truncated, final_observation, observation)
        return state, TimeStep(observation, jnp.float32(reward).reshape(()), terminated, truncated)


def from_gymnax(env: Any, params: PyTree = None) -> Env:
    """Adapt a gymnax environment, subclass or wrapper: `from_gymnax(*gymnax.make(name))`."""
    from gymnax.environments import spaces  # Importing gymnax takes a second.

    if not hasattr(env, "default_params"):
        raise TypeError(f"env is a {type(env).__name__}, expected a gymnax environment.")
    params = env.default_params if params is None else params
    observation, _ = jax.eval_shape(env.reset, jax.random.key(0), params)
    if not isinstance(observation, jax.ShapeDtypeStruct):
        raise ValueError(
            f"env's observation is a {type(observation).__name__}, expected one array."
        )
    space = env.action_space(params)
    action: Space
    if isinstance(space, spaces.Discrete):
        action = Discrete(int(space.n))
    elif isinstance(space, spaces.Box):
        action = Box.between(space.low, space.high, space.shape)
    else:
        raise ValueError(
            f"env's action space is a {type(space).__name__}, expected Discrete or Box."
        )
    shape = jax.ShapeDtypeStruct(observation.shape, observation.dtype)
    names = get_feature_names(env.name, shape.shape, getattr(env, "feature_names", None))
    return GymnaxEnv(
        params, env, Spec(shape, action, int(params.max_steps_in_episode), features=names)
    )
