"""Static analysis of an ONNX graph: tensor types, dependencies, and evaluation on probe inputs."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.graphs.builder import Arrays, Builder
from jaxshield.graphs.graph import (
    OPERATORS,
    Node,
    NodeError,
    evaluate_nodes,
    find_ancestors,
    find_dependents,
    find_static_names,
    prune_nodes,
)
from jaxshield.graphs.limits import MIN_BATCH_SIZE, check_batched_memory
from jaxshield.graphs.operations import DTYPE_CODES, get_dtype, is_float
from jaxshield.io.formats.onnx_graphs import Graph

SAMPLE = "jaxshield/sample"
"""The input through which a sample enters the graph's post-processing."""

PROBE_COUNT = MIN_BATCH_SIZE

RESHAPING = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
"""Operators that keep their first input's values in C order."""

REARRANGING = RESHAPING | {"Concat", "Expand", "Gather", "Slice", "Split", "Transpose"}
"""Operators that only select or reorder values."""


def _make_zeros(x: Any = None, *, shape: Any = None, dtype: int | None = None, **_: Any) -> Any:
    default = np.float32 if x is None else x.dtype
    return jnp.zeros(shape if x is None else x.shape, get_dtype(dtype) if dtype else default)


# Sampling operators are analysed, never executed. These give results of the right shape and dtype.
_SAMPLING_PLACEHOLDERS = {
    **{f"Random{x}{y}": _make_zeros for x in ("Normal", "Uniform") for y in ("", "Like")},
    "Multinomial": lambda x, *, dtype=6, sample_size=1, seed=None: _make_zeros(
        shape=(len(x), sample_size), dtype=dtype
    ),
}
_OPERATORS = {**OPERATORS, **_SAMPLING_PLACEHOLDERS}


class Wiring(Builder):
    """A builder that starts from an ONNX graph, and knows the type of each of its tensors.

    Attributes:
        inputs: The shape and dtype of each graph input.
        values: For each tensor of the file, its value if it is a small constant, its shape and
            dtype otherwise, or a `NodeError`.
        producers: The node that computes each tensor of the file.
        variable: The tensors that depend on an input.
        random: The tensors that depend on a sampling operator.
    """

    def __init__(self, graph: Graph, weights: Arrays) -> None:
        super().__init__(weights)
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self.constants.update(graph.constants)
        self.values: dict[str, Any] = {}

        def record_types(inputs: Arrays) -> None:
            nodes = prune_nodes(graph.nodes, graph.outputs)
            for name, x in evaluate_nodes(nodes, {**graph.constants, **inputs}, _OPERATORS).items():
                is_traced = isinstance(x, jax.Array)
                self.values[name] = jax.ShapeDtypeStruct(x.shape, x.dtype) if is_traced else x

        with jax.enable_x64(True):
            jax.eval_shape(record_types, {**weights, **graph.inputs})
        resolved = [self._resolve_constant_branch(node) for node in graph.nodes]
        self.nodes += prune_nodes(resolved, graph.outputs)
        self.producers = {name: node for node in self.nodes for name in node.outputs if name}
        self.variable = find_dependents(self.nodes, graph.inputs)
        sources = [node.outputs[0] for node in self.nodes if node.op in _SAMPLING_PLACEHOLDERS]
        self.random = find_dependents(self.nodes, sources)

    def _resolve_constant_branch(self, node: Node) -> Node:
        condition = self.values.get(node.inputs[0]) if node.op == "If" else None
        if isinstance(condition, np.ndarray) and condition.size == 1:
            return Node("Identity", [node.inputs[1 if condition else 2]], node.outputs)
        return node

    def get_size(self, name: str) -> int:
        """Return a tensor's element count."""
        return math.prod(self.values[name].shape)

    def get_op(self, name: str) -> str | None:
        """Return the operator that computes `name`, or None for an input or a constant."""
        return self.producers[name].op if name in self.producers else None

    def get_constant(self, name: str) -> np.ndarray | None:
        """Return a tensor's value if it is known without running the graph."""
        return self.values[name] if isinstance(self.values.get(name), np.ndarray) else None

    def trace_back(self, name: str, ops: Collection[str]) -> str:
        """Follow first inputs from `name` while the producing operator is in `ops`."""
        while self.get_op(name) in ops:
            name = self.producers[name].inputs[0]
        return name

    def skip_reshapes(self, name: str) -> str:
        """Follow nodes that keep every value and their C order, such as reshapes and wide casts."""
        while (node := self.producers.get(name)) and node.inputs and self._keeps_values(node):
            name = node.inputs[0]
        return name

    def _keeps_values(self, node: Node) -> bool:
        if node.op not in ("Cast", "CastLike", "Expand", "Transpose"):
            return node.op in RESHAPING
        source, result = self.values[node.inputs[0]], self.values[node.outputs[0]]
        if node.op.startswith("Cast"):
            is_wide = result.dtype.itemsize >= 4 and (is_float(result) or not is_float(source))
            return is_wide or source.dtype == np.bool_
        is_vector = max(source.shape, default=1) == source.size
        return result.size == source.size and (node.op == "Expand" or is_vector)

    def list_producers(self, *names: str) -> list[Node]:
        """Return the nodes on whose values `names` depend, in topological order."""
        ancestors = find_ancestors(self.nodes, names)
        return [node for node in self.nodes if ancestors.intersection(node.outputs)]

    def list_random_producers(self, name: str) -> list[Node]:
        """Return those of `list_producers(name)` that sample or depend on a sample."""
        return [node for node in self.list_producers(name) if node.outputs[0] in self.random]

    def add_reshape(self, x: str, *shape: int) -> str:
        """Add a Reshape node."""
        return self.add_node("Reshape", x, np.array(shape, int))

    def add_conversion(self, x: str, like: str) -> str:
        """Convert `x` to the shape and dtype of the tensor `like`."""
        target = self.values[like]
        return self.add_node(
            "Cast", self.add_reshape(x, *target.shape), to=DTYPE_CODES[target.dtype]
        )

    @contextlib.contextmanager
    def prepend_nodes(self) -> Iterator[None]:
        """Move the nodes that are added in this context before all the others."""
        count = len(self.nodes)
        yield
        self.nodes[:] = self.nodes[count:] + self.nodes[:count]

    def connect_input(self, name: str, source: str) -> None:
        """Compute the graph input `name` from `source`."""
        self.nodes.append(Node("Identity", [self.add_conversion(source, name)], [name]))

    def add_postprocessing(self, samples: Mapping[str, str], action: str) -> str:
        """Copy the nodes that compute `action`, replacing each key of `samples` by its value."""
        producers = self.list_producers(action)
        renamed = {name: self.add_conversion(x, name) for name, x in samples.items()}
        for node in producers:
            if samples.keys().isdisjoint(node.outputs) and renamed.keys() & set(node.inputs):
                inputs = [renamed.get(name, name) for name in node.inputs]
                renamed |= {x: f"jaxshield/postprocessing/{x}" for x in node.outputs if x}
                outputs = [renamed.get(name, "") for name in node.outputs]
                self.nodes.append(dataclasses.replace(node, inputs=inputs, outputs=outputs))
        return renamed[action]

    def require_deterministic(self, names: Sequence[str]) -> None:
        """Raise if computing `names` would execute a sampling operator."""
        for node in prune_nodes(self.nodes, names):
            if node.op in _SAMPLING_PLACEHOLDERS:
                raise ValueError(
                    f"The policy depends on the {node.op} node {node.outputs[0]!r} in a way that "
                    "is not supported. Expected `mean + std * normal`, or independent discrete "
                    "draws: Multinomial, Gumbel-max, Bernoulli, `uniform < p` or a random integer."
                )

    def require_independent(self, draws: Sequence[str]) -> None:
        """Raise if two of the tensors `draws` share a sampling node, or a `seed` attribute."""
        owners: dict[Any, int] = {}
        for index, name in enumerate(draws):
            for node in self.list_random_producers(name):
                seed = node.attributes.get("seed")
                stream = node.outputs[0] if seed is None else seed
                if node.op in _SAMPLING_PLACEHOLDERS and owners.setdefault(stream, index) != index:
                    raise ValueError(
                        f"The draws {draws[owners[stream]]!r} and {name!r} share their noise or "
                        "their seed, expected independent draws."
                    )

    def requires_exact_dtypes(self, names: Sequence[str]) -> bool:
        """Whether `names` depend on more than float32 and Boolean values, and argmax indices."""
        indices: set[str] = set()
        for node in self.nodes:
            data = node.inputs if node.op == "Concat" else node.inputs[:1]
            is_copy = node.op in {"Concat", *RESHAPING} and indices.issuperset(data)
            if is_copy or node.op in ("ArgMax", "ArgMin"):
                indices.update(node.outputs)
        exempt = indices | find_static_names(self.nodes, self.constants)
        for name in find_ancestors(self.nodes, names).intersection(self.values) - exempt:
            x = self.values[name]
            is_integer_constant = isinstance(x, np.ndarray) and not is_float(x)
            is_small_integer = is_integer_constant and np.array_equal(x, x.astype(np.int32))
            if x.dtype not in (np.float32, np.bool_) and not is_small_integer:
                return True
        return False

    def evaluate_probes(
        self, names: Sequence[str], overrides: Mapping[str, np.ndarray] | None = None
    ) -> list[np.ndarray]:
        """Evaluate `names` on `PROBE_COUNT` random inputs, or on `overrides` and zero inputs.

        Each override has a leading axis of probes, and so has each flattened result.
        """

        def evaluate(inputs: Arrays) -> list[Any]:
            inputs = {**self.constants, **self.stored, **zeros, **inputs}
            values = evaluate_nodes(prune_nodes(self.nodes, names, inputs), inputs, _OPERATORS)
            if errors := [values[x] for x in names if isinstance(values[x], NodeError)]:
                raise errors[0]
            return [jnp.asarray(values[name], jnp.float32).ravel() for name in names]

        zeros = {name: np.zeros(x.shape, x.dtype) for name, x in self.inputs.items() if overrides}
        types = {name: self.values[name] for name in overrides} if overrides else self.inputs
        count = len(next(iter(overrides.values()))) if overrides else PROBE_COUNT
        with jax.enable_x64(True):
            check_batched_memory(evaluate, types, count)
            rng = np.random.default_rng(0)
            probes = overrides or {
                name: 2 * rng.random((count, x.size)) for name, x in types.items()
            }
            probes = {
                k: probes[k].reshape(count, *x.shape).astype(x.dtype) for k, x in types.items()
            }
            return [np.asarray(x) for x in jax.jit(jax.vmap(evaluate))(probes)]
