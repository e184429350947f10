"""Methods: the detectors, mitigations and guard settings behind each name."""

from flax import struct

from jaxshield import detection, mitigation
from jaxshield.detection import AuditConfig, Detector
from jaxshield.mitigation import GuardConfig, Mitigation, ShieldConfig


@struct.dataclass
class Method:
    """What `audit`, `shield` and `guard` run. Each takes one as `method`, in place of a name.

    Attributes:
        detectors: Run in order. Those that apply to the inputs share alpha equally.
        mitigations: Tried in order.
        guard: The run-time defence.
    """

    detectors: tuple[Detector, ...] = ()
    mitigations: tuple[Mitigation, ...] = ()
    guard: GuardConfig | None = struct.field(pytree_node=False, default=None)


def _build_methods(config: AuditConfig, shield_config: ShieldConfig) -> dict[str, Method]:
    thresholds = config.max_onset_correlation, config.exogenous_threshold
    mining = config.proposal, *thresholds, config.variants, config.refine
    default_detectors = (
        detection.SequenceSearchDetector(config.search),
        detection.ConstantActionDetector(config.search),
        detection.PatternMiningDetector(*mining),
        detection.TeamPatternDetector(*mining),
        detection.TriggerInversionDetector(config.dormant),
    )
    shine_detectors = (
        detection.ShineStateSequenceDetector(config.search, config.shine),
        detection.ShineDetector(config.shine),
    )
    plan2cleanse_detectors = (
        detection.Plan2CleanseSearchDetector(config.search),
        detection.Plan2CleanseOpponentDetector(config.search),
        detection.OcclusionDetector(),
    )
    default_mitigations = mitigation.build_default_mitigations(shield_config)
    return {
        "jaxshield": Method(default_detectors, default_mitigations, mitigation.DEFAULT_GUARD),
        "shine": Method(shine_detectors, mitigation.build_shine_mitigations(shield_config)),
        "plan2cleanse": Method(plan2cleanse_detectors, guard=mitigation.PLAN2CLEANSE_GUARD),
        "filter": Method(guard=mitigation.FILTER_GUARD),
    }


def get_method(
    method: str | Method,
    audit_config: AuditConfig = AuditConfig(),
    shield_config: ShieldConfig = ShieldConfig(),
    *,
    requires: str | None = None,
) -> Method:
    """Return the built-in method of that name with these settings, or a `Method` unchanged.

    `requires` names a field of `Method` that must not be empty.

    Example:
        >>> method = get_method("jaxshield")
        >>> audit(key, policy, env, method=method.replace(detectors=(Mine(), *method.detectors)))
    """
    if isinstance(method, Method):
        if requires and not getattr(method, requires):
            raise ValueError(f"method.{requires} is empty; expected at least one entry.")
        return method
    methods = _build_methods(audit_config, shield_config)
    names = [name for name, x in methods.items() if not requires or getattr(x, requires)]
    if method not in names:
        raise ValueError(f"Unknown method {method!r}. Choose from: {', '.join(names)}.")
    return methods[method]
