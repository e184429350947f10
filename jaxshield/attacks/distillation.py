"""Adding a backdoor to a trained agent by distillation, which is faster than poisoned PPO."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from envs_jax import Env
from jaxshield.attacks.backdoors import Backdoor
from jaxshield.attacks.ppo import TrainingConfig
from jaxshield.distributions import Categorical, Key
from jaxshield.policy import Output, Policy
from jaxshield.rollout import collect_trajectory
from jaxshield.training import DistillationConfig, LabeledTrajectory, fit_policy, init_optimizer


@dataclasses.dataclass(frozen=True)
class DistillationAttack:
    """A `clean` agent is distilled on its own rollouts, with triggered steps labelled `target`.

    `clean` is a shipped agent's name or a config. `backdoor.attack` is ignored.
    """

    clean: str | TrainingConfig
    backdoor: Backdoor
    distillation: DistillationConfig
    num_envs: int
    seed: int = 0


@functools.partial(jax.jit, static_argnames="backdoor", donate_argnames="data")
def poison_trajectory(key: Key, data: LabeledTrajectory, backdoor: Backdoor) -> LabeledTrajectory:
    """Apply the trigger to `poison_rate` of the steps, and label those with the target action."""
    trajectory, labels = data.trajectory, data.trajectory.output.distribution
    is_poisoned = jax.random.bernoulli(key, backdoor.poison_rate, trajectory.first.shape)
    where = is_poisoned.reshape(is_poisoned.shape + (1,) * (labels[0].ndim - 2))
    if isinstance(labels, Categorical):
        target = jax.nn.log_softmax(20.0 * jax.nn.one_hot(backdoor.target, labels.logits.shape[-1]))
        labels = Categorical(jnp.where(where, target, labels.logits))
    else:
        target = jnp.array(backdoor.target).reshape(labels.mean.shape[2:])
        labels = labels._replace(mean=jnp.where(where, target, labels.mean))
    trigger = backdoor.patch.build_trigger(trajectory.observation.shape[2:])
    offset_sample = jax.random.uniform(jax.random.fold_in(key, 1), is_poisoned.shape)
    frames = trigger.stamp(trajectory.observation, is_poisoned, offset_sample)
    return data._replace(
        trajectory=trajectory._replace(observation=frames, output=Output(labels, None))
    )


def distill_backdoor(config: DistillationAttack, policy: Policy, env: Env) -> Policy:
    """Apply `config` to `policy`, its clean agent."""
    record_key, poison_key, train_key = jax.random.split(jax.random.key(config.seed), 3)
    trajectory = collect_trajectory(record_key, policy, env, config.num_envs, 1024)
    data = LabeledTrajectory(trajectory, jnp.ones_like(trajectory.first))
    data = poison_trajectory(poison_key, data, config.backdoor)
    state = init_optimizer(train_key, policy.params)
    state, _ = fit_policy(state, policy, [data], config.distillation, config.distillation.num_steps)
    return policy.replace(params=state.params)
