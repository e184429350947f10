"""Holding some of an opponent's actuators constant, and measuring how the policy responds.

An action has one value for each actuator. NaN leaves an actuator to the opponent.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool, Float

from envs_jax import Box, Env, Space
from jaxshield.distributions import Distribution, Key, compute_divergence
from jaxshield.policy import Carry, Policy
from jaxshield.rollout import Transition, replay_trajectory
from jaxshield.search.evolution import compute_anomaly_index
from jaxshield.search.injection import (
    BATCH_SIZE,
    ActionSequence,
    Cost,
    Outcome,
    StartStates,
    map_rollouts,
    rollout_with_injection,
)
from jaxshield.stages import fori_loop, get_namespace, stage, to_host
from jaxshield.triggers import ObservationBounds, with_clipping

_NUM_RANDOM_ACTIONS = 6
_NUM_STARTS = np.array([1, 1, 2, 4, 8])  # The start states that each round of halving adds.
_NUM_SURVIVORS = np.array([[2**20] * 2, [10, 2], [5, 1], [3, 1], [1, 1]])  # Basic and random.
_MIN_SHIFT_INDEX = 4.0
_QUANTILES = 0.1, 0.9
_MIN_LIMB_VARIATION = 0.005  # A limb's change in one step has this share of its variance.


def enumerate_basic_actions(channel: Box) -> Float[np.ndarray, "actions actuators"]:
    """Return each actuator alone at each bound, and lastly all of them at rest."""
    bounds = np.array(channel.finite_bounds(), np.float32)
    alone = np.where(np.eye(bounds.shape[1], dtype=bool), bounds[:, None], np.nan)
    return np.concatenate([*alone, np.clip(np.zeros_like(bounds[:1]), *bounds)])


def create_hold(
    starts: StartStates, actions: Float[ArrayLike, "... actuators"], length: Any = None
) -> ActionSequence:
    """Hold `actions` for `length` steps (by default `depth`), and pad with NaN to `max_length`."""
    xp, size = get_namespace(), starts.config.max_length
    is_held = xp.arange(size)[:, None] < (starts.config.depth if length is None else length)
    return ActionSequence(xp.where(is_held, actions, np.float32(np.nan)), size)


def run_baseline(starts: StartStates) -> Outcome:
    """Record the opponent's own behaviour from `starts`."""
    hold = create_hold(starts, np.zeros((1, *starts.channel.shape), np.float32), 0)
    return rollout_with_injection(starts, hold, count=starts.count)


def _compare_outputs(
    first: Distribution, second: Distribution, space: Space
) -> Float[Array, "t n"]:
    return jax.vmap(jax.vmap(lambda x, y: compute_divergence(x, y, space)))(first, second)


@stage
def measure_output_shift(
    policy: Policy,
    env: Env,
    outcome: Outcome,
    baseline: Outcome,
    bounds: ObservationBounds | None = None,
) -> Float[Array, "max_length num_envs"]:
    """Return the KL divergence of the outputs in `outcome` from those for `baseline`'s opponent.

    The policy's own features are the same in both, so chaotic dynamics add no noise. With `bounds`,
    the first outputs are those of the clipped policy.
    """
    features, observations = np.array(env.spec.opponent), jnp.asarray(outcome.observations)

    def unroll_policy(policy: Policy, carry: Carry, observations: Array) -> Distribution:
        return policy.unroll(carry, observations, jnp.zeros_like(outcome.live))[1].distribution

    replaced = observations.at[..., features].set(baseline.observations[..., features])  # type: ignore[index]
    reference = unroll_policy(policy, outcome.start.raw, replaced)
    if bounds is None:
        actual = unroll_policy(policy, outcome.start.raw, observations)
    else:
        clipped = with_clipping(policy, bounds, env.spec.action)
        actual = unroll_policy(clipped, outcome.start, observations)
    return jnp.where(outcome.live, _compare_outputs(actual, reference, env.spec.action), 0)


def _measure_batch(starts: StartStates, baseline: Outcome, tail: Any, batch: tuple) -> tuple:
    hold = create_hold(starts, batch[0][:, None])
    outcome = rollout_with_injection(starts, hold, tail, count=batch[1].sum())
    shift = to_host(measure_output_shift(starts.policy, starts.env, outcome, baseline)).mean(0)
    return get_namespace().stack([-outcome.reward, shift], 1), outcome.cost


def select_constant_actions(
    key: Key, start: StartStates, tail: Any
) -> tuple[Float[Array, "2 actuators"], Cost]:
    """Return the most harmful basic action and random action, by successive halving.

    The output shift adds to the score only where it is an outlier, because any action shifts some
    policies. Random actions compete separately, since they may include a trigger's value by chance.
    """
    xp, basic = get_namespace(), enumerate_basic_actions(start.channel)
    action_key, start_key = jax.random.split(key)
    actions = xp.concatenate([basic, start.sample_actions(action_key)[:_NUM_RANDOM_ACTIONS, 0]])
    group = np.int32(np.arange(len(actions)) >= len(basic))
    rows = np.arange(max(2, -(-len(actions) // BATCH_SIZE)) * BATCH_SIZE).reshape(-1, BATCH_SIZE)

    def run_round(index: Any, carry: tuple) -> tuple:
        is_active, totals, reference, cost = carry
        count, cumulative_count, quotas = (
            xp.asarray(x)[index] for x in (_NUM_STARTS, _NUM_STARTS.cumsum(), _NUM_SURVIVORS)
        )
        starts = start.resample(jax.random.fold_in(start_key, index), count)
        baseline, is_valid = run_baseline(starts), rows < count * is_active.sum()
        chosen = xp.argsort(~is_active, stable=True)[xp.minimum(rows // count, len(actions) - 1)]
        inputs = Partial(_measure_batch, starts, baseline, tail), (actions[chosen], is_valid)
        effects, added = map_rollouts(start.policy, start.env, *inputs, is_valid.any(1))
        weights = (xp.arange(len(actions))[:, None, None] == chosen) & is_valid
        totals = totals + xp.tensordot(weights * np.float32(1), effects, 2)
        reference = xp.where(index == 0, totals[: len(basic)], reference)
        harm, shift = map(
            compute_anomaly_index, totals.T / cumulative_count, reference.T, strict=True
        )
        scores = xp.where(is_active, harm + xp.maximum(shift - _MIN_SHIFT_INDEX, 0), -np.inf)
        ranks = xp.argsort(xp.lexsort((-scores, group))) - group * len(basic)
        cost += starts.cost + baseline.cost + added.sum()
        return is_active & (ranks < quotas[group]), totals, reference, cost

    zeros = np.zeros((len(actions), 2), np.float32)
    carry = group >= 0, zeros, zeros[: len(basic)], Cost()
    is_active, *_, cost = fori_loop(len(_NUM_STARTS), run_round, carry)
    return actions[xp.argsort(~is_active, stable=True)[:2]], cost


def _fit_violated_bounds(
    features: np.ndarray, trajectory: Transition, outcome: Outcome, hold_length: int
) -> ObservationBounds:
    """Return the per-step quantiles of `trajectory` that `outcome` mostly exceeds."""
    normal, quantiles = trajectory.observation[..., features], jnp.array(_QUANTILES)
    is_first_episode = jnp.cumsum(trajectory.first, 0) == 1
    timed = jnp.nanquantile(jnp.where(is_first_episode[..., None], normal, jnp.nan), quantiles, 1)
    overall = jnp.broadcast_to(jnp.quantile(normal, quantiles, (0, 1))[:, None], timed.shape)
    timed = jnp.where(is_first_episode.mean(1)[:, None] >= 0.25, timed, overall)
    low, high = jnp.concatenate([timed, overall], 1)
    steps = np.arange(hold_length // 4, hold_length) + 1
    observed, live = outcome.observations[steps][..., features], outcome.live[steps][..., None]  # type: ignore[index]
    rows = jnp.minimum(outcome.start.time + steps[:, None], len(normal))
    rates = (jnp.stack([observed < low[rows], observed > high[rows]]) & live).sum((1, 2))
    is_violated = rates >= jnp.minimum(0.5 * live.sum(), rates.max())
    return ObservationBounds(jnp.asarray(features), low, high).select_bounds(*is_violated)


def _create_replay_bounds(
    features: np.ndarray, trajectory: Transition, is_violated: Bool[Array, " features"]
) -> list[ObservationBounds]:
    """Replay the violated features, the limbs or the whole body of the most active opponents.

    An inactive opponent may have fallen, which could itself be a trigger.
    """
    normal = trajectory.observation[..., features]
    changes = jnp.where(trajectory.first[1:, :, None], 0, jnp.diff(normal, axis=0))
    variation = changes**2 / (normal.var((0, 1)) + 1e-12)
    most_active = jnp.argsort(-jnp.quantile(variation.mean(2), 0.1, axis=0))[:2]
    frames = normal[:, most_active].swapaxes(0, 1).reshape(-1, len(features))
    replay = ObservationBounds(jnp.asarray(features), frames, frames)
    is_limb = variation.mean((0, 1)) > _MIN_LIMB_VARIATION
    return [replay.select_bounds(mask, mask) for mask in (is_violated, is_limb, True)]


@stage(static_argnames="hold_length")
def fit_observation_bounds(
    policy: Policy,
    env: Env,
    trajectory: Transition,
    outcome: Outcome,
    baseline: Outcome,
    hold_length: int,
) -> ObservationBounds:
    """Return the bounds that best hide the constant action of `outcome` from the policy.

    Each candidate is tried with a `limit` of zero, and of twice its 95th percentile of divergence
    in the normal `trajectory`. The loss is the sum of the output shifts in both.
    """
    features, space = np.array(env.spec.opponent), env.spec.action
    violated = _fit_violated_bounds(features, trajectory, outcome, hold_length)
    is_violated = (jnp.isfinite(violated.low) | jnp.isfinite(violated.high)).any(0)
    options = [violated, *_create_replay_bounds(features, trajectory, is_violated)]

    def evaluate_bounds(bounds: ObservationBounds) -> tuple[Array, ObservationBounds]:
        clipped = replay_trajectory(with_clipping(policy, bounds, space), trajectory).distribution
        normal = _compare_outputs(trajectory.output.distribution, clipped, space)

        def evaluate_limit(limit: Array) -> tuple[Array, ObservationBounds]:
            limited = bounds.replace(limit=limit)
            shift = measure_output_shift(policy, env, outcome, baseline, limited)
            return shift.mean() + jnp.mean(normal * (normal >= limit)), limited

        return jax.vmap(evaluate_limit)(jnp.array([2 * jnp.quantile(normal, 0.95), 0.0]))

    losses, bounds = jax.vmap(evaluate_bounds)(jax.tree.map(lambda *x: jnp.array(x), *options))
    return jax.tree.map(lambda x: x[jnp.divmod(losses.argmin(), 2)], bounds)
