"""ONNX's shape, gather and scatter operators. See `operations` for the calling convention."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.graphs.operations import (
    Operators,
    Tensor,
    convert,
    get_namespace,
    require_defaults,
    to_integers,
)

MAX_FOLDED_SIZE = 256
"""Constants up to this size are computed in NumPy, so that shapes can depend on them."""

_MAX_RANGE_LENGTH = 2**14
_OPEN_ENDS = 2**31 - 1, 2**63 - 1
_SCATTER_METHODS = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


def _reshape(x: Tensor, shape: Any, *, allowzero: int = 0) -> Tensor:
    return x.reshape(
        [n if n or allowzero else x.shape[i] for i, n in enumerate(to_integers(shape))]
    )


def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    if axes is not None and not np.size(axes):
        raise ValueError("axes is empty, which runtimes interpret differently")
    return x.squeeze(None if axes is None else tuple(to_integers(axes)))


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts, ends = to_integers(starts), to_integers(ends)
    axes = range(len(starts)) if axes is None else to_integers(axes)
    steps = [1] * len(starts) if steps is None else to_integers(steps)
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and end in _OPEN_ENDS:
            raise ValueError(f"end={end} with step={step} is interpreted differently by runtimes")
        size = x.shape[axis]
        index[axis] = slice(min(max(start, -size), size), min(max(end, -size - 1), size), step)
    return x[tuple(index)]


def _split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int) -> list[Tensor]:
    if split is None:
        split = np.broadcast_to(math.ceil(x.shape[axis] / num_outputs), num_outputs)
    return get_namespace(x).split(x, np.cumsum(to_integers(split))[:-1], axis)


def _expand(x: Tensor, shape: Any) -> Tensor:
    shape = np.broadcast_shapes(x.shape, tuple(to_integers(shape)))
    xp = get_namespace(x) if math.prod(shape) <= MAX_FOLDED_SIZE else jnp
    return xp.broadcast_to(x, shape)


def _range(start: Any, limit: Any, delta: Any, *, stash_type: int = 1) -> Tensor:
    length = math.ceil((limit.item() - start.item()) / delta.item())
    if length > _MAX_RANGE_LENGTH:
        raise ValueError(f"the range has {length:,} values, expected at most {_MAX_RANGE_LENGTH:,}")
    return (start.item() + np.arange(max(length, 0)) * delta.item()).astype(start.dtype)


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return get_namespace(x).take(x, indices.astype(int), axis)


def _build_element_index(indices: Tensor, axis: int) -> tuple[Any, ...]:
    index: list[Any] = list(jnp.indices(indices.shape, sparse=True))
    index[axis] = indices.astype(int)
    return tuple(index)


def _build_nd_index(indices: Tensor, batch_dims: int = 0) -> tuple[Any, ...]:
    batch_index = jnp.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return *batch_index, *jnp.unstack(indices.astype(int), axis=-1)


def _gather_elements(x: Any, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.at[_build_element_index(indices, axis)].get(mode="fill")


def _gather_nd(x: Any, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return x.at[_build_nd_index(indices, batch_dims)].get(mode="fill")


def _scatter(x: Any, index: tuple[Any, ...], updates: Tensor, reduction: str) -> Tensor:
    if reduction not in _SCATTER_METHODS:
        raise ValueError(f"reduction is {reduction!r}, expected one of {list(_SCATTER_METHODS)}")
    target = x.astype(jnp.result_type(x, updates)).at[index]
    return getattr(target, _SCATTER_METHODS[reduction])(updates)


def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scatter(x, _build_element_index(indices, axis), updates, reduction)


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scatter(x, _build_nd_index(indices), updates, reduction)


def _one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1) -> Tensor:
    depth, indices = to_integers(depth)[0], convert(indices, np.int64)
    is_hot = jnp.where(indices < 0, indices + depth, indices)[..., None] == jnp.arange(depth)
    return jnp.where(jnp.moveaxis(is_hot, -1, axis), values[1], values[0])


def _pad(
    x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Tensor:
    widths = np.zeros((x.ndim, 2), int)
    selected = slice(None) if axes is None else to_integers(axes)
    widths[selected] = np.reshape(to_integers(pads), (2, -1)).T
    if mode == "constant":
        fill = jnp.asarray(0 if value is None else value).astype(x.dtype).reshape(())
        return jax.lax.pad(x, fill, [(before, after, 0) for before, after in widths.tolist()])
    if mode not in ("edge", "reflect", "wrap") or not (
        widths.min() >= 0 and (x.shape >= widths.T).all()
    ):
        raise ValueError(
            f"mode={mode!r} does not support pads {widths.tolist()} for shape {x.shape}"
        )
    return jnp.pad(x, widths, mode)


def _top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    require_defaults(sorted=(sorted, 1))
    order = jnp.argsort(x, axis, stable=True, descending=bool(largest))
    indices = jax.lax.slice_in_dim(order, 0, to_integers(k)[0], axis=axis)
    return [jnp.take_along_axis(x, indices, axis), indices.astype(int)]


def _dropout(x: Tensor, ratio: Any = None, training_mode: Any = False, *, seed: int = 0) -> Any:
    require_defaults(training_mode=(bool(training_mode), False))
    return x


def _take_triangle(x: Tensor, k: Any = 0, *, upper: int = 1) -> Tensor:
    limit = max(x.shape)
    return (jnp.triu if upper else jnp.tril)(x, min(max(to_integers(k)[0], -limit), limit))


RESHAPING: Operators = {
    "Concat": lambda *parts, axis: get_namespace(parts[0]).concatenate(parts, axis),
    "ConstantOfShape": lambda shape, value: _expand(value.reshape(()), shape),
    "Dropout": _dropout,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Identity": lambda x: x,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda x, *, start=None, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.array(x.size, np.int64),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Transpose": lambda x, *, perm=None: get_namespace(x).transpose(x, perm),
    "Unsqueeze": lambda x, axes: get_namespace(x).expand_dims(x, tuple(to_integers(axes))),
}
"""Operators that accept NumPy or JAX arrays."""

INDEXING: Operators = {
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "Pad": _pad,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Tile": lambda x, repeats: jnp.tile(x, to_integers(repeats)),
    "TopK": _top_k,
    "Trilu": _take_triangle,
}
"""Operators that require JAX arrays."""
