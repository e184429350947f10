"""flax Linen and NNX parameters: a chain of layers, or any network with the user's `apply`."""

import itertools
import re
from typing import Any

import flax.serialization
import flax.traverse_util
import jax.numpy as jnp

from jaxshield.graphs.builder import Arrays, Builder
from jaxshield.io import preprocessing
from jaxshield.io.formats import layers, trees
from jaxshield.io.request import LoadRequest
from jaxshield.policy import Policy

_APPLY_ADVICE = "In Python, pass the network's function as apply=."


def list_flax_layers(weights: Arrays) -> list[str]:
    """List the convolutions and then the dense layers, each in natural order of their names."""

    def get_sort_key(name: str) -> tuple:
        parts = [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
        return -weights[f"{name}/kernel"].ndim, parts

    names = (name.removesuffix("/kernel") for name in weights if name.endswith("/kernel"))
    return sorted(names, key=get_sort_key)


def _find_layer_path(weights: Arrays, request: LoadRequest) -> list[str]:
    """Return the layers from observation to action. `layers` is optional for a numbered chain."""
    names = list_flax_layers(weights)
    if not names:
        raise ValueError("No array is named 'kernel', expected flax Conv or Dense layers.")
    known_names = {f"{name}/{role}" for name in names for role in ("kernel", "bias")}
    if others := [name for name in weights if name not in known_names and "std" not in name]:
        raise ValueError(f"Array {others[0]!r} is not part of a Conv or Dense. {_APPLY_ADVICE}")
    shapes = {name: weights[f"{name}/kernel"].shape for name in names}
    stems = {(len(shapes[name]), re.sub(r"\d+$", "", name)) for name in names}
    is_chain = all(len(a) == 4 or a[-1] == b[0] for a, b in itertools.pairwise(shapes.values()))
    if request.options.layers is None and is_chain and len(stems) == len(dict(stems)):
        return names
    has_convolution = len(shapes[names[0]]) == 4
    sizes = {k: (None if has_convolution else shape[0], shape[-1]) for k, shape in shapes.items()}
    return layers.select_layers(request, sizes, lambda name: re.sub("^(params/)+", "", name))


def read_policy(weights: Arrays, request: LoadRequest) -> Policy:
    """Discrete outputs are logits. A continuous output is sampled only if there is a `log_std`."""
    options = request.options
    if options.apply is not None:
        request.allow_options("apply", "frames")
        arrays = {name: jnp.asarray(values) for name, values in weights.items()}
        params = flax.traverse_util.unflatten_dict(arrays, "/")
        return Policy.feedforward(
            options.apply, params, frames=options.frames, greedy=bool(options.greedy)
        )
    path = _find_layer_path(weights, request)
    convolutions = [name for name in path if weights[f"{name}/kernel"].ndim == 4]
    activation = request.require_activation(_APPLY_ADVICE, "relu", "gelu_tanh")
    image_examples = {"scale": 255, "strides": [1] * len(convolutions), "conv_padding": "same"}
    image_options = image_examples if convolutions else {}
    for option, example in image_options.items():
        request.require_option(option, f"The checkpoint does not record {option}.", example)
    extra_options = layers.require_continuous_options(request)
    request.allow_options(
        "activation", "layers", *preprocessing.OPTIONS, *image_options, *extra_options
    )
    request.raise_for_missing_options()

    builder, width = Builder(weights), weights[f"{path[0]}/kernel"].shape[-2]
    strides = request.get_layer_settings("strides", convolutions)
    shape = preprocessing.infer_image_shape(request, width, 2) if convolutions else (width,)
    x = preprocessing.build_input(request, builder, shape)
    x = builder.add_node("Div", x, float(options.scale or 1)) if convolutions else x
    for name in path:
        padding = options.conv_padding or "valid"
        output = builder.add_flax_layer(x, name, strides.get(name, 1), padding)
        x = builder.add_activation(output, activation)
    size = weights[f"{path[-1]}/kernel"].shape[-1]
    head, is_deterministic = layers.build_chain_head(request, builder, output, size)
    policy = request.build_policy(builder, head, is_deterministic)
    return layers.flag_ambiguous_sampling(request, policy)


def restore_msgpack(content: bytes) -> Any:
    """Parse the output of `flax.serialization.to_bytes`."""
    try:
        return flax.serialization.msgpack_restore(content)
    except ValueError as error:
        raise ValueError(f"The msgpack file is truncated or corrupt: {error}") from error


def write_msgpack(content: bytes, weights: Arrays) -> bytes:
    """Return the msgpack file with `weights` in place of its own."""
    tree = trees.replace_arrays(restore_msgpack(content), weights)
    return flax.serialization.msgpack_serialize(tree)
