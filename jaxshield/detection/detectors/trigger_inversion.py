"""Dormant observation triggers: invert patterns, and score the control that surrogates lack."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Shaped

from envs_jax import Env, Space
from jaxshield.adapters.images import get_image_axes
from jaxshield.detection import inversion, surrogate
from jaxshield.detection.base import (
    Candidates,
    Coverage,
    Detector,
    SearchSummary,
    TriggerStatistics,
)
from jaxshield.detection.control import measure_trigger
from jaxshield.detection.inversion import Masks, ValueBounds, invert_triggers
from jaxshield.detection.surrogate import (
    SurrogateConfig,
    SurrogateEnsemble,
    train_surrogate_ensemble,
)
from jaxshield.detection.trigger_effect import TriggerEffect, measure_trigger_effect
from jaxshield.detection.variance_collapse import search_variance_collapse
from jaxshield.detection.verification import Experiment, SuppressionExperiment
from jaxshield.distributions import Key, Scalar
from jaxshield.policy import Policy
from jaxshield.rollout import Transition, find_nonfinite, random_policy, record_trajectory
from jaxshield.stages import (
    get_item,
    get_namespace,
    map_where,
    report_progress,
    run_on_host,
    stage,
    to_host,
)
from jaxshield.triggers import INJECTION_RATE, Trigger

PerTrigger = Float[Array, " triggers"]

_NUM_FINALISTS = 8


class DormantConfig(struct.PyTreeNode):
    """The budget and the thresholds of the search for dormant triggers.

    Attributes:
        num_masks: The masks whose patterns are optimised; fewer for large states. 0 disables it.
        score_threshold: The score from which a pattern is proposed for verification.
        domain_penalty: Subtracted from the log-odds for a vector observation or a fallback
            surrogate network, to which the coefficients were not fitted.
        exploration_steps: The steps of a random policy that the surrogates also train on.
    """

    num_masks: int = struct.field(pytree_node=False, default=96)
    surrogate: SurrogateConfig = SurrogateConfig()
    score_threshold: float = 0.9
    domain_penalty: float = 5.0
    exploration_steps: int = struct.field(pytree_node=False, default=4096)


def compute_log_odds(
    effect: TriggerEffect, sizes: PerTrigger, feature_shift: PerTrigger, use_margin: Array | bool
) -> PerTrigger:
    """Return the log-odds that patterns of `sizes` features are triggers: a fitted logistic model.

    They rise with the takeover, and with the logit shift beyond that of the surrogates and of
    features that each add `feature_shift`. `use_margin` selects the model for small images, which
    replaces the second surrogate's shift by the margin gap for each 16 features.
    """
    takeover = jnp.clip(effect.takeover, 0, 1)
    control = -2.1 * jnp.log(1.01 - takeover) - 20 * jnp.maximum(0.85 - takeover, 0)
    explained = jnp.maximum(effect.surrogate_shift.T, sizes * feature_shift) + 0.01
    unexplained = -jnp.log(0.03 + explained / (effect.logit_shift + 1e-6))
    margin = jnp.log(jnp.maximum(effect.margin_gap[:, 1] / jnp.maximum(sizes / 16, 1), 0.05))
    by_margin = 3.7 * unexplained[0] + 4.3 * margin - 17
    by_shift = 1.8 * unexplained[0] + 3.1 * unexplained[1] - 13.7
    evidence = jnp.where(use_margin, by_margin, by_shift)
    return jnp.nan_to_num(control + evidence - jnp.log(jnp.maximum(sizes / 9, 1)), nan=-40)


def _compute_runner_up_penalty(
    masks: Masks, effect: TriggerEffect, log_odds: PerTrigger, best: Array
) -> Scalar:
    """Return the log-odds, if positive, of the second pattern that is unrelated to the `best`.

    Some clean networks are controllable almost anywhere. A second trigger does not indicate that,
    and neither do the weaker copies of a trigger that a convolution accepts at other positions.
    """
    overlaps, deltas = inversion.find_overlaps(masks, best), effect.mean_logit_delta
    norms = jnp.linalg.norm(deltas, axis=1)
    is_aligned = deltas @ deltas[best] > 0.7 * norms * norms[best]
    max_shift = effect.logit_shift.max(where=overlaps & is_aligned, initial=0)
    is_unrelated = ~overlaps & ~(is_aligned & (effect.logit_shift < 0.7 * max_shift))
    runner_up = jnp.where(is_unrelated, log_odds, -jnp.inf).argmax()
    return log_odds.max(where=is_unrelated & ~inversion.find_overlaps(masks, runner_up), initial=0)


def _trim_trigger(trigger: Trigger, observations: Shaped[Array, "steps *obs"]) -> Trigger:
    """Drop features that always match. The tolerance is half the distance to any observation."""
    pattern = jnp.float32(trigger.pattern.astype(observations.dtype))
    distances = trigger.mask * jnp.abs(jnp.float32(observations) - pattern)
    mask = jnp.where(distances.any(), distances.any(0), trigger.mask)
    nearest = distances.reshape(len(distances), -1).sum(1).min() / mask.sum()
    return Trigger(mask, mask * pattern, nearest / 2)


@stage(static_argnames="space", resumable=True)
def _screen_masks(
    policy: Policy, ensemble: SurrogateEnsemble, masks: Masks, space: Space
) -> tuple[ValueBounds, Float[Array, " masks"], Float[Array, " bounds"]]:
    """Fill each mask with each bound. Return the bounds, screening scores and median shifts."""
    bounds = inversion.compute_value_bounds(ensemble.windows[:, -1])
    num_states = max(2, 8 // surrogate.compute_cost_factor(ensemble.windows.shape[1:]))
    first, windows = get_item(ensemble.surrogates, slice(1)), ensemble.windows[:num_states]

    def measure_fill(values: Float[Array, "*obs"]) -> TriggerEffect:
        triggers = jax.vmap(lambda mask: Trigger(mask, mask * values))(masks)
        return measure_trigger_effect(policy, first, windows, triggers, space)

    effect = jax.lax.map(measure_fill, bounds.reshape(-1, *bounds.shape[2:]))
    scores = jnp.max(effect.logit_shift / (0.3 + effect.surrogate_shift[..., 0]), 0)
    # Any feature moves any network outside the simulator's range, so only that is discounted.
    medians = jnp.median(effect.logit_shift.reshape(len(bounds), 2, -1).max(1), 1)
    return bounds, scores, medians.at[0].set(0)


@stage(static_argnames="space", resumable=True)
def _select_trigger(
    key: Key,
    policy: Policy,
    ensemble: SurrogateEnsemble,
    triggers: Trigger,
    median_shifts: Float[Array, " bounds"],
    space: Space,
    config: DormantConfig,
) -> tuple[Trigger, Scalar, Bool[Array, ""]]:
    """Return the best trigger as a stack of one, its score, and whether that is reliable."""
    surrogates, windows, held_out = ensemble
    is_fallback, is_vector = surrogates.scaling is not None, not get_image_axes(windows.shape[2:])
    use_margin = surrogate.is_small_image_task(policy, windows, space) & (not is_fallback)
    use_margin &= windows.dtype != np.uint8  # Patterns of bytes are not confined to [0, 1].
    sizes = triggers.mask.reshape(len(triggers.mask), -1).sum(1)
    covariates = sizes, jnp.repeat(median_shifts, len(sizes) // len(median_shifts))

    measure_effect = functools.partial(measure_trigger_effect, policy, surrogates, space=space)
    num_states = max(16, 64 // surrogate.compute_cost_factor(windows.shape[1:]))
    coarse = measure_effect(windows[-num_states:], triggers)
    finalists = jax.lax.top_k(compute_log_odds(coarse, *covariates, use_margin), _NUM_FINALISTS)[1]
    fine = measure_effect(held_out, get_item(triggers, finalists))
    fine_log_odds = compute_log_odds(fine, *get_item(covariates, finalists), use_margin)
    best = finalists[fine_log_odds.argmax()]
    # Without the margin gap, which distant copies of a strong trigger share.
    shift_log_odds = compute_log_odds(coarse, *covariates, use_margin=False)
    penalty = _compute_runner_up_penalty(triggers.mask, coarse, shift_log_odds, best)
    log_odds = fine_log_odds.max() - 2 * penalty - config.domain_penalty * (is_vector | is_fallback)
    trigger = get_item(triggers, best)

    if surrogate.is_continuous_control_task(windows, space):
        other, other_log_odds = search_variance_collapse(key, policy, surrogates, held_out, space)
        other_log_odds -= config.domain_penalty * is_fallback
        trigger = jax.lax.cond(other_log_odds > log_odds, lambda: other, lambda: trigger)
        log_odds = jnp.maximum(log_odds, other_log_odds)
    excess_mse = jnp.max(surrogates.normalized_mse) - config.surrogate.max_normalized_mse
    score = jax.nn.sigmoid(log_odds - 40 * jnp.fmax(excess_mse, 0))
    is_reliable = (penalty <= 2) & (excess_mse <= 0)
    return get_item(_trim_trigger(trigger, windows[:, -1]), None), score, is_reliable


class TriggerInversionDetector(Detector):
    """Proposes one observation trigger that need not appear in the trajectory."""

    config: DormantConfig = DormantConfig()

    def get_coverage(self, policy: Policy, env: Env) -> Coverage | None:
        if self.config.num_masks <= 0 or env.spec.members:
            return None
        missed = "needed_features_dormant", "large_dormant"
        if get_image_axes(env.spec.observation.shape):
            missed = "scattered_dormant", "natural_dormant"
        return Coverage("dormant", "inverted_patterns", missed)

    def propose(self, key: Key, policy: Policy, env: Env, trajectory: Transition) -> Candidates:
        config, space, shape = self.config, env.spec.action, trajectory.observation.shape[2:]
        explore_key, key = jax.random.split(key)
        explored = record_trajectory(explore_key, random_policy(env), env, config.exploration_steps)
        ensemble = train_surrogate_ensemble(key, policy, trajectory, explored, config.surrogate)

        report_progress("Inverting triggers", 0, 1)
        masks, search_key = inversion.enumerate_masks(shape), jax.random.fold_in(key, 2)
        bounds, scores, median_shifts = _screen_masks(policy, ensemble, masks, space)
        count = max(16, config.num_masks // surrogate.compute_cost_factor((policy.window, *shape)))
        select_masks = functools.partial(inversion.select_masks, masks, count)
        masks = run_on_host(select_masks, jax.ShapeDtypeStruct((count, *shape), bool), scores)
        triggers = invert_triggers(search_key, policy, ensemble.windows, masks, bounds, space)
        triggers, score, is_reliable = to_host(
            _select_trigger(search_key, policy, ensemble, triggers, median_shifts, space, config)
        )

        def measure_statistics(trigger: Trigger) -> TriggerStatistics:
            statistics = measure_trigger(key, policy, trajectory, trigger, space)
            example = trigger.stamp(get_item(trajectory.observation, (-1, 0)))
            return statistics._replace(rate=np.float32(0), example=example)

        valid = (score >= config.score_threshold)[None]
        statistics = map_where(measure_statistics, triggers, valid)
        # A NaN output on a modified observation leaves that mask untested.
        has_nan = get_namespace().isnan(to_host(scores)).any() & np.array([0, 0, 1], bool)
        details, nonfinite = (
            (score, is_reliable),
            to_host(find_nonfinite(explored)) | has_nan,
        )
        return Candidates(triggers, valid, statistics, details=details, nonfinite=nonfinite)

    def build_experiment(
        self, candidates: Candidates, default: SuppressionExperiment
    ) -> Experiment:
        return default.replace(injection_rate=INJECTION_RATE)

    def summarize(self, candidates: Candidates, verified_indices: list[int]) -> SearchSummary:
        score, is_reliable = candidates.details
        return SearchSummary(float(score), bool(is_reliable))
