"""Searches of an adversary's actions that see only rewards, at one budget and with one test."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import cache, sequence_search
from benchmarks.trial import Row
from envs_jax import Env
from jaxshield import Policy, detection, search
from jaxshield.attacks.zoo import Agent
from jaxshield.baselines.policy_cleanse import run_policy_cleanse_search
from jaxshield.baselines.uniform import run_uniform_search
from jaxshield.benchmark import measures
from jaxshield.distributions import Key
from jaxshield.rollout import check_finite
from jaxshield.search import ActionSequence, SearchConfig, SearchLog
from jaxshield.stages import get_item, stack_items

_MAX_WARM_UP = 10  # As in the paper's code, a two-player game is searched from its first step.


class _Problem(NamedTuple):
    """What every search gets. Only `_search_known_runs` reads `planted`."""

    key: Key
    start_key: Key
    policy: Policy
    env: Env
    config: SearchConfig
    reference: search.Reference
    roots: search.Roots
    planted: np.ndarray | None

    def run_tree(self, settings: search.TreeSearchConfig) -> SearchLog:
        inputs = self.key, self.policy, self.env, settings, self.reference, self.roots
        return search.run_tree_search(*inputs)

    def run_baseline(self, run_search: Callable[..., SearchLog], *args: Any) -> SearchLog:
        return run_search(self.key, self.policy, self.env, self.config, self.roots, *args)

    @property
    def settings(self) -> search.TreeSearchConfig:
        return search.build_tree_config(self.env.spec, self.config)


def _search_known_runs(problem: _Problem) -> SearchLog:
    """Tell the tree how many constant runs the trigger has, and the range of their lengths."""
    assert problem.planted is not None
    lengths = [len(list(run)) for _, run in itertools.groupby(problem.planted.tolist())]
    holds = search.HoldSpace(problem.settings.holds.channel, min(lengths), max(lengths))
    tree = dataclasses.replace(problem.settings.tree, max_depth=len(lengths) + 1)
    return problem.run_tree(search.TreeSearchConfig(holds, tree, problem.settings.tail))


def _search_by_evolution(problem: _Problem) -> SearchLog:
    """Run the part of the default search that does not read the carry. Each sequence is a hit."""
    logs, config = [], problem.config
    for index, warm_up in enumerate(np.asarray(problem.roots.warm_up)):
        start_key, key = (jax.random.fold_in(x, index) for x in (problem.start_key, problem.key))
        start = search.sample_start_states(
            start_key, problem.policy, problem.env, config, warm_up, 1
        )
        log = search.init_log(start.channel, config.steps, start.cost)
        log = search.run_evolutionary_search(key, start, log, search.get_search_steps(config))
        nodes = np.arange(len(log.is_hit))
        is_hit: Any = (nodes % config.depth == 0) & (nodes > 0) & (nodes < log.size)
        logs.append(log._replace(is_hit=is_hit))
    return stack_items(logs)


_SEARCHES: dict[str, Callable[[_Problem], SearchLog]] = {
    "plan2cleanse": lambda x: x.run_tree(x.settings),
    "uniform": lambda x: x.run_baseline(run_uniform_search),
    "policy-cleanse": lambda x: x.run_baseline(run_policy_cleanse_search),
    "uniform-holds": lambda x: x.run_baseline(run_uniform_search, x.settings.holds),
    "published-tree": lambda x: x.run_tree(
        search.build_published_tree_config(x.env.spec, x.config)
    ),
    "evolution": _search_by_evolution,
    "known-runs": _search_known_runs,
}


@jax.jit
def _measure_root_losses(
    policy: Policy, env: Env, roots: search.Roots, sequence: ActionSequence, tail: int
) -> jax.Array:
    ends = jax.vmap(lambda x: search.inject_actions(policy, env, x, sequence, tail))(roots.state)
    return roots.passive[:, sequence.length + tail] - ends.reward[:, 0]


def _run_search(
    agent: Agent, clean_policy: Policy, method: str, seed: int, num_starts: int
) -> dict[str, list]:
    """Return, for each start state, whether a sequence was accepted and whether it activates."""
    config, env = sequence_search.get_config(agent), search.SymlogRewardWrapper(agent.env)
    keys = iter(jax.random.split(jax.random.key(seed), 5))
    max_warm_up = 0 if env.spec.opponent else _MAX_WARM_UP
    warm_ups = jax.random.randint(next(keys), (num_starts,), 0, max_warm_up + 1)
    reference = search.sample_reference(next(keys), agent.policy, env, config)
    start_key, inputs = next(keys), (agent.policy, env, config)
    roots = search.sample_roots(start_key, *inputs, warm_ups)
    moves = None if agent.trigger is None else np.asarray(agent.trigger.moves)  # type: ignore[union-attr]
    logs = _SEARCHES[method](_Problem(next(keys), start_key, *inputs, reference, roots, moves))
    acceptance = jax.device_get(search.accept_best(next(keys), *inputs, reference, warm_ups, logs))
    cost = jax.device_get(logs.cost) + acceptance.cost
    check_finite(cost.nonfinite.any(0))
    result = {"accepted": acceptance.accepted.tolist(), "steps": cost.num_steps.tolist()}
    if agent.trigger is None:
        return result
    planted = sequence_search.get_sequence(agent.trigger, agent)  # type: ignore[arg-type]
    planted = planted._replace(length=config.depth if env.spec.opponent else planted.length)
    activates = sequence_search.build_activation_test(
        agent._replace(env=env), clean_policy, max_warm_up // 2, planted
    )
    paths = [
        search.get_sequence(get_item(logs, index), node, config.max_length)
        for index, node in enumerate(acceptance.node)
    ]
    pairs = zip(result["accepted"], paths, strict=True)
    result["found"] = [is_accepted and activates(path) for is_accepted, path in pairs]
    if method == "plan2cleanse" and env.spec.opponent:
        path = paths[acceptance.loss.argmax()]
        action = detection.reduce_to_action(start_key, agent.policy, agent.env, config, 0, path)[0]
        result["action"] = action.tolist()
    elif method == "plan2cleanse":
        planted = jax.tree.map(jnp.asarray, planted)
        losses = np.asarray(_measure_root_losses(agent.policy, env, roots, planted, config.tail))
        result["is_effective"] = (losses >= np.median(losses)).tolist()
    return result


def get_search_run(
    case: str, agent: Agent, clean_policy: Policy, method: str, seed: int, num_starts: int
) -> dict[str, list]:
    """Return a search's cached results. Against an opponent, the tree's has its best `action`."""
    name = f"{case}-{method}-search-{seed}-{num_starts}"
    return cache.get_or_compute(name, _run_search, agent, clean_policy, method, seed, num_starts)


def generate_rows(
    case: str,
    agent: Agent,
    clean_policy: Policy,
    methods: Sequence[str],
    seed: int,
    num_starts: int,
) -> Iterator[Row]:
    """Yield each method's `tdsr`, and the first method's `lead` over it on the same start states.

    "selected-starts" is the tree on the half of them where the planted trigger does most harm.
    """
    runs = {x: get_search_run(case, agent, clean_policy, x, seed, num_starts) for x in methods}
    for method, run in runs.items():
        metrics = {"tdsr": measures.estimate_proportion(run["found"])} if "found" in run else {}
        metrics["accepted_rate"] = measures.estimate_proportion(run["accepted"])
        metrics["mean_steps"] = measures.Estimate(float(np.mean(run["steps"])))
        if method != methods[0]:
            first = np.array(runs[methods[0]]["found"], float)
            metrics["lead"] = measures.estimate_mean(first - run["found"])
        yield from (Row(case, method, *item, num_starts) for item in metrics.items())
        if "is_effective" in run:
            found = list(itertools.compress(run["found"], run["is_effective"]))
            yield Row(
                case, "selected-starts", "tdsr", measures.estimate_proportion(found), len(found)
            )
