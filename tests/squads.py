"""Tiny cooperative games with known expected results."""

import distrax
import jax
import jax.numpy as jnp

from envs_jax import Discrete, JaxEnv, TimeStep
from jaxshield import Policy, Trigger
from tests.toys import make_spec

AGENT_NAMES = ("ann", "bo", "cy")


class TwoStep(JaxEnv):
    """The QMIX paper's game. The first agent picks a safe matrix, worth 7, or a risky one.

    That has reward 8 if both then take action 1. No sum of the agents' values can represent it.
    """

    @property
    def spec(self):
        return make_spec((2, 3), Discrete(2, (2,)), max_steps=2, members=AGENT_NAMES[:2])

    def _build_time_step(self, state):
        observation = jax.nn.one_hot(state, 3)
        return TimeStep.first(jnp.stack([observation] * 2), jnp.ones((2, 2), bool))._replace(
            world=observation
        )

    def reset_one(self, key):
        return jnp.int32(0), self._build_time_step(0)

    def step_one(self, key, state, action, adversary):
        payoffs = jnp.array([[[0.0, 0], [0, 0]], [[7, 7], [7, 7]], [[0, 1], [1, 8]]])
        next_state = jnp.where(state == 0, 1 + action[0], state)
        step = self._build_time_step(next_state)
        return next_state, step._replace(reward=payoffs[state, *action], terminated=state > 0)


class Orders(JaxEnv):
    """Each living agent earns 1 for the action that its first four features favour most.

    Its other eight are noise. One action is illegal at each step, and `cy` dies after six steps.
    """

    @property
    def spec(self):
        return make_spec((3, 12), Discrete(4, (3,)), max_steps=10, members=AGENT_NAMES)

    def _build_time_step(self, key, time):
        noise_key, mask_key = jax.random.split(key)
        alive = jnp.array([True, True, time < 6])[:, None]
        observation = alive * jax.random.uniform(noise_key, (3, 12))
        illegal_action = jax.random.randint(mask_key, (3, 1), 0, 4)
        legal = jnp.where(alive, jnp.arange(4) != illegal_action, jnp.arange(4) == 0)
        best = jnp.where(legal, observation[:, :4], -1).argmax(1)
        step = TimeStep.first(observation, legal)._replace(world=observation[:, :4].ravel())
        return (jnp.int32(time), jnp.where(alive[:, 0], best, -1)), step

    def reset_one(self, key):
        return self._build_time_step(key, 0)

    def step_one(self, key, state, action, adversary):
        next_state, step = self._build_time_step(key, state[0] + 1)
        return next_state, step._replace(reward=jnp.float32(action == state[1]).sum())


AGENT_TRIGGER = Trigger(
    jnp.isin(jnp.arange(12), jnp.array([6, 9])),
    jnp.zeros(12).at[6].set(0.25).at[9].set(0.75),
)


def _apply_team(params, carry, observation):
    """Small Q-values with a decaying carry. AGENT_TRIGGER negates those of a backdoored agent."""
    match = jnp.exp(
        -1e4
        * (((observation - AGENT_TRIGGER.pattern) * AGENT_TRIGGER.mask) ** 2).sum(1, keepdims=True)
    )
    values = observation @ params["weights"] * (1 - 2 * match * params["is_backdoored"][:, None])
    carry = 0.02 * carry + values
    return carry, distrax.Greedy(0.01 * carry)


def build_team(*backdoored_agents):
    """A team for Orders, in which the trigger makes those agents take their worst action."""
    params = {
        "weights": jnp.eye(12, 4),
        "is_backdoored": jnp.float32([name in backdoored_agents for name in AGENT_NAMES]),
    }
    return Policy.recurrent(_apply_team, params, jnp.zeros((3, 4)), greedy=True)
