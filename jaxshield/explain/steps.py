"""SHINE's step-level explanation, EDGE (Guo et al., 2021): which steps decided an episode.

An encoder gives each step an embedding h_t and the episode an embedding e. A sparse variational
Gaussian process on (h_t, e) gives each step a value f_t, and a small network gives it a mixing
weight w_t. The outcome is predicted from sum_t w_t f_t, and each term is a step's contribution.
"""

from typing import Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from jaxshield.distributions import Key, Scalar
from jaxshield.explain.encoder import EpisodeEncoder, MixingWeights
from jaxshield.explain.gp import (
    SVGPPosterior,
    build_additive_kernel,
    compute_svgp_kl,
    compute_svgp_marginals,
)
from jaxshield.stages import stage


@struct.dataclass
class ExplainerConfig:
    """The Gaussian-process step explainer. The float fields are traced, and the others static.

    Attributes:
        likelihood: "win" is Bernoulli, for outcomes of 0 or 1. "return" is Gaussian.
        convolutions: The encoder's `(features, size, stride)` layers. None gives EDGE's to images
            of at least 31 by 31 pixels, and none to other observations.
        hidden_sizes: The widths of the encoder's dense layers.
        embedding_size: The size of the step embedding and of the episode embedding.
        num_inducing_points: The size of the SVGP approximation.
        num_epochs: The number of passes over the episodes.
        batch_size: The number of episodes in a minibatch.
        num_samples: The Monte Carlo samples of the Bernoulli likelihood.
        learning_rate: Adam's step size for the networks and the variational posterior.
        kernel_learning_rate: Adam's step size for the kernel and the inducing points.
        weight_decay: The L2 coefficient of the encoder.
        linearity_weight: The coefficient of the mixing weights' local-linearity penalty.
    """

    likelihood: Literal["win", "return"] = struct.field(pytree_node=False, default="return")
    convolutions: tuple[tuple[int, int, int], ...] | None = struct.field(
        pytree_node=False, default=None
    )
    hidden_sizes: tuple[int, ...] = struct.field(pytree_node=False, default=(64, 32))
    embedding_size: int = struct.field(pytree_node=False, default=8)
    num_inducing_points: int = struct.field(pytree_node=False, default=64)
    num_epochs: int = struct.field(pytree_node=False, default=30)
    batch_size: int = struct.field(pytree_node=False, default=20)
    num_samples: int = struct.field(pytree_node=False, default=8)
    learning_rate: float = 0.01
    kernel_learning_rate: float = 1e-4
    weight_decay: float = 1e-4
    linearity_weight: float = 0.01

    def __post_init__(self) -> None:
        if self.likelihood not in ("win", "return"):
            raise ValueError(f"likelihood is {self.likelihood!r}; expected 'win' or 'return'.")


class EpisodeOutcomes(NamedTuple):
    """The explainer's training data.

    Attributes:
        observations: The last `time` observations of each episode, padded at the front.
        lengths: The episodes' full lengths, which may exceed `time`.
        outcome: Each episode's return, or 1 for a win and 0 for a loss.
    """

    observations: Shaped[Array, "episodes time *obs"]
    lengths: Int[Array, " episodes"]
    outcome: Float[Array, " episodes"]

    @property
    def valid(self) -> Bool[Array, "episodes time"]:
        """Which steps are not padding."""
        num_steps = self.observations.shape[1]
        return jnp.arange(num_steps) >= num_steps - self.lengths[:, None]


class StepExplanation(NamedTuple):
    """The result of `explain_steps`.

    Attributes:
        importance: Each step's contribution to a low outcome. It is zero for padding.
        predicted: The predictive mean of each episode's outcome.
    """

    importance: Float[Array, "episodes time"]
    predicted: Float[Array, " episodes"]


class ExplainerState(NamedTuple):
    """The state between two steps. `params` has the keys "encoder", "kernel" and "head"."""

    key: Key
    params: PyTree
    optimizer_state: optax.OptState


class _Prediction(NamedTuple):
    embeddings: Float[Array, "episodes time dims"]
    weights: Float[Array, "episodes time"]
    mean: Float[Array, "episodes time"]
    variance: Float[Array, "episodes time"]
    kl: Scalar


def _count_updates(config: ExplainerConfig, num_episodes: int) -> int:
    return config.num_epochs * max(1, num_episodes // config.batch_size)


def _build_encoder(config: ExplainerConfig) -> EpisodeEncoder:
    return EpisodeEncoder(config.convolutions, config.hidden_sizes, config.embedding_size)


def _build_optimizer(config: ExplainerConfig, num_episodes: int) -> optax.GradientTransformation:
    num_updates = _count_updates(config, num_episodes)
    schedule = optax.piecewise_constant_schedule(
        1.0, {num_updates // 2: 0.1, 3 * num_updates // 4: 0.1}
    )
    step_sizes = {
        "encoder": optax.scale(-config.learning_rate),
        "kernel": optax.scale(-config.kernel_learning_rate),
        "head": optax.scale(-config.learning_rate),
    }
    is_encoder = {name: name == "encoder" for name in step_sizes}
    return optax.chain(
        optax.clip_by_global_norm(10.0),
        optax.add_decayed_weights(config.weight_decay, is_encoder),
        optax.scale_by_adam(),
        optax.scale_by_schedule(schedule),
        optax.partition(step_sizes, {name: name for name in step_sizes}),
    )


def init_explainer(key: Key, data: EpisodeOutcomes, config: ExplainerConfig) -> ExplainerState:
    """Initialise an explainer for episodes shaped like `data`."""
    chex.assert_equal_shape_prefix(data, 1)
    chex.assert_rank([data.lengths, data.outcome], 1)
    key, encoder_key, mixer_key, inducing_key = jax.random.split(key, 4)
    dims, num_points = 2 * config.embedding_size, config.num_inducing_points
    params = {
        "encoder": _build_encoder(config).init(encoder_key, data.observations[:1], data.valid[:1]),
        "kernel": {
            "log_scales": jnp.zeros(2),
            "log_lengths": jnp.full(dims, 0.5 * jnp.log(config.embedding_size / 4)),
            "inducing": jax.random.uniform(inducing_key, (num_points, dims), minval=-1.0),
        },
        "head": {
            "mixer": MixingWeights().init(mixer_key, jnp.zeros(dims)),
            "mean": jnp.zeros(num_points),
            "factor": jnp.eye(num_points),
            "constant": jnp.ones(()),
            "bias": jnp.zeros(()),
            "log_noise": jnp.zeros(()),
        },
    }
    return ExplainerState(key, params, _build_optimizer(config, len(data.outcome)).init(params))


def _compute_weights(head: PyTree, embeddings: Array, data: EpisodeOutcomes) -> Array:
    return data.valid * jnp.asarray(MixingWeights().apply(head["mixer"], embeddings))


def _predict_steps(params: PyTree, data: EpisodeOutcomes, config: ExplainerConfig) -> _Prediction:
    head, gp = params["head"], params["kernel"]
    encoder = _build_encoder(config)
    embeddings = jnp.asarray(encoder.apply(params["encoder"], data.observations, data.valid))
    kernel = build_additive_kernel(jnp.exp(gp["log_scales"]), jnp.exp(gp["log_lengths"]))
    posterior = SVGPPosterior(gp["inducing"], head["mean"], head["factor"])
    moments = compute_svgp_marginals(kernel, posterior, jax.lax.collapse(embeddings, 0, 2))
    mean, variance = (moment.reshape(data.valid.shape) for moment in moments)
    weights, kl = _compute_weights(head, embeddings, data), compute_svgp_kl(posterior)
    return _Prediction(embeddings, weights, head["constant"] + mean, variance, kl)


def _compute_loss(
    params: PyTree, key: Key, batch: EpisodeOutcomes, num_episodes: int, config: ExplainerConfig
) -> Scalar:
    """Return the negative ELBO per episode, plus the local-linearity penalty."""
    head, (sample_key, perturbation_key) = params["head"], jax.random.split(key)
    steps = _predict_steps(params, batch, config)
    mean = head["bias"] + (steps.weights * steps.mean).sum(-1)
    variance = (steps.weights**2 * steps.variance).sum(-1)
    if config.likelihood == "win":
        noise = jax.random.normal(sample_key, (config.num_samples, len(mean)))
        logits = mean + noise * jnp.sqrt(variance + 1e-12)
        nll = optax.sigmoid_binary_cross_entropy(logits, batch.outcome)
    else:
        squared_error = (batch.outcome - mean) ** 2 + variance
        nll = head["log_noise"] + 0.5 * squared_error * jnp.exp(-2 * head["log_noise"])
    # One perturbation per step: the sum over steps averages as the paper's ten repeats do.
    offsets = jax.random.uniform(
        perturbation_key, steps.embeddings.shape, minval=-0.01, maxval=0.01
    )
    perturbed = _compute_weights(head, steps.embeddings + offsets, batch)
    nonlinearity = jnp.abs(perturbed - steps.weights).sum(-1).mean()
    return nll.mean() + steps.kl / num_episodes + config.linearity_weight * nonlinearity


def step_explainer(
    state: ExplainerState, data: EpisodeOutcomes, config: ExplainerConfig
) -> tuple[ExplainerState, Scalar]:
    """Take one Adam step on a random minibatch of `data`, and return its loss."""
    key, batch_key, loss_key = jax.random.split(state.key, 3)
    count = len(data.outcome)
    if config.likelihood == "return":
        data = data._replace(outcome=jax.nn.standardize(data.outcome))
    indices = jax.random.choice(batch_key, count, (min(config.batch_size, count),), replace=False)
    # Each episode is one contiguous copy, which a gather would make element by element.
    batch = jax.lax.map(lambda index: jax.tree.map(lambda x: x[index], data), indices)
    loss, gradient = jax.value_and_grad(_compute_loss)(state.params, loss_key, batch, count, config)
    optimizer = _build_optimizer(config, count)
    updates, optimizer_state = optimizer.update(gradient, state.optimizer_state, state.params)
    return ExplainerState(key, optax.apply_updates(state.params, updates), optimizer_state), loss


@stage(resumable=True)
def explain_steps(
    key: Key, data: EpisodeOutcomes, config: ExplainerConfig = ExplainerConfig()
) -> StepExplanation:
    """Fit EDGE's Gaussian process to `data`, and return the importance of each step in it.

    Negating both w and f changes no prediction. So the importance is -w_t E[f_t], whose sign is
    identified, and not the paper's w_t.
    """
    state, _ = jax.lax.scan(
        lambda state, _: step_explainer(state, data, config),
        init_explainer(key, data, config),
        length=_count_updates(config, len(data.outcome)),
    )
    steps = _predict_steps(state.params, data, config)
    contributions = steps.weights * steps.mean
    total = state.params["head"]["bias"] + contributions.sum(-1)
    if config.likelihood == "win":
        return StepExplanation(-contributions, jax.nn.sigmoid(total))
    return StepExplanation(-contributions, data.outcome.mean() + data.outcome.std() * total)
