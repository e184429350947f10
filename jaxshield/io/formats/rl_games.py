"""Checkpoints of rl_games: the `actor_critic` and `soft_actor_critic` networks.

The import acts as the library's player does. The critic is not read, because it often takes
privileged inputs.
"""

import itertools
from typing import NamedTuple

import numpy as np

from envs_jax import Box, Discrete
from jaxshield.graphs.builder import Arrays, Builder
from jaxshield.graphs.network import Head
from jaxshield.io import preprocessing
from jaxshield.io.formats import layers
from jaxshield.io.formats.layers import ONNX_ADVICE, add_mlp, find_key, list_torch_layers
from jaxshield.io.formats.state_dicts import add_layer_chain, list_layer_sizes
from jaxshield.io.normalisers import Normaliser, build_normaliser
from jaxshield.io.request import LoadRequest
from jaxshield.io.torch_files import TorchFile
from jaxshield.policy import Policy

_OPTIONS = "activation", "frames", "frame_padding"
_CNN_OPTIONS = "conv_activation", "paddings", "strides", "transpose"
_ACTOR_CRITIC_KEYS = (
    r"a2c_network\.((actor_(cnn|mlp)\.\d+|mu|sigma|logits(\.\d+)?|(a_)?layer_norm)\.(weight|bias)"
    r"|sigma|(a_)?rnn\.rnn\.\w+|(critic_(cnn|mlp)|value|c_rnn|c_layer_norm)\..*)"
    r"|(running|value)_mean_std\.(running_mean|running_var|count)"
)
_SAC_KEYS = r"trunk\.\d+\.(weight|bias)"


class _RnnLayout(NamedTuple):
    """The `network.rnn` settings that change how the RNN, the MLP and the features connect."""

    before_mlp: bool
    concat_input: bool
    concat_output: bool


def _require_activation(request: LoadRequest) -> str:
    hint = "It is `network.mlp.activation` in the training configuration."
    return request.require_activation(hint, "elu")


def _read_normaliser(file: TorchFile, *prefixes: str, scale: float = 1.0) -> Normaliser | None:
    """Read the first `running_mean_std` under `prefixes`, for observations divided by `scale`."""
    for prefix in prefixes:
        if statistics := file.read_tensors(f"{prefix}running_mean_std."):
            moments = {"mean": statistics["running_mean"], "var": statistics["running_var"]}
            mean, std, clip = build_normaliser({**moments, "epsilon": 1e-5, "clip": 5.0})
            return Normaliser(scale * mean, scale * std, clip)
    return None


def _require_cnn_options(request: LoadRequest, count: int) -> str:
    """Require the settings of `count` convolutions, and return their activation."""
    for option, setting, example in (("strides", "strides", 1), ("paddings", "padding", 0)):
        reason = f"The checkpoint does not record `{setting}` of each of `network.cnn.convs`."
        request.require_option(option, reason, [example] * count)
    hint = "For the convolutions, it is `network.cnn.activation`."
    return request.require_activation(hint, "relu", option="conv_activation")


def _infer_input_shape(request: LoadRequest, weights: Arrays, cnn: list[str]) -> tuple[int, ...]:
    spec, frames = request.env.spec.observation, request.options.frames or 1
    if not cnn:
        return (spec.size * frames,)
    _, channels, *kernel_shape = weights[f"{cnn[0]}.weight"].shape
    if len(kernel_shape) == 1:
        return channels, spec.size * frames // channels
    return preprocessing.infer_image_shape(request, channels, 0)


def _count_features(
    request: LoadRequest, weights: Arrays, cnn: list[str], input_shape: tuple[int, ...]
) -> int:
    """Return the size of the flattened output of the convolutions `cnn`."""
    strides, paddings = (request.get_layer_settings(x, cnn) for x in ("strides", "paddings"))
    shape = np.array(input_shape)
    for name in cnn:
        shape[0], _, *kernel_shape = weights[f"{name}.weight"].shape
        shape[1:] = (shape[1:] + 2 * paddings[name] - kernel_shape) // strides[name] + 1
    return int(shape.prod())


def _infer_rnn_layout(weights: Arrays, rnn: str, mlp: list[str], feature_count: int) -> _RnnLayout:
    """Return the only layout in which the layers' sizes agree."""
    sizes = list_layer_sizes({k: x for k, x in weights.items() if k.startswith(f"{rnn}.")})
    rnn_input, rnn_output = sizes[rnn]
    mlp_input = weights[f"{mlp[0]}.weight"].shape[1] if mlp else feature_count
    mlp_output = len(weights[f"{mlp[-1]}.weight"]) if mlp else feature_count
    heads = (f"a2c_network.{name}.weight" for name in ("mu", "logits", "logits.0"))
    head_input = weights[find_key(weights, *heads) or "a2c_network.logits.weight"].shape[1]
    matches = []
    for layout in itertools.starmap(_RnnLayout, itertools.product([False, True], repeat=3)):
        output_size = rnn_output + layout.concat_output * feature_count
        if layout.before_mlp:
            expected = feature_count, output_size, mlp_output
        else:
            expected = mlp_output + layout.concat_input * feature_count, feature_count, output_size
        is_valid = not layout.before_mlp or (mlp and not layout.concat_input)
        if is_valid and (rnn_input, mlp_input, head_input) == expected:
            matches.append(layout)
    if len(matches) != 1:
        raise ValueError(
            f"The RNN ({rnn_input} to {rnn_output}) and the MLP ({mlp_input} to {mlp_output}) do "
            f"not form exactly one chain from {feature_count} features. {ONNX_ADVICE}"
        )
    return matches[0]


def _add_trunk(
    builder: Builder, features: str, feature_count: int, activation: str
) -> tuple[str, layers.RecurrentStates]:
    """Add the MLP and the optional RNN. Return their output and the RNN's states."""
    weights, add_node = builder.stored, builder.add_node
    mlp = list_torch_layers(weights, "a2c_network.actor_mlp")
    states: layers.RecurrentStates = []
    rnn_key = find_key(weights, *(f"a2c_network.{x}.rnn.weight_ih_l0" for x in ("rnn", "a_rnn")))
    if rnn_key is None:
        return add_mlp(builder, features, mlp, activation), states
    rnn, features = rnn_key.rpartition(".")[0], add_node("Flatten", features)
    layout = _infer_rnn_layout(weights, rnn, mlp, feature_count)
    x = features if layout.before_mlp else add_mlp(builder, features, mlp, activation)
    x = add_node("Concat", x, features, axis=1) if layout.concat_input else x
    x = layers.add_torch_rnn(builder, x, rnn, states)
    if scale := find_key(weights, *(f"a2c_network.{x}layer_norm.weight" for x in ("", "a_"))):
        bias = builder.get_weight(scale.removesuffix("weight") + "bias")
        x = add_node("LayerNormalization", x, scale, bias)
    x = add_node("Concat", x, features, axis=1) if layout.concat_output else x
    return add_mlp(builder, x, mlp, activation) if layout.before_mlp else x, states


def _read_actor_critic(file: TorchFile, prefix: str, request: LoadRequest) -> Policy:
    weights, space = file.read_tensors(prefix), request.env.spec.action
    layers.require_known_keys(weights, _ACTOR_CRITIC_KEYS, "rl_games")
    is_continuous = "a2c_network.mu.weight" in weights
    cnn = list_torch_layers(weights, "a2c_network.actor_cnn")
    request.require_action_space(Box if is_continuous else Discrete)
    request.allow_options(*_OPTIONS, *["squash"] * is_continuous, *_CNN_OPTIONS * bool(cnn))
    activation = _require_activation(request)
    conv_activation = _require_cnn_options(request, len(cnn)) if cnn else ""
    if isinstance(space, Box):
        layers.require_squash(request, "clip" if np.isfinite(space.low).all() else "none")
    request.raise_for_missing_options()

    # The player scales bytes first, and prefers statistics beside the model to those inside it.
    scale = 255.0 if request.env.spec.observation.dtype == np.uint8 else 1.0
    normaliser = _read_normaliser(file, prefix.removesuffix("model."), prefix, scale=scale)
    builder, input_shape = Builder(weights), _infer_input_shape(request, weights, cnn)
    x = preprocessing.build_input(request, builder, input_shape, normaliser=normaliser)
    x = x if normaliser else builder.add_node("Div", x, scale)
    x = layers.add_convolutions(request, builder, x, cnn, conv_activation)
    feature_count = _count_features(request, weights, cnn, input_shape)
    x, states = _add_trunk(builder, x, feature_count, activation)
    if isinstance(space, Discrete):
        names = list_torch_layers(weights, "a2c_network.logits")
        output = builder.add_node("Concat", *(builder.add_torch_layer(x, k) for k in names), axis=1)
        size = sum(len(weights[f"{name}.weight"]) for name in names)
        head = Head(*layers.add_logits(request, builder, output, size), memory=states)
        return request.build_greedy_policy(builder, head)
    mean, log_std = builder.add_torch_layer(x, "a2c_network.mu"), "a2c_network.sigma"
    log_std = log_std if log_std in weights else builder.add_torch_layer(x, log_std)
    shape = request.get_output_shape(len(weights["a2c_network.mu.weight"]))
    action = layers.add_squash(builder, mean, request.options.squash, space)
    std = builder.add_node("Exp", log_std)
    head = Head(mean, shape, std, None if action == mean else action, memory=states)
    return request.build_greedy_policy(builder, head)


def _read_sac(file: TorchFile, prefix: str, request: LoadRequest) -> Policy:
    weights = file.read_tensors(prefix)
    layers.require_known_keys(weights, _SAC_KEYS, "rl_games")
    request.require_action_space(Box)
    request.allow_options(*_OPTIONS)
    activation = _require_activation(request)
    request.raise_for_missing_options()

    builder, path = Builder(weights), list_torch_layers(weights, "trunk")
    normaliser = _read_normaliser(file, prefix.removesuffix("actor."))
    output, _ = add_layer_chain(request, builder, path, activation, normaliser)
    size = len(weights[f"{path[-1]}.weight"]) // 2
    mean, raw_log_std = layers.split_columns(builder, output, 2, size)
    request.notes.append("Actions lie in [-1, 1], as in rl_games's player, and are not rescaled.")
    std, action = layers.add_bounded_std(builder, raw_log_std), builder.add_node("Tanh", mean)
    return request.build_greedy_policy(
        builder, Head(mean, request.get_output_shape(size), std, action)
    )


def read_policy(file: TorchFile, prefix: str, request: LoadRequest) -> Policy:
    """Read the A2C or PPO `model`, or the SAC `actor`, that `prefix` names."""
    return (_read_sac if prefix.endswith("actor.") else _read_actor_critic)(file, prefix, request)
