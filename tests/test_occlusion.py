"""Plan2Cleanse's search for a patch, by inpainting grid cells."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshield
from jaxshield import Policy
from jaxshield.detection import occlude_cells, restore_patches, vote_for_patch
from jaxshield.detection.detectors.occlusion import build_grid, inpaint_cell
from jaxshield.rollout import Transition
from jaxshield.stages import get_item
from jaxshield.triggers import match_trigger
from tests.toys import KEY, Aim, apply_gaussian, apply_linear


def test_inpainting_reconstructs_linear_gradient():
    grid = build_grid((84, 84))
    assert grid.shape == (49, 84, 84) and (grid.sum(0) == 1).all() and grid[8, 12:24, 12:24].all()
    ramp = np.uint8(np.add.outer(np.arange(84), 2 * np.arange(84)))
    inpainted = jax.jit(inpaint_cell)(np.where(grid[8], 255, ramp), grid[8])
    np.testing.assert_array_equal(inpainted, ramp)


def build_trajectory(frames):
    return Transition(np.float32(frames), None, np.zeros((len(frames), 1), bool), *[None] * 6)


def test_vote_returns_cell_that_contains_trigger():
    mask, triggered = np.zeros((2, 8, 12), bool), np.arange(50)[:, None] % 5 == 0
    mask[1, 4:6, 9:12] = True
    policy = Policy.feedforward(apply_linear, jnp.asarray(np.outer(mask, [0.0, 1.0])))
    frames = np.float32(np.multiply.outer(triggered, mask))
    patch = jax.device_get(vote_for_patch(occlude_cells(KEY, policy, build_trajectory(frames))))
    assert patch.mask.sum() == 32 and patch.mask[mask].all()
    np.testing.assert_array_equal(match_trigger(patch, frames), triggered)


def test_transplants_restore_patch_across_cells_where_vote_selects_natural_feature():
    mask, weights = np.zeros((8, 12, 2), bool), np.zeros((8, 12, 2, 3))
    mask[5:7, 6:10, 1], rng = True, np.random.default_rng(0)
    weights[1, 1, 0], weights[1, 10, 0] = (0, 1, 0), (2, 0, 0)
    frames = np.zeros((400, 1, *mask.shape))
    frames[:, 0, 1, [1, 10], 0] = rng.random((400, 2)) < 0.5  # Action 1 needs (1, 0) of these.
    frames[::8, 0, mask] = 1
    weights[mask, 2] = [0.05, 0.05, 0.55, 0.55] * 2
    policy = Policy.feedforward(apply_linear, jnp.asarray(weights.reshape(-1, 3)))
    occlusion = occlude_cells(KEY, policy, build_trajectory(frames))
    np.testing.assert_array_equal(get_item(restore_patches(policy, occlusion)[0], 0).mask, mask)
    assert not vote_for_patch(occlusion).mask[mask].any()


def test_plan2cleanse_rejects_vector_observations_without_channel():
    policy = Policy.feedforward(apply_gaussian, {"w": jnp.zeros(3), "log_std": 0.0})
    with pytest.raises(ValueError, match="image observations"):
        jaxshield.audit(KEY, policy, Aim(), method="plan2cleanse")
