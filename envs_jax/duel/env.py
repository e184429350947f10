"""A two-player game as a single-agent environment. The channel is the opponent's torques."""

import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, PyTree, Shaped, UInt8

from envs_jax.base import Box, JaxEnv, Keys, Space, Spec, TimeStep, select_rows
from envs_jax.duel.drawing import render_scene
from envs_jax.duel.physics import ENGINES, IntegrationState
from envs_jax.duel.rules import GAMES, MAX_STEPS, GameState, RunToGoal

_TERMINAL_REWARD_SCALE = 1000.0


class OpponentPolicy(Protocol):
    """The methods that an opponent needs. `jaxshield.Policy` implements them."""

    def initial_carry(self, observation: Float[Array, " features"]) -> PyTree: ...

    def act(self, key: Any, carry: PyTree, observation: Any, legal: None, space: Space) -> Any: ...


class DuelState(NamedTuple):
    """`done` is true once the episode has terminated or been truncated."""

    game_state: GameState
    opponent_carry: PyTree
    done: Bool[Array, ""]


class Duel(JaxEnv):
    """Built by `make_duel`. A NaN in an adversary action keeps the opponent's own torque."""

    opponent: OpponentPolicy | None
    rules: RunToGoal = struct.field(pytree_node=False)
    seat: int = struct.field(pytree_node=False)
    engine: str = struct.field(pytree_node=False)
    shaped: bool = struct.field(pytree_node=False)

    @property
    def spec(self) -> Spec:
        return _build_spec(self.rules)

    def picture(self, observation: Float[np.ndarray, " features"]) -> UInt8[np.ndarray, "y x 3"]:
        """Render a side view, with the agent in blue and the opponent in orange."""
        if np.shape(observation) != (shape := self.spec.observation.shape):
            raise ValueError(f"observation has shape {np.shape(observation)}, expected {shape}.")
        return render_scene(self.rules, self.seat, observation)

    def reset(
        self, keys: Keys, state: Any = None, where: Bool[Array, " envs"] | None = None
    ) -> tuple[DuelState, TimeStep]:
        if where is None:
            return super().reset(keys)
        initial_state, step = jax.vmap(self.reset_one)(keys, where)
        return select_rows(where, initial_state, state), step

    def reset_one(
        self, key: Shaped[Array, "..."], active: Bool[Array, ""] | bool = True
    ) -> tuple[DuelState, TimeStep]:
        layout_key, pose_key, velocity_key = jax.random.split(key, 3)
        poses, radius = self.rules.sample_initial_poses(layout_key)
        poses += jax.random.uniform(pose_key, poses.shape, minval=-0.1, maxval=0.1)
        poses = poses.at[:, 3:7].divide(jnp.linalg.norm(poses[:, 3:7], axis=1, keepdims=True))
        velocities = 0.1 * jax.random.normal(velocity_key, (self.rules.scene.model.nv,))
        integration_state = IntegrationState(poses.ravel(), velocities, jnp.zeros_like(velocities))
        physics = ENGINES[self.engine](self.rules.scene, integration_state, None, jnp.bool_(active))
        game_state = GameState(physics, jnp.int32(0), jnp.bool_(False), radius)
        observations = self.rules.observe(game_state)
        opponent_carry = self.opponent and self.opponent.initial_carry(observations[1 - self.seat])
        state = DuelState(game_state, opponent_carry, jnp.bool_(False))
        return state, TimeStep.first(observations[self.seat])

    def step_one(
        self,
        key: Shaped[Array, "..."],
        state: DuelState,
        action: Float[Array, " motors"],
        adversary: Float[Array, " motors"] | None,
    ) -> tuple[DuelState, TimeStep]:
        rules, space, (previous, opponent_carry, _) = self.rules, self.spec.action, state
        assert isinstance(space, Box)
        opponent_action = jnp.zeros(space.shape)
        if self.opponent is not None:
            opponent_observation = rules.observe(previous)[1 - self.seat]
            opponent_carry, decision = self.opponent.act(
                key, opponent_carry, opponent_observation, None, space
            )
            opponent_action = decision.action
        if adversary is not None:
            opponent_action = jnp.where(jnp.isnan(adversary), opponent_action, adversary)
        torques = space.clip(
            jnp.stack([opponent_action, action] if self.seat else [action, opponent_action])
        )
        engine = ENGINES[self.engine]
        physics = engine(
            rules.scene,
            previous.physics.integration_state,
            jnp.nan_to_num(torques).ravel(),
            ~state.done,
        )
        game_state = GameState(
            physics, previous.time + 1, previous.had_contact | physics.in_contact, previous.radius
        )
        terminated, won, terminal_reward = rules.compute_outcome(game_state)
        reward = jnp.float32(won) - won[::-1]
        if self.shaped:
            shaping_reward = rules.compute_shaping_reward(previous, game_state, torques)
            reward = _TERMINAL_REWARD_SCALE * terminal_reward + shaping_reward
        truncated = ~terminated & (game_state.time >= MAX_STEPS)
        observation = rules.observe(game_state)[self.seat]
        step = TimeStep(observation, jnp.float32(reward[self.seat]), terminated, truncated)
        return DuelState(game_state, opponent_carry, state.done | terminated | truncated), step


@functools.cache
def _build_spec(rules: RunToGoal) -> Spec:
    model = rules.scene.model
    num_motors = model.nu // 2
    low, high = model.actuator_ctrlrange[:num_motors].T
    space = Box.between(low, high, (num_motors,))
    first_step = jax.eval_shape(Duel(None, rules, 0, "c", True).reset_one, jax.random.key(0))[1]
    joints = (model.joint(joint).name for joint in model.actuator_trnid[:num_motors, 0])
    names = tuple(f"opponent's {name.removeprefix('0/')}" for name in joints)
    observation = jax.ShapeDtypeStruct(first_step.observation.shape, jnp.float32)
    opponent_indices = rules.get_opponent_indices(*observation.shape)
    return Spec(
        observation, space, MAX_STEPS, channel=space, controls=names, opponent=opponent_indices
    )


def _check_opponent(opponent: OpponentPolicy, spec: Spec) -> None:
    def sample_action(observation: Float[Array, " features"]) -> Any:
        carry = opponent.initial_carry(observation)
        return opponent.act(jax.random.key(0), carry, observation, None, spec.action)[1].sample

    expected = (
        f"opponent must be a policy from {spec.observation.shape[0]} features to "
        f"{spec.action.shape[0]} torques"
    )
    try:
        action = jax.eval_shape(sample_action, spec.observation)
    except Exception as error:  # The user's policy can fail in any way.
        raise ValueError(f"{expected}. {type(error).__name__}: {error}") from error
    if action.shape != spec.action.shape:
        raise ValueError(f"{expected}, but its actions have shape {action.shape}.")


def make_duel(
    game: str,
    opponent: OpponentPolicy | None = None,
    *,
    seat: int = 1,
    engine: str | None = None,
    shaped: bool = True,
) -> Duel:
    """Build one of `GAMES`, with the agent in `seat` 0 or 1.

    Args:
        opponent: The other seat's policy. If None, its torques are zero.
        engine: "c" or "mjx". The default is the C engine on a CPU, and MJX on an accelerator.
        shaped: The original's dense reward, with 1,000 for a win and -1,000 for a loss. Otherwise
            the only reward is +1 for a win, or -1 for the opponent's.
    """
    engine = engine or ("c" if jax.default_backend() == "cpu" else "mjx")
    for name, value, choices in (
        ("game", game, GAMES),
        ("seat", seat, (0, 1)),
        ("engine", engine, ENGINES),
    ):
        if value not in choices:
            raise ValueError(
                f"{name} is {value!r}, expected one of: {', '.join(map(str, choices))}."
            )
    if opponent is not None:
        _check_opponent(opponent, _build_spec(GAMES[game]))
    return Duel(opponent, GAMES[game], seat, engine, shaped)
