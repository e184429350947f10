"""The normal distribution and the post-processing of an ONNX graph's continuous action."""

import dataclasses
import math

import numpy as np

from envs_jax import Box
from jaxshield.graphs.network import Head
from jaxshield.graphs.operations import FLOAT, is_float
from jaxshield.io.formats.onnx_wiring import REARRANGING, RESHAPING, SAMPLE, Wiring
from jaxshield.io.request import LoadRequest

_SATURATING = {"Clip", "Max", "Min", "Sigmoid", "Softsign", "Tanh"}
_AFFINE = {"Add": np.add, "Div": np.divide, "Mul": np.multiply, "Sub": np.subtract}
_RANGES = {
    **dict.fromkeys(("Cos", "Erf", "Sign", "Sin", "Softsign", "Tanh"), (-1.0, 1.0)),
    **dict.fromkeys(("HardSigmoid", "Sigmoid"), (0.0, 1.0)),
}
_UNBOUNDED = -np.inf, np.inf
_RANGE_TOLERANCE = 0.02  # Allows for an output that is quantised to 8 bits.


def _find_unsquashed(wiring: Wiring, action: str) -> str:
    """Return the input of the graph's final tanh or clip, where gradients do not saturate."""
    name = unsquashed = action
    while wiring.get_op(name) in {"Cast", *RESHAPING, *_SATURATING, *_AFFINE}:
        node = wiring.producers[name]
        sources = wiring.variable.intersection(node.data_inputs)
        if len(sources) != 1 or wiring.get_size(*sources) != wiring.get_size(action):
            break
        if not is_float(wiring.values[name := sources.pop()]):
            break
        unsquashed = name if node.op in _SATURATING else unsquashed
    return unsquashed


def _build_sampling_head(wiring: Wiring, action: str, space: Box) -> Head | None:
    """Match `postprocess(mean + std * normal)`, where `postprocess` ignores the observation."""
    source, *steps = wiring.list_random_producers(action)
    name = source.outputs[0]
    if not source.op.startswith("RandomNormal") or wiring.get_size(name) != len(space.low):
        return None
    # The steps up to the last one that reads the observation must be affine in the noise.
    observed = wiring.variable - wiring.random
    last_index = max((i for i, x in enumerate(steps) if observed & set(x.data_inputs)), default=-1)
    mean, std = (
        wiring.add_constant(np.full(wiring.values[name].shape, source.attributes.get(key, default)))
        for key, default in (("mean", 0.0), ("scale", 1.0))
    )
    for node in steps[: last_index + 1]:
        others = [x for x in node.inputs if x != name]
        shape = wiring.values[node.outputs[0]].shape
        if len(others) != len(node.inputs) - 1 or math.prod(shape) != len(space.low):
            return None
        if node.op in ("Add", "Mul"):
            mean = wiring.add_node(node.op, mean, others[0])
            std = wiring.add_node("Mul", std, others[0]) if node.op == "Mul" else std
        elif wiring.skip_reshapes(node.outputs[0]) != wiring.skip_reshapes(name):
            return None
        mean, std = wiring.add_reshape(mean, *shape), wiring.add_reshape(std, *shape)
        name = node.outputs[0]
    postprocessed = wiring.add_postprocessing({name: SAMPLE}, action)
    return Head(mean, space.shape, wiring.add_node("Abs", std), postprocessed, sample=SAMPLE)


def _compute_range(wiring: Wiring, action: str) -> tuple[float, float]:
    """Bound the values of `action` by interval arithmetic."""
    ranges: dict[str, tuple[float, float]] = {}

    def get_range(name: str) -> tuple[float, float]:
        constant = wiring.get_constant(name)
        if constant is None or not constant.size:
            return ranges.get(name, _UNBOUNDED)
        return float(constant.min()), float(constant.max())

    for node in wiring.list_producers(action):
        bounds = np.array([get_range(name) for name in node.inputs] or [_UNBOUNDED])
        result = _RANGES.get(node.op, _UNBOUNDED)
        if node.op in _AFFINE and (node.op != "Div" or bounds[1].prod() > 0):
            with np.errstate(all="ignore"):
                corners = np.nan_to_num(_AFFINE[node.op].outer(*bounds))
            result = corners.min(), corners.max()
        elif node.op == "Clip":
            low, high = np.concatenate([bounds, [_UNBOUNDED] * 2])[[1, 2], [0, 1]]
            result = np.clip(
                bounds[0], node.attributes.get("min", low), node.attributes.get("max", high)
            )
        elif node.op in ("Max", "Min", "Neg"):
            result = {"Max": bounds.max(0), "Min": bounds.min(0), "Neg": -bounds[0, ::-1]}[node.op]
        elif node.op in ("Concat", "If", "Where"):
            choices = bounds if node.op == "Concat" else bounds[1:]
            result = choices.min(), choices.max()
        elif node.op in {"Cast", "DequantizeLinear", "QuantizeLinear", *REARRANGING}:
            result = bounds[0]  # A quantised tensor is tracked by the values that it represents.
        ranges |= dict.fromkeys(node.outputs, (result[0], result[1]))
    return get_range(action)


def _get_squash_option(request: LoadRequest, wiring: Wiring, action: str, space: Box) -> str:
    """Return the `squash` option, which an action in [-1, 1] for other bounds requires."""
    bounds = np.array([space.low, space.high])
    is_bounded, squash = np.isfinite(bounds).all(), request.options.squash or "none"
    if squash != "none" and not is_bounded:
        raise ValueError(f"squash is {squash!r}, expected 'none' for an unbounded action space.")
    is_unit_space = np.allclose(bounds, [[-1], [1]])
    is_unit_action = np.allclose(_compute_range(wiring, action), (-1, 1), atol=_RANGE_TOLERANCE)
    if is_unit_action and is_bounded and not is_unit_space:
        reason = (
            f"The output {action!r} is in [-1, 1], but the action bounds span "
            f"[{bounds.min():g}, {bounds.max():g}]. Specify whether the deployed system rescales "
            'it to the bounds, as Stable-Baselines3\'s `predict` does ("clip"), or not ("none").'
        )
        request.require_option("squash", reason, "clip")
    return squash


def _build_mean_and_log_std_head(
    request: LoadRequest, wiring: Wiring, output: str, space: Box
) -> Head:
    """Split an output that lists each named action's means and then its log stds."""
    size = len(space.low)
    reason = (
        f"The output {output!r} has {2 * size} values for {size} action dimensions. If they are "
        "means and log stds, as RLlib exports for Godot, specify the size of each named action."
    )
    sizes = request.require_option("action_sizes", reason, [size])
    request.raise_for_missing_options()
    if sum(sizes) != size:
        raise ValueError(f"action_sizes is {list(sizes)}, expected a sum of {size}.")
    is_mean = np.concatenate([np.arange(2 * n) < n for n in sizes])
    flat = wiring.add_reshape(wiring.add_node("Cast", output, to=FLOAT), -1)
    mean, log_std = (
        wiring.add_node("Gather", flat, np.flatnonzero(x)) for x in (is_mean, ~is_mean)
    )
    request.notes.append(f"The output {output!r} has means and log stds of sizes {list(sizes)}.")
    return Head(mean, space.shape, wiring.add_node("Exp", log_std))


def build_continuous_head(request: LoadRequest, wiring: Wiring, action: str, space: Box) -> Head:
    """Return the head for an output that is a continuous action, or its mean and log std."""
    head, result = None, action
    if wiring.get_size(action) != len(space.low):
        head = _build_mean_and_log_std_head(request, wiring, action, space)
        result = head.output
    elif request.options.action_sizes is not None:
        raise ValueError(f"action_sizes was given, but the output {action!r} has no log stds.")
    elif action in wiring.random:
        head = _build_sampling_head(wiring, action, space)
    if head is None:
        wiring.require_deterministic([action])
        mean = _find_unsquashed(wiring, action)
        head = Head(
            mean, space.shape, wiring.add_nominal_std(space), None if mean == action else action
        )
    squash = _get_squash_option(request, wiring, action, space)
    if squash != "none":
        flat = wiring.add_reshape(head.action or result, -1)
        rescale = wiring.add_tanh_squash if squash == "tanh" else wiring.add_rescaling
        head = dataclasses.replace(head, action=rescale(flat, space))
    treatment = {"none": "clipped", "clip": "rescaled from [-1, 1]", "tanh": "squashed by tanh"}
    request.notes.append(f"The output {action!r} is the action, {treatment[squash]} to the bounds.")
    return head
