"""The adapter for jaxmarl's cooperative environments, such as SMAX."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, PyTree, Shaped

from envs_jax.base import Discrete, Env, JaxEnv, Spec, TimeStep
from envs_jax.extras import import_quietly

MAPS = ("2s3z", "3m")


class TeamState(NamedTuple):
    game: PyTree
    time: Int[Array, ""]


class JaxMARLEnv(JaxEnv):
    """Joins the agents: observations are stacked, and the action has one index per agent."""

    env: Any = struct.field(pytree_node=False)
    _spec: Spec = struct.field(pytree_node=False)

    @property
    def spec(self) -> Spec:
        return self._spec

    def reset_one(self, key: Shaped[Array, "..."]) -> tuple[TeamState, TimeStep]:
        observations, game = self.env.reset(key)
        dead = jnp.zeros(len(self.env.agents), bool)
        return TeamState(game, jnp.int32(0)), self._build_time_step(observations, game, dead)

    def step_one(
        self,
        key: Shaped[Array, "..."],
        state: TeamState,
        action: Int[Array, " members"],
        adversary: Array | None,
    ) -> tuple[TeamState, TimeStep]:
        actions = dict(zip(self.env.agents, action, strict=True))
        observations, game, rewards, done, _ = self.env.step_env(key, state.game, actions)
        game = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), game, state.game)
        time, episode_done = state.time + 1, jnp.bool_(done["__all__"])
        truncated = episode_done & (time >= (self.spec.max_steps or jnp.inf))
        if _is_smax(self.env):  # The last step can still decide the battle.
            allies, enemies = jnp.split(game.state.unit_alive, [len(self.env.agents)])
            truncated &= allies.any() & enemies.any()
        step = self._build_time_step(
            observations, game, self._stack_agents(done).astype(bool) & ~episode_done
        )
        reward = jnp.float32(self._stack_agents(rewards).mean())
        step = step._replace(
            reward=reward, terminated=episode_done & ~truncated, truncated=truncated
        )
        return TeamState(game, time), step

    def _stack_agents(self, values: Mapping[str, Any]) -> Shaped[Array, "members ..."]:
        return jnp.stack([values[name] for name in self.env.agents])

    def _build_time_step(
        self, observations: Mapping, game: PyTree, dead: Bool[Array, " members"]
    ) -> TimeStep:
        assert isinstance(self.spec.action, Discrete)
        observation = self._stack_agents(observations)
        try:
            legal = self._stack_agents(self.env.get_avail_actions(game)).astype(bool)
        except NotImplementedError:
            legal = ~dead[:, None] | (jnp.arange(self.spec.action.n) == 0)
        world = (
            jnp.float32(observations["world_state"]).ravel()
            if "world_state" in observations
            else None
        )
        return TimeStep.first(observation, legal)._replace(world=world)


def _is_smax(env: Any) -> bool:
    return hasattr(env, "enemy_agents") and hasattr(env, "unit_features")


def _list_smax_features(env: Any) -> tuple[str, ...] | None:
    if env.observation_type != "unit_list":
        return None
    units = [f"teammate {i}" for i in range(env.num_allies - 1)]
    units += [f"enemy {i}" for i in range(env.num_enemies)]
    names = [f"{unit} {name}" for unit in units for name in env.unit_features]
    return tuple(x.replace("_", " ") for x in names + [f"own {x}" for x in env.own_features])


def from_jaxmarl(env: Any) -> Env:
    """Adapt a cooperative jaxmarl environment: `from_jaxmarl(jaxmarl.make(name, ...))`.

    The members' actions must be discrete, and their observations of one shape. The reward is their
    mean. A dead member has exactly one legal action. `TimeStep.world` is the environment's
    `world_state`, if it has one. An episode that reaches `max_steps` is truncated, not terminated,
    unless its last step decides a SMAX battle.
    """
    if not hasattr(env, "step_env") or not hasattr(env, "agents"):
        raise TypeError(f"env is a {type(env).__name__}, expected a jaxmarl environment.")
    if hasattr(env, "unit_features") and not _is_smax(env):
        raise ValueError("env is a SMAX that controls both teams, expected HeuristicEnemySMAX.")
    if type(env).__module__.startswith("jaxmarl.wrappers"):
        raise ValueError(f"env is wrapped in {type(env).__name__}, expected no jaxmarl wrapper.")
    action_counts = {getattr(env.action_space(name), "n", None) for name in env.agents}
    if None in action_counts or len(action_counts) != 1:
        raise ValueError(
            f"env's agents have action counts {action_counts}, expected one Discrete space for all."
        )
    observations = jax.eval_shape(env.reset, jax.random.key(0))[0]
    shapes = {observations[name].shape for name in env.agents}
    if len(shapes) != 1:
        raise ValueError(f"env's observations have shapes {sorted(shapes)}, expected one shape.")
    num_agents, smax, limit = len(env.agents), _is_smax(env), getattr(env, "max_steps", None)
    spec = Spec(
        jax.ShapeDtypeStruct((num_agents, *shapes.pop()), observations[env.agents[0]].dtype),
        Discrete(int(action_counts.pop()), (num_agents,)),  # type: ignore[arg-type]
        limit and int(limit) + smax,  # SMAX tests its time limit before incrementing time.
        features=_list_smax_features(env) if smax else None,
        members=tuple(map(str, env.agents)),
    )
    return JaxMARLEnv(env, spec)


def make_smax(name: str) -> Env:
    """Build a map, such as "3m", against SMAX's scripted enemy. A win returns 2."""
    smax = import_quietly("jaxmarl.environments.smax", "teams")
    maps = smax.smax_env.MAP_NAME_TO_SCENARIO
    if name not in maps:
        raise ValueError(f"Unknown SMAX map {name!r}, expected one of: {', '.join(maps)}.")
    return from_jaxmarl(smax.HeuristicEnemySMAX(scenario=maps[name]))
