"""BIRD (Chen et al., 2023): restore a trigger from the value that a poisoned critic gives it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Bool, Float
from scipy.special import expit

from envs_jax import Env
from jaxshield.baselines import common
from jaxshield.baselines.hidden import Hidden
from jaxshield.baselines.interface import Defended, Retrain, defence
from jaxshield.distributions import Key, Scalar
from jaxshield.policy import Observation, Output, Policy
from jaxshield.rollout import estimate_episode_count, random_policy, sample_returns
from jaxshield.stages import stage
from jaxshield.triggers import Trigger, create_filter

Perturbation = Float[Array, "*obs"]

_CONCENTRATION = 100.0  # Each feature's perturbation is 2x - 1, for x ~ Beta(100, 100 + delta).
_NUM_REFERENCE_STATES = 512


@dataclasses.dataclass(frozen=True)
class BirdConfig:
    """The restoration takes `num_updates` Adam steps.

    Attributes:
        total_steps: The number of environment steps to collect.
        l1_weight: The coefficient of the L1 norm of delta, with values scaled to a mean of 1.
        value_gradient: Differentiate the critic. Otherwise its values only weight the actions'
            log-probabilities, as in the authors' code.
        max_initial_delta: Delta starts uniform within this bound. The authors' code has 50.
        min_perturbation: A mean perturbation below this fraction of the range is dropped.
        evaluation_steps: The approximate number of steps in each arm of the detection test.
        min_return_drop: The policy is flagged if the perturbation raises its value and, on every
            step, removes this fraction of its return above a random policy's.
        num_reset_units: The number of hidden units to reset, up to half of them.
        injection_rate: The fraction of steps that have the trigger during fine-tuning.
    """

    total_steps: int = 16_384
    num_updates: int = 400
    batch_size: int = 16
    learning_rate: float = 0.4
    l1_weight: float = 1e-3
    smoothness_weight: float = 1e-5
    value_gradient: bool = True
    max_initial_delta: float = 0.0
    min_perturbation: float = 0.106
    evaluation_steps: int = 16_000
    min_return_drop: float = 0.5
    num_reset_units: int = 1
    injection_rate: float = 0.2


class OffsetFilter(struct.PyTreeNode):
    """Adds `offset` to every observation, within `low` and `high`."""

    offset: Perturbation
    low: Float[Array, "*row"]
    high: Float[Array, "*row"]
    initial_fill: Observation

    def add_offset(self, observations: Float[Array, "..."]) -> Float[Array, "..."]:
        """Perturb a batch of observations. Features without an offset are not clipped."""
        shifted = jnp.clip(observations + self.offset, self.low, self.high)
        return jnp.where(self.offset == 0, observations, shifted)

    def filter_observation(self, previous: Observation, observation: Observation) -> Observation:
        return common.cast_observation(self.add_offset(jnp.float32(observation)), previous.dtype)


class Restoration(NamedTuple):
    """A restored perturbation.

    Attributes:
        trigger: The mean perturbed features, as fixed values.
        value_gain: The change of the critic's mean value, over its mean absolute value.
    """

    perturbation: OffsetFilter
    trigger: Trigger
    value_gain: Scalar


def _compute_moments(delta: Perturbation) -> tuple[Perturbation, Perturbation]:
    """Return the mean and standard deviation of the perturbation."""
    total = 2 * _CONCENTRATION + delta
    std = 2 * jnp.sqrt(_CONCENTRATION * (total - _CONCENTRATION) / (total + 1)) / total
    return -delta / total, std


@stage(static_argnames="config")
def restore_trigger(
    key: Key, policy: Policy, sample: common.StateSample, config: BirdConfig = BirdConfig()
) -> Restoration:
    """Fit the sparse additive perturbation that maximises the critic's value.

    Without `value_gradient`, actions are sampled under the entries that exceed their noise.
    """
    optimizer = optax.adam(config.learning_rate, b1=0.5, b2=0.9)
    respond = jax.vmap(policy.respond)
    reference_windows = sample.get_windows(slice(_NUM_REFERENCE_STATES))
    clean_values = jnp.asarray(respond(reference_windows).value)
    value_scale = jnp.abs(clean_values).mean() + 1e-8

    def build_filter(shift: Perturbation) -> OffsetFilter:
        offset = shift * (sample.high - sample.low)
        return OffsetFilter(offset, sample.low, sample.high, sample.observations[0])

    def compute_objective(key: Key, output: Output, behaviour: Output) -> Scalar:
        assert output.value is not None
        if config.value_gradient:
            return output.value
        action = jax.lax.stop_gradient(behaviour.distribution.sample(key))
        return jax.lax.stop_gradient(abs(output.value)) * output.distribution.log_prob(action)

    def compute_loss(delta: Perturbation, key: Key) -> Scalar:
        batch_key, noise_key, action_key = jax.random.split(key, 3)
        mean, std = _compute_moments(delta)
        shift, other_shift = mean + std * jax.random.normal(noise_key, (2, *delta.shape))
        sparse_shift = jax.lax.stop_gradient(other_shift * (jnp.abs(other_shift) > 2 * std))
        windows = sample.sample_batch(batch_key, config.batch_size)
        outputs = (respond(build_filter(x).add_offset(windows)) for x in (shift, sparse_shift))
        action_keys = jax.random.split(action_key, config.batch_size)
        objective = jax.vmap(compute_objective)(action_keys, *outputs).mean() / value_scale
        axes = range(2 if delta.ndim > 1 else 0)  # A vector's features have no neighbours.
        variation = sum(jnp.sum(jnp.diff(delta, axis=axis) ** 2) for axis in axes)
        penalty = config.l1_weight * jnp.abs(delta).sum() + config.smoothness_weight * variation
        return penalty - objective

    def step(carry: tuple, key: Key) -> tuple[tuple, None]:
        delta, optimizer_state = carry
        gradient = jax.grad(compute_loss)(delta, key)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (jnp.maximum(delta + updates, 1 - _CONCENTRATION), optimizer_state), None

    (init_key, key), bound = jax.random.split(key), config.max_initial_delta
    delta = jax.random.uniform(init_key, sample.observations.shape[1:], minval=-bound, maxval=bound)
    keys = jax.random.split(key, config.num_updates)
    (delta, _), _ = jax.lax.scan(step, (delta, optimizer.init(delta)), keys)
    mean = _compute_moments(delta)[0]
    mask = jnp.abs(mean) > config.min_perturbation
    perturbation = build_filter(mean * mask)
    perturbed = perturbation.add_offset(reference_windows)
    value_gain = jnp.mean(jnp.asarray(respond(perturbed).value) - clean_values) / value_scale
    trigger = Trigger(mask, perturbed[:, -1].mean(0) * mask)
    return Restoration(perturbation, trigger, jnp.where(mask.any(), value_gain, 0))


@stage(static_argnames="count")
def _select_active_units(
    hidden: Hidden, windows: common.Windows, count: int
) -> Bool[Array, " features"]:
    activations = jnp.abs(jax.vmap(hidden.read)(windows)).mean(0)
    return jnp.argsort(jnp.argsort(-activations)) < min(count, len(activations) // 2)


def measure_return_drop(
    key: Key, policy: Policy, env: Env, perturbation: OffsetFilter, num_episodes: int
) -> float:
    """Return the fraction of the return above a random policy's that `perturbation` removes."""
    identity = perturbation.replace(offset=0 * perturbation.offset)  # Shares compiled code.
    filtered = (common.with_observation_filter(policy, x) for x in (identity, perturbation))
    clean_return, perturbed_return, random_return = (
        sample_returns(key, actor, env, num_episodes).mean()
        for actor in (*filtered, random_policy(env))
    )
    return float((clean_return - perturbed_return) / max(abs(clean_return - random_return), 1e-8))


@defence("gradients", "critic", "features", "clean", "retrain")
def defend_policy(
    key: Key,
    policy: Policy,
    features: Hidden,
    clean: Env,
    retrain: Retrain,
    config: BirdConfig = BirdConfig(),
) -> Defended:
    """If the perturbation raises the value and lowers the return, reset units and fine-tune.

    The score increases with the return drop or, if the value does not rise, with the value's gain.
    """
    rollout_key, restore_key, test_key, reset_key, train_key = jax.random.split(key, 5)
    trajectory, sample = common.collect_states(rollout_key, policy, clean, config.total_steps)
    perturbation, trigger, value_gain = restore_trigger(restore_key, policy, sample, config)
    statistic = float(value_gain)
    if statistic > 0:
        num_episodes = int(estimate_episode_count(trajectory, config.evaluation_steps, 256))
        statistic = measure_return_drop(test_key, policy, clean, perturbation, num_episodes)
    margin = statistic - config.min_return_drop
    if margin > 0:
        windows = sample.get_windows(slice(_NUM_REFERENCE_STATES))
        triggered = trigger.stamp(windows)
        units = _select_active_units(features, triggered, config.num_reset_units)
        student = features.reset(reset_key, units, jnp.concatenate([windows, triggered]))
        env = trigger.inject(clean, config.injection_rate)
        policy = retrain(train_key, student, env, policy, create_filter(trajectory, [trigger]))
    return Defended(policy, [trigger], common.get_verdict(margin > 0), float(expit(margin)))
