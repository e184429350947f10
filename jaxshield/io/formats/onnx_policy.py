"""Import of an ONNX graph as a policy: selection of the action output, and assembly of the head."""

import dataclasses
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from envs_jax import Box, Discrete
from jaxshield.graphs.builder import Arrays
from jaxshield.graphs.graph import NodeError, find_ancestors
from jaxshield.graphs.network import Head
from jaxshield.graphs.operations import is_float
from jaxshield.io import preprocessing
from jaxshield.io.files import read_limited
from jaxshield.io.formats import onnx_discrete, onnx_inputs
from jaxshield.io.formats.layers import flag_ambiguous_sampling
from jaxshield.io.formats.onnx_choices import expand_bernoulli
from jaxshield.io.formats.onnx_continuous import build_continuous_head
from jaxshield.io.formats.onnx_graphs import parse_model, translate_model
from jaxshield.io.formats.onnx_masks import is_standard_masking
from jaxshield.io.formats.onnx_weights import extract_weights, store_weights
from jaxshield.io.formats.onnx_wiring import Wiring
from jaxshield.io.options import format_option
from jaxshield.io.request import LoadRequest
from jaxshield.policy import Policy
from jaxshield.rollout.offline import Logged

_ACTION = re.compile(r"(^|_)actions?$", re.IGNORECASE)
_AUXILIARY = re.compile(r"log_?prob|std|sigma|entropy", re.IGNORECASE)
_VALUE = re.compile(r"value|critic|^vf?$", re.IGNORECASE)
_Q_VALUES = re.compile(r"q|qs|q_?val(ue)?s?|action_values", re.IGNORECASE)
_DETERMINISTIC_PREFIX = "deterministic_"  # ML-Agents exports each action with and without it.


def read_policy(content: bytes, request: LoadRequest) -> Policy:
    """Import the policy that the graph's runtime executes."""
    space = request.env.spec.action
    is_continuous = isinstance(space, Box)
    model = parse_model(content, request.path, request.read_file)
    graph = translate_model(model)
    has_bernoulli = any(node.op == "Bernoulli" for node in graph.nodes)
    extra_options = ["action_sizes", "squash"] * is_continuous + ["runtime"] * has_bernoulli
    request.allow_options("output", *preprocessing.OPTIONS, *extra_options)
    if has_bernoulli:
        expand_bernoulli(request, graph)
    onnx_inputs.skip_integer_round_trips(request, graph)
    wiring = Wiring(graph, extract_weights(graph))
    logit_count = 0 if isinstance(space, Box) else sum(onnx_discrete.get_component_sizes(space))
    roles = onnx_inputs.assign_roles(request, wiring, logit_count)
    if not roles.states:
        _require_known_sequence_length(request, wiring, model)
    onnx_inputs.connect_observations(request, wiring, roles)

    names = [name for name in wiring.outputs if name not in roles.states.values()]
    name, is_action = _select_output(request, wiring, names)
    head, action_offset = _build_head(request, wiring, name, is_action, roles.masks)
    request.raise_for_missing_options()
    critics = [x for x in names if x != name and _is_critic(wiring, x) and x not in wiring.random]
    head = dataclasses.replace(head, value=critics[0] if critics else None)
    has_mask = not find_ancestors(wiring.nodes, [name]).isdisjoint(roles.masks)
    states = onnx_inputs.connect_other_inputs(request, wiring, roles, head.outputs, has_mask)
    if masks := find_ancestors(wiring.nodes, [x[1] for x in states]).intersection(roles.masks):
        raise ValueError(f"A recurrent state depends on the action mask {min(masks)!r}.")
    head = dataclasses.replace(head, memory=states, takes_mask=has_mask)
    wiring.require_deterministic(head.outputs)
    head = dataclasses.replace(head, exact_dtypes=wiring.requires_exact_dtypes(head.outputs))

    if request.options.action_sizes:  # Godot takes the means.
        return request.build_greedy_policy(wiring, head)
    policy = request.build_policy(wiring, head, is_action and name not in wiring.random)
    if is_action:  # The graph has no access to an action mask that is not its input.
        return policy.replace(uses_action_mask=has_mask, action_offset=action_offset)
    if request.options.greedy is None and _Q_VALUES.fullmatch(name):
        policy = policy.replace(greedy=True)
    return flag_ambiguous_sampling(request, policy)


def write_weights(content: bytes, path: Path, weights: Arrays) -> bytes:
    """Return the model as one file, with new weights in their original dtypes."""
    model = parse_model(content, path, read_limited)
    store_weights(translate_model(model), weights)
    return model.SerializeToString()


def _require_known_sequence_length(
    request: LoadRequest, wiring: Wiring, model: onnx.ModelProto
) -> None:
    declared = next(x for x in model.graph.input if x.name in wiring.inputs)
    sizes = [dimension.dim_value for dimension in declared.type.tensor_type.shape.dim]
    is_dynamic = len(sizes) > 2 and not all(sizes[:2]) and max(sizes[:2]) <= 1
    is_recurrent = any(node.op in ("GRU", "LSTM", "RNN") for node in wiring.nodes)
    if is_dynamic and is_recurrent and not request.options.frames:
        raise ValueError(
            f"The graph has a recurrent layer but no state input, and {declared.name!r} has a "
            "dynamic sequence length. Export it with the state as inputs and outputs, or with a "
            f"fixed length. If it takes one step at a time, pass {format_option('frames', 1)}."
        )


def _is_critic(wiring: Wiring, name: str) -> bool:
    is_valid = not isinstance(wiring.values[name], NodeError)
    return is_valid and wiring.get_size(name) == 1 and bool(_VALUE.search(name))


def _find_action_outputs(request: LoadRequest, wiring: Wiring, names: Sequence[str]) -> list[str]:
    """Return the outputs that could be the action itself."""
    space = request.env.spec.action
    sized = [name for name in names if wiring.get_size(name) == math.prod(space.shape)]
    floats = [name for name in sized if is_float(wiring.values[name])]
    if isinstance(space, Box):
        if sized and not floats:
            request.require_action_space(Discrete)
        doubled = (x for x in names if wiring.get_size(x) == 2 * len(space.low))
        return floats or [name for name in doubled if is_float(wiring.values[name])]
    integers = [name for name in sized if name not in floats]
    probes = wiring.evaluate_probes(floats) if floats else []
    return integers + [
        x for x, values in zip(floats, probes, strict=True) if np.mean(values % 1 == 0) > 0.5
    ]


def _find_score_outputs(request: LoadRequest, wiring: Wiring, names: Sequence[str]) -> list[str]:
    """Return the outputs that have one score for each discrete action or binary component."""
    space = request.env.spec.action
    if isinstance(space, Box):
        return []
    sizes = onnx_discrete.get_component_sizes(space)
    expected = {sum(sizes), len(sizes) if space.shape and set(sizes) == {2} else sum(sizes)}
    is_open_ended = isinstance(request.env, Logged) and not space.shape
    return [
        name
        for name in names
        if wiring.get_size(name) in expected or (is_open_ended and wiring.get_size(name) > space.n)
    ]


def _select_output(request: LoadRequest, wiring: Wiring, names: list[str]) -> tuple[str, bool]:
    """Return the output that defines the policy, and whether it is the action or its scores."""
    selected = request.options.output
    if selected is not None and selected not in names:
        raise ValueError(f"output is {selected!r}, expected one of: {', '.join(names)}.")
    names = (
        [selected]
        if selected
        else [x for x in names if _may_define_policy(request, wiring, x)] or names
    )
    for name in names:  # An output that cannot be evaluated might be the action.
        if isinstance(wiring.values[name], NodeError):
            raise wiring.values[name]
    actions = _find_action_outputs(request, wiring, names)
    scores = [name for name in _find_score_outputs(request, wiring, names) if name not in actions]
    if not actions and not scores:
        sizes = ", ".join(f"{name!r} has {wiring.get_size(name)}" for name in names)
        raise ValueError(
            f"No output's size matches the environment's {request.describe_actions()}: {sizes}."
        )
    candidates = actions or scores
    # A float that is an integer on probe inputs is weak evidence: a critic's output can be zero.
    if actions and all(is_float(wiring.values[x]) and not _ACTION.search(x) for x in actions):
        candidates = actions + scores
    others = [name for name in names if name not in actions + scores]
    candidates += [x for x in others if _ACTION.search(x) or not is_float(wiring.values[x])]
    if len(candidates) > 1:
        raise ValueError(
            f"The outputs {', '.join(map(repr, candidates))} could each be the deployed action or "
            f"its logits. Name one: for example, pass {format_option('output', candidates[0])}."
        )
    return candidates[0], bool(actions)


def _may_define_policy(request: LoadRequest, wiring: Wiring, name: str) -> bool:
    """Exclude metadata, critics, statistics, and the action variant that `greedy` rules out."""
    stem, value = name.removeprefix(_DETERMINISTIC_PREFIX), wiring.values[name]
    if {stem, _DETERMINISTIC_PREFIX + stem} <= set(wiring.outputs) and stem in wiring.random:
        return (name != stem) == bool(request.options.greedy)
    if _ACTION.search(name) or not (isinstance(value, NodeError) or is_float(value)):
        return True
    is_constant = name not in wiring.variable and name not in wiring.random
    return not (is_constant or _is_critic(wiring, name) or _AUXILIARY.search(name))


def _build_head(
    request: LoadRequest, wiring: Wiring, name: str, is_action: bool, masks: Sequence[str]
) -> tuple[Head, int]:
    """Return the head for the output `name`, and the policy's `action_offset`."""
    space = request.env.spec.action
    if isinstance(space, Box):
        return build_continuous_head(request, wiring, name, space), 0
    if is_action:
        is_open_ended = isinstance(request.env, Logged)
        head, is_direct = onnx_discrete.build_action_head(wiring, name, space, is_open_ended)
        meaning = "the action" if is_direct else "the action, after the graph's post-processing"
    else:
        (head, meaning), is_direct = onnx_discrete.build_score_head(wiring, name, space), True
    request.notes.append(f"The output {name!r} is read as {meaning}.")
    for mask in find_ancestors(wiring.nodes, [name]).intersection(masks):
        if not is_direct or not is_standard_masking(wiring, mask, head.output, space):
            raise ValueError(
                f"The input {mask!r} affects the output {name!r} other than by removing the "
                "actions whose mask is 0. Add the mask to the observation, as a Dict key."
            )
        request.notes.append(f"The input {mask!r} is the environment's action mask.")
    return head, -space.start if is_direct and isinstance(space.start, int) else 0
