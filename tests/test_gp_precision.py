"""The sparse Gaussian process in float32, against a float64 oracle."""

import functools

import jax
import numpy as np
import pytest
import scipy.linalg
from scipy.spatial.distance import cdist

from jaxshield.explain import (
    SVGPPosterior,
    build_additive_kernel,
    compute_svgp_kl,
    compute_svgp_marginals,
)


def compute_exact_marginals(scales, lengths, posterior, x):
    def evaluate_kernel(a, b):
        halves = zip(scales, np.split(a / lengths, 2, 1), np.split(b / lengths, 2, 1), strict=True)
        return sum(scale * np.exp(-cdist(p, q, "sqeuclidean") / 2) for scale, p, q in halves)

    z, mean, factor = posterior
    root = np.linalg.cholesky(evaluate_kernel(z, z) + 1e-3 * scales.sum() * np.eye(len(z)))
    a = scipy.linalg.solve_triangular(root, evaluate_kernel(z, x), lower=True)
    return mean @ a, scales.sum() - (a**2).sum(0) + ((factor.T @ a) ** 2).sum(0)


@jax.jit
@functools.partial(jax.grad, argnums=(0, 1, 2, 3), has_aux=True)
def compute_gradients_and_marginals(scales, lengths, posterior, x):
    moments = compute_svgp_marginals(build_additive_kernel(scales, lengths), posterior, x)
    return sum(moments).sum() + compute_svgp_kl(posterior), moments


@pytest.mark.parametrize(
    ("distinct", "scale", "length", "offset"),
    [
        (1, 1, 1, 0),
        (30, 1, 1, 0),
        (600, 1, 1e3, 0),
        (600, 1, 0.1, 0),
        (600, 1e6, 3, 0),
        (600, 1e-4, 3, 0),
        (600, 1, 1, 1e3),
    ],
)
def test_the_gaussian_process_in_float32_matches_float64(distinct, scale, length, offset):
    rng, points = np.random.default_rng(0), 600
    z = offset + np.resize(rng.normal(size=(distinct, 8)), (points, 8))
    x = z[:64] + length * rng.normal(size=(64, 8)) * np.linspace(0, 1, 64)[:, None]
    factor = 0.3 * np.eye(points) + 0.01 * np.tril(rng.normal(size=(points, points)))
    posterior = SVGPPosterior(z, rng.normal(size=points), factor)
    inputs = scale * np.array([1.0, 0.5]), np.full(8, length), posterior, x
    inputs = jax.tree.map(np.float32, inputs)
    gradients, (mean, variance) = compute_gradients_and_marginals(*inputs)
    exact = compute_exact_marginals(*jax.tree.map(np.float64, inputs))
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(gradients))
    np.testing.assert_allclose(mean, exact[0], atol=0.01 * scale**0.5)
    np.testing.assert_allclose(variance, exact[1], atol=0.003 * scale)
