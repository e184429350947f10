"""The parameters that brax's PPO and SAC return: `(normaliser, policy, ...)`."""

import json
import re
from pathlib import Path
from typing import Any

from envs_jax import Box
from jaxshield.graphs.builder import ACTIVATIONS, Arrays, Builder
from jaxshield.graphs.network import Head
from jaxshield.io import preprocessing
from jaxshield.io.formats.flax_params import list_flax_layers
from jaxshield.io.formats.layers import split_columns
from jaxshield.io.normalisers import build_normaliser
from jaxshield.io.request import LoadRequest
from jaxshield.policy import Policy

_MIN_STD = 0.001


def is_brax(weights: Arrays) -> bool:
    """Whether the tree's first element is brax's running statistics."""
    return any(name.startswith("0/summed_variance") for name in weights)


def _read_network_config(request: LoadRequest, directory: Path | None) -> dict[str, Any]:
    """Read the network settings that a checkpoint directory records and a pickle does not."""
    files = sorted(directory.glob("*config.json")) if directory else []
    config = json.loads(request.read_file(files[0])) if files else {}
    settings = {**config.get("network_factory_kwargs", {}), **config}
    if settings.get("activation") == "gelu":
        settings["activation"] = "gelu_tanh"
    return settings


def read_policy(weights: Arrays, request: LoadRequest, directory: Path | None) -> Policy:
    """Build an MLP that outputs the mean and the scale of a tanh-squashed normal distribution."""
    actor = {name: x for name, x in weights.items() if name.startswith("1/")}
    unknown = [name for name in actor if not re.fullmatch(r"1/params/hidden_\d+/\w+", name)]
    if unknown or "0/mean" not in weights:
        raise ValueError(
            f"The parameters {f'contain {unknown[0]!r}' if unknown else 'lack 0/mean'}, expected "
            "brax's default policy: a tanh_normal MLP on one observation vector. "
            "Wrap other networks in Policy.feedforward."
        )
    config = _read_network_config(request, directory)
    activation, is_normalised = config.get("activation"), config.get("normalize_observations")
    request.allow_options(
        "frames",
        "frame_padding",
        *["normaliser"] * (is_normalised is None),
        *["activation"] * (activation not in ACTIVATIONS),
    )
    if activation not in ACTIVATIONS:
        hint = "brax's PPO defaults to swish, and its SAC to relu."
        activation = request.require_activation(hint, "swish", "gelu_tanh")
    if is_normalised is None:
        reason = (
            "The checkpoint contains observation statistics, but does not record whether they "
            'were used. Pass "saved" for normalize_observations=True, and otherwise "none".'
        )
        is_normalised = request.require_option("normaliser", reason, "saved") == "saved"
    request.raise_for_missing_options()

    builder, path, box = Builder(actor), list_flax_layers(actor), request.require_action_space(Box)
    normaliser = None
    if is_normalised:
        normaliser = build_normaliser({"mean": weights["0/mean"], "std": weights["0/std"]})
    width, size = len(actor[f"{path[0]}/kernel"]), actor[f"{path[-1]}/kernel"].shape[1] // 2
    x = preprocessing.build_input(request, builder, (width,), normaliser=normaliser)
    shape = request.get_output_shape(size)
    for name in path:
        output = builder.add_flax_layer(x, name)
        x = builder.add_activation(output, str(activation))
    mean, raw_scale = split_columns(builder, output, 2, size)
    std = builder.add_node("Add", builder.add_node("Softplus", raw_scale), _MIN_STD)
    if {*box.low, *box.high} - {-1.0, 1.0}:
        request.notes.append("Actions lie in [-1, 1], as in brax, and are not rescaled.")
    return request.build_policy(builder, Head(mean, shape, std, builder.add_node("Tanh", mean)))
