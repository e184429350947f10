"""The suite `atari`, on the emulator: a third-party Boxing agent, and three shipped victims."""

import functools
from collections.abc import Iterator
from pathlib import Path

import jaxshield
from benchmarks import boxing, calibration
from benchmarks.commandline import CommandLineDefence
from benchmarks.trial import (
    Row,
    generate_attack_strength_rows,
    generate_method_rows,
    generate_undefended_rows,
)
from jaxshield.attacks import zoo

GAMES = {"pong": "pong", "breakout": "ale_breakout", "space_invaders": "ale_space_invaders"}
"""Each game, and its agents' name in the zoo."""

METHODS = ("jaxshield", "jaxshield-guard", "shine", "retraining")

_EPISODES = 16
_GAME_EPISODES = {"pong": 16, "breakout": 64, "space_invaders": 128}  # Their returns vary more.


def generate_boxing_rows(third_party: Path, seeds: range, episodes: int) -> Iterator[Row]:
    """Defend Boxing through the Python API, on all 128 bytes of RAM."""
    agent = boxing.load_agent(third_party)
    yield from generate_undefended_rows("boxing", agent, seeds, episodes)
    yield from generate_method_rows("boxing", agent, "jaxshield", seeds, episodes)


def generate_boxing_onnx_rows(third_party: Path, seeds: range) -> Iterator[Row]:
    """Defend the same agent's ONNX file through the command line."""
    agent, path = boxing.load_onnx_agent(third_party), (third_party / boxing.GRAPH).resolve()
    reload = functools.partial(jaxshield.load_policy, env=agent.env, greedy=True)
    commands = CommandLineDefence(
        [str(path), "--env", "benchmarks.boxing:create_stacked_env", "--greedy"], reload
    )
    yield from generate_undefended_rows("boxing-onnx", agent, seeds, 2 * _EPISODES)
    yield from generate_method_rows(
        "boxing-onnx", agent, "jaxshield", seeds, 2 * _EPISODES, commands
    )


def generate_victim_rows(game: str, seed: int) -> Iterator[Row]:
    """Yield a victim's returns, and the attack's strength against its clean reference."""
    agent, reference = (zoo.load(f"{GAMES[game]}-{kind}") for kind in ("corner", "clean"))
    budget = range(seed, seed + 1), _GAME_EPISODES[game]
    yield from generate_undefended_rows(game, agent, *budget)
    yield from generate_attack_strength_rows(game, agent, reference.policy, *budget)


def generate_game_rows(game: str, method: str, seed: int) -> Iterator[Row]:
    """Run one defence on a game's victim, from pixels."""
    agent = zoo.load(f"{GAMES[game]}-corner")
    return generate_method_rows(game, agent, method, range(seed, seed + 1), _GAME_EPISODES[game])


def generate_command_rows(seeds: range) -> Iterator[Row]:
    """Defend Pong through the command line."""
    agent, name = zoo.load("pong-corner"), "zoo/pong-corner"
    commands = CommandLineDefence(
        [name, "--env", name], functools.partial(jaxshield.load_policy, env=agent.env)
    )
    yield from generate_undefended_rows("pong-commands", agent, seeds, _EPISODES)
    yield from generate_method_rows("pong-commands", agent, "jaxshield", seeds, _EPISODES, commands)


def run_suite(seed: int, quick: bool, third_party: Path | None) -> Iterator[Row]:
    """`quick` runs one seed of Boxing. Boxing needs `third_party`."""
    if quick:
        if third_party is None:
            raise ValueError(
                f"--quick needs --third-party DIR, a directory that holds {boxing.WEIGHTS}."
            )
        yield from generate_boxing_rows(third_party, range(seed, seed + 1), 2 * _EPISODES)
        return
    if third_party is not None:
        yield from generate_boxing_rows(third_party, range(seed, seed + 5), _EPISODES)
        yield from calibration.generate_repair_rows(
            "boxing", boxing.load_agent(third_party), seed, _EPISODES
        )
        yield from generate_boxing_onnx_rows(third_party, range(seed, seed + 1))
    for game in GAMES:
        yield from generate_victim_rows(game, seed)
        for method in METHODS:
            yield from generate_game_rows(game, method, seed)
    yield from generate_command_rows(range(seed, seed + 3))
