"""Selection of an ONNX graph's trainable weights, and their conversion to and from float32."""

import collections
import dataclasses

import jax
import numpy as np
from jaxtyping import Float, Shaped
from onnx import numpy_helper

from jaxshield.graphs.builder import Arrays
from jaxshield.graphs.graph import Node, evaluate_graph, find_dependents, prune_nodes
from jaxshield.graphs.operations import DTYPE_CODES, FLOAT, is_float
from jaxshield.io.formats.onnx_graphs import Graph
from jaxshield.io.formats.onnx_wiring import REARRANGING

_CONVERTING = {"Cast", "DequantizeLinear", "QuantizeLinear"}
_NORMALIZING = "BatchNormalization", "GroupNormalization", "LayerNormalization", "RMSNormalization"
_WEIGHT_INPUTS = {
    **dict.fromkeys(("Conv", "Gemm", *_NORMALIZING), (1, 2)),
    **dict.fromkeys(("ConvInteger", "MatMul", "MatMulInteger"), (1,)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (1, 2, 3, 7)),
    "Einsum": (0, 1, 2, 3),
}
_DEFAULT_SCALE = 2**-8  # For 8-bit weights that have no DequantizeLinear node to give a scale.


def _find_products(nodes: list[Node]) -> set[str]:
    """Return the results of layers that have no bias input, also after dequantisation."""
    products: set[str] = set()
    unscaled: set[str] = set()  # Integer products, which a Mul node dequantises.
    for node in nodes:
        is_conversion = node.op in {"Identity", *_CONVERTING}
        if node.op.endswith("Integer") or (is_conversion and node.inputs[0] in unscaled):
            unscaled.update(node.outputs)
        elif (
            node.op in ("Einsum", "MatMul")
            or (is_conversion and node.inputs[0] in products)
            or (node.op == "Mul" and not unscaled.isdisjoint(node.inputs))
        ):
            products.update(node.outputs)
    return products


def _find_weight_names(graph: Graph) -> list[str]:
    """Return the initialisers that are used only as layer weights, which excludes normalisers."""
    variable = find_dependents(graph.nodes, graph.inputs)
    products = _find_products(graph.nodes)
    is_weight: dict[str, set[bool]] = collections.defaultdict(set)
    for node in reversed(graph.nodes):
        for i, name in enumerate(node.inputs):
            if node.op == "Gather" and i == 0 and variable.intersection(node.inputs[1:]):
                is_weight[name].add(np.ndim(graph.constants.get(name, 0)) == 2)  # An embedding.
            elif node.op == "Concat" or (i == 0 and node.op in REARRANGING | _CONVERTING):
                is_weight[name].update(*(is_weight[output] for output in node.outputs))
            elif name in node.data_inputs:
                is_bias = node.op == "Add" and not products.isdisjoint(node.inputs)
                is_weight[name].add(is_bias or i in _WEIGHT_INPUTS.get(node.op, ()))
    return sorted(name for name in graph.initializers if is_weight[name] == {True})


def _get_encoded_name(name: str) -> str:
    return f"jaxshield/encoded/{name}"


def _plan_encoding(graph: Graph, name: str) -> tuple[Float[np.ndarray, "..."], list[Node]] | None:
    """Return an initialiser as float32, and the nodes that convert that back exactly, if any."""
    stored, encoded = graph.constants[name], _get_encoded_name(name)
    code, extra = DTYPE_CODES[stored.dtype], f"jaxshield/encoding/{name}"
    if stored.dtype == np.float64:
        values = stored.astype(np.float32)
        graph.constants[f"{extra}/residual"] = np.asarray(stored - values)
        cast = Node("Cast", [name], [extra], {"to": code})
        return values, [cast, Node("Add", [extra, f"{extra}/residual"], [encoded])]
    if is_float(stored):
        return stored.astype(np.float32), [Node("Cast", [name], [encoded], {"to": code})]
    consumer = next(node for node in graph.nodes if name in node.inputs)
    if consumer.op == "DequantizeLinear":
        parameters = consumer.inputs[1:]
        attributes = {k: v for k, v in consumer.attributes.items() if k != "output_dtype"}
    elif consumer.op in ("ConvInteger", "MatMulInteger"):
        parameters, attributes = [f"{extra}/scale", f"{extra}/zero_point"], {}
        zero_point = np.array(128 if stored.dtype == np.uint8 else 0, stored.dtype)
        graph.constants |= {parameters[0]: np.array(_DEFAULT_SCALE, np.float32)}
        graph.constants |= {parameters[1]: zero_point}
    else:
        return None
    # The scale is an initialiser or, for the bias of a fused operator, a product of two.
    sources = prune_nodes(graph.nodes, parameters)
    constants = {x for node in sources for x in node.inputs} | set(parameters)
    constants -= {"", *(x for node in sources for x in node.outputs)}
    if len(sources) > 2 or not constants <= graph.constants.keys() or stored.dtype == np.bool_:
        return None
    decode = Node(
        "DequantizeLinear", [name, *parameters], [extra], attributes | {"output_dtype": 1}
    )
    attributes |= {"output_dtype": code, "precision": FLOAT}

    def round_trip(inputs: Arrays) -> list:
        encode = Node("QuantizeLinear", [extra, *parameters], [encoded], attributes)
        return evaluate_graph([*sources, decode, encode], inputs, [extra, encoded])

    values, restored = jax.jit(round_trip)({x: graph.constants[x] for x in {name, *constants}})
    if not np.array_equal(restored, stored):
        return None
    return np.asarray(values), [Node("QuantizeLinear", [name, *parameters], [encoded], attributes)]


def extract_weights(graph: Graph) -> dict[str, Float[np.ndarray, "..."]]:
    """Move the trainable initialisers out of `graph.constants`, and return them as float32.

    For a weight stored in another dtype, nodes are added that round or quantise it as the file
    does, so a repaired policy behaves exactly as the file that it is written to.
    """
    weights = {}
    for name in _find_weight_names(graph):
        if graph.constants[name].dtype == np.float32:
            weights[name] = graph.constants.pop(name)
        elif plan := _plan_encoding(graph, name):
            weights[name], encoding = plan
            del graph.constants[name]
            first_use = next(i for i, node in enumerate(graph.nodes) if name in node.inputs)
            renamed = {name: _get_encoded_name(name)}
            graph.nodes[first_use:] = encoding + [
                dataclasses.replace(node, inputs=[renamed.get(x, x) for x in node.inputs])
                for node in graph.nodes[first_use:]
            ]
    return weights


def store_weights(graph: Graph, weights: Arrays) -> None:
    """Replace the values of the model's initialisers, keeping their dtypes."""
    original = extract_weights(graph)
    for name, values in weights.items():
        if original[name].shape != values.shape:
            raise ValueError(
                f"The weight {name!r} has shape {values.shape}, expected {original[name].shape}."
            )
    stored: dict[str, Shaped[np.ndarray, "..."]] = dict(weights)
    if names := [name for name in weights if graph.initializers[name].data_type != FLOAT]:
        outputs = [_get_encoded_name(name) for name in names]
        with jax.enable_x64(True):
            encode = jax.jit(lambda x: evaluate_graph(graph.nodes, graph.constants | x, outputs))
            stored.update(zip(names, map(np.asarray, encode(dict(weights))), strict=True))
    for name, values in stored.items():
        tensor = graph.initializers[name]
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
