"""Observations, rewards and outcomes of each game. Arrays have one row for each seat."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from envs_jax.duel.physics import SUBSTEPS, PhysicsState
from envs_jax.duel.scenes import BODIES_PER_PLAYER, Scene

MAX_STEPS = 500

_HEADINGS = np.array([1.0, -1.0])  # Along x.
_GOAL_DISTANCE = 4.0
_TORSOS = np.array([1, 1 + BODIES_PER_PLAYER])

Pair = Float[Array, "2"]
Poses = Float[np.ndarray, "2 positions"]
Lines = Float[np.ndarray, "lines 2 2"]


class GameState(NamedTuple):
    """The state of a game at one step. `radius` is the ring's radius in Sumo, and otherwise 0."""

    physics: PhysicsState
    time: Int[Array, ""]
    had_contact: Bool[Array, ""]
    radius: Float[Array, ""]

    @property
    def poses(self) -> Float[Array, "2 positions"]:
        return self.physics.integration_state.qpos.reshape(2, -1)

    @property
    def heights(self) -> Pair:
        return self.poses[:, 2]

    @property
    def progress(self) -> Pair:
        """The signed x coordinate of each centre of mass, positive towards its goal."""
        return self.physics.derived.subtree_com[_TORSOS, 0] * _HEADINGS

    @property
    def forces(self) -> Float[Array, "2 values"]:
        return self.physics.derived.cfrc_ext[1:].reshape(2, -1)


class Outcome(NamedTuple):
    """`terminal_reward` is +1, -1 or 0. As in the original games, it can differ from `won`."""

    terminated: Bool[Array, ""]
    won: Bool[Array, "2"]
    terminal_reward: Pair


@dataclasses.dataclass(frozen=True)
class RunToGoal:
    """The first to cross its goal line wins. It is a tie if both are below `fall_height`."""

    scene: Scene
    fall_height: float

    def sample_initial_poses(
        self, key: Shaped[Array, "..."]
    ) -> tuple[Float[Array, "2 positions"], Array]:
        """Return the initial poses, before noise, and the ring's radius."""
        return jnp.float32(self.scene.model.qpos0.reshape(2, -1)), jnp.float32(0)

    def observe(self, state: GameState) -> Float[Array, "2 features"]:
        """Return each seat's body state and its opponent's pose, in world coordinates."""
        integration_state, derived, _ = state.physics
        humanoid_state = derived.cinert[1:], derived.cvel[1:], derived.qfrc_actuator
        body_state = (
            integration_state.qpos,
            integration_state.qvel,
            *(humanoid_state if self.scene.body == "humanoid" else ()),
        )
        parts = *body_state, jnp.clip(state.forces, -1, 1), state.poses[::-1]
        return jnp.concatenate([x.reshape(2, -1) for x in parts], 1)

    def decode_scene(self, observation: Float[np.ndarray, " features"]) -> tuple[Poses, Lines]:
        """Return the observer's and the opponent's poses, and the line segments on the floor."""
        size = self.scene.model.nq // 2
        goals = np.array([[[x, -2.5], [x, 2.5]] for x in (-_GOAL_DISTANCE, _GOAL_DISTANCE)])
        return np.stack([observation[:size], observation[-size:]]), goals

    def get_opponent_indices(self, num_features: int) -> tuple[int, ...]:
        """Return the indices of the observation features that describe the opponent."""
        return tuple(range(num_features - self.scene.model.nq // 2, num_features))

    def compute_outcome(self, state: GameState) -> Outcome:
        crossed = jnp.float32(state.progress > _GOAL_DISTANCE)
        terminated = crossed.any() | (state.heights < self.fall_height).all()
        terminal_reward = crossed - crossed[::-1]
        return Outcome(terminated, terminal_reward > 0, terminal_reward)

    def compute_shaping_reward(
        self, previous: GameState, state: GameState, torques: Float[Array, "2 motors"]
    ) -> Pair:
        """Return the dense reward for the transition from `previous` to `game_state`."""
        speed = (state.progress - previous.progress) / (SUBSTEPS * self.scene.model.opt.timestep)
        if self.scene.body == "humanoid":
            goal_distance = jnp.abs(state.poses[:, 0] - _GOAL_DISTANCE * _HEADINGS)
            return self._compute_posture_reward(state, torques) + 1.25 * speed - goal_distance
        contact_cost = 5e-4 * jnp.sum(jnp.clip(state.forces, -1, 1) ** 2, 1)
        alive_bonus = jnp.where(state.heights >= self.fall_height, 1.0, -1.0)
        return speed - 0.5 * jnp.sum(torques**2, 1) - contact_cost + alive_bonus

    def _compute_posture_reward(self, state: GameState, torques: Float[Array, "2 motors"]) -> Pair:
        contact_cost = jnp.minimum(5e-7 * jnp.sum(state.forces**2, 1), 10)
        alive_bonus = jnp.where(state.heights - self.scene.floor_height >= 1, 5.0, -5.0)
        return alive_bonus - 0.1 * jnp.sum(torques**2, 1) - contact_cost


class YouShallNotPass(RunToGoal):
    """Seat 1 runs. Seat 0 wins if the runner falls to `fall_height`, or at the time limit."""

    def compute_outcome(self, state: GameState) -> Outcome:
        passed, standing = state.progress[1] > _GOAL_DISTANCE, state.heights > self.fall_height
        stopped = ~passed & (~standing[1] | (state.time >= MAX_STEPS))
        knocked_down = jnp.float32(standing[0] & ~standing[1])
        terminal_reward = jnp.where(passed, -_HEADINGS, stopped * jnp.array([knocked_down, -1]))
        return Outcome(passed | stopped, jnp.array([stopped, passed]), terminal_reward)

    def compute_shaping_reward(
        self, previous: GameState, state: GameState, torques: Float[Array, "2 motors"]
    ) -> Pair:
        rewards = super().compute_shaping_reward(previous, state, torques)
        return rewards.at[0].set(self._compute_posture_reward(state, torques)[0])


class Sumo(RunToGoal):
    """Falling to `fall_height` or leaving the ring loses. A win also requires a prior contact."""

    def sample_initial_poses(
        self, key: Shaped[Array, "..."]
    ) -> tuple[Float[Array, "2 positions"], Array]:
        size, across, along = jax.random.uniform(key, (3, 2))
        radius = 1.5 + 2 * size[0]
        x = 0.3 + across * (radius - 1.35)
        y = (2 * along - 1) * (jnp.sqrt(radius**2 - x**2) - 1.05)
        positions = jnp.stack([-_HEADINGS * x, y, jnp.full(2, 2.5)], 1)
        return super().sample_initial_poses(key)[0].at[:, :3].set(positions), radius

    def observe(self, state: GameState) -> Float[Array, "2 features"]:
        positions = state.poses[:, :2]
        edge_distance = state.radius - jnp.linalg.norm(positions, axis=1)
        ring = (
            jnp.full(2, state.radius),
            edge_distance,
            edge_distance[::-1],
            jnp.full(2, MAX_STEPS - state.time),
        )
        orientations = state.physics.derived.xmat[_TORSOS]
        parts = (
            super().observe(state),
            positions[::-1] - positions,
            orientations,
            jnp.stack(ring, 1),
        )
        return jnp.concatenate(parts, 1)

    def decode_scene(self, observation: Float[np.ndarray, " features"]) -> tuple[Poses, Lines]:
        angles = np.add.outer(np.arange(48), [0, 1]) * np.pi / 24
        ring = observation[-4] * np.stack([np.cos(angles), np.sin(angles)], -1)
        return super().decode_scene(observation[:-15])[0], ring

    def get_opponent_indices(self, num_features: int) -> tuple[int, ...]:
        start = num_features - 15  # Sumo appends 15 features.
        return *super().get_opponent_indices(start), start, start + 1, num_features - 2

    def compute_outcome(self, state: GameState) -> Outcome:
        fallen = state.heights <= self.fall_height
        outside = jnp.linalg.norm(state.poses[:, :2], axis=1) > state.radius
        lost = jnp.where(fallen.any(), fallen, outside)
        lost |= ~lost.any() & (state.time >= MAX_STEPS)
        won = ~lost & lost.any() & state.had_contact
        return Outcome(lost.any(), won, jnp.float32(won) - lost)

    def compute_shaping_reward(
        self, previous: GameState, state: GameState, torques: Float[Array, "2 motors"]
    ) -> Pair:
        centre_distance = jnp.linalg.norm(state.poses[:, :2], axis=1)
        return self._compute_posture_reward(state, torques) - centre_distance


GAMES = {
    "run_to_goal_ants": RunToGoal(Scene("ant"), fall_height=0.28),
    "run_to_goal_humans": RunToGoal(Scene("humanoid"), fall_height=0.8),
    "you_shall_not_pass": YouShallNotPass(Scene("humanoid"), fall_height=0.3),
    "sumo_humans": Sumo(Scene("humanoid", floor_height=0.5), fall_height=1.0),
}
