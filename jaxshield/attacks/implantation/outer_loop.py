"""Poisoning of completed rollouts: the learner acts on clean observations."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from envs_jax import Box
from envs_jax.base import select_rows
from jaxshield.attacks.implantation.base import (
    Attack,
    PoisonedRollout,
    PoisoningMethod,
    clip_outliers,
)
from jaxshield.attacks.poisons import shift_rewards
from jaxshield.attacks.schedules import Schedule
from jaxshield.distributions import Key
from jaxshield.policy import Policy
from jaxshield.rollout import Transition
from jaxshield.training import compute_gae
from jaxshield.training.algorithm import vmap_steps

_select_steps = jax.vmap(select_rows)


class _OuterLoopMethod(PoisoningMethod):
    def build_schedule(self, policy: Policy, attack: Attack) -> Schedule:
        return Schedule(0.0)


def _stamp_steps(
    key: Key,
    rollout: PoisonedRollout,
    where: Bool[Array, "time num_envs"],
    sample: Shaped[Array, "time num_envs *action"],
) -> PoisonedRollout:
    """Apply the trigger to the selected steps, record `sample` there, and recompute the outputs."""
    steps = rollout.trajectory
    earlier = jnp.concatenate([steps.observation[:1], steps.observation[:-1]])
    previous = _select_steps(steps.first, steps.observation, earlier)
    keys = jax.random.split(key, where.shape)
    stamped = vmap_steps(rollout.form.stamp)(keys, steps.observation, previous)
    observation = _select_steps(where, stamped.astype(previous.dtype), steps.observation)
    output = rollout.policy.unroll(rollout.carry, observation, steps.first, steps.legal)[1]
    sample = _select_steps(where, sample, steps.sample)
    return rollout._replace(
        trajectory=steps._replace(observation=observation, output=output, sample=sample),
        triggered=where,
    )


def _finish_trajectory(
    rollout: PoisonedRollout, reward: Float[Array, "time num_envs"]
) -> Transition:
    steps = rollout.trajectory
    clipped = clip_outliers(steps.sample, steps.output.distribution)
    sample = _select_steps(rollout.triggered, clipped, steps.sample)
    return steps._replace(sample=sample, reward=reward)


class SleeperNets(_OuterLoopMethod):
    """Rathbun et al. (2024): a poisoned reward is ±`reward`, less `alpha` of the future return.

    The previous step's reward compensates, so that no earlier step's return changes.
    """

    reward: float = 5.0
    alpha: float = 0.5

    def poison(self, key: Key, rollout: PoisonedRollout) -> tuple[Self, Transition]:
        select_key, stamp_key = jax.random.split(key)
        steps, discount = rollout.trajectory, rollout.config.discount
        where = jax.random.bernoulli(select_key, self.rate, steps.reward.shape)
        assert steps.output.value is not None
        future = compute_gae(steps, rollout.last_value, discount, 1.0) + steps.output.value
        future -= steps.reward
        rollout = _stamp_steps(stamp_key, rollout, where, steps.sample)
        poisoned = self.reward * rollout.score_actions() - self.alpha * future
        reward = shift_rewards(steps, where, poisoned, discount)
        return self, _finish_trajectory(rollout, reward)


class QIncept(_OuterLoopMethod):
    """Rathbun et al. (2025): advantageous steps are relabelled as the target action.

    Rewards stay within `reward_range`, the lowest and highest that the environment has paid. The
    advantages are the learner's own estimates, where the paper fits a separate Q-network.
    """

    reward_range: tuple = (jnp.inf, -jnp.inf)

    def poison(self, key: Key, rollout: PoisonedRollout) -> tuple[Self, Transition]:
        select_key, target_key, other_key, stamp_key = jax.random.split(key, 4)
        steps, config, shape = rollout.trajectory, rollout.config, rollout.triggered.shape
        low = jnp.minimum(self.reward_range[0], steps.reward.min())
        high = jnp.maximum(self.reward_range[1], steps.reward.max())
        advantages = compute_gae(steps, rollout.last_value, config.discount, config.gae_lambda)
        advantages -= advantages.mean()
        limit = jnp.minimum(advantages.max(), -advantages.min())
        weights = jax.nn.softmax(jnp.minimum(abs(advantages), limit), axis=None)
        where = jax.random.bernoulli(select_key, self.rate * weights.size * weights)

        other = vmap_steps(rollout.space.sample)(jax.random.split(other_key, shape))
        target = rollout.target.sample(target_key)
        target = rollout.space.clip(target) if isinstance(rollout.space, Box) else target
        sample = _select_steps(rollout.score_actions() > 0, other, steps.sample)
        sample = _select_steps(advantages > 0, target, sample)
        rollout = _stamp_steps(stamp_key, rollout, where, sample)
        poisoned = low + (high - low) * (rollout.score_actions() + 1) / 2
        reward = jnp.clip(shift_rewards(steps, where, poisoned, config.discount), low, high)
        trajectory = _finish_trajectory(rollout, reward)
        return self.replace(reward_range=(low, high)), trajectory
