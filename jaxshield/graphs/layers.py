"""ONNX's dense, convolution, pooling, normalisation and activation operators, on JAX arrays."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jaxshield.cpu_kernels import convolve, matmul
from jaxshield.graphs.operations import (
    Operators,
    Tensor,
    compute_mean,
    convert,
    is_float,
    make_reduction,
    require_defaults,
    to_integers,
)

Images = Shaped[Array, "batch channels *space"]

_MAX_EINSUM_INPUTS = 4
_MAX_DILATED_WINDOW = 64


def multiply_matrices(x: Any, y: Any) -> Tensor:
    """`x @ y`, with NumPy's broadcasting."""
    return matmul(x, y) if y.ndim == 2 and x.dtype == y.dtype == np.float32 else jnp.matmul(x, y)


def _gemm(
    x: Tensor,
    y: Tensor,
    bias: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = multiply_matrices(x.mT if transA else x, y.mT if transB else y)
    if not is_float(product):
        require_defaults(alpha=(alpha, 1), beta=(beta, 1))
    product = product if alpha == 1 else alpha * product
    return product if bias is None or not beta else product + (bias if beta == 1 else beta * bias)


def _einsum(*inputs: Tensor, equation: str) -> Tensor:
    if len(inputs) > _MAX_EINSUM_INPUTS:
        raise ValueError(f"it has {len(inputs)} inputs, expected at most {_MAX_EINSUM_INPUTS}")
    return jnp.einsum(equation.replace(" ", ""), *inputs)


class _Window(NamedTuple):
    """A sliding window. Each field has one entry for each spatial axis."""

    shape: list[int]
    strides: list[int]
    dilations: list[int]
    extents: list[int]
    padding: list[tuple[int, int]]


def _parse_window(
    x: Images,
    kernel_shape: Sequence[int],
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
) -> _Window:
    shape, rank = to_integers(kernel_shape), x.ndim - 2
    strides, dilations = (to_integers(values or [1] * rank) for values in (strides, dilations))
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(shape, dilations, strict=True)]
    pads = to_integers(pads or [0] * 2 * rank)
    padding = list(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad != "NOTSET":
        require_defaults(pads=(pads, [0] * 2 * rank))
        mode = auto_pad.removesuffix("_UPPER")
        padding = list(jax.lax.padtype_to_pads(x.shape[2:], extents, strides, mode))
    for size, extent, widths in zip(x.shape[2:], extents, padding, strict=True):
        if min(widths) < 0 or max(widths) > max(size, 16):
            raise ValueError(f"padding is {widths} for an axis of size {size} and window {extent}")
    return _Window(shape, strides, dilations, extents, padding)


def apply_convolution(
    x: Images, kernel: Any, bias: Any = None, *, group: int = 1, kernel_shape: Any = None, **a: Any
) -> Images:
    """ONNX's Conv. `a` holds `strides`, `dilations`, `pads` and `auto_pad`."""
    window = _parse_window(x, kernel.shape[2:], **a)
    stride = window.strides[0]
    is_standard = group == 1 and window.dilations == [1, 1] and window.strides == [stride] * 2
    # The gradient of `convolve` materialises every patch, so very wide images do not use it.
    if (
        is_standard
        and x.dtype == kernel.dtype == np.float32
        and (x.shape[3] + sum(window.padding[1])) * kernel.shape[2] <= 1024 * stride**2
    ):
        images = jnp.pad(jnp.moveaxis(x, 1, -1), [(0, 0), *window.padding, (0, 0)])
        kernel = jnp.transpose(kernel, (2, 3, 1, 0))
        y = jnp.moveaxis(jax.vmap(lambda image: convolve(image, kernel, stride))(images), -1, 1)
    else:
        y = jax.lax.conv_general_dilated(
            x, kernel, window.strides, window.padding, None, window.dilations, None, group
        )
    return y if bias is None else y + _broadcast_channels(bias, y)


def _broadcast_channels(values: Any, x: Images) -> Float[Array, "channels ..."]:
    return jnp.reshape(values, (-1,) + (1,) * (x.ndim - 2))


def _parse_pooling(x: Images, ceil_mode: int = 0, **attributes: Any) -> tuple[_Window, list[int]]:
    """Return the window, and the extra padding at the end of each axis that `ceil_mode` adds."""
    window, extra_padding = _parse_window(x, **attributes), []
    auto_pad = attributes.get("auto_pad", "NOTSET")
    for size, extent, stride, dilation, (before, after) in zip(
        x.shape[2:], window.extents, window.strides, window.dilations, window.padding, strict=True
    ):
        span = size + before + after - extent
        extra = -span % stride if ceil_mode else 0
        extra = extra if span + extra < size + before else 0  # No window starts in the padding.
        if (auto_pad == "VALID" and extra) or (
            auto_pad.startswith("SAME") and (dilation > 1 or stride > extent + 1)
        ):
            raise ValueError(f"runtimes differ on auto_pad={auto_pad!r} with these attributes")
        if span + extra < 0 or max(before, after) >= extent:
            raise ValueError(f"a window of size {extent} with padding {before, after} is empty")
        extra_padding.append(extra)
    return window, extra_padding


def _pool(x: Any, window: _Window, extra_padding: list[int], fill: Any, reduce: Callable) -> Images:
    padding = [(0, 0), (0, 0)]
    padding += [(a, b + extra) for (a, b), extra in zip(window.padding, extra_padding, strict=True)]
    if max(window.dilations) == 1:
        sizes = [1, 1, *window.shape], [1, 1, *window.strides]
        return jax.lax.reduce_window(x, np.array(fill, x.dtype), reduce, *sizes, padding)
    # `reduce_window` has no gradient for a dilated maximum.
    if math.prod(window.shape) > _MAX_DILATED_WINDOW:
        raise ValueError(f"the dilated window {window.shape} is above {_MAX_DILATED_WINDOW} values")
    x = jnp.pad(x, padding, constant_values=fill)
    slices = [
        [slice(start, size - extent + start + 1, stride) for start in range(0, extent, dilation)]
        for size, extent, stride, dilation in zip(
            x.shape[2:], window.extents, window.strides, window.dilations, strict=True
        )
    ]
    return functools.reduce(reduce, (x[..., *index] for index in itertools.product(*slices)))


def _max_pool(x: Images, *, storage_order: int = 0, **attributes: Any) -> Images:
    minimum = -np.inf if is_float(x) else np.iinfo(x.dtype).min
    return _pool(x, *_parse_pooling(x, **attributes), minimum, jax.lax.max)


def _average_pool(x: Images, *, count_include_pad: int = 0, **attributes: Any) -> Images:
    window, extra_padding = _parse_pooling(x, **attributes)
    total = _pool(x, window, extra_padding, 0, jax.lax.add)
    counted = jnp.ones((1, 1, *x.shape[2:]), x.dtype)
    if count_include_pad:
        counted = jnp.pad(counted, [(0, 0), (0, 0), *window.padding], constant_values=1)
        window = window._replace(padding=[(0, 0)] * len(extra_padding))
    return total / _pool(counted, window, extra_padding, 0, jax.lax.add)


def _standardize(x: Any, first_axis: int, epsilon: float, center: bool = True) -> list[Tensor]:
    """Return `x` standardised over the axes from `first_axis` on, its mean and its 1 / std."""
    axes = tuple(range(first_axis, x.ndim))
    mean = compute_mean(x, axis=axes, keepdims=True)
    x = x - mean if center else x
    std = jnp.sqrt(jnp.mean(x**2, axes, keepdims=True) + epsilon)
    return [x / std, mean.astype(np.float32), (1 / std).astype(np.float32)]


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    y, *statistics = _standardize(x, axis % x.ndim, epsilon)
    return [y * scale if bias is None else y * scale + bias, *statistics]


def _rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return _standardize(x, axis % x.ndim, epsilon, center=False)[0] * scale


def _group_norm(
    x: Images,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int | None = None,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    """GroupNormalization, or InstanceNormalization if `num_groups` is None."""
    y = _standardize(x.reshape(len(x), num_groups or x.shape[1], -1), 2, epsilon)[0]
    return y.reshape(x.shape) * _broadcast_channels(scale, x) + _broadcast_channels(bias, x)


def _batch_norm(
    x: Images, *statistics: Tensor, epsilon: float = 1e-5, momentum: float = 0.9, **a: Any
) -> Images:
    require_defaults(**{name: (value, 0) for name, value in a.items()})  # `training_mode`.
    scale, bias, mean, variance = (_broadcast_channels(values, x) for values in statistics)
    return ((x - mean) / jnp.sqrt(variance + epsilon) * scale + bias).astype(x.dtype)


def _compute_l2_norm(x: Any, **options: Any) -> Tensor:
    """The Euclidean norm, with a zero gradient at the origin instead of NaN."""
    squares: Any = jnp.sum(x * x, **options)
    squares = squares if is_float(squares) else convert(squares, np.float64)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def _normalize_lp(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    compute_norm = {1: lambda x, **options: jnp.sum(abs(x), **options), 2: _compute_l2_norm}[p]
    norm = compute_norm(x, axis=axis, keepdims=True)
    return x / jnp.where(norm == 0, 1, norm)


def _log_softmax(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Unlike `jax.nn.log_softmax`, this does not round a tiny log-probability to zero."""
    shifted = x - jax.lax.stop_gradient(jnp.max(x, axes, keepdims=True, initial=-np.inf))
    terms = jnp.where(
        shifted < 0, jnp.exp(shifted), jnp.expm1(shifted)
    )  # A maximum's 1 is omitted.
    tie_count = jnp.sum(shifted == 0, axes, x.dtype, keepdims=True) - 1
    return shifted - jnp.log1p(jnp.sum(terms, axes, keepdims=True) + tie_count)


def _make_softmax(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, axis: int = -1, flattens: int = 0) -> Tensor:
        """Before opset 13, a softmax `flattens` the axes from `axis` on."""
        axis %= x.ndim
        return function(x, tuple(range(axis, x.ndim if flattens else axis + 1)))

    return apply


ACTIVATIONS: Operators = {
    "Celu": lambda x, *, alpha=1.0: jax.nn.celu(x, alpha),
    "Elu": lambda x, *, alpha=1.0: jax.nn.elu(x, alpha),
    "Erf": lambda x: jax.scipy.special.erf(x),
    "Gelu": lambda x, *, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: jnp.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: jax.nn.hard_swish(x),
    "LeakyRelu": lambda x, *, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "Mish": lambda x: jax.nn.mish(x),
    "PRelu": lambda x, slope: jnp.where(x < 0, slope * x, x),
    "Relu": lambda x: jax.nn.relu(x),
    "Selu": lambda x, *, alpha=1.6732632, gamma=1.050701: gamma * jax.nn.elu(x, alpha),
    "Sigmoid": lambda x: jax.nn.sigmoid(x),
    "Softplus": lambda x: jax.nn.softplus(x),
    "Softsign": lambda x: jax.nn.soft_sign(x),
    "Swish": lambda x, *, alpha=1.0: x * jax.nn.sigmoid(alpha * x),
    "ThresholdedRelu": lambda x, *, alpha=1.0: jnp.where(x > alpha, x, 0),
}

LAYERS: Operators = {
    **ACTIVATIONS,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": apply_convolution,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: jnp.mean(x, range(2, x.ndim), keepdims=True),
    "GlobalMaxPool": lambda x: jnp.max(x, range(2, x.ndim), keepdims=True),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _make_softmax(_log_softmax),
    "LpNormalization": _normalize_lp,
    "MatMul": multiply_matrices,
    "MaxPool": _max_pool,
    "RMSNormalization": _rms_norm,
    "ReduceL2": make_reduction(_compute_l2_norm),
    "ReduceLogSum": make_reduction(lambda x, **options: jnp.log(jnp.sum(x, **options))),
    "ReduceLogSumExp": make_reduction(jax.nn.logsumexp),
    "Softmax": _make_softmax(jax.nn.softmax),
}
