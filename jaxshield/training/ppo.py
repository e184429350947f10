"""Proximal policy optimisation (Schulman et al., 2017), for discrete and continuous actions."""

import jax.numpy as jnp
import optax
from flax import struct

from envs_jax import Env
from jaxshield.distributions import Distribution, Key, Scalar
from jaxshield.policy import Carry, Policy
from jaxshield.training.algorithm import AlgorithmConfig, RolloutBatch, vmap_steps
from jaxshield.training.critic import has_critic


@struct.dataclass
class PPOConfig(AlgorithmConfig):
    """PPO with a clipped surrogate, for a sampling policy that has a critic (see `with_critic`).

    Attributes:
        clip_epsilon: The probability ratio is clipped to 1 ± this.
        entropy_weight: The coefficient of the entropy bonus.
        value_weight: The coefficient of the critic's Huber loss.
    """

    clip_epsilon: float = 0.2
    entropy_weight: float = 0.01
    value_weight: float = 0.5

    def init_learner(self, key: Key, policy: Policy, env: Env) -> Policy:
        if policy.greedy or not has_critic(policy, env):
            raise ValueError(
                f"policy {'is greedy' if policy.greedy else 'has no critic'}; PPO expects a "
                "sampling policy with a critic. Pass it through training.with_critic."
            )
        return policy

    def compute_loss(
        self, learner: Policy, carry: Carry, batch: RolloutBatch, fraction_done: Scalar
    ) -> tuple[Scalar, Distribution]:
        steps = batch.trajectory
        output = learner.unroll(carry, steps.observation, steps.first, steps.legal)[1]
        log_prob = vmap_steps(lambda distribution, sample: distribution.log_prob(sample))
        old_log_probs = log_prob(steps.output.distribution, steps.sample)
        ratios = jnp.exp(log_prob(output.distribution, steps.sample) - old_log_probs)
        advantages = (batch.advantages - batch.advantages.mean()) / (batch.advantages.std() + 1e-8)
        clipped = jnp.clip(ratios, 1 - self.clip_epsilon, 1 + self.clip_epsilon)
        entropies = vmap_steps(lambda distribution: distribution.entropy())(output.distribution)
        loss = (
            -jnp.minimum(ratios * advantages, clipped * advantages).mean()
            + self.value_weight * optax.huber_loss(output.value, batch.value_targets).mean()
            - self.entropy_weight * entropies.mean()
        )
        return loss, output.distribution
