"""Parsing of an ONNX file, and its translation to the interpreter's flat list of nodes."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from jaxtyping import Shaped
from onnx import numpy_helper

from jaxshield.graphs.graph import Node, check_node_count
from jaxshield.graphs.operations import DTYPES, FLOAT
from jaxshield.io.files import check_size_limit

MIN_OPSET, MAX_OPSET = 9, 29

_MAX_INTERFACE_SIZE, _MAX_TENSOR_COUNT = 256, 25_000
_DEFAULT_DOMAINS = "", "ai.onnx"
_RESERVED_PREFIX = "jaxshield/"
_WEIGHTS_SIZE = "The size of the graph's weights is"

# A fused quantised operator is `(float operator, input count)`. Each of those inputs is followed by
# its scale and zero point, and the last by the scale and zero point of the result.
_FUSED_QUANTIZED = {
    "QLinearConv": ("Conv", 2),
    "QLinearMatMul": ("MatMul", 2),
    "com.microsoft.QGemm": ("Gemm", 2),
    "com.microsoft.QLinearAdd": ("Add", 2),
    "com.microsoft.QLinearLeakyRelu": ("LeakyRelu", 1),
    "com.microsoft.QLinearMul": ("Mul", 2),
    "com.microsoft.QLinearSigmoid": ("Sigmoid", 1),
}


@dataclasses.dataclass
class Graph:
    """An ONNX model in the interpreter's form. Names from subgraphs are made unique.

    Attributes:
        constants: The initialisers and the values of `Constant` nodes, in their stored dtypes.
        initializers: The model's `TensorProto` for each initialiser, for writing weights back.
        inputs: The shape and dtype of each input. Dynamic dimensions have size 1.
    """

    nodes: list[Node]
    constants: dict[str, Shaped[np.ndarray, "..."]]
    initializers: dict[str, onnx.TensorProto]
    inputs: dict[str, jax.ShapeDtypeStruct]
    outputs: list[str]


def _iterate_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _iterate_graphs(attribute.g)


def _iterate_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in _iterate_graphs(model.graph):
        yield from graph.initializer
        yield from (a.t for node in graph.node for a in node.attribute if a.HasField("t"))


def _check_graph_size(model: onnx.ModelProto) -> None:
    graphs = list(_iterate_graphs(model.graph))
    check_node_count(sum(len(graph.node) for graph in graphs))
    initializers = {tensor.name for tensor in model.graph.initializer}
    input_count = sum(value.name not in initializers for value in model.graph.input)
    edge_count = sum(len(node.input) + len(node.output) for x in graphs for node in x.node)
    for label, count, limit in (
        ("inputs and outputs", input_count + len(model.graph.output), _MAX_INTERFACE_SIZE),
        ("initialisers", sum(len(graph.initializer) for graph in graphs), _MAX_TENSOR_COUNT),
        ("node inputs and outputs", edge_count, _MAX_TENSOR_COUNT),
    ):
        if count > limit:
            raise ValueError(f"The graph has {count:,} {label}, above the limit of {limit:,}.")


def parse_model(content: bytes, path: Path, read_file: Callable[[Path], bytes]) -> onnx.ModelProto:
    """Parse the model at `path`, and inline its external data, which `read_file` reads."""
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError as error:
        raise ValueError("The ONNX file is truncated or corrupt.") from error
    if not model.graph.output or not model.opset_import:
        raise ValueError("The ONNX file is truncated or corrupt: it has no outputs or no opset.")
    _check_graph_size(model)
    tensors = list(_iterate_tensors(model))
    check_size_limit(sum(4 * abs(math.prod(x.dims)) for x in tensors), _WEIGHTS_SIZE)
    files: dict[Path, bytes] = {}
    total_size = 0
    for tensor in tensors:
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        entry = {item.key: item.value for item in tensor.external_data}
        location = entry["location"]
        file = (path.parent / location).resolve()
        if not {path.parent.resolve(), path.resolve().parent} & set(file.parents):
            raise ValueError(f"The external data {location!r} is outside the model's directory.")
        if not file.exists():
            raise ValueError(f"The external data {location!r} is missing from {path.parent}.")
        files[file] = files.get(file) or read_file(file)
        data = memoryview(files[file])[int(entry.get("offset", 0)) :]
        tensor.raw_data = bytes(data[: int(entry.get("length", len(data)))])
        total_size += len(tensor.raw_data)
        check_size_limit(max(total_size, sum(map(len, files.values()))), _WEIGHTS_SIZE)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model


def translate_model(model: onnx.ModelProto) -> Graph:
    """Flatten the model's subgraphs, and rewrite old and fused operators as current ones."""
    opsets = {x.version for x in model.opset_import if x.domain in _DEFAULT_DOMAINS}
    if len(opsets) != 1 or not MIN_OPSET <= min(opsets) <= MAX_OPSET:
        raise ValueError(
            f"The model imports opsets {sorted(opsets)}, expected one from {MIN_OPSET} to "
            f"{MAX_OPSET}."
        )
    if overriding := [x.name for x in model.functions if x.domain in _DEFAULT_DOMAINS]:
        raise ValueError(f"The model's function {overriding[0]!r} is in ONNX's own domain.")
    initializers = {x.name for x in model.graph.initializer}
    inputs = {x.name: _read_input_type(x) for x in model.graph.input if x.name not in initializers}
    translator = _Translator(Graph([], {}, {}, inputs, []), min(opsets))
    scope: collections.ChainMap[str, str] = collections.ChainMap()
    for name in inputs:
        _define_name(scope, name, "")
    translator.graph.outputs += translator.add_graph(model.graph, scope, "")
    return translator.graph


def _get_dtype(code: int, name: str) -> np.dtype:
    if code not in DTYPES:
        data_types = {value: key for key, value in onnx.TensorProto.DataType.items()}
        raise ValueError(
            f"The tensor {name!r} has element type {data_types.get(code, code)}, expected one of: "
            f"{', '.join(map(str, DTYPES.values()))}."
        )
    return DTYPES[code]


def _read_input_type(value: onnx.ValueInfoProto) -> jax.ShapeDtypeStruct:
    tensor = value.type.tensor_type
    shape = tuple(max(dimension.dim_value, 1) for dimension in tensor.shape.dim)
    return jax.ShapeDtypeStruct(shape, _get_dtype(tensor.elem_type, value.name))


def _read_tensor(tensor: onnx.TensorProto, name: str) -> Shaped[np.ndarray, "..."]:
    _get_dtype(tensor.data_type, name)
    return numpy_helper.to_array(tensor)


def _read_constant(attributes: Mapping[str, Any], name: str) -> Shaped[np.ndarray, "..."]:
    match list((attributes or {"value_float": 0.0}).items()):
        case [("value", tensor)]:
            return _read_tensor(tensor, name)
        case [("value_float" | "value_floats", value)]:
            return np.array(value, np.float32)
        case [("value_int" | "value_ints", value)]:
            return np.array(value, np.int64)
    raise ValueError(f"The constant {name!r} has attributes {list(attributes)}, expected `value`.")


def _to_json_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_json_value(x) for x in value]
    return value.decode() if isinstance(value, bytes) else value if np.isscalar(value) else None


def _define_name(scope: MutableMapping[str, str], name: str, prefix: str) -> str:
    if name in scope or name.startswith(_RESERVED_PREFIX):
        raise ValueError(
            f"The graph defines {name!r} twice, or with the reserved prefix {_RESERVED_PREFIX!r}."
        )
    if name:
        scope[name] = prefix + name
    return name and prefix + name


def _resolve_name(scope: Mapping[str, str], name: str) -> str:
    if name and name not in scope:
        raise ValueError(f"The graph is corrupt: it uses {name!r} before defining it.")
    return name and scope[name]


@dataclasses.dataclass
class _Translator:
    graph: Graph
    opset: int
    scope_count: int = 0

    def add_graph(
        self, source: onnx.GraphProto, scope: collections.ChainMap[str, str], prefix: str
    ) -> list[str]:
        """Add a graph's initialisers and nodes under `prefix`, and return its output names."""
        if source.sparse_initializer:
            raise ValueError(f"The graph {source.name!r} has sparse initialisers, expected dense.")
        for tensor in source.initializer:  # These may shadow names of an enclosing graph.
            name = _define_name(scope.maps[0], tensor.name, prefix)
            self.graph.initializers[name] = tensor
            self.graph.constants[name] = _read_tensor(tensor, tensor.name)
        for node in source.node:
            op = node.op_type
            op = op if node.domain in _DEFAULT_DOMAINS else f"{node.domain}.{op}"
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            if len(attributes) < len(node.attribute):
                raise ValueError(f"A {op} node repeats an attribute, expected unique names.")
            inputs = [_resolve_name(scope, name) for name in node.input]
            keys = ("then_branch", "else_branch") if op == "If" else ()
            branches = [self._add_branch(attributes[key], scope) for key in keys]
            outputs = [_define_name(scope, name, prefix) for name in node.output]
            if branches:
                for output, *results in zip(outputs, *branches, strict=True):
                    self.graph.nodes.append(Node(op, [inputs[0], *results], [output]))
            else:
                self._add_node(op, inputs, outputs, attributes)
        return [_resolve_name(scope, output.name) for output in source.output]

    def _add_branch(self, branch: onnx.GraphProto, scope: collections.ChainMap) -> list[str]:
        self.scope_count += 1
        prefix = f"{_RESERVED_PREFIX}branch{self.scope_count}/"
        return self.add_graph(branch, scope.new_child(), prefix)

    def _add_node(
        self, op: str, inputs: list[str], outputs: list[str], attributes: dict[str, Any]
    ) -> None:
        if op in ("Constant", "ConstantOfShape"):
            inputs.append(f"{_RESERVED_PREFIX}literal{len(self.graph.nodes)}")
            self.graph.constants[inputs[-1]] = _read_constant(attributes, outputs[0])
            op, attributes = "Identity" if op == "Constant" else op, {}
        attributes = {key: _to_json_value(value) for key, value in attributes.items()}
        if op in _FUSED_QUANTIZED:
            self._add_fused_quantized(*_FUSED_QUANTIZED[op], inputs, outputs, attributes)
            return
        if op == "Split":
            attributes["num_outputs"] = len(outputs)
        elif op == "Scatter":
            op = "ScatterElements"
        elif op == "BatchNormalization" and len(outputs) > 1:
            attributes["training_mode"] = 1
        elif op.endswith("Softmax") and self.opset < 13:
            attributes = {"axis": 1, **attributes, "flattens": 1}
        elif op in ("Resize", "Upsample") and self.opset < 11:
            op, inputs = "Resize", [inputs[0], "", *inputs[1:]]
            attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "simple"}
        self.graph.nodes.append(Node(op, inputs, outputs, attributes))

    def _add_step(self, op: str, inputs: Sequence[str], **attributes: Any) -> str:
        output = f"{_RESERVED_PREFIX}unfused{len(self.graph.nodes)}"
        self.graph.nodes.append(Node(op, inputs, [output], attributes))
        return output

    def _add_fused_quantized(
        self, op: str, count: int, inputs: list[str], outputs: list[str], attributes: dict[str, Any]
    ) -> None:
        """Expand to DequantizeLinear nodes, the float operator, and QuantizeLinear."""
        weight_axis = 0 if op == "Conv" or attributes.get("transB") else -1
        operands = [
            self._add_step("DequantizeLinear", inputs[i : i + 3], axis=axis, output_dtype=FLOAT)
            for i, axis in zip(range(0, 3 * count, 3), (-2, weight_axis), strict=False)
        ]
        remaining = [*inputs[3 * count :], "", "", ""]
        bias = remaining.pop(0 if op == "Gemm" else 2)
        if bias:  # Its scale is that of the integer product.
            bias_scale = self._add_step("Mul", [inputs[1], inputs[4]])
            operands.append(self._add_step("DequantizeLinear", [bias, bias_scale], axis=-1))
            attributes |= {"beta": attributes.get("alpha", 1.0)} if op == "Gemm" else {}
        result = self._add_step(op, operands, **attributes)
        if remaining[0]:
            scale, zero_point = remaining[:2]
            if not zero_point:
                raise ValueError(f"The quantised {op} that gives {outputs[0]!r} has no zero point.")
            arguments = [result, scale, zero_point]
            result = self._add_step("QuantizeLinear", arguments, axis=-2, precision=FLOAT)
        self.graph.nodes.append(Node("Identity", [result], outputs))
