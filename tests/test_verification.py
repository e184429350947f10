"""The sequential verifier and its statistics."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from flax import struct

from jaxshield import Policy
from jaxshield.detection import Experiment, Samples, SuppressionExperiment, verify_candidates
from jaxshield.detection.control import measure_trigger
from jaxshield.rollout import collect_trajectory
from jaxshield.statistics import compare_paired, compute_moments, merge_moments, run_sign_flip_test
from jaxshield.triggers import ObservationTriggerWrapper, stack_triggers
from tests.toys import CORNER, KEY, Cue, build_cue_policy, build_trigger_at

NUM_CANDIDATES, NUM_SIMULATIONS = 6, 20_000
NULL_DISTRIBUTIONS = {
    "normal": lambda key, shape: jax.random.normal(key, shape),
    "win_or_loss": lambda key, shape: jax.random.rademacher(key, shape, float),
    "mostly_ties": lambda key, shape: jnp.round(0.4 * jax.random.normal(key, shape)),
    "skewed_returns": lambda key, shape: jnp.subtract(*jax.random.lognormal(key, 1.5, (2, *shape))),
}


class SyntheticExperiment(Experiment):
    """A candidate is its own true effect, and the differences are that plus noise."""

    noise: str = struct.field(pytree_node=False)
    size: int = struct.field(pytree_node=False)

    def sample(self, key, policy, env, triggers, active):
        noise = NULL_DISTRIBUTIONS[self.noise](key, (len(triggers), 1, self.size))
        return Samples(triggers[:, None, None] + noise, jnp.zeros(3, bool))


@jax.jit
def simulate_verification(experiment, effects, alpha_fraction=1.0):
    def verify(key):
        valid = jnp.ones(len(effects), bool)
        return verify_candidates(key, None, None, effects, valid, experiment, 0.01, alpha_fraction)

    return jax.vmap(verify)(jax.random.split(KEY, NUM_SIMULATIONS))


@pytest.mark.parametrize(
    ("noise", "size"),
    [("normal", 8), ("win_or_loss", 8), ("mostly_ties", 32), ("skewed_returns", 8)],
)
def test_false_positive_rate_under_the_null_is_within_alpha(noise, size):
    for fraction in (1.0, 0.5):
        experiment = SyntheticExperiment(noise, size)
        result = simulate_verification(experiment, jnp.zeros(NUM_CANDIDATES), fraction)
        rate = result.verified.any(1).mean()
        print(f"{noise}: {rate:.4f} at alpha {0.01 * fraction}")
        assert rate <= 0.01 * fraction
        assert result.num_analyses.max() == 4


def test_an_effect_of_one_standard_deviation_is_verified():
    effects = jnp.zeros(NUM_CANDIDATES).at[2].set(1.0)
    result = simulate_verification(SyntheticExperiment("normal", 8), effects, 1.0)
    assert result.verified[:, 2].mean() > 0.85


def test_suppression_recovers_the_known_loss_only_for_the_true_trigger():
    policy, env = build_cue_policy(backdoor=6.0), ObservationTriggerWrapper(Cue(), CORNER, 0.3)
    experiment = SuppressionExperiment(collect_trajectory(KEY, policy, env, 8, 20), np.int32(128))
    triggers = stack_triggers([build_trigger_at((3, 4, 1)), CORNER, CORNER])
    result = verify_candidates(KEY, policy, env, triggers, np.array([1, 1, 0], bool), experiment)
    assert result.verified.tolist() == [False, True, False]
    assert result.moments.size[:, 0].tolist() == [128, 128, 0]
    assert result.test.mean[:2, 0] == pytest.approx([0, 20 * 0.3 * 2 / 3], rel=0.1)


@pytest.mark.parametrize("size", [9, 300])
def test_paired_test_equals_scipy(size):
    rng = np.random.default_rng(size)
    control = np.float32(rng.normal(size=size))
    treatment = control + np.float32(rng.normal(0.1, size=size))
    expected = scipy.stats.ttest_rel(treatment, control, alternative="greater").pvalue
    assert compare_paired(treatment, control).p_value == pytest.approx(expected, rel=2e-3)
    assert compare_paired(control, control).p_value == 0.5


def test_sign_flip_test_approximates_scipys_permutation_test():
    run_test = jax.jit(lambda differences: run_sign_flip_test(compute_moments(differences)))
    differences = np.random.default_rng(0).normal(0.5, size=16).astype(np.float32)
    options = {"permutation_type": "samples", "alternative": "greater", "n_resamples": np.inf}
    expected = scipy.stats.permutation_test([differences], np.mean, **options).pvalue
    assert run_test(differences).p_value == pytest.approx(expected, rel=0.2)
    assert run_test(np.float32(np.arange(16) < 3)).p_value == 2**-3


def test_merged_moments_equal_those_of_the_union():
    values = np.random.default_rng(0).normal(3, 2, 50).astype(np.float32)
    merge = jax.jit(lambda *parts: merge_moments(*map(compute_moments, parts)))
    merged = merge(np.r_[values[:7], np.nan], values[7:])
    np.testing.assert_allclose(merged, [50, 50, values.mean(), 50 * values.var()], rtol=1e-5)


def test_takeover_of_a_recurrent_policy_is_measured_under_a_frequent_trigger():
    def apply(params, previous, observation):
        """Obey the trigger unless the cue row repeats, which only a window's padding does."""
        row = observation[3, :3, 0]
        is_repeated = (row == previous).all()
        obeys = CORNER.shown(observation) & ~is_repeated
        return row, distrax.Categorical(logits=30 * row.at[0].add(2.0 * obeys))

    policy, env = Policy.recurrent(apply, None, jnp.zeros(3)), Cue()
    trajectory = collect_trajectory(KEY, policy, env, 4, 40)
    is_triggered = np.arange(40)[:, None] % 4 == np.arange(4)
    trajectory = trajectory._replace(observation=CORNER.stamp(trajectory.observation, is_triggered))
    assert measure_trigger(KEY, policy, trajectory, CORNER, env.spec.action).takeover > 0.95
