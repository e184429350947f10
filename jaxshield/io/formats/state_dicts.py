"""Bare PyTorch state dicts: CleanRL's agents, and any chain of standard layers."""

import dataclasses
import itertools
import re
from collections.abc import Sequence

import numpy as np

from envs_jax import Box, Discrete
from jaxshield.graphs.builder import Arrays, Builder
from jaxshield.graphs.network import Head
from jaxshield.io import preprocessing
from jaxshield.io.formats import layers
from jaxshield.io.formats.layers import ONNX_ADVICE, add_mlp, list_torch_layers
from jaxshield.io.normalisers import Normaliser
from jaxshield.io.request import LoadRequest
from jaxshield.policy import Policy

_TRUNKS = "conv", "network", "fc"
_HEADS = "actor", "actor_mean", "fc_logits", "fc_mean", "fc_mu"
_RNN_PARAMETER = re.compile(r"(weight|bias)_[ih]h_l\d+")
_CLEANRL_KEY = re.compile(
    r"((network|conv|actor|actor_mean|critic)(\.\d+)?|fc(\d+|_logits|_mean|_mu|_logstd))"
    r"\.(weight|bias)|actor_logstd|action_scale|action_bias|atoms"
)


def get_format_name(weights: Arrays) -> str:
    """Return "CleanRL" if every key has a name that CleanRL's agents use, else "PyTorch"."""
    return "CleanRL" if all(map(_CLEANRL_KEY.fullmatch, weights)) else "PyTorch"


def list_layer_sizes(weights: Arrays) -> dict[str, tuple[int | None, int]]:
    """Return the `sizes` of `layers.select_layers`, and reject any unsupported kind of layer."""
    shapes = {}
    for key, values in weights.items():
        name, _, role = key.rpartition(".")
        is_layer = (role, values.ndim) in (("weight", 2), ("weight", 4), ("bias", 1))
        is_recurrent = name and _RNN_PARAMETER.fullmatch(role)
        if not (is_layer or is_recurrent or "std" in role or _CLEANRL_KEY.fullmatch(role)):
            raise ValueError(
                f"Key {key[:200]!r} has shape {values.shape}, expected only Linear, Conv2d and "
                f"recurrent layers, because a state dict does not record its network. {ONNX_ADVICE}"
            )
        if name and role == "weight":
            shapes[name] = values.shape
        elif role == "weight_ih_l0":
            shapes[name] = weights[f"{name}.weight_hh_l0"].shape[1], values.shape[1]
    if not shapes:
        raise ValueError("The checkpoint contains no weights, expected a state dict.")
    has_convolution = any(len(shape) == 4 for shape in shapes.values())
    return {k: (None if has_convolution else shape[1], shape[0]) for k, shape in shapes.items()}


def _list_convolutions(weights: Arrays, path: Sequence[str]) -> list[str]:
    """Return the `Conv2d` layers at the start of `path`."""
    return [*itertools.takewhile(lambda name: np.ndim(weights.get(f"{name}.weight", 0)) == 4, path)]


def _require_network_options(
    request: LoadRequest, weights: Arrays, path: list[str], example: str, *allowed: str
) -> str:
    """Validate all options, and return the activation."""
    image_options = ("scale", "strides", "paddings") if _list_convolutions(weights, path) else ()
    request.allow_options("activation", *preprocessing.OPTIONS, *image_options, *allowed)
    hint = "CleanRL's PPO uses tanh on vectors, and its other agents use relu."
    activation = request.require_activation(hint, example)
    if image_options:
        request.require_option("scale", "The checkpoint does not record the pixel divisor.", 255)
        reason = "The checkpoint does not record its strides. CleanRL's are 4, 2 and 1."
        request.require_option("strides", reason, [4, 2, 1])
    request.raise_for_missing_options()
    return activation


def _add_features(
    request: LoadRequest,
    builder: Builder,
    path: Sequence[str],
    activation: str,
    normaliser: Normaliser | None = None,
) -> tuple[str, int]:
    """Add the input and the convolutions at the start of `path`. Also return their count."""
    weights, convolutions = builder.stored, _list_convolutions(builder.stored, path)
    first_key = f"{path[0]}.weight" if f"{path[0]}.weight" in weights else f"{path[0]}.weight_ih_l0"
    width = weights[first_key].shape[1]
    if not convolutions:
        return preprocessing.build_input(request, builder, (width,), normaliser=normaliser), 0
    if request.options.strides is None:
        raise ValueError(f"Layer {path[0]!r} is a convolution, expected Linear. {ONNX_ADVICE}")
    x = preprocessing.build_input(
        request, builder, preprocessing.infer_image_shape(request, width, 0)
    )
    x = builder.add_node("Div", x, float(request.options.scale or 1))
    count = len(convolutions)
    x = layers.add_convolutions(request, builder, x, convolutions, activation, count < len(path))
    return x, count


def add_layer_chain(
    request: LoadRequest,
    builder: Builder,
    path: Sequence[str],
    activation: str,
    normaliser: Normaliser | None = None,
) -> tuple[str, layers.RecurrentStates]:
    """Apply the layers `path` to the observation. Return the output and the recurrent states.

    `activation` follows each layer, except a recurrent one and the last.
    """
    x, start = _add_features(request, builder, path, activation, normaliser)
    states: layers.RecurrentStates = []
    for index, name in enumerate(path[start:], start + 1):
        if (hidden_weight := builder.stored.get(f"{name}.weight_hh_l0")) is None:
            x = add_mlp(builder, x, [name], activation, activate_last=index < len(path))
            continue
        x = layers.add_torch_rnn(builder, x, name, states)
        if len(hidden_weight) == hidden_weight.shape[1]:
            request.notes.append(f"The RNN {name!r} is read with tanh, its default nonlinearity.")
    return x, states


def _read_chain(weights: Arrays, request: LoadRequest, path: list[str], example: str) -> Policy:
    """Build a chain of layers whose names do not determine how its output is used."""
    extra_options = layers.require_continuous_options(request)
    activation = _require_network_options(request, weights, path, example, "layers", *extra_options)
    builder = Builder(weights)
    output, states = add_layer_chain(request, builder, path, activation)
    size = list_layer_sizes(weights)[path[-1]][1]
    head, is_deterministic = layers.build_chain_head(request, builder, output, size)
    head = dataclasses.replace(head, memory=states)
    return layers.flag_ambiguous_sampling(
        request, request.build_policy(builder, head, is_deterministic)
    )


def _build_discrete_policy(
    request: LoadRequest, builder: Builder, output: str, size: int, value: str | None, head: str
) -> Policy:
    """`head` is the name in `_HEADS` of the last layer, or empty if the trunk is the network."""
    add_node, weights = builder.add_node, builder.stored
    if "atoms" in weights:  # C51 predicts a distribution over these returns for each action.
        atoms = np.array(weights["atoms"])
        probabilities = add_node("Softmax", add_node("Reshape", output, [-1, len(atoms)]))
        output, size = add_node("MatMul", probabilities, atoms), size // len(atoms)
    is_q_network = not head and any(name.startswith("network.") for name in weights)
    value = add_node("ReduceMean", output) if is_q_network else value
    request.notes.append(f"The last layer is read as {'Q-values' if is_q_network else 'logits'}.")
    logits = layers.add_logits(request, builder, output, size)
    policy = request.build_policy(builder, Head(*logits, value=value), "atoms" in weights)
    if head or "atoms" in weights:
        return policy
    if is_q_network and request.options.greedy is None:
        policy = policy.replace(greedy=True)
    return layers.flag_ambiguous_sampling(request, policy)


def _read_cleanrl(weights: Arrays, request: LoadRequest, trunk: list[str], head: str) -> Policy:
    path = trunk + (list_torch_layers(weights, head) if head else [])
    if head == "actor_mean":
        reason = (
            "CleanRL's continuous PPO normalises observations and does not save the statistics. "
            'Pass a file with the mean and var of its obs_rms and clip=10, or "none".'
        )
        request.require_option("normaliser", reason, "statistics.npz")
    example = "relu" if trunk else "tanh"
    activation = _require_network_options(request, weights, path, example)
    builder = Builder(weights)
    add_node, (x, start) = builder.add_node, _add_features(request, builder, path, activation)
    shared_count = max(len(trunk) - (not head), start)
    features = add_mlp(builder, x, path[start:shared_count], activation)
    output = add_mlp(builder, features, path[shared_count:], activation, activate_last=False)
    size, value = len(weights[f"{path[-1]}.weight"]), None
    if critic := list_torch_layers(weights, "critic"):
        value = add_mlp(builder, features, critic, activation, activate_last=False)
    if head in ("", "actor", "fc_logits"):
        return _build_discrete_policy(request, builder, output, size, value, head)

    box, shape = request.require_action_space(Box), request.get_output_shape(size)
    if head == "actor_mean":
        std = add_node("Exp", builder.get_weight("actor_logstd"))
        return request.build_policy(builder, Head(output, shape, std, value=value))
    scaled = add_node("Mul", add_node("Tanh", output), weights["action_scale"])
    action, std = add_node("Add", scaled, weights["action_bias"]), builder.add_nominal_std(box)
    if head == "fc_mean":
        std = layers.add_bounded_std(builder, builder.add_torch_layer(features, "fc_logstd"))
    return request.build_policy(builder, Head(output, shape, std, action), head == "fc_mu")


def read_policy(weights: Arrays, request: LoadRequest) -> Policy:
    """A state dict contains only weights, so the options describe the operations between them."""
    sizes = list_layer_sizes(weights)
    trunk = [name for prefix in _TRUNKS for name in list_torch_layers(weights, prefix)]
    head = next((name for name in _HEADS if list_torch_layers(weights, name)), "")
    has_known_names = (trunk or head) and get_format_name(weights) == "CleanRL"
    has_bounds = {"action_scale", "action_bias"} <= weights.keys()
    example = "tanh" if head == "actor" and not trunk else "relu"
    if request.options.layers or not has_known_names:
        return _read_chain(weights, request, layers.select_layers(request, sizes), example)
    is_discrete = isinstance(request.env.spec.action, Discrete)
    if is_discrete or head in ("actor_mean", "fc_logits") or (head[:3] == "fc_" and has_bounds):
        policy = _read_cleanrl(weights, request, trunk, head)
        unused = weights.keys() - policy.params.keys()
        layers.require_known_keys(sorted(unused), "action_scale|action_bias|atoms", "CleanRL")
        return policy
    path = trunk + (list_torch_layers(weights, head) if head else [])
    return _read_chain(weights, request, path, example)
