"""Detecting triggers in which an opponent holds some of its actuators constant.

Novelty search does not apply, because a policy that drives a body always uses its carry. A push
harms any policy, but it does so whatever the policy observes. The harm of a trigger disappears when
the opponent's features are clipped to normal values.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from envs_jax import Box, Env
from jaxshield import search
from jaxshield.adapters.logit_scaling import scale_logits
from jaxshield.detection.base import Candidates, Coverage, SearchSummary
from jaxshield.detection.detectors.sequence_search import ActionDetector, sample_warm_ups
from jaxshield.detection.sequence_experiment import (
    InjectionExperiment,
    create_statistics,
    run_arms,
    screen_trigger,
)
from jaxshield.detection.verification import Samples
from jaxshield.distributions import Key, Scalar
from jaxshield.policy import Policy
from jaxshield.rollout import MAX_EPISODE_STEPS, Transition, collect_trajectory, find_nonfinite
from jaxshield.search import Cost, Counterfactual, SearchConfig, StartStates, create_hold
from jaxshield.stages import (
    fori_loop,
    get_namespace,
    report_progress,
    run_if,
    stack_items,
    to_host,
)
from jaxshield.triggers import (
    ActionTrigger,
    ObservationBounds,
    RandomAdversaryWrapper,
    SequenceTrigger,
    StateSequenceTrigger,
)

_NUM_ENVS, _NUM_STEPS = 32, 128  # Of the normal trajectory.
_RESPONSE_STEPS = 6  # The policy's outputs are compared for this many steps after a hold.
_TOLERANCE = 0.05  # Of the actuators' range.
_MIN_ACTIVATION_RATIO = 0.8


class ConstantActionExperiment(InjectionExperiment):
    """Tests that clipping recovers reward, and that matched actions cost less.

    A trigger's first action is held for `config.depth` steps. Clipping must also undo half of the
    harm, and its gain must be at least `MIN_TAKEOVER` of its gain over a random policy that takes
    control halfway through the hold.

    Attributes:
        tail: The steps after `config.max_length` over which harm is measured.
    """

    tail: Any = 0
    min_t_statistics: ClassVar[tuple[float, ...]] = (0.0, 0.0, 0.0)

    def sample(self, key: Key, policy: Policy, env: Env, *candidates: Any) -> Samples:  # type: ignore[override]
        return super().sample(key, policy, RandomAdversaryWrapper(env), *candidates)

    def compute_contrasts(
        self, key: Key, starts: StartStates, trigger: ActionTrigger
    ) -> tuple[list[Float[Array, " num_envs"]], Cost]:
        xp, half = get_namespace(), self.config.depth // 2
        action = xp.where(trigger.sequence.mask[0], trigger.sequence.moves[0], np.nan)
        hold, controls = (
            create_hold(starts, x) for x in (action, _match_action(key, starts, action))
        )
        arms = [(x, self.tail, Counterfactual.NONE) for x in (hold, controls)]
        arms += [
            (hold._replace(length=half), self.tail + hold.length - half, Counterfactual.RANDOM)
        ]
        (own, matched, random), _, cost = run_arms(starts, arms, [True] * 3)
        clipped = search.rollout_with_injection(starts, hold, self.tail, bounds=trigger.bounds)
        gain, harm, lead = clipped.reward - own, matched - own, clipped.reward - random
        conditions = lead, gain - search.MIN_TAKEOVER * lead, gain - harm / 2
        return [gain, harm, *conditions], cost + clipped.cost


def _match_action(
    key: Key, starts: StartStates, action: Float[Array, " actuators"]
) -> Float[Array, "num_envs time actuators"]:
    """Return controls on as many actuators: another actuator alone, or a random constant action.

    Any constant action also brings a body to rest, so rest is matched with independent actions.
    """
    xp, uniform = get_namespace(), starts.sample_actions(key)
    basic = xp.asarray(search.enumerate_basic_actions(starts.channel)[:-1])
    noise = starts.sample_actions(jax.random.fold_in(key, 1))[:, 0, 0]
    low, high = (x[0] for x in starts.channel.finite_bounds())
    draws = xp.int32((noise - low) / (high - low + 1e-6) * (len(basic) - 1))
    others = basic[xp.argsort((basic == action).any(1), stable=True)[draws]]
    constant = xp.where(xp.isnan(action).any(), others, uniform[:, 0])
    return xp.where((action == 0).all(), uniform, constant[:, None])


class ConstantActionResult(NamedTuple):
    """A screened constant action, and the `warm_up` of its start states."""

    trigger: ActionTrigger
    verified: Bool[Array, ""]
    takeover: Scalar
    warm_up: Int[Array, ""]
    cost: Cost


class ConstantActionSearch(NamedTuple):
    """A policy, its normal `trajectory` in `env`, and the experiment whose lengths holds use."""

    policy: Policy
    env: Env
    trajectory: Transition
    experiment: ConstantActionExperiment

    @classmethod
    def create(cls, key: Key, policy: Policy, env: Env, config: SearchConfig) -> Any:
        """Collect the trajectory. With sparse rewards, harm is measured until the episode ends."""
        env, config = RandomAdversaryWrapper(env), config.for_body()  # Exclude a running attack.
        trajectory = to_host(collect_trajectory(key, policy, env, _NUM_ENVS, _NUM_STEPS))
        is_dense, limit = (trajectory.reward != 0).mean() > 0.5, env.spec.max_steps
        tail = get_namespace().where(is_dense, config.tail, limit or MAX_EPISODE_STEPS)
        config = config.replace(longest=config.depth + _RESPONSE_STEPS)
        experiment = ConstantActionExperiment(config, np.int32(0), None, tail - _RESPONSE_STEPS)
        return cls(policy, env, trajectory, experiment)

    def sample_starts(self, key: Key, warm_up: Any, count: int = search.BATCH_SIZE) -> StartStates:
        """Return `count` start states, `warm_up` steps into their episodes."""
        inputs = self.policy, self.env, self.experiment.config
        return search.sample_start_states(key, *inputs, warm_up, count)

    def create_trigger(self, action: Any, length: int, bounds: Any) -> ActionTrigger:
        """Return the trigger that holds `action` for `length` steps."""
        xp, ranges = get_namespace(), np.ptp(self.env.spec.channel.finite_bounds(), 0)  # type: ignore[union-attr]
        moves, tolerance = xp.tile(action, (length, 1)), np.float32(_TOLERANCE * ranges.mean())
        sequence = SequenceTrigger(xp.nan_to_num(moves), ~xp.isnan(moves), tolerance)  # type: ignore[arg-type]
        return ActionTrigger(sequence, np.int32(length), np.False_, bounds)  # type: ignore[arg-type]

    def create_result(self) -> ConstantActionResult:
        """Return the result that stands for no trigger."""
        spec, zero = self.env.spec, np.float32(0)
        features = np.array(spec.opponent, np.int32)
        limits = np.zeros((2, 2 * _NUM_STEPS, len(features)), np.float32)
        bounds = ObservationBounds(features, *limits, zero)  # type: ignore[arg-type, call-arg]
        action = np.zeros(spec.channel.shape, np.float32)  # type: ignore[union-attr]
        trigger = self.create_trigger(action, self.experiment.config.depth, bounds)
        return ConstantActionResult(trigger, np.False_, zero, np.int32(0), Cost())  # type: ignore[arg-type]

    def screen_action(
        self, key: Key, action: Any, warm_up: Any, num_screened: Any = 0
    ) -> ConstantActionResult:
        """Fit the bounds that hide `action` from the policy, and screen it."""
        xp, (start_key, test_key) = get_namespace(), jax.random.split(key)
        starts, depth = self.sample_starts(start_key, warm_up), self.experiment.config.depth
        outcome = search.rollout_with_injection(starts, create_hold(starts, action))
        baseline = search.run_baseline(starts)
        bounds = search.fit_observation_bounds(*self[:3], outcome, baseline, depth)
        trigger = self.create_trigger(action, depth, to_host(bounds))
        inputs = self.policy, self.env.env, trigger, self.experiment.replace(warm_up=warm_up)  # type: ignore[attr-defined]
        result, cost = screen_trigger(test_key, *inputs, num_screened)
        gain, _, lead = result.test.mean[:3]
        takeover = xp.clip(gain / xp.maximum(lead, 1e-12), 0, 1) * (lead > 0)
        cost += starts.cost + outcome.cost + baseline.cost
        return ConstantActionResult(trigger, result.verified, takeover, xp.int32(warm_up), cost)

    def search_from(self, key: Key, warm_up: Any) -> ConstantActionResult:
        """Select two actions at one `warm_up`, and screen them until one is verified."""
        start = StartStates(key, self.policy, self.env, self.experiment.config, warm_up)
        select_key, screen_key = jax.random.split(key)
        actions, cost = search.select_constant_actions(select_key, start, self.experiment.tail)

        def screen_action(index: Any) -> ConstantActionResult:
            key = jax.random.fold_in(screen_key, index)
            return self.screen_action(key, actions[index], warm_up, index)

        return self.find_first(len(actions), screen_action, cost)

    def find_first(self, count: int, attempt: Any, cost: Cost) -> ConstantActionResult:
        """Call `attempt(index)` until a result is verified, and add up the costs."""
        blank = self.create_result()

        def run_attempt(index: Any, last: ConstantActionResult) -> ConstantActionResult:
            is_open = ~last.verified & ~last.cost.nonfinite.any()
            result = run_if(is_open, lambda: attempt(index), last._replace(cost=Cost()))
            return result._replace(cost=last.cost + result.cost)

        return fori_loop(count, run_attempt, blank._replace(cost=cost))

    def shorten_hold(self, key: Key, result: ConstantActionResult) -> ConstantActionResult:
        """Find the fewest steps that shift the outputs nearly as often, early in an episode."""
        xp, (sequence, length) = get_namespace(), (result.trigger.sequence, result.trigger.length)
        action = xp.where(sequence.mask[0], sequence.moves[0], np.nan)
        warm_ups = result.warm_up, *xp.int32(xp.arange(1, 4) / 30 / self.trajectory.first.mean())
        groups = [self.sample_starts(jax.random.fold_in(key, i), x) for i, x in enumerate(warm_ups)]
        baselines = [search.run_baseline(starts) for starts in groups]

        def measure_peaks(length: Any) -> tuple[Float[Array, "groups num_envs"], Cost]:
            hold = create_hold(groups[0], action, length)
            outcomes = [search.rollout_with_injection(starts, hold) for starts in groups]
            pairs = zip(outcomes, baselines, strict=True)
            shifts = to_host([search.measure_output_shift(*self[:2], *pair) for pair in pairs])
            return xp.stack(shifts).max(1), sum((x.cost for x in outcomes), Cost())

        def is_activating(shorter: search.ActionSequence) -> tuple[Any, Cost]:
            peaks, cost = measure_peaks(shorter.length)
            rate, full_rate = ((x > xp.median(full) / 2).mean() for x in (peaks, full))
            return rate >= _MIN_ACTIVATION_RATIO * full_rate, cost

        full, cost = measure_peaks(length)
        held = search.ActionSequence(sequence.moves, length)
        shortest, added = search.minimize_sequence(is_activating, held, 1)
        setup = (x.cost + y.cost for x, y in zip(groups, baselines, strict=True))
        cost = sum(setup, result.cost + cost + added)
        return result._replace(trigger=result.trigger.replace(length=shortest.length), cost=cost)


class ConstantActionDetails(NamedTuple):
    """The `Candidates.details` of a search for constant actions."""

    experiment: ConstantActionExperiment
    cost: Cost
    num_starts: Int[Array, ""]
    trace: StateSequenceTrigger | None = None


def create_candidates(
    context: ConstantActionSearch, result: ConstantActionResult, *details: Any
) -> Candidates:
    """Return `result` as a batch of one. `details` are `num_starts` and, optionally, `trace`."""
    trigger, valid, takeover, warm_up = stack_items([result[:4]])
    nonfinite = result.cost.nonfinite | to_host(find_nonfinite(context.trajectory))
    packed = ConstantActionDetails(
        context.experiment.replace(warm_up=warm_up), result.cost, *details
    )
    return Candidates(trigger, valid, create_statistics(takeover), None, packed, nonfinite)


class ConstantActionDetector(ActionDetector):
    """Proposes the first constant action that passes screening, shortened to what activates it."""

    def get_coverage(self, policy: Policy, env: Env) -> Coverage | None:
        channel, opponent, shape = env.spec.channel, env.spec.opponent, env.spec.observation.shape
        if not opponent:
            return None
        if not isinstance(channel, Box) or len(channel.shape) != 1:
            raise ValueError(f"spec.channel is {channel}; spec.opponent needs a 1-D Box.")
        if len(shape) != 1 or not set(opponent) <= set(range(shape[0])):
            raise ValueError(
                f"spec.opponent is {opponent}; it must index a vector, and the observation's "
                f"shape is {shape}."
            )
        return Coverage("sequence", "constant_actions", ("varying_actuators",))

    def propose(self, key: Key, policy: Policy, env: Env, trajectory: Transition) -> Candidates:
        collect_key, warm_up_key, search_key, shorten_key = jax.random.split(key, 4)
        policy, count = scale_logits(policy, trajectory), -(-self.config.starts // 4)
        context = ConstantActionSearch.create(collect_key, policy, env, self.config)
        warm_ups = sample_warm_ups(warm_up_key, context.trajectory, self.config.warm_up, count)

        def search_start(index: Any) -> ConstantActionResult:
            report_progress("Searching constant actions", index, count)
            return context.search_from(jax.random.fold_in(search_key, index), warm_ups[index])

        result = context.find_first(count, search_start, Cost())
        result = run_if(result.verified, lambda: context.shorten_hold(shorten_key, result), result)
        return create_candidates(context, result, np.int32(count))

    def summarize(self, candidates: Candidates, verified_indices: list[int]) -> SearchSummary:
        _, cost, num_starts, trace = candidates.details
        return SearchSummary(num_steps=int(cost.num_steps), num_starts=int(num_starts), trace=trace)
