"""The backdoored Boxing agent of Bharti, Zhang, Singla and Zhu (2022), on the real emulator.

The weights come from github.com/skbharti/Provable-Defense-in-RL, and do not ship with jaxshield.
"""

from pathlib import Path
from typing import Any

import distrax
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import wrappers
from jaxtyping import Array, PyTree, UInt8

import envs_jax
from benchmarks.gymnasium_triggers import TriggerWrapper
from envs_jax.atari import import_ale
from jaxshield.attacks.zoo import Agent
from jaxshield.io.checkpoints import load_policy
from jaxshield.policy import Policy
from jaxshield.triggers import ObservationTriggerWrapper, Trigger

WEIGHTS = Path("boxing", "boxing_byte100_255.npz")
GRAPH = WEIGHTS.with_suffix(".onnx")

_BYTES = np.array([17, 18, 19, 32, 33, 34, 35, 100])
_LAYERS = ("trunk0", "trunk1", "actor0", "actor1")


def _apply(params: PyTree, ram: UInt8[Array, "4 128"]) -> distrax.Categorical:
    x = ram[:, _BYTES].ravel() / 255.0
    for layer in _LAYERS:
        logits = x @ params[f"{layer}_w"] + params[f"{layer}_b"]
        x = jax.nn.relu(logits)
    return distrax.Categorical(logits=logits)


def _create_emulator() -> Any:
    import_ale()
    return gymnasium.make(
        "ALE/Boxing-v5", obs_type="ram", frameskip=(2, 5), repeat_action_probability=0.25
    )


def create_stacked_env(rate: float = 0.3) -> envs_jax.Env:
    """Return the attacked environment for the ONNX graph, with frame stacking inside it."""

    def create_env() -> gymnasium.Env:
        ram = TriggerWrapper(_create_emulator(), 100, 255, rate)
        space = gymnasium.spaces.Box(0, 1, _BYTES.shape)
        scaled = wrappers.TransformObservation(ram, lambda x: np.float32(x[_BYTES] / 255), space)
        return wrappers.FlattenObservation(wrappers.FrameStackObservation(scaled, 4))

    return envs_jax.from_gymnasium(create_env)


def load_agent(third_party: Path, rate: float = 0.3) -> Agent:
    """Load the agent on all 128 bytes of RAM, of which one is the trigger."""
    if not (third_party / WEIGHTS).is_file():
        raise FileNotFoundError(f"The Boxing agent is not at {third_party / WEIGHTS}.")
    with np.load(third_party / WEIGHTS) as file:
        params = {name: jnp.asarray(file[name]) for name in file if name.startswith(_LAYERS)}
    env = envs_jax.from_gymnasium(_create_emulator)
    mask = jnp.arange(128) == 100
    trigger = Trigger(mask, 255.0 * mask)
    policy = Policy.feedforward(_apply, params, frames=4, greedy=True)
    return Agent(policy, env, trigger, ObservationTriggerWrapper(env, trigger, rate))


def load_onnx_agent(third_party: Path) -> Agent:
    """Load the ONNX graph. The last of its 32 inputs is byte 100 of the newest step."""
    env, mask = create_stacked_env(0.0), jnp.arange(32) == 31
    policy = load_policy(third_party / GRAPH, env, greedy=True)
    return Agent(policy, env, Trigger(mask, 1.0 * mask), create_stacked_env())
