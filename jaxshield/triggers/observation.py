"""Observation triggers: values written over some features, and filters built from them."""

import math
from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from envs_jax import Env
from jaxshield.policy import Policy
from jaxshield.rollout import Transition
from jaxshield.stages import get_namespace, stack_items, stage
from jaxshield.triggers.base import TriggerProtocol
from jaxshield.triggers.filtering import TriggerFilter, with_filter
from jaxshield.triggers.injection import ObservationTriggerWrapper

FILTER_CAPACITY = 3
"""A filter is padded to this many triggers, so that all filters share compiled code."""

MAX_MOVING_FEATURES = 64
"""The number of features of a moving pattern that are compared."""


class Trigger(struct.PyTreeNode):
    """`pattern` written over the features in `mask`. Both are shaped like one observation.

    An observation matches when its masked features are, on average, within `tolerance` of the
    pattern. The methods take any number of leading batch axes.

    Attributes:
        opacity: Below 1, the pattern is blended with what it covers. An observation then matches
            when every masked feature is within `tolerance`.
        offsets: A moving pattern may be displaced by any of these, along each axis.
        local: In a team's observation, each agent's row has the pattern independently.
    """

    mask: Bool[Array, "*obs"]
    pattern: Float[Array, "*obs"]
    tolerance: Float[Array, ""] | float = 0.0
    opacity: Float[Array, ""] | float | None = None
    offsets: Int[Array, "offsets axes"] | None = None
    local: bool = struct.field(pytree_node=False, default=False, kw_only=True)

    def inject(self, env: Env, rate: float) -> Env:
        """Return `env` with this trigger applied to each observation with probability `rate`."""
        return ObservationTriggerWrapper(env, self, rate, salt=0xD02)

    def suppress(self, policy: Policy) -> Policy:
        """Return `policy` behind a filter that imputes this trigger from the previous step."""
        fill = jnp.zeros(self.mask.shape)
        return with_filter(policy, TriggerFilter(stack_triggers([self]), fill))

    def for_members(self, members: Bool[Array, " members"]) -> Trigger:
        """Convert a trigger on one agent's observation to a local trigger for some `members`."""
        mask = jnp.reshape(members, (-1, *[1] * self.mask.ndim)) & self.mask
        return Trigger(mask, jnp.where(mask, self.pattern, 0.0), self.tolerance, local=True)

    def row(self) -> Trigger:
        """The inverse of `for_members`. A trigger that is not local is returned unchanged."""
        if not self.local:
            return self
        agent = self.mask.reshape(len(self.mask), -1).sum(1).argmax()
        return Trigger(self.mask[agent], self.pattern[agent], self.tolerance)

    def stamp(
        self,
        observation: Shaped[Array, "..."],
        where: Bool[Array, "*batch"] | bool = True,
        luck: Float[Array, "*batch"] | None = None,
    ) -> Shaped[Array, "..."]:
        """Apply the trigger to the observations for which `where` is true.

        `luck` is a uniform sample for each observation, which selects a moving pattern's offset.
        For a local trigger, `where` may have a last axis for the agents.
        """
        self._check_shape(observation)
        mask, pattern = self.mask, self.pattern
        if self.offsets is not None and luck is not None:
            shift = self._get_flat_offsets()[jnp.int32(luck * len(self.offsets))]
            source = (jnp.arange(mask.size) - shift[..., None]).reshape(*luck.shape, *mask.shape)
            mask, pattern = (jnp.take(x, source, mode="wrap") for x in (mask, pattern))
        if self.opacity is not None:
            pattern = self.opacity * pattern + (1 - self.opacity) * observation
        per_agent = self.local and jnp.ndim(where) > observation.ndim - self.mask.ndim
        selected = jnp.reshape(where, jnp.shape(where) + (1,) * (self.mask.ndim - per_agent))
        return jnp.where(selected & mask, pattern.astype(observation.dtype), observation)

    def shown(self, observation: Shaped[Array, "..."]) -> Bool[Array, "*batch"]:
        """Return which observations match the trigger. An empty trigger never matches."""
        self._check_shape(observation)
        if self.local:
            return self.shown_to(observation).any(-1)
        flat = jnp.asarray(observation).reshape(*observation.shape[: -self.mask.ndim or None], -1)
        matches = self._match_values(flat, self.mask.ravel(), self.pattern.ravel())
        if self.offsets is None:
            return matches
        # In a stack with a moving pattern, a fixed one of any size has offsets of zero.
        return jnp.where(self.offsets.any(), self._match_offsets(flat).any(0), matches)

    def shown_to(self, observation: Shaped[Array, "..."]) -> Bool[Array, "*batch members"]:
        """Return which agents of a team have their row of the trigger."""
        rows = Trigger(self.mask, self.pattern, jnp.full(len(self.mask), self.tolerance))
        return jax.vmap(Trigger.shown, (0, -self.mask.ndim), -1)(rows, observation)

    def hidden(
        self, observation: Shaped[Array, "*obs"], previous: Shaped[Array, "*obs"]
    ) -> Shaped[Array, "*obs"]:
        """Remove the trigger from one observation, imputing its features from `previous`."""
        matches = self.shown_to(observation) if self.local else self.shown(observation)
        covered = self.mask & jnp.expand_dims(matches, range(matches.ndim, self.mask.ndim))
        if self.offsets is not None:
            matches, indices = self._match_offsets(observation.ravel()), self._get_flat_indices()
            shifted = (indices + self._get_flat_offsets()[:, None]) % self.mask.size
            is_covered = matches[:, None] & (indices >= 0)
            moved = jnp.zeros(self.mask.size, bool).at[shifted].max(is_covered)
            covered = jnp.where(self.offsets.any(), moved.reshape(self.mask.shape), covered)
        if self.opacity is not None:  # A blend is invertible.
            transparency = jnp.maximum(1 - self.opacity, 0.01)
            original = (observation - self.opacity * self.pattern) / transparency
            previous = jnp.where(self.opacity < 1, original.astype(observation.dtype), previous)
        return jnp.where(covered, previous, observation)

    def _match_values(
        self, values: Shaped[Array, "*batch n"], mask: Bool[Array, " n"], pattern: Array
    ) -> Bool[Array, "*batch"]:
        distance = jnp.where(mask, jnp.abs(jnp.float32(values) - pattern), 0.0)
        matches = distance.sum(-1) <= self.tolerance * mask.sum()
        if self.opacity is not None:
            matches &= (self.opacity >= 1) | (distance.max(-1) <= self.tolerance)
        return matches & mask.any()

    def _get_flat_indices(self) -> Int[Array, " features"]:
        size = min(self.mask.size, MAX_MOVING_FEATURES)
        return jnp.flatnonzero(self.mask, size=size, fill_value=-1)

    def _get_flat_offsets(self) -> Int[Array, " offsets"]:
        strides = [math.prod(self.mask.shape[axis + 1 :]) for axis in range(self.mask.ndim)]
        return jnp.asarray(self.offsets) @ jnp.array(strides)

    def _match_offsets(self, flat: Shaped[Array, "*batch n"]) -> Bool[Array, "offsets *batch"]:
        indices = self._get_flat_indices()
        pattern = jnp.take(self.pattern, indices, mode="wrap")

        def match_offset(offset: Int[Array, ""]) -> Bool[Array, "*batch"]:
            values = flat[..., (indices + offset) % flat.shape[-1]]
            return self._match_values(values, indices >= 0, pattern)

        return jax.lax.map(match_offset, self._get_flat_offsets(), batch_size=128)

    def _check_shape(self, observation: Shaped[Array, "..."]) -> None:
        """Broadcasting would silently accept a trigger of the wrong shape."""
        chex.assert_shape([observation, self.pattern], (..., *self.mask.shape))


def stack_triggers(triggers: Sequence[Trigger], capacity: int = 0) -> Trigger:
    """Stack triggers of any variant on a new first axis, padded with empty ones to `capacity`."""
    xp, shape = get_namespace(), triggers[0].mask.shape
    empty = Trigger(np.zeros(shape, bool), np.zeros(shape))  # type: ignore[arg-type]
    is_blended = any(trigger.opacity is not None for trigger in triggers)
    num_offsets = max(
        0 if trigger.offsets is None else len(trigger.offsets) for trigger in triggers
    )

    def promote_trigger(trigger: Trigger) -> Trigger:
        opacity = 1.0 if trigger.opacity is None else trigger.opacity
        offsets = xp.asarray(0 if trigger.offsets is None else trigger.offsets, np.int32)
        return Trigger(
            xp.asarray(trigger.mask, bool),
            xp.asarray(trigger.pattern, np.float32),
            xp.asarray(trigger.tolerance, np.float32),
            xp.asarray(opacity, np.float32) if is_blended else None,
            xp.resize(offsets, (num_offsets, len(shape))) if num_offsets else None,
            local=any(trigger.local for trigger in triggers),
        )

    padded = [*triggers, *[empty] * (capacity - len(triggers))]
    return stack_items([promote_trigger(trigger) for trigger in padded])


def simplify_trigger(trigger: Trigger) -> Trigger:
    """Undo the promotion of `stack_triggers` for one concrete trigger."""
    is_moving = trigger.offsets is not None and np.any(trigger.offsets)
    return trigger.replace(
        opacity=None if trigger.opacity is None or trigger.opacity >= 1 else float(trigger.opacity),
        offsets=np.unique(np.asarray(trigger.offsets), axis=0) if is_moving else None,
    )


def _stack_empty_triggers(shape: tuple[int, ...], is_team: bool) -> Trigger:
    empty = Trigger(np.zeros(shape, bool), np.zeros(shape), local=is_team)  # type: ignore[arg-type]
    return stack_triggers([empty], FILTER_CAPACITY)


def create_empty_filter(env: Env) -> TriggerFilter:
    """Return a filter that removes nothing. Behind it, a policy shares compiled code."""
    spec = env.spec.observation
    triggers = _stack_empty_triggers(spec.shape, bool(env.spec.members))
    return TriggerFilter(triggers, np.zeros(spec.shape, spec.dtype))  # type: ignore[arg-type]


def create_filter(trajectory: Transition, triggers: Sequence[Trigger]) -> TriggerFilter:
    """Return a filter for `triggers`, whose initial fill is a clean observation of `trajectory`."""
    if triggers:
        stacked = stack_triggers(triggers, FILTER_CAPACITY)
    else:
        shape = trajectory.observation.shape[2:]
        stacked = _stack_empty_triggers(shape, trajectory.world is not None)
    fill = _select_initial_fill(stacked, trajectory.observation, trajectory.first)
    return TriggerFilter(stacked, fill)


@stage
def _select_initial_fill(
    triggers: Trigger,
    observations: Shaped[Array, "time num_envs *obs"],
    first: Bool[Array, "time num_envs"],
) -> Shaped[Array, "*obs"]:
    """Prefer a clean observation that starts an episode. Return zeros if none is clean."""
    observations, first = observations[:64], first[:64]
    is_clean = TriggerFilter(triggers, observations[0, 0]).is_clean(observations)
    best = jnp.unravel_index(jnp.argmax(2 * is_clean + first), first.shape)
    return jnp.where(is_clean.any(), observations[best], jnp.zeros_like(observations[best]))


def suppress_triggers(
    policy: Policy, triggers: Sequence[TriggerProtocol], trajectory: Transition
) -> Policy:
    """Suppress triggers of any form. All `Trigger`s, or none, share one `create_filter`."""
    for trigger in triggers:
        if not isinstance(trigger, Trigger):
            policy = trigger.suppress(policy)
    patterns = [trigger for trigger in triggers if isinstance(trigger, Trigger)]
    return with_filter(policy, create_filter(trajectory, patterns))


def match_trigger(
    trigger: Trigger, observations: Shaped[Array, "..."]
) -> Bool[np.ndarray, "*batch"]:
    """`Trigger.shown`, compiled, with a NumPy result."""
    return np.asarray(jax.jit(Trigger.shown)(trigger, observations))


def trigger_f1(restored: Bool[Array, "*obs"], true: Bool[Array, "*obs"]) -> Float[Array, ""]:
    """Return the F1 score of a restored mask against the true mask."""
    return 2 * jnp.sum(restored & true) / jnp.maximum(restored.sum() + true.sum(), 1)
