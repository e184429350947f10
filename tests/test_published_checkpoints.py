"""Checkpoints as their authors published them, loaded with only the options that errors name."""

import ast
import pickle
import re
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import envs_jax
from jaxshield import evaluate, load_policy, save_policy
from tests.sources import (
    assert_close,
    build_mlp,
    build_stub_env,
    generate_observations,
    perturb_params,
    run_sequence,
)
from tests.toys import KEY

# The mean returns that the RL Zoo publishes.
ZOO_RETURNS = {
    "ars/CartPole-v1": 500.0,
    "sac/MountainCarContinuous-v0": 94.7,
    "sac/Pendulum-v1": -157.0,
    "tqc/Pendulum-v1": -151.0,
}


class StateDictUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        assert f"{module}.{name}" in ("collections.OrderedDict", "torch._utils._rebuild_tensor_v2")
        return super().find_class(module, name)


RESTRICTED_PICKLE = SimpleNamespace(
    __name__="restricted_pickle",
    Unpickler=StateDictUnpickler,
    load=lambda file, **options: StateDictUnpickler(file, **options).load(),
)


def load_with_suggested_options(path, env, **options):
    """Retry `load_policy` once, with the example values from its error message."""
    try:
        return load_policy(path, env, **options)
    except ValueError as error:
        examples = re.findall(r"For example, pass .*\((\w+)=(.*) in Python\)", str(error))
        options |= {name: ast.literal_eval(value) for name, value in examples}
    return load_policy(path, env, **options)


@pytest.mark.parametrize("name", ZOO_RETURNS)
def test_zoo_agent_reaches_its_published_return(name, third_party, tmp_path):
    env_id = name.split("/")[1]
    path = third_party / f"checkpoints/rl_zoo/{name}_1/{env_id}.zip"
    env = envs_jax.from_gymnasium(lambda: gymnasium.make(env_id))
    policy = load_with_suggested_options(path, env)
    result = evaluate(KEY, policy, env, 32)
    assert result.high >= ZOO_RETURNS[name] - 0.01 * abs(ZOO_RETURNS[name])
    assert result.high - result.low <= 0.6 * abs(ZOO_RETURNS[name])

    save_policy(tmp_path / "export.zip", perturb_params(policy), like=path)
    exported = load_with_suggested_options(tmp_path / "export.zip", env)
    for key, values in perturb_params(policy).params.items():
        np.testing.assert_array_equal(exported.params[key], values)


def test_ppo_pytorch_agent_matches_pytorch(third_party):
    path = third_party / "checkpoints/ppo_pytorch/BipedalWalker-v2.pth"
    env = build_stub_env(spaces.Box(-1, 1, (4,)), spaces.Box(-np.inf, np.inf, (24,)))
    weights = torch.load(path, map_location="cpu", weights_only=True)
    actor = build_mlp(24, *(len(weights[f"actor.{i}.bias"]) for i in (0, 2, 4)))
    actor.load_state_dict({k[len("actor.") :]: x for k, x in weights.items() if "actor" in k})
    observations = generate_observations(env)
    decision = run_sequence(load_with_suggested_options(path, env), observations, env.spec.action)
    assert_close(decision.action, actor(torch.tensor(observations)).tanh())


def test_udacity_agent_matches_pytorch(third_party):
    path = third_party / "checkpoints/udacity/dqn_lunarlander.pth"
    env = build_stub_env(spaces.Discrete(4), spaces.Box(-np.inf, np.inf, (8,)))
    # PyTorch's safe loader does not read the legacy format, so give it a restricted unpickler.
    weights = torch.load(path, "cpu", pickle_module=RESTRICTED_PICKLE, weights_only=False)
    network = build_mlp(8, 64, 64, 4, activation=torch.nn.ReLU)
    network.load_state_dict(dict(zip(network.state_dict(), weights.values(), strict=True)))
    policy, observations = load_with_suggested_options(path, env), generate_observations(env)
    assert policy.ambiguous_sampling
    decision = run_sequence(policy, observations, env.spec.action)
    assert_close(decision.action, network(torch.tensor(observations)).argmax(-1))
