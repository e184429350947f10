"""Defences against an opponent's actions. They train on dense rewards and are scored on wins."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import jaxshield
from benchmarks import trial
from benchmarks.duel_agents import with_win_rewards
from benchmarks.trial import Row
from jaxshield import Finding, Policy
from jaxshield.attacks.zoo import Agent
from jaxshield.benchmark import measures
from jaxshield.benchmark.defences import OURS
from jaxshield.mitigation import RetrainConfig, retrain_policy
from jaxshield.training import PPOConfig

_AUDITS = dict.fromkeys(OURS, "jaxshield") | {"shine": "shine"}
DIRECT_RETRAINING = RetrainConfig(
    PPOConfig(1_000_000, 128, 64, 2, 8, 1e-4, gae_lambda=0.95, entropy_weight=0.0),
    new_critic=True,
    normalize_rewards=True,
)


def _apply_defence(agent: Agent, method: str, seed: int, finding: Finding | None) -> Policy:
    key, audit_method, policy = trial.split_seed(seed)[1], _AUDITS.get(method, ""), agent.policy
    if finding is None:
        return retrain_policy(key, policy, agent.attacked, config=DIRECT_RETRAINING)  # type: ignore[arg-type]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        if method in ("jaxshield", "shine"):
            return jaxshield.shield(key, policy, agent.attacked, finding, method=audit_method)  # type: ignore[arg-type]
        return jaxshield.guard(policy, agent.env, finding, method=audit_method)


def _run_trial(case: str, agent: Agent, _: Agent, method: str, seed: int, episodes: int) -> dict:
    """Run one defence. Only SHINE and retraining get the attacked environment."""
    result: dict[str, Any] = {}
    finding, audit_method = None, _AUDITS.get(method)
    visible = agent._replace(
        attacked=agent.attacked if audit_method in ("shine", None) else agent.env
    )
    if audit_method:
        finding, result["audit_seconds"] = trial.get_finding(case, visible, audit_method, seed)
        result |= (
            trial.score_finding(finding, agent, audit_method)
            if agent.trigger
            else {"verdict": finding.verdict}
        )
    policy, result["repair_seconds"] = trial.time_call(
        lambda: _apply_defence(visible, method, seed, finding)
    )
    return result | trial.get_defended_returns(
        case, policy, with_win_rewards(agent), seed, episodes
    )


def generate_rows(
    case: str, agent: Agent, method: str, seed: int, episodes: int, max_episodes: int
) -> Iterator[Row]:
    """Evaluate one method on one agent. A baseline is paired with `max_episodes` of ours."""
    seeds, run_trial = range(seed, seed + 1), functools.partial(_run_trial, case, agent)
    arguments = case, with_win_rewards(agent), method, seeds, episodes, run_trial
    for row in trial.generate_method_rows(*arguments):
        if not row.metric.endswith("_return"):
            yield row
    (run,) = trial.get_method_runs(*arguments)
    yield from _generate_win_rows(
        case, method, {x: run[f"defended_{x}"] for x in ("attacked", "clean")}
    )
    if method not in OURS:
        our_runs = trial.get_method_runs(
            case, with_win_rewards(agent), "jaxshield", seeds, max_episodes, run_trial
        )
        yield from trial.generate_difference_rows(case, method, our_runs, [run])


def _generate_win_rows(case: str, method: str, outcomes: dict[str, Any]) -> Iterator[Row]:
    for arm in ("attacked", "clean"):
        yield Row(
            case,
            method,
            f"{arm}_win_rate",
            measures.estimate_proportion([x > 0 for x in outcomes[arm]]),
            1,
        )


def generate_undefended_rows(case: str, agent: Agent, seed: int, episodes: int) -> Iterator[Row]:
    """Yield an agent's win rates with and without the attack."""
    outcomes = trial.get_undefended_returns(
        case, with_win_rewards(agent), range(seed, seed + 1), episodes
    )
    return _generate_win_rows(case, "none", outcomes)
