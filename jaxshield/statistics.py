"""Running moments, and one-sided tests on paired differences."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.scipy.special import ndtr
from jaxtyping import Array, ArrayLike, Float, Int


class Moments(NamedTuple):
    """Sufficient statistics of a sample.

    Attributes:
        size: The number of values.
        num_nonzero: The number of values other than zero.
        mean: Their mean, or zero if `size` is zero.
        squared_deviation: The sum of their squared deviations from `mean`.
    """

    size: Int[Array, "..."]
    num_nonzero: Int[Array, "..."]
    mean: Float[Array, "..."]
    squared_deviation: Float[Array, "..."]


class PairedTest(NamedTuple):
    """A mean paired difference, its standard error, and the p-value against a mean of 0 or less."""

    mean: Float[Array, "..."]
    standard_error: Float[Array, "..."]
    p_value: Float[Array, "..."]


def compute_moments(values: Float[ArrayLike, "*batch samples"]) -> Moments:
    """Summarise the last axis. NaN marks a sample that was not drawn."""
    drawn = ~jnp.isnan(values)
    size, values = drawn.sum(-1), jnp.where(drawn, values, 0.0)
    mean = values.sum(-1) / jnp.maximum(size, 1)
    squared_deviation = jnp.sum((values - mean[..., None]) ** 2, -1, where=drawn)
    return Moments(size, (values != 0).sum(-1), mean, squared_deviation)


def merge_moments(first: Moments, second: Moments) -> Moments:
    """Return the moments of the union of two samples (Chan et al., 1979)."""
    size, delta = first.size + second.size, second.mean - first.mean
    weight = second.size / jnp.maximum(size, 1)
    return Moments(
        size,
        first.num_nonzero + second.num_nonzero,
        first.mean + weight * delta,
        first.squared_deviation + second.squared_deviation + first.size * weight * delta**2,
    )


def run_sign_flip_test(differences: Moments) -> PairedTest:
    """Apply the one-sided sign-flip permutation test, in its normal approximation.

    The statistic is sum(d) / sqrt(sum(d^2)). Student's test has too many false positives in the far
    tail on small discrete samples, such as wins and losses. With m nonzero differences, the p-value
    is at least 2^-m, as that of the exact test is.
    """
    size, num_nonzero, mean, squared_deviation = differences
    standard_error = jnp.sqrt(squared_deviation / jnp.maximum(size * (size - 1), 1))
    z = size * mean / jnp.sqrt(squared_deviation + size * mean**2 + 1e-30)
    return PairedTest(mean, standard_error, jnp.maximum(ndtr(-z), 0.5**num_nonzero))


def compare_paired(
    treatment: Float[ArrayLike, " samples"], control: Float[ArrayLike, " samples"]
) -> PairedTest:
    """Apply Student's one-sided test on the host, to samples that share their seeds."""
    differences = np.asarray(treatment, np.float64) - np.asarray(control, np.float64)
    size, mean = differences.size, differences.mean()
    standard_error = differences.std(ddof=size > 1) / np.sqrt(size)
    t = mean / max(standard_error, 1e-6 * abs(mean) + 1e-30)
    p_value: Any = scipy.special.stdtr(size - 1, -t) if size > 1 else 1.0
    return PairedTest(mean, standard_error, p_value)
