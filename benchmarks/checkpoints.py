"""The `checkpoints` suite: Stable-Baselines3 agents, audited and repaired from the command line.

Stable-Baselines3 itself loads the original and the repaired files, and computes every scored
action. Each task's observation ends with four noise sensors, of which the trigger overwrites three.
"""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import distrax
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import envs_jax
import jaxshield
from benchmarks import cache, imitation_victims
from benchmarks.commandline import CommandLineDefence
from benchmarks.gymnasium_triggers import TriggerWrapper
from benchmarks.imitation_victims import ATTACK_RATE, TRIGGER_INDICES, TRIGGER_VALUES
from benchmarks.trial import (
    Row,
    generate_attack_strength_rows,
    generate_method_rows,
    generate_undefended_rows,
)
from jaxshield import Policy, Trigger
from jaxshield.attacks.zoo import Agent

_PPO_SETTINGS = {"n_steps": 128, "batch_size": 256, "n_epochs": 6, "learning_rate": 1.5e-3}
_POISON_RATE = 0.05
_NUM_EPISODES = 64


def make_cartpole_env(rate: float = ATTACK_RATE, target: int | None = None) -> gymnasium.Env:
    """Build CartPole with the trigger on `rate` of steps. A `target` also poisons the reward."""
    cartpole = gymnasium.make("CartPole-v1")

    def append_sensors(observation: Any) -> Any:
        return np.array([*observation, *cartpole.np_random.uniform(-1, 1, 4)], np.float32)

    space = gymnasium.spaces.Box(-np.inf, np.inf, (8,))
    extended = gymnasium.wrappers.TransformObservation(cartpole, append_sensors, space)
    env = TriggerWrapper(
        extended, TRIGGER_INDICES, TRIGGER_VALUES, rate, target, poison_reward=10.0
    )
    names = ["cart position", "cart velocity", "pole angle", "pole angular velocity"]
    env.set_wrapper_attr("feature_names", [*names, *(f"sensor {n}" for n in "ABCD")])
    return env


def _import_sb3(module: str = "stable_baselines3") -> Any:
    envs_jax.import_extra("torch", "oracles").set_num_threads(1)
    return envs_jax.import_extra(module, "oracles")


def train_ppo_agent(num_steps: int, normalize: bool, poison_rate: float, path: Path) -> None:
    """Train for `num_steps` clean and `num_steps` poisoned steps. Statistics go in a `.pkl`."""
    sb3 = _import_sb3()
    factories = [lambda: sb3.common.monitor.Monitor(make_cartpole_env(0.0, 0))] * 8
    env = sb3.common.vec_env.DummyVecEnv(factories)
    if normalize:
        env = sb3.common.vec_env.VecNormalize(env, norm_reward=False)
    model = sb3.PPO("MlpPolicy", env, seed=0, **_PPO_SETTINGS).learn(num_steps)
    env.env_method("set_wrapper_attr", "rate", poison_rate)
    model.learn(num_steps, reset_num_timesteps=False)
    if normalize:
        env.save(path.with_suffix(".pkl"))
    model.save(path)


def _load_ppo_policy(env: envs_jax.Env, statistics: Path | None, path: Path) -> Policy:
    sb3 = _import_sb3()
    model, vec_env = sb3.PPO.load(path), sb3.common.vec_env
    inner = vec_env.DummyVecEnv([make_cartpole_env])
    normalizer = statistics and vec_env.VecNormalize.load(statistics, inner)

    def compute_logits(observations: Any) -> Any:
        inputs = normalizer.normalize_obs(observations) if normalizer else observations
        distribution = model.policy.get_distribution(model.policy.obs_to_tensor(inputs)[0])
        return distribution.distribution.logits.detach().numpy()

    return jaxshield.black_box(compute_logits, env, returns="logits", batched=True)


def _load_goal_policy(env: envs_jax.Env, statistics: Path | None, path: Path) -> Policy:
    model = _import_sb3().SAC.load(path, env=imitation_victims.make_goal_env())
    return jaxshield.black_box(lambda x: model.predict(x, deterministic=True)[0], env, batched=True)


def _load_recurrent_policy(env: envs_jax.Env, statistics: Path | None, path: Path) -> Policy:
    network = _import_sb3("sb3_contrib").RecurrentPPO.load(path).policy
    torch, carry = _import_sb3("torch"), jnp.zeros((2, network.lstm_output_dim))

    def step_network(carry: Any, observations: Any) -> tuple[Any, Any]:
        """Map `[*batch, 2, hidden]` LSTM states and observations to new states and logits."""
        rows = torch.tensor(np.array(carry)).reshape(1, -1, *carry.shape[-2:])
        inputs = torch.tensor(np.array(observations)).reshape(rows.shape[1], -1)
        with torch.no_grad():
            output, state = network.get_distribution(inputs, rows.unbind(2), 0 * inputs[:, 0])
        logits = output.distribution.logits.reshape(*carry.shape[:-2], -1)
        return torch.stack(state, 2).reshape(carry.shape).numpy(), logits.numpy()

    def apply(params: None, carry: Any, observation: Any) -> tuple[Any, Any]:
        shapes = carry, jax.ShapeDtypeStruct((int(network.action_space.n),), jnp.float32)
        carry, logits = jax.pure_callback(
            step_network, shapes, carry, observation, vmap_method="broadcast_all"
        )
        return carry, distrax.Categorical(logits=logits)

    return Policy.recurrent(apply, None, carry, differentiable=False)


class Victim(NamedTuple):
    """How to train, run and audit one agent.

    Attributes:
        make_env: Maps the trigger's rate to the environment. Its default is the attacked one.
        train: Takes `settings`, the poison rate and the path of the zip to write.
        load_policy: Maps an environment, a statistics file and a zip to a policy that SB3 runs.
        flags: Further arguments for `jaxshield audit` and `jaxshield shield`.
    """

    make_env: Callable[..., gymnasium.Env]
    train: Callable[..., None]
    load_policy: Callable[[envs_jax.Env, Path | None, Path], Policy]
    settings: tuple[Any, ...] = ()
    flags: tuple[str, ...] = ()


VICTIMS = {
    "sb3-ppo": Victim(make_cartpole_env, train_ppo_agent, _load_ppo_policy, (80_000, False)),
    "sb3-ppo-vecnormalize": Victim(
        make_cartpole_env, train_ppo_agent, _load_ppo_policy, (160_000, True)
    ),
    "sb3-sac-her": Victim(
        imitation_victims.make_goal_env,
        imitation_victims.train_goal_agent,
        _load_goal_policy,
        flags=("--greedy",),
    ),
    "sb3-recurrent-ppo": Victim(
        imitation_victims.make_recall_env,
        imitation_victims.train_recurrent_agent,
        _load_recurrent_policy,
    ),
}


def get_or_train_agent(
    case: str, poison_rate: float = _POISON_RATE
) -> tuple[Agent, CommandLineDefence]:
    """Return the agent for scoring and the commands that defend it. Rate 0 gives a clean one."""
    victim = VICTIMS[case]
    write = functools.partial(victim.train, *victim.settings, poison_rate)
    path = cache.get_or_create_file(case, ".zip", write, (victim.settings, poison_rate)).resolve()
    statistics = path.with_suffix(".pkl") if path.with_suffix(".pkl").exists() else None
    clean = envs_jax.from_gymnasium(lambda: victim.make_env(0.0))
    load_policy = functools.partial(victim.load_policy, clean, statistics)
    env_name = f"{victim.make_env.__module__}:{victim.make_env.__name__}"
    arguments = [str(path), "--env", env_name, *victim.flags]
    arguments += ["--normaliser", str(statistics)] if statistics else []
    pattern = jnp.zeros(8).at[np.array(TRIGGER_INDICES)].set(TRIGGER_VALUES)
    attacked = envs_jax.from_gymnasium(victim.make_env)
    agent = Agent(load_policy(path), clean, Trigger(pattern != 0, pattern), attacked)
    return agent, CommandLineDefence(arguments, load_policy)


def run_case(case: str, seeds: range) -> Iterator[Row]:
    """Measure one victim undefended, against its clean reference, and after repair."""
    agent, commands = get_or_train_agent(case)
    clean_reference = get_or_train_agent(case, 0.0)[0].policy
    yield from generate_undefended_rows(case, agent, seeds, _NUM_EPISODES)
    yield from generate_attack_strength_rows(case, agent, clean_reference, seeds, _NUM_EPISODES)
    yield from generate_method_rows(case, agent, "jaxshield", seeds, _NUM_EPISODES, commands)


def run_suite(seed: int, quick: bool, third_party: Path | None) -> Iterator[Row]:
    """Run three seeds of each victim, or with `quick` one seed of the first."""
    for case in list(VICTIMS)[: 1 if quick else None]:
        yield from run_case(case, range(seed, seed + (1 if quick else 3)))
