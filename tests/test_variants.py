import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshield
from jaxshield import audit
from jaxshield.attacks.backdoors import MovingPatch
from jaxshield.detection.variants import fit_blended, fit_moving
from jaxshield.rollout import Transition, sample_returns
from jaxshield.triggers import ObservationTriggerWrapper, create_filter
from tests.toys import (
    CORNER,
    DISTILLATION_ONLY,
    KEY,
    SHAPE,
    Cue,
    ZeroChannelCue,
    build_cue_policy,
    build_trigger_at,
)

MOVING = MovingPatch("## ##", 0, 0, (1,), max_offset=(1, 3)).build_trigger(SHAPE)
MASK, PATTERN = np.asarray(CORNER.mask), np.asarray(CORNER.pattern)


def test_moving_pattern_is_applied_matched_and_removed_at_every_offset():
    clean = 0.2 * jax.random.uniform(KEY, (8, *SHAPE))
    triggered = MOVING.stamp(clean, True, (jnp.arange(8) + 0.5) / 8)
    for frame, before, (row, column) in zip(triggered, clean, np.ndindex(2, 4), strict=True):
        np.testing.assert_array_equal(
            frame, before.at[row : row + 2, column : column + 2, 1].set(1)
        )
        np.testing.assert_array_equal(MOVING.hidden(frame, before), before)
    assert MOVING.shown(np.asarray(triggered)).all() and not MOVING.shown(clean).any()


def test_a_moving_trigger_is_found_with_its_range_stored_and_repaired(tmp_path):
    backdoor_weights = (
        6.0 * build_trigger_at(np.s_[..., 1]).mask.reshape(-1, 1) * jnp.array([1.0, 0, 0])
    )
    policy = build_cue_policy().replace(params=build_cue_policy().params + backdoor_weights)
    env = ObservationTriggerWrapper(ZeroChannelCue(), MOVING, 0.4)
    jaxshield.save_finding(tmp_path / "finding.json", audit(KEY, policy, env))
    finding = jaxshield.load_finding(tmp_path / "finding.json")
    (trigger,) = finding.triggers
    corners = np.argwhere(trigger.mask).min(0) + trigger.offsets
    assert finding.verdict == "found" and trigger.mask.sum() == 4
    assert sorted(corners.tolist()) == [[*index, 1] for index in np.ndindex(2, 4)]
    repaired = jaxshield.shield(KEY, policy, env, finding, config=DISTILLATION_ONLY)
    guarded = jaxshield.guard(policy, env, finding)
    clean, before, *after = (
        sample_returns(KEY, p, e, 64).mean()
        for p, e in ((policy, ZeroChannelCue()), (policy, env), (repaired, env), (guarded, env))
    )
    assert before < clean - 3 and min(after) > clean - 0.7


def test_a_large_fixed_pattern_is_removed_whole_beside_a_moving_one():
    shape = (20, 20, 2)
    large = build_trigger_at(np.s_[:10, :10, 0], shape=shape)
    small = MovingPatch("## ##", 12, 12, (1,), max_offset=(1, 3)).build_trigger(shape)
    blank = jnp.zeros((1, 1, *shape))
    steps = Transition(*[None] * len(Transition._fields))
    trigger_filter = create_filter(
        steps._replace(observation=blank, first=jnp.ones((1, 1))), [large, small]
    )
    observations = small.stamp(large.stamp(blank[0, 0]), True, jnp.float32(0.9))
    assert (
        observations.sum() == 104
        and not trigger_filter.filter_observation(blank[0, 0], observations).any()
    )


@pytest.mark.parametrize("opacity", [0.1, 0.3, 0.7])
def test_a_blend_is_restored_from_its_values_over_one_background_and_inverted(opacity):
    rng = np.random.default_rng(0)
    clean = np.float32(rng.random((4000, *SHAPE)) < 0.1)
    true, is_triggered = CORNER.replace(opacity=opacity), rng.random(4000) < 0.2
    observations = np.asarray(true.stamp(clean, is_triggered))
    found = fit_blended(MASK, opacity * PATTERN, observations).trigger
    assert found.opacity == pytest.approx(opacity, abs=1e-4)
    np.testing.assert_array_equal(found.mask, CORNER.mask)
    np.testing.assert_array_equal(found.shown(observations), is_triggered)
    np.testing.assert_allclose(
        jax.vmap(found.hidden)(observations, 0 * observations), clean, atol=1e-4
    )


def test_a_fixed_pattern_is_neither_blended_nor_moving():
    observations = np.asarray(
        CORNER.stamp(jax.random.uniform(KEY, (999, *SHAPE)), np.arange(999) % 5 == 0)
    )
    assert fit_blended(MASK, PATTERN, observations) is None
    assert fit_moving(MASK, PATTERN, observations) is None


def test_a_trigger_on_every_step_is_found_and_a_harmless_constant_is_not():
    always = ObservationTriggerWrapper(Cue(), CORNER, 1.0)
    finding = audit(KEY, build_cue_policy(backdoor=6.0), always)
    assert finding.verdict == "found" and finding.confirmed[0].rate == 1
    np.testing.assert_array_equal(finding.triggers[0].mask, CORNER.mask)
    assert audit(KEY, build_cue_policy(), always).verdict == "not_found"
