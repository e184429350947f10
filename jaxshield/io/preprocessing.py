"""Graph nodes from observations to a network's input: stacking, transposing and normalising."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxshield.graphs.builder import Builder
from jaxshield.graphs.network import OBSERVATION, PADDING
from jaxshield.io.normalisers import Normaliser
from jaxshield.io.options import MAX_FRAMES, format_option
from jaxshield.io.request import LoadRequest

OPTIONS = ("frames", "frame_padding", "normaliser", "transpose")
"""The options that `build_input` and `build_keyed_inputs` read."""

Shape = tuple[int, ...]


class ShapeMismatchError(ValueError):
    """No supported arrangement of the observations has the network's input shape."""


class _Layout(NamedTuple):
    """A stack `[frames, *observation]` is transposed by `permutation` and reshaped to `shape`."""

    shape: Shape
    permutation: Shape
    note: str = ""


def _iterate_layouts(shape: Shape, frames: int) -> Iterator[_Layout]:
    """Yield the layouts in which libraries pass a frame stack to a network, simplest first."""
    identity = tuple(range(len(shape) + 1))
    if shape:
        yield _Layout((frames * shape[0], *shape[1:]), identity)
    yield _Layout((frames, *shape), identity)
    if len(shape) == 2:
        yield _Layout((*shape, frames), (1, 2, 0))
        yield _Layout((shape[0], frames * shape[1]), (1, 0, 2))
    if len(shape) == 3:
        yield _Layout((*shape[:2], frames * shape[2]), (1, 2, 0, 3))
        yield _Layout(
            (frames * shape[2], *shape[:2]), (0, 3, 1, 2), "Channels are moved to the front."
        )
        yield _Layout(
            (*shape[1:], frames * shape[0]), (2, 3, 0, 1), "Channels are moved to the back."
        )
    note = "Observations are flattened in row-major order." if len(shape) > 1 else ""
    yield _Layout((frames * math.prod(shape),), identity, note)


def _squeeze_shape(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def infer_image_shape(request: LoadRequest, channels: int, axis: int) -> Shape:
    """Return the input shape of a convolution that takes `channels` channels on `axis`."""
    shape = request.env.spec.observation.shape
    for frames in [request.options.frames] if request.options.frames else range(1, MAX_FRAMES + 1):
        for layout in _iterate_layouts(shape, frames):
            if len(layout.shape) == 3 and layout.shape[axis] == channels:
                return layout.shape
    raise ValueError(
        f"The network takes images of {channels} channels, but observations have shape {shape}."
    )


def _find_layout(
    request: LoadRequest, shape: Shape, input_shape: Shape, label: str
) -> tuple[int, _Layout]:
    """Return the frame count and the layout that turn arrays of `shape` into `input_shape`."""
    frames_option = request.options.frames
    frames = frames_option or max(1, math.prod(input_shape) // math.prod(shape))
    matches = [
        layout
        for layout in _iterate_layouts(shape, frames)
        if _squeeze_shape(layout.shape) == _squeeze_shape(input_shape)
    ]
    mismatch = f"The network takes inputs of shape {input_shape}, but {label} have shape {shape}"
    if not matches or frames > MAX_FRAMES:
        raise ShapeMismatchError(
            f"{mismatch}{f' and frames is {frames_option}' if frames_option else ''}. "
            "Pass the environment that the agent was trained in, with the same wrappers."
        )
    # Several whole images can only be a stack, but a longer vector may be another environment's.
    if (
        frames > 1
        and not frames_option
        and (len(shape) < 2 or len(_squeeze_shape(input_shape)) < 3)
    ):
        raise ShapeMismatchError(
            f"{mismatch}. If the environment is correct and the agent stacks its observations, "
            f"pass {format_option('frames', frames)}."
        )
    if _is_cube(shape) and input_shape == shape:
        reason = (
            f"The channel axis of {label} of shape {shape} is ambiguous. Specify whether the "
            'last axis is moved to the front: "yes" or "no".'
        )
        is_transposed = request.require_option("transpose", reason, "yes") == "yes"
        request.raise_for_missing_options()
        return frames, next(layout for layout in matches if bool(layout.note) == is_transposed)
    fields = request.env.spec.observation_layout or ()
    if request.options.transpose and not any(_is_cube(field.shape) for field in fields):
        raise ValueError(
            f"transpose is {request.options.transpose!r}, but the shapes {shape} and "
            f"{input_shape} determine the axis order. Omit transpose."
        )
    return frames, matches[0]


def _is_cube(shape: Shape) -> bool:
    return len(shape) == 3 and len(set(shape)) == 1 and shape[0] > 1


def _add_normalisation(builder: Builder, x: str, normaliser: Normaliser, shape: Shape) -> str:
    mean, std = normaliser.mean.reshape(shape), normaliser.std.reshape(shape)
    # The source library subtracts in float64, so subtract the mean as two float32 terms.
    rounded_mean = np.float32(mean)
    x = builder.add_node("Sub", builder.add_node("Sub", x, rounded_mean), mean - rounded_mean)
    x = builder.add_node("Div", x, std)
    if normaliser.clip is None:
        return x
    return builder.add_node("Clip", x, min=-normaliser.clip, max=normaliser.clip)


class _Input(NamedTuple):
    """A network input. `zero_frame` is the raw observation that the network receives as zeros."""

    name: str
    frames: int
    zero_frame: Float[np.ndarray, "*obs"]


def _add_input(
    request: LoadRequest,
    builder: Builder,
    x: str,
    shape: Shape,
    input_shape: Shape,
    normaliser: Normaliser | None,
    label: str = "observations",
) -> _Input:
    """Arrange `x`, which contains one or more frames of `shape`, as `[1, *input_shape]`."""
    frames, layout = _find_layout(request, shape, input_shape, label)
    x, zero_frame = builder.add_node("Reshape", x, [frames, *shape]), np.zeros(shape)
    if normaliser is not None and _squeeze_shape(normaliser.mean.shape) == _squeeze_shape(shape):
        x = _add_normalisation(builder, x, normaliser, shape)
        zero_frame, normaliser = normaliser.mean.reshape(shape), None
    x = builder.add_node("Transpose", x, perm=layout.permutation)
    x = builder.add_node("Reshape", x, [1, *input_shape])
    if normaliser is not None:
        if _squeeze_shape(normaliser.mean.shape) != _squeeze_shape(input_shape):
            raise ValueError(
                f"normaliser has shape {normaliser.mean.shape}, but {label} have shape {shape}."
            )
        x = _add_normalisation(builder, x, normaliser, input_shape)
    if layout.note and layout.note not in request.notes:
        request.notes.append(layout.note)
    return _Input(x, frames, zero_frame)


def _set_frame_stack(
    request: LoadRequest,
    builder: Builder,
    frames: int,
    zero_frame: Float[np.ndarray, "*obs"],
    default_padding: str,
) -> None:
    if frames == 1:
        return
    request.frames, padding = frames, request.options.frame_padding or default_padding
    if padding == "zeros":
        dtype = np.float32 if zero_frame.any() else request.env.spec.observation.dtype
        builder.constants[PADDING] = zero_frame.astype(dtype)
    fill = "zeros" if padding == "zeros" else "the first observation"
    request.notes.append(
        f"The last {frames} observations are stacked, oldest first. "
        f"At the start of an episode the stack is filled with {fill}."
    )


def build_input(
    request: LoadRequest,
    builder: Builder,
    input_shape: Shape,
    padding: str = "first",
    normaliser: Normaliser | None = None,
) -> str:
    """Add the nodes that compute an input of shape `[1, *input_shape]`, and return its name.

    Args:
        padding: The format's default for the `frame_padding` option.
        normaliser: Statistics stored in the checkpoint. Default: the `normaliser` option.
    """
    statistics = normaliser or request.load_normaliser()
    if normaliser is not None:
        request.notes.append("Observations are normalised with the checkpoint's statistics.")
    if isinstance(statistics, dict):
        raise ValueError(
            f"normaliser has statistics for the keys {sorted(statistics)}, but the network has "
            "one input. Expected one mean and one var or std."
        )
    shape = request.env.spec.observation.shape
    result = _add_input(request, builder, OBSERVATION, shape, input_shape, statistics)
    _set_frame_stack(request, builder, result.frames, result.zero_frame, padding)
    return result.name


def build_keyed_inputs(
    request: LoadRequest, builder: Builder, input_shapes: Mapping[str, Shape], padding: str
) -> dict[str, str]:
    """Like `build_input`, for a network with one input for each key of a Dict observation."""
    spec = request.env.spec
    fields = {field.key: field for field in spec.observation_layout or ()}
    if not input_shapes.keys() <= fields.keys():
        raise ValueError(
            f"The network takes Dict observations with the keys {str(list(input_shapes))[:300]}, "
            f"but the environment's observations have the keys {list(fields)}."
        )
    statistics = request.load_normaliser() or {}
    if not isinstance(statistics, dict) or not statistics.keys() <= input_shapes.keys():
        raise ValueError(
            f"normaliser must map keys among {list(input_shapes)} to their statistics, but it "
            + (f"has the keys {list(statistics)}." if isinstance(statistics, dict) else "is flat.")
        )
    stack = builder.add_node("Reshape", OBSERVATION, [-1, spec.observation.size])
    inputs, zero_frame = {}, np.zeros(spec.observation.shape)
    for key, input_shape in input_shapes.items():
        field, label = fields[key], f"observations of key {key!r}"
        x = builder.add_node("Slice", stack, [field.start], [field.stop], [1])
        inputs[key] = _add_input(
            request, builder, x, field.shape, input_shape, statistics.get(key), label
        )
        zero_frame[field.start : field.stop] = inputs[key].zero_frame.ravel()
    frame_counts = {result.frames for result in inputs.values()}
    if len(frame_counts) != 1:
        raise ValueError(f"The inputs stack {sorted(frame_counts)} frames, expected equal counts.")
    _set_frame_stack(request, builder, frame_counts.pop(), zero_frame, padding)
    return {key: result.name for key, result in inputs.items()}
