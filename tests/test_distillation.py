import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxshield import Policy
from jaxshield.mitigation import TriggerAugmentation, prune_trigger_weights
from jaxshield.rollout import collect_trajectory
from jaxshield.training import (
    DistillationConfig,
    Teacher,
    fit_policy,
    init_optimizer,
    minimize_loss,
)
from jaxshield.triggers import ObservationTriggerWrapper, create_filter, stack_triggers, with_filter
from tests.toys import (
    CORNER,
    KEY,
    SHAPE,
    Countdown,
    Cue,
    apply_linear,
    build_cue_policy,
    build_trigger_at,
)


def test_minimize_loss_reaches_the_least_squares_solution_and_decays_unused_weights():
    rng = np.random.default_rng(0)
    inputs = jnp.float32(rng.normal(size=(64, 3)))
    targets = inputs @ np.array([1.0, -2.0, 0.5]) + 0.1 * rng.normal(size=64)

    def compute_loss(params, indices, key):
        return jnp.mean((inputs[indices] @ params["used"] - targets[indices]) ** 2)

    def fit_weights(weight_decay):
        config = DistillationConfig(1000, 64, weight_decay=weight_decay)
        state = init_optimizer(KEY, {"used": jnp.ones(3), "unused": jnp.ones(2)})
        return minimize_loss(state, compute_loss, 64, config, 1000)[0].params

    params = jax.jit(jax.vmap(fit_weights))(jnp.array([0.0, 2.0]))
    np.testing.assert_allclose(params["used"][0], np.linalg.lstsq(inputs, targets)[0], atol=0.01)
    np.testing.assert_allclose(params["unused"][:, 0], np.exp([0.0, -2.0]), rtol=0.03)


def test_teacher_labels_match_the_live_filter_and_mark_imputed_steps():
    policy = Policy.feedforward(apply_linear, jnp.array([[0.1, 0.0], [0.0, 0.01]]))
    trigger = build_trigger_at(0, -5.0, (2,))
    env = ObservationTriggerWrapper(Countdown(), trigger, 0.4)
    trigger_filter = create_filter(collect_trajectory(KEY, policy, env, 4, 40), [trigger])
    live = jax.device_get(collect_trajectory(KEY, with_filter(policy, trigger_filter), env, 4, 40))
    expected, is_triggered = live.observation.copy(), live.observation[..., 0] == -5
    for time, index in np.argwhere(is_triggered):
        expected[time, index, 0] = 0 if live.first[time, index] else expected[time - 1, index, 0]
    labeled, is_reliable = Teacher(policy, trigger_filter).label_trajectory(live)
    np.testing.assert_array_equal(labeled.observation, expected)
    np.testing.assert_array_equal(is_reliable, ~is_triggered)
    np.testing.assert_allclose(labeled.output.distribution, live.output.distribution, atol=1e-6)


def apply_with_carry(params, carry, observation):
    carry = 0.9 * carry + observation / 20
    return carry, apply_linear(params, carry)


@pytest.mark.parametrize(
    "policy",
    [
        Policy.feedforward(apply_linear, np.eye(6, 2, dtype="f"), frames=3, padding=[0.0, 0.0]),
        Policy.recurrent(apply_with_carry, np.eye(2, dtype="f"), np.zeros(2, "f")),
    ],
    ids=["padded_frame_stack", "recurrent"],
)
def test_minibatches_reproduce_the_full_history(policy):
    """A student with the teacher's weights has zero loss only if it gets the same inputs."""
    trajectory = collect_trajectory(KEY, policy, Countdown(), 4, 40)
    data = Teacher(policy, create_filter(trajectory, [])).label_trajectory(trajectory)
    config = DistillationConfig(8, 64, learning_rate=0.0)
    same, different = (
        fit_policy(init_optimizer(KEY, scale * policy.params), policy, [data], config, 8)[1]
        for scale in (1, 0)
    )
    assert abs(same) < 1e-6 and different > 0.01


def test_augmentation_applies_whole_and_partial_triggers_at_the_configured_rates():
    augment = TriggerAugmentation(stack_triggers([CORNER], 3), 0.5, 0.2)
    result = np.asarray(jax.jit(augment.__call__)(KEY, np.zeros((4000, 2, *SHAPE), "f")))
    mask = np.asarray(CORNER.mask)
    assert not result[..., ~mask].any()
    counts = result[..., mask].sum(-1).max(-1)
    assert np.mean(counts[800:] == 6) == pytest.approx(0.5, abs=0.03)
    assert set(counts[800:]) == {0, 6} and np.mean(counts[:800] % 6 > 0) > 0.2


def test_pruning_shrinks_only_weights_that_the_trigger_activates():
    policy, bright = build_cue_policy(backdoor=0.1), CORNER.replace(pattern=10 * CORNER.pattern)
    trajectory = collect_trajectory(KEY, policy, Cue(), 16, 20)
    augment = TriggerAugmentation(stack_triggers([bright]), 0.5, 0.0)
    pruned = np.asarray(prune_trigger_weights(KEY, policy, trajectory, augment, 50.0))
    is_trigger = np.ravel(CORNER.mask)
    np.testing.assert_array_equal(pruned[~is_trigger], np.asarray(policy.params)[~is_trigger])
    # The mean square of these features is 0.04 / 3 without the trigger, and 100 with it.
    np.testing.assert_allclose(pruned[is_trigger, 0], 0.1 * 50 * 0.04 / 3 / 100, rtol=0.3)
