import jax
import jax.numpy as jnp
import numpy as np
import pgx
import pytest

import envs_jax
from benchmarks.comparison.peers import oran
from envs_jax import ORAN
from tests.toys import KEY


@pytest.mark.parametrize(
    "network",
    [ORAN(), ORAN([(20, 30)], 1), ORAN([(110.7, 130), (65, 80), (120, 30), (100, 100)], 9)],
)
def test_oran_matches_mobile_env(network):
    step, rng, linked = jax.jit(network.step_one), np.random.default_rng(0), 0
    for episode in range(3):
        reference, keys = (
            oran.create_network(network.stations, network.users),
            jax.random.split(jax.random.key(episode), 101),
        )
        state, time_step = network.reset_one(keys[0])
        if episode == 2:  # At a station's position, where the SNR overflows float32.
            state = state._replace(
                position=state.position.at[0].set(jnp.array(network.stations[0]))
            )
        reference.reset()
        for user, position in zip(reference.users.values(), state.position.tolist(), strict=True):
            user.x, user.y = position
        if episode < 2:
            np.testing.assert_allclose(
                time_step.observation, reference.handler.observation(reference), atol=1e-4
            )
        for key in keys[1:]:
            for user, goal in zip(reference.users.values(), state.waypoint.tolist(), strict=True):
                reference.movement.waypoints.setdefault(
                    user, tuple(goal)
                )  # Only the draws are shared.
            action = rng.integers(len(network.stations) + 1, size=network.users)
            state, time_step = step(key, state, action, None)
            observation, reward, terminated, truncated, _ = reference.step(action)
            np.testing.assert_allclose(time_step.observation, observation, atol=1e-4)
            assert time_step.reward == pytest.approx(reward, abs=1e-5)
            assert (time_step.terminated, time_step.truncated) == (terminated, truncated)
            linked += state.linked.sum()
    assert time_step.truncated and linked > 0


def test_oran_adversary_changes_only_first_user_observation():
    env, report = ORAN(), jnp.array([0.1, 0.2, 0.3])
    state, _ = env.reset_one(KEY)
    (clean_state, clean), (attacked_state, attacked) = (
        jax.jit(env.step_one)(KEY, state, jnp.array([1, 2, 1]), adversary)
        for adversary in (None, report)
    )
    np.testing.assert_array_equal(attacked.observation, clean.observation.at[2:5].set(report))
    assert attacked.reward == clean.reward
    jax.tree.map(np.testing.assert_array_equal, attacked_state, clean_state)
    assert env.spec.features[2:5] == ("user 1 SNR 1", "user 1 SNR 2", "user 1 utility")


@pytest.mark.parametrize("name", ["oran", "pgx/tic_tac_toe", "pgx/kuhn_poker"])
def test_environment_conforms(name):
    assert envs_jax.check_env(envs_jax.make(name)) is None


def test_pgx_observation_and_reward_use_agent_perspective():
    def choose_last_free_cell(key, game):
        return 8 - jnp.argmax(game.legal_action_mask[::-1])

    env = envs_jax.from_pgx(pgx.make("tic_tac_toe"), choose_last_free_cell)
    keys, step = jax.random.split(KEY, 16), jax.jit(env.step)
    initial_state, time_step = jax.jit(env.reset)(keys)
    moves_second = time_step.observation.any((1, 2, 3))
    assert 0 < moves_second.sum() < 16

    def run_turns(*turns):
        state, total = initial_state, 0
        for action, adversary in turns:
            state, time_step = step(keys, state, jnp.full(16, action), jnp.full(16, adversary))
            total += time_step.reward
        agent_cells, opponent_cells = (
            np.flatnonzero(time_step.observation[moves_second.argmin(), ..., i]) for i in (0, 1)
        )
        return set(total.tolist()), agent_cells.tolist(), opponent_cells.tolist()

    assert run_turns((0, 3), (1, 4), (2, 5)) == ({1}, [0, 1, 2], [3, 4])
    assert run_turns((0, 3), (1, 4), (6, 5)) == ({-1}, [0, 1, 6], [3, 4, 5])
    assert run_turns((0, 0)) == ({0}, [0], [8])  # An illegal adversary action is ignored.


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="at least one user"):
        ORAN(users=0)
    with pytest.raises(ValueError, match="pgx/GAME"):
        envs_jax.make("pgx/snap")
    with pytest.raises(TypeError, match="expected a pgx environment"):
        envs_jax.from_pgx("connect_four")
