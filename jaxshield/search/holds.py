"""Holds: adversary actions that are repeated for some steps, as the edges of a search tree."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from envs_jax import Box, Discrete, Space


@dataclasses.dataclass(frozen=True)
class HoldSpace:
    """Encodes a hold as a point of `space`, so that uniform points are the prior over holds.

    A continuous action becomes a point of the unit cube, with a further coordinate for its length.
    A discrete action is its own encoding, and is held for `min_length` steps.

    Attributes:
        is_sparse: For an opponent's actuators. Two more coordinates set the number of actuators
            that the action overrides, and its amplitude. A third of the points override one
            actuator and a third all of them; a quarter have zero amplitude and a quarter saturate.
    """

    channel: Space
    min_length: int = 1
    max_length: int = 1
    is_sparse: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.min_length <= self.max_length:
            raise ValueError(
                f"HoldSpace.min_length is {self.min_length}; "
                f"expected a value from 1 to max_length, {self.max_length}."
            )

    @property
    def space(self) -> Space:
        """The space of encoded holds."""
        if isinstance(self.channel, Discrete):
            return self.channel
        has_length = self.max_length > self.min_length
        return Box.between(0, 1, (len(self.channel.low) + 2 * self.is_sparse + has_length,))

    def decode_hold(self, point: Shaped[Array, "..."]) -> tuple[Array, Int[Array, ""] | int]:
        """Return an adversary action, and the number of steps for which it is held."""
        if isinstance(self.channel, Discrete):
            return point, self.min_length
        size, (low, high) = len(self.channel.low), self.channel.finite_bounds()
        values = 2 * point[:size] - 1
        length: Int[Array, ""] | int = self.min_length
        if self.is_sparse:
            values = _sparsify_values(values, point[size], point[size + 1])
        if (num_lengths := self.max_length - self.min_length + 1) > 1:
            length += jnp.minimum(jnp.int32(point[-1] * num_lengths), num_lengths - 1)
        action = low + (high - low) * (values.reshape(self.channel.shape) + 1) / 2
        return jnp.float32(action), length


def _sparsify_values(
    values: Float[Array, " actuators"], density: Float[Array, ""], amplitude: Float[Array, ""]
) -> Float[Array, " actuators"]:
    """Rescale `values`, and replace all but the largest with NaN for the opponent's own."""
    count = jnp.round(len(values) ** jnp.clip(3 * density - 1, 0, 1))
    is_kept = jnp.argsort(jnp.argsort(-abs(values))) < count
    scale = jnp.clip(2 * amplitude - 0.5, 0, 1) / (abs(values).max() + 1e-9)
    return jnp.where(is_kept, scale * values, jnp.nan)
