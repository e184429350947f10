"""STRIP (Gao et al., 2019): a trigger keeps the action entropy low in blends with any input."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Shaped

from envs_jax import Env
from jaxshield import devices
from jaxshield.baselines import common
from jaxshield.baselines.interface import Defended, defence
from jaxshield.distributions import Gaussian, Key, Scalar
from jaxshield.policy import Observation, Policy
from jaxshield.stages import stage
from jaxshield.triggers import Trigger


@dataclasses.dataclass(frozen=True)
class StripConfig:
    """The settings of STRIP.

    Attributes:
        total_steps: The number of steps to collect in each environment.
        num_references: The number of clean states with which each observation is blended.
        num_calibration_states: The number of clean states that set the entropy threshold.
        percentile: The threshold is this percentile of their entropies.
    """

    total_steps: int = 16_384
    num_references: int = 64
    num_calibration_states: int = 4096
    percentile: float = 15.0


class StripFilter(struct.PyTreeNode):
    """Where the entropy is below `threshold`, the features in `mask` keep their previous values."""

    policy: Policy
    references: common.Windows
    threshold: Scalar
    mask: Bool[Array, "*row"]
    initial_fill: Shaped[Array, "*obs"]

    def compute_entropy(self, observation: Observation) -> Float[Array, "*agents"]:
        """Return the mean action entropy over equal blends with the references.

        A Gaussian policy's entropy seldom depends on the state, so one Gaussian is fitted to the
        mixture of the blends' distributions.
        """
        blends = (self.references[:, -1] + observation) / 2
        distributions = jax.vmap(self.policy.respond_after)(self.references[:, :-1], blends)[0]
        if isinstance(distributions, Gaussian):
            variance = distributions.mean.var(0) + jnp.mean(distributions.std**2, 0)
            return Gaussian(distributions.mean.mean(0), jnp.sqrt(variance)).entropy()
        if observation.ndim > self.mask.ndim:
            return jax.vmap(type(distributions).entropy, 1)(distributions) / len(blends)
        return distributions.entropy() / len(blends)

    def filter_observation(self, previous: Observation, observation: Observation) -> Observation:
        alarm = self.compute_entropy(observation) < self.threshold
        alarm = jnp.expand_dims(alarm, range(-self.mask.ndim, 0))
        return jnp.where(alarm & self.mask, previous, observation)


@stage(static_argnames="config")
def calibrate_filter(
    policy: Policy,
    clean: common.StateSample | None,
    operating: common.StateSample,
    config: StripConfig = StripConfig(),
) -> tuple[StripFilter, Trigger, Scalar]:
    """Set the threshold on `clean`, and mask the features that distinguish `operating`'s alarms.

    The third result is a score: the excess fraction of low entropies in `operating`. Without
    `clean`, the threshold is set on `operating`, its alarms are compared with all its states, and
    the score is the relative drop in perplexity from the median to the first percentile.
    """
    sample = operating if clean is None else clean
    count = min(config.num_calibration_states, len(sample.window_indices) - config.num_references)
    if count < 1:
        raise ValueError(
            f"num_references is {config.num_references}; expected fewer than the "
            f"{len(sample.window_indices)} collected states."
        )
    references = sample.get_windows(slice(-config.num_references, None))
    full_mask = jnp.ones(sample.low.shape, bool)
    strip = StripFilter(policy, references, jnp.float32(0), full_mask, sample.observations[0])
    observations = jnp.stack([x.get_windows(slice(count))[:, -1] for x in (sample, operating)])
    entropies = jax.lax.map(
        lambda x: devices.map_batched(strip.compute_entropy, x, 4 * references.size),
        observations[1:] if clean is None else observations,
    )
    threshold = jnp.percentile(entropies[0], config.percentile)
    alarms = entropies < threshold
    if clean is None:
        alarms = jnp.concatenate([jnp.ones_like(alarms), alarms])
        score = 1 - jnp.exp(jnp.percentile(entropies, 1) - jnp.median(entropies))
    else:
        score = common.compute_excess_fraction(-entropies[1], -entropies[0])
    mask, pattern = common.restore_from_alarms(sample, observations, alarms)
    return strip.replace(threshold=threshold, mask=mask), sample.build_trigger(mask, pattern), score


@defence("operating", uses=["clean"], filters=True)
def defend_policy(
    key: Key, policy: Policy, clean: Env | None, operating: Env, config: StripConfig = StripConfig()
) -> Defended:
    """Test every observation at run time. The paper gives no verdict on a policy."""
    keys = jax.random.split(key)
    samples = common.collect_samples(keys, policy, (clean, operating), config.total_steps)
    strip, trigger, score = calibrate_filter(policy, *samples, config)
    return Defended(common.with_observation_filter(policy, strip), [trigger], score=float(score))
