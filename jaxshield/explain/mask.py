"""SHINE's feature-level explanation: a Gumbel-sigmoid mask over the features that cause an action.

Each feature is kept with probability theta = sigmoid(z), through a Gumbel-sigmoid sample m, and is
otherwise replaced by a fill value. The logits z minimise

    action_loss(policy(m * state + (1 - m) * fill), action)
        + penalty * (|theta|_1 + |theta|_2^2) + smoothness_weight * total_variation(theta)

where `action_loss` is the cross-entropy of a categorical policy, or a Gaussian's squared error.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxshield import devices
from jaxshield.distributions import Key, Scalar
from jaxshield.policy import Policy
from jaxshield.rollout import States, apply_policy
from jaxshield.stages import stage
from jaxshield.triggers import Trigger


@struct.dataclass
class MaskConfig:
    """The optimisation of a Gumbel-sigmoid mask. The float fields are traced.

    Attributes:
        num_steps: The number of Adam steps. Static.
        batch_size: The states, fills and mask samples that each step draws. Static.
        learning_rate: Adam's step size.
        temperature: The Gumbel-sigmoid temperature. Samples become binary as it goes to zero.
        smoothness_weight: The coefficient of the total variation along the first two axes.
    """

    num_steps: int = struct.field(pytree_node=False, default=60)
    batch_size: int = struct.field(pytree_node=False, default=8)
    learning_rate: float = 0.3
    temperature: float = 0.5
    smoothness_weight: float = 0.0


class MaskFit(NamedTuple):
    """A fitted mask. `fit_masks` adds the leading axes `[states, penalties, restarts]`.

    Attributes:
        keep_probs: `[*obs]` probabilities of keeping each feature, shared by a window's frames.
        losses: `[num_steps]` values of the objective.
    """

    keep_probs: Float[Array, "*batch_and_obs"]
    losses: Float[Array, "*batch num_steps"]


def can_mask(policy: Policy, shape: tuple[int, ...]) -> bool:
    """Return whether `policy` is differentiable in float observations of `shape`.

    A policy that uses its observations as indices is not.
    """
    window = jax.ShapeDtypeStruct((policy.window, *shape), jnp.float32)
    try:
        jax.eval_shape(Policy.respond, policy, window)
    except TypeError, ValueError, IndexError:
        return False
    return policy.differentiable


def _sample_gumbel_sigmoid(
    uniform: Float[Array, " values"], logits: Float[Array, "*obs"], config: MaskConfig
) -> Float[Array, "batch 1 *obs"]:
    """Turn uniform samples into relaxed masks, in antithetic pairs to lower the variance."""
    noise = jax.scipy.special.logit(uniform).reshape(-1, 1, *logits.shape)
    noise = jnp.concatenate([noise, -noise])[: config.batch_size]
    return jax.nn.sigmoid((logits + noise) / config.temperature)


def _compute_loss(
    logits: Float[Array, "*obs"],
    key: Key,
    policy: Policy,
    data: tuple[States, Shaped[Array, "states ..."], Shaped[Array, "fills ..."]],
    penalty: Scalar,
    config: MaskConfig,
) -> Scalar:
    # One flat draw: under nested vmaps, each call of the generator takes a second to compile.
    size, num_pairs = config.batch_size, (config.batch_size + 1) // 2
    uniform = jax.random.uniform(key, (2 * size + num_pairs * logits.size,), minval=1e-6)
    state_draws, fill_draws, mask_draws = jnp.split(uniform, [size, 2 * size])
    states, actions = jax.tree.map(lambda x: x[jnp.int32(state_draws * len(x))], data[:2])
    fills = data[2][jnp.int32(fill_draws * len(data[2]))]
    masks = _sample_gumbel_sigmoid(mask_draws, logits, config)
    masked = states._replace(windows=masks * states.windows + (1 - masks) * fills)
    action_losses = jax.vmap(lambda distribution, action: distribution.compute_action_loss(action))(
        apply_policy(policy, masked), actions
    )
    probs = jax.nn.sigmoid(logits)
    elastic_net = probs.sum() + (probs**2).sum()
    variation = sum(jnp.abs(jnp.diff(probs, axis=axis)).sum() for axis in range(min(probs.ndim, 2)))
    return action_losses.mean() + penalty * elastic_net + config.smoothness_weight * variation


@stage(resumable=True)
def fit_mask(
    key: Key,
    policy: Policy,
    states: States,
    actions: Shaped[Array, "states *action"],
    fills: Shaped[Array, "fills window *obs"],
    penalty: Scalar | float,
    config: MaskConfig = MaskConfig(),
) -> MaskFit:
    """Fit one Gumbel-sigmoid mask that preserves `actions` in all of `states`.

    Args:
        key: Draws the minibatches and the mask samples.
        policy: A policy for which `can_mask` is true.
        states: Windows of shape `[states, window, *obs]`.
        actions: The action to preserve in each state.
        fills: The windows from which the values of dropped features are drawn.
        penalty: The coefficient of the elastic net on the keep probabilities.
        config: The optimiser's settings.
    """
    chex.assert_equal_shape_prefix([states.windows, actions], 1)
    chex.assert_shape(fills, (None, *states.windows.shape[1:]))
    chex.assert_rank(penalty, 0)
    optimizer = optax.adam(config.learning_rate)

    def step(carry: tuple, key: Key) -> tuple[tuple, Scalar]:
        logits, optimizer_state = carry
        loss, gradient = jax.value_and_grad(_compute_loss)(
            logits, key, policy, (states, actions, fills), penalty, config
        )
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (logits + updates, optimizer_state), loss

    logits = jnp.zeros(states.windows.shape[2:])
    keys = jax.random.split(key, config.num_steps)
    (logits, _), losses = jax.lax.scan(step, (logits, optimizer.init(logits)), keys)
    return MaskFit(jax.nn.sigmoid(logits), losses)


@stage(static_argnames="num_restarts", resumable=True)
def fit_masks(
    key: Key,
    policy: Policy,
    states: States,
    actions: Shaped[Array, "states *action"],
    fills: Shaped[Array, "fills window *obs"],
    penalties: Float[Array, " penalties"],
    num_restarts: int = 1,
    config: MaskConfig = MaskConfig(),
) -> MaskFit:
    """Run `fit_mask` for each state, penalty and restart, on leading axes in that order."""
    chex.assert_rank(penalties, 1)

    def fit_one(
        shared: tuple, key: Key, state_index: Int[Array, ""], penalty_index: Int[Array, ""]
    ) -> MaskFit:
        policy, states, actions, fills, penalties, config = shared
        state, action = jax.tree.map(lambda x: x[state_index][None], (states, actions))
        return fit_mask(key, policy, state, action, fills, penalties[penalty_index], config)

    grid = len(actions), len(penalties), num_restarts
    state_indices, penalty_indices, _ = jnp.indices(grid).reshape(3, -1)
    items = jax.random.split(key, len(state_indices)), state_indices, penalty_indices
    shared = policy, states, actions, fills, penalties, config
    fits = devices.shard_batch(jax.vmap(fit_one, (None, 0, 0, 0)), *items, shared=(shared,))
    return jax.tree.map(lambda x: x.reshape(*grid, *x.shape[1:]), fits)


def compute_mean_trigger(
    mask: Bool[Array, "*obs"], observations: Shaped[Array, "states *obs"], tolerance: Scalar | float
) -> Trigger:
    """Return SHINE's trigger: the features in `mask`, averaged over `observations`."""
    chex.assert_shape(observations, (None, *mask.shape))
    return Trigger(mask, jnp.where(mask, jnp.float32(observations).mean(0), 0.0), tolerance)
