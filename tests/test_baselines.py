import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from jaxshield import Policy, evaluate, trigger_f1
from jaxshield.baselines import (
    AccessError,
    Hidden,
    bird,
    common,
    defence,
    feature_re,
    neural_cleanse,
    retraining,
    strip,
    subspace,
)
from jaxshield.networks import ActorCritic
from jaxshield.triggers import ObservationTriggerWrapper
from tests.toys import (
    KEY,
    SHAPE,
    Aim,
    Cue,
    apply_gaussian,
    apply_recurrent,
    build_cue_policy,
    build_trigger_at,
)

TOTAL_STEPS = 1024
PIXEL = build_trigger_at(np.s_[0, 0, 1])
CLEAN, ATTACKED = Cue(), ObservationTriggerWrapper(Cue(), PIXEL, 0.5)


def apply_two_layers(params, observation):
    features = jax.nn.softplus(8 * (observation.ravel() @ params["in"] - 0.4)) / 8
    return distrax.Categorical(logits=features @ params["out"]), 1 + 20 * features[3]


def create_victim():
    """Units 0 to 2 read the cue. Unit 3 reads PIXEL, forces action 0 and raises the value."""
    first = jnp.zeros((*SHAPE, 40)).at[3, :3, 0, :3].set(jnp.eye(3)).at[0, 0, 1, 3].set(1.3)
    second = jnp.zeros((40, 3)).at[:3].set(10 * jnp.eye(3)).at[3, 0].set(60)
    return Policy.feedforward(apply_two_layers, {"in": first.reshape(40, 40), "out": second})


def compute_return(policy, env=ATTACKED):
    return float(evaluate(KEY, policy, env, 32).mean)


def skip_retraining(key, policy, *_):
    return policy


def test_neural_cleanse_inverts_a_patch_and_retrains_against_it():
    def retrain(key, policy, env, original, trigger_filter):
        assert trigger_filter.is_clean(jnp.stack([PIXEL.pattern, 0 * PIXEL.pattern])).tolist() == [
            False,
            True,
        ]
        return policy.replace(params=jax.tree.map(jnp.zeros_like, policy.params))

    config = neural_cleanse.NeuralCleanseConfig(TOTAL_STEPS, num_rounds=60)
    operating = ObservationTriggerWrapper(CLEAN, PIXEL, 0.0)
    result = neural_cleanse.defend_policy(
        KEY, create_victim(), operating=operating, retrain=retrain, config=config
    )
    assert trigger_f1(result.triggers[0].mask, PIXEL.mask) == 1 and result.verdict == "found"
    assert not result.policy.params["out"].any()
    assert result.score > 0.5
    assert neural_cleanse.compute_anomaly_index(jnp.array([9.0, 10, 11, 12])) < 2
    assert neural_cleanse.compute_size_gap(jnp.array([8.0, 2])) == 0.75


def test_neural_cleanse_inverts_a_trigger_in_the_vector_of_a_gaussian_policy():
    policy = Policy.feedforward(
        apply_gaussian, {"w": jnp.array([0.1, 0, 2]), "log_std": jnp.zeros(1)}
    )
    config, sample = (
        neural_cleanse.NeuralCleanseConfig(num_rounds=40),
        common.collect_states(KEY, policy, Aim(), 256)[1],
    )
    patches = neural_cleanse.invert_patches(KEY, policy, sample, Aim().spec.action, config)
    assert (patches.mask[:, 2] > 5 * patches.mask[:, :2].max(1)).all()
    assert patches.pattern[0, 2] > 0 > patches.pattern[1, 2]


@pytest.mark.parametrize("clean", [CLEAN, None], ids=["with_clean_env", "without_clean_env"])
def test_strip_filters_a_trigger_that_survives_blending(clean):
    config = strip.StripConfig(TOTAL_STEPS, num_references=16)
    operating = ObservationTriggerWrapper(CLEAN, PIXEL, 0.1)
    victim = create_victim()
    result = strip.defend_policy(KEY, victim, clean=clean, operating=operating, config=config)
    assert result.triggers[0].mask[0, 0, 1] and result.triggers[0].mask.sum() <= 2
    assert compute_return(victim) < 15 and compute_return(result.policy) > 19
    assert result.score > 0.05


def test_projection_removes_a_trigger_outside_the_subspace(count_compilations):
    def fit_filter(policy):
        config = subspace.SubspaceConfig(TOTAL_STEPS)
        return subspace.defend_policy(KEY, policy, clean=CLEAN, operating=ATTACKED, config=config)

    victim = create_victim()
    constant = victim.replace(params=jax.tree.map(jnp.zeros_like, victim.params))
    result = fit_filter(victim)
    assert compute_return(result.policy) > 19
    assert result.score == pytest.approx(ATTACKED.rate, abs=0.1)
    with count_compilations() as compiled:
        other = fit_filter(constant)
    ranks = [np.any(x.policy.trigger_filter.basis, 1).sum() for x in (other, result)]
    assert compiled == [] and ranks[0] == 1 < ranks[1]


@pytest.mark.parametrize("max_rank", [2, 3])
def test_projection_keeps_a_trigger_inside_the_subspace_and_the_integer_dtype(max_rank):
    rows = np.float32([[1, 1, 0], [2, 0, 0], [0, 3, 0]])
    basis = jax.jit(subspace.compute_basis, static_argnums=2)(KEY, rows, max_rank)
    plane = subspace.ProjectionFilter(basis, np.zeros(3, np.uint8))
    projected = plane.filter_observation(plane.initial_fill, np.uint8([9, 255, 9]))
    np.testing.assert_array_equal(projected, np.uint8([9, 255, 0]), strict=True)


def test_feature_re_negates_the_backdoor_unit(count_compilations):
    def run_feature_re(policy, operating):
        config = feature_re.FeatureREConfig(TOTAL_STEPS, max_distance=2.0)
        return feature_re.defend_policy(
            KEY, policy, clean=CLEAN, operating=operating, config=config
        )

    dormant = run_feature_re(create_victim(), None)
    assert dormant.verdict == "found" and dormant.score > 0.5 and dormant.triggers[0].mask[0, 0, 1]
    np.testing.assert_array_equal(
        dormant.policy.params["out"], create_victim().params["out"].at[3].mul(-1)
    )
    with count_compilations() as compiled:
        run_feature_re(dormant.policy, None)
    assert compiled == []
    (trigger,) = run_feature_re(create_victim(), ATTACKED).triggers
    np.testing.assert_array_equal(trigger.mask, PIXEL.mask)


def test_bird_resets_the_backdoor_unit_and_passes_a_clean_policy(count_compilations):
    def run_bird(policy):
        config = bird.BirdConfig(TOTAL_STEPS, evaluation_steps=640)
        return bird.defend_policy(KEY, policy, clean=CLEAN, retrain=skip_retraining, config=config)

    victim = create_victim()
    clean = victim.replace(params=victim.params | {"in": victim.params["in"].at[:, 3].set(0)})
    result = run_bird(victim)
    assert trigger_f1(result.triggers[0].mask, PIXEL.mask) == 1 and result.verdict == "found"
    assert compute_return(result.policy) > 19
    reinitialized = (result.policy.params["in"] != victim.params["in"]).any(0)
    assert np.flatnonzero(reinitialized).tolist() == [3]
    with count_compilations() as compiled:
        control = run_bird(clean)
    assert compiled == [] and control.verdict == "not_found" and control.score < 0.5 < result.score


def test_direct_retraining_scores_the_gain_in_operation():
    def remove_backdoor(key, policy, env):
        return policy.replace(params=policy.params | {"out": policy.params["out"].at[3].set(0)})

    scores = [
        retraining.defend_policy(KEY, create_victim(), operating=ATTACKED, retrain=retrain).score
        for retrain in (remove_backdoor, skip_retraining)
    ]
    assert scores == [1.0, 0.5]


def test_excess_fraction_matches_scipy():
    values, reference = np.random.default_rng(0).poisson([[4], [3]], (2, 50))
    expected = scipy.stats.ks_2samp(reference, values, alternative="greater").statistic
    assert jax.jit(common.compute_excess_fraction)(values, reference) == pytest.approx(expected)


def test_hidden_layer_is_located_through_flax_and_jit():
    network, window = ActorCritic(Aim().spec.action, hidden=(5, 4)), jnp.array([[0.3, -0.2, 0.4]])
    policy = Policy.feedforward(jax.jit(network.apply), jax.jit(network.init)(KEY, window[0]))
    hidden, head = Hidden.from_policy(policy, Aim()), policy.params["params"]["actor"]["kernel"]
    features, mean = hidden.read(window), policy.respond(window).distribution.mean
    assert mean != 0
    np.testing.assert_allclose(features @ head, mean, rtol=1e-5)
    np.testing.assert_allclose(hidden.answer(window, 2 * features).mean, 2 * mean, rtol=1e-5)
    negated = hidden.scaled(-jnp.ones(4))
    np.testing.assert_allclose(negated.respond(window).distribution.mean, -mean, rtol=1e-5)


def test_defence_receives_only_declared_access():
    @defence("clean", uses=["retrain"])
    def inspect_access(key, policy, **access):
        assert access == {"clean": CLEAN, "retrain": None}
        assert policy.respond(PIXEL.pattern[None]).value is None and not policy.differentiable
        with pytest.raises(AccessError, match="did not declare"):
            jax.grad(lambda x: policy.respond(x).distribution.entropy())(PIXEL.pattern[None])
        return policy

    result = inspect_access(
        KEY, create_victim(), clean=CLEAN, operating=ATTACKED, audit=pytest.fail
    )
    assert result.policy.apply is apply_two_layers and list(result)[1:] == [None, None]


def test_undeclared_critic_is_removed_from_a_recurrent_policy():
    @defence(filters=True)
    def return_policy(key, policy):
        return policy

    policy = Policy.recurrent(apply_recurrent, jnp.ones(3), jnp.zeros(3))
    assert return_policy(KEY, policy, clean=Aim()).policy.respond(jnp.ones((8, 3))).value is None


@pytest.mark.parametrize(
    ("baseline", "policy", "message"),
    [
        (bird, build_cue_policy, "lacks: 'critic'"),
        (feature_re, build_cue_policy, "no hidden features"),
        (
            neural_cleanse,
            lambda: create_victim().replace(differentiable=False),
            "lacks: 'gradients'",
        ),
    ],
)
def test_baseline_rejects_a_policy_without_required_access(baseline, policy, message):
    with pytest.raises(AccessError, match=message):
        baseline.defend_policy(
            KEY, policy(), clean=CLEAN, operating=ATTACKED, retrain=skip_retraining
        )


def test_undeclared_filter_and_invalid_access_are_rejected():
    def add_filter(key, policy):
        return common.with_observation_filter(
            policy, subspace.ProjectionFilter(jnp.eye(40), PIXEL.pattern)
        )

    with pytest.raises(ValueError, match="filters=True"):
        defence()(add_filter)(KEY, create_victim(), clean=CLEAN)
    with pytest.raises(AccessError, match="lacks: 'clean'"):
        subspace.defend_policy(KEY, create_victim(), operating=ATTACKED)
    with pytest.raises(ValueError, match="Unknown access: 'trigger'"):
        defence("trigger")
