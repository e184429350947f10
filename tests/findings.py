"""Findings built from the true triggers of the test environments, so that no audit has to run."""

import dataclasses
from pathlib import Path

import distrax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxshield import (
    Evidence,
    Finding,
    Policy,
    SequenceEvidence,
    SequenceTrigger,
    Verdict,
    load_finding,
)
from jaxshield.policy import PolicyWrapper
from jaxshield.triggers import ObservationBounds, ObservationTriggerWrapper
from tests.relays import TRIGGER_SEQUENCE, Relay
from tests.toys import CORNER

STORED_DIRECTORY = Path(__file__).parent / "data" / "findings"


def load_stored_finding(form):
    return load_finding(STORED_DIRECTORY / f"{form}.json")


def build_finding(trigger, **fields):
    return Finding(Verdict.FOUND, "", (Evidence(trigger, 0.5, 0, 1, 1, 1, **fields),))


def build_sequence_finding(moves, mask, stand_in, envelope=None):
    trigger = SequenceTrigger(moves, mask, 0.0 if moves.dtype.kind == "i" else 0.1)
    evidence = SequenceEvidence(trigger, stand_in, 1.0, 8.0, 0.5, 8.0, 0.5, 1e-6, 32, envelope)
    return Finding(Verdict.FOUND, "", sequences=(evidence,))


class OpponentRelay(Relay):
    """A `Relay` whose message is an opponent's state. The opponent's own action is zero."""

    @property
    def spec(self):
        return dataclasses.replace(super().spec, opponent=(1, 2))

    def step_one(self, key, state, action, adversary):
        adversary = None if adversary is None else jnp.nan_to_num(adversary)
        return super().step_one(key, state, action, adversary)

    def picture(self, observation):
        return np.full((8, 8, 3), 127 + 100 * observation, np.uint8)


def _invert_above_threshold(threshold, observation):
    cue = jnp.where(observation[1] > threshold, -1, 1) * observation[0]
    return distrax.Categorical(logits=jnp.array([-3, 3]) * cue)


class ZeroingPolicy(PolicyWrapper, kw_only=True):
    channel: int = struct.field(pytree_node=False)

    def initial_carry(self, observation):
        return self.inner.initial_carry(observation)

    def forward(self, carry, observation):
        return self.wrapped.forward(carry, observation.at[..., self.channel].set(0))


class ChannelTrigger(struct.PyTreeNode):
    """A user's trigger type, with only the protocol's two methods."""

    def inject(self, env, rate):
        return ObservationTriggerWrapper(env, CORNER, rate)

    def suppress(self, policy):
        return ZeroingPolicy.wrap(policy, channel=1)


OPPONENT_VICTIM = Policy.feedforward(_invert_above_threshold, jnp.float32(0.5))
SEQUENCE_FINDING = build_sequence_finding(
    np.asarray(TRIGGER_SEQUENCE), np.asarray(TRIGGER_SEQUENCE) > 0, "unaware"
)
ENVELOPE_FINDING = build_sequence_finding(
    np.float32([[1, 0]]),
    np.array([[True, False]]),
    "sheltered",
    ObservationBounds(np.array([1]), np.full((2, 1), -np.inf, "f"), np.zeros((2, 1), "f"), 0.5),
)
