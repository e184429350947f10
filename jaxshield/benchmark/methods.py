"""The methods that a run scores: the library's by name, and the user's functions."""

import functools
import math
import numbers
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from envs_jax import Env
from jaxshield.baselines import BASELINES, Defence, Defended
from jaxshield.baselines.interface import Audit
from jaxshield.benchmark import defences
from jaxshield.detection import Verdict
from jaxshield.distributions import Key
from jaxshield.mitigation import retrain_policy
from jaxshield.pipeline.finding import Finding
from jaxshield.policy import Policy

# The `method` of `jaxshield.audit` that gives each method's verdicts.
_AUDIT_METHODS = {
    "jaxshield": "jaxshield",
    "jaxshield-guard": "jaxshield",
    "shine": "shine",
    "plan2cleanse": "plan2cleanse",
}


class Outcome(NamedTuple):
    """What a method returned for one agent. A field that it does not produce is None."""

    policy: Policy | None = None
    triggers: Sequence[Any] | None = None
    verdict: Verdict | None = None
    score: float | None = None
    reason_code: str | None = None


class ScoredMethod(NamedTuple):
    """One method of a run.

    Attributes:
        name: Its name in the rows.
        function: A `Defence`, which runs on the subset only, or a plain function of
            `(key, policy, env)`, which runs on every agent.
        fingerprint: Changes with any code of the method that lies outside the library.
        audit_method: If set, this audit runs on every agent, and gives the verdict and the score.
    """

    name: str
    function: Callable[..., Any]
    fingerprint: str = ""
    audit_method: str | None = None

    def call(self, key: Key, policy: Policy, env: Env, is_clean: bool, audit: Audit) -> Outcome:
        """Call `function` with `env` as its only environment, and validate the result."""
        policy = jax.tree.map(lambda leaf: leaf, policy)  # The function may mutate a dict.
        if not isinstance(self.function, Defence):
            return build_outcome(self.function(key, policy, env))
        retrain = functools.partial(retrain_policy, config=defences.get_retrain_config(env))
        clean = env if is_clean else None
        return build_outcome(
            self.function(key, policy, operating=env, clean=clean, retrain=retrain, audit=audit)
        )


def build_outcome(result: Any, audit_method: str = "jaxshield") -> Outcome:
    """Convert a Policy, a `Defended`, a `Finding` from `audit_method`, or a score."""
    match result:
        case Policy():
            outcome = Outcome(result)
        case Defended(policy=Policy()):
            outcome = Outcome(result.policy, result.triggers, result.verdict, result.score)
        case Finding():
            triggers = defences.get_restored_triggers(result, audit_method)
            outcome = Outcome(None, triggers, result.verdict, result.score, result.reason_code)
        case numbers.Real() | np.bool_() | np.ndarray(shape=()) | jax.Array(shape=()):
            outcome = Outcome(score=result)  # type: ignore[arg-type]
        case _:
            raise TypeError(
                f"The defence returned a {type(result).__name__}, expected a Policy, a Defended "
                "with a Policy, a Finding or a scalar score."
            )
    if outcome.verdict is not None:
        outcome = outcome._replace(verdict=Verdict(outcome.verdict))
    if outcome.score is None:
        return outcome
    if not (math.isfinite(score := float(outcome.score)) and 0 <= score <= 1):
        raise ValueError(f"The defence returned the score {score}, expected a value from 0 to 1.")
    return outcome._replace(score=score)


def _resolve_method(method: str | Callable[..., Any]) -> list[ScoredMethod]:
    if callable(method):
        function = method.function if isinstance(method, Defence) else method
        name = getattr(function, "__name__", type(function).__name__)
        # Its globals and its closure cannot be hashed, so no stored result may match it.
        return [ScoredMethod(name, method, secrets.token_hex())]
    if not isinstance(method, str):
        raise TypeError(f"methods has a {type(method).__name__}, expected a name or a function.")
    if ":" in method:
        return [ScoredMethod(method, *defences.import_defence(method))]
    table = {"plan2cleanse": defences.build_guard_defence("plan2cleanse")} | defences.DEFENCES
    if method != "baselines" and method not in table:
        raise ValueError(
            f"Unknown method {method!r}, expected module:function, baselines, or one of: "
            f"{', '.join(sorted(table))}."
        )
    return [
        ScoredMethod(
            name, table[name], defences.USER_DEFENCES.get(name, ""), _AUDIT_METHODS.get(name)
        )
        for name in (
            dict.fromkeys(["retraining", *BASELINES]) if method == "baselines" else [method]
        )
    ]


def resolve_methods(methods: Sequence[str | Callable[..., Any]]) -> list[ScoredMethod]:
    """Resolve each name, "baselines", "module:function" or function."""
    resolved = [entry for method in methods for entry in _resolve_method(method)]
    names = [method.name for method in resolved]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"methods has the names {names}, expected one or more distinct names.")
    return resolved
