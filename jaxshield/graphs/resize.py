"""ONNX's Resize operator, as a weighted sum of gathers along each resized axis."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxshield.graphs.operations import Tensor, is_float, require_defaults, to_integers

_MAX_AXIS_SIZE = 4096

_ROUNDING: dict[str, Callable[..., Any]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
}


def _compute_coordinates(
    mode: str, input_size: int, output_size: int, scale: np.float32
) -> Float[np.ndarray, " output"]:
    """Map each output index to an input coordinate, in float32 as onnxruntime does."""
    index = np.arange(output_size, dtype=np.float32)
    half_pixel = (index + 0.5) / scale - 0.5
    exact_size = scale * np.float32(input_size)
    if mode == "align_corners" and np.isclose(exact_size, output_size):
        return index * (input_size - 1) / max(output_size - 1, 1)
    if mode == "asymmetric":
        return index / scale
    if mode == "half_pixel_symmetric":
        return half_pixel + input_size / 2 * (1 - output_size / exact_size)
    if mode in ("half_pixel", "pytorch_half_pixel"):
        return half_pixel if mode == "half_pixel" or output_size > 1 else index
    raise ValueError(
        f"coordinate_transformation_mode={mode!r} is not supported for an output size of "
        f"{exact_size:g}"
    )


def _compute_weights(mode: str, distance: Any, a: float) -> Float[np.ndarray, "output taps"]:
    if mode == "linear":
        return np.maximum(1 - distance, 0)
    require_defaults(mode=(mode, "cubic"))
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.select([distance <= 1, distance < 2], [near, far])


def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    """`roi` and `extrapolation_value` apply only to `tf_crop_and_resize`, which is rejected."""
    require_defaults(keep_aspect_ratio_policy=(keep_aspect_ratio_policy, "stretch"))
    axes = range(x.ndim) if axes is None else to_integers(axes)
    input_sizes = np.array([x.shape[axis] for axis in axes], np.float32)
    if sizes is None or not sizes.size:
        sizes = np.floor(scales * input_sizes)
    else:
        scales = sizes.astype(np.float32) / input_sizes
    for axis, output_size, scale in zip(axes, to_integers(sizes), scales, strict=True):
        size = x.shape[axis]
        coordinates = _compute_coordinates(
            coordinate_transformation_mode, size, min(output_size, _MAX_AXIS_SIZE), scale
        )
        if scale == 1:
            continue
        if output_size in (0, size) or max(size, output_size) > _MAX_AXIS_SIZE:
            raise ValueError(
                f"scale {scale:g} resizes an axis from {size} to {output_size}, expected "
                f"different positive sizes of at most {_MAX_AXIS_SIZE}"
            )
        if mode == "nearest":
            # "simple" is the importer's name for the rounding of opsets before 11.
            simple = "ceil" if scale < 1 else "floor"
            index = _ROUNDING[simple if nearest_mode == "simple" else nearest_mode](coordinates)
            x = jnp.take(x, np.clip(index, 0, size - 1).astype(int), axis)
            continue
        if not is_float(x):
            raise ValueError(f"mode={mode!r} with {x.dtype} is not supported, expected floats")
        stretch = max(1 / scale, 1) if antialias else 1
        radius = math.ceil(stretch * (1 if mode == "linear" else 2))
        taps = np.floor(coordinates).astype(int)[:, None] + np.arange(1 - radius, radius + 1)
        weights = _compute_weights(mode, abs(taps - coordinates[:, None]) / stretch, cubic_coeff_a)
        weights *= (taps >= 0) & (taps < size) if exclude_outside else 1
        neighbors = jnp.moveaxis(x, axis, -1)[..., np.clip(taps, 0, size - 1)]
        weights = (weights / weights.sum(1, keepdims=True)).astype(x.dtype)
        x = jnp.moveaxis(jnp.sum(neighbors * weights, -1), -1, axis)
    return x
