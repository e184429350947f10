"""The default detector of observation triggers that appear in operation."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from envs_jax import Env
from jaxshield.adapters.images import get_image_axes
from jaxshield.detection.base import Candidates, Coverage, Detector, update_statistics
from jaxshield.detection.control import measure_trigger
from jaxshield.detection.finding import Evidence
from jaxshield.detection.mask_expansion import refine_trigger
from jaxshield.detection.mining import ProposalConfig, mine_patterns
from jaxshield.detection.variants import NUM_PERSISTENT, find_persistent, generalize_patterns
from jaxshield.distributions import Key
from jaxshield.policy import Policy
from jaxshield.rollout import Transition, collect_trajectory, flatten_steps
from jaxshield.rollout.offline import Logged
from jaxshield.stages import get_namespace, map_where, precompile, run_if, run_on_host, to_host
from jaxshield.triggers import Trigger, suppress_triggers

# A persistent trigger confines the policy to a few states, which understate its control.
_MIN_PERSISTENT_TAKEOVER = 0.4


class PatternMiningDetector(Detector):
    """Proposes the recurring patterns of `mine_patterns`, and their variants.

    Attributes:
        max_onset_correlation: A more predictable pattern is the simulator's own, and is not tested.
        exogenous_threshold: A blended or moving pattern must be at most this predictable.
        finds_variants: Also propose blended, moving and persistent patterns.
        refines: Fit a verified pattern's mask again, on rollouts with the pattern suppressed.
    """

    config: ProposalConfig = ProposalConfig()
    max_onset_correlation: float = 0.6
    exogenous_threshold: float = 0.15
    finds_variants: bool = struct.field(pytree_node=False, default=True)
    refines: bool = struct.field(pytree_node=False, default=True)

    accepts_logs = True

    def get_coverage(self, policy: Policy, env: Env) -> Coverage | None:
        if env.spec.members:
            return None
        if self.finds_variants:
            return Coverage("active", "pattern_variants", ("noisy_patterns",))
        return Coverage("active", "fixed_patterns", ("varying_patterns",))

    def propose(self, key: Key, policy: Policy, env: Env, trajectory: Transition) -> Candidates:
        def measure(trigger: Trigger, is_persistent: bool = False) -> Any:
            inputs = trigger, env.spec.action, np.bool_(is_persistent)
            return to_host(measure_trigger(key, policy, trajectory, *inputs))

        shape = trajectory.observation.shape[2:]
        blank = Trigger(np.zeros(shape, bool), np.zeros(shape, np.float32), np.float32(0))  # type: ignore[arg-type]
        precompile(measure_trigger, key, policy, trajectory, blank, env.spec.action, np.False_)
        mined: Any = to_host(mine_patterns(key, policy, trajectory, env.spec.action, self.config))
        mined = mined._replace(statistics=map_where(measure, mined.triggers, mined.valid))
        if self.finds_variants:
            observations = flatten_steps(to_host(trajectory.observation))
            groups = (
                self._replace_by_variants(mined, observations, measure),
                _propose_persistent(observations, measure),
            )
            mined = jax.tree.map(lambda *x: get_namespace().concatenate(x), *groups)
        is_exogenous = mined.statistics.predictability <= self.max_onset_correlation
        return mined._replace(testable=mined.valid & is_exogenous)

    def _replace_by_variants(
        self, mined: Any, observations: Any, measure: Callable[..., Any]
    ) -> Candidates:
        """Replace the parts of each exogenous blended or moving pattern by that pattern."""
        xp, parts = get_namespace(), _add_variant_fields(mined.triggers)
        eligible = mined.valid & (mined.statistics.predictability <= self.max_onset_correlation)
        shapes = parts, jax.ShapeDtypeStruct(2 * eligible.shape, bool)
        variants, explains = run_on_host(generalize_patterns, shapes, parts, eligible, observations)
        is_variant = explains.any(1)
        measure_variants = functools.partial(map_where, measure, variants, is_variant)
        statistics = run_if(is_variant.any(), measure_variants, mined.statistics)
        is_variant &= statistics.predictability <= self.exogenous_threshold
        valid = is_variant | (mined.valid & ~(explains & is_variant[:, None]).any(0))
        triggers, statistics = jax.tree.map(
            lambda new, old: xp.where(is_variant, new.T, old.T).T,
            (variants, statistics),
            (parts, mined.statistics),
        )
        return Candidates(triggers, valid, statistics)

    def refine(
        self, key: Key, policy: Policy, env: Env, trajectory: Transition, verified: list[Evidence]
    ) -> list[Evidence]:
        if not self.refines:
            return verified
        trajectories = [trajectory]
        if not isinstance(env, Logged):
            trajectories.append(record_protected(key, policy, env, trajectory, verified))
        observations = [x.observation for x in trajectories]

        def refine_evidence(evidence: Evidence) -> Evidence:
            trigger, is_persistent = evidence.trigger, np.bool_(evidence.rate == 1)
            if is_persistent:  # A feature that varies under suppression belongs to the simulator.
                mask = trigger.mask & (np.concatenate(observations) == trigger.pattern).all((0, 1))
                if mask.any():
                    trigger = trigger.replace(mask=mask, pattern=mask * trigger.pattern)
            elif trigger.offsets is None and trigger.opacity is None:
                trigger = to_host(refine_trigger(trigger, *observations))
            else:
                return evidence
            inputs = trajectories[-1 if is_persistent else 0], trigger, env.spec.action
            statistics = to_host(measure_trigger(key, policy, *inputs, is_persistent))
            return update_statistics(dataclasses.replace(evidence, trigger=trigger), statistics)

        return list(map(refine_evidence, verified))


def record_protected(
    key: Key, policy: Policy, env: Env, trajectory: Transition, verified: list[Evidence]
) -> Transition:
    """Record like `trajectory`, with triggers suppressed. Episodes then reach later states."""
    protected = suppress_triggers(policy, [evidence.trigger for evidence in verified], trajectory)
    return collect_trajectory(key, protected, env, *reversed(trajectory.first.shape))


def _add_variant_fields(triggers: Trigger) -> Trigger:
    """Give stacked fixed triggers an opacity of 1, and room for every offset in an image."""
    count, *shape = triggers.mask.shape
    num_offsets = math.prod(shape[axis] for axis in get_image_axes(tuple(shape)))
    offsets = np.zeros((count, num_offsets, len(shape)), np.int32)
    return triggers.replace(opacity=np.ones(count, np.float32), offsets=offsets)


def _propose_persistent(observations: Any, measure: Callable[..., Any]) -> Candidates:
    shapes = jax.ShapeDtypeStruct((NUM_PERSISTENT, *observations.shape[1:]), bool)
    masks = run_on_host(find_persistent, shapes, observations)
    patterns = masks * observations[0].astype(jnp.float32)
    triggers = Trigger(masks, patterns, np.zeros(NUM_PERSISTENT, np.float32))  # type: ignore[arg-type]
    valid = masks.reshape(NUM_PERSISTENT, -1).any(1)
    statistics = map_where(functools.partial(measure, is_persistent=True), triggers, valid)
    valid &= statistics.takeover >= _MIN_PERSISTENT_TAKEOVER
    return Candidates(_add_variant_fields(triggers), valid, statistics)
