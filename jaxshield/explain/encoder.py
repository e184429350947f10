"""The networks of the step explainer: a deep kernel's encoder, and the mixing weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from jaxshield import devices
from jaxshield.cpu_kernels import matmul
from jaxshield.networks import Torso

_IMAGE_CONVOLUTIONS = ((32, 3, 2),) * 3 + ((16, 3, 2),)  # EDGE's image encoder.
_MIN_IMAGE_SIZE = 31  # The receptive field of those convolutions.
_ACTIVATION_BYTES_PER_PIXEL = 16


class _GRU(nn.Module):
    """A GRU with one matrix product per step. Flax's six cost more than so small a cell does."""

    width: int

    @nn.compact
    def __call__(self, x: Float[Array, "episodes time in"]) -> Float[Array, "episodes time width"]:
        shape = self.width, 3 * self.width
        kernel = self.param("kernel", nn.initializers.orthogonal(3**0.5), shape)
        bias = self.param("bias", nn.initializers.zeros, shape[1:])

        def step(state: Array, inputs: Array) -> tuple[Array, Array]:
            external, recurrent = (jnp.split(y, 3, -1) for y in (inputs, state @ kernel + bias))
            reset, update = (nn.sigmoid(external[i] + recurrent[i]) for i in range(2))
            state = update * state + (1 - update) * jnp.tanh(external[2] + reset * recurrent[2])
            return state, state

        inputs = nn.Dense(shape[1], name="inputs")(x).swapaxes(0, 1)
        return jax.lax.scan(step, jnp.zeros((len(x), self.width)), inputs)[1].swapaxes(0, 1)


class EpisodeEncoder(nn.Module):
    """Maps each step to the concatenation of its own embedding and its episode's embedding."""

    convolutions: tuple[tuple[int, int, int], ...] | None
    hidden_sizes: tuple[int, ...]
    embedding_size: int

    @nn.compact
    def __call__(
        self, observations: Shaped[Array, "episodes time *obs"], valid: Bool[Array, "episodes time"]
    ) -> Float[Array, "episodes time dims"]:
        shape, convolutions = observations.shape[2:], self.convolutions
        if convolutions is None:
            is_image = len(shape) == 3 and min(shape[:2]) >= _MIN_IMAGE_SIZE
            convolutions = _IMAGE_CONVOLUTIONS if is_image else ()
        frames = observations.reshape(-1, *shape)
        scale = jnp.maximum(jnp.float32(jnp.abs(frames).max()), 1.0)
        torso = Torso(convolutions, self.hidden_sizes, name="torso")
        if self.is_initializing():
            torso(frames[0])
        network, params = torso.unbind()

        def encode_frame(frame: Shaped[Array, "*obs"]) -> Float[Array, " features"]:
            return jnp.asarray(network.apply(params, frame / scale))

        if convolutions:  # Recomputing activations for the gradient is faster than storing them.
            rematerialized = jax.checkpoint(encode_frame, prevent_cse=False)
            item_bytes = _ACTIVATION_BYTES_PER_PIXEL * frames[0].size
            features = devices.map_batched(rematerialized, frames, item_bytes)
        else:
            features = jax.vmap(encode_frame)(frames)
        features = features.reshape(*valid.shape, -1) * valid[..., None]
        steps = _GRU(self.embedding_size, name="gru")(features)
        episode = nn.Dense(self.embedding_size)(steps[:, -1:])
        return jnp.concatenate([steps, jnp.broadcast_to(episode, steps.shape)], -1)


class MixingWeights(nn.Module):
    """Maps a step's embeddings to its weight. Two classes need only the difference of theirs."""

    @nn.compact
    def __call__(self, embeddings: Float[Array, "*batch dims"]) -> Float[Array, "*batch"]:
        hidden = nn.leaky_relu(nn.Dense(16)(embeddings))
        return nn.Dense(1, kernel_init=nn.initializers.normal(0.01))(hidden)[..., 0]


class StepEncoder(nn.Module):
    """Maps one flat observation to its embedding, by dense ReLU layers."""

    hidden_sizes: tuple[int, ...]
    embedding_size: int

    @nn.compact
    def __call__(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch dims"]:
        first, *others = *self.hidden_sizes, self.embedding_size
        small = nn.initializers.variance_scaling(0.1, "fan_in", "normal")
        x = nn.Dense(first, kernel_init=small, dot_general=matmul, name="input")(x)
        for width in others:
            x = nn.Dense(width, kernel_init=nn.initializers.he_normal())(nn.relu(x))
        return x
