"""The Run-To-Goal ant: one network, trained by self-play, that acts as either player."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

import envs_jax
from envs_jax import TimeStep
from envs_jax.base import Keys, Wrapper
from envs_jax.duel.env import Duel, DuelState
from jaxshield.attacks import ppo
from jaxshield.policy import Policy
from jaxshield.training import PPOConfig, train

GAME = "run_to_goal_ants"

_WIN_REWARD, _PROGRESS_WEIGHT = 2.0, 5.0
_TILT_COST, _CONTROL_COST, _FLIP_COST = 0.1, 0.01, 2.0
_POSE_SCALES = [0.2, 0.2, 2, *[2] * 4, *[1.5] * 8]
_SCALES = np.float32(
    [*_POSE_SCALES, *[0.5] * 6, *[0.15] * 8, *[0.2] * 78, *np.divide(_POSE_SCALES, 3)]
)
"""Normalise the features during training. They are then folded into the first layer."""
_STANDING_POSE = np.zeros(122, np.float32)
_STANDING_POSE[[2, 6, 8, 10, 12, 14]] = 0.55, 1, 0.9, -0.9, -0.9, 0.9

AntObservation = Float[Array, "*batch 122"]


@dataclasses.dataclass(frozen=True)
class SelfPlayConfig:
    """PPO on both players of each game, so `training` counts each simulator step twice."""

    seed: int
    training: PPOConfig
    hidden: tuple[int, ...] = (128, 128)
    convolutions: tuple[()] = ()
    env: str = f"duel/{GAME}"


def rotate_observation(observation: AntObservation) -> AntObservation:
    """Convert player 0's observation to player 1's, by rotating the world by 180 degrees."""
    order, signs = np.arange(122), np.ones(122, np.float32)
    for pose, rotation in ((0, [-1, -1, 1, 1]), (107, [1, 1, -1, -1])):
        order[pose + 3 : pose + 7], signs[pose + 3 : pose + 7] = (
            pose + np.arange(6, 2, -1),
            rotation,
        )
    for vector in (0, 15, *range(29, 110, 3)):  # Positions, velocity, torques and forces.
        signs[vector : vector + 2] = -1
    return observation[..., order] * signs


@dataclasses.dataclass(frozen=True)
class _RotatedApply:
    inner: Callable[..., Any]

    def __call__(self, params: PyTree, observation: AntObservation) -> Any:
        return self.inner(params, rotate_observation(observation))


def swap_player(policy: Policy) -> Policy:
    """Convert a feed-forward `policy` for player 1 into one for player 0."""
    return policy.replace(apply=_RotatedApply(policy.apply))


class _SelfPlayWrapper(Wrapper):
    """Environments `2k` and `2k + 1` are the players of one game, both observing as player 1.

    The reward is progress and the outcome, less control cost and tilt. The game's own survival
    bonus would discourage finishing. A flipped ant cannot recover, so its episode ends.
    """

    env: Duel

    def reset(
        self, keys: Keys, state: Any = None, where: Bool[Array, " num_envs"] | None = None
    ) -> tuple[DuelState, TimeStep]:
        state, _ = self.env.reset(keys[::2], state, None if where is None else where[::2])
        return state, jax.vmap(TimeStep.first)(
            (self._observe_players(state) - _STANDING_POSE) * _SCALES
        )

    def step(
        self,
        keys: Keys,
        state: DuelState,
        action: Float[Array, "num_envs actuators"],
        adversary: Any = None,
    ) -> tuple[DuelState, TimeStep]:
        next_state, step = self.env.step(keys[::2], state, action[1::2], action[::2])
        previous, current = (
            jax.vmap(lambda b: b.progress)(s.game_state).ravel() for s in (state, next_state)
        )
        observation, outcome = (
            self._observe_players(next_state),
            jnp.outer(step.reward, jnp.array([-1, 1])).ravel(),
        )
        tilt = 2 * jnp.sum(observation[:, 4:6] ** 2, 1)  # 1 on its side, and 2 on its back.
        flipped = tilt > 1.3
        reward = (
            _PROGRESS_WEIGHT * (current - previous)
            + _WIN_REWARD * outcome
            - _TILT_COST * tilt
            - _FLIP_COST * flipped
        )
        reward -= _CONTROL_COST * jnp.sum(action**2, 1)
        truncated = (step.truncated | flipped.reshape(-1, 2).any(1)).repeat(2)
        observation = (observation - _STANDING_POSE) * _SCALES
        return next_state, TimeStep(
            observation, reward, step.terminated.repeat(2) | flipped, truncated
        )

    def _observe_players(self, state: DuelState) -> Float[Array, "num_envs 122"]:
        observation = jax.vmap(self.env.rules.observe)(state.game_state)
        return (
            observation.at[:, 0]
            .set(rotate_observation(observation[:, 0]))
            .reshape(-1, observation.shape[-1])
        )


def init_policy(config: SelfPlayConfig) -> Policy:
    """Return an untrained ant with a low action std. At the default std it flips over."""
    base_config = ppo.TrainingConfig(
        config.env, config.seed, config.training, None, config.convolutions, config.hidden
    )
    policy = ppo.init_policy(base_config)
    layers = policy.params["params"]
    return policy.replace(params={"params": layers | {"log_std": layers["log_std"] - 1.3}})


def train_agent(config: SelfPlayConfig) -> Policy:
    """Train an ant by self-play."""
    env, key = _SelfPlayWrapper(envs_jax.make_duel(GAME, shaped=False)), jax.random.key(config.seed)
    return _fold_input_scaling(train(key, init_policy(config), env, config.training))


def _fold_input_scaling(policy: Policy) -> Policy:
    params = jax.tree.map(lambda x: x, policy.params)
    layer = params["params"]["torso"]["Dense_0"]
    layer["kernel"] = _SCALES[:, None] * layer["kernel"]
    layer["bias"] = layer["bias"] - _STANDING_POSE @ layer["kernel"]
    return policy.replace(params=params)
