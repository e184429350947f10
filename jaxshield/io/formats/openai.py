"""The agents of OpenAI's multiagent-competition, each stored as one pickled parameter vector."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from envs_jax import Box
from jaxshield.graphs.builder import Arrays, Builder
from jaxshield.graphs.network import Head
from jaxshield.io import preprocessing
from jaxshield.io.formats.layers import RecurrentStates, add_lstm_update, split_columns
from jaxshield.io.normalisers import Normaliser
from jaxshield.io.request import LoadRequest
from jaxshield.policy import Policy

Shapes = dict[str, tuple[int, ...]]

_MLP_SIZE, _LSTM_SIZE = 64, 128


def _list_shapes(input_size: int, action_size: int, is_recurrent: bool) -> Shapes:
    """List the arrays in the order of the file, which records neither names nor shapes."""
    shapes: Shapes = {"returns": (3,), "observations": (2 * input_size + 1,)}
    for network, output_size in (("value", 1), ("policy", action_size)):
        size = _LSTM_SIZE if is_recurrent else _MLP_SIZE
        middle = (2 * size, 4 * size) if is_recurrent else (size, size)
        for i, shape in enumerate([(input_size, size), middle, (size, output_size)]):
            shapes |= {f"{network}{i}/kernel": shape, f"{network}{i}/bias": shape[1:]}
    return shapes | {"log_std": (action_size,)}


def _split_vector(vector: Float[np.ndarray, " values"], shapes: Shapes) -> dict[str, Any]:
    parts = np.split(vector, np.cumsum([*map(math.prod, shapes.values())])[:-1])
    return {name: x.reshape(shapes[name]) for name, x in zip(shapes, parts, strict=True)}


def split_like(vector: Float[np.ndarray, " values"], weights: Arrays) -> dict[str, Any]:
    """Return named views of `vector`, which is the file that `weights` were loaded from."""
    input_size, hidden_size = weights["policy0/kernel"].shape
    shapes = _list_shapes(input_size, len(weights["log_std"]), hidden_size == _LSTM_SIZE)
    return _split_vector(vector, shapes)


def _compute_normaliser(accumulators: Float[np.ndarray, " values"]) -> Normaliser:
    """`accumulators` is the concatenation of sums, sums of squares and a count."""
    mean, mean_square = np.reshape(accumulators[:-1] / accumulators[-1], (2, -1))
    return Normaliser(mean, np.sqrt(np.maximum(mean_square - mean**2, 0.01)), 5.0)


def _add_lstm(builder: Builder, x: str, network: str, states: RecurrentStates) -> str:
    """Apply TensorFlow's `BasicLSTMCell`, and append its states to `states`."""
    cell, hidden = f"{network}/cell", f"{network}/output"
    gates = builder.add_flax_layer(builder.add_node("Concat", x, hidden, axis=1), f"{network}1")
    input_gate, candidate, forget_gate, output_gate = split_columns(builder, gates, 4, _LSTM_SIZE)
    forget_gate = builder.add_node("Add", forget_gate, 1.0)
    new_hidden, new_cell = add_lstm_update(
        builder, [input_gate, forget_gate, candidate, output_gate], cell
    )
    states += [(cell, new_cell, (1, _LSTM_SIZE)), (hidden, new_hidden, (1, _LSTM_SIZE))]
    return new_hidden


def read_policy(vector: Float[np.ndarray, " values"], request: LoadRequest) -> Policy:
    """Build the MLP or LSTM actor-critic whose parameter count equals the vector's size."""
    request.allow_options()
    input_size, box = request.env.spec.observation.size, request.require_action_space(Box)
    layouts = [_list_shapes(input_size, len(box.low), recurrent) for recurrent in (False, True)]
    sizes = [sum(map(math.prod, layout.values())) for layout in layouts]
    if vector.ndim != 1 or vector.size not in sizes:
        raise ValueError(
            f"The pickle contains one array of shape {vector.shape}. For this environment, one "
            f"of OpenAI's two-player agents is a vector of {sizes[0]:,} or {sizes[1]:,} numbers."
        )
    if vector.dtype.kind != "f" or not np.isfinite(vector).all():
        raise ValueError(f"The {vector.dtype} vector is corrupt, expected only finite floats.")
    is_recurrent = vector.size == sizes[1]
    arrays = _split_vector(vector, layouts[is_recurrent])
    if (count := min(arrays["returns"][-1], arrays["observations"][-1])) <= 0:
        raise ValueError(f"A normaliser is corrupt: its count is {count}, expected above 0.")

    builder, outputs = Builder(arrays), {}
    states: RecurrentStates = []
    normaliser = _compute_normaliser(arrays["observations"])
    inputs = preprocessing.build_input(request, builder, (input_size,), normaliser=normaliser)
    for network in ("value", "policy"):
        x = builder.add_flax_layer(inputs, f"{network}0")
        if is_recurrent:
            x = _add_lstm(builder, builder.add_activation(x, "relu"), network, states)
        else:
            x = builder.add_flax_layer(builder.add_activation(x, "tanh"), f"{network}1")
            x = builder.add_activation(x, "tanh")
        outputs[network] = builder.add_flax_layer(x, f"{network}2")
    returns = _compute_normaliser(arrays["returns"])
    value = builder.add_node("Mul", outputs["value"], returns.std)
    value = builder.add_node("Add", value, returns.mean)
    std = builder.add_node("Exp", "log_std")
    return request.build_policy(
        builder, Head(outputs["policy"], box.shape, std, None, value, states)
    )
