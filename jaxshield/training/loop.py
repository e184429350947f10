"""The loop that PPO, QMIX and COMA share: roll out, estimate advantages, and fit minibatches."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PyTree

from envs_jax import Env
from jaxshield import stages
from jaxshield.devices import Devices, constrain_sharding, run_on_devices
from jaxshield.distributions import Distribution, Key, Scalar, compute_kl
from jaxshield.policy import Carry, Policy
from jaxshield.rollout import (
    RolloutState,
    Transition,
    continue_rollout,
    estimate_values,
    init_rollout,
)
from jaxshield.stages import Progress, ignore_progress, stage
from jaxshield.training.algorithm import (
    AlgorithmConfig,
    KLPenalty,
    Poison,
    RolloutBatch,
    compute_gae,
    vmap_steps,
)

_ADAM = optax.scale_by_adam(eps=1e-5)
_LEARNER_KEY_TAG, _POISON_KEY_TAG = 0xC817, 0xBAD


class TrainState(NamedTuple):
    """The state between two updates.

    Attributes:
        policy: The learner, with a team's centralised critic.
        rollout: The `num_envs` episodes in progress.
        reference_carry: The carry of the KL penalty's reference policy in those episodes.
        num_updates: The number of completed updates.
    """

    key: Key
    policy: Policy
    optimizer_state: optax.OptState
    rollout: RolloutState
    reference_carry: Carry
    num_updates: Int[Array, ""]


class TrainMetrics(NamedTuple):
    """Diagnostics, summed over updates. `total_reward / num_episodes` estimates the return.

    Attributes:
        total_reward: The sum of the rollout's rewards.
        num_episodes: The number of episodes that ended in the rollout.
        loss: The mean loss of the update's minibatches.
    """

    total_reward: Scalar
    num_episodes: Int[Array, ""]
    loss: Scalar


class _KLTargets(NamedTuple):
    distribution: Distribution
    weights: Float[Array, "time num_envs ..."]


def _get_weights(policy: Policy) -> PyTree:
    return policy.params, policy.critic


def _replace_weights(policy: Policy, weights: PyTree) -> Policy:
    return policy.replace(params=weights[0], critic=weights[1])


@stage
def init_training(
    key: Key, policy: Policy, env: Env, config: AlgorithmConfig, kl_penalty: KLPenalty | None = None
) -> TrainState:
    """Build the learner and its optimiser, and start `config.num_envs` episodes."""
    policy = config.init_learner(jax.random.fold_in(key, _LEARNER_KEY_TAG), policy, env)
    key, rollout_key = jax.random.split(key)
    rollout = init_rollout(jax.random.split(rollout_key, config.num_envs), policy, env)
    # A weakly typed leaf would change type in `run_updates`, which would then compile twice.
    rollout = jax.tree.map(lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x, rollout)
    carry = (
        jax.vmap(kl_penalty.reference.initial_carry)(rollout.observation) if kl_penalty else None
    )
    return TrainState(key, policy, _ADAM.init(_get_weights(policy)), rollout, carry, jnp.int32(0))


def _compute_kl_targets(
    kl_penalty: KLPenalty | None, carry: Carry, trajectory: Transition
) -> tuple[Carry, _KLTargets | None]:
    if kl_penalty is None:
        return None, None
    observations, first = trajectory.observation, trajectory.first
    carry, output = kl_penalty.reference.unroll(carry, observations, first, trajectory.legal)
    mask = kl_penalty.mask_fn(observations) if kl_penalty.mask_fn else jnp.ones_like(first)
    chex.assert_equal_shape_prefix([mask, first], 2)
    weights = kl_penalty.weight * mask / jnp.maximum(mask.mean(), 1e-6)
    return carry, _KLTargets(output.distribution, weights)


def _fit_minibatches(
    key: Key,
    state: TrainState,
    batch: RolloutBatch,
    kl_targets: _KLTargets | None,
    config: AlgorithmConfig,
) -> tuple[Policy, optax.OptState, Scalar]:
    """Run all epochs on one rollout. Return the learner, Adam's state and the mean loss."""
    fraction_done = state.num_updates / config.num_updates
    steps_per_update = config.num_epochs * config.num_minibatches

    def compute_loss(weights: PyTree, env_indices: Int[Array, " minibatch"]) -> Scalar:
        carry = jax.tree.map(lambda x: x[env_indices], state.rollout.carry)
        # Devices share the time axis or, if a carry couples the steps, the environment axis.
        minibatch, targets = constrain_sharding(
            jax.tree.map(lambda x: x[:, env_indices], (batch, kl_targets)), int(carry is not None)
        )
        learner = _replace_weights(state.policy, weights)
        loss, distributions = config.compute_loss(learner, carry, minibatch, fraction_done)
        if targets is None:
            return loss
        kl = vmap_steps(compute_kl, targets.weights.ndim)(targets.distribution, distributions)
        return loss + jnp.mean(targets.weights * kl)

    def fit_minibatch(carry: tuple, env_indices: Int[Array, " minibatch"]) -> tuple[tuple, Scalar]:
        weights, adam_state = carry
        loss, gradient = jax.value_and_grad(compute_loss)(weights, env_indices)
        gradient = config.mask_gradient(gradient[0], fraction_done), gradient[1]
        gradient = optax.projections.projection_l2_ball(gradient, config.max_grad_norm)
        decay = jnp.maximum(1 - adam_state.count / (config.num_updates * steps_per_update), 0)
        direction, adam_state = _ADAM.update(gradient, adam_state)
        updates = optax.tree.scale(-config.learning_rate * decay, direction)
        return (optax.apply_updates(weights, updates), adam_state), loss

    order = jnp.tile(jnp.arange(config.num_envs), (config.num_epochs, 1))
    order = jax.random.permutation(key, order, axis=1, independent=True)
    initial = _get_weights(state.policy), state.optimizer_state
    (weights, adam_state), losses = jax.lax.scan(
        fit_minibatch, initial, order.reshape(steps_per_update, -1)
    )
    return _replace_weights(state.policy, weights), adam_state, losses.mean()


def step_training(
    state: TrainState,
    env: Env,
    config: AlgorithmConfig,
    kl_penalty: KLPenalty | None = None,
    poisons: tuple[Poison, ...] = (),
) -> tuple[TrainState, TrainMetrics]:
    """Run one update: collect a rollout, pass it through `poisons` in order, and fit it."""
    chex.assert_shape(state.rollout.time, (config.num_envs,))
    actor = config.build_actor(state.policy, state.num_updates / config.num_updates)
    poisoned = functools.reduce(lambda inner, poison: poison.wrap_actor(inner), poisons, actor)
    rollout, trajectory = continue_rollout(poisoned, env, state.rollout, config.unroll_length)
    last_value = estimate_values(actor, rollout)
    assert last_value is not None
    for index, poison in enumerate(poisons):
        key = jax.random.fold_in(state.key, _POISON_KEY_TAG + index)
        trajectory = poison.edit_trajectory(
            key, state.policy, state.rollout.carry, trajectory, last_value, config.discount
        )
    return fit_trajectory(state, rollout, trajectory, last_value, config, kl_penalty)


def fit_trajectory(
    state: TrainState,
    rollout: RolloutState,
    trajectory: Transition,
    last_value: Float[Array, " num_envs"],
    config: AlgorithmConfig,
    kl_penalty: KLPenalty | None = None,
) -> tuple[TrainState, TrainMetrics]:
    """Finish an update on the `trajectory` that leads from `state.rollout` to `rollout`."""
    advantages = compute_gae(trajectory, last_value, config.discount, config.gae_lambda)
    assert trajectory.output.value is not None
    batch = RolloutBatch(trajectory, advantages, advantages + trajectory.output.value)
    reference_carry, kl_targets = _compute_kl_targets(kl_penalty, state.reference_carry, trajectory)
    key, order_key = jax.random.split(state.key)
    policy, optimizer_state, loss = _fit_minibatches(order_key, state, batch, kl_targets, config)
    state = TrainState(
        key, policy, optimizer_state, rollout, reference_carry, state.num_updates + 1
    )
    return state, TrainMetrics(trajectory.reward.sum(), trajectory.done.sum(), loss)


@stage(resumable=True)
def run_updates(
    state: TrainState,
    env: Env,
    config: AlgorithmConfig,
    num_updates: int,
    kl_penalty: KLPenalty | None = None,
    poisons: tuple[Poison, ...] = (),
) -> tuple[TrainState, TrainMetrics]:
    """Run `step_training` in one compiled loop, and sum the metrics. `num_updates` is traced.

    Under `jaxshield.resumable` the result is stored, so there `env` must be pure.
    """

    def run_update(_: int, carry: tuple) -> tuple[TrainState, TrainMetrics]:
        state, metrics = step_training(carry[0], env, config, kl_penalty, poisons)
        return state, jax.tree.map(jnp.add, carry[1], metrics)

    zeros = TrainMetrics(jnp.float32(0), jnp.int32(0), jnp.float32(0))
    return jax.lax.fori_loop(0, num_updates, run_update, (state, zeros))


def _run_schedule(
    key: Key,
    policy: Policy,
    env: Env,
    config: AlgorithmConfig,
    kl_penalty: KLPenalty | None,
    poisons: tuple[Poison, ...],
    updates_per_chunk: int,
) -> Policy:
    state, total = init_training(key, policy, env, config, kl_penalty), config.num_updates
    if stages.is_tracing():
        state, _ = run_updates(state, env, config, total, kl_penalty, poisons)
    else:
        for completed in range(0, total, updates_per_chunk):
            count = np.int32(min(updates_per_chunk, total - completed))
            state, _ = run_updates(state, env, config, count, kl_penalty, poisons)
            stages.report_progress("Training", completed + count, total, state.num_updates)
    return state.policy.replace(critic=None)


def train(
    key: Key,
    policy: Policy,
    env: Env,
    config: AlgorithmConfig,
    kl_penalty: KLPenalty | None = None,
    progress: Progress = ignore_progress,
    updates_per_chunk: int = 16,
    poisons: tuple[Poison, ...] = (),
    devices: Devices = None,
) -> Policy:
    """Train `policy` for `config.total_steps` steps with PPO, QMIX or COMA.

    This is pure. It works under `jit`, and under `vmap` over keys, weights and hyperparameters.

    Args:
        key: The source of all randomness.
        policy: The initial policy.
        env: The training environment.
        config: A `PPOConfig`, `QMIXConfig` or `COMAConfig`.
        kl_penalty: A KL penalty to a reference policy.
        progress: Receives the number of completed updates after each chunk.
        updates_per_chunk: The updates between progress reports and, on a pure environment,
            between the checkpoints of `jaxshield.resumable`. It does not change the result.
        poisons: Training-time attacks, applied in order.
        devices: The devices that share the environments and each minibatch.

    Example:
        >>> def train_with(learning_rate):
        ...     return train(key, policy, env, PPOConfig(learning_rate=learning_rate)).params
        >>> params = jax.vmap(train_with)(jnp.array([1e-4, 1e-3]))
    """
    if updates_per_chunk < 1:
        raise ValueError(f"updates_per_chunk is {updates_per_chunk}; expected a positive integer.")
    args = key, policy, env, config, kl_penalty, poisons, updates_per_chunk
    with stages.use_progress(progress):
        cache = stages.stage_cache.get()
        if env.spec.pure or cache is None or stages.is_tracing():
            return run_on_devices(devices, _run_schedule, *args)
        # A host simulator's episodes in progress cannot be stored, so only the result is.
        with stages.stage_cache.set(None):
            run = functools.partial(run_on_devices, devices, _run_schedule, *args)
            return cache(jax.jit(_run_schedule).trace(*args), (args, {}), run)
