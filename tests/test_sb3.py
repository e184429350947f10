"""Stable-Baselines3 and sb3-contrib imports, compared with each model's `predict`."""

import base64
import copy
import io
import json
import pickle
import zipfile
from operator import itemgetter

import jax
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import envs_jax
from envs_jax.layout import flatten_observation
from jaxshield import evaluate, load_policy, save_policy
from jaxshield.io.checkpoints import read_checkpoint
from jaxshield.io.files import unzip_members, zip_members
from tests.fixtures.cases import BOX, OBSERVATION_SPACE
from tests.sources import (
    HOST_ENVS,
    StubEnv,
    assert_close,
    assert_same_returns,
    build_stub_env,
    generate_observations,
    perturb_params,
    run_sequence,
)
from tests.toys import KEY

VECTOR, DISCRETE = OBSERVATION_SPACE, spaces.Discrete(3)
IMAGE = spaces.Box(0, 255, (36, 44, 3), np.uint8)
GOAL = spaces.Dict(observation=VECTOR, goal=spaces.Box(-1, 1, (2,)), mode=spaces.Discrete(3))
MIXED = spaces.Dict(camera=IMAGE, cell=spaces.MultiDiscrete([2, 3]), flags=spaces.MultiBinary(2))
MULTI, BINARY = spaces.MultiDiscrete([3, 2, 4]), spaces.MultiBinary(3)
SMALL = {"net_arch": [16, 8]}
CNN = {"net_arch": [8], "features_extractor_kwargs": {"features_dim": 16}}
LSTM = {"net_arch": [8], "lstm_hidden_size": 6}
SDE = {"use_sde": True}

# Algorithm, policy, observation space, action space, policy_kwargs, other arguments.
CASES = {
    "ppo": (PPO, "Mlp", VECTOR, DISCRETE, {"net_arch": {"pi": [16], "vf": [8, 8]}}, {}),
    "ppo_box": (PPO, "Mlp", VECTOR, BOX, {**SMALL, "activation_fn": torch.nn.ELU}, {}),
    "ppo_gsde": (PPO, "Mlp", VECTOR, BOX, {**SMALL, "squash_output": True}, SDE),
    "ppo_cnn": (PPO, "Cnn", IMAGE, DISCRETE, CNN, {}),
    "ppo_one_hot": (PPO, "Mlp", spaces.Discrete(16), BINARY, SMALL, {}),
    "ppo_dict": (PPO, "MultiInput", GOAL, MULTI, SMALL, {}),
    "ppo_dict_cnn": (PPO, "MultiInput", MIXED, BOX, {"share_features_extractor": False}, {}),
    "ppo_box_dict": (PPO, "MultiInput", spaces.Dict(a=VECTOR, b=BOX), DISCRETE, SMALL, {}),
    "a2c": (A2C, "Mlp", VECTOR, DISCRETE, {}, {"learning_rate": lambda x: 1e-3 * x}),
    "dqn": (DQN, "Mlp", VECTOR, DISCRETE, SMALL, {}),
    "dqn_cnn": (DQN, "Cnn", IMAGE, DISCRETE, CNN, {}),
    "sac": (SAC, "Mlp", VECTOR, BOX, SMALL, {}),
    "sac_gsde": (SAC, "Mlp", VECTOR, BOX, SMALL, SDE),
    "td3": (TD3, "MultiInput", GOAL, BOX, SMALL, {}),
    "ddpg": (DDPG, "Mlp", VECTOR, BOX, SMALL, {}),
    "tqc": (TQC, "Mlp", VECTOR, BOX, SMALL, {}),
    "trpo": (TRPO, "Mlp", VECTOR, DISCRETE, SMALL, {}),
    "qrdqn": (QRDQN, "Mlp", VECTOR, DISCRETE, {**SMALL, "n_quantiles": 5}, {}),
    "ars": (ARS, "Mlp", VECTOR, BOX, SMALL, {}),
    "ars_linear": (ARS, "Linear", VECTOR, BOX, {}, {}),
    "ars_discrete": (ARS, "Linear", VECTOR, DISCRETE, {}, {}),
    "maskable": (MaskablePPO, "Mlp", VECTOR, DISCRETE, SMALL, {}),
    "maskable_binary": (MaskablePPO, "Mlp", VECTOR, BINARY, SMALL, {}),
    "lstm": (RecurrentPPO, "MlpLstm", VECTOR, DISCRETE, {**LSTM, "n_lstm_layers": 2}, {}),
    "lstm_dict": (
        RecurrentPPO,
        "MultiInputLstm",
        GOAL,
        BOX,
        {**LSTM, "enable_critic_lstm": False},
        {},
    ),
}


def build_model(case, wrap=lambda env: env):
    """Return a model with random weights and biases, and the equivalent jaxshield environment."""
    algorithm, policy, observation_space, action_space, policy_kwargs, arguments = CASES[case]
    if algorithm in (DQN, QRDQN, SAC, TQC, TD3, DDPG):
        arguments = {"buffer_size": 20, **arguments}
    elif algorithm in (PPO, MaskablePPO, RecurrentPPO):
        arguments = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, **arguments}
    env = wrap(DummyVecEnv([lambda: StubEnv(action_space, observation_space)]))
    model = algorithm(
        f"{policy}Policy", env, policy_kwargs=dict(policy_kwargs), seed=0, **arguments
    )
    for parameter in model.policy.parameters():
        parameter.data += torch.randn_like(parameter) * (0.02 if parameter.ndim == 4 else 0.1)
    return model, build_stub_env(action_space, observation_space)


def generate_inputs(env, space):
    """Return 1,000 observations, as jaxshield takes them and as Stable-Baselines3 does."""
    if not isinstance(space, spaces.Dict):
        return (generate_observations(env),) * 2
    space.seed(0)
    batch = {key: np.stack([space[key].sample() for _ in range(1000)]) for key in space}
    return flatten_observation(env.spec.observation_layout, batch, (1000,)), batch


def assert_matches_predict(policy, source, env, space, normalise=lambda x: x):
    """Compare greedy actions, and distributions and values where `source` defines them."""
    observations, batch = generate_inputs(env, space)
    decision, batch = run_sequence(policy, observations, env.spec.action), normalise(batch)
    distribution, value = decision.output
    if hasattr(source, "lstm_actor"):
        tensors, size = source.obs_to_tensor(batch)[0], source.lstm_hidden_state_shape
        state, starts = (torch.zeros(size), torch.zeros(size)), torch.zeros(1000)
        with torch.no_grad():  # A batch with the state of one environment is one sequence.
            actions = source._predict(tensors, state, starts, deterministic=True)[0].numpy()
            assert_close(value, source.predict_values(tensors, state, starts))
        is_box = isinstance(source.action_space, spaces.Box)
        assert_close(decision.action, actions.clip(BOX.low, BOX.high) if is_box else actions)
        return
    assert_close(decision.action, source.predict(batch, deterministic=True)[0])
    tensors = source.obs_to_tensor(batch)[0]
    if hasattr(source, "q_net"):
        assert_close(distribution.logits, source.q_net(tensors).log_softmax(-1))
    elif isinstance(getattr(getattr(source, "actor", None), "log_std", None), torch.nn.Linear):
        std = source.actor.get_action_dist_params(tensors)[1].exp()
        assert_close(distribution.std, std.clamp(min=1e-3))  # `Policy` applies this minimum.
    elif hasattr(source, "value_net") and not getattr(source, "use_sde", False):
        samples = torch.tensor(np.asarray(decision.sample))
        samples = (
            samples.float() if isinstance(source.action_space, spaces.MultiBinary) else samples
        )
        log_probs = jax.vmap(type(distribution).log_prob)(distribution, decision.sample)
        assert_close(log_probs, source.get_distribution(tensors).log_prob(samples))
        assert_close(value, source.predict_values(tensors))


@pytest.mark.parametrize("case", CASES)
def test_import_and_export_match_predict(case, tmp_path):
    (model, env), path = build_model(case), tmp_path / "model.zip"
    model.save(path)
    policy = load_policy(path, env, greedy=True)
    assert_matches_predict(policy, model.policy, env, CASES[case][2])

    save_policy(tmp_path / "new.zip", perturb_params(policy), like=path)
    exported = type(model).load(tmp_path / "new.zip").policy
    assert_matches_predict(perturb_params(policy), exported, env, CASES[case][2])
    for name in ("q_net", "quantile_net", "actor"):
        if target := getattr(exported, f"{name}_target", None):
            parameters = getattr(exported, name).parameters()
            assert all(map(torch.equal, parameters, target.parameters(), strict=True))


@pytest.mark.parametrize("case", ["ppo_box", "dqn", "sac", "ddpg", "qrdqn", "ars", "maskable"])
def test_policy_files_import_and_export(case, tmp_path, monkeypatch):
    (model, env), path = build_model(case), tmp_path / "policy.pt"
    model.policy.save(path)
    with pytest.raises(ValueError, match=r"policy.save file.*--normaliser none"):
        load_policy(path, env)
    options = {"squash": "tanh"} if case == "ars" else {}
    policy = perturb_params(load_policy(path, env, normaliser="none", greedy=True, **options))
    assert policy.uses_action_mask == (case == "maskable")
    save_policy(tmp_path / "new.pt", policy, like=path)
    assert_matches_predict(policy, type(model.policy).load(tmp_path / "new.pt"), env, VECTOR)


def test_extracted_zip_imports_and_exports_as_a_zip(tmp_path):
    model, env = build_model("ppo")
    model.save(tmp_path / "model.zip")
    zipfile.ZipFile(tmp_path / "model.zip").extractall(tmp_path / "model")
    checkpoint = read_checkpoint(tmp_path / "model", env, greedy=True)
    assert checkpoint.export_suffix == ".zip" and {"data", "policy.pth"} <= checkpoint.hashes.keys()
    policy = perturb_params(checkpoint.policy)
    save_policy(tmp_path / "new.zip", policy, like=tmp_path / "model")
    assert_matches_predict(policy, PPO.load(tmp_path / "new.zip").policy, env, VECTOR)


def test_her_model_imports_and_exports(tmp_path):
    source, path = BitFlippingEnv(4, continuous=True), tmp_path / "her.zip"
    arguments = {
        "replay_buffer_class": HerReplayBuffer,
        "buffer_size": 50,
        "policy_kwargs": dict(SMALL),
    }
    SAC("MultiInputPolicy", source, **arguments).learn(12).save(path)
    env = envs_jax.from_gymnasium(lambda: BitFlippingEnv(4, continuous=True))
    policy = perturb_params(load_policy(path, env, normaliser="none"))
    save_policy(tmp_path / "new.zip", policy, like=path)
    exported = SAC.load(tmp_path / "new.zip", source)
    assert isinstance(exported.replay_buffer, HerReplayBuffer)
    assert_matches_predict(policy, exported.policy, env, source.observation_space)


def test_import_reaches_the_same_returns_and_records_the_training_return(tmp_path):
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, seed=0).learn(64)
    model.save(tmp_path / "model.zip")
    checkpoint = read_checkpoint(tmp_path / "model.zip", HOST_ENVS["cartpole"])
    assert not checkpoint.policy.greedy
    assert checkpoint.recorded_return == np.mean([info["r"] for info in model.ep_info_buffer])
    assert_same_returns(
        checkpoint.policy.replace(greedy=True),
        "cartpole",
        lambda x, _: model.predict(x, deterministic=True)[0][()],
    )


@pytest.mark.parametrize(("algorithm", "start"), [(PPO, -1), (PPO, 2), (MaskablePPO, 0)])
def test_simulator_receives_the_action_that_predict_returns(algorithm, start, tmp_path):
    space, mask = spaces.Discrete(3, start=start), [1, 1, 0]
    model = algorithm("MlpPolicy", StubEnv(space, VECTOR), policy_kwargs={"net_arch": []})
    model.policy.action_net.bias.data = torch.tensor([0.0, 10.0, 20.0])
    model.save(tmp_path / "model.zip")
    arguments = {"action_masks": np.array(mask, bool)} if algorithm is MaskablePPO else {}
    expected = model.predict(np.zeros(5), deterministic=True, **arguments)[0]
    assert expected == (1 if arguments else 2)
    env = envs_jax.from_gymnasium(lambda: StubEnv(space, VECTOR, mask))
    policy = load_policy(tmp_path / "model.zip", env, greedy=True)
    save_policy(tmp_path / "native.safetensors", policy)
    for loaded in (policy, load_policy(tmp_path / "native.safetensors", env)):
        assert evaluate(KEY, loaded, env, 2).mean == 8 * expected  # The reward is the action.


@pytest.mark.parametrize("case", ["ppo_box", "ppo_dict", "sac"])
def test_vec_normalize_statistics_are_required_and_preserved(case, tmp_path):
    keys = {"norm_obs_keys": ["observation"]} if case == "ppo_dict" else {}
    model, env = build_model(case, lambda env: VecNormalize(env, clip_obs=1.5, **keys))
    path, statistics = tmp_path / "model.zip", tmp_path / "vecnormalize.pkl"
    model.learn(16).save(path)
    wrapper = model.get_vec_normalize_env()
    wrapper.save(statistics)
    with pytest.raises(ValueError, match=r"VecNormalize.*--normaliser .*vecnormalize.pkl"):
        load_policy(path, env)
    policy = perturb_params(load_policy(path, env, normaliser=statistics, greedy=True))
    save_policy(tmp_path / "new.zip", policy, like=path)
    save_policy(tmp_path / "new.safetensors", policy)
    native, exported = (
        load_policy(tmp_path / "new.safetensors", env),
        type(model).load(tmp_path / "new.zip"),
    )
    assert_matches_predict(native, exported.policy, env, CASES[case][2], wrapper.normalize_obs)


@pytest.mark.parametrize("wrap", [VecNormalize, lambda env: env])
def test_off_policy_model_always_requires_the_normaliser_option(wrap, tmp_path):
    model, env = build_model("dqn", wrap)
    model.learn(8).save(tmp_path / "model.zip")
    with pytest.raises(
        ValueError, match=r"does not record whether VecNormalize.*--normaliser none"
    ):
        load_policy(tmp_path / "model.zip", env)


@pytest.mark.parametrize(
    ("case", "wrap"),
    [
        ("ppo_cnn", lambda env: VecFrameStack(env, 3)),
        ("ppo", lambda env: VecFrameStack(VecNormalize(env), 3)),
        ("ppo", lambda env: VecNormalize(VecFrameStack(env, 3))),
        ("ppo_box_dict", lambda env: VecFrameStack(VecNormalize(env, norm_obs_keys=["b"]), 3)),
    ],
)
def test_frame_stack_matches_vec_frame_stack(case, wrap, tmp_path):
    (model, env), options = build_model(case, wrap), {"frames": 3}
    if wrapper := model.get_vec_normalize_env():
        model.learn(16)
        wrapper.training, options["normaliser"] = False, tmp_path / "statistics.pkl"
        wrapper.save(options["normaliser"])
    model.save(tmp_path / "model.zip")
    policy = load_policy(tmp_path / "model.zip", env, **options)
    observations, batch = generate_inputs(env, CASES[case][2])
    vector_env, inner = model.get_env(), model.get_env().unwrapped.envs[0]
    frames = (jax.tree.map(itemgetter(index), batch) for index in range(200, 208))
    inner.observation_space.sample = frames.__next__
    steps = (vector_env.step(np.zeros(1, int))[0] if i else vector_env.reset() for i in range(8))
    stacks = jax.tree.map(lambda *x: torch.tensor(np.concatenate(x)), *map(copy.deepcopy, steps))
    expected = model.policy.get_distribution(stacks).distribution
    decision = run_sequence(policy, observations[200:208], env.spec.action)
    assert_close(decision.output.distribution.logits, expected.logits)


@pytest.fixture
def saved(tmp_path):
    """A PPO model, its environment, and a function that rewrites and returns its zip."""
    (model, env), path = build_model("ppo_box"), tmp_path / "model.zip"
    model.save(path)
    original = unzip_members(path.read_bytes())

    def rewrite(members=(), **fields):
        data = json.loads(original["data"])
        for name, value in fields.items():
            data[name] = (
                value
                if isinstance(value, dict)
                else {":serialized:": base64.b64encode(value).decode()}
            )
        path.write_bytes(
            zip_members({**original, "data": json.dumps(data).encode(), **dict(members)})
        )
        return path

    return model, env, rewrite


def test_pickled_settings_take_precedence_over_their_json_summary(saved):
    model, env, rewrite = saved
    field = json.loads(unzip_members(rewrite().read_bytes())["data"])["policy_kwargs"]
    path = rewrite(policy_kwargs={**field, "activation_fn": "<class 'torch.nn.ReLU'>"})
    assert_matches_predict(load_policy(path, env, greedy=True), model.policy, env, VECTOR)


def test_members_that_could_replace_weights_are_rejected(saved):
    _, env, rewrite = saved
    content = unzip_members(rewrite().read_bytes())["policy.pth"]
    for name in ("policy.action_net.pth", "tensors.pth", "pytorch_variables.pth"):
        with pytest.raises(ValueError, match="could replace the policy's weights"):
            load_policy(rewrite({name: content}), env)


@pytest.mark.parametrize("variant", ["negated", "big_endian", "legacy"])
def test_tensor_metadata_and_byte_order_are_honoured(variant, saved, tmp_path):
    model, env, rewrite = saved
    state_dict, stream = model.policy.state_dict(), io.BytesIO()
    if variant == "negated":
        state_dict["action_net.weight"] = torch._neg_view(-state_dict["action_net.weight"])
    torch.save(state_dict, stream, _use_new_zipfile_serialization=variant != "legacy")
    content = stream.getvalue()
    if variant == "big_endian":
        members = unzip_members(content) | {"archive/byteorder": b"big"}
        for name in (name for name in members if "/data/" in name):
            members[name] = np.frombuffer(members[name], "<f4").byteswap().tobytes()
        content = zip_members(members)
    path = rewrite({"policy.pth": content})
    policy = load_policy(path, env, greedy=True)
    assert_matches_predict(policy, model.policy, env, VECTOR)

    save_policy(tmp_path / "new.zip", perturb_params(policy), like=path)
    stream = io.BytesIO(unzip_members((tmp_path / "new.zip").read_bytes())["policy.pth"])
    model.policy.load_state_dict(torch.load(stream, weights_only=variant != "legacy"))
    assert_matches_predict(perturb_params(policy), model.policy, env, VECTOR)


def test_layers_that_a_non_strict_load_ignores_are_rejected(tmp_path):
    (model, env), path = build_model("ppo_cnn"), tmp_path / "model.zip"
    model.save(path)
    members = unzip_members(path.read_bytes())
    weights = {k: x for k, x in model.policy.state_dict().items() if k[:3] not in ("pi_", "vf_")}

    def save_as_version_1_6(extra_layer):
        torch.save(weights | extra_layer, stream := io.BytesIO())
        path.write_bytes(zip_members(members | {"policy.pth": stream.getvalue()}))
        return path

    assert load_policy(save_as_version_1_6({}), env).params.keys() == weights.keys()
    save_as_version_1_6({"mlp_extractor.policy_net.2.weight": torch.ones(8, 8)})
    with pytest.warns(UserWarning, match="deactivated exact_match"):
        assert len(PPO.load(path).policy.mlp_extractor.policy_net) == 2
    with pytest.raises(ValueError, match="net_arch implies"):
        load_policy(path, env)


def test_export_omits_pickled_code(tmp_path):
    (model, env), path = build_model("a2c"), tmp_path / "model.zip"
    model.callback = print  # A reference to a function, without its bytecode.
    model.save(path)
    checkpoint = read_checkpoint(path, env)
    assert any("learning_rate, lr_schedule, callback" in note for note in checkpoint.notes)
    save_policy(tmp_path / "new.zip", checkpoint.policy, like=path)
    before, after = (
        json.loads(unzip_members(file.read_bytes())["data"])
        for file in (path, tmp_path / "new.zip")
    )
    assert before.keys() - after.keys() == {"learning_rate", "lr_schedule", "callback"}
    assert A2C.load(tmp_path / "new.zip", model.get_env()).learn(5).num_timesteps == 5


def test_model_whose_policy_needs_pickled_code_is_not_exported(saved, tmp_path):
    _, env, rewrite = saved
    path = rewrite(policy_kwargs=pickle.dumps({"optimizer_class": print}))
    checkpoint = read_checkpoint(path, env)
    assert not checkpoint.writable and checkpoint.export_suffix == ".safetensors"
    with pytest.raises(ValueError, match=r"policy_kwargs.*pickled code"):
        save_policy(tmp_path / "new.zip", checkpoint.policy, like=path)
    assert list(tmp_path.iterdir()) == [path]


def test_call_in_a_setting_is_rejected_and_not_executed(saved, tmp_path):
    _, env, rewrite = saved

    class CreateFile:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    with pytest.raises(ValueError, match=r"would call '_?io.open'"):
        load_policy(rewrite(lr_schedule=pickle.dumps(CreateFile())), env)
    assert not (tmp_path / "marker").exists()


def test_exponentially_nested_setting_is_rejected(saved):
    (_, env, rewrite), nested = saved, []
    for _ in range(40):
        nested = [nested, nested]
    with pytest.raises(ValueError, match="policy_class is list"):
        load_policy(rewrite(policy_class=pickle.dumps(nested)), env)


class DoublingExtractor(FlattenExtractor):
    def forward(self, x):
        return 2 * x


def test_unsupported_models_and_mismatched_environments_are_rejected(tmp_path):
    path, source, env = tmp_path / "model.zip", StubEnv(BOX, VECTOR), build_stub_env(BOX)
    PPO("MlpPolicy", source, policy_kwargs={"features_extractor_class": DoublingExtractor}).save(
        path
    )
    with pytest.raises(ValueError, match=r"custom code \(.*DoublingExtractor\)"):
        load_policy(path, env)
    CrossQ("MlpPolicy", source, buffer_size=9, policy_kwargs=dict(SMALL)).save(path)
    with pytest.raises(ValueError, match=r"policy_class is sb3_contrib.crossq"):
        load_policy(path, env)
    build_model("sac_gsde")[0].save(path)
    with pytest.raises(ValueError, match=r"gSDE.*--greedy"):
        load_policy(path, env)
    with pytest.raises(ValueError, match="for continuous actions"):
        load_policy(path, HOST_ENVS["cartpole"])
    with pytest.raises(ValueError, match="do not apply to this checkpoint: activation"):
        load_policy(path, env, activation="relu")
    build_model("ppo_dict")[0].save(path)
    with pytest.raises(ValueError, match=r"MultiDiscrete\(3, 2, 4\).*\(4, 2, 3\)"):
        load_policy(path, build_stub_env(spaces.MultiDiscrete([4, 2, 3]), GOAL))
    with pytest.raises(ValueError, match=r"keys \[.*'goal'.*but the environment"):
        load_policy(path, build_stub_env(MULTI, spaces.Dict(observation=VECTOR)))
