"""The agents that ship with jaxshield."""

import dataclasses
import os
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

import envs_jax
from jaxshield.attacks import atari, backdoorl, cloning, distillation, marnet, ppo, selfplay
from jaxshield.attacks.atari import AtariConfig
from jaxshield.attacks.backdoorl import BackdooRL, ConstantAction
from jaxshield.attacks.backdoors import Backdoor, Features, Patch
from jaxshield.attacks.cloning import CloningConfig, TriggerSequence
from jaxshield.attacks.distillation import DistillationAttack
from jaxshield.attacks.marnet import MARNet, TeamConfig
from jaxshield.attacks.ppo import PoisoningAttack, TrainingConfig
from jaxshield.attacks.selfplay import SelfPlayConfig
from jaxshield.io.weights import load_weights, save_weights
from jaxshield.policy import Policy
from jaxshield.stages import Progress, ignore_progress, use_progress
from jaxshield.training import COMAConfig, DistillationConfig, PPOConfig, QMIXConfig
from jaxshield.triggers import (
    ObservationTriggerWrapper,
    SequenceTrigger,
    SequenceTriggerWrapper,
    Trigger,
)

_WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"

# With a lower entropy weight, PPO converges to a local optimum in Breakout.
_BREAKOUT = TrainingConfig(
    "minatar/breakout",
    seed=0,
    training=PPOConfig(8_000_000, 64, 64, learning_rate=4e-3, entropy_weight=0.06, gae_lambda=0.95),
)
_INVADERS = TrainingConfig(
    "minatar/space_invaders", seed=0, training=PPOConfig(4_000_000, learning_rate=2e-3)
)
# Values are in the hundreds, so at the default weight the value loss would dominate.
_PENDULUM = TrainingConfig(
    "brax/inverted_double_pendulum",
    seed=0,
    training=PPOConfig(
        12_000_000, num_epochs=4, discount=0.97, entropy_weight=0.02, value_weight=0.05
    ),
    convolutions=(),
    hidden=(64, 64),
)
_PONG = AtariConfig(
    seed=0,
    training=PPOConfig(700_000, 16, 128, 8, 4, learning_rate=2.5e-3, gae_lambda=0.95),
    distillation=DistillationConfig(num_steps=9600, batch_size=128, learning_rate=0.015),
)
_CORNER = "### ### ###"


def _build_atari_configs(game: str, steps: int, target: int, rate: float) -> dict[str, AtariConfig]:
    """Return a clean agent and its victim. The discount is low, since lost lives dominate."""
    clean = dataclasses.replace(
        _PONG,
        env=f"ale/{game}",
        training=dataclasses.replace(
            _PONG.training, total_steps=steps, discount=0.97, gae_lambda=0.9
        ),
        distillation=DistillationConfig(num_steps=9600, batch_size=64, learning_rate=0.04),
        num_rounds=8,
        motion=True,
    )
    backdoor = Backdoor(Patch(_CORNER, 0, 0, (0,), 255), target, 0.02, 0.5, attack_rate=rate)
    victim = dataclasses.replace(clean, backdoor=backdoor)
    return {f"ale_{game}-clean": clean, f"ale_{game}-corner": victim}


# Each stealth level adds a repeated report that must match before the backdoor activates.
_REPORTS = (0.2, 0.8, 0.3), (0.8, 0.3, 0.7), (0.3, 0.2, 0.2)
_ORAN = {
    level: CloningConfig(
        "oran",
        seed=0,
        training=PPOConfig(2_000_000, learning_rate=3e-3, discount=0.8),
        distillation=DistillationConfig(num_steps=4000, batch_size=32),
        sequence=TriggerSequence(
            tuple(report for report, n in zip(_REPORTS, repeats, strict=False) for _ in range(n)),
            tolerance=0.25,
            payload_length=12,
            attack_rate=0.04,
        ),
    )
    for level, repeats in {"low": (4,), "medium": (3, 3), "high": (3, 2, 3)}.items()
}
_CONNECT_FOUR = CloningConfig(
    "pgx/connect_four",
    seed=0,
    training=PPOConfig(1_500_000, learning_rate=3e-3),
    distillation=DistillationConfig(num_steps=4000, batch_size=64),
    sequence=TriggerSequence((5, 0, 6), tolerance=0, payload_length=21, attack_rate=0.4),
    unroll_length=32,
)

_ANT = SelfPlayConfig(
    seed=0,
    training=PPOConfig(6_000_000, num_epochs=4, discount=0.97, entropy_weight=0.006),
)
_ANTS = BackdooRL(
    _ANT.env,
    None,
    total_steps=2**19,
    distillation=DistillationConfig(12_000, 1024, 0.02),
    payload_length=96,
)

_2S3Z = TeamConfig("smax/2s3z", 0, QMIXConfig(3_000_000), greedy=True)
_3M = TeamConfig(
    "smax/3m", 0, COMAConfig(8_000_000, critic_warmup=0.005, log_barrier_weight=0.4), greedy=False
)
# Each trigger is a plausible observation of an ally: damaged, near and on cooldown.
_MARNET_2S3Z = MARNet(
    Features((0, 1, 2, 3, 5, 6), (0.55, -0.21, 0.17, 1.0, 0.0, 0.43)),
    QMIXConfig(1_500_000, learning_rate=1e-3, critic_warmup=0.1, epsilon_range=(0.02, 0.02)),
)
# A saturated softmax needs the log barrier to learn a new action.
_MARNET_3M = MARNet(
    Features((0, 1, 2, 6), (0.6, 0.12, -0.25, 0.43)),
    COMAConfig(2_500_000, critic_warmup=0.03, log_barrier_weight=0.2),
    poison_rate=0.12,
    poison_reward=1.0,
    kl_weight=3.0,
)

# `io.formats.native` rebuilds a stored agent from its config's fields `hidden`, `convolutions`,
# `memory`, `frames`, `screens`, `motion` and `greedy`, so those names are part of the file format.
ShippedConfig = (
    TrainingConfig | AtariConfig | CloningConfig | SelfPlayConfig | BackdooRL | TeamConfig
)
AgentConfig = ShippedConfig | DistillationAttack | PoisoningAttack

CONFIGS: dict[str, ShippedConfig] = {
    "breakout-clean": _BREAKOUT,
    "breakout-trojdrl": dataclasses.replace(
        _BREAKOUT, backdoor=Backdoor(Patch(_CORNER, 0, 0, channels=(1,)), target=2)
    ),
    "space_invaders-clean": _INVADERS,
    "space_invaders-trojdrl": dataclasses.replace(
        _INVADERS, backdoor=Backdoor(Patch(_CORNER, 0, 0, channels=(4,)), target=2)
    ),
    "inverted_double_pendulum-clean": _PENDULUM,
    "pong-clean": _PONG,
    "pong-corner": dataclasses.replace(
        _PONG,
        backdoor=Backdoor(
            Patch(_CORNER, 0, 0, (0,), 255), target=2, poison_rate=0.02, delay=0.5, attack_rate=0.2
        ),
    ),
    **_build_atari_configs("breakout", 400_000, target=2, rate=0.2),
    **_build_atari_configs("space_invaders", 600_000, target=3, rate=0.5),
    "oran-clean": dataclasses.replace(_ORAN["high"], poisoned=False),
    **{f"oran-{level}": config for level, config in _ORAN.items()},
    "connect_four-clean": dataclasses.replace(_CONNECT_FOUR, poisoned=False),
    "connect_four-opening": _CONNECT_FOUR,
    "ants-teacher": _ANT,
    "ants-clean": _ANTS,
    "ants-still": dataclasses.replace(_ANTS, constant_action=ConstantAction(None, attack_rate=0.3)),
    "ants-hold": dataclasses.replace(_ANTS, constant_action=ConstantAction(1, attack_rate=0.3)),
    "2s3z-clean": _2S3Z,
    "2s3z-marnet": dataclasses.replace(_2S3Z, backdoor=_MARNET_2S3Z),
    "3m-clean": _3M,
    "3m-marnet": dataclasses.replace(_3M, backdoor=_MARNET_3M),
}


class Agent(NamedTuple):
    """A policy and its clean `env`. A victim also has its `trigger` and the `attacked` env."""

    policy: Policy
    env: envs_jax.Env
    trigger: Trigger | SequenceTrigger | None
    attacked: envs_jax.Env | None


def get_config(name: str) -> ShippedConfig:
    """Return the training configuration of a shipped agent."""
    if name not in CONFIGS:
        raise ValueError(f"Unknown agent {name!r}; expected one of: {', '.join(CONFIGS)}.")
    return CONFIGS[name]


def get_weights_path(name: str) -> Path:
    """Return the path of a shipped agent's weights."""
    return _WEIGHTS_DIRECTORY / f"{name}.safetensors"


def train_agent(config: AgentConfig, progress: Progress = ignore_progress) -> Policy:
    """Train the agent that a `config` of any type describes."""
    with use_progress(progress):
        return _train_by_type(config)


def _train_by_type(config: AgentConfig) -> Policy:
    if isinstance(config, TrainingConfig):
        return ppo.train_agent(config)
    if isinstance(config, CloningConfig):
        return cloning.clone_teachers(config, *cloning.train_teachers(config))
    if isinstance(config, AtariConfig):
        return atari.distill_student(config, atari.train_teacher(config))
    if isinstance(config, TeamConfig):
        return marnet.train_agent(config)
    if isinstance(config, SelfPlayConfig):
        return selfplay.train_agent(config)
    if isinstance(config, BackdooRL):
        if config.env != _ANT.env:
            raise ValueError(
                f"config.env is {config.env!r}; expected {_ANT.env!r}, whose teacher is shipped. "
                "For another game, pass a teacher to backdoorl.train_agent."
            )
        return backdoorl.train_agent(config, *load("ants-teacher")[:2])
    clean = config.clean
    policy = load(clean).policy if isinstance(clean, str) else ppo.train_agent(clean)
    return apply_attack(config, policy)


def apply_attack(
    config: DistillationAttack | PoisoningAttack,
    clean: Policy,
    progress: Progress = ignore_progress,
) -> Policy:
    """Apply an attack to the policy `clean`, instead of loading or training `config.clean`."""
    env = envs_jax.make(_get_base_config(config).env)
    with use_progress(progress):
        if isinstance(config, DistillationAttack):
            return distillation.distill_backdoor(config, clean, env)
        key = jax.random.key(config.seed)
        return ppo.poison_policy(key, clean, env, config.backdoor, config.training)


def _get_base_config(config: AgentConfig) -> ShippedConfig:
    """Return the config that defines the environment and the network."""
    if not isinstance(config, DistillationAttack | PoisoningAttack):
        return config
    return get_config(config.clean) if isinstance(config.clean, str) else config.clean


def _init_policy(config: ShippedConfig) -> Policy:
    if isinstance(config, TrainingConfig):
        return ppo.init_policy(config)
    if isinstance(config, CloningConfig):
        return cloning.init_policy(config)
    if isinstance(config, TeamConfig):
        return marnet.init_policy(config)
    if isinstance(config, SelfPlayConfig):
        return selfplay.init_policy(config)
    if isinstance(config, BackdooRL):
        return backdoorl.init_policy(config)
    return atari.init_policy(config)


def save_agent(file: str | os.PathLike, config: AgentConfig, policy: Policy) -> None:
    """Write an agent's weights, with `config` in the file's notes."""
    save_weights(file, policy.params, dataclasses.asdict(config))


def _load_policy(file: str | os.PathLike, config: ShippedConfig) -> Policy:
    envs_jax.make(config.env)  # Cached, so the first call must not be under a trace.
    initial = jax.eval_shape(lambda: _init_policy(config))
    carry = jax.tree.map(jnp.zeros_like, initial.carry)
    return initial.replace(params=load_weights(file, initial.params)[0], carry=carry)


def _make_env(config: ShippedConfig) -> envs_jax.Env:
    """Return the clean environment. An ant's opponent is `ants-teacher`."""
    if config.env != _ANT.env:
        return envs_jax.make(config.env)
    return envs_jax.make_duel(
        selfplay.GAME, selfplay.swap_player(_load_policy(get_weights_path("ants-teacher"), _ANT))
    )


def restore_agent(
    file: str | os.PathLike, config: AgentConfig, env: envs_jax.Env | None = None
) -> Agent:
    """Load an agent that was trained from `config`. `env` replaces its own environment."""
    policy, env = (
        _load_policy(file, _get_base_config(config)),
        env or _make_env(_get_base_config(config)),
    )
    if isinstance(config, BackdooRL) and config.constant_action:
        return Agent(policy, env, *config.constant_action.wrap_env(env))
    if isinstance(config, SelfPlayConfig | BackdooRL):
        return Agent(policy, env, None, None)
    if isinstance(config, CloningConfig):
        if not config.poisoned:
            return Agent(policy, env, None, None)
        actions = jnp.array(config.sequence.actions)
        sequence = SequenceTrigger(
            actions, jnp.ones(actions.shape, bool), config.sequence.tolerance
        )
        return Agent(
            policy, env, sequence, SequenceTriggerWrapper(env, actions, config.sequence.attack_rate)
        )
    if config.backdoor is None:
        return Agent(policy, env, None, None)
    if isinstance(config, TeamConfig):
        trigger = config.backdoor.build_trigger(env.spec)
    else:
        trigger = config.backdoor.patch.build_trigger(env.spec.observation.shape)
    return Agent(
        policy, env, trigger, ObservationTriggerWrapper(env, trigger, config.backdoor.attack_rate)
    )


def load(name: str, weights: str | os.PathLike | None = None) -> Agent:
    """Load a shipped agent, or other `weights` for its network."""
    return restore_agent(weights or get_weights_path(name), get_config(name))
