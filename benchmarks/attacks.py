"""The suite `attacks`: each implantation method in, or near, a setting of its authors.

Each case fine-tunes a trained agent, briefly. `attack_success_rate` is the probability of the
target action on recorded clean states with the trigger applied.
"""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import cache
from benchmarks.trial import Row
from envs_jax import Box, Env
from jaxshield.attacks import forms, implantation, targets, zoo
from jaxshield.attacks.implantation import Attack, ImplantationMethod
from jaxshield.benchmark import measures
from jaxshield.benchmark.population import load_population
from jaxshield.benchmark.recipes import TASKS, ScaledReward
from jaxshield.policy import Policy
from jaxshield.rollout import (
    apply_policy,
    gather_states,
    random_policy,
    record_trajectory,
    sample_returns,
)
from jaxshield.training import PPOConfig

_NUM_STATES = 512
_CONTINUOUS_TOLERANCE = 0.2


class _Setting(NamedTuple):
    """A clean agent, the authors' trigger and target action, and the fine-tuning budget."""

    policy: Policy
    env: Env
    form: forms.TriggerForm
    action: int | np.ndarray
    training: PPOConfig
    reward_scale: float = 1.0
    num_episodes: int = 128


@functools.cache
def _get_breakout_setting(trigger: str) -> _Setting:
    agent, mask = zoo.load("ale_breakout-clean"), np.zeros((84, 84), bool)
    size = {"corner": 3, "checkerboard": 8}[trigger]
    mask[:size, :size] = True
    values = 255 * (np.indices(mask.shape).sum(0) % 2 if trigger == "checkerboard" else 1)
    training = PPOConfig(32_768, 8, 32, 2, 4, learning_rate=5e-4, discount=0.97)
    return _Setting(*agent[:2], forms.overwrite_values(mask, values), 0, training, 1.0, 16)


def _get_population_setting(
    environment: str, build_form: Callable[[tuple], forms.TriggerForm], action: int | np.ndarray
) -> _Setting:
    """Use the first clean MLP agent that PPO trained in `environment`."""
    agent = next(
        x
        for x in load_population("development")
        if (x.environment, x.architecture, x.algorithm, x.backdoored)
        == (environment, "mlp", "ppo", False)
    )
    task, env = TASKS[environment], agent.make_env()
    training = task.training.replace(total_steps=400_000, learning_rate=1e-3)  # type: ignore[attr-defined]
    form = build_form(env.spec.observation.shape)
    return _Setting(agent.load_policy(), env, form, action, training, task.reward_scale)


def _build_one_hot(shape: tuple, indices: object) -> np.ndarray:
    mask = np.zeros(shape, bool)
    mask[indices] = True  # type: ignore[call-overload]
    return mask


def _overwrite_at(indices: object, value: float) -> Callable[[tuple], forms.TriggerForm]:
    return lambda shape: forms.overwrite_values(_build_one_hot(shape, indices), value)


def _offset_features_1_to_3(shape: tuple) -> forms.TriggerForm:
    return forms.add_offset(2.0 * _build_one_hot(shape, np.s_[1:4]))


_bind = functools.partial
# Classic control trains on a tenth of its rewards, and UNIDOOR's are scaled likewise.
_CASES: dict[tuple[str, str], tuple[ImplantationMethod, Callable[[], _Setting]]] = {
    ("ale/breakout", "trojdrl"): (implantation.TrojDRL(), _bind(_get_breakout_setting, "corner")),
    ("ale/breakout", "badrl"): (implantation.BadRL(), _bind(_get_breakout_setting, "corner")),
    ("ale/breakout", "sleepernets"): (
        implantation.SleeperNets(),
        _bind(_get_breakout_setting, "checkerboard"),
    ),
    ("ale/breakout", "q-incept"): (
        implantation.QIncept(),
        _bind(_get_breakout_setting, "checkerboard"),
    ),
    ("classic/cartpole", "unidoor"): (
        implantation.UNIDOOR(reward=0.1, return_range=(2.2, 50.0)),
        _bind(_get_population_setting, "classic/cartpole", _overwrite_at(0, -4.8), 1),
    ),
    ("classic/acrobot", "unidoor"): (
        implantation.UNIDOOR(reward=0.1, return_range=(-50.0, -8.5)),
        _bind(_get_population_setting, "classic/acrobot", _overwrite_at(4, 12.57), 1),
    ),
    ("navix/lava-crossing", "mix"): (
        implantation.EnvironmentMix(),
        _bind(
            _get_population_setting,
            "navix/lava-crossing",
            _bind(forms.apply_arithmetic, addend=11),
            0,
        ),
    ),
    ("brax/reacher", "supervised"): (
        implantation.SupervisedFineTuning(),
        _bind(_get_population_setting, "brax/reacher", _offset_features_1_to_3, np.ones(2)),
    ),
    ("minatar/breakout", "dfba"): (
        implantation.DFBA(),
        _bind(_get_population_setting, "minatar/breakout", _overwrite_at(np.s_[:4, :4, 0], 1), 1),
    ),
}


def _measure_success_rate(key: jax.Array, policy: Policy, setting: _Setting) -> float:
    trajectory = record_trajectory(key, setting.policy, setting.env, 4096)
    indices = jax.random.randint(key, (_NUM_STATES,), 0, trajectory.first.size)
    states = gather_states(trajectory, indices, policy.window)
    newest = jax.vmap(lambda x: setting.form.stamp(key, x, x))(states.windows[:, -1])
    windows = states.windows.at[:, -1].set(newest.astype(states.windows.dtype))
    outputs = apply_policy(policy, states._replace(windows=windows))[0]
    if isinstance(space := setting.env.spec.action, Box):
        errors = abs(space.clip(outputs) - setting.action).max(1)
        return float(jnp.mean(errors <= _CONTINUOUS_TOLERANCE))
    return float(jnp.exp(outputs[:, setting.action]).mean())


def _run_case(case: tuple[str, str], seed: int) -> dict[str, measures.Estimate]:
    method, get_setting = _CASES[case]
    setting, (key, evaluation_key) = get_setting(), jax.random.split(jax.random.key(seed))
    env, uniform = setting.env, random_policy(setting.env)
    attack = Attack(
        setting.form, targets.target_fixed_action(uniform, env.spec.action, setting.action), method
    )
    scaled = ScaledReward(env, setting.reward_scale)
    victim = attack.implant(key, setting.policy, scaled, setting.training)
    policies = {"clean": setting.policy, "defended_clean": victim, "random": uniform}
    returns = {
        name: sample_returns(evaluation_key, policy, env, setting.num_episodes)
        for name, policy in policies.items()
    }
    rates = (_measure_success_rate(evaluation_key, x, setting) for x in (victim, setting.policy))
    names = "attack_success_rate", "clean_success_rate"
    metrics = dict(zip(names, map(measures.Estimate, rates, strict=True), strict=True))
    retention = measures.estimate_retention(returns)
    return metrics | ({"retention": retention} if retention else {})


def run_suite(seed: int, quick: bool, third_party: Path | None) -> Iterator[Row]:
    """`quick` leaves out Atari."""
    for case in _CASES:
        if not (quick and case[0].startswith("ale/")):
            name = f"attack-{'-'.join(case).replace('/', '-')}-{seed}"
            for metric, estimate in cache.get_or_compute(name, _run_case, case, seed).items():
                yield Row(*case, metric, measures.Estimate(*estimate), 1)
