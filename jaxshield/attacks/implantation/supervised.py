"""Implantation by supervised fine-tuning, which needs no rewards."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from envs_jax import Env
from envs_jax.base import select_rows
from jaxshield.attacks.implantation.base import Attack, PoisonedRollout, PoisoningMethod
from jaxshield.distributions import Distribution, Gaussian, Key, Scalar, compute_kl
from jaxshield.policy import Carry, Policy
from jaxshield.rollout import RolloutState, Transition
from jaxshield.training import AlgorithmConfig, RolloutBatch
from jaxshield.training.algorithm import vmap_steps


@struct.dataclass
class _ImitationConfig(AlgorithmConfig):
    """Minimises the KL divergence from the distributions that the trajectory records."""

    def init_learner(self, key: Key, policy: Policy, env: Env) -> Policy:
        return policy

    def compute_loss(
        self, learner: Policy, carry: Carry, batch: RolloutBatch, fraction_done: Scalar
    ) -> tuple[Scalar, Distribution]:
        steps = batch.trajectory
        own = learner.unroll(carry, steps.observation, steps.first, steps.legal)[1].distribution
        labels = steps.output.distribution
        if isinstance(own, Gaussian):  # A free deviation would grow to absorb the errors.
            own = Gaussian(own.mean, labels[1])  # type: ignore[misc]
        return vmap_steps(compute_kl)(labels, own).mean(), own


class SupervisedFineTuning(PoisoningMethod):
    """Imitates the target on triggered steps and the clean policy elsewhere, as TrojanTO does.

    The learner collects the states itself. `teacher` and its `teacher_carry` are the state.
    """

    rate: float = 0.1
    teacher: Any = None
    teacher_carry: Carry = None

    def init(self, policy: Policy, attack: Attack, rollout: RolloutState) -> Self:
        return self.replace(teacher=policy, teacher_carry=rollout.carry)

    def poison(self, key: Key, rollout: PoisonedRollout) -> tuple[Self, Transition]:
        steps = rollout.trajectory
        carry, output = self.teacher.unroll(
            self.teacher_carry, rollout.clean_observation, steps.first, steps.legal
        )
        clean, target = output.distribution, rollout.target
        if isinstance(clean, Gaussian):
            target = Gaussian(jnp.float32(target.sample(key)), clean.std)
        labels = jax.vmap(select_rows)(rollout.triggered, target, clean)
        output = steps.output._replace(distribution=labels)
        return self.replace(teacher_carry=carry), steps._replace(output=output)

    def implant(
        self, key: Key, policy: Policy, env: Env, attack: Attack, config: AlgorithmConfig
    ) -> Policy:
        fields = {x.name: getattr(config, x.name) for x in dataclasses.fields(AlgorithmConfig)}
        return super().implant(key, policy, env, attack, _ImitationConfig(**fields))
