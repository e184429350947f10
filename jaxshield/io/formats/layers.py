"""Graph fragments that several checkpoint readers share."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from envs_jax import Box, Discrete
from jaxshield.graphs.builder import Arrays, Builder
from jaxshield.graphs.network import Head
from jaxshield.io.request import LoadRequest
from jaxshield.policy import Policy

type RecurrentStates = list[tuple[str, str, tuple[int, ...]]]
"""The value of `Head.memory`: each state's input name, output name and shape."""

ONNX_ADVICE = "Export the policy to ONNX from its training code, and load that file."


def list_torch_layers(weights: Arrays, prefix: str) -> list[str]:
    """List the layers named `prefix`, `prefix.N` or `prefixN`, in numerical order."""
    pattern = re.compile(rf"({re.escape(prefix)}\.?(\d*))\.weight")
    matches = filter(None, map(pattern.fullmatch, weights))
    return [match[1] for match in sorted(matches, key=lambda match: int(match[2] or 0))]


def find_key(weights: Arrays, *names: str) -> str | None:
    """Return the one of `names` that is stored, if any."""
    found = [name for name in names if name in weights]
    if len(found) > 1:
        raise ValueError(f"The checkpoint has the keys {found}, expected at most one of them.")
    return next(iter(found), None)


def require_known_keys(weights: Iterable[str], pattern: str, library: str) -> None:
    """Reject a state dict with a key outside `pattern`: ignoring it could change the policy."""
    for name in weights:
        if not re.fullmatch(pattern, name):
            raise ValueError(
                f"Key {name[:200]!r} is not part of a supported {library} network. {ONNX_ADVICE}"
            )


def add_mlp(
    builder: Builder, x: str, layers: Sequence[str], activation: str, activate_last: bool = True
) -> str:
    """Apply PyTorch `Linear` layers in order, each followed by `activation`."""
    for index, name in enumerate(layers, 1):
        _require_rank(builder, name, (2,), "a Linear layer")
        x = builder.add_torch_layer(x, name)
        if activate_last or index < len(layers):
            x = builder.add_activation(x, activation)
    return x


def add_convolutions(
    request: LoadRequest,
    builder: Builder,
    x: str,
    layers: Sequence[str],
    activation: str,
    activate_last: bool = True,
) -> str:
    """Apply PyTorch convolutions with the `strides` and `paddings` options, and `activation`."""
    strides, paddings = (request.get_layer_settings(k, layers) for k in ("strides", "paddings"))
    for index, name in enumerate(layers, 1):
        _require_rank(builder, name, (3, 4), "a convolution")
        x = builder.add_torch_layer(x, name, strides[name], paddings[name])
        if activate_last or index < len(layers):
            x = builder.add_activation(x, activation)
    return x


def _require_rank(builder: Builder, layer: str, ranks: tuple[int, ...], kind: str) -> None:
    shape = builder.stored[builder.get_weight(f"{layer}.weight")].shape
    if len(shape) not in ranks:
        raise ValueError(f"Key '{layer}.weight' has shape {shape}, expected {kind}. {ONNX_ADVICE}")


def add_bounded_std(builder: Builder, x: str) -> str:
    """Map `x` by tanh to a log std in [-5, 2], as most SAC implementations do. Return the std."""
    add_node = builder.add_node
    return add_node("Exp", add_node("Sub", add_node("Mul", add_node("Tanh", x), 3.5), 1.5))


def split_columns(builder: Builder, x: str, count: int, size: int) -> list[str]:
    """Split a `[1, count * size]` value into `count` values of shape `[1, size]`."""
    return [builder.add_node("Slice", x, [i * size], [(i + 1) * size], [1]) for i in range(count)]


def add_lstm_update(builder: Builder, gates: Sequence[str], cell: str) -> tuple[str, str]:
    """Return the new hidden and cell states. `gates`: input, forget, candidate and output."""
    add_node = builder.add_node
    input_gate, forget_gate, output_gate = (add_node("Sigmoid", gates[i]) for i in (0, 1, 3))
    candidate = add_node("Mul", input_gate, add_node("Tanh", gates[2]))
    new_cell = add_node("Add", add_node("Mul", forget_gate, cell), candidate)
    return add_node("Mul", output_gate, add_node("Tanh", new_cell)), new_cell


def add_torch_rnn(builder: Builder, x: str, prefix: str, states: RecurrentStates) -> str:
    """Apply one step of a `torch.nn.LSTM`, `GRU` or tanh `RNN`. Append its states to `states`."""
    add_node, weights = builder.add_node, builder.stored
    own_keys = [name for name in weights if name.startswith(f"{prefix}.")]
    require_known_keys(own_keys, rf"{re.escape(prefix)}\.(weight|bias)_[ih]h_l\d+", "recurrent")

    def add_projection(x: str, suffix: str) -> str:
        weight, bias = builder.get_weight(f"{prefix}.weight_{suffix}"), f"{prefix}.bias_{suffix}"
        return add_node("Gemm", x, weight, bias if bias in weights else "", transB=1)

    x = add_node("Flatten", x)
    for layer in range(sum(".weight_hh_" in name for name in own_keys)):
        row_count, size = weights[builder.get_weight(f"{prefix}.weight_hh_l{layer}")].shape
        hidden, cell = f"jaxshield/{prefix}.hidden{layer}", f"jaxshield/{prefix}.cell{layer}"
        projections = add_projection(x, f"ih_l{layer}"), add_projection(hidden, f"hh_l{layer}")
        if row_count == 4 * size:
            gates = split_columns(builder, add_node("Add", *projections), 4, size)
            x, new_cell = add_lstm_update(builder, gates, cell)
            states += [(hidden, x, (1, size)), (cell, new_cell, (1, size))]
        elif row_count == 3 * size:
            inputs, recurrents = (split_columns(builder, p, 3, size) for p in projections)
            reset, update = (
                add_node("Sigmoid", add_node("Add", inputs[i], recurrents[i])) for i in (0, 1)
            )
            gated = add_node("Mul", reset, recurrents[2])
            candidate = add_node("Tanh", add_node("Add", inputs[2], gated))
            retained = add_node("Mul", update, add_node("Sub", hidden, candidate))
            x = add_node("Add", candidate, retained)
            states.append((hidden, x, (1, size)))
        elif row_count == size:
            x = add_node("Tanh", add_node("Add", *projections))
            states.append((hidden, x, (1, size)))
        else:
            raise ValueError(
                f"Key '{prefix}.weight_hh_l{layer}' has shape {(row_count, size)}, expected the "
                f"weights of an LSTM, a GRU or an RNN. {ONNX_ADVICE}"
            )
    return x


def add_logits(
    request: LoadRequest, builder: Builder, x: str, size: int
) -> tuple[str, tuple[int, ...]]:
    """Arrange `size` concatenated logits as the action space's `[*shape, n]`, with that shape."""
    space: Discrete = request.require_action_space(Discrete)
    shape = request.get_output_shape(size)
    return builder.add_padded_logits(x, space.sizes) if space.sizes else x, shape


def add_squash(builder: Builder, x: str, squash: str | None, space: Box) -> str:
    """Apply the `squash` option to a continuous output."""
    if squash == "tanh":
        return builder.add_tanh_squash(x, space)
    if squash != "clip":
        return x
    return builder.add_rescaling(builder.add_node("Clip", x, min=-1.0, max=1.0), space)


def require_squash(request: LoadRequest, example: str) -> None:
    """Require the `squash` option."""
    reason = (
        'The checkpoint does not record how outputs map to actions: "tanh" or "clip" limits '
        'them to [-1, 1] and rescales that to the bounds, and "none" leaves them unchanged.'
    )
    request.require_option("squash", reason, example)


def require_continuous_options(request: LoadRequest) -> tuple[str, ...]:
    """Require the options that a bare layer chain needs for Box actions, and return their names."""
    if isinstance(request.env.spec.action, Discrete):
        return ()
    require_squash(request, "tanh")
    reason = 'The checkpoint does not record an observation normaliser. Pass its file or "none".'
    request.require_option("normaliser", reason, "none")
    return "squash", "normaliser"


def _suggest_layers(request: LoadRequest, sizes: Mapping[str, tuple[int | None, int]]) -> list[str]:
    """Chain layers of matching sizes, in the given order, up to one with the action's size."""
    width = request.env.spec.observation.size * (request.options.frames or 1)
    remaining, path = list(sizes)[:100], list[str]()
    while candidates := [name for name in remaining if sizes[name][0] in (None, width)]:
        # Avoid a layer with a single output, which is usually a value head.
        name = min(candidates, key=lambda name: sizes[name][1] == 1)
        path.append(name)
        remaining.remove(name)
        if request.matches_action_size(width := sizes[name][1]):
            break
    return path or remaining


def select_layers(
    request: LoadRequest,
    sizes: Mapping[str, tuple[int | None, int]],
    abbreviate: Callable[[str], str] = str,
) -> list[str]:
    """Require the `layers` option, and return the full names of the layers that it lists.

    Args:
        sizes: Each layer's input and output size. The input size is None if it cannot be
            compared with the previous layer's output size, as after a convolution.
        abbreviate: Maps a layer's full name to the name that the option uses.
    """
    full_names = {abbreviate(name): name for name in sizes}
    example = [abbreviate(name) for name in _suggest_layers(request, sizes)]
    listing = ", ".join(f"{k} ({sizes[name][1]} outputs)" for k, name in full_names.items())
    reason = f"The checkpoint does not record which layers compute the action: {listing[:1000]}."
    layers = request.require_option("layers", reason, example)
    if layers is not None and (not layers or set(layers) - set(full_names)):
        raise ValueError(f"layers is {list(layers)}, expected names among: {listing[:1000]}.")
    return [full_names[name] for name in layers or example]


def build_chain_head(
    request: LoadRequest, builder: Builder, output: str, size: int, value: str | None = None
) -> tuple[Head, bool]:
    """Interpret the output of a bare layer chain. Also return whether it is deterministic.

    Discrete outputs are logits. A continuous output is sampled only if a log std is stored.
    """
    space = request.env.spec.action
    if isinstance(space, Discrete):
        return Head(*add_logits(request, builder, output, size), value=value), False
    shape, action = request.get_output_shape(size), None
    if request.options.squash != "none":
        action = add_squash(builder, output, request.options.squash, space)
    std_names = [name for name in builder.stored if "std" in name]
    if not std_names or request.options.greedy:
        return Head(output, shape, builder.add_nominal_std(space), action, value), True
    if len(std_names) > 1 or not re.search(r"log_?std$", std_names[0]):
        raise ValueError(
            f"The checkpoint does not record how {std_names[0][:200]!r} is used, expected one "
            "log_std vector. Pass --greedy (greedy=True in Python) to use the mean action."
        )
    return Head(output, shape, builder.add_node("Exp", std_names[0]), action, value), False


def flag_ambiguous_sampling(request: LoadRequest, policy: Policy) -> Policy:
    """Mark a policy whose discrete outputs may be logits or Q-values, unless `greedy` was given."""
    if request.options.greedy is not None or not isinstance(request.env.spec.action, Discrete):
        return policy
    request.notes.append(
        "The checkpoint does not record whether its outputs are logits or Q-values, so an audit "
        "tests both sampled and greedy actions. The greedy option selects one."
    )
    return policy.replace(ambiguous_sampling=True)
