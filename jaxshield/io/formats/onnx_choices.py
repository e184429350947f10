"""The ONNX nodes that choose among finitely many values: an argmax, or a random draw."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from jaxshield.graphs.graph import Node
from jaxshield.graphs.operations import DTYPE_CODES, FLOAT
from jaxshield.io.formats.onnx_graphs import Graph
from jaxshield.io.formats.onnx_wiring import PROBE_COUNT, RESHAPING, SAMPLE, Wiring
from jaxshield.io.request import LoadRequest

MAX_OUTCOMES = 1024
"""Limit on the combinations of values of the draws behind one action."""

_MIN_PROBABILITY = 1e-37
_COMPARISONS = "Greater", "GreaterOrEqual", "Less", "LessOrEqual"
_AFFINE = {"Add": np.add, "Mul": np.multiply, "Sub": np.subtract}
_UNIFORM = "RandomUniform", "RandomUniformLike"
_NOISE_OPS = RESHAPING | {
    *("Add", "Cast", "CastLike", "Clip", "Div", "Log", "Max", "Min", "Mul", "Neg", "Sub"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Where"),
}


class Logits(NamedTuple):
    """A tensor that concatenates the logits of components with `sizes` actions each."""

    name: str
    sizes: list[int]


def expand_bernoulli(request: LoadRequest, graph: Graph) -> None:
    """Rewrite each `Bernoulli` node as the comparison that the `runtime` option selects."""
    reason = (
        "The graph has a Bernoulli node. It draws 1 with probability p in the specification, and "
        'with probability 1 - p in onnxruntime. Specify "onnxruntime" or "specification".'
    )
    is_inverted = request.require_option("runtime", reason, "onnxruntime") == "onnxruntime"
    request.raise_for_missing_options()
    for index, node in reversed(list(enumerate(graph.nodes))):
        if node.op == "Bernoulli":
            uniform, drawn = f"jaxshield/uniform{index}", f"jaxshield/drawn{index}"
            seed, dtype = (node.attributes.get(name) for name in ("seed", "dtype"))
            cast = Node("CastLike", [drawn, *node.inputs], node.outputs)
            graph.nodes[index : index + 1] = [
                Node("RandomUniformLike", node.inputs, [uniform], {"seed": seed}),
                Node("Greater" if is_inverted else "Less", [uniform, *node.inputs], [drawn]),
                Node("Cast", [drawn], node.outputs, {"to": dtype}) if dtype else cast,
            ]


def add_log(wiring: Wiring, probabilities: str) -> str:
    return wiring.add_node("Log", wiring.add_node("Max", probabilities, _MIN_PROBABILITY))


def _add_binary_logits(wiring: Wiring, zero: str, one: str, count: int) -> Logits:
    columns = (wiring.add_reshape(x, count, 1) for x in (zero, one))
    return Logits(wiring.add_node("Concat", *columns, axis=1), [2] * count)


def add_log_odds(wiring: Wiring, log_odds: str) -> Logits:
    count = wiring.get_size(log_odds)
    return _add_binary_logits(wiring, wiring.add_constant(np.zeros(count)), log_odds, count)


def find_softmax_input(wiring: Wiring, name: str, size: int) -> str | None:
    """Return `x` if `name` is `softmax(x)` over a last axis of `size`."""
    node = wiring.producers.get(wiring.skip_reshapes(name))
    if node is None or node.op != "Softmax":
        return None
    shape = wiring.values[node.inputs[0]].shape
    is_last = node.attributes.get("axis", -1) % len(shape) == len(shape) - 1
    return node.inputs[0] if is_last and shape[-1] == size else None


def simplify_logits(wiring: Wiring, logits: str, size: int) -> str:
    """Replace `log(p)`, whose gradient is NaN where `p` underflows, with equivalent logits."""
    if wiring.get_op(source := wiring.skip_reshapes(logits)) != "Log":
        return logits
    probabilities = wiring.producers[source].inputs[0]
    return find_softmax_input(wiring, probabilities, size) or add_log(wiring, probabilities)


def _remove_gumbel_noise(wiring: Wiring, scores: str, size: int) -> str | None:
    """Return the logits of `argmax(scores)`, if `scores` adds Gumbel noise to them."""
    node = wiring.producers[
        wiring.skip_reshapes(find_softmax_input(wiring, scores, size) or scores)
    ]
    temperature = wiring.get_constant(node.inputs[1]) if node.op == "Div" else None
    if temperature is not None and temperature.size == 1 and temperature > 0:
        node = wiring.producers[wiring.skip_reshapes(node.inputs[0])]
    if node.op not in ("Add", "Div", "Sub"):
        return None
    swapped = node.op == "Add" and node.inputs[0] in wiring.random
    signal, noise = node.inputs[::-1] if swapped else node.inputs
    steps = wiring.list_random_producers(noise)
    if (
        signal in wiring.random
        or noise in wiring.variable
        or steps[0].op not in _UNIFORM
        or any(step.op not in _NOISE_OPS for step in steps[1:])
        or {wiring.get_size(x) for x in (signal, steps[0].outputs[0])} != {wiring.get_size(scores)}
    ):
        return None
    # The noise is an elementwise function of one uniform sample: compare its quantiles.
    levels = (np.arange(PROBE_COUNT)[:, None] + np.full(wiring.get_size(scores), 0.5)) / PROBE_COUNT
    low, high = _get_uniform_bounds(steps[0])
    (values,) = wiring.evaluate_probes([noise], {steps[0].outputs[0]: low + (high - low) * levels})
    with np.errstate(all="ignore"):
        added = {"Add": values, "Sub": -values, "Div": -np.log(values)}[node.op]
    if not np.allclose(np.sort(added, 0), -np.log(-np.log(levels)), atol=1e-2):
        return None
    if node.op == "Div":
        return find_softmax_input(wiring, signal, size) or add_log(wiring, signal)
    return simplify_logits(wiring, signal, size)


def _get_uniform_bounds(node: Node) -> tuple[float, float]:
    return node.attributes.get("low", 0.0), node.attributes.get("high", 1.0)


def _has_spread(wiring: Wiring, noise: str) -> bool:
    """Whether the independent values of `noise` almost never tie, so its argmax is uniform."""
    source = wiring.producers[wiring.skip_reshapes(noise)]
    low, high = _get_uniform_bounds(source)
    is_standard = (source.attributes.get("mean", 0), source.attributes.get("scale", 1)) == (0, 1)
    return is_standard and low <= 0 < high and wiring.values[source.outputs[0]].dtype.itemsize >= 4


def _read_threshold_draw(wiring: Wiring, node: Node) -> Logits | None:
    """Match a comparison of a uniform sample in [0, 1) with a probability, in either direction."""
    is_uniform_first = node.inputs[0] in wiring.random
    uniform, threshold = node.inputs if is_uniform_first else node.inputs[::-1]
    source, result = wiring.producers.get(wiring.skip_reshapes(uniform)), node.outputs[0]
    if (
        source is None
        or source.op not in _UNIFORM
        or _get_uniform_bounds(source) != (0, 1)
        or wiring.get_size(uniform) != wiring.get_size(result)
        or threshold in wiring.random
    ):
        return None
    threshold = wiring.add_node("Cast", threshold, to=FLOAT)
    below = wiring.add_node("Expand", threshold, np.array(wiring.values[result].shape, int))
    above = wiring.add_node("Sub", 1.0, below)
    zero, one = (above, below) if node.op.startswith("Less") == is_uniform_first else (below, above)
    logits = add_log(wiring, zero), add_log(wiring, one)
    return _add_binary_logits(wiring, *logits, wiring.get_size(result))


def read_choice(wiring: Wiring, node: Node | None) -> Logits | None:
    """Return the logits of a node that takes an argmax or draws a sample, or else None."""
    if node is None:
        return None
    if node.op in ("ArgMax", "Multinomial"):
        scores, axis = node.inputs[0], node.attributes.get("axis", 0 if node.op == "ArgMax" else -1)
        shape, count = wiring.values[scores].shape, wiring.get_size(node.outputs[0])
        size = shape[axis]
        if math.prod(shape[axis:]) != size or math.prod(shape) != count * size:
            return None
        logits: str | None
        source_op = wiring.get_op(wiring.skip_reshapes(scores)) or ""
        if node.op == "ArgMax" and source_op.startswith("Random") and _has_spread(wiring, scores):
            logits = wiring.add_constant(np.zeros(shape))
        elif scores in wiring.random:
            logits = _remove_gumbel_noise(wiring, scores, size) if node.op == "ArgMax" else None
        else:
            logits = find_softmax_input(wiring, scores, size) if node.op == "ArgMax" else None
            logits = logits or simplify_logits(wiring, scores, size)
        return Logits(logits, [size] * count) if logits else None
    return _read_threshold_draw(wiring, node) if node.op in _COMPARISONS else None


def _read_integer_draw(wiring: Wiring, node: Node) -> tuple[Logits, int] | None:
    """Match `floor(a * uniform + b)`, as `randint` is exported. Also return the smallest value."""
    is_truncation = node.op == "Cast" and wiring.values[node.outputs[0]].dtype.kind in "iu"
    if not (is_truncation or node.op == "Floor") or wiring.get_size(node.outputs[0]) != 1:
        return None
    source, *steps = wiring.list_random_producers(node.inputs[0])
    if source.op not in _UNIFORM:
        return None
    bounds, name = np.array(_get_uniform_bounds(source), float), source.outputs[0]
    for step in steps:
        operands: list[Any] = [bounds if x == name else wiring.get_constant(x) for x in step.inputs]
        if step.op in _AFFINE and step.inputs.count(name) == 1:
            if any(x is None or (x is not bounds and x.size != 1) for x in operands):
                return None
            bounds = _AFFINE[step.op](*map(np.ravel, operands))
        elif wiring.skip_reshapes(step.outputs[0]) != wiring.skip_reshapes(name):
            return None
        name = step.outputs[0]
    low, high = sorted(bounds)
    # A cast rounds towards zero and wraps around, so it is a floor only for these values.
    limit = np.iinfo(wiring.values[node.outputs[0]].dtype).max if is_truncation else np.inf
    is_floor = not is_truncation or 0 <= low <= high <= limit
    if not (
        is_floor and 0 < high - low <= MAX_OUTCOMES and wiring.values[name].dtype.itemsize >= 4
    ):
        return None
    edges = np.arange(math.floor(low), math.ceil(high) + 1)
    logits = np.log(np.diff(np.clip(edges, low, high)))
    return Logits(wiring.add_constant(logits), [len(logits)]), int(edges[0])


def enumerate_draws(wiring: Wiring, action: str) -> tuple[str, str, int]:
    """Express a sampled `action` as a function of one categorical sample over all its draws.

    Returns:
        The logits of each combination of the draws' values; the action for the combination whose
        index is in `SAMPLE`; and the largest number of values of one draw.
    """
    draws: dict[str, tuple[Logits, int]] = {}
    for node in wiring.list_random_producers(action):
        logits = read_choice(wiring, node)
        if draw := (logits, 0) if logits else _read_integer_draw(wiring, node):
            draws[node.outputs[0]] = draw
    if not draws:
        wiring.require_deterministic([action])
    wiring.require_independent(list(draws))
    sizes = [size for logits, _ in draws.values() for size in logits.sizes]
    if math.prod(sizes) > MAX_OUTCOMES:
        raise ValueError(
            f"The output {action!r} depends on draws among {str(sizes)[:100]} values, expected at "
            f"most {MAX_OUTCOMES:,} combinations."
        )
    add_node, outcomes = wiring.add_node, np.array([*itertools.product(*map(range, sizes))])
    parts = (add_node("Cast", logits.name, to=FLOAT) for logits, _ in draws.values())
    flat = add_node("Concat", *(wiring.add_reshape(part, -1) for part in parts), axis=0)
    terms = add_node("Gather", flat, outcomes + np.cumsum([0, *sizes[:-1]]))
    index = add_node("Cast", wiring.add_reshape(SAMPLE), to=DTYPE_CODES[np.dtype(np.int32)])
    values, start = {}, 0
    for name, (logits, smallest) in draws.items():
        columns = outcomes[:, start : (start := start + len(logits.sizes))]
        values[name] = add_node("Gather", np.float32(columns + smallest), index)
    return add_node("ReduceSum", terms, [1]), wiring.add_postprocessing(values, action), max(sizes)
