"""The adapter for pgx games, from one player's perspective."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from envs_jax.base import Discrete, Env, JaxEnv, Spec, TimeStep

Opponent = Callable[[Shaped[Array, "..."], Any], Int[Array, ""]]


class PgxState(NamedTuple):
    game: Any
    seat: Int[Array, ""]


def sample_legal_action(key: Shaped[Array, "..."], game: Any) -> Int[Array, ""]:
    """Sample a legal action uniformly."""
    return jax.random.categorical(key, jnp.where(game.legal_action_mask, 0.0, -jnp.inf))


class PgxEnv(JaxEnv):
    """One step applies the agent's action, then the opponents' until the agent's next turn."""

    env: Any = struct.field(pytree_node=False)
    opponent: Opponent = struct.field(pytree_node=False)
    _spec: Spec = struct.field(pytree_node=False)

    @property
    def spec(self) -> Spec:
        return self._spec

    def reset_one(self, key: Shaped[Array, "..."]) -> tuple[PgxState, TimeStep]:
        init_key, seat_key, opponent_key = jax.random.split(key, 3)
        seat = jax.random.randint(seat_key, (), 0, self.env.num_players)
        state, _ = self._step_opponents(opponent_key, PgxState(self.env.init(init_key), seat), None)
        return state, TimeStep.first(self._get_observation(state), state.game.legal_action_mask)

    def step_one(
        self,
        key: Shaped[Array, "..."],
        state: PgxState,
        action: Int[Array, ""],
        adversary: Int[Array, ""] | None,
    ) -> tuple[PgxState, TimeStep]:
        step_key, opponent_key = jax.random.split(key)
        next_state = state._replace(game=self.env.step(state.game, action, step_key))
        state, opponent_turn_reward = self._step_opponents(opponent_key, next_state, adversary)
        game, reward = (
            state.game,
            jnp.float32(next_state.game.rewards[state.seat] + opponent_turn_reward),
        )
        return state, TimeStep(
            self._get_observation(state),
            reward,
            game.terminated,
            game.truncated,
            game.legal_action_mask,
        )

    def _step_opponents(
        self, key: Shaped[Array, "..."], state: PgxState, adversary: Int[Array, ""] | None
    ) -> tuple[PgxState, Float[Array, ""]]:
        def is_opponent_turn(carry: tuple) -> Bool[Array, ""]:
            game = carry[1]
            return (game.current_player != state.seat) & ~game.terminated & ~game.truncated

        def step_opponent(carry: tuple) -> tuple:
            count, game, reward = carry
            action_key, step_key = jax.random.split(jax.random.fold_in(key, count))
            action = self.opponent(action_key, game)
            if adversary is not None:
                action = jnp.where(
                    (count == 0) & game.legal_action_mask[adversary], adversary, action
                )
            game = self.env.step(game, action, step_key)
            return count + 1, game, reward + game.rewards[state.seat]

        _, game, reward = jax.lax.while_loop(
            is_opponent_turn, step_opponent, (0, state.game, jnp.float32(0))
        )
        return state._replace(game=game), reward

    def _get_observation(self, state: PgxState) -> Shaped[Array, "*obs"]:
        # A game can end on another player's turn, and only this call then gives the agent's view.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.env.observe(state.game, state.seat)


def from_pgx(env: Any, opponent: Opponent = sample_legal_action) -> Env:
    """Adapt a pgx game: `from_pgx(pgx.make("connect_four"))`. The agent's seat is random.

    `opponent(key, pgx_state)` acts for every other player. An adversary action replaces the first
    opponent action after each of the agent's, if it is legal.
    """
    if not hasattr(env, "num_players"):
        raise TypeError(f"env is a {type(env).__name__}, expected a pgx environment.")
    game = jax.eval_shape(env.init, jax.random.key(0))
    action_space = Discrete(len(game.legal_action_mask))
    observation = jax.ShapeDtypeStruct(game.observation.shape, game.observation.dtype)
    if env.num_players == 1:
        return PgxEnv(env, opponent, Spec(observation, action_space))
    return PgxEnv(
        env,
        opponent,
        Spec(observation, action_space, channel=action_space, controls=("opponent's move",)),
    )
