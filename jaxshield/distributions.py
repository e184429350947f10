"""Action distributions as plain arrays, which pass through `vmap` and `scan`.

Each method treats its distribution as one decision, summing over a team's agents or an action's
dimensions. Use `vmap` for batches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from envs_jax import Box, Space

Key = Shaped[Array, "..."]
Scalar = Float[Array, ""]

_MIN_LOGIT = -1e9  # Replaces log 0, to keep gradients finite.
_MIN_STD = 1e-3  # Gives deterministic policies a density.
_GREEDY_TYPES = distrax.Greedy, distrax.EpsilonGreedy


class Categorical(NamedTuple):
    """A discrete choice. The logits are normalised."""

    logits: Float[Array, "... actions"]

    def sample(self, key: Key) -> Int[Array, "..."]:
        return jax.random.categorical(key, self.logits)

    def mode(self) -> Int[Array, "..."]:
        return self.logits.argmax(-1)

    def log_prob(self, action: Int[Array, "..."]) -> Scalar:
        return jnp.sum(self.logits * jax.nn.one_hot(action, self.logits.shape[-1]))

    def entropy(self) -> Scalar:
        return -jnp.sum(jnp.exp(self.logits) * self.logits)

    def kl(self, other: Categorical) -> Scalar:
        return jnp.sum(jnp.exp(self.logits) * (self.logits - other.logits))

    def compute_action_loss(self, action: Int[Array, "..."]) -> Scalar:
        """Return the cross-entropy with `action` as the target."""
        return -self.log_prob(action)


class Gaussian(NamedTuple):
    """Independent normal actions, before any squashing or clipping."""

    mean: Float[Array, "..."]
    std: Float[Array, "..."]

    def sample(self, key: Key) -> Float[Array, "..."]:
        return distrax.Normal(*self).sample(seed=key)

    def mode(self) -> Float[Array, "..."]:
        return self.mean

    def log_prob(self, action: Float[Array, "..."]) -> Scalar:
        return distrax.Normal(*self).log_prob(action).sum()

    def entropy(self) -> Scalar:
        return distrax.Normal(*self).entropy().sum()

    def kl(self, other: Gaussian) -> Scalar:
        return distrax.Normal(*self).kl_divergence(distrax.Normal(*other)).sum()

    def compute_action_loss(self, action: Float[Array, "..."]) -> Scalar:
        """Return the squared distance from the mean to `action`."""
        return jnp.sum((self.mean - action) ** 2)


Distribution = Categorical | Gaussian


class Squashed(distrax.Transformed):
    """A normal action that passes through `squash`, an increasing function such as tanh."""

    def __init__(self, distribution: distrax.Normal, squash: Callable[..., Array]) -> None:
        super().__init__(distribution, distrax.Lambda(squash, is_constant_jacobian=False))

    def mode(self) -> Float[Array, "..."]:
        """Return the action that a greedy policy takes."""
        return self.bijector.forward(self.distribution.mode())


class MaskDependentCategorical(distrax.Categorical):
    """The output of a network that reads the action mask itself, as an ONNX graph can.

    `logits` are those for a mask of ones. `apply_mask(legal)` returns the distribution for another
    mask, in which an illegal action need not have probability zero.
    """

    def __init__(self, logits: Float[Array, "... actions"], apply_mask: Callable[..., Any]) -> None:
        super().__init__(logits=logits)
        self.apply_mask = apply_mask


def compute_kl(p: Distribution, q: Distribution) -> Scalar:
    """KL(p || q), for two distributions of one family."""
    return p.kl(q)  # type: ignore[arg-type]


def rank_actions(
    logits: Float[Array, "... actions"], legal: Bool[Array, "... actions"]
) -> Float[Array, "... actions"]:
    """Rank the legal actions, from 0 for the worst to 1. A tie counts as half."""
    wins = (1 + jnp.sign(logits[..., None] - logits[..., None, :])) / 2
    others = jnp.maximum(legal.sum(-1, keepdims=True) - 1, 1)
    return (wins.sum(-1, where=legal[..., None, :]) - 0.5) / others


def compute_divergence(own: Distribution, other: Distribution, space: Space) -> Scalar:
    """Return KL(own || other), with a minimum standard deviation for continuous actions."""
    if isinstance(space, Box):  # A near-deterministic policy would make any shift huge.
        low, high = space.finite_bounds()
        std = jnp.maximum(own[1], np.minimum((high - low) / 8, 0.25))  # type: ignore[misc]
        own, other = Gaussian(own[0], std), Gaussian(other[0], std)
    return jnp.maximum(compute_kl(own, other), 0)


def get_action_values(output: Any) -> Float[Array, "... actions"]:
    """Return the preferences of a `distrax.Greedy` or `EpsilonGreedy`, and otherwise the logits."""
    if isinstance(output, distrax.Independent):
        return get_action_values(output.distribution)
    return jnp.float32(output.preferences if isinstance(output, _GREEDY_TYPES) else output.logits)


def from_distrax(
    output: object, legal: Bool[Array, "... actions"] | None = None, greedy: bool = False
) -> Distribution:
    """Convert a policy's output, keeping only the `legal` actions.

    Only the order of a `greedy` policy's logits matters, so its action values can serve as logits.
    """
    if isinstance(output, MaskDependentCategorical) and legal is not None:
        return from_distrax(output.apply_mask(legal))
    if isinstance(output, _GREEDY_TYPES) and greedy:
        output = distrax.Categorical(logits=get_action_values(output))
    elif isinstance(output, _GREEDY_TYPES) and legal is not None:
        best = distrax.Greedy(jnp.where(legal, output.preferences, -jnp.inf)).probs
        epsilon = getattr(output, "epsilon", 0.0)
        uniform = legal / jnp.maximum(legal.sum(-1, keepdims=True), 1)
        output = distrax.Categorical(probs=(1 - epsilon) * best + epsilon * uniform)
    if isinstance(output, Categorical | distrax.Categorical):
        logits = jnp.maximum(jnp.float32(output.logits), _MIN_LOGIT)
        if (
            getattr(output, "_probs", None) is not None
        ):  # distrax's own log has a NaN gradient at 0.
            logits = jnp.log(jnp.maximum(output.probs, 1e-30))  # type: ignore[union-attr]
        if legal is not None:
            logits = jax.nn.log_softmax(jnp.where(legal, logits, 2 * _MIN_LOGIT))
        return Categorical(logits)
    if isinstance(output, Gaussian):
        return output
    if isinstance(output, distrax.Normal | distrax.MultivariateNormalDiag | distrax.Deterministic):
        mean = jnp.float32(output.mean())
        return Gaussian(mean, jnp.maximum(jnp.broadcast_to(output.stddev(), mean.shape), _MIN_STD))
    if isinstance(output, distrax.Independent) or is_squashed(output):
        return from_distrax(output.distribution, legal, greedy)  # type: ignore[attr-defined]
    raise ValueError(
        f"The policy returned {type(output).__name__}. It must return a distrax Categorical, "
        "Normal, MultivariateNormalDiag or Deterministic, such as distrax.Categorical(logits=...)."
    )


def is_squashed(output: object) -> bool:
    """Return whether samples pass through a bijector, such as tanh."""
    return type(output) in (distrax.Transformed, Squashed)


def squash_sample(output: object, sample: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
    """Pass a sample of `from_distrax(output)` through the bijectors that the conversion skipped."""
    if isinstance(output, distrax.Independent):
        return squash_sample(output.distribution, sample)
    if is_squashed(output):
        return output.bijector.forward(squash_sample(output.distribution, sample))  # type: ignore[attr-defined]
    return sample
