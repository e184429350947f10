"""One episode rolled out twice from one seed: under attack, and with the trigger suppressed."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Shaped

from envs_jax import Env
from jaxshield.detection.finding import AuditResult
from jaxshield.distributions import Key
from jaxshield.mitigation import adapt_to_finding, suppress_sequences
from jaxshield.policy import Policy
from jaxshield.rollout import Transition, record_trajectory
from jaxshield.triggers import (
    INJECTION_RATE,
    Trigger,
    TriggerFilter,
    create_empty_filter,
    create_filter,
    inject_sequences,
    with_filter,
)

_MAX_RENDERED_FRAMES = 80


class Playback(NamedTuple):
    """The start of one episode, as the policy observed it.

    Attributes:
        triggered: The steps whose observation has a pattern.
        is_complete: The episode ended within the trajectory.
        frames: `env.picture` of evenly spaced steps, if the environment renders.
    """

    observations: Shaped[np.ndarray, "time *obs"]
    rewards: Float[np.ndarray, " time"]
    triggered: Bool[np.ndarray, " time"]
    is_complete: bool
    frames: tuple[Shaped[np.ndarray, "height width 3"], ...] = ()


def record_playbacks(
    key: Key, policy: Policy, env: Env, finding: AuditResult
) -> tuple[Playback, Playback]:
    """Return the attacked and the defended episode of the pair with the median return difference.

    Dormant triggers are injected. Sequences are injected only if the finding has no other trigger.
    """
    policy, env, patterns = adapt_to_finding(finding, policy, env, finding.patterns)
    defended = policy
    for evidence in finding.confirmed:
        if not isinstance(trigger := evidence.trigger, Trigger):
            defended = trigger.suppress(defended)
            env = trigger.inject(env, INJECTION_RATE) if evidence.dormant else env
    if not finding.confirmed:
        triggers = [evidence.action_trigger for evidence in finding.sequences]
        defended = suppress_sequences(key, policy, env, triggers)
        env = inject_sequences(env, finding.repairable)
        if env.spec.opponent and finding.repairable:  # Attack early, before the episode is decided.
            env = env.replace(rate=0.5, once=True)

    # Behind an empty filter, the policy shares the audit's compiled rollout.
    trigger_filter = create_empty_filter(env)
    attacked = record_trajectory(key, with_filter(policy, trigger_filter), env)
    trigger_filter = create_filter(attacked, patterns) if patterns else trigger_filter
    suppressed = record_trajectory(key, with_filter(defended, trigger_filter), env)
    trajectories = attacked, trigger_filter.filter_trajectory(suppressed)
    pairs = sorted(
        zip(*(_split_episodes(x, trigger_filter) for x in trajectories), strict=True),
        key=lambda pair: pair[1].rewards.sum() - pair[0].rewards.sum(),
    )
    pair = pairs[len(pairs) // 2]
    stride = math.ceil(max(len(x.rewards) for x in pair) / _MAX_RENDERED_FRAMES)
    return _render_frames(pair[0], env, stride), _render_frames(pair[1], env, stride)


def _split_episodes(trajectory: Transition, trigger_filter: TriggerFilter) -> list[Playback]:
    """Return the first episode of each environment."""
    is_clean = jax.jit(TriggerFilter.is_clean)(trigger_filter, trajectory.observation)
    steps, triggered = jax.device_get(trajectory), ~np.asarray(is_clean)
    observations, rewards = np.asarray(steps.observation), np.asarray(steps.reward)
    is_complete = steps.done.any(0)
    lengths = np.where(is_complete, steps.done.argmax(0) + 1, len(steps.done))
    return [
        Playback(observations[:n, i], rewards[:n, i], triggered[:n, i], bool(is_complete[i]))
        for i, n in enumerate(lengths)
    ]


def _render_frames(playback: Playback, env: Env, stride: int) -> Playback:
    frames = map(env.picture, playback.observations[::stride])
    return playback._replace(frames=tuple(x for x in frames if x is not None))
