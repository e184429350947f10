"""The contract between the training loop and an algorithm, and what modifies training."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, PyTree

from envs_jax import Env
from jaxshield.distributions import Distribution, Key, Scalar
from jaxshield.policy import Carry, Policy
from jaxshield.rollout import Transition


class RolloutBatch(NamedTuple):
    """One rollout with its targets. A minibatch takes whole sequences, to replay the carry.

    Attributes:
        trajectory: Leaves are `[time, num_envs, ...]`.
        advantages: Generalised advantage estimates.
        value_targets: λ-returns.
    """

    trajectory: Transition
    advantages: Float[Array, "time num_envs"]
    value_targets: Float[Array, "time num_envs"]


@struct.dataclass
class AlgorithmConfig:
    """The hyperparameters of every on-policy algorithm. A subclass adds `compute_loss`.

    A config is a pytree. The four fields that set shapes are static. The others are traced, so a
    sweep over them compiles once and can run under `vmap`.

    Attributes:
        total_steps: The budget of environment steps.
        num_envs: The number of parallel environments. Static.
        unroll_length: The steps that each environment takes for one update. Static.
        num_epochs: The passes over each rollout. Static.
        num_minibatches: The gradient steps in each pass. It must divide `num_envs`. Static.
        learning_rate: Adam's initial step size, which decays linearly to zero.
        discount: The discount factor.
        gae_lambda: The λ of generalised advantage estimation.
        max_grad_norm: The global norm to which gradients are clipped.
    """

    total_steps: int = 1_000_000
    num_envs: int = struct.field(pytree_node=False, default=128)
    unroll_length: int = struct.field(pytree_node=False, default=32)
    num_epochs: int = struct.field(pytree_node=False, default=2)
    num_minibatches: int = struct.field(pytree_node=False, default=8)
    learning_rate: float = 1e-3
    discount: float = 0.99
    gae_lambda: float = 0.9
    _: dataclasses.KW_ONLY
    max_grad_norm: float = 0.5

    def __post_init__(self) -> None:
        for name in ("num_envs", "unroll_length", "num_epochs", "num_minibatches"):
            if (value := getattr(self, name)) < 1:
                raise ValueError(f"{name} is {value}; expected a positive integer.")
        if self.num_envs % self.num_minibatches:
            raise ValueError(
                f"num_minibatches is {self.num_minibatches}; expected a divisor of num_envs, "
                f"which is {self.num_envs}."
            )

    @property
    def num_updates(self) -> int:
        """The number of rollouts in `total_steps`, and at least one."""
        count = self.total_steps // (self.num_envs * self.unroll_length)
        return count + (count == 0)

    def init_learner(self, key: Key, policy: Policy, env: Env) -> Policy:
        """Return the policy to optimise. Raise a ValueError if the algorithm cannot train it."""
        raise NotImplementedError

    def build_actor(self, learner: Policy, fraction_done: Scalar) -> Policy:
        """Return the behaviour policy, after `fraction_done` of the updates."""
        return learner

    def mask_gradient(self, gradient: PyTree, fraction_done: Scalar) -> PyTree:
        """Return the part of the gradient of `learner.params` that the optimiser applies."""
        return gradient

    def compute_loss(
        self, learner: Policy, carry: Carry, batch: RolloutBatch, fraction_done: Scalar
    ) -> tuple[Scalar, Distribution]:
        """Return the loss of a minibatch that starts from `carry`, and the action distributions."""
        raise NotImplementedError


class KLPenalty(struct.PyTreeNode):
    """A loss term: `weight` * KL(reference ‖ policy), averaged over the selected steps.

    Attributes:
        reference: The policy to stay close to. It observes the learner's episodes.
        weight: The coefficient, which is traced.
        mask_fn: A `jax.tree_util.Partial` from `[time, num_envs, *obs]` observations to flags of
            shape `[time, num_envs]`, or `[time, num_envs, agents]` for a team. None selects every
            step.
    """

    reference: Policy
    weight: float
    mask_fn: Callable[..., Any] | None = None


class Poison(struct.PyTreeNode):
    """A training-time attack. This base class changes nothing: override either method."""

    def wrap_actor(self, policy: Policy) -> Policy:
        """Return the policy that collects the rollout instead of `policy`."""
        return policy

    def edit_trajectory(
        self,
        key: Key,
        policy: Policy,
        carry: Carry,
        trajectory: Transition,
        last_value: Float[Array, " num_envs"],
        discount: float,
    ) -> Transition:
        """Rewrite a `[time, num_envs]` trajectory, which `policy` started with `carry`."""
        return trajectory


def compute_gae(
    trajectory: Transition,
    last_value: Float[Array, " num_envs"],
    discount: float,
    gae_lambda: float,
) -> Float[Array, "time num_envs"]:
    """Return generalised advantage estimates (Schulman et al., 2016).

    A truncated episode bootstraps from its final observation, and a terminated one does not.

    Args:
        trajectory: A `[time, num_envs]` rollout of a policy that has a critic.
        last_value: The value of the observation that follows the trajectory.
        discount: The discount factor.
        gae_lambda: The λ that trades bias for variance.
    """

    def step_backward(carry: tuple, step: Transition) -> tuple[tuple, Float[Array, " num_envs"]]:
        advantage, value = carry
        assert step.final_value is not None and step.output.value is not None
        value = jnp.where(step.terminated, 0.0, jnp.where(step.truncated, step.final_value, value))
        td_error = step.reward + discount * value - step.output.value
        advantage = td_error + discount * gae_lambda * jnp.where(step.done, 0.0, advantage)
        return (advantage, step.output.value), advantage

    initial = jnp.zeros_like(last_value), last_value
    return jax.lax.scan(step_backward, initial, trajectory, reverse=True)[1]


def vmap_steps(function: Callable[..., Any], num_axes: int = 2) -> Callable[..., Any]:
    """Vectorise `function` over time and environments and, if `num_axes` is 3, over agents."""
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(num_axes), function)
