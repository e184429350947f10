"""The interpreter's operators match the ONNX specification and onnxruntime, or are rejected."""

import collections
import os
import warnings

import jax
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from jaxshield import load_policy, save_policy
from jaxshield.graphs.graph import OPERATORS, evaluate_graph, find_static_names
from jaxshield.io.formats.onnx_graphs import translate_model
from tests.onnx_models import (
    CONTINUOUS_ENV,
    OBSERVATIONS,
    make_env,
    make_runtime,
    perturb_params,
    run_policy,
    run_runtime,
    sample_normal,
    write_model,
)

CLAIMED_OPS = {*OPERATORS, "Constant", "If", "QLinearConv", "QLinearMatMul", "Scatter", "Upsample"}


def evaluate_model(model, inputs):
    """Run a model under `jit`. Only the inputs that determine shapes are constants."""
    graph = translate_model(model)
    values = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
    traced = {x: values[x] for x in graph.inputs.keys() - find_static_names(graph.nodes, values)}
    with jax.enable_x64(True):
        return jax.jit(lambda x: evaluate_graph(graph.nodes, values | x, graph.outputs))(traced)


def to_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def is_close(actual, expected, rtol, atol):
    """Use the case's tolerances, but allow a 16-bit float two units of rounding."""
    rtol = max(rtol, {"bfloat16": 2**-6, "float16": 2**-9}.get(expected.dtype.name, 0))
    return (actual.dtype, actual.shape) == (expected.dtype, expected.shape) and np.allclose(
        np.float64(actual), np.float64(expected), rtol, atol, equal_nan=True
    )


def test_the_onnx_package_node_cases_match_or_are_rejected():
    """Runs a sample. Set JAXSHIELD_ONNX_CASE_STRIDE=1 and pass `-s` to run and count them all."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = [
            x for x in collect_testcases() if {n.op_type for n in x.model.graph.node} <= CLAIMED_OPS
        ]
    results = collections.defaultdict(list)
    for case in cases[:: int(os.environ.get("JAXSHIELD_ONNX_CASE_STRIDE", 17))]:
        inputs, outputs = case.data_sets[0]
        try:
            actual = evaluate_model(case.model, map(to_array, inputs))
        except ValueError:
            results["rejected"].append(case.name)
            continue
        pairs = zip(actual, map(to_array, outputs), strict=True)
        # An expanded function rounds after each node, but keeps the fused operator's tolerance.
        atol = max(case.atol, 1e-6) if "expanded" in case.name else case.atol
        is_equal = all(is_close(x, y, case.rtol, atol) for x, y in pairs)
        results["matched" if is_equal else "mismatched"].append(case.name)
    print({outcome: len(names) for outcome, names in results.items()})
    assert not results["mismatched"] and len(results["matched"]) > 2 * len(results["rejected"])


def assert_matches_runtime(path, *inputs):
    expected = make_runtime(path)(*inputs)
    for x, y in zip(evaluate_model(onnx.load(path), inputs), expected, strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        np.testing.assert_allclose(x, y, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LSTM", 'direction="bidirectional", clip=0.5'),
        ("LSTM", 'direction="reverse", input_forget=1'),
        (
            "LSTM",
            'activations=["HardSigmoid", "ScaledTanh", "Softsign"], '
            "activation_alpha=[0.3, 1.5], activation_beta=[0.4, 0.7]",
        ),
        ("GRU", 'direction="bidirectional", clip=0.5'),
        ("GRU", 'linear_before_reset=1, activations=["Sigmoid", "LeakyRelu"]'),
        ("RNN", 'direction="reverse", activations=["Relu"]'),
    ],
    ids=range(6),
)
def test_recurrent_layers_match_with_every_optional_input(op, attributes, tmp_path):
    count, gates = 1 + ("bidirectional" in attributes), 2 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    shapes = {
        "k": (gates, 4),
        "r": (gates, 2),
        "b": (2 * gates,),
        "h": (3, 2),
        "c": (3, 2),
        "p": (6,),
    }
    arrays = {name: sample_normal(count, *shape, seed=ord(name)) for name, shape in shapes.items()}
    inputs = "x, k, r, b, lengths, h" + ", c, p" * (op == "LSTM")
    path = write_model(
        tmp_path / "a.onnx",
        "(float[5,3,4] x) => (float[] y, float[] final)",
        f"y, final = {op}<hidden_size=2, {attributes}>({inputs})",
        lengths=np.int32([5, 2, 1]),
        **arrays,
    )
    assert_matches_runtime(path, sample_normal(5, 3, 4))


def test_image_and_indexing_operators_match(tmp_path):
    """These forms are in no node case, or runtimes are known to disagree on similar ones."""
    nodes = [
        "MaxPool<kernel_shape=[3,2], strides=[2,3], pads=[1,0,1,1], ceil_mode=1>(x)",
        "MaxPool<kernel_shape=[2,2], dilations=[2,1], strides=[2,2], ceil_mode=1>(x)",
        "AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, "
        "count_include_pad=1>(x)",
        'Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, kernel)',
        'Resize<mode="nearest">(x, "", scales)',
        'Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(x, "", scales)',
        'Resize<mode="cubic", coordinate_transformation_mode="align_corners">(x, "", "", sizes)',
        'Einsum<equation="bchw,ocij->bow">(x, kernel)',
        "GatherElements<axis=3>(x, indices)",
        "ScatterND(x, corner, row)",
        "Slice(x, low, low, last, step)",
        "Atan(x)",
    ]
    path = write_model(
        tmp_path / "a.onnx",
        f"(float[1,2,6,7] x) => ({', '.join(f'float[] y{i}' for i in range(len(nodes)))})",
        " ".join(f"y{i} = {node}" for i, node in enumerate(nodes)),
        opset=19,
        kernel=sample_normal(3, 2, 3, 2),
        scales=[1, 1, 1.5, 0.6],
        sizes=[1, 2, 9, 4],
        indices=[[[[-1, 0, 3]]]],
        corner=[[0, 1, -1]],
        row=sample_normal(1, 7),
        **{"low": [-99], "last": [3], "step": [-1]},
    )
    assert_matches_runtime(path, sample_normal(1, 2, 6, 7))


class CalibrationData(quantization.CalibrationDataReader):
    def __init__(self):
        self.rows = iter(OBSERVATIONS)

    def get_next(self):
        return next(({"x": row[None]} for row in self.rows), None)


@pytest.mark.parametrize("scheme", ["dynamic", "QDQ", "QOperator"])
def test_quantised_graphs_match_have_gradients_and_are_written_back(scheme, tmp_path):
    shapes = {"k": (4, 1, 1, 2), "kb": (4,), "v": (8, 8), "vb": (8,), "w": (8, 3), "wb": (3,)}
    body = """image = Reshape(x, shape) c = Conv(image, k, kb) r = Relu(c) f = Flatten(r)
        g = Gemm(f, v, vb) h = Sigmoid(g) m = MatMul(h, w) y = Add(m, wb)"""
    weights = {name: 0.5 * sample_normal(*shape) for name, shape in shapes.items()}
    signature, source = "(float[1,4] x) => (float[1,3] y)", tmp_path / "quantised.onnx"
    original = write_model(tmp_path / "a.onnx", signature, body, shape=[1, 1, 2, 2], **weights)
    if scheme == "dynamic":
        quantization.quantize_dynamic(original, source, weight_type=quantization.QuantType.QUInt8)
    else:
        options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
        format_ = quantization.QuantFormat[scheme]
        quantization.quantize_static(original, source, CalibrationData(), format_, **options)
    loaded, exported = load_policy(source, CONTINUOUS_ENV), tmp_path / "exported.onnx"
    save_policy(exported, perturb_params(loaded), like=source)
    assert sum(x.size for x in loaded.params.values()) == sum(x.size for x in weights.values())

    @jax.jit
    def compute_outputs(params):
        def compute_mean(params):
            return jax.vmap(loaded.replace(params=params).respond)(
                OBSERVATIONS[:, None]
            ).distribution.mean

        return compute_mean(params), jax.grad(lambda x: compute_mean(x).sum())(params)

    for params, path in ((loaded.params, source), (perturb_params(loaded).params, exported)):
        means, gradients = compute_outputs(params)
        error = np.abs(means - run_runtime(path, OBSERVATIONS))
        assert np.mean(error < 1e-5) > 0.98 and error.max() < 0.05  # A tie may round either way.
        assert all(np.isfinite(x).all() and np.any(x) for x in gradients.values())
    assert os.path.getsize(exported) <= os.path.getsize(source)


def test_a_half_precision_graph_matches_and_is_written_back(tmp_path):
    signature, weights = "(float16[1,4] x) => (float16[1,3] y)", np.float16(sample_normal(4, 3))
    source = write_model(tmp_path / "a.onnx", signature, "y = MatMul(x, w)", w=weights)
    env, path = make_env(CONTINUOUS_ENV.spec.action), tmp_path / "b.onnx"
    save_policy(path, policy := perturb_params(load_policy(source, env)), like=source)
    means = run_policy(policy, env).output.distribution.mean
    np.testing.assert_allclose(means, run_runtime(path, OBSERVATIONS), atol=2e-3, rtol=2e-3)
