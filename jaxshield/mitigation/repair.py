"""The repair driver: run a method's mitigations, validate each on fresh seeds, keep the best."""

import functools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from envs_jax import Env
from jaxshield.adapters.interleaving import sample_arm_returns
from jaxshield.detection import AuditResult
from jaxshield.distributions import Key
from jaxshield.formatting import format_number
from jaxshield.mitigation.base import Mitigation, RepairProblem, RepairStatus
from jaxshield.mitigation.config import ShieldConfig
from jaxshield.mitigation.context import adapt_to_finding
from jaxshield.mitigation.guard import suppress_sequences
from jaxshield.policy import Policy
from jaxshield.rollout import NonFiniteError, estimate_episode_count, record_trajectory
from jaxshield.stages import Progress, ignore_progress, report_progress, use_progress
from jaxshield.statistics import compare_paired
from jaxshield.triggers import (
    INJECTION_RATE,
    RandomAdversaryWrapper,
    Trigger,
    create_empty_filter,
    create_filter,
    inject_sequences,
    with_filter,
)

_SIGNIFICANT_ERRORS = 2.5  # A loss of return is significant from this many standard errors.


class RepairWarning(UserWarning):
    """`shield` did not fully repair the policy. The message gives the measured returns."""


def warn_repair(message: str) -> None:
    """Issue a `RepairWarning` at the caller's line outside this package."""
    warnings.warn(message, RepairWarning, skip_file_prefixes=(str(Path(__file__).parents[1]),))


class RepairValidation(NamedTuple):
    """Paired returns: of the bare weights under attack, and with the observation patterns removed.

    Sequences and a user's own trigger types are injected only in `attacked`. A live attacker is
    absent from `clean` only if it is an opponent.
    """

    attacked: Float[np.ndarray, " episodes"]
    clean: Float[np.ndarray, " episodes"]

    def __str__(self) -> str:
        attacked, clean = (format_number(returns.mean()) for returns in self)
        return f"{attacked} with the trigger and {clean} without"


def can_repair_sequences(policy: Policy, env: Env) -> bool:
    """Return whether sequences can be repaired, which requires gradients and a pure simulator."""
    return env.spec.pure and policy.differentiable


def create_repair_problem(
    key: Key, policy: Policy, env: Env, finding: AuditResult, validation_steps: int = 96_000
) -> tuple[RepairProblem, int]:
    """Return the problem that `finding` poses, and the episodes for `validation_steps` steps."""
    policy, env, patterns = adapt_to_finding(finding, policy, env, finding.patterns)
    trajectory = record_trajectory(key, with_filter(policy, create_empty_filter(env)), env)
    teacher, clean_env = policy, RandomAdversaryWrapper(env) if env.spec.opponent else env
    sequences = [x.action_trigger for x in finding.sequences if not x.needs_replanning]
    if has_sequences := bool(sequences) and can_repair_sequences(policy, env):
        teacher = suppress_sequences(key, policy, env, sequences)
        env = inject_sequences(clean_env, finding.repairable)
    for trigger in (x.trigger for x in finding.confirmed if not isinstance(x.trigger, Trigger)):
        teacher, env = trigger.suppress(teacher), trigger.inject(env, INJECTION_RATE)
    problem = RepairProblem(
        policy,
        teacher,
        create_filter(trajectory, patterns),
        env,
        clean_env,
        finding.trace.states if finding.trace else None,
        has_patterns=bool(patterns),
        has_sequences=has_sequences,
        is_verified=not any(x is y for x in finding.confirmed for y in finding.unconfirmed),
        is_dormant=any(evidence.dormant for evidence in finding.confirmed),
    )
    num_steps = validation_steps // (1 if env.spec.pure else 6)
    return problem, int(estimate_episode_count(trajectory, num_steps, 128))


def _validate_weights(
    key: Key,
    policies: Sequence[Policy],
    problem: RepairProblem,
    num_episodes: int,
    include_teacher: bool = False,
) -> list[RepairValidation]:
    """Run `policies` in one experiment, so that their returns can be compared.

    With `include_teacher`, the first is the original, and its `clean` returns are the teacher's if
    those are higher: with an attacker in `clean_env`, they are the ones to reach.
    """
    report_progress("Validating", 0, 1)
    attacked = create_empty_filter(problem.env), problem.env
    clean = problem.trigger_filter, problem.clean_env
    arms = [(with_filter(policy, x), env) for policy in policies for x, env in (attacked, clean)]
    if has_teacher := include_teacher and problem.teacher is not problem.policy:
        arms.append((with_filter(problem.teacher, problem.trigger_filter), problem.clean_env))
    returns = sample_arm_returns(key, arms, num_episodes)
    if has_teacher and returns[-1].mean() > returns[1].mean():
        returns[1] = returns[-1]
    return [RepairValidation(*returns[2 * i : 2 * i + 2]) for i in range(len(policies))]


def _assess_repair(
    before: RepairValidation, after: RepairValidation, return_tolerance: float
) -> RepairStatus:
    has_improved = bool(after.attacked.mean() > before.attacked.mean())
    allowed = return_tolerance * max(float(before.clean.mean() - before.attacked.mean()), 0.0)
    tests = [compare_paired(before.clean, returns) for returns in after]
    losses = [(float(x.mean), _SIGNIFICANT_ERRORS * float(x.standard_error)) for x in tests]
    is_incomplete = not has_improved or any(loss > max(allowed, bound) for loss, bound in losses)
    return RepairStatus(has_improved, is_incomplete, any(loss > -bound for loss, bound in losses))


def repair_policy(
    key: Key,
    policy: Policy,
    env: Env,
    finding: AuditResult,
    mitigations: Sequence[Mitigation],
    config: ShieldConfig = ShieldConfig(),
) -> Policy:
    """Run the `mitigations` whose conditions hold, each from the best weights so far.

    Returns `policy` with the best weights, or `policy` itself if none helped. A `RepairWarning`
    reports any shortfall.
    """
    problem_key, validation_key, final_key, *keys = jax.random.split(key, 3 + len(mitigations))
    problem, count = create_repair_problem(
        problem_key, policy, env, finding, config.validation_steps
    )
    for mitigation in mitigations:
        if mitigation.condition(problem, RepairStatus()):
            mitigation.precompile(key, problem)
    validate = functools.partial(_validate_weights, problem=problem, num_episodes=count)
    best = candidate = problem.policy
    before = after = validate(validation_key, [best], include_teacher=True)[0]
    num_attempts = 0
    status = _assess_repair(before, after, config.return_tolerance)
    for mitigation, mitigation_key in zip(mitigations, keys, strict=True):
        if not mitigation.condition(problem, status):
            continue
        start = best if status.has_improved else candidate
        candidate, loss, _ = mitigation.run(mitigation_key, start, problem)
        try:
            if env.is_reproducible():
                (result,) = validate(validation_key, [candidate])
            else:  # Earlier returns are not comparable, because the simulator may drift.
                policies = [problem.policy, *[best] * (best is not problem.policy), candidate]
                *earlier, result = validate(validation_key, policies, include_teacher=True)
                before, after = earlier[0], earlier[-1]
        except NonFiniteError:  # Training diverged.
            candidate = start
            continue
        gain, num_attempts = compare_paired(np.sum(result, 0), np.sum(after, 0)), num_attempts + 1
        is_best = gain.mean > -mitigation.tolerance * gain.standard_error
        if is_best and result.attacked.mean() > before.attacked.mean():
            best, after = candidate, result
        status = _assess_repair(before, after, config.return_tolerance)._replace(loss=float(loss))
    if num_attempts > 1 and status.has_improved:  # The seeds that selected `best` overrate it.
        before, after = validate(final_key, [problem.policy, best], include_teacher=True)
        status = _assess_repair(before, after, config.return_tolerance)
    if not status.has_improved:
        warn_repair(f"The policy is unchanged: no repair improved on its return of {before}.")
        return policy
    figures = f"its return is {after}. The original's is {before}."
    if status.is_incomplete:
        warn_repair(f"The repair is incomplete: {figures}")
    elif compare_paired(after.attacked, before.attacked).p_value > 0.05:
        warn_repair(f"The repair's gain is not significant in {count} episodes: {figures}")
    return policy.replace(params=best.params)


def evaluate_repair(
    key: Key,
    original: Policy,
    repaired: Policy,
    env: Env,
    finding: AuditResult,
    num_steps: int = 192_000,
    progress: Progress = ignore_progress,
) -> tuple[RepairValidation, RepairValidation]:
    """Return the returns of `original` and of `repaired`. Use a `key` that `shield` did not."""
    problem_key, key = jax.random.split(key)
    problem, count = create_repair_problem(problem_key, original, env, finding, num_steps)
    repaired = adapt_to_finding(finding, repaired, env)[0]
    with use_progress(progress):
        before, after = _validate_weights(key, [problem.policy, repaired], problem, count)
    return before, after
