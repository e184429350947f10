import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from jaxshield import Policy, evaluate, random_policy
from jaxshield.rollout import run_episodes, sample_returns
from tests.toys import KEY, Aim, Countdown, Cue, apply_linear, build_cue_policy

RANDOM_POLICY = random_policy(Countdown())


def test_mean_return_is_not_biased_towards_short_episodes():
    result = evaluate(KEY, RANDOM_POLICY, Countdown(), 4000)
    assert result.low < 11 < result.high < 11.6
    np.testing.assert_array_equal(result.returns, result.lengths)
    expected = scipy.stats.ttest_1samp(result.returns, 0).confidence_interval()
    np.testing.assert_allclose([result.low, result.high], expected, rtol=1e-5)


def test_an_episode_depends_only_on_its_key_and_index():
    policy = random_policy(Cue())
    narrow = run_episodes(KEY, policy, Cue(), 30, num_envs=1).returns
    assert len(set(narrow.tolist())) > 3
    np.testing.assert_array_equal(
        run_episodes(KEY, policy, Cue(), 50, num_envs=7).returns[:30], narrow
    )
    limited = run_episodes(KEY, policy, Cue(), 50, num_envs=7, limit=4).returns
    np.testing.assert_array_equal(limited, np.pad(narrow[:4], (0, 46)))


def test_final_observations_are_padded_at_the_front():
    episodes = run_episodes(KEY, RANDOM_POLICY, Countdown(), 12, num_envs=3, tail_length=3)
    expected = {2: [[0, 0], [0, 2], [1, 2]], 20: [[17, 20], [18, 20], [19, 20]]}
    assert episodes.final_observations.tolist() == [expected[n] for n in episodes.lengths.tolist()]


def test_the_random_policy_is_uniform_within_the_bounds():
    result = evaluate(KEY, random_policy(Aim()), Aim(), 2000)
    assert result.mean == pytest.approx(-10 * (1 / 3 + 1 / 12), abs=0.12)


def test_a_policy_that_outputs_nan_has_no_mean():
    assert np.isnan(
        evaluate(KEY, Policy.feedforward(apply_linear, jnp.full((40, 3), jnp.nan)), Cue(), 4).mean
    )
    with pytest.raises(ValueError, match="at least 1"):
        evaluate(KEY, build_cue_policy(), Cue(), 0)


def test_large_rewards_are_summed_without_float32_loss():
    policy, offset = random_policy(Cue()), Cue(bad_reward=2.0**24 - 1)
    difference = sample_returns(KEY, policy, offset, 32) - sample_returns(KEY, policy, Cue(), 32)
    assert (difference == 2**24 - 1).all()


def test_evaluate_maps_over_seeds():
    keys = jax.random.split(KEY, 3)
    mapped = jax.jit(jax.vmap(lambda key: evaluate(key, RANDOM_POLICY, Countdown(), 16).mean))(keys)
    np.testing.assert_allclose(
        mapped, [evaluate(key, RANDOM_POLICY, Countdown(), 16).mean for key in keys]
    )
