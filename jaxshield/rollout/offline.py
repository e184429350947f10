"""Recorded episodes, which replace the environment when there is no simulator."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from flax import struct
from jaxtyping import Bool, Shaped

from envs_jax import Box, Discrete, Env, Space, Spec, flatten_observation
from envs_jax.layout import ObservationLayout, build_layout, list_feature_names

_MAX_STEPS, _MAX_VALUES = 2**16, 2**25
_MIN_STEPS = 64


class Logged(Env):
    """Concatenated episodes of observations. `load_policy` and `audit` accept it; it has no `step`.

    Attributes:
        first: Whether each observation starts an episode.
        action: The action space. A discrete one ends at the largest action known to exist.
        complete: False if the log was truncated to the size limit.
        observation_layout: As in `Spec`, for a log of Dict or Tuple observations.
    """

    observations: Shaped[np.ndarray, "steps *obs"] = struct.field(pytree_node=False)
    first: Bool[np.ndarray, " steps"] = struct.field(pytree_node=False)
    action: Space = struct.field(pytree_node=False)
    complete: bool = struct.field(pytree_node=False, default=True)
    observation_layout: ObservationLayout | None = struct.field(pytree_node=False, default=None)

    @classmethod
    def from_episodes(
        cls, episodes: Iterable[Any], action: Space, layout: ObservationLayout | None = None
    ) -> Logged:
        """Concatenate `[time, *obs]` arrays, up to 65,536 steps or 2**25 values.

        With a `layout`, each episode is already flattened by `envs_jax.flatten_observation`.
        """
        parts: list[Shaped[np.ndarray, "time *obs"]] = []
        remaining, complete = None, True
        for index, episode in enumerate(map(np.asarray, episodes)):
            description = f"Episode {index} has observations {episode.dtype}{episode.shape}"
            if episode.dtype.kind not in "biuf" or not episode.ndim or not episode.size:
                raise ValueError(f"{description}, expected a non-empty numeric array.")
            if parts and episode.shape[1:] != parts[0].shape[1:]:
                raise ValueError(f"{description}, expected rows of shape {parts[0].shape[1:]}.")
            if remaining is None:
                remaining = min(_MAX_STEPS, _MAX_VALUES // math.prod(episode.shape[1:]))
            parts.append(episode[:remaining])
            remaining -= len(episode)
            if remaining < 0:
                complete = False
                break
        if (num_steps := sum(map(len, parts))) < _MIN_STEPS:
            raise ValueError(f"The log has {num_steps} steps, expected at least {_MIN_STEPS}.")
        observations = np.concatenate(parts)
        observations = observations.astype(jax.dtypes.canonicalize_dtype(observations.dtype))
        first = np.concatenate([np.arange(len(part)) == 0 for part in parts])
        return cls(observations, first, action, complete, layout)

    @classmethod
    def from_arrays(cls, observations: Any, actions: Any, dones: Any) -> Logged:
        """Build a log from arrays with one row for each step. `observations` may be a dict of them.

        `dones` is true at the last step of each episode.
        """
        actions, dones, layout = np.asarray(actions), np.ravel(dones), None
        if isinstance(observations, dict):
            layout = _infer_layout(observations)
            observations = flatten_observation(layout, observations, dones.shape)
        observations = np.asarray(observations)
        if not observations.ndim or not observations.shape[:1] == actions.shape[:1] == dones.shape:
            raise ValueError(
                "observations, actions and dones need one row for each step, but have "
                f"shapes {observations.shape}, {actions.shape} and {dones.shape}."
            )
        episodes = np.split(observations, np.flatnonzero(dones[:-1]) + 1)
        return cls.from_episodes(episodes, _infer_action_space(actions), layout)

    @property
    def spec(self) -> Spec:
        observation = jax.ShapeDtypeStruct(self.observations.shape[1:], self.observations.dtype)
        layout = self.observation_layout
        names = list_feature_names(layout) if layout else None
        return Spec(observation, self.action, pure=False, features=names, observation_layout=layout)


def _infer_layout(observations: dict[str, Any]) -> ObservationLayout:
    leaves = jax.tree.leaves_with_path(observations, lambda x: not isinstance(x, dict))
    return build_layout(
        (tuple(part.key for part in path), np.shape(leaf)[1:], np.asarray(leaf).dtype, None)
        for path, leaf in leaves
    )


def _infer_action_space(actions: Shaped[np.ndarray, "steps *action"]) -> Space:
    if actions.dtype.kind == "f":
        return Box.between(-np.inf, np.inf, actions.shape[1:] or (1,))
    if actions.dtype.kind not in "iu":
        raise ValueError(f"actions has dtype {actions.dtype}, expected integers or floats.")
    sizes = actions.max(0, initial=0).astype(int) + 1
    return Discrete(sizes.item()) if sizes.size == 1 else Discrete.from_sizes(sizes)


def require_simulator(env: Env, operation: str) -> None:
    """Raise if `env` is a log, because `operation` must run episodes."""
    if isinstance(env, Logged):
        raise ValueError(
            f"{operation} needs a simulator, but env is a log: it can only be audited."
        )
