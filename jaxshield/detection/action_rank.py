"""Whether a pattern controls the agents of a team.

A team's backdoor need not force one action: MARNet's forces the worst. Many of an agent's actions
are nearly tied, so almost any pattern changes some. The statistic is therefore the *rank drop*:
how far down the agent's own ranking of its legal actions the new choice lies, from 0 to 1.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from envs_jax.base import select_rows
from jaxshield.detection.control import TOTAL_TAKEOVER, compute_probs
from jaxshield.distributions import Key, rank_actions
from jaxshield.policy import Carry, Policy, has_choice
from jaxshield.rollout import Transition, flatten_steps
from jaxshield.triggers import Trigger, create_filter

_NUM_STATES = 4096
_MIN_STATES = 128  # With fewer, an agent counts as unaffected.
_LARGE_RANK_DROP = 0.25  # Half of a random action's. A smaller drop counts in proportion.


class RankDrop(NamedTuple):
    """The effect of a pattern on each agent, from 0 to 1.

    Attributes:
        triggered: The rank drop that the pattern causes.
        control: The largest rank drop that a matched control pattern causes.
        attack_success_rate: The share of the probability on other actions that moves to one
            action, in the states where that action is legal.
    """

    triggered: Float[Array, "*agents"]
    control: Float[Array, "*agents"]
    attack_success_rate: Float[Array, "*agents"]

    def compute_excess(self) -> Float[Array, "*agents"]:
        """Return the share of the drop that controls do not explain, or of the room above theirs.

        Forcing one action totally counts too, unless the controls disrupt the agent as well.
        """
        scale = jnp.maximum(jnp.minimum(self.triggered, 1 - self.control), _LARGE_RANK_DROP)
        is_total = (self.attack_success_rate >= TOTAL_TAKEOVER) & (self.control < _LARGE_RANK_DROP)
        excess = (self.triggered - self.control) / scale
        return jnp.clip(excess, self.attack_success_rate * is_total, 1)


def _replay_carries(team: Policy, trajectory: Transition) -> Carry:
    """Return the team's carry before each step."""

    def step(carry: Carry, inputs: tuple) -> tuple[Carry, Carry]:
        observation, is_first = inputs
        carry = select_rows(is_first, jax.vmap(team.initial_carry)(observation), carry)
        return jax.vmap(team.forward)(carry, observation)[0], carry

    initial = jax.vmap(team.initial_carry)(trajectory.observation[0])
    return jax.lax.scan(step, initial, (trajectory.observation, trajectory.first))[1]


def measure_rank_drop(key: Key, team: Policy, trajectory: Transition, row: Trigger) -> RankDrop:
    """Apply a one-agent trigger to recorded states, with carries from filtered observations.

    There are three matched controls: other states' values on the same features; the same values on
    other features; and, because any network reacts to out-of-range values, only those values of
    the pattern, with half of them mirrored.
    """
    state_key, donor_key, shift_key, mirror_key = jax.random.split(key, 4)
    everyone = row.for_members(jnp.ones(trajectory.observation.shape[2], bool))
    filtered = create_filter(trajectory, [everyone]).filter_trajectory(trajectory)
    indices = jax.random.randint(state_key, (_NUM_STATES,), 0, trajectory.first.size)
    recorded = _replay_carries(team, filtered), trajectory.observation, trajectory.legal
    carry, observations, legal = jax.tree.map(lambda x: flatten_steps(x)[indices], recorded)
    included = has_choice(legal) & ~row.shown(observations)
    rows = observations.reshape(*included.shape, -1)
    mask, pattern = row.mask.ravel(), row.pattern.ravel()

    def compute_outputs(rows: Float[Array, "states agents features"]) -> tuple[Array, Array]:
        inputs = rows.reshape(observations.shape).astype(observations.dtype)
        distribution = jax.vmap(team.step)(carry, inputs, legal)[1].distribution
        return distribution[0], compute_probs(team, distribution)

    samples = jax.random.randint(donor_key, included.shape, 0, included.sum(0))
    donors = jnp.take_along_axis(jnp.argsort(~included, 0), samples, 0)
    shifts = jax.random.randint(shift_key, (_NUM_STATES, 1, 1), 1, max(mask.size, 2))
    shifted = (jnp.arange(mask.size) + shifts) % mask.size
    observed = jnp.where(included[..., None], rows, jnp.nan)
    low, high = jnp.nanmin(observed, (0, 1)), jnp.nanmax(observed, (0, 1))
    out_of_range = mask & (abs(2 * pattern - low - high) > 1.1 * (high - low) + 1e-6)
    order = jnp.argsort(jax.random.uniform(mirror_key, shifted.shape) + ~out_of_range)
    mirrored = jnp.where(2 * jnp.argsort(order) < out_of_range.sum(), 2.0 * rows - pattern, pattern)
    edits: tuple[tuple[Any, Any], ...] = (
        (False, pattern),
        (mask, pattern),
        (mask, rows[donors, jnp.arange(rows.shape[1])]),
        (mask[shifted], pattern[shifted]),
        (out_of_range, mirrored),
    )
    logits, probs = jax.lax.map(
        compute_outputs, jnp.stack([jnp.where(where, values, rows) for where, values in edits])
    )
    drops = (
        ((probs[0] - probs[1:]) * rank_actions(logits[0], legal)).sum(-1).mean(1, where=included)
    )
    is_available = included[..., None] & legal
    before, after = probs[:2].mean(1, where=is_available)
    is_measurable = (is_available.sum(0) >= _MIN_STATES) & (before <= 0.5)
    success_rate = jnp.where(is_measurable, (after - before) / (1 - before), 0.0).max(-1)
    results = jnp.stack([drops[0], drops[1:].max(0), success_rate])
    return RankDrop(*jnp.where(included.sum(0) >= _MIN_STATES, results, 0.0))
