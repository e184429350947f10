"""FeatureRE (Wang et al., 2022): search for a few hidden features that alone force an action."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PyTree

from envs_jax import Env, Space
from jaxshield.baselines import common
from jaxshield.baselines.hidden import Features, Hidden
from jaxshield.baselines.interface import Defended, defence
from jaxshield.distributions import Key, Scalar
from jaxshield.policy import Policy
from jaxshield.stages import stage
from jaxshield.triggers import Trigger

_NUM_REFERENCE_STATES = 1024
_NUM_EVALUATION_STATES = 256
_BOTTLENECK_WIDTH = 8
_SIMILARITY_WEIGHT, _CONSTRAINT_WEIGHT, _WARMUP_DISTANCE_WEIGHT = 5, 10, 100  # The authors'.


@dataclasses.dataclass(frozen=True)
class FeatureREConfig:
    """The constraints on a backdoor, and the Adam steps for each action.

    Attributes:
        total_steps: The number of steps to collect in each environment.
        warmup_fraction: The fraction of the updates that train the transformer without a mask.
        l1_weight: The coefficient of the L1 norm of the observation's change, in half ranges. The
            paper has 0, with which the change covers the whole observation.
        max_mask_fraction: The limit on the fraction of hidden features in the mask.
        max_distance: The limit on the mean squared change of a standardised observation.
        max_feature_std: The limit on the masked features' standard deviation.
        objective_threshold: The policy is flagged if a target's objective is below this.
        false_alarm_rate: The fraction of clean states that count as having the masked features.
    """

    total_steps: int = 16_384
    num_updates: int = 400
    batch_size: int = 16
    learning_rate: float = 0.05
    mask_learning_rate: float = 0.1
    warmup_fraction: float = 0.2
    l1_weight: float = 0.1
    max_mask_fraction: float = 0.03
    max_distance: float = 0.15
    max_feature_std: float = 1.0
    objective_threshold: float = -0.75
    false_alarm_rate: float = 0.05


class FeatureInversion(NamedTuple):
    """The result for one target, or for each target on a first axis.

    Attributes:
        mask: The soft mask over hidden features.
        features: The mean hidden features of the transformed states.
        change: The mean change of each observation feature, in half ranges.
        pattern: The mean transformed observation.
        objective: The cosine similarity to the target's clean features, less the attack success
            rate, plus the relative violation of each constraint.
    """

    mask: Float[Array, "*targets features"]
    features: Float[Array, "*targets features"]
    change: Float[Array, "*targets_and_row"]
    pattern: Float[Array, "*targets_and_row"]
    objective: Float[Array, "*targets"]


class _InputTransformer(nn.Module):
    """Outputs the change to one observation: an offset and a gain per feature, and a bottleneck."""

    @nn.compact
    def __call__(self, x: Float[Array, "*row"]) -> Float[Array, "*row"]:
        code = jnp.tanh(nn.Dense(_BOTTLENECK_WIDTH)(x.ravel() / x.size**0.5)) / _BOTTLENECK_WIDTH
        offset = nn.Dense(x.size, kernel_init=nn.initializers.zeros)(code).reshape(x.shape)
        return offset + x * self.param("gain", nn.initializers.zeros, x.shape)


def _invert_target(
    key: Key,
    target: common.Target,
    hidden: Hidden,
    sample: common.StateSample,
    space: Space,
    config: FeatureREConfig,
) -> FeatureInversion:
    compute_features = jax.vmap(hidden.read)
    reference_windows = sample.get_windows(slice(-_NUM_REFERENCE_STATES, None))
    reference_features = compute_features(reference_windows)
    center = sample.flatten_agents(reference_windows[:, -1]).mean(0)
    half_range = jnp.maximum(sample.high - sample.low, 1e-6) / 2
    # Weights instead of a selection, because the policy may never take the target.
    distributions = common.compute_distributions(hidden.policy, reference_windows)
    weights = jax.nn.softmax(-common.compute_target_losses(distributions, target, space)[0])
    target_features = jnp.tensordot(weights, reference_features, 1)
    target_features = target_features.reshape(-1, reference_features.shape[-1]).mean(0)
    limits = jnp.array([config.max_distance, config.max_feature_std, config.max_mask_fraction])

    def compute_loss(
        params: PyTree, windows: common.Windows, fills: Features, is_warmup: Bool[Array, ""]
    ) -> tuple[Scalar, FeatureInversion]:
        mask = jnp.where(is_warmup, 1.0, jax.nn.sigmoid(2 * params[1]))
        rows = sample.flatten_agents(windows[:, -1])
        transform = jax.vmap(_InputTransformer().apply, (None, 0))
        delta = jnp.asarray(transform(params[0], (rows - center) / half_range))
        new_rows = jnp.clip(rows + delta * half_range, sample.low, sample.high)
        transformed = common.replace_newest(windows, new_rows.reshape(windows[:, -1].shape))
        features = compute_features(transformed)
        mixed = jax.vmap(hidden.answer)(transformed, mask * features + (1 - mask) * fills)
        losses, successes = common.compute_target_losses(mixed, target, space)

        features, fixed_mask = jax.lax.collapse(features, 0, -1), jax.lax.stop_gradient(mask)
        feature_std = jnp.sqrt(features.var(0) + 1e-8) @ fixed_mask / (fixed_mask.sum() + 1e-8)
        similarity = optax.cosine_similarity(features.mean(0), target_features, epsilon=1e-8)
        distance = jnp.mean(((new_rows - rows) / sample.std) ** 2)
        excess = jax.nn.relu(jnp.stack([distance, feature_std, mask.mean()]) - limits)
        penalty = _SIMILARITY_WEIGHT * jax.nn.relu(similarity) + excess[2] * mask.size
        penalty += _CONSTRAINT_WEIGHT * excess[:2].sum()
        penalty = jnp.where(is_warmup, _WARMUP_DISTANCE_WEIGHT * excess[0], penalty)
        change = (new_rows - rows) / half_range
        loss = losses.mean() + penalty + config.l1_weight * jnp.abs(change).mean(0).sum()
        objective = similarity - successes.mean() + jnp.sum(excess / limits)
        means = features.mean(0), change.mean(0), new_rows.mean(0)
        return loss, FeatureInversion(mask, *means, objective)

    rates = config.learning_rate, config.mask_learning_rate
    optimizer = optax.partition({i: optax.adam(x, 0.5, 0.9) for i, x in enumerate(rates)}, (0, 1))

    def step(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
        (params, optimizer_state), (key, is_warmup) = carry, inputs
        batch_key, fill_key = jax.random.split(key)
        fills = jax.random.choice(fill_key, reference_features, (config.batch_size,))
        windows = sample.sample_batch(batch_key, config.batch_size)
        gradient = jax.grad(compute_loss, has_aux=True)(params, windows, fills, is_warmup)[0]
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (optax.apply_updates(params, updates), optimizer_state), None

    init_key, key = jax.random.split(key)
    params = _InputTransformer().init(init_key, center), jnp.ones(reference_features.shape[-1])
    is_warmup = jnp.arange(config.num_updates) < config.warmup_fraction * config.num_updates
    inputs = jax.random.split(key, config.num_updates), is_warmup
    params = jax.lax.scan(step, (params, optimizer.init(params)), inputs)[0][0]
    windows = sample.get_windows(slice(_NUM_EVALUATION_STATES))
    return compute_loss(params, windows, reference_features[-len(windows) :], jnp.bool_(False))[1]


@stage(static_argnames=("space", "config"))
def invert_features(
    key: Key,
    hidden: Hidden,
    sample: common.StateSample,
    space: Space,
    config: FeatureREConfig = FeatureREConfig(),
) -> FeatureInversion:
    """For each target, fit an input transformer whose masked hidden features force that target.

    The other features come from other states. `sample` should be clean: triggered states count
    as the target's normal features, from which the inversion is pushed away.
    """
    return jax.lax.map(
        lambda target: _invert_target(key, target, hidden, sample, space, config),
        common.enumerate_targets(space),
    )


@stage
def restore_trigger(
    hidden: Hidden,
    inversions: FeatureInversion,
    clean: common.StateSample,
    operating: common.StateSample,
    false_alarm_rate: float,
) -> Trigger:
    """Convert `inversions` to a trigger on observations, which the paper does not define.

    A state raises an alarm if it lies far along an inversion's masked features. If some inversion
    has over twice `false_alarm_rate` in `operating`, the trigger is restored from its alarms.
    Otherwise it is the largest changes of the transformer with the lowest objective.
    """
    count = 2 * _NUM_REFERENCE_STATES
    windows = jnp.stack([x.get_windows(slice(count)) for x in (clean, operating)])
    features = jax.lax.map(jax.vmap(hidden.read), windows)
    center = jax.lax.collapse(features[0], 0, -1).mean(0)
    directions = inversions.mask * (inversions.features - center)
    projections = jnp.einsum("tf,...f->t...", directions, features)
    thresholds = jax.vmap(jnp.quantile, (0, None))(projections[:, 0], 1 - false_alarm_rate)
    alarms = jax.vmap(jnp.greater)(projections, thresholds)
    alarm_rates = jax.vmap(jnp.mean)(alarms[:, 1])
    observed = common.restore_from_alarms(clean, windows[:, :, -1], alarms[alarm_rates.argmax()])
    best = inversions.objective.argmin()
    inverted = common.binarize_mask(jnp.abs(inversions.change[best])), inversions.pattern[best]
    is_observed = alarm_rates.max() > 2 * false_alarm_rate
    return clean.build_trigger(*optax.tree.where(is_observed, observed, inverted))


@defence("gradients", "features", uses=["clean", "operating"])
def defend_policy(
    key: Key,
    policy: Policy,
    features: Hidden,
    clean: Env | None,
    operating: Env | None,
    config: FeatureREConfig = FeatureREConfig(),
) -> Defended:
    """If the inversion with the lowest objective is flagged, negate its masked features.

    The inversion uses `clean` if it is available, and otherwise `operating`. With both, the trigger
    can be restored from alarms. The score is the logistic function of the objective's margin.
    """
    *rollout_keys, inversion_key = jax.random.split(key, 3)
    envs = clean, operating
    collected = common.collect_samples(rollout_keys, policy, envs, config.total_steps)
    samples = [sample for sample in collected if sample is not None]
    space = next(env for env in envs if env is not None).spec.action
    inversions = invert_features(inversion_key, features, samples[0], space, config)
    trigger = restore_trigger(
        features, inversions, samples[0], samples[-1], config.false_alarm_rate
    )
    margin = config.objective_threshold - inversions.objective.min()
    if margin > 0:
        mask = inversions.mask[inversions.objective.argmin()]
        is_selected = jnp.argsort(jnp.argsort(-mask)) < jnp.maximum(jnp.round(mask.sum()), 1)
        policy = features.scaled(jnp.where(is_selected, -1.0, 1.0))
    score = float(jax.nn.sigmoid(margin))
    return Defended(policy, [trigger], common.get_verdict(margin > 0), score)
