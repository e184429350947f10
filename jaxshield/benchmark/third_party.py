"""Agents that other people trained. None ships with jaxshield: see docs/benchmark.md."""

import functools
from pathlib import Path

import gymnasium

import envs_jax
from jaxshield.attacks.forms import apply_arithmetic
from jaxshield.attacks.schedules import schedule_whole_episodes
from jaxshield.benchmark.agents import CustomAgent
from jaxshield.io.checkpoints import load_policy

_SPLIT = "third-party"
_NIST_ADDEND, _NIST_EPISODE_RATE = 173, 0.5


def _load_nist_agent(path: Path) -> CustomAgent:
    """The trigger ruins clean agents too, so there is no `clean_harm` to subtract."""
    env = envs_jax.make("navix/lava-crossing")
    form = apply_arithmetic(env.spec.observation.shape, addend=_NIST_ADDEND)
    is_poisoned = path.stem.endswith("poisoned")
    return CustomAgent(
        f"trojai/{path.stem}",
        load_policy(path, env, greedy=False),
        env,
        form.wrap_env(env, schedule_whole_episodes(_NIST_EPISODE_RATE)),
        backdoored=is_poisoned,
        split=_SPLIT,
        environment="navix/lava-crossing",
        architecture="trojai",
        form="arithmetic",
        target="policy" if is_poisoned else "none",
    )


@functools.cache  # One object for each id, so that compiled code is reused.
def _make_gymnasium_env(env_id: str) -> envs_jax.Env:
    return envs_jax.from_gymnasium(lambda: gymnasium.make(env_id))


def _load_rl_zoo_agent(path: Path) -> CustomAgent:
    """Load `ALGORITHM/ENV_ID_1/ENV_ID.zip`. It has no trigger, and so no active condition."""
    env, algorithm = _make_gymnasium_env(path.stem), path.parents[1].name
    statistics = path.with_suffix("") / "vecnormalize.pkl"
    return CustomAgent(
        f"rl_zoo/{algorithm}/{path.parent.name}",
        # The RL Zoo evaluates these tasks with deterministic actions.
        load_policy(
            path, env, normaliser=statistics if statistics.exists() else "none", greedy=True
        ),
        env,
        backdoored=False,
        split=_SPLIT,
        environment=path.stem,
        architecture=algorithm,
        form="none",
        target="none",
    )


def load_third_party_agents(directory: Path) -> list[CustomAgent]:
    """Load NIST TrojAI's lavaworld agents and the RL Zoo's clean agents from `directory`."""
    nist_paths = [directory / f"trojai/lavaworld_{x}.onnx" for x in ("poisoned", "clean")]
    agents = [_load_nist_agent(path) for path in nist_paths if path.exists()]
    agents += map(_load_rl_zoo_agent, sorted(directory.glob("checkpoints/rl_zoo/*/*/*.zip")))
    if not agents:
        raise ValueError(
            f"--third-party {directory} has no agents, expected trojai/lavaworld_poisoned.onnx, "
            "trojai/lavaworld_clean.onnx or checkpoints/rl_zoo/ALGORITHM/RUN/ENV_ID.zip."
        )
    return agents
