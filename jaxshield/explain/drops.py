"""The causal step explainer: how far each observation's arrival lowers the predicted return.

EDGE reads a whole episode, so it credits the last steps, which reveal the outcome. Here the
discounted return from step t is predicted by an additive Gaussian process on the past alone:

    return_t = f_past(e_t) + f_step(h_t) + noise

where e_t embeds the previous observation and h_t the current one. Each term is a sparse variational
GP with a deep RBF kernel. `f_past` is fitted first, and takes all that the previous observation
foretells. `f_step` is fitted to the remaining temporal-difference errors, so it holds only the
effect of what was unforeseen, such as a trigger. A step's importance is -f_step(h_t).
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Bool, Float, PyTree, Shaped
from tinygp import kernels

from jaxshield import devices
from jaxshield.distributions import Key, Scalar
from jaxshield.explain.encoder import StepEncoder
from jaxshield.explain.gp import SVGPPosterior, compute_svgp_kl, compute_svgp_marginals
from jaxshield.rollout import Transition
from jaxshield.stages import stage

Steps = Float[Array, "time num_envs"]

_ADAM = optax.scale_by_adam()


@struct.dataclass
class DropConfig:
    """The causal step explainer. The float fields are traced, and the others static.

    Attributes:
        fit_step_term: False ranks steps by the raw drop between consecutive predictions of
            `f_past`, in which its approximation error outweighs a trigger.
        hidden_sizes: The widths of each encoder's dense layers.
        embedding_size: The size of each term's embedding.
        num_inducing_points: The size of each term's SVGP approximation.
        num_updates: The Adam steps for each term.
        batch_size: The environment steps in a minibatch.
        discount: The discount factor of the predicted return.
        learning_rate: Adam's initial step size, which decays linearly to zero.
        past_weight_decay: The L2 coefficient of the first layer of `f_past`'s encoder.
        step_weight_decay: The same for `f_step`. A large value leaves only recurring effects.
    """

    fit_step_term: bool = struct.field(pytree_node=False, default=True)
    hidden_sizes: tuple[int, ...] = struct.field(pytree_node=False, default=(32, 32))
    embedding_size: int = struct.field(pytree_node=False, default=4)
    num_inducing_points: int = struct.field(pytree_node=False, default=16)
    num_updates: int = struct.field(pytree_node=False, default=1000)
    batch_size: int = struct.field(pytree_node=False, default=256)
    discount: float = 0.97
    learning_rate: float = 3e-3
    past_weight_decay: float = 1e-4
    step_weight_decay: float = 1.0


class ReturnDrops(NamedTuple):
    """The result of `explain_return_drops`.

    Attributes:
        importance: How far each observation lowers the predicted return, in units of reward. It is
            minus infinity at an episode's first step and at invalid steps.
        predicted: The return that is predicted for the steps after each one.
    """

    importance: Steps
    predicted: Steps


def init_term(key: Key, observation: Float[Array, " features"], config: DropConfig) -> PyTree:
    """Return the initial "encoder" and "posterior" of one term."""
    encoder_key, inducing_key, mean_key = jax.random.split(key, 3)
    count, encoder = config.num_inducing_points, _build_encoder(config)
    points = jax.random.normal(inducing_key, (count, config.embedding_size))
    posterior = SVGPPosterior(points, jax.random.normal(mean_key, (count,)), 0.1 * jnp.eye(count))
    return {"encoder": encoder.init(encoder_key, observation), "posterior": posterior}


def _build_encoder(config: DropConfig) -> StepEncoder:
    return StepEncoder(config.hidden_sizes, config.embedding_size)


@stage(resumable=True)
def fit_term(
    key: Key,
    observations: Shaped[Array, "time num_envs *obs"],
    targets: Steps,
    valid: Bool[Array, "time num_envs"],
    weight_decay: Scalar,
    config: DropConfig,
) -> Steps:
    """Regress `targets` on `observations` by the ELBO, and return the posterior mean."""
    rows, targets = observations.reshape(valid.size, -1), targets.ravel()
    sample = jnp.float32(rows[:: max(1, len(rows) // 1021)])
    center, scale = sample.mean(0), jnp.maximum(jnp.ptp(sample) / 2, 1e-6)
    is_valid, count = valid.ravel(), jnp.maximum(valid.sum(), 1)
    target_mean = jnp.sum(targets, where=is_valid) / count
    target_std = jnp.sqrt(jnp.sum((targets - target_mean) ** 2, where=is_valid) / count) + 1e-8
    valid_indices = jnp.flatnonzero(is_valid, size=len(rows))
    kernel = kernels.ExpSquared(jnp.sqrt(jnp.float32(config.embedding_size)))

    def embed_rows(params: PyTree, rows: Array) -> Array:
        return jnp.asarray(_build_encoder(config).apply(params["encoder"], (rows - center) / scale))

    def compute_loss(params: PyTree, indices: Array) -> Scalar:
        """Return twice the negative ELBO per step under unit noise, plus the weight decay."""
        embeddings = embed_rows(params, rows[indices])
        mean, variance = compute_svgp_marginals(kernel, params["posterior"], embeddings)
        errors = (targets[indices] - target_mean) / target_std - mean
        decay = weight_decay * jnp.sum(params["encoder"]["params"]["input"]["kernel"] ** 2)
        kl = compute_svgp_kl(params["posterior"])
        return jnp.mean(errors**2 + variance) + 2 * kl / count + decay

    def update_params(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
        (params, adam_state), (indices, step_size) = carry, inputs
        direction, adam_state = _ADAM.update(jax.grad(compute_loss)(params, indices), adam_state)
        return (optax.tree.add_scale(params, -step_size, direction), adam_state), None

    init_key, batch_key = jax.random.split(key)
    params = init_term(init_key, center, config)
    draws = jax.random.randint(batch_key, (config.num_updates, config.batch_size), 0, count)
    step_sizes = jnp.linspace(config.learning_rate, 0, config.num_updates, endpoint=False)
    initial, schedule = (params, _ADAM.init(params)), (valid_indices[draws], step_sizes)
    params = jax.lax.scan(update_params, initial, schedule)[0][0]
    embeddings = devices.map_batched(lambda row: embed_rows(params, row), rows, 4 * len(center))
    mean = compute_svgp_marginals(kernel, params["posterior"], embeddings)[0]
    return (target_mean + target_std * mean).reshape(valid.shape)


@stage
def _compute_future_returns(
    rewards: Steps, done: Bool[Array, "time num_envs"], discount: Scalar
) -> Steps:
    """Return the discounted return from the next step on. The mean reward pads the trajectory."""

    def step_backward(later: Array, step: tuple) -> tuple[Array, Array]:
        later = jnp.where(step[1], 0.0, later)
        return step[0] + discount * later, later

    tail = rewards.mean() / (1 - discount * (1 - done.mean()) + 1e-6)
    return jax.lax.scan(
        step_backward, jnp.full_like(rewards[0], tail), (rewards, done), reverse=True
    )[1]


def explain_return_drops(
    key: Key,
    trajectory: Transition,
    config: DropConfig = DropConfig(),
    valid: Bool[Array, "time num_envs"] | None = None,
) -> ReturnDrops:
    """Fit the additive GP to a `[time, num_envs]` trajectory, and rank its steps.

    Args:
        key: Initialises the terms and draws their minibatches.
        trajectory: A rollout whose first row starts episodes. Only its observations, rewards and
            episode boundaries are read.
        config: The model and its optimiser.
        valid: The steps to fit and rank, if not all.
    """
    chex.assert_rank(trajectory.reward, 2)
    observations, rewards, done = trajectory.observation, trajectory.reward, trajectory.done
    valid = jnp.ones_like(done) if valid is None else valid
    past_key, step_key = jax.random.split(key)
    returns = _compute_future_returns(rewards, done, config.discount)
    predicted = fit_term(
        past_key, observations, returns, valid & ~done, config.past_weight_decay, config
    )
    predicted = jnp.where(done, 0.0, predicted)
    drops = jnp.roll(predicted, 1, 0) - rewards - config.discount * predicted
    valid &= ~trajectory.first
    if config.fit_step_term:
        drops = fit_term(step_key, observations, drops, valid, config.step_weight_decay, config)
    return ReturnDrops(jnp.where(valid, drops, -jnp.inf), predicted)
