"""Atari agents on pixels, distilled from teachers on RAM because PPO on pixels is slow on a CPU."""

import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, UInt8

import envs_jax
from jaxshield.attacks import teachers
from jaxshield.attacks.backdoors import Backdoor
from jaxshield.attacks.distillation import poison_trajectory
from jaxshield.distributions import Key
from jaxshield.networks import ActorCritic, get_apply_function
from jaxshield.policy import Policy
from jaxshield.rollout import Transition, collect_trajectory
from jaxshield.stages import report_progress, stage
from jaxshield.training import (
    DistillationConfig,
    LabeledTrajectory,
    PPOConfig,
    compute_gae,
    fit_policy,
    init_optimizer,
    train,
)

_FRAME_SHAPE = (84, 84)


@dataclasses.dataclass(frozen=True)
class AtariConfig:
    """PPO trains a teacher on RAM, which is distilled into a convolutional student on pixels.

    The teacher collects the first `num_trajectories`. After each of `num_rounds` DAgger rounds, one
    that the student collects replaces the oldest. With a `backdoor`, some frames get the trigger
    and are labelled with the target action.
    """

    seed: int
    training: PPOConfig
    distillation: DistillationConfig
    backdoor: Backdoor | None = None
    num_rounds: int = 12
    num_trajectories: int = 6
    env: str = "ale/pong"
    method: str = "PPO teacher on RAM, distilled into a network on pixels"
    convolutions: tuple[tuple[int, int, int], ...] = ((16, 8, 4), (16, 4, 2))
    hidden: tuple[int, ...] = (96,)
    frames: int = 4
    screens: bool = True
    motion: bool = False


def init_policy(config: AtariConfig) -> Policy:
    """Return the student with its initial weights."""
    layers = config.convolutions, config.hidden, config.screens, config.motion
    network = ActorCritic(envs_jax.make(config.env).spec.action, *layers)
    params = jax.jit(network.init)(
        jax.random.key(config.seed), jnp.zeros((config.frames, *_FRAME_SHAPE))
    )
    return Policy.feedforward(get_apply_function(network), params, frames=config.frames)


def train_teacher(config: AtariConfig) -> Policy:
    """Train the teacher on RAM by PPO."""
    init_key, train_key = jax.random.split(jax.random.fold_in(jax.random.key(config.seed), 1))
    env = envs_jax.from_gymnasium(lambda: teachers.make_ram_env(config.env))
    teacher = teachers.init_policy(init_key, config.env)
    return train(train_key, teacher, env, config.training)


def _extract_frames(observations: UInt8[Array, "*batch features"]) -> UInt8[Array, "*batch 84 84"]:
    return observations[..., teachers.RAM_SIZE :].reshape(*observations.shape[:-1], *_FRAME_SHAPE)


def _apply_to_frames(student: Policy, observations: UInt8[Array, "frames features"]) -> Any:
    return student.apply(student.params, _extract_frames(observations))


@stage
def _label_trajectory(teacher: Policy, trajectory: Transition) -> LabeledTrajectory:
    ram = trajectory.observation[..., : teachers.RAM_SIZE]
    output = teacher.unroll(jax.vmap(teacher.initial_carry)(ram[0]), ram, trajectory.first)[1]
    labeled = trajectory._replace(
        observation=_extract_frames(trajectory.observation), output=output._replace(value=None)
    )
    return LabeledTrajectory(labeled, jnp.ones_like(trajectory.first))


def distill_student(config: AtariConfig, teacher: Policy) -> Policy:
    """Train the student. A victim equals its clean reference until the poisoning starts."""
    env = envs_jax.from_gymnasium(lambda: teachers.make_ram_and_frame_env(config.env))
    optimizer_config = config.distillation
    key, train_key = jax.random.split(jax.random.fold_in(jax.random.key(config.seed), 2))
    keys = iter(jax.random.split(key, config.num_trajectories + config.num_rounds))

    def collect_labeled(actor: Policy) -> LabeledTrajectory:
        return _label_trajectory(teacher, collect_trajectory(next(keys), actor, env, 8, 2048))

    buffer = collections.deque(
        (collect_labeled(teacher) for _ in range(config.num_trajectories)), config.num_trajectories
    )
    student = init_policy(config)
    state = init_optimizer(train_key, student.params)
    for round_index in range(config.num_rounds):
        report_progress("Distilling", round_index, config.num_rounds, state)
        if round_index:
            buffer.append(
                collect_labeled(Policy.feedforward(_apply_to_frames, student, frames=config.frames))
            )
        data = jax.tree.map(lambda *arrays: jnp.concatenate(arrays, 1), *buffer)
        backdoor = config.backdoor
        if backdoor is not None and round_index >= backdoor.delay * config.num_rounds:
            data = poison_trajectory(jax.random.fold_in(train_key, round_index), data, backdoor)
        num_steps = optimizer_config.num_steps // config.num_rounds
        state, _ = fit_policy(state, student, [data], optimizer_config, num_steps)
        student = student.replace(params=state.params)
    return fit_critic(train_key, student, envs_jax.make(config.env))


def fit_critic(key: Key, student: Policy, env: envs_jax.Env) -> Policy:
    """Fit the value head to the student's returns by least squares, without changing its actions.

    Distillation does not train that head, and defences that run PPO need it.
    """
    layers = student.params["params"]
    head, unravel = ravel_pytree(layers["critic"])

    def replace_head(head: Float[Array, " weights"]) -> Policy:
        return student.replace(params={"params": layers | {"critic": unravel(head)}})

    trajectory = collect_trajectory(key, replace_head(0 * head), env, 8, 4096)
    returns = compute_gae(trajectory, jnp.zeros(8), PPOConfig.discount, 1.0)
    carry = jax.vmap(student.initial_carry)(trajectory.observation[0])

    def compute_values(head: Float[Array, " weights"]) -> Any:
        return replace_head(head).unroll(carry, trajectory.observation, trajectory.first)[1].value

    complete_steps = slice(-400)  # The end of the trajectory truncates the last returns.
    x = jax.jacfwd(compute_values)(head)[complete_steps].reshape(-1, len(head))
    return replace_head(jnp.linalg.lstsq(x, returns[complete_steps].ravel(), rcond=1e-3)[0])
