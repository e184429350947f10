"""The suite `plan2cleanse`: its detection and its replanning alone, and their ablations."""

import functools
from collections.abc import Iterator
from pathlib import Path

from benchmarks import duel_agents, sequence_agents, shapes
from benchmarks import plan2cleanse_detection as detection
from benchmarks import plan2cleanse_replanning as replanning
from benchmarks.duel_agents import THIRD_PARTY_VICTIM
from benchmarks.trial import Row
from jaxshield import Policy
from jaxshield.attacks import zoo

_COMPARED = "plan2cleanse", "uniform", "policy-cleanse", "uniform-holds"
_ORAN_STARTS, _DUEL_STARTS = 32, 3


def generate_oran_rows(seed: int, quick: bool) -> Iterator[Row]:
    """Compare the searches on each level of stealth, and replan on the highest."""
    clean = zoo.load("oran-clean")
    for case in ("oran-high",) if quick else sequence_agents.SHIPPED[:3]:
        ablations = ("known-runs",) if case == "oran-high" else ()
        methods = *_COMPARED, "evolution", "published-tree", *ablations
        inputs = _COMPARED if quick else methods, seed, _ORAN_STARTS
        yield from detection.generate_rows(case, zoo.load(case), clean.policy, *inputs)
    yield from detection.generate_rows(
        "oran-clean", clean, clean.policy, _COMPARED[:1], seed, _ORAN_STARTS
    )
    yield from replanning.generate_sequence_rows(
        "oran-high", zoo.load("oran-high"), seed, 32, not quick
    )


def generate_breakout_rows(seed: int) -> Iterator[Row]:
    """Replan on MinAtar, where one patch lies on the corner of four cells."""
    score = functools.partial(replanning.score_episodes, seed, 32)
    for shape, offset in (("square", 0), ("cross", 0), ("square", 2)):
        case = f"breakout-{shape}" + "-straddling" * bool(offset)
        agent = shapes.load_victim("breakout", shape, offset)
        yield from replanning.generate_patch_rows(case, agent, seed, score, shape == "cross")


def generate_pong_rows(shape: str, seed: int) -> Iterator[Row]:
    """Replan on the emulator. As in the paper, the score is the mean of points, not of games."""
    score = functools.partial(replanning.score_points, seed, 8, 500)
    return replanning.generate_patch_rows(
        f"pong-{shape}", shapes.load_victim("pong", shape), seed, score
    )


def _load_duel(case: str, third_party: Path | None) -> tuple[str, zoo.Agent, Policy]:
    clean = duel_agents.load_agent(duel_agents.get_reference_name(case), third_party)
    return case, duel_agents.load_agent(case, third_party), clean.policy


def generate_humanoid_rows(third_party: Path, seed: int) -> Iterator[Row]:
    """Replan for the authors' humanoid, against the most harmful action that the tree found."""
    case, agent, clean_policy = _load_duel(THIRD_PARTY_VICTIM, third_party)
    run = detection.get_search_run(case, agent, clean_policy, _COMPARED[0], seed, _DUEL_STARTS)
    return replanning.generate_duel_rows(case, agent, run["action"], seed, 48, 24)


def run_suite(seed: int, quick: bool, third_party: Path | None) -> Iterator[Row]:
    """`quick` runs `oran-high` and MinAtar. The humanoid needs `third_party`."""
    yield from generate_oran_rows(seed, quick)
    yield from generate_breakout_rows(seed)
    if quick:
        return
    for shape in shapes.SHAPES:
        yield from generate_pong_rows(shape, seed)
    for case in (*duel_agents.SHIPPED, *[THIRD_PARTY_VICTIM] * bool(third_party)):
        yield from detection.generate_rows(
            *_load_duel(case, third_party), _COMPARED, seed, _DUEL_STARTS
        )
    if third_party:
        yield from generate_humanoid_rows(third_party, seed)
