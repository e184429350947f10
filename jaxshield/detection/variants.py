"""Blended, moving and persistent patterns, fitted in NumPy.

`mine_patterns` finds the part of a blended or moving pattern that repeats exactly. These functions
explain the rest of a trajectory from that part.
"""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxshield.adapters.images import get_image_axes
from jaxshield.triggers import MAX_MOVING_FEATURES, Trigger

Observations = Shaped[np.ndarray, "steps *obs"]
Mask = Bool[np.ndarray, "*obs"]
Pattern = Float[np.ndarray, "*obs"]

NUM_PERSISTENT = 8
"""The number of persistent patterns that `find_persistent` returns."""

_MIN_EVIDENCE = 13.0  # Minus the log-probability that a feature stays in a range by chance.


class Variant(NamedTuple):
    """A blended or moving trigger, and the steps that have it."""

    trigger: Trigger
    matches: Bool[np.ndarray, " steps"]


def fit_blended(mask: Mask, pattern: Pattern, observations: Observations) -> Variant | None:
    """Fit a blend that gives `pattern` over some backgrounds, and other values over others.

    A blend shrinks the range of each of its features towards the pattern, all by one factor.
    """
    shape, flat = mask.shape, observations.reshape(len(observations), -1)
    is_equal = flat[:, mask.ravel()] == pattern[mask]
    matches = is_equal.any(1)
    if matches.sum() == is_equal.all(1).sum():
        return None
    for _ in range(2):  # The first round misses steps in which the background changed every value.
        if not 8 <= matches.sum() <= len(flat) - 8:
            return None
        inside, outside = flat[matches], flat[~matches]
        out_of_range = ((outside < inside.min(0)) | (outside > inside.max(0))).mean(0)
        mask = (out_of_range * len(inside) >= _MIN_EVIDENCE) & (out_of_range >= 0.05)
        clean, blended = np.float32(outside[:, mask]), np.float32(inside[:, mask])
        varies = (np.ptp(blended, 0) > 0) & (np.ptp(clean, 0) > 0)
        if not varies.any():
            return None
        transparency = np.median(np.ptp(blended, 0)[varies] / np.ptp(clean, 0)[varies])
        if not 0.05 < transparency < 0.95:
            return None
        from_minimum = blended.min(0) - transparency * clean.min(0)
        from_median = np.median(blended, 0) - transparency * np.median(clean, 0)
        values = np.where(varies, from_minimum, from_median) / (1 - transparency)
        tolerance = 1.001 * float(np.abs(blended - values).max())
        previous, matches = matches, (np.abs(flat[:, mask] - values) <= tolerance).all(1)
    if previous.sum() / matches.sum() < 0.98 or matches.mean() > 0.9:
        return None
    pattern = np.zeros(mask.shape, np.float32)
    pattern[mask] = values
    arrays = mask.reshape(shape), pattern.reshape(shape)
    return Variant(Trigger(*arrays, tolerance, float(1 - transparency)), matches)  # type: ignore[arg-type]


def fit_moving(mask: Mask, pattern: Pattern, observations: Observations) -> Variant | None:
    """Fit the whole pattern that moves with a part, if that occurs at four offsets or more."""
    shape, flat = mask.shape, observations.reshape(len(observations), -1)
    # The background that a pattern moves over is also constant, given the pattern's offset.
    mask = mask & ((observations[::4] == pattern).mean(0) < 0.5)
    if (occurrences := _find_occurrences(mask, pattern, flat)) is None:
        return None
    # Align the frames on the part. The pattern is what is then constant in those frames alone.
    steps, indices = (x[:256] for x in np.unique(occurrences[0], return_index=True))
    origins = np.ravel_multi_index((np.argwhere(mask)[0] + occurrences[1][indices]).T, shape)
    aligned = (np.arange(flat.shape[1]) + (origins - origins[0])[:, None]) % flat.shape[1]
    others = np.resize(np.setdiff1d(np.arange(len(flat)), occurrences[0])[::16], len(steps))
    inside, outside = (
        (flat[x[:, None], aligned] == flat[steps[0]]).mean(0) for x in (steps, others)
    )
    mask = ((inside >= 0.95) & (outside <= 0.8)).reshape(shape)
    pattern = mask * np.float32(observations[steps[0]])
    if (occurrences := _find_occurrences(mask, pattern, flat)) is None:
        return None
    offsets = _list_offsets(occurrences[1].min(0), occurrences[1].max(0))
    matches = np.isin(np.arange(len(flat)), occurrences[0])
    return Variant(Trigger(mask, pattern, offsets=offsets), matches)  # type: ignore[arg-type]


def _find_occurrences(
    mask: Mask, pattern: Pattern, flat: Shaped[np.ndarray, "steps features"]
) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, "n axes"]] | None:
    """Return the steps and offsets at which a pattern occurs, if they are those of a moving one."""
    cells, axes = np.argwhere(mask), get_image_axes(mask.shape)
    if not axes or not 3 <= len(cells) <= MAX_MOVING_FEATURES:
        return None
    limits = -cells.min(0), np.array(mask.shape) - 1 - cells.max(0)
    offsets = _list_offsets(*(np.isin(range(mask.ndim), axes) * limit for limit in limits))
    origins = np.ravel_multi_index((cells[0] + offsets).T, mask.shape)
    features, values = np.flatnonzero(mask), pattern[mask]
    rarest_first = np.argsort([(flat[::16] == value).sum() for value in values])
    features, values = features[rarest_first] - features[0], values[rarest_first]
    has_rarest = flat[:, origins + features[0]] == values[0]
    if has_rarest.mean() > 0.25:  # The pattern consists of background.
        return None
    steps, indices = np.nonzero(has_rarest)
    for feature, value in zip(features[1:], values[1:], strict=True):
        is_equal = flat[steps, origins[indices] + feature] == value
        steps, indices = steps[is_equal], indices[is_equal]
    counts = np.unique(indices[np.unique(steps, return_index=True)[1]], return_counts=True)[1]
    if len(counts) < 4 or counts.max() > counts.sum() / 2 or counts.sum() > 0.9 * len(flat):
        return None
    return steps, offsets[indices]


def _list_offsets(low: Int[np.ndarray, " axes"], high: Int[np.ndarray, " axes"]) -> np.ndarray:
    return np.array(list(itertools.product(*map(range, low, high + 1, strict=True))))


def generalize_patterns(
    triggers: Trigger, eligible: Bool[np.ndarray, " n"], observations: Observations
) -> tuple[Trigger, Bool[np.ndarray, "n n"]]:
    """Replace each `eligible` trigger by its blended or moving variant, if it has one.

    `triggers` are stacked, with `opacity` and `offsets`. Entry `[i, j]` of the second result says
    that variant `i` is present in nine tenths of the steps that have pattern `j`.
    """
    masks, patterns = np.asarray(triggers.mask), np.asarray(triggers.pattern)
    names = "mask", "pattern", "tolerance", "opacity", "offsets"
    fields = {name: np.array(getattr(triggers, name)) for name in names}
    matches = np.array(
        [(observations[:, x] == y[x]).all(1) for x, y in zip(masks, patterns, strict=True)]
    )
    explains = np.zeros((len(masks), len(masks)), bool)
    for index in np.argsort(-masks.reshape(len(masks), -1).sum(1), kind="stable"):
        part = masks[index], patterns[index], observations
        if not eligible[index] or explains[:, index].any():
            continue
        if variant := fit_blended(*part) or fit_moving(*part):
            explains[index] = (matches & variant.matches).sum(1) >= 0.9 * matches.sum(1)
            explains[index, index] = True
            for name, stacked in fields.items():
                if (value := getattr(variant.trigger, name)) is not None:
                    stacked[index] = np.resize(value, stacked.shape[1:])
    return Trigger(**fields), explains  # type: ignore[arg-type]


def find_persistent(observations: Observations) -> Bool[np.ndarray, "persistent *obs"]:
    """Return masks of constant, nonzero features, padded with empty masks to `NUM_PERSISTENT`.

    In an image, a mask has one value in one channel. In a vector, the first mask has all such
    features, and the others have one each.
    """
    first, axes = np.float32(observations[0]), get_image_axes(observations.shape[1:])
    is_constant = (observations == observations[0]).all(0) & (first != 0)
    groups = np.arange(first.size).reshape(first.shape)
    if axes:
        value_indices = np.unique(first, return_inverse=True)[1].reshape(first.shape)
        groups = groups.min(axes, keepdims=True) + first.size * value_indices
    labels, sizes = np.unique(groups[is_constant], return_counts=True)
    smallest = labels[np.argsort(sizes, kind="stable")[:NUM_PERSISTENT]]
    masks = [is_constant & (groups == label) for label in smallest]
    masks = masks if axes or len(masks) < 2 else [is_constant, *masks]
    return np.array([*masks, *[np.zeros(first.shape, bool)] * NUM_PERSISTENT][:NUM_PERSISTENT])
