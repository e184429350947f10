"""PPO. The result is a mean return."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

import envs_jax
from benchmarks.comparison.worker import Timing, generate_seeds, measure_seconds
from envs_jax import Env
from jaxshield import Policy, cpu_kernels, evaluate, networks
from jaxshield.networks import ActorCritic
from jaxshield.stages import get_item
from jaxshield.training import PPOConfig, init_training, run_updates, train


class _SeparateActorCritic(nn.Module):
    """The peers' network: an actor and a critic that share nothing, each with two layers of 64."""

    actions: int
    activation: Callable[[Array], Array]

    @nn.compact
    def __call__(self, observation: Shaped[Array, "*obs"]) -> tuple[Any, Float[Array, ""]]:
        def apply_dense(x: Float[Array, " in"], width: int, gain: float) -> Float[Array, " out"]:
            initializer = nn.initializers.orthogonal(gain)
            return nn.Dense(width, kernel_init=initializer, dot_general=cpu_kernels.matmul)(x)

        def network(outputs: int, gain: float) -> Float[Array, " outputs"]:
            x = self.activation(apply_dense(observation.ravel(), 64, 2**0.5))
            return apply_dense(self.activation(apply_dense(x, 64, 2**0.5)), outputs, gain)

        return distrax.Categorical(network(self.actions, 0.01)), network(1, 1.0)[0]


def _init_policy(network: nn.Module, env: Env, seed: Any) -> Policy:
    params = network.init(jax.random.key(seed), jnp.zeros_like(env.spec.observation))
    return Policy.feedforward(networks.get_apply_function(network), params)  # type: ignore[arg-type]


def _time_training(network: nn.Module, env: Env, seed: int, config: PPOConfig) -> Iterator[Timing]:
    key, policy = jax.random.key(seed), _init_policy(network, env, seed)
    while True:
        seconds, trained = measure_seconds(lambda: train(key, policy, env, config))
        yield Timing(seconds, [float(evaluate(key, trained, env).mean)])


def time_convolutional(seed: int, steps: int, **_: Any) -> Iterator[Timing]:
    env = envs_jax.make("minatar/breakout")
    network = ActorCritic(env.spec.action, ((16, 3, 1),), (128,))
    return _time_training(network, env, seed, PPOConfig(steps))


def time_lax_conv(**settings: Any) -> Iterator[Timing]:
    """The peer of `time_convolutional`: the same loop, with XLA's own convolution."""
    with mock.patch.object(networks, "convolve", cpu_kernels.convolve_native):
        yield from time_convolutional(**settings)


def time_mlp(seed: int, steps: int, **_: Any) -> Iterator[Timing]:
    env = envs_jax.make("minatar/breakout")
    return _time_training(_SeparateActorCritic(3, nn.relu), env, seed, PPOConfig(steps))


def time_population(seed: int, steps: int, num_agents: int, **_: Any) -> Iterator[Timing]:
    """`time_mlp` for `num_agents` seeds under `vmap`. The result is the first agent's return."""
    env, network = envs_jax.make("minatar/breakout"), _SeparateActorCritic(3, nn.relu)
    keys = jax.random.split(jax.random.key(seed), num_agents)
    policies = jax.vmap(lambda index: _init_policy(network, env, index))(
        seed + jnp.arange(num_agents)
    )
    train_all = jax.jit(jax.vmap(lambda key, policy: train(key, policy, env, PPOConfig(steps))))
    while True:
        seconds, trained = measure_seconds(lambda: jax.block_until_ready(train_all(keys, policies)))
        yield Timing(seconds, [float(evaluate(keys[0], get_item(trained, 0), env).mean)])


def time_shared_torso(seed: int, steps: int, **_: Any) -> Iterator[Timing]:
    """Our default network, whose actor and critic share their layers."""
    env = envs_jax.make("minatar/breakout")
    return _time_training(ActorCritic(env.spec.action), env, seed, PPOConfig(steps))


def time_to_return(
    seed: int, target_return: float, evaluation_interval: int, max_steps: int, **_: Any
) -> Iterator[Timing]:
    """Train on CartPole to a mean return of `target_return`. Evaluations are not timed."""
    env = envs_jax.make("classic/cartpole")
    network = _SeparateActorCritic(2, nn.tanh)
    config = PPOConfig(10 * max_steps, 32, 32, 1, 4, 1e-2, gae_lambda=0.95, entropy_weight=0.0)
    for repetition_seed in generate_seeds(seed):
        key, policy = jax.random.key(repetition_seed), _init_policy(network, env, repetition_seed)
        total, state = measure_seconds(lambda: init_training(key, policy, env, config))  # noqa: B023
        for num_steps in itertools.count(evaluation_interval, evaluation_interval):
            updates = evaluation_interval // (config.num_envs * config.unroll_length)
            seconds, (state, _info) = measure_seconds(
                lambda: jax.block_until_ready(run_updates(state, env, config, updates))  # noqa: B023
            )
            total += seconds
            mean_return = float(evaluate(key, state.policy, env, 32).mean)
            if mean_return >= target_return:
                break
            if num_steps >= max_steps:
                raise ValueError(
                    f"Seed {repetition_seed} did not reach {target_return} in {max_steps} steps."
                )
        yield Timing(total, [mean_return])
