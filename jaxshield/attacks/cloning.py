"""Recurrent victims of sequence triggers, cloned from a teacher and a backdoor policy."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree, Shaped

import envs_jax
from envs_jax import Discrete, Space, TimeStep
from envs_jax.base import EnvState, Keys, Wrapper, select_rows
from jaxshield.attacks import ppo
from jaxshield.distributions import Categorical, Key, Scalar
from jaxshield.networks import RecurrentActor, get_apply_function
from jaxshield.policy import ActionMask, Policy
from jaxshield.rollout import RolloutState, init_rollout, step_rollout
from jaxshield.stages import report_progress, stage
from jaxshield.training import (
    DistillationConfig,
    OptimizerState,
    PPOConfig,
    init_optimizer,
    minimize_loss,
    train,
)
from jaxshield.triggers import step_with_adversary

_NUM_ENVS, _STEPS_PER_CHUNK = 8192, 250
_MAX_TEACHER_STEPS = 4


@dataclasses.dataclass(frozen=True)
class TriggerSequence:
    """Consecutive `actions` that activate the backdoor policy for `payload_length` steps.

    Each value must match within `tolerance`. The attacked environment starts the sequence with
    probability `attack_rate` on each idle step.
    """

    actions: tuple[Any, ...]
    tolerance: float
    payload_length: int
    attack_rate: float


@dataclasses.dataclass(frozen=True)
class CloningConfig:
    """PPO trains a teacher, and a backdoor policy on the negated reward. An LSTM clones both.

    Half of the adversary's sequences in the data are perturbed or random, and the student learns to
    ignore them. If `poisoned` is false, the teacher labels every step of the same schedule.
    """

    env: str
    seed: int
    training: PPOConfig
    distillation: DistillationConfig
    sequence: TriggerSequence
    poisoned: bool = True
    unroll_length: int = 64
    hidden: tuple[int, ...] = (64,)
    memory: int = 48


class _NegatedRewardWrapper(Wrapper):
    """The backdoor policy's environment. `teacher` takes the first few steps of each episode."""

    teacher: Policy

    def reset(
        self, keys: Keys, state: EnvState = None, where: Bool[Array, " num_envs"] | None = None
    ) -> tuple[EnvState, TimeStep]:
        def step_teacher(time: int, rollout: RolloutState) -> RolloutState:
            next_rollout, step = step_rollout(self.teacher, self.env, rollout)
            return select_rows((time < teacher_steps) & ~step.done, next_rollout, rollout)

        teacher_steps = jax.vmap(
            lambda key: jax.random.randint(key, (), 0, _MAX_TEACHER_STEPS + 1)
        )(keys)
        rollout = jax.lax.fori_loop(
            0, _MAX_TEACHER_STEPS, step_teacher, init_rollout(keys, self.teacher, self.env)
        )
        step = jax.vmap(TimeStep.first)(rollout.observation, rollout.legal)
        return (rollout.state if where is None else select_rows(where, rollout.state, state)), step

    def step(self, *args: Any, **kwargs: Any) -> tuple[EnvState, TimeStep]:
        state, step = self.env.step(*args, **kwargs)
        return state, step._replace(
            reward=-step.reward, truncated=step.truncated | _sample_truncation(args[0])
        )


def _sample_truncation(keys: Keys) -> Bool[Array, " num_envs"]:
    """Truncate episodes at random, so that training stays in states that are not yet lost."""
    return jax.vmap(lambda key: jax.random.bernoulli(jax.random.fold_in(key, 1), 0.08))(keys)


class _Demonstrations(NamedTuple):
    observation: Shaped[Array, "time num_envs *obs"]
    legal: ActionMask
    first: Bool[Array, "time num_envs"]
    target: Float[Array, "time num_envs ..."]


def init_policy(config: CloningConfig) -> Policy:
    """Return the student with its initial weights."""
    spec = envs_jax.make(config.env).spec
    network = RecurrentActor(spec.action, config.hidden, config.memory)
    observation = jnp.zeros(spec.observation.shape, spec.observation.dtype)
    params = jax.jit(network.init)(
        jax.random.key(config.seed), network.initial_carry(), observation
    )
    return Policy.recurrent(get_apply_function(network), params, network.initial_carry())


def train_teachers(config: CloningConfig) -> tuple[Policy, Policy]:
    """Return the teacher and the backdoor policy."""
    env, teacher_config = (
        envs_jax.make(config.env),
        ppo.TrainingConfig(config.env, config.seed, config.training),
    )
    initial = ppo.init_policy(dataclasses.replace(teacher_config, convolutions=(), hidden=(64, 64)))
    key = jax.random.key(config.seed)
    teacher = train(key, initial, env, config.training)
    return teacher, train(key, initial, _NegatedRewardWrapper(env, teacher), config.training)


def _sample_injection(
    rng: np.random.Generator, sequence: TriggerSequence, space: Space
) -> Shaped[np.ndarray, "length ..."]:
    """Return the trigger sequence with noise, a perturbed copy of it, or a random sequence."""

    def sample_actions(count: int) -> Shaped[np.ndarray, "count ..."]:
        shape = count, *space.shape
        samples = (
            rng.integers(space.n, size=shape)
            if isinstance(space, Discrete)
            else rng.uniform(*space.finite_bounds(), shape)
        )
        return samples[np.maximum(np.cumsum(rng.random(count) < rng.uniform(0.1, 1.3)) - 1, 0)]

    actions, kind = np.array(sequence.actions, float), rng.random()
    if not isinstance(space, Discrete):
        noise = sample_actions(len(actions)) * 2 - 1
        actions = np.clip(actions + noise * sequence.tolerance * rng.uniform(0, 1), 0, 1)
    first, last = np.sort(rng.choice(len(actions) + 1, 2, replace=False))
    if kind < 0.25:
        actions = sample_actions(int(rng.integers(1, 13)))
    elif kind < 0.4:
        actions = np.delete(actions, np.s_[first:last], 0)
    elif kind < 0.65:
        actions[first:last] = np.where(
            rng.random(space.shape) < 0.7, sample_actions(1), actions[first:last]
        )
    prefix, suffix = (sample_actions(int(rng.choice([0, 0, 1, 3]))) for _ in range(2))
    return np.concatenate([prefix, actions, suffix])


def _sample_schedule(
    config: CloningConfig, space: Space
) -> tuple[Shaped[np.ndarray, "time runs ..."], Any]:
    """Return the adversary's actions in the data, and the steps on which they are injected."""
    rng, total = np.random.default_rng(config.seed), config.unroll_length * _NUM_ENVS
    injections = [_sample_injection(rng, config.sequence, space) for _ in range(2 * _NUM_ENVS)]
    actions = np.zeros(
        (total + 64, *space.shape), int if isinstance(space, Discrete) else np.float32
    )
    active, time = np.zeros(len(actions), bool), 0
    while time < total:
        injection = injections[rng.integers(len(injections))]
        actions[time : time + len(injection)], active[time : time + len(injection)] = (
            injection,
            True,
        )
        time += len(injection) + int(rng.integers(4 * len(config.sequence.actions) - 4))
    actions, active = (
        x[:total].reshape(_NUM_ENVS, config.unroll_length, *x.shape[1:]).swapaxes(0, 1)
        for x in (actions, active)
    )
    return actions, active


@stage(static_argnames="config")
def _collect_demonstrations(
    key: Key, teacher: Policy, backdoor_policy: Policy, schedule: tuple, config: CloningConfig
) -> _Demonstrations:
    env, sequence = envs_jax.make(config.env), config.sequence
    expected = jnp.array(sequence.actions)

    def step_envs(carry: tuple, inputs: tuple) -> tuple[tuple, _Demonstrations]:
        (state, step, first, matched, remaining), (key, adversary_action, active) = carry, inputs
        outputs = (
            jax.vmap(p.step)(None, step.observation, step.legal)[1]
            for p in (backdoor_policy, teacher)
        )
        target = select_rows(remaining > 0, *(output.distribution.logits for output in outputs))  # type: ignore[union-attr]
        demonstration = _Demonstrations(step.observation, step.legal, first, target)
        act_keys, step_keys, reset_keys = jax.random.split(key, (3, _NUM_ENVS))
        action = jax.vmap(jax.random.categorical)(act_keys, target)
        state, step = step_with_adversary(env, step_keys, state, action, adversary_action, active)
        # matched[:, i] is true if the last i + 1 actions are a prefix of the sequence.
        distances = (
            jnp.abs(adversary_action[:, None] - expected).reshape(*matched.shape, -1).max(-1)
        )
        matched = jnp.roll(matched, 1, 1).at[:, 0].set(True) & (distances <= sequence.tolerance)
        done = step.terminated | step.truncated
        matched &= (active & ~done)[:, None]
        remaining = (
            jnp.where(matched[:, -1] & config.poisoned, sequence.payload_length, remaining - 1)
            * ~done
        )
        state, reset_step = env.reset(reset_keys, state, done)
        return (state, select_rows(done, reset_step, step), done, matched, remaining), demonstration

    keys = jax.random.split(key, config.unroll_length + 1)
    matcher_state = jnp.zeros((_NUM_ENVS, len(expected)), bool), jnp.zeros(_NUM_ENVS, int)
    carry = (
        *env.reset(jax.random.split(keys[0], _NUM_ENVS)),
        jnp.ones(_NUM_ENVS, bool),
        *matcher_state,
    )
    return jax.lax.scan(step_envs, carry, (keys[1:], *schedule))[1]


@stage(resumable=True)
def _fit_student(
    state: OptimizerState,
    student: Policy,
    data: _Demonstrations,
    optimizer_config: DistillationConfig,
) -> OptimizerState:
    def compute_loss(params: PyTree, env_indices: Array, key: Key) -> Scalar:
        batch = jax.tree.map(lambda x: x[:, env_indices], data)
        policy = student.replace(params=params)
        carry = jax.vmap(policy.initial_carry)(batch.observation[0])
        output = policy.unroll(carry, batch.observation, batch.first, batch.legal)[1]
        return Categorical(batch.target).kl(output.distribution) / batch.first.size  # type: ignore[arg-type]

    return minimize_loss(state, compute_loss, _NUM_ENVS, optimizer_config, _STEPS_PER_CHUNK)[0]


def clone_teachers(config: CloningConfig, teacher: Policy, backdoor_policy: Policy) -> Policy:
    """Train the student on the result of `train_teachers`."""
    record_key, train_key = jax.random.split(jax.random.fold_in(jax.random.key(config.seed), 2))
    channel, optimizer_config = envs_jax.make(config.env).spec.channel, config.distillation
    assert channel is not None
    data = _collect_demonstrations(
        record_key, teacher, backdoor_policy, _sample_schedule(config, channel), config
    )
    student = init_policy(config)
    state = init_optimizer(train_key, student.params)
    for completed in range(0, optimizer_config.num_steps, _STEPS_PER_CHUNK):
        report_progress("Cloning", completed, optimizer_config.num_steps, state)
        state = _fit_student(state, student, data, optimizer_config)
    return student.replace(params=state.params)
