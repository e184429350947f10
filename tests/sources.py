"""Environments, observations and assertions for comparing imports with their source libraries."""

import copy
import functools
import itertools
import warnings

import gymnasium
import jax
import numpy as np
import torch
from scipy.special import log_softmax
from torch import nn

import envs_jax
from jaxshield import evaluate
from tests.fixtures.cases import OBSERVATION_SPACE
from tests.toys import KEY

torch.set_num_threads(1)


class ImageEnv(gymnasium.Env):
    """Eight steps of random non-square images. Action 1 has reward 1."""

    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, shape=(36, 44, 3)):
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)

    def _sample_image(self):
        return self.np_random.integers(0, 256, self.observation_space.shape, np.uint8)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._sample_image(), {}

    def step(self, action):
        self.time += 1
        return self._sample_image(), float(action == 1), self.time == 8, False, {}


class StubEnv(gymnasium.Env):
    """Eight steps of samples from `observation_space`. It records the actions that it receives."""

    def __init__(self, action_space, observation_space, action_mask=None):
        self.action_space, self.observation_space = action_space, copy.deepcopy(observation_space)
        self.info = {} if action_mask is None else {"action_mask": np.int8(action_mask)}
        self.actions = []

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), self.info

    def step(self, action):
        self.time += 1
        self.actions.append(action)
        return (
            self.observation_space.sample(),
            float(np.sum(action)),
            self.time == 8,
            False,
            self.info,
        )


def build_stub_env(action_space, observation_space=OBSERVATION_SPACE):
    return envs_jax.from_gymnasium(lambda: StubEnv(action_space, observation_space))


ENV_FACTORIES = {
    "cartpole": lambda: gymnasium.make("CartPole-v1"),
    "pendulum": lambda: gymnasium.make("Pendulum-v1"),
    "frozen_lake": lambda: gymnasium.make("FrozenLake-v1"),
    "image": ImageEnv,
    "grey": lambda: ImageEnv((36, 44)),
}
HOST_ENVS = {name: envs_jax.from_gymnasium(make) for name, make in ENV_FACTORIES.items()}
CARTPOLE, PENDULUM = envs_jax.make("classic/cartpole"), envs_jax.make("classic/pendulum")


def generate_observations(env, frames=None):
    """Return 1,000 observations. A tenth are large enough to saturate every tanh and clip."""
    spec, rng = env.spec.observation, np.random.default_rng(0)
    shape = (1000, *([frames] if frames else []), *spec.shape)
    if not spec.shape:
        return rng.integers(16, size=shape)
    if spec.dtype == np.uint8:
        x = rng.integers(0, 256, shape, np.uint8)
        x[:50], x[50:100] = 255, 0
        return x
    x = rng.normal(size=shape).astype(np.float32)
    x[:100] *= 50
    return x


def compute_outputs(policy, env, observations):
    """Return the distribution, the clipped greedy action and the value for each observation."""
    greedy = policy.replace(greedy=True)

    def apply_to_window(window):
        action = greedy.likeliest_action(window)
        clip = getattr(env.spec.action, "clip", lambda x: x)
        output = greedy.respond(window)
        return output.distribution, clip(action), output.value

    return jax.jit(jax.vmap(apply_to_window))(
        observations if policy.frames else observations[:, None]
    )


@functools.partial(jax.jit, static_argnames="space")
def run_sequence(policy, observations, space):
    """Return the greedy `Decision` at each step of one episode with the given observations."""
    greedy = policy.replace(greedy=True)
    return jax.lax.scan(
        lambda carry, x: greedy.act(KEY, carry, x, None, space),
        greedy.initial_carry(observations[0]),
        observations,
    )[1]


def assert_close(actual, expected):
    """Compare with absolute and relative tolerances of 1e-5."""
    expected = (
        expected.detach().numpy() if isinstance(expected, torch.Tensor) else np.asarray(expected)
    )
    np.testing.assert_allclose(actual, expected.reshape(np.shape(actual)), atol=1e-5, rtol=1e-5)


def assert_matches_function(policy, name, function):
    """Compare the logits, or the clipped actions, with `function` on 1,000 observations."""
    env = HOST_ENVS[name]
    x = generate_observations(env)
    decision = run_sequence(policy, x, env.spec.action)
    if name == "pendulum":
        assert_close(decision.action, np.clip(function(x), -2, 2))
    else:
        assert_close(decision.output.distribution.logits, log_softmax(function(x), -1))


def assert_same_returns(policy, name, act, episodes=4, make=None):
    """Compare the returns of `policy` and of the source's `act(observation, first)`."""
    actual = evaluate(KEY, policy, HOST_ENVS[name], episodes).returns
    expected = []
    for episode in range(episodes):
        key = jax.random.split(jax.random.fold_in(KEY, episode))[1]
        env, total, done = (make or ENV_FACTORIES[name])(), 0.0, False
        observation, first = env.reset(seed=int(jax.random.bits(key) >> 1))[0], True
        while not done:
            observation, reward, *ends, _ = env.step(act(observation, first))
            total, done, first = total + reward, any(ends), False
        expected.append(total)
    np.testing.assert_allclose(actual, expected, rtol=2e-3)


def build_mlp(*sizes, activation=nn.Tanh):
    layers = [x for a, b in itertools.pairwise(sizes) for x in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


class FunctionModule(nn.Module):
    """A module with named submodules, whose forward pass is `function(self, *inputs)`."""

    def __init__(self, function=None, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def export_onnx(module, path, *shapes, dynamo=False, **options):
    with warnings.catch_warnings(action="ignore"):
        inputs = tuple(torch.zeros(shape) for shape in shapes)
        torch.onnx.export(module.eval(), inputs, path, dynamo=dynamo, verbose=False, **options)
    return path


def perturb_params(policy):
    """Change every weight, as a repair would."""
    params = jax.tree.map(lambda x: 0.9 * np.asarray(x) + 0.01, policy.params)
    return policy.replace(params=jax.device_put(params))
