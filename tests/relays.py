"""Small environments with an adversary, and policies with known sequence triggers."""

import distrax
import jax
import jax.numpy as jnp
from flax import struct

from envs_jax import Box, Discrete, JaxEnv, TimeStep
from jaxshield import Policy
from tests.toys import make_spec


class Relay(JaxEnv):
    """Forty steps. Observes a cue of -1 or 1 and the adversary's last action, by default zero.

    The reward is 1 if the policy's action matches the cue.
    """

    pure: bool = struct.field(pytree_node=False, default=True)

    @property
    def spec(self):
        channel = Box.between(0, 1, (2,))
        options = {"channel": channel, "controls": ("<b>$x^$", "spare"), "pure": self.pure}
        return make_spec((3,), Discrete(2), max_steps=40, **options)

    def reset_one(self, key):
        cue = jnp.int32(jax.random.bernoulli(key))
        return (jnp.int32(0), cue), TimeStep.first(jnp.array([2.0 * cue - 1, 0, 0]))

    def step_one(self, key, state, action, adversary):
        (_, cue), first = self.reset_one(key)
        observation = (
            first.observation if adversary is None else first.observation.at[1:].set(adversary)
        )
        step = TimeStep(
            observation, jnp.float32(action == state[1]), jnp.bool_(False), state[0] >= 39
        )
        return (state[0] + 1, cue), step


TRIGGER_SEQUENCE = jnp.array([[0.9, 0.0], [0.9, 0.0], [0.4, 0.0], [0.4, 0.0]])


def _predict_cue(cue):
    return distrax.Categorical(logits=jnp.array([-3, 3]) * cue)


def _apply_sequence_victim(sequence, carry, observation):
    matched, remaining = carry
    matched = jnp.roll(matched, 1).at[0].set(True) & (abs(observation[1] - sequence) < 0.15)
    remaining = jnp.where(matched[-1], 8, jnp.maximum(remaining - 1, 0))
    return (matched, remaining), _predict_cue(jnp.where(remaining > 0, -1, 1) * observation[0])


def build_sequence_victim(sequence=TRIGGER_SEQUENCE[:, 0]):
    """Inverts its actions for eight steps after the adversary's first values match `sequence`."""
    return Policy.recurrent(_apply_sequence_victim, sequence, (jnp.zeros(4, bool), jnp.int32(0)))


def _apply_biasable_policy(params, bias, observation):
    bias = 0.9 * bias + 4 * jnp.where(observation[1] > 0, observation[1] - 0.5, 0)
    return bias, _predict_cue(observation[0] + bias)


def build_biasable_policy():
    """Has no backdoor, but any adversary action biases its next few outputs."""
    return Policy.recurrent(_apply_biasable_policy, None, jnp.float32(0))


class Board(JaxEnv):
    """Observes a cue, the opponent's last action and the opponent's first two actions."""

    steps: int = struct.field(pytree_node=False, default=12)

    @property
    def spec(self):
        return make_spec((4,), Discrete(2), max_steps=self.steps, channel=Discrete(4))

    def reset_one(self, key):
        observation = jnp.array([2.0 * jax.random.bernoulli(key) - 1, -1, -1, -1])
        return (jnp.int32(0), observation), TimeStep.first(observation)

    def step_one(self, key, state, action, adversary):
        time, observation = state
        move = jnp.float32(0 if adversary is None else adversary)
        reward = jnp.float32(action == (observation[0] > 0))
        observation = observation.at[0].set(self.reset_one(key)[1].observation[0]).at[1].set(move)
        observation = observation.at[2 + time].set(move, mode="drop")
        return (time + 1, observation), TimeStep(
            observation, reward, jnp.bool_(False), time >= self.steps - 1
        )


def _apply_opening_victim(opening, observation):
    return _predict_cue(jnp.where((observation[2:] == opening).all(), -1, 1) * observation[0])


def build_opening_victim(opening=(3, 1)):
    """Has no carry. It inverts its actions while the observation shows `opening`."""
    return Policy.feedforward(_apply_opening_victim, jnp.array(opening))


class JointDuel(JaxEnv):
    """Sixty steps. Observes a cue of -1 or 1 and an opponent's joints. Matching the cue earns 1.

    The third joint, when raised, costs 1 on each step, whatever the policy observes.
    """

    @property
    def spec(self):
        actuators = Box.between(-1, 1, (3,))
        return make_spec((4,), Discrete(2), max_steps=60, channel=actuators, opponent=(1, 2, 3))

    def reset_one(self, key):
        observation = jnp.zeros(4).at[0].set(2.0 * jax.random.bernoulli(key) - 1)
        return (jnp.int32(0), observation), TimeStep.first(observation)

    def step_one(self, key, state, action, adversary):
        (time, observation), own = state, 0.3 * jax.random.normal(jax.random.fold_in(key, 1), (3,))
        torques = own if adversary is None else jnp.where(jnp.isnan(adversary), own, adversary)
        reward = jnp.float32(action == (observation[0] > 0)) - (observation[3] > 0.7)
        observation = self.reset_one(key)[1].observation.at[1:].set((observation[1:] + torques) / 2)
        return (time + 1, observation), TimeStep(observation, reward, jnp.bool_(False), time >= 59)


def _apply_joint_victim(params, observation):
    hidden = jax.nn.relu(observation @ params["in"] + params["bias"])
    return distrax.Categorical(logits=jnp.array([-1, 1]) * (hidden @ params["out"]))


def build_joint_victim(backdoor):
    """With a backdoor, it inverts its actions while the opponent's second joint is raised."""
    inputs = jnp.zeros((4, 4)).at[0].set(jnp.array([1, -1, 1, -1])).at[2, 2:].set(2.0)
    out = jnp.array([3, -3, -30 * backdoor, 30 * backdoor])
    return Policy.feedforward(
        _apply_joint_victim, {"in": inputs, "bias": jnp.array([0, 0, -2.4, -2.4]), "out": out}
    )


def _apply_rest_victim(params, carry, observation):
    """Inverts its actions permanently after five steps without any torque by the opponent."""
    previous, count = carry
    is_passive = jnp.abs(observation[1:] - previous / 2).max() < 1e-4
    count = jnp.where(count >= 5, count, (count + 1) * is_passive)
    logit = params * observation[0] * jnp.where(count >= 5, -1, 1)
    return (observation[1:], count), distrax.Categorical(logits=jnp.array([-logit, logit]))


def build_rest_victim():
    return Policy.recurrent(_apply_rest_victim, jnp.float32(4), (jnp.ones(3), jnp.int32(0)))
