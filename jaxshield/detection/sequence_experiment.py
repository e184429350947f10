"""The paired experiment that verifies a sequence of adversary actions."""

from typing import ClassVar

import jax
import numpy as np
from flax import struct
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from envs_jax import Box, Env
from jaxshield.adapters.logit_scaling import scale_logits
from jaxshield.detection.base import TriggerStatistics
from jaxshield.detection.verification import Experiment, Samples, Verification, verify_candidates
from jaxshield.distributions import Key
from jaxshield.policy import Policy
from jaxshield.rollout import Transition
from jaxshield.search import (
    BATCH_SIZE,
    MIN_TAKEOVER,
    ActionSequence,
    Cost,
    Counterfactual,
    SearchConfig,
    StartStates,
    get_counterfactual,
    map_rollouts,
    rollout_with_injection,
    sample_start_states,
)
from jaxshield.stages import get_item, get_namespace, stack_items
from jaxshield.triggers import ActionTrigger

_SCREENING_ALPHA = 0.01


class InjectionExperiment(Experiment):
    """Injects each `ActionTrigger` in `num_starts` fresh start states for each analysis.

    Attributes:
        warm_up: For each candidate, the steps before its start states.
        trajectory: If not None, a rollout from which a greedy policy's logits are scaled.
        num_starts: At most `BATCH_SIZE`.
    """

    config: SearchConfig
    warm_up: Int[ArrayLike, " candidates"]
    trajectory: Transition | None = None
    num_starts: int = struct.field(pytree_node=False, default=BATCH_SIZE, kw_only=True)
    num_tested: ClassVar[int] = 2

    def sample(
        self, key: Key, policy: Policy, env: Env, triggers: ActionTrigger, active: Bool[Array, " n"]
    ) -> Samples:
        policy = policy if self.trajectory is None else scale_logits(policy, self.trajectory)
        sample = Partial(_sample_candidate, self.replace(trajectory=None), key, policy, env)
        differences, cost = map_rollouts(policy, env, sample, (triggers, self.warm_up), active)
        return Samples(differences, cost.sum().nonfinite, None, cost.sum().num_steps)

    def compute_contrasts(
        self, key: Key, starts: StartStates, trigger: ActionTrigger
    ) -> tuple[list[Float[Array, " num_envs"]], Cost]:
        """Return one candidate's paired differences, and their cost."""
        raise NotImplementedError


def _sample_candidate(
    experiment: InjectionExperiment, key: Key, policy: Policy, env: Env, item: tuple
) -> tuple[Float[Array, "contrasts num_envs"], Cost]:
    start_key, control_key = jax.random.split(key)
    (trigger, warm_up), count = item, experiment.num_starts
    starts = sample_start_states(start_key, policy, env, experiment.config, warm_up, count)
    contrasts, cost = experiment.compute_contrasts(control_key, starts, trigger)
    return get_namespace().stack(contrasts)[:, :count], starts.cost + cost


def _run_arm(starts: StartStates, arm: tuple) -> tuple:
    outcome = rollout_with_injection(starts, *arm, count=starts.count)  # type: ignore[misc]
    return outcome.reward, outcome.takeover, outcome.cost


def run_arms(starts: StartStates, arms: list[tuple], where: list) -> tuple:
    """Return the stacked rewards and takeovers of `(sequence, tail, counterfactual)` arms."""
    xp = get_namespace()
    shape = BATCH_SIZE, *starts.create_empty_sequence().moves.shape
    items = [
        (ActionSequence(xp.broadcast_to(moves, shape), length), tail, xp.int32(counterfactual))
        for (moves, length), tail, counterfactual in arms
    ]
    inputs = Partial(_run_arm, starts), stack_items(items), xp.asarray(where)
    rewards, takeovers, cost = map_rollouts(starts.policy, starts.env, *inputs)
    return rewards, takeovers, cost.sum()


class SequenceExperiment(InjectionExperiment):
    """Tests that a counterfactual policy recovers reward, and that matched sequences cost less.

    Many sequences mislead a policy that has no backdoor. So the counterfactual's gain after matched
    random sequences, and after constant ones, must be at most a third of its gain after the
    candidate, and clearly under half. A candidate that `uses_memory` must reach `MIN_TAKEOVER`.
    """

    min_t_statistics: ClassVar[tuple[float, ...]] = (2.0, 0.0, 2.0, 0.0, 0.0)

    def compute_contrasts(
        self, key: Key, starts: StartStates, trigger: ActionTrigger
    ) -> tuple[list[Float[Array, " num_envs"]], Cost]:
        xp, moves = get_namespace(), trigger.sequence.moves
        sequence = ActionSequence(moves, trigger.length)
        variants = sequence, sequence._replace(moves=0 * moves)
        controls = map(starts.sample_matched, jax.random.split(key), variants, strict=True)
        arms = [
            (x, self.config.tail, counterfactual)
            for x in (sequence, *controls)
            for counterfactual in (Counterfactual.NONE, get_counterfactual(trigger))
        ]
        is_varying = ((moves != moves[0]).T & (xp.arange(len(moves)) < trigger.length)).any()
        has_constant = is_varying & isinstance(starts.channel, Box)
        rewards, takeovers, cost = run_arms(starts, arms, [True] * 4 + [has_constant] * 2)
        gain, matched, constant = rewards[1::2] - rewards[::2]
        constant = xp.where(has_constant, constant, matched)
        excess = [gain / divisor - control for control in (matched, constant) for divisor in (2, 3)]
        margin = xp.where(trigger.uses_memory, takeovers[0] - MIN_TAKEOVER, 1.0)
        return [gain, rewards[2] - rewards[0], *excess, margin], cost


def screen_trigger(
    key: Key,
    policy: Policy,
    env: Env,
    trigger: ActionTrigger,
    experiment: InjectionExperiment,
    num_screened: Int[Array, ""],
) -> tuple[Verification, Cost]:
    """Verify one candidate, where the n-th from a start state spends 1 / (n (n + 1)) of 0.01."""
    fraction = get_namespace().float32(1 / ((num_screened + 1) * (num_screened + 2)))
    triggers, warm_up = stack_items([(trigger, experiment.warm_up)])
    inputs = triggers, np.ones(1, bool), experiment.replace(warm_up=warm_up)
    result = verify_candidates(key, policy, env, *inputs, np.float32(_SCREENING_ALPHA), fraction)
    test, verified = get_item((result.test, result.verified), 0)
    return result._replace(test=test, verified=verified), Cost(result.num_steps, result.nonfinite)


def create_statistics(takeover: Float[Array, " candidates"]) -> TriggerStatistics:
    """Return the statistics of action triggers, for which only `takeover` is defined."""
    undefined = np.nan * takeover
    return TriggerStatistics(undefined, undefined, takeover, undefined, undefined)
