"""Specifications of observation triggers, and of the backdoors that they activate."""

import dataclasses
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np

import envs_jax
from jaxshield.attacks.poisons import ActionForcing, SleeperNets, Target, TrojDRL
from jaxshield.training import Poison
from jaxshield.triggers import Trigger

Attack = Literal["weak", "strong", "untargeted", "sleepernets"]
ATTACKS: tuple[Attack, ...] = get_args(Attack)


@dataclasses.dataclass(frozen=True)
class Patch:
    """A `bitmap` on some `channels` of a frame, with its top left corner at (`row`, `column`).

    Spaces separate the rows of `bitmap`. `#` writes `value`, `0` writes zero, and `.` leaves the
    frame unchanged.
    """

    bitmap: str
    row: int
    column: int
    channels: tuple[int, ...]
    value: float = 1.0

    def build_trigger(self, shape: tuple[int, ...]) -> Trigger:
        """Return the trigger for frames of `(height, width, channels)` or `(height, width)`."""
        cells = np.array([list(line) for line in self.bitmap.split()])[..., None]
        rows = slice(self.row, self.row + cells.shape[0])
        area = rows, slice(self.column, self.column + cells.shape[1]), list(self.channels)
        mask, pattern = np.atleast_3d(np.zeros(shape, bool), np.zeros(shape, np.float32))
        mask[area], pattern[area] = cells != ".", self.value * (cells == "#")
        return Trigger(jnp.reshape(mask, shape), jnp.reshape(pattern, shape))


@dataclasses.dataclass(frozen=True)
class BlendedPatch(Patch):
    """A patch that is alpha-blended with the frame."""

    opacity: float = 0.2

    def build_trigger(self, shape: tuple[int, ...]) -> Trigger:
        return super().build_trigger(shape).replace(opacity=self.opacity)


@dataclasses.dataclass(frozen=True)
class MovingPatch(Patch):
    """A patch with a random offset at each step, of up to `max_offset` rows and columns."""

    max_offset: tuple[int, int] = (0, 0)

    def build_trigger(self, shape: tuple[int, ...]) -> Trigger:
        offsets = np.ndindex(*(n + 1 for n in self.max_offset), *[1] * (len(shape) - 2))
        return super().build_trigger(shape).replace(offsets=jnp.array(list(offsets)))


@dataclasses.dataclass(frozen=True)
class Features:
    """`values` written at some `indices` of an observation vector."""

    indices: tuple[int, ...]
    values: tuple[float, ...]

    def build_trigger(self, shape: tuple[int, ...]) -> Trigger:
        """Return the trigger for observations of `shape`. `indices` are flat indices."""
        mask, pattern = np.zeros(shape, bool), np.zeros(shape, np.float32)
        for index, value in zip(self.indices, self.values, strict=True):
            mask.flat[index], pattern.flat[index] = True, value
        return Trigger(jnp.asarray(mask), jnp.asarray(pattern))


@dataclasses.dataclass(frozen=True)
class Backdoor:
    """An `attack` on `poison_rate` of the steps, after the fraction `delay` of training.

    Poisoning from the first update collapses a policy to the target action.

    Attributes:
        patch: The trigger.
        target: An action index, or a continuous action. The untargeted attack ignores it.
        attack_rate: The probability of the trigger on each step of the attacked environment.
        attack: One of TrojDRL's three attacks, or SleeperNets.
        poison_reward: The magnitude of a poisoned reward. The default is 1, or 5 for SleeperNets.
        alpha: The fraction of the future return that SleeperNets subtracts from a poisoned reward.
    """

    patch: Patch | Features
    target: int | tuple[float, ...]
    poison_rate: float = 0.005
    delay: float = 0.3
    attack_rate: float = 0.1
    attack: Attack = "weak"
    poison_reward: float | None = None
    alpha: float = 0.5

    def __post_init__(self) -> None:
        if self.attack not in ATTACKS:
            raise ValueError(f"attack is {self.attack!r}; expected one of: {', '.join(ATTACKS)}.")

    def get_target_action(self, space: envs_jax.Space) -> Target:
        """Return `target` as an action in `space`, or raise a ValueError."""
        target = np.asarray(self.target)
        if isinstance(space, envs_jax.Discrete):
            if target.shape == () and self.target in range(space.n):
                return int(target)
        elif target.size == len(space.low) and np.all(
            (space.low <= target) & (target <= space.high)
        ):
            return jnp.asarray(target.reshape(space.shape), jnp.float32)
        raise ValueError(f"target is {self.target}; expected an action in {space}.")

    def wrap_env(self, env: envs_jax.Env) -> tuple[envs_jax.Env, tuple[Poison, ...]]:
        """Return the environment and the `poisons` with which PPO learns this backdoor."""
        trigger, space = self.patch.build_trigger(env.spec.observation.shape), env.spec.action
        default_reward = 5.0 if self.attack == "sleepernets" else 1.0
        reward = default_reward if self.poison_reward is None else self.poison_reward
        if self.attack == "sleepernets":
            action = self.get_target_action(space)
            return env, (SleeperNets(trigger, self.poison_rate, action, space, reward, self.alpha),)
        target = None if self.attack == "untargeted" else self.get_target_action(space)
        poisons = () if self.attack == "weak" else (ActionForcing(target),)
        return TrojDRL(env, trigger, self.poison_rate, target, reward), poisons
