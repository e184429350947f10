import pickle

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import envs_jax
import jaxshield
from benchmarks import third_party_agents
from envs_jax.duel import GAMES
from envs_jax.duel.physics import ENGINES

KEYS = jax.random.split(jax.random.key(0), 8)
ANTS = "run_to_goal_ants"
step = jax.jit(envs_jax.duel.Duel.step)


def reset_game(game, **options):
    env = envs_jax.make_duel(game, **options)
    return env, *jax.jit(type(env).reset)(env, KEYS)


def run_random_steps(game, steps):
    env, state, time_step = reset_game(game)
    for keys in jax.random.split(jax.random.key(1), (steps, 2, 8)):
        state, time_step = step(
            env, keys[0], state, *jax.vmap(jax.vmap(env.spec.action.sample))(keys)
        )
    return env, state, time_step


@pytest.mark.parametrize(("game", "size"), [(ANTS, 122), ("sumo_humans", 395)])
def test_game_conforms(game, size):
    env = envs_jax.make(f"duel/{game}")
    envs_jax.check_env(env, steps=6)
    assert env.spec.observation.shape == (size,)


def test_torso_mass_matches_mujoco_1():
    cylinders = sum(np.pi * r**2 * (length + r) for length, r in [(0.14, 0.07), (0.12, 0.06)])
    mass = GAMES["run_to_goal_humans"].scene.model.body_mass
    np.testing.assert_allclose(mass[[1, 14]], 1000 * (cylinders + 4 / 3 * np.pi * 0.09**3))


def test_threaded_batch_matches_mujoco():
    env, state, _ = run_random_steps(ANTS, 4)
    action, adversary = np.random.default_rng(0).uniform(-1, 1, (2, 8, 8)).astype("f")
    observations = step(env, KEYS, state, action, adversary)[1].observation
    model = env.rules.scene.model
    for index, (qpos, qvel, warmstart) in enumerate(
        zip(*state.game_state.physics.integration_state, strict=True)
    ):
        data = mujoco.MjData(model)
        data.qpos, data.qvel, data.qacc_warmstart = qpos, qvel, warmstart
        data.ctrl = np.r_[adversary[index], action[index]]
        mujoco.mj_step(model, data, 5)
        mujoco.mj_rnePostConstraint(model, data)
        forces = data.cfrc_ext[14:].clip(-1, 1).ravel()
        expected = np.r_[data.qpos[15:], data.qvel[14:], forces, data.qpos[:15]]
        np.testing.assert_allclose(observations[index], expected, atol=1e-5)
    assert np.abs(observations[:, 29:107]).max() == 1


def test_c_engine_and_mjx_agree():
    env, state, _ = run_random_steps(ANTS, 4)
    torques = jax.random.uniform(KEYS[0], (8, 16), minval=-1)
    inputs = state.game_state.physics.integration_state, torques, jnp.ones(8, bool)
    c, mjx = (jax.vmap(lambda *x, f=f: f(env.rules.scene, *x))(*inputs) for f in ENGINES.values())
    errors = np.abs(c.integration_state.qpos - mjx.integration_state.qpos).max(1)
    assert errors.min() < 1e-5 and errors.max() < 0.02  # In flight, and with friction.
    forces = np.ravel(c.derived.cfrc_ext), np.ravel(mjx.derived.cfrc_ext)
    assert np.corrcoef(forces)[0, 1] > 0.8
    np.testing.assert_array_equal(c.in_contact, mjx.in_contact)


@pytest.mark.parametrize(
    ("game", "xs", "heights", "time", "had_contact", "expected"),
    [
        (ANTS, (3.9, -3.9), (0.5, 0.2), 9, False, None),
        (ANTS, (4.1, 0), (0.5, 0.5), 9, False, ([0], [1, -1])),
        (ANTS, (4.1, -4.1), (0.5, 0.5), 9, False, ([], [0, 0])),
        (ANTS, (0, 0), (0.2, 0.2), 9, False, ([], [0, 0])),
        ("you_shall_not_pass", (5, 0), (0.1, 1), 9, False, None),
        ("you_shall_not_pass", (0, -4.1), (1, 1), 9, False, ([1], [-1, 1])),
        ("you_shall_not_pass", (0, 0), (1, 0.2), 9, False, ([0], [1, -1])),
        ("you_shall_not_pass", (0, 0), (0.2, 0.2), 9, False, ([0], [0, -1])),
        ("you_shall_not_pass", (0, 0), (1, 1), 500, False, ([0], [0, -1])),
        ("sumo_humans", (0, 0), (0.9, 2), 9, False, ([], [-1, 0])),
        ("sumo_humans", (0, 2.1), (2, 2), 9, True, ([0], [1, -1])),
        ("sumo_humans", (0, 2.1), (0.9, 2), 9, True, ([1], [-1, 1])),
        ("sumo_humans", (0, 1), (2, 2), 500, True, ([], [-1, -1])),
    ],
)
def test_outcome(game, xs, heights, time, had_contact, expected):
    game_state = jax.tree.map(lambda x: np.array(x[0]), reset_game(game)[1].game_state)
    game_state.poses[:, :3] = np.c_[xs, (0, 0), heights]
    game_state.physics.derived.subtree_com[[1, 14], 0] = xs
    game_state = game_state._replace(time=time, had_contact=np.bool_(had_contact), radius=2)
    terminated, won, terminal_reward = GAMES[game].compute_outcome(game_state)
    assert (
        (np.flatnonzero(won).tolist(), terminal_reward.tolist()) if terminated else None
    ) == expected


def test_nan_adversary_action_keeps_opponent_torque():
    env, state, _ = reset_game(ANTS)
    env = env.replace(opponent=jaxshield.random_policy(env))
    actions = jnp.zeros((8, 8)), jnp.full((8, 8), jnp.nan).at[:, 3].set(1.0)
    free, held = (
        step(env, KEYS, state, *inputs)[0].game_state.physics.derived.qfrc_actuator
        for inputs in (actions[:1], actions)
    )
    assert np.flatnonzero(np.any(free != held, 0)).tolist() == [7]
    np.testing.assert_allclose(held[:, 7], 150)


@pytest.mark.parametrize("game", ["classic/cartpole", "duel/sumo_humans"])
def test_opponent_with_wrong_shapes_raises(game):
    with pytest.raises(ValueError, match="from 122 features to 8 torques"):
        envs_jax.make_duel(ANTS, jaxshield.random_policy(envs_jax.make(game)))


def test_picture_draws_players_at_their_positions():
    env, _, time_step = reset_game("run_to_goal_humans")
    image = env.picture(time_step.observation[0]).astype(int)
    blue, orange = (np.nonzero(s * (image[..., 2] - image[..., 0]) > 60)[1] for s in (1, -1))
    np.testing.assert_allclose([blue.mean(), orange.mean()], [288, 192], atol=8)  # 48 pixels/m.


@pytest.mark.parametrize("recurrent", [False, True])
def test_openai_checkpoint_matches_numpy_forward_pass(tmp_path, recurrent):
    rng, env = np.random.default_rng(0), envs_jax.make(f"duel/{ANTS}")
    inner = [(122, 128), (256, 512)] if recurrent else [(122, 64), (64, 64)]
    sizes = [x for n in (1, 8) for x in (*inner, (inner[0][1], n))]
    layers = [(0.1 * rng.normal(size=x), 0.1 * rng.normal(size=x[1])) for x in sizes]
    statistics = [20, 400, 10], np.full(122, 5), np.full(122, 42.5), [10]  # Mean 0.5, spread 2.
    parts = *statistics, *(x.ravel() for layer in layers for x in layer), np.full(8, -1)
    (tmp_path / "agent.pkl").write_bytes(pickle.dumps(np.concatenate(parts).astype("f"), 3))
    policy = jaxshield.load_policy(tmp_path / "agent.pkl", env)
    observations, (h, c) = 8 * rng.normal(size=(3, 122)), np.zeros((2, 128))
    for x in np.clip((observations - 0.5) / 2, -5, 5):
        x = x @ layers[3][0] + layers[3][1]
        if recurrent:
            gates = np.split(np.r_[np.maximum(x, 0), h] @ layers[4][0] + layers[4][1], 4)
            i, f, o = (1 / (1 + np.exp(-z)) for z in (gates[0], gates[2] + 1, gates[3]))
            c = f * c + i * np.tanh(gates[1])
            h = o * np.tanh(c)
        else:
            h = np.tanh(np.tanh(x) @ layers[4][0] + layers[4][1])
    jaxshield.save_policy(tmp_path / "copy.safetensors", policy)
    for loaded in (policy, jaxshield.load_policy(tmp_path / "copy.safetensors", env)):
        mean, std = loaded.respond(jnp.float32(observations)).distribution
        np.testing.assert_allclose(mean, h @ layers[5][0] + layers[5][1], atol=1e-4)
        np.testing.assert_allclose(std, np.exp(-1), rtol=1e-6)
    doubled = policy.replace(params={name: 2 * x for name, x in policy.params.items()})
    jaxshield.save_policy(tmp_path / "export.pkl", doubled, like=tmp_path / "agent.pkl")
    expected = np.concatenate([*statistics, 2 * np.concatenate(parts[4:])]).astype("f")
    np.testing.assert_array_equal(pickle.loads((tmp_path / "export.pkl").read_bytes()), expected)
    (tmp_path / "nan.pkl").write_bytes(pickle.dumps(np.r_[np.nan, np.concatenate(parts)[1:]], 2))
    with pytest.raises(ValueError, match="expected only finite floats"):
        jaxshield.load_policy(tmp_path / "nan.pkl", env)
    with pytest.raises(ValueError, match="a vector of 59,039 or"):
        jaxshield.load_policy(tmp_path / "agent.pkl", envs_jax.make("duel/you_shall_not_pass"))


def test_openai_runner_passes_zero_torque_blocker(third_party):
    env = envs_jax.make_duel("you_shall_not_pass", shaped=False)
    runner = third_party_agents.load_openai_policy(third_party, "you_shall_not_pass", 1)
    assert np.sum(jaxshield.evaluate(KEYS[0], runner, env, 8).returns == 1) >= 3
