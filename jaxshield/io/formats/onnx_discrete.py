"""The categorical distribution that an ONNX graph's discrete action, or its scores, follow."""

import math
from collections.abc import Sequence

import numpy as np

from envs_jax import Discrete
from jaxshield.graphs.network import Head
from jaxshield.graphs.operations import FLOAT, is_float
from jaxshield.io.formats.onnx_choices import (
    Logits,
    add_log,
    add_log_odds,
    enumerate_draws,
    find_softmax_input,
    read_choice,
    simplify_logits,
)
from jaxshield.io.formats.onnx_wiring import SAMPLE, Wiring

_ONE_HOT_LOGIT = 10.0  # For an action that is not derived from any scores.


def get_component_sizes(space: Discrete) -> list[int]:
    """Return the action count of each component of `space`."""
    return list(space.sizes or [space.n] * math.prod(space.shape))


def _split_components(wiring: Wiring, action: str) -> list[str]:
    """Return the tensors that `action` concatenates, in C order."""
    node = wiring.producers.get(action := wiring.skip_reshapes(action))
    if node is None or node.op != "Concat":
        return [action]
    if math.prod(wiring.values[action].shape[: node.attributes["axis"]]) != 1:
        return [action]
    parts = filter(wiring.get_size, node.inputs)
    return [name for part in parts for name in _split_components(wiring, part)]


def _read_direct_choices(wiring: Wiring, action: str) -> Logits | None:
    """Return the logits if each component of `action` is an argmax, or if each is a sample."""
    parts = _split_components(wiring, action)
    choices = [x for part in parts if (x := read_choice(wiring, wiring.producers.get(part)))]
    if len(choices) < len(parts) or len({part in wiring.random for part in parts}) > 1:
        return None
    wiring.require_independent(parts)
    flat = (wiring.add_reshape(choice.name, -1) for choice in choices)
    sizes = [size for choice in choices for size in choice.sizes]
    return Logits(wiring.add_node("Concat", *flat, axis=0), sizes)


def _find_ranked_scores(wiring: Wiring, action: str, sizes: list[int]) -> str | None:
    """Return the nearest scores whose argmax or top k `action` depends on."""
    for node in reversed(wiring.list_producers(action)):
        source = node.inputs[0] if node.inputs else ""
        is_observed = source in wiring.variable and source not in wiring.random
        if not is_observed or not is_float(wiring.values[source]):
            continue
        if node.op in ("ArgMax", "ArgMin", "TopK") and wiring.get_size(source) == sum(sizes):
            scores = find_softmax_input(wiring, source, sizes[0]) or source
            return wiring.add_node("Neg", scores) if node.op == "ArgMin" else scores
    return None


def _find_base_logits(wiring: Wiring, action: str, index: str, sizes: list[int]) -> Logits:
    """Return the scores nearest to a deterministic `action`, which provide its gradient."""
    if scores := _find_ranked_scores(wiring, action, sizes):
        return Logits(scores, sizes)
    for node in reversed(wiring.list_producers(action) if set(sizes) == {2} else []):
        is_threshold = node.op in ("Greater", "GreaterOrEqual", "Round")
        if is_threshold and wiring.get_size(node.inputs[0]) == len(sizes):
            return add_log_odds(wiring, wiring.trace_back(node.inputs[0], {"Sigmoid"}))
    repeated = wiring.add_node("Gather", index, np.repeat(np.arange(len(sizes)), sizes))
    is_action = wiring.add_node(
        "Equal", repeated, np.concatenate([np.arange(1.0 * n) for n in sizes])
    )
    return Logits(wiring.add_node("Where", is_action, _ONE_HOT_LOGIT, 0.0), sizes)


def _add_padded_logits(wiring: Wiring, logits: Logits) -> str:
    return wiring.add_padded_logits(wiring.add_node("Cast", logits.name, to=FLOAT), logits.sizes)


def _add_index(wiring: Wiring, action: str, start: int | tuple[int, ...]) -> str:
    """Convert action values that count from `start` to indices."""
    flat = wiring.add_reshape(wiring.add_node("Cast", action, to=FLOAT), -1)
    return wiring.add_node("Sub", flat, np.float32(start)) if np.any(start) else flat


def _build_enumerated_head(wiring: Wiring, action: str, space: Discrete, open_ended: bool) -> Head:
    """Return the head for one action that is a function of draws, as in epsilon-greedy play."""
    if math.prod(space.shape) > 1:  # Its components would not be independent.
        wiring.require_deterministic([action])
    logits, result, draw_size = enumerate_draws(wiring, action)
    size = max(space.n, draw_size) if open_ended else space.n
    index, scores = (
        _add_index(wiring, result, space.start),
        _find_ranked_scores(wiring, action, [size]),
    )
    return Head(logits, (*space.shape, size), action=index, sample=SAMPLE, scores=scores)


def build_action_head(
    wiring: Wiring, action: str, space: Discrete, open_ended: bool
) -> tuple[Head, bool]:
    """Return the head for an output that is the action, and whether it is a direct choice.

    A direct choice is an argmax or a sample without post-processing, and ignores `space.start`.
    With `open_ended`, the graph may have more actions than `space`, as for an offline data set.
    """
    sizes, is_sampled = get_component_sizes(space), action in wiring.random
    logits = _read_direct_choices(wiring, action)
    is_direct, index = logits is not None, None
    if not is_sampled:
        index = _add_index(wiring, action, 0 if is_direct else space.start)
        logits = logits or _find_base_logits(wiring, action, index, sizes)
    elif logits is None:
        return _build_enumerated_head(wiring, action, space, open_ended), False
    if logits.sizes != sizes and not (open_ended and len(sizes) == 1 and logits.sizes > sizes):
        raise ValueError(
            f"The output {action!r} chooses among {logits.sizes} actions, but the environment's "
            f"action space has {sizes}."
        )
    if is_direct and isinstance(space.start, tuple):
        raise ValueError(
            f"The output {action!r} is an index from 0, but the environment's actions start at "
            f"{space.start}. Add the offset in the graph, or use an environment that takes indices."
        )
    shape = *space.shape, max(logits.sizes)
    return Head(_add_padded_logits(wiring, logits), shape, action=index), is_direct


def build_score_head(wiring: Wiring, scores: str, space: Discrete) -> tuple[Head, str]:
    """Return the head for an output of scores, and whether they are "logits" or "probabilities"."""
    size, sizes = wiring.get_size(scores), get_component_sizes(space)
    if size < sum(sizes):  # One score for each binary component.
        source = wiring.skip_reshapes(scores)
        log_odds = wiring.trace_back(source, {"Sigmoid"})
        if log_odds != source:
            log_odds = wiring.producers[source].inputs[0]
        padded = _add_padded_logits(wiring, add_log_odds(wiring, log_odds))
        return Head(padded, (*space.shape, 2)), "logits" if log_odds == source else "probabilities"
    sizes = [size] if len(sizes) == 1 else sizes
    logits = find_softmax_input(wiring, scores, sizes[0]) if len(set(sizes)) == 1 else None
    if logits is None and _is_normalized(wiring, scores, sizes):
        logits = add_log(wiring, scores)
    meaning = "probabilities" if logits else "logits"
    logits = logits or simplify_logits(wiring, scores, size // len(sizes))
    mode = wiring.add_node("ArgMax", _add_padded_logits(wiring, Logits(scores, sizes)), axis=-1)
    padded = _add_padded_logits(wiring, Logits(logits, sizes))
    return Head(padded, (*space.shape, max(sizes)), action=mode), meaning


def _is_normalized(wiring: Wiring, name: str, sizes: Sequence[int]) -> bool:
    """Whether each component of a tensor is non-negative and sums to 1, on probe inputs."""
    ops = {node.op for node in wiring.list_producers(name)}
    if ops.isdisjoint({"Exp", "ReduceSum", "Sigmoid", "Softmax", "Softplus"}):
        return False
    (values,) = wiring.evaluate_probes([name])
    totals = np.add.reduceat(values, np.cumsum([0, *sizes[:-1]]), axis=1)
    return bool(values.min() >= 0 and np.allclose(totals, 1, atol=0.02))
