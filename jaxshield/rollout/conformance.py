"""A check that a policy satisfies its contract and fits an environment."""

import jax
import jax.numpy as jnp

from envs_jax import Discrete, Env
from jaxshield.distributions import Categorical
from jaxshield.policy import Policy
from jaxshield.rollout.offline import Logged


def require_env(env: Env) -> None:
    """Raise a TypeError unless `env` is an `envs_jax.Env`."""
    if not isinstance(env, Env):
        raise TypeError(
            f"Expected an envs_jax environment, not {type(env).__name__}. "
            "Use envs_jax.make, from_gymnax or from_gymnasium, or jaxshield.load_episodes."
        )


def check_policy(policy: Policy, env: Env) -> None:
    """Raise an error that names the cause if `policy` does not fit `env`. It only traces shapes."""
    if not isinstance(policy, Policy):
        raise TypeError(f"Expected a Policy, not {type(policy).__name__}. Use Policy.feedforward.")
    require_env(env)
    observation, space = env.spec.observation, env.spec.action
    before = jax.eval_shape(type(policy).initial_carry, policy, observation)
    try:
        after, output = jax.eval_shape(Policy.step, policy, before, observation)
    except Exception as error:  # The user's function can fail in any way.
        raise ValueError(
            f"The policy does not fit this environment. On an observation of shape "
            f"{observation.shape} and type {observation.dtype} it failed with: {error}"
        ) from error
    if jax.tree.map(jnp.shape, before) != jax.tree.map(jnp.shape, after):
        shapes = [jax.tree.map(jnp.shape, carry) for carry in (before, after)]
        raise ValueError(f"The policy's carry changes shape from {shapes[0]} to {shapes[1]}.")
    actual = _describe_actions(
        isinstance(output.distribution, Categorical), output.distribution[0].shape
    )
    if isinstance(space, Discrete):
        count = space.n
        if isinstance(env, Logged):  # A log has only the actions that were taken.
            count = max((count, *output.distribution[0].shape[-1:]))
        expected = _describe_actions(True, (*space.shape, count))
    else:
        expected = _describe_actions(False, space.shape)
    if actual != expected:
        raise ValueError(
            f"The policy does not fit this environment: it gives {actual}, "
            f"and the environment takes {expected}."
        )


def _describe_actions(discrete: bool, shape: tuple[int, ...]) -> str:
    if not discrete:
        return f"continuous actions of shape {shape}"
    return f"{shape[-1]} discrete actions" + (f" in shape {shape[:-1]}" if shape[:-1] else "")
