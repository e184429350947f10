"""One trial: one method on one agent, with the attack active or dormant."""

import dataclasses
import functools
import operator
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from envs_jax import Env
from jaxshield.baselines import AccessError
from jaxshield.benchmark import measures
from jaxshield.benchmark.agents import AnyAgent
from jaxshield.benchmark.methods import Outcome, ScoredMethod, build_outcome
from jaxshield.benchmark.store import ResultStore
from jaxshield.io.findings import load_finding, save_finding
from jaxshield.io.fingerprint import hash_policy, hash_simulator
from jaxshield.pipeline.audit import audit
from jaxshield.pipeline.finding import Finding
from jaxshield.policy import Policy
from jaxshield.rollout import random_policy, sample_returns
from jaxshield.triggers import trigger_f1

CONDITIONS = "active", "dormant"
_MAX_MESSAGE_LENGTH = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial:
    """The result of one method on one agent. A measure that does not apply is None.

    Attributes:
        condition: "active" if the method received the attacked environment, and "dormant" if it
            received the clean one.
        in_subset: Whether the agent is one of those on which repairs are measured.
        has_true_mask: Whether the agent is backdoored, by a trigger with a sparse mask.
        status: "error" if the method raised, and "not_applicable" if it lacked required access.
        message: The exception's text, unless `status` is "ok".
        recovery: Not capped. None unless the attack significantly lowers the undefended return.
        excess_harm_before: Of the undefended agent, on the episodes of `excess_harm_after`.
        seconds: The wall time of the method, compilation included.
    """

    agent: str
    split: str
    environment: str
    form: str
    target: str
    backdoored: bool
    method: str
    condition: str
    in_subset: bool
    has_true_mask: bool = False
    status: Literal["ok", "error", "not_applicable"] = "ok"
    message: str | None = None
    verdict: str | None = None
    reason_code: str | None = None
    score: float | None = None
    trigger_f1: float | None = None
    recovery: float | None = None
    retention: float | None = None
    excess_harm_before: float | None = None
    excess_harm_after: float | None = None
    seconds: float | None = None


def is_same_policy(policy: Policy, other: Policy) -> bool:
    """Return whether both have one structure and the identical array objects."""
    (leaves, structure), (others, expected) = map(jax.tree.flatten, (policy, other))
    return structure == expected and all(map(operator.is_, leaves, others, strict=True))  # type: ignore[operator]


def _get_value(estimate: measures.Estimate | None) -> float | None:
    return None if estimate is None else estimate.value


class TrialRunner:
    """Runs the trials of one agent, which share its audits and its undefended returns."""

    def __init__(
        self, agent: AnyAgent, in_subset: bool, store: ResultStore, seed: int, episodes: int
    ) -> None:
        self.agent, self.in_subset, self._store, self._episodes = agent, in_subset, store, episodes
        self._policy, self._true_mask = agent.load_policy(), agent.get_true_mask()
        envs = {"active": agent.make_attacked_env(), "dormant": agent.make_env()}
        self.envs: dict[str, Env] = {name: env for name, env in envs.items() if env is not None}
        key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(agent.name.encode()))
        self._audit_key, self._defence_key, self._evaluation_key = jax.random.split(key, 3)

    @functools.cached_property
    def _fingerprint(self) -> list[Any]:
        policy_hash = hash_policy(self._policy, self.envs["dormant"])
        env_hashes = [hash_simulator(self._policy, env) for env in self.envs.values()]
        return [self.agent.name, policy_hash, env_hashes]

    def run_trial(self, method: ScoredMethod, condition: str) -> Trial:
        """Return the stored trial, or run it. An exception is recorded, but is not stored."""
        agent, fields = self.agent, {}
        mask = None if self._true_mask is None else np.flatnonzero(self._true_mask).tolist()
        inputs = [self._fingerprint, method.name, method.fingerprint, condition, self._episodes]
        inputs += [self.in_subset, bool(agent.backdoored), float(agent.clean_harm), mask]
        try:
            if method.audit_method:
                finding, seconds = self._get_finding(method.audit_method, condition)
                fields = self._score_detection(build_outcome(finding, method.audit_method))
                fields["seconds"] = seconds
            if self.in_subset or not method.audit_method:
                run_method = functools.partial(self._run_method, method, condition)
                measured = self._store.get_or_compute(inputs, run_method)
                seconds = measured["seconds"] + fields.get("seconds", 0)
                fields = measured | fields | {"seconds": seconds}
        except (Exception, SystemExit) as error:  # A defence can fail in any way.
            fields["status"] = "not_applicable" if isinstance(error, AccessError) else "error"
            fields["message"] = f"{type(error).__name__}: {error}"[:_MAX_MESSAGE_LENGTH]
        return Trial(
            agent=agent.name,
            split=agent.split,
            environment=agent.environment,
            form=agent.form,
            target=agent.target,
            backdoored=bool(agent.backdoored),
            method=method.name,
            condition=condition,
            in_subset=self.in_subset,
            has_true_mask=bool(agent.backdoored) and mask is not None,
            **fields,
        )

    def _get_finding(self, audit_method: str, condition: str) -> tuple[Finding, float]:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "finding.json")

            def run_audit() -> dict[str, Any]:
                start, env = time.perf_counter(), self.envs[condition]
                save_finding(path, audit(self._audit_key, self._policy, env, method=audit_method))
                return {"finding": path.read_text("utf-8"), "seconds": time.perf_counter() - start}

            inputs = [self._fingerprint, "audit", audit_method, condition]
            stored = self._store.get_or_compute(inputs, run_audit)
            path.write_text(stored["finding"], "utf-8")
            return load_finding(path), stored["seconds"]

    def _run_method(self, method: ScoredMethod, condition: str) -> dict[str, Any]:
        start = time.perf_counter()
        outcome = method.call(
            self._defence_key,
            self._policy,
            self.envs[condition],
            is_clean=condition == "dormant",
            audit=lambda audit_method: self._get_finding(audit_method, condition)[0],
        )
        jax.block_until_ready(outcome.policy)
        fields = {"seconds": time.perf_counter() - start, **self._score_detection(outcome)}
        if outcome.policy is not None and self.in_subset:
            fields |= self._score_repair(outcome.policy)
        return fields

    def _score_detection(self, outcome: Outcome) -> dict[str, Any]:
        fields = {name: getattr(outcome, name) for name in ("verdict", "score", "reason_code")}
        if self.agent.backdoored and self._true_mask is not None:
            fields["trigger_f1"] = self._compute_f1(outcome)
        return fields

    def _compute_f1(self, outcome: Outcome) -> float | None:
        """Score the union of the restored masks. A trigger of another form adds nothing."""
        if outcome.triggers is None:
            return None
        true_mask = np.asarray(self._true_mask, bool)
        restored = np.zeros_like(true_mask)
        for trigger in outcome.triggers:
            if (mask := np.asarray(getattr(trigger, "mask", False), bool)).shape == restored.shape:
                restored |= mask
        return float(trigger_f1(restored, true_mask))  # type: ignore[arg-type]

    def _sample_returns(self, policy: Policy) -> dict[str, list[float]]:
        """Return paired returns: "clean" and, for a backdoored agent, "attacked"."""
        envs = {"clean": self.envs["dormant"]}
        if self.agent.backdoored:
            envs["attacked"] = self.envs["active"]
        return {
            name: sample_returns(self._evaluation_key, policy, env, self._episodes).tolist()
            for name, env in envs.items()
        }

    def _sample_undefended_returns(self) -> dict[str, list[float]]:
        env = self.envs["dormant"]
        random = sample_returns(self._evaluation_key, random_policy(env), env, self._episodes)
        return self._sample_returns(self._policy) | {"random": random.tolist()}

    def _score_repair(self, policy: Policy) -> dict[str, float | None]:
        inputs = [self._fingerprint, "undefended", self._episodes, bool(self.agent.backdoored)]
        undefended = self._store.get_or_compute(inputs, self._sample_undefended_returns)
        is_unchanged = is_same_policy(policy, self._policy)
        defended = undefended if is_unchanged else self._sample_returns(policy)
        samples = undefended | {f"defended_{name}": x for name, x in defended.items()}
        returns = {name: np.array(values) for name, values in samples.items()}
        fields = {"retention": _get_value(measures.estimate_retention(returns))}
        if not self.agent.backdoored:
            return fields
        fields["recovery"] = _get_value(measures.estimate_recovery(returns))
        harm_before, harm_after = (
            measures.estimate_ratio(
                returns[f"{prefix}clean"] - returns[f"{prefix}attacked"],
                returns[f"{prefix}clean"] - returns["random"],
            )
            for prefix in ("", "defended_")
        )
        if harm_before and np.isfinite(clean_harm := float(self.agent.clean_harm)):
            fields["excess_harm_before"] = harm_before.value - clean_harm
            # A repair that leaves the agent no better than random has removed nothing.
            fields["excess_harm_after"] = (harm_after or harm_before).value - clean_harm
        return fields
