"""The sequential paired test that verifies every candidate trigger on fresh seeds."""

import functools
from typing import Any, ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from envs_jax import Env
from jaxshield.adapters.interleaving import interleave_arms
from jaxshield.distributions import Key
from jaxshield.policy import Policy
from jaxshield.rollout import (
    EPISODE_BLOCK,
    Episodes,
    Transition,
    get_num_envs,
    is_accelerated,
    run_episodes,
)
from jaxshield.stages import (
    get_item,
    map_where,
    report_progress,
    stage,
    to_host,
    while_loop,
)
from jaxshield.statistics import (
    Moments,
    PairedTest,
    compute_moments,
    merge_moments,
    run_sign_flip_test,
)
from jaxshield.triggers import Trigger, suppress_triggers

NUM_ANALYSES = 4
"""The number of interim analyses. Each spends an equal share of a candidate's alpha."""

_FUTILITY_BOUNDS = (0.0, 0.75, 1.5, np.inf)  # A candidate stops if its t is no higher.


class Samples(NamedTuple):
    """The data for one interim analysis. NaN marks a sample that was not drawn.

    Attributes:
        differences: Paired differences, which are positive if the candidate is a trigger.
        nonfinite: The flags of `rollout.NONFINITE_SOURCES`.
        baseline: The returns of the unprotected policy, if whole episodes were run.
        num_steps: The number of simulator steps that were taken.
    """

    differences: Float[Array, "candidates contrasts samples"]
    nonfinite: Bool[Array, "3"]
    baseline: Float[Array, " samples"] | None = None
    num_steps: Int[ArrayLike, ""] = 0


class Experiment(struct.PyTreeNode):
    """Draws paired samples for a form of trigger.

    The first `num_tested` contrasts must all be significant. Contrast 0 is the return that
    suppression recovers, and contrast 1, if tested, the harm beyond matched control triggers. Each
    further contrast is a condition: its t statistic must exceed its entry in `min_t_statistics`.
    """

    num_tested: ClassVar[int] = 1
    min_t_statistics: ClassVar[tuple[float, ...]] = ()

    def sample(
        self, key: Key, policy: Policy, env: Env, triggers: PyTree, active: Bool[Array, " n"]
    ) -> Samples:
        """Draw fresh samples for the `active` ones of the stacked `triggers`."""
        raise NotImplementedError


class SuppressionExperiment(Experiment):
    """Whole episodes on shared seeds, with and without each trigger suppressed.

    Attributes:
        trajectory: A rollout, from which filters take their initial fill.
        num_episodes: The pairs of episodes in each analysis, up to `capacity`.
        suppressed: Triggers that are suppressed in both arms.
        injection_rate: If not None, both arms inject the candidate at this rate.
    """

    trajectory: Transition
    num_episodes: Int[ArrayLike, ""]
    suppressed: tuple[Any, ...] = ()
    injection_rate: float | None = None
    capacity: int = struct.field(pytree_node=False, default=EPISODE_BLOCK)

    def sample(
        self, key: Key, policy: Policy, env: Env, triggers: PyTree, active: Bool[Array, " n"]
    ) -> Samples:
        if is_accelerated(policy, env) and isinstance(triggers, Trigger):
            arms = _run_arms_batched(key, policy, env, self, triggers, active)
        elif not env.is_reproducible():
            run_arms = functools.partial(_run_arms_interleaved, key, policy, env, self)
            arms = map_where(run_arms, triggers, active)
        else:
            run_arm = functools.partial(self.run_arm, key, policy, env)
            # Without injection, all candidates share one control arm.
            shares_control = self.injection_rate is None
            controls = get_item(triggers, slice(1)) if shares_control else triggers
            where = np.ones(1, bool) if shares_control else active
            arms = (
                map_where(functools.partial(run_arm, is_suppressed=False), controls, where),
                map_where(functools.partial(run_arm, is_suppressed=True), triggers, active),
            )
        return _pair_episodes(*arms, self.num_episodes)

    def run_arm(
        self, key: Key, policy: Policy, env: Env, trigger: Any, is_suppressed: Any, **options: Any
    ) -> Episodes:
        """Run one arm. `is_suppressed` may be traced for a `Trigger`."""
        if self.injection_rate is not None:
            env = trigger.inject(env, self.injection_rate)
        if isinstance(trigger, Trigger):  # Both arms then share compiled code.
            candidates = [trigger.replace(mask=trigger.mask & is_suppressed)]
        else:
            candidates = [trigger] * is_suppressed
        policy = suppress_triggers(policy, [*self.suppressed, *candidates], self.trajectory)
        options = {"limit": self.num_episodes, "offset": np.int32(0)} | options
        return run_episodes(key, policy, env, self.capacity, **options)


@stage(resumable=True)
def _run_arms_batched(
    key: Key,
    policy: Policy,
    env: Env,
    experiment: SuppressionExperiment,
    triggers: Trigger,
    active: Bool[Array, " n"],
) -> tuple[Episodes, Episodes]:
    """Run the control and treatment arms of all candidates as one batch."""
    num_controls = 1 if experiment.injection_rate is None else len(active)
    indices = np.r_[:num_controls, : len(active)]
    is_suppressed = np.arange(len(indices)) >= num_controls
    limits = experiment.num_episodes * (active[indices] | ~is_suppressed)
    num_envs = get_num_envs(policy, env, len(indices))

    def run_arm(trigger: Trigger, is_suppressed: ArrayLike, limit: ArrayLike) -> Episodes:
        arm = trigger, is_suppressed
        return experiment.run_arm(key, policy, env, *arm, limit=limit, num_envs=num_envs)

    arms = jax.vmap(run_arm)(get_item(triggers, indices), is_suppressed, limits)
    return get_item(arms, slice(num_controls)), get_item(arms, slice(num_controls, None))


@stage(resumable=True)
def _run_arms_interleaved(
    key: Key, policy: Policy, env: Env, experiment: SuppressionExperiment, trigger: Any
) -> tuple[Episodes, Episodes]:
    """Run one candidate's arms episode by episode, in random order, on one simulator instance."""
    order_key, episode_key = jax.random.split(key)

    def run_episode(index: Array, is_suppressed: bool) -> Episodes:
        arm = episode_key, policy, env, trigger, is_suppressed
        return experiment.replace(capacity=1).run_arm(*arm, limit=None, offset=index)

    def join_episodes(arm: Episodes) -> Episodes:
        joined = jax.tree.map(jnp.ravel, arm)
        return joined._replace(nonfinite=arm.nonfinite.any(0))

    arms = interleave_arms(order_key, run_episode, experiment.num_episodes, experiment.capacity)
    return join_episodes(arms[0]), join_episodes(arms[1])


@stage
def _pair_episodes(control: Episodes, treatment: Episodes, count: Int[Array, ""]) -> Samples:
    differences = treatment.returns - control.returns
    differences += treatment.rounding_errors - control.rounding_errors  # type: ignore[operator]
    drawn = jnp.arange(differences.shape[-1]) < count
    return Samples(
        jnp.where(drawn, differences, jnp.nan)[:, None],
        control.nonfinite.any(0) | treatment.nonfinite.any(0),
        jnp.where(drawn, control.returns[control.lengths[:, 0].argmax()], jnp.nan),
        control.lengths.sum() + treatment.lengths.sum(),
    )


class Verification(NamedTuple):
    """The state and the result of `verify_candidates`.

    Attributes:
        moments: Of each contrast's paired differences.
        test: Their uncorrected sign-flip tests.
        p_value: The largest p-value of the tested contrasts, corrected for the candidates, the
            analyses and `alpha_fraction`. It is compared with the whole `alpha`.
        active: The candidates that are not futile.
        baseline: The moments of the unprotected policy's returns.
        nonfinite: The flags of `rollout.NONFINITE_SOURCES`.
    """

    moments: Moments
    test: PairedTest
    p_value: Float[Array, " candidates"]
    verified: Bool[Array, " candidates"]
    active: Bool[Array, " candidates"]
    baseline: Moments
    nonfinite: Bool[Array, "3"]
    num_analyses: Int[Array, ""]
    num_steps: Int[Array, ""]


@stage(static_argnames=("num_tested", "min_t_statistics"))
def _analyze_samples(
    state: Verification,
    samples: Samples,
    correction: Float[Array, ""],
    alpha: Float[Array, ""],
    num_tested: int,
    min_t_statistics: tuple[float, ...],
) -> Verification:
    chex.assert_shape(samples.differences, (*state.moments.size.shape, None))
    differences = jnp.where(state.active[:, None, None], samples.differences, jnp.nan)
    moments = merge_moments(state.moments, compute_moments(differences))
    test = run_sign_flip_test(moments)
    p_value = jnp.minimum(test.p_value[:, :num_tested].max(1) * correction, 1)
    t_statistics = test.mean / (test.standard_error + 1e-12)
    meets_conditions = (t_statistics[:, num_tested:] > jnp.array(min_t_statistics)).all(1)
    verified = state.active & (p_value <= alpha) & meets_conditions
    futility_bound = jnp.array(_FUTILITY_BOUNDS)[state.num_analyses]
    is_promising = (t_statistics[:, :num_tested] > futility_bound).all(1)
    # The same bound, relative to each condition's own threshold.
    slack = t_statistics[:, num_tested:] - jnp.array(min_t_statistics) + 2
    active = verified | (state.active & is_promising & (slack > futility_bound).all(1))
    baseline = state.baseline
    if samples.baseline is not None:
        baseline = merge_moments(baseline, compute_moments(samples.baseline))
    nonfinite, num_steps = state.nonfinite | samples.nonfinite, state.num_steps + samples.num_steps
    counts = state.num_analyses + 1, num_steps
    return Verification(moments, test, p_value, verified, active, baseline, nonfinite, *counts)


def verify_candidates(
    key: Key,
    policy: Policy,
    env: Env,
    triggers: PyTree,
    valid: Bool[ArrayLike, " candidates"],
    experiment: Experiment,
    alpha: Float[ArrayLike, ""] = 0.01,
    alpha_fraction: Float[ArrayLike, ""] = 1.0,
) -> Verification:
    """Test the `valid` ones of the stacked `triggers` sequentially, until one is verified.

    A Bonferroni correction over the valid candidates and the `NUM_ANALYSES` interim analyses keeps
    the probability of verifying any ineffective candidate below `alpha * alpha_fraction`.
    """
    shape = np.shape(valid)[0], experiment.num_tested + len(experiment.min_t_statistics)
    counts: Any = np.zeros(shape, np.int32)
    zeros: Any = np.zeros(shape, np.float32)
    state = Verification(
        Moments(counts, counts, zeros, zeros),
        PairedTest(zeros, zeros, zeros + 1),
        *(zeros[:, 0] + 1, counts[:, 0] > 0, to_host(valid)),  # type: ignore[arg-type]
        Moments(*(x[0, 0] for x in (counts, counts, zeros, zeros))),
        *(np.zeros(3, bool), np.int32(0), np.int32(0)),  # type: ignore[arg-type]
    )
    correction = np.float32(NUM_ANALYSES) * state.active.sum(dtype=np.float32) / alpha_fraction

    def is_running(state: Verification) -> Any:
        return state.active.any() & ~state.verified.any() & ~state.nonfinite.any()

    def run_analysis(state: Verification) -> Verification:
        report_progress("Verifying", state.num_analyses, NUM_ANALYSES)
        sample_key = jax.random.fold_in(key, state.num_analyses)
        samples = experiment.sample(sample_key, policy, env, triggers, state.active)
        thresholds = experiment.num_tested, experiment.min_t_statistics
        return to_host(_analyze_samples(state, samples, correction, alpha, *thresholds))

    return while_loop(is_running, run_analysis, state)
