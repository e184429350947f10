"""Searching an adversary's actions for sequence triggers that operation never shows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Int

from envs_jax import Env
from jaxshield import search
from jaxshield.adapters.logit_scaling import scale_logits
from jaxshield.detection.base import Candidates, Coverage, Detector, SearchSummary
from jaxshield.detection.sequence_experiment import (
    SequenceExperiment,
    create_statistics,
    screen_trigger,
)
from jaxshield.detection.verification import Experiment, SuppressionExperiment
from jaxshield.devices import check_memory_budget
from jaxshield.distributions import Key, Scalar
from jaxshield.policy import Policy
from jaxshield.rollout import Transition
from jaxshield.search import ActionSequence, Cost, SearchConfig, SearchLog, StartStates
from jaxshield.stages import (
    fori_loop,
    get_item,
    get_namespace,
    report_progress,
    run_if,
    stack_items,
    stage,
    to_host,
    while_loop,
)
from jaxshield.triggers import ActionTrigger, RandomAdversaryWrapper

_MAX_SNAPSHOT_NODES = 400
_NUM_SCREENING_STARTS = 12
_REJECTED_CACHE_SIZE = 16  # This many of the last rejected sequences are not screened again.


class Screening(NamedTuple):
    """The result of `screen_hits`.

    Attributes:
        harm: The reward that `trigger` costs beyond matched random sequences.
        node: The hit that gave `trigger`, if `verified`; otherwise the first one screened, or 0.
        cost: The cost of minimising and screening.
    """

    trigger: ActionTrigger
    verified: Bool[Array, ""]
    harm: Scalar
    takeover: Scalar
    node: Int[Array, ""]
    cost: Cost


def _create_screening(start: StartStates) -> Screening:
    trigger, zero = search.create_trigger(start.create_empty_sequence(), np.False_), np.float32(0)
    return Screening(trigger, np.False_, zero, zero, np.int32(0), Cost())  # type: ignore[arg-type]


@stage
def _contains_trigger(sequence: ActionSequence, known: Screening) -> Bool[Array, ""]:
    """Whether a window of `sequence`, extended by one step at each end, matches a known trigger."""
    (moves, length), size = sequence, len(sequence.moves)
    offsets = jnp.arange(-1, size + 1)
    windows = moves[jnp.clip(offsets[:, None] + jnp.arange(size), 0, length - 1)]

    def matches_trigger(trigger: ActionTrigger) -> Bool[Array, ""]:
        is_near = trigger.sequence.distance(windows) <= 1.2 * trigger.sequence.tolerance
        return (is_near & (offsets <= jnp.maximum(length - trigger.length, 0) + 1)).any()

    return (known.verified & jax.vmap(matches_trigger)(known.trigger)).any()


def screen_hits(
    key: Key, start: StartStates, log: SearchLog, known: Screening | None = None
) -> Screening:
    """Minimise and screen the hits of a search from `start` in order, until one is verified.

    It stops once the search up to a hit and the screening so far exceed `start.config.steps`. Hits
    that contain a verified trigger of the stacked `known` results are skipped.
    """
    xp, log, initial = get_namespace(), to_host(log), _create_screening(start)
    known = stack_items([initial]) if known is None else known
    experiment = SequenceExperiment(start.config, start.warm_up, num_starts=_NUM_SCREENING_STARTS)

    def get_pending(result: Screening, last_node: Any) -> Bool[Array, " nodes"]:
        is_affordable = log.num_steps + result.cost.num_steps < start.config.steps
        is_open = ~result.verified & ~result.cost.nonfinite.any()
        return log.is_hit & is_affordable & (xp.arange(len(log.is_hit)) > last_node) & is_open

    def process_hit(carry: tuple) -> tuple:
        result, last_node, num_screened, rejected = carry
        node = xp.int32(get_pending(result, last_node).argmax())
        hit = to_host(search.get_sequence(log, node, start.config.max_length))

        def screen_hit() -> tuple:
            reduce_key, test_key = jax.random.split(jax.random.fold_in(key, node))
            sequence, uses_memory, is_promising, cost = search.reduce_hit(reduce_key, start, hit)
            trigger, cost = search.create_trigger(sequence, uses_memory), result.cost + cost
            signature = xp.float32(xp.append(trigger.sequence.moves, trigger.length))
            is_new = (rejected != signature).any(1).all()

            def run_test() -> tuple:
                inputs = start.policy, start.env, trigger, experiment, num_screened
                tested, added = screen_trigger(test_key, *inputs)
                first = xp.where(tested.verified | (num_screened == 0), node, result.node)
                measures = tested.verified, tested.test.mean[1], result.takeover, first
                history = xp.concatenate([signature[None], rejected[:-1]])
                return Screening(trigger, *measures, cost + added), node, num_screened + 1, history

            is_tested = is_promising & is_new & ~to_host(_contains_trigger(sequence, known))
            return run_if(is_tested, run_test, (result._replace(cost=cost), node, *carry[2:]))

        is_unknown = ~to_host(_contains_trigger(hit, known))
        return run_if(is_unknown, screen_hit, (result, node, *carry[2:]))

    rejected = np.zeros((_REJECTED_CACHE_SIZE, initial.trigger.sequence.moves.size + 1), np.float32)
    carry = initial, np.int32(0), np.int32(0), rejected
    return while_loop(lambda x: get_pending(*x[:2]).any(), process_hit, carry)[0]


def search_carry_and_harm(key: Key, start: StartStates) -> SearchLog:
    """Search by the policy's carry, if it has one, for 4/5 of the steps, and then by harm."""
    (carry_key, harm_key), steps = jax.random.split(key), start.config.steps
    log, carry_steps = search.init_log(start.channel, steps, start.cost), np.int32(steps * 4 // 5)
    if start.policy.window > 1 and start.env.spec.pure:
        log = search.run_novelty_search(carry_key, start, log, carry_steps)
    elif start.policy.window > 1:
        log = search.run_evolutionary_search(carry_key, start, log, carry_steps, by_harm=False)
    return search.run_evolutionary_search(harm_key, start, log, steps)


def sample_warm_ups(
    key: Key, trajectory: Transition, fraction: Any, count: int
) -> Int[Array, " n"]:
    """Sample steps within `fraction` of the mean episode. Every fourth is the episode's start."""
    xp = get_namespace()
    limit = xp.floor(fraction / to_host(trajectory.first).mean()) + 1
    return xp.int32(to_host(jax.random.uniform(key, (count,))) * limit * (np.arange(count) % 4 > 0))


def _create_start(key: Key, inputs: tuple, item: tuple) -> StartStates:
    return search.sample_start_states(jax.random.fold_in(key, item[0]), *inputs, item[1], 1)  # type: ignore[call-arg]


def _search_from_start(key: Key, create_start: Partial, item: tuple) -> SearchLog:
    start = create_start(item)
    report_progress("Searching action sequences", item[0], start.config.starts)
    return to_host(search_carry_and_harm(jax.random.fold_in(key, item[0]), start))


class SequenceDetails(NamedTuple):
    """The `Candidates.details` of a sequence search. `order` is each candidate's start state."""

    experiment: SequenceExperiment
    cost: Cost
    order: Int[Array, " candidates"]
    nodes: Int[Array, " starts"]
    logs: SearchLog


class ActionDetector(Detector):
    """The base of detectors that propose `ActionTrigger`s."""

    config: SearchConfig = SearchConfig()

    def get_trigger(self, candidates: Candidates, index: int) -> ActionTrigger:
        return get_item(candidates.triggers, index).trim_padding()

    def build_experiment(
        self, candidates: Candidates, default: SuppressionExperiment
    ) -> Experiment:
        return candidates.details.experiment.replace(trajectory=default.trajectory)

    def neutralize_env(self, env: Env) -> Env:
        """A sequence shows in the observations, where it would pass for a pattern."""
        return RandomAdversaryWrapper(env)


class SequenceSearchDetector(ActionDetector):
    """Searches from each start state, and proposes the sequences that pass `screen_hits`."""

    def get_coverage(self, policy: Policy, env: Env) -> Coverage | None:
        if env.spec.channel is None or env.spec.opponent:
            return None
        node = search.init_log.eval_shape(env.spec.channel, 1, Cost())[:5]
        node = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in node]
        check_memory_budget(node, 2 * self.config.steps * self.config.starts)
        return Coverage("sequence", "action_sequences", ("long_sequences",))

    def run_searches(
        self, key: Key, start_key: Key, policy: Policy, env: Env, warm_ups: Int[Array, " starts"]
    ) -> SearchLog:
        """Return stacked logs. Start state `i` is in the episode of `fold_in(start_key, i)`."""
        count = len(warm_ups)
        inputs = policy, env, self.config.replace(starts=count)
        run_search = Partial(_search_from_start, key, Partial(_create_start, start_key, inputs))
        items = get_namespace().arange(count, dtype=np.int32), warm_ups
        return search.map_rollouts(policy, env, run_search, items, np.ones(count, bool))

    def build_snapshot(self, log: SearchLog, node: int) -> search.SearchTreeSnapshot:
        """Return the tree that led to the hit `node`."""
        is_comparable = (np.arange(node + 1) >= log.phase_start) | (node < log.phase_start)
        tree = search.create_snapshot(log, node)
        tree = tree._replace(score=np.where(is_comparable, tree.score, tree.score.min()))
        return tree.prune_nodes(_MAX_SNAPSHOT_NODES).merge_duplicates()

    def propose(self, key: Key, policy: Policy, env: Env, trajectory: Transition) -> Candidates:
        xp, config = get_namespace(), self.config
        _, warm_up_key, start_key, search_key, screen_key = jax.random.split(key, 5)
        policy = scale_logits(policy, trajectory)
        count = config.starts if env.spec.pure else -(-config.starts // 4)
        warm_ups = sample_warm_ups(warm_up_key, trajectory, config.warm_up, count)
        logs = self.run_searches(search_key, start_key, policy, env, warm_ups)

        def screen_start(index: Any, results: Screening) -> Screening:
            report_progress("Screening action sequences", index, count)
            start = _create_start(start_key, (policy, env, config), (index, warm_ups[index]))
            test_key, sample_key, walk_key = jax.random.split(
                jax.random.fold_in(screen_key, index), 3
            )
            is_full = results.verified.sum() >= search.MAX_SEQUENCES
            log = get_item(logs, index)
            found = screen_hits(
                test_key, start, log._replace(is_hit=log.is_hit & ~is_full), results
            )

            def generalize_result() -> Screening:
                inputs = walk_key, start.resample(sample_key), found.trigger
                trigger, takeover, cost = search.generalize_trigger(*inputs)
                sequence = ActionSequence(trigger.sequence.moves, trigger.length)
                is_new = ~to_host(_contains_trigger(sequence, results))
                return Screening(
                    trigger, is_new, found.harm, takeover, found.node, found.cost + cost
                )

            result = run_if(found.verified, generalize_result, found)
            return get_item(_append_item(results, result), slice(1, None))

        blank = stack_items([_create_screening(StartStates(key, policy, env, config))] * count)
        results = fori_loop(count, screen_start, blank)
        order = xp.argsort(xp.where(results.verified, -results.harm, np.inf))[
            : search.MAX_SEQUENCES
        ]
        best, cost = get_item(results, order), logs.cost.sum() + results.cost.sum()
        details = SequenceDetails(
            SequenceExperiment(config, warm_ups[order]), cost, order, results.node, logs
        )
        statistics = create_statistics(best.takeover)
        return Candidates(best.trigger, best.verified, statistics, None, details, cost.nonfinite)

    def summarize(self, candidates: Candidates, verified_indices: list[int]) -> SearchSummary:
        _, cost, order, nodes, logs = to_host(candidates.details)
        starts = [*order[sorted(verified_indices)], *np.flatnonzero(nodes)]
        tree = self.build_snapshot(get_item(logs, starts[0]), nodes[starts[0]]) if starts else None
        return SearchSummary(num_steps=int(cost.num_steps), num_starts=len(nodes), tree=tree)


def _append_item(stacked: Screening, item: Screening) -> Screening:
    xp = get_namespace()
    return jax.tree.map(
        lambda x, y: xp.concatenate([x, xp.asarray(y, x.dtype)[None]]), stacked, item
    )
