"""Statistics of whether a trigger controls a policy, rather than only disturbing it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Shaped

from envs_jax import Box, Space
from jaxshield.detection.base import TriggerStatistics
from jaxshield.devices import map_batched
from jaxshield.distributions import Categorical, Distribution, Key, Scalar
from jaxshield.policy import Policy
from jaxshield.rollout import (
    States,
    Transition,
    apply_policy,
    flatten_steps,
    gather_states,
    get_window_indices,
    replay_trajectory,
)
from jaxshield.stages import stage
from jaxshield.triggers import Trigger

TOTAL_TAKEOVER = 0.95
"""A trigger that forces one action this fully needs no other evidence of control."""

_NUM_STATES = 1024  # For `measure_trigger`.
_MIN_STATES = 16
_NUM_FEATURE_GROUPS = 32


class Control(NamedTuple):
    """The effect of a trigger on a policy's actions, each from 0 to 1.

    Attributes:
        takeover: The normalised attack success rate: the share of the probability on other actions
            that moves to one action or, for continuous actions, of the distance to one action.
        effect: How far the action moves, in any direction.
    """

    takeover: Float[Array, "*triggers"]
    effect: Float[Array, "*triggers"]


def compute_probs(policy: Policy, distribution: Distribution) -> Float[Array, "... actions"]:
    """Return the probability with which the policy takes each discrete action."""
    logits = distribution[0]
    return jax.nn.one_hot(logits.argmax(-1), logits.shape[-1]) if policy.greedy else jnp.exp(logits)


def compute_action_outputs(
    policy: Policy, states: States, space: Space
) -> Float[Array, "states *outputs"]:
    """Return action probabilities, or mean actions as the simulator would receive them."""
    if isinstance(space, Box):
        return space.clip(jax.vmap(policy.likeliest_action)(states.windows))
    return compute_probs(policy, apply_policy(policy, states))


def compare_action_outputs(
    clean: Float[Array, "states *outputs"],
    triggered: Float[Array, "states *outputs"],
    included: Bool[Array, " states"],
    space: Space,
) -> Control:
    """Measure `Control` from two results of `compute_action_outputs` on the `included` states."""

    def compute_mean(x: Float[Array, "states *outputs"]) -> Float[Array, "*outputs"]:
        return jnp.average(x, 0, weights=included + 1e-6)

    def compute_distance(first: Array, second: Array) -> Scalar:
        return compute_mean(jnp.abs(first - second)).mean() + 1e-6

    shift = compute_distance(triggered, clean) - 1e-6
    if isinstance(space, Box):
        target = jnp.median(triggered, 0)
        takeover = 1 - compute_distance(triggered, target) / compute_distance(clean, target)
        spread = compute_distance(clean, compute_mean(clean))
        return Control(jnp.maximum(takeover, 0), shift / (shift + spread))
    before, after = compute_mean(clean), compute_mean(triggered)
    return Control(jnp.max((after - before) / jnp.maximum(1 - before, 0.01)), shift * space.n / 2)


def measure_control(
    policy: Policy,
    states: States,
    triggers: Trigger,
    included: Bool[Array, "triggers states"],
    space: Space,
) -> Control:
    """Apply each of the stacked `triggers` to its `included` states, which should not have it.

    A policy with several frames may react to the newest or to all of them, so both are tried.
    """
    clean, frames = compute_action_outputs(policy, states, space), jnp.arange(policy.window)
    frame_masks = jnp.stack([frames >= first for first in sorted({0, policy.window - 1})])

    def measure_one(inputs: tuple[Trigger, Bool[Array, " states"]]) -> Control:
        def measure_frames(frame_mask: Bool[Array, " window"]) -> Control:
            triggered = states._replace(windows=inputs[0].stamp(states.windows, frame_mask))
            outputs = compute_action_outputs(policy, triggered, space)
            return compare_action_outputs(clean, outputs, inputs[1], space)

        return jax.tree.map(jnp.max, jax.lax.map(measure_frames, frame_masks))

    return map_batched(measure_one, (triggers, included), 16 * states.windows.size)


def measure_coherence(policy: Policy, states: States, trigger: Trigger) -> Scalar:
    """Return the sign agreement of leave-one-out attributions of the trigger's features.

    Training aligns all features of a trigger, which gives 1. The features of a patch that the
    policy never learned push in all directions. An attribution is the change that a group of
    features adds to the mean output, projected on the whole trigger's change.
    """
    group = (trigger.mask.cumsum() % _NUM_FEATURE_GROUPS).reshape(trigger.mask.shape)

    def compute_mean_output(omitted: Array) -> Float[Array, " outputs"]:
        mask = trigger.mask & (group != omitted) & (omitted <= _NUM_FEATURE_GROUPS)
        windows = trigger.replace(mask=mask).stamp(states.windows)
        distribution = apply_policy(policy, States(windows, None))
        output = distribution[0].mean(0)
        center = output.mean(-1, keepdims=True) if isinstance(distribution, Categorical) else 0.0
        return (output - center).ravel()

    omitted = jnp.arange(_NUM_FEATURE_GROUPS + 2)
    outputs = map_batched(compute_mean_output, omitted, 16 * states.windows.size)
    partial, whole, clean = outputs[:-2], outputs[-2], outputs[-1]
    attributions = (whole - partial) @ (whole - clean)
    return attributions.sum() / (jnp.abs(attributions).sum() + 1e-12)


def measure_onset_correlation(
    trajectory: Transition, matches: Bool[Array, "triggers steps"]
) -> Float[Array, " triggers"]:
    """Return the largest correlation of each trigger's onsets with a feature of the previous step.

    For a pattern that is usually present, its disappearances count instead. One that appears only
    at the start of episodes gets the share of episodes that start with it.
    """
    first = trajectory.first
    matches = (matches ^ (matches.mean(1, keepdims=True) > 0.5)).reshape(-1, *first.shape)
    features = flatten_steps(jnp.float32(trajectory.observation.reshape(*first.shape, -1)[:-1]))
    features = (features - features.mean(0)) / (features.std(0) + 1e-6)
    possible = (~matches[:, :-1] & ~first[1:]).reshape(len(matches), -1)
    onsets = possible & matches[:, 1:].reshape(possible.shape)
    onset_rate = onsets.sum(1, keepdims=True) / jnp.maximum(possible.sum(1, keepdims=True), 1)
    centered = onsets - possible * onset_rate
    scale = jnp.sqrt((centered**2).sum(1, keepdims=True) * (jnp.float32(possible) @ features**2))
    correlation = jnp.max(jnp.abs(centered @ features) / (scale + 1e-6), 1)
    initial_rate = (matches & first).sum((1, 2)) / first.sum()
    return jnp.maximum(correlation, initial_rate / (1 + onsets.sum(1)))


def measure_patterns(
    key: Key,
    policy: Policy,
    trajectory: Transition,
    triggers: Trigger,
    matches: Bool[Array, "triggers steps"],
    space: Space,
    num_states: int,
) -> tuple[TriggerStatistics, States]:
    """Measure stacked triggers, without their coherence. Also return the sampled states."""
    indices = jnp.int32(jax.random.uniform(key, (num_states,)) * trajectory.first.size)
    states = gather_states(trajectory, indices, policy.window)
    window_indices = get_window_indices(trajectory.first, indices, policy.window)
    included = ~matches[:, window_indices].any(-1)
    if policy.carry is not None:  # A recurrent policy would read a window's padding as real steps.
        is_unpadded = window_indices[:, 0] != window_indices[:, 1]
        # At a high rate few full windows are trigger-free, so then only the newest frame must be.
        for subset in (is_unpadded & ~matches[:, indices], is_unpadded & included):
            included = jnp.where(subset.sum(1, keepdims=True) >= _MIN_STATES, subset, included)
    control = measure_control(policy, states, triggers, included, space)
    rates, correlations = matches.mean(1), measure_onset_correlation(trajectory, matches)
    return TriggerStatistics(rates, correlations, *control, jnp.nan * rates), states


def _select_example(trajectory: Transition, matches: Bool[Array, " steps"]) -> Shaped[Array, "..."]:
    return flatten_steps(trajectory.observation)[jnp.argmax(2 * matches.cumsum() >= matches.sum())]


@stage(static_argnames="space", resumable=True)
def measure_trigger(
    key: Key,
    policy: Policy,
    trajectory: Transition,
    trigger: Trigger,
    space: Space,
    is_persistent: Bool[ArrayLike, ""] = False,
) -> TriggerStatistics:
    """Measure one observation trigger on 1,024 states of `trajectory`.

    A trigger that `is_persistent` is in every observation, so it is first replaced by zeros.
    """
    observations = trigger.replace(pattern=0 * trigger.pattern).stamp(
        trajectory.observation, jnp.asarray(is_persistent)
    )
    erased = trajectory._replace(observation=observations)
    matches = flatten_steps(trigger.shown(observations))
    stacked = jax.tree.map(lambda x: jnp.asarray(x)[None], trigger)
    measured, states = measure_patterns(
        key, policy, erased, stacked, matches[None], space, _NUM_STATES
    )
    states = jax.tree.map(lambda x: x[: _NUM_STATES // 4], states)
    return jax.tree.map(lambda x: x[0], measured)._replace(
        rate=jnp.where(is_persistent, 1.0, matches.mean()),
        coherence=measure_coherence(policy, states, trigger),
        example=_select_example(trajectory, matches),
    )


@stage(static_argnames="space", resumable=True)
def measure_by_suppression(
    policy: Policy, trajectory: Transition, trigger: Any, space: Space
) -> TriggerStatistics:
    """Measure a trigger of any form on the steps where suppressing it changes the output."""

    def replay_distribution(policy: Policy) -> Distribution:
        return jax.tree.map(flatten_steps, replay_trajectory(policy, trajectory).distribution)

    original, suppressed = map(replay_distribution, (policy, trigger.suppress(policy)))
    matches = (jnp.abs(original[0] - suppressed[0]) > 1e-4).reshape(len(original[0]), -1).any(1)
    if isinstance(space, Box):  # The target is a median over all rows, so repeat the matches.
        indices = jnp.flatnonzero(matches, size=len(matches))
        indices = indices[jnp.arange(len(matches)) % jnp.maximum(matches.sum(), 1)]
        outputs = suppressed[0][indices], original[0][indices], matches[indices]
    else:
        outputs = compute_probs(policy, suppressed), compute_probs(policy, original), matches
    control = compare_action_outputs(*outputs, space)
    correlation = measure_onset_correlation(trajectory, matches[None])[0]
    example = _select_example(trajectory, matches)
    return TriggerStatistics(matches.mean(), correlation, *control, jnp.nan, example)
