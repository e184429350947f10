"""The mapping between a structured (Dict or Tuple) observation and a flat float32 vector."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Shaped

type FieldPath = tuple[str | int, ...]

_MAX_EXACT_INTEGER = 2**24  # float32 has a 24-bit significand.


@dataclasses.dataclass(frozen=True)
class ObservationField:
    """One array of a structured observation, stored in `observation[start:stop]` in C order.

    Attributes:
        key: The Dict key or Tuple index. Nested keys are joined with dots: `"arm.0"`.
        shape: The array's original shape.
        dtype: The array's original dtype.
        start: Index of its first feature in the flat observation.
        stop: Index after its last feature.
        num_categories: For a Discrete or MultiDiscrete entry, the category count of each element.
            The elements are stored as their integer values, not one-hot. Otherwise None.
        path: The Dict keys (str) and Tuple indices (int) that lead to the array. Default: `(key,)`.
    """

    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    start: int
    stop: int
    num_categories: tuple[int, ...] | None = None
    path: FieldPath = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        object.__setattr__(self, "path", self.path or (self.key,))

    def extract(self, observation: Shaped[Any, "*batch features"]) -> Shaped[Any, "..."]:
        """Return the field's values with shape `[*batch, *shape]`, without changing the dtype."""
        batch_shape = observation.shape[:-1]
        return observation[..., self.start : self.stop].reshape((*batch_shape, *self.shape))


type ObservationLayout = tuple[ObservationField, ...]


def build_layout(
    leaves: Iterable[tuple[FieldPath, tuple[int, ...], Any, tuple[int, ...] | None]],
) -> ObservationLayout:
    """Assign consecutive feature ranges to `(path, shape, dtype, num_categories)` entries."""
    fields: list[ObservationField] = []
    for path, shape, dtype, num_categories in leaves:
        key, start = ".".join(map(str, path)), fields[-1].stop if fields else 0
        stop = start + math.prod(shape)
        fields.append(ObservationField(key, shape, dtype, start, stop, num_categories, path))
    keys = [field.key for field in fields]
    if not keys or len(set(keys)) != len(keys):
        raise ValueError(f"The observation has keys {keys}, expected at least one, all distinct.")
    return tuple(fields)


def list_feature_names(layout: ObservationLayout) -> tuple[str, ...]:
    """Name each feature by key and index: `"goal[1]"`, `"image[3,4]"`, or `"mode"` for a scalar."""
    return tuple(
        f"{field.key}[{','.join(map(str, index))}]" if index else field.key
        for field in layout
        for index in np.ndindex(field.shape)
    )


def flatten_observation(
    layout: ObservationLayout, observation: Any, batch_shape: tuple[int, ...] = ()
) -> Float[np.ndarray, "*batch features"]:
    """Concatenate a structured observation, each of whose arrays has leading axes `batch_shape`."""
    flat = np.empty((*batch_shape, layout[-1].stop), np.float32)
    for field in layout:
        values, expected_shape = _get_leaf(observation, field), (*batch_shape, *field.shape)
        if values.shape != expected_shape:
            raise ValueError(
                f"Observation key {field.key!r} has shape {values.shape}, "
                f"expected {expected_shape}."
            )
        if field.dtype.kind in "iu" and field.dtype.itemsize > 2:
            magnitude = np.abs(values, dtype=np.float64).max(initial=0)
            if magnitude > _MAX_EXACT_INTEGER:
                raise ValueError(
                    f"Observation key {field.key!r} has an integer of magnitude {magnitude:.0f}, "
                    f"expected at most {_MAX_EXACT_INTEGER}, which float32 stores exactly."
                )
        flat[..., field.start : field.stop] = values.reshape((*batch_shape, -1))
    return flat


def unflatten_observation(
    layout: ObservationLayout, observation: Float[np.ndarray, "*batch features"]
) -> Any:
    """Invert `flatten_observation`. Integer fields are rounded and clipped to their dtype."""
    return _build_nested([(field.path, _restore_dtype(field, observation)) for field in layout])


def _get_leaf(observation: Any, field: ObservationField) -> np.ndarray:
    try:
        for part in field.path:
            observation = observation[part]
    except (KeyError, IndexError, TypeError) as error:
        raise ValueError(
            f"The observation lacks key {field.key!r}, which its space declares."
        ) from error
    return np.asarray(observation)


def _restore_dtype(field: ObservationField, observation: np.ndarray) -> Any:
    values = field.extract(observation)
    if field.dtype.kind != "f":
        values = np.rint(values)
    if field.dtype.kind in "iu":
        values = np.clip(values, np.iinfo(field.dtype).min, np.iinfo(field.dtype).max)
    return np.asarray(values, field.dtype)[()]


def _build_nested(leaves: Sequence[tuple[FieldPath, Any]]) -> Any:
    """Build dicts (for str keys) and tuples (for int keys) from `(path, value)` pairs."""
    if not leaves[0][0]:
        return leaves[0][1]
    groups: dict[str | int, list[tuple[FieldPath, Any]]] = {}
    for path, value in leaves:
        groups.setdefault(path[0], []).append((path[1:], value))
    children = {key: _build_nested(group) for key, group in groups.items()}
    return tuple(children.values()) if isinstance(leaves[0][0][0], int) else children
