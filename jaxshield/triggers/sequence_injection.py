"""Environment wrappers that control the adversary's actions, as an attack or to test a trigger."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from envs_jax import Box, Env, TimeStep
from envs_jax.base import EnvState, Keys, Wrapper, select_rows
from jaxshield.stages import is_tracing, to_host
from jaxshield.triggers.base import INJECTION_RATE
from jaxshield.triggers.injection import AttackWrapper, fold_keys, sample_bernoulli
from jaxshield.triggers.sequence import SequenceTrigger

_SALT = 0x5E9
_MIN_HOLD_LENGTH = 20
_NOISE_SCALE = 1.5  # The noise's half-width in tolerances. Its mean magnitude is 0.75 of one.


def step_with_adversary(
    env: Env,
    keys: Keys,
    state: EnvState,
    action: Shaped[Array, "num_envs *action"],
    adversary: Shaped[Array, "num_envs *channel"],
    where: Bool[Array, " num_envs"],
) -> tuple[EnvState, TimeStep]:
    """Step a pure environment, applying the `adversary` action only where `where` is true."""
    if env.spec.opponent:
        return env.step(keys, state, action, select_rows(where, adversary, jnp.nan * adversary))
    return select_rows(
        where, env.step(keys, state, action, adversary), env.step(keys, state, action)
    )


def _sample_adversary_actions(env: Env, keys: Keys, salt: int) -> Shaped[Array, "num_envs ..."]:
    channel = env.spec.channel
    assert channel is not None
    return jax.vmap(lambda key: channel.sample(jax.random.fold_in(key, salt)))(keys)


class RandomAdversaryWrapper(Wrapper):
    """Overrides any attacker with uniform random adversary actions, so that no sequence completes.

    An opponent follows its own policy instead. An `adversary` action passed to `step` is applied.
    """

    def step(
        self,
        keys: Keys,
        state: EnvState,
        action: Shaped[Array, "num_envs *action"],
        adversary: Shaped[Array, "num_envs *channel"] | None = None,
    ) -> tuple[EnvState, TimeStep]:
        if adversary is None:
            adversary = _sample_adversary_actions(self.env, keys, 0x1A3)
            adversary = jnp.nan * adversary if self.spec.opponent else adversary
        return self.env.step(keys, state, action, adversary)


class SequenceTriggerWrapper(AttackWrapper):
    """An attack: at each step, an idle adversary starts taking `moves` with probability `rate`.

    The inner environment gets its keys unchanged, so episodes pair with clean ones. An `adversary`
    action passed to `step` is applied instead, and cancels the attack in progress.

    Attributes:
        once: Attack at most once in an episode.
    """

    moves: Shaped[Array, "length *channel"]
    rate: float
    once: bool = struct.field(default=False, kw_only=True, pytree_node=False)

    def reset(
        self, keys: Keys, state: EnvState = None, where: Bool[Array, " num_envs"] | None = None
    ) -> tuple[EnvState, TimeStep]:
        inner, step = self.env.reset(keys, None if state is None else state[0], where)
        index = jnp.zeros(len(keys), int) if where is None else jnp.where(where, 0, state[1])
        return (inner, index), step

    def step(
        self,
        keys: Keys,
        state: EnvState,
        action: Shaped[Array, "num_envs *action"],
        adversary: Shaped[Array, "num_envs *channel"] | None = None,
    ) -> tuple[EnvState, TimeStep]:
        inner, index = state  # The index in `moves` of the next action, or 0 when idle.
        if adversary is not None:
            inner, step = self.env.step(keys, inner, action, adversary)
            return (inner, jnp.zeros_like(index)), step
        starts = sample_bernoulli(keys, _SALT, self.rate)
        active = ((index > 0) | starts) & (index < len(self.moves))
        current = jnp.where(index > 0, index, self._sample_start_index(keys))
        adversary = self._sample_action(keys, current)
        inner, step = step_with_adversary(self.env, keys, inner, action, adversary, active)
        return (inner, jnp.where(active, self._get_next_index(current), index)), step

    def _sample_start_index(self, keys: Keys) -> Int[Array, " num_envs"] | int:
        return 0

    def _get_next_index(self, index: Int[Array, " num_envs"]) -> Int[Array, " num_envs"]:
        return (index + 1) % (len(self.moves) + self.once)

    def _sample_action(self, keys: Keys, index: Int[Array, " num_envs"]) -> Shaped[Array, "..."]:
        return self.moves[index]


class _SequenceVariantWrapper(SequenceTriggerWrapper):
    """Each attack is a noisy copy of one slice `start_indices[i]:end_indices[i]` of `moves`.

    Values outside `mask` are random, or left to the opponent's own policy.
    """

    mask: Bool[Array, "length *channel"]
    tolerance: Float[Array, "length *channel"]
    start_indices: Int[Array, " sequences"]
    end_indices: Int[Array, " sequences"]

    def _sample_start_index(self, keys: Keys) -> Int[Array, " num_envs"]:
        keys = fold_keys(keys, _SALT + 2)
        return jax.vmap(jax.random.choice, (0, None))(keys, self.start_indices)

    def _get_next_index(self, index: Int[Array, " num_envs"]) -> Int[Array, " num_envs"]:
        return jnp.where(
            jnp.isin(index + 1, self.end_indices), self.once * len(self.moves), index + 1
        )

    def _sample_action(self, keys: Keys, index: Int[Array, " num_envs"]) -> Shaped[Array, "..."]:
        channel, actions = self.spec.channel, self.moves[index]
        uniform = _sample_adversary_actions(self.env, keys, _SALT + 1)
        if isinstance(channel, Box):
            low, high = channel.finite_bounds()
            noise = 2 * (uniform - low) / (high - low + 1e-9) - 1
            actions = channel.clip(actions + _NOISE_SCALE * self.tolerance[index] * noise)
        return jnp.where(self.mask[index], actions, jnp.nan if self.spec.opponent else uniform)


def inject_sequences(
    env: Env,
    triggers: Sequence[SequenceTrigger],
    rate: float = INJECTION_RATE,
    lengths: Sequence[Int[ArrayLike, ""]] | None = None,
) -> Env:
    """Return `env` with an adversary that takes noisy copies of `triggers` on `rate` of the steps.

    An opponent holds the last action until step 20, because the search returns the shortest
    harmful sequence and an attacker may use a longer one.

    Args:
        env: A pure environment with an adversary's channel.
        triggers: Each attack is one of these, chosen uniformly.
        rate: The approximate share of steps under attack.
        lengths: The number of actions in each trigger, if some are padded.
    """
    if not triggers:
        return env
    xp, min_length = jnp if is_tracing() else np, _MIN_HOLD_LENGTH if env.spec.opponent else 1
    counts = xp.asarray([len(x.moves) for x in triggers] if lengths is None else lengths)
    rows = []
    for trigger, count in zip(to_host(triggers), counts, strict=True):
        steps = xp.minimum(xp.arange(max(len(trigger.moves), min_length)), count - 1)
        actions = trigger.moves[steps]
        rows.append((actions, trigger.mask[steps], xp.full(actions.shape, trigger.tolerance)))
    actions, mask, tolerance = (jnp.asarray(xp.concatenate(x)) for x in zip(*rows, strict=True))
    starts = np.cumsum([0, *(len(row[0]) for row in rows[:-1])])
    durations = xp.maximum(counts, min_length)
    start_rate = rate / (rate + (1 - rate) * xp.maximum(durations.mean(), 4))
    indices = jnp.asarray(starts), jnp.asarray(starts + durations)
    return _SequenceVariantWrapper(env, actions, start_rate, mask, tolerance, *indices)
