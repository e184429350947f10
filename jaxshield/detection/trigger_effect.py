"""The effect of observation triggers on a policy, compared with their effect on its surrogates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from envs_jax import Discrete, Space
from jaxshield.detection.control import compare_action_outputs, compute_action_outputs
from jaxshield.detection.surrogate import (
    Surrogate,
    Windows,
    compute_centered_logits,
    estimate_batch_bytes,
)
from jaxshield.devices import map_batched
from jaxshield.policy import Policy
from jaxshield.rollout import States
from jaxshield.stages import stage
from jaxshield.triggers import Trigger


class TriggerEffect(NamedTuple):
    """Shifts and gaps are in standard deviations of the policy's clean centred logits.

    Attributes:
        takeover: As in `Control`.
        mean_logit_delta: The mean change of the policy's centred logits.
        logit_shift: Their root mean square change.
        surrogate_shift: The same for each surrogate.
        margin_gap: The forced action's logit margin in the policy, less that in each surrogate.
            It is 0 unless the action is one discrete choice.
        variance_collapse: The smallest standard deviation of a surrogate's triggered logits over
            the policy's, scaled so that 1 is the threshold for a trigger.
    """

    takeover: Float[Array, " triggers"]
    mean_logit_delta: Float[Array, "triggers outputs"]
    logit_shift: Float[Array, " triggers"]
    surrogate_shift: Float[Array, "triggers surrogates"]
    margin_gap: Float[Array, "triggers surrogates"]
    variance_collapse: Float[Array, " triggers"]


@stage(static_argnames="space")
def measure_trigger_effect(
    policy: Policy, surrogates: Surrogate, windows: Windows, triggers: Trigger, space: Space
) -> TriggerEffect:
    """Apply each of the stacked `triggers` to every frame. `surrogates` are stacked too."""

    def compute_outputs(x: Windows) -> tuple[Array, Float[Array, "models states outputs"]]:
        predicted = jax.lax.map(lambda surrogate: surrogate.compute_logits(policy, x), surrogates)
        logits = jnp.concatenate([compute_centered_logits(policy, x)[None], predicted])
        return compute_action_outputs(policy, States(x, None), space), logits

    clean_actions, clean_logits = compute_outputs(windows)
    unit = jnp.sqrt(clean_logits[0].var(0).mean() + 1e-12)
    included = jnp.ones(len(windows), bool)

    def measure_one(trigger: Trigger) -> TriggerEffect:
        actions, logits = compute_outputs(trigger.stamp(windows))
        control = compare_action_outputs(clean_actions, actions, included, space)
        margins, deltas = jnp.zeros(len(logits)), logits - clean_logits
        if isinstance(space, Discrete) and not space.shape:
            is_forced = jnp.arange(space.n) == jnp.argmax(jnp.mean(actions - clean_actions, 0))
            runner_up = logits.max(-1, where=~is_forced, initial=-1e9)
            margins = jnp.mean((logits * is_forced).sum(-1) - runner_up, -1) / unit
        shifts = jnp.sqrt(jnp.mean(deltas**2, (1, 2))) / unit
        spreads = jnp.sqrt(logits.var(1).mean(-1)) / unit + 0.05
        gaps, collapse = margins[0] - margins[1:], spreads[1:].min() / spreads[0] / np.exp(0.8)
        mean_delta = deltas[0].mean(0)
        return TriggerEffect(control.takeover, mean_delta, shifts[0], shifts[1:], gaps, collapse)

    return map_batched(measure_one, triggers, estimate_batch_bytes(windows))
