"""Conversion of Gymnasium's spaces, actions and action masks."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Shaped

from envs_jax.base import Box, Discrete, Space
from envs_jax.layout import FieldPath, ObservationLayout, build_layout


def convert_action_space(space: Any) -> Space:
    """Convert a Discrete, MultiDiscrete, MultiBinary or Box action space."""
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), start=int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return Discrete.from_sizes(space.nvec, space.start)
    if isinstance(space, spaces.MultiBinary):
        return Discrete.from_sizes(np.full(space.shape, 2))
    if isinstance(space, spaces.Box):
        return Box.between(space.low, space.high, space.shape)
    raise ValueError(
        f"action_space is a {type(space).__name__} space, "
        "expected Discrete, MultiDiscrete, MultiBinary or Box."
    )


def convert_observation_space(space: Any) -> tuple[jax.ShapeDtypeStruct, ObservationLayout | None]:
    """Return the observation's shape and dtype, and for a Dict or Tuple space its layout."""
    if space.shape is not None:
        return jax.ShapeDtypeStruct(space.shape, jax.dtypes.canonicalize_dtype(space.dtype)), None
    layout = build_layout(_iterate_leaves(space, ()))
    return jax.ShapeDtypeStruct((layout[-1].stop,), np.float32), layout


def _iterate_leaves(space: Any, path: FieldPath) -> Iterator[tuple]:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        for key, child in space.items():
            if not isinstance(key, str):
                raise ValueError(f"observation_space has the Dict key {key!r}, expected a string.")
            yield from _iterate_leaves(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space):
            yield from _iterate_leaves(child, (*path, index))
    elif isinstance(space, spaces.Discrete):
        yield path, (), space.dtype, (int(space.n),)
    elif isinstance(space, spaces.MultiDiscrete):
        yield path, space.shape, space.dtype, tuple(space.nvec.ravel().tolist())
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        yield path, space.shape, space.dtype, None
    else:
        raise ValueError(
            f"observation_space{''.join(f'[{part!r}]' for part in path)} is a "
            f"{type(space).__name__} space, expected Box, Discrete, MultiDiscrete, MultiBinary, "
            "Dict or Tuple. gymnasium.wrappers.FilterObservation removes an unused key."
        )


def decode_action(gymnasium_space: Any, space: Space, action: Shaped[np.ndarray, "..."]) -> Any:
    """Convert an action in `space` to the value that Gymnasium's `step` takes."""
    if isinstance(space, Discrete):
        if space.sizes is None:
            return int(action + space.start)
        action = np.minimum(action, np.subtract(space.sizes, 1)) + space.start
    return np.array(action, gymnasium_space.dtype).reshape(gymnasium_space.shape)


def convert_action_mask(space: Discrete, mask: Any) -> Bool[np.ndarray, "... actions"]:
    """Convert a simulator's action mask to shape `[*space.shape, space.n]`."""
    return space.pad_components(mask, 0, "The action mask").astype(bool)
