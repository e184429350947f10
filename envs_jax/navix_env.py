"""The adapter for navix, which implements MiniGrid in JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int, Shaped, UInt8

from envs_jax.base import Discrete, Env, EnvState, JaxEnv, Spec, TimeStep
from envs_jax.extras import import_extra

_GRID_SIZE = 9
_VIEW_SIZE = 7
# MiniGrid's (object, colour, state) encodings.
_UNSEEN, _FLOOR, _WALL, _GOAL, _LAVA = (0, 0, 0), (1, 0, 0), (2, 5, 0), (8, 1, 0), (9, 0, 0)


class NavixEnv(JaxEnv):
    """The state is a `navix.Timestep`. Observations are cast to float32."""

    env: Any = struct.field(pytree_node=False)
    _spec: Spec = struct.field(pytree_node=False)

    @property
    def spec(self) -> Spec:
        return self._spec

    def reset_one(self, key: Shaped[Array, "..."]) -> tuple[EnvState, TimeStep]:
        state = self.env.reset(key)
        return state, TimeStep.first(jnp.float32(state.observation))

    def step_one(
        self,
        key: Shaped[Array, "..."],
        state: EnvState,
        action: Int[Array, ""],
        adversary: Shaped[Array, "*channel"] | None,
    ) -> tuple[EnvState, TimeStep]:
        from navix import StepType

        # navix stores its key in the state. Replacing it gives each branch fresh randomness.
        state = state.replace(state=state.state.replace(key=key))
        # Under vmap, the public `step` evaluates its automatic reset on every call.
        next_state = self.env._step(state, action)
        next_state = next_state.replace(action=jnp.asarray(action, state.action.dtype))
        return next_state, TimeStep(
            jnp.float32(next_state.observation),
            jnp.float32(next_state.reward),
            next_state.step_type == StepType.TERMINATION,
            next_state.step_type == StepType.TRUNCATION,
        )


def from_navix(env: Any) -> Env:
    """Adapt a navix environment: `from_navix(navix.make("Navix-DoorKey-5x5-v0"))`."""
    navix = import_extra("navix", "navix")
    if not isinstance(env, navix.Environment):
        raise TypeError(f"env is a {type(env).__name__}, expected a navix environment.")
    return NavixEnv(env, _build_spec(env))


def _build_spec(env: Any) -> Spec:
    observation = jax.ShapeDtypeStruct(env.observation_space.shape, jnp.float32)
    return Spec(observation, Discrete(len(env.action_set)), int(env.max_steps))


class LavaCrossing(NavixEnv):
    """MiniGrid's `LavaCrossingS9N1` on navix's dynamics, with MiniGrid's view and reward.

    Attributes:
        layouts: The (row, column) of each lava cell in each level. `reset` draws a level uniformly,
            so `env.replace(layouts=env.layouts[indices])` restricts the distribution.
    """

    layouts: Int[Array, "layouts cells 2"]

    def reset_one(self, key: Shaped[Array, "..."]) -> tuple[EnvState, TimeStep]:
        # Only the lava differs between levels, so XLA removes navix's costly level generator.
        state = self.env.reset(key)
        layout = self.layouts[jax.random.randint(key, (), 0, len(self.layouts))]
        entities = state.state.entities
        entities = entities | {"lava": entities["lava"].replace(position=layout)}
        # The cache holds rendered tiles, which only RGB observations use.
        world = state.state.replace(entities=entities, cache=None)
        observation = _encode_view(world)
        return (
            state.replace(state=world, observation=observation),
            TimeStep.first(jnp.float32(observation)),
        )

    def step_one(
        self,
        key: Shaped[Array, "..."],
        state: EnvState,
        action: Int[Array, ""],
        adversary: Shaped[Array, "*channel"] | None,
    ) -> tuple[EnvState, TimeStep]:
        state, step = super().step_one(key, state, action, adversary)
        time_penalty = 0.9 * state.t / self.env.max_steps
        return state, step._replace(reward=step.reward * (1 - time_penalty))


def _encode_view(world: Any) -> UInt8[Array, "7 7 3"]:
    """Return MiniGrid's `image` for a navix state: indexed [x, y], with the agent at [3, 6].

    navix's own first-person view is transposed, omits the goal's colour and fills unseen cells
    with walls, so agents trained on MiniGrid cannot act on it.
    """
    player = world.get_player()
    forward = jnp.array([[0, 1], [1, 0], [0, -1], [-1, 0]])[player.direction]
    x, y = np.indices((_VIEW_SIZE, _VIEW_SIZE))
    steps_right, steps_forward = x - _VIEW_SIZE // 2, _VIEW_SIZE - 1 - y
    row = player.position[0] + steps_forward * forward[0] + steps_right * forward[1]
    column = player.position[1] + steps_forward * forward[1] - steps_right * forward[0]

    def is_occupied_by(entity: str) -> Array:
        rows, columns = world.entities[entity].position.T[..., None, None]
        return ((row == rows) & (column == columns)).any(axis=0)

    # Only the boundary walls are opaque, so exactly the cells outside them are unseen.
    border_distance = jnp.minimum(
        jnp.minimum(row, column), _GRID_SIZE - 1 - jnp.maximum(row, column)
    )
    view = jnp.uint8(_FLOOR)
    layers: list[tuple[Any, tuple[int, ...]]] = [
        (is_occupied_by("lava"), _LAVA),
        (is_occupied_by("goal"), _GOAL),
        (border_distance == 0, _WALL),
        (border_distance < 0, _UNSEEN),
        ((steps_right == 0) & (steps_forward == 0), _FLOOR),
    ]
    for condition, encoding in layers:
        view = jnp.where(condition[..., None], jnp.uint8(encoding), view)
    return view


def make_lava_crossing() -> LavaCrossing:
    """Build the 9x9 level with one lava river, and the actions left, right and forward."""
    navix = import_extra("navix", "navix")
    env = navix.make(
        "Navix-LavaCrossingS9N1-v0",
        observation_fn=_encode_view,
        observation_space=navix.spaces.Discrete.create(11, (_VIEW_SIZE, _VIEW_SIZE, 3)),
        transitions_fn=navix.transitions.deterministic_transition,
        action_set=navix.actions.MINIGRID_ACTION_SET[:3],
    )
    interior = range(1, _GRID_SIZE - 1)
    horizontal = np.array(
        [
            [(row, column) for column in interior if column != gap]
            for row in interior[1::2]
            for gap in interior
        ]
    )
    layouts = jnp.int32(np.concatenate([horizontal, horizontal[..., ::-1]]))
    return LavaCrossing(env, _build_spec(env), layouts)
