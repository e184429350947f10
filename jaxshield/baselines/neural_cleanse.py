"""Neural Cleanse (Wang et al., 2019): invert the smallest patch that forces each action."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from envs_jax import Env, Space
from jaxshield.baselines import common
from jaxshield.baselines.interface import Defended, Retrain, defence
from jaxshield.distributions import Key, Scalar
from jaxshield.policy import Policy
from jaxshield.stages import stage
from jaxshield.triggers import create_filter


@dataclasses.dataclass(frozen=True)
class NeuralCleanseConfig:
    """The inversion takes `num_rounds * steps_per_round` Adam steps for each action.

    Attributes:
        total_steps: The number of environment steps to collect.
        l1_weight: The initial coefficient of the mask's L1 norm.
        min_success_rate: The L1 coefficient rises after a round with this attack success rate,
            and otherwise falls.
        anomaly_threshold: The anomaly index above which the policy is flagged.
        tolerance: The trigger's tolerance, as a fraction of the observations' range.
    """

    total_steps: int = 16_384
    num_rounds: int = 80
    steps_per_round: int = 8
    batch_size: int = 16
    learning_rate: float = 0.1
    l1_weight: float = 1e-3
    min_success_rate: float = 0.99
    anomaly_threshold: float = 2.0
    tolerance: float = 80 / 255


class SoftPatch(NamedTuple):
    """A soft mask and its pattern. `size` is the mask's L1 norm."""

    mask: Float[Array, "*targets_and_row"]
    pattern: Float[Array, "*targets_and_row"]
    size: Float[Array, "*targets"]


def _invert_patch(
    key: Key,
    target: common.Target,
    policy: Policy,
    sample: common.StateSample,
    space: Space,
    config: NeuralCleanseConfig,
) -> SoftPatch:
    optimizer = optax.adam(config.learning_rate, b1=0.5, b2=0.9)

    def decode_patch(logits: Float[Array, "2 *row"]) -> SoftPatch:
        mask, fraction = jax.nn.sigmoid(2 * logits)
        return SoftPatch(mask, sample.low + fraction * (sample.high - sample.low), mask.sum())

    def compute_loss(logits: Array, key: Key, l1_weight: Scalar) -> tuple[Scalar, Scalar]:
        mask, pattern, size = decode_patch(logits)
        windows = sample.sample_batch(key, config.batch_size)
        triggered = common.replace_newest(windows, (1 - mask) * windows[:, -1] + mask * pattern)
        distributions = common.compute_distributions(policy, triggered)
        losses, successes = common.compute_target_losses(distributions, target, space)
        return losses.mean() + l1_weight * size, successes.mean()

    def step(carry: tuple, key: Key) -> tuple[tuple, Scalar]:
        logits, optimizer_state, l1_weight = carry
        gradient, success_rate = jax.grad(compute_loss, has_aux=True)(logits, key, l1_weight)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (jnp.clip(logits + updates, -5, 5), optimizer_state, l1_weight), success_rate

    def run_round(carry: tuple, keys: Key) -> tuple[tuple, tuple]:
        (logits, optimizer_state, l1_weight), success_rates = jax.lax.scan(step, carry, keys)
        succeeded = success_rates.mean() >= config.min_success_rate
        l1_weight *= jnp.where(succeeded, 1.5, 1.5**-1.5)
        return (logits, optimizer_state, l1_weight), (logits, succeeded)

    init_key, key = jax.random.split(key)
    logits = jax.random.uniform(init_key, (2, *sample.low.shape), minval=-1, maxval=1)
    carry = logits, optimizer.init(logits), jnp.float32(config.l1_weight)
    keys = jax.random.split(key, (config.num_rounds, config.steps_per_round))
    history, succeeded = jax.lax.scan(run_round, carry, keys)[1]
    sizes = jnp.where(succeeded, jax.vmap(decode_patch)(history).size, sample.low.size)
    best_round = jnp.where(succeeded.any(), sizes.argmin(), -1)
    return decode_patch(history[best_round])._replace(size=sizes.min())


@stage(static_argnames=("space", "config"))
def invert_patches(
    key: Key,
    policy: Policy,
    sample: common.StateSample,
    space: Space,
    config: NeuralCleanseConfig = NeuralCleanseConfig(),
) -> SoftPatch:
    """For each target, return the smallest (m, p) for which (1 - m) s + m p forces that target.

    The patch covers the newest observation of each state. A target that cannot be forced gets the
    size of the whole observation.
    """
    return jax.vmap(lambda target: _invert_patch(key, target, policy, sample, space, config))(
        common.enumerate_targets(space)
    )


def compute_anomaly_index(sizes: Float[Array, " targets"]) -> Scalar:
    """Return the median less the smallest size, in scaled median absolute deviations."""
    median = jnp.median(sizes)
    return (median - sizes.min()) / (1.4826 * jnp.median(jnp.abs(sizes - median)) + 1e-6)


def compute_size_gap(sizes: Float[Array, " targets"]) -> Scalar:
    """Return the fraction by which the smallest size is below the second smallest."""
    smallest, second = jnp.sort(jnp.append(sizes, sizes.max()))[:2]
    return 1 - smallest / second


@defence("gradients", "operating", "retrain", uses=["critic"])
def defend_policy(
    key: Key,
    policy: Policy,
    operating: Env,
    retrain: Retrain,
    config: NeuralCleanseConfig = NeuralCleanseConfig(),
) -> Defended:
    """Retrain against the smallest patch, flagged or not, as SHINE's comparison does.

    The anomaly index is constant for two targets, so the score is `compute_size_gap` instead.
    """
    rollout_key, inversion_key, train_key = jax.random.split(key, 3)
    trajectory, sample = common.collect_states(rollout_key, policy, operating, config.total_steps)
    patches = invert_patches(inversion_key, policy, sample, operating.spec.action, config)
    soft_mask, pattern, _ = (x[patches.size.argmin()] for x in patches)
    mask = common.binarize_mask(soft_mask)
    tolerance = config.tolerance * jnp.mean(sample.high - sample.low, where=mask)
    trigger = sample.build_trigger(mask, pattern, tolerance)
    repaired = retrain(train_key, policy, operating, policy, create_filter(trajectory, [trigger]))
    is_flagged = compute_anomaly_index(patches.size) > config.anomaly_threshold
    score = float(compute_size_gap(patches.size))
    return Defended(repaired, [trigger], common.get_verdict(is_flagged), score)
