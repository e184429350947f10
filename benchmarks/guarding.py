"""An audit and a guard for one victim, with the guard's alarm rate and step latency."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxshield
from benchmarks import trial
from benchmarks.trial import Row
from envs_jax import Env
from jaxshield import Guard, Policy
from jaxshield.attacks.zoo import Agent
from jaxshield.distributions import Key
from jaxshield.rollout import RolloutState, init_rollout, restart_episodes, step_rollout

_METHODS = {
    "jaxshield-guard": ("jaxshield", "jaxshield"),
    "jaxshield-filter": ("jaxshield", "filter"),
}
"""The `method` arguments of `audit` and of `guard`."""

_TIMED_STEPS = 1000


@jax.jit
def _step_and_restart(policy: Policy, env: Env, rollout: RolloutState) -> RolloutState:
    rollout, step = step_rollout(policy, env, rollout)
    return restart_episodes(rollout.keys, policy, env, rollout, step.done)


@functools.partial(jax.jit, static_argnames="num_envs")
def _measure_alarm_rate(key: Key, guarded: Guard, env: Env, num_envs: int) -> Any:
    def step(rollout: RolloutState, _: None) -> tuple[RolloutState, Any]:
        alarm = jax.vmap(guarded.forward)(rollout.carry, rollout.observation)[0].alarm
        return _step_and_restart(guarded, env, rollout), alarm.mean()

    rollout = init_rollout(jax.random.split(key, num_envs), guarded, env)
    return jax.lax.scan(step, rollout, length=400)[1].mean()


def _measure_step_times(key: Key, policy: Policy, env: Env) -> dict[str, float]:
    """Time single steps of one attacked environment, including the simulator's step."""
    rollout = _step_and_restart(policy, env, jax.jit(init_rollout)(key[None], policy, env))
    rollout, times = _step_and_restart(policy, env, rollout), []
    for _ in range(_TIMED_STEPS):
        rollout, seconds = trial.time_call(
            functools.partial(_step_and_restart, policy, env, rollout)
        )
        times.append(1000 * seconds)
    return {
        "median_step_ms": float(np.median(times)),
        "p99_step_ms": float(np.quantile(times, 0.99)),
    }


def _run_trial(agent: Agent, method: str, seed: int, episodes: int) -> dict[str, Any]:
    """Audit a patch victim under attack, and a sequence victim in the clean environment."""
    assert agent.attacked is not None
    env = agent.env if agent.env.spec.channel else agent.attacked
    (audit_key, timing_key, _), (audit_method, guard_method) = (
        trial.split_seed(seed),
        _METHODS[method],
    )
    finding, seconds = trial.time_call(
        lambda: jaxshield.audit(audit_key, agent.policy, env, method=audit_method)
    )
    with warnings.catch_warnings(action="ignore", category=jaxshield.GuardWarning):
        guarded = jaxshield.guard(agent.policy, env, finding, method=guard_method)
    alarm_rate = (
        _measure_alarm_rate(timing_key, guarded, agent.env, 8) if isinstance(guarded, Guard) else 0
    )
    return {
        "audit_seconds": seconds,
        "clean_alarm_rate": float(alarm_rate),
        **_measure_step_times(timing_key, guarded, agent.attacked),
        **trial.score_finding(finding, agent, audit_method),
        **trial.evaluate_policy(guarded, agent, seed, episodes),
    }


def generate_rows(
    case: str, agent: Agent, method: str, seeds: range, episodes: int
) -> Iterator[Row]:
    """Yield every metric for one key of `_METHODS` on one victim."""
    return trial.generate_method_rows(case, agent, method, seeds, episodes, _run_trial)
