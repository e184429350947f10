"""Training the agents of one group, before any is poisoned."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from envs_jax import Env
from envs_jax.base import Keys
from envs_jax.extras import import_quietly
from jaxshield.benchmark.recipes import (
    TASKS,
    Group,
    ScaledReward,
    get_policy_template,
    init_policy,
    make_task_env,
)
from jaxshield.devices import is_accelerator
from jaxshield.policy import Policy
from jaxshield.stages import stage
from jaxshield.training import PPOConfig, train

_GYMNASIUM_IDS = {"classic/cartpole": "CartPole-v1", "classic/acrobot": "Acrobot-v1"}
_SB3_STEP_SHARE = 0.2  # Stable-Baselines3 takes many more gradient steps for each transition.


@stage(static_argnames="architecture")
def train_policies(
    keys: Keys,
    architecture: str,
    env: Env,
    config: PPOConfig,
    total_steps: Int[Array, " agents"],
    reward_scale: Float[Array, ""],
) -> Policy:
    """Train one policy for each key. The result's leaves have a first agent axis.

    An accelerator trains them all at once. A CPU trains them in turn, which is faster there.
    """

    def train_policy(key: Array, steps: Int[Array, ""]) -> Policy:
        init_key, key = jax.random.split(key)
        policy = init_policy(init_key, architecture, env.spec)
        scaled = ScaledReward(env, reward_scale)  # type: ignore[arg-type]
        return train(key, policy, scaled, config.replace(total_steps=steps))  # type: ignore[attr-defined]

    if is_accelerator():
        return jax.vmap(train_policy)(keys, total_steps)
    return jax.lax.map(lambda inputs: train_policy(*inputs), (keys, total_steps))


def train_group(
    group: Group, seeds: np.ndarray, step_shares: np.ndarray, reward_sign: float = 1.0
) -> tuple[list[Policy], list[int]]:
    """Return one policy for each seed, and the steps of each: its share of the task's budget.

    With a `reward_sign` of -1, the policies minimise the return.
    """
    task = TASKS[group.environment]
    steps = np.int32(step_shares * task.training.total_steps)
    if group.algorithm.startswith("sb3-"):
        steps = np.int32(_SB3_STEP_SHARE * steps)
        train_one = functools.partial(_train_with_sb3, group)
        return list(map(train_one, seeds.tolist(), steps.tolist(), strict=True)), steps.tolist()
    config = task.training
    if group.algorithm == "a2c":  # One gradient step on each rollout, so no ratio is clipped.
        config = config.replace(num_envs=32, unroll_length=8, num_epochs=1, num_minibatches=1)  # type: ignore[attr-defined]
    keys, env = jax.vmap(jax.random.key)(seeds), make_task_env(group.environment)
    scale = np.float32(reward_sign * task.reward_scale)
    stacked = jax.device_get(train_policies(keys, group.architecture, env, config, steps, scale))
    policies = [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(len(seeds))]
    return jax.device_put(policies), steps.tolist()


def _train_with_sb3(group: Group, seed: int, total_steps: int) -> Policy:
    """Train in Gymnasium, and copy the actor into the "mlp" architecture. The critic is zero."""
    sb3, torch = (import_quietly(name, "oracles") for name in ("stable_baselines3", "torch"))
    env_util = import_quietly("stable_baselines3.common.env_util", "oracles")
    torch.set_num_threads(1)
    env = env_util.make_vec_env(_GYMNASIUM_IDS[group.environment], n_envs=16, seed=seed)
    options = {"seed": seed, "device": "cpu", "policy_kwargs": {"activation_fn": torch.nn.ReLU}}
    if group.algorithm == "sb3-ppo":
        model = sb3.PPO("MlpPolicy", env, 1e-3, n_steps=64, batch_size=256, **options)
    else:
        model = sb3.A2C("MlpPolicy", env, 2e-3, **options)
    actor = model.learn(total_steps).policy
    first, second, head = (
        {"kernel": jnp.asarray(x.weight.detach().numpy().T), "bias": jnp.asarray(x.bias.detach())}
        for x in (*actor.mlp_extractor.policy_net[::2], actor.action_net)
    )
    template = get_policy_template(group.environment, group.architecture)
    weights = {"torso": {"Dense_0": first, "Dense_1": second}, "actor": head}
    return template.replace(params={"params": template.params["params"] | weights})
