"""Attaching a value network to a policy for the duration of training."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, PyTree, Shaped

from envs_jax import Env
from jaxshield.distributions import Key
from jaxshield.networks import Torso
from jaxshield.policy import Policy, as_pytree, map_result, split_value
from jaxshield.stages import stage


class _ValueNetwork(nn.Module):
    @nn.compact
    def __call__(self, observation: Shaped[Array, "*obs"]) -> Float[Array, ""]:
        squashed = jnp.arcsinh(jnp.float32(observation))  # The observations' scale is unknown.
        return nn.Dense(1, kernel_init=nn.initializers.zeros)(Torso()(squashed))[0]


class _ApplyWithCritic(struct.PyTreeNode):
    """A pytree `apply`, so that the arrays of `inner` stay traced and compiled code is shared."""

    inner: Callable[..., Any]

    def __call__(self, params: PyTree, *inputs: Any) -> Any:
        value = _ValueNetwork().apply(params["critic"], inputs[-1])
        result = self.inner(params["policy"], *inputs)
        return map_result(lambda output: (split_value(output)[0], value), result, inputs)


@stage(static_argnames="input_shape")
def _init_value_network(key: Key, input_shape: tuple[int, ...]) -> PyTree:
    return _ValueNetwork().init(key, jnp.zeros(input_shape))


def has_critic(policy: Policy, env: Env) -> bool:
    """Return whether `policy` outputs a value beside its action distribution."""
    carry = jax.eval_shape(type(policy).initial_carry, policy, env.spec.observation)
    return (
        jax.eval_shape(type(policy).step, policy, carry, env.spec.observation)[1].value is not None
    )


def with_critic(key: Key, policy: Policy, env: Env, new: bool = False) -> Policy:
    """Return a sampling copy of `policy` that has a critic. `without_critic` reverses this.

    Args:
        key: Initialises the value network.
        policy: Any differentiable policy.
        env: Gives the observation's shape.
        new: Attach a new value network even if `policy` has a critic.
    """
    if not new and has_critic(policy, env):
        return policy.replace(greedy=False)
    shape = env.spec.observation.shape
    critic = _init_value_network(key, (policy.frames, *shape) if policy.frames else shape)
    apply = _ApplyWithCritic(as_pytree(policy.apply))
    params = {"policy": policy.params, "critic": critic}
    return policy.replace(apply=apply, params=params, greedy=False)


def without_critic(trained: Policy, original: Policy) -> Policy:
    """Return `original` with the weights of `trained`, its copy from `with_critic`."""
    is_attached = isinstance(trained.apply, _ApplyWithCritic)
    return original.replace(params=trained.params["policy"] if is_attached else trained.params)
