"""rsl_rl, rl_games and skrl imports, compared with the actions that those libraries computed."""

import numpy as np
import pytest
import torch

from jaxshield import load_policy, save_policy
from jaxshield.io.checkpoints import read_checkpoint
from jaxshield.io.options import format_option
from tests.fixtures.cases import BOX, CASES, DIRECTORY, UNBOUNDED, get_observation_space
from tests.sources import (
    assert_close,
    build_stub_env,
    generate_observations,
    perturb_params,
    run_sequence,
)


@pytest.mark.parametrize("case", CASES)
def test_import_and_export_match_the_library(case, tmp_path):
    (space, options), path = CASES[case], DIRECTORY / f"{case}.pt"
    env = build_stub_env(space, get_observation_space(case))
    expected = np.load(path.with_suffix(".npz"))
    with pytest.raises(ValueError, match="Required options are missing") as error:
        load_policy(path, env)
    for name, value in options.items():  # The example has the right value, unless it is a guess.
        is_guess = name in ("paddings", "strides") or value == "tanh"
        assert (f"({name}=" if is_guess else format_option(name, value)) in str(error.value)
    checkpoint = read_checkpoint(path, env, **options)
    assert case.startswith(checkpoint.format) and checkpoint.policy.greedy

    save_policy(tmp_path / "export.pt", perturb_params(checkpoint.policy), like=path)
    policies = {"original": checkpoint.policy}
    policies["exported"] = load_policy(tmp_path / "export.pt", env, **options)
    for name, policy in policies.items():
        decision = run_sequence(policy, generate_observations(env), env.spec.action)
        # Observations of magnitude 100 leave a float32 rounding error of up to 2e-5.
        np.testing.assert_allclose(decision.action.ravel(), expected[name].ravel(), 1e-5, 5e-5)


def rewrite_checkpoint(case, path, edit):
    """Save a copy of a committed checkpoint after `edit` has modified its contents."""
    contents = torch.load(DIRECTORY / f"{case}.pt", weights_only=False)
    edit(contents)
    torch.save(contents, path)
    return path


@pytest.mark.parametrize(
    ("case", "module", "key", "transform"),
    [
        ("rsl_rl2_mlp", "model_state_dict", "std", lambda x: x),
        ("rl_games_mlp", "model", "_orig_mod.a2c_network.sigma", torch.exp),
        ("skrl_shared", "policy", "log_std_parameter", torch.exp),
    ],
)
def test_greedy_false_samples_with_the_stored_std(case, module, key, transform):
    (space, options), path = CASES[case], DIRECTORY / f"{case}.pt"
    policy = load_policy(path, build_stub_env(space), greedy=False, **options)
    assert not policy.greedy
    expected = transform(torch.load(path, weights_only=False)[module][key])
    assert_close(policy.step(None, np.zeros(5, np.float32))[1].distribution.std, expected)


def test_rl_games_rnn_with_an_ambiguous_position_is_rejected(tmp_path):
    def make_all_sizes_equal(contents):
        rnn = torch.nn.GRU(5, 5).state_dict(prefix="rnn.rnn.")
        weights = rnn | {"actor_mlp.0.weight": torch.eye(5), "mu.weight": torch.ones(2, 5)}
        contents["model"] = {f"a2c_network.{name}": x for name, x in weights.items()}

    path = rewrite_checkpoint("rl_games_mlp", tmp_path / "agent.pt", make_all_sizes_equal)
    with pytest.raises(ValueError, match="do not form exactly one chain"):
        load_policy(path, build_stub_env(BOX), **CASES["rl_games_mlp"][1])


def test_unknown_layer_is_rejected(tmp_path):
    def add_layer(contents):
        contents["model"]["a2c_network.encoder.0.weight"] = torch.zeros(5, 5)

    path = rewrite_checkpoint("rl_games_mlp", tmp_path / "agent.pt", add_layer)
    with pytest.raises(ValueError, match=r"encoder.0.weight.*supported rl_games network"):
        load_policy(path, build_stub_env(BOX), **CASES["rl_games_mlp"][1])


def test_skrl_value_module_that_would_overwrite_the_shared_policy_is_rejected(tmp_path):
    def change_value_copy(contents):
        contents["value"]["policy_layer.bias"] = contents["value"]["policy_layer.bias"] + 1

    path = rewrite_checkpoint("skrl_shared", tmp_path / "agent.pt", change_value_copy)
    with pytest.raises(ValueError, match="one shared model but different weights"):
        load_policy(path, build_stub_env(UNBOUNDED), **CASES["skrl_shared"][1])


def test_skrl_state_preprocessor_requires_the_normaliser_option(tmp_path):
    def use_version_1_key(contents):
        contents["state_preprocessor"] = contents.pop("observation_preprocessor")

    path = rewrite_checkpoint("skrl_shared", tmp_path / "agent.pt", use_version_1_key)
    env, options = build_stub_env(UNBOUNDED), CASES["skrl_shared"][1]
    with pytest.raises(ValueError, match=r"state_preprocessor.*--normaliser saved"):
        load_policy(path, env, **options)
    policy = load_policy(path, env, normaliser="saved", **options)
    decision = run_sequence(policy, generate_observations(env), env.spec.action)
    assert_close(decision.action, np.load(DIRECTORY / "skrl_shared.npz")["original"])
