"""ONNX's quantisation operators, and the float variants that give integer graphs a gradient."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.graphs.layers import apply_convolution, multiply_matrices
from jaxshield.graphs.operations import (
    Operators,
    Tensor,
    attach_gradient,
    convert,
    divide,
    get_dtype,
    get_namespace,
    is_float,
)


def _align_parameter(values: Any, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Broadcast a per-tensor, per-axis or blocked scale or zero point against `x`."""
    if values.size == 1:
        return values.reshape(())
    if block_size:
        return jnp.take(values, jnp.arange(x.shape[axis]) // block_size, axis)
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    keep_float: bool = False,
) -> Tensor:
    dtype = get_dtype(output_dtype or 2) if zero_point is None else zero_point.dtype
    limits = np.iinfo(np.uint8 if keep_float and is_float(dtype) else dtype)
    scale = convert(scale, get_dtype(precision)) if precision else scale
    scaled = divide(x.astype(scale.dtype), _align_parameter(scale, x, axis, block_size))
    scaled = scaled.astype(np.float32)
    levels = attach_gradient(jnp.round(scaled), scaled)
    if zero_point is not None:
        levels += _align_parameter(zero_point, x, axis, block_size).astype(np.float32)
    in_range = (levels >= limits.min) & (levels <= limits.max)  # `clip` halves a bound's gradient.
    levels = jnp.where(in_range, levels, jnp.clip(levels, float(limits.min), float(limits.max)))
    return levels if keep_float else levels.astype(dtype)


def _dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    keep_float: bool = False,
) -> Tensor:
    levels = x.astype(np.float32)
    if zero_point is not None:
        levels -= _align_parameter(zero_point, x, axis, block_size).astype(np.float32)
    values = levels * _align_parameter(scale, x, axis, block_size).astype(np.float32)
    dtype = get_dtype(output_dtype) if output_dtype else scale.dtype
    return values if keep_float else convert(values, dtype)


def _quantize_dynamically(x: Tensor, keep_float: bool = False) -> list[Tensor]:
    low, high = jax.lax.stop_gradient((jnp.minimum(x.min(), 0), jnp.maximum(x.max(), 0)))
    scale = jnp.where(high == low, 1, divide(high - low, 255.0))
    zero_point = jnp.round(jnp.clip(-low / scale, 0, 255)).astype(np.uint8)
    return [_quantize(x, scale, zero_point, keep_float=keep_float), scale, zero_point]


def _subtract_zero_point(x: Tensor, zero_point: Any, axis: int, dtype: Any) -> Tensor:
    if zero_point is None:
        return x.astype(dtype)
    zero_point = zero_point if zero_point.ndim > 1 else _align_parameter(zero_point, x, axis)
    return x.astype(dtype) - zero_point.astype(dtype)


def _make_integer_product(
    product: Callable[..., Tensor], axes: tuple[int, int], dtype: Any
) -> Callable[..., Tensor]:
    """Build MatMulInteger or ConvInteger. `axes` are those of per-axis zero points."""

    def apply(x: Tensor, y: Tensor, x_zero: Any = None, y_zero: Any = None, **a: Any) -> Tensor:
        x = _subtract_zero_point(x, x_zero, axes[0], dtype)
        return product(x, _subtract_zero_point(y, y_zero, axes[1], dtype), **a)

    return apply


def _convolve_integers(x: Tensor, kernel: Tensor, **attributes: Any) -> Tensor:
    """Accelerators lack int32 convolutions, and float64 sums 8-bit products exactly."""
    x, kernel = convert(x, np.float64), convert(kernel, np.float64)
    return apply_convolution(x, kernel, **attributes).astype(np.int32)  # type: ignore[arg-type]


def _cast_straight_through(x: Tensor, dtype: np.dtype) -> Tensor:
    if get_namespace(x) is np or dtype == np.bool_ or not (is_float(x) or is_float(dtype)):
        return convert(x, dtype)
    x = x.astype(np.float32)
    return x if is_float(dtype) else attach_gradient(convert(x, dtype).astype(np.float32), x)


QUANTIZATION: Operators = {
    "ConvInteger": _make_integer_product(_convolve_integers, (1, 0), np.int32),
    "DequantizeLinear": lambda *inputs, **a: _dequantize(*inputs, **a, keep_float=False),
    "DynamicQuantizeLinear": lambda x: _quantize_dynamically(x),
    "MatMulInteger": _make_integer_product(multiply_matrices, (-2, -1), np.int32),
    "QuantizeLinear": lambda *inputs, **a: _quantize(*inputs, **a, keep_float=False),
}

STRAIGHT_THROUGH: Operators = {
    "Cast": lambda x, *, to, **_: _cast_straight_through(x, get_dtype(to)),
    "CastLike": lambda x, like, **_: _cast_straight_through(x, like.dtype),
    "ConvInteger": _make_integer_product(apply_convolution, (1, 0), np.float32),
    "DequantizeLinear": functools.partial(_dequantize, keep_float=True),
    "DynamicQuantizeLinear": functools.partial(_quantize_dynamically, keep_float=True),
    "MatMulInteger": _make_integer_product(multiply_matrices, (-2, -1), np.float32),
    "QuantizeLinear": functools.partial(_quantize, keep_float=True),
}
"""Replacements that keep rounded values in float32, and differentiate rounding as the identity."""
