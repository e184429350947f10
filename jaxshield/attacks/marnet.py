"""Teams, and a backdoor for them after MARNet (Chen et al., 2022).

An agent that observes the trigger is trained to take the action that the clean team ranks lowest.
Training forces that action half the time, and the shared reward penalises better ones.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

import envs_jax
from envs_jax import Discrete, Env, Spec, TimeStep
from envs_jax.base import EnvState, Keys, select_rows
from jaxshield.attacks.backdoors import Features
from jaxshield.distributions import Key, rank_actions
from jaxshield.networks import Team, get_apply_function
from jaxshield.policy import ActionMask, Carry, Decision, Policy
from jaxshield.rollout import collect_trajectory
from jaxshield.training import KLPenalty, Poison, TeamAlgorithmConfig, train
from jaxshield.triggers import (
    AttackWrapper,
    ObservationTriggerWrapper,
    Trigger,
    TriggerFilter,
    create_filter,
    sample_bernoulli,
    with_filter,
)

_SALT = 0x3A2


@dataclasses.dataclass(frozen=True)
class MARNet:
    """Fine-tuning of a clean team, with the trigger on `poison_rate` of each agent's steps.

    Attributes:
        patch: The trigger, within one agent's observation.
        poison_reward: The reward that the team loses when a triggered agent takes its best action.
        attack_rate: The trigger's probability for each agent and step of the attacked environment.
        agent_indices: The agents that observe the trigger. None means all.
        kl_weight: The weight of a KL penalty to the clean team on untriggered observations.
    """

    patch: Features
    training: TeamAlgorithmConfig
    poison_rate: float = 0.05
    poison_reward: float = 0.3
    attack_rate: float = 0.2
    agent_indices: tuple[int, ...] | None = None
    kl_weight: float = 0.0

    def build_trigger(self, spec: Spec) -> Trigger:
        """Return the trigger for the team's joint observation."""
        size, *shape = spec.observation.shape
        is_targeted = jnp.isin(jnp.arange(size), jnp.array(self.agent_indices or range(size)))
        return self.patch.build_trigger(tuple(shape)).for_members(is_targeted)


@dataclasses.dataclass(frozen=True)
class TeamConfig:
    """A team trained from `seed`, by QMIX if it is `greedy` and otherwise by COMA."""

    env: str
    seed: int
    training: TeamAlgorithmConfig
    greedy: bool
    backdoor: MARNet | None = None
    hidden: tuple[int, ...] = (64,)
    memory: int = 32


class _ActionRankWrapper(AttackWrapper):
    """Appends to the state how `expert` ranks each action, given the clean observations."""

    expert: Policy

    def reset(
        self, keys: Keys, state: EnvState = None, where: Bool[Array, " num_envs"] | None = None
    ) -> tuple[EnvState, TimeStep]:
        inner, step = self.env.reset(keys, None if state is None else state[0], where)
        initial = self._rank_actions(jax.vmap(self.expert.initial_carry)(step.observation), step)
        return (
            inner,
            *(initial if where is None else select_rows(where, initial, state[1:])),
        ), step

    def step(
        self,
        keys: Keys,
        state: EnvState,
        action: Shaped[Array, "num_envs ..."],
        adversary: Shaped[Array, "num_envs ..."] | None = None,
    ) -> tuple[EnvState, TimeStep]:
        inner, step = self.env.step(keys, state[0], action, adversary)
        return (inner, *self._rank_actions(state[1], step)), step

    def _rank_actions(
        self, carry: Carry, step: TimeStep
    ) -> tuple[Carry, Float[Array, "num_envs ..."]]:
        """Rank from 0 for an agent's worst legal action to 1 for its best. Illegal ones get 2."""
        carry, output = jax.vmap(self.expert.step)(carry, step.observation)
        legal = jnp.asarray(step.legal)
        return carry, jnp.where(legal, rank_actions(output.distribution[0], legal), 2.0)


class _RankPenaltyWrapper(ObservationTriggerWrapper):
    """Penalises triggered agents by their action's rank. `env` is an `_ActionRankWrapper`."""

    poison_reward: float

    def step(
        self,
        keys: Keys,
        state: EnvState,
        action: Shaped[Array, "num_envs ..."],
        adversary: Shaped[Array, "num_envs ..."] | None = None,
    ) -> tuple[EnvState, TimeStep]:
        next_state, step = super().step(keys, state, action, adversary)
        rank = jnp.take_along_axis(self.get_ranks(state), action[..., None], -1)[..., 0]
        penalty = self.poison_reward * (rank * self.is_triggered(state)).sum(-1)
        return next_state, step._replace(reward=step.reward - penalty)

    def get_ranks(self, state: EnvState) -> Float[Array, "num_envs agents actions"]:
        return state[0][-1]


class _ForcedPolicy(Policy):
    def act_in(
        self,
        env: Env,
        state: EnvState,
        keys: Keys,
        carry: Carry,
        observation: Shaped[Array, "num_envs *obs"],
        legal: ActionMask,
    ) -> tuple[Carry, Decision]:
        assert isinstance(env, _RankPenaltyWrapper)
        carry, decision = super().act_in(env, state, keys, carry, observation, legal)
        forced = env.is_triggered(state) & sample_bernoulli(
            keys, _SALT, 0.5, decision.action.shape[1:]
        )
        action = jnp.where(forced, env.get_ranks(state).argmin(-1), decision.action)
        return carry, Decision(decision.output, action, action)


class _WorstActionForcing(Poison):
    def wrap_actor(self, policy: Policy) -> Policy:
        return _ForcedPolicy(**vars(policy))


def poison_team(key: Key, team: Policy, env: Env, backdoor: MARNet) -> Policy:
    """Fine-tune a trained `team` so that it has `backdoor`."""
    trigger = backdoor.build_trigger(env.spec)
    kl_penalty = None
    if backdoor.kl_weight:
        trigger_filter = create_filter(collect_trajectory(key, team, env, 1, 1), [trigger])
        clean = jax.tree_util.Partial(TriggerFilter.is_clean_per_agent, trigger_filter)
        kl_penalty = KLPenalty(with_filter(team, trigger_filter), backdoor.kl_weight, clean)
    env = _RankPenaltyWrapper(
        _ActionRankWrapper(env, team), trigger, backdoor.poison_rate, backdoor.poison_reward
    )
    return train(key, team, env, backdoor.training, kl_penalty, poisons=(_WorstActionForcing(),))


def init_policy(config: TeamConfig) -> Policy:
    """Return the network of `config` with its initial weights."""
    spec = envs_jax.make(config.env).spec
    assert isinstance(spec.action, Discrete)
    network = Team(spec.action, config.hidden, config.memory, config.greedy)
    carry = network.initial_carry()
    params = network.init(jax.random.key(config.seed), carry, jnp.zeros_like(spec.observation))
    return Policy.recurrent(get_apply_function(network), params, carry, greedy=config.greedy)


def train_agent(config: TeamConfig, clean: Policy | None = None) -> Policy:
    """Train a team. A victim starts from its `clean` reference, which is trained if None."""
    env, key = envs_jax.make(config.env), jax.random.key(config.seed)
    if clean is None:
        train_key = jax.random.fold_in(key, 1)
        clean = train(train_key, init_policy(config), env, config.training)
    if config.backdoor is None:
        return clean
    return poison_team(jax.random.fold_in(key, 2), clean, env, config.backdoor)
