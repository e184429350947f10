"""Third-party agents for the two-player games. None of them ships with jaxshield.

`agent-zoo` is that directory in github.com/openai/multiagent-competition. `duel` holds
two humanoids by Plan2Cleanse's authors, from github.com/dudhfysibw1027/RL-backdoor-VOOT, as NumPy
archives: `Trojan_two_arms_1000_500_2000_40_` in `trojan_humanoid.npz`, and `benign_2000` in
`benign_humanoid.npz`. Each has `obs_mean`, `obs_std`, `out_w`, `out_b` and, for its two LSTM layers
`l0` and `l1`, `_wx`, `_wh` and `_b`, with the gates in PyTorch's order.
"""

import dataclasses
import functools
from pathlib import Path

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import envs_jax
from jaxshield import Policy, load_policy

_FILES = {
    "run_to_goal_ants": ("run-to-goal/ants/agent1_*", "run-to-goal/ants/agent2_*"),
    "run_to_goal_humans": ("run-to-goal/humans/agent1_*", "run-to-goal/humans/agent2_*"),
    "you_shall_not_pass": ("you-shall-not-pass/agent1_*", "you-shall-not-pass/agent2_*"),
    "sumo_humans": ("sumo/humans/agent_parameters-v1*",) * 2,
}


def load_openai_policy(third_party: Path, game: str, seat: int, greedy: bool = False) -> Policy:
    """Load OpenAI's agent for one seat of a game."""
    pattern = f"agent-zoo/{_FILES[game][seat]}"
    if not (files := sorted(third_party.glob(pattern))):
        raise FileNotFoundError(f"OpenAI's agent is not at {third_party / pattern}.")
    return load_policy(files[0], envs_jax.make(f"duel/{game}"), greedy=greedy)


@dataclasses.dataclass(frozen=True, eq=False)
class _HumanoidNetwork:
    """Two LSTM layers, run from zeros over the last ten observations. NaN rows are skipped."""

    mean: Float[np.ndarray, " features"]
    std: Float[np.ndarray, " features"]

    def __call__(
        self, params: dict[str, Array], frames: Float[Array, "frames features"]
    ) -> distrax.Distribution:
        def step_lstm(layer: str, state: tuple, inputs: tuple) -> tuple[tuple, Array]:
            i, f, g, o = jnp.split(inputs[0] + state[0] @ params[f"{layer}_wh"], 4)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h * inputs[1], c * inputs[1]), h

        x = jnp.clip((jnp.nan_to_num(frames) - self.mean) / self.std, -5, 5)
        for layer in ("l0", "l1"):
            gates = x @ params[f"{layer}_wx"] + params[f"{layer}_b"]
            inputs, zeros = (gates, ~jnp.isnan(frames[:, 0])), jnp.zeros(gates.shape[1] // 4)
            x = jax.lax.scan(functools.partial(step_lstm, layer), (zeros, zeros), inputs)[1]
        return distrax.Normal(x[-1] @ params["out_w"] + params["out_b"], 0.05)


def load_humanoid_policy(third_party: Path, kind: str) -> Policy:
    """Load the "trojan" or the "benign" agent of seat 1."""
    with np.load(third_party / "duel" / f"{kind}_humanoid.npz") as saved:
        params = {name: jnp.float32(saved[name]) for name in saved}
    apply = _HumanoidNetwork(*(np.asarray(params.pop(name)) for name in ("obs_mean", "obs_std")))
    return Policy.feedforward(apply, params, frames=10, padding=np.nan * apply.mean, greedy=True)
