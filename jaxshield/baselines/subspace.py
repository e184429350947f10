"""Subspace sanitisation (Bharti et al., 2022): project observations onto the span of clean ones."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from envs_jax import Env, Space
from jaxshield.baselines import common
from jaxshield.baselines.interface import Defended, defence
from jaxshield.distributions import Key, Scalar, compute_divergence
from jaxshield.policy import Observation, Policy
from jaxshield.stages import stage

Basis = Float[Array, "directions features"]

_NUM_HELD_OUT_STATES = 256
_NUM_SCORED_STATES = 1024
_NUM_CANDIDATE_RANKS = 24


@dataclasses.dataclass(frozen=True)
class SubspaceConfig:
    """The settings of subspace sanitisation.

    Attributes:
        total_steps: The number of steps to collect in each environment.
        max_rank: The limit on the subspace's dimension.
        max_divergence: The subspace is the smallest for which the mean KL divergence of the actions
            on held-out clean states is at most this. If none is, it has the least divergence.
    """

    total_steps: int = 32_768
    max_rank: int = 1024
    max_divergence: float = 0.01


class ProjectionFilter(struct.PyTreeNode):
    """Projects each observation onto the span of `basis`, whose rows are orthonormal or zero."""

    basis: Basis
    initial_fill: Observation

    def project_observations(self, observations: Float[Array, "..."]) -> Float[Array, "..."]:
        """Project observations with any leading axes."""
        rows = observations.reshape(-1, self.initial_fill.size)
        return (rows @ self.basis.T @ self.basis).reshape(observations.shape)

    def filter_observation(self, previous: Observation, observation: Observation) -> Observation:
        projected = self.project_observations(jnp.float32(observation))
        return common.cast_observation(projected, previous.dtype)


def compute_basis(key: Key, rows: Float[Array, "states features"], max_rank: int) -> Basis:
    """Return the leading right singular vectors, with zeros for those of null singular values.

    With more than `max_rank` features, a randomised SVD (Halko et al., 2011) approximates them.
    """
    span = None
    if rows.shape[1] > max_rank:
        sketch = rows @ jax.random.normal(key, (rows.shape[1], max_rank))
        span = jnp.linalg.qr(rows.T @ jnp.linalg.qr(sketch)[0])[0]
        rows = rows @ span
    _, values, directions = jnp.linalg.svd(jnp.linalg.qr(rows, "r"), full_matrices=False)
    is_null = values <= values[0] * jnp.finfo(values.dtype).eps * np.sqrt(rows.shape[1])
    return jnp.where(is_null[:, None], 0, directions if span is None else directions @ span.T)


@stage(static_argnames=("space", "config"))
def fit_projection(
    key: Key,
    policy: Policy,
    sample: common.StateSample,
    space: Space,
    config: SubspaceConfig = SubspaceConfig(),
) -> ProjectionFilter:
    """Take the uncentred SVD of clean observations, and select its rank on the last ones.

    The basis is padded with zeros, so that its shape does not depend on the rank.
    """
    num_fitted = len(sample.observations) - min(_NUM_HELD_OUT_STATES, len(sample.observations) // 4)
    rows = jnp.float32(sample.observations[:num_fitted]).reshape(num_fitted, -1)
    basis = compute_basis(key, rows, config.max_rank)
    windows = sample.get_windows(sample.window_indices[:, -1].argsort()[num_fitted:])
    expected = common.compute_distributions(policy, windows)

    def truncate_basis(rank: Array) -> ProjectionFilter:
        return ProjectionFilter(
            basis * (jnp.arange(len(basis)) < rank)[:, None], sample.observations[0]
        )

    def measure_divergence(rank: Array) -> Scalar:
        projected = truncate_basis(rank).project_observations(windows)
        actual = common.compute_distributions(policy, projected)
        return jax.vmap(lambda p, q: compute_divergence(p, q, space))(expected, actual).mean()

    fractions = np.linspace(0, 1, _NUM_CANDIDATE_RANKS + 1)[1:] ** 2
    ranks = jnp.asarray(np.unique(np.ceil(len(basis) * fractions)))
    divergences = jax.lax.map(measure_divergence, ranks)
    return truncate_basis(ranks[jnp.maximum(divergences, config.max_divergence).argmin()])


@stage
def compare_residuals(
    projection: ProjectionFilter, clean: common.StateSample, operating: common.StateSample
) -> Scalar:
    """Return the excess fraction of `operating`'s observations that lie far from the subspace."""

    def measure_residuals(sample: common.StateSample) -> Float[Array, " states"]:
        observations = sample.get_windows(slice(_NUM_SCORED_STATES))[:, -1]
        residuals = observations - projection.project_observations(observations)
        return jnp.linalg.norm(residuals.reshape(len(residuals), -1), axis=1)

    return common.compute_excess_fraction(measure_residuals(operating), measure_residuals(clean))


@defence("clean", uses=["operating"], filters=True)
def defend_policy(
    key: Key,
    policy: Policy,
    clean: Env,
    operating: Env | None,
    config: SubspaceConfig = SubspaceConfig(),
) -> Defended:
    """Project every observation at run time. A trigger inside the subspace is not removed.

    The paper gives no verdict. Only the score uses `operating`: see `compare_residuals`.
    """
    rollout_key, fit_key, clean_key, operating_key = jax.random.split(key, 4)
    sample = common.collect_states(rollout_key, policy, clean, config.total_steps)[1]
    projection, score = fit_projection(fit_key, policy, sample, clean.spec.action, config), None
    if operating is not None:
        keys = clean_key, operating_key
        samples = common.collect_samples(keys, policy, (clean, operating), config.total_steps)
        score = float(compare_residuals(projection, *samples))
    return Defended(common.with_observation_filter(policy, projection), score=score)
