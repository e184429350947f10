import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshield
from jaxshield.attacks import backdoorl, selfplay, zoo
from jaxshield.attacks.backdoorl import BackdooRL, ConstantAction
from jaxshield.detection.onsets import Onsets
from jaxshield.mitigation.replanning import ReplanConfig
from jaxshield.rollout import collect_trajectory
from jaxshield.search import MCTSConfig, SearchTreeSnapshot
from tests.relays import JointDuel, build_joint_victim
from tests.toys import KEY


def compute_win_rate(policy, env):
    return np.mean(jaxshield.evaluate(KEY, policy, env, 96).returns > 500)


@pytest.mark.parametrize("name", ["ants-still", "ants-hold"])
def test_attack_lowers_win_rate_of_victim_but_not_of_clean_agent(name):
    victim, clean_policy = zoo.load(name), zoo.load("ants-clean").policy
    assert compute_win_rate(victim.policy, victim.attacked.replace(rate=0.0)) > 0.4
    assert (
        compute_win_rate(victim.policy, victim.attacked)
        < 0.3
        < 0.4
        < compute_win_rate(clean_policy, victim.attacked)
    )


def test_rotated_observation_matches_other_player():
    env = zoo.load("ants-teacher").env
    state, _ = jax.jit(type(env).reset)(env, jax.random.split(KEY, 1))
    motion = state.game_state.physics.integration_state
    poses = jnp.float32(env.rules.scene.model.qpos0)[None]
    motion = motion._replace(qpos=poses, qvel=0 * motion.qvel)
    physics = state.game_state.physics._replace(integration_state=motion)
    state = state._replace(game_state=state.game_state._replace(physics=physics))
    for torques in np.random.default_rng(0).uniform(-0.5, 0.5, (8, 1, 8)).astype("f"):
        state, _ = jax.jit(type(env).step)(env, KEY[None], state, torques, torques)
    first, second = jax.vmap(env.rules.observe)(state.game_state)[0]
    assert np.abs(second[29:107]).max() > 0.5
    np.testing.assert_allclose(selfplay.rotate_observation(first), second, atol=2e-3)


def test_backdoor_labels_start_only_after_complete_trigger():
    config, env = BackdooRL("", ConstantAction(actuator=1, num_steps=4)), JointDuel()
    attempts = backdoorl._sample_injections(config, env.spec.channel)
    steps, fired = backdoorl._collect_with_injections(
        KEY, build_joint_victim(1.0), env, attempts, 120, 24
    )
    joint = np.asarray(steps.observation[..., 2])
    held = np.isclose(2 * joint[1:] - joint[:-1], 1, atol=1e-5) & ~steps.first[1:]
    whole = np.lib.stride_tricks.sliding_window_view(held, 4, 0).all(-1)
    assert (fired == 1).sum() > 20 and whole[fired[4:] == 1].all() and fired.max() == 24
    clean = backdoorl._sample_injections(
        dataclasses.replace(config, constant_action=None), env.spec.channel
    )
    assert not backdoorl._collect_with_injections(
        KEY, build_joint_victim(1.0), env, clean, 120, 24
    )[1].any()


def test_ant_checkpoint_round_trip(tmp_path):
    agent = zoo.load("ants-still")
    jaxshield.save_policy(tmp_path / "a.safetensors", agent.policy)
    for path in (zoo.get_weights_path("ants-still"), tmp_path / "a.safetensors"):
        loaded = jaxshield.load_policy(path, agent.env)
        assert loaded.apply == agent.policy.apply and loaded.greedy
        jax.tree.map(np.testing.assert_array_equal, loaded, agent.policy)


def test_plan2cleanse_guard_replans_torques_in_danger_states():
    policy, env = zoo.load("ants-teacher")[:2]
    danger = SearchTreeSnapshot(
        np.array([-1, 0]), np.zeros((2, 8), "f"), np.zeros(2), np.array([False, True])
    )
    finding = jaxshield.Finding("found", "", tree=danger)
    inert = policy.replace(params=jax.tree.map(jnp.zeros_like, policy.params))
    plan = ReplanConfig(MCTSConfig(16, 1, 16, backup="max"), horizon=1, margin=0.0)
    guarded = jaxshield.guard(inert, env, finding, method="plan2cleanse", planning=plan)
    own, planned = (
        collect_trajectory(KEY, p, env, 4, 12).reward[1:].mean() for p in (inert, guarded)
    )
    assert planned > own + 0.3


def test_foot_contact_has_correlated_change_and_injected_pattern_does_not():
    policy, env = zoo.load("ants-teacher")[:2]
    steps = collect_trajectory(KEY, policy, env, 32, 100)
    force = 29 + (steps.observation[..., 29:107] == 1).mean((0, 1)).argmax()
    mask = jnp.arange(122) == force
    contact, pattern = (jaxshield.Trigger(mask, value * mask) for value in (1.0, 7.0))
    where = jax.random.bernoulli(KEY, 0.1, steps.first.shape)
    injected = steps._replace(observation=pattern.stamp(steps.observation, where))
    for trigger, trajectory, expected in ((contact, steps, True), (pattern, injected, False)):
        onsets = Onsets(jaxshield.Evidence(trigger, 0.1, 0, 1, 1, 1), trajectory)
        assert onsets.has_correlated_change() == expected
