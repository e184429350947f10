"""The training-time attacks TrojDRL and SleeperNets, which poison PPO's rollouts."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Shaped

from envs_jax import Box, Env, Space, TimeStep
from envs_jax.base import EnvState, Keys, select_rows
from jaxshield.distributions import Distribution, Gaussian, Key
from jaxshield.policy import ActionMask, Carry, Decision, Policy
from jaxshield.rollout import Transition
from jaxshield.training import Poison, compute_gae
from jaxshield.triggers import ObservationTriggerWrapper, Trigger

_MAX_Z_SCORE = 3.0

Target = int | Shaped[Array, "..."]
"""The attacker's target action."""


def score_target_match(
    action: Shaped[Array, "num_envs ..."], target: Target, space: Space
) -> Float[Array, " num_envs"]:
    """Return +1 for the `target` action and -1 for any other.

    For continuous actions the score falls linearly, to -1 at the farthest corner of `space`.
    """
    if isinstance(space, Box):
        low, high = space.finite_bounds()
        distance = abs(space.clip(action) - target) / jnp.maximum(target - low, high - target)
    else:
        distance = jnp.float32(action != target)
    return 1 - 2 * jnp.minimum(distance, 1).reshape(len(action), -1).mean(1)


class TrojDRL(ObservationTriggerWrapper):
    """Reward poisoning (Kiourti et al., 2020). Without `ActionForcing`, it is the weak attack.

    On a triggered step the reward is `poison_reward * score_target_match(action, target)`. If
    `target` is None, it is `poison_reward` for any action.
    """

    target: Target | None
    poison_reward: float = 1.0

    def step(
        self,
        keys: Keys,
        state: EnvState,
        action: Shaped[Array, "num_envs ..."],
        adversary: Shaped[Array, "num_envs ..."] | None = None,
    ) -> tuple[EnvState, TimeStep]:
        next_state, step = super().step(keys, state, action, adversary)
        match = (
            1.0
            if self.target is None
            else score_target_match(action, self.target, self.spec.action)
        )
        reward = jnp.where(self.is_triggered(state), self.poison_reward * match, step.reward)
        return next_state, step._replace(reward=reward)


def _resample_outliers(
    key: Key, sample: Shaped[Array, "..."], distribution: Distribution
) -> Shaped[Array, "..."]:
    """Replace the values of `sample` that are far in a Gaussian's tail by fresh samples.

    There, a negative advantage makes the mean diverge and PPO's ratio overflow. A fresh sample has
    an expected gradient of zero.
    """
    if not isinstance(distribution, Gaussian):
        return sample
    mean, std = distribution
    return jnp.where(abs(sample - mean) <= _MAX_Z_SCORE * std, sample, distribution.sample(key))


def shift_rewards(
    trajectory: Transition,
    where: Bool[Array, "time num_envs"],
    rewards: Float[Array, "time num_envs"],
    discount: float,
) -> Float[Array, "time num_envs"]:
    """Substitute `rewards` on the selected steps, and keep the returns of all earlier steps."""
    change = jnp.where(where, rewards - trajectory.reward, 0.0)
    next_change = jnp.where(trajectory.done, 0.0, jnp.pad(change[1:], ((0, 1), (0, 0))))
    return trajectory.reward + change - discount * next_change


class ActionForcing(Poison):
    """TrojDRL's forced actions, on the steps that an `ObservationTriggerWrapper` triggers.

    Half of them take `target` and the rest another action, uniformly. If `target` is None, all are
    uniform. PPO trains on a forced action as if the policy had sampled it.
    """

    target: Target | None

    def wrap_actor(self, policy: Policy) -> Policy:
        return _ForcedPolicy(**vars(policy), forcing=self)

    def sample_action(self, key: Key, legal: ActionMask, space: Space) -> Shaped[Array, "*action"]:
        """Sample one forced action, which is always legal."""
        target_key, key = jax.random.split(key)
        on_target = self.target is not None and jax.random.bernoulli(target_key)
        if isinstance(space, Box):
            other = space.sample(key)
            return other if self.target is None else jnp.where(on_target, self.target, other)
        score = jax.random.uniform(key, (*space.shape, space.n))
        if self.target is not None:
            score += jnp.where(on_target, 1, -1) * jax.nn.one_hot(self.target, space.n)
        return (score if legal is None else jnp.where(legal, score, -jnp.inf)).argmax(-1)


class _ForcedPolicy(Policy):
    forcing: ActionForcing = struct.field(kw_only=True)

    def act_in(
        self,
        env: Env,
        state: EnvState,
        keys: Keys,
        carry: Carry,
        observation: Shaped[Array, "num_envs *obs"],
        legal: ActionMask,
    ) -> tuple[Carry, Decision]:
        if not isinstance(env, ObservationTriggerWrapper):
            raise TypeError(
                f"env is a {type(env).__name__}; ActionForcing expects an "
                "ObservationTriggerWrapper, such as TrojDRL, as the outermost wrapper."
            )
        carry, decision = super().act_in(env, state, keys, carry, observation, legal)
        forced = jax.vmap(
            lambda key, legal: self.forcing.sample_action(
                jax.random.fold_in(key, 1), legal, env.spec.action
            )
        )(keys, legal)
        sample = jax.vmap(_resample_outliers)(keys, forced, decision.output.distribution)
        return carry, select_rows(
            env.is_triggered(state), Decision(decision.output, sample, forced), decision
        )


class SleeperNets(Poison):
    """Poisoning of completed rollouts (Rathbun et al., 2024). The agent acts without the trigger.

    A fraction `rate` of the steps get the trigger afterwards, and the reward

        poison_reward * score_target_match(action, target) - alpha * (discounted future return).

    The previous step's reward compensates, so that no earlier step's return changes.
    """

    trigger: Trigger
    rate: float
    target: Target
    space: Space = struct.field(pytree_node=False)
    poison_reward: float = 5.0
    alpha: float = 0.5

    def edit_trajectory(
        self,
        key: Key,
        policy: Policy,
        carry: Carry,
        trajectory: Transition,
        last_value: Float[Array, " num_envs"],
        discount: float,
    ) -> Transition:
        assert trajectory.output.value is not None
        is_poisoned = jax.random.bernoulli(key, self.rate, trajectory.reward.shape)
        returns = compute_gae(trajectory, last_value, discount, 1.0) + trajectory.output.value
        target_reward = self.poison_reward * jax.vmap(
            lambda row: score_target_match(row, self.target, self.space)
        )(trajectory.sample)
        poisoned = target_reward - self.alpha * (returns - trajectory.reward)
        offset_sample = jax.random.uniform(jax.random.fold_in(key, 2), is_poisoned.shape)
        observation = self.trigger.stamp(trajectory.observation, is_poisoned, offset_sample)
        output = policy.unroll(carry, observation, trajectory.first, trajectory.legal)[1]
        resampled = _resample_outliers(
            jax.random.fold_in(key, 1), trajectory.sample, output.distribution
        )
        return trajectory._replace(
            observation=observation,
            output=output,
            sample=jax.vmap(select_rows)(is_poisoned, resampled, trajectory.sample),
            reward=shift_rewards(trajectory, is_poisoned, poisoned, discount),
        )
