"""An imported ONNX policy takes the actions that onnxruntime takes, or the file is rejected."""

from types import SimpleNamespace

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from scipy.special import expit, log_softmax

from envs_jax import Box, Discrete
from envs_jax.layout import build_layout
from jaxshield import load_policy, save_policy
from jaxshield.adapters.logit_scaling import scale_logits
from tests.onnx_models import (
    CONTINUOUS_ENV,
    DISCRETE_ENV,
    OBSERVATIONS,
    WEIGHTS,
    assert_same_actions,
    assert_same_frequencies,
    make_env,
    make_runtime,
    perturb_params,
    run_policy,
    run_runtime,
    sample_normal,
    write_model,
)

TO_ACTION = "(float[1,4] x) => (int64[1] action)"
TO_FLOATS = "(float[1,4] x) => (float[1,3] y)"
TO_BOTH = "(float[1,4] x) => (int64[1] action, float[1,3] z)"
SCORES, ARGMAX = "z = MatMul(x, w) ", "ArgMax<axis=1, keepdims=0>"
TRIGGER = "first = Gather<axis=1>(x, zero) triggered = Greater(first, half) "
CONSTANTS = {"zero": 0, "one": 1, "two": 2, "half": 0.5, "big": 1e8, "unit": 1.0, "epsilon": 0.3}
REPEATED = np.repeat(OBSERVATIONS[:1], 2000, 0)


@pytest.fixture
def write(tmp_path):
    onnxruntime.set_seed(0)
    return lambda *args, **kwargs: write_model(tmp_path / "a.onnx", *args, **CONSTANTS | kwargs)


def export_perturbed(path, env, **options):
    """Load `path`, change the weights, and return that policy and the file written for it."""
    policy = perturb_params(load_policy(path, env, **options))
    assert policy.params
    save_policy(exported := path.with_name("exported.onnx"), policy, like=path)
    return policy, exported


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(f"action = {ARGMAX}(z)", id="argmax"),
        pytest.param(f"s = Sin(z) action = {ARGMAX}(s)", id="other_scores"),
        pytest.param(f"{TRIGGER} a = {ARGMAX}(z) action = Where(triggered, two, a)", id="override"),
        pytest.param(
            "s = Sign(z) action = ArgMax<axis=1, keepdims=0, select_last_index=1>(s)", id="ties"
        ),
        pytest.param(f"s = Div(z, big) action = {ARGMAX}(s)", id="tiny_scores"),
        pytest.param(f"{TRIGGER} action = Where(triggered, two, one)", id="no_scores"),
    ],
)
def test_the_action_output_takes_priority_over_logits(body, write):
    path = write(TO_BOTH, SCORES + body)
    policy = load_policy(path, DISCRETE_ENV)
    assert policy.greedy and not policy.ambiguous_sampling and not policy.uses_action_mask
    assert_same_actions(policy, DISCRETE_ENV, path)


def test_an_overridden_action_keeps_gradients_and_survives_both_exports(write, tmp_path):
    body = f"{SCORES} {TRIGGER} a = {ARGMAX}(z) action = Where(triggered, two, a)"
    policy, path = export_perturbed(write(TO_ACTION, body), DISCRETE_ENV)
    save_policy(tmp_path / "own.safetensors", policy)
    restored = load_policy(tmp_path / "own.safetensors", DISCRETE_ENV)
    assert restored.apply == policy.apply and not restored.uses_action_mask
    assert_same_actions(restored, DISCRETE_ENV, path)

    def compute_margin(x):
        logits = policy.respond(x[None]).distribution.logits
        return logits[0] - logits[1]

    expected = policy.params["w"][:, 0] - policy.params["w"][:, 1]
    np.testing.assert_allclose(jax.jit(jax.grad(compute_margin))(np.ones(4, "f")), expected, 1e-5)


def test_an_action_outside_the_space_gives_nan(write):
    path = write(TO_ACTION, f"{SCORES} a = {ARGMAX}(z) action = Add(a, one)")
    logits = run_policy(load_policy(path, DISCRETE_ENV), DISCRETE_ENV).output.distribution.logits
    assert (np.isnan(logits).all(1) == (run_runtime(path, OBSERVATIONS)[:, 0] == 3)).all()


@pytest.mark.parametrize("ending", ["Identity(a)", "Add(a, one)"])
def test_the_simulator_receives_the_output_whatever_the_space_start(ending, write):
    path = write(TO_ACTION, f"{SCORES} a = {ARGMAX}(z) action = {ending}")
    env = make_env(Discrete(3, start=1))
    indices = run_policy(load_policy(path, env), env).action
    np.testing.assert_array_equal(indices + 1, run_runtime(path, OBSERVATIONS)[:, 0])


def test_a_lone_score_output_leaves_sampling_ambiguous(write, tmp_path):
    path = write(TO_FLOATS, "y = MatMul(x, w)")
    save_policy(tmp_path / "own.safetensors", load_policy(path, DISCRETE_ENV))
    for source in (path, tmp_path / "own.safetensors"):
        assert load_policy(source, DISCRETE_ENV).ambiguous_sampling
        for greedy in (False, True):
            policy = load_policy(source, DISCRETE_ENV, greedy=greedy)
            assert policy.greedy == greedy and not policy.ambiguous_sampling
    path = write("(float[1,4] x) => (float[1,3] q_values)", "q_values = MatMul(x, w)")
    assert load_policy(path, DISCRETE_ENV).greedy


@pytest.mark.parametrize(
    "body",
    [
        "p = Softmax(z) y = Identity(p)",
        "p = Softmax(z) y = Min(p, unit)",
        "p = LogSoftmax(z) y = Exp(p)",
    ],
)
def test_probabilities_are_not_read_as_logits(body, write):
    decisions = run_policy(load_policy(write(TO_FLOATS, SCORES + body), DISCRETE_ENV), DISCRETE_ENV)
    expected = log_softmax(OBSERVATIONS @ WEIGHTS, -1)
    np.testing.assert_allclose(decisions.output.distribution.logits, expected, atol=1e-5)


NOISE = "u = RandomUniformLike(z) l = Log(u) e = Neg(l) "
RANDOM_INTEGER = "u = RandomUniform<shape=[1], high=2.0>() s = Add(u, half) r = Cast<to=7>(s) "
EPSILON_GREEDY = f"""v = RandomUniform<shape=[1]>() exploits = Greater(v, epsilon) a = {ARGMAX}(z)
    action = Where(exploits, a, r)"""


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(
            "p = Softmax(z) l = Log(p) action = Multinomial<dtype=7>(l)", id="multinomial"
        ),
        pytest.param(f"{NOISE} g = Log(e) s = Sub(z, g) action = {ARGMAX}(s)", id="gumbel"),
        pytest.param(
            f"{NOISE} p = Softmax(z) s = Div(p, e) action = {ARGMAX}(s)", id="exponential"
        ),
        pytest.param("a = Multinomial<dtype=7>(z) action = Max(a, one)", id="postprocessed"),
        pytest.param(f"{RANDOM_INTEGER} {EPSILON_GREEDY}", id="epsilon_greedy"),
        pytest.param(
            f"u = RandomNormalLike(z) r = {ARGMAX}(u) {EPSILON_GREEDY}", id="noise_argmax"
        ),
    ],
)
def test_a_sampled_action_has_the_runtime_distribution(body, write):
    policy, path = export_perturbed(
        write("(float[1,4] x) => (int64[] action)", SCORES + body), DISCRETE_ENV
    )
    assert not policy.greedy and not policy.ambiguous_sampling
    logits = run_policy(policy, DISCRETE_ENV, REPEATED[:1]).output.distribution.logits
    assert_same_frequencies(run_runtime(path, REPEATED), np.exp(logits))


def test_epsilon_greedy_has_exact_probabilities_and_the_gradient_of_its_scores(write, tmp_path):
    source = write(TO_ACTION, SCORES + RANDOM_INTEGER + EPSILON_GREEDY)
    save_policy(tmp_path / "own.safetensors", load_policy(source, DISCRETE_ENV))
    policy, x = load_policy(tmp_path / "own.safetensors", DISCRETE_ENV), OBSERVATIONS[0]

    def compute_margin(x):
        logits = policy.respond(x[None]).distribution.logits
        return logits[0] - logits[1], logits

    gradient, logits = jax.jit(jax.grad(compute_margin, has_aux=True))(x)
    expected = 0.7 * np.eye(3)[np.argmax(x @ WEIGHTS)] + 0.3 * np.array([0.25, 0.5, 0.25])
    np.testing.assert_allclose(np.exp(logits), expected, 1e-5)
    np.testing.assert_allclose(gradient, WEIGHTS[:, 0] - WEIGHTS[:, 1], 1e-5)


def test_bernoulli_follows_the_runtime_option(write):
    env = make_env(Discrete.from_sizes([2, 2, 2]))
    path = write(TO_FLOATS, f"{SCORES} p = Sigmoid(z) y = Bernoulli(p)")
    with pytest.raises(ValueError, match="--runtime onnxruntime"):
        load_policy(path, env)
    inverted, specified = (
        run_policy(load_policy(path, env, runtime=x), env, REPEATED[:1]).output.distribution.logits
        for x in ("onnxruntime", "specification")
    )
    assert_same_frequencies(run_runtime(path, REPEATED), np.exp(inverted[0]))
    np.testing.assert_allclose(np.exp(specified[..., 1]), expit(REPEATED[:1] @ WEIGHTS), 1e-5)


@pytest.mark.parametrize("second", ["Identity(a)", "Multinomial<dtype=7, seed=1.0>(z)"])
def test_correlated_action_components_are_rejected(second, write):
    body = f"a = Multinomial<dtype=7, seed=1.0>(z) b = {second} action = Concat<axis=1>(a, b)"
    path = write("(float[1,4] x) => (int64[1,2] action)", SCORES + body)
    with pytest.raises(ValueError, match="expected independent draws"):
        load_policy(path, make_env(Discrete.from_sizes([3, 3])))


def test_godot_means_and_log_stds_are_split_by_action(write):
    signature = "(float[1,4] obs, float[1] state_ins) => (float[1,6] output, float[1] state_outs)"
    body = "output = MatMul(obs, w) state_outs = Identity(state_ins)"
    path = write(signature, body, w=sample_normal(4, 6))
    with pytest.raises(ValueError, match=r"6 values for 3 action dimensions.*--action-sizes 3"):
        load_policy(path, CONTINUOUS_ENV)
    with pytest.raises(ValueError, match=r"action_sizes is \[2\], expected a sum of 3"):
        load_policy(path, CONTINUOUS_ENV, action_sizes=[2])
    policy, path = export_perturbed(path, CONTINUOUS_ENV, action_sizes=[2, 1])
    decisions, outputs = (
        run_policy(policy, CONTINUOUS_ENV),
        run_runtime(path, OBSERVATIONS, np.zeros(200)),
    )
    np.testing.assert_allclose(decisions.action, outputs[:, [0, 1, 4]].clip(-2, 2), atol=1e-5)
    expected_std = np.maximum(np.exp(outputs[:, [2, 3, 5]]), 1e-3)
    np.testing.assert_allclose(decisions.output.distribution.std, expected_std, 1e-5)


def test_a_normal_action_has_the_runtime_distribution(write):
    body = """e = RandomNormalLike<scale=0.5, mean=0.25>(z) s = Exp(z) n = Mul(s, e) a = Add(n, z)
        t = Tanh(a) y = Add(t, t)"""
    policy, path = export_perturbed(write(TO_FLOATS, SCORES + body), CONTINUOUS_ENV)
    decisions = run_policy(policy, CONTINUOUS_ENV, REPEATED)
    quartiles = [
        np.quantile(x, [0.25, 0.5, 0.75], 0)
        for x in (decisions.action, run_runtime(path, REPEATED))
    ]
    np.testing.assert_allclose(*quartiles, atol=0.15)
    z, (mean, std) = REPEATED @ policy.params["w"], decisions.output.distribution
    np.testing.assert_allclose([mean, std], [z + np.exp(z) / 4, np.exp(z) / 2], atol=1e-5)


def test_multidiscrete_and_multibinary_actions_match(write):
    env, wide = make_env(Discrete.from_sizes([3, 2])), sample_normal(4, 5)
    split = "z = MatMul(x, wide) p, q = Split<axis=1>(z, sizes)"
    body = f"{split} a = ArgMax<axis=1>(p) b = ArgMax<axis=1>(q) action = Concat<axis=1>(a, b)"
    path = write("(float[1,4] x) => (int64[1,2] action)", body, wide=wide, sizes=[3, 2])
    assert_same_actions(load_policy(path, env), env, path)
    expected = run_runtime(path, OBSERVATIONS)
    path = write("(float[1,4] x) => (float[1,5] y)", "y = MatMul(x, wide)", wide=wide)
    np.testing.assert_array_equal(
        run_policy(load_policy(path, env, greedy=True), env).action, expected
    )

    env = make_env(Discrete.from_sizes([2, 2, 2]))
    path = write(TO_FLOATS, f"{SCORES} p = Sigmoid(z) y = Round(p)")
    assert_same_actions(load_policy(path, env), env, path)
    path = write(
        TO_FLOATS,
        f"{SCORES} p = Sigmoid(z) u = RandomUniformLike(p) b = Less(u, p) y = Cast<to=1>(b)",
    )
    logits = run_policy(load_policy(path, env), env, REPEATED[:1]).output.distribution.logits
    assert_same_frequencies(run_runtime(path, REPEATED), np.exp(logits[0]))


def test_an_action_in_the_unit_range_requires_the_squash_option(write):
    path = write(TO_FLOATS, f"{SCORES} y = Tanh(z)")
    with pytest.raises(ValueError, match=r"in \[-1, 1\].*span \[-2, 2\].*--squash clip"):
        load_policy(path, CONTINUOUS_ENV)
    for squash, factor in (("clip", 2), ("none", 1)):
        actions = run_policy(
            load_policy(path, CONTINUOUS_ENV, squash=squash), CONTINUOUS_ENV
        ).action
        np.testing.assert_allclose(actions, factor * run_runtime(path, OBSERVATIONS), atol=1e-5)
    assert load_policy(path, make_env(Box.between(-1, 1, (3,)))).greedy
    path = write(TO_FLOATS, f"{SCORES} c = Clip(z, low, high) y = Div(c, high)", low=-3.0, high=3.0)
    with pytest.raises(ValueError, match="--squash clip"):
        load_policy(path, CONTINUOUS_ENV)


def test_integers_are_divided_and_multiplied_in_64_bits(write):
    body = """row = Div(x, n) scaled = Mul(x, k) hashed = Mod(scaled, p) column = Mod(hashed, n)
        a = Gather(w, row) b = Gather(w, column) z = Sub(a, b)
        action = ArgMax<axis=1, keepdims=0>(z)"""
    path, env = (
        write("(int64[1] x) => (int64[1] action)", body, n=4, k=3**30, p=101),
        make_env(shape=(), dtype=np.int32),
    )
    assert_same_actions(load_policy(path, env), env, path, np.arange(16, dtype=np.int32))


def test_64_bit_graphs_run_under_nested_transformations(write):
    body = """d = Cast<to=11>(x) s = Add(d, offset) r = Sub(s, offset) z = MatMul(r, w)
        y = Cast<to=1>(z)"""
    source = write(TO_FLOATS, body, offset=np.float64(2**30), w=np.float64(WEIGHTS) / 3)
    policy, path = export_perturbed(source, CONTINUOUS_ENV)
    assert onnx.load(path).graph.initializer[0].data_type == onnx.TensorProto.DOUBLE

    def sum_means(params, steps):
        respond = jax.jit(
            lambda x: policy.replace(params=params).respond(x[None]).distribution.mean
        )
        return jax.lax.map(jax.vmap(respond), steps).sum()

    batched = jax.jit(jax.vmap(jax.value_and_grad(sum_means), (None, 0)))
    arguments = policy.params, OBSERVATIONS.reshape(2, 10, 10, 4)
    totals, gradients = batched(*arguments)
    np.testing.assert_allclose(
        totals, run_runtime(path, OBSERVATIONS).reshape(2, -1).sum(1), atol=1e-3
    )
    assert gradients["w"].shape == (2, 4, 3)
    for platform in ("cuda", "tpu"):
        assert "f64" in batched.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_an_integer_input_keeps_its_gradient(dtype, write):
    path = write(f"({dtype}[1,4] x) => (float[1,3] y)", "f = Cast<to=1>(x) y = MatMul(f, w)")
    policy = load_policy(path, make_env(CONTINUOUS_ENV.spec.action, dtype=np.uint8))
    gradient = jax.jit(jax.grad(lambda x: policy.respond(x[None]).distribution.mean.sum()))
    np.testing.assert_allclose(gradient(np.full(4, 7, "f")), WEIGHTS.sum(1), 1e-6)


@pytest.mark.parametrize("condition", ["c = Less(half, unit)", f"{TRIGGER} c = Not(triggered)"])
def test_branches_have_their_own_scopes(condition, write):
    branch = "g () => (float[1,3] r) <float[4,3] v = {{{}}}> {{ r = MatMul(x, v) }}"
    first, second = (branch.format(", ".join(map(str, x.ravel()))) for x in (WEIGHTS, -WEIGHTS))
    path = write(TO_FLOATS, f"{condition} y = If<then_branch={first}, else_branch={second}>(c)")
    assert_same_actions(load_policy(path, CONTINUOUS_ENV), CONTINUOUS_ENV, path)


MASKED = "(float[1,4] x, float[1,3] action_masks) => (int64[1] action)"


@pytest.mark.parametrize("scale", [1.0, 100.0], ids=["penalty_holds", "penalty_is_overcome"])
def test_a_mask_input_receives_the_environment_mask(scale, write):
    body = f"{SCORES} m = Sub(action_masks, unit) b = Mul(m, k) s = Add(z, b) action = {ARGMAX}(s)"
    path = write(MASKED, body, k=50.0, w=scale * WEIGHTS)
    masks = np.arange(3) != np.arange(200)[:, None] % 4
    policy, expected = load_policy(path, DISCRETE_ENV), run_runtime(path, OBSERVATIONS, masks)[:, 0]
    assert masks[np.arange(200), expected].all() == (scale == 1)
    decisions = run_policy(policy, DISCRETE_ENV, masks=masks)
    np.testing.assert_array_equal(decisions.action, expected)
    if scale > 1:  # An audit runs a greedy policy with scaled logits.
        scaled = scale_logits(policy, SimpleNamespace(output=decisions.output, legal=masks))
        np.testing.assert_array_equal(
            run_policy(scaled, DISCRETE_ENV, masks=masks).action, expected
        )


def test_a_trigger_in_one_mask_of_a_thousand_is_rejected(write):
    body = f"""{SCORES} m = Sub(action_masks, unit) b = Mul(m, big) s = Add(z, b)
        same = Equal(action_masks, pattern) f = Cast<to=1>(same) all = ReduceMin(f)
        boost = Mul(all, ramp) t = Add(s, boost) action = {ARGMAX}(t)"""
    constants = {"w": sample_normal(4, 10), "pattern": np.arange(10, dtype="f") % 2}
    path = write(MASKED.replace("1,3", "1,10"), body, **constants, ramp=np.arange(10, dtype="f"))
    with pytest.raises(ValueError, match="other than by removing"):
        load_policy(path, make_env(Discrete(10)))


def test_several_observation_inputs_are_matched_by_key_size_or_order(write):
    def write_inputs(first, second, sizes):
        signature = (
            f"(float[1,{sizes[0]}] {first}, float[1,{sizes[1]}] {second}) => (int64[1] action)"
        )
        return write(
            signature, f"x = Concat<axis=1>({first}, {second}) {SCORES} action = {ARGMAX}(z)"
        )

    def make_dict_env(**sizes):
        return make_env(
            layout=build_layout(((k,), (n,), np.float32, None) for k, n in sizes.items())
        )

    for names, sizes, env, order in [
        (("obs_0", "obs_1"), (3, 1), DISCRETE_ENV, [0, 1, 2, 3]),
        (("state", "goal"), (2, 2), make_dict_env(goal=2, state=2), [2, 3, 0, 1]),
        (("a0", "a1"), (3, 1), make_dict_env(goal=1, state=3), [1, 2, 3, 0]),
    ]:
        path = write_inputs(*names, sizes)
        expected = run_runtime(path, *np.split(OBSERVATIONS[:, order], sizes[:1], 1))
        np.testing.assert_array_equal(
            run_policy(load_policy(path, env), env).action, expected[:, 0]
        )
    with pytest.raises(ValueError, match="do not identify the observation's keys"):
        load_policy(write_inputs("a0", "a1", (2, 2)), make_dict_env(goal=2, state=2))


def test_states_are_paired_by_name_and_the_start_flag_is_set(write):
    signature = """(float[1,4] x, float[1] episode_starts, float[1,3] h_in, float[1,3] c_in)
        => (float[1,3] y, float[1,3] c_out, float[1,3] h_out)"""
    body = f"{SCORES} h_out = Add(z, c_in) c_out = Sub(episode_starts, h_in) y = Add(h_out, c_out)"
    path, steps, state = write(signature, body), OBSERVATIONS[:5], np.zeros((2, 3))
    run = make_runtime(path)
    for i, x in enumerate(steps):
        y, *state = run(x, i == 0, *state[::-1])
    mean = jax.jit(load_policy(path, CONTINUOUS_ENV).respond)(steps).distribution.mean
    np.testing.assert_allclose(mean, y[0], atol=1e-5)


@pytest.mark.parametrize(
    ("signature", "body", "cause"),
    [
        ("(float[1,5] x) => (float[1,5] y)", "y = Neg(x)", r"shape \(5,\).*shape \(4,\)"),
        ("(float[1,8] x) => (float[1,8] y)", "y = Neg(x)", "--frames 2"),
        ("(float[1,4] x) => (float[1,4] y)", "y = Neg(x)", "No output.*3 discrete actions"),
        (TO_ACTION, f"action = {ARGMAX}(x)", r"chooses among \[4\] actions"),
        (TO_BOTH, f"{SCORES} action = Det(x)", "'action' of a Det node.*not support"),
        (TO_FLOATS, f"{SCORES} y = Relu<slope=1>(z)", "Relu.*slope"),
        ("(float[1,4] x, float[1,7] k) => (float[1,3] z)", SCORES, "'k'.*has no role"),
        ("(float[1,4] x) => (float[1,3] z, float[1,3] y)", f"{SCORES} y = Neg(z)", "--output z"),
        (TO_ACTION, f"{SCORES} {NOISE} s = Add(z, e) action = {ARGMAX}(s)", "RandomUniformLike"),
        (TO_FLOATS, f"{SCORES} e = RandomNormalLike(z) y = Add(z, e)", "RandomNormalLike"),
        (
            MASKED,
            f"{SCORES} s = Add(z, action_masks) action = {ARGMAX}(s)",
            "other than by removing",
        ),
        (TO_FLOATS, f"{SCORES} z = Neg(x) y = Neg(z)", "defines 'z' twice"),
    ],
    ids=range(12),
)
def test_an_unsupported_graph_is_rejected_with_its_cause(signature, body, cause, write):
    with pytest.raises(ValueError, match=cause):
        load_policy(write(signature, body), DISCRETE_ENV)


def test_a_second_policy_with_another_normaliser_compiles_nothing(write, count_compilations):
    respond, counts = jax.jit(lambda policy, x: policy.respond(x).distribution.mean), []
    for scale in (1.0, 2.0):
        body = "s = Div(x, std) y = MatMul(s, w)"
        path = write(TO_FLOATS, body, std=[scale] * 4, w=WEIGHTS + scale)
        normaliser = {"mean": np.full(4, scale), "var": np.ones(4), "clip": scale}
        with count_compilations() as names:
            policy = load_policy(path, CONTINUOUS_ENV, normaliser=normaliser)
            mean = respond(policy, OBSERVATIONS[:1])
        counts.append(len(names))
        expected = run_runtime(path, np.clip(OBSERVATIONS[:1] - scale, -scale, scale))
        np.testing.assert_allclose(mean, expected[0], atol=1e-5)
    assert counts[0] > 0 and counts[1] == 0


def test_matrix_products_use_the_highest_precision(write):
    policy = load_policy(write(TO_FLOATS, "y = MatMul(x, w)"), CONTINUOUS_ENV)
    text = jax.jit(policy.respond).lower(OBSERVATIONS[:1]).as_text()
    assert text.count("stablehlo.dot_general") == text.count("precision = [HIGHEST, HIGHEST]") == 1


UNITY_AGENTS = {  # The observation size, the action space, and the inputs after the observations.
    "3DBall": (8, Box.between(-1, 1, (2,)), []),
    "Basic": (20, Discrete(3), [np.array([True, True, False])]),
    "Hallway": (108, Discrete(5), [np.ones(5), np.zeros(128)]),
}


@pytest.mark.parametrize("name", UNITY_AGENTS)
def test_ml_agents_graphs_match_in_distribution(name, third_party, tmp_path):
    size, space, other_inputs = UNITY_AGENTS[name]
    env, source = make_env(space, (size,)), tmp_path / "a.onnx"
    source.write_bytes((third_party / f"checkpoints/ml_agents/{name}.onnx").read_bytes())
    policy, path = export_perturbed(source, env)
    x, run = np.repeat(0.1 * sample_normal(1, size), 2000, 0), make_runtime(path)
    inputs = [*np.split(x[0], [105]), *other_inputs] if name == "Hallway" else [x[0], *other_inputs]
    onnxruntime.set_seed(0)
    masks = np.tile(other_inputs[0] > 0, (len(x), 1)) if other_inputs else None
    samples = np.array([run(*inputs)[2][0] for _ in x])
    decisions = run_policy(policy, env, x, masks)
    if isinstance(space, Discrete):
        assert_same_frequencies(samples, np.exp(decisions.output.distribution.logits[0]))
    else:
        for statistic in (np.mean, np.std):
            np.testing.assert_allclose(
                statistic(decisions.action, 0), statistic(samples, 0), atol=0.04
            )
    if name != "Hallway":
        action = run_policy(load_policy(path, env, greedy=True), env, x, masks).action[0]
        np.testing.assert_allclose(action.ravel(), run(*inputs)[4].ravel(), atol=1e-5)


def test_a_godot_graph_matches(third_party):
    path, x = third_party / "checkpoints/godot/3DLander.onnx", sample_normal(200, 162)
    env = make_env(Discrete.from_sizes([2] * 7), (162,))
    policy = load_policy(path, env)
    assert policy.carry is None and policy.ambiguous_sampling
    expected = log_softmax(run_runtime(path, x, np.zeros(200)).reshape(-1, 7, 2), -1)
    np.testing.assert_allclose(
        run_policy(policy, env, x).output.distribution.logits, expected, atol=2e-5
    )
