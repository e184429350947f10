"""The roles of an ONNX graph's inputs, and the nodes that feed them from an observation."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from envs_jax import Discrete
from envs_jax.layout import ObservationField
from jaxshield.graphs.graph import NodeError, find_ancestors
from jaxshield.graphs.network import ACTION_MASK
from jaxshield.graphs.operations import FLOAT
from jaxshield.io import preprocessing
from jaxshield.io.formats.onnx_graphs import Graph
from jaxshield.io.formats.onnx_wiring import REARRANGING, RESHAPING, Wiring
from jaxshield.io.request import LoadRequest

_EPISODE_START = re.compile(r"(next_)?dones?|episode_starts?|is_first|reset", re.IGNORECASE)
_ACTION_MASK = re.compile(r"mask|legal|valid_action|avail", re.IGNORECASE)
_NOT_STATE = re.compile("value|logit|action|prob", re.IGNORECASE)

Shape = tuple[int, ...]
State = tuple[str, str, Shape]


class InputRoles(NamedTuple):
    """The graph's inputs by role.

    Attributes:
        observations: Each observation input, and its field. With None for the fields, the inputs
            take consecutive parts of the whole observation.
        states: The output that is fed back to each recurrent input.
        masks: The action mask inputs.
        episode_starts: The flags that are 1 on an episode's first step.
    """

    observations: dict[str, ObservationField | None]
    states: dict[str, str]
    masks: list[str]
    episode_starts: list[str]


def skip_integer_round_trips(request: LoadRequest, graph: Graph) -> None:
    """Declare as float32 a byte input that the graph only rearranges and casts to float32.

    The values are the same, and the usual image policy then needs no straight-through gradient.
    """
    if request.env.spec.observation.dtype != np.uint8 or request.options.normaliser is not None:
        return
    for name, declared in graph.inputs.items():
        copies, uses = {name}, []
        for node in graph.nodes:
            if node.op in {"Transpose", *RESHAPING} and node.inputs[0] in copies:
                copies.update(node.outputs)
            elif copies.intersection(node.inputs) and node.op != "Shape":
                uses.append((node.op, node.attributes.get("to")))
        if declared.dtype == np.uint8 and set(uses) == {("Cast", FLOAT)}:
            graph.inputs[name] = declared.update(dtype=np.float32)


def assign_roles(request: LoadRequest, wiring: Wiring, logit_count: int) -> InputRoles:
    """Explain every input, or raise. An action mask has `logit_count` elements."""
    if not wiring.inputs:
        raise ValueError("The graph has no inputs, expected an observation input.")
    layout = request.env.spec.observation_layout or ()
    fields = {
        name: field
        for name in wiring.inputs
        for field in sorted(layout, key=lambda field: len(field.key))
        if re.fullmatch(
            rf"(obs(ervation)?s?_|input_)?{_to_identifier(field.key)}", _to_identifier(name)
        )
    }
    remaining = [name for name in wiring.inputs if name not in fields]
    optional = remaining if fields else remaining[1:]
    starts = [name for name in optional if _EPISODE_START.fullmatch(name)]
    masks = [x for x in optional if _ACTION_MASK.search(x) and wiring.get_size(x) == logit_count]
    remaining = [name for name in remaining if name not in starts + masks]

    states: dict[str, str] = {}
    _pair_states(wiring, remaining, states, _make_wiring_test(wiring))
    _pair_states(wiring, [x for x in remaining if x in optional], states, _have_same_stem)
    remaining = [name for name in remaining if name not in states]
    observations = _match_observations(request, wiring, remaining, fields)
    remaining = [name for name in remaining if name not in observations]
    unnamed = [x for x in remaining if wiring.get_size(x) > 1 and not _ACTION_MASK.search(x)]
    _pair_states(wiring, unnamed, states, lambda state, output: True)
    if unexplained := [name for name in remaining if name not in states]:
        for output in wiring.outputs:  # The matching output may be the one that failed.
            if isinstance(wiring.values[output], NodeError):
                raise wiring.values[output]
        raise ValueError(
            f"The input {unexplained[0]!r} of shape {wiring.inputs[unexplained[0]].shape} has no "
            "role. Expected a part of the observation, an action mask, or a recurrent state with "
            "an output of the same shape."
        )
    return InputRoles(observations, states, masks, starts)


def _to_identifier(name: str) -> str:
    return re.sub(r"\W", "_", name.lower())


def _make_wiring_test(wiring: Wiring) -> Callable[[str, str], bool]:
    """Return a test of whether an input and an output are the same state of a recurrent layer."""
    pairs = {
        (wiring.trace_back(initial, REARRANGING), final)
        for node in wiring.nodes
        if node.op in ("GRU", "LSTM", "RNN")
        for initial, final in zip(node.inputs[5:], node.outputs[1:], strict=False)
    }
    return lambda state, output: (state, wiring.trace_back(output, REARRANGING)) in pairs


def _have_same_stem(state: str, output: str) -> bool:
    affixes = r"in(put)?|out(put)?|next|new|prev|[\W_]|[0n]$"
    return re.sub(affixes, "", state.lower()) == re.sub(affixes, "", output.lower())


def _pair_states(
    wiring: Wiring, inputs: Sequence[str], pairs: dict[str, str], test: Callable[[str, str], bool]
) -> None:
    """Add to `pairs` the last unpaired output of each input's shape that passes `test`."""
    for state in reversed(inputs):
        for output in reversed(wiring.outputs):
            if (
                state not in pairs
                and output not in pairs.values()
                and not _NOT_STATE.search(output)
                and getattr(wiring.values[output], "shape", None) == wiring.inputs[state].shape
                and test(state, output)
            ):
                pairs[state] = output


def _match_observations(
    request: LoadRequest, wiring: Wiring, inputs: list[str], named: dict[str, ObservationField]
) -> dict[str, ObservationField | None]:
    spec = request.env.spec
    sizes = [wiring.get_size(name) for name in inputs]
    if named and (len(named) > 1 or wiring.get_size(*named) != spec.observation.size):
        return dict(named)
    if named or not inputs or sizes[0] >= spec.observation.size:
        return dict.fromkeys(named or inputs[:1])
    if not spec.observation_layout:
        totals = list(itertools.accumulate(sizes))
        is_split = len(spec.observation.shape) == 1 and spec.observation.size in totals
        return dict.fromkeys(inputs[: totals.index(spec.observation.size) + 1 if is_split else 1])
    # A Tuple has an order. A Dict's order in an export is arbitrary, so sizes must identify keys.
    layout = spec.observation_layout
    field_sizes = [field.stop - field.start for field in layout]
    is_tuple = all(isinstance(part, int) for field in layout for part in field.path)
    if is_tuple and sizes[: len(layout)] == field_sizes:
        return dict(zip(inputs, layout, strict=False))
    if len(set(field_sizes)) == len(layout) and set(sizes[: len(layout)]) == set(field_sizes):
        pairs = zip(inputs[: len(layout)], sizes, strict=False)
        return {name: layout[field_sizes.index(size)] for name, size in pairs}
    raise ValueError(
        f"The inputs {dict(zip(inputs, sizes, strict=True))} (name: size) do not identify the "
        f"observation's keys {dict(zip((x.key for x in layout), field_sizes, strict=True))}. "
        "Export the graph with those keys as its input names."
    )


def _drop_batch_axes(shape: Shape) -> Shape:
    return tuple(itertools.dropwhile(lambda size: size == 1, shape))


def _add_observations(request: LoadRequest, wiring: Wiring, roles: InputRoles) -> dict[str, str]:
    shapes = {name: _drop_batch_axes(wiring.inputs[name].shape) for name in roles.observations}
    if keys := {name: field.key for name, field in roles.observations.items() if field}:
        if len(set(keys.values())) < len(keys):
            raise ValueError(f"The inputs map to the keys {keys}, expected distinct keys.")
        request.notes += [f"The input {x!r} is the observation's key {keys[x]!r}." for x in keys]
        keyed_shapes = {key: shapes[name] for name, key in keys.items()}
        sources = preprocessing.build_keyed_inputs(request, wiring, keyed_shapes, "first")
        return {name: sources[key] for name, key in keys.items()}
    if len(shapes) == 1:
        return {x: preprocessing.build_input(request, wiring, shapes[x]) for x in shapes}
    flat = preprocessing.build_input(request, wiring, request.env.spec.observation.shape)
    sources, start = {}, 0
    for name in shapes:
        stop = start + wiring.get_size(name)
        request.notes.append(f"The input {name!r} is observation[{start}:{stop}].")
        sources[name], start = wiring.add_node("Slice", flat, [start], [stop], [1]), stop
    return sources


def connect_observations(request: LoadRequest, wiring: Wiring, roles: InputRoles) -> None:
    """Compute the observation inputs from the environment's observation."""
    if not roles.observations:
        raise ValueError(
            f"The inputs {list(wiring.inputs)} are all states, expected an observation."
        )
    try:
        with wiring.prepend_nodes():
            for name, source in _add_observations(request, wiring, roles).items():
                wiring.connect_input(name, source)
    except preprocessing.ShapeMismatchError as error:
        hint = "The graph's batch size must be 1 or dynamic, and its other sizes must be fixed."
        raise ValueError(f"{error} {hint}") from error


def connect_other_inputs(
    request: LoadRequest,
    wiring: Wiring,
    roles: InputRoles,
    outputs: Sequence[str],
    takes_mask: bool,
) -> list[State]:
    """Feed the inputs other than observations, and return the states that `outputs` depend on.

    Mask inputs receive the environment's mask if `takes_mask`, and otherwise ones.
    """
    required = find_ancestors(wiring.nodes, outputs)
    for _ in roles.states:
        fed_back = [output for state, output in roles.states.items() if state in required]
        required |= find_ancestors(wiring.nodes, fed_back)
    states: list[State] = []
    sources = {}
    for name, output in sorted(roles.states.items()):
        if name in required:
            if wiring.inputs[name].dtype.kind in "iu":
                raise ValueError(
                    f"The state {name!r} is {wiring.inputs[name].dtype}, expected float."
                )
            sources[name] = f"jaxshield/state/{name}"
            states.append((sources[name], output, wiring.inputs[name].shape))
            request.notes.append(f"The output {output!r} is fed back to {name!r}, initially zero.")
    with wiring.prepend_nodes():
        if flags := [name for name in roles.episode_starts if name in required]:
            states.append(("jaxshield/has_started", wiring.add_constant(1.0), ()))
            is_first = wiring.add_node("Sub", 1.0, states[-1][0])
            sources |= {x: wiring.add_node("Expand", is_first, [wiring.get_size(x)]) for x in flags}
            request.notes += [f"The input {x!r} is 1 on an episode's first step." for x in flags]
        if takes_mask:
            indices = np.flatnonzero(request.require_action_space(Discrete).valid_mask)
            mask = wiring.add_node("Gather", wiring.add_reshape(ACTION_MASK, -1), indices)
            sources |= dict.fromkeys(roles.masks, mask)
        for name in [name for name in wiring.inputs if name not in roles.observations]:
            fill, size = float(name in roles.masks), wiring.get_size(name)
            wiring.connect_input(name, sources.get(name) or wiring.add_node("Expand", fill, [size]))
    return states
