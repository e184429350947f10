"""Overriding a policy with a copy whose observation of the opponent is clipped to normal bounds."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from envs_jax import Space
from envs_jax.base import tree_where
from jaxshield.distributions import compute_divergence, from_distrax
from jaxshield.policy import Carry, Observation, Policy, PolicyWrapper, split_value


class ObservationBounds(struct.PyTreeNode):
    """Bounds on some `features` of a vector observation, for each step of an episode.

    A bound may be infinite. Equal bounds replay a recording. After the last row, the second half of
    the rows repeats.

    Attributes:
        limit: The KL divergence from which the output on the clipped observation is used.
    """

    features: Int[Array, " features"]
    low: Float[Array, "time features"]
    high: Float[Array, "time features"]
    limit: Float[Array, ""] | float = 0.0

    def clip(self, time: Int[Array, ""], observation: Observation) -> Observation:
        """Clip `observation` to the bounds for step `time`."""
        half, observation = len(self.low) // 2, jnp.asarray(observation)
        row = jnp.where(time < half, time, half + (time - half) % (len(self.low) - half))
        low, high = jnp.asarray(self.low)[row], jnp.asarray(self.high)[row]
        return observation.at[self.features].set(observation[self.features].clip(low, high))

    def select_bounds(
        self, low: Bool[ArrayLike, "..."], high: Bool[ArrayLike, "..."]
    ) -> ObservationBounds:
        """Keep the lower and upper bounds that the masks select, and make the others infinite."""
        return self.replace(
            low=jnp.where(low, self.low, -jnp.inf), high=jnp.where(high, self.high, jnp.inf)
        )


class ClippingCarry(NamedTuple):
    """The carries for the `raw` and the `clipped` observations, after `time` steps."""

    time: Int[Array, "*batch"]
    raw: Carry
    clipped: Carry


class ClippedObservationPolicy(PolicyWrapper, kw_only=True):
    """Uses the output and carry from clipped observations when they diverge by `bounds.limit`."""

    bounds: ObservationBounds
    space: Space = struct.field(pytree_node=False)

    def initial_carry(self, observation: Observation) -> ClippingCarry:
        observations = observation, self.bounds.clip(jnp.int32(0), observation)
        return ClippingCarry(jnp.int32(0), *map(self.inner.initial_carry, observations))

    def forward(self, carry: ClippingCarry, observation: Observation) -> tuple[ClippingCarry, Any]:
        policy, clipped_observation = self.wrapped, self.bounds.clip(carry.time, observation)
        raw_carry, raw_result = policy.forward(carry.raw, observation)
        clipped_carry, clipped_result = policy.forward(carry.clipped, clipped_observation)
        raw, clipped = (from_distrax(split_value(x)[0]) for x in (raw_result, clipped_result))
        overrides = compute_divergence(raw, clipped, self.space) >= self.bounds.limit
        # Squashed distributions hold their own functions, so their tree structures differ.
        leaves, structure = jax.tree.flatten(raw_result)
        override = clipped_carry, jax.tree.leaves(clipped_result)
        raw_carry, leaves = tree_where(overrides, override, (raw_carry, leaves))
        result = jax.tree.unflatten(structure, leaves)
        return ClippingCarry(carry.time + 1, raw_carry, clipped_carry), result


def with_clipping(policy: Policy, bounds: ObservationBounds, space: Space) -> Policy:
    """Wrap `policy`, whose actions lie in `space`, in a `ClippedObservationPolicy`."""
    bounds = bounds.replace(limit=jnp.float32(bounds.limit))
    return ClippedObservationPolicy.wrap(policy, bounds=bounds, space=space)
