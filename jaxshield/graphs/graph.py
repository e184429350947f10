"""A network as a list of ONNX nodes, and its interpreter. Every importer builds such a list."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.graphs.indexing import INDEXING, MAX_FOLDED_SIZE, RESHAPING
from jaxshield.graphs.layers import LAYERS
from jaxshield.graphs.operations import ARITHMETIC, MAX_VALUES, Operators, Tensor, is_float
from jaxshield.graphs.quantization import QUANTIZATION, STRAIGHT_THROUGH
from jaxshield.graphs.recurrent import RECURRENT
from jaxshield.graphs.resize import resize

MAX_NODES = 5_000

_MAX_FOLDED_PRODUCT = 2**12
_FOLDABLE = {**ARITHMETIC, **RESHAPING}
OPERATORS: Operators = {
    **_FOLDABLE,
    **INDEXING,
    **LAYERS,
    **QUANTIZATION,
    **RECURRENT,
    "Resize": resize,
}
_TYPED_OPERATORS = {"Cast", "CastLike", *QUANTIZATION}

# The indices of the inputs that determine shapes, and so must be constant at trace time.
_STATIC_INPUTS: dict[str, tuple[int, ...]] = {
    **{op: (1,) for op in OPERATORS if op.startswith("Reduce")},
    **dict.fromkeys(("CumSum", "Expand", "OneHot", "Reshape", "Split", "Squeeze"), (1,)),
    **dict.fromkeys(("Tile", "TopK", "Trilu", "Unsqueeze"), (1,)),
    "ConstantOfShape": (0,),
    "Dropout": (2,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
}
# The index of an input that is kept static if it is constant, and may also be traced.
_OPTIONALLY_STATIC_INPUT = {"If": 0, "Pow": 1}
# The index of an input of which only the shape or dtype is read.
_METADATA_INPUT = {
    **dict.fromkeys(("RandomNormalLike", "RandomUniformLike", "Shape", "Size"), 0),
    "CastLike": 1,
}


@dataclasses.dataclass(frozen=True)
class Node:
    """One operator application. An empty name is an omitted optional input or output.

    An `If` has the inputs `(condition, then_value, else_value)`, after the nodes of both branches.
    """

    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def data_inputs(self) -> list[str]:
        """The inputs whose values, not only whose shapes or dtypes, affect the outputs."""
        return [x for i, x in enumerate(self.inputs) if x and i != _METADATA_INPUT.get(self.op)]


class NodeError(ValueError):
    """A node that cannot be evaluated."""


def check_node_count(count: int) -> None:
    """Reject a graph that would take too long to trace."""
    if count > MAX_NODES:
        raise ValueError(f"The graph has {count:,} nodes, above the limit of {MAX_NODES:,}.")


def prune_nodes(
    nodes: Sequence[Node], outputs: Iterable[str], inputs: Collection[str] = ()
) -> list[Node]:
    """Return the nodes that compute `outputs` from `inputs`, in topological order."""
    required, kept = {name for name in outputs if name and name not in inputs}, []
    for node in reversed(nodes):
        if required.intersection(node.outputs):
            required.update(name for name in node.inputs if name and name not in inputs)
            kept.append(node)
    return kept[::-1]


def find_dependents(nodes: Sequence[Node], names: Iterable[str]) -> set[str]:
    """Return `names`, and every tensor whose values depend on theirs."""
    dependents = set(names)
    for node in nodes:
        if dependents.intersection(node.data_inputs):
            dependents.update(filter(None, node.outputs))
    return dependents


def find_ancestors(nodes: Sequence[Node], names: Iterable[str]) -> set[str]:
    """Return `names`, and every tensor on whose values theirs depend."""
    ancestors = set(names)
    for node in reversed(nodes):
        if ancestors.intersection(node.outputs):
            ancestors.update(node.data_inputs)
    return ancestors


def find_static_names(nodes: Sequence[Node], constants: Collection[str]) -> set[str]:
    """Return the tensors that shapes, exponents or constant branches depend on."""
    defined = {"", *constants}.union(*(node.outputs for node in nodes))
    variable = find_dependents(nodes, {x for node in nodes for x in node.inputs} - defined)
    roots = {
        name
        for node in nodes
        for i, name in enumerate(node.inputs)
        if _is_static_input(node, i) and name not in variable
    }
    return find_ancestors(nodes, roots)


def _is_static_input(node: Node, index: int) -> bool:
    op = node.op
    return index in _STATIC_INPUTS.get(op, ()) or index == _OPTIONALLY_STATIC_INPUT.get(op)


def evaluate_nodes(
    nodes: Sequence[Node],
    inputs: Mapping[str, Tensor],
    operators: Operators = OPERATORS,
    straight_through: bool = False,
) -> dict[str, Any]:
    """Return every tensor by name. The outputs of a node that fails are a `NodeError`.

    Errors are values because the list holds both branches of each `If`, and the branch that is not
    taken may be invalid for these shapes. With `straight_through`, all floats are float32 and
    conversions to integers are differentiable.
    """
    operators = {**operators, **STRAIGHT_THROUGH} if straight_through else operators
    evaluate_node = functools.partial(_evaluate_node, operators=operators, float32=straight_through)
    values: dict[str, Any] = {"": None}
    for name, x in inputs.items():  # Copy a large constant once, not once for each use.
        values[name] = x if x.size <= MAX_FOLDED_SIZE else _to_jax(x, straight_through)
    unrounded: dict[str, Tensor] = {}
    with jax.default_matmul_precision("highest"):  # A GPU's default does not match the runtime.
        for node in nodes:
            try:
                results = _evaluate_widened(node, values, unrounded, evaluate_node)
                problem = "is not supported"
            except Exception as error:  # An untrusted node can be invalid in any way.
                results, problem = [], f"cannot be evaluated: {error}"[:400]
            for i, name in enumerate(node.outputs):
                if name and name not in inputs:
                    message = f"Output {name!r} of a {node.op} node {problem}."
                    values[name] = results[i] if i < len(results) else NodeError(message)
    return values


def evaluate_graph(
    nodes: Sequence[Node],
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    straight_through: bool = False,
) -> list[Tensor]:
    """Compute `outputs`, or raise a `NodeError`. `inputs` may override intermediate tensors."""
    nodes = prune_nodes(nodes, outputs, inputs)
    values = evaluate_nodes(nodes, inputs, straight_through=straight_through)
    for name in outputs:
        if isinstance(values[name], NodeError):
            raise values[name]
    return [values[name] for name in outputs]


def _is_half(x: Any) -> bool:
    return hasattr(x, "dtype") and is_float(x) and x.dtype.itemsize == 2


def _evaluate_widened(
    node: Node, values: Mapping[str, Any], unrounded: dict[str, Tensor], evaluate_node: Callable
) -> list[Any]:
    """Compute 16-bit floats in float32 from one cast to the next, as onnxruntime does on a CPU.

    `unrounded` holds the float32 value of each 16-bit tensor, and receives those of `node`.
    """
    inputs = [values[name] for name in node.inputs]
    first_float = next((x for x in inputs if hasattr(x, "dtype") and is_float(x)), None)
    if first_float is None or not _is_half(first_float) or node.op in _TYPED_OPERATORS:
        return evaluate_node(node, inputs)
    widened = [
        unrounded.get(name, x.astype(np.float32)) if _is_half(x) else x
        for name, x in zip(node.inputs, inputs, strict=True)
    ]
    results = evaluate_node(node, widened)
    for i, (name, x) in enumerate(zip(node.outputs, results, strict=False)):
        is_statistic = node.op == "LayerNormalization" and i > 0  # These are always float32.
        if not isinstance(x, NodeError) and x.dtype == np.float32 and not is_statistic:
            unrounded[name], results[i] = x, x.astype(first_float.dtype)
    return results


def _select_branch(condition: Tensor, then_value: Tensor, else_value: Tensor) -> Tensor:
    if then_value.shape != else_value.shape:
        raise ValueError(
            f"the branches have shapes {then_value.shape} and {else_value.shape}, expected equal "
            "shapes for a condition that depends on the observation"
        )
    return jnp.where(condition.reshape(()), then_value, else_value)


def _to_jax(x: Any, float32: bool) -> Any:
    dtype = np.float32 if float32 and is_float(x) else jax.dtypes.canonicalize_dtype(x.dtype)
    return jnp.asarray(x if x.dtype == dtype else x.astype(dtype))


def _are_small_constants(tensors: Sequence[Tensor]) -> bool:
    """Whether NumPy can combine `tensors`, by broadcasting too, without a large result."""
    if not all(isinstance(x, np.ndarray) and x.size <= MAX_FOLDED_SIZE for x in tensors):
        return False
    are_vectors = all(x.ndim <= 1 for x in tensors)
    return are_vectors or math.prod(max(x.size, 1) for x in tensors) <= _MAX_FOLDED_PRODUCT


def _evaluate_node(node: Node, inputs: list[Any], operators: Operators, float32: bool) -> list[Any]:
    if node.op == "If" and isinstance(inputs[0], np.ndarray):
        return [inputs[1] if inputs[0] else inputs[2]]
    if errors := [x for x in inputs if isinstance(x, NodeError)]:
        return errors[:1] * len(node.outputs)
    operator = _select_branch if node.op == "If" else operators.get(node.op)
    if operator is None:
        raise ValueError("jaxshield does not support this operator")
    present = {i: x for i, x in enumerate(inputs) if x is not None}
    data = [x for i, x in present.items() if i != _METADATA_INPUT.get(node.op)]
    is_foldable = node.op in _FOLDABLE and _are_small_constants(data)
    for i, x in present.items():
        if i in _STATIC_INPUTS.get(node.op, ()) and not isinstance(x, np.ndarray):
            raise ValueError(f"input {node.inputs[i]!r} determines a shape, expected a constant")
        if not is_foldable and not _is_static_input(node, i):
            inputs[i] = _to_jax(x, float32)
    with np.errstate(all="ignore"):
        result = operator(*inputs, **node.attributes)
    results = result if isinstance(result, list | tuple) else [result]
    for x in results:
        if math.prod(x.shape) > MAX_VALUES:
            raise ValueError(f"its shape {x.shape} is above the limit of {MAX_VALUES:,} values")
    return [np.asarray(x) if isinstance(x, np.generic) else x for x in results]
