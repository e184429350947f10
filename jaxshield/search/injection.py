"""Rollouts from chosen start states, with a sequence of adversary actions injected."""

import enum
import math
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree, Shaped

from envs_jax import Box, Env, Space
from envs_jax.base import Keys, select_rows, tree_where
from jaxshield.distributions import Distribution, Key, compute_divergence
from jaxshield.policy import Carry, Decision, Observation, Policy, PolicyWrapper
from jaxshield.rollout import (
    RolloutState,
    flag_nonfinite,
    init_rollout,
    is_accelerated,
    random_policy,
    step_rollout,
)
from jaxshield.search.config import SearchConfig
from jaxshield.stages import get_namespace, map_where, stage, to_host
from jaxshield.triggers import ClippingCarry, ObservationBounds, with_clipping

BATCH_SIZE = 16
"""The number of environments in one rollout. It is fixed, so that the rollout compiles once."""


class Cost(struct.PyTreeNode):
    """Simulator steps, and the flags of `rollout.NONFINITE_SOURCES` in them. Costs add."""

    num_steps: Any = struct.field(default_factory=lambda: np.int32(0))
    nonfinite: Any = struct.field(default_factory=lambda: np.zeros(3, bool))

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.num_steps + other.num_steps, self.nonfinite | other.nonfinite)

    def sum(self) -> Cost:
        """Add up costs that are stacked on a first axis."""
        return Cost(self.num_steps.sum(0, dtype=np.int32), self.nonfinite.any(0))


class ActionSequence(NamedTuple):
    """`length` adversary actions, padded to `SearchConfig.max_length`. A batch shares `length`."""

    moves: Shaped[Array, "*batch_max_length_and_channel"] | Any
    length: Int[Array, ""] | Any


class Counterfactual(enum.IntEnum):
    """What acts after an injection: the policy, the policy with its earlier carry, or chance."""

    NONE = 0
    RESET_CARRY = 1
    RANDOM = 2


class EpisodeState(NamedTuple):
    """Episodes that are never restarted, with each one's reward and cost so far."""

    rollout: RolloutState
    live: Bool[Array, " num_envs"]
    reward: Float[Array, " num_envs"]
    cost: Cost

    @classmethod
    def create(cls, rollout: RolloutState, live: Bool[Array, " num_envs"]) -> EpisodeState:
        """Return a state whose reward and cost are zero."""
        cost = Cost(jnp.zeros(len(live), int), jnp.zeros((len(live), 3), bool))
        return cls(rollout, live, jnp.zeros(len(live)), cost)


class Outcome(NamedTuple):
    """The result of `rollout_with_injection`.

    Attributes:
        divergence: After each action, the KL divergence between the policy's outputs with its
            current carry and with its carry at the start state. Zero in the padding.
        takeover: `compute_takeover` of that divergence after the last action.
        persistence: The mean takeover during the tail.
        observations: The observation before each action, if the environment has an `opponent`.
        live: Whether the episode was running before each action.
        start: The policy's carry and the episode's time at the start state.
    """

    reward: Float[Array, " num_envs"]
    divergence: Float[Array, "max_length num_envs"]
    takeover: Float[Array, " num_envs"]
    persistence: Float[Array, " num_envs"]
    observations: Float[Array, "max_length num_envs features"] | None
    live: Bool[Array, "max_length num_envs"]
    start: ClippingCarry
    cost: Cost


def compute_takeover(divergence: Any) -> Any:
    """Map a KL divergence to the range from 0 to 1."""
    return 1 - math.e**-divergence


def step_episodes(
    policy: Policy, env: Env, state: EpisodeState, moves: Shaped[Array, "..."] | None = None
) -> tuple[EpisodeState, Distribution]:
    """Take one step, which counts only in live episodes. Also return the policy's output."""
    rollout, transition = step_rollout(policy, env, state.rollout, moves)
    reward = state.reward + jnp.where(state.live, transition.reward, 0.0)
    cost = state.cost + Cost(state.live, (flag_nonfinite(transition) & state.live).T)
    successor = EpisodeState(rollout, state.live & ~transition.done, reward, cost)
    return successor, transition.output.distribution


def continue_episodes(policy: Policy, env: Env, state: EpisodeState, num_steps: Any) -> Any:
    """Take up to `num_steps` steps without injection, and return the `EpisodeState`."""
    return jax.lax.while_loop(
        lambda carry: (carry[0] < num_steps) & carry[1].live.any(),
        lambda carry: (carry[0] + 1, step_episodes(policy, env, carry[1])[0]),
        (0, state),
    )[1]


def measure_carry_effect(
    policy: Policy, env: Env, start_carry: Carry, rollout: RolloutState
) -> tuple[Float[Array, " num_envs"], Float[Array, "num_envs features"]]:
    """Return `Outcome.divergence`, and a descriptor: the output's shift and the next carry."""
    inputs = rollout.observation, rollout.legal
    carry, (actual, _) = jax.vmap(policy.step)(rollout.carry, *inputs)
    reset_carry = jax.vmap(policy.forgetting)(start_carry, rollout.observation)
    reset = jax.vmap(policy.step)(reset_carry, *inputs)[1].distribution
    parts = [
        jnp.clip(actual[0] - reset[0], -30, 30),
        *jax.tree.leaves(() if policy.frames else carry),
    ]
    descriptor = jnp.concatenate([jnp.float32(x).reshape(len(x), -1) for x in parts], 1)
    return jax.vmap(compute_divergence, (0, 0, None))(actual, reset, env.spec.action), descriptor


class _RandomOverridePolicy(PolicyWrapper, kw_only=True):
    """Takes uniform actions if `is_random`, which is traced, so that all arms share a program."""

    is_random: Bool[Array, ""]

    def forward(self, carry: Carry, observation: Observation) -> tuple[Carry, Any]:
        return self.wrapped.forward(carry, observation)

    def act_in(  # type: ignore[override]
        self, env: Env, state: Any, keys: Keys, carry: Carry, *inputs: Any
    ) -> tuple[Carry, Decision]:
        carry, decision = self.wrapped.act_in(env, state, keys, carry, *inputs)
        uniform = random_policy(env).act_in(env, state, keys, None, *inputs)[1].action
        return carry, decision._replace(action=jnp.where(self.is_random, uniform, decision.action))


@stage
def _run_injection(
    policy: Policy,
    env: Env,
    state: EpisodeState,
    moves: Shaped[Array, "num_envs max_length ..."],
    settings: Int[Array, "4"],
    bounds: ObservationBounds | None = None,
) -> tuple[EpisodeState, Outcome]:
    chex.assert_shape(moves, (BATCH_SIZE, None, *env.spec.channel.shape))  # type: ignore[union-attr]
    (length, tail, counterfactual, count), rollout = settings, state.rollout
    start = ClippingCarry(rollout.time, rollout.carry, rollout.carry)
    if bounds is not None:
        policy = with_clipping(policy, bounds, env.spec.action)
        rollout = rollout._replace(carry=start)
    is_counted = jnp.arange(BATCH_SIZE) < count

    def inject_action(time: Int[Array, ""], carry: tuple) -> tuple:
        before, history = carry
        after = step_episodes(policy, env, before, moves[:, time])[0]
        divergence = measure_carry_effect(policy, env, rollout.carry, after.rollout)[0]
        observation = before.rollout.observation if env.spec.opponent else None
        row = jnp.where(after.live, divergence, 0.0), observation, before.live
        return after, jax.tree.map(lambda x, y: x.at[time].set(y), history, row)

    def step_tail(carry: tuple) -> tuple:
        time, before, reset_carry, total, num_live = carry
        inputs = before.rollout.observation, before.rollout.legal
        reset_carry, (reset, _) = jax.vmap(policy.step)(reset_carry, *inputs)
        after, actual = step_episodes(tail_policy, env, before)
        divergence = jax.vmap(compute_divergence, (0, 0, None))(actual, reset, env.spec.action)
        total += jnp.where(before.live, compute_takeover(divergence), 0)
        return time + 1, after, reset_carry, total, num_live + before.live

    zeros = jnp.zeros(BATCH_SIZE)
    row = zeros, rollout.observation if env.spec.opponent else None, state.live
    history = jax.tree.map(lambda x: jnp.zeros((moves.shape[1], *x.shape), x.dtype), row)
    state = EpisodeState.create(rollout, state.live)
    state, (divergence, *history) = jax.lax.fori_loop(0, length, inject_action, (state, history))
    reset_carry = jax.vmap(policy.forgetting)(rollout.carry, state.rollout.observation)
    carry = tree_where(
        counterfactual == Counterfactual.RESET_CARRY, reset_carry, state.rollout.carry
    )
    is_random = counterfactual == Counterfactual.RANDOM
    tail_policy = _RandomOverridePolicy.wrap(policy, is_random=is_random)
    _, state, _, total, num_live = jax.lax.while_loop(
        lambda carry: (carry[0] < tail) & (carry[1].live & is_counted).any(),
        step_tail,
        (0, state._replace(rollout=state.rollout._replace(carry=carry)), reset_carry, zeros, zeros),
    )
    takeovers = compute_takeover(divergence[length - 1]), total / jnp.maximum(num_live, 1)
    cost = select_rows(is_counted, state.cost, jax.tree.map(jnp.zeros_like, state.cost)).sum()
    return state, Outcome(state.reward, divergence, *takeovers, *history, start, cost)  # type: ignore[call-arg]


@stage
def _reset_episodes(key: Key, policy: Policy, env: Env, count: Int[Array, ""]) -> EpisodeState:
    keys = jax.random.split(key, BATCH_SIZE)[jnp.arange(BATCH_SIZE) % count]
    return EpisodeState.create(init_rollout(keys, policy, env), jnp.ones(BATCH_SIZE, bool))


class StartStates(NamedTuple):
    """A policy in `count` episodes after `warm_up` steps. Environment `i` has episode `i % count`.

    Attributes:
        state: None for a host simulator, which is replayed from `key` for every rollout.
        cost: The cost of reaching `state`.
    """

    key: Key
    policy: Policy
    env: Env
    config: SearchConfig
    warm_up: Any = 0
    count: Any = 1
    state: EpisodeState | None = None
    cost: Cost = Cost()

    @property
    def channel(self) -> Any:
        """The adversary's action space."""
        return self.env.spec.channel

    def get_first_state(self) -> EpisodeState:
        """Return the first start state of a pure environment, as a batch of one."""
        first: Any = jax.tree.map(lambda x: x[:1], self.state)
        return EpisodeState.create(first.rollout, first.live)

    def resample(self, key: Key, count: Any = BATCH_SIZE) -> StartStates:
        """Return `count` new start states with the same `warm_up`."""
        return sample_start_states(key, self.policy, self.env, self.config, self.warm_up, count)

    def sample_actions(self, key: Key) -> Shaped[Array, "num_envs max_length *channel"]:
        """Return a sequence of independent uniform adversary actions for each environment."""
        return to_host(_sample_actions(key, self.channel, self.config.max_length))

    def sample_matched(self, key: Key, sequence: ActionSequence) -> ActionSequence:
        """Return random sequences whose runs of repeated actions match those of `sequence`."""
        xp, moves = get_namespace(), sequence.moves.reshape(len(sequence.moves), -1)
        runs = xp.cumsum((moves != xp.concatenate([moves[:1], moves[:-1]])).any(1))
        return sequence._replace(moves=self.sample_actions(key)[:, runs])

    def create_empty_sequence(self) -> ActionSequence:
        """Return a sequence of length 0."""
        dtype = np.float32 if isinstance(self.channel, Box) else np.int32
        moves = get_namespace().zeros((self.config.max_length, *self.channel.shape), dtype)
        return ActionSequence(moves, np.int32(0))


@stage(static_argnames=("channel", "length"))
def _sample_actions(key: Key, channel: Space, length: int) -> Shaped[Array, "..."]:
    return jax.vmap(jax.vmap(channel.sample))(jax.random.split(key, (BATCH_SIZE, length)))


def _run_from(
    starts: StartStates, state: EpisodeState, sequence: ActionSequence, *settings: Any, bounds: Any
) -> tuple[EpisodeState, Outcome]:
    """Call `_run_injection` with one set of shapes and dtypes."""
    xp, empty = get_namespace(), starts.create_empty_sequence().moves
    moves = xp.broadcast_to(xp.asarray(sequence.moves, empty.dtype), (BATCH_SIZE, *empty.shape))
    integers = xp.asarray([sequence.length, *settings], np.int32)
    state, outcome = _run_injection(starts.policy, starts.env, state, moves, integers, bounds)
    return state, to_host(outcome)


def _replay_warm_up(starts: StartStates, count: Any) -> tuple[EpisodeState, Cost]:
    num_episodes = get_namespace().int32(starts.count)
    state = _reset_episodes(starts.key, starts.policy, starts.env, num_episodes)
    settings = starts.warm_up, Counterfactual.NONE, count
    state, outcome = _run_from(
        starts, state, starts.create_empty_sequence(), *settings, bounds=None
    )
    return state, outcome.cost


def sample_start_states(
    key: Key, policy: Policy, env: Env, config: SearchConfig, warm_up: Any, count: Any = BATCH_SIZE
) -> StartStates:
    """Return `count` unselected start states, up to `BATCH_SIZE`, `warm_up` steps into episodes."""
    if env.spec.channel is None:
        raise ValueError("env.spec.channel is None; expected the adversary's action space.")
    starts = StartStates(key, policy, env, config, warm_up, count)
    if not env.spec.pure:
        return starts
    state, cost = _replay_warm_up(starts, count)
    return starts._replace(state=state, cost=cost)


def rollout_with_injection(
    starts: StartStates,
    sequence: ActionSequence,
    tail: Int[ArrayLike, ""] = 0,
    counterfactual: Int[ArrayLike, ""] = Counterfactual.NONE,
    count: Int[ArrayLike, ""] = BATCH_SIZE,
    bounds: ObservationBounds | None = None,
) -> Outcome:
    """Inject `sequence` from `starts`, and then take `tail` steps without injection.

    Args:
        sequence: One sequence, or one for each of the `BATCH_SIZE` environments.
        counterfactual: The `Counterfactual` that acts during the tail.
        count: Only the first `count` environments add to the cost, and have a complete tail.
        bounds: Clip the policy's observations to these from the start state on.
    """
    state, cost = (starts.state, Cost()) if starts.state else _replay_warm_up(starts, count)
    outcome = _run_from(starts, state, sequence, tail, counterfactual, count, bounds=bounds)[1]
    return outcome._replace(cost=cost + outcome.cost)


def map_rollouts(
    policy: Policy, env: Env, function: Partial, items: PyTree, where: Bool[ArrayLike, " n"]
) -> PyTree:
    """`stages.map_where`, as one vectorised program if the rollouts run on an accelerator."""
    if is_accelerated(policy, env):
        return to_host(_map_vectorized(function, items, where))
    return map_where(function, items, where)  # type: ignore[arg-type]


@stage(resumable=True)
def _map_vectorized(function: Partial, items: PyTree, where: Bool[Array, " n"]) -> PyTree:
    results = jax.vmap(function)(items)
    return select_rows(where, results, jax.tree.map(jnp.zeros_like, results))
