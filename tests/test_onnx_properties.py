"""Seeded random ONNX policies, mutated files, the limits on graphs, and stored graphs."""

import os
import re

import numpy as np
import onnx
import pytest
from scipy.special import log_softmax

from envs_jax import Discrete
from jaxshield import load_policy
from jaxshield.graphs.graph import MAX_NODES
from jaxshield.io.checkpoints import read_checkpoint
from jaxshield.io.weights import save_weights
from tests.onnx_models import (
    CONTINUOUS_ENV,
    DISCRETE_ENV,
    OBSERVATIONS,
    WEIGHTS,
    make_env,
    run_policy,
    run_runtime,
    sample_normal,
    write_model,
)

POLICY_COUNT = int(os.environ.get("JAXSHIELD_RANDOM_POLICIES", 16))
MUTATION_COUNT = int(os.environ.get("JAXSHIELD_MUTATIONS", 100))
TO_FLOATS = "(float[1,4] x) => (float[1,3] y)"

# Each block maps the float32 tensor `IN` of shape [1, 3] to `OUT`. `T` prefixes its temporaries.
BLOCKS = [
    "OUT = Gemm<transB=1, alpha=0.5>(IN, square, bias)",
    "OUT = LayerNormalization(IN, bias)",
    "T0 = Atan(IN) OUT = Elu(T0)",
    "T0 = Softmax<axis=0>(IN) OUT = Mul(T0, IN)",
    "T0 = Mul(IN, ten) T1 = Cast<to=INT>(T0) T2 = Cast<to=1>(T1) OUT = Div(T2, ten)",
    """T0 = Mul(IN, ten) T1 = Cast<to=7>(T0) T2 = Mul(T1, prime) T3 = Cast<to=INT>(T2)
        T4 = CastLike(seven, T3) T5 = Mod<fmod=BIT>(T3, T4) OUT = Cast<to=1>(T5)""",
    "T0 = Mul(IN, ten) T1 = Cast<to=7>(T0) T2 = Div(T1, seven) OUT = Cast<to=1>(T2)",
    "T0 = Cast<to=11>(IN) T1 = Add(T0, offset) T2 = Sub(T1, offset) OUT = Cast<to=1>(T2)",
    "T0 = Cast<to=9>(IN) T1 = Greater(IN, bias) T2 = Xor(T0, T1) OUT = Where(T2, IN, bias)",
    "T0 = QuantizeLinear(IN, quarter, center) OUT = DequantizeLinear(T0, quarter, center)",
    "T0, T1 = TopK<largest=BIT>(IN, three) T2 = Cast<to=1>(T1) OUT = Add(T0, T2)",
    "T0 = ArgMin<axis=1>(IN) T1 = GatherElements<axis=1>(IN, T0) OUT = Sub(IN, T1)",
    """T0 = ReduceSum(IN) T1 = Greater(T0, quarter) OUT = If<
        then_branch = g () => (float[1,3] r) <float k = {2}> { r = Mul(IN, k) },
        else_branch = g () => (float[1,3] r) <float k = {-1}> { r = Add(IN, k) }>(T1)""",
    """T0 = Size(IN) T1 = Less(T0, seven) OUT = If<
        then_branch = g () => (float[1,3] r) { r = CumSum<reverse=BIT>(IN, one) },
        else_branch = g () => (float[1,3] r) { r = Neg(IN) }>(T1)""",
]
CHOOSE = "T0 = ArgMax<axis=1, keepdims=0, select_last_index=BIT>(IN) "
ENDINGS = {
    "int64[1]": [
        CHOOSE + "OUT = Identity(T0)",
        CHOOSE + "OUT = Gather(permutation, T0)",
        CHOOSE + "T1 = Mul(T0, prime) T2 = Add(T1, one) OUT = Mod(T2, three)",
        CHOOSE + "T1 = Gather<axis=1>(x, one) T2 = Less(T1, quarter) OUT = Where(T2, T0, one)",
        "OUT = ArgMin<axis=1, keepdims=0>(IN)",
    ],
    "float[1,3]": [
        "T0 = Tanh(IN) OUT = Add(T0, T0)",
        "OUT = Clip(IN, quarter, ten)",
        "T0 = Sigmoid(IN) T1 = Less(IN, bias) OUT = Where(T1, T0, bias)",
    ],
}
CONSTANTS = {
    **{"one": 1, "three": [3], "seven": 7, "prime": 2**40 + 15, "permutation": [2, 0, 1]},
    **{"ten": 10.0, "quarter": 0.25, "offset": np.float64(2**30), "center": np.int8(3)},
    **{"square": sample_normal(3, 3), "bias": sample_normal(3)},
}


def write_random_policy(path, rng):
    """Write a graph with random blocks and post-processing, and return its environment."""
    output_type = rng.choice(list(ENDINGS), p=[0.7, 0.3])
    blocks = [*rng.choice(BLOCKS, rng.integers(2, 6)), rng.choice(ENDINGS[output_type])]
    body = "h0 = MatMul(x, w)"
    for i, block in enumerate(blocks):
        block = block.replace("INT", str(rng.choice([2, 3, 5, 6, 7, 12])))
        block = block.replace("BIT", str(rng.integers(2))).replace("IN", f"h{i}")
        block = block.replace("OUT", "action" if i == len(blocks) - 1 else f"h{i + 1}")
        body += " " + re.sub(r"\bT(\d)", rf"t{i}_\1", block)
    is_discrete = output_type.startswith("int")
    outputs = f"{output_type} action" + ", float[1,3] h1" * is_discrete
    write_model(path, f"(float[1,4] x) => ({outputs})", body, **CONSTANTS)
    return DISCRETE_ENV if is_discrete else CONTINUOUS_ENV


@pytest.mark.parametrize("seed", range(POLICY_COUNT))
def test_a_random_policy_takes_the_runtime_actions(seed, tmp_path):
    env = write_random_policy(path := tmp_path / "a.onnx", np.random.default_rng(seed))
    actions, expected = (
        run_policy(load_policy(path, env), env).action,
        run_runtime(path, OBSERVATIONS),
    )
    expected = expected.clip(-2, 2) if env is CONTINUOUS_ENV else expected[:, 0]
    np.testing.assert_allclose(actions, expected, atol=1e-4)


def mutate_model(model, rng):
    """Change one operator, connection, attribute or type, so that the file still parses."""
    graph = model.graph
    node, other = (graph.node[i] for i in rng.integers(len(graph.node), size=2))
    match rng.integers(5):
        case 0:
            node.op_type = other.op_type
        case 1:
            node.input[rng.integers(len(node.input))] = rng.choice([*other.input, ""])
        case 2:
            for attribute in node.attribute:
                attribute.i = rng.choice([-(2**40), -1, 0, 5, 2**40])
        case 3:
            graph.initializer[rng.integers(len(graph.initializer))].data_type = rng.integers(24)
        case 4:
            value = graph.input[rng.integers(len(graph.input))]
            value.type.tensor_type.shape.dim[-1].dim_value = rng.choice([0, 2, 2**40])


@pytest.mark.filterwarnings("ignore")
def test_a_mutated_graph_loads_or_is_rejected_by_name(tmp_path):
    signature = """(float[1,4] x, float[1,3] action_masks, float[1,3] state_in)
        => (int64[1,1] action, float[1,3] state_out)"""
    body = """z = MatMul(x, w) q = QuantizeLinear(z, quarter, center)
        d = DequantizeLinear(q, quarter, center) state_out = Add(d, state_in)
        m = Log(action_masks) s = Add(state_out, m) action = Multinomial<dtype=7>(s)"""
    path = write_model(tmp_path / "mutant.onnx", signature, body, quarter=0.25, center=np.int8(3))
    content, rng, causes = path.read_bytes(), np.random.default_rng(0), []
    assert load_policy(path, DISCRETE_ENV).carry is not None
    for _ in range(MUTATION_COUNT // 2):
        mutate_model(model := onnx.load_from_string(content), rng)
        onnx.save(model, path)
        try:
            load_policy(path, DISCRETE_ENV)
        except ValueError as error:
            causes.append(str(error))
    assert len(causes) >= MUTATION_COUNT // 4 and all("mutant.onnx" in x for x in causes)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        pytest.param(
            "e = ConstantOfShape(huge) s = ReduceSum(e)",
            "above the limit of 67,108,864",
            id="constant",
        ),
        pytest.param(
            "e = Mul(rows, x) t = Transpose(e) o = MatMul(e, t) s = ReduceSum(o)",
            "batch of .* GiB at once",
            id="batched",
        ),
        pytest.param(
            'o = Einsum<equation="ia,jb,ck->ijk">(rows, rows, x) s = ReduceSum(o)',
            "above the limit",
            id="einsum",
        ),
        pytest.param("r = Range(zero, many, one) s = ReduceSum(r)", "range has", id="range"),
        pytest.param("t = Tile(x, huge) s = ReduceSum(t)", "above the limit", id="tile"),
        pytest.param(
            " ".join(f"n{i} = Neg(x)" for i in range(MAX_NODES)) + " s = Neg(x)",
            "limit of 5,000",
            id="nodes",
        ),
    ],
)
def test_a_graph_above_a_limit_is_rejected(body, cause, tmp_path):
    constants = {
        "huge": [2**20, 2**20],
        "rows": np.ones((2**12, 1), "f"),
        "zero": 0.0,
        "one": 1.0,
        "many": 1e12,
    }
    path = write_model(
        tmp_path / "a.onnx", TO_FLOATS, f"{body} z = MatMul(x, w) y = Add(z, s)", **constants
    )
    with pytest.raises(ValueError, match=cause):
        load_policy(path, DISCRETE_ENV)


def test_a_large_atari_network_is_within_the_limits(tmp_path):
    blocks = "".join(
        f"c{i} = Conv<pads=[1,1,1,1]>(h{i}, k) h{i + 1} = Relu(c{i}) " for i in range(8)
    )
    body = f"""c = Conv<pads=[1,1,1,1]>(x, first) h0 = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
        {blocks} p = GlobalAveragePool(h8) y = Flatten(p)"""
    kernels = {"first": sample_normal(32, 4, 3, 3), "k": sample_normal(32, 32, 3, 3)}
    path = write_model(
        tmp_path / "a.onnx", "(float[1,4,84,84] x) => (float[1,32] y)", body, **kernels
    )
    assert load_policy(path, make_env(Discrete(32), (84, 84), np.uint8)).frames == 4


def test_a_graph_saved_by_version_0_2_keeps_its_single_float_type(tmp_path):
    nodes = [
        ["Cast", ["jaxshield/observation"], ["x"], {"to": onnx.TensorProto.FLOAT16}],
        ["MatMul", ["x", "w"], ["y"], {}],
    ]
    head = {"output": "y", "shape": [3], "std": None, "action": None, "value": None, "memory": []}
    notes = {"frames": None, "greedy": True, "network": {"nodes": nodes, "head": head}}
    save_weights(path := tmp_path / "old.safetensors", {"weights": {"w": WEIGHTS}}, notes)
    logits = run_policy(load_policy(path, DISCRETE_ENV), DISCRETE_ENV).output.distribution.logits
    np.testing.assert_allclose(logits, log_softmax(OBSERVATIONS @ WEIGHTS, -1), atol=1e-5)


def test_external_data_is_hashed_and_must_be_in_the_model_directory(tmp_path):
    (path := tmp_path / "model" / "a.onnx").parent.mkdir()
    model = onnx.load(write_model(path, TO_FLOATS, "y = MatMul(x, w)"))
    onnx.save(model, path, save_as_external_data=True, location="w.data", size_threshold=0)
    assert set(read_checkpoint(path, DISCRETE_ENV).hashes) == {"a.onnx", "w.data"}
    (path.parent / "w.data").rename(tmp_path / "w.data")
    with pytest.raises(ValueError, match=r"'w\.data' is missing"):
        load_policy(path, DISCRETE_ENV)
    (path.parent / "w.data").symlink_to(tmp_path / "w.data")
    with pytest.raises(ValueError, match="outside the model's directory"):
        load_policy(path, DISCRETE_ENV)
