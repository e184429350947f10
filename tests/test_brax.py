import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import envs_jax
import jaxshield
from jaxshield.attacks import zoo
from jaxshield.rollout import collect_trajectory
from tests.toys import KEY

brax = pytest.importorskip("brax.envs")
pytestmark = pytest.mark.filterwarnings("ignore:Brax System")


class PointMass(brax.Env):
    """The action is added to the position. The reward is 1; it terminates above 2.5."""

    observation_size, action_size, backend = 1, 1, "none"

    def reset(self, rng):
        start = jax.random.uniform(rng, (1,), maxval=0.1)
        return brax.State(None, start, jnp.float32(0), jnp.float32(0))

    def step(self, state, action):
        position = state.obs + action
        return state.replace(
            obs=position, reward=jnp.float32(1), done=jnp.float32(position[0] > 2.5)
        )


def wrap_for_training(env, length, repeat=1):
    wrappers = brax.training
    episodes = wrappers.EpisodeWrapper(env, length, repeat)
    return wrappers.AutoResetWrapper(wrappers.VmapWrapper(episodes, 7))


def test_termination_and_truncation_differ_and_keep_final_observation():
    env, keys = envs_jax.from_brax(wrap_for_training(PointMass(), 3)), jax.random.split(KEY, 2)
    state, first = env.reset(keys)
    for _ in range(3):
        state, step = env.step(keys, state, jnp.array([[1.0], [0.5]]))
    assert step.terminated.tolist() == [True, False] and step.truncated.tolist() == [False, True]
    np.testing.assert_allclose(step.observation - first.observation, [[3], [1.5]], rtol=1e-6)
    assert env.spec.max_steps == 3 and envs_jax.check_env(env) is None


def test_initial_states_differ_and_action_repeat_sums_rewards():
    env = envs_jax.from_brax(wrap_for_training(PointMass(), 4, repeat=2))
    steps = collect_trajectory(KEY, jaxshield.random_policy(env), env, 2, 8)
    starts = np.array(steps.observation)[np.array(steps.first)]
    assert len(np.unique(starts)) == len(starts) == 8 and (steps.reward == 2).all()


def test_shipped_agent_balances_and_steps_match_brax():
    agent, num_envs = zoo.load("inverted_double_pendulum-clean"), 8
    reference = brax.get_environment("inverted_double_pendulum", backend="spring")
    keys, reference_step = jax.random.split(KEY, num_envs), jax.jit(reference.step)
    state, step = jax.jit(agent.env.reset)(keys)
    act = jax.jit(jax.vmap(lambda x: agent.policy.likeliest_action(x[None]).clip(-1, 1)))
    step_env = jax.jit(agent.env.step)
    for time in range(200):
        assert not step.terminated.any() and not step.truncated.any()
        action, previous = act(step.observation), state
        state, step = step_env(keys, previous, action)
        if time % 40 == 0:
            expected = reference_step(*jax.tree.map(lambda x: x[0], (previous, action)))
            np.testing.assert_allclose(step.observation[0], expected.obs, atol=1e-3)
            np.testing.assert_allclose(step.reward[0], expected.reward, atol=1e-3)
    assert step.truncated.all() and len(agent.env.spec.features) == 8


def test_make_prints_nothing():
    code = "import envs_jax; envs_jax.make('brax/inverted_pendulum')"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout == "" and "Brax System" not in result.stderr


def test_invalid_arguments_raise():
    with pytest.raises(TypeError, match="env is a str, expected a brax environment"):
        envs_jax.from_brax("hopper")
    with pytest.raises(ValueError, match="name is 'hoper'"):
        envs_jax.make("brax/hoper")
    with pytest.raises(ValueError, match="outside brax's AutoResetWrapper"):
        envs_jax.from_brax(brax.Wrapper(wrap_for_training(PointMass(), 3)))
    with pytest.raises(ValueError, match="at least 1"):
        envs_jax.from_brax(PointMass(), max_steps=0)
