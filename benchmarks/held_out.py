"""Victims that were designed and trained only after the defaults had been frozen."""

import dataclasses
from typing import Any

import distrax
import flax.linen as nn
import jax
from gymnax.environments.minatar.space_invaders import MinSpaceInvaders
from jaxtyping import Array, Float, PyTree

import envs_jax
from benchmarks import cache
from jaxshield import Policy
from jaxshield.attacks import zoo
from jaxshield.attacks.backdoors import Backdoor, Patch
from jaxshield.attacks.ppo import TrainingConfig
from jaxshield.distributions import Key

_BREAKOUT, _INVADERS = zoo.get_config("breakout-clean"), zoo.get_config("space_invaders-clean")
assert isinstance(_BREAKOUT, TrainingConfig) and isinstance(_INVADERS, TrainingConfig)
_MLP = dataclasses.replace(_INVADERS, convolutions=(), hidden=(64, 64))

_CONVOLUTIONAL = {
    "breakout-equals": dataclasses.replace(
        _BREAKOUT, backdoor=Backdoor(Patch("#### .... ####", 4, 5, (0, 2), value=0.6), target=1)
    ),
    "space_invaders-checks": dataclasses.replace(
        _INVADERS, backdoor=Backdoor(Patch("#0# 0#0 #0#", 1, 6, (1, 4)), target=1, attack_rate=0.2)
    ),
}
_MLP_BACKDOOR = Backdoor(Patch("#. #. ##", 5, 1, (0,), value=2.0), target=0, attack_rate=0.3)

CASES = {
    "breakout-equals": "breakout-clean",
    "space_invaders-checks": "space_invaders-clean",
    "user-mlp": "user-mlp-clean",
}
"""Each victim, and its clean reference."""


class _AttackedInvaders(MinSpaceInvaders):
    """A user's own simulator, with the attack inside it and so hidden from every defence."""

    def __init__(self) -> None:
        super().__init__()
        self._trigger = _MLP_BACKDOOR.patch.build_trigger(self.obs_shape)

    def step_env(self, key: Key, state: Any, action: Any, params: Any) -> tuple:
        observation, *rest = super().step_env(key, state, action, params)
        is_triggered = jax.random.bernoulli(key, _MLP_BACKDOOR.attack_rate)
        return self._trigger.stamp(observation, is_triggered), *rest


def _apply_mlp(layers: PyTree, observation: Float[Array, "10 10 6"]) -> distrax.Categorical:
    x = observation.ravel()
    for layer in layers[:-1]:
        x = nn.relu(x @ layer["kernel"] + layer["bias"])
    return distrax.Categorical(logits=x @ layers[-1]["kernel"] + layers[-1]["bias"])


def _convert_to_plain_function(agent: zoo.Agent) -> zoo.Agent:
    """Keep only the actor's weights, behind a plain function, in `_AttackedInvaders`."""
    weights = agent.policy.params["params"]
    policy = Policy.feedforward(_apply_mlp, [*weights["torso"].values(), weights["actor"]])
    return agent._replace(policy=policy, attacked=envs_jax.from_gymnax(_AttackedInvaders()))


def load_agent(name: str) -> zoo.Agent:
    """Load one of `CASES` or its clean reference, trained on first use if it is not shipped."""
    if name in zoo.CONFIGS:
        return zoo.load(name)
    if name in _CONVOLUTIONAL:
        return cache.get_or_train(name, _CONVOLUTIONAL[name])
    backdoor = {"user-mlp": _MLP_BACKDOOR, "user-mlp-clean": None}[name]
    return _convert_to_plain_function(
        cache.get_or_train(name, dataclasses.replace(_MLP, backdoor=backdoor))
    )
