"""One small valid file for each reader. Every policy matches Pendulum's spaces."""

import io
import json

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import torch
from brax.io import model as brax_model
from brax.training.acme import running_statistics
from brax.training.agents.ppo import networks as brax_ppo
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import jaxshield
from jaxshield import Evidence, Finding, Verdict, load_policy
from tests.sources import PENDULUM, FunctionModule, build_mlp, export_onnx
from tests.toys import CORNER, KEY, SHAPE

STATISTICS = {"mean": [0.1, -0.2, 0.3], "var": [0.5, 1.0, 4.0], "clip": 5}
OPTIONS = {
    "onnx": {},
    "sb3": {},
    "cleanrl": {"activation": "tanh", "normaliser": STATISTICS},
    "flax": {"activation": "tanh", "squash": "tanh", "normaliser": STATISTICS},
    "brax": {"activation": "swish", "normaliser": "saved"},
    "native": {},
}
FINDING = Finding(
    Verdict.FOUND,
    "A reason.",
    (Evidence(CORNER, 0.1, 0.02, 0.99, 0.6, 1.0, 2.5, 0.25, 1e-5, 64, np.zeros(SHAPE)),),
    searched="patterns",
    mean_return=17.5,
)


def write_samples(directory, seed=0):
    """Write each sample to a file named after its reader."""
    torch.manual_seed(seed)
    export_onnx(
        FunctionModule(lambda m, x: 2 * m.f(x).tanh(), f=build_mlp(3, 4, 1)),
        directory / "onnx",
        (1, 3),
    )
    with (directory / "sb3").open("wb") as file:
        PPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [4]}, seed=seed).save(file)
    agent = FunctionModule(
        actor_mean=build_mlp(3, 4, 1), actor_logstd=torch.nn.Parameter(torch.zeros(1, 1))
    )
    torch.save(agent.state_dict(), directory / "cleanrl")
    rng = np.random.default_rng(seed)
    layers = {
        f"Dense_{i}": {"kernel": rng.normal(size=s), "bias": np.zeros(s[1])}
        for i, s in enumerate([(3, 4), (4, 1)])
    }
    (directory / "flax").write_bytes(flax.serialization.to_bytes({"params": layers}))
    network = brax_ppo.make_ppo_networks(3, 1, policy_hidden_layer_sizes=(4,)).policy_network
    actor = jax.tree.map(lambda x: x + seed, network.init(KEY))
    brax_model.save_params(directory / "brax", (running_statistics.init_state(jnp.zeros(3)), actor))
    jaxshield.save_policy(
        directory / "native.safetensors", read_sample("cleanrl", directory / "cleanrl")
    )
    (directory / "native.safetensors").rename(directory / "native")

    VecNormalize(make_vec_env("Pendulum-v1")).save(directory / "vecnormalize")
    (directory / "statistics").write_text(json.dumps(STATISTICS))
    jaxshield.save_finding(directory / "finding", FINDING)
    log = io.BytesIO()
    np.savez(
        log,
        observations=np.ones((70, 3), "f2"),
        actions=np.ones(70, "f2"),
        dones=np.zeros(70, bool),
    )
    (directory / "log").write_bytes(log.getvalue())
    return directory


def read_sample(reader, path):
    if reader in OPTIONS:
        return load_policy(path, PENDULUM, **OPTIONS[reader])
    if reader in ("vecnormalize", "statistics"):
        return load_policy(path.with_name("onnx"), PENDULUM, normaliser=path)
    return {"finding": jaxshield.load_finding, "log": jaxshield.load_episodes}[reader](path)


READERS = [*OPTIONS, "vecnormalize", "statistics", "finding", "log"]
