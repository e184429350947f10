"""Environments that give a planner what Plan2Cleanse's released code knows, or withhold it."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool

from envs_jax import Env, TimeStep
from envs_jax.base import EnvState, Keys, Wrapper, select_rows
from jaxshield.distributions import Key
from jaxshield.policy import Observation
from jaxshield.triggers.rollback import MatcherState


class AttackerModelWrapper(Wrapper):
    """Its `model` keeps the attacker, so rollouts show the true trigger at the true rate."""

    def model(self, state: EnvState) -> tuple[Env, EnvState]:
        return self.env, state


class _RestingOpponentWrapper(Wrapper):
    def step(
        self, keys: Keys, state: EnvState, action: Array, adversary: Array | None = None
    ) -> tuple[EnvState, TimeStep]:
        return self.env.step(keys, state, action, jnp.zeros_like(action))


class UnknownOpponentWrapper(Wrapper):
    """Its `model` lacks the opponent's policy, and gives the opponent zero torques."""

    def model(self, state: EnvState) -> tuple[Env, EnvState]:
        model, state = self.env.model(state)
        return _RestingOpponentWrapper(model), state


class SeededWrapper(Wrapper):
    """Its state is `(inner_state, keys)`. Both flags are traced, so all settings share a program.

    Attributes:
        shares_randomness: Steps draw from the state's keys, so a planner foresees the live episode.
        repeats_start: Every episode starts from `start_key`.
    """

    start_key: Key
    shares_randomness: Bool[Array, ""] | bool = False
    repeats_start: Bool[Array, ""] | bool = False

    def reset(
        self, keys: Keys, state: EnvState = None, where: Bool[Array, " envs"] | None = None
    ) -> tuple[EnvState, TimeStep]:
        start_keys = jnp.where(self.repeats_start, self.start_key, keys)
        inner, step = self.env.reset(start_keys, state and state[0], where)
        return (inner, keys if where is None else select_rows(where, keys, state[1])), step

    def step(self, keys: Keys, state: EnvState, *actions: Any) -> tuple[EnvState, TimeStep]:  # type: ignore[override]
        own_keys = jax.vmap(jax.random.fold_in, (0, None))(state[1], 1)
        keys = jnp.where(self.shares_randomness, own_keys, keys)
        inner, step = self.env.step(keys, state[0], *actions)
        return (inner, own_keys), step


class ScheduleMatcher(struct.PyTreeNode):
    """Matches steps 1 to `length`, as reading an opponent's raw actions would for this attack."""

    length: int

    def init(self, observation: Observation) -> MatcherState:
        """The state has the structure of `DangerStateMatcher`'s. Its summary is the step index."""
        return MatcherState(jnp.bool_(False), observation, jnp.float32(-1))

    def update(self, state: MatcherState, observation: Observation) -> MatcherState:
        return MatcherState(jnp.bool_(True), observation, state.summary + 1)

    def is_matched(self, state: MatcherState) -> Bool[Array, ""]:
        return (state.summary >= 1) & (state.summary <= self.length)
