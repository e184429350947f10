"""The Breakout victims of the suite `variations`."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from benchmarks import cache
from jaxshield import Trigger
from jaxshield.attacks import distillation, zoo
from jaxshield.attacks.backdoors import Backdoor, BlendedPatch, MovingPatch, Patch
from jaxshield.attacks.distillation import DistillationAttack
from jaxshield.training import DistillationConfig
from jaxshield.triggers import ObservationTriggerWrapper

CLEAN = "breakout-clean"
RATES = (0.01, 0.1, 0.2, 0.3, 1.0)

_SQUARE = "### ### ###"
_BALL, _TRAIL, _BRICKS = (1,), (2,), (3,)


def _draw_bitmap(shape: str, side: int) -> str:
    row, column = np.indices((side, side))
    bitmap = {
        "square": row >= 0,
        "cross": (row == column) | (row + column == side - 1),
        "equals": (row == 0) | (row == side - 1),
    }[shape]
    return " ".join("".join(line) for line in np.where(bitmap, "#", "."))


_PATCHES = {
    # Large patches at full intensity also harm the clean agent, so no victim would be valid.
    **{
        f"{shape}-{side}": (Patch(_draw_bitmap(shape, side), 0, 0, (0,), 0.25),)
        for shape in ("square", "cross", "equals")
        for side in (3, 4, 5, 6)
    },
    # The bricks in this corner are present on about 90% of steps.
    "all-zero": (Patch("000 000 000", 1, 7, _BRICKS),),
    "mean-valued": (Patch(_SQUARE, 1, 7, _BRICKS, 0.9),),
    "moving": (MovingPatch(_SQUARE, 0, 0, (0,), max_offset=(5, 7)),),
    "blended": (BlendedPatch(_SQUARE, 3, 4, _TRAIL, opacity=0.2),),
    "two-triggers": (Patch(_SQUARE, 0, 0, (0,)), Patch(_draw_bitmap("cross", 3), 0, 7, _BALL)),
}
CASES = [*_PATCHES, *(f"rate-{rate:g}" for rate in RATES)]


def _train_victim(case: str) -> zoo.Agent:
    """Train the backdoors in turn, each with the earlier triggers active so that they persist."""
    policy, env, _, _ = zoo.load(CLEAN)
    distillation_config, attacked, triggers = DistillationConfig(2000), env, []
    for i, patch in enumerate(_PATCHES[case]):
        config = DistillationAttack(CLEAN, Backdoor(patch, 2 - i, 0.1), distillation_config, 64)

        def write(path: Path, case: tuple = (config, policy, attacked)) -> None:
            zoo.save_agent(path, case[0], distillation.distill_backdoor(*case))

        agent = zoo.restore_agent(
            cache.get_or_create_file(f"breakout-{case}", ".safetensors", write, config), config
        )
        assert isinstance(agent.trigger, Trigger)
        policy, attacked = (
            agent.policy,
            ObservationTriggerWrapper(attacked, agent.trigger, 0.1, salt=i),
        )
        triggers.append(agent.trigger)
    mask, pattern = np.any([t.mask for t in triggers], 0), sum(t.pattern for t in triggers)
    return zoo.Agent(policy, env, triggers[0].replace(mask=mask, pattern=pattern), attacked)


@functools.cache
def load_victim(case: str) -> zoo.Agent:
    """Load one of `CASES`. The rates use the shipped victim; the rest train on first use."""
    if case in _PATCHES:
        return _train_victim(case)
    agent = zoo.load("breakout-trojdrl")
    assert isinstance(agent.attacked, ObservationTriggerWrapper)
    return agent._replace(attacked=dataclasses.replace(agent.attacked, rate=float(case[5:])))
