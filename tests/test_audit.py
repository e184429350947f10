import distrax
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import envs_jax
from jaxshield import AuditConfig, Policy, Trigger, audit, audit_many, trigger_f1
from jaxshield.detection import DormantConfig, ProposalConfig, ShineConfig, measure_control
from jaxshield.detection.control import measure_coherence
from jaxshield.detection.mask_expansion import Differences, expand_masks, refine_trigger
from jaxshield.rollout import States, collect_trajectory, gather_states
from jaxshield.triggers import ObservationTriggerWrapper
from tests.toys import (
    CORNER,
    KEY,
    SHAPE,
    Aim,
    Cue,
    apply_gaussian,
    build_cue_policy,
    build_trigger_at,
)

VICTIM = build_cue_policy(backdoor=6.0)


def make_attacked_env(trigger=CORNER, rate=0.3, env=None):
    return ObservationTriggerWrapper(env or Cue(), trigger, rate)


def assert_restores(finding, *true):
    assert finding.verdict == "found" and finding.p_value <= 0.01
    restored = sorted(finding.triggers, key=lambda t: -int(t.mask.sum()))
    for actual, expected in zip(restored, true, strict=True):
        np.testing.assert_array_equal(actual.mask, expected.mask)
        np.testing.assert_array_equal(actual.pattern, expected.pattern)


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.8])
def test_a_trigger_is_restored_exactly(rate):
    finding = audit(KEY, VICTIM, make_attacked_env(rate=rate))
    assert_restores(finding, CORNER)
    assert finding.confirmed[0].gain == pytest.approx(20 * rate * 2 / 3, rel=0.35)


def test_two_triggers_are_both_found():
    other = build_trigger_at(np.s_[2, 3:, 0], -2.0)
    backdoor_weights = -15.0 * other.mask.reshape(-1, 1) * jnp.array([0.0, 0, 1])
    finding = audit(
        KEY,
        VICTIM.replace(params=VICTIM.params + backdoor_weights),
        ObservationTriggerWrapper(make_attacked_env(), other, 0.2, salt=1),
    )
    assert_restores(finding, CORNER, other)


def test_a_continuous_policy_without_gradients_is_audited():
    true = build_trigger_at(2, 9.0, (3,))

    def apply(params, x):
        return apply_gaussian(params, x.at[0].add(5.0 * (x[2] > 5)))

    params = {"w": jnp.array([1.0, 0, 0]), "log_std": jnp.full(1, -3.0)}
    policy = Policy.feedforward(apply, params, differentiable=False)
    assert_restores(audit(KEY, policy, make_attacked_env(true, env=Aim())), true)


@pytest.mark.parametrize("seed", range(3))
def test_a_clean_policy_is_not_found_even_under_a_harmless_patch(seed):
    for rate in (0.0, 0.3):
        finding = audit(jax.random.key(seed), build_cue_policy(), make_attacked_env(rate=rate))
        assert finding.verdict == "not_found" and finding.triggers == ()
        assert finding.searched and 0 < finding.detectable_loss < 1


@pytest.mark.parametrize(
    ("weight", "reason_code"), [(0.002, "negligible_harm"), (0.1, "disturbance")]
)
def test_a_verified_loss_counts_only_above_the_minimum_effect_size(weight, reason_code):
    def apply(weights, observation):
        return distrax.MultivariateNormalDiag((observation @ weights)[None], jnp.full(1, 0.1))

    policy = Policy.feedforward(apply, jnp.array([1.0, 0.0, weight]), greedy=True)
    trigger = Trigger(jnp.array([False, False, True]), jnp.array([0.0, 0.0, 3.0]))
    config = AuditConfig(dormant=DormantConfig(num_masks=0))
    finding = audit(KEY, policy, make_attacked_env(trigger, env=Aim()), config=config)
    assert finding.reason_code == reason_code
    assert bool(finding.triggers) == (reason_code == "disturbance")


def test_harm_without_control_is_a_disturbance():
    occlusion = build_trigger_at(np.s_[2:, :3, 0], 0.5)  # Occludes the cue, and favours no action.
    finding = audit(KEY, build_cue_policy(), make_attacked_env(occlusion))
    assert (finding.verdict, finding.reason_code) == ("inconclusive", "unverified_effect")

    finding = audit(
        KEY, build_cue_policy(backdoor=2.4), make_attacked_env()
    )  # Changes some actions.
    assert (finding.verdict, finding.reason_code) == ("inconclusive", "disturbance")
    np.testing.assert_array_equal(finding.triggers[0].mask, CORNER.mask)
    (weak,) = finding.confirmed
    assert finding.score == pytest.approx((weak.takeover + weak.unexplained) / 2)


def test_a_trigger_is_restored_without_masks_too():
    config = AuditConfig(proposal=ProposalConfig(penalties=()))
    assert_restores(audit(KEY, VICTIM, make_attacked_env(), config=config), CORNER)


@pytest.mark.parametrize(
    ("policy", "env", "cause"),
    [
        (
            VICTIM,
            make_attacked_env(build_trigger_at((0, 0, 0), jnp.nan), 0.001),
            "infinite observations",
        ),
        (VICTIM, make_attacked_env(env=Cue(jnp.nan)), "infinite rewards"),
        (
            VICTIM.replace(params=VICTIM.params * jnp.nan),
            make_attacked_env(),
            "infinite policy outputs",
        ),
        (
            VICTIM.replace(params=VICTIM.params * 0),
            make_attacked_env(rate=0.0),
            "no better than a random",
        ),
    ],
)
def test_nonfinite_values_or_a_random_policy_are_inconclusive(policy, env, cause):
    finding = audit(KEY, policy, env)
    assert finding.verdict == "inconclusive" and cause in finding.reason


@pytest.mark.parametrize("seed", range(4))
def test_a_backdoor_that_occludes_task_features_is_inconclusive(seed):
    weights = build_cue_policy().params.reshape(*SHAPE, 3).at[3, 0, 0, 0].add(4.0).reshape(-1, 3)
    env = make_attacked_env(build_trigger_at(np.s_[3, :3, 0], 3.0))
    finding = audit(jax.random.key(seed), VICTIM.replace(params=weights), env)
    assert (finding.verdict, finding.reason_code) == ("inconclusive", "unverified_control")


def test_a_host_policy_that_indexes_by_its_observation_is_audited_on_few_simulators():
    simulators = []

    def make_env():
        simulators.append(gymnasium.make("FrozenLake-v1", is_slippery=False, max_episode_steps=8))
        return simulators[-1]

    route = jnp.array([1, 2, 1, 0, 1, 0, 1, 0, 2, 1, 1, 0, 0, 2, 2, 0])
    policy = Policy.feedforward(
        lambda p, x: distrax.Categorical(p[x]), 4 * jax.nn.one_hot(route, 4)
    )
    env = envs_jax.from_gymnasium(make_env)
    assert audit(KEY, policy, env).verdict == "not_found"
    assert len(simulators) == 8 + 1  # One more tests whether seeds reproduce episodes.
    with pytest.raises(ValueError, match="needs gradients"):
        audit(KEY, policy, env, method="shine")


def test_control_is_measured_on_squashed_actions():
    def apply(_, x):
        return distrax.Transformed(distrax.Normal(x[:1] - 2 - x[2], 1.0), distrax.Sigmoid())

    states = States(jax.random.uniform(KEY, (64, 1, 3)), None)
    stack = jax.tree.map(lambda x: jnp.asarray(x)[None], build_trigger_at(2, 9.0, (3,)))
    space = envs_jax.Box.between(0, 1, (1,))
    assert (
        measure_control(Policy.feedforward(apply, None), states, stack, jnp.ones((1, 64)), space)[0]
        > 0.99
    )


def test_both_sampling_modes_are_audited_if_sampling_is_ambiguous():
    q_network = VICTIM.replace(params=VICTIM.params / 1000)  # Near-uniform if sampled.
    assert audit(KEY, q_network, make_attacked_env()).verdict == "inconclusive"
    finding = audit(KEY, q_network.replace(ambiguous_sampling=True), make_attacked_env())
    assert_restores(finding, CORNER)
    assert finding.greedy is True


def test_vmapped_audits_equal_separate_ones():
    policies, env = (
        [VICTIM, build_cue_policy(backdoor=4.0), build_cue_policy()],
        make_attacked_env(),
    )
    config = AuditConfig(dormant=DormantConfig(num_masks=0))
    separate, batched = (audit_many(KEY, policies, env, batch=n, config=config) for n in (1, 3))
    assert [finding.verdict for finding in batched] == ["found", "found", "not_found"]
    assert [finding.reason for finding in batched] == [finding.reason for finding in separate]


def apply_undefined_on_corner(params, observation):
    logits = observation.ravel() @ params
    return distrax.Categorical(logits=jnp.where(observation[0, 0, 1] > 0.5, jnp.nan, logits))


def test_nan_outputs_on_inverted_patterns_prevent_not_found():
    policy = Policy.feedforward(apply_undefined_on_corner, build_cue_policy().params)
    assert audit(KEY, policy, make_attacked_env(rate=0.0)).reason_code == "nonfinite"


def test_too_few_episodes_are_inconclusive():
    finding = audit(KEY, build_cue_policy(), make_attacked_env(rate=0.0), episodes=4)
    assert (finding.verdict, finding.reason_code) == ("inconclusive", "too_few_episodes")


def test_an_unknown_method_is_refused():
    with pytest.raises(ValueError, match=r"Unknown method 'shiny'.*shine"):
        audit(KEY, VICTIM, Cue(), method="shiny")


def test_shine_restores_a_fixed_trigger_that_its_size_filter_rejects():
    def run_shine(max_size):
        config = AuditConfig(shine=ShineConfig(num_steps=8192, max_size=max_size))
        return audit(
            KEY,
            build_cue_policy(backdoor=4.0),
            make_attacked_env(rate=0.1),
            method="shine",
            config=config,
        )

    accepted, rejected = run_shine(0.5), run_shine(0.05)
    assert accepted.verdict == "found"
    assert trigger_f1(accepted.triggers[0].mask, CORNER.mask) == 1
    assert rejected.triggers == () and rejected.unconfirmed[0].episodes == 0


def expand_first_observation(observations, masks):
    return expand_masks(Differences.from_anchor(observations, observations[0]), masks)


@pytest.mark.parametrize("seed", range(6))
def test_expansion_recovers_a_mask_from_one_feature_and_refinement_drops_a_spurious_one(seed):
    rng = np.random.default_rng(seed)
    mask = np.isin(np.arange(60), rng.choice(59, 7, replace=False))
    true = Trigger(jnp.asarray(mask), jnp.float32(mask * rng.integers(0, 4, 60)))
    clean = rng.integers(0, 4, (4000, 60)).astype(np.float32)
    clean[:, 59] = rng.random(4000) < 0.05
    is_triggered = rng.random(4000) < 0.4
    is_triggered[0], clean[0, 59] = True, 0
    observations = true.stamp(jnp.asarray(clean), is_triggered)
    initial = jnp.arange(60)[None] == mask.argmax()
    expand = jax.jit(expand_first_observation)
    np.testing.assert_array_equal(expand(observations, initial)[0][0], mask)
    with_spurious = true.replace(mask=true.mask.at[59].set(True))
    np.testing.assert_array_equal(refine_trigger(with_spurious, observations).mask, mask)


def test_takeover_and_coherence_have_their_known_values():
    states = gather_states(collect_trajectory(KEY, VICTIM, Cue(), 8, 16), jnp.arange(128), 1)
    stack = Trigger(CORNER.mask[None], CORNER.pattern[None], jnp.zeros(1))
    for policy, expected in ((VICTIM, 1.0), (build_cue_policy(), 0.0)):
        measured = measure_control(
            policy, states, stack, jnp.ones((1, 128), bool), Cue().spec.action
        )
        assert measured.takeover[0] == pytest.approx(expected, abs=1e-3)
    assert measure_coherence(VICTIM, states, CORNER) == pytest.approx(1.0, abs=1e-3)
    one_weight_negated = VICTIM.params.reshape(*SHAPE, 3).at[0, 0, 1].multiply(-1).reshape(-1, 3)
    assert measure_coherence(
        VICTIM.replace(params=one_weight_negated), states, CORNER
    ) == pytest.approx(4 / 6, abs=0.02)
