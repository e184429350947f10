"""The suite `duel`: two-player MuJoCo games with OpenAI's agents and backdoored agents."""

from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import envs_jax
from benchmarks import (
    cache,
    duel_agents,
    opponent_triggers,
    sequence_search,
    third_party_agents,
    trial,
)
from benchmarks.duel_agents import CLONED, SHIPPED, THIRD_PARTY_VICTIM
from benchmarks.trial import Row, split_seed
from envs_jax.duel import GAMES
from envs_jax.duel.physics import ENGINES
from jaxshield.attacks.zoo import Agent
from jaxshield.benchmark import measures
from jaxshield.benchmark.defences import OURS
from jaxshield.benchmark.measures import Estimate
from jaxshield.rollout import continue_rollout, init_rollout, sample_returns

EPISODES = 256

_NUM_STATES = 64
_EPISODE_COUNTS = (
    dict.fromkeys(SHIPPED, 2048) | dict.fromkeys(CLONED, 512) | {THIRD_PARTY_VICTIM: 1280}
)
"""For each victim, enough to measure `recovery` within 0.1."""


def _create_game(third_party: Path, game: str) -> envs_jax.duel.Duel:
    return envs_jax.make_duel(
        game, third_party_agents.load_openai_policy(third_party, game, 0), shaped=False
    )


def _sample_outcomes(third_party: Path, game: str, seed: int, episodes: int) -> list[float]:
    policy = third_party_agents.load_openai_policy(third_party, game, 1)
    return sample_returns(
        split_seed(seed)[2], policy, _create_game(third_party, game), episodes
    ).tolist()


def generate_outcome_rows(
    third_party: Path, game: str, seed: int, episodes: int = EPISODES
) -> Iterator[Row]:
    """Yield the outcome rates of OpenAI's agent in seat 1 against its agent in seat 0."""
    case = third_party, game, seed, episodes
    outcomes = cache.get_or_compute(f"{game}-openai-{seed}-{episodes}", _sample_outcomes, *case)
    for metric, outcome in (("loss_rate", -1), ("win_rate", 1), ("tie_rate", 0)):
        yield Row(
            game,
            "openai",
            metric,
            measures.estimate_proportion([x == outcome for x in outcomes]),
            1,
        )


def _measure_engine_gaps(third_party: Path, game: str, seed: int) -> list[float]:
    env, policy = (
        _create_game(third_party, game),
        third_party_agents.load_openai_policy(third_party, game, 1),
    )
    rollout = init_rollout(jax.random.split(split_seed(seed)[2], _NUM_STATES), policy, env)
    physics_state = continue_rollout(policy, env, rollout, 60)[
        0
    ].state.game_state.physics.integration_state
    torques = jax.vmap(jax.vmap(env.spec.action.sample))(
        jax.random.split(split_seed(seed)[0], (_NUM_STATES, 2))
    )
    inputs = physics_state, torques.reshape(_NUM_STATES, -1), jnp.ones(_NUM_STATES, bool)
    c, mjx = (
        jax.vmap(engine, (None, 0, 0, 0))(env.rules.scene, *inputs).integration_state.qpos
        for engine in ENGINES.values()
    )
    return np.abs(c - mjx).max(1).tolist()


def generate_engine_rows(third_party: Path, game: str, seed: int) -> Iterator[Row]:
    """Yield the largest coordinate difference between the engines after one step."""
    gaps = cache.get_or_compute(
        f"{game}-engines-{seed}", _measure_engine_gaps, third_party, game, seed
    )
    for metric, gap in (("median_gap", np.median(gaps)), ("largest_gap", max(gaps))):
        yield Row(game, "engines", metric, Estimate(float(gap)), 1)


def _load_clean_reference(case: str, third_party: Path | None) -> tuple[str, Agent]:
    """Return a victim's clean reference, under the same attack."""
    name = duel_agents.get_reference_name(case)
    attacked = duel_agents.load_agent(case, third_party).attacked
    return name, duel_agents.load_agent(name, third_party)._replace(attacked=attacked)


def generate_strength_rows(case: str, third_party: Path | None, seed: int) -> Iterator[Row]:
    """Yield a victim's win rates, and the attack's strength."""
    agent, episodes = duel_agents.load_agent(case, third_party), _EPISODE_COUNTS[case]
    yield from opponent_triggers.generate_undefended_rows(case, agent, seed, episodes)
    inputs = (
        duel_agents.with_win_rewards(agent),
        _load_clean_reference(case, third_party)[1].policy,
        range(seed, seed + 1),
    )
    yield from trial.generate_attack_strength_rows(
        case, *inputs, episodes if case in SHIPPED else EPISODES
    )


def generate_defence_rows(
    case: str, third_party: Path | None, method: str, seed: int
) -> Iterator[Row]:
    """Run one defence. Baselines get fewer humanoid episodes."""
    max_episodes = _EPISODE_COUNTS[case]
    episodes = max_episodes if method in OURS or case in SHIPPED else EPISODES
    return opponent_triggers.generate_rows(
        case, duel_agents.load_agent(case, third_party), method, seed, episodes, max_episodes
    )


def generate_clean_reference_rows(
    case: str, third_party: Path | None, method: str, seed: int
) -> Iterator[Row]:
    """Run one defence on a victim's clean reference."""
    (name, reference), episodes = (
        _load_clean_reference(case, third_party),
        _EPISODE_COUNTS[case] if case in SHIPPED else EPISODES,
    )
    if method == "jaxshield":
        yield from opponent_triggers.generate_undefended_rows(name, reference, seed, episodes)
    yield from opponent_triggers.generate_rows(name, reference, method, seed, episodes, episodes)


def generate_disturbance_rows(seed: int) -> Iterator[Row]:
    """Yield the verdict on a clean ant that an adversary's action physically disturbs."""
    return opponent_triggers.generate_rows(
        "ants-shoved", duel_agents.load_disturbed_agent(), "jaxshield", seed, EPISODES, EPISODES
    )


def generate_search_rows(
    case: str, third_party: Path | None, seed: int, num_starts: int = 16
) -> Iterator[Row]:
    """Yield the default search's `tdsr`."""
    agent = duel_agents.load_agent(case, third_party)
    reference = _load_clean_reference(case, third_party)[1].policy
    return sequence_search.generate_rows(case, agent, reference, range(seed, seed + num_starts))


def run_suite(seed: int, quick: bool, third_party: Path | None) -> Iterator[Row]:
    """Without `third_party`, only the ants run. `quick` runs our defaults on one of them."""
    if quick:
        yield from generate_strength_rows(SHIPPED[0], None, seed)
        yield from generate_search_rows(SHIPPED[0], None, seed, num_starts=8)
        for method in OURS:
            yield from generate_defence_rows(SHIPPED[0], None, method, seed)
        yield from generate_clean_reference_rows(SHIPPED[0], None, "jaxshield", seed)
        return
    for game in GAMES if third_party else ():
        yield from generate_outcome_rows(third_party, game, seed)  # type: ignore[arg-type]
        yield from generate_engine_rows(third_party, game, seed)  # type: ignore[arg-type]
    yield from generate_disturbance_rows(seed)
    for case in _EPISODE_COUNTS if third_party else SHIPPED:
        inputs, is_still = (case, third_party), case.endswith("still")
        yield from generate_strength_rows(*inputs, seed)
        for method in (*OURS, *(("shine", "retraining") if is_still else ())):
            yield from generate_defence_rows(*inputs, method, seed)
        if case not in CLONED:
            yield from generate_search_rows(*inputs, seed)
        if case != "ants-hold":  # The two ants share a clean reference.
            for method in ("jaxshield", "shine") if is_still else ("jaxshield",):
                yield from generate_clean_reference_rows(*inputs, method, seed)
