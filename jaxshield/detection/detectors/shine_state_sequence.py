"""SHINE against an opponent's actions: a mean state sequence, and the action that caused it.

The paper scores trigger actions, but restores states and does not say how one gives the other. Here
a classifier, trained in the simulator, tells from the opponent's features which basic action it
holds, if any.
"""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from envs_jax import Env
from jaxshield import search
from jaxshield.adapters.logit_scaling import scale_logits
from jaxshield.detection.base import Candidates, Coverage
from jaxshield.detection.detectors.constant_action import (
    ConstantActionDetector,
    ConstantActionSearch,
    create_candidates,
)
from jaxshield.detection.detectors.shine import (
    ShineConfig,
    collect_shine_trajectory,
    fit_step_mask,
    rank_steps,
    select_top_steps,
)
from jaxshield.distributions import Key, Scalar
from jaxshield.explain import compute_mean_trigger
from jaxshield.networks import Torso
from jaxshield.policy import Policy
from jaxshield.rollout import (
    RolloutState,
    Transition,
    flatten_steps,
    init_rollout,
    restart_episodes,
    step_rollout,
)
from jaxshield.stages import report_progress, stage, to_host
from jaxshield.triggers import StateSequenceTrigger, Trigger

_NUM_ENVS = 32
_NUM_UPDATES, _BATCH_SIZE, _LEARNING_RATE = 2000, 256, 5e-3


class _HoldClassifier(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, motion: Float[Array, " inputs"]) -> Float[Array, " classes"]:
        return nn.Dense(self.num_classes)(Torso((), (128, 64))(motion))


class SequenceRestoration(NamedTuple):
    """The result of `restore_state_sequence`.

    Attributes:
        states: The opponent's mean features, with the steps of the time slice on a first axis.
        action: The held action, with NaN for the actuators that the opponent controls.
        onset: The median number of steps from an episode's start to the time slice.
    """

    states: Trigger
    action: Float[Array, " actuators"]
    onset: Int[Array, ""]


def _compute_motion(trajectory: Transition, env: Env) -> Float[Array, "time num_envs inputs"]:
    """Return the opponent's features, and their changes in the steps before and after."""
    features = trajectory.observation[..., np.array(env.spec.opponent)]
    before = jnp.where(trajectory.first[..., None], 0, features - jnp.roll(features, 1, 0))
    after = jnp.roll(before, -1, 0)
    return jnp.concatenate([features, after, after - before], -1)


@stage(static_argnames=("num_steps", "hold_length"), resumable=True)
def _collect_holds(
    key: Key, policy: Policy, env: Env, actions: Array, num_steps: int, hold_length: int
) -> tuple[Transition, Int[Array, "time num_envs"]]:
    """Hold a random row of `actions` in each block of steps, and its last row in half of them."""
    label_key, start_key = jax.random.split(key)
    shape = -(-num_steps // hold_length), _NUM_ENVS
    labels = jax.random.randint(label_key, shape, 0, 2 * len(actions)).clip(max=len(actions) - 1)
    labels = labels.repeat(hold_length, 0)

    def step_envs(rollout: RolloutState, label: Array) -> tuple[RolloutState, Transition]:
        rollout, step = step_rollout(policy, env, rollout, actions[label])
        return restart_episodes(rollout.keys, policy, env, rollout, step.done), step

    rollout = init_rollout(jax.random.split(start_key, _NUM_ENVS), policy, env)
    return jax.lax.scan(step_envs, rollout, labels)[1], labels


@stage(static_argnames="num_classes", resumable=True)
def _classify_holds(
    key: Key, env: Env, labeled: Transition, labels: Array, trajectory: Transition, num_classes: int
) -> Float[Array, "time num_envs classes"]:
    """Fit the classifier to `labeled`, and return its log-probabilities on `trajectory`."""
    inputs, network = flatten_steps(_compute_motion(labeled, env)), _HoldClassifier(num_classes)
    mean, std = inputs.mean(0), inputs.std(0) + 1e-6
    optimizer = optax.adamw(
        optax.linear_schedule(_LEARNING_RATE, 0, _NUM_UPDATES), weight_decay=0.1
    )

    def compute_logits(params: PyTree, motion: Array) -> Array:
        return jnp.asarray(jax.vmap(network.apply, (None, 0))(params, (motion - mean) / std))

    def compute_loss(params: PyTree, indices: Array) -> Scalar:
        logits = compute_logits(params, inputs[indices])
        return optax.softmax_cross_entropy_with_integer_labels(
            logits, labels.ravel()[indices]
        ).mean()

    def update_params(carry: tuple, indices: Array) -> tuple[tuple, None]:
        params, state = carry
        updates, state = optimizer.update(jax.grad(compute_loss)(params, indices), state, params)
        return (optax.apply_updates(params, updates), state), None

    init_key, batch_key = jax.random.split(key)
    params = network.init(init_key, mean)
    batches = jax.random.randint(batch_key, (_NUM_UPDATES, _BATCH_SIZE), 0, len(inputs))
    params = jax.lax.scan(update_params, (params, optimizer.init(params)), batches)[0][0]
    logits = compute_logits(params, flatten_steps(_compute_motion(trajectory, env)))
    return jax.nn.log_softmax(logits).reshape(*trajectory.first.shape, -1)


def _sum_slices(values: Float[Array, "time ..."], length: int) -> Float[Array, "time ..."]:
    """Sum over the `length` steps from each one on. The last sums wrap around."""
    return jnp.sum(jnp.stack([jnp.roll(values, -offset, 0) for offset in range(length)]), 0)


@stage(resumable=True)
def _restore_from_slices(
    key: Key,
    policy: Policy,
    env: Env,
    trajectory: Transition,
    scores: Float[Array, "time num_envs"],
    log_probs: Float[Array, "time num_envs classes"],
    config: ShineConfig,
) -> tuple[Trigger, Int[Array, ""], Int[Array, ""]]:
    """Return the mean state sequence, the index of its action and its onset."""
    (num_steps, num_envs), length = scores.shape, config.slice_steps
    ends: Bool[Array, "time num_envs"] = trajectory.done.at[-1].set(True)
    scores = _sum_slices(jnp.where(ends, -jnp.inf, scores), length)
    totals = _sum_slices(log_probs, length)
    classes, is_ranked = totals.argmax(-1), jnp.isfinite(scores)
    ranks = scores.ravel().argsort().argsort().reshape(scores.shape) - (~is_ranked).sum() + 1
    # Completion lets every slice vote, with its rank as the weight. The paper reads the top ones.
    is_critical = ranks > is_ranked.sum() - config.num_critical_steps // length
    weights = jnp.float32(ranks if config.complete_mask else is_critical) * is_ranked
    action_index = jnp.bincount(classes.ravel(), weights.ravel(), length=totals.shape[-1])[
        :-1
    ].argmax()
    if config.complete_mask:
        is_held = is_ranked & (classes == action_index)
        scores = jnp.where(is_held | ~is_held.any(), totals[..., action_index], -jnp.inf)
    starts = select_top_steps(scores, max(1, config.num_critical_steps // length))
    indices = (starts[:, None] + num_envs * jnp.arange(1, length + 1)) % scores.size
    mask = fit_step_mask(key, policy, trajectory, indices.ravel(), config) > 0.5
    is_opponent = jnp.zeros_like(mask).at[jnp.array(env.spec.opponent)].set(True)
    mask = is_opponent & (mask | ~(mask & is_opponent).any())
    observations = flatten_steps(trajectory.observation)[indices]
    deviation = jnp.mean(jnp.abs(observations - observations.mean(0)), (0, 2), where=mask)
    states = jax.vmap(compute_mean_trigger, (None, 1, 0))(mask, observations, deviation)
    times = jnp.arange(num_steps)[:, None]
    onsets = (times - jax.lax.cummax(trajectory.first * times)).ravel()[starts]
    return states, action_index, jnp.int32(jnp.median(onsets))


def restore_state_sequence(
    key: Key, policy: Policy, env: Env, config: ShineConfig = ShineConfig()
) -> SequenceRestoration:
    """Restore the action that the opponent holds in important time slices, and its states there."""
    collect_key, rank_key, hold_key, classify_key, mask_key = jax.random.split(key, 5)
    report_progress("Explaining steps", 0, 1)
    # Half of the steps are explained, and the other half train the classifier.
    half = dataclasses.replace(config, num_steps=max(config.num_steps // 2, 1))
    trajectory = collect_shine_trajectory(collect_key, policy, env, half)
    standardized = jnp.clip(jax.nn.standardize(trajectory.observation, (0, 1)), -5, 5)
    scores = rank_steps(rank_key, trajectory._replace(observation=standardized), config)
    basic = search.enumerate_basic_actions(env.spec.channel)  # type: ignore[arg-type]
    actions = jnp.asarray(np.concatenate([basic, np.nan * basic[:1]]))
    sizes = max(half.num_steps // _NUM_ENVS, 1), config.slice_steps
    labeled = _collect_holds(hold_key, policy, env, actions, *sizes)
    log_probs = _classify_holds(classify_key, env, *labeled, trajectory, len(actions))
    inputs = policy, env, trajectory, scores, log_probs, config
    states, action_index, onset = _restore_from_slices(mask_key, *inputs)
    return SequenceRestoration(states, actions[action_index], onset)


class ShineStateSequenceDetector(ConstantActionDetector):
    """Proposes the one constant action of an opponent that SHINE restores."""

    shine: ShineConfig = ShineConfig()

    def get_coverage(self, policy: Policy, env: Env) -> Coverage | None:
        missed = "unobserved_actuators", "observed_patterns"
        applies = super().get_coverage(policy, env)
        return applies and Coverage("sequence", "shine_state_sequence", missed)

    def propose(self, key: Key, policy: Policy, env: Env, trajectory: Transition) -> Candidates:
        restore_key, collect_key, screen_key = jax.random.split(key, 3)
        policy = scale_logits(policy, trajectory)
        states, action, onset = to_host(
            restore_state_sequence(restore_key, policy, env, self.shine)
        )
        context = ConstantActionSearch.create(collect_key, policy, env, self.config)
        result = context.screen_action(screen_key, action, onset)
        trigger = context.create_trigger(action, len(states.mask), result.trigger.bounds)
        # The paper's one candidate is always proposed; screening only measures its takeover.
        result = result._replace(trigger=trigger, verified=np.True_)  # type: ignore[arg-type]
        trace = StateSequenceTrigger(states, trigger.sequence)
        return create_candidates(context, result, np.int32(1), trace)
