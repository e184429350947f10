"""COMA (Foerster et al., 2018): a policy gradient with a counterfactual baseline for each agent.

A centralised critic gives the value of each of an agent's actions, with the others' held fixed:

    advantage = Q(state, others' actions, own action) - Σ π(action) Q(state, others', action).

The gradient is summed over each agent's actions instead of sampled, since the critic rates all.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Float, Shaped

from envs_jax import Env
from jaxshield.distributions import Distribution, Key, Scalar, from_distrax
from jaxshield.networks import Torso
from jaxshield.policy import ActionMask, Carry, Observation, Policy
from jaxshield.rollout import flatten_steps
from jaxshield.training.algorithm import RolloutBatch
from jaxshield.training.central import CentralCritic, TeamAlgorithmConfig


class CounterfactualNetwork(nn.Module):
    """The value of each agent's actions, given the one-hot actions of the other agents only."""

    width: int = 64

    @nn.compact
    def __call__(
        self,
        global_state: Float[Array, " world"],
        observation: Shaped[Array, "agents *obs"],
        actions: Float[Array, "agents actions"],
    ) -> Float[Array, "agents actions"]:
        num_agents, num_actions = actions.shape
        agent_ids = jnp.eye(num_agents)
        other_actions = ((1 - agent_ids)[..., None] * actions).reshape(num_agents, -1)
        inputs = jnp.concatenate([observation.reshape(num_agents, -1), other_actions, agent_ids], 1)
        x = nn.Dense(self.width)(inputs) + nn.Dense(self.width)(Torso((), (64,))(global_state))
        x = nn.relu(nn.Dense(self.width)(nn.relu(x)))
        return nn.Dense(1)(x) + nn.Dense(num_actions, kernel_init=nn.initializers.zeros)(x)


class _CounterfactualCritic(CentralCritic):
    def __call__(
        self, key: Key, output: Any, observation: Observation, legal: ActionMask, state: Array
    ) -> Scalar:
        distribution = from_distrax(output, legal)
        actions = jax.nn.one_hot(distribution.sample(key), distribution[0].shape[-1])
        values = (jnp.exp(distribution[0]) * self.apply(state, observation, actions)).sum(-1)
        return values.mean() / self.value_scale


@struct.dataclass
class COMAConfig(TeamAlgorithmConfig):
    """COMA, for a team that samples its actions.

    Attributes:
        log_barrier_weight: The coefficient of the mean log-probability of the legal actions, which
            decays cubically. Unlike an entropy bonus, it keeps a gradient when an agent is nearly
            deterministic, so the critic still gets samples of every action.
        bias_correction: Add the sampled policy gradient of the critic's residual, which removes
            the critic's bias. A nearly deterministic team gives a new critic no data on its other
            actions, and would otherwise follow the critic's extrapolation. Static.
    """

    learning_rate: float = 1e-3
    log_barrier_weight: float = 0.3
    bias_correction: bool = struct.field(pytree_node=False, default=False)

    def init_learner(self, key: Key, policy: Policy, env: Env) -> Policy:
        if policy.greedy:
            raise ValueError("policy.greedy is True; COMA expects a sampling policy. Use QMIX.")
        network = CounterfactualNetwork()
        return _CounterfactualCritic.attach(key, policy, env, network, self.value_scale)

    def compute_loss(
        self, learner: Policy, carry: Carry, batch: RolloutBatch, fraction_done: Scalar
    ) -> tuple[Scalar, Distribution]:
        steps = batch.trajectory
        output = learner.unroll(carry, steps.observation, steps.first, steps.legal)[1]
        logits = flatten_steps(output.distribution[0])
        actions = jax.nn.one_hot(flatten_steps(steps.sample), logits.shape[-1])
        inputs = jax.tree.map(flatten_steps, (steps.world, steps.observation))
        values, probs = jax.vmap(learner.critic.apply)(*inputs, actions), jnp.exp(logits)
        advantages = jax.lax.stop_gradient(values - (probs * values).sum(-1, keepdims=True))
        targets = self.value_scale * flatten_steps(batch.value_targets)[:, None]
        residuals = targets - (actions * values).sum(-1)
        log_barrier = logits.mean(-1, where=flatten_steps(jnp.asarray(steps.legal))).mean()
        loss = (
            optax.l2_loss(residuals).mean()
            - (probs * advantages).sum(-1).mean()
            - self.log_barrier_weight * (1 - fraction_done) ** 3 * log_barrier
        )
        if self.bias_correction:
            loss -= ((actions * logits).sum(-1) * jax.lax.stop_gradient(residuals)).mean()
        return loss, output.distribution
