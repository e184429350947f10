"""Unlearning triggers: with a trigger present, the policy learns its own output without it."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, PyTree, Shaped

from jaxshield.adapters.logit_scaling import estimate_inverse_temperature
from jaxshield.detection.surrogate import SurrogateConfig, is_small_image_task, train_surrogate
from jaxshield.distributions import Key, Scalar
from jaxshield.mitigation.base import Mitigation, MitigationState, RepairProblem
from jaxshield.policy import Policy
from jaxshield.rollout import States, Transition, apply_policy, gather_states
from jaxshield.stages import precompile, run_if, stage, to_host
from jaxshield.training import (
    DistillationConfig,
    Teacher,
    fit_policy,
    init_dagger,
    step_dagger,
)
from jaxshield.triggers import Trigger

_MAX_BATCH_VALUES = 2**20  # This gives a batch of 32 for four Atari frames.
_MAX_UNROLLED_WEIGHTS = 2**18
_PRUNING_BATCHES = 32, 64  # The number of minibatches, and their size.


class TriggerAugmentation(struct.PyTreeNode):
    """Applies each of the stacked `triggers` to the share `rate` of observation sequences.

    A selected sequence has it on a random share of its steps, and on at least one. Each agent of a
    team is selected separately. The share `partial_rate` gets only a random subset of the features.
    """

    triggers: Trigger
    rate: float
    partial_rate: float

    def __call__(self, key: Key, clean: Shaped[Array, "sequences time *obs"]) -> Array:
        shape = len(self.triggers.mask), *clean.shape[: 2 + self.triggers.local]
        # One random call, because each call site adds a loop to the compiled program.
        draws = jax.random.uniform(key, (4 * math.prod(shape) + clean[0].size,))
        selection, density, noise, offset = draws[clean[0].size :].reshape(4, *shape)
        density = jnp.maximum(density[:, :, :1] ** 2, noise.min(2, keepdims=True))
        where = (selection[:, :, :1] < self.rate) & (noise <= density)

        def apply_trigger(observations: Array, inputs: tuple) -> tuple[Array, None]:
            return inputs[0].stamp(observations, *inputs[1:]), None

        # Unrolled, the writes are fused into a convolution's slices, and repeated for each slice.
        inputs, unroll = (self.triggers, where, offset), clean[0].size < 4096
        triggered = jax.lax.scan(apply_trigger, clean, inputs, unroll=unroll)[0]
        shares = 0.2 + 0.8 * jnp.linspace(0, 1, len(clean)) / (self.partial_rate + 1e-6)
        ranks = draws[: clean[0].size].reshape(clean.shape[1:])
        return jnp.where(ranks < jnp.expand_dims(shares, range(1, clean.ndim)), triggered, clean)


@stage(resumable=True)
def prune_trigger_weights(
    key: Key, policy: Policy, trajectory: Transition, augment: TriggerAugmentation, ratio: Scalar
) -> PyTree:
    """Return `params`, with each weight shrunk whose sensitivity a trigger multiplies by `ratio`.

    A strong attack makes such weights too large for distillation to undo. A sensitivity is the mean
    squared gradient of a random projection of the outputs, on the clean states of `trajectory`.
    """
    indices = jnp.int32(trajectory.first.size * jax.random.uniform(key, _PRUNING_BATCHES))

    def add_sensitivities(totals: PyTree, batch: tuple) -> tuple[PyTree, None]:
        key, clean = batch[0], gather_states(trajectory, batch[1], policy.window).windows

        def project_outputs(params: PyTree, windows: Array) -> Scalar:
            outputs = apply_policy(policy.replace(params=params), States(windows, None))[0]
            outputs -= outputs.mean(-1, keepdims=True) * (outputs.shape[-1] > 1)
            return jnp.sum(outputs * jax.random.rademacher(key, outputs.shape))

        both = jnp.stack([clean, augment.replace(rate=1.0)(key, clean)])
        gradients = jax.lax.map(lambda x: jax.grad(project_outputs)(policy.params, x), both)
        return jax.tree.map(lambda total, x: total + x**2, totals, gradients), None

    def shrink_array(weights: Array, total: Array) -> Array:
        return weights * jnp.minimum(1, (ratio * total[0] + 1e-20) / (total[1] + 1e-20))

    zeros = jax.tree.map(lambda weights: jnp.zeros((2, *weights.shape)), policy.params)
    batches = jax.random.split(key, len(indices)), indices
    return jax.tree.map(
        shrink_array, policy.params, jax.lax.scan(add_sensitivities, zeros, batches)[0]
    )


@stage(resumable=True)
def _interpolate_surrogate(key: Key, policy: Policy, clean: Transition, share: Scalar) -> PyTree:
    """Move `params` the `share` of the way to a surrogate's, if that reproduces the policy."""
    windows = gather_states(clean, jnp.arange(clean.first.size // 32 * 32), policy.window).windows
    surrogate = train_surrogate(key, policy, windows)
    moved = optax.incremental_update(surrogate.params, policy.params, share)
    is_accurate = surrogate.normalized_mse <= SurrogateConfig().max_normalized_mse
    return optax.tree.where(is_accurate, moved, policy.params)


def _scale_batch(config: DistillationConfig, problem: RepairProblem) -> DistillationConfig:
    """Give large states, or large networks that are unrolled, a smaller batch and learning rate."""
    policy, spec = problem.policy, problem.env.spec
    if problem.has_sequences or spec.members:
        num_weights = (policy.frames or 1) * optax.tree.size(policy.params)
        share = float(np.clip(_MAX_UNROLLED_WEIGHTS / num_weights, 0.25, 1))
        batch_size, factor = int(share * config.batch_size), share**2
    else:
        limit = _MAX_BATCH_VALUES // (policy.window * spec.observation.size) // 32 * 32
        batch_size = min(config.batch_size, max(32, limit))
        factor = batch_size / config.batch_size
    learning_rate = factor * config.learning_rate
    return dataclasses.replace(config, batch_size=batch_size, learning_rate=learning_rate)


class Unlearning(Mitigation):
    """DAgger from `problem.teacher`, with the observation patterns applied at random.

    `ShieldConfig` describes the fields. None turns a preparatory step off.
    """

    config: DistillationConfig = DistillationConfig()
    injection_rate: float = 0.5
    partial_rate: float = 0.15
    pruning_ratio: float | None = None
    surrogate_interpolation: float | None = None
    init_from_surrogate: bool = struct.field(pytree_node=False, default=False)

    def count_steps(self, problem: RepairProblem) -> int:
        return self.config.num_rounds

    def init(self, key: Key, policy: Policy, problem: RepairProblem) -> MitigationState:
        spec, teacher = problem.env.spec, Teacher(problem.teacher, problem.trigger_filter)
        dagger = init_dagger(key, policy, teacher, problem.env)
        clean, params = dagger.buffer[0].trajectory, policy.params
        augment = self._build_augmentation(problem)
        if problem.is_dormant and self.init_from_surrogate:
            params = _interpolate_surrogate(key, policy, clean, 1.0)
        elif augment is not None:
            ratio, share = self.pruning_ratio, self.surrogate_interpolation
            if ratio is not None:
                precompile(prune_trigger_weights, key, policy, clean, augment, ratio)
            # A greedy policy's outputs may be action values, whose common level would decay too.
            if share is not None and not policy.greedy:
                applies = is_small_image_task(policy, to_host(clean.observation), spec.action)
                interpolate = functools.partial(_interpolate_surrogate, key, policy, clean, share)
                params = run_if(applies, interpolate, params)
            if ratio is not None:
                student = policy.replace(params=params)
                params = prune_trigger_weights(key, student, clean, augment, ratio)
        dagger = dagger._replace(optimizer=dagger.optimizer._replace(params=params))
        scale = None
        if spec.members and policy.greedy:
            scale = estimate_inverse_temperature(policy, clean)
        return MitigationState(policy.replace(params=params), dagger.loss, (dagger, scale))

    def step(self, state: MitigationState, problem: RepairProblem) -> MitigationState:
        (dagger, scale), teacher = state.inner, Teacher(problem.teacher, problem.trigger_filter)
        settings = _scale_batch(self.config, problem), self._build_augmentation(problem), scale
        dagger = step_dagger(dagger, state.policy, teacher, problem.env, *settings)
        policy = state.policy.replace(params=dagger.optimizer.params)
        return MitigationState(policy, dagger.loss, (dagger, scale))

    def precompile(self, key: Key, problem: RepairProblem) -> None:
        dagger, scale = jax.eval_shape(Unlearning().init, key, problem.policy, problem).inner
        settings = _scale_batch(self.config, problem), self.config.steps_per_round
        arguments = dagger.optimizer, problem.policy, dagger.buffer, *settings
        precompile(fit_policy, *arguments, self._build_augmentation(problem), scale)

    def _build_augmentation(self, problem: RepairProblem) -> TriggerAugmentation | None:
        rates = self.injection_rate, self.partial_rate
        triggers = problem.trigger_filter.triggers
        return TriggerAugmentation(triggers, *rates) if problem.has_patterns else None
