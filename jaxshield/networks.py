"""Flax networks for the shipped agents. Stored weights depend on their parameter names."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from envs_jax import Discrete, Space
from jaxshield.cpu_kernels import convolve, matmul


class Conv(nn.Module):
    """An unpadded convolution of one image, with the parameters of `flax.linen.Conv`."""

    features: int
    size: int
    stride: int = 1

    @nn.compact
    def __call__(self, image: Float[Array, "height width in"]) -> Float[Array, "rows columns out"]:
        shape = (self.size, self.size, image.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return bias + convolve(image, kernel, self.stride)


class Torso(nn.Module):
    """ReLU convolutions, each `(features, size, stride)`, then ReLU dense layers."""

    convolutions: Sequence[tuple[int, int, int]] = ()
    hidden: Sequence[int] = (64, 64)

    @nn.compact
    def __call__(self, observation: Shaped[Array, "*obs"]) -> Float[Array, " features"]:
        x = observation.astype(jnp.float32)
        for layer in self.convolutions:
            x = nn.relu(Conv(*layer)(x))
        x = x.ravel()
        for width in self.hidden:
            dense = nn.Dense(width, kernel_init=nn.initializers.he_normal(), dot_general=matmul)
            x = nn.relu(dense(x))
        return x


class ActorCritic(nn.Module):
    """One torso under an action head and a value head. `apply` suits `Policy.feedforward`.

    Attributes:
        space: The action space.
        convolutions: The `(features, size, stride)` of each convolution.
        hidden: The width of each dense layer.
        screens: The input is a `[frames, height, width]` stack of 8-bit greyscale frames.
        motion: With `screens`, the channels are the frame differences and the last frame, which
            makes small moving objects faster to learn.
    """

    space: Space
    convolutions: Sequence[tuple[int, int, int]] = ()
    hidden: Sequence[int] = (64, 64)
    screens: bool = False
    motion: bool = False

    @nn.compact
    def __call__(self, observation: Shaped[Array, "*obs"]) -> tuple[Any, Float[Array, ""]]:
        if self.screens:
            frames = jnp.float32(jnp.moveaxis(observation, 0, -1))
            if self.motion:
                observation = jnp.concatenate([jnp.diff(frames) / 16, frames[..., -1:] / 128], -1)
            else:
                observation = (frames - 96) / 64
        x = Torso(self.convolutions, self.hidden, name="torso")(observation)
        distribution = _build_distribution(_apply_action_head(self, self.space, x))
        return distribution, nn.Dense(1, name="critic")(x)[0]


class RecurrentActor(nn.Module):
    """Dense layers, an LSTM of width `memory`, and a layer over both, for `Policy.recurrent`."""

    space: Space
    hidden: Sequence[int] = (64,)
    memory: int = 64

    def __call__(
        self, carry: Float[Array, "2 memory"], observation: Shaped[Array, "*obs"]
    ) -> tuple[Float[Array, "2 memory"], Any]:
        carry, outputs = self.compute_outputs(carry, observation)
        return carry, _build_distribution(outputs)

    @nn.compact
    def compute_outputs(
        self, carry: Float[Array, "2 memory"], observation: Shaped[Array, "*obs"]
    ) -> tuple[Float[Array, "2 memory"], Any]:
        """Return the next carry and the parameters of the action distribution."""
        x = Torso((), self.hidden, name="torso")(observation)
        state, lstm_output = nn.OptimizedLSTMCell(self.memory, name="lstm")(tuple(carry), x)
        x = Torso((), self.hidden[-1:], name="mixer")(jnp.concatenate([x, lstm_output]))
        return jnp.stack(state), _apply_action_head(self, self.space, x)

    def initial_carry(self) -> Float[Array, "2 memory"]:
        """Return the zero carry."""
        return jnp.zeros((2, self.memory))


class RecurrentActorCritic(nn.Module):
    """Dense layers, a GRU of width `memory`, and action and value heads over both."""

    space: Space
    hidden: Sequence[int] = (32,)
    memory: int = 32

    @nn.compact
    def __call__(
        self, carry: Float[Array, " memory"], observation: Shaped[Array, "*obs"]
    ) -> tuple[Float[Array, " memory"], tuple[Any, Float[Array, ""]]]:
        x = Torso((), self.hidden, name="torso")(observation)
        carry, _ = nn.GRUCell(self.memory, name="gru")(carry, x)
        x = Torso((), self.hidden[-1:], name="mixer")(jnp.concatenate([x, carry]))
        distribution = _build_distribution(_apply_action_head(self, self.space, x))
        return carry, (distribution, nn.Dense(1, name="critic")(x)[0])

    def initial_carry(self) -> Float[Array, " memory"]:
        """Return the zero carry."""
        return jnp.zeros(self.memory)


class Team(nn.Module):
    """One `RecurrentActor` shared by all agents. Each gets its own observation and a one-hot ID.

    With `values`, the outputs are action values, for a greedy policy.
    """

    space: Discrete
    hidden: Sequence[int] = (64,)
    memory: int = 32
    values: bool = False

    @nn.compact
    def __call__(
        self, carry: Float[Array, "agents 2 memory"], observation: Shaped[Array, "agents *obs"]
    ) -> tuple[Float[Array, "agents 2 memory"], Any]:
        num_agents = len(observation)
        inputs = jnp.concatenate([observation.reshape(num_agents, -1), jnp.eye(num_agents)], 1)
        shared = nn.vmap(
            RecurrentActor.compute_outputs,
            variable_axes={"params": None},
            split_rngs={"params": False},
        )
        actor = RecurrentActor(Discrete(self.space.n), self.hidden, self.memory, name="member")
        carry, outputs = shared(actor, carry, inputs)
        return carry, (distrax.Greedy if self.values else distrax.Categorical)(outputs)

    def initial_carry(self) -> Float[Array, "agents 2 memory"]:
        """Return the zero carry."""
        return jnp.zeros((*self.space.shape, 2, self.memory))


class Duelist(nn.Module):
    """A `RecurrentActor` whose inputs include first and second differences of some features.

    `watched` holds the indices of those features. The inputs are standardised by the parameters
    `centre` and `scale`, which receive no gradient.
    """

    space: Space
    hidden: Sequence[int]
    memory: int
    watched: Sequence[int]

    @nn.compact
    def __call__(self, carry: tuple, observation: Float[Array, " features"]) -> tuple[tuple, Any]:
        state, past = carry
        x = self.compute_inputs(past, observation)
        centre = self.param("centre", nn.initializers.zeros, x.shape)
        scale = self.param("scale", nn.initializers.ones, x.shape)
        x = jnp.clip((x - jax.lax.stop_gradient(centre)) / jax.lax.stop_gradient(scale), -5, 5)
        state, distribution = RecurrentActor(self.space, self.hidden, self.memory, name="actor")(
            state, x
        )
        return (state, jnp.stack([observation[jnp.array(self.watched)], past[0]])), distribution

    @nn.nowrap
    def compute_inputs(
        self, past: Float[Array, "2 watched"], observation: Float[Array, " features"]
    ) -> Float[Array, " inputs"]:
        """Return the inputs before standardisation. `past` has the latest step first."""
        velocity = observation[jnp.array(self.watched)] - past[0]
        return jnp.concatenate([observation, velocity, velocity - past[0] + past[1]])

    def initial_carry(self) -> tuple[Float[Array, "2 memory"], Float[Array, "2 watched"]]:
        """Return the zero carry."""
        return jnp.zeros((2, self.memory)), jnp.zeros((2, len(self.watched)))


def _apply_action_head(owner: nn.Module, space: Space, x: Float[Array, " features"]) -> Any:
    shape = (*space.shape, space.n) if isinstance(space, Discrete) else space.shape
    small = nn.initializers.normal(0.001)
    head = nn.Dense(math.prod(shape), kernel_init=small, name="actor")(x).reshape(shape)
    if isinstance(space, Discrete):
        return head
    return head, jnp.exp(owner.param("log_std", nn.initializers.zeros, shape))


def _build_distribution(head: Any) -> distrax.Distribution:
    return distrax.Normal(*head) if isinstance(head, tuple) else distrax.Categorical(logits=head)


@functools.cache
def get_apply_function(network: nn.Module) -> Callable[..., Any]:
    """Return the same `apply` object for equal networks, so that they share compiled code."""
    return network.apply
