"""Applying a finding to a policy and an environment, for `shield`, `guard` and the report."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Shaped

from envs_jax import Discrete, Env
from jaxshield.detection import AuditResult
from jaxshield.policy import Policy
from jaxshield.rollout.conformance import check_policy
from jaxshield.rollout.offline import require_simulator
from jaxshield.triggers import INJECTION_RATE, Trigger


def check_finding(policy: Policy, env: Env, finding: AuditResult, caller: str) -> None:
    """Raise an error, which names `caller`, unless the three arguments are compatible."""
    require_simulator(env, caller)
    check_policy(policy, env)
    if not isinstance(finding, AuditResult):
        raise TypeError(f"finding is a {type(finding).__name__}; expected the Finding from audit.")
    for evidence in finding.sequences:
        check_adversary_actions(evidence.trigger.moves, env)
    if finding.trace:
        check_adversary_actions(finding.trace.moves.moves, env)
        _check_shape(finding.trace.states.mask.shape[1:], adapt_to_finding(finding, policy, env)[1])


def check_adversary_actions(actions: Shaped[Array | np.ndarray, "length ..."], env: Env) -> None:
    """Raise a ValueError unless a finding's `actions` lie in the adversary's action space."""
    space, is_discrete = env.spec.channel, np.issubdtype(actions.dtype, np.integer)
    if not space or space.shape != actions.shape[1:] or is_discrete != isinstance(space, Discrete):
        raise ValueError(
            f"finding has {actions.dtype} adversary actions of shape {actions.shape[1:]}; "
            f"expected actions for env.spec.channel, which is {space}."
        )


def _check_shape(shape: tuple[int, ...], env: Env) -> None:
    if shape != env.spec.observation.shape:
        raise ValueError(
            f"finding has a trigger for observations of shape {shape}; "
            f"expected env's shape, {env.spec.observation.shape}."
        )


def adapt_to_finding(
    finding: AuditResult, policy: Policy, env: Env, patterns: Sequence[Trigger] = ()
) -> tuple[Policy, Env, list[Trigger]]:
    """Return `policy`, `env` and some of the finding's `patterns` as the audit tested them.

    The frame stack moves into the policy, which takes the finding's `greedy` mode and keeps its
    `params`. The environment injects those of `patterns` that are dormant.
    """
    for pattern in patterns:
        _check_shape(pattern.mask.shape, env)
    is_dormant = [any(x.dormant and x.trigger is p for x in finding.confirmed) for p in patterns]
    if finding.greedy is not None:
        policy = policy.replace(greedy=finding.greedy)
    if finding.stacking is not None:
        policy, env = finding.stacking.adapt(policy, env)
        patterns = [finding.stacking.unstack_trigger(pattern) for pattern in patterns]
    for pattern in itertools.compress(patterns, is_dormant):
        env = pattern.inject(env, INJECTION_RATE)
    return policy, env, list(patterns)
