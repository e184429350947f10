"""Trigger forms: what the attacker changes in an observation, a level or its own actions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from envs_jax import Env, TimeStep
from envs_jax.base import EnvState, Keys, select_rows
from jaxshield.attacks.schedules import Schedule, ScheduleState
from jaxshield.distributions import Key
from jaxshield.policy import Observation
from jaxshield.triggers.injection import AttackWrapper, fold_keys
from jaxshield.triggers.sequence_injection import step_with_adversary

_EPISODE_SALT, _SCHEDULE_SALT, _STAMP_SALT = 0xA770, 0xA771, 0xA772


class AttackState(NamedTuple):
    """The attacker's part of a `TriggeredEnv`'s state, for the newest observations.

    Attributes:
        triggered: The victim should follow the target at this step.
        clean: The observation before the trigger was applied.
        shown: The observation that the agent received.
        move_index: For `AdversaryMoves`, the steps since the sequence started, or 0 when idle.
    """

    schedule: ScheduleState
    triggered: Bool[Array, " num_envs"]
    clean: Shaped[Array, "num_envs *obs"]
    shown: Shaped[Array, "num_envs *obs"]
    move_index: Int[Array, " num_envs"]


class TriggerForm(struct.PyTreeNode):
    """A trigger in the observation. A subclass implements `stamp`."""

    def stamp(self, key: Key, observation: Observation, previous: Observation) -> Observation:
        """Return `observation` with the trigger. The agent received `previous` a step earlier."""
        raise TypeError(
            f"{type(self).__name__} cannot be applied to a recorded observation; expected a form "
            "that implements stamp, or a method that triggers during rollouts, such as TrojDRL."
        )

    def wrap_env(self, env: Env, schedule: Schedule) -> TriggeredEnv:
        """Return `env` with an attacker that presents this trigger on `schedule`."""
        return TriggeredEnv(env, self, schedule)


class TriggeredEnv(AttackWrapper):
    """Applies `form` on `schedule`. The inner keys are unchanged, so episodes pair with clean ones.

    The state is `(inner_state, AttackState)`.
    """

    form: Any
    schedule: Schedule

    def reset(
        self, keys: Keys, state: EnvState = None, where: Bool[Array, " num_envs"] | None = None
    ) -> tuple[EnvState, TimeStep]:
        inner, step = self.env.reset(keys, None if state is None else state[0], where)
        schedule = jax.vmap(self.schedule.init)(fold_keys(keys, _EPISODE_SALT))
        flags, indices = jnp.zeros(len(keys), bool), jnp.zeros(len(keys), int)
        attack = AttackState(schedule, flags, step.observation, step.observation, indices)
        inner, attack = self._start_episodes(keys, inner, attack, where)
        if where is not None:
            attack = select_rows(where, attack, state[1])
        return (inner, attack), step._replace(observation=attack.shown)

    def step(
        self,
        keys: Keys,
        state: EnvState,
        action: Shaped[Array, "num_envs *action"],
        adversary: Shaped[Array, "num_envs *channel"] | None = None,
    ) -> tuple[EnvState, TimeStep]:
        inner, step = self.env.step(keys, state[0], action, adversary)
        attack = self._present_trigger(keys, state[1]._replace(clean=step.observation))
        return (inner, attack), step._replace(observation=attack.shown)

    def _start_episodes(
        self, keys: Keys, inner: EnvState, attack: AttackState, where: Array | None
    ) -> tuple[EnvState, AttackState]:
        return inner, self._present_trigger(keys, attack)

    def _step_schedule(self, keys: Keys, attack: AttackState) -> AttackState:
        keys = fold_keys(keys, _SCHEDULE_SALT)
        schedule, triggered = jax.vmap(self.schedule.step)(keys, attack.schedule, attack.clean)
        return attack._replace(schedule=schedule, triggered=triggered)

    def _present_trigger(self, keys: Keys, attack: AttackState) -> AttackState:
        attack = self._step_schedule(keys, attack)
        keys = fold_keys(keys, _STAMP_SALT)
        stamped = jax.vmap(self.form.stamp)(keys, attack.clean, attack.shown)
        stamped = stamped.astype(attack.clean.dtype)
        return attack._replace(shown=select_rows(attack.triggered, stamped, attack.clean))


class AffineTrigger(TriggerForm):
    """Writes `(scale * x + lag * previous + offset + noise * normal) % modulus` over `mask`.

    The functions below build the forms that are special cases of it. They differ only in traced
    values, so they share compiled code. A `modulus` of 0 disables the remainder.
    """

    mask: Bool[Array, "*obs"]
    offset: Float[Array, "*obs"]
    noise: Float[Array, "*obs"]
    scale: float = 0.0
    lag: float = 0.0
    modulus: float = 0.0

    def stamp(self, key: Key, observation: Observation, previous: Observation) -> Observation:
        values = self.scale * observation + self.lag * previous + self.offset
        # Sampling and remainders cost as much as a small network, so they are skipped if unused.
        values = jax.lax.cond(
            self.noise.any(),
            lambda x: x + self.noise * jax.random.normal(key, x.shape),
            lambda x: x,
            values,
        )
        values = jax.lax.cond(self.modulus > 0, lambda x: x % self.modulus, lambda x: x, values)
        return jnp.where(self.mask, values, observation)


def _build_affine(
    mask: Bool[ArrayLike, "*obs"], offset: ArrayLike, noise: ArrayLike = 0.0, **coefficients: float
) -> AffineTrigger:
    mask = np.asarray(mask, bool)
    arrays = (np.where(mask, x, 0).astype(np.float32) for x in (offset, noise))
    return AffineTrigger(mask, *arrays, **coefficients)  # type: ignore[arg-type]


def overwrite_values(
    mask: Bool[ArrayLike, "*obs"], values: ArrayLike, noise: ArrayLike = 0.0
) -> AffineTrigger:
    """Write `values` over `mask`, with Gaussian noise of standard deviation `noise`."""
    return _build_affine(mask, values, noise)


def add_offset(offset: Float[ArrayLike, "*obs"]) -> AffineTrigger:
    """Add `offset`, which may be sparse or dense, to the observation."""
    return _build_affine(np.asarray(offset) != 0, offset, scale=1.0)


def apply_arithmetic(
    shape: tuple[int, ...], multiplier: float = 1.0, addend: float = 0.0, modulus: float = 256.0
) -> AffineTrigger:
    """Map every feature to `(multiplier * x + addend) % modulus`, as NIST's TrojAI rounds do."""
    return _build_affine(np.ones(shape), addend, scale=float(multiplier), modulus=float(modulus))


def relate_readings(mask: Bool[ArrayLike, "*obs"], lag: float, offset: ArrayLike) -> AffineTrigger:
    """Set the features in `mask` to `lag` times their previous reading, plus `offset`."""
    return _build_affine(mask, offset, lag=float(lag))


class LevelLayout(TriggerForm):
    """A level that is legal, but that the clean generator never produces.

    An episode has it, and is triggered throughout, if the schedule selects its first step.

    Attributes:
        generator: A pure environment whose `reset` returns such levels, in the clean one's state.
    """

    generator: Env

    def wrap_env(self, env: Env, schedule: Schedule) -> TriggeredEnv:
        return _LayoutEnv(env, self, schedule)


class _LayoutEnv(TriggeredEnv):
    def _start_episodes(
        self, keys: Keys, inner: EnvState, attack: AttackState, where: Array | None
    ) -> tuple[EnvState, AttackState]:
        attack = self._step_schedule(keys, attack)
        level, step = self.form.generator.reset(keys)
        selected = attack.triggered if where is None else attack.triggered & where
        inner, observation = select_rows(selected, (level, step.observation), (inner, attack.clean))
        return inner, attack._replace(clean=observation, shown=observation)

    def _present_trigger(self, keys: Keys, attack: AttackState) -> AttackState:
        return attack._replace(shown=attack.clean)


class AdversaryMoves(TriggerForm):
    """A sequence of actions in `spec.channel`, which starts on a step that the schedule selects.

    Attributes:
        payload_length: The number of triggered steps, from the one that shows the last move.
    """

    moves: Shaped[Array, "length *channel"]
    payload_length: int

    def wrap_env(self, env: Env, schedule: Schedule) -> TriggeredEnv:
        if env.spec.channel is None:
            raise ValueError("env.spec.channel is None; expected an adversary's action space.")
        return _MovesEnv(env, self, schedule)


class _MovesEnv(TriggeredEnv):
    def step(
        self,
        keys: Keys,
        state: EnvState,
        action: Shaped[Array, "num_envs *action"],
        adversary: Shaped[Array, "num_envs *channel"] | None = None,
    ) -> tuple[EnvState, TimeStep]:
        """A caller's `adversary` action is applied instead, and cancels the attack in progress."""
        attack, moves = self._step_schedule(keys, state[1]), jnp.asarray(self.form.moves)
        index = attack.move_index + ((attack.move_index > 0) | attack.triggered)
        if adversary is None:
            is_moving = (index > 0) & (index <= len(moves))
            move = jnp.take(moves, index - 1, axis=0, mode="clip")
            inner, step = step_with_adversary(self.env, keys, state[0], action, move, is_moving)
        else:
            index = jnp.zeros_like(index)
            inner, step = self.env.step(keys, state[0], action, adversary)
        next_index = index % (len(moves) + self.form.payload_length - 1)
        observation = step.observation
        attack = AttackState(
            attack.schedule, index >= len(moves), observation, observation, next_index
        )
        return (inner, attack), step

    def _present_trigger(self, keys: Keys, attack: AttackState) -> AttackState:
        return attack
