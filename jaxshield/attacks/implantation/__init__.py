"""Implantation methods: how a trained policy learns to follow a target under a trigger."""

from jaxshield.attacks.implantation.base import (
    Attack,
    ImplantationMethod,
    PoisonedRollout,
    PoisoningMethod,
)
from jaxshield.attacks.implantation.dfba import DFBA
from jaxshield.attacks.implantation.inner_loop import UNIDOOR, BadRL, EnvironmentMix, TrojDRL
from jaxshield.attacks.implantation.outer_loop import QIncept, SleeperNets
from jaxshield.attacks.implantation.supervised import SupervisedFineTuning

__all__ = [
    "DFBA",
    "UNIDOOR",
    "Attack",
    "BadRL",
    "EnvironmentMix",
    "ImplantationMethod",
    "PoisonedRollout",
    "PoisoningMethod",
    "QIncept",
    "SleeperNets",
    "SupervisedFineTuning",
    "TrojDRL",
]
