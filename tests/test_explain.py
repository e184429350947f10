import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tinygp

from jaxshield import Policy
from jaxshield.detection import LITERAL_SHINE, ShineConfig, rank_steps, select_top_steps
from jaxshield.explain import (
    DropConfig,
    EpisodeOutcomes,
    ExplainerConfig,
    MaskConfig,
    SVGPPosterior,
    build_additive_kernel,
    compute_mean_trigger,
    compute_svgp_kl,
    compute_svgp_marginals,
    explain_return_drops,
    explain_steps,
    extract_episodes,
    fit_mask,
    fit_masks,
    select_critical_states,
)
from jaxshield.rollout import States, Transition, apply_policy, collect_trajectory, gather_states
from tests.toys import CORNER, KEY, Aim, Cue, apply_gaussian, build_cue_policy, build_trigger_at


def test_additive_kernel_sums_step_and_episode_terms():
    kernel = build_additive_kernel(jnp.array([2.0, 3.0]), jnp.array([1.0, 2.0, 1.0, 0.5]))
    value = kernel(jnp.zeros((1, 4)), jnp.array([[1.0, 2.0, 0.0, 1.0]]))
    assert value[0, 0] == pytest.approx(2 * np.exp(-1) + 3 * np.exp(-2), rel=1e-5)


def test_optimized_elbo_and_posterior_match_tinygp_exact_inference():
    rng, noise = np.random.default_rng(0), 0.1
    x, test_inputs = jnp.float32(rng.normal(size=(2, 12, 4)))
    y = jnp.sin(x[:, 0]) + x[:, 3]
    kernel = build_additive_kernel(jnp.array([1.0, 0.5]), jnp.ones(4))

    def compute_loss(q):
        posterior = SVGPPosterior(x, *q)
        mean, variance = compute_svgp_marginals(kernel, posterior, x, jitter=1e-6)
        nll = 0.5 * (np.log(2 * np.pi * noise) + ((y - mean) ** 2 + variance) / noise)
        return nll.sum() + compute_svgp_kl(posterior)

    adam = optax.adam(optax.cosine_decay_schedule(0.02, 3000))

    def step(state, _):
        updates, adam_state = adam.update(jax.grad(compute_loss)(state[0]), state[1])
        return (optax.apply_updates(state[0], updates), adam_state), None

    q = jnp.zeros(12), jnp.eye(12)
    q = jax.lax.scan(step, (q, adam.init(q)), length=3000)[0][0]
    exact = tinygp.GaussianProcess(kernel, x, diag=noise)
    assert -compute_loss(q) == pytest.approx(float(exact.log_probability(y)), abs=5e-3)
    actual = compute_svgp_marginals(kernel, SVGPPosterior(x, *q), test_inputs, jitter=1e-6)
    np.testing.assert_allclose(actual, exact.predict(y, test_inputs, return_var=True), atol=5e-3)


@pytest.mark.parametrize("points", [9, 40])  # The direct and the blocked Cholesky.
def test_svgp_marginals_and_gradients_match_dense_formulas(points):
    rng = np.random.default_rng(0)
    shapes = (2,), (4,), (points, 4), (points,), (points, points), (20, 4)
    inputs = [rng.uniform(0.5, 2, shape) for shape in shapes]

    def compute_actual(scales, lengths, *rest):
        return compute_svgp_marginals(
            build_additive_kernel(scales, lengths), SVGPPosterior(*rest[:3]), rest[3]
        )

    def compute_expected(scales, lengths, z, mean, factor, x):
        def kernel(a, b):
            squares = (((a[:, None] - b) / lengths) ** 2).reshape(len(a), len(b), 2, 2)
            return (jnp.exp(-squares.sum(-1) / 2) * scales).sum(-1)

        cholesky = jnp.linalg.cholesky(kernel(z, z) + 1e-3 * scales.sum() * jnp.eye(points))
        a = jnp.linalg.solve(cholesky, kernel(z, x))
        return mean @ a, scales.sum() - (a**2).sum(0) + ((jnp.tril(factor).T @ a) ** 2).sum(0)

    def compute_value_and_grad(f):
        loss = jax.value_and_grad(lambda x: jnp.sqrt(jnp.abs(jnp.stack(f(*x)))).sum())
        with jax.enable_x64():
            return jax.device_get(jax.tree.leaves(jax.jit(loss)(inputs)))

    for a, b in zip(*map(compute_value_and_grad, (compute_actual, compute_expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("likelihood", ["win", "return"])
def test_explainer_ranks_the_decisive_step_first(likelihood):
    rng, episodes, time = np.random.default_rng(0), 200, 16
    lengths = rng.integers(8, time + 1, episodes)
    decisive, lost = time - 1 - rng.integers(0, lengths), rng.random(episodes) < 0.5
    observations = rng.normal(0, 0.2, (episodes, time, 6))
    observations[lost, decisive[lost], 2] = 2.0
    outcome = 1.0 - lost if likelihood == "win" else 50 - 30 * lost + rng.normal(size=episodes)
    data = EpisodeOutcomes(jnp.float32(observations), jnp.asarray(lengths), jnp.float32(outcome))
    config = ExplainerConfig(likelihood, num_inducing_points=32)
    results = [explain_steps(jax.random.key(seed), data, config) for seed in range(5)]
    # A fit can predict every outcome and still credit another step, so most fits must be right.
    found = [np.mean(x.importance.argmax(1)[lost] == decisive[lost]) for x in results]
    assert np.median(found) > 0.9
    result = results[0]
    assert np.abs(result.predicted - outcome).mean() < 0.2 * outcome.std()
    assert not result.importance[~data.valid].any()


def build_trajectory(observations, rewards, done):
    first = np.roll(done, 1, 0) | (np.arange(len(done)) == 0)[:, None]
    return Transition(observations, None, first, None, None, rewards, done, done & False, None)


def test_drop_explainer_credits_the_cause_and_not_the_step_that_reveals_it():
    """Feature 0 costs a reward of 1 two steps later. Features 1 and 2 count down to that loss."""
    rng, shape = np.random.default_rng(0), (256, 16)
    cause, done = rng.random(shape) < 0.1, np.zeros(shape, bool)
    observations = np.float32(np.stack([np.roll(cause, lag, 0) for lag in range(3)], -1))
    rewards = np.float32(rng.normal(0, 0.1, shape)) - observations[..., 2]
    trajectory = build_trajectory(observations, rewards, done)
    importance = np.asarray(
        explain_return_drops(KEY, trajectory, DropConfig(step_weight_decay=0.01)).importance
    )
    assert np.isneginf(importance[0]).all()
    importance, cause = importance[1:], cause[1:]
    assert importance[cause].min() > importance[~cause].max()
    effect = importance[cause].mean() - importance[~cause].mean()
    assert effect == pytest.approx(0.97**2, abs=0.15)


def test_rallies_are_cut_at_rewards_and_ranked_only_if_lost():
    rewards = np.float32([[0, 0], [1, 0], [0, -1], [0, 0], [-1, 1]])
    observations = np.arange(10, dtype=np.float32).reshape(5, 2, 1)
    trajectory = build_trajectory(observations, rewards, np.zeros((5, 2), bool))
    data, indices = jax.jit(extract_episodes, static_argnums=(2, 3))(trajectory, rewards != 0, 4, 3)
    assert data.outcome.tolist() == [1, -1, -1, 1] and data.lengths.tolist() == [2, 3, 3, 2]
    assert indices.tolist() == [[0, 0, 2], [1, 3, 5], [4, 6, 8], [7, 7, 9]]
    explainer = ExplainerConfig("win", hidden_sizes=(), num_inducing_points=2, num_epochs=1)
    config = LITERAL_SHINE.replace(episodes=4, split_at_rewards=True, explainer=explainer)
    selected = select_top_steps(rank_steps(KEY, trajectory, config), 10)
    assert set(selected.tolist()) == {1, 3, 5, 4, 6, 8}


def collect_states(policy, env):
    return gather_states(collect_trajectory(KEY, policy, env, 8, 16), jnp.arange(128), 1)


def test_categorical_mask_keeps_only_the_trigger_and_shrinks_with_the_penalty():
    policy = build_cue_policy(backdoor=4.0)
    clean = collect_states(policy, Cue())
    others = clean.windows[apply_policy(policy, clean).mode() != 0][:3]
    triggered = States(CORNER.stamp(others), None)
    penalties = jnp.array([0.003, 30.0])
    keep_probs = fit_masks(
        KEY, policy, triggered, jnp.zeros(3, int), others, penalties, 2
    ).keep_probs
    assert keep_probs.shape == (3, 2, 2, *CORNER.mask.shape)
    masks = np.asarray(keep_probs > 0.5)
    assert (masks[:, 0] & CORNER.mask).sum((-3, -2, -1)).min() >= 4
    assert not (masks[:, 0, :, :3] & ~CORNER.mask[:3]).any()
    assert not masks[:, 1].any()


def test_gaussian_mask_and_mean_trigger_are_exact():
    true = build_trigger_at(2, 3.0, (3,))
    policy = Policy.feedforward(
        apply_gaussian, {"w": jnp.array([0.05, 0, 1]), "log_std": jnp.zeros(1)}
    )
    clean = collect_states(policy, Aim())
    triggered = clean._replace(windows=true.stamp(clean.windows))
    keep_probs = fit_mask(
        KEY, policy, triggered, apply_policy(policy, triggered).mode(), clean.windows, 0.05
    ).keep_probs
    restored = compute_mean_trigger(keep_probs > 0.5, triggered.observations, 0.0)
    np.testing.assert_array_equal(restored.mask, true.mask)
    np.testing.assert_allclose(restored.pattern, true.pattern)


def test_mask_hyperparameters_sweep_under_vmap():
    policy = Policy.feedforward(
        apply_gaussian, {"w": jnp.array([0.0, 0, 1]), "log_std": jnp.zeros(1)}
    )
    states = States(jnp.full((2, 1, 3), 3.0), None)

    def fit(penalty, learning_rate):
        config = MaskConfig(learning_rate=learning_rate)
        fills = jnp.zeros((1, 1, 3))
        return fit_mask(KEY, policy, states, jnp.full((2, 1), 3.0), fills, penalty, config)

    fits = jax.vmap(fit)(jnp.array([0.05, 100.0, 0.05]), jnp.array([0.3, 0.3, 0.0]))
    np.testing.assert_array_equal(fits.keep_probs[:2] > 0.5, [[0, 0, 1], [0, 0, 0]])
    np.testing.assert_array_equal(fits.keep_probs[2], 0.5)


def test_critical_states_come_from_failed_episodes_and_skip_padding():
    observations = jnp.arange(12.0).reshape(4, 3, 1)
    data = EpisodeOutcomes(observations, jnp.array([3, 2, 3, 9]), jnp.array([5.0, 0, 7, 1]))
    importance = jnp.array([[9.0, 9, 9], [8, 2, 1], [9, 9, 9], [0, 1, 2]])
    states = jax.jit(select_critical_states, static_argnums=(2, 3))(data, importance, 1, 2)
    np.testing.assert_array_equal(states.windows[..., 0], [[4, 4], [10, 11]])


def test_image_explainer_lowers_for_cuda_without_cpu_workarounds():
    data = EpisodeOutcomes(np.zeros((2, 3, 31, 31, 1)), np.full(2, 3), np.zeros(2))
    config = ExplainerConfig(num_inducing_points=40)
    text = explain_steps.trace(KEY, data, config).lower(lowering_platforms=("cuda",)).as_text()
    assert "optimization_barrier" not in text and "stablehlo.convolution" in text
    factorizations = [line for line in text.splitlines() if "potrf" in line]
    assert factorizations and all("40x40" in line for line in factorizations)


def test_invalid_explainer_inputs_are_rejected():
    with pytest.raises(ValueError, match="num_steps is 0; expected a positive integer"):
        ShineConfig(num_steps=0)
    with pytest.raises(ValueError, match="likelihood is 'loss'; expected 'win' or 'return'"):
        dataclasses.replace(ExplainerConfig(), likelihood="loss")
    with pytest.raises(AssertionError, match="shape prefix"):
        explain_steps(KEY, EpisodeOutcomes(np.zeros((4, 3, 2)), np.full(4, 3), np.zeros(5)))
