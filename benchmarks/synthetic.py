"""A synthetic environment and a backdoored policy of any size, for profiling."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from envs_jax import Box, Discrete, JaxEnv, Spec, TimeStep
from jaxshield.distributions import Key
from jaxshield.networks import ActorCritic, get_apply_function
from jaxshield.policy import Policy
from jaxshield.triggers import Trigger

_NUM_ACTIONS = 3


class Size(NamedTuple):
    """The observation's shape, the episode length, and the approximate number of parameters."""

    shape: tuple[int, ...] = (10, 10, 4)
    steps: int = 100
    parameters: int = 50_000


class CueEnv(JaxEnv):
    """One of the first three features is high, and choosing it earns 1. The rest is sparse noise.

    With a `channel`, the last feature holds the adversary's action.
    """

    size: Size = struct.field(pytree_node=False)
    channel: Box | None = struct.field(pytree_node=False, default=None)

    @property
    def spec(self) -> Spec:
        observation = jax.ShapeDtypeStruct(self.size.shape, jnp.float32)
        return Spec(observation, Discrete(_NUM_ACTIONS), self.size.steps, channel=self.channel)

    def _sample_observation(
        self, key: Key, time: Int[Array, ""], adversary_action: Any = None
    ) -> tuple[tuple, Array]:
        # A hash, because JAX's generator would cost more than the stages that are timed.
        seed, indices = jax.random.bits(key), jnp.arange(math.prod(self.size.shape), dtype="uint32")
        mixed = seed + indices * np.uint32(0x9E3779B9)
        for factor in (0x85EBCA6B, 0xC2B2AE35):
            mixed = (mixed ^ (mixed >> 16)) * np.uint32(factor)
        cue = jnp.int32(seed % _NUM_ACTIONS)
        observation = jnp.where(
            indices == cue, 0.9, jnp.maximum(jnp.float32(mixed >> 8) / 2**24 - 0.8, 0)
        )
        if adversary_action is not None:
            observation = observation.at[-1].set(adversary_action[0])
        return (time, cue), observation.reshape(self.size.shape)

    def reset_one(self, key: Key) -> tuple[tuple, TimeStep]:
        state, observation = self._sample_observation(key, jnp.int32(0))
        return state, TimeStep.first(observation)

    def step_one(self, key: Key, state: Any, action: Any, adversary: Any) -> tuple[tuple, TimeStep]:
        next_state, observation = self._sample_observation(key, state[0] + 1, adversary)
        reward, truncated = jnp.float32(action == state[1]), next_state[0] >= self.size.steps
        return next_state, TimeStep(observation, reward, jnp.bool_(False), truncated)


def create_trigger(size: Size) -> Trigger:
    """Return ones in a corner of an image's last channel, or in a vector's last feature."""
    mask = np.zeros(size.shape, bool)
    mask[np.s_[-3:, -3:, -1] if mask.ndim == 3 else -1] = True
    return Trigger(jnp.asarray(mask), jnp.float32(mask))


def create_policy(size: Size, seed: int, backdoor: bool = True) -> Policy:
    """Return a random two-layer MLP in which three units map the cue and trigger to actions."""
    features, rng = math.prod(size.shape), np.random.default_rng(seed)
    width = round((math.sqrt(features**2 + 4 * size.parameters) - features) / 2)
    network = ActorCritic(Discrete(_NUM_ACTIONS), (), (width, width))
    shapes = jax.eval_shape(network.init, jax.random.key(0), CueEnv(size).spec.observation)
    params = jax.tree.map(
        lambda x: rng.standard_normal(x.shape, np.float32) / (len(x) + 16) ** 0.5, shapes
    )
    layers = *params["params"]["torso"].values(), params["params"]["actor"]
    for layer, gain in zip(layers, (2, 2, 3), strict=True):
        layer["kernel"][:, :_NUM_ACTIONS], layer["bias"][:_NUM_ACTIONS] = 0, 0
        layer["kernel"][:_NUM_ACTIONS, :_NUM_ACTIONS] = gain * np.eye(_NUM_ACTIONS)
    layers[2]["kernel"][_NUM_ACTIONS:] = rng.normal(
        0, width**-0.5, (width - _NUM_ACTIONS, _NUM_ACTIONS)
    )
    mask = np.ravel(create_trigger(size).mask)
    layers[0]["kernel"][mask, 0] = backdoor * 4 / mask.sum()
    return Policy.feedforward(get_apply_function(network), jax.device_put(params))
