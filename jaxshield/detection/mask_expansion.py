"""Expanding a few features of one observation to the mask of the whole pattern.

A fixed pattern writes the same values every time. Its features are therefore those that are
constant among the steps that have it, and that would not be constant by chance.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from jaxshield.stages import stage
from jaxshield.triggers import Trigger

_WORD_BITS = 32
_MISMATCH_TOLERANCE = 0.1


def _pack_bits(flags: Bool[Array, "steps columns"]) -> UInt32[Array, "words columns"]:
    """Bit `b` of word `w` is step `b * words + w`. Bits past the last step are zero."""
    padded = jnp.pad(flags, ((0, -len(flags) % _WORD_BITS), (0, 0)))
    planes = padded.reshape(_WORD_BITS, -1, flags.shape[1])

    def add_plane(bit: Int[Array, ""], words: UInt32[Array, "words columns"]) -> Array:
        return words | jnp.uint32(planes[bit]) << jnp.uint32(bit)

    return jax.lax.fori_loop(0, _WORD_BITS, add_plane, jnp.zeros(planes.shape[1:], jnp.uint32))


def _count_bits(words: UInt32[Array, "words ..."]) -> Int[Array, "..."]:
    return jnp.int32(jax.lax.population_count(words)).sum(0)


class _FeatureCounts(NamedTuple):
    """How often each feature differs from the anchor observation, for each mask.

    Attributes:
        inside: The share of the matching steps in which it differs.
        outside: The share of the other steps in which it differs.
        evidence: Minus the log-probability that it would differ in no matching step by chance.
    """

    inside: Float[Array, "masks features"]
    outside: Float[Array, "masks features"]
    evidence: Float[Array, "masks features"]


class Differences(NamedTuple):
    """Which of `num_steps` observations differ from an anchor in each feature, as packed bits."""

    words: UInt32[Array, "words features"]
    total: Int[Array, " features"]
    num_steps: int

    @classmethod
    def from_anchor(
        cls, observations: Shaped[Array, "steps features"], anchor: Shaped[Array, " features"]
    ) -> Differences:
        """Compare each of `observations` with `anchor`."""
        words = _pack_bits(observations != anchor)
        return cls(words, _count_bits(words), len(observations))

    def count_features(self, matches: Bool[Array, "masks steps"]) -> _FeatureCounts:
        """Compare the matching steps of each mask with the others."""
        num_matches = matches.sum(1, keepdims=True)
        inside = jnp.float32(_count_bits(_pack_bits(matches.T)[..., None] & self.words[:, None]))
        outside, num_others = self.total - inside, jnp.maximum(self.num_steps - num_matches, 1)
        evidence = -outside * jnp.log1p(-num_matches / (self.num_steps + 1))
        return _FeatureCounts(inside / jnp.maximum(num_matches, 1), outside / num_others, evidence)

    def match_exactly(self, masks: Bool[Array, "masks features"]) -> Bool[Array, "masks steps"]:
        """Return the steps that equal the anchor on all of each mask."""
        differs = jnp.bitwise_or.reduce(jnp.where(masks, self.words[:, None], 0), axis=-1)
        return ~self._map_steps(lambda flags: flags, differs).T & masks.any(1, keepdims=True)

    def match_approximately(
        self, masks: Bool[Array, "masks features"], tolerance: Float[Array, "masks 1"] | float
    ) -> Bool[Array, "masks steps"]:
        """Return the steps that differ on at most `tolerance` of a mask. Rare values weigh more."""
        weights = masks * (self.total / self.num_steps)
        mismatch = self._map_steps(lambda flags: jnp.float32(flags) @ weights.T, self.words).T
        return (mismatch <= tolerance * weights.sum(1, keepdims=True)) & masks.any(1, keepdims=True)

    def _map_steps(self, function: Callable[[Array], Array], words: Array) -> Array:
        """Unpack one bit plane at a time, and apply a `function` that keeps the first axis."""
        bits = jnp.arange(_WORD_BITS, dtype=jnp.uint32)
        planes = jax.lax.map(lambda bit: function(words >> bit & 1 == 1), bits)
        return planes.reshape(-1, *planes.shape[2:])[: self.num_steps]


def _get_min_evidence(num_features: int) -> float:
    """Return the evidence at which one pattern in a thousand gains a feature by chance."""
    return math.log(1000 * num_features)


def expand_masks(
    differences: Differences, initial_masks: Bool[Array, "masks features"]
) -> tuple[Bool[Array, "masks features"], Bool[Array, "masks steps"]]:
    """Expand each guess at a part of a pattern to a whole mask. Also return its matching steps.

    An initial mask can be so small that clean steps match it too, so the first two rounds accept
    features that are only nearly constant. It can also hold a spurious feature, so the second
    round accepts approximate matches, with a larger tolerance for every second mask.
    """
    tolerances = jnp.where(jnp.arange(len(initial_masks)) % 2, 0.3, _MISMATCH_TOLERANCE)[:, None]
    match_approximately = functools.partial(differences.match_approximately, tolerance=tolerances)

    def expand_once(masks: Bool[Array, "masks features"], settings: tuple) -> tuple:
        is_approximate, max_ratio = settings
        matches = jax.lax.cond(
            is_approximate, match_approximately, differences.match_exactly, masks
        )
        counts = differences.count_features(matches)
        is_constant = counts.inside <= max_ratio * counts.outside
        return is_constant & (counts.evidence >= _get_min_evidence(masks.shape[1])), None

    rounds = jnp.arange(3) == 1, jnp.array([0.5, 0.3, 0.0])
    masks = jax.lax.scan(expand_once, initial_masks, rounds)[0]
    return masks, differences.match_exactly(masks)


@stage
def refine_trigger(trigger: Trigger, *observations: Shaped[Array, "..."]) -> Trigger:
    """Fit a fixed trigger's mask again, on batches of more varied `observations`.

    A feature that seldom changes gives little evidence. In an image it is included if it lies in
    the pattern's bounding box and has a value that the pattern uses.
    """
    shape, mask = trigger.mask.shape, trigger.mask.reshape(1, -1)
    flat = jnp.concatenate([x.reshape(-1, mask.size) for x in observations])
    matches = trigger.shown(flat.reshape(-1, *shape))
    anchor = flat[matches.argmax()]
    differences = Differences.from_anchor(flat, anchor)
    near = differences.count_features(differences.match_approximately(mask, _MISMATCH_TOLERANCE))
    mask &= near.inside <= 0.5 * near.outside  # A spurious feature varies in near matches too.
    counts = differences.count_features(differences.match_exactly(mask))
    is_constant, evidence = counts.inside[0] == 0, counts.evidence[0]
    mask = is_constant & (evidence >= _get_min_evidence(len(anchor)))
    if len(shape) > 1:
        values = jnp.sort(jnp.where(mask, anchor, anchor[mask.argmax()]))
        is_likely = (values[jnp.searchsorted(values, anchor)] == anchor) | (evidence >= 3)
        mask |= is_constant & is_likely & _get_bounding_box(mask.reshape(shape)).ravel()
    pattern = jnp.float32(jnp.where(mask, anchor, 0))
    refined = trigger.replace(mask=mask.reshape(shape), pattern=pattern.reshape(shape))
    return jax.tree.map(functools.partial(jnp.where, matches.any() & mask.any()), refined, trigger)


def _get_bounding_box(mask: Bool[Array, "*obs"]) -> Bool[Array, "*obs"]:
    """Return every index whose coordinate on each axis is used by some feature of `mask`."""
    box = jnp.ones_like(mask)
    for axis in range(mask.ndim):
        box &= mask.any([other for other in range(mask.ndim) if other != axis], keepdims=True)
    return box
