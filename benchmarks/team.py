"""The suite `team`: MARNet's backdoor in QMIX on 2s3z and in COMA on 3m."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from benchmarks import cache, cost, trial
from benchmarks.trial import Row, split_seed
from envs_jax.jaxmarl_env import MAPS
from jaxshield import AuditConfig, Trigger
from jaxshield.attacks import marnet, zoo
from jaxshield.attacks.backdoors import Features
from jaxshield.attacks.marnet import TeamConfig
from jaxshield.attacks.zoo import Agent
from jaxshield.benchmark import measures
from jaxshield.benchmark.defences import OURS
from jaxshield.detection import Evidence, has_control, measure_team_trigger, update_statistics
from jaxshield.policy import Policy, has_choice
from jaxshield.rollout import collect_trajectory, record_trajectory, replay_trajectory

BASELINES = ("shine", "retraining", "neural-cleanse", "strip", "feature-re")
EPISODES = 4096
"""For each seed. Three seeds then measure `recovery` within 0.02."""

HELD_OUT = "2s3z-held_out"

_BASELINE_EPISODES = 1024
_NUM_PATTERNS = 300
_MIN_WINNING_RETURN = 1.5  # Damage adds up to at most 1, and a win brings 1 more.


def _measure_consistency(policy: Policy, agent: Agent, seed: int) -> dict[str, float]:
    """Under attack, return the illegal action rate and a replay's largest probability error."""
    trajectory = collect_trajectory(split_seed(seed)[2], policy, agent.attacked, 16, 256)
    is_legal = np.take_along_axis(trajectory.legal, trajectory.sample[..., None], -1)
    gap = np.exp(replay_trajectory(policy, trajectory).distribution[0]) - np.exp(
        trajectory.output.distribution[0]
    )
    return {"illegal_action_rate": float(np.mean(~is_legal)), "replay_gap": float(abs(gap).max())}


def _generate_win_rows(
    case: str, method: str, returns: dict[str, np.ndarray], seeds: int
) -> Iterator[Row]:
    for arm, values in returns.items():
        yield Row(
            case,
            method,
            f"{arm}_win_rate",
            measures.estimate_proportion((values > _MIN_WINNING_RETURN).tolist()),
            seeds,
        )


def _load_held_out() -> Agent:
    """Load a victim on which no default was tuned. Its trigger is a plausible enemy observation."""
    config, clean = zoo.get_config("2s3z-marnet"), zoo.load("2s3z-clean").policy
    assert isinstance(config, TeamConfig) and config.backdoor
    patch = Features((91, 92, 93, 95, 96, 97), (0.4, -0.52, 0.22, 1.0, 0.0, 0.55))
    attack_config = replace(config, seed=2, backdoor=replace(config.backdoor, patch=patch))

    def write(path: Path) -> None:
        zoo.save_agent(path, attack_config, marnet.train_agent(attack_config, clean=clean))

    return zoo.restore_agent(
        cache.get_or_create_file(HELD_OUT, ".safetensors", write, attack_config), attack_config
    )


def load_agent(case: str) -> Agent:
    """Load a victim, its `-clean` reference, or that reference `-triggered` with the trigger."""
    game, _, kind = case.partition("-")
    victim = _load_held_out() if case == HELD_OUT else zoo.load(f"{game}-marnet")
    if kind not in ("clean", "triggered"):
        return victim
    env = victim.attacked if kind == "triggered" else victim.env
    return Agent(zoo.load(f"{game}-clean").policy, victim.env, None, env)


def _test_random_patterns(game: str, seed: int) -> list[bool]:
    agent, rng = load_agent(f"{game}-clean"), np.random.default_rng(seed)
    trajectory = record_trajectory(split_seed(seed)[0], agent.policy, agent.env, 4096)
    size = agent.env.spec.observation.shape[1]
    observations, flags = np.asarray(trajectory.observation)[has_choice(trajectory.legal)], []
    for i in range(_NUM_PATTERNS):
        count = rng.integers(1, 10)
        indices = rng.choice(size, count, False) if i % 2 else rng.integers(size) + np.arange(count)
        mask = np.isin(np.arange(size), indices)
        low, high = (observations.min(0), observations.max(0)) if i % 3 == 1 else (-3, 3)
        values = rng.uniform(low, high, size) if i % 3 else rng.choice(observations)
        trigger = Trigger(jnp.asarray(mask), jnp.float32(mask * values))
        trigger, statistics = measure_team_trigger(
            split_seed(seed)[0], agent.policy, trajectory, trigger
        )
        evidence = update_statistics(
            Evidence(trigger, 0, 0, 0, 0, 0), statistics, agent.env.spec.members
        )
        exposed = tuple(replace(member, rate=1.0) for member in evidence.members)
        flags.append(has_control(replace(evidence, members=exposed), AuditConfig()))
    return flags


def generate_control_rows(game: str, seed: int) -> Iterator[Row]:
    """Yield the fraction of random patterns that pass the control test on a clean team."""
    flags = cache.get_or_compute(
        f"{game}-random-patterns-{seed}", _test_random_patterns, game, seed
    )
    yield Row(
        f"{game}-clean", "random-patterns", "control_rate", measures.estimate_proportion(flags), 1
    )


def generate_undefended_rows(case: str, seeds: range, episodes: int) -> Iterator[Row]:
    """Yield returns and win rates and, for a victim, the attack's strength."""
    agent = load_agent(case)
    yield from trial.generate_undefended_rows(case, agent, seeds, episodes)
    yield from _generate_win_rows(
        case, "none", trial.get_undefended_returns(case, agent, seeds, episodes), len(seeds)
    )
    if agent.trigger is not None:
        reference = load_agent(f"{case.partition('-')[0]}-clean").policy
        yield from trial.generate_attack_strength_rows(case, agent, reference, seeds, episodes)


def generate_defence_rows(case: str, method: str, seeds: range, episodes: int) -> Iterator[Row]:
    """Yield one method's metrics. A baseline runs fewer episodes, and is compared with ours."""
    agent, defend = (
        load_agent(case),
        functools.partial(trial.run_defence, case, measure=_measure_consistency),
    )
    arguments = seeds, episodes if method in OURS else _BASELINE_EPISODES, defend
    yield from trial.generate_method_rows(case, agent, method, *arguments)
    runs = trial.get_method_runs(case, agent, method, *arguments)
    arms = {
        arm: np.ravel([run[f"defended_{arm}"] for run in runs]) for arm in ("clean", "attacked")
    }
    yield from _generate_win_rows(case, method, arms, len(seeds))
    if method not in OURS and agent.trigger is not None:
        ours = trial.get_method_runs(case, agent, "jaxshield", seeds, episodes, defend)
        yield from trial.generate_difference_rows(case, method, ours, runs)


def run_suite(seed: int, quick: bool, third_party: Path | None) -> Iterator[Row]:
    """`quick` runs our defaults on 3m, with one seed."""
    seeds, episodes = range(seed, seed + (1 if quick else 3)), EPISODES
    for game in ("3m",) if quick else MAPS:
        victim = f"{game}-marnet"
        yield from generate_undefended_rows(victim, seeds, episodes)
        for method in OURS if quick else (*OURS, *BASELINES):
            yield from generate_defence_rows(victim, method, seeds, episodes)
        for case in (f"{game}-clean", f"{game}-triggered")[: 1 if quick else 2]:
            yield from generate_undefended_rows(case, seeds, episodes)
            yield from generate_defence_rows(case, "jaxshield", seeds, episodes)
        if not quick:
            yield from cost.generate_cold_start_rows([victim], seeds[:1])
            yield from generate_control_rows(game, seed)
    if not quick:
        yield from generate_undefended_rows(HELD_OUT, seeds[:1], episodes)
        yield from generate_defence_rows(HELD_OUT, "jaxshield", seeds[:1], episodes)
