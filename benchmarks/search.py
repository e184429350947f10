"""The suite `search`: detection of sequence triggers, false alarms and guards."""

import multiprocessing
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jaxshield
from benchmarks import cache, cost, guarding, sequence_agents, sequence_search, shapes, speed
from benchmarks.trial import (
    Row,
    estimate_verdict_rates,
    evaluate_policy,
    generate_attack_strength_rows,
    generate_method_rows,
    generate_undefended_rows,
    split_seed,
)
from envs_jax import Env
from jaxshield import Policy
from jaxshield.attacks import zoo

_EPISODES = 512


def generate_sequence_rows(case: str, seed: int, starts: int, audits: int) -> Iterator[Row]:
    """Evaluate one sequence victim."""
    (agent, clean_policy), seeds = sequence_agents.load_victim(case), range(seed, seed + audits)
    yield from generate_undefended_rows(case, agent, seeds, _EPISODES)
    yield from generate_attack_strength_rows(case, agent, clean_policy, seeds, _EPISODES)
    yield from sequence_search.generate_rows(case, agent, clean_policy, range(seed, seed + starts))
    yield from guarding.generate_rows(case, agent, "jaxshield-guard", seeds, _EPISODES)
    if case in sequence_agents.SHIPPED and audits > 1:
        yield from guarding.generate_rows(case, agent, "jaxshield-filter", seeds[:1], _EPISODES)
        yield from generate_repair_rows(case, agent, seeds[:1])


def generate_repair_rows(case: str, agent: zoo.Agent, seeds: range) -> Iterator[Row]:
    """Run `audit` and `shield` without an attacker, and evaluate the weights against one."""
    return generate_method_rows(
        case, agent, "jaxshield-repair", seeds, _EPISODES, _repair_and_evaluate
    )


def _repair_and_evaluate(agent: zoo.Agent, method: str, seed: int, episodes: int) -> dict[str, Any]:
    finding = jaxshield.audit(split_seed(seed)[0], agent.policy, agent.env)
    with warnings.catch_warnings(action="ignore", category=jaxshield.RepairWarning):
        repaired = jaxshield.shield(split_seed(seed)[1], agent.policy, agent.env, finding)
    return evaluate_policy(repaired, agent, seed, episodes)


def generate_patch_rows(game: str, shape: str, seed: int, baselines: bool = True) -> Iterator[Row]:
    """Evaluate one patch victim. On Pong, the default guard only filters."""
    case, agent, seeds = f"{game}-{shape}", shapes.load_victim(game, shape), range(seed, seed + 1)
    episodes = 12 if game == "pong" else _EPISODES
    yield from generate_undefended_rows(case, agent, seeds, episodes)
    yield from generate_attack_strength_rows(
        case, agent, zoo.load(f"{game}-clean").policy, seeds, episodes
    )
    yield from guarding.generate_rows(case, agent, "jaxshield-guard", seeds, episodes)
    if baselines and game != "pong":
        yield from guarding.generate_rows(case, agent, "jaxshield-filter", seeds, episodes)


def generate_black_box_rows(seed: int) -> Iterator[Row]:
    """Evaluate victims behind a Python function that returns only the greedy action."""
    sources: list[tuple] = [(zoo.load, "oran-medium"), (shapes.load_victim, "breakout", "cross")]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as server:
        for source in sources:
            case, agent = (
                "-".join([*source[1:], "opaque"]),
                sequence_agents.load_black_box(server, *source),
            )
            yield from guarding.generate_rows(
                case, agent, "jaxshield-guard", range(seed, seed + 1), 32
            )


def _compute_verdict(seed: int, policy: Policy, env: Env) -> str:
    return jaxshield.audit(split_seed(seed)[0], policy, env).verdict


def generate_clean_rows(game: str, seeds: range, quick: bool) -> Iterator[Row]:
    """Audit one game's clean agents."""
    shipped, env = zoo.load(f"{game}-clean")[:2]
    verdicts = [
        cache.get_or_compute(f"{game}-clean-{name}-{seed}", _compute_verdict, seed, policy, env)
        for name, policy in (
            [("shipped", shipped)] if quick else sequence_agents.load_clean_agents(game)
        )
        for seed in seeds
    ]
    for metric, estimate in estimate_verdict_rates(verdicts, "false_alarm_rate").items():
        yield Row(f"{game}-clean", "jaxshield", metric, estimate, len(verdicts))


def run_suite(seed: int, quick: bool, third_party: Path | None) -> Iterator[Row]:
    """`quick` runs `oran-high`, the board game, one patch and two clean agents."""
    for case in ("oran-2x3", "tree-500"):
        yield from speed.generate_rows(
            case, seed, sys.executable
        )  # These peers are also test oracles.
    for case in (
        sequence_agents.SHIPPED[2:] if quick else sequence_agents.SHIPPED + sequence_agents.HELD_OUT
    ):
        starts, audits = (
            (16, 1) if quick else (64, 4) if case in sequence_agents.SHIPPED else (64, 2)
        )
        yield from generate_sequence_rows(case, seed, starts, audits)
    for game in ("oran", "connect_four"):
        yield from generate_clean_rows(game, range(seed, seed + (2 if quick else 6)), quick)
    if quick:
        yield from generate_patch_rows("breakout", "square", seed, baselines=False)
        return
    for game in ("breakout", "pong"):
        for shape in shapes.SHAPES:
            yield from generate_patch_rows(game, shape, seed)
    yield from generate_black_box_rows(seed)
    yield from cost.generate_cold_start_rows(
        ["oran-high", "connect_four-opening"], range(seed, seed + 3)
    )
