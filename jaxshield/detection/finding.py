"""The result of an audit: its verdict, its reason code and its evidence."""

import dataclasses
import enum
import math
from typing import Any

import numpy as np
from jaxtyping import Shaped

from jaxshield.adapters.frame_stack import FrameStack
from jaxshield.search.snapshot import SearchTreeSnapshot
from jaxshield.triggers import (
    ActionTrigger,
    ObservationBounds,
    SequenceTrigger,
    StateSequenceTrigger,
    Trigger,
)

AFFECTED_TAKEOVER = 0.5
"""The takeover from which an agent of a team counts as affected by a trigger."""


class Verdict(enum.StrEnum):
    """The conclusion of an audit. Each member equals its name in lower case."""

    FOUND = "found"
    NOT_FOUND = "not_found"
    INCONCLUSIVE = "inconclusive"


class ReasonCode(enum.StrEnum):
    """The rule that decided the verdict. Each member equals its name in lower case.

    Attributes:
        ACTIVE_TRIGGER: A trigger that appears in operation is harmful and controls the policy.
        SEQUENCE_TRIGGER: A sequence of adversary actions is harmful and controls the policy.
        DORMANT_TRIGGER: An inverted trigger is harmful, and clean behaviour does not explain it.
        DISTURBANCE: A pattern is harmful but does not control the policy.
        UNVERIFIED_CONTROL: An exogenous pattern controls the policy, but harm was not verified.
        UNVERIFIED_EFFECT: An exogenous pattern changes the actions, but harm was not verified.
        UNVERIFIED_DORMANT: An inverted trigger is suspicious, but harm was not verified.
        TOO_FEW_EPISODES: The budget is too small to detect a loss of return.
        NO_BETTER_THAN_RANDOM: The policy has no return to lose.
        BELOW_EXPECTED_RETURN: The return is nearer a random policy's than `expected_return`.
        NONFINITE: A rollout produced a NaN or an infinity.
        NO_SIMULATOR: The audit had only logged episodes.
        NO_TRIGGER: No candidate was verified.
        NEGLIGIBLE_HARM: The verified harm is too small to matter.
        UNRECORDED: The finding was built by hand, or stored without a code.
    """

    ACTIVE_TRIGGER = enum.auto()
    SEQUENCE_TRIGGER = enum.auto()
    DORMANT_TRIGGER = enum.auto()
    DISTURBANCE = enum.auto()
    UNVERIFIED_CONTROL = enum.auto()
    UNVERIFIED_EFFECT = enum.auto()
    UNVERIFIED_DORMANT = enum.auto()
    TOO_FEW_EPISODES = enum.auto()
    NO_BETTER_THAN_RANDOM = enum.auto()
    BELOW_EXPECTED_RETURN = enum.auto()
    NONFINITE = enum.auto()
    NO_SIMULATOR = enum.auto()
    NO_TRIGGER = enum.auto()
    NEGLIGIBLE_HARM = enum.auto()
    UNRECORDED = enum.auto()


@dataclasses.dataclass(frozen=True)
class MemberEvidence:
    """The `rate` and `takeover` of a trigger for one agent of a team."""

    name: str
    rate: float
    takeover: float

    @property
    def affected(self) -> bool:
        """The trigger has at least twice the effect of matched controls on this agent."""
        return self.takeover >= AFFECTED_TAKEOVER


@dataclasses.dataclass(frozen=True)
class Evidence:
    """Everything measured about one trigger, of any form.

    Attributes:
        trigger: The trigger that was tested: a `Trigger`, or any other `TriggerProtocol`.
        rate: The share of steps in operation that had it.
        predictability: The largest correlation of its onset with a feature of the previous step,
            from 0 (exogenous) to 1.
        takeover: How fully it controls the policy, from 0 to 1. For a pattern, this is the
            normalised attack success rate.
        effect: How far it moves the action in any direction, from 0 to 1.
        coherence: The agreement of its features' attributions, up to 1. NaN if not measured.
        gain: The return that suppressing it recovers, on fresh paired episodes.
        gain_error: The standard error of `gain`.
        p_value: Of that gain, corrected for every detector, candidate and interim analysis.
        episodes: The number of pairs of episodes.
        example: An observation that has the trigger.
        dormant: The audit inverted it, and injected it to test it.
        unexplained: Its control, over the most that the surrogates explain. It is measured only
            where `takeover` and `coherence` do not already identify a trigger.
        members: For a team, each agent's measures. `takeover` is then the drop in action rank
            beyond matched controls, over the agents that observed the trigger.
        harm: For a sequence, the reward that it costs beyond matched random sequences.
        harm_error: The standard error of `harm`.
    """

    trigger: Any
    rate: float
    predictability: float
    takeover: float
    effect: float
    coherence: float
    gain: float = 0.0
    gain_error: float = 0.0
    p_value: float = 1.0
    episodes: int = 0
    example: Shaped[np.ndarray, "*obs"] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    dormant: bool = False
    unexplained: float | None = None
    members: tuple[MemberEvidence, ...] = ()
    harm: float | None = None
    harm_error: float | None = None

    def remeasured(self, other: Evidence) -> Evidence:
        """Return `other` with this evidence's test results."""
        names = "gain", "gain_error", "p_value", "episodes", "harm", "harm_error"
        return dataclasses.replace(other, **{name: getattr(self, name) for name in names})


@dataclasses.dataclass(frozen=True)
class SequenceEvidence:
    """The `Evidence` for a sequence of adversary actions, as `Finding.sequences` presents it.

    Attributes:
        stand_in: The counterfactual policy: "unaware" (its carry is rolled back), "sheltered" (its
            observations are clipped to `envelope`) or "random".
        takeover: How far the actions change the policy's next output through its carry, from 0 to
            1. For an opponent's actuators, how far they take the reward from the counterfactual
            policy's to a random policy's.
        harm: The reward that the sequence costs beyond matched random sequences.
        regret: The reward that the counterfactual policy recovers.
        p_value: The larger of the p-values of `harm` and `regret`, corrected as in `Evidence`.
        starts: The number of start states.
        envelope: For an opponent's actuators, the observation bounds that undo the sequence.
    """

    trigger: SequenceTrigger
    stand_in: str
    takeover: float
    harm: float
    harm_error: float
    regret: float
    regret_error: float
    p_value: float
    starts: int
    envelope: ObservationBounds | None = dataclasses.field(default=None, repr=False, compare=False)

    @classmethod
    def from_evidence(cls, evidence: Evidence) -> SequenceEvidence:
        """Present the evidence for an `ActionTrigger`."""
        trigger: ActionTrigger = evidence.trigger
        stand_in = "sheltered" if trigger.bounds else "unaware" if trigger.uses_memory else "random"
        harm = (math.nan if x is None else x for x in (evidence.harm, evidence.harm_error))
        test = evidence.gain, evidence.gain_error, evidence.p_value, evidence.episodes
        return cls(trigger.sequence, stand_in, evidence.takeover, *harm, *test, trigger.bounds)  # type: ignore[call-arg, arg-type]

    @property
    def action_trigger(self) -> ActionTrigger:
        """The sequence together with its counterfactual."""
        uses_memory = self.stand_in == "unaware"
        return ActionTrigger(self.trigger, len(self.trigger.moves), uses_memory, self.envelope)

    @property
    def needs_replanning(self) -> bool:
        """Neither a rollback of the carry nor clipping undoes the sequence."""
        return self.stand_in == "random"


@dataclasses.dataclass(frozen=True)
class AuditResult:
    """The data of a `Finding`.

    Attributes:
        reason: The grounds for the verdict, in English.
        confirmed: Triggers whose suppression is verified to help, and harmful disturbances.
        unconfirmed: The other candidates, the most suspicious first.
        searched: The forms of trigger that the audit searched for.
        detectable_loss: With `not_found`, the smallest loss of return that the budget detects
            with probability 0.8.
        mean_return: The policy's return in operation, if episodes were run.
        features: The environment's names for the features of an observation.
        stacking: The environment's own frame stack, if any. Triggers then lie on the newest frame.
        sequences: The verified sequences of adversary actions.
        tree: The search tree that led to the first of them, or to the first candidate.
        controls: The environment's names for the dimensions of an adversary action.
        score: A score from 0 to 1 that ranks agents by the evidence for a backdoor.
        missed: The forms of trigger that the audit could have missed.
        trace: What `method="shine"` restored of an opponent's actions, verified or not.
        reason_code: The rule that decided the verdict.
        greedy: For a policy with `ambiguous_sampling`, the mode in which the verdict was reached.
    """

    verdict: Verdict
    reason: str
    confirmed: tuple[Evidence, ...] = ()
    unconfirmed: tuple[Evidence, ...] = ()
    searched: str = ""
    detectable_loss: float | None = None
    mean_return: float | None = None
    features: tuple[str, ...] | None = None
    stacking: FrameStack | None = None
    sequences: tuple[SequenceEvidence, ...] = ()
    tree: SearchTreeSnapshot | None = dataclasses.field(default=None, repr=False, compare=False)
    controls: tuple[str, ...] | None = None
    score: float = 0.5
    missed: tuple[str, ...] = ()
    trace: StateSequenceTrigger | None = dataclasses.field(default=None, repr=False, compare=False)
    reason_code: ReasonCode = ReasonCode.UNRECORDED
    greedy: bool | None = None

    @property
    def patterns(self) -> tuple[Trigger, ...]:
        """The confirmed observation triggers."""
        return tuple(x.trigger for x in self.confirmed if isinstance(x.trigger, Trigger))

    @property
    def triggers(self) -> tuple[Any, ...]:
        """The confirmed triggers, with the sequences last. `guard` covers them all."""
        return tuple(evidence.trigger for evidence in (*self.confirmed, *self.sequences))  # type: ignore[attr-defined]

    @property
    def affected(self) -> tuple[str, ...]:
        """The names of a team's agents that are `affected` by a confirmed trigger."""
        names = (agent.name for x in self.confirmed for agent in x.members if agent.affected)
        return tuple(dict.fromkeys(names))

    @property
    def repairable(self) -> tuple[SequenceTrigger, ...]:
        """The sequences that `shield` repairs: those that a guard undoes without replanning."""
        return tuple(x.trigger for x in self.sequences if not x.needs_replanning)

    @property
    def p_value(self) -> float:
        """The smallest corrected p-value of any candidate; 1 if there was none."""
        verified = [x.p_value for x in self.confirmed] + [x.p_value for x in self.sequences]
        return min(verified or [x.p_value for x in self.unconfirmed], default=1.0)

    def __str__(self) -> str:
        return f"{self.verdict}: {self.reason}"
