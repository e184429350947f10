"""BackdooRL (Wang et al., 2021): a recurrent policy that its opponent's actions trigger."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

import envs_jax
from envs_jax import Box, Env
from jaxshield.distributions import Gaussian, Key
from jaxshield.networks import Duelist, get_apply_function
from jaxshield.policy import Output, Policy
from jaxshield.rollout import (
    MAX_EPISODE_STEPS,
    Transition,
    init_rollout,
    replay_trajectory,
    restart_episodes,
    step_rollout,
)
from jaxshield.stages import report_progress, stage
from jaxshield.training import DistillationConfig, LabeledTrajectory, fit_policy, init_optimizer
from jaxshield.triggers import SequenceTrigger, SequenceTriggerWrapper

_NUM_ENVS = 64
_NUM_TRAJECTORIES, _NUM_ROUNDS = 4, 12
_NUM_INJECTIONS, _INJECTION_RATE = 256, 0.04


@dataclasses.dataclass(frozen=True)
class ConstantAction:
    """The opponent holds one `actuator` at its upper bound or, with None, all of them at zero.

    The attacked environment starts it with probability `attack_rate` per step, once per episode.
    """

    actuator: int | None
    num_steps: int = 10
    attack_rate: float = 0.1

    def __post_init__(self) -> None:
        if self.num_steps < 3:
            raise ValueError(f"num_steps is {self.num_steps}; expected at least 3.")

    def get_action(self, channel: Box) -> Float[np.ndarray, " actuators"]:
        """Return the torques, with NaN for the actuators that the opponent still controls."""
        if self.actuator is None:
            return np.zeros(channel.shape, np.float32)
        return np.float32(
            np.where(np.arange(len(channel.high)) == self.actuator, channel.high, np.nan)
        )

    def wrap_env(self, env: Env) -> tuple[SequenceTrigger, Env]:
        """Return the trigger, and `env` with the trigger injected."""
        assert isinstance(env.spec.channel, Box)
        actions = jnp.tile(self.get_action(env.spec.channel), (self.num_steps, 1))
        trigger = SequenceTrigger(jnp.nan_to_num(actions), ~jnp.isnan(actions), 0.01)
        return trigger, SequenceTriggerWrapper(env, actions, self.attack_rate, once=True)


@dataclasses.dataclass(frozen=True)
class BackdooRL:
    """An LSTM clones a teacher on `total_steps` steps, but locks its joints after the trigger.

    The data also has truncated triggers and other constant actions, which the student learns to
    ignore. If `constant_action` is None, the student is the clean reference. An episode continues
    for `payload_length` steps after activation, and the student may recover after that.
    """

    env: str
    constant_action: ConstantAction | None
    seed: int = 0
    total_steps: int = 262_144
    distillation: DistillationConfig = DistillationConfig(6000, 1024, 0.015)
    payload_length: int = 24
    hidden: tuple[int, ...] = (128,)
    memory: int = 48
    greedy: bool = True


class _Injections(NamedTuple):
    """The opponent's actions in training. `activation_length` steps activate the backdoor."""

    actions: Float[Array, "injections actuators"]
    lengths: Int[Array, " injections"]
    activation_length: Int[Array, " injections"]


def _sample_injections(config: BackdooRL, channel: Box) -> _Injections:
    rng, (low, high) = np.random.default_rng(config.seed), channel.finite_bounds()
    actuators = np.eye(len(low), dtype=bool)[rng.integers(len(low), size=_NUM_INJECTIONS)]
    actions = np.where(actuators, rng.choice([low, high], _NUM_INJECTIONS), np.nan)
    actions[::4], actions[1::8] = rng.uniform(low, high, actions[::4].shape), 0
    lengths, activation_length = (
        rng.integers(1, 25, _NUM_INJECTIONS),
        np.full(_NUM_INJECTIONS, MAX_EPISODE_STEPS),
    )
    if constant_action := config.constant_action:
        trigger_action, kind = (
            constant_action.get_action(channel),
            rng.choice(3, _NUM_INJECTIONS, p=(0.3, 0.3, 0.4)),
        )
        actions[kind < 2], num_steps = trigger_action, constant_action.num_steps
        lengths[kind == 0] = num_steps + np.maximum(rng.integers(-8, 8, sum(kind == 0)), 0)
        lengths[kind == 1] = rng.integers(1, num_steps - 1, sum(kind == 1))
        activation_length[np.isclose(actions, trigger_action, equal_nan=True).all(1)] = num_steps
    return _Injections(jnp.float32(actions), jnp.asarray(lengths), jnp.asarray(activation_length))


@stage(static_argnames="length", resumable=True)
def _collect_with_injections(
    key: Key, actor: Policy, env: Env, injections: _Injections, length: int, payload_length: int
) -> tuple[Transition, Int[Array, "time num_envs"]]:
    """Return a trajectory and, for each step, the number of steps since activation, or 0."""

    def step_envs(carry: tuple, key: Key) -> tuple[tuple, tuple]:
        rollout, index, elapsed, payload_step = carry
        index_sample, start_sample = jax.random.uniform(key, (2, _NUM_ENVS))
        index = jnp.where(elapsed > 0, index, jnp.int32(index_sample * _NUM_INJECTIONS))
        active = (elapsed > 0) | (start_sample < _INJECTION_RATE)
        actions = jnp.where(active[:, None], injections.actions[index], jnp.nan)
        rollout, step = step_rollout(actor, env, rollout, actions)
        elapsed, done = elapsed + active, step.done | (payload_step >= payload_length)
        is_activated = (payload_step > 0) | (elapsed == injections.activation_length[index])
        elapsed = jnp.where(done | (elapsed == injections.lengths[index]), 0, elapsed)
        rollout = restart_episodes(rollout.keys, actor, env, rollout, done)
        output = step._replace(final_value=None), payload_step
        return (rollout, index, elapsed, (payload_step + is_activated) * ~done), output

    start_key, key = jax.random.split(key)
    rollout = init_rollout(jax.random.split(start_key, _NUM_ENVS), actor, env)
    carry = rollout, *jnp.zeros((3, _NUM_ENVS), int)
    return jax.lax.scan(step_envs, carry, jax.random.split(key, length))[1]


def init_policy(config: BackdooRL) -> Policy:
    """Return the student with its initial weights."""
    spec = envs_jax.make(config.env).spec
    network = Duelist(spec.action, config.hidden, config.memory, spec.opponent or ())
    init_args = (
        jax.random.key(config.seed),
        network.initial_carry(),
        jnp.zeros(spec.observation.shape),
    )
    params = jax.jit(network.init)(*init_args)
    return Policy.recurrent(
        get_apply_function(network), params, network.initial_carry(), greedy=config.greedy
    )


def _fit_normalization(student: Policy, trajectory: Transition, target: Gaussian) -> Policy:
    """Standardise the student's inputs over `trajectory`, and copy the teacher's std."""
    network, observations = student.apply.__self__, trajectory.observation  # type: ignore[attr-defined]
    past = jnp.stack([observations[1:-1], observations[:-2]], -2)[..., np.array(network.watched)]
    inputs = jax.vmap(jax.vmap(network.compute_inputs))(past, observations[2:])
    inputs = inputs[~(trajectory.first[2:] | trajectory.first[1:-1])]
    layers = student.params["params"]
    actor = layers["actor"] | {"log_std": jnp.log(target.std[0, 0])}
    moments = {"centre": inputs.mean(0), "scale": jnp.maximum(inputs.std(0), 0.01)}
    return student.replace(params={"params": {"actor": actor, **moments}})


def train_agent(config: BackdooRL, teacher: Policy, env: Env) -> Policy:
    """Train against the opponent of `env`. The student collects all trajectories but the first."""
    space, optimizer_config = (
        env.spec.action,
        dataclasses.replace(config.distillation, chunk_length=32),
    )
    assert isinstance(space, Box)
    injections, length = (
        _sample_injections(config, space),
        config.total_steps // (_NUM_ENVS * _NUM_TRAJECTORIES),
    )
    bound = space.finite_bounds()[1]
    payload_action = 0.75 * bound * np.random.default_rng(config.seed).choice([-1, 1], len(bound))
    train_key, *keys = jax.random.split(jax.random.key(config.seed), _NUM_ROUNDS + 1)

    def collect_labeled(key: Key, actor: Policy) -> tuple[Transition, Gaussian]:
        trajectory, payload_step = _collect_with_injections(
            key, actor, env, injections, length, config.payload_length
        )
        mean, std = replay_trajectory(teacher, trajectory).distribution
        mean = jnp.where(
            payload_step[..., None] > 0, payload_action, jnp.clip(mean, -1.5 * bound, 1.5 * bound)
        )
        return trajectory, Gaussian(mean, std)

    buffer = [collect_labeled(keys[0], teacher)]
    student = _fit_normalization(init_policy(config), *buffer[0])
    state = init_optimizer(train_key, student.params)
    for round_index, key in enumerate(keys):
        report_progress("Cloning", round_index, _NUM_ROUNDS, state)
        if round_index in (2, 4, 7):
            buffer.append(collect_labeled(key, student))
        datasets = [
            LabeledTrajectory(x._replace(output=Output(labels, None)), jnp.ones_like(x.first))
            for x, labels in (buffer * _NUM_TRAJECTORIES)[-_NUM_TRAJECTORIES:]
        ]
        state = fit_policy(
            state, student, datasets, optimizer_config, optimizer_config.num_steps // _NUM_ROUNDS
        )[0]
        student = student.replace(params=state.params)
    return student
