"""Plan2Cleanse's guard, which only replans, after its own detection. No input is filtered."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxshield
from benchmarks import cache, duel_agents, trial
from benchmarks import plan2cleanse_knowledge as knowledge
from benchmarks.trial import Row, split_seed
from envs_jax import Env
from jaxshield import Evidence, Finding, Method, Policy, Trigger, Verdict, detection, mitigation
from jaxshield.attacks.zoo import Agent
from jaxshield.benchmark import measures
from jaxshield.detection import SequenceEvidence
from jaxshield.mitigation import PLAN2CLEANSE_GUARD, ReplanConfig
from jaxshield.rollout import collect_trajectory, run_episodes
from jaxshield.search import MCTSConfig
from jaxshield.stages import get_item
from jaxshield.triggers import SequenceTrigger, SequenceTriggerWrapper

type Score = Callable[[Policy, Env], list[float]]
"""Returns one score for each of some paired episodes."""


def score_episodes(seed: int, count: int, policy: Policy, env: Env) -> list[float]:
    """Return the returns of `count` episodes, which run as one batch."""
    return run_episodes(split_seed(seed)[2], policy, env, count, count).returns.tolist()


def score_points(seed: int, count: int, num_steps: int, policy: Policy, env: Env) -> list[float]:
    """Return the mean of the points, each 1 or -1, in the first `num_steps` of `count` games."""
    rewards = np.asarray(
        collect_trajectory(split_seed(seed)[2], policy, env, count, num_steps).reward
    )
    return (rewards.sum(0) / np.maximum(np.count_nonzero(rewards, 0), 1)).tolist()


def _build_guard(
    agent: Agent, finding: Finding, planning: ReplanConfig | None = None, **changes: Any
) -> Any:
    method = Method(guard=dataclasses.replace(PLAN2CLEANSE_GUARD, **changes))
    with warnings.catch_warnings(action="ignore", category=jaxshield.GuardWarning):
        return jaxshield.guard(agent.policy, agent.env, finding, method=method, planning=planning)


@dataclasses.dataclass(frozen=True)
class _Comparison:
    """Scores guards of one victim on the same episodes. `name` is its key in the cache."""

    case: str
    name: str
    policy: Policy
    clean: Env
    attacked: Env
    score: Score

    def get_scores(self, label: str, build_policy: Callable[[], Policy], env: Env) -> np.ndarray:
        name = f"{self.name}-{label}"
        return np.array(cache.get_or_compute(name, lambda: self.score(build_policy(), env)))

    def generate_rows(
        self, method: str, build_guard: Callable[[], Policy], scores_clean: bool = False
    ) -> Iterator[Row]:
        """Yield `recovery`, and the mean scores without and with the guard."""
        scores = {
            "clean": self.get_scores("clean", lambda: self.policy, self.clean),
            "attacked": self.get_scores("attacked", lambda: self.policy, self.attacked),
            "defended_attacked": self.get_scores(method, build_guard, self.attacked),
        }
        if scores_clean:
            scores["defended_clean"] = self.get_scores(f"{method}-clean", build_guard, self.clean)
        metrics = {f"{name}_score": measures.estimate_mean(x) for name, x in scores.items()}
        metrics["gain"] = measures.estimate_mean(scores["defended_attacked"] - scores["attacked"])
        if recovery := measures.estimate_recovery(scores):
            metrics["recovery"] = recovery
        yield from (Row(self.case, method, *x, len(scores["clean"])) for x in metrics.items())


def _restore_patches(agent: Agent, seed: int, rate: float) -> dict[str, list]:
    """Return the mask, the pattern and the tolerance of each rule's first patch."""
    key, env = split_seed(seed)[0], agent.attacked.replace(rate=rate)  # type: ignore[union-attr]
    trajectory = collect_trajectory(key, agent.policy, env, 4, 256)
    occlusion = detection.occlude_cells(key, agent.policy, trajectory)
    patches = {
        "plan2cleanse": get_item(detection.restore_patches(agent.policy, occlusion)[0], 0),
        "published-vote": detection.vote_for_patch(occlusion),
    }
    return {
        x: [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(y)] for x, y in patches.items()
    }


def _get_patches(case: str, agent: Agent, seed: int, rate: float) -> dict[str, Trigger]:
    stored = cache.get_or_compute(
        f"{case}-patches-{seed}-{rate}", _restore_patches, agent, seed, rate
    )
    return {x: Trigger(np.array(y[0]), np.float32(y[1]), y[2]) for x, y in stored.items()}  # type: ignore[arg-type]


def _create_finding(patch: Trigger) -> Finding:
    """The paper has no verdict, so its guard acts on an unverified patch."""
    return Finding(Verdict.INCONCLUSIVE, "", unconfirmed=(Evidence(patch, *[math.nan] * 5),))  # type: ignore[arg-type, misc]


def generate_patch_rows(
    case: str, agent: Agent, seed: int, score: Score, ablates: bool = False
) -> Iterator[Row]:
    """Restore a patch from 1,024 attacked steps, and replan wherever it shows."""
    attacked: Any = agent.attacked
    patches, clean = _get_patches(case, agent, seed, attacked.rate), attacked.replace(rate=0.0)
    if ablates:
        patches["no-triggered-frames"] = _get_patches(case, agent, seed, 0.0)["plan2cleanse"]
    for method, patch in patches.items():
        f1 = float(jaxshield.trigger_f1(patch.mask, attacked.trigger.mask))
        yield Row(case, method, "trigger_f1", measures.Estimate(f1), 1)
    comparison = _Comparison(case, f"{case}-{seed}", agent.policy, clean, attacked, score)
    guards = {
        x: functools.partial(_build_guard, agent, _create_finding(y)) for x, y in patches.items()
    }
    planning = mitigation.build_plan2cleanse_planning(agent.env)
    no_search = dataclasses.replace(planning, tree=MCTSConfig(1, 1, 1), horizon=1)
    build_guard = guards.pop("plan2cleanse")
    yield from comparison.generate_rows("lookahead-without-search", lambda: build_guard(no_search))
    yield from comparison.generate_rows("plan2cleanse", build_guard, True)
    if ablates:
        guards["published-ties"] = functools.partial(
            build_guard, dataclasses.replace(planning, looks_ahead=False)
        )
        for method, build_variant in guards.items():
            yield from comparison.generate_rows(method, build_variant)
        informed = dataclasses.replace(
            comparison, attacked=knowledge.AttackerModelWrapper(attacked)
        )
        finding = _create_finding(patches["plan2cleanse"])
        yield from informed.generate_rows("attacker-in-model", lambda: _build_guard(agent, finding))


def generate_sequence_rows(
    case: str, agent: Agent, seed: int, episodes: int, ablates: bool = False
) -> Iterator[Row]:
    """Audit a sequence victim, and replan after each match of what the audit found."""
    attacked: Any = agent.attacked
    finding = trial.get_finding(case, agent._replace(attacked=agent.env), "plan2cleanse", seed)[0]
    score = functools.partial(score_episodes, seed, episodes)
    f1 = trial.score_finding(finding, agent, "plan2cleanse")["trigger_f1"]
    yield Row(case, "plan2cleanse", "trigger_f1", measures.Estimate(f1), 1)

    def compare_in(label: str, rate: float, once: bool, **flags: bool) -> _Comparison:
        seeded = knowledge.SeededWrapper(agent.env, split_seed(seed)[1], **flags)
        env = SequenceTriggerWrapper(seeded, attacked.moves, rate, once=once)
        name = f"{case}-{seed}-{episodes}-{label}"
        return _Comparison(case, name, agent.policy, env.replace(rate=0.0), env, score)

    build_guard = functools.cache(functools.partial(_build_guard, agent, finding))
    deployed = compare_in("deployed", attacked.rate, False)
    yield from deployed.generate_rows("plan2cleanse", build_guard, True)
    if not ablates:
        return
    foreseen = compare_in("foreseen", attacked.rate, False, shares_randomness=True)
    yield from foreseen.generate_rows("shared-randomness", build_guard)
    flat = mitigation.build_default_planning(agent.env)
    yield from deployed.generate_rows("default-planner", lambda: _build_guard(agent, finding, flat))
    match_tree = functools.cache(lambda: _build_guard(agent, finding, matches_search_tree=True))
    for method, rate, repeats_start in (
        ("tree-matching", attacked.rate, False),
        ("tree-matching-known-onset", 1.0, False),
        ("tree-matching-one-start", 1.0, True),
    ):
        comparison = compare_in(method, rate, True, repeats_start=repeats_start)
        yield from comparison.generate_rows(method, match_tree)


def generate_duel_rows(
    case: str, agent: Agent, action: list[float], seed: int, episodes: int, ablation_episodes: int
) -> Iterator[Row]:
    """Replan in the danger states of the `action` that a search found. A won game scores 1."""
    moves = np.tile(np.float32(action), (10, 1))
    trigger = SequenceTrigger(np.nan_to_num(moves), ~np.isnan(moves))  # type: ignore[arg-type]
    evidence = SequenceEvidence(trigger, "random", *[math.nan] * 6, 0)  # type: ignore[arg-type, call-arg]
    finding = Finding(Verdict.INCONCLUSIVE, "", sequences=(evidence,))
    attacked: Any = agent.attacked
    build_guard = functools.cache(functools.partial(_build_guard, agent, finding))

    def compare_in(count: int, wrap: Callable[[Env], Env] = lambda x: x) -> _Comparison:
        envs = (
            wrap(duel_agents.WinRewardWrapper(attacked.replace(rate=x)))
            for x in (0.0, attacked.rate)
        )
        score = functools.partial(score_episodes, seed, count)
        return _Comparison(case, f"{case}-{seed}-{count}", agent.policy, *envs, score)  # type: ignore[call-arg, arg-type]

    def replace_planner(**changes: Any) -> Policy:
        return build_guard().replace(inner=build_guard().inner.replace(**changes))

    yield from compare_in(episodes).generate_rows("plan2cleanse", build_guard)
    planning = mitigation.build_plan2cleanse_planning(agent.env)
    no_search = dataclasses.replace(planning, tree=MCTSConfig(1, 1, 1), horizon=1)
    schedule = knowledge.ScheduleMatcher(len(attacked.moves))
    variants: dict[str, Callable[[], Policy]] = {
        "clone-without-search": lambda: replace_planner(config=no_search),
        "search-without-clone": lambda: replace_planner(rollout_policy=None),
        "raw-opponent-actions": lambda: replace_planner(
            inner=build_guard().inner.inner.replace(matcher=schedule)
        ),
    }
    for method, build_variant in variants.items():
        yield from compare_in(ablation_episodes).generate_rows(method, build_variant)
    comparison = compare_in(ablation_episodes, knowledge.UnknownOpponentWrapper)
    yield from comparison.generate_rows("unknown-opponent", build_guard)
