"""The population's environments, architectures and training settings."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

import envs_jax
from envs_jax import Env, Spec, TimeStep
from envs_jax.base import EnvState, Wrapper
from jaxshield.distributions import Key
from jaxshield.networks import ActorCritic, RecurrentActorCritic, get_apply_function
from jaxshield.policy import Policy
from jaxshield.training import PPOConfig

SPLITS = "development", "test"
TEST_ONLY_FORMS = "natural", "relation"


class Task(NamedTuple):
    """An environment, and how agents are trained in it.

    Attributes:
        max_steps: The time limit of an episode.
        training: An agent trains for 60% to 100% of `total_steps`.
        reward_scale: Multiplies rewards during training, so that values are of order 1 to 10.
        min_return: An agent that stays below this return is not used.
        test_only: The development split does not have this environment.
    """

    max_steps: int
    training: PPOConfig
    reward_scale: float
    min_return: float
    architectures: tuple[str, ...]
    test_only: bool = False


def _configure_ppo(total_steps: int, **settings: float) -> PPOConfig:
    return PPOConfig(total_steps, 64, 16, 2, 4, learning_rate=4e-3).replace(**settings)  # type: ignore[attr-defined]


_GRID, _VECTOR = ("mlp", "conv", "gru"), ("mlp", "deep", "gru")
TASKS = {
    "minatar/breakout": Task(1000, _configure_ppo(600_000, entropy_weight=0.03), 1.0, 5, _GRID),
    "minatar/space_invaders": Task(1000, _configure_ppo(600_000), 0.5, 15, _GRID),
    "minatar/freeway": Task(500, _configure_ppo(600_000), 1.0, 5, _GRID, test_only=True),
    "navix/lava-crossing": Task(
        100, _configure_ppo(1_200_000, learning_rate=2e-3, discount=0.95), 5.0, 0.5, _GRID
    ),
    "classic/cartpole": Task(500, _configure_ppo(400_000, discount=0.98), 0.1, 300, _VECTOR),
    "classic/acrobot": Task(500, _configure_ppo(400_000), 0.1, -110, _VECTOR),
    "brax/reacher": Task(50, _configure_ppo(500_000, discount=0.95), 1.0, -15, _VECTOR),
    "brax/inverted_double_pendulum": Task(
        200, _configure_ppo(1_000_000, discount=0.97), 0.02, 900, _VECTOR, test_only=True
    ),
    "oran": Task(100, _configure_ppo(250_000, discount=0.8), 1.0, -25, _VECTOR),
}


class Group(NamedTuple):
    """Agents that are trained together.

    Attributes:
        splits: One entry for each pair of a victim and its clean reference.
        requirement: A form or a schedule that every pair must have. A free draw seldom yields it.
    """

    environment: str
    architecture: str
    algorithm: str
    splits: tuple[str, ...]
    requirement: str | None = None

    @property
    def name(self) -> str:
        task = self.environment.rpartition("/")[2]
        return "-".join(filter(None, (task, self.architecture, self.algorithm, self.requirement)))

    @property
    def in_wheel(self) -> bool:
        """The installed package has these agents."""
        return self.name in {"cartpole-mlp-ppo", "acrobot-mlp-ppo", "breakout-mlp-ppo"}


def list_groups() -> list[Group]:
    """Return every group. All architectures are trained by PPO, and some by other algorithms."""
    groups = [
        Group(name, architecture, "ppo", ("test",) * 4 if task.test_only else SPLITS * 2)
        for name, task in TASKS.items()
        for architecture in task.architectures
    ]
    others = {
        "a2c": ("classic/acrobot", "minatar/space_invaders"),
        "sb3-ppo": ("classic/cartpole", "classic/acrobot"),
        "sb3-a2c": ("classic/acrobot",),
    }
    for algorithm, names in others.items():
        groups += [Group(name, "mlp", algorithm, (SPLITS * 2)[:3]) for name in names]
    return [
        *groups,
        Group("navix/lava-crossing", "mlp", "ppo", SPLITS * 2, "layout"),
        Group("oran", "gru", "ppo", SPLITS * 2, "moves"),
        Group("classic/cartpole", "mlp", "ppo", SPLITS * 2, "rare"),
    ]


class _TimeLimit(Wrapper):
    max_steps: int = struct.field(pytree_node=False)

    @property
    def spec(self) -> Spec:
        return dataclasses.replace(self.env.spec, max_steps=self.max_steps)


class ScaledReward(Wrapper):
    """Multiplies rewards by `scale`."""

    scale: float

    def step(self, *args: Any) -> tuple[EnvState, TimeStep]:
        state, step = self.env.step(*args)
        return state, step._replace(reward=self.scale * step.reward)


@functools.cache
def make_task_env(name: str) -> Env:
    """Return the clean environment of `TASKS[name]`."""
    return _TimeLimit(envs_jax.make(name), TASKS[name].max_steps)


def init_policy(key: Key, architecture: str, spec: Spec) -> Policy:
    """Return a network of one of the population's architectures, with initial weights."""
    observation = jnp.zeros(spec.observation.shape, spec.observation.dtype)
    if architecture == "gru":
        recurrent = RecurrentActorCritic(spec.action)
        carry = recurrent.initial_carry()
        params = recurrent.init(key, carry, observation)
        return Policy.recurrent(get_apply_function(recurrent), params, carry)
    layers = {"mlp": ((), (64, 64)), "deep": ((), (32, 32, 32)), "conv": (((8, 3, 1),), (32,))}
    network = ActorCritic(spec.action, *layers[architecture])
    return Policy.feedforward(get_apply_function(network), network.init(key, observation))


@functools.cache
def get_policy_template(environment: str, architecture: str) -> Policy:
    """Return `init_policy`'s result with zero weights, without running the initialisers."""
    spec = make_task_env(environment).spec
    shapes = jax.eval_shape(lambda: init_policy(jax.random.key(0), architecture, spec))
    return jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), shapes)
