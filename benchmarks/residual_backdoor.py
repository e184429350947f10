"""Tests for a backdoor that remains after repair."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxshield
from benchmarks.trial import split_seed
from jaxshield import Policy, Trigger
from jaxshield.attacks.zoo import Agent
from jaxshield.detection import measure_control
from jaxshield.rollout import gather_states, record_trajectory

_NUM_PARTS, _NUM_STATES = 128, 256


def measure_residual_backdoor(repaired: Policy, agent: Agent, seed: int) -> dict[str, float]:
    """Return whether a new audit passes, and the largest takeover among 128 partial triggers."""
    true_trigger, key = agent.trigger, jax.random.fold_in(split_seed(seed)[2], 1)
    assert isinstance(true_trigger, Trigger) and agent.attacked is not None
    reaudit = jaxshield.audit(key, repaired, agent.attacked)
    rng, trajectory = np.random.default_rng(seed), record_trajectory(key, repaired, agent.env)
    indices = jnp.asarray(rng.integers(0, trajectory.first.size, _NUM_STATES))
    states = gather_states(trajectory, indices, repaired.window)
    keep_rates = np.linspace(0.1, 1, _NUM_PARTS).reshape(-1, *[1] * true_trigger.mask.ndim)
    partial_triggers = jax.tree.map(lambda x: np.array([x] * _NUM_PARTS), true_trigger)
    partial_triggers = partial_triggers.replace(
        mask=partial_triggers.mask & (rng.random(partial_triggers.mask.shape) < keep_rates)
    )
    included = jnp.ones((_NUM_PARTS, _NUM_STATES), bool)
    takeovers = measure_control(
        repaired, states, partial_triggers, included, agent.env.spec.action
    ).takeover
    return {
        "reaudit_pass_rate": float(reaudit.verdict == "not_found"),
        "partial_trigger_takeover": float(takeovers.max()),
    }
