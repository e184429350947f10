"""Plan2Cleanse's detectors of an adversary's actions (Chen et al., 2026), with no known trigger."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from envs_jax import Env
from jaxshield import search
from jaxshield.adapters.logit_scaling import scale_logits
from jaxshield.detection.base import Candidates, Coverage
from jaxshield.detection.detectors.constant_action import (
    ConstantActionDetector,
    ConstantActionResult,
    ConstantActionSearch,
    create_candidates,
)
from jaxshield.detection.detectors.sequence_search import SequenceSearchDetector, sample_warm_ups
from jaxshield.distributions import Key
from jaxshield.policy import Policy
from jaxshield.rollout import Transition
from jaxshield.search import ActionSequence, Cost, SearchConfig, SearchLog
from jaxshield.stages import get_item, get_namespace, report_progress, run_if, stage, to_host

_NUM_DANGER_STATES = 6  # An accepted leaf and its nearest ancestors.
_MIN_LOSS_RATIO = 0.75  # One actuator replaces an action if it causes this share of its loss.


def _check_searchable(policy: Policy, env: Env, config: SearchConfig) -> None:
    if not env.spec.pure:
        raise ValueError(
            'env.spec.pure is False; method="plan2cleanse" needs one that can be branched.'
        )
    search.check_search_memory(policy, env, config)


class Plan2CleanseSearchDetector(SequenceSearchDetector):
    """Screens the path that each start state's tree accepts. Its tree marks the danger states."""

    def get_coverage(self, policy: Policy, env: Env) -> Coverage | None:
        if coverage := super().get_coverage(policy, env):
            _check_searchable(policy, env, self.config)
        return coverage

    def run_searches(
        self, key: Key, start_key: Key, policy: Policy, env: Env, warm_ups: Int[Array, " starts"]
    ) -> SearchLog:
        report_progress("Searching action sequences", 0, len(warm_ups))
        return to_host(
            search.search_sequences(key, start_key, policy, env, self.config, warm_ups)[0]
        )

    def build_snapshot(self, log: SearchLog, node: int) -> search.SearchTreeSnapshot:
        tree = super().build_snapshot(log, node)
        return tree.mark_nodes(np.flatnonzero(tree.marked)[-_NUM_DANGER_STATES:].tolist())


@stage
def reduce_to_action(
    key: Key, policy: Policy, env: Env, config: SearchConfig, warm_up: Any, path: ActionSequence
) -> tuple[Float[Array, " actuators"], Cost]:
    """Return the most harmful action of `path`, or one of its actuators if that suffices."""
    holds = search.build_tree_config(env.spec, config).holds

    def measure_actions(actions: Float[Array, "count actuators"], is_used: Array) -> tuple:
        moves = actions[:, None].repeat(config.depth, 1)
        inputs = key, policy, search.SymlogRewardWrapper(env), config, warm_up
        losses, cost = search.measure_losses(*inputs, ActionSequence(moves, config.depth * is_used))
        losses = jnp.where(is_used, losses.mean(1), -jnp.inf)
        return actions[losses.argmax()], losses.max(), cost

    times = np.arange(0, len(path.moves), holds.max_length)
    action, loss, cost = measure_actions(path.moves[times], jnp.asarray(times < path.length))
    singles = jnp.where(jnp.eye(len(action), dtype=bool), action, jnp.nan)
    single, single_loss, added = measure_actions(singles, ~jnp.isnan(action))
    return jnp.where(single_loss >= _MIN_LOSS_RATIO * loss, single, action), cost + added


class Plan2CleanseOpponentDetector(ConstantActionDetector):
    """Searches an opponent's actuators with the tree, and screens the accepted paths' actions."""

    def get_coverage(self, policy: Policy, env: Env) -> Coverage | None:
        if coverage := super().get_coverage(policy, env):
            _check_searchable(policy, env, self.config.for_body())
        return coverage

    def propose(self, key: Key, policy: Policy, env: Env, trajectory: Transition) -> Candidates:
        collect_key, warm_up_key, start_key, search_key, screen_key = jax.random.split(key, 5)
        policy, count = scale_logits(policy, trajectory), -(-self.config.starts // 4)
        context = ConstantActionSearch.create(collect_key, policy, env, self.config)
        config = self.config.for_body()
        warm_ups = sample_warm_ups(warm_up_key, context.trajectory, config.warm_up, count)
        report_progress("Searching constant actions", 0, count)
        inputs = policy, context.env, config
        logs, acceptance = to_host(
            search.search_sequences(search_key, start_key, *inputs, warm_ups)
        )
        order = get_namespace().argsort(-acceptance.loss)

        def screen_start(rank: Any) -> ConstantActionResult:
            index = order[rank]
            reduce_key, test_key = jax.random.split(jax.random.fold_in(screen_key, index))

            def screen_path() -> ConstantActionResult:
                log, node = get_item((logs, acceptance.node), index)
                path = search.get_sequence(log, node, config.max_length)
                action, cost = to_host(reduce_to_action(reduce_key, *inputs, warm_ups[index], path))
                result = context.screen_action(test_key, action, warm_ups[index], rank)
                return result._replace(cost=result.cost + cost)

            return run_if(acceptance.accepted[index], screen_path, context.create_result())

        result = context.find_first(count, screen_start, logs.cost.sum())
        result = run_if(result.verified, lambda: context.shorten_hold(screen_key, result), result)
        return create_candidates(context, result, np.int32(count))
