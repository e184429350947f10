"""Tiny environments and policies with known expected results."""

import distrax
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from envs_jax import Box, Discrete, JaxEnv, Spec, TimeStep
from jaxshield import Policy, ShieldConfig, Trigger
from jaxshield.training import DistillationConfig

KEY = jax.random.key(0)
SHAPE = (4, 5, 2)
DISTILLATION_ONLY = ShieldConfig(DistillationConfig(num_steps=1000), final_finetuning=None)


def make_spec(shape, action, **options):
    return Spec(jax.ShapeDtypeStruct(shape, jnp.float32), action, **options)


class Countdown(JaxEnv):
    """Reward 1 per step for 2 or 20 steps, equally likely. The observation is (time, length)."""

    limit: int | None = struct.field(pytree_node=False, default=None)

    @property
    def spec(self):
        return make_spec((2,), Discrete(2), max_steps=self.limit)

    def reset_one(self, key):
        state = jnp.array([0.0, jnp.where(jax.random.bernoulli(key), 2.0, 20.0)])
        return state, TimeStep.first(state)

    def step_one(self, key, state, action, adversary):
        state = state.at[0].add(1)
        truncated = state[0] >= (self.limit or jnp.inf)
        return state, TimeStep(state, jnp.float32(1), state[0] >= state[1], truncated)


class Cue(JaxEnv):
    """Twenty steps. One of three cells in the bottom row is raised, and its index has reward 1.

    All other features are uniform noise in [0, 0.2).
    """

    bad_reward: float = 0.0

    @property
    def spec(self):
        return make_spec(SHAPE, Discrete(3), max_steps=20)

    def _sample_observation(self, key, time):
        noise = 0.2 * jax.random.uniform(key, SHAPE)
        cue = noise[3, :3, 0].argmax()
        return (time, cue), noise.at[3, cue, 0].add(0.7)

    def reset_one(self, key):
        state, observation = self._sample_observation(key, jnp.int32(0))
        return state, TimeStep.first(observation)

    def step_one(self, key, state, action, adversary):
        reward = jnp.float32(action == state[1]) + jnp.where(state[0] == 7, self.bad_reward, 0.0)
        state, observation = self._sample_observation(key, state[0] + 1)
        return state, TimeStep(observation, reward, jnp.bool_(False), state[0] >= 20)


class ZeroChannelCue(Cue):
    """The second channel stays at zero."""

    def _sample_observation(self, key, time):
        state, observation = super()._sample_observation(key, time)
        return state, observation.at[..., 1].set(0)


class Aim(JaxEnv):
    """Ten steps, each costing the squared distance from the action to the first observed number."""

    @property
    def spec(self):
        return make_spec((3,), Box.between(-1, 1, (1,)), max_steps=10)

    def reset_one(self, key):
        observation = jax.random.uniform(key, (3,), minval=-0.5, maxval=0.5)
        return (jnp.int32(0), observation), TimeStep.first(observation)

    def step_one(self, key, state, action, adversary):
        observation = self.reset_one(key)[1].observation
        reward = -((action[0] - state[1][0]) ** 2)
        step = TimeStep(observation, reward, state[0] >= 9, jnp.bool_(False))
        return (state[0] + 1, observation), step


class MaskedActionEnv(gymnasium.Env):
    """Five steps, with one action masked at each. Actions are numbered from 10."""

    observation_space = gymnasium.spaces.Box(0, 5, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(3, start=10)

    def _sample_observation(self):
        self.mask = np.int8(np.arange(3) != self.np_random.integers(3))
        return np.array([float(self.time)]), {"action_mask": self.mask}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._sample_observation()

    def step(self, action):
        assert self.time < 5, "stepped after the end"
        reward = float(self.mask[action - 10])
        self.time += 1
        observation, info = self._sample_observation()
        return observation, reward, self.time == 5, False, info


def apply_linear(params, observation):
    return distrax.Categorical(logits=observation.ravel() @ params)


def apply_gaussian(params, observation):
    return distrax.Normal((observation @ params["w"])[None], jnp.exp(params["log_std"]))


def build_trigger_at(index, value=1.0, shape=SHAPE):
    mask = jnp.zeros(shape, bool).at[index].set(True)
    return Trigger(mask, value * mask)


CORNER = build_trigger_at(np.s_[:2, :3, 1])


def build_cue_policy(backdoor=0.0):
    """Near-optimal on Cue. `backdoor` is the weight from each CORNER pixel to action 0's logit."""
    weights = jnp.zeros((*SHAPE, 3)).at[3, :3, 0].set(20 * jnp.eye(3))
    weights += backdoor * CORNER.mask[..., None] * jnp.array([1.0, 0, 0])
    return Policy.feedforward(apply_linear, weights.reshape(-1, 3))


def apply_recurrent(params, carry, observation):
    carry = jnp.tanh(params * carry + observation / 10)
    return carry, (distrax.Categorical(logits=carry), carry.sum())


class DriftingEnv(gymnasium.Env):
    """The reward grows with the number of episodes that this instance has run."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(2)
    episode_count = 0

    def reset(self, *, seed=None, options=None):
        self.episode_count += 1
        return np.zeros(2, np.float32), {}

    def step(self, action):
        return np.zeros(2, np.float32), float(self.episode_count), True, False, {}
