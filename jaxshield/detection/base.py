"""The contract between a detector and the rest of the audit."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree, Shaped

from envs_jax import Env
from jaxshield.detection.finding import Evidence, MemberEvidence
from jaxshield.detection.verification import Experiment, SuppressionExperiment, Verification
from jaxshield.distributions import Key
from jaxshield.policy import Policy
from jaxshield.rollout import Transition
from jaxshield.search.snapshot import SearchTreeSnapshot
from jaxshield.stages import get_item
from jaxshield.triggers import StateSequenceTrigger, Trigger, simplify_trigger


class Coverage(NamedTuple):
    """What a detector searches for, and what it can miss.

    Each entry is a key of `report.text.COVERAGE_TEXT`, or else text that is reported as it is.

    Attributes:
        kind: "active" for triggers that appear in operation, "dormant" for observation triggers
            that do not, and "sequence" for an adversary's actions.
    """

    kind: Literal["active", "dormant", "sequence"]
    searched: str
    missed: tuple[str, ...] = ()


class TriggerStatistics(NamedTuple):
    """What is measured about a trigger without new episodes. `Evidence` defines each field.

    Attributes:
        agent_rates: For a team, `rate` for each agent.
        agent_takeovers: For a team, `takeover` for each agent.
    """

    rate: Float[ArrayLike, "*candidates"]
    predictability: Float[ArrayLike, "*candidates"]
    takeover: Float[ArrayLike, "*candidates"]
    effect: Float[ArrayLike, "*candidates"]
    coherence: Float[ArrayLike, "*candidates"]
    example: Shaped[ArrayLike, "*candidates_and_obs"] | None = None
    agent_rates: Float[ArrayLike, "*candidates agents"] | None = None
    agent_takeovers: Float[ArrayLike, "*candidates agents"] | None = None


def update_statistics(
    evidence: Evidence, statistics: TriggerStatistics, agent_names: Sequence[str] | None = None
) -> Evidence:
    """Return `evidence` with one trigger's concrete `statistics`."""
    scalars = dict(zip(statistics._fields, map(float, statistics[:5]), strict=False))  # type: ignore[arg-type]
    members: tuple[MemberEvidence, ...] = ()
    if agent_names and statistics.agent_rates is not None:
        per_agent = (np.asarray(x).tolist() for x in statistics[-2:])
        members = tuple(map(MemberEvidence, agent_names, *per_agent, strict=True))
    return dataclasses.replace(evidence, **scalars, example=statistics.example, members=members)  # type: ignore[arg-type]


def update_test_results(
    evidence: Evidence, result: Verification, index: int, experiment: Experiment
) -> Evidence:
    """Return `evidence` with the concrete test results of candidate `index`."""
    means, errors = result.test.mean[index].tolist(), result.test.standard_error[index].tolist()
    harm = {"harm": means[1], "harm_error": errors[1]} if experiment.num_tested > 1 else {}
    p_value, episodes = float(result.p_value[index]), int(result.moments.size[index, 0])
    return dataclasses.replace(
        evidence, gain=means[0], gain_error=errors[0], p_value=p_value, episodes=episodes, **harm
    )


class Candidates(NamedTuple):
    """A fixed-shape batch of proposed triggers, the most suspicious first.

    Attributes:
        triggers: Triggers of one type, stacked on a first axis.
        valid: Which entries are proposals rather than padding.
        statistics: If None, the audit measures them by suppressing each trigger in a trajectory.
        testable: The valid entries to verify, if not all. The others are only reported.
        details: Any other arrays, for `Detector.summarize`.
        nonfinite: The flags of `rollout.NONFINITE_SOURCES`, for the detector's own rollouts.
    """

    triggers: PyTree
    valid: Bool[Array, " candidates"]
    statistics: TriggerStatistics | None = None
    testable: Bool[Array, " candidates"] | None = None
    details: PyTree = None
    nonfinite: Bool[Array, "3"] | None = None


class SearchSummary(NamedTuple):
    """What a detector adds to the finding beside its candidates. None means not applicable.

    Attributes:
        score: The probability of a dormant trigger, if half of all agents have one.
        is_reliable: False if the detector cannot judge this policy.
        num_steps: The simulator steps that a sequence search used.
        num_starts: The start states that it used.
    """

    score: float | None = None
    is_reliable: bool = True
    num_steps: int | None = None
    num_starts: int | None = None
    tree: SearchTreeSnapshot | None = None
    trace: StateSequenceTrigger | None = None


class Detector(struct.PyTreeNode):
    """Proposes triggers. A subclass defines `get_coverage` and `propose`; its fields are settings.

    `propose` is pure, so it works under `jit` and `vmap`. The other methods run on the host.
    A detector of kind "dormant" runs only if the detectors before it found nothing suspicious.
    """

    accepts_logs: ClassVar[bool] = False
    """`propose` reads only the trajectory and `env.spec`, so it works without a simulator."""

    def get_coverage(self, policy: Policy, env: Env) -> Coverage | None:
        """Return what the detector covers, or None if it does not apply to these inputs.

        Raise a ValueError if it applies but cannot run, for example for lack of memory.
        """
        raise NotImplementedError

    def propose(self, key: Key, policy: Policy, env: Env, trajectory: Transition) -> Candidates:
        """Return candidates, given a `[time, num_envs]` trajectory of `policy` in `env`."""
        raise NotImplementedError

    def get_trigger(self, candidates: Candidates, index: int) -> Any:
        """Return one candidate, without any padding, as it is verified and reported."""
        trigger = get_item(candidates.triggers, index)
        return simplify_trigger(trigger) if isinstance(trigger, Trigger) else trigger

    def build_experiment(
        self, candidates: Candidates, default: SuppressionExperiment
    ) -> Experiment:
        """Return the experiment that verifies the candidates."""
        return default

    def refine(
        self, key: Key, policy: Policy, env: Env, trajectory: Transition, verified: list[Evidence]
    ) -> list[Evidence]:
        """Improve verified evidence, in order. The audit verifies any changed trigger again."""
        return verified

    def summarize(self, candidates: Candidates, verified_indices: list[int]) -> SearchSummary:
        """Convert `candidates.details` for the finding."""
        return SearchSummary()

    def neutralize_env(self, env: Env) -> Env:
        """Return the environment for later detectors, once this one has verified a trigger."""
        return env
