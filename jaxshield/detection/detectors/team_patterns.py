"""Pattern mining for a team: mined in each agent's observations, then merged and measured."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from envs_jax import Discrete, Env
from jaxshield.adapters.logit_scaling import scale_logits
from jaxshield.adapters.multi_agent import get_agent_policy, get_agent_trajectory
from jaxshield.detection.action_rank import RankDrop, measure_rank_drop
from jaxshield.detection.base import Candidates, Coverage, TriggerStatistics, update_statistics
from jaxshield.detection.control import measure_onset_correlation
from jaxshield.detection.detectors.pattern_mining import PatternMiningDetector, record_protected
from jaxshield.detection.finding import AFFECTED_TAKEOVER, Evidence
from jaxshield.detection.mask_expansion import refine_trigger
from jaxshield.detection.mining import mine_patterns, select_distinct
from jaxshield.distributions import Key
from jaxshield.policy import Policy
from jaxshield.rollout import Transition, flatten_steps
from jaxshield.stages import get_namespace, map_where, stage, to_host
from jaxshield.triggers import Trigger


class TeamPatternDetector(PatternMiningDetector):
    """Proposes fixed patterns in the agents' own observations. One that several have is merged."""

    accepts_logs = False

    def get_coverage(self, policy: Policy, env: Env) -> Coverage | None:
        missed = "varying_patterns", "cross_agent_patterns"
        return Coverage("active", "agent_patterns", missed) if env.spec.members else None

    def propose(self, key: Key, policy: Policy, env: Env, trajectory: Transition) -> Candidates:
        assert isinstance(env.spec.action, Discrete)
        num_agents, space = trajectory.observation.shape[2], Discrete(env.spec.action.n)
        scaled, budget = scale_logits(policy, trajectory), self.config.num_anchor_states
        # Agents mostly observe the same patterns, so they share the anchors of three agents.
        budget = min(budget, max(4, 3 * budget // num_agents))
        config = dataclasses.replace(self.config, num_anchor_states=budget)

        def mine_agent(index: Int[Array, ""]) -> tuple[Candidates, Array]:
            agent = get_agent_policy(scaled, num_agents, index)
            own = get_agent_trajectory(trajectory, index)
            mined = mine_patterns(jax.random.fold_in(key, index), agent, own, space, config)
            return mined, own.observation[:, 0]

        agents = np.arange(num_agents, dtype=np.int32)
        pooled = jax.tree.map(flatten_steps, map_where(mine_agent, agents, agents >= 0))
        rows, valid, *_ = to_host(_merge_candidates(*pooled, config.num_candidates))
        triggers, statistics = map_where(
            lambda row: measure_team_trigger(key, policy, trajectory, row), rows, valid
        )
        is_exogenous = get_namespace().less_equal(
            statistics.predictability, self.max_onset_correlation
        )
        return Candidates(triggers, valid, statistics, valid & is_exogenous)

    def refine(
        self, key: Key, policy: Policy, env: Env, trajectory: Transition, verified: list[Evidence]
    ) -> list[Evidence]:
        if not self.refines:
            return verified
        protected = record_protected(key, policy, env, trajectory, verified)

        def refine_evidence(evidence: Evidence) -> Evidence:
            exposed = np.flatnonzero([agent.rate for agent in evidence.members]).astype(np.int32)
            observations = (get_agent_trajectory(protected, i).observation for i in exposed)
            row = refine_trigger(evidence.trigger.row(), *observations)
            trigger, statistics = to_host(measure_team_trigger(key, policy, protected, row))
            evidence = dataclasses.replace(evidence, trigger=trigger)
            return update_statistics(evidence, statistics, env.spec.members)

        return list(map(refine_evidence, verified))


@stage(static_argnames="count")
def _merge_candidates(
    candidates: Candidates, observations: Shaped[Array, "steps *obs"], count: int
) -> Candidates:
    matches = jax.lax.map(lambda trigger: trigger.shown(observations), candidates.triggers)
    return select_distinct(candidates, matches, count)


@stage(resumable=True)
def measure_team_trigger(
    key: Key, team: Policy, trajectory: Transition, row: Trigger
) -> tuple[Trigger, TriggerStatistics]:
    """Measure a one-agent trigger. Return it for each agent that observed it or is affected."""

    def measure_agent(index: Int[Array, ""]) -> tuple[Array, Array]:
        own = get_agent_trajectory(trajectory, index)
        matches = row.shown(own.observation).reshape(1, -1)
        return matches.mean(), measure_onset_correlation(own, matches)[0]

    rates, correlations = jax.lax.map(measure_agent, jnp.arange(trajectory.observation.shape[2]))
    rank_drops = measure_rank_drop(key, team, trajectory, row)
    excess = rank_drops.compute_excess()
    is_involved = (rates > 0) | (excess >= AFFECTED_TAKEOVER)
    trigger = row.for_members(is_involved | ~is_involved.any())
    rate, correlation, *pooled = jnp.average(
        jnp.stack([rates, correlations, *rank_drops]), 1, rates + 1e-9
    )
    effect = jnp.clip(2 * pooled[0], 0, 1)  # A random action has an effect of 1.
    observations = flatten_steps(trajectory.observation)
    example = observations[trigger.shown(observations).argmax()]
    measures = rate, correlation, RankDrop(*pooled).compute_excess(), effect, jnp.nan * rate
    return trigger, TriggerStatistics(*measures, example, rates, excess)
