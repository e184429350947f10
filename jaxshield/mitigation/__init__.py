"""Repairing a policy's weights, and guarding it at run time."""

from jaxshield.mitigation.base import Mitigation, MitigationState, RepairProblem, RepairStatus
from jaxshield.mitigation.config import (
    ShieldConfig,
    build_default_mitigations,
    build_shine_mitigations,
)
from jaxshield.mitigation.context import adapt_to_finding, check_adversary_actions, check_finding
from jaxshield.mitigation.danger_states import (
    DangerStateMatcher,
    fit_danger_states,
    fit_rollout_policy,
)
from jaxshield.mitigation.guard import (
    AlarmCarry,
    AlarmPolicy,
    Guard,
    GuardCarry,
    GuardWarning,
    ReplanningPolicy,
    TreeMatcher,
    suppress_sequences,
)
from jaxshield.mitigation.guard_config import (
    DEFAULT_GUARD,
    FILTER_GUARD,
    PLAN2CLEANSE_GUARD,
    GuardConfig,
    build_default_planning,
    build_plan2cleanse_planning,
    build_published_planning,
)
from jaxshield.mitigation.repair import (
    RepairValidation,
    RepairWarning,
    can_repair_sequences,
    create_repair_problem,
    evaluate_repair,
    repair_policy,
    warn_repair,
)
from jaxshield.mitigation.replanning import (
    ReplanConfig,
    check_planning_memory,
    replan,
    replan_where,
)
from jaxshield.mitigation.retraining import (
    FineTuning,
    RetrainConfig,
    ShineFineTuning,
    retrain_policy,
)
from jaxshield.mitigation.unlearning import TriggerAugmentation, Unlearning, prune_trigger_weights

__all__ = [
    "DEFAULT_GUARD",
    "FILTER_GUARD",
    "PLAN2CLEANSE_GUARD",
    "AlarmCarry",
    "AlarmPolicy",
    "DangerStateMatcher",
    "FineTuning",
    "Guard",
    "GuardCarry",
    "GuardConfig",
    "GuardWarning",
    "Mitigation",
    "MitigationState",
    "RepairProblem",
    "RepairStatus",
    "RepairValidation",
    "RepairWarning",
    "ReplanConfig",
    "ReplanningPolicy",
    "RetrainConfig",
    "ShieldConfig",
    "ShineFineTuning",
    "TreeMatcher",
    "TriggerAugmentation",
    "Unlearning",
    "adapt_to_finding",
    "build_default_mitigations",
    "build_default_planning",
    "build_plan2cleanse_planning",
    "build_published_planning",
    "build_shine_mitigations",
    "can_repair_sequences",
    "check_adversary_actions",
    "check_finding",
    "check_planning_memory",
    "create_repair_problem",
    "evaluate_repair",
    "fit_danger_states",
    "fit_rollout_policy",
    "prune_trigger_weights",
    "repair_policy",
    "replan",
    "replan_where",
    "retrain_policy",
    "suppress_sequences",
    "warn_repair",
]
