"""jaxshield's own policy format: a weights file whose notes describe the network."""

import dataclasses
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import Discrete, Space
from jaxshield.graphs.builder import Arrays
from jaxshield.graphs.graph import Node, check_node_count
from jaxshield.graphs.network import Head, Network
from jaxshield.graphs.operations import DTYPE_CODES, DTYPES, FLOAT, is_float
from jaxshield.io import weights
from jaxshield.io.options import LoadOptions
from jaxshield.io.request import LoadRequest
from jaxshield.networks import ActorCritic, Duelist, RecurrentActor, Team, get_apply_function
from jaxshield.policy import Policy

_WEIGHTS, _CONSTANTS = "weights/", "constants/"
_FLAG_DEFAULTS = {
    "greedy": False,
    "ambiguous_sampling": False,
    "uses_action_mask": True,
    "action_offset": 0,
}
_MAX_STATE_SIZE = 2**20
_TEAM_BIAS = "params/member/actor/bias"


def save(path: str | os.PathLike, policy: Policy) -> None:
    """Store an imported policy, or one built from `jaxshield.networks`, with its structure."""
    notes = {name: getattr(policy, name) for name in ("frames", *_FLAG_DEFAULTS)}
    network, arrays = getattr(policy.apply, "__self__", policy.apply), policy.params
    has_zero_carry = not any(map(np.any, jax.tree.leaves(policy.carry)))
    if isinstance(network, Network):
        arrays = {"weights": policy.params, "constants": network.constants}
        notes["network"] = network.structure.to_json()
    elif isinstance(network, ActorCritic) and policy.padding is None:
        names = "convolutions", "hidden", "screens", "motion"
        notes |= {name: getattr(network, name) for name in names}
    elif isinstance(network, RecurrentActor | Duelist | Team) and has_zero_carry:
        notes |= {"hidden": network.hidden, "memory": network.memory}
    else:
        raise ValueError(
            f"policy.apply is a {type(network).__name__}, expected an imported network or one from "
            "jaxshield.networks: a file cannot store your own code. Store policy.params with "
            "jaxshield.io.weights.save_weights."
        )
    weights.save_weights(path, arrays, notes)


def describes_network(notes: Any) -> bool:
    """Whether a weights file's `notes` define a network, so that the file is a complete policy."""
    return isinstance(notes, dict) and (
        "network" in notes or ("hidden" in notes and bool({"convolutions", "memory"} & set(notes)))
    )


def from_arrays(arrays: Arrays, notes: dict[str, Any], request: LoadRequest) -> Policy:
    """Restore a saved policy. The `greedy` option overrides the stored sampling mode."""
    request.allow_options()
    frames = LoadOptions(frames=notes.get("frames")).frames
    flags = {name: type(x)(notes.get(name, x)) for name, x in _FLAG_DEFAULTS.items()}
    if request.options.greedy is not None:
        flags |= {"greedy": request.options.greedy, "ambiguous_sampling": False}
    if "network" in notes:
        return _restore_graph(arrays, notes["network"], frames).replace(**flags)
    layer_count = len(notes.get("convolutions", ())) + len(notes["hidden"])
    if 2 * layer_count > len(arrays):
        raise ValueError(
            f"The file is corrupt: it describes {layer_count} layers, but has {len(arrays)} arrays."
        )
    arrays = {name: np.asarray(x) for name, x in arrays.items()}
    if "memory" in notes:
        return _restore_recurrent(arrays, notes, request, bool(flags["greedy"])).replace(**flags)
    return _restore_actor_critic(arrays, notes, request, frames).replace(**flags)


def _restore_graph(arrays: Arrays, structure: dict[str, Any], frames: int | None) -> Policy:
    check_node_count(len(structure["nodes"]))
    nodes, head = [Node(*node) for node in structure["nodes"]], Head(**structure["head"])
    if "exact_dtypes" not in structure["head"]:
        nodes = [_migrate_cast(node) if node.op == "Cast" else node for node in nodes]
    if unsupported := [name for name, x in arrays.items() if x.dtype not in DTYPE_CODES]:
        name = unsupported[0]
        raise ValueError(f"The array {name!r} has dtype {arrays[name].dtype}, expected a real one.")
    state_size = sum(abs(math.prod(shape)) for _, _, shape in head.memory)
    check_node_count(len(head.memory))
    if state_size > _MAX_STATE_SIZE:
        raise ValueError(
            f"The carry has {state_size:,} values, above the limit of {_MAX_STATE_SIZE:,}."
        )
    constants, params = (
        {
            name.removeprefix(prefix): x
            for name, x in sorted(arrays.items())
            if name.startswith(prefix)
        }
        for prefix in (_CONSTANTS, _WEIGHTS)
    )
    return Network.create(nodes, constants, head).to_policy(params, frames, greedy=False)


def _migrate_cast(node: Node) -> Node:
    """Files from version 0.2 were evaluated with one float type and one integer type."""
    dtype = DTYPES.get(node.attributes["to"], np.dtype(np.int64))
    code = (
        FLOAT if is_float(dtype) else DTYPE_CODES[np.dtype(bool if dtype == np.bool_ else np.int64)]
    )
    return dataclasses.replace(node, attributes={"to": code})


def _get_action_space(request: LoadRequest, arrays: Arrays) -> Space:
    """Return the action space, with the network's action count if that may be larger."""
    space = request.env.spec.action
    bias = arrays.get(_TEAM_BIAS, arrays.get("params/actor/bias"))  # A `Duelist` has neither.
    if bias is None or not isinstance(space, Discrete) or space.sizes:
        return space
    size = bias.size
    return dataclasses.replace(space, n=size) if request.matches_action_size(size) else space


def _restore_recurrent(
    arrays: Arrays, notes: dict[str, Any], request: LoadRequest, greedy: bool
) -> Policy:
    spec, is_team = request.env.spec, _TEAM_BIAS in arrays
    if is_team != bool(spec.members):
        stored, expected = ("a team", "one agent") if is_team else ("one agent", "a team")
        raise ValueError(f"The file holds {stored}, but the environment takes {expected}.")
    space = _get_action_space(request, arrays)
    hidden, state_size = tuple(notes["hidden"]), int(notes["memory"])
    actor: RecurrentActor | Duelist | Team = RecurrentActor(space, hidden, state_size)
    if is_team and isinstance(space, Discrete):
        actor = Team(space, hidden, state_size, values=greedy)
    if "params/centre" in arrays:
        if not spec.opponent:
            raise ValueError(
                "The network reads an opponent's features, but the environment's spec.opponent is "
                f"{spec.opponent}."
            )
        actor = Duelist(space, hidden, state_size, spec.opponent)
    template = jax.eval_shape(
        lambda x: actor.init(jax.random.key(0), actor.initial_carry(), x), spec.observation
    )
    params = weights.unflatten_like(template, dict(arrays))
    return Policy.recurrent(get_apply_function(actor), params, actor.initial_carry())


def _restore_actor_critic(
    arrays: Arrays, notes: dict[str, Any], request: LoadRequest, frames: int | None
) -> Policy:
    space = _get_action_space(request, arrays)
    convolutions = tuple(map(tuple, notes["convolutions"]))
    options = (bool(notes.get(name)) for name in ("screens", "motion"))
    network = ActorCritic(space, convolutions, tuple(notes["hidden"]), *options)
    observation_shape = request.env.spec.observation.shape
    shape = (frames, *observation_shape) if frames else observation_shape
    if convolutions and len(shape) != 3:
        raise ValueError(
            f"The network takes images, but observations have shape {observation_shape}."
        )
    example = jax.ShapeDtypeStruct(shape, jnp.float32)
    params = weights.unflatten_like(
        jax.eval_shape(network.init, jax.random.key(0), example), dict(arrays)
    )
    return Policy.feedforward(get_apply_function(network), params, frames=frames)
