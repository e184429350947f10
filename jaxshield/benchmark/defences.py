"""Every defence in the comparison, including ours, behind the `@defence` interface."""

import importlib
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jaxshield
from envs_jax import Box, Env
from jaxshield.baselines import BASELINES, Defence, Defended, defence
from jaxshield.baselines.interface import Audit
from jaxshield.distributions import Key
from jaxshield.io.fingerprint import hash_files, hash_source_code
from jaxshield.mitigation import RetrainConfig
from jaxshield.pipeline.finding import Finding
from jaxshield.policy import Policy

OURS = ("jaxshield", "jaxshield-guard")


def get_restored_triggers(finding: Finding, method: str) -> list[Any]:
    """Return the triggers to score. The papers do not verify theirs, so unverified ones count."""
    evidence = finding.confirmed or (finding.unconfirmed if method != "jaxshield" else ())
    moves = [finding.trace.moves] if finding.trace else [e.trigger for e in finding.sequences]
    return [e.trigger for e in evidence] + moves


def get_retrain_config(env: Env) -> RetrainConfig:
    """Return the baselines' PPO. Training the pendulum's or Atari's critic degrades the actor."""
    return RetrainConfig(new_critic=not env.spec.pure or isinstance(env.spec.action, Box))


@defence()
def _keep_policy(key: Key, policy: Policy) -> Policy:
    return policy


def _build_shield_defence(method: str) -> Defence:
    @defence("gradients", "operating", "audit", uses=["critic"])
    def audit_and_shield(key: Key, policy: Policy, operating: Env, audit: Audit) -> Defended:
        finding = audit(method)
        with warnings.catch_warnings(action="ignore", category=jaxshield.RepairWarning):
            repaired = jaxshield.shield(key, policy, operating, finding, method=method)
        return Defended(repaired, get_restored_triggers(finding, method), finding.verdict)

    return audit_and_shield


def build_guard_defence(method: str) -> Defence:
    """Return the defence that runs `audit` and then `guard`, both with `method`."""

    @defence("operating", "audit", uses=["gradients", "critic"], filters=True)
    def audit_and_guard(key: Key, policy: Policy, operating: Env, audit: Audit) -> Defended:
        finding = audit(method)
        with warnings.catch_warnings(action="ignore", category=jaxshield.GuardWarning):
            guarded = jaxshield.guard(policy, operating, finding, method=method)
        return Defended(guarded, get_restored_triggers(finding, method), finding.verdict)

    return audit_and_guard


DEFENCES = {
    "jaxshield": _build_shield_defence("jaxshield"),
    "jaxshield-guard": build_guard_defence("jaxshield"),
    "none": _keep_policy,
    "shine": _build_shield_defence("shine"),
    **BASELINES,
}

USER_DEFENCES: dict[str, str] = {}
"""Each defence from `register_defence`, with a hash of its code to invalidate cached results."""


def import_defence(path: str) -> tuple[Callable[..., Any], str]:
    """Return the function at `module:function`, and a hash of the code that it may run.

    The hash covers the Python files of its package, or those beside a top-level module, and the
    imported modules under the current directory.
    """
    module_name, _, name = path.rpartition(":")
    if not module_name or not name:
        raise ValueError(f"--defence is {path!r}; expected module:function.")
    module_name = module_name.removesuffix(".py")
    try:
        function = getattr(importlib.import_module(module_name), name)
    except (Exception, SystemExit) as error:  # The user's code can fail in any way.
        raise ValueError(f"--defence {path} failed. {type(error).__name__}: {error}") from error
    if not callable(function):
        raise ValueError(f"--defence {path} is a {type(function).__name__}; expected a function.")
    root = sys.modules[module_name.partition(".")[0]]
    files = [
        x for directory in getattr(root, "__path__", ()) for x in Path(directory).rglob("*.py")
    ]
    if not files and (root_file := getattr(root, "__file__", None)):
        files = [Path(root_file), *Path(root_file).parent.glob("*.py")]
    return function, hash_files(files)[:16] + hash_source_code()[:16]


def register_defence(path: str) -> None:
    """Register the defence at `module:function`, under the function's name."""
    name = path.rpartition(":")[2]
    if name in DEFENCES:
        raise ValueError(f"A defence named {name!r} is already registered; expected a new name.")
    candidate, code_hash = import_defence(path)
    if not isinstance(candidate, Defence):
        raise ValueError(f"{path} must be a function under @jaxshield.baselines.defence(...).")
    DEFENCES[name], USER_DEFENCES[name] = candidate, code_hash
