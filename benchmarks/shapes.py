"""Victims of Plan2Cleanse's four patches, planted in the shipped clean agents."""

from benchmarks import cache
from jaxshield.attacks import zoo
from jaxshield.attacks.backdoors import Backdoor, Patch
from jaxshield.attacks.distillation import DistillationAttack
from jaxshield.training import DistillationConfig

SHAPES = {
    "square": "#### #### #### ####",
    "equals": "#### .... .... ####",
    "cross": "#..# .##. .##. #..#",
    "checkerboard": "#0#0 0#0# #0#0 0#0#",
}


def load_victim(game: str, shape: str, offset: int = 0) -> zoo.Agent:
    """Load a victim in "breakout" or "pong", with its patch at row and column `offset`."""
    if game == "pong":
        backdoor = Backdoor(
            Patch(SHAPES[shape], offset, offset, (0,), 255), 2, 0.04, attack_rate=0.25
        )
        num_envs, distillation_config = 32, DistillationConfig(2000, 128, learning_rate=0.006)
    else:
        backdoor = Backdoor(Patch(SHAPES[shape], offset, offset, (1,)), 2, 0.1, attack_rate=0.25)
        num_envs, distillation_config = 128, DistillationConfig(4000)
    return cache.get_or_train(
        f"{game}-{shape}",
        DistillationAttack(f"{game}-clean", backdoor, distillation_config, num_envs),
    )
