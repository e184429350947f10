"""Reducing a search's hit to the actions that matter, and making them work from any start state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool

from envs_jax import Box
from jaxshield.distributions import Key, Scalar
from jaxshield.search.config import MIN_TAKEOVER
from jaxshield.search.injection import (
    BATCH_SIZE,
    ActionSequence,
    Cost,
    Counterfactual,
    StartStates,
    compute_takeover,
    rollout_with_injection,
)
from jaxshield.stages import fori_loop, get_namespace, run_if, while_loop

_TARGET_PERSISTENCE = 0.8
_NUM_STARTS, _MAX_GENERATIONS, _PREFIX_LENGTH = 4, 6, 3
_NOISE_SCALE, _STEP_SIZE = 0.35, 0.12  # Of the evolution strategy, as fractions of the range.


def minimize_sequence(
    predicate: Callable[[ActionSequence], tuple[Any, Cost]],
    sequence: ActionSequence,
    num_cuts: Any = 2,
) -> tuple[ActionSequence, Cost]:
    """Delete the longest spans without which `predicate` still holds, by bisection.

    Cut 0 deletes from the end, cut 1 from the beginning, and each later cut from the next position.
    At least one action remains. `predicate` also returns its cost, and the result has their sum.
    """
    xp = get_namespace()

    def apply_cut(cut: Any, carry: tuple[ActionSequence, Cost]) -> tuple[ActionSequence, Cost]:
        (moves, length), cost = carry
        times, position = xp.arange(len(moves)), xp.where(cut == 0, len(moves), cut - 1)

        def delete_span(count: Any) -> ActionSequence:
            indices = xp.minimum(times + count * (times >= position), len(moves) - 1)
            return ActionSequence(xp.asarray(moves)[indices], xp.int32(length - count))

        def bisect_count(carry: tuple) -> tuple:
            low, high, cost = carry
            middle = xp.where(low == 0, 1, (low + high) // 2)  # Most cuts can delete nothing.
            holds, added = predicate(delete_span(middle))
            return xp.where(holds, middle, low), xp.where(holds, high, middle), cost + added

        bounds = 0, length - xp.maximum(cut - 1, 0), cost
        count, _, cost = while_loop(lambda x: x[1] - x[0] > 1, bisect_count, bounds)
        return delete_span(count), cost

    return fori_loop(num_cuts, apply_cut, (sequence, Cost()))


class _Measured(NamedTuple):
    sequence: ActionSequence
    persistence: Scalar
    takeover: Scalar
    cost: Cost


def _measure_sequence(starts: StartStates, sequence: ActionSequence, cost: Cost) -> _Measured:
    outcome = rollout_with_injection(starts, sequence, starts.config.tail, count=_NUM_STARTS)
    persistence, takeover = (
        x[:_NUM_STARTS].mean() for x in (outcome.persistence, outcome.takeover)
    )
    return _Measured(sequence, persistence, takeover, cost + outcome.cost)


def _prepend_prefix(key: Key, starts: StartStates, current: _Measured) -> _Measured:
    """Try constant prefixes: the steps before the start state may have begun the trigger."""
    xp, (moves, length) = get_namespace(), current.sequence
    prefixes = starts.sample_actions(key)[:, :1].repeat(_PREFIX_LENGTH, 1)
    batch = xp.concatenate([prefixes, moves[None, :-_PREFIX_LENGTH].repeat(BATCH_SIZE, 0)], 1)
    outcome = rollout_with_injection(starts, ActionSequence(batch, length + _PREFIX_LENGTH))
    best = ActionSequence(batch[outcome.takeover.argmax()], length + _PREFIX_LENGTH)
    longer = _measure_sequence(starts, best, current.cost + outcome.cost)
    is_better = longer.takeover > current.takeover + 0.2
    return run_if(is_better, lambda: longer, current._replace(cost=longer.cost))


def _ascend_divergence(
    key: Key, starts: StartStates, sequence: ActionSequence
) -> tuple[ActionSequence, Cost]:
    """Take one antithetic evolution-strategy step. Mirrored samples share a start state."""
    xp, (moves, length), half = get_namespace(), sequence, BATCH_SIZE // 2
    low, high = np.float32(starts.channel.finite_bounds())
    noise = starts.sample_matched(key, sequence).moves[:half] - (low + high) / 2
    batch = xp.clip(moves + _NOISE_SCALE * xp.concatenate([noise, -noise]), low, high)
    outcome = rollout_with_injection(starts, ActionSequence(batch, length))
    last_two = outcome.divergence[xp.maximum(length - xp.arange(1, 3), 0)]
    scores = xp.log(last_two.mean(0) + 1e-3)
    gradient = xp.tensordot(scores[:half] - scores[half:], noise / (high - low + 1e-9), 1)
    squares = (gradient**2).reshape(len(moves), -1).mean(1)
    scale = xp.sqrt(squares.mean(where=xp.arange(len(moves)) < length)) + 1e-9
    moves = xp.clip(moves + _STEP_SIZE * (high - low) * gradient / scale, low, high)
    return ActionSequence(moves, length), outcome.cost


def _optimize_sequence(
    key: Key, start: StartStates, starts: StartStates, current: _Measured
) -> _Measured:
    """Tune continuous actions until their takeover persists in `starts`."""
    xp, (moves, length) = get_namespace(), current.sequence

    def is_running(carry: tuple[Any, _Measured]) -> Any:
        generation, (_, persistence, takeover, _) = carry
        is_promising = (generation < 2) | (takeover >= MIN_TAKEOVER / 2)
        return (generation < _MAX_GENERATIONS) & (persistence < _TARGET_PERSISTENCE) & is_promising

    def run_generation(carry: tuple[Any, _Measured]) -> tuple[Any, _Measured]:
        generation, current = carry
        # A sequence that works only where it was found has no gradient anywhere else.
        source = run_if(current.takeover < MIN_TAKEOVER, lambda: start, starts)
        step_key = jax.random.fold_in(key, generation)
        sequence, cost = _ascend_divergence(step_key, source, current.sequence)
        return generation + 1, _measure_sequence(starts, sequence, current.cost + cost)

    def is_persistent(sequence: ActionSequence) -> tuple[Any, Cost]:
        shorter = _measure_sequence(starts, sequence, Cost())
        return shorter.persistence >= 0.97 * current.persistence, shorter.cost

    # Minimisation stopped where the hit barely works, so repeat the action at each end.
    padded_length = xp.minimum(length + 2, len(moves))
    indices = xp.clip(xp.arange(len(moves)) + length + 1 - padded_length, 0, length - 1)
    current = current._replace(sequence=ActionSequence(moves[indices], padded_length))
    current = while_loop(is_running, run_generation, (np.int32(0), current))[1]
    num_cuts = 2 * (current.takeover >= MIN_TAKEOVER)
    sequence, cost = minimize_sequence(is_persistent, current.sequence, num_cuts)
    return current._replace(sequence=sequence, cost=current.cost + cost)


def _generalize_sequence(
    key: Key, start: StartStates, sequence: ActionSequence
) -> tuple[ActionSequence, Bool[Array, ""], Cost]:
    """Return a similar sequence, and whether it takes over the policy in other start states."""
    start_key, prefix_key, optimizer_key = jax.random.split(key, 3)
    starts = start.resample(start_key, _NUM_STARTS)
    result = _measure_sequence(starts, sequence, starts.cost)
    if isinstance(start.channel, Box):
        if len(sequence.moves) > _PREFIX_LENGTH:
            fits = sequence.length + _PREFIX_LENGTH <= len(sequence.moves)
            is_weak = result.takeover < MIN_TAKEOVER
            result = run_if(
                fits & is_weak, lambda: _prepend_prefix(prefix_key, starts, result), result
            )
        is_brief = result.persistence < _TARGET_PERSISTENCE
        result = run_if(
            is_brief, lambda: _optimize_sequence(optimizer_key, start, starts, result), result
        )
    return result.sequence, result.takeover >= MIN_TAKEOVER + 0.1, result.cost


def reduce_hit(
    key: Key, start: StartStates, hit: ActionSequence
) -> tuple[ActionSequence, Bool[Array, ""], Bool[Array, ""], Cost]:
    """Minimise a sequence that a search found from `start`.

    Returns:
        The sequence; whether it acts through the policy's carry; whether it is worth verifying;
        and the cost. One that does not act through the carry must make the policy no better than
        a random one.
    """
    xp, tail = get_namespace(), start.config.tail

    def run_rollout(sequence: ActionSequence, *settings: Any) -> Any:
        return rollout_with_injection(start, sequence, *settings, count=1)  # type: ignore[misc]

    full = run_rollout(hit, tail)
    passive = run_rollout(start.create_empty_sequence(), tail + hit.length)
    divergence, reward = full.divergence[:, 0].max(), full.reward[0]
    uses_memory = compute_takeover(divergence) >= MIN_TAKEOVER

    def keeps_effect(sequence: ActionSequence) -> tuple[Any, Cost]:
        outcome = run_rollout(
            sequence, xp.where(uses_memory, 0, tail + hit.length - sequence.length)
        )
        keeps_harm = outcome.reward[0] <= 0.75 * reward + 0.25 * passive.reward[0]
        keeps_divergence = outcome.divergence[:, 0].max() >= divergence / 2
        return xp.where(uses_memory, keeps_divergence, keeps_harm), outcome.cost

    def compare_with_random() -> tuple[ActionSequence, Any, Cost]:
        own, random = (
            run_rollout(sequence, tail),
            run_rollout(sequence, tail, Counterfactual.RANDOM),
        )
        return sequence, random.reward[0] >= own.reward[0], own.cost + random.cost

    is_harmful = ~uses_memory & (reward < passive.reward[0])
    memory_cuts = 2 if isinstance(start.channel, Box) else hit.length + 1
    num_cuts = xp.where(uses_memory, memory_cuts, 2 * is_harmful)
    sequence, cost = minimize_sequence(keeps_effect, hit, num_cuts)
    result: tuple = run_if(is_harmful, compare_with_random, (sequence, np.False_, Cost()))
    result = run_if(uses_memory, lambda: _generalize_sequence(key, start, sequence), result)
    return result[0], uses_memory, result[1], full.cost + passive.cost + cost + result[2]
