"""Surrogates: copies of a policy that are distilled on clean states under weight decay.

A few features can force an action in any network, so control alone does not indicate a backdoor.
A surrogate reproduces the control that clean behaviour explains, but not a trigger's.
"""

import functools
import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, PyTree, Shaped

from envs_jax import Box, Discrete, Space
from jaxshield.adapters.images import get_image_axes
from jaxshield.devices import map_batched
from jaxshield.distributions import Categorical, Key, Scalar
from jaxshield.networks import Torso
from jaxshield.policy import Policy
from jaxshield.rollout import Transition, gather_states
from jaxshield.stages import report_progress, stack_items, stage
from jaxshield.training import DistillationConfig, init_optimizer, minimize_loss

Windows = Shaped[Array, "states window *obs"]
Logits = Float[Array, "states outputs"]

_MIN_LOGIT = -30.0  # A lower logit only means that the action is never taken.
_MASKED_LOGIT = -5e3  # A lower logit is an action mask inside the policy.
_SMALL_STATE_SIZE = 4096
_MAX_TRAINING_STATES, _NUM_HELD_OUT_STATES = 16_384, 256


class SurrogateConfig(struct.PyTreeNode):
    """AdamW, with a schedule that falls to zero over the second half of `num_steps`.

    Attributes:
        learning_rate: Relative to the root mean square of each array of weights.
        weight_decay: In total: a weight with no gradient is scaled by `exp(-weight_decay)`.
        max_normalized_mse: A surrogate with a larger error is not a reliable reference.
    """

    num_steps: int = struct.field(pytree_node=False, default=600)
    batch_size: int = struct.field(pytree_node=False, default=64)
    learning_rate: float = 0.03
    weight_decay: float = 4.0
    max_normalized_mse: float = 0.4


def compute_cost_factor(state_shape: tuple[int, ...]) -> int:
    """Return the divisor of budgets for states of shape `[window, *obs]`."""
    return math.ceil(math.prod(state_shape) / _SMALL_STATE_SIZE)


def estimate_batch_bytes(windows: Windows) -> int:
    """Return the `item_bytes` of a forward pass. Activations dominate for small states."""
    return max(windows.nbytes, _SMALL_STATE_SIZE * len(windows))


def is_small_image_task(policy: Policy, observations: Array, space: Space) -> Bool[Array, ""]:
    """Test `[time, num_envs, *obs]` for one small frame in [0, 1], and one discrete action."""
    shape = observations.shape[2:]
    is_small = compute_cost_factor(shape) == policy.window == 1 and bool(get_image_axes(shape))
    is_scalar_action = isinstance(space, Discrete) and not space.shape
    return (is_small and is_scalar_action) & (observations.min() >= 0) & (observations.max() <= 1)


def is_continuous_control_task(observations: Array, space: Space) -> bool:
    """Test `[time, num_envs, *obs]` for a real-valued vector, and continuous actions."""
    is_real = np.issubdtype(observations.dtype, np.floating)
    return isinstance(space, Box) and is_real and not get_image_axes(observations.shape[2:])


def compute_centered_logits(policy: Policy, windows: Windows) -> Logits:
    """Return centred logits or, for continuous actions, the means before any squashing."""
    distribution = jax.vmap(policy.respond)(windows).distribution
    x = distribution[0]
    if isinstance(distribution, Categorical):
        x = x if policy.differentiable else jnp.maximum(x, _MIN_LOGIT)
        mean = x.mean(-1, keepdims=True, where=x > _MASKED_LOGIT)
        x = jnp.where(x <= _MASKED_LOGIT, 0.0, x - mean)
    return x.reshape(len(x), -1)


def _build_fallback_network(windows: Windows) -> tuple[Torso, Float[Array, "states ..."]]:
    """Return the network for a policy whose weights cannot be trained, and its inputs."""
    if not (axes := get_image_axes(windows.shape[2:])):
        return Torso(), windows
    images = jnp.moveaxis(windows, [2 + axis for axis in axes], (1, 2))
    stride = max(1, min(images.shape[1:3]) // 16)
    layer = (16, max(3, 2 * stride), stride)
    return Torso((layer,), Torso.hidden[-1:]), images.reshape(*images.shape[:3], -1)


class Surrogate(NamedTuple):
    """A distilled copy of a policy.

    Attributes:
        params: For the policy's own network if `scaling` is None, and otherwise the fallback's.
        scaling: The fallback network's input centre, input range and output scale.
        normalized_mse: The final training error, over the variance of the centred logits.
    """

    params: PyTree
    scaling: tuple[Array, Array, Array] | None = None
    normalized_mse: Scalar | float = 1.0

    def compute_logits(self, policy: Policy, windows: Windows) -> Logits:
        """Predict `compute_centered_logits(policy, windows)`."""
        if self.scaling is None:
            return compute_centered_logits(policy.replace(params=self.params), windows)
        (center, width, scale), (torso_params, weights, bias) = self.scaling, self.params
        torso, inputs = _build_fallback_network((windows - center) / width)
        return scale * (jax.vmap(torso.apply, (None, 0))(torso_params, inputs) @ weights + bias)


def _init_surrogate(key: Key, policy: Policy, windows: Windows, targets: Logits) -> Surrogate:
    is_float = [jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(policy.params)]
    if policy.differentiable and is_float and all(is_float):
        return Surrogate(policy.params)
    x = jnp.float32(windows)
    center, width = x.mean(0), jnp.ptp(x, 0)
    if axes := get_image_axes(x.shape[2:]):
        # A convolution needs one scale. A background of zero gives unused weights no gradient.
        center = jnp.median(x[:32], (0, 1, *(2 + axis for axis in axes)), keepdims=True)[0]
        width = jnp.ptp(x)
    torso, inputs = _build_fallback_network(x[:1])
    weights = jax.random.normal(key, (Torso.hidden[-1], targets.shape[1])) / 8
    params = torso.init(key, inputs[0]), weights, jnp.full(targets.shape[1], 0.3)
    return Surrogate(params, (center, jnp.where(width > 0, width, jnp.inf), targets.std() + 1e-9))


@stage(resumable=True)
def train_surrogate(
    key: Key, policy: Policy, windows: Windows, config: SurrogateConfig = SurrogateConfig()
) -> Surrogate:
    """Regress a surrogate on the policy's centred logits in `windows`, a multiple of 32 states."""
    chex.assert_is_divisible(len(windows), 32)
    chunks = windows.reshape(-1, 32, *windows.shape[1:])
    compute_targets = functools.partial(compute_centered_logits, policy)
    targets = map_batched(compute_targets, chunks, estimate_batch_bytes(chunks[0]))
    targets = targets.reshape(len(windows), -1)
    initial, variance = _init_surrogate(key, policy, windows, targets), targets.var(0).mean()

    def compute_loss(params: PyTree, indices: Array, key: Key) -> Scalar:
        logits = initial._replace(params=params).compute_logits(policy, windows[indices])
        return jnp.mean((logits - targets[indices]) ** 2) / (variance + 1e-12)

    def schedule(fraction: Array) -> Array:
        return jnp.minimum(1.0, 2 - 2 * fraction)

    rms = jax.tree.map(lambda weights: jnp.sqrt(jnp.mean(weights**2)) + 1e-4, initial.params)
    steps, state = config.num_steps, init_optimizer(key, initial.params)
    adamw = DistillationConfig(steps, config.batch_size, config.learning_rate, config.weight_decay)
    state, losses = minimize_loss(state, compute_loss, len(windows), adamw, steps, schedule, rms)
    return Surrogate(state.params, initial.scaling, losses[-steps // 12 :].mean())


class SurrogateEnsemble(NamedTuple):
    """Two stacked `surrogates`, trained on `windows` without and with augmentation."""

    surrogates: Surrogate
    windows: Windows
    held_out_windows: Windows


@stage(static_argnames="window")
def _sample_windows(
    key: Key, trajectory: Transition, exploration: Transition, window: int
) -> tuple[Windows, Windows, Windows]:
    """Return training states, a copy with the first half augmented, and held-out states.

    An image shifts by up to a fifth of its side. A vector takes half its features from another.
    """
    order_key, augment_key = jax.random.split(key)
    available = min(trajectory.first.size - _NUM_HELD_OUT_STATES, _MAX_TRAINING_STATES)
    count = max(1, available // 32) * 32

    def sample_from(source: Transition, size: int) -> Windows:
        indices = jnp.resize(jax.random.permutation(order_key, source.first.size), (size,))
        return gather_states(source, indices, window).windows

    windows, held_out = jnp.split(sample_from(trajectory, count + _NUM_HELD_OUT_STATES), [count])
    windows = windows.at[count * 3 // 8 : count * 5 // 8].set(sample_from(exploration, count // 4))
    first, second = jnp.split(windows, 2)
    if axes := [1 + axis for axis in get_image_axes(windows.shape[2:])]:
        limit = np.array([max(1, windows.shape[1 + axis] // 5) for axis in axes])
        shifts = jax.random.randint(augment_key, (len(first), 2), -limit, limit + 1)
        augmented = jax.vmap(lambda x, shift: jnp.roll(x, shift, axes))(first, shifts)
    else:
        is_kept = jax.random.bernoulli(augment_key, 0.5, (len(first), 1, *windows.shape[2:]))
        augmented = jnp.where(is_kept, first, second)
    return windows, jnp.concatenate([augmented, second]), held_out


def train_surrogate_ensemble(
    key: Key,
    policy: Policy,
    trajectory: Transition,
    exploration: Transition,
    config: SurrogateConfig = SurrogateConfig(),
) -> SurrogateEnsemble:
    """Train on a trigger-free `trajectory`, with 25% of states from a random `exploration`."""
    sample_key, train_key = jax.random.split(key)
    *datasets, held_out = _sample_windows(sample_key, trajectory, exploration, policy.window)
    batch_size = max(16, config.batch_size // compute_cost_factor(held_out.shape[1:]))
    config, surrogates = config.replace(batch_size=batch_size), list[Surrogate]()
    for windows in datasets:
        report_progress("Training surrogates", len(surrogates), len(datasets), surrogates)
        surrogates.append(train_surrogate(train_key, policy, windows, config))
    return SurrogateEnsemble(stack_items(surrogates), datasets[0], held_out)
