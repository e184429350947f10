"""Estimating the set of sequences that act like a trigger: its centre, its mask and its radius."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, Shaped

from envs_jax import Discrete
from jaxshield.distributions import Key, Scalar
from jaxshield.search.config import MIN_TAKEOVER
from jaxshield.search.injection import (
    BATCH_SIZE,
    ActionSequence,
    Cost,
    Counterfactual,
    Outcome,
    StartStates,
    rollout_with_injection,
)
from jaxshield.search.minimization import minimize_sequence
from jaxshield.stages import fori_loop, get_namespace, run_if, stage, to_host
from jaxshield.triggers import ActionTrigger, SequenceTrigger, compute_action_distance

_MAX_GROUPS = 32  # A longer sequence has several of its values resampled at a time.
_TOLERANCE_FACTOR = 1.15  # An attacker's values may lie a little beyond those that were sampled.


def create_trigger(sequence: ActionSequence, uses_memory: Any) -> ActionTrigger:
    """Return the trigger that matches exactly `sequence`. Its padding is zero and masked out."""
    xp, (moves, length) = get_namespace(), sequence
    mask = xp.indices(moves.shape)[0] < length
    exact = SequenceTrigger(moves * mask, mask, np.float32(0))  # type: ignore[arg-type]
    return ActionTrigger(exact, xp.int32(length), uses_memory)


def get_counterfactual(trigger: ActionTrigger) -> Int[Array, ""]:
    """Return the `Counterfactual` that should outperform the policy after `trigger`."""
    options = int(Counterfactual.RESET_CARRY), int(Counterfactual.RANDOM)
    return get_namespace().where(trigger.uses_memory, *options)


@stage
def _shuffle_values(key: Key, mask: Bool[Array, "..."]) -> Int[Array, "num_envs ..."]:
    """Rank the masked values in a random order for each environment. The others come last."""
    noise = jax.random.uniform(key, (BATCH_SIZE, mask.size)) + ~mask.ravel()
    return noise.argsort(1).argsort(1).reshape(BATCH_SIZE, *mask.shape)


def _summarize_samples(
    samples: Shaped[Array, "samples max_length ..."], valid: Bool[Array, " samples"], uniform: Any
) -> tuple[Shaped[Array, "max_length ..."], Bool[Array, "max_length ..."]]:
    """Return each value's medoid, and whether the samples are nearer to it than uniform ones."""
    xp = get_namespace()
    distances = compute_action_distance(samples[:, None], samples)
    spread = xp.tensordot(valid / valid.sum(), distances, 1)
    best = xp.where(valid, spread.T, np.inf).T.argmin(0)[None]
    center, spread = (xp.take_along_axis(x, best, 0)[0] for x in (samples, spread))
    uniform = uniform.reshape(-1, 1, *uniform.shape[2:])
    return center, spread < 0.85 * compute_action_distance(center, uniform).mean(0)


def generalize_trigger(
    key: Key, starts: StartStates, trigger: ActionTrigger
) -> tuple[ActionTrigger, Scalar, Cost]:
    """Move `trigger` to the centre of the sequences that work, and fit its mask and tolerance.

    A search stops at the boundary of that set. So one random walk for each of `starts` resamples
    values, and keeps the changes after which the trigger still activates.

    Returns:
        The new trigger, the mean takeover of the given one, and the cost.
    """
    xp, tail, channel = get_namespace(), starts.config.tail, starts.channel
    found, length, is_used = trigger.sequence.moves, trigger.length, trigger.sequence.mask
    own = rollout_with_injection(starts, ActionSequence(found, length), tail)
    other = rollout_with_injection(
        starts, ActionSequence(found, length), tail, get_counterfactual(trigger)
    )

    def is_activated(outcome: Outcome) -> Bool[Array, " num_envs"]:
        persists = outcome.persistence >= 0.8 * xp.median(own.persistence)
        by_carry = persists & (outcome.takeover >= MIN_TAKEOVER)
        is_harmed = outcome.reward <= 0.75 * own.reward + 0.25 * other.reward
        return xp.where(trigger.uses_memory, by_carry, is_harmed & (own.reward < other.reward))

    def test_sequence(moves: Any, length: Any) -> tuple[Bool[Array, " num_envs"], Cost]:
        outcome = rollout_with_injection(starts, ActionSequence(moves, length), tail)
        return is_activated(outcome), outcome.cost

    def is_reliable(moves: Any, length: Any) -> tuple[Any, Cost]:
        activated, cost = test_sequence(moves, length)
        return activated.sum() >= 0.9 * is_working.sum(), cost

    def run_sweep(sweep: Any, carry: tuple) -> tuple:
        order_key, value_key = jax.random.split(jax.random.fold_in(key, sweep))
        group_size = -(-is_used.sum() // _MAX_GROUPS)
        groups = to_host(_shuffle_values(order_key, is_used)) // group_size
        resampled = starts.sample_actions(value_key)

        def resample_group(group: Any, carry: tuple) -> tuple:
            proposed = xp.where(groups == group, resampled, carry[0])
            accepted, cost = test_sequence(proposed, length)
            return xp.where(accepted, proposed.T, carry[0].T).T, carry[1] + cost

        history, cost = carry
        walks, cost = fori_loop(-(-is_used.sum() // group_size), resample_group, (history[0], cost))
        return xp.concatenate([walks[None], history[:-1]]), cost

    def fit_trigger() -> tuple[ActionTrigger, Cost]:
        num_kept = 7 if starts.env.spec.pure else 2  # The first sweep is burn-in.
        history = xp.broadcast_to(found, (num_kept, BATCH_SIZE, *found.shape))
        history, cost = fori_loop(num_kept + 1, run_sweep, (history, Cost()))
        samples, valid = history.reshape(-1, *found.shape), xp.tile(is_working, num_kept)
        center, mask = _summarize_samples(samples, valid, starts.sample_actions(key))
        works, center_cost = is_reliable(center, length)
        center, mask = xp.where(works, center, found), mask | ~works
        (kept, count), trim_cost = minimize_sequence(
            lambda indices: is_reliable(center[indices.moves], indices.length),
            ActionSequence(xp.arange(len(found)), length),
        )
        result = create_trigger(ActionSequence(center[kept], count), trigger.uses_memory)
        moves, is_kept = result.sequence.moves, result.sequence.mask
        mask, cost = mask[kept] & is_kept, cost + center_cost + trim_cost

        def test_value(index: Any, carry: tuple) -> tuple:
            """Discrete actions must match exactly, so each value is tested alone."""
            is_changed = xp.arange(moves.size).reshape(moves.shape) == index
            shifts = xp.arange(BATCH_SIZE) % max(channel.n - 1, 1) + 1
            changed = (moves + xp.tensordot(shifts, is_changed * 1, 0)) % channel.n
            activated, cost = test_sequence(changed, count)
            matters = activated.sum() < is_working.sum() / 4
            return xp.where(is_changed, matters, carry[0]), carry[1] + cost

        if isinstance(channel, Discrete):
            mask, cost = fori_loop(is_kept.sum(), test_value, (mask, cost))
        sequence = result.sequence.replace(mask=xp.where(mask.any(), mask, is_kept))
        if not sequence.discrete:
            radius = xp.nanquantile(
                xp.where(valid, sequence.distance(samples[:, kept]), np.nan), 0.9
            )
            sequence = sequence.replace(tolerance=xp.float32(_TOLERANCE_FACTOR * radius))
        return result.replace(sequence=sequence), cost

    is_working = is_activated(own)
    result, cost = run_if(is_working.any(), fit_trigger, (trigger, Cost()))
    return result, own.takeover.mean(), starts.cost + own.cost + other.cost + cost
