"""ONNX's RNN, GRU and LSTM operators, on JAX arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxshield.graphs.layers import ACTIVATIONS
from jaxshield.graphs.operations import Operators, Tensor

Hidden = Float[Array, "batch hidden"]
Gates = Float[Array, "batch gates"]

# Each activation function, and which of `activation_alpha` and `activation_beta` it consumes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    **{op.lower(): (ACTIVATIONS[op], ()) for op in ("Relu", "Sigmoid", "Softplus", "Softsign")},
    **{op.lower(): (ACTIVATIONS[op], ("alpha",)) for op in ("Elu", "LeakyRelu")},
    "affine": (lambda x, *, alpha, beta: alpha * x + beta, ("alpha", "beta")),
    "hardsigmoid": (ACTIVATIONS["HardSigmoid"], ("alpha", "beta")),
    "scaledtanh": (lambda x, *, alpha, beta: alpha * jnp.tanh(beta * x), ("alpha", "beta")),
    "tanh": (jnp.tanh, ()),
    "thresholdedrelu": (lambda x, *, alpha: jnp.where(x > alpha, x, 0), ("alpha",)),
}
_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Cell(NamedTuple):
    """The recurrent weights and activation functions of one direction."""

    kernel: Float[Array, "gates hidden"]
    bias: Float[Array, " gates"]
    peepholes: Float[Array, " three_hidden"] | None
    activations: Sequence[Callable[..., Any]]
    clip: float | None

    def activate(self, index: int, x: Hidden) -> Hidden:
        """Apply activation function `index` to a gate's clipped input."""
        clipped = x if self.clip is None else jnp.clip(x, -self.clip, self.clip)
        return self.activations[index](clipped)


def _step_rnn(cell: _Cell, state: list[Hidden], inputs: Gates) -> list[Hidden]:
    return [cell.activate(0, inputs + state[0] @ cell.kernel.T + cell.bias)]


def _step_gru(
    cell: _Cell, state: list[Hidden], inputs: Gates, *, linear_before_reset: int = 0
) -> list[Hidden]:
    hidden = state[0]
    x, h = jnp.split(inputs, 3, -1), jnp.split(hidden @ cell.kernel.T + cell.bias, 3, -1)
    update_gate, reset_gate = (cell.activate(0, x[i] + h[i]) for i in (0, 1))
    if linear_before_reset:
        recurrent = reset_gate * h[2]
    else:
        kernel, bias = (jnp.split(values, 3)[2] for values in (cell.kernel, cell.bias))
        recurrent = (reset_gate * hidden) @ kernel.T + bias
    return [(1 - update_gate) * cell.activate(1, x[2] + recurrent) + update_gate * hidden]


def _step_lstm(
    cell: _Cell, state: list[Hidden], inputs: Gates, *, input_forget: int = 0
) -> list[Hidden]:
    hidden, cell_state = state
    *gates, candidate = jnp.split(inputs + hidden @ cell.kernel.T + cell.bias, 4, -1)

    def compute_gate(index: int, cell_state: Hidden) -> Hidden:
        if cell.peepholes is None:
            return cell.activate(0, gates[index])
        return cell.activate(0, gates[index] + jnp.split(cell.peepholes, 3)[index] * cell_state)

    input_gate = compute_gate(0, cell_state)
    forget_gate = 1 - input_gate if input_forget else compute_gate(2, cell_state)
    cell_state = forget_gate * cell_state + input_gate * cell.activate(1, candidate)
    return [compute_gate(1, cell_state) * cell.activations[2](cell_state), cell_state]


def _parse_activations(names: Sequence[str], **parameters: Sequence[float]) -> list[Callable]:
    remaining = {key: list(values) for key, values in parameters.items()}
    functions: list[Callable] = []
    for name in names:
        function, keys = _ACTIVATIONS[name.lower()]
        consumed = {key: remaining[key].pop(0) for key in keys if remaining[key]}
        functions.append(functools.partial(function, **consumed))
    if any(remaining.values()):
        raise ValueError(f"activations {names} do not consume the parameters {remaining}")
    return functions


def _scan_direction(
    step: Callable, state: list[Hidden], inputs: Tensor, lengths: Any, reverse: bool
) -> list[Tensor]:
    """Return the hidden state at each time step, followed by the final states."""

    def scan_step(state: list[Hidden], timed_input: tuple) -> tuple[list[Hidden], Hidden]:
        updated = step(state, timed_input[1])
        if lengths is None:
            return updated, updated[0]
        active = timed_input[0] < lengths[:, None]
        state = [jnp.where(active, new, old) for new, old in zip(updated, state, strict=True)]
        return state, jnp.where(active, updated[0], 0)

    state, hidden = jax.lax.scan(
        scan_step, state, (jnp.arange(len(inputs)), inputs), reverse=reverse
    )
    if lengths is not None:  # onnxruntime returns zeros for an empty sequence.
        state = [jnp.where(lengths[:, None] > 0, x, 0) for x in state]
    return [hidden, *state]


def _make_layer(step: Callable, default_activations: list[str], state_count: int) -> Callable:
    def apply(
        x: Any,
        input_kernels: Any,
        kernels: Any,
        biases: Any = None,
        lengths: Any = None,
        initial_hidden: Any = None,
        initial_cell: Any = None,
        peepholes: Any = None,
        *,
        activations: Sequence[str] | None = None,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
        **step_attributes: Any,
    ) -> list[Tensor]:
        is_reversed, count = _IS_REVERSED[direction], len(default_activations)
        names = activations or default_activations * len(is_reversed)
        functions = _parse_activations(names, alpha=activation_alpha, beta=activation_beta)
        x, results = x.swapaxes(0, 1) if layout else x, []
        zeros = jnp.zeros((x.shape[1], kernels.shape[-1]), x.dtype)
        for i, reverse in enumerate(is_reversed):
            bias = jnp.zeros(2 * kernels.shape[1], x.dtype) if biases is None else biases[i]
            input_bias, recurrent_bias = jnp.split(bias, 2)
            peephole = None if peepholes is None else peepholes[i]
            cell = _Cell(kernels[i], recurrent_bias, peephole, functions[i * count :], clip)
            state = [
                zeros if initial is None else initial[:, i] if layout else initial[i]
                for initial in (initial_hidden, initial_cell)[:state_count]
            ]
            step_cell = functools.partial(step, cell, **step_attributes)
            inputs = x @ input_kernels[i].T + input_bias
            results.append(_scan_direction(step_cell, state, inputs, lengths, reverse))
        hidden, *final_states = zip(*results, strict=True)
        sequence = jnp.stack(hidden, 1)  # [time, direction, batch, hidden]
        return [
            jnp.moveaxis(sequence, 2, 0) if layout else sequence,
            *(jnp.stack(states, 1 if layout else 0) for states in final_states),
        ]

    return apply


RECURRENT: Operators = {
    "GRU": _make_layer(_step_gru, ["Sigmoid", "Tanh"], state_count=1),
    "LSTM": _make_layer(_step_lstm, ["Sigmoid", "Tanh", "Tanh"], state_count=2),
    "RNN": _make_layer(_step_rnn, ["Tanh"], state_count=1),
}
