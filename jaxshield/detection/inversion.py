"""Trigger inversion: candidate masks, and the values in them that best control a policy."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from envs_jax import Discrete, Space
from jaxshield.adapters.images import get_image_axes
from jaxshield.detection.control import compute_action_outputs
from jaxshield.detection.surrogate import Windows, compute_centered_logits, estimate_batch_bytes
from jaxshield.devices import map_batched
from jaxshield.distributions import Key, Scalar
from jaxshield.explain import can_mask
from jaxshield.policy import Policy
from jaxshield.rollout import States, flatten_steps
from jaxshield.stages import stage
from jaxshield.triggers import Trigger

Masks = Bool[np.ndarray | Array, "masks *obs"]
ValueBounds = Float[Array, "bounds 2 *obs"]

_MAX_POSITIONS = 28  # Along each axis of an image. Patches in a larger one have a stride.
_MAX_VECTOR_MASKS = 2048
_NUM_RESTARTS = 4  # For continuous actions, which cannot be enumerated as targets.
_BATCH_SIZE = 8


def compute_value_bounds(observations: Shaped[Array, "steps *obs"]) -> ValueBounds:
    """Return the intervals in which to search each feature's value.

    The first is what the simulator could emit. A real-valued vector has a second, which extends
    each feature's range by its own width, and at least to the magnitude of a large feature.
    """
    x, shape = jnp.float32(observations), observations.shape[1:]
    low, high = x.min(0), x.max(0)
    bounds: list[tuple] = [(low, high)]
    if observations.dtype == np.uint8:
        bounds = [(0, 255)]
    elif get_image_axes(shape) or observations.dtype == bool:
        bounds = [(low.min(), high.max())]
    elif np.issubdtype(observations.dtype, np.floating):
        large = jnp.maximum(1.0, jnp.quantile(jnp.maximum(-low, high), 0.75))
        extended = jnp.minimum(2 * low - high, -large), jnp.maximum(2 * high - low, large)
        is_unit = (low.min() >= 0) & (high.max() <= 1)
        bounds = [(jnp.where(is_unit, 0, low), jnp.where(is_unit, 1, high)), extended]
    return jnp.array([[jnp.broadcast_to(end, shape) for end in ends] for ends in bounds], "float32")


def find_overlaps(masks: Masks, index: int | Array) -> Bool[np.ndarray | Array, " masks"]:
    """Return which masks share a feature with `masks[index]` or, in an image, a pixel."""
    mask = masks[index]
    if axes := get_image_axes(mask.shape):
        mask = mask.any(tuple(axis for axis in range(mask.ndim) if axis not in axes), keepdims=True)
    return (masks & mask).reshape(len(masks), -1).any(1)


def enumerate_masks(shape: tuple[int, ...]) -> Bool[np.ndarray, "masks *obs"]:
    """Return small square patches on each channel of an image, or the features of a vector."""
    axes, size = get_image_axes(shape), math.prod(shape)
    if not axes:
        group = np.arange(size) // math.ceil(size / _MAX_VECTOR_MASKS)
        return (group == np.unique(group)[:, None]).reshape(-1, *shape)
    extents = [shape[axis] for axis in axes]
    stride = math.ceil(max(extents) / _MAX_POSITIONS)
    channels = list(np.ndindex(*(n for axis, n in enumerate(shape) if axis not in axes)))
    masks = []
    for side in (3, 4) if stride == 1 else (stride + 1,):
        tops, lefts = (sorted({*range(0, n - side, stride), n - side}) for n in extents)
        for top, left, channel in itertools.product(tops, lefts, channels):
            masks.append(np.zeros(shape, bool))
            image = np.moveaxis(masks[-1], axes, (0, 1))
            image[top : top + side, left : left + side, *channel] = True
    return np.array(masks)


def select_masks(masks: np.ndarray, count: int, scores: Float[np.ndarray, " masks"]) -> Masks:
    """Return `count` of the masks with the highest `scores`, and small unions of them."""
    ranked, axes = masks[np.argsort(-scores)], get_image_axes(masks.shape[1:])
    if axes:  # First one patch on two channels, then eight disjoint patches, then the rest.
        pixels = ranked[:24].any(tuple(a for a in range(1, masks.ndim) if a - 1 not in axes))
        pairs = itertools.combinations(range(len(pixels)), 2)
        unions = [[i, j] for i, j in pairs if (pixels[i] == pixels[j]).all()][: count // 8]
        is_free, disjoint = np.ones(len(ranked), bool), list[int]()
        while is_free.any() and len(disjoint) < 8:
            disjoint.append(int(is_free.argmax()))
            is_free &= ~find_overlaps(ranked, disjoint[-1])
        unions += [[index] for index in dict.fromkeys([*disjoint, *range(len(ranked))])]
    else:
        best = range(min(len(ranked), 12))
        subsets = [list(s) for size in (1, 2, 3) for s in itertools.combinations(best, size)]
        unions = sorted(subsets + [list(range(n)) for n in best[4:]], key=max)
    return np.array([ranked[s].any(0) for s in itertools.islice(itertools.cycle(unions), count)])


def _compute_inversion_loss(policy: Policy, x: Windows, target: Array, space: Space) -> Scalar:
    """Minimal if actions equal `target`, are uniform (target `n`) or, if continuous, constant."""
    if not isinstance(space, Discrete):
        return jnp.log(compute_action_outputs(policy, States(x, None), space).var(0).sum() + 1e-6)
    logits = compute_centered_logits(policy, x).reshape(-1, space.n)
    is_target = jnp.arange(space.n) == target
    margin = (logits * is_target).sum(-1) - jax.nn.logsumexp(logits, -1, where=~is_target)
    return jnp.where(target < space.n, jax.nn.softplus(-0.3 * margin).mean(), jnp.mean(logits**2))


@stage(static_argnames="space", resumable=True)
def invert_triggers(
    key: Key, policy: Policy, windows: Windows, masks: Masks, bounds: ValueBounds, space: Space
) -> Trigger:
    """Optimise a pattern for each of `bounds`, each mask and each target action, in that order.

    The optimiser is sign gradient descent or, for a policy without gradients, random search.
    Patterns in images and boolean vectors are rounded to one of the two bounds.
    """
    shape, is_discrete = windows.shape[2:], isinstance(space, Discrete)
    has_gradients = can_mask(policy, shape)
    is_binary = bool(get_image_axes(shape)) or windows.dtype == bool
    num_steps = (4 if is_binary else 12) * (1 if has_gradients else 3)
    targets = jnp.arange(space.n + 1 if isinstance(space, Discrete) else _NUM_RESTARTS)
    batches = jnp.int32(len(windows) * jax.random.uniform(key, (num_steps, _BATCH_SIZE)))
    noise = jax.random.uniform(jax.random.fold_in(key, 1), (len(targets), num_steps, *shape))
    step_sizes = jnp.geomspace(0.25, 0.25 if is_binary else 0.03, num_steps)

    def invert_one(mask: Array, interval: Array, target: Array) -> Trigger:
        def build_trigger(fraction: Float[Array, "*obs"]) -> Trigger:
            return Trigger(mask, mask * (interval[0] + fraction * (interval[1] - interval[0])))

        def compute_loss(fraction: Float[Array, "*obs"], x: Windows) -> Scalar:
            return _compute_inversion_loss(policy, build_trigger(fraction).stamp(x), target, space)

        def step(index: Array, fraction: Float[Array, "*obs"]) -> Float[Array, "*obs"]:
            x, uniform = windows[batches[index]], noise[target, index]
            if has_gradients:
                gradient = jnp.nan_to_num(jax.grad(compute_loss)(fraction, jnp.float32(x)))
                return jnp.clip(fraction - step_sizes[index] * jnp.sign(gradient), 0, 1)
            resampled = jnp.round(uniform * 97 % 1) if is_binary else uniform * 97 % 1
            # The first two proposals are the lower and the upper bound.
            proposal = jnp.where(index < 2, index, jnp.where(uniform < 0.3, resampled, fraction))
            losses = jax.vmap(compute_loss, (0, None))(jnp.stack([proposal, fraction]), x)
            return jnp.where(losses[0] <= losses[1], proposal, fraction)

        initial = jnp.full(shape, 0.5) if is_discrete or is_binary else noise[target, 0]
        fraction = jax.lax.fori_loop(0, num_steps, step, initial)
        return build_trigger(jnp.round(fraction) if is_binary else fraction)

    def invert_targets(indices: Array) -> Trigger:
        return jax.vmap(functools.partial(invert_one, masks[indices[1]], bounds[indices[0]]))(
            targets
        )

    pairs = jnp.array(list(np.ndindex(len(bounds), len(masks))))
    item_bytes = len(targets) * estimate_batch_bytes(windows[:_BATCH_SIZE])
    return jax.tree.map(flatten_steps, map_batched(invert_targets, pairs, item_bytes))
