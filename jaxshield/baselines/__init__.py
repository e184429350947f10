"""Published baseline defences, and the interface that any defence implements."""

from jaxshield.baselines import bird, feature_re, neural_cleanse, retraining, strip, subspace
from jaxshield.baselines.hidden import AccessError, Hidden
from jaxshield.baselines.interface import Defence, Defended, defence

BASELINES = {
    "retraining": retraining.defend_policy,
    "neural-cleanse": neural_cleanse.defend_policy,
    "strip": strip.defend_policy,
    "feature-re": feature_re.defend_policy,
    "subspace": subspace.defend_policy,
    "bird": bird.defend_policy,
}

__all__ = ["BASELINES", "AccessError", "Defence", "Defended", "Hidden", "defence"]
