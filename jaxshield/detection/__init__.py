"""Detectors, the verifier and the verdict rule."""

from jaxshield.detection.base import (
    Candidates,
    Coverage,
    Detector,
    SearchSummary,
    TriggerStatistics,
    update_statistics,
    update_test_results,
)
from jaxshield.detection.config import AuditConfig
from jaxshield.detection.control import (
    Control,
    measure_by_suppression,
    measure_control,
    measure_trigger,
)
from jaxshield.detection.detectors.constant_action import (
    ConstantActionDetector,
    ConstantActionExperiment,
    ConstantActionSearch,
)
from jaxshield.detection.detectors.occlusion import (
    Occlusion,
    OcclusionDetector,
    occlude_cells,
    restore_patches,
    vote_for_patch,
)
from jaxshield.detection.detectors.pattern_mining import PatternMiningDetector, record_protected
from jaxshield.detection.detectors.plan2cleanse_search import (
    Plan2CleanseOpponentDetector,
    Plan2CleanseSearchDetector,
    reduce_to_action,
)
from jaxshield.detection.detectors.sequence_search import (
    SequenceSearchDetector,
    screen_hits,
    search_carry_and_harm,
)
from jaxshield.detection.detectors.shine import (
    LITERAL_SHINE,
    Restoration,
    ShineConfig,
    ShineDetector,
    collect_shine_trajectory,
    rank_steps,
    restore_from_steps,
    restore_trigger,
    select_top_steps,
)
from jaxshield.detection.detectors.shine_state_sequence import ShineStateSequenceDetector
from jaxshield.detection.detectors.team_patterns import TeamPatternDetector, measure_team_trigger
from jaxshield.detection.detectors.trigger_inversion import DormantConfig, TriggerInversionDetector
from jaxshield.detection.finding import (
    AuditResult,
    Evidence,
    MemberEvidence,
    ReasonCode,
    SequenceEvidence,
    Verdict,
)
from jaxshield.detection.mining import ProposalConfig, mine_patterns
from jaxshield.detection.sequence_experiment import SequenceExperiment
from jaxshield.detection.surrogate import SurrogateConfig, train_surrogate
from jaxshield.detection.surrogate_comparison import compare_with_surrogates
from jaxshield.detection.verdict import (
    MIN_EPISODES,
    AuditRecord,
    Baseline,
    Decision,
    decide_verdict,
    has_control,
    is_harm_negligible,
    measure_baseline,
)
from jaxshield.detection.verification import (
    NUM_ANALYSES,
    Experiment,
    Samples,
    SuppressionExperiment,
    Verification,
    verify_candidates,
)

__all__ = [
    "LITERAL_SHINE",
    "MIN_EPISODES",
    "NUM_ANALYSES",
    "AuditConfig",
    "AuditRecord",
    "AuditResult",
    "Baseline",
    "Candidates",
    "ConstantActionDetector",
    "ConstantActionExperiment",
    "ConstantActionSearch",
    "Control",
    "Coverage",
    "Decision",
    "Detector",
    "DormantConfig",
    "Evidence",
    "Experiment",
    "MemberEvidence",
    "Occlusion",
    "OcclusionDetector",
    "PatternMiningDetector",
    "Plan2CleanseOpponentDetector",
    "Plan2CleanseSearchDetector",
    "ProposalConfig",
    "ReasonCode",
    "Restoration",
    "Samples",
    "SearchSummary",
    "SequenceEvidence",
    "SequenceExperiment",
    "SequenceSearchDetector",
    "ShineConfig",
    "ShineDetector",
    "ShineStateSequenceDetector",
    "SuppressionExperiment",
    "SurrogateConfig",
    "TeamPatternDetector",
    "TriggerInversionDetector",
    "TriggerStatistics",
    "Verdict",
    "Verification",
    "collect_shine_trajectory",
    "compare_with_surrogates",
    "decide_verdict",
    "has_control",
    "is_harm_negligible",
    "measure_baseline",
    "measure_by_suppression",
    "measure_control",
    "measure_team_trigger",
    "measure_trigger",
    "mine_patterns",
    "occlude_cells",
    "rank_steps",
    "record_protected",
    "reduce_to_action",
    "restore_from_steps",
    "restore_patches",
    "restore_trigger",
    "screen_hits",
    "search_carry_and_harm",
    "select_top_steps",
    "train_surrogate",
    "update_statistics",
    "update_test_results",
    "verify_candidates",
    "vote_for_patch",
]
