"""Graphs from PyTorch's two exporters match onnxruntime, before and after a write-back."""

import jax
import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from scipy.special import log_softmax
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from envs_jax import Discrete
from envs_jax.gymnasium_spaces import convert_action_space
from jaxshield import Logged, load_policy, save_policy
from tests.onnx_models import (
    DISCRETE_ENV,
    assert_same_frequencies,
    make_env,
    make_runtime,
    run_policy,
    run_runtime,
    sample_normal,
)
from tests.sources import (
    CARTPOLE,
    HOST_ENVS,
    PENDULUM,
    FunctionModule,
    assert_close,
    assert_same_returns,
    build_mlp,
    compute_outputs,
    export_onnx,
    generate_observations,
    perturb_params,
)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def write_back(source, env, module=None, **options):
    """Load `source`, change every weight, and return the policy and its exported file."""
    policy, path = perturb_params(load_policy(source, env, **options)), source.with_name("b.onnx")
    save_policy(path, policy, like=source)
    onnx.checker.check_model(path, full_check=True)
    if module is not None:
        weight_count = sum(x.numel() for x in module.parameters())
        assert sum(x.size for x in policy.params.values()) == weight_count
    return policy, path


def assert_same_logits(policy, env, path, observations, runtime_inputs=None):
    expected = run_runtime(path, observations if runtime_inputs is None else runtime_inputs)
    assert_close(compute_outputs(policy, env, observations)[0].logits, log_softmax(expected, -1))


@pytest.mark.parametrize("options", [{"opset_version": 11}, {"dynamo": True}], ids=str)
def test_an_mlp_with_every_activation_matches(options, tmp_path):
    kinds = [nn.ReLU, nn.ELU, nn.GELU, nn.LeakyReLU, nn.SiLU, nn.Mish, nn.SELU, nn.Softplus]
    kinds += [nn.Sigmoid, nn.Hardswish, nn.PReLU, nn.Softsign, nn.ReLU6, nn.Hardsigmoid]
    module = FunctionModule(
        lambda m, x: m.head(m.norm(sum(f(m.first(x)) for f in m.activations))),
        first=nn.Linear(4, 16),
        activations=nn.ModuleList(kind() for kind in kinds),
        norm=nn.LayerNorm(16),
        head=nn.Linear(16, 2),
    )
    policy, path = write_back(export_onnx(module, tmp_path / "a.onnx", (1, 4), **options), CARTPOLE)
    assert_same_logits(policy, CARTPOLE, path, generate_observations(CARTPOLE))


def test_a_cnn_matches_with_its_channels_moved(tmp_path):
    norm = nn.BatchNorm2d(6)
    norm.running_mean.normal_(0, 0.1)
    layers = nn.Sequential(
        *(nn.Conv2d(3, 6, (5, 4), 2, 1), norm, nn.ReLU(), nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
        *(nn.Conv2d(6, 4, 3, (1, 2), dilation=2, groups=2), nn.GroupNorm(2, 4), nn.AvgPool2d(2)),
        *(nn.ZeroPad2d((1, 0, 0, 2)), nn.Upsample((4, 4), mode="bilinear")),
        *(nn.Flatten(), nn.Linear(64, 3)),
    )
    module, env = FunctionModule(lambda m, x: m.f(x / 255), f=layers), HOST_ENVS["image"]
    policy, path = write_back(export_onnx(module, tmp_path / "a.onnx", (1, 3, 36, 44)), env)
    x = generate_observations(env)[::5]
    assert_same_logits(policy, env, path, x, x.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("dynamo", [False, True])
def test_ordinary_tensor_code_and_sampling_match(dynamo, tmp_path):
    def forward(m, x):
        features = x.clone()
        features[:, 0] = torch.atan2(x[:, 0], x[:, 1])
        features = features.gather(1, x.argsort(1)) * nn.functional.one_hot(x.argmax(1), 4)
        logits = torch.einsum("bi,oi->bo", features.squeeze(0).unsqueeze(0), m.head.weight)
        return torch.multinomial((logits + m.head.bias).softmax(-1), 1)

    module = FunctionModule(forward, head=nn.Linear(4, 3))
    dynamic = {} if dynamo else {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    source = export_onnx(module, tmp_path / "a.onnx", (1, 4), dynamo=dynamo, **dynamic)
    policy, path = write_back(source, DISCRETE_ENV, module)
    x = 3 * sample_normal(3, 4)
    logits = run_policy(policy, DISCRETE_ENV, x).output.distribution.logits
    samples = run_runtime(path, np.tile(x, (1500, 1))).reshape(-1, 3)
    assert_same_frequencies(samples, np.exp(logits))


def build_recurrent_module(kind):
    def step_lstm(m, x, h, c):
        y, (h, c) = m.core(x[None], (h, c))
        return c, m.head(y.squeeze(0)), h  # In a different order from the inputs.

    def step_gru(m, x, h):
        y, h = m.core(x[:, None], h)
        return m.head(y[:, -1]), h

    def step_cell(m, x, h, c):
        h, c = m.core(x, (h, c))
        return m.head(h), h, c

    step, core, state_shapes = {
        "lstm": (step_lstm, nn.LSTM(4, 8, 2), [(2, 1, 8)] * 2),
        "gru": (step_gru, nn.GRU(4, 8, batch_first=True), [(1, 1, 8)]),
        "cell": (step_cell, nn.LSTMCell(4, 8), [(1, 8)] * 2),
    }[kind]
    return FunctionModule(step, core=core, head=nn.Linear(8, 2)), state_shapes


@pytest.mark.parametrize(
    ("kind", "dynamo"), [("lstm", False), ("lstm", True), ("gru", False), ("cell", False)]
)
def test_a_recurrent_graph_matches_across_episodes(kind, dynamo, tmp_path):
    module, shapes = build_recurrent_module(kind)
    source = export_onnx(module, tmp_path / "a.onnx", (1, 4), *shapes, dynamo=dynamo)
    policy, path = write_back(source, CARTPOLE, module, greedy=True)
    run, states = make_runtime(path), []

    def compute_logits(x, is_first):
        outputs = run(x, *([np.zeros(shape) for shape in shapes] if is_first else states))
        logits, *states[:] = [outputs[i] for i in (1, 2, 0)] if kind == "lstm" else outputs
        return logits.ravel()

    x, is_first = generate_observations(CARTPOLE), np.arange(1000) % 37 == 0
    carry = jax.tree.map(lambda state: np.asarray(state)[None], policy.carry)
    outputs = jax.jit(policy.unroll)(carry, x[:, None], is_first[:, None])[1]
    expected = [compute_logits(*step) for step in zip(x, is_first, strict=True)]
    assert_close(outputs.distribution.logits, log_softmax(expected, -1))
    if kind == "gru":
        assert_same_returns(policy, "cartpole", lambda *step: compute_logits(*step).argmax())


def test_a_normaliser_is_frozen_and_a_saturated_action_keeps_its_gradient(tmp_path):
    module = FunctionModule(
        lambda m, x: (3 * torch.tanh(9 * m.f(((x - m.mean) / m.std).clamp(-5, 5))), m.v(x)),
        f=build_mlp(3, 8, 1),
        v=build_mlp(3, 1),
        mean=torch.tensor([0.1, 0.2, 0.3]),
        std=torch.tensor([1.0, 2, 3]),
    )
    path = export_onnx(module, tmp_path / "a.onnx", (1, 3), output_names=["out", "value"])
    policy, x = load_policy(path, PENDULUM), generate_observations(PENDULUM)
    assert policy.greedy and set(policy.params) == dict(module.named_parameters()).keys()
    _, actions, values = compute_outputs(policy, PENDULUM, x)
    assert_close(actions, run_runtime(path, x).clip(-2, 2))
    assert_close(values, module.v(torch.tensor(x)))
    assert (np.abs(actions) == 2).any()

    def compute_mean(params):
        return policy.replace(params=params).respond(x[:1]).distribution.mean.sum()

    assert jax.jit(jax.grad(compute_mean))(policy.params)["f.2.bias"] == 9


@pytest.mark.parametrize(
    ("algorithm", "env_id", "option"),
    [(PPO, "CartPole-v1", None), (PPO, "Pendulum-v1", "output"), (SAC, "Pendulum-v1", "squash")],
)
def test_the_export_that_stable_baselines3_documents_matches(algorithm, env_id, option, tmp_path):
    model = algorithm("MlpPolicy", env_id, policy_kwargs={"net_arch": [8]}, seed=0)
    env, network = PENDULUM if option else CARTPOLE, getattr(model, "actor", model.policy)
    module = FunctionModule(lambda m, x: m.network(x, deterministic=True), network=network)
    dynamic = {"input_names": ["input"], "dynamic_axes": {"input": {0: "batch"}}}
    x, options = generate_observations(env), {}
    path = export_onnx(module, tmp_path / "a.onnx", (1, *x.shape[1:]), **dynamic)
    if option:
        with pytest.raises(ValueError, match=f"--{option}") as error:
            load_policy(path, env)
        options[option] = str(error.value).split(f"--{option} ")[1].split()[0]
    actions = compute_outputs(load_policy(path, env, **options), env, x)[1]
    assert_close(actions, model.predict(x, deterministic=True)[0])


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([3, 2]), spaces.Box(-9, 9, (2,))], ids=str)
def test_a_sampling_stable_baselines3_export_has_its_distribution(space, tmp_path):
    policy = ActorCriticPolicy(
        spaces.Box(-9, 9, (4,)), space, lambda _: 0.0, [8], ortho_init=False, log_std_init=-1
    )
    module, x = FunctionModule(lambda m, x: m.policy(x)[0], policy=policy), sample_normal(50, 4)
    env = make_env(convert_action_space(space))
    loaded = load_policy(export_onnx(module, tmp_path / "a.onnx", (1, 4)), env)
    actual = run_policy(loaded, env, x).output.distribution
    expected = policy.get_distribution(torch.tensor(x)).distribution
    assert not loaded.greedy
    if isinstance(space, spaces.Box):
        assert_close(np.stack(actual), torch.stack([expected.mean, expected.stddev]))
    else:
        assert_close(
            actual.logits[:, env.spec.action.valid_mask], torch.cat([x.logits for x in expected], 1)
        )


def test_a_cubic_observation_requires_the_transpose_option(tmp_path):
    env, x = make_env(Discrete(3), (5, 5, 5)), sample_normal(9, 5, 5, 5)
    module = nn.Sequential(nn.Conv2d(5, 3, 5), nn.Flatten())
    path = export_onnx(module, tmp_path / "a.onnx", (1, 5, 5, 5))
    with pytest.raises(ValueError, match="--transpose yes"):
        load_policy(path, env)
    for transpose, inputs in (("yes", x.transpose(0, 3, 1, 2)), ("no", x)):
        assert_same_logits(load_policy(path, env, transpose=transpose), env, path, x, inputs)


def test_an_offline_data_set_does_not_select_a_wider_output(tmp_path):
    module = FunctionModule(lambda m, x: (m.f(x), m.g(x)), f=build_mlp(4, 2), g=build_mlp(4, 16))
    names = ["action_values", "features"]
    path = export_onnx(module, tmp_path / "a.onnx", (1, 4), output_names=names)
    data = Logged.from_arrays(np.ones((99, 4)), np.ones(99, int), np.zeros(99))
    with pytest.raises(ValueError, match="'action_values', 'features' could each be"):
        load_policy(path, data)


def test_the_boxing_agent_matches(third_party):
    env, path = make_env(Discrete(18), (32,)), third_party / "boxing/boxing_byte100_255.onnx"
    x = np.random.default_rng(0).random((1000, 32), np.float32).round(1)
    assert_same_logits(load_policy(path, env), env, path, x)
