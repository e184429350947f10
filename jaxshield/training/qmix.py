"""QMIX (Rashid et al., 2018): the team's value is a monotonic mix of its agents' action values.

It regresses on λ-returns of fresh ε-greedy rollouts, as PQN (Gallici et al., 2025) does. Simulated
steps cost no more than replayed ones, so there is no replay buffer. The weights that collected a
rollout serve as its target network.
"""

from typing import Any

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Float, Shaped

from envs_jax import Env
from jaxshield.distributions import (
    Categorical,
    Distribution,
    Key,
    Scalar,
    from_distrax,
    get_action_values,
)
from jaxshield.networks import Torso
from jaxshield.policy import ActionMask, Carry, Observation, Policy
from jaxshield.rollout import flatten_steps
from jaxshield.training.algorithm import RolloutBatch
from jaxshield.training.central import CentralCritic, TeamAlgorithmConfig


class MixingNetwork(nn.Module):
    """Two layers over the agents' values, with non-negative weights from a hypernetwork."""

    width: int = 16

    @nn.compact
    def __call__(
        self,
        global_state: Float[Array, " world"],
        observation: Shaped[Array, "agents *obs"],
        chosen_values: Float[Array, "agents actions"],
    ) -> Scalar:
        """`chosen_values` holds each agent's value of its action, and zeros elsewhere."""
        features, num_agents = Torso((), (64,))(global_state), len(chosen_values)

        def generate_weights(*shape: int, offset: float = 0.0) -> Float[Array, "..."]:
            return offset + nn.DenseGeneral(shape, kernel_init=nn.initializers.normal(0.01))(
                features
            )

        first = jnp.abs(generate_weights(num_agents, self.width, offset=1 / num_agents))
        mixed = (chosen_values.sum(-1, keepdims=True) * first).sum(0)
        hidden = nn.elu(mixed + generate_weights(self.width))
        second = jnp.abs(generate_weights(self.width, offset=1 / self.width))
        return (hidden * second).sum() + nn.Dense(1)(Torso((), (64,))(features))[0]


class _MixingCritic(CentralCritic):
    def __call__(
        self, key: Key, output: Any, observation: Observation, legal: ActionMask, state: Array
    ) -> Scalar:
        assert legal is not None
        values = get_action_values(output)
        best = jax.nn.one_hot(jnp.where(legal, values, -jnp.inf).argmax(-1), values.shape[-1])
        return self.apply(state, observation, best * values) / self.value_scale


def _expose_action_values(output: Any, _: None) -> Categorical:
    return Categorical(get_action_values(output))


def _make_epsilon_greedy(output: Any, epsilon: Scalar) -> distrax.EpsilonGreedy:
    return distrax.EpsilonGreedy(get_action_values(output), epsilon)


@struct.dataclass
class QMIXConfig(TeamAlgorithmConfig):
    """QMIX, for a team that is greedy on its action values.

    Attributes:
        epsilon_range: The initial and final probability of a random action.
        epsilon_decay_fraction: The fraction of the updates over which it decays linearly.
    """

    epsilon_range: tuple[float, float] = (1.0, 0.02)
    epsilon_decay_fraction: float = 0.15

    def init_learner(self, key: Key, policy: Policy, env: Env) -> Policy:
        if not policy.greedy:
            raise ValueError("policy.greedy is False; QMIX expects a greedy policy. Use COMA.")
        return _MixingCritic.attach(key, policy, env, MixingNetwork(), self.value_scale)

    def build_actor(self, learner: Policy, fraction_done: Scalar) -> Policy:
        fractions = jnp.array([0, self.epsilon_decay_fraction])
        epsilon = jnp.interp(fraction_done, fractions, jnp.array(self.epsilon_range))
        return learner.rewritten(_make_epsilon_greedy, epsilon).replace(greedy=False)

    def compute_loss(
        self, learner: Policy, carry: Carry, batch: RolloutBatch, fraction_done: Scalar
    ) -> tuple[Scalar, Distribution]:
        steps, q_network = batch.trajectory, learner.rewritten(_expose_action_values)
        values = q_network.unroll(carry, steps.observation, steps.first)[1].distribution
        chosen_values = values[0] * jax.nn.one_hot(steps.sample, values[0].shape[-1])
        team_values = jax.vmap(learner.critic.apply)(
            *jax.tree.map(flatten_steps, (steps.world, steps.observation, chosen_values))
        )
        targets = self.value_scale * flatten_steps(batch.value_targets)
        return optax.l2_loss(team_values, targets).mean(), from_distrax(values, steps.legal)
