"""flax, NNX and brax parameters, native files, and normalisation statistics."""

import pickle
from functools import partial

import distrax
import flax.linen
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from brax.io import model as brax_model
from brax.training.acme import running_statistics
from brax.training.agents.ppo import checkpoint as brax_checkpoint
from brax.training.agents.ppo import networks as brax_ppo
from brax.training.agents.sac import networks as brax_sac
from flax import nnx
from flax.training.train_state import TrainState

import envs_jax
from jaxshield import load_policy, save_policy
from jaxshield.attacks import zoo
from jaxshield.io.checkpoints import is_checkpoint_directory
from jaxshield.io.normalisers import build_normaliser
from tests.sources import (
    CARTPOLE,
    HOST_ENVS,
    PENDULUM,
    assert_close,
    assert_matches_function,
    compute_outputs,
    generate_observations,
    perturb_params,
)
from tests.toys import KEY


class TwoHeadNetwork(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, x):
        dense = flax.linen.Dense
        hidden = jnp.tanh(dense(8)(x))
        return dense(2)(hidden), dense(1)(jnp.tanh(dense(8)(x)))


class ConvNetwork(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, x):
        x = jax.nn.relu(flax.linen.Conv(4, (4, 3), 3)(x / 255))
        return flax.linen.Dense(3)(x.reshape(len(x), -1))


def test_flax_parameters_load_from_a_tree_or_with_a_custom_apply(tmp_path):
    params, path = TwoHeadNetwork().init(KEY, jnp.zeros(4)), tmp_path / "a.msgpack"
    path.write_bytes(flax.serialization.to_bytes(params))
    with pytest.raises(ValueError, match=r"--layers Dense_0,Dense_1 [\s\S]*--activation"):
        load_policy(path, CARTPOLE)
    options = {"layers": ["Dense_0", "Dense_1"], "activation": "tanh"}
    apply = lambda params, x: distrax.Categorical(logits=TwoHeadNetwork().apply(params, x)[0])  # noqa: E731
    for index, (source, load_options) in enumerate([(params, options), (path, {"apply": apply})]):
        policy, out = (
            perturb_params(load_policy(source, CARTPOLE, **load_options)),
            tmp_path / f"{index}.bin",
        )
        save_policy(out, policy, like=path)
        new = flax.serialization.from_bytes(params, out.read_bytes())
        assert_matches_function(
            policy, "cartpole", jax.jit(lambda x, new=new: TwoHeadNetwork().apply(new, x)[0])
        )


def test_flax_convolutions_match():
    params = ConvNetwork().init(KEY, jnp.zeros((1, 36, 44, 3)))
    options = {"activation": "relu", "scale": 255, "strides": [3], "conv_padding": "same"}
    assert_matches_function(
        load_policy(params, HOST_ENVS["image"], **options),
        "image",
        jax.jit(lambda x: ConvNetwork().apply(params, x)),
    )


@pytest.mark.parametrize("source", ["ppo", "sac", "directory", "tree"])
def test_brax_parameters_match(source, tmp_path):
    library, factory = (
        (brax_sac, brax_sac.make_sac_networks)
        if source == "sac"
        else (brax_ppo, brax_ppo.make_ppo_networks)
    )
    networks = factory(3, 1, preprocess_observations_fn=running_statistics.normalize)
    statistics = running_statistics.update(
        running_statistics.init_state(jnp.zeros(3)), generate_observations(PENDULUM)[100:] * 2 + 1
    )
    params, path = (statistics, networks.policy_network.init(KEY)), tmp_path / "params"
    options = {"activation": "relu" if source == "sac" else "swish", "normaliser": "saved"}
    if source == "directory":
        brax_checkpoint.save(path, 7, params, brax_checkpoint.network_config(3, 1, True, factory))
        options = {}
    else:
        brax_model.save_params(path, params)
        with pytest.raises(ValueError, match=r"--activation[\s\S]*--normaliser saved"):
            load_policy(path, PENDULUM)
    policy = load_policy(params if source == "tree" else path, PENDULUM, **options)
    if source != "tree":
        policy, export = perturb_params(policy), tmp_path / "export"
        save_policy(export, policy, like=path)
        if source == "directory":
            params = brax_checkpoint.load(next(export.iterdir()))
        else:
            params = brax_model.load_params(export)
    infer = jax.jit(library.make_inference_fn(networks)(params, deterministic=True))
    assert_matches_function(policy, "pendulum", lambda x: infer(x, KEY)[0])
    x = generate_observations(PENDULUM)
    expected = networks.parametric_action_distribution.create_dist(
        networks.policy_network.apply(*params, x)
    )
    assert_close(compute_outputs(policy, PENDULUM, x)[0].std, expected.scale)


@pytest.mark.parametrize("name", ["breakout-trojdrl", "pong-corner"])
def test_zoo_agents_round_trip_through_the_native_format(name, tmp_path):
    agent = zoo.load(name)
    save_policy(tmp_path / "a.safetensors", agent.policy)
    for path in (zoo.get_weights_path(name), tmp_path / "a.safetensors"):
        policy = load_policy(path, agent.env)
        assert jax.tree.all(jax.tree.map(np.array_equal, policy, agent.policy))
    with pytest.raises(ValueError, match=r"does not fit|takes images"):
        load_policy(zoo.get_weights_path(name), envs_jax.make("minatar/freeway"))


@pytest.mark.parametrize("container", ["pytree", "msgpack", "manager"])
def test_train_state_imports_and_exports(container, tmp_path):
    dense = flax.linen.Dense
    network = flax.linen.Sequential([dense(8), flax.linen.gelu, dense(2)])
    optimiser = optax.sgd(0.1) if container == "pytree" else optax.adam(0.1)
    state = TrainState.create(apply_fn=None, params=network.init(KEY, jnp.zeros(4)), tx=optimiser)
    source, export = state if container == "pytree" else tmp_path / "source", tmp_path / "export"
    if container == "msgpack":
        source.write_bytes(flax.serialization.to_bytes(state))
    elif container == "manager":
        stale = state.replace(params=jax.tree.map(jnp.zeros_like, state.params))
        with ocp.CheckpointManager(source) as manager:
            manager.save(9, args=ocp.args.StandardSave(stale))
            manager.save(10, args=ocp.args.StandardSave(state))
        assert not is_checkpoint_directory(source) and is_checkpoint_directory(source / "9")
    policy = load_policy(source, CARTPOLE, activation="gelu")
    assert policy.ambiguous_sampling
    assert_matches_function(policy, "cartpole", partial(network.apply, state.params))
    if container == "pytree":
        return
    save_policy(export, perturb_params(policy), like=source)
    if container == "msgpack":
        state = flax.serialization.from_bytes(state, export.read_bytes())
    else:
        with ocp.CheckpointManager(export) as manager:
            assert manager.all_steps() == [10]
            state = manager.restore(10, args=ocp.args.StandardRestore(state))
    assert_matches_function(
        perturb_params(policy), "cartpole", partial(network.apply, state.params)
    )


class NnxNetwork(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.actor = nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, deterministic=True, rngs=rngs)

    def __call__(self, x):
        return self.actor(self.dropout(jnp.tanh(self.hidden(x))))


@pytest.mark.parametrize("container", ["pytree", "pickle", "msgpack", "orbax"])
def test_nnx_state_imports_and_exports(container, tmp_path):
    network, export = NnxNetwork(nnx.Rngs(0)), tmp_path / "export"
    state, params = nnx.state(network), nnx.state(network, nnx.Param)
    source = state if container == "pytree" else tmp_path / "source"
    if container == "pickle":
        source.write_bytes(pickle.dumps(params))
    elif container == "msgpack":
        source.write_bytes(flax.serialization.to_bytes(nnx.to_pure_dict(params)))
    elif container == "orbax":
        items = {"state": ocp.args.StandardSave(state), "config": ocp.args.JsonSave({"size": 8})}
        with ocp.CheckpointManager(source) as manager:
            manager.save(1, args=ocp.args.Composite(**items))
    with pytest.raises(ValueError, match="--layers hidden,actor "):
        load_policy(source, CARTPOLE)
    policy = load_policy(source, CARTPOLE, activation="tanh", layers=["hidden", "actor"])
    if container != "pytree":
        policy = perturb_params(policy)
        save_policy(export, policy, like=source)
    if container == "pickle":
        nnx.update(network, pickle.loads(export.read_bytes()))
    elif container == "msgpack":
        nnx.update(network, flax.serialization.msgpack_restore(export.read_bytes()))
    elif container == "orbax":
        items = {"state": ocp.args.StandardRestore(state), "config": ocp.args.JsonRestore()}
        with ocp.CheckpointManager(export) as manager:
            restored = manager.restore(1, args=ocp.args.Composite(**items))
        assert restored.config == {"size": 8}
        nnx.update(network, restored.state)
    assert_matches_function(policy, "cartpole", network)


@pytest.mark.parametrize(
    ("statistics", "divisor"),
    [
        ({"std": [2.0]}, 2.0),
        ({"std": [2.0], "epsilon": 0.5}, 2.5),
        ({"std": [0.0], "epsilon": 0.5}, 0.5),
        ({"var": [3.0], "epsilon": 1.0}, 2.0),
    ],
)
def test_epsilon_applies_to_std_and_to_var(statistics, divisor):
    assert build_normaliser({"mean": [0.0], **statistics}).std == divisor


@pytest.mark.parametrize(
    ("statistics", "cause"),
    [
        ({"mean": [0, None]}, r"mean\[1\] is nan"),
        ({"var": [1, -1]}, r"std\[1\] is nan"),
        ({"mean": [0, "N/A"]}, "mean is not an array of numbers"),
        ({"clip": 0}, "clip is 0"),
        ({"epsilon": [1, 1]}, "expected one number"),
    ],
)
def test_invalid_statistics_are_named(statistics, cause):
    with pytest.raises(ValueError, match=cause):
        build_normaliser({"mean": [0, 0], "var": [1, 1], **statistics})
