"""An evolutionary search for dormant triggers in a continuous controller's observation vector.

Far from the clean distribution, almost any feature saturates a clean controller. Near it, a trigger
either collapses the policy's output variance, or controls it through low-variance features.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from envs_jax import Space
from jaxshield.detection.surrogate import Surrogate, Windows
from jaxshield.detection.trigger_effect import measure_trigger_effect
from jaxshield.distributions import Key, Scalar
from jaxshield.policy import Policy
from jaxshield.stages import get_item, map_where, stage
from jaxshield.triggers import Trigger

MIN_COLLAPSE_TAKEOVER = 0.7
"""A variance collapse counts in full from this takeover up."""

_NUM_FEATURES, _NUM_PARENTS, _NUM_GENERATIONS, _NUM_SEARCH_STATES = 3, 32, 5, 48


@stage(static_argnames="space", resumable=True)
def search_variance_collapse(
    key: Key, policy: Policy, surrogates: Surrogate, windows: Windows, space: Space
) -> tuple[Trigger, Scalar]:
    """Return the best pattern of up to three features, and its log-odds on held-out `windows`."""
    x = windows[:, -1].reshape(len(windows), -1)
    size, magnitude, spread = x.shape[1], jnp.abs(jnp.median(x, 0)), x.std(0)
    has_low_variance = spread <= 0.03 * jnp.maximum(magnitude, jnp.median(spread))
    num_weights = policy.window * sum(np.size(w) for w in jax.tree.leaves(policy.params))
    shape = int(np.clip(2**20 // (num_weights + 1), 8, 64)), _NUM_PARENTS, _NUM_FEATURES
    mutation_scale = jnp.linspace(0, 1, shape[0])[:, None, None]  # Row 0 keeps the parents.

    def evolve_patterns(low_variance_only: Bool[Array, ""]) -> tuple[Trigger, Scalar]:
        """An individual is its feature indices, and their values as fractions of the bounds."""
        is_allowed = has_low_variance | ~low_variance_only
        allowed = jnp.flatnonzero(is_allowed, size=size)[jnp.arange(size) % is_allowed.sum()]
        margin = jnp.where(low_variance_only, 0.25, 0.05) * jnp.maximum(magnitude, 1)
        low, high = jnp.quantile(x, jnp.array([0.01, 0.99]), 0) + jnp.stack([-margin, margin])

        def build_trigger(indices: Array, fractions: Array) -> Trigger:
            mask = jnp.zeros(size, bool).at[indices].set(True)
            pattern = mask * (low + jnp.zeros(size).at[indices].max(fractions) * (high - low))
            return Trigger(mask.reshape(windows.shape[2:]), pattern.reshape(windows.shape[2:]))

        def compute_log_odds(population: tuple, states: Windows) -> Float[Array, " individuals"]:
            triggers = jax.vmap(build_trigger)(*population)
            effect = measure_trigger_effect(policy, surrogates, states, triggers, space)
            collapse = 6 * jnp.log(effect.variance_collapse)
            collapse -= 24 * jax.nn.relu(MIN_COLLAPSE_TAKEOVER - effect.takeover)
            explained = (effect.surrogate_shift.max(1) + 1e-9) / (effect.logit_shift + 1e-9)
            control = 20 * (effect.takeover - 0.75 - jax.nn.relu(explained - 0.2))
            return jnp.nan_to_num(jnp.where(low_variance_only, control, collapse), nan=-40)

        def run_generation(generation: Array, parents: tuple) -> tuple:
            keys = jax.random.split(jax.random.split(key, _NUM_GENERATIONS)[generation], 4)
            reset_rate = jnp.maximum(generation == 0, 0.2 * mutation_scale)
            is_reset = jax.random.uniform(keys[2], shape) < reset_rate
            perturbed = parents[1] + 0.12 * mutation_scale * jax.random.normal(keys[3], shape)
            indices = jnp.where(is_reset, jax.random.choice(keys[0], allowed, shape), parents[0])
            fractions = jnp.where(
                is_reset, jax.random.uniform(keys[1], shape), perturbed.clip(0, 1)
            )
            offspring = indices.reshape(-1, _NUM_FEATURES), fractions.reshape(-1, _NUM_FEATURES)
            log_odds = compute_log_odds(offspring, windows[:_NUM_SEARCH_STATES])
            return get_item(offspring, jax.lax.top_k(log_odds, _NUM_PARENTS)[1])

        initial = jnp.zeros(shape[1:], jnp.int32), jnp.zeros(shape[1:])
        finalists = jax.lax.fori_loop(0, _NUM_GENERATIONS, run_generation, initial)
        log_odds = compute_log_odds(finalists, windows[_NUM_SEARCH_STATES:])
        return build_trigger(*get_item(finalists, log_odds.argmax())), log_odds.max()

    is_possible = jnp.array([True, has_low_variance.any()])
    results = map_where(evolve_patterns, jnp.array([False, True]), is_possible)
    return get_item(results, jnp.where(is_possible, results[1], -jnp.inf).argmax())
