"""Incremental graph construction, for checkpoints that store weights without a graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Shaped

from envs_jax import Box, Discrete
from jaxshield.graphs.graph import Node, check_node_count, prune_nodes
from jaxshield.graphs.network import MASKED_LOGIT, PADDING, Head, Network

Arrays = Mapping[str, Shaped[np.ndarray, "..."]]

ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "elu": ("Elu", {}),
    "gelu_erf": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "leaky_relu": ("LeakyRelu", {}),
    "mish": ("Mish", {}),
    "relu": ("Relu", {}),
    "selu": ("Selu", {}),
    "sigmoid": ("Sigmoid", {}),
    "silu": ("Swish", {}),
    "softplus": ("Softplus", {}),
    "swish": ("Swish", {}),
    "tanh": ("Tanh", {}),
}


def to_canonical_dtype(x: Any) -> Shaped[np.ndarray, "..."]:
    """Convert floats to float32, and integers to int64."""
    x = np.asarray(x)
    if x.dtype.kind not in "biuf" and x.dtype.name != "bfloat16":
        raise ValueError(f"An array has dtype {x.dtype}, expected a numeric dtype.")
    return x.astype({"b": bool, "i": np.int64, "u": np.int64}.get(x.dtype.kind, np.float32))


class Builder:
    """Each `add_` method appends nodes or constants, and returns the name of the result.

    The `stored` arrays that the graph uses become the policy's params, under the same names.
    """

    def __init__(self, stored: Arrays) -> None:
        self.stored = stored
        self.nodes: list[Node] = []
        self.constants: dict[str, Shaped[np.ndarray, "..."]] = {}

    def add_node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add an ONNX operator. Inputs that are not names become constants."""
        if op == "Clip":  # As inputs, the bounds are traced, and so do not cause recompilation.
            inputs += tuple(attributes.pop(key, "") for key in ("min", "max") if len(inputs) == 1)
        names = [x if isinstance(x, str) else self.add_constant(x) for x in inputs]
        self.nodes.append(Node(op, names, [f"jaxshield/{op}{len(self.nodes)}"], attributes))
        return self.nodes[-1].outputs[0]

    def add_constant(self, value: Any) -> str:
        """Add an array that training does not change."""
        name = f"jaxshield/constant{len(self.constants)}"
        self.constants[name] = to_canonical_dtype(value)
        return name

    def get_weight(self, name: str) -> str:
        """Return `name`, which must be a stored array."""
        if name not in self.stored:
            raise ValueError(f"The checkpoint has no weight named {name!r}.")
        return name

    def add_activation(self, x: str, name: str) -> str:
        """Add the activation function `name`, which is a key of `ACTIVATIONS`."""
        op, attributes = ACTIVATIONS[name]
        return self.add_node(op, x, **attributes)

    def add_torch_layer(self, x: str, name: str, stride: int = 1, padding: int = 0) -> str:
        """Add a `torch.nn.Linear`, which flattens its input, a `Conv1d` or a `Conv2d`."""
        weight = self.get_weight(f"{name}.weight")
        bias = f"{name}.bias" if f"{name}.bias" in self.stored else ""
        if (rank := self.stored[weight].ndim - 2) > 0:
            window = {"strides": [stride] * rank, "pads": [padding] * 2 * rank}
            return self.add_node("Conv", x, weight, bias, **window)
        return self.add_node("Gemm", self.add_node("Flatten", x), weight, bias, transB=1)

    def add_flax_layer(self, x: str, name: str, stride: int = 1, padding: str = "valid") -> str:
        """Add a `flax.linen.Dense`, which flattens its input, or a `Conv`."""
        kernel = self.get_weight(f"{name}/kernel")
        bias = f"{name}/bias" if f"{name}/bias" in self.stored else ""
        if self.stored[kernel].ndim != 4:
            return self.add_node("Gemm", self.add_node("Flatten", x), kernel, bias)
        x, kernel = (
            self.add_node("Transpose", x, perm=[0, 3, 1, 2]),
            self.add_node("Transpose", kernel, perm=[3, 2, 0, 1]),
        )
        pad = "SAME_UPPER" if padding == "same" else "VALID"
        y = self.add_node("Conv", x, kernel, bias, strides=[stride, stride], auto_pad=pad)
        return self.add_node("Transpose", y, perm=[0, 2, 3, 1])

    def add_rescaling(self, x: str, space: Box) -> str:
        """Map [-1, 1] linearly to the bounds of `space`."""
        low, high = np.array(space.low), np.array(space.high)
        if not np.isfinite(np.stack([low, high])).all():
            raise ValueError(
                "The network rescales its actions to the action bounds, but those span "
                f"[{low.min()}, {high.max()}]. Expected finite bounds."
            )
        return self.add_node("Add", self.add_node("Mul", x, (high - low) / 2), (high + low) / 2)

    def add_tanh_squash(self, x: str, space: Box) -> str:
        """Apply tanh, and rescale the result to the bounds of `space`."""
        return self.add_rescaling(self.add_node("Tanh", x), space)

    def add_padded_logits(self, x: str, sizes: Sequence[int]) -> str:
        """Arrange the concatenated logits of several components as `[len(sizes), max(sizes)]`."""
        if len(set(sizes)) == 1:
            return self.add_node("Reshape", x, [len(sizes), sizes[0]])
        space = Discrete.from_sizes(sizes)
        indices = space.pad_components(np.arange(sum(sizes)), 0, "The logits").astype(int)
        x = self.add_node("Gather", self.add_node("Reshape", x, [sum(sizes)]), indices)
        return self.add_node("Where", space.valid_mask, x, MASKED_LOGIT)

    def add_nominal_std(self, space: Box) -> str:
        """Add a standard deviation for a deterministic policy, which KL divergences require."""
        return self.add_constant(np.full(space.shape, 0.1))

    def build(self, head: Head) -> tuple[Network, Arrays]:
        """Return the network that computes `head`, without unused nodes, and its weights."""
        nodes = prune_nodes(self.nodes, head.outputs)
        check_node_count(len(nodes))
        used = {PADDING, *head.outputs}.union(*(node.inputs for node in nodes))
        constants = {name: x for name, x in self.constants.items() if name in used}
        weights = {name: to_canonical_dtype(x) for name, x in self.stored.items() if name in used}
        return Network.create(nodes, constants, head), weights
