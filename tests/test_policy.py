import distrax
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from envs_jax import Box, Discrete
from jaxshield import Policy, check_policy
from jaxshield.distributions import Categorical, Gaussian
from jaxshield.rollout import collect_trajectory, gather_states
from tests.toys import (
    CORNER,
    KEY,
    Aim,
    Countdown,
    Cue,
    apply_linear,
    apply_recurrent,
    build_cue_policy,
)


def test_distributions_match_scipy():
    p, q = np.array([0.2, 0.3, 0.5]), np.array([0.6, 0.1, 0.3])
    a, b = Categorical(jnp.log(p)), Categorical(jnp.log(q))
    np.testing.assert_allclose(a.kl(b), scipy.stats.entropy(p, q), rtol=1e-5)
    np.testing.assert_allclose(a.entropy(), scipy.stats.entropy(p), rtol=1e-5)
    np.testing.assert_allclose(a.log_prob(jnp.int32(1)), np.log(0.3), rtol=1e-5)
    normal = Gaussian(jnp.array([1.0, -1.0]), jnp.array([0.5, 2.0]))
    expected = scipy.stats.norm([1, -1], [0.5, 2]).logpdf(0).sum()
    np.testing.assert_allclose(normal.log_prob(jnp.zeros(2)), expected, rtol=1e-5)


def test_frames_are_stacked_oldest_first_and_cleared_on_reset():
    policy = Policy.feedforward(
        lambda _, x: (distrax.Categorical(logits=jnp.zeros(2)), x[:, 0] @ jnp.array([1e4, 100, 1])),
        None,
        frames=3,
    )
    steps = collect_trajectory(KEY, policy, Countdown(), 4, 50)
    time = np.asarray(steps.observation[..., 0])
    expected = 1e4 * np.maximum(time - 2, 0) + 100 * np.maximum(time - 1, 0) + time
    np.testing.assert_array_equal(steps.output.value, expected)
    windows = gather_states(steps, jnp.arange(200), 3)
    np.testing.assert_array_equal(jax.vmap(policy.respond)(*windows).value, expected.ravel())


def test_policy_round_trips_through_flax_serialization():
    policy = build_cue_policy(backdoor=2.0)
    restored = flax.serialization.from_bytes(
        build_cue_policy(), flax.serialization.to_bytes(policy)
    )
    assert restored.apply is policy.apply
    np.testing.assert_array_equal(restored.params, policy.params)


def test_wrapper_passes_its_sampling_mode_to_the_inner_policy():
    wrapper = CORNER.suppress(build_cue_policy().replace(ambiguous_sampling=True))
    assert wrapper.ambiguous_sampling
    assert wrapper.replace(greedy=True).wrapped.greedy


def test_replay_equals_the_rollout_across_episode_boundaries():
    policy = Policy.recurrent(apply_recurrent, jnp.array([0.9, -0.7]), jnp.zeros(2))
    steps = collect_trajectory(KEY, policy, Countdown(), 4, 50)
    assert steps.first[1:].any()
    replayed = policy.unroll(jnp.ones((4, 2)), steps.observation, steps.first)[1]
    np.testing.assert_allclose(replayed.distribution[0], steps.output.distribution[0], atol=1e-6)


def test_actions_are_squashed_and_clipped_but_samples_are_kept():
    def act(distribution):
        policy = Policy.feedforward(lambda *_: distribution, None, greedy=True)
        return policy.act(KEY, None, jnp.zeros(1), None, Box.between(-1, 1, (1,)))[1]

    wide = distrax.Normal(jnp.array([2.0]), jnp.array([1.0]))
    assert (act(wide).sample, act(wide).action) == (2.0, 1.0)
    np.testing.assert_allclose(
        act(distrax.Transformed(wide, distrax.Tanh())).action, np.tanh(2), 1e-6
    )


def test_a_team_makes_one_legal_choice_per_agent():
    policy = Policy.feedforward(lambda _, x: distrax.Categorical(logits=x), None, greedy=True)
    legal = jnp.array([[True, True, False], [True, True, True]])
    logits = jnp.array([[0.0, 1, 9], [0, 1, 9]])
    assert policy.act(KEY, None, logits, legal, Discrete(3, (2,)))[1].action.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("policy", "env", "cause"),
    [
        (build_cue_policy(), Countdown(), r"observation of shape \(2,\)"),
        (
            Policy.feedforward(apply_linear, jnp.zeros((40, 5))),
            Cue(),
            "5 discrete.*takes 3 discrete",
        ),
        (Policy.feedforward(apply_linear, jnp.zeros((3, 1))), Aim(), "takes continuous"),
        (Policy.feedforward(lambda _, x: x[0, 0], None), Cue(), "must return a distrax"),
        (Policy.recurrent(apply_recurrent, 1.0, jnp.zeros(1)), Countdown(), "carry changes shape"),
    ],
)
def test_check_policy_names_the_mismatch(policy, env, cause):
    with pytest.raises(ValueError, match=cause):
        check_policy(policy, env)
