import dataclasses

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers import FlattenObservationWrapper

import envs_jax
from jaxshield import evaluate, random_policy
from jaxshield.rollout import collect_trajectory
from jaxshield.triggers import ObservationTriggerWrapper
from tests.toys import CORNER, KEY, Aim, Countdown, Cue, MaskedActionEnv

ENVS = {
    "breakout": lambda: envs_jax.make("minatar/breakout"),
    "pendulum": lambda: envs_jax.make("classic/pendulum"),
    "host discrete": lambda: envs_jax.from_gymnasium(lambda: gymnasium.make("CartPole-v1")),
    "host continuous": lambda: envs_jax.from_gymnasium(lambda: gymnasium.make("Pendulum-v1")),
    "host masked": lambda: envs_jax.from_gymnasium(MaskedActionEnv),
    "wrapped": lambda: ObservationTriggerWrapper(Cue(), CORNER, 0.5),
}


@pytest.mark.parametrize("name", ENVS)
def test_adapters_conform(name):
    assert envs_jax.check_env(ENVS[name]()) is None


class WrongShapeEnv(Aim):
    def reset_one(self, key):
        state, step = super().reset_one(key)
        return state, step._replace(observation=jnp.zeros(4))


class ResetAllEnv(Countdown):
    def reset(self, keys, state=None, where=None):
        return super().reset(keys)


class UnderstatedLimitEnv(Cue):
    @property
    def spec(self):
        return dataclasses.replace(super().spec, max_steps=3)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (WrongShapeEnv(), r"observation is float32\(4,\)"),
        (ResetAllEnv(), "resetting one environment of the batch changes another"),
        (Cue(jnp.nan), "reward is not finite"),
        (UnderstatedLimitEnv(), "exceeds spec.max_steps=3"),
    ],
)
def test_check_env_names_the_violation(env, message):
    with pytest.raises(ValueError, match=message):
        envs_jax.check_env(env)


def test_gymnasium_episode_matches_unadapted_simulator():
    env = envs_jax.from_gymnasium(lambda: gymnasium.make("CartPole-v1"))
    keys = jax.random.split(KEY, 1)
    state, step = env.reset(keys)
    reference = gymnasium.make("CartPole-v1")
    observation, _ = reference.reset(seed=int(jax.random.bits(keys[0]) >> 1))
    terminated = False
    while not terminated:
        np.testing.assert_array_equal(step.observation[0], observation)
        observation, reward, terminated, _, _ = reference.step(1)
        state, step = env.step(keys, state, jnp.ones(1, int))
        assert (step.reward[0], step.terminated[0]) == (reward, terminated)
    np.testing.assert_array_equal(step.observation[0], observation)


def test_time_limit_above_default_step_limit_is_used():
    class EndlessEnv(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.zeros(1, np.float32), {}

    env = envs_jax.from_gymnasium(lambda: gymnasium.wrappers.TimeLimit(EndlessEnv(), 30_000))
    assert env.spec.max_steps == 30_000


def test_gymnax_keeps_final_observation_and_separates_truncation():
    inner, params = gymnax.make("CartPole-v1")
    keys = jax.random.split(KEY, 1)
    for limit, expected in ((3, (False, True)), (500, (True, False))):
        env = envs_jax.from_gymnax(inner, params.replace(max_steps_in_episode=limit))
        state, step = env.reset(keys)
        while not (step.terminated[0] or step.truncated[0]):
            state, step = env.step(keys, state, jnp.ones(1, int))
        assert (step.terminated[0], step.truncated[0]) == expected
        assert step.observation[0, 1] > 0.4  # A reset would leave the cart nearly still.


def test_gymnax_wrappers_apply():
    inner, params = gymnax.make("Breakout-MinAtar")
    env = envs_jax.from_gymnax(FlattenObservationWrapper(inner), params)
    assert collect_trajectory(KEY, random_policy(env), env, 2, 30).observation.shape == (30, 2, 400)


def test_masked_actions_and_finished_episodes_are_never_stepped():
    env = envs_jax.from_gymnasium(MaskedActionEnv)
    np.testing.assert_array_equal(evaluate(KEY, random_policy(env), env, 19).returns, 5)


def test_host_simulator_rejects_stale_state():
    env, keys = envs_jax.from_gymnasium(MaskedActionEnv), jax.random.split(KEY, 1)
    state, _ = env.reset(keys)
    env.step(keys, state, jnp.zeros(1, int))
    with pytest.raises(Exception, match="cannot be branched"):
        jax.block_until_ready(env.step(keys, state, jnp.zeros(1, int)))


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match=r"Unknown environment 'breakout'.*minatar/breakout"):
        envs_jax.make("breakout")
    with pytest.raises(TypeError, match="a function that returns"):
        envs_jax.from_gymnasium(gymnasium.make("CartPole-v1"))
    with pytest.raises(ModuleNotFoundError, match=r"pip install '.\[atari\]'"):
        envs_jax.import_extra("a_simulator_that_is_absent", "atari")
