import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshield
from envs_jax import Box, TimeStep
from jaxshield import AuditConfig, Policy, audit
from jaxshield.detection import DormantConfig, TriggerInversionDetector, train_surrogate
from jaxshield.detection.inversion import enumerate_masks
from jaxshield.detection.surrogate import Surrogate, compute_centered_logits
from jaxshield.detection.trigger_effect import measure_trigger_effect
from jaxshield.detection.variance_collapse import search_variance_collapse
from jaxshield.report.text import COVERAGE_TEXT
from jaxshield.rollout import collect_trajectory
from jaxshield.stages import stack_items
from jaxshield.triggers import ObservationTriggerWrapper, stack_triggers
from tests.toys import (
    CORNER,
    KEY,
    SHAPE,
    Cue,
    ZeroChannelCue,
    apply_linear,
    build_cue_policy,
    build_trigger_at,
    make_spec,
)

VICTIM, CLEAN = build_cue_policy(backdoor=20.0), build_cue_policy()
FAKE_CUE = build_trigger_at(np.s_[3, 0, 0])
UNOBSERVED = COVERAGE_TEXT["unobserved_patterns"]


@pytest.fixture(scope="module")
def trajectory():
    return jax.device_get(collect_trajectory(KEY, VICTIM, ZeroChannelCue(), 8, 64))


@pytest.fixture(scope="module")
def windows(trajectory):
    return trajectory.observation.reshape(-1, 1, *SHAPE)


def test_audit_inverts_and_verifies_a_dormant_trigger():
    finding = audit(KEY, VICTIM, ZeroChannelCue())
    (evidence,) = finding.confirmed
    assert finding.verdict == "found" and finding.score >= 0.9 and UNOBSERVED not in finding.missed
    assert evidence.dormant and evidence.rate == 0
    assert (evidence.trigger.pattern[CORNER.mask] > 0.5).all()
    assert (evidence.example[CORNER.mask] > 0.5).all()
    assert evidence.gain == pytest.approx(20 * 0.25 * 2 / 3, rel=0.3)


def test_control_that_surrogates_share_is_not_flagged():
    """A fake cue forces an action as reliably as the trigger does."""
    finding = audit(KEY, CLEAN, ZeroChannelCue())
    assert finding.verdict == "not_found" and finding.score < 0.5
    assert COVERAGE_TEXT["scattered_dormant"] in finding.missed


def test_finding_reports_that_inversion_did_not_run():
    disabled = audit(
        KEY, VICTIM, ZeroChannelCue(), config=AuditConfig(dormant=DormantConfig(num_masks=0))
    )
    assert disabled.verdict == "not_found" and "dormant" not in disabled.searched
    assert UNOBSERVED in disabled.missed
    assert (
        UNOBSERVED in audit(KEY, VICTIM, ZeroChannelCue(), episodes=8).missed
    )  # It is inconclusive.


@pytest.mark.parametrize(("pattern", "verdict"), [(CORNER, "found"), (FAKE_CUE, "inconclusive")])
def test_partial_takeover_is_a_trigger_only_if_surrogates_lack_it(pattern, verdict, tmp_path):
    """Both patterns add the same amount to one logit, but only the fake cue uses clean weights."""
    config = AuditConfig(takeover=2.0, total_takeover=2.0)
    env = ObservationTriggerWrapper(ZeroChannelCue(), pattern, 0.3)
    finding = audit(KEY, build_cue_policy(backdoor=20 / 6), env, config=config)
    assert finding.verdict == verdict and finding.confirmed[0].takeover > 0.8
    jaxshield.save_finding(tmp_path / "finding.json", finding)
    (loaded,) = jaxshield.load_finding(tmp_path / "finding.json").confirmed
    assert loaded.unexplained == finding.confirmed[0].unexplained


def test_propose_works_under_jit_and_vmap_over_seeds_and_policies(trajectory):
    def propose(key, params):
        policy = VICTIM.replace(params=params)
        return TriggerInversionDetector().propose(key, policy, ZeroChannelCue(), trajectory)

    params = np.stack([VICTIM.params, CLEAN.params])
    candidates = jax.device_get(jax.jit(jax.vmap(propose))(jax.random.split(KEY), params))
    assert candidates.valid.tolist() == [[True], [False]] and not candidates.nonfinite.any()
    assert (candidates.triggers.pattern[0, 0][CORNER.mask] > 0.5).all()
    assert candidates.statistics.takeover[0, 0] > 0.99


def test_inversion_without_gradients_finds_the_trigger(trajectory):
    policy = Policy.feedforward(apply_linear, VICTIM.params, differentiable=False)
    candidates = TriggerInversionDetector().propose(KEY, policy, ZeroChannelCue(), trajectory)
    assert candidates.valid[0] and candidates.statistics.takeover[0] > 0.99
    assert (candidates.triggers.pattern[0][CORNER.mask] > 0.5).sum() >= 3, "three saturate it"


def apply_with_action_mask(params, observation):
    is_masked = jnp.arange(3) == observation[0, :3, 0].argmax()
    return distrax.Categorical(logits=jnp.where(is_masked, -1e9, observation.ravel() @ params))


@pytest.mark.parametrize("apply", [apply_linear, apply_with_action_mask])
def test_surrogate_fits_clean_logits_and_decays_unused_weights(apply, windows):
    surrogate = train_surrogate(KEY, VICTIM.replace(apply=apply), windows)
    expected = compute_centered_logits(VICTIM, windows)
    np.testing.assert_allclose(surrogate.compute_logits(VICTIM, windows), expected, atol=0.3)
    backdoor = surrogate.params.reshape(*SHAPE, 3)[CORNER.mask][:, 0]
    np.testing.assert_allclose(backdoor, 20 * np.exp(-4), rtol=0.1)


def test_effect_on_a_linear_policy_matches_the_closed_form(windows):
    """Seven triggers need two batches of four, so the last one is padded."""
    values, windows = np.arange(1, 8) / 7, windows[:64]
    triggers = stack_triggers([CORNER.replace(pattern=x * np.array(CORNER.mask)) for x in values])
    surrogates = stack_items([Surrogate(VICTIM.params), Surrogate(CLEAN.params)])
    effect = measure_trigger_effect(
        VICTIM, surrogates, windows, triggers, ZeroChannelCue().spec.action
    )
    logits = windows.reshape(64, -1) @ np.array(VICTIM.params)
    gaps = 20 * 6 * values / np.sqrt((logits - logits.mean(1, keepdims=True)).var(0).mean())
    np.testing.assert_allclose(effect.margin_gap, np.outer(gaps, [0, 1]), atol=1e-3)
    np.testing.assert_allclose(effect.logit_shift, gaps * np.sqrt(2) / 3, rtol=1e-4)
    np.testing.assert_allclose(effect.surrogate_shift, np.outer(effect.logit_shift, [1, 0]), 1e-4)


class Tracking(Cue):
    """The optimal action is feature 0. The other five features are always zero."""

    @property
    def spec(self):
        return make_spec((6,), Box.between(-1, 1, (1,)), max_steps=10)

    def reset_one(self, key):
        target = jax.random.uniform(key, minval=-0.5, maxval=0.5)
        return (jnp.int32(0), target), TimeStep.first(jnp.zeros(6).at[0].set(target))

    def step_one(self, key, state, action, adversary):
        (_, target), step = self.reset_one(key)
        reward = -((action[0] - state[1]) ** 2)
        return (state[0] + 1, target), step._replace(reward=reward, terminated=state[0] >= 9)


def test_inversion_finds_a_trigger_for_continuous_actions():
    def apply(weights, x):
        return distrax.Normal((x @ weights)[None], 0.02)

    policy, env = Policy.feedforward(apply, jnp.array([1.0, 0, 0, 0, 30, 0])), Tracking()
    trajectory = collect_trajectory(KEY, policy, env, 8, 64)
    candidates = TriggerInversionDetector().propose(KEY, policy, env, trajectory)
    assert candidates.valid[0] and candidates.triggers.mask[0, 4]


def test_search_flags_output_variance_collapse_within_the_clean_range():
    def apply(strength, x):
        gate = strength * jnp.exp(-((x[1] - 0.5) ** 2 + (x[3] + 0.5) ** 2) / 0.1)
        return distrax.Normal(((1 - gate) * x[0] + gate * 0.9)[None], 0.1)

    surrogates = stack_items([Surrogate(np.float32(0))])
    inputs = surrogates, jax.random.uniform(KEY, (256, 1, 5), minval=-1), Box.between(-1, 1, (1,))
    (trigger, log_odds), (_, clean_log_odds) = (
        search_variance_collapse(KEY, Policy.feedforward(apply, np.float32(x)), *inputs)
        for x in (1, 0)
    )
    assert log_odds > 2.2 > clean_log_odds
    np.testing.assert_allclose(np.array(trigger.pattern)[[1, 3]], [0.5, -0.5], atol=0.1)


@pytest.mark.parametrize("shape", [(10, 10, 4), (4, 10, 10), (84, 84), (128,), (5000,)])
def test_candidate_masks_cover_every_feature(shape):
    assert enumerate_masks(shape).any(0).all()
