"""PyTorch state dicts, and the weights of pickled modules, TorchScript and Keras models."""

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from jaxshield import load_policy, save_policy
from jaxshield.attacks import zoo
from jaxshield.io.checkpoints import read_weights
from tests.fixtures.cases import DIRECTORY
from tests.sources import (
    CARTPOLE,
    HOST_ENVS,
    PENDULUM,
    FunctionModule,
    assert_close,
    assert_matches_function,
    build_mlp,
    compute_outputs,
    generate_observations,
    perturb_params,
)
from tests.toys import build_cue_policy

MEAN, VAR = np.array([0.1, -0.2, 0.3]), np.array([0.5, 1.0, 4.0])
STATISTICS = {"mean": MEAN, "var": VAR, "clip": 10}


def build_cleanrl_agent(script):
    """Return a module with the script's attribute names, its environment and its load options."""
    torch.manual_seed(0)
    relu, tanh = {"activation": "relu"}, {"activation": "tanh"}
    bounds = {"action_scale": torch.tensor([2.0]), "action_bias": torch.tensor([0.0])}
    trunk = {"fc1": nn.Linear(3, 16), "fc2": nn.Linear(16, 16), **bounds}

    def build_squashed_forward(last):
        return lambda m, x: getattr(m, last)(m.fc2(m.fc1(x).relu()).relu()).tanh() * m.action_scale

    match script:
        case "ppo":
            return (
                FunctionModule(
                    lambda m, x: m.actor(x),
                    critic=build_mlp(4, 8, 8, 1),
                    actor=build_mlp(4, 8, 8, 2),
                ),
                "cartpole",
                tanh,
            )
        case "ppo_continuous":

            def act(m, x):
                return m.actor_mean(
                    ((x - torch.tensor(MEAN)) / torch.tensor(VAR + 1e-8).sqrt())
                    .clamp(-10, 10)
                    .float()
                )

            parts = {
                "actor_mean": build_mlp(3, 8, 8, 1),
                "actor_logstd": nn.Parameter(torch.ones(1, 1)),
            }
            return (
                FunctionModule(act, critic=build_mlp(3, 8, 1), **parts),
                "pendulum",
                {**tanh, "normaliser": STATISTICS},
            )
        case "ppo_atari":
            layers = (
                nn.Conv2d(3, 4, 8, 4),
                nn.ReLU(),
                nn.Conv2d(4, 4, 4, 2),
                nn.ReLU(),
                nn.Flatten(),
            )
            parts = {
                "network": nn.Sequential(*layers, nn.Linear(48, 8), nn.ReLU()),
                "actor": nn.Linear(8, 3),
            }
            act = lambda m, x: m.actor(m.network(x.permute(0, 3, 1, 2) / 255))  # noqa: E731
            return (
                FunctionModule(act, **parts, critic=nn.Linear(8, 1)),
                "image",
                {**relu, "scale": 255, "strides": [4, 2]},
            )
        case "sac_atari":
            layers = nn.Conv2d(3, 4, 8, 4), nn.ReLU(), nn.Conv2d(4, 4, 4, 2), nn.Flatten()
            parts = {"conv": nn.Sequential(*layers), "fc1": nn.Linear(48, 8)}

            def act(m, x):
                return m.fc_logits(m.fc1(m.conv(x.permute(0, 3, 1, 2) / 255).relu()).relu())

            return (
                FunctionModule(act, **parts, fc_logits=nn.Linear(8, 3)),
                "image",
                {**relu, "scale": 255, "strides": [4, 2]},
            )
        case "dqn":
            return (
                FunctionModule(
                    lambda m, x: m.network(x), network=build_mlp(4, 12, 8, 2, activation=nn.ReLU)
                ),
                "cartpole",
                relu,
            )
        case "c51":
            act = lambda m, x: (m.network(x).view(-1, 2, 5).softmax(2) * m.atoms).sum(2)  # noqa: E731
            parts = {
                "atoms": torch.linspace(-9, 9, 5),
                "network": build_mlp(4, 8, 10, activation=nn.ReLU),
            }
            return FunctionModule(act, **parts), "cartpole", relu
        case "sac":
            return (
                FunctionModule(
                    build_squashed_forward("fc_mean"),
                    **trunk,
                    fc_mean=nn.Linear(16, 1),
                    fc_logstd=nn.Linear(16, 1),
                ),
                "pendulum",
                relu,
            )
    return (
        FunctionModule(build_squashed_forward("fc_mu"), **trunk, fc_mu=nn.Linear(16, 1)),
        "pendulum",
        relu,
    )


def call_module(module):
    return lambda x: module(torch.tensor(x)).detach().numpy()


@pytest.mark.parametrize(
    "script", ["ppo", "ppo_continuous", "ppo_atari", "sac_atari", "dqn", "c51", "sac", "td3"]
)
def test_cleanrl_agents_require_options_match_and_export(script, tmp_path):
    module, name, options = build_cleanrl_agent(script)
    saved, path = module.state_dict(), tmp_path / "a.cleanrl_model"
    torch.save(
        {"td3": (saved, saved), "c51": {"model_weights": saved, "args": {}}}.get(script, saved),
        path,
    )
    with pytest.raises(ValueError, match="Required options are missing") as error:
        load_policy(path, HOST_ENVS[name])
    assert all(f"--{option}" in str(error.value) for option in options)
    policy = perturb_params(load_policy(path, HOST_ENVS[name], **options))
    assert policy.greedy == (script in ("dqn", "c51", "td3"))
    assert policy.ambiguous_sampling == (script == "dqn")

    save_policy(tmp_path / "b.pt", policy, like=path)
    exported = torch.load(tmp_path / "b.pt", weights_only=True)
    module.load_state_dict(
        exported[0] if script == "td3" else exported.get("model_weights", exported)
    )
    assert_matches_function(policy, name, call_module(module))
    if script == "sac":
        x = torch.tensor(generate_observations(PENDULUM))
        log_std = module.fc_logstd(module.fc2(module.fc1(x).relu()).relu()).tanh()
        assert_close(
            np.log(compute_outputs(policy, PENDULUM, x.numpy())[0].std), -5 + 3.5 * (log_std + 1)
        )


@pytest.mark.parametrize("variant", ["legacy", "compiled", "data_parallel", "safetensors"])
def test_state_dict_containers_and_prefixes(variant, tmp_path):
    (module, name, options), path = build_cleanrl_agent("ppo"), tmp_path / "agent"
    wrapper = {"compiled": torch.compile, "data_parallel": nn.DataParallel}.get(variant)
    saved = wrapper(module) if wrapper else module
    if variant == "safetensors":
        safetensors.torch.save_file(saved.state_dict(), path)
        policy = perturb_params(load_policy(path, CARTPOLE, **options))
        save_policy(tmp_path / "new.safetensors", policy, like=path)
        safetensors.torch.load_model(saved, tmp_path / "new.safetensors")
    else:
        torch.save(saved.state_dict(), path, _use_new_zipfile_serialization=variant != "legacy")
        policy = perturb_params(load_policy(path, CARTPOLE, **options))
        save_policy(tmp_path / "new.pt", policy, like=path)
        saved.load_state_dict(torch.load(tmp_path / "new.pt", weights_only=variant != "legacy"))
    assert_matches_function(policy, name, call_module(module))


def test_continuous_actor_without_a_std_requires_squash(tmp_path):
    module = FunctionModule(lambda m, x: 2 * m.actor(x).tanh(), actor=build_mlp(3, 8, 1))
    module.critic = build_mlp(3, 8, 1)
    torch.save(module.state_dict(), tmp_path / "agent")
    with pytest.raises(ValueError, match=r"--squash tanh[\s\S]*--activation tanh"):
        load_policy(tmp_path / "agent", PENDULUM)
    options = {"activation": "tanh", "squash": "tanh", "normaliser": "none"}
    policy = load_policy(tmp_path / "agent", PENDULUM, **options)
    assert_matches_function(policy, "pendulum", call_module(module))


def test_state_dict_with_unknown_names_requires_layers(tmp_path):
    parts = {"body": nn.Linear(4, 8), "v": nn.Linear(8, 1), "pi": nn.Linear(8, 2)}
    module, path = FunctionModule(lambda m, x: m.pi(m.body(x).relu()), **parts), tmp_path / "agent"
    torch.save({"model_state_dict": module.state_dict(), "epoch": 3}, path)
    with pytest.raises(ValueError, match="--layers body,pi "):
        load_policy(path, CARTPOLE)
    policy = load_policy(path, CARTPOLE, layers=["body", "pi"], activation="relu")
    assert_matches_function(policy, "cartpole", call_module(module))
    torch.save(nn.LSTM(4, 2).state_dict(), path)
    with pytest.raises(ValueError, match=r"weight_ih_l0.*Export the policy to ONNX"):
        load_policy(path, CARTPOLE)


def test_chain_with_a_padded_convolution_and_an_lstm_matches(tmp_path):
    def compute_logits(m, x):
        features = m.conv(x.permute(0, 3, 1, 2) / 255).relu().flatten(1)
        return m.actor(m.lstm(m.fc(features).relu())[0])  # The batch is one sequence.

    parts = {"conv": nn.Conv2d(3, 2, 8, 8, 2), "fc": nn.Linear(60, 8), "lstm": nn.LSTM(8, 4)}
    module, path = FunctionModule(compute_logits, **parts, actor=nn.Linear(4, 3)), tmp_path / "a"
    torch.save(module.state_dict(), path)
    with pytest.raises(ValueError, match="--layers conv,fc,lstm,actor "):
        load_policy(path, HOST_ENVS["image"])
    options = {"activation": "relu", "scale": 255, "strides": [8], "paddings": [2]}
    policy = load_policy(path, HOST_ENVS["image"], layers=[*parts, "actor"], **options)
    assert_matches_function(policy, "image", call_module(module))


@pytest.mark.parametrize("greedy", [None, True, False])
@pytest.mark.parametrize("prefix", ["fc", "network."])
def test_outputs_that_may_be_q_values_are_ambiguous_unless_greedy_is_given(prefix, greedy):
    weights = {f"{prefix}1.weight": np.ones((8, 4)), f"{prefix}2.weight": np.ones((2, 8))}
    policy = load_policy(weights, CARTPOLE, activation="relu", greedy=greedy)
    assert policy.ambiguous_sampling == (greedy is None)
    assert policy.greedy == (prefix == "network." if greedy is None else greedy)


def test_export_to_tied_weights_is_rejected(tmp_path):
    tied = torch.eye(4)
    weights = {"fc1.weight": tied, "fc2.weight": tied, "fc3.weight": torch.ones(2, 4)}
    torch.save(weights, tmp_path / "agent")
    policy = load_policy(tmp_path / "agent", CARTPOLE, activation="relu")
    policy = policy.replace(params={**policy.params, "fc2.weight": jnp.zeros((4, 4))})
    with pytest.raises(ValueError, match="shares its storage"):
        save_policy(tmp_path / "new.pt", policy, like=tmp_path / "agent")


@pytest.mark.parametrize("use_zip", [True, False])
def test_pickled_module_is_named_and_its_weights_can_be_extracted(use_zip, tmp_path):
    module, path = build_mlp(4, 8, 2), tmp_path / "module.pt"
    torch.save(module, path, _use_new_zipfile_serialization=use_zip)
    with pytest.raises(ValueError, match=r"pickled torch.nn.Module \(.*Sequential.*read_weights"):
        load_policy(path, CARTPOLE)
    policy = load_policy(read_weights(path), CARTPOLE, activation="tanh", layers=["0", "2"])
    assert_matches_function(policy, "cartpole", call_module(module))


@pytest.mark.parametrize(
    ("name", "description", "layers"),
    [
        ("model.keras", "a Keras model", ["dense", "dense_1"]),
        ("model.h5", "an HDF5 file, such as a Keras model", ["dense", "dense_1"]),
        ("torchscript.pt", "a TorchScript program", ["0", "2"]),
    ],
)
def test_program_formats_are_named_and_their_weights_can_be_extracted(name, description, layers):
    with pytest.raises(ValueError, match=f"is {description}.*read_weights"):
        load_policy(DIRECTORY / name, CARTPOLE)
    policy = load_policy(read_weights(DIRECTORY / name), CARTPOLE, activation="relu", layers=layers)
    logits = np.load(DIRECTORY / f"{'torchscript' if 'torch' in name else 'keras'}_logits.npy")
    assert_matches_function(policy, "cartpole", lambda _: logits)


def test_saving_never_overwrites_and_never_stores_code(tmp_path):
    module, _, options = build_cleanrl_agent("ppo")
    torch.save(module.state_dict(), tmp_path / "a.pt")
    before, policy = (
        (tmp_path / "a.pt").read_bytes(),
        load_policy(tmp_path / "a.pt", CARTPOLE, **options),
    )
    with pytest.raises(FileExistsError):
        save_policy(tmp_path / "a.pt", perturb_params(policy), like=tmp_path / "a.pt")
    with pytest.raises(ValueError, match="like="):
        save_policy(tmp_path / "b.onnx", policy)
    with pytest.raises(ValueError, match="not loaded from this checkpoint"):
        save_policy(tmp_path / "b.pt", zoo.load("breakout-clean").policy, like=tmp_path / "a.pt")
    with pytest.raises(ValueError, match="your own code"):
        save_policy(tmp_path / "b.safetensors", build_cue_policy())
    assert (tmp_path / "a.pt").read_bytes() == before and len(list(tmp_path.iterdir())) == 1
