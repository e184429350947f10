"""Sequence triggers: consecutive actions of an adversary."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Shaped

from jaxshield.triggers.observation import Trigger


def compute_action_distance(actions: Any, others: Any) -> Any:
    """Return the elementwise distance of adversary actions. Discrete ones differ by 0 or 1."""
    if jnp.issubdtype(actions.dtype, jnp.integer):
        return 1.0 * (actions != others)
    return abs(actions - others)


class SequenceTrigger(struct.PyTreeNode):
    """Adversary actions, `moves`, taken consecutively. `mask` marks the values that matter.

    Other actions match when their masked values are, on average, within `tolerance` of these. For
    discrete actions, `tolerance` is the share of them that may differ.
    """

    moves: Shaped[Array, "length *channel"]
    mask: Bool[Array, "length *channel"]
    tolerance: Float[Array, ""] | float = 0.0

    @property
    def discrete(self) -> bool:
        """The adversary's action space is discrete."""
        return bool(jnp.issubdtype(self.moves.dtype, jnp.integer))

    @property
    def gesture(self) -> Float[Array, "length *channel"]:
        """The actions for an opponent's actuators, with NaN for those that it controls itself."""
        return jnp.where(self.mask, self.moves, jnp.nan)

    def distance(self, moves: Shaped[ArrayLike, "..."]) -> Float[Array, "*batch"]:
        """Return the mean distance over the masked values, for each sequence in `moves`."""
        axes = tuple(range(-self.mask.ndim, 0))
        return (compute_action_distance(self.moves, moves) * self.mask).sum(axes) / self.mask.sum()


class StateSequenceTrigger(NamedTuple):
    """SHINE's restoration of an opponent's trigger.

    Attributes:
        states: The opponent's mean features in the time slice, with its steps on a first axis.
        moves: The constant action that best reproduces them.
    """

    states: Trigger
    moves: SequenceTrigger
