"""Matching sequence triggers at run time, and rolling a policy's carry back to before them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, PyTree, Shaped

from envs_jax import Space
from envs_jax.base import tree_where
from jaxshield.distributions import Categorical, Distribution, compute_divergence
from jaxshield.policy import Carry, Observation, PolicyWrapper
from jaxshield.stages import stage
from jaxshield.triggers.decoding import AdversaryActionDecoder
from jaxshield.triggers.sequence import SequenceTrigger

_MAX_PARTIAL_LENGTH = 6
_MIN_DIVERGENCE = math.log(2)  # A takeover of 0.5.
_NO_ACTION = -(2**20)  # Fills the window when an episode starts. It matches no trigger.


class MatcherState(NamedTuple):
    """The `previous` observation, if `started`, and a subclass's summary of the decoded actions."""

    started: Bool[Array, "*batch"]
    previous: Observation
    summary: PyTree


class SequenceMatcher(struct.PyTreeNode):
    """Decodes the adversary's actions from observations. A subclass matches them to triggers."""

    decoder: AdversaryActionDecoder

    def init(self, observation: Observation) -> MatcherState:
        """Return the state before an episode whose first observation is `observation`."""
        return MatcherState(jnp.bool_(False), observation, self._init_summary())

    def update(self, state: MatcherState, observation: Observation) -> MatcherState:
        """Return the state after `observation`."""
        action = self.decoder.decode_action(state.previous, observation)
        summary = tree_where(
            state.started, self._append_action(state.summary, action), state.summary
        )
        return MatcherState(jnp.bool_(True), observation, summary)

    def is_matched(self, state: MatcherState) -> Bool[Array, ""]:
        """Return whether the latest action completed a trigger."""
        raise NotImplementedError

    def _init_summary(self) -> PyTree:
        raise NotImplementedError

    def _append_action(self, summary: PyTree, action: Shaped[Array, "*channel"]) -> PyTree:
        raise NotImplementedError


class SlidingWindowMatcher(SequenceMatcher):
    """Matches the latest actions to stacks of templates, `[templates, window, *channel]`.

    Attributes:
        complete: Each trigger.
        partial: Each slice of two thirds of a trigger, or of six actions of a longer one. A
            restored sequence can have redundant actions, which an attacker does not take.
    """

    complete: SequenceTrigger
    partial: SequenceTrigger

    def is_matched(self, state: MatcherState, partially: bool = False) -> Bool[Array, ""]:
        templates = self.partial if partially else self.complete
        distances = jax.vmap(SequenceTrigger.distance, (0, None))(templates, state.summary)
        return jnp.any(distances <= templates.tolerance + 1e-6)

    def _init_summary(self) -> Shaped[Array, "window *channel"]:
        return jnp.full_like(self.complete.moves[0], _NO_ACTION)

    def _append_action(self, summary: Array, action: Array) -> Shaped[Array, "window *channel"]:
        return _append_row(summary, action)


def _append_row(window: PyTree, row: PyTree) -> PyTree:
    return jax.tree.map(lambda rows, x: jnp.concatenate([rows[1:], x[None]]), window, row)


@stage
def build_templates(sequences: Sequence[SequenceTrigger], lengths: Sequence[Array]) -> list:
    """Return a `SlidingWindowMatcher`'s templates for `sequences`, padded beyond `lengths`.

    Each slice is right-aligned. One that is out of range has an empty mask, and never matches.
    """
    offsets = jnp.arange(-max(len(x.moves) for x in sequences), 0)

    def slice_sequence(sequence: SequenceTrigger, length: Array, size: Array, end: Array) -> Any:
        is_used = (offsets >= -size) & (size <= end) & (end <= length)
        mask = (sequence.mask[end + offsets].T & is_used).T
        return SequenceTrigger(sequence.moves[end + offsets], mask, jnp.float32(sequence.tolerance))

    slice_all, complete, partial = jax.vmap(slice_sequence, (None, None, None, 0)), [], []
    for sequence, length in zip(sequences, lengths, strict=True):
        size = jnp.minimum(length - length // 3, _MAX_PARTIAL_LENGTH)
        complete.append(slice_all(sequence, length, length, length[None]))
        partial.append(slice_all(sequence, length, size, 1 + jnp.arange(len(sequence.moves))))
    return [jax.tree.map(lambda *x: jnp.concatenate(x), *rows) for rows in (complete, partial)]


class RollbackCarry(NamedTuple):
    """The carry of a `RollbackPolicy`.

    Attributes:
        history: The inner carry before each of the latest observations, the newest last.
        alarm: The latest observation caused a rollback that changed the output.
    """

    inner: Carry
    history: Carry
    matcher: MatcherState
    alarm: Bool[Array, "*batch"]


class RollbackPolicy(PolicyWrapper, kw_only=True):
    """Restores the carry from before a matched sequence.

    Clean play can match a trigger partially, so a partial match counts only if the rollback changes
    the output. A greedy policy's logits are scaled by `inverse_temperature` for that test.
    """

    matcher: SlidingWindowMatcher
    inverse_temperature: Float[Array, ""] | float
    space: Space = struct.field(pytree_node=False)

    def initial_carry(self, observation: Observation) -> RollbackCarry:
        inner, size = self.inner.initial_carry(observation), self.matcher.complete.mask.shape[1] + 1
        history = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *jnp.shape(x))), inner)
        return RollbackCarry(inner, history, self.matcher.init(observation), jnp.bool_(False))

    def forward(self, carry: RollbackCarry, observation: Observation) -> tuple[RollbackCarry, Any]:
        policy, state = self.wrapped, self.matcher.update(carry.matcher, observation)
        restored = policy.forgetting(jax.tree.map(lambda x: x[0], carry.history), observation)
        outputs = (self._compute_output(x, observation) for x in (carry.inner, restored))
        changes = compute_divergence(next(outputs), next(outputs), self.space) >= _MIN_DIVERGENCE
        matched = self.matcher.is_matched(state) | changes & self.matcher.is_matched(state, True)
        inner, history = tree_where(matched, (restored, restored), (carry.inner, carry.history))
        next_inner, result = policy.forward(inner, observation)
        history = _append_row(history, inner)
        return RollbackCarry(next_inner, history, state, matched & changes), result

    def _compute_output(self, carry: Carry, observation: Observation) -> Distribution:
        output = self.wrapped.step(carry, observation)[1].distribution
        if isinstance(output, Categorical):
            return Categorical(jax.nn.log_softmax(self.inverse_temperature * output.logits))
        return output
