"""A sparse variational Gaussian process, or SVGP (Hensman et al., 2015), over any tinygp kernel.

The posterior is whitened: u = L v with L = chol(K_zz), q(v) = N(mean, S) and prior N(0, I).
With A = L^-1 K_zx, f has mean A^T mean and covariance K_xx + A^T (S - I) A.
"""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag, solve_triangular
from jaxtyping import Array, Float, Int
from tinygp import kernels, transforms

from jaxshield.distributions import Scalar

Square = Float[Array, "points points"]
Cross = Float[Array, "points n"]

_dot = functools.partial(jnp.matmul, precision="highest")  # Accelerators round by default.
_CPU_BLOCK_SIZE = 30  # From 32 rows, LAPACK starts threads, which spin and take a core from XLA.


class SVGPPosterior(NamedTuple):
    """The inducing points, and the whitened variational distribution q(v) = N(mean, S).

    Attributes:
        factor: Its lower triangle F gives S = F F^T.
    """

    inducing_points: Float[Array, "points dims"]
    mean: Float[Array, " points"]
    factor: Float[Array, "points points"]


class _GramExpSquared(kernels.Kernel):
    """A scaled RBF kernel as one inner product, which `vmap` turns into a matrix product."""

    log_variance: Scalar

    def evaluate(self, X1: Float[Array, " dims"], X2: Float[Array, " dims"]) -> Scalar:
        left = jnp.hstack([X1, self.log_variance - 0.5 * jnp.sum(X1**2), 1.0])
        right = jnp.hstack([X2, 1.0, -0.5 * jnp.sum(X2**2)])
        exponent = _dot(left, right)
        rounding_error = jnp.maximum(exponent - self.log_variance, 0)
        return jnp.exp(exponent - jax.lax.stop_gradient(rounding_error))


class _AdditiveKernel(kernels.Sum):
    """A sum of RBF kernels with a fast cross-covariance.

    The fast form loses digits that a Cholesky factor needs, so K_zz does not use it.
    """

    def __call__(
        self, X1: Float[Array, "n dims"], X2: Float[Array, "m dims"] | None = None
    ) -> Array:
        if X2 is None or X2 is X1:
            return super().__call__(X1, X2)

        def is_rbf(node: object) -> bool:
            return isinstance(node, kernels.Product)

        def replace_rbf(node: Any) -> Any:
            return _GramExpSquared(jnp.log(node.kernel1.value)) if is_rbf(node) else node

        terms = jax.tree.map(replace_rbf, (self.kernel1, self.kernel2), is_leaf=is_rbf)
        center = jax.lax.stop_gradient(X1.mean(0))
        return kernels.Sum(*terms)(X1 - center, X2 - center)


def build_additive_kernel(
    variances: Float[Array, "2"], length_scales: Float[Array, " dims"]
) -> kernels.Kernel:
    """Return EDGE's kernel: an RBF on step embeddings plus an RBF on episode embeddings.

    Args:
        variances: The variance of each term.
        length_scales: One for each input dimension. The first half are the step embedding's.
    """
    chex.assert_shape(variances, (2,))
    chex.assert_rank(length_scales, 1)
    half = len(length_scales) // 2

    def build_term(variance: Scalar, axes: slice) -> kernels.Kernel:
        rbf = kernels.Constant(variance) * kernels.ExpSquared()
        scaled = transforms.Linear(1 / length_scales[axes], rbf)
        return transforms.Subspace(axes, scaled)  # type: ignore[arg-type]

    step_term = build_term(variances[0], slice(half))
    return _AdditiveKernel(step_term, build_term(variances[1], slice(half, None)))


def _project_cross(inverse: Square, excess: Square, cross: Cross) -> tuple[Cross, Cross]:
    """Return A and L^-T (S - I) A. A product with L^-T (S - I) L^-1 would lose twice the digits."""
    whitened = _dot(inverse, cross)
    return whitened, _dot(_dot(inverse.T, excess), whitened)


@jax.custom_jvp
def _compute_variance_correction(
    cholesky: Square, inverse: Square, excess: Square, cross: Cross
) -> Float[Array, " n"]:
    """Return diag(A^T (S - I) A). With its gradient it takes three large products, not six."""
    return (cross * _project_cross(inverse, excess, cross)[1]).sum(0)


@_compute_variance_correction.defjvp
def _variance_correction_jvp(primals: tuple, tangents: tuple) -> tuple:
    (cholesky, inverse, excess, cross), (_, d_inverse, d_excess, d_cross) = primals, tangents
    whitened, projected = _project_cross(inverse, excess, cross)
    d_inner = d_excess + 2 * _dot(excess, _dot(d_inverse, cholesky))
    tangent = 2 * projected * d_cross + whitened * _dot(d_inner, whitened)
    return (cross * projected).sum(0), tangent.sum(0)


def _factorize(matrix: Square) -> tuple[Square, Square]:
    """Return L = chol(matrix) and L^-1."""
    cholesky = jnp.linalg.cholesky(matrix)
    return cholesky, solve_triangular(cholesky, jnp.eye(len(matrix)), lower=True)


def _factorize_blocked(matrix: Square) -> tuple[Square, Square]:
    """`_factorize`, by eliminating [matrix | I] to [L^T | L^-1] one block of rows at a time."""
    size = len(matrix)
    padded = block_diag(matrix, jnp.eye(-size % _CPU_BLOCK_SIZE))
    padded_size = len(padded)

    def eliminate_block(remainder: Array, start: Int[Array, ""]) -> tuple[Array, Array]:
        rows = jax.lax.dynamic_slice_in_dim(remainder, start, _CPU_BLOCK_SIZE)
        pivot = jax.lax.dynamic_slice_in_dim(rows, start, _CPU_BLOCK_SIZE, 1)
        rows = _dot(_factorize(pivot)[1], rows)
        return remainder - _dot(rows[:, :padded_size].T, rows), rows

    augmented = jnp.hstack([padded, jnp.eye(padded_size)])
    starts = jnp.arange(0, padded_size, _CPU_BLOCK_SIZE)
    rows = jax.lax.scan(eliminate_block, augmented, starts)[1].reshape(augmented.shape)
    return jnp.tril(rows[:size, :size].T), rows[:size, padded_size : padded_size + size]


def compute_svgp_marginals(
    kernel: kernels.Kernel,
    posterior: SVGPPosterior,
    inputs: Float[Array, "n dims"],
    jitter: float = 1e-3,
) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """Return the posterior mean and variance of f at each of `inputs`.

    `jitter` is added to the diagonal of K_zz, relative to the kernel's variance.
    """
    points, factor = posterior.inducing_points, jnp.tril(posterior.factor)
    chex.assert_shape(inputs, (None, points.shape[1]))
    prior, cross, identity = kernel(points, points), kernel(points, inputs), jnp.eye(len(points))
    chex.assert_equal_shape([prior, factor])
    # With many more inputs than points, inverting once and multiplying beats a triangular solve.
    cpu_factorize = _factorize_blocked if len(points) > _CPU_BLOCK_SIZE else _factorize
    cholesky, inverse = jax.lax.platform_dependent(
        prior + jitter * prior[0, 0] * identity, cpu=cpu_factorize, default=_factorize
    )
    excess = _dot(factor, factor.T) - identity
    variance = kernel(inputs) + _compute_variance_correction(cholesky, inverse, excess, cross)
    return _dot(_dot(posterior.mean, inverse), cross), jnp.maximum(variance, 1e-8)


def compute_svgp_kl(posterior: SVGPPosterior) -> Scalar:
    """Return KL(q(v) || N(0, I)), the regulariser of the evidence lower bound."""
    factor = jnp.tril(posterior.factor)
    log_determinant = jnp.log(jnp.diag(factor) ** 2).sum()
    return 0.5 * ((factor**2).sum() + (posterior.mean**2).sum() - len(factor) - log_determinant)
