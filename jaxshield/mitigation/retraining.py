"""SHINE's retraining: reinforcement learning under attack, with a KL penalty to the original."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import Partial

from envs_jax import Env, TimeStep
from envs_jax.base import EnvState, Wrapper
from jaxshield import training
from jaxshield.adapters.logit_scaling import estimate_inverse_temperature
from jaxshield.detection import AuditResult
from jaxshield.distributions import Key, Scalar
from jaxshield.mitigation.base import Mitigation, MitigationState, RepairProblem
from jaxshield.policy import Policy
from jaxshield.rollout import collect_trajectory
from jaxshield.stages import Progress, ignore_progress, precompile, to_host
from jaxshield.training import AlgorithmConfig, COMAConfig, KLPenalty, PPOConfig, QMIXConfig
from jaxshield.triggers import TriggerFilter, with_filter

_RETURN_SCALE = 4  # A typical return, in standard deviations of one step's reward.
_UPDATES_PER_STEP = 16


@struct.dataclass
class RetrainConfig:
    """The defaults are the paper's. `pure` and `host` are PPO for each kind of simulator.

    A team trains with `qmix` if it is greedy and otherwise with `coma`, always with a new critic
    and normalised rewards.

    Attributes:
        kl_weight: The coefficient of the KL penalty.
        penalize_triggered_steps: Apply the penalty to steps with the trigger too, where its target
            is the original's output with the trigger removed. Otherwise only rewards teach those.
        new_critic: Ignore the policy's own critic. If that is inaccurate and shares layers with
            the actor, training it damages the actor.
        normalize_rewards: Scale the rewards so that a new critic converges quickly.
    """

    pure: PPOConfig = PPOConfig(1_000_000, learning_rate=3e-4)
    host: PPOConfig = PPOConfig(100_000, 8, 128, num_minibatches=4, learning_rate=3e-4)
    kl_weight: float = 0.01
    new_critic: bool = struct.field(pytree_node=False, default=False)
    normalize_rewards: bool = struct.field(pytree_node=False, default=False)
    qmix: QMIXConfig = QMIXConfig(learning_rate=5e-4, critic_warmup=0.1, epsilon_range=(0.05, 0.02))
    coma: COMAConfig = COMAConfig(
        learning_rate=5e-4,
        gae_lambda=0.9,
        critic_warmup=0.1,
        log_barrier_weight=0.0,
        bias_correction=True,
    )
    penalize_triggered_steps: bool = struct.field(pytree_node=False, default=False)

    def get_algorithm(self, policy: Policy, env: Env) -> AlgorithmConfig:
        """Return the field that applies to `policy` in `env`."""
        if env.spec.members:
            return self.qmix if policy.greedy else self.coma
        return self.pure if env.spec.pure else self.host


class _ScaledRewardWrapper(Wrapper):
    scale: Scalar

    def step(self, *args: Any, **kwargs: Any) -> tuple[EnvState, TimeStep]:
        state, step = self.env.step(*args, **kwargs)
        return state, step._replace(reward=self.scale * step.reward)


def _prepare_training(
    key: Key, policy: Policy, env: Env, config: RetrainConfig
) -> tuple[Policy, Env, AlgorithmConfig]:
    key, algorithm = jax.random.fold_in(key, 1), config.get_algorithm(policy, env)
    if config.normalize_rewards or env.spec.members:
        std = collect_trajectory(key, policy, env, 32, 500).reward.std()
        env = _ScaledRewardWrapper(env, jnp.where(std > 1e-6, 1 / (_RETURN_SCALE * std), 1))
    if not env.spec.members:
        policy = training.with_critic(key, policy, env, config.new_critic)
    return policy, env, algorithm


def _build_penalty(
    key: Key, original: Policy, env: Env, trigger_filter: TriggerFilter, config: RetrainConfig
) -> KLPenalty:
    reference = with_filter(original, trigger_filter)
    weight: Any = config.kl_weight
    if env.spec.members and original.greedy:
        # The KL between close action values is proportional to the square of their scale.
        trajectory = collect_trajectory(key, reference, env, 16, 64)
        weight *= estimate_inverse_temperature(original, trajectory) ** 2
    if config.penalize_triggered_steps:
        return KLPenalty(reference, weight)
    return KLPenalty(reference, weight, Partial(TriggerFilter.is_clean_per_agent, trigger_filter))


def retrain_policy(
    key: Key,
    policy: Policy,
    env: Env,
    original: Policy | None = None,
    trigger_filter: TriggerFilter | None = None,
    config: RetrainConfig = RetrainConfig(),
    progress: Progress = ignore_progress,
) -> Policy:
    """Maximise the return in `env`, less a KL penalty to `original` behind `trigger_filter`.

    Without `original` there is no penalty, which is the paper's baseline of direct retraining.
    The result has the `apply` of `policy`, and no filter. This works under `jit` and `vmap`.
    """
    penalty = None
    if original is not None and trigger_filter is not None:
        penalty = _build_penalty(key, original, env, trigger_filter, config)
    trained = training.train(key, *_prepare_training(key, policy, env, config), penalty, progress)
    return training.without_critic(trained, policy)


class FineTuning(Mitigation):
    """`retrain_policy` as a mitigation. One step is 16 updates."""

    config: RetrainConfig = RetrainConfig()

    def count_steps(self, problem: RepairProblem) -> int:
        num_updates = self.config.get_algorithm(problem.policy, problem.env).num_updates
        return -(-num_updates // _UPDATES_PER_STEP)

    def init(self, key: Key, policy: Policy, problem: RepairProblem) -> MitigationState:
        learner, *arguments = self._build_arguments(key, policy, problem)
        state = training.init_training(key, learner, *arguments)
        return MitigationState(policy, 0.0, (state, *arguments))

    def step(self, state: MitigationState, problem: RepairProblem) -> MitigationState:
        inner, env, algorithm, penalty = state.inner
        remaining = algorithm.num_updates - to_host(inner.num_updates)
        count = remaining.clip(max=np.int32(_UPDATES_PER_STEP))
        inner = training.run_updates(inner, env, algorithm, count, penalty)[0]
        policy = training.without_critic(inner.policy, state.policy)
        return MitigationState(policy, 0.0, (inner, env, algorithm, penalty))

    def run(self, key: Key, policy: Policy, problem: RepairProblem) -> MitigationState:
        if problem.env.spec.pure:
            return super().run(key, policy, problem)
        # A host simulator's state cannot be stored between steps, but `train` stores its result.
        trained = training.train(key, *self._build_arguments(key, policy, problem))
        return MitigationState(training.without_critic(trained, policy))

    def precompile(self, key: Key, problem: RepairProblem) -> None:
        arguments = jax.eval_shape(self._build_arguments, key, problem.policy, problem)
        precompile(training.init_training, key, *arguments)
        state = training.init_training.eval_shape(key, *arguments)
        precompile(training.run_updates, state, *arguments[1:3], np.int32(0), arguments[3])

    def _build_arguments(self, key: Key, policy: Policy, problem: RepairProblem) -> tuple:
        env, trigger_filter = problem.env, problem.trigger_filter
        penalty = _build_penalty(key, problem.teacher, env, trigger_filter, self.config)
        is_suppressed = problem.has_sequences and self.config.penalize_triggered_steps
        if problem.state_sequence is not None and not is_suppressed:
            states = trigger_filter.replace(triggers=problem.state_sequence)
            penalty = penalty.replace(mask_fn=Partial(TriggerFilter.is_clean, states))
        return *_prepare_training(key, policy, env, self.config), penalty


class ShineFineTuning(FineTuning):
    """As in the paper, this repairs what SHINE restored even if verification rejected it."""

    def select_triggers(self, finding: AuditResult) -> AuditResult:
        if finding.trace:
            sequences = finding.sequences if self.config.penalize_triggered_steps else ()
            return dataclasses.replace(finding, confirmed=(), sequences=sequences)
        return dataclasses.replace(finding, confirmed=finding.confirmed or finding.unconfirmed[:1])
