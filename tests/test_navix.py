"""The navix adapter, with MiniGrid as the oracle."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import envs_jax

pytest.importorskip("navix")


def test_lava_crossing_conforms_to_the_contract():
    envs_jax.check_env(envs_jax.make("navix/lava-crossing"), steps=8)


def test_lava_crossing_matches_minigrid():
    pytest.importorskip("minigrid")
    env = envs_jax.make("navix/lava-crossing")
    reference = gymnasium.make("MiniGrid-LavaCrossingS9N1-v0").unwrapped
    reset, step = jax.jit(type(env).reset_one), jax.jit(type(env).step_one)
    key, rng, outcomes = jax.random.key(0), np.random.default_rng(0), set()
    for seed in range(40):
        expected, _ = reference.reset(seed=seed)
        lava = np.argwhere(reference.grid.encode()[..., 0].T == 9)
        (layout_index,) = np.flatnonzero((env.layouts == lava).all(axis=(1, 2)))
        state, actual = reset(env.replace(layouts=env.layouts[layout_index][None]), key)
        np.testing.assert_array_equal(actual.observation, expected["image"])
        while not (actual.terminated or actual.truncated):
            # Three episodes in four avoid lava, so that some reach the goal or the time limit.
            is_lava_ahead = expected["image"][3, 5, 0] == 9
            action = rng.choice([0, 1] if is_lava_ahead and seed % 4 else [0, 1, 2, 2, 2])
            expected, reward, terminated, truncated, _ = reference.step(action)
            state, actual = step(env, key, state, jnp.int32(action), None)
            np.testing.assert_array_equal(actual.observation, expected["image"])
            assert actual.reward == pytest.approx(reward, abs=1e-6)
            assert (actual.terminated, actual.truncated) == (terminated, truncated > terminated)
        outcomes.add("goal" if reward else "lava" if terminated else "truncated")
    assert outcomes == {"goal", "lava", "truncated"}


def test_from_navix_preserves_the_state_structure():
    import navix

    env = envs_jax.from_navix(navix.make("Navix-Empty-5x5-v0"))
    keys = jax.random.split(jax.random.key(0), 2)
    state, _ = jax.eval_shape(env.reset, keys)
    next_state, step = jax.eval_shape(env.step, keys, state, jnp.zeros(2, int))
    assert jax.tree.structure(next_state) == jax.tree.structure(state)
    assert (step.observation.shape, step.observation.dtype) == ((2, 5, 5, 3), jnp.float32)
    assert env.spec.action == envs_jax.Discrete(7)


def test_from_navix_rejects_other_objects():
    with pytest.raises(TypeError, match="env is a str, expected a navix environment"):
        envs_jax.from_navix("Navix-Empty-5x5-v0")
