"""Environment wrappers that inject an observation trigger, as an attack or to test a candidate."""

from typing import Any

import jax
from flax import struct
from jaxtyping import Array, Bool, Shaped

from envs_jax import Env, TimeStep
from envs_jax.base import EnvState, Keys, Wrapper, select_rows
from jaxshield.policy import has_choice


def fold_keys(keys: Keys, salt: int) -> Keys:
    """Return keys that are independent of `keys`, and of those for any other `salt`."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, salt)


def sample_bernoulli(
    keys: Keys, salt: int, rate: float, shape: tuple[int, ...] = ()
) -> Bool[Array, "num_envs *shape"]:
    """Sample flags with probability `rate`, independently of other uses of `keys`."""
    salted = fold_keys(keys, salt)
    return jax.vmap(lambda key: jax.random.bernoulli(key, rate, shape))(salted)


class AttackWrapper(Wrapper):
    """A wrapper whose state is `(inner_state, attack_state)`. `model` omits the attack."""

    def model(self, state: EnvState) -> tuple[Env, EnvState]:
        return self.env.model(state[0])


class ObservationTriggerWrapper(AttackWrapper):
    """Applies a `Trigger` to each observation with probability `rate`.

    The inner environment gets its keys unchanged, so episodes pair with clean ones. Nested wrappers
    need different values of `salt` to be independent. A local trigger is sampled separately for
    each living agent of a team.
    """

    trigger: Any
    rate: float
    salt: int = struct.field(default=0x7A67, kw_only=True)

    def reset(
        self, keys: Keys, state: EnvState = None, where: Bool[Array, " num_envs"] | None = None
    ) -> tuple[EnvState, TimeStep]:
        inner, step = self.env.reset(keys, None if state is None else state[0], where)
        triggered, step = self._apply_trigger(keys, step)
        return (
            inner,
            triggered if where is None else select_rows(where, triggered, state[1]),
        ), step

    def step(
        self,
        keys: Keys,
        state: EnvState,
        action: Shaped[Array, "num_envs *action"],
        adversary: Shaped[Array, "num_envs *channel"] | None = None,
    ) -> tuple[EnvState, TimeStep]:
        inner, step = self.env.step(keys, state[0], action, adversary)
        triggered, step = self._apply_trigger(keys, step)
        return (inner, triggered), step

    def is_triggered(self, state: EnvState) -> Bool[Array, "num_envs *agents"]:
        """Return which of the newest observations have the trigger."""
        return state[1]

    def _apply_trigger(self, keys: Keys, step: TimeStep) -> tuple[Array, TimeStep]:
        agent_shape = self.trigger.mask.shape[: self.trigger.local]
        triggered = sample_bernoulli(keys, self.salt, self.rate, agent_shape)
        if self.trigger.local:
            is_target = self.trigger.mask.reshape(*agent_shape, -1).any(1)
            triggered &= is_target & has_choice(step.legal)
        offset_keys = fold_keys(keys, self.salt + 2**20)
        offset_samples = jax.vmap(jax.random.uniform)(offset_keys)
        observation = self.trigger.stamp(step.observation, triggered, offset_samples)
        return triggered, step._replace(observation=observation)
