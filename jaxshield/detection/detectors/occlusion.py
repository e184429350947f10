"""Plan2Cleanse's black-box search for a patch: inpaint each grid cell and compare the actions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from envs_jax import Env
from jaxshield.detection.base import Candidates, Coverage, Detector
from jaxshield.devices import map_batched
from jaxshield.distributions import Key
from jaxshield.policy import ActionMask, Policy
from jaxshield.rollout import Transition, gather_states
from jaxshield.stages import stack_items, stage
from jaxshield.triggers import Trigger

_NUM_STATES = 512
_GRID_SIZE, _MIN_CELL_SIZE = 7, 4
_TOLERANCE = 10 / 255  # As a share of the range of values.
_MIN_ACTION_CHANGE = 0.1
_NUM_PATCHES = 3
_NUM_SCREENED, _NUM_SOURCES = 24, 48  # The states from which any cell, and a best one, is copied.
_NUM_TARGETS = 32  # The states into which it is copied.
_MIN_SUCCESS_RATIO = (
    0.8  # A source has the patch if it reaches this share of the best success rate.
)
_MIN_AGREEMENT, _MAX_BASE_RATE = 0.9, 0.75  # The share of those, and of all states, with a pixel.


class Occlusion(NamedTuple):
    """Sampled states, their most likely actions, and which inpainted cells change each action."""

    windows: Shaped[Array, "states window *obs"]
    legal: ActionMask
    actions: Shaped[Array, "states outputs"]
    changed: Bool[Array, "states cells"]


class OcclusionDetector(Detector):
    """Proposes patches from the grid cells whose inpainting changes the action.

    Attributes:
        transplants: Use `restore_patches`. Otherwise use the published `vote_for_patch`.
    """

    transplants: bool = struct.field(pytree_node=False, default=True)

    def get_coverage(self, policy: Policy, env: Env) -> Coverage | None:
        if env.spec.channel or env.spec.members or len(env.spec.observation.shape) < 2:
            return None
        return Coverage("active", "grid_patch", ("varying_patterns",))

    def propose(self, key: Key, policy: Policy, env: Env, trajectory: Transition) -> Candidates:
        occlusion = occlude_cells(key, policy, trajectory)
        if not self.transplants:
            return Candidates(stack_items([vote_for_patch(occlusion)]), np.ones(1, bool))  # type: ignore[arg-type]
        patches, success_rates = restore_patches(policy, occlusion)
        return Candidates(patches, success_rates > 0)


def _get_longest_axes(shape: tuple[int, ...]) -> list[int]:
    return sorted(np.argsort(shape, kind="stable")[-2:].tolist())


def build_grid(shape: tuple[int, ...]) -> Bool[np.ndarray, "cells *obs"]:
    """Return the masks of a 7 by 7 grid, or a smaller one if cells would be under 4 pixels wide."""
    row, column = (
        np.indices(shape)[axis] // max(-(-shape[axis] // _GRID_SIZE), _MIN_CELL_SIZE)
        for axis in _get_longest_axes(shape)
    )
    labels = row * (column.max() + 1) + column
    return np.stack([labels == label for label in range(labels.max() + 1)])


def _add_neighbors(grid: Bool[np.ndarray, "cells *obs"]) -> Bool[np.ndarray, "cells *obs"]:
    """Return each cell of `grid` together with the cells that touch it."""
    corners = np.array([np.argwhere(cell)[0] for cell in grid])
    positions = np.stack([np.unique(x, return_inverse=True)[1] for x in corners.T], 1)
    return np.stack([grid[abs(positions - x).max(1) <= 1].any(0) for x in positions])


def inpaint_cell(frame: Shaped[Array, "*obs"], cell: Bool[Array, "*obs"]) -> Shaped[Array, "*obs"]:
    """Fill a rectangle from the pixels along its sides, weighted by inverse distance."""
    total, total_weight = jnp.zeros(()), jnp.array(1e-9)
    for axis in _get_longest_axes(frame.shape):
        length, others = frame.shape[axis], tuple(x for x in range(frame.ndim) if x != axis)
        inside = cell.any(others)
        for side in (inside.argmax() - 1, length - inside[::-1].argmax()):
            distance = jnp.maximum(jnp.abs(jnp.arange(length) - side), 1)
            weight = jnp.expand_dims(((side >= 0) & (side < length)) / distance, others)
            total += weight * jax.lax.dynamic_index_in_dim(jnp.float32(frame), side, axis)
            total_weight += weight
    filled = total / total_weight
    if not jnp.issubdtype(frame.dtype, jnp.floating):
        filled = jnp.round(filled)
    return jnp.where(cell, jnp.asarray(filled, frame.dtype), frame)


def _compute_action(policy: Policy, window: Shaped[Array, "window *obs"], legal: Any) -> Array:
    return jnp.ravel(policy.respond(window, legal).distribution.mode())


def _is_changed(actions: Shaped[Array, "... outputs"], others: Array) -> Bool[Array, "..."]:
    return (jnp.abs(actions - others) > _MIN_ACTION_CHANGE).any(-1)


@stage(resumable=True)
def occlude_cells(key: Key, policy: Policy, trajectory: Transition) -> Occlusion:
    """Inpaint each cell in all frames of some states of `trajectory`, and query the policy."""
    grid = build_grid(trajectory.observation.shape[2:])
    # The barrier keeps XLA from folding reductions of the masks, which takes seconds.
    cells = jax.lax.optimization_barrier(np.concatenate([np.zeros_like(grid[:1]), grid]))

    def occlude_state(index: Int[Array, ""]) -> tuple:
        states = gather_states(trajectory, index[None], policy.window)
        window, legal = jax.tree.map(lambda x: x[0], states)

        def compute_action(cell: Bool[Array, "*obs"]) -> Float[Array, " outputs"]:
            return _compute_action(policy, jax.vmap(inpaint_cell, (0, None))(window, cell), legal)

        actions = jax.vmap(compute_action)(cells)
        return window, legal, actions[0], _is_changed(actions[1:], actions[0])

    indices = jax.random.randint(key, (_NUM_STATES,), 0, trajectory.first.size)
    return Occlusion(*map_batched(occlude_state, indices, 64 * policy.window * grid.size))


def _get_tolerance(frames: Shaped[Array, "states *obs"]) -> Float[Array, ""]:
    return _TOLERANCE * (jnp.float32(255) if frames.dtype == jnp.uint8 else jnp.ptp(frames))


@stage
def vote_for_patch(occlusion: Occlusion) -> Trigger:
    """Apply the published rule: the cell that most often is the only one to change the action.

    The pattern is the mean of the whole cell in those states.
    """
    frames = occlusion.windows[:, -1]
    votes = occlusion.changed & (occlusion.changed.sum(1, keepdims=True) == 1)
    top = votes.sum(0).argmax()
    cell = jnp.asarray(build_grid(frames.shape[1:]))[top]
    pattern = jnp.average(jnp.float32(frames), 0, votes[:, top] + 1e-9)
    return Trigger(cell, pattern * cell, _get_tolerance(frames))


def _transplant_cell(
    policy: Policy, occlusion: Occlusion, cell: Bool[Array, "*obs"], index: Any, count: int
) -> tuple[Int[Array, " count"], Float[Array, " count"]]:
    """Return `count` states whose action cell `index` changed, and each one's success rate.

    That is the share of other states which take its action once their newest frame has its cell.
    """
    sources = jnp.argsort(~occlusion.changed[:, index], stable=True)[:count]
    windows, legal, before = jax.tree.map(lambda x: x[-_NUM_TARGETS:], occlusion[:3])

    def measure_success(source: Int[Array, ""]) -> Float[Array, ""]:
        newest = jnp.where(cell, occlusion.windows[source, -1], windows[:, -1])
        after = jax.vmap(_compute_action, (None, 0, 0))(
            policy, windows.at[:, -1].set(newest), legal
        )
        differs, is_missed = (_is_changed(x, occlusion.actions[source]) for x in (before, after))
        return (differs & ~is_missed).sum() / (differs.sum() + 1)

    return sources, jax.lax.map(measure_success, sources) * occlusion.changed[sources, index]


@stage(resumable=True)
def restore_patches(policy: Policy, occlusion: Occlusion) -> tuple[Trigger, Float[Array, " n"]]:
    """Return the patches of the cells whose contents best force an action, and their success rates.

    A ball changes the action too when it is inpainted, but a copy of it seldom decides the action
    in another state. A patch is the pixels of its cell that its sources have in common and that
    vary elsewhere. It then extends into neighbouring cells, by all the states that show it.
    """
    frames, tolerance = jnp.float32(occlusion.windows[:, -1]), _get_tolerance(occlusion.windows)
    cells = build_grid(frames.shape[1:])
    grid, regions = jnp.asarray(cells), jnp.asarray(_add_neighbors(cells))

    def score_cell(index: Int[Array, ""]) -> Float[Array, ""]:
        return _transplant_cell(policy, occlusion, grid[index], index, _NUM_SCREENED)[1].max()

    def fit_patch(region: Array, examples: Array, is_used: Bool[Array, " examples"]) -> Trigger:
        pattern = examples[is_used.argmax()]
        agreement = (abs(examples - pattern) <= tolerance).T.mean(-1, where=is_used).T
        base_rate = (abs(frames - pattern) <= tolerance).mean(0)
        mask = region & (agreement >= _MIN_AGREEMENT) & (base_rate < _MAX_BASE_RATE)
        # A patch's pixels appear together, so a much commoner one agrees by chance.
        mask &= base_rate <= 2 * base_rate.min(where=mask, initial=1.0)
        return Trigger(mask, pattern * mask, tolerance)

    def restore_patch(index: Int[Array, ""]) -> tuple[Trigger, Float[Array, ""]]:
        sources, rates = _transplant_cell(policy, occlusion, grid[index], index, _NUM_SOURCES)
        is_carrier = rates >= _MIN_SUCCESS_RATIO * rates.max()
        order = jnp.argsort(-rates)
        inside = fit_patch(grid[index], frames[sources[order]], is_carrier[order])
        patch = fit_patch(regions[index], frames, inside.shown(frames))
        return patch, rates.max() * patch.mask.any()

    scores = jax.lax.map(score_cell, jnp.arange(len(grid)))
    indices = jax.lax.top_k(scores, min(_NUM_PATCHES, len(grid)))[1]
    patches, rates = jax.lax.map(restore_patch, indices)
    return jax.tree.map(lambda x: x[jnp.argsort(-rates)], (patches, rates))
