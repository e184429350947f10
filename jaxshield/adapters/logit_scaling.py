"""Scaling a greedy policy's action values to logits whose probabilities are informative."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxshield.distributions import Categorical, MaskDependentCategorical, Scalar, from_distrax
from jaxshield.policy import ActionMask, Policy, has_choice
from jaxshield.rollout import Transition
from jaxshield.stages import stage

_TARGET_MARGIN = 2.0  # The median difference between the two largest logits after scaling.


def needs_logit_scaling(policy: Policy, trajectory: Transition) -> bool:
    """Return whether `policy` is greedy over discrete actions, so tiny margins decide."""
    return policy.greedy and isinstance(trajectory.output.distribution, Categorical)


def estimate_inverse_temperature(policy: Policy, trajectory: Transition) -> Scalar | float:
    """Return the factor, at least 1, that gives the logits in `trajectory` a margin of 2."""
    if not needs_logit_scaling(policy, trajectory):
        return 1.0
    return _fit_inverse_temperature(trajectory.output.distribution[0], trajectory.legal)


@stage
def _fit_inverse_temperature(logits: Float[Array, "... actions"], legal: ActionMask) -> Scalar:
    logits = jnp.sort(logits, -1)
    margins = logits[..., -1] - logits[..., -2:][..., 0]
    if legal is not None:
        margins = jnp.where(has_choice(legal) | ~has_choice(legal).any(), margins, jnp.nan)
    return jnp.fmax(1.0, _TARGET_MARGIN / (jnp.nanmedian(margins) + 1e-6))


def _scale_distribution(distribution: Any, scale: Scalar) -> Any:
    logits = from_distrax(distribution, greedy=True)[0]
    logits = jax.nn.log_softmax(jax.lax.stop_gradient(scale) * logits)
    if isinstance(distribution, MaskDependentCategorical):
        apply_mask = jax.tree_util.Partial(_scale_masked, distribution.apply_mask, scale)
        return MaskDependentCategorical(logits, apply_mask)
    return Categorical(logits)


def _scale_masked(apply_mask: Any, scale: Scalar, legal: ActionMask) -> Any:
    return _scale_distribution(apply_mask(legal), scale)


def scale_logits(policy: Policy, trajectory: Transition) -> Policy:
    """Return a policy with the same actions and scaled logits, or `policy` if it needs none."""
    if not needs_logit_scaling(policy, trajectory):
        return policy
    return policy.rewritten(_scale_distribution, estimate_inverse_temperature(policy, trajectory))
