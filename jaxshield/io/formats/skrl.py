"""Checkpoints of skrl's PyTorch agents. Only the policy or the Q-network is read."""

import re

import numpy as np

from envs_jax import Box, Discrete
from jaxshield.graphs.builder import Builder
from jaxshield.graphs.network import Head
from jaxshield.io.formats import layers
from jaxshield.io.formats.layers import list_torch_layers
from jaxshield.io.formats.state_dicts import add_layer_chain, list_layer_sizes
from jaxshield.io.normalisers import Normaliser, build_normaliser
from jaxshield.io.request import LoadRequest
from jaxshield.io.torch_files import TorchFile
from jaxshield.policy import Policy

_LAYER_NAME = re.compile(r"(net|net_container)\.\d+|(policy|mean|output)_layer")


def list_copies(file: TorchFile, prefix: str) -> list[str]:
    """List the prefixes of the modules that skrl loads into the same model as `prefix`."""
    policy, value = file.read_tensors(prefix), file.read_tensors("value.")
    if {k: x.shape for k, x in policy.items()} != {k: x.shape for k, x in value.items()}:
        return []
    if not all(np.array_equal(x, value[name], equal_nan=True) for name, x in policy.items()):
        raise ValueError(
            "The policy and value modules have the keys of one shared model but different "
            "weights, expected equal weights."
        )
    return ["value."]


def _read_normaliser(file: TorchFile, request: LoadRequest) -> Normaliser | None:
    statistics = file.read_tensors("observation_preprocessor.")
    if not statistics and (statistics := file.read_tensors("state_preprocessor.")):
        reason = (
            "state_preprocessor normalises the policy's observations in skrl 1, and only the "
            'critic\'s states in skrl 2. Pass "saved" to apply it to observations, or "none".'
        )
        if request.require_option("normaliser", reason, "saved") != "saved":
            return None
    elif request.options.normaliser is not None and statistics:
        raise ValueError(
            "normaliser was given, but the checkpoint has an observation_preprocessor."
        )
    if not statistics:
        return None
    std = np.sqrt(statistics["running_variance"])
    return build_normaliser(
        {"mean": statistics["running_mean"], "std": std, "epsilon": 1e-8, "clip": 5.0}
    )


def read_policy(file: TorchFile, prefix: str, request: LoadRequest) -> Policy:
    """Read the `policy` or `q_network` module of an agent's checkpoint."""
    weights, space = file.read_tensors(prefix), request.env.spec.action
    list_copies(file, prefix)
    sizes = list_layer_sizes(weights)
    path = [name for name in sizes if name != "value_layer"]
    has_skrl_names = all(map(_LAYER_NAME.fullmatch, path))
    if request.options.layers or not has_skrl_names:
        path = layers.select_layers(request, sizes)
    else:  # The order of a state dict's keys has no effect on the model.
        trunk = list_torch_layers(weights, "net") + list_torch_layers(weights, "net_container")
        path = trunk + [name for name in path if name not in trunk]
    request.allow_options(
        "activation",
        "frames",
        "frame_padding",
        "layers",
        "normaliser",
        *["squash"] * isinstance(space, Box),
    )
    activation = request.require_activation(
        "It is the model's `activations` in the training configuration.", "elu"
    )
    if isinstance(space, Box):
        layers.require_squash(request, "none")
    normaliser = _read_normaliser(file, request)
    request.raise_for_missing_options()

    builder = Builder(weights)
    output, states = add_layer_chain(request, builder, path, activation, normaliser)
    size = sizes[path[-1]][1]
    if isinstance(space, Discrete):
        head = Head(*layers.add_logits(request, builder, output, size), memory=states)
        policy = request.build_policy(builder, head, deterministic=prefix == "q_network.")
        if has_skrl_names or prefix == "q_network.":
            return policy
        return layers.flag_ambiguous_sampling(request, policy)  # Any code can use the key "policy".
    # A skrl model squashes the mean, and adds the noise afterwards.
    mean = layers.add_squash(builder, output, request.options.squash, space)
    shape = request.get_output_shape(size)
    if "log_std_parameter" not in weights:
        std, action = builder.add_nominal_std(space), None if mean == output else mean
        head = Head(output, shape, std, action, memory=states)
        return request.build_policy(builder, head, deterministic=True)
    log_std = builder.add_node("Clip", "log_std_parameter", min=-20.0, max=2.0)
    head = Head(mean, shape, builder.add_node("Exp", log_std), memory=states)
    return request.build_greedy_policy(builder, head)
