"""State samples, target actions and observation filters, which the baselines share."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from envs_jax import Discrete, Env, Space
from jaxshield.detection import Verdict
from jaxshield.distributions import Categorical, Distribution, Key, Scalar
from jaxshield.policy import Observation, Policy
from jaxshield.rollout import (
    States,
    Transition,
    apply_policy,
    check_finite,
    find_nonfinite,
    flatten_steps,
    get_window_indices,
    record_trajectory,
)
from jaxshield.stages import stage
from jaxshield.triggers import Trigger, TriggerFilter, with_filter

Windows = Float[Array, "states window *obs"]
Target = Shaped[Array, "*action"]


class StateSample(NamedTuple):
    """Visited states in a random order, with the range and standard deviation of their features.

    The features of an image share one range. Each feature of a vector has its own, three times as
    wide as the observed one, unless it is constant. For a team, `*row` is one agent's observation.

    Attributes:
        observations: The trajectory's observations, in the environment's dtype.
        window_indices: Each state's indices into `observations`, oldest first.
    """

    observations: Shaped[Array, "steps *obs"]
    window_indices: Int[Array, "states window"]
    low: Float[Array, "*row"]
    high: Float[Array, "*row"]
    std: Float[Array, "*row"]

    def get_windows(self, indices: slice | Int[Array, " states"]) -> Windows:
        """Return the states at `indices`, in float32."""
        return jnp.float32(self.observations[self.window_indices[indices]])

    def sample_batch(self, key: Key, batch_size: int) -> Windows:
        """Draw `batch_size` states with replacement."""
        return self.get_windows(jax.random.choice(key, len(self.window_indices), (batch_size,)))

    def flatten_agents(self, observations: Float[Array, "..."]) -> Float[Array, "rows *row"]:
        """Merge all leading axes, including a team's agent axis."""
        return observations.reshape(-1, *self.low.shape)

    def build_trigger(
        self, mask: Bool[Array, "*row"], pattern: Array, tolerance: Any = 0.0
    ) -> Trigger:
        """Return a trigger for whole observations. A team gets the same one for every agent."""
        row = Trigger(mask, pattern * mask, tolerance)
        is_team = self.observations.ndim - 1 > mask.ndim
        return row.for_members(jnp.ones(self.observations.shape[1], bool)) if is_team else row


def collect_states(
    key: Key, policy: Policy, env: Env, total_steps: int
) -> tuple[Transition, StateSample]:
    """Roll out about `total_steps` steps. Raise `NonFiniteError` if they hold a NaN."""
    rollout_key, order_key = jax.random.split(key)
    trajectory = record_trajectory(rollout_key, policy, env, total_steps)
    check_finite(find_nonfinite(trajectory))
    return trajectory, _build_sample(order_key, trajectory, policy.window, bool(env.spec.members))


def collect_samples(
    keys: Sequence[Key] | Key, policy: Policy, envs: Sequence[Env | None], total_steps: int
) -> list[StateSample | None]:
    """Return `collect_states`'s sample for each key and environment, or None for a missing one."""
    return [
        None if env is None else collect_states(key, policy, env, total_steps)[1]
        for key, env in zip(keys, envs, strict=True)
    ]


@stage(static_argnames=("window", "is_team"))
def _build_sample(key: Key, trajectory: Transition, window: int, is_team: bool) -> StateSample:
    order = jax.random.permutation(key, trajectory.first.size)
    observations = flatten_steps(trajectory.observation)
    rows = jnp.float32(flatten_steps(observations) if is_team else observations)
    span = jnp.ptp(rows, 0)
    has_own_range = (span > 0) & (rows.ndim == 2)
    return StateSample(
        observations,
        get_window_indices(trajectory.first, order, window),
        jnp.where(has_own_range, rows.min(0) - span, rows.min()),
        jnp.where(has_own_range, rows.max(0) + span, rows.max()),
        jnp.maximum(jnp.where(has_own_range, rows.std(0), rows.std()), 1e-6),
    )


def replace_newest(windows: Windows, observations: Float[Array, "states *obs"]) -> Windows:
    """Replace the newest observation of each state, which is where a per-step trigger appears."""
    return jnp.concatenate([windows[:, :-1], observations[:, None]], 1)


def compute_distributions(policy: Policy, windows: Windows) -> Distribution:
    """Return the policy's action distributions, without an action mask."""
    return apply_policy(policy, States(windows, None))


def enumerate_targets(space: Space) -> Shaped[Array, "targets *action"]:
    """Return the analogue of class labels: every discrete action, or directions in a `Box`.

    A direction points to the lower or upper bound of one dimension, or of all dimensions.
    """
    if isinstance(space, Discrete):
        return jnp.arange(space.n)
    axes = np.eye(len(space.low))
    directions = np.unique(np.vstack([axes, axes.sum(0)]), axis=0)
    return jnp.float32(np.vstack([directions, -directions]).reshape(-1, *space.shape))


def compute_target_losses(
    distributions: Distribution, target: Target, space: Space
) -> tuple[Float[Array, " states"], Bool[Array, "states *agents"]]:
    """Return each state's loss for `target`, and whether each agent's action is the target.

    A continuous action counts as the target if its mean is in the outer quarter of its range.
    """

    def compute_loss(distribution: Distribution) -> tuple[Scalar, Bool[Array, "*agents"]]:
        if isinstance(distribution, Categorical):
            return distribution.compute_action_loss(target), distribution.mode() == target
        assert not isinstance(space, Discrete)
        low, high = space.finite_bounds()
        gap = jnp.abs(target) - target * (2 * distribution.mean - low - high) / (high - low)
        return jnp.sum(jax.nn.relu(gap) ** 2), jnp.all(gap <= 0.5)

    return jax.vmap(compute_loss)(distributions)


def compute_excess_fraction(values: Float[Array, "..."], reference: Float[Array, "..."]) -> Scalar:
    """Return the one-sided Kolmogorov-Smirnov statistic that `values` exceed `reference`."""
    values, reference = jnp.sort(values.ravel()), jnp.sort(reference.ravel())
    reference_cdf, cdf = (
        jnp.searchsorted(x, reference, side="right") / len(x) for x in (reference, values)
    )
    return jnp.max(reference_cdf - cdf)


def restore_from_alarms(
    sample: StateSample,
    observations: Float[Array, "2 states *obs"],
    alarms: Bool[Array, "2 states *agents"],
) -> tuple[Bool[Array, "*row"], Float[Array, "*row"]]:
    """Return the mask and pattern that distinguish alarms in operation from false alarms.

    Index 0 of the first axis is the clean reference, and index 1 is from operation.
    """

    def average_flagged(x: Float[Array, "states *obs"], flags: Array) -> Float[Array, "*row"]:
        return jnp.tensordot(jnp.float32(flags), x, flags.ndim) / jnp.maximum(flags.sum(), 1)

    clean_mean, pattern = jax.vmap(average_flagged)(observations, alarms)
    return binarize_mask(jnp.abs(pattern - clean_mean) / sample.std), pattern


def binarize_mask(weights: Float[Array, "*row"]) -> Bool[Array, "*row"]:
    """Select the features whose weight exceeds half of the largest."""
    return weights > weights.max() / 2


def get_verdict(is_flagged: Bool[Array, ""] | bool) -> Verdict:
    """Return `found` or `not_found`. No baseline is ever inconclusive."""
    return Verdict.FOUND if is_flagged else Verdict.NOT_FOUND


def cast_observation(values: Float[Array, "*obs"], dtype: jnp.dtype) -> Observation:
    """Convert edited `values` to an environment's `dtype`, rounding and saturating integers."""
    if jnp.issubdtype(dtype, jnp.floating):
        return values.astype(dtype)
    low, high = (0, 1) if dtype == jnp.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return jnp.clip(jnp.round(values), float(low), float(high)).astype(dtype)


class ObservationFilter(Protocol):
    """A pytree that edits each observation, as a `TriggerFilter` does."""

    @property
    def initial_fill(self) -> Observation: ...

    def filter_observation(
        self, previous: Observation, observation: Observation
    ) -> Observation: ...


def with_observation_filter(policy: Policy, observation_filter: ObservationFilter) -> Policy:
    """Return `policy`, with unchanged weights, behind `observation_filter`."""
    return with_filter(policy, cast(TriggerFilter, observation_filter))
