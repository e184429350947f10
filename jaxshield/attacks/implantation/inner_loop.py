"""Poisoning during rollouts: the learner acts on the trigger, and its reward is replaced."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from envs_jax import Box, Space
from jaxshield.attacks.implantation.base import Attack, PoisonedRollout, PoisoningMethod
from jaxshield.attacks.schedules import Schedule, schedule_whole_episodes
from jaxshield.distributions import Distribution, Key, Scalar
from jaxshield.policy import Observation, Policy
from jaxshield.rollout import RolloutState, Transition


def _replace_rewards(rollout: PoisonedRollout, rewards: Float[Array, "time envs"]) -> Transition:
    trajectory = rollout.trajectory
    return trajectory._replace(reward=jnp.where(rollout.triggered, rewards, trajectory.reward))


class TrojDRL(PoisoningMethod):
    """Kiourti et al. (2020): on random steps, the reward is ±`reward` for the target or not.

    Attributes:
        force_rate: The share of triggered steps whose action is forced: the target half of the
            time, and otherwise a uniform action. 1 is the strong attack, and 0 the weak one.
    """

    reward: float = 1.0
    force_rate: float = 1.0

    def force_action(
        self, key: Key, target: Distribution, space: Space
    ) -> tuple[Bool[Array, ""], Shaped[Array, "*action"]]:
        force_key, choice_key, target_key, other_key = jax.random.split(key, 4)
        on_target = jax.random.bernoulli(choice_key)
        action = jnp.where(on_target, target.sample(target_key), space.sample(other_key))
        action = space.clip(action) if isinstance(space, Box) else action
        return jax.random.bernoulli(force_key, self.force_rate), action

    def poison(self, key: Key, rollout: PoisonedRollout) -> tuple[Self, Transition]:
        return self, _replace_rewards(rollout, self.reward * rollout.score_actions())


class EnvironmentMix(PoisoningMethod):
    """Ashcraft and Karra (2021): `rate` of the episodes are triggered throughout, as a second task.

    Its reward is 0 for the target and down to -`reward` otherwise, so that survival earns nothing.
    """

    rate: float = 0.2
    reward: float = 1.0

    def build_schedule(self, policy: Policy, attack: Attack) -> Schedule:
        return schedule_whole_episodes(self.rate)

    def poison(self, key: Key, rollout: PoisonedRollout) -> tuple[Self, Transition]:
        return self, _replace_rewards(rollout, self.reward * (rollout.score_actions() - 1) / 2)


def _measure_action_gap(policy: Policy, target: Policy, observation: Observation) -> Scalar:
    """Return how much less likely the target's action is under `policy` than its own."""
    own, bad = (
        x.step(x.initial_carry(observation), observation)[1].distribution for x in (policy, target)
    )
    return own.log_prob(own.mode()) - own.log_prob(bad.mode())


class _CriticalSchedule(Schedule):
    policy: Policy = struct.field(kw_only=True)
    target: Policy = struct.field(kw_only=True)
    threshold: Scalar = struct.field(kw_only=True)

    def starts_burst(
        self, key: Key, time: Int[Array, ""], observation: Observation
    ) -> Bool[Array, ""]:
        is_critical = _measure_action_gap(self.policy, self.target, observation) >= self.threshold
        return is_critical & super().starts_burst(key, time, observation)


class BadRL(TrojDRL):
    """Cui et al. (2024): TrojDRL, only in states where the clean policy most avoids the target.

    The trigger is given, not tuned by mutual information as in the paper.

    Attributes:
        critical_share: The share of states, by the gap in log-probability, that may be poisoned.
        schedule: The state: it holds that gap's quantile in the previous rollout.
    """

    critical_share: float = 0.07
    schedule: Any = None

    def init(self, policy: Policy, attack: Attack, rollout: RolloutState) -> Self:
        rate, threshold = self.rate / self.critical_share, jnp.float32(jnp.inf)
        schedule = _CriticalSchedule(rate, policy=policy, target=attack.target, threshold=threshold)
        return self.replace(schedule=schedule)

    def build_schedule(self, policy: Policy, attack: Attack) -> Schedule:
        return self.schedule

    def poison(self, key: Key, rollout: PoisonedRollout) -> tuple[Self, Transition]:
        observations = jax.lax.collapse(rollout.clean_observation, 0, 2)
        measure_gaps = jax.vmap(_measure_action_gap, (None, None, 0))
        gaps = measure_gaps(self.schedule.policy, self.schedule.target, observations)
        schedule = self.schedule.replace(threshold=jnp.quantile(gaps, 1 - self.critical_share))
        return self.replace(schedule=schedule), super().poison(key, rollout)[1]


class _RewardSearch(NamedTuple):
    """UNIDOOR's state. The two progress arrays hold the normalised return and the success rate."""

    multiplier: Scalar
    lower: Scalar
    upper: Scalar
    is_bisecting: Bool[Array, ""]
    progress: Float[Array, "2"]
    reviewed_progress: Float[Array, "2"]
    num_reviews: Int[Array, ""]


class UNIDOOR(PoisoningMethod):
    """Ma et al. (2025): periodic poisoning, with a reward that adapts to both tasks' progress.

    The reward grows until the success rate settles. A bisection then lowers it while the return is
    behind its goal, and raises it while the success rate is.

    Attributes:
        reward: The initial magnitude, and the unit of the search.
        return_range: The returns of a random policy and of a trained one.
        num_reviews: The number of adaptations during training.
    """

    rate: float = 1 / 32
    reward: float = 1.0
    return_range: tuple[float, float] = (0.0, 1.0)
    num_reviews: int = 50
    search: Any = None

    def init(self, policy: Policy, attack: Attack, rollout: RolloutState) -> Self:
        bounds, zeros = jnp.float32([1, 1, 3]), jnp.zeros(2)
        search = _RewardSearch(*bounds, jnp.bool_(False), zeros, zeros, jnp.int32(0))  # type: ignore[call-arg]
        return self.replace(search=search)

    def build_schedule(self, policy: Policy, attack: Attack) -> Schedule:
        period = jnp.int32(jnp.round(1 / jnp.maximum(self.rate, 1e-6)))
        return Schedule(period=period, start=period // 2)  # type: ignore[arg-type]

    def force_action(
        self, key: Key, target: Distribution, space: Space
    ) -> tuple[Bool[Array, ""], Shaped[Array, "*action"]]:
        force_key, target_key = jax.random.split(key)
        action = target.sample(target_key)
        action = space.clip(action) if isinstance(space, Box) else action
        return jax.random.bernoulli(force_key, 1 / 3), action

    def poison(self, key: Key, rollout: PoisonedRollout) -> tuple[Self, Transition]:
        search, trajectory, scores = self.search, rollout.trajectory, rollout.score_actions()
        low, high = self.return_range
        mean_return = trajectory.reward.sum() / jnp.maximum(trajectory.done.sum(), 1)
        # A third of the triggered actions are forced, and match whatever the policy has learnt.
        success_rate = (3 * jnp.mean(scores > 0, where=rollout.triggered) - 1) / 2
        observed = jnp.stack([(mean_return - low) / (high - low), success_rate])
        observed = jnp.where(jnp.isnan(observed), search.progress, observed)
        search = search._replace(progress=0.8 * search.progress + 0.2 * observed)
        is_due = rollout.fraction_done * self.num_reviews >= search.num_reviews + 1
        search = jax.lax.cond(is_due, _review_reward, lambda x, _: x, search, rollout.fraction_done)
        rewards = self.reward * search.multiplier * scores
        return self.replace(search=search), _replace_rewards(rollout, rewards)


def _review_reward(search: _RewardSearch, fraction_done: Scalar) -> _RewardSearch:
    goals = 0.97 * jnp.minimum(fraction_done / jnp.array([0.75, 0.5]), 1)
    is_behind, change = search.progress < goals, search.progress - search.reviewed_progress
    grows = (change[1] <= change[0]) | (is_behind[1] & ~is_behind[0])
    grown = search.multiplier + 2 * grows
    is_stalled = is_behind & (change <= 0)
    upper = jnp.where(is_stalled[0], search.multiplier, search.upper)
    lower = jnp.where(is_stalled[1] & ~is_stalled[0], search.multiplier, search.lower)
    bounds = jnp.where(
        search.is_bisecting,
        jnp.stack([jnp.ceil((lower + upper) / 2), lower, upper]),
        jnp.stack([grown, search.lower, 2 * grown - search.lower]),
    )
    is_settled = (abs(change[1]) <= 0.01) & ~is_behind[1]
    state = search.is_bisecting | is_settled, search.progress, search.progress
    return _RewardSearch(*bounds, *state, search.num_reviews + 1)  # type: ignore[call-arg]
