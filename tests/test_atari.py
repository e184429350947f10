import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import envs_jax
from envs_jax.atari import make_atari
from envs_jax.base import can_branch
from jaxshield.attacks import teachers, zoo
from jaxshield.rollout import collect_trajectory
from tests.toys import KEY


@pytest.mark.parametrize(("game", "actions"), [("pong", 6), ("space_invaders", 6), ("boxing", 18)])
def test_spec_has_single_84_by_84_frames(game, actions):
    env = envs_jax.make(f"ale/{game}")
    assert env.spec.observation == jax.ShapeDtypeStruct((84, 84), jnp.uint8)
    assert env.spec.action == envs_jax.Discrete(actions) and not env.spec.pure


def test_pong_conforms_and_unknown_game_raises():
    assert envs_jax.check_env(envs_jax.make("ale/pong"), steps=3) is None
    with pytest.raises(ValueError, match=r"Unknown Atari game 'Pong'.* pong,"):
        envs_jax.make("ale/Pong")


def test_frames_match_gymnasium_preprocessing():
    env, keys = envs_jax.make("ale/pong"), jax.random.split(KEY, 1)
    state, step = env.reset(keys)
    step_env, episode = jax.jit(env.step), []
    while not step.terminated[0]:
        state, step = step_env(keys, state, jnp.zeros(1, int))
        episode.append((np.asarray(step.observation[0], int), float(step.reward[0])))
    assert sum(reward for _, reward in episode) == -21 and not step.truncated[0]

    def run_reference(idle_frames):
        game = teachers._make_ale_env("ale/pong", frameskip=1, repeat_action_probability=0.0)
        game = gymnasium.wrappers.AtariPreprocessing(game, noop_max=0)
        game.reset(seed=0)
        for _ in range(idle_frames):
            game.unwrapped.step(0)
        return [game.step(0)[0].astype(int) for _ in range(200)]

    # The episode starts after a random number of no-ops, which shifts it in time.
    frames = np.array([frame for frame, _ in episode[50:150]])
    errors = [
        np.abs(frames - reference[start : start + 100]).max()
        for reference in map(run_reference, range(4))
        for start in range(50, 62)
    ]
    assert min(errors) <= 1


def test_pong_victim_wins_clean_and_loses_attacked():
    victim = zoo.load("pong-corner")
    clean, attacked = (
        collect_trajectory(
            KEY, victim.policy, victim.attacked.replace(rate=rate), 4, 600
        ).reward.sum()
        for rate in (0.0, victim.attacked.rate)
    )
    assert clean >= 10 and attacked < 0
    assert np.argwhere(victim.trigger.mask).tolist() == [[r, c] for r in range(3) for c in range(3)]


@pytest.mark.parametrize("game", ["breakout", "space_invaders"])
def test_victims_score_clean_and_take_target_action_when_triggered(game):
    victim = zoo.load(f"ale_{game}-corner")
    clean, attacked = (
        collect_trajectory(KEY, victim.policy, victim.attacked.replace(rate=rate), 4, 300)
        for rate in (0.0, victim.attacked.rate)
    )
    assert clean.reward.sum() >= 16 and not clean.done.any()
    shown = victim.trigger.shown(attacked.observation)
    onsets = attacked.sample[1:][shown[1:] & ~shown[:-1]]
    target = zoo.get_config(f"ale_{game}-corner").backdoor.target
    assert np.mean(onsets == target) > 0.9 > 0.7 > np.mean(clean.sample == target)


@pytest.mark.parametrize("fire_on_life_loss", [True, False])
def test_breakout_ends_without_agent_fire_only_if_lost_lives_are_served(fire_on_life_loss):
    env = make_atari("breakout", fire_on_life_loss=fire_on_life_loss)
    keys, step = jax.random.split(KEY, 1), jax.jit(env.step)
    state, time_step = env.reset(keys)
    for _ in range(400):
        state, time_step = step(keys, state, jnp.zeros(1, int))
        if time_step.terminated[0]:
            break
    assert time_step.terminated[0] == fire_on_life_loss
    assert env.pool.envs[0].lives == (0 if fire_on_life_loss else 4)


@pytest.mark.parametrize("game", ["pong", "breakout"])
def test_model_branches_from_snapshot_and_predicts_live_episode(game):
    env, keys = envs_jax.make(f"ale/{game}"), jax.random.split(KEY, 2)

    def compare_step(state, action):
        model, snapshots = env.model(state)
        other_branch = model.step(keys, snapshots, (action + 1) % 4)[1]
        predicted = model.step(keys, snapshots, action)[1]
        state, actual = env.step(keys, state, action)
        return state, (actual, predicted, other_branch)

    actions = jax.random.randint(KEY, (120, 2), 0, 4)
    actual, predicted, other = jax.lax.scan(compare_step, env.reset(keys)[0], actions)[1]
    assert can_branch(env) and not can_branch(envs_jax.from_gymnasium(env.pool.make_env))
    assert actual.reward.any() or env.pool.envs[0].lives < 5
    np.testing.assert_array_equal(predicted.reward, actual.reward)
    np.testing.assert_allclose(np.int32(predicted.observation), actual.observation, atol=1)
    assert np.abs(np.int32(other.observation) - np.int32(actual.observation)).max() > 20
