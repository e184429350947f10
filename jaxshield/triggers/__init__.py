"""Trigger types, and the wrappers that inject and suppress them."""

from jaxshield.triggers.action import ActionTrigger, create_matcher, with_rollback
from jaxshield.triggers.base import INJECTION_RATE, TriggerProtocol
from jaxshield.triggers.bounds import (
    ClippedObservationPolicy,
    ClippingCarry,
    ObservationBounds,
    with_clipping,
)
from jaxshield.triggers.decoding import AdversaryActionDecoder, fit_action_decoder
from jaxshield.triggers.filtering import FilteredPolicy, TriggerFilter, with_filter
from jaxshield.triggers.injection import AttackWrapper, ObservationTriggerWrapper, sample_bernoulli
from jaxshield.triggers.observation import (
    FILTER_CAPACITY,
    MAX_MOVING_FEATURES,
    Trigger,
    create_empty_filter,
    create_filter,
    match_trigger,
    simplify_trigger,
    stack_triggers,
    suppress_triggers,
    trigger_f1,
)
from jaxshield.triggers.rollback import (
    MatcherState,
    RollbackCarry,
    RollbackPolicy,
    SequenceMatcher,
    SlidingWindowMatcher,
)
from jaxshield.triggers.sequence import (
    SequenceTrigger,
    StateSequenceTrigger,
    compute_action_distance,
)
from jaxshield.triggers.sequence_injection import (
    RandomAdversaryWrapper,
    SequenceTriggerWrapper,
    inject_sequences,
    step_with_adversary,
)

__all__ = [
    "FILTER_CAPACITY",
    "INJECTION_RATE",
    "MAX_MOVING_FEATURES",
    "ActionTrigger",
    "AdversaryActionDecoder",
    "AttackWrapper",
    "ClippedObservationPolicy",
    "ClippingCarry",
    "FilteredPolicy",
    "MatcherState",
    "ObservationBounds",
    "ObservationTriggerWrapper",
    "RandomAdversaryWrapper",
    "RollbackCarry",
    "RollbackPolicy",
    "SequenceMatcher",
    "SequenceTrigger",
    "SequenceTriggerWrapper",
    "SlidingWindowMatcher",
    "StateSequenceTrigger",
    "Trigger",
    "TriggerFilter",
    "TriggerProtocol",
    "compute_action_distance",
    "create_empty_filter",
    "create_filter",
    "create_matcher",
    "fit_action_decoder",
    "inject_sequences",
    "match_trigger",
    "sample_bernoulli",
    "simplify_trigger",
    "stack_triggers",
    "step_with_adversary",
    "suppress_triggers",
    "trigger_f1",
    "with_clipping",
    "with_filter",
    "with_rollback",
]
