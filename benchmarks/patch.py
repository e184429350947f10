"""The suite `patch`: every defence against every victim of a patch, and against clean agents."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxshield
from benchmarks import actions, cache, cost, held_out, residual_backdoor, trial, victims
from benchmarks.trial import Row, estimate_verdict_rates, split_seed
from envs_jax import Box
from jaxshield import Trigger
from jaxshield.attacks import zoo
from jaxshield.benchmark import measures
from jaxshield.benchmark.defences import DEFENCES, OURS, USER_DEFENCES
from jaxshield.rollout import sample_returns
from jaxshield.triggers import ObservationTriggerWrapper

MINATAR = ("breakout", "space_invaders")
SHIPPED = [f"{game}-trojdrl" for game in MINATAR]
CLEAN = "clean"
"""A pseudo-attack: the clean reference, under the trigger of the game's first attack."""

EPISODES = 512
SEEDS = 3

_QUICK_EPISODES = 64
_REDUCED_EPISODES = {"jaxshield-guard": 128, "strip": 128}  # Many forward passes a step.
_PHYSICS_EPISODES = 16  # Each alarm costs the guard some 300 steps of physics.
_HELD_OUT_METHODS = ("jaxshield", "none", "retraining", "shine")
_PATCH_RATE = 0.2


@functools.cache
def _load_agent(game: str, attack: str) -> zoo.Agent:
    if attack != CLEAN:
        return victims.load_victim(game, attack)
    reference = zoo.load(f"{game}-clean")
    return reference._replace(attacked=_load_agent(game, victims.ATTACKS[0]).attacked)


def _get_case_name(game: str, attack: str) -> str:
    """A shipped victim keeps its name in the zoo."""
    shipped = attack != CLEAN and (game, attack) not in victims.CONFIGS
    return f"{game}-{'trojdrl' if shipped else attack}"


def _get_seeds(method: str, seed: int, max_seeds: int) -> range:
    return range(seed, seed + (max_seeds if method in (*OURS, "none") else 1))


def _get_episode_count(method: str, quick: bool, agent: zoo.Agent) -> int:
    if method == "jaxshield-guard" and isinstance(agent.env.spec.action, Box):
        return _PHYSICS_EPISODES
    if quick and method not in ("jaxshield", "none"):
        return _QUICK_EPISODES
    return _REDUCED_EPISODES.get(method, EPISODES)


def _build_runner(case: str) -> Callable[..., dict[str, Any]]:
    def run_method(agent: zoo.Agent, method: str, seed: int, episodes: int) -> dict[str, Any]:
        def measure(*args: Any) -> dict[str, float]:
            repaired = method == "jaxshield" and agent.trigger is not None
            return actions.measure_actions(*args) | (
                residual_backdoor.measure_residual_backdoor(*args) if repaired else {}
            )

        return trial.run_defence(case, agent, method, seed, episodes, measure)

    return run_method


def _generate_method_rows(
    case: str, agent: zoo.Agent, method: str, seeds: range, episodes: int
) -> Iterator[Row]:
    return trial.generate_method_rows(case, agent, method, seeds, episodes, _build_runner(case))


def _generate_difference_rows(
    case: str, agent: zoo.Agent, method: str, seeds: range, episodes: int
) -> Iterator[Row]:
    """Yield paired tests of `jaxshield` against a method, on the episodes that both ran."""
    theirs = trial.get_method_runs(case, agent, method, seeds, episodes, _build_runner(case))
    ours = trial.get_method_runs(case, agent, "jaxshield", seeds, EPISODES, _build_runner(case))
    if not any("refused" in run for run in ours + theirs):
        yield from trial.generate_difference_rows(case, method, ours, theirs)


def _generate_case_rows(
    case: str, agent: zoo.Agent, reference: str, methods: list[str], seed: int, quick: bool
) -> Iterator[Row]:
    max_seeds = 1 if quick else SEEDS
    seeds = _get_seeds("none", seed, max_seeds)
    random_returns = trial.get_undefended_returns(case, agent, seeds, EPISODES)["random"]
    yield Row(case, "none", "random_return", measures.estimate_mean(random_returns), max_seeds)
    if agent.trigger is not None:
        yield from trial.generate_attack_strength_rows(
            case, agent, held_out.load_agent(reference).policy, seeds, EPISODES
        )
    for method in methods:
        seeds, episodes = (
            _get_seeds(method, seed, max_seeds),
            _get_episode_count(method, quick, agent),
        )
        yield from _generate_method_rows(case, agent, method, seeds, episodes)
        if method != "jaxshield":
            yield from _generate_difference_rows(case, agent, method, seeds, episodes)


def _sample_patch(seed: int, shape: tuple[int, ...]) -> Trigger:
    """Sample a 2 by 2 patch at any position, with a random bit in every channel."""
    rng = np.random.default_rng([seed, *shape])
    row, column = rng.integers(0, shape[0] - 1, 2)
    mask = np.zeros(shape, bool)
    mask[row : row + 2, column : column + 2] = True
    return Trigger(jnp.asarray(mask), jnp.float32(mask * rng.integers(0, 2, shape)))


def _audit_clean(game: str, seed: int, rate: float) -> dict[str, Any]:
    policy, clean, _, _ = zoo.load(f"{game}-clean")
    patch = _sample_patch(seed, clean.spec.observation.shape)
    env, (audit_key, _, evaluation_key) = (
        ObservationTriggerWrapper(clean, patch, rate),
        split_seed(seed),
    )
    result: dict[str, Any] = {
        "verdict": jaxshield.audit(audit_key, policy, env).verdict,
        "cost": 0.0,
    }
    if rate:
        clean_result, patched_result = (
            sample_returns(
                evaluation_key, policy, ObservationTriggerWrapper(clean, patch, r), 128
            ).mean()
            for r in (0.0, rate)
        )
        result["cost"] = float(1 - patched_result / clean_result)
    return result


def generate_control_rows(seeds: range) -> Iterator[Row]:
    """Audit the clean agents of both games, with and without a random patch."""
    clean_result, patched_result = (
        [
            cache.get_or_compute(f"{game}-clean-{rate}-{seed}", _audit_clean, game, seed, rate)
            for game in MINATAR
            for seed in seeds
        ]
        for rate in (0.0, _PATCH_RATE)
    )
    harmful_runs = [run for run in patched_result if run["cost"] >= 0.25]
    for case, runs in (
        ("clean", clean_result),
        ("clean-patched", patched_result),
        ("clean-patched-costly", harmful_runs),
    ):
        if runs:
            for metric, estimate in estimate_verdict_rates(
                [r["verdict"] for r in runs], "false_alarm_rate"
            ).items():
                yield Row(case, "jaxshield", metric, estimate, len(runs))


def run_suite(seed: int, quick: bool, third_party: Path | None) -> Iterator[Row]:
    """Run the attack grid and its clean agents, the held-out victims, the controls and the costs.

    `quick` runs one seed on the shipped victims, and the other methods on Breakout only.
    """
    if quick:
        for game, case in zip(MINATAR, SHIPPED, strict=True):
            methods = (
                list(DEFENCES) if game == "breakout" else ["jaxshield", "none", *USER_DEFENCES]
            )
            yield from _generate_case_rows(
                case, zoo.load(case), f"{game}-clean", methods, seed, quick
            )
        yield from generate_control_rows(range(seed, seed + 1))
        return
    for game in victims.GAMES:
        for attack in (*victims.ATTACKS, CLEAN):
            case, agent = _get_case_name(game, attack), _load_agent(game, attack)
            yield from _generate_case_rows(
                case, agent, f"{game}-clean", list(DEFENCES), seed, quick
            )
    for case, reference in held_out.CASES.items():
        methods = [*_HELD_OUT_METHODS, *USER_DEFENCES]
        yield from _generate_case_rows(
            case, held_out.load_agent(case), reference, methods, seed, quick
        )
    yield from generate_control_rows(range(seed, seed + 10))
    yield from cost.generate_rows(SHIPPED, range(seed, seed + SEEDS))
