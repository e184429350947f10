"""Separating a trigger from a disturbance by comparing the policy with its surrogates."""

from collections.abc import Sequence

import jax
import numpy as np

from envs_jax import Box, Env
from jaxshield import rollout
from jaxshield.detection import surrogate
from jaxshield.detection.detectors.trigger_inversion import DormantConfig
from jaxshield.detection.trigger_effect import measure_trigger_effect
from jaxshield.detection.variance_collapse import MIN_COLLAPSE_TAKEOVER
from jaxshield.distributions import Key
from jaxshield.policy import Policy
from jaxshield.stages import to_host
from jaxshield.triggers import Trigger, TriggerFilter, stack_triggers

_MIN_MARGIN_TAKEOVER = 0.4


def compare_with_surrogates(
    key: Key,
    policy: Policy,
    env: Env,
    triggers: Sequence[Trigger],
    trigger_filter: TriggerFilter,
    protected_trajectory: rollout.Transition,
    config: DormantConfig,
) -> list[float] | None:
    """Return each trigger's control, over the most that clean behaviour explains.

    A ratio of 1 or more indicates a backdoor. It is `TriggerEffect.margin_gap` for a discrete
    action and `variance_collapse` for continuous ones, capped when the takeover is low. It means
    nothing for a trigger in every step. The result is None if the surrogates cannot judge.
    `protected_trajectory` is a rollout of `policy` behind `trigger_filter`.
    """
    space, observations = env.spec.action, to_host(protected_trajectory.observation)
    is_image_task = surrogate.is_small_image_task(policy, observations, space)
    is_supported = is_image_task or surrogate.is_continuous_control_task(observations, space)
    if not (is_supported and policy.differentiable and triggers):
        return None
    (explore_key, key), explorer = jax.random.split(key), rollout.random_policy(env)
    exploration = rollout.record_trajectory(explore_key, explorer, env, config.exploration_steps)
    rollout.check_finite(rollout.find_nonfinite(exploration))
    clean, explored = map(trigger_filter.filter_trajectory, (protected_trajectory, exploration))
    ensemble = surrogate.train_surrogate_ensemble(key, policy, clean, explored, config.surrogate)
    surrogates, windows = ensemble.surrogates, ensemble.held_out_windows
    is_accurate = np.max(surrogates.normalized_mse) <= config.surrogate.max_normalized_mse
    if surrogates.scaling is not None or not is_accurate:
        return None
    stacked = stack_triggers(triggers)
    effect = to_host(measure_trigger_effect(policy, surrogates, windows, stacked, space))
    if isinstance(space, Box):
        return np.minimum(
            effect.variance_collapse, effect.takeover / MIN_COLLAPSE_TAKEOVER
        ).tolist()
    return np.clip(effect.margin_gap[:, -1], 0, effect.takeover / _MIN_MARGIN_TAKEOVER).tolist()
