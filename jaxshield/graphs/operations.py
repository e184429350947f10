"""ONNX's arithmetic, cast and reduction operators.

An operator is a function that takes the node's inputs by position and its attributes by keyword, so
an attribute that is not implemented raises an error. The operators in `ARITHMETIC` accept NumPy or
JAX arrays, and compute with the library of their first input.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

Tensor = Shaped[Array, "..."] | Shaped[np.ndarray, "..."]
Operators = Mapping[str, Callable[..., Any]]

MAX_VALUES = 2**26
"""Limit on the element count of any one tensor."""

FLOAT = 1
DTYPES: dict[int, np.dtype] = {
    code: np.dtype(dtype)
    for code, dtype in {
        FLOAT: np.float32,
        2: np.uint8,
        3: np.int8,
        4: np.uint16,
        5: np.int16,
        6: np.int32,
        7: np.int64,
        9: np.bool_,
        10: np.float16,
        11: np.float64,
        12: np.uint32,
        13: np.uint64,
        16: jnp.bfloat16,
    }.items()
}
"""The supported element types, by their `TensorProto.DataType` code."""

DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


def get_dtype(code: int) -> np.dtype:
    """Return the dtype for a `TensorProto.DataType` code."""
    if code not in DTYPES:
        raise ValueError(f"element type {code} is not supported, expected one of {list(DTYPES)}")
    return DTYPES[code]


def get_namespace(x: Tensor) -> Any:
    """Return `numpy` for a NumPy array, and otherwise `jax.numpy`."""
    return np if isinstance(x, np.ndarray | np.generic) else jnp


def is_float(x: Any) -> bool:
    """Whether an array, or a dtype, has a floating-point type."""
    return jnp.issubdtype(getattr(x, "dtype", x), jnp.floating)


def to_integers(values: Any) -> list[int]:
    """Convert a constant shape or list of axes to Python integers."""
    if np.size(values) > 256:
        raise ValueError(f"a shape or axis list has {np.size(values)} values, expected at most 256")
    return [int(n) for n in np.ravel(values)]


def require_defaults(**attributes: tuple[Any, Any]) -> None:
    """Raise unless each `(value, expected)` pair is equal."""
    for name, (value, expected) in attributes.items():
        if value != expected:
            raise ValueError(f"{name}={value!r} is not supported, expected {expected!r}")


@jax.custom_jvp
def attach_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return `value`, with the derivative of `surrogate`: a straight-through estimator."""
    return value


attach_gradient.defjvp(lambda primals, tangents: (attach_gradient(*primals), tangents[1]))


def convert(x: Tensor, dtype: Any) -> Tensor:
    """Convert to `dtype`, or to its 32-bit counterpart for a JAX array without 64-bit mode."""
    xp = get_namespace(x)
    dtype = np.dtype(dtype if xp is np else jax.dtypes.canonicalize_dtype(dtype))
    if is_float(x) and dtype.kind in "iu":
        # ONNX leaves out-of-range values undefined, and XLA saturates. This follows onnxruntime on
        # x86-64, which gives the minimum of a signed 32-bit or 64-bit integer and then truncates.
        signed: Any = np.dtype(np.int64 if dtype.itemsize == 8 or dtype == np.uint32 else np.int32)
        signed = signed if xp is np else jax.dtypes.canonicalize_dtype(signed)
        minimum, x = np.iinfo(signed).min, x.astype(jnp.promote_types(x.dtype, np.float32))
        in_range = xp.abs(x) < -float(minimum)  # type: ignore[operator]
        truncated = xp.where(in_range, x.astype(signed), signed.type(minimum)).astype(dtype)
        if dtype == np.uint64:
            return xp.where((x > 0) & (x < 2.0**64), x.astype(dtype), truncated)
        return truncated
    if xp is jnp and is_float(dtype) and dtype.itemsize < x.dtype.itemsize:
        return jax.lax.optimization_barrier(x.astype(dtype))  # Otherwise XLA may skip the rounding.
    return x.astype(dtype)


def divide(x: Any, y: Any) -> Tensor:
    """Divide floats with correct rounding, and integers with truncation towards zero."""
    xp = get_namespace(x)
    if not is_float(x) and not is_float(y):
        return (x - xp.fmod(x, y)) // y
    # XLA multiplies by the reciprocal of a broadcast divisor, which rounds differently: a cast or
    # a comparison can expose that. A divisor that depends on `x` is not a broadcast.
    return x / xp.where(xp.isnan(x), x, y)


def _power(x: Tensor, y: Tensor) -> Tensor:
    if y.size == 1 and isinstance(y, np.ndarray) and y.item() in (2, 3):
        product = x * x if y.item() == 2 else x * x * x
        return product.reshape(np.broadcast_shapes(x.shape, y.shape))
    dtype = x.dtype if is_float(x) and y.dtype == x.dtype else np.float64
    xp = get_namespace(x)
    return convert(xp.power(convert(x, dtype), convert(xp.asarray(y), dtype)), x.dtype)


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    xp = get_namespace(x)
    x = x if min is None else xp.maximum(x, min)
    return x if max is None else xp.minimum(x, max)


def _is_inf(x: Any, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == -np.inf) & bool(detect_negative)) | ((x == np.inf) & bool(detect_positive))


def _make_elementwise(name: str, input_count: int) -> Callable[..., Tensor]:
    def apply(*inputs: Tensor) -> Tensor:
        require_defaults(input_count=(len(inputs), input_count))  # NumPy's next argument is `out`.
        return getattr(get_namespace(inputs[0]), name)(*inputs)

    return apply


def _reduce_inputs(name: str, *inputs: Tensor) -> Tensor:
    return functools.reduce(getattr(get_namespace(inputs[0]), name), inputs)


def make_reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Build a Reduce operator from `function(x, axis=..., keepdims=...)`."""

    def reduce(
        x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        axis = () if axes is None else tuple(to_integers(axes))
        if not axis and not noop_with_empty_axes:
            axis = tuple(range(x.ndim))
        return convert(function(x, axis=axis, keepdims=bool(keepdims)), x.dtype)

    return reduce


def compute_mean(x: Any, **options: Any) -> Tensor:
    """The sum divided by the count, so that the mean of equal values rounds as a runtime's does."""
    total = x.sum(**options)
    return divide(total, get_namespace(x).asarray(x.size // max(total.size, 1), total.dtype))


def _make_arg_extremum(name: str) -> Callable[..., Tensor]:
    def find_index(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        xp = get_namespace(x)
        ordered = xp.flip(x, axis) if select_last_index else x
        index = getattr(xp, name)(ordered, axis=axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - index if select_last_index else index

    return find_index


def _cumulative_sum(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    xp, axis = get_namespace(x), to_integers(axis)[0]
    x = xp.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        x = xp.concatenate([xp.zeros_like(x[:1]), x[:-1]])
    if xp is np:
        totals = np.cumsum(x, 0, x.dtype)
    else:  # `jnp.cumsum` adds in another order, and so rounds differently.
        totals = jax.lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros_like(x[0]), x)[1]
    return xp.moveaxis(totals[:: -1 if reverse else 1], 0, axis)


_UNARY = {
    **{op: op.lower() for op in ("Abs", "Ceil", "Exp", "Floor", "Log", "Reciprocal", "Sign")},
    **{op: op.lower() for op in ("Cos", "Cosh", "Sin", "Sinh", "Sqrt", "Tan", "Tanh")},
    **{op: op.lower() for op in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh")},
    "IsNaN": "isnan",
    "Neg": "negative",
    "Not": "logical_not",
    "Round": "round",
}
_BINARY = {
    **{op: op.lower() for op in ("Add", "Equal", "Greater", "Less")},
    **{op: f"logical_{op.lower()}" for op in ("And", "Or", "Xor")},
    "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Sub": "subtract",
}

# `saturate` and `round_mode` apply only to 8-bit float types, which `get_dtype` rejects.
ARITHMETIC: Operators = {
    **{op: _make_elementwise(name, 1) for op, name in _UNARY.items()},
    **{op: _make_elementwise(name, 2) for op, name in _BINARY.items()},
    "ArgMax": _make_arg_extremum("argmax"),
    "ArgMin": _make_arg_extremum("argmin"),
    "Cast": lambda x, *, to, saturate=1, round_mode="up": convert(x, get_dtype(to)),
    "CastLike": lambda x, like, *, saturate=1, round_mode="up": convert(x, like.dtype),
    "Clip": _clip,
    "CumSum": _cumulative_sum,
    "Div": divide,
    "IsInf": _is_inf,
    "Max": lambda *inputs: _reduce_inputs("maximum", *inputs),
    "Mean": lambda *inputs: _reduce_inputs("add", *inputs) / len(inputs),
    "Min": lambda *inputs: _reduce_inputs("minimum", *inputs),
    "Mod": lambda x, y, *, fmod=0: get_namespace(x).fmod(x, y) if fmod else x % y,
    "Pow": _power,
    "ReduceL1": make_reduction(lambda x, **options: abs(x).sum(**options)),
    "ReduceMax": make_reduction(lambda x, **options: x.max(**options)),
    "ReduceMean": make_reduction(compute_mean),
    "ReduceMin": make_reduction(lambda x, **options: x.min(**options)),
    "ReduceProd": make_reduction(lambda x, **options: x.prod(**options)),
    "ReduceSum": make_reduction(lambda x, **options: x.sum(**options)),
    "ReduceSumSquare": make_reduction(lambda x, **options: (x * x).sum(**options)),
    "Sum": lambda *inputs: _reduce_inputs("add", *inputs),
    "Where": _make_elementwise("where", 3),
}
