"""The centralised critics of QMIX and COMA, which read the global state during training only."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, PyTree

from envs_jax import Env
from jaxshield.distributions import Key, Scalar
from jaxshield.policy import Policy, has_choice
from jaxshield.rollout import collect_trajectory, flatten_steps
from jaxshield.training.algorithm import AlgorithmConfig

_MIN_STATE_STD = 0.5  # An untrained team barely varies some features that matter later.


@struct.dataclass
class TeamAlgorithmConfig(AlgorithmConfig):
    """The hyperparameters that QMIX and COMA share.

    Attributes:
        critic_warmup: The fraction of the updates in which only the critic learns. An untrained
            critic would degrade a trained team.
        value_scale: The critic's regression targets are the returns times this factor.
    """

    num_envs: int = struct.field(pytree_node=False, default=64)
    learning_rate: float = 2e-3
    gae_lambda: float = 0.8
    critic_warmup: float = 0.0
    value_scale: float = 10.0

    def mask_gradient(self, gradient: PyTree, fraction_done: Scalar) -> PyTree:
        return jax.tree.map(lambda x: x * (fraction_done >= self.critic_warmup), gradient)


class CentralCritic(struct.PyTreeNode):
    """A network over the standardised global state. Only `params` receives gradients.

    A subclass is called with a key, the team's distrax distribution, the observation, the action
    mask and the global state. It returns the state's value.
    """

    params: PyTree
    state_mean: Float[Array, " world"]
    state_std: Float[Array, " world"]
    value_scale: Scalar
    network: nn.Module = struct.field(pytree_node=False)

    @classmethod
    def attach(
        cls, key: Key, policy: Policy, env: Env, network: nn.Module, value_scale: float
    ) -> Policy:
        """Return `policy` with a new critic.

        `network` takes the global state, the observation and an `[agents, actions]` array.
        """
        if not env.spec.members:
            raise ValueError("env.spec.members is empty; QMIX and COMA expect a team environment.")
        rollout_key, network_key = jax.random.split(key)
        trajectory = collect_trajectory(rollout_key, policy, env, 16, 64)
        has_choice(trajectory.legal)  # Raises if the environment gives no action masks.
        states = flatten_steps(trajectory.world)
        actions = jnp.zeros(trajectory.output.distribution[0].shape[2:])
        params = network.init(network_key, states[0], trajectory.observation[0, 0], actions)
        std = jnp.maximum(states.std(0), _MIN_STATE_STD)
        critic = cls(params, states.mean(0), std, jnp.float32(value_scale), network)
        return policy.replace(critic=critic)

    def apply(self, global_state: Float[Array, " world"], *inputs: Array) -> Float[Array, "..."]:
        """Return the network's output for one state, at `value_scale` times the true values."""
        mean, std = jax.lax.stop_gradient((self.state_mean, self.state_std))
        return jnp.asarray(self.network.apply(self.params, (global_state - mean) / std, *inputs))
