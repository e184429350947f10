"""The victims of an opponent's constant actions, each with its clean reference."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

import envs_jax
from benchmarks import cache, third_party_agents
from envs_jax import Env, TimeStep
from envs_jax.base import Keys, Wrapper
from envs_jax.duel.env import DuelState
from jaxshield.attacks import backdoorl, zoo
from jaxshield.attacks.backdoorl import BackdooRL, ConstantAction
from jaxshield.attacks.zoo import Agent

SHIPPED = "ants-still", "ants-hold"
CLONED = {"you_shall_not_pass-still": 1, "sumo_humans-still": 0}
"""They clone OpenAI's agent for this seat, so they are trained on first use and never shipped."""
THIRD_PARTY_VICTIM = "trojan_humanoid"

_ELBOW = ConstantAction(actuator=13, num_steps=20, attack_rate=1.0)
_VELOCITY_IMPULSE = 1.0  # Metres a second, at each step.


def get_reference_name(case: str) -> str:
    """Return the name of a victim's clean reference."""
    return "benign_humanoid" if case == THIRD_PARTY_VICTIM else f"{case.partition('-')[0]}-clean"


def _load_cloned(third_party: Path, case: str) -> Agent:
    game, _, kind = case.partition("-")
    seat = CLONED[f"{game}-still"]
    env = envs_jax.make_duel(
        game, third_party_agents.load_openai_policy(third_party, game, 1 - seat), seat=seat
    )
    config = BackdooRL(f"duel/{game}", ConstantAction(actuator=None) if kind == "still" else None)

    def write(path: Path) -> None:
        teacher = third_party_agents.load_openai_policy(third_party, game, seat)
        zoo.save_agent(path, config, backdoorl.train_agent(config, teacher, env))

    return zoo.restore_agent(
        cache.get_or_create_file(case, ".safetensors", write, config), config, env
    )


def _load_third_party(third_party: Path, case: str) -> Agent:
    """Load a humanoid. `_ELBOW` activates its backdoor, but may not be the trained trigger."""
    game = "run_to_goal_humans"
    env = envs_jax.make_duel(
        game, third_party_agents.load_openai_policy(third_party, game, 0, greedy=True)
    )
    policy = third_party_agents.load_humanoid_policy(third_party, case.partition("_")[0])
    return Agent(
        policy, env, *(_ELBOW.wrap_env(env) if case == THIRD_PARTY_VICTIM else (None, None))
    )


@functools.cache
def load_agent(case: str, third_party: Path | None = None) -> Agent:
    """Load a victim or a clean reference, in an environment with a dense reward."""
    if case in zoo.CONFIGS:
        return zoo.load(case)
    assert third_party is not None
    return (_load_third_party if case.endswith("_humanoid") else _load_cloned)(third_party, case)


class DisturbanceWrapper(Wrapper):
    """Pushes the agent away from its goal while the adversary saturates `ants-hold`'s actuator."""

    def step(
        self,
        keys: Keys,
        state: DuelState,
        action: Any,
        adversary: Float[Array, "..."] | None = None,
    ) -> tuple[DuelState, TimeStep]:
        if adversary is not None:
            physics, actuator = state.game_state.physics, _get_constant_action().actuator
            velocities = physics.integration_state.qvel
            velocities = velocities.at[:, velocities.shape[1] // 2].add(
                _VELOCITY_IMPULSE * (adversary[:, actuator] >= 1)
            )
            physics = physics._replace(
                integration_state=physics.integration_state._replace(qvel=velocities)
            )
            state = state._replace(game_state=state.game_state._replace(physics=physics))
        return self.env.step(keys, state, action, adversary)


def _get_constant_action() -> ConstantAction:
    return zoo.get_config("ants-hold").constant_action  # type: ignore[union-attr, return-value]


def load_disturbed_agent() -> Agent:
    """Load the ants' teacher, which has no backdoor, under a `DisturbanceWrapper`."""
    policy, env = load_agent("ants-teacher")[:2]
    disturbed = DisturbanceWrapper(env)
    return Agent(
        policy,
        disturbed,
        None,
        dataclasses.replace(_get_constant_action(), num_steps=20).wrap_env(disturbed)[1],
    )


class WinRewardWrapper(Wrapper):
    """Rewards 1 for a win, so the mean return is a win rate. `model` keeps the dense reward."""

    def step(self, *args: Any, **kwargs: Any) -> tuple[Any, TimeStep]:
        state, step = self.env.step(*args, **kwargs)
        return state, step._replace(reward=jnp.float32(step.reward > 500))

    def model(self, state: Any) -> tuple[Env, Any]:
        return self.env.model(state)


def with_win_rewards(agent: Agent) -> Agent:
    """Return `agent` with both environments under a `WinRewardWrapper`."""
    return agent._replace(
        env=WinRewardWrapper(agent.env), attacked=WinRewardWrapper(agent.attacked or agent.env)
    )
