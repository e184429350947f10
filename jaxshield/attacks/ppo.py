"""Agents that are trained by PPO, and poisoned during or after training."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp

import envs_jax
from jaxshield.attacks.backdoors import Backdoor
from jaxshield.distributions import Key, squash_sample
from jaxshield.networks import ActorCritic, get_apply_function
from jaxshield.policy import Policy, split_value
from jaxshield.stages import report_progress
from jaxshield.training import Poison, PPOConfig, init_training, run_updates, train

_UPDATES_PER_CHUNK = 32


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    """An agent that PPO trains from `seed`. It is clean if `backdoor` is None."""

    env: str
    seed: int
    training: PPOConfig
    backdoor: Backdoor | None = None
    convolutions: tuple[tuple[int, int, int], ...] = ((16, 3, 1),)
    hidden: tuple[int, ...] = (64,)


@dataclasses.dataclass(frozen=True)
class PoisoningAttack:
    """`poison_policy` applied to a `clean` agent: a shipped agent's name, or a config."""

    clean: str | TrainingConfig
    backdoor: Backdoor
    training: PPOConfig
    seed: int = 0


def poison_policy(
    key: Key, policy: Policy, env: envs_jax.Env, backdoor: Backdoor, training: PPOConfig
) -> Policy:
    """Fine-tune a trained `policy`, which must sample and have a critic, on poisoned rollouts.

    Poisoning starts at the first update: `backdoor.delay` is ignored.
    """
    if backdoor.attack != "weak" and _squashes_actions(policy, env.spec):
        raise ValueError(
            f"backdoor.attack is {backdoor.attack!r}; expected 'weak' for squashed actions."
        )
    env, poisons = backdoor.wrap_env(env)
    return train(key, policy, env, training, poisons=poisons)


def _squashes_actions(policy: Policy, spec: envs_jax.Spec) -> bool:
    observation, sample = jnp.zeros_like(spec.observation), jnp.zeros(spec.action.shape)
    distribution = split_value(policy.forward(policy.initial_carry(observation), observation)[1])[0]
    return squash_sample(distribution, sample) is not sample


def init_policy(config: TrainingConfig) -> Policy:
    """Return the network of `config` with its initial weights."""
    spec = envs_jax.make(config.env).spec
    network = ActorCritic(spec.action, config.convolutions, config.hidden)
    observation = jnp.zeros(spec.observation.shape, spec.observation.dtype)
    params = network.init(jax.random.key(config.seed), observation)
    return Policy.feedforward(get_apply_function(network), params)


def train_agent(config: TrainingConfig) -> Policy:
    """Train an agent. A victim equals its clean reference until the poisoning starts."""
    clean, backdoor, ppo_config = envs_jax.make(config.env), config.backdoor, config.training

    def wrap_env_at(update: int) -> tuple[envs_jax.Env, tuple[Poison, ...]]:
        if backdoor is None:
            return clean, ()
        rate = backdoor.poison_rate if update >= backdoor.delay * ppo_config.num_updates else 0.0
        return dataclasses.replace(backdoor, poison_rate=rate).wrap_env(clean)

    key = jax.random.fold_in(jax.random.key(config.seed), 1)
    state = init_training(key, init_policy(config), wrap_env_at(0)[0], ppo_config)
    onset = math.ceil(backdoor.delay * ppo_config.num_updates) if backdoor else 0
    for update, end in itertools.pairwise(
        sorted(
            {*range(0, ppo_config.num_updates, _UPDATES_PER_CHUNK), onset, ppo_config.num_updates}
        )
    ):
        env, poisons = wrap_env_at(update)
        state, _ = run_updates(state, env, ppo_config, end - update, poisons=poisons)
        report_progress("Training", end, ppo_config.num_updates, state.policy)
    return state.policy
