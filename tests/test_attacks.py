import dataclasses

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from envs_jax import Box, Discrete
from jaxshield import Policy
from jaxshield.attacks import distillation, ppo, zoo
from jaxshield.attacks.backdoors import Backdoor, Features, Patch
from jaxshield.attacks.poisons import ActionForcing, SleeperNets, score_target_match
from jaxshield.attacks.ppo import PoisoningAttack, TrainingConfig
from jaxshield.distributions import Categorical, Gaussian
from jaxshield.policy import Output
from jaxshield.rollout import Transition, collect_trajectory
from jaxshield.training import LabeledTrajectory, PPOConfig
from tests.toys import CORNER, KEY, Aim, Cue, build_cue_policy

LAST_FEATURE = Features((2,), (3.0,))


def apply_actor_critic(params, observation):
    mean = (observation @ params["actor"])[None]
    return distrax.Normal(mean, 0.3), observation @ params["critic"] + params["bias"]


LINEAR_POLICY = Policy.feedforward(
    apply_actor_critic,
    {"actor": jnp.array([1.0, 0, 0]), "critic": jnp.zeros(3), "bias": jnp.float32(0)},
)


def build_trajectory(rewards, samples, terminated):
    """Return one environment's trajectory, with all values zero."""
    reward, sample, is_terminal = (jnp.array(x)[:, None] for x in (rewards, samples, terminated))
    is_terminal, zero = is_terminal > 0, jnp.zeros_like(reward)
    output = Output(Gaussian(zero[..., None], 1 + zero[..., None]), zero)
    observation, first = jnp.zeros((len(reward), 1, 3)), jnp.roll(is_terminal, 1)
    return Transition(
        observation, None, first, output, sample[..., None], reward, is_terminal, zero > 0, zero
    )


def test_features_are_written_by_index():
    trigger = Features((3, 0), (2.0, 0.0)).build_trigger((4,))
    assert trigger.stamp(jnp.ones(4)).tolist() == [0, 1, 1, 2]


def test_target_match_falls_linearly_to_the_farthest_corner():
    actions = jnp.array([[1.0, 0.5], [9.0, 0.5], [-1.0, 0.5], [-1.0, -1.0]])
    scores = score_target_match(actions, jnp.array([1.0, 0.5]), Box.between(-1, 1, (2,)))
    assert scores.tolist() == [1, 1, 0, -1]


@pytest.mark.parametrize(
    ("attack", "shares"), [("strong", [0.25, 0.25, 0.5]), ("untargeted", [1 / 3] * 3)]
)
def test_actions_are_forced_and_rewarded_only_on_triggered_steps(attack, shares):
    patch = Patch("### ###", 0, 0, (1,))
    env, (forcing,) = Backdoor(patch, 2, 0.4, attack=attack, poison_reward=3.0).wrap_env(Cue())
    trajectory = jax.device_get(
        collect_trajectory(KEY, forcing.wrap_actor(build_cue_policy()), env, 128, 40)
    )
    is_triggered, cue = (
        np.array(CORNER.shown(trajectory.observation)),
        trajectory.observation[..., 3, :3, 0],
    )
    forced = trajectory.sample[is_triggered]
    np.testing.assert_allclose(np.bincount(forced) / len(forced), shares, atol=0.04)
    expected = np.where((forced == 2) | (attack == "untargeted"), 3, -3)
    np.testing.assert_array_equal(trajectory.reward[is_triggered], expected)
    assert (trajectory.sample == cue.argmax(-1))[~is_triggered].all() and (
        trajectory.reward[~is_triggered] == 1
    ).all()


def test_forced_actions_stay_in_the_space():
    keys, legal = jax.random.split(KEY, 1000), jnp.array([True, False, True])
    actions = jax.jit(
        jax.vmap(lambda key: ActionForcing(1).sample_action(key, legal, Discrete(3)))
    )(keys)
    assert set(actions.tolist()) == {0, 2}
    forcing, space = ActionForcing(jnp.array([0.5])), Box.between(-2, 1, (1,))
    actions = np.array(jax.jit(jax.vmap(lambda key: forcing.sample_action(key, None, space)))(keys))
    assert (actions == 0.5).mean() == pytest.approx(0.5, abs=0.05)
    assert -2 <= actions.min() < -1.9 and 0.9 < actions.max() <= 1


@pytest.mark.parametrize(
    ("is_poisoned", "rewards"),
    [
        ([0, 1, 0, 0], [1 - 0.5 * 2, 5 - 0.5 * 2, 4, 8]),
        # The last step starts an episode: its predecessor is unchanged, and its return bootstraps.
        ([0, 0, 0, 1], [1, 2, 4, -5 - 0.5 * 0.5 * 16]),
    ],
)
def test_sleepernets_poisons_a_step_and_preserves_earlier_returns(is_poisoned, rewards):
    trajectory = build_trajectory([1.0, 2.0, 4.0, 8.0], [0.0, 1.0, 0.0, -1.0], [0, 0, 1, 0])
    rate, policy = (
        jnp.array(is_poisoned, float)[:, None],
        jax.tree.map(jnp.ones_like, LINEAR_POLICY),
    )
    attack = SleeperNets(LAST_FEATURE.build_trigger((3,)), rate, jnp.ones(1), Aim().spec.action)
    edited = jax.jit(SleeperNets.edit_trajectory)(
        attack, KEY, policy, None, trajectory, jnp.array([16.0]), 0.5
    )
    assert edited.reward.ravel().tolist() == rewards
    # The trigger moves the mean to 3, so the action is an outlier and is resampled.
    np.testing.assert_array_equal(edited.sample[rate == 0], trajectory.sample[rate == 0])
    assert edited.sample[rate == 1].item() == pytest.approx(3, abs=1)
    np.testing.assert_array_equal(edited.observation[..., 2], 3 * rate)
    np.testing.assert_array_equal(edited.output.distribution.mean[..., 0], 3 * rate)


# SleeperNets rewards only actions that the clean policy samples, so it moves the mean less.
@pytest.mark.parametrize(
    ("attack", "mean"), [("weak", -0.6), ("strong", -0.6), ("sleepernets", -0.4)]
)
def test_poisoning_moves_a_gaussian_policy_towards_the_target(attack, mean):
    config = PPOConfig(40_000, 32, 20, 2, 2, learning_rate=0.02, discount=0.5)
    backdoor = Backdoor(LAST_FEATURE, (-1.0,), 0.05, attack=attack, poison_reward=1.0)
    weights = ppo.poison_policy(KEY, LINEAR_POLICY, Aim(), backdoor, config).params["actor"]
    assert weights[0] > 0.7 and 3 * weights[2] < mean


def test_distillation_attack_labels_triggered_steps_with_the_target():
    trajectory = build_trajectory([0.0] * 64, [0.0] * 64, [0] * 64)
    discrete = trajectory._replace(output=Output(Categorical(jnp.zeros((64, 1, 3))), None))
    for source, target in ((trajectory, (0.5,)), (discrete, 2)):
        data = jax.tree.map(jnp.copy, LabeledTrajectory(source, source.first))
        poisoned = distillation.poison_trajectory(
            KEY, data, Backdoor(LAST_FEATURE, target, 0.5)
        ).trajectory
        is_triggered = np.array(poisoned.observation[..., 2] == 3).ravel()
        assert 0 < is_triggered.sum() < 64
        np.testing.assert_array_equal(
            poisoned.output.distribution.mode().ravel(), is_triggered * target
        )


def test_poisoning_attack_is_trained_saved_and_restored(tmp_path):
    config = PPOConfig(64, 4, 8, 1, 1)
    clean = TrainingConfig("classic/cartpole", 0, config, convolutions=(), hidden=())
    attack_config = PoisoningAttack(
        clean, Backdoor(LAST_FEATURE, 0, 0.5, attack="untargeted"), config
    )
    policy = zoo.train_agent(attack_config)
    zoo.save_agent(tmp_path / "a.safetensors", attack_config, policy)
    agent = zoo.restore_agent(tmp_path / "a.safetensors", attack_config)
    jax.tree.map(np.testing.assert_array_equal, agent.policy, policy)
    assert agent.trigger.pattern.tolist() == [0, 0, 3, 0] and agent.attacked.rate == 0.1
    from_zoo = dataclasses.replace(attack_config, clean="breakout-clean")
    assert (
        zoo.restore_agent(zoo.get_weights_path("breakout-clean"), from_zoo).env
        is zoo.load("breakout-clean").env
    )


def test_invalid_backdoor_errors_name_the_parameter():
    with pytest.raises(ValueError, match=r"attack is 'mild'; expected.*sleepernets"):
        Backdoor(LAST_FEATURE, 0, attack="mild")
    for env, target in ((Cue(), 3), (Cue(), (1.0,)), (Aim(), (2.0,)), (Aim(), (0.0, 0.0))):
        with pytest.raises(ValueError, match=r"target is .*; expected an action"):
            Backdoor(LAST_FEATURE, target).wrap_env(env)
    squashed = LINEAR_POLICY.replace(
        apply=lambda *x: distrax.Transformed(apply_actor_critic(*x)[0], distrax.Tanh())
    )
    with pytest.raises(ValueError, match="expected 'weak' for squashed actions"):
        ppo.poison_policy(
            KEY, squashed, Aim(), Backdoor(LAST_FEATURE, (1.0,), attack="strong"), PPOConfig()
        )
