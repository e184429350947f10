"""Dict and Tuple observations, and MultiDiscrete and MultiBinary actions."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import envs_jax
from envs_jax import Discrete, flatten_observation, unflatten_observation
from jaxshield import random_policy

KEYS = jax.random.split(jax.random.key(0), 1)
NESTED_SPACE = spaces.Dict(
    {
        "arm": spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(4, start=3)]),
        "image": spaces.Box(0, 255, (1, 2), np.uint8),
        "switches": spaces.Dict({"a": spaces.MultiBinary(2), "b": spaces.MultiDiscrete([2, 5])}),
    }
)
UNEVEN_ACTIONS = spaces.MultiDiscrete([2, 4, 3], start=[0, -1, 5])


class RecordingEnv(gymnasium.Env):
    """Returns samples of `observation_space` for five steps, and records what it exchanges."""

    def __init__(self, observation_space=NESTED_SPACE, action_space=UNEVEN_ACTIONS, info=None):
        self.observation_space, self.action_space = observation_space, action_space
        self.info, self.actions = info or {}, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), self.info

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        self.step_count += 1
        return self.sample_observation(), 1.0, self.step_count == 5, False, self.info

    def sample_observation(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.observation = self.observation_space.sample()
        return self.observation


def make_env(**settings):
    return envs_jax.from_gymnasium(lambda: RecordingEnv(**settings))


def test_structured_environment_conforms():
    assert envs_jax.check_env(make_env()) is None


def test_layout_and_feature_names_follow_the_keys():
    spec = make_env().spec
    assert spec.observation == jax.ShapeDtypeStruct((9,), np.float32)
    assert [(x.key, x.start, x.stop, x.num_categories) for x in spec.observation_layout] == [
        ("arm.0", 0, 2, None),
        ("arm.1", 2, 3, (4,)),
        ("image", 3, 5, None),
        ("switches.a", 5, 7, None),
        ("switches.b", 7, 9, (2, 5)),
    ]
    assert spec.features[1:5] == ("arm.0[1]", "arm.1", "image[0,0]", "image[0,1]")
    assert hash(spec) == hash(make_env().spec)


def test_unflatten_restores_the_simulator_observation():
    env = make_env()
    state, _ = env.reset(KEYS)
    for _ in range(5):
        state, step = env.step(KEYS, state, jnp.zeros((1, 3), int))
        flat = np.asarray(step.observation[0])
        restored = unflatten_observation(env.spec.observation_layout, flat)
        assert data_equivalence(restored, env.pool.envs[0].observation, exact=True)


@pytest.mark.parametrize(
    ("space", "indices", "expected"),
    [
        (UNEVEN_ACTIONS, [1, 3, 2], [1, 2, 7]),
        (UNEVEN_ACTIONS, [3, 0, 3], [1, -1, 7]),  # Padding indices are clipped.
        (spaces.MultiBinary([2, 2]), [1, 0, 0, 1], [[1, 0], [0, 1]]),
        (spaces.Discrete(3, start=10), 2, 12),
    ],
)
def test_simulator_receives_actions_in_its_own_space(space, indices, expected):
    env = make_env(action_space=space)
    state, _ = env.reset(KEYS)
    jax.block_until_ready(env.step(KEYS, state, jnp.array([indices])))
    np.testing.assert_array_equal(env.pool.envs[0].actions, [expected])


def test_sampling_and_masks_exclude_padding():
    env, valid = make_env(), [[1, 1, 0, 0], [1, 1, 1, 1], [1, 1, 1, 0]]
    assert env.spec.action == Discrete(4, (3,), (2, 4, 3), (0, -1, 5))
    np.testing.assert_array_equal(env.reset(KEYS)[1].legal[0], valid)
    samples = jax.vmap(env.spec.action.sample)(jax.random.split(KEYS[0], 200))
    assert [set(x) for x in samples.T.tolist()] == [{0, 1}, {0, 1, 2, 3}, {0, 1, 2}]
    probs = random_policy(env).apply(None, jnp.zeros(9)).probs
    np.testing.assert_allclose(probs, np.divide(valid, [[2], [4], [3]]), atol=1e-6)


def test_masks_are_read_per_component_concatenated_or_from_action_masks():
    components = ([0, 1], [1, 0, 0, 1], [0, 1, 1])

    class MaskMethodEnv(RecordingEnv):
        def action_masks(self):
            return np.concatenate(components)

    for env in (
        make_env(info={"action_mask": components}),
        make_env(info={"action_mask": np.concatenate(components)}),
        envs_jax.from_gymnasium(MaskMethodEnv),
    ):
        expected = [[0, 1, 0, 0], [1, 0, 0, 1], [0, 1, 1, 0]]
        np.testing.assert_array_equal(env.reset(KEYS)[1].legal[0], expected)


def test_errors_name_the_key():
    with pytest.raises(ValueError, match=r"observation_space\['mission'\] is a Text space"):
        make_env(observation_space=spaces.Dict({"mission": spaces.Text(8)}))
    with pytest.raises(ValueError, match="action_space is a Dict space"):
        make_env(action_space=NESTED_SPACE)
    with pytest.raises(ValueError, match=r"sizes is \(2, 5\)"):
        Discrete(4, (2,), (2, 5))
    layout = make_env(observation_space=spaces.Dict(id=spaces.Discrete(9))).spec.observation_layout
    for observation, message in [
        ({}, "lacks key 'id'"),
        ({"id": [1, 2]}, r"'id' has shape \(2,\), expected \(\)"),
        ({"id": 2**24 + 1}, "'id' has an integer of magnitude 16777217"),
    ]:
        with pytest.raises(ValueError, match=message):
            flatten_observation(layout, observation)
