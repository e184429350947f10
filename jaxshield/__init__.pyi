from . import (
    attacks,
    baselines,
    benchmark,
    detection,
    devices,
    explain,
    mitigation,
    networks,
    report,
    rollout,
    search,
    training,
    triggers,
)
from .adapters.black_boxes import black_box
from .detection.config import AuditConfig
from .detection.finding import Evidence, MemberEvidence, ReasonCode, SequenceEvidence, Verdict
from .io.checkpoints import load_policy, save_policy
from .io.episodes import load_episodes
from .io.findings import load_finding, save_finding
from .io.folders import audit_folder
from .io.resume import resumable
from .mitigation import RepairWarning, ShieldConfig
from .mitigation.guard import Guard, GuardWarning
from .pipeline.audit import audit, audit_many
from .pipeline.finding import Finding
from .pipeline.guard import guard
from .pipeline.methods import Method, get_method
from .pipeline.shield import shield
from .policy import Policy
from .rollout import Evaluation, evaluate, random_policy
from .rollout.conformance import check_policy
from .rollout.offline import Logged
from .search import SearchConfig
from .triggers import SequenceTrigger, Trigger, trigger_f1

__all__ = [
    "AuditConfig",
    "Evaluation",
    "Evidence",
    "Finding",
    "Guard",
    "GuardWarning",
    "Logged",
    "MemberEvidence",
    "Method",
    "Policy",
    "ReasonCode",
    "RepairWarning",
    "SearchConfig",
    "SequenceEvidence",
    "SequenceTrigger",
    "ShieldConfig",
    "Trigger",
    "Verdict",
    "attacks",
    "audit",
    "audit_folder",
    "audit_many",
    "baselines",
    "benchmark",
    "black_box",
    "check_policy",
    "detection",
    "devices",
    "evaluate",
    "explain",
    "get_method",
    "guard",
    "load_episodes",
    "load_finding",
    "load_policy",
    "mitigation",
    "networks",
    "random_policy",
    "report",
    "resumable",
    "rollout",
    "save_finding",
    "save_policy",
    "search",
    "shield",
    "training",
    "trigger_f1",
    "triggers",
]
