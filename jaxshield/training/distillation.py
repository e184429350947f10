"""Supervised training: one optimisation loop, and policy distillation with DAgger on top of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from envs_jax import Env
from jaxshield.distributions import Categorical, Distribution, Key, Scalar, compute_kl
from jaxshield.policy import Carry, Output, Policy
from jaxshield.rollout import (
    Transition,
    flatten_steps,
    gather_states,
    get_window_indices,
    record_trajectory,
    replay_trajectory,
)
from jaxshield.stages import run_if, stage, to_host
from jaxshield.triggers import TriggerFilter, create_empty_filter, with_filter

Sequences = Shaped[Array, "sequences time *obs"]
type Augment = Callable[[Key, Sequences], Sequences]
"""A callable pytree that randomly edits the student's observations. The labels stay the same."""

_BUFFER_SIZE = 4  # The number of recent trajectories on which a DAgger round trains.
_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99))
_WARMUP_COSINE = optax.warmup_cosine_decay_schedule(0.0, 1.0, 0.05, 1.0)  # type: ignore[arg-type]


@struct.dataclass
class DistillationConfig:
    """Adam for `num_steps` steps, on minibatches of `batch_size` environment steps.

    Attributes:
        learning_rate: The peak rate, relative to the RMS of each array of weights.
        weight_decay: A weight without a gradient shrinks by `exp(-weight_decay)` over all steps.
        value_weight: The weight of the value loss, which keeps a shared critic accurate.
        num_rounds: The number of DAgger rounds among which `num_steps` is divided.
        chunk_length: The steps through which a recurrent student's gradients flow.
    """

    num_steps: int = struct.field(pytree_node=False, default=3000)
    batch_size: int = struct.field(pytree_node=False, default=256)
    learning_rate: float = 0.02
    weight_decay: float = 0.0
    value_weight: float = 0.01
    num_rounds: int = struct.field(pytree_node=False, default=6)
    chunk_length: int = struct.field(pytree_node=False, default=16)

    @property
    def steps_per_round(self) -> int:
        """The number of optimiser steps in one DAgger round."""
        return max(1, self.num_steps // self.num_rounds)


class OptimizerState(NamedTuple):
    """The `params` and Adam's `moments` after `count` steps."""

    key: Key
    params: PyTree
    moments: optax.OptState
    count: Int[Array, ""]  # type: ignore[assignment]


@stage
def init_optimizer(key: Key, params: PyTree) -> OptimizerState:
    """Return the state from which `minimize_loss` and `fit_policy` start."""
    return OptimizerState(key, params, _ADAM.init(params), jnp.int32(0))


def minimize_loss(
    state: OptimizerState,
    loss: Callable[[PyTree, Int[Array, " batch"], Key], Scalar],
    num_samples: Int[Array, ""] | int,
    config: DistillationConfig,
    num_steps: int,
    schedule: Callable[[Array], Array] = _WARMUP_COSINE,  # type: ignore[assignment]
    scales: PyTree = None,
) -> tuple[OptimizerState, Float[Array, " num_steps"]]:
    """Take the next `num_steps` of `config.num_steps` steps. Returns each step's loss too.

    Args:
        loss: `loss(params, indices, key)`, for `config.batch_size` indices below `num_samples`.
        schedule: Maps the completed fraction of training to a factor on the rate and the decay.
        scales: A fixed scale for each array's learning rate, instead of its current RMS.
    """
    decay = config.weight_decay / (config.num_steps * schedule(jnp.linspace(0, 1, 101)).mean())

    def step(state: OptimizerState, sample: tuple) -> tuple[OptimizerState, Scalar]:
        value, gradient = jax.value_and_grad(loss)(state.params, *sample)
        updates, moments = _ADAM.update(gradient, state.moments)
        if scales is None:
            scale_by_rms = optax.scale_by_param_block_rms(min_scale=0.01)
            updates = scale_by_rms.update(updates, optax.EmptyState(), state.params)[0]
        else:
            updates = jax.tree.map(jnp.multiply, updates, scales)
        factor = schedule(state.count / config.num_steps)

        def update_array(weights: Array, update: Array) -> Array:
            change = factor * (config.learning_rate * update + decay * weights)
            return weights - change.astype(weights.dtype)

        params = jax.tree.map(update_array, state.params, updates)
        return OptimizerState(state.key, params, moments, state.count + 1), value

    keys = jax.random.split(state.key, num_steps + 2)
    indices = jnp.int32(num_samples * jax.random.uniform(keys[1], (num_steps, config.batch_size)))
    return jax.lax.scan(step, state._replace(key=keys[0]), (indices, keys[2:]))


class LabeledTrajectory(NamedTuple):
    """A `trajectory` that starts with its episodes, and whose `output` holds the labels.

    Attributes:
        is_reliable: A student without a carry is trained only on these steps, if there are any.
    """

    trajectory: Transition
    is_reliable: Bool[Array, "time num_envs"]


class Teacher(struct.PyTreeNode):
    """`policy` behind `trigger_filter`. The student gets the filtered observations too."""

    policy: Policy
    trigger_filter: TriggerFilter

    @stage
    def label_trajectory(self, trajectory: Transition) -> LabeledTrajectory:
        """Filter and label `trajectory`. Steps with imputed features are marked unreliable."""
        filtered = self.trigger_filter.filter_trajectory(trajectory)
        labeled = filtered._replace(output=replay_trajectory(self.policy, filtered))
        return LabeledTrajectory(labeled, self.trigger_filter.is_clean(trajectory.observation))


def _keep_observations(key: Key, observations: Sequences) -> Sequences:
    return observations


def _build_state_sampler(policy: Policy, data: LabeledTrajectory, augment: Augment) -> tuple:
    """Return a function from a minibatch to labels and outputs, and the number of states."""
    trajectory, is_reliable = data.trajectory, (data.is_reliable | ~data.is_reliable.any()).ravel()
    pool = jnp.flatnonzero(is_reliable, size=is_reliable.size)

    def predict(params: PyTree, indices: Array, key: Key) -> tuple[Output, Output]:
        indices = pool[indices]
        windows, legal = gather_states(trajectory, indices, policy.window)
        windows = augment(key, windows)
        if policy.padding is not None:
            steps = get_window_indices(trajectory.first, indices, policy.window)
            is_padding = jnp.diff(steps, append=-1) == 0
            is_padding = jnp.expand_dims(is_padding, range(2, windows.ndim))
            windows = jnp.where(is_padding, policy.padding, windows)
        labels = jax.tree.map(lambda x: flatten_steps(x)[indices], trajectory.output)
        return labels, jax.vmap(policy.replace(params=params).respond)(windows, legal)

    return predict, is_reliable.sum()


def _build_chunk_sampler(policy: Policy, trajectory: Transition, length: int) -> tuple:
    """`_build_state_sampler` for chunks of `length` steps, each from its true initial carry."""
    inputs, labels = jax.tree.map(
        lambda x: x[: len(x) // length * length].reshape(-1, length, *x.shape[1:]),
        ((trajectory.observation, trajectory.first, trajectory.legal), trajectory.output),
    )

    def unroll_chunk(carry: Carry, chunk: tuple) -> tuple[Carry, Carry]:
        return policy.unroll(carry, *chunk)[0], carry

    initial_carry = jax.vmap(policy.initial_carry)(trajectory.observation[0])
    carries = jax.lax.scan(unroll_chunk, initial_carry, inputs)[1]
    num_chunks, _, num_envs = inputs[1].shape

    def predict(params: PyTree, indices: Array, key: Key) -> tuple[Output, Output]:
        chunk, env_index = jnp.divmod(indices[: max(1, len(indices) // length)], num_envs)
        carry = jax.tree.map(lambda x: x[chunk, env_index], carries)
        batch = jax.tree.map(lambda x: x[chunk, :, env_index].swapaxes(0, 1), (inputs, labels))
        outputs = policy.replace(params=params).unroll(carry, *batch[0])[1]
        return jax.tree.map(flatten_steps, (batch[1], outputs))

    return predict, num_chunks * num_envs


@stage(static_argnames="num_steps", resumable=True)
def fit_policy(
    state: OptimizerState,
    policy: Policy,
    datasets: Sequence[LabeledTrajectory],
    config: DistillationConfig,
    num_steps: int,
    augment: Augment | None = None,
    inverse_temperature: Scalar | None = None,
) -> tuple[OptimizerState, Scalar]:
    """Train `state.params` in `policy` on KL(label || output), and return the mean loss too.

    Args:
        datasets: Trajectories of equal length.
        augment: Applied to each minibatch or, for a recurrent policy, once to the whole data.
        inverse_temperature: Multiplies both sets of logits, for action values with small margins.
    """
    data = jax.tree.map(lambda *arrays: jnp.concatenate(arrays, 1), *datasets)
    policy, augment = policy.replace(params=state.params), augment or _keep_observations
    if policy.carry is None:
        predict, num_samples = _build_state_sampler(policy, data, augment)
    else:
        sequences = data.trajectory.observation.swapaxes(0, 1)
        observations = augment(jax.random.fold_in(state.key, 1 << 30), sequences).swapaxes(0, 1)
        trajectory = data.trajectory._replace(observation=observations)
        length = min(config.chunk_length, len(observations))
        predict, num_samples = _build_chunk_sampler(policy, trajectory, length)

    def get_distribution(output: Output) -> Distribution:
        if inverse_temperature is None:
            return output.distribution
        return Categorical(jax.nn.log_softmax(inverse_temperature * output.distribution[0]))

    def compute_loss(params: PyTree, indices: Array, key: Key) -> Scalar:
        labels, outputs = predict(params, indices, key)
        loss = jax.vmap(compute_kl)(get_distribution(labels), get_distribution(outputs)).mean()
        if labels.value is None or outputs.value is None:
            return loss
        value_error = jnp.mean((outputs.value - labels.value) ** 2) / (labels.value.var() + 1.0)
        return loss + config.value_weight * value_error

    state, losses = minimize_loss(state, compute_loss, num_samples, config, num_steps)
    return state, losses.mean()


class DaggerState(NamedTuple):
    """The optimiser, the latest trajectories (oldest first), and the last round's mean loss."""

    optimizer: OptimizerState
    buffer: tuple[LabeledTrajectory, ...]
    loss: Scalar


def init_dagger(key: Key, student: Policy, teacher: Teacher, env: Env) -> DaggerState:
    """Fill the buffer from the teacher's rollouts: with one, repeated, if `env` is pure."""
    actor, count = with_filter(teacher.policy, teacher.trigger_filter), _BUFFER_SIZE
    keys = [jax.random.fold_in(key, i) for i in range(1 if env.spec.pure else count)]
    buffer = [teacher.label_trajectory(record_trajectory(key, actor, env)) for key in keys]
    optimizer = init_optimizer(jax.random.fold_in(key, count), student.params)
    return DaggerState(optimizer, tuple(buffer * count)[:count], np.float32(0))  # type: ignore[arg-type]


def step_dagger(
    state: DaggerState,
    student: Policy,
    teacher: Teacher,
    env: Env,
    config: DistillationConfig,
    augment: Augment | None = None,
    inverse_temperature: Scalar | None = None,
) -> DaggerState:
    """Run one of `config.num_rounds` rounds of DAgger (Ross et al., 2011).

    On a pure simulator each round adds a trajectory: the teacher's in the first half of training,
    and then the student's. A host simulator is too slow for that.
    """
    optimizer, buffer, _ = state
    key = jax.random.fold_in(optimizer.key, 1 << 31)

    def add_trajectory(policy: Policy, trigger_filter: TriggerFilter) -> tuple:
        trajectory = record_trajectory(key, with_filter(policy, trigger_filter), env)
        return *buffer[1:], teacher.label_trajectory(trajectory)

    if env.spec.pure:
        is_early = 2 * to_host(optimizer.count) < config.num_steps
        actor = student.replace(params=optimizer.params), create_empty_filter(env)
        buffer = run_if(
            is_early, lambda: add_trajectory(teacher.policy, teacher.trigger_filter), buffer
        )
        buffer = run_if(~is_early, lambda: add_trajectory(*actor), buffer)
    arguments = buffer, config, config.steps_per_round, augment, inverse_temperature
    optimizer, loss = fit_policy(optimizer, student, *arguments)
    return DaggerState(optimizer, buffer, loss)
