"""The contract that every form of trigger implements."""

from typing import Protocol

from envs_jax import Env
from jaxshield.policy import Policy

INJECTION_RATE = 0.25
"""The share of steps on which a dormant trigger is injected, to verify it or to repair a policy."""


class TriggerProtocol(Protocol):
    """A pytree that can inject itself into an environment and suppress itself in a policy's input.

    The verifier, `shield` and `guard` need nothing else, so a new form of trigger needs no change
    to the library. Both methods must work when the trigger's leaves are traced.
    """

    def inject(self, env: Env, rate: float) -> Env:
        """Return `env` with this trigger present on about the share `rate` of steps."""
        ...

    def suppress(self, policy: Policy) -> Policy:
        """Return `policy` behind a wrapper that removes this trigger's effect."""
        ...
