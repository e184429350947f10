"""Checkpoints of rsl_rl. The critic is not read, because it often takes privileged inputs."""

from envs_jax import Box
from jaxshield.graphs.builder import Builder
from jaxshield.graphs.network import Head
from jaxshield.io import preprocessing
from jaxshield.io.formats import layers
from jaxshield.io.formats.layers import ONNX_ADVICE, add_mlp, find_key, list_torch_layers
from jaxshield.io.normalisers import build_normaliser
from jaxshield.io.request import LoadRequest
from jaxshield.io.torch_files import TorchFile
from jaxshield.policy import Policy

_KEYS = (
    r"(actor|student|mlp)\.\d+\.(weight|bias)|(memory_[as]|rnn)\.rnn\.\w+|(log_)?std"
    r"|(actor_|student_)?obs_normalizer\.(_mean|_var|_std|count)"
    r"|distribution\.((log_)?std_param|range_scale|range_offset)"
    r"|(critic|teacher|memory_[ct])(_obs_normalizer)?\..*"
)


def read_policy(file: TorchFile, prefix: str, request: LoadRequest) -> Policy:
    """Read the actor or student under `prefix` of a checkpoint that a runner's `save` wrote."""
    weights = file.read_tensors(prefix)
    layers.require_known_keys(weights, _KEYS, "rsl_rl")
    request.allow_options("activation", "frames", "frame_padding")
    activation = request.require_activation(
        "It is `activation` in the training configuration.", "elu"
    )
    request.raise_for_missing_options()
    box, builder = request.require_action_space(Box), Builder(weights)
    add_node, size = builder.add_node, len(box.low)

    # Version 2 stores the normaliser beside the model, and later versions store it inside.
    statistics = {**weights, **{f"_{k}": x for k, x in file.read_tensors("obs_norm_").items()}}
    owners = "_state_dict", "actor_obs_normalizer", "student_obs_normalizer", "obs_normalizer"
    normaliser = None
    if mean_key := find_key(statistics, *(f"{owner}._mean" for owner in owners)):
        moments = {key: statistics[mean_key.removesuffix("mean") + key] for key in ("mean", "std")}
        normaliser = build_normaliser({**moments, "epsilon": 0.01})
    first_key = find_key(weights, "actor.0.weight", "student.0.weight", "mlp.0.weight")
    if first_key is None:
        raise ValueError(f"{prefix[:-1]} has no MLP actor. {ONNX_ADVICE}")
    rnn_keys = (f"{owner}.rnn.weight_ih_l0" for owner in ("memory_a", "memory_s", "rnn"))
    rnn_key = find_key(weights, *rnn_keys)
    input_shape = weights[rnn_key or first_key].shape[1:]
    x = preprocessing.build_input(request, builder, input_shape, normaliser=normaliser)
    states: layers.RecurrentStates = []
    if rnn_key:
        x = layers.add_torch_rnn(builder, x, rnn_key.rpartition(".")[0], states)
    path = list_torch_layers(weights, first_key.partition(".")[0])
    mean = add_mlp(builder, x, path, activation, activate_last=False)
    output_size, action = len(weights[f"{path[-1]}.weight"]), None

    std_names = "std", "log_std", "distribution.std_param", "distribution.log_std_param"
    if "distribution.range_scale" in weights and output_size == 2 * size:  # SAC.
        mean, raw_log_std = layers.split_columns(builder, mean, 2, size)
        scaled = add_node("Mul", add_node("Tanh", mean), weights["distribution.range_scale"])
        action = add_node("Add", scaled, weights["distribution.range_offset"])
        std, output_size = layers.add_bounded_std(builder, raw_log_std), size
    elif std_key := find_key(weights, *std_names):
        std = add_node("Exp", std_key) if "log" in std_key else add_node("Max", std_key, 1e-6)
    elif output_size == 2 * size:
        raise ValueError(
            f"The actor has {output_size} outputs for {size} action dimensions, and does not "
            f"record whether they parameterise a Gaussian or a Beta distribution. {ONNX_ADVICE}"
        )
    else:
        std = builder.add_nominal_std(box)
    head = Head(mean, request.get_output_shape(output_size), std, action, memory=states)
    return request.build_greedy_policy(builder, head)
