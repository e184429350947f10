"""Schedules: the steps on which an attacker presents the trigger."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from jaxshield.distributions import Key
from jaxshield.policy import Observation


class ScheduleState(NamedTuple):
    """One episode's progress.

    Attributes:
        enabled: The attacker selected this episode.
        time: The index of the next observation.
        remaining: The number of further steps in the current burst.
    """

    enabled: Bool[Array, ""]
    time: Int[Array, ""]
    remaining: Int[Array, ""]


class Schedule(struct.PyTreeNode):
    """Bursts of the trigger. Every field is traced, so all schedules share compiled code.

    Override `starts_burst` for another rule.

    Attributes:
        rate: The probability that a burst starts at an eligible step.
        duration: The number of steps in a burst.
        period: Every `period`-th step from `start` is eligible.
        start: The index of an episode's first eligible step.
        episode_rate: The probability that an episode is attacked at all.
    """

    rate: float = 1.0
    duration: int = 1
    period: int = 1
    start: int = 0
    episode_rate: float = 1.0

    def init(self, key: Key) -> ScheduleState:
        """Return the state before an episode's first observation."""
        enabled = jax.random.bernoulli(key, self.episode_rate)
        return ScheduleState(enabled, jnp.int32(0), jnp.int32(0))

    def starts_burst(
        self, key: Key, time: Int[Array, ""], observation: Observation
    ) -> Bool[Array, ""]:
        """Return whether a burst starts at step `time`, whose clean observation is given."""
        is_eligible = (time >= self.start) & ((time - self.start) % self.period == 0)
        return is_eligible & jax.random.bernoulli(key, self.rate)

    def step(
        self, key: Key, state: ScheduleState, observation: Observation
    ) -> tuple[ScheduleState, Bool[Array, ""]]:
        """Return the next state, and whether `observation` gets the trigger."""
        starts = state.enabled & self.starts_burst(key, state.time, observation)
        remaining = jnp.where(state.remaining > 0, state.remaining, starts * self.duration)
        next_state = ScheduleState(state.enabled, state.time + 1, jnp.maximum(remaining - 1, 0))
        return next_state, remaining > 0


def schedule_random_steps(rate: float) -> Schedule:
    """Trigger each step independently, with probability `rate`."""
    return Schedule(rate)


def schedule_periodically(period: int) -> Schedule:
    """Trigger every `period`-th step."""
    return Schedule(period=period, start=period - 1)


def schedule_bursts(share: float, duration: int = 8) -> Schedule:
    """Trigger about `share` of the steps, in runs of `duration`."""
    return Schedule(share / (share + duration * (1 - share)), duration)


def schedule_whole_episodes(episode_rate: float) -> Schedule:
    """Trigger every step of an episode, with probability `episode_rate`."""
    return Schedule(episode_rate=episode_rate)


def schedule_late(start: int, rate: float = 1.0) -> Schedule:
    """Trigger each step from index `start` with probability `rate`."""
    return Schedule(rate, start=start)


def schedule_rarely(duration: int = 8) -> Schedule:
    """Trigger about 2% of the steps, in runs of `duration`."""
    return schedule_bursts(0.02, duration)
