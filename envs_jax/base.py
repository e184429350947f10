"""The environment contract.

An `Env` is a pytree that steps a batch of independent environments. `step` never resets, so it
returns an episode's final observation; the caller resets finished environments with `reset`.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, PyTree, Shaped

from envs_jax.layout import ObservationLayout

Keys = Shaped[Array, "envs ..."]
"""One PRNG key for each environment of the batch."""

type EnvState = PyTree


@dataclasses.dataclass(frozen=True)
class Discrete:
    """Categorical actions: an index below `n` for each component of `shape`.

    Attributes:
        n: The number of actions of the largest component. Logits have shape `[*shape, n]`.
        shape: `()` for one action, and `(k,)` for a team or a MultiDiscrete or MultiBinary space.
        sizes: For a MultiDiscrete or MultiBinary space, each component's number of actions.
            Larger indices are padding: `TimeStep.legal` excludes them, and `step` clips them.
        start: The simulator's value for index 0; a tuple if it differs between components.
            Policies output indices, and the adapter adds `start`.
    """

    n: int
    shape: tuple[int, ...] = ()
    sizes: tuple[int, ...] | None = None
    start: int | tuple[int, ...] = 0

    def __post_init__(self) -> None:
        if self.sizes is not None and not (
            self.shape == (len(self.sizes),) and 1 <= min(self.sizes) <= max(self.sizes) == self.n
        ):
            raise ValueError(
                f"sizes is {self.sizes}, expected one positive count for each component of "
                f"shape={self.shape}, with maximum n={self.n}."
            )

    @classmethod
    def from_sizes(cls, sizes: Any, start: Any = 0) -> Discrete:
        """Build a space with one component for each element of `sizes`, in C order."""
        sizes, starts = tuple(np.ravel(sizes).tolist()), tuple(np.ravel(start).tolist())
        return cls(max(sizes), (len(sizes),), sizes, starts if len(set(starts)) > 1 else starts[0])

    @property
    def valid_mask(self) -> Bool[np.ndarray, "*action actions"]:
        """Shape `[*shape, n]`. False for the padding indices of components smaller than `n`."""
        return np.arange(self.n) < np.broadcast_to(self.sizes or self.n, self.shape)[..., None]

    def pad_components(self, values: Any, fill: float, name: str) -> np.ndarray:
        """Arrange one value for each action as `[*shape, n]`, with `fill` at padding indices.

        `values` has that shape already, or lists the components' values, separately or
        concatenated. `name` describes `values` in the error message.
        """
        valid = self.valid_mask
        if isinstance(values, list | tuple):
            values = np.concatenate([np.ravel(component) for component in values])
        values, padded = np.ravel(values), np.full(valid.shape, fill, np.float32)
        if values.size not in (valid.size, valid.sum()):
            raise ValueError(f"{name} has {values.size} values, expected {valid.sum()}.")
        padded[valid] = values[valid.ravel()] if values.size == valid.size else values
        return padded

    def sample(self, key: Shaped[Array, "..."]) -> Shaped[Array, "*action"]:
        """Draw each component uniformly."""
        return jax.random.randint(key, self.shape, 0, np.asarray(self.sizes or self.n))


@dataclasses.dataclass(frozen=True)
class Box:
    """Continuous actions. The bounds are flat tuples, so that the space is hashable."""

    shape: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]

    @classmethod
    def between(cls, low: Any, high: Any, shape: tuple[int, ...]) -> Box:
        """Build a space from scalar or array bounds."""
        low, high = (tuple(np.broadcast_to(x, shape).ravel().tolist()) for x in (low, high))
        return cls(tuple(shape), low, high)

    def clip(self, action: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Clip an action, or a batch of actions, to the bounds."""
        return jnp.clip(action, np.reshape(self.low, self.shape), np.reshape(self.high, self.shape))

    def finite_bounds(self) -> tuple[Float[np.ndarray, "*action"], Float[np.ndarray, "*action"]]:
        """Return the bounds, with infinite ones replaced by -1 and 1, or else by a range of 1."""
        low, high = (
            np.nan_to_num(np.reshape(x, self.shape), posinf=1.0, neginf=-1.0)
            for x in (self.low, self.high)
        )
        no_low, no_high = np.isinf([self.low, self.high]).reshape(2, *self.shape)
        empty = low >= high
        return np.where(empty & no_low, high - 1, low), np.where(empty & no_high, low + 1, high)

    def sample(self, key: Shaped[Array, "..."]) -> Float[Array, "*action"]:
        """Draw uniformly within `finite_bounds`."""
        low, high = self.finite_bounds()
        return jax.random.uniform(key, self.shape, minval=low, maxval=high)


Space = Discrete | Box


@dataclasses.dataclass(frozen=True)
class Spec:
    """An environment's static description.

    Attributes:
        observation: Shape and dtype of one observation.
        action: The agent's action space.
        max_steps: The environment's time limit, if it declares one.
        pure: The state pytree is the whole state, so it can be branched and vmapped. Otherwise the
            simulator runs on the host, steps are expensive, and only the latest state is valid.
        channel: The adversary's action space, if an adversary can act at each step.
        features: A name for each feature of an observation vector, for reports.
        controls: A name for each dimension of an adversary action, for reports.
        opponent: If adversary actions drive an opponent's actuators, the indices of the features
            that describe the opponent. A NaN in an adversary action must then keep the opponent's
            own action for that actuator.
        members: For a team, the agents' names. Each agent observes one row of the observation and
            takes one discrete action. `features` then names the features of a row.
        observation_layout: If the simulator's observations are Dicts or Tuples, the position of
            each of their arrays in the flat float32 vector that the environment returns.
    """

    observation: jax.ShapeDtypeStruct
    action: Space
    max_steps: int | None = None
    pure: bool = True
    channel: Space | None = None
    features: tuple[str, ...] | None = None
    controls: tuple[str, ...] | None = None
    opponent: tuple[int, ...] | None = None
    members: tuple[str, ...] | None = None
    observation_layout: ObservationLayout | None = None


class TimeStep(NamedTuple):
    """The result of a reset or a step.

    Attributes:
        legal: The action mask, or None if every action is always valid. A dead agent of a team has
            exactly one legal action.
        world: A team's global state, which only a centralised critic receives, during training.
    """

    observation: Shaped[Array, "..."]
    reward: Float[Array, "..."]
    terminated: Bool[Array, "..."]
    truncated: Bool[Array, "..."]
    legal: Bool[Array, "... actions"] | None = None
    world: Float[Array, "... world"] | None = None

    @classmethod
    def first(
        cls, observation: Shaped[Array, "*obs"], legal: Bool[Array, "... actions"] | None = None
    ) -> "TimeStep":
        """Build the first time step of one episode."""
        return cls(observation, jnp.float32(0), jnp.bool_(False), jnp.bool_(False), legal)


def select_rows(where: Bool[Array, " envs"], new: PyTree, old: PyTree) -> PyTree:
    """Take each row of the batch from `new` if `where` is true, and otherwise from `old`."""
    return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(where, a, b), new, old)


def tree_where(condition: Bool[Array, ""], new: PyTree, old: PyTree) -> PyTree:
    """Return the pytree `new` if the scalar `condition` is true, and otherwise `old`."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


class Env(struct.PyTreeNode):
    """A batch of simulators. Opponents are part of the environment."""

    @property
    def spec(self) -> Spec:
        """The environment's shapes and capabilities."""
        raise NotImplementedError

    def reset(
        self, keys: Keys, state: EnvState = None, where: Bool[Array, " envs"] | None = None
    ) -> tuple[EnvState, TimeStep]:
        """Reset every environment or, given a `state`, only those for which `where` is true.

        The time step of an environment that was not reset is undefined.
        """
        raise NotImplementedError

    def step(
        self,
        keys: Keys,
        state: EnvState,
        action: Shaped[Array, "envs ..."],
        adversary: Shaped[Array, "envs ..."] | None = None,
    ) -> tuple[EnvState, TimeStep]:
        """Step every environment. Stepping a finished one is allowed, with an undefined result.

        `adversary` is an action in `spec.channel`. With None, the environment chooses it.
        """
        raise NotImplementedError

    def model(self, state: EnvState) -> tuple["Env", EnvState]:
        """Return the simulator that a planner may branch, and its part of `state`.

        An attack wrapper excludes itself, so that a planner cannot predict the attacker. A host
        simulator with state snapshots returns a pure environment that steps those.
        """
        return self, state

    def is_reproducible(self) -> bool:
        """Return whether an episode depends only on its keys and actions, so that keys pair it."""
        return True

    def picture(self, observation: np.ndarray) -> Shaped[np.ndarray, "height width 3"] | None:
        """Render one observation as an RGB image for reports, or return None if unsupported."""
        return None


def can_branch(env: Env) -> bool:
    """Return whether `env.model` gives a pure environment. No simulator is stepped."""

    def get_flag() -> Bool[Array, " is_pure"]:
        model = env.model(env.reset(jax.random.split(jax.random.key(0), 1))[0])[0]
        return jnp.ones(int(model.spec.pure), bool)

    return env.spec.pure or bool(jax.eval_shape(get_flag).size)


class Wrapper(Env):
    """Delegates every method to `env`. Subclasses override what differs."""

    env: Env

    @property
    def spec(self) -> Spec:
        return self.env.spec

    def reset(self, *args: Any, **kwargs: Any) -> tuple[EnvState, TimeStep]:
        return self.env.reset(*args, **kwargs)

    def step(self, *args: Any, **kwargs: Any) -> tuple[EnvState, TimeStep]:
        return self.env.step(*args, **kwargs)

    def model(self, state: EnvState) -> tuple[Env, EnvState]:
        """A wrapper that extends the state must override this if it wraps an attack wrapper."""
        env, state = self.env.model(state)
        return self.replace(env=env), state

    def is_reproducible(self) -> bool:
        return self.env.is_reproducible()

    def picture(self, observation: np.ndarray) -> Shaped[np.ndarray, "height width 3"] | None:
        return self.env.picture(observation)


class JaxEnv(Env):
    """A pure environment: implement `spec`, `reset_one` and `step_one` without a batch axis."""

    def reset_one(self, key: Shaped[Array, "..."]) -> tuple[EnvState, TimeStep]:
        """Start one episode."""
        raise NotImplementedError

    def step_one(
        self,
        key: Shaped[Array, "..."],
        state: EnvState,
        action: Shaped[Array, "*action"],
        adversary: Shaped[Array, "*channel"] | None,
    ) -> tuple[EnvState, TimeStep]:
        """Advance one episode."""
        raise NotImplementedError

    def reset(
        self, keys: Keys, state: EnvState = None, where: Bool[Array, " envs"] | None = None
    ) -> tuple[EnvState, TimeStep]:
        initial_state, step = jax.vmap(self.reset_one)(keys)
        return (initial_state if where is None else select_rows(where, initial_state, state)), step

    def step(
        self,
        keys: Keys,
        state: EnvState,
        action: Shaped[Array, "envs ..."],
        adversary: Shaped[Array, "envs ..."] | None = None,
    ) -> tuple[EnvState, TimeStep]:
        return jax.vmap(self.step_one)(keys, state, action, adversary)
