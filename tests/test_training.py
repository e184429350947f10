import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import envs_jax
import jaxshield
from jaxshield import Policy, evaluate
from jaxshield.io.resume import STAGE_PREFIX
from jaxshield.networks import ActorCritic
from jaxshield.rollout import collect_trajectory
from jaxshield.training import (
    KLPenalty,
    PPOConfig,
    compute_gae,
    init_training,
    train,
    with_critic,
    without_critic,
)
from tests.toys import (
    KEY,
    SHAPE,
    Aim,
    Countdown,
    Cue,
    MaskedActionEnv,
    apply_linear,
    apply_recurrent,
)

SHORT = PPOConfig(60_000, 32, 16, num_minibatches=4, learning_rate=5e-3, discount=0.5)
TINY = PPOConfig(6 * 64, num_envs=8, unroll_length=8, num_minibatches=2)
RECURRENT = Policy.recurrent(apply_recurrent, jnp.array([0.5, 0.1]), jnp.zeros(2))


def apply_with_value(params, observation):
    return apply_linear(params[0], observation), params[1] + observation[0] ** 2


def create_value_policy(offset):
    return Policy.feedforward(apply_with_value, (jnp.zeros((2, 2)), jnp.float32(offset)))


def test_gae_bootstraps_at_truncation_and_not_at_termination():
    trajectory = collect_trajectory(KEY, create_value_policy(100), Countdown(limit=5), 8, 12)
    assert trajectory.terminated.any() and trajectory.truncated.any()
    td_errors = np.asarray(compute_gae(trajectory, jnp.zeros(8), discount=0.5, gae_lambda=0.0))
    np.testing.assert_allclose(td_errors[trajectory.terminated], 1 - 101)
    np.testing.assert_allclose(td_errors[trajectory.truncated], 1 + 0.5 * 125 - 116)


def test_gae_with_lambda_one_gives_the_monte_carlo_return():
    trajectory = collect_trajectory(KEY, create_value_policy(0), Countdown(), 4, 60)
    targets = compute_gae(trajectory, jnp.zeros(4), 1.0, 1.0) + trajectory.output.value
    remaining = np.diff(trajectory.observation)[..., 0]
    np.testing.assert_allclose(np.asarray(targets)[:40], remaining[:40])


@pytest.mark.parametrize(
    ("env", "convolutions", "min_return"),
    [(Cue(), ((8, 2, 1),), 19.0), (Aim(), (), -0.1)],
    ids=["discrete", "continuous"],
)
def test_ppo_approaches_the_optimal_return(env, convolutions, min_return):
    network = ActorCritic(env.spec.action, convolutions, (32,))
    params = jax.jit(network.init)(KEY, np.zeros(env.spec.observation.shape))
    trained = train(KEY, Policy.feedforward(network.apply, params), env, SHORT)
    assert evaluate(KEY, trained.replace(greedy=True), env, 64).mean > min_return


def test_kl_weight_and_learning_rate_sweep_under_vmap_with_a_new_critic():
    """The policy's own critic is NaN. A uniform policy earns 20 / 3."""
    params = jnp.zeros((np.prod(SHAPE), 3))
    original = Policy.feedforward(lambda params, x: (apply_linear(params, x), jnp.nan), params)

    def train_with(kl_weight, learning_rate):
        learner = with_critic(KEY, original, Cue(), new=True)
        config, penalty = SHORT.replace(learning_rate=learning_rate), KLPenalty(original, kl_weight)
        return without_critic(train(KEY, learner, Cue(), config, penalty), original)

    sweep = np.float32([0, 100, 0]), np.float32([5e-3, 5e-3, 0])
    trained = jax.jit(jax.vmap(train_with))(*sweep)
    assert trained.apply is original.apply
    free, penalized = (
        evaluate(KEY, Policy.feedforward(apply_linear, params), Cue(), 256).mean
        for params in trained.params[:2]
    )
    assert free > 11 and penalized == pytest.approx(20 / 3, abs=0.5)
    assert not trained.params[2].any()


def test_with_critic_keeps_apply_arrays_traced():
    def apply_scaled(scale, params, observation):
        return apply_linear(params, scale * observation)

    @jax.jit
    @chex.assert_max_traces(n=1)
    def compute_logits(policy):
        return policy.step(None, jnp.ones(2))[1].distribution.logits

    for scale in np.float32([1, 2]):
        policy = Policy.feedforward(Partial(apply_scaled, scale), np.float32([[1, 0], [0, 0]]))
        logits = compute_logits(with_critic(KEY, policy, Countdown()))
        assert logits[0] - logits[1] == pytest.approx(scale)


def test_chunk_size_does_not_change_the_result_and_progress_counts_updates():
    reports = []
    whole = train(KEY, RECURRENT, Countdown(), TINY)
    chunked = train(KEY, RECURRENT, Countdown(), TINY, None, lambda *x: reports.append(x), 4)
    assert not np.allclose(whole.params, RECURRENT.params)
    np.testing.assert_array_equal(whole.params, chunked.params)
    assert reports == [("Training", 4, 6), ("Training", 6, 6)]


def test_other_hyperparameters_compile_nothing():
    train(KEY, RECURRENT, Countdown(), TINY)
    config = TINY.replace(total_steps=128, learning_rate=0.1, discount=0.9, clip_epsilon=0.1)
    with jax.no_tracing():
        trained = train(KEY, RECURRENT, Countdown(), config)
    assert not np.allclose(trained.params, RECURRENT.params)


def test_each_chunk_is_stored_on_a_pure_environment(tmp_path):
    expected = train(KEY, RECURRENT, Countdown(), TINY).params
    with jaxshield.resumable(tmp_path):
        for _ in range(2):
            trained = train(KEY, RECURRENT, Countdown(), TINY, updates_per_chunk=2)
            np.testing.assert_array_equal(trained.params, expected)
            assert len(list(tmp_path.glob(STAGE_PREFIX + "*"))) == 3


def test_only_the_result_is_stored_on_a_host_simulator(tmp_path):
    env = envs_jax.from_gymnasium(MaskedActionEnv)
    policy = Policy.feedforward(apply_with_value, (jnp.zeros((1, 3)), jnp.zeros(())))
    results, reports = [], []
    with jaxshield.resumable(tmp_path):
        for _ in range(2):
            results.append(train(KEY, policy, env, TINY, None, lambda *x: reports.append(x), 3))
        assert len(list(tmp_path.glob(STAGE_PREFIX + "*"))) == 1
    assert reports == [("Training", 3, 6), ("Training", 6, 6)]
    assert results[0].params[1] != 0
    chex.assert_trees_all_equal(*(result.params for result in results))


def test_invalid_training_inputs_are_named():
    with pytest.raises(ValueError, match="policy has no critic"):
        init_training(KEY, Policy.feedforward(apply_linear, np.zeros((2, 2))), Countdown(), TINY)
    with pytest.raises(ValueError, match=r"num_minibatches is 3; .* num_envs, which is 8"):
        TINY.replace(num_minibatches=3)
    with pytest.raises(ValueError, match="unroll_length is 0"):
        TINY.replace(unroll_length=0)
    with pytest.raises(ValueError, match="updates_per_chunk is 0"):
        train(KEY, RECURRENT, Countdown(), TINY, updates_per_chunk=0)
