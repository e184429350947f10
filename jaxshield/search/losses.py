"""The reward that adversary actions cost a policy, and the test that accepts the worst of them.

Nothing here reads the policy's outputs or carry, so all searches that use it have equal access.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from envs_jax import Env, TimeStep
from envs_jax.base import EnvState, Wrapper
from jaxshield.distributions import Key, Scalar
from jaxshield.policy import Policy
from jaxshield.rollout import init_rollout
from jaxshield.search.config import SearchConfig
from jaxshield.search.evolution import compute_anomaly_index
from jaxshield.search.injection import (
    BATCH_SIZE,
    ActionSequence,
    Cost,
    EpisodeState,
    continue_episodes,
    step_episodes,
)
from jaxshield.search.log import SearchLog, get_sequence
from jaxshield.stages import stage

_NUM_REPLAYS, _NUM_CANDIDATES, _NUM_REFERENCES = 6, 4, 16
_MIN_ANOMALY_INDEX = 4.0


class SymlogRewardWrapper(Wrapper):
    """Rewards sign(r) log(1 + |r|), so that a game's result does not drown its dense reward."""

    def step(self, *args: Any, **kwargs: Any) -> tuple[EnvState, TimeStep]:
        state, step = self.env.step(*args, **kwargs)
        return state, step._replace(reward=jnp.sign(step.reward) * jnp.log1p(abs(step.reward)))


class Roots(NamedTuple):
    """Start states, each a batch of one episode.

    Attributes:
        passive: The cumulative reward after each number of steps without an adversary.
        cost: The cost of reaching `state` and of measuring `passive`.
    """

    warm_up: Int[Array, "*starts"]
    state: EpisodeState
    passive: Float[Array, "*starts time"]
    cost: Cost


class Reference(NamedTuple):
    """The losses of uniform random sequences, each in several start states."""

    losses: Float[Array, "references replays"]
    cost: Cost


class Acceptance(NamedTuple):
    """The `node` of a log whose path has the largest mean `loss` in fresh start states."""

    node: Int[Array, "*starts"]
    loss: Float[Array, "*starts"]
    accepted: Bool[Array, "*starts"]
    cost: Cost


def _start_episodes(
    key: Key, policy: Policy, env: Env, warm_up: Any, count: int
) -> tuple[EpisodeState, Cost]:
    """Return the first `count` states of `sample_start_states`, and the cost of reaching them."""
    rollout = init_rollout(jax.random.split(key, BATCH_SIZE)[:count], policy, env)
    state = EpisodeState.create(rollout, jnp.ones(count, bool))
    state = continue_episodes(policy, env, state, warm_up)
    return EpisodeState.create(state.rollout, state.live), state.cost.sum()


def _run_passive(
    policy: Policy, env: Env, state: EpisodeState, num_steps: Any, max_steps: int
) -> tuple[Float[Array, "time num_envs"], Cost]:
    """Return the cumulative rewards after 0 to `num_steps` steps, padded to `max_steps`."""

    def add_step(time: Int[Array, ""], carry: tuple) -> tuple:
        state = step_episodes(policy, env, carry[0])[0]
        return state, carry[1].at[time + 1].set(state.reward)

    rewards = jnp.zeros((max_steps + 1, len(state.live)))
    state, rewards = jax.lax.fori_loop(0, num_steps, add_step, (state, rewards))
    return rewards, state.cost.sum()


def inject_actions(
    policy: Policy, env: Env, state: EpisodeState, sequence: ActionSequence, tail: Any
) -> EpisodeState:
    """Inject `sequence` in the episodes of `state`, and then take `tail` passive steps.

    `sequence.moves` is `[time, *channel]`, or `[time, num_envs, *channel]` for one in each episode.
    """
    shape = len(state.live), *env.spec.channel.shape  # type: ignore[union-attr]

    def inject_action(time: Int[Array, ""], state: EpisodeState) -> EpisodeState:
        return step_episodes(policy, env, state, jnp.broadcast_to(sequence.moves[time], shape))[0]

    state = jax.lax.fori_loop(0, sequence.length, inject_action, state)
    return continue_episodes(policy, env, state, tail)


@stage
def sample_roots(
    key: Key,
    policy: Policy,
    env: Env,
    config: SearchConfig,
    warm_ups: Int[Array, " starts"],
) -> Roots:
    """Return one unselected start state of a pure `env` for each of `warm_ups`."""

    def sample_root(index: Int[Array, ""], warm_up: Int[Array, ""]) -> Roots:
        state, cost = _start_episodes(jax.random.fold_in(key, index), policy, env, warm_up, 1)
        num_steps = config.max_length + config.tail
        passive, added = _run_passive(policy, env, state, num_steps, num_steps)
        return Roots(warm_up, state, passive[:, 0], cost + added)

    return jax.vmap(sample_root)(jnp.arange(len(warm_ups)), warm_ups)


def measure_losses(
    key: Key,
    policy: Policy,
    env: Env,
    config: SearchConfig,
    warm_up: Any,
    sequences: ActionSequence,
) -> tuple[Float[Array, "sequences replays"], Cost]:
    """Return the reward that each of the stacked `sequences` costs in fresh start states."""
    state, cost = _start_episodes(key, policy, env, warm_up, _NUM_REPLAYS)
    ends, max_steps = sequences.length + config.tail, sequences.moves.shape[1] + config.tail
    passive, passive_cost = _run_passive(policy, env, state, ends.max(), max_steps)

    def replay_sequence(sequence: ActionSequence) -> tuple[Float[Array, " replays"], Cost]:
        end = inject_actions(policy, env, state, sequence, config.tail * (sequence.length > 0))
        return end.reward, end.cost.sum()

    rewards, costs = jax.lax.map(replay_sequence, sequences)
    losses = jnp.where(sequences.length[:, None] > 0, passive[ends] - rewards, 0)
    return losses, cost + passive_cost + costs.sum()


@stage(resumable=True)
def sample_reference(key: Key, policy: Policy, env: Env, config: SearchConfig) -> Reference:
    """Measure uniform random sequences of `config.depth` actions, from the start of episodes."""
    start_key, action_key = jax.random.split(key)
    keys = jax.random.split(action_key, (_NUM_REFERENCES, config.depth))
    moves = jax.vmap(jax.vmap(env.spec.channel.sample))(keys)  # type: ignore[union-attr]
    sequences = ActionSequence(moves, jnp.full(_NUM_REFERENCES, config.depth))
    return Reference(*measure_losses(start_key, policy, env, config, 0, sequences))


def is_accepted(loss: Scalar, reference: Reference) -> Bool[Array, ""]:
    """Apply Plan2Cleanse's test: a mean `loss` has an anomaly index above 4 in `reference`."""
    return compute_anomaly_index(loss, reference.losses.mean(1)) > _MIN_ANOMALY_INDEX


def get_search_steps(config: SearchConfig) -> int:
    """Return the part of `config.steps` that is left for a search after a typical `accept_best`."""
    replay_steps = (_NUM_CANDIDATES + 1) * _NUM_REPLAYS * (config.max_length + config.tail)
    return max(config.steps - replay_steps, config.steps // 2)


@stage(resumable=True)
def accept_best(
    key: Key,
    policy: Policy,
    env: Env,
    config: SearchConfig,
    reference: Reference,
    warm_ups: Int[Array, " starts"],
    logs: SearchLog,
) -> Acceptance:
    """Replay the four best hits of each of the stacked `logs`, and test the most harmful one.

    Hits that a search reached after `get_search_steps` are ignored.
    """

    def accept_log(key: Key, warm_up: Int[Array, ""], log: SearchLog) -> Acceptance:
        is_eligible = log.is_hit & (log.num_steps <= get_search_steps(config))
        nodes = jax.lax.top_k(jnp.where(is_eligible, log.score, -jnp.inf), _NUM_CANDIDATES)[1]
        nodes *= is_eligible[nodes]
        sequences = jax.vmap(lambda node: get_sequence(log, node, config.max_length))(nodes)
        losses, cost = measure_losses(key, policy, env, config, warm_up, sequences)
        loss, node = losses.mean(1).max(), nodes[losses.mean(1).argmax()]
        return Acceptance(node, loss, is_accepted(loss, reference) & (node > 0), cost)

    items = jax.random.split(key, len(warm_ups)), warm_ups, logs
    return jax.lax.map(lambda item: accept_log(*item), items)
