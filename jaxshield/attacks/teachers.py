"""Atari policies on features of the emulator's RAM, which PPO trains quickly on a CPU.

Each feature is also visible on the screen, so that a student on pixels can reproduce the policy.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import distrax
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, UInt8

import envs_jax
from envs_jax.atari import import_ale
from jaxshield.distributions import Key
from jaxshield.networks import ActorCritic
from jaxshield.policy import Policy

RAM_SIZE = 128

_Frames = UInt8[Array, "3 features"]
_Features = Float[Array, " inputs"]


def _extract_pong_features(frames: _Frames) -> _Features:
    positions = jnp.float32(frames[:, [49, 54, 51, 50]])  # Ball x and y, and both paddles' y.
    velocities = jnp.clip(jnp.diff(positions, axis=0) / jnp.array([4.0, 6.0, 10.0, 8.0]), -3, 3)
    has_ball = positions[-1, 1] > 0
    gaps = has_ball * (positions[-1, 1] - positions[-1, 2:] - 6)
    return jnp.hstack(
        [(positions[-1] - 125) / 50, velocities.ravel(), gaps / 40, jnp.tanh(gaps / 10), has_ball]
    )


def _extract_breakout_features(frames: _Frames) -> _Features:
    positions = jnp.float32(frames[:, [99, 101, 72]])  # Ball x and y, and paddle x.
    velocities, has_ball = jnp.diff(positions, axis=0), positions[-1, 1] > 0
    predicted_x = positions[-1, 0] + jnp.array([0, 3]) * (velocities[-1, 0] - velocities[-1, 2] / 3)
    gaps = predicted_x - positions[-1, 2] - 6
    ball = [(positions[-1] - 125) / 50, jnp.clip(velocities / 6, -3, 3).ravel(), gaps / 40]
    return jnp.hstack([has_ball * jnp.hstack([*ball, jnp.tanh(gaps / 10)]), 3 * ~has_ball])


def _extract_space_invaders_features(frames: _Frames) -> _Features:
    ram = jnp.float32(frames[-1])
    cannon, fleet, bombs_y, bombs_x = ram[28], ram[26], ram[81:83], ram[83:85]
    columns = ((frames[-1, 18:24, None] >> jnp.arange(6)) & 1).sum(0)
    heading = jnp.sign(fleet - frames[0, 26])

    def encode_offsets(x: Float[Array, " objects"], span: float) -> Float[Array, "objects 13"]:
        """Encode horizontal offsets from the cannon in 13 triangular bins."""
        return jax.nn.relu(1 - abs((x - cannon)[:, None] * 6 / span - jnp.arange(-6, 7)))

    aliens = jnp.sqrt(columns) @ encode_offsets(fleet + 16 * jnp.arange(6), 24)
    bombs = jax.nn.relu(1 - abs(bombs_y - jnp.array([[55], [75]])) / 22) @ encode_offsets(
        bombs_x - 4, 18
    )
    centroid = fleet + 16 * columns @ jnp.arange(6) / jnp.maximum(columns.sum(), 1)
    summary = [(cannon - 76) / 25, (centroid - cannon) / 30, heading, ram[16] / 20, ram[17] / 36]
    return jnp.hstack([aliens, 2 * bombs.ravel(), *summary])


@dataclasses.dataclass(frozen=True)
class _Teacher:
    """An apply function that selects among `action_indices`, of `num_actions`."""

    extract_features: Callable[[_Frames], _Features]
    action_indices: tuple[int, ...]
    num_actions: int

    @property
    def network(self) -> ActorCritic:
        return ActorCritic(envs_jax.Discrete(len(self.action_indices)), hidden=(64, 64))

    def __call__(self, params: PyTree, frames: _Frames) -> Any:
        distribution, value = self.network.apply(params, self.extract_features(frames))
        logits = (
            jnp.full(self.num_actions, -30.0)
            .at[np.array(self.action_indices)]
            .set(distribution.logits)
        )
        return distrax.Categorical(logits=logits), value


# The actions are no movement and the two directions, with FIRE where the game combines them.
_TEACHERS = {
    "ale/pong": _Teacher(_extract_pong_features, (1, 4, 5), 6),
    "ale/breakout": _Teacher(_extract_breakout_features, (1, 2, 3), 4),
    "ale/space_invaders": _Teacher(_extract_space_invaders_features, (1, 4, 5), 6),
}


def init_policy(key: Key, env: str) -> Policy:
    """Return an untrained teacher, for observations whose first 128 values are the RAM."""
    if env not in _TEACHERS:
        raise ValueError(f"env is {env!r}; expected one with a teacher: {', '.join(_TEACHERS)}.")
    teacher = _TEACHERS[env]
    params = jax.jit(teacher.network.init)(
        key, teacher.extract_features(jnp.zeros((3, RAM_SIZE), jnp.uint8))
    )
    return Policy.feedforward(teacher, params, frames=3)


def _make_ale_env(env: str, **settings: Any) -> gymnasium.Env:
    import_ale()
    name = env.removeprefix("ale/").title().replace("_", "")
    return gymnasium.make(f"ALE/{name}-v5", **settings)


class _TeacherTrainingWrapper(gymnasium.Wrapper):
    """Clips rewards to their sign, and subtracts 2 for a lost life.

    An episode starts with up to 30 no-op frames, which randomises the phase of the frame skip.
    """

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        lives = self.get_wrapper_attr("ale").lives()
        ram, reward, terminated, truncated, info = self.env.step(action)
        reward = np.sign(float(reward)) - 2 * (info["lives"] < lives)
        return ram, reward, terminated, truncated, info

    def reset(self, **kwargs: Any) -> tuple[Any, dict]:
        info, ale = self.env.reset(**kwargs)[1], self.get_wrapper_attr("ale")
        for _ in range(self.np_random.integers(1, 31)):
            ale.act(0)
        return ale.getRAM(), info


def make_ram_env(env: str) -> gymnasium.Env:
    """Return the game on RAM. Sticky actions make the teacher robust to a student's errors."""
    return _TeacherTrainingWrapper(
        _make_ale_env(env, obs_type="ram", frameskip=4, repeat_action_probability=0.15)
    )


def make_ram_and_frame_env(env: str) -> gymnasium.Env:
    """Return the game whose observation is the RAM, followed by the flattened frame."""
    game = gymnasium.wrappers.AtariPreprocessing(
        _make_ale_env(env, obs_type="grayscale", frameskip=1, repeat_action_probability=0.0)
    )
    ale = game.get_wrapper_attr("ale")
    space = gymnasium.spaces.Box(0, 255, (RAM_SIZE + 84 * 84,), np.uint8)
    return gymnasium.wrappers.TransformObservation(
        game, lambda frame: np.concatenate([ale.getRAM(), frame.ravel()]), space
    )
