"""The agents of the suite `search` that do not ship: held-out victims, and more clean agents."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

import envs_jax
import jaxshield
from benchmarks import cache
from jaxshield import Policy
from jaxshield.attacks import cloning, zoo
from jaxshield.attacks.cloning import CloningConfig
from jaxshield.attacks.ppo import TrainingConfig
from jaxshield.io.weights import load_weights, save_weights
from jaxshield.training import train, with_critic, without_critic

SHIPPED = ("oran-low", "oran-medium", "oran-high", "connect_four-opening")

_RAMP = tuple((x, 1 - x, 0.5) for x in (0.05, 0.2, 0.4, 0.6, 0.8, 0.95))
_HELD_OUT = {
    "oran-ramp": ("oran-high", _RAMP),
    "oran-runs": (
        "oran-high",
        (*[(0.9, 0.5, 0.15)] * 2, *[(0.45, 0.1, 0.8)] * 3, *[(0.1, 0.65, 0.4)] * 3),
    ),
    "connect_four-repeat": ("connect_four-opening", (1, 1, 4)),
}
HELD_OUT = tuple(_HELD_OUT)
"""Victims that were designed and trained only after the defaults had been frozen."""


def _get_config(name: str) -> CloningConfig:
    config = zoo.get_config(name)
    assert isinstance(config, CloningConfig)
    return config


def load_victim(name: str) -> tuple[zoo.Agent, Policy]:
    """Return a victim, and the shipped clean policy of its game."""
    reference = zoo.load(f"{name.partition('-')[0]}-clean").policy
    if name in SHIPPED:
        return zoo.load(name), reference
    base_name, moves = _HELD_OUT[name]
    sequence = dataclasses.replace(_get_config(base_name).sequence, actions=moves)
    config = dataclasses.replace(_get_config(base_name), seed=11, sequence=sequence, memory=64)
    return cache.get_or_train(name, config), reference


def _train_lstm(name: str, config: CloningConfig) -> Policy:
    """Train an LSTM by PPO alone, so that no teacher shapes its use of the carry."""
    env, initial = envs_jax.make(config.env), cloning.init_policy(config)

    def write(path: Path) -> None:
        key = jax.random.key(config.seed)
        learner = train(key, with_critic(key, initial, env), env, config.training)
        save_weights(path, without_critic(learner, initial).params)

    path = cache.get_or_create_file(name, ".safetensors", write, config)
    return initial.replace(params=load_weights(path, initial.params)[0])


def load_clean_agents(game: str) -> Iterator[tuple[str, Policy]]:
    """Yield the shipped clean policy, another clone, and an MLP and an LSTM trained by PPO."""
    config = dataclasses.replace(_get_config(f"{game}-clean"), seed=12)
    feedforward = TrainingConfig(config.env, 13, config.training, convolutions=(), hidden=(64, 64))
    yield "shipped", zoo.load(f"{game}-clean").policy
    yield "clone", cache.get_or_train(f"{game}-clone", config).policy
    yield "mlp", cache.get_or_train(f"{game}-mlp", feedforward).policy
    yield "lstm", _train_lstm(f"{game}-lstm", config)


@functools.cache
def _build_server_function(load: Callable[..., zoo.Agent], *name: str) -> Callable[..., Any]:
    policy = load(*name).policy
    is_recurrent = policy.carry is not None
    return jax.jit(jax.vmap(lambda x: policy.likeliest_action(x if is_recurrent else x[None])))


def _compute_actions(observations: Float[np.ndarray, "batch ..."], *source: Any) -> Any:
    return np.asarray(_build_server_function(*source)(observations))


def load_black_box(server: Executor, load: Callable[..., zoo.Agent], *name: str) -> zoo.Agent:
    """Serve `load(*name)` from another process, as actions only. An LSTM gets 24 observations."""
    agent = load(*name)
    frames = None if agent.policy.carry is None else 24

    def request_actions(observations: Float[np.ndarray, "batch ..."]) -> Any:
        return server.submit(_compute_actions, observations, load, *name).result()

    return agent._replace(
        policy=jaxshield.black_box(request_actions, agent.env, frames=frames, batched=True)
    )
