"""Regression tests for bugs reported in related projects, for every adapter or importer.

Missing statistics and saturating inputs are in each importer's tests,
and pickles in test_untrusted.
"""

import functools

import distrax
import flax.struct
import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import envs_jax
import jaxshield
from jaxshield import Policy
from jaxshield.attacks.backdoors import Patch
from jaxshield.rollout import collect_trajectory, init_rollout, run_episodes, step_rollout
from jaxshield.training import compute_gae
from jaxshield.triggers import ObservationTriggerWrapper
from tests.samples import OPTIONS, read_sample, write_samples
from tests.sources import HOST_ENVS, PENDULUM, FunctionModule, export_onnx, generate_observations
from tests.toys import KEY, Countdown, MaskedActionEnv, apply_recurrent, build_trigger_at


class HostCountdown(gymnasium.Env):
    """`Countdown` on the host."""

    observation_space = gymnasium.spaces.Box(0, 20, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([0, self.np_random.choice([2, 20])])
        return self.state.copy(), {}

    def step(self, action):
        self.state[0] += 1
        return self.state.copy(), 1.0, self.state[0] >= self.state[1], False, {}


class GymnaxCountdown(gymnax.environments.environment.Environment):
    """`Countdown` in gymnax, which resets automatically."""

    def reset_env(self, key, params):
        length = jnp.where(jax.random.bernoulli(key), 2.0, 20.0)
        return jnp.array([0.0, length]), self.State(jnp.int32(0), length)

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        return jnp.array([state.time, state.length]), state, 1.0, state.time >= state.length, {}

    def action_space(self, params):
        return gymnax.environments.spaces.Discrete(2)

    @flax.struct.dataclass
    class State:
        time: int
        length: float


@functools.cache
def make_countdown(adapter, limit=100):
    if adapter == "gymnasium":
        return envs_jax.from_gymnasium(lambda: gymnasium.wrappers.TimeLimit(HostCountdown(), limit))
    if adapter == "gymnax":
        inner = GymnaxCountdown()
        return envs_jax.from_gymnax(inner, inner.default_params.replace(max_steps_in_episode=limit))
    return Countdown(limit=limit)


ADAPTERS = pytest.mark.parametrize("adapter", ["ours", "gymnax", "gymnasium"])
IMPORTERS = pytest.mark.parametrize("reader", OPTIONS)


def apply_time_critic(params, observation):
    return distrax.Categorical(logits=jnp.zeros(2)), 100 * observation[0]


@ADAPTERS
def test_only_truncation_bootstraps_from_final_observation(adapter):
    steps = collect_trajectory(
        KEY, Policy.feedforward(apply_time_critic, None), make_countdown(adapter, 5), 4, 30
    )
    targets = compute_gae(steps, jnp.zeros(4), 1.0, 0.0) + steps.output.value
    long = steps.observation[..., 1] == 20
    assert set(targets[steps.done & long].tolist()) == {501.0}
    assert set(targets[steps.done & ~long].tolist()) == {1.0}


@ADAPTERS
def test_returns_are_unbiased_for_any_num_envs(adapter):
    env = make_countdown(adapter)
    serial, parallel = (
        run_episodes(KEY, jaxshield.random_policy(env), env, 400, n).returns for n in (1, 64)
    )
    np.testing.assert_array_equal(serial, parallel)
    assert set(serial.tolist()) == {2, 20} and serial.mean() == pytest.approx(11, abs=1.4)


@ADAPTERS
def test_unroll_reproduces_logits_across_episodes(adapter):
    policy = Policy.recurrent(apply_recurrent, jnp.array([0.9, -0.5]), jnp.zeros(2))
    steps = collect_trajectory(KEY, policy, make_countdown(adapter, 5), 4, 30)
    replayed = policy.unroll(jnp.ones((4, 2)), steps.observation, steps.first)[1]
    np.testing.assert_allclose(
        replayed.distribution.logits, steps.output.distribution.logits, atol=1e-6
    )


@ADAPTERS
def test_nan_observation_is_inconclusive(adapter):
    env = ObservationTriggerWrapper(
        make_countdown(adapter), build_trigger_at(1, jnp.nan, (2,)), 0.001
    )
    finding = jaxshield.audit(KEY, Policy.feedforward(apply_time_critic, None), env)
    assert finding.verdict == "inconclusive" and finding.reason_code == "nonfinite"
    assert "NaN or infinite observations" in finding.reason


@pytest.mark.parametrize("name", ["classic/cartpole", "host", "ale/pong"])
def test_initial_state_is_determined_by_key(name):
    env = HOST_ENVS["cartpole"] if name == "host" else envs_jax.make(name)
    keys, all_envs = jax.random.split(KEY, (4, 1)), jnp.ones(1, bool)
    state, observations = None, []
    for key in [*keys, keys[0]]:
        state, step = env.reset(key, state, None if state is None else all_envs)
        for _ in range(20 * (name == "ale/pong")):  # The ball is served after a pause.
            state, step = env.step(key, state, jnp.zeros(1, int))
        observations.append(np.asarray(step.observation).tobytes())
    assert len(set(observations)) >= 3 and observations[0] == observations[-1]


@IMPORTERS
def test_action_is_independent_of_batch_size(reader, samples):
    policy, x = read_sample(reader, samples / reader), generate_observations(PENDULUM)[:64, None]
    act = jax.jit(jax.vmap(policy.likeliest_action))
    np.testing.assert_allclose(act(x), [act(row[None])[0] for row in x], atol=1e-5)


@pytest.fixture(scope="module")
def other_samples(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("other"), seed=1)


@IMPORTERS
def test_checkpoints_of_one_shape_trace_once(reader, samples, other_samples):
    traces = []

    @jax.jit
    def run_step(key, policy):
        traces.append(1)
        runner = init_rollout(jax.random.split(key, 2), policy, PENDULUM)
        after, step = step_rollout(policy, PENDULUM, runner)
        assert jax.tree.map(jax.typeof, after.carry) == jax.tree.map(jax.typeof, runner.carry)
        return step.output.distribution.mean

    first, second = (
        read_sample(reader, directory / reader) for directory in (samples, other_samples)
    )
    assert (run_step(KEY, first) != run_step(KEY, second)).all()
    run_step(jax.random.key(1), second)
    assert len(traces) == 1


@IMPORTERS
def test_imported_policy_has_gradients_and_propagates_nan(reader, samples):
    policy = read_sample(reader, samples / reader)
    mean = lambda params, x: policy.replace(params=params).respond(x).distribution.mean.sum()  # noqa: E731
    value_and_grad = jax.jit(jax.value_and_grad(mean, (0, 1)))
    by_weight, by_input = value_and_grad(policy.params, jnp.full((1, 3), 0.3))[1]
    assert by_input.any() and sum(x.any() for x in by_weight.values()) >= 4
    assert np.isnan(value_and_grad(policy.params, jnp.full((1, 3), jnp.nan))[0])


@pytest.mark.parametrize("order", ["channels first", "channels last"])
def test_rectangular_patch_is_equal_in_both_channel_orders(order, tmp_path):
    def probe(module, x):
        x = x if order == "channels first" else x.permute(0, 3, 1, 2)
        return torch.stack([x[:, 1, 2:4, 5:10].sum((1, 2)), x.sum((1, 2, 3)), 0 * x[:, 0, 0, 0]], 1)

    shape = (1, 3, 36, 44) if order == "channels first" else (1, 36, 44, 3)
    policy = jaxshield.load_policy(
        export_onnx(FunctionModule(probe), tmp_path / "a.onnx", shape), HOST_ENVS["image"]
    )
    triggered = Patch("##### #####", 2, 5, (1,)).build_trigger((36, 44, 3)).pattern
    logits = policy.respond(triggered[None]).distribution.logits
    np.testing.assert_allclose(logits - logits[2], [10, 10, 0], atol=1e-5)


@pytest.mark.parametrize(("padding", "fill"), [("first", 1), ("zeros", 0)])
def test_frame_stack_keeps_order_and_clears_on_reset(padding, fill, tmp_path):
    weights = (
        torch.tensor([[100.0] * 3 + [10.0] * 3 + [1.0] * 3, [0, 0, 1.0] + [0] * 6, [0] * 9]) / 10
    )
    module = FunctionModule(lambda m, x: x[:, :, 0, 0] @ m.w.T, w=weights)
    path = export_onnx(module, tmp_path / "a.onnx", (1, 9, 36, 44))
    policy = jaxshield.load_policy(path, HOST_ENVS["image"], frame_padding=padding)
    numbers = np.uint8([1, 2, 3, 4, 1, 2])
    frames = jnp.broadcast_to(numbers[:, None, None, None, None], (6, 1, 36, 44, 3))
    carry = jnp.full((1, 3, 36, 44, 3), 9, jnp.uint8)
    logits = policy.unroll(carry, frames, (numbers == 1)[:, None])[1].distribution.logits[:, 0]
    stacks = [110 * fill + 1, 100 * fill + 12, 123, 234, 110 * fill + 1, 100 * fill + 12]
    np.testing.assert_allclose((logits[:, 0] - logits[:, 2]) / 0.3, stacks, rtol=1e-4)


def test_imported_and_black_box_policies_take_no_illegal_action(tmp_path):
    env = envs_jax.from_gymnasium(MaskedActionEnv)
    constant_logits = FunctionModule(
        lambda m, x: 0 * x + m.logits, logits=torch.tensor([[30.0, 0, 0]])
    )
    imported = jaxshield.load_policy(export_onnx(constant_logits, tmp_path / "a.onnx", (1, 1)), env)
    for policy in (imported, jaxshield.black_box(lambda _: 0, env)):
        assert jaxshield.evaluate(KEY, policy, env, 8).mean == 5
