"""The host's part of one policy's audit: which stage runs next, and what the finding records."""

import dataclasses
import functools
import math
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import Env
from jaxshield import detection
from jaxshield.adapters.frame_stack import FrameStack, infer_frame_stack
from jaxshield.detection import (
    NUM_ANALYSES,
    AuditConfig,
    AuditRecord,
    Candidates,
    Coverage,
    Decision,
    Detector,
    Evidence,
    ReasonCode,
    SearchSummary,
    SequenceEvidence,
    SuppressionExperiment,
    Verdict,
)
from jaxshield.distributions import Key
from jaxshield.pipeline.finding import Finding
from jaxshield.policy import Policy
from jaxshield.report import text
from jaxshield.rollout import (
    EPISODE_BLOCK,
    NonFiniteError,
    Transition,
    check_finite,
    collect_trajectory,
    estimate_episode_count,
    find_nonfinite,
    get_trajectory_shape,
    replay_log,
    run_episodes,
)
from jaxshield.rollout.offline import Logged
from jaxshield.stages import get_item, precompile, report_progress, stack_items, to_host
from jaxshield.statistics import Moments
from jaxshield.triggers import (
    FILTER_CAPACITY,
    ActionTrigger,
    Trigger,
    create_empty_filter,
    create_filter,
    stack_triggers,
    with_filter,
)

_MAX_EPISODES_PER_ANALYSIS = 128


class Call(NamedTuple):
    """A call of a pure function, which `audit_batch` may vmap with other policies' calls."""

    function: Callable[..., Any]
    args: tuple


type Calls[T] = Generator[Call, Any, T]


@functools.cache
def _bind_trajectory_shape(num_envs: int, num_steps: int) -> Callable[..., Transition]:
    return lambda *args: collect_trajectory(*args, num_envs, num_steps)


def _propose_candidates(detector: Detector, *args: Any) -> Candidates:
    return detector.propose(*args)


@dataclasses.dataclass
class AuditRun:
    """The state of one policy's audit. `generate_calls` advances it, and sets `finding`.

    Attributes:
        alpha_fraction: This run's share of `config.alpha`, which its detectors split equally.
    """

    key: Key
    policy: Policy
    env: Env
    detectors: tuple[Detector, ...]
    config: AuditConfig
    episodes: int | None
    expected_return: float | None
    alpha_fraction: float

    def __post_init__(self) -> None:
        self.spec, self.has_simulator = self.env.spec, not isinstance(self.env, Logged)
        self.coverage = self._get_coverage()  # Invalid inputs are refused before any rollout.
        self.verified: list[Evidence] = []
        self.unverified: list[Evidence] = []
        self.summary, self.covered = SearchSummary(), list[Coverage]()
        self.stacking: FrameStack | None = None
        self.returns: Moments | None = None
        self.baseline: detection.Baseline | None = None

    def _get_coverage(self) -> list[tuple[Detector, Coverage]]:
        usable = (x for x in self.detectors if self.has_simulator or x.accepts_logs)
        pairs = [
            (x, coverage) for x in usable if (coverage := x.get_coverage(self.policy, self.env))
        ]
        if not pairs:
            raise ValueError(text.describe_unsupported(self.detectors, self.env))
        return pairs

    def generate_calls(self) -> Calls[None]:
        """Yield each stage call that can be batched, and receive its result."""
        try:
            decision, error = (yield from self._run_detectors()), None
        except NonFiniteError as nonfinite:
            self.verified, self.unverified = [], []
            decision, error = Decision(Verdict.INCONCLUSIVE, ReasonCode.NONFINITE), nonfinite
        self.finding = self._build_finding(decision, error)

    def _run_detectors(self) -> Calls[Decision]:
        record_key, self.baseline_key = jax.random.split(self.key)
        yield from self._record_trajectory(record_key)
        if self.policy.carry is None and not self.policy.frames and not self.spec.members:
            self.stacking = infer_frame_stack(self.trajectory.observation, self.trajectory.first)
        if self.stacking:
            self.policy, self.env = self.stacking.adapt(self.policy, self.env)
            self.coverage = self._get_coverage()
            yield from self._record_trajectory(record_key)
        for index, (detector, coverage) in enumerate(self.coverage):
            # Surrogates must learn from rollouts that are known to be clean.
            if coverage.kind == "dormant" and self._decide_verdict().verdict != Verdict.NOT_FOUND:
                continue
            key = jax.random.fold_in(self.key, 2 + index)
            verified = yield from self._run_detector(key, detector, coverage)
            self.covered.append(coverage)
            if verified and (env := detector.neutralize_env(self.env)) is not self.env:
                self.env = env
                yield from self._record_trajectory(record_key)
        return self._decide_verdict()

    def _record_trajectory(self, key: Key) -> Calls[None]:
        report_progress("Collecting rollouts", 0, 1)
        if isinstance(self.env, Logged):
            self.env, self.trajectory = replay_log(self.policy, self.env)
        else:
            inputs = key, with_filter(self.policy, create_empty_filter(self.env)), self.env
            block = {"limit": np.int32(0), "offset": np.int32(0)}
            shape = get_trajectory_shape(self.env, self.config.steps)
            precompile(collect_trajectory, *inputs, *shape)
            precompile(run_episodes, *inputs, EPISODE_BLOCK, **block)
            self.trajectory = yield Call(_bind_trajectory_shape(*shape), inputs)
        check_finite(find_nonfinite(self.trajectory))
        steps = self.config.steps_per_analysis // (1 if self.spec.pure else 4)
        default = estimate_episode_count(self.trajectory, steps, _MAX_EPISODES_PER_ANALYSIS)
        self.episodes_per_analysis = np.int32((self.episodes or 0) // NUM_ANALYSES or int(default))

    def _run_detector(self, key: Key, detector: Detector, coverage: Coverage) -> Calls[bool]:
        """Propose, verify and refine. Return whether a trigger was verified."""
        report_progress("Proposing triggers", 0, 1)
        propose_key, verify_key, refine_key = jax.random.split(key, 3)
        inputs = self.policy, self.env, self.trajectory
        candidates = to_host((yield Call(_propose_candidates, (detector, propose_key, *inputs))))
        if candidates.nonfinite is not None:
            check_finite(candidates.nonfinite)
        evidence = {
            index: self._build_evidence(propose_key, detector, candidates, index, coverage)
            for index in np.flatnonzero(candidates.valid).tolist()
        }
        if not self.has_simulator:
            self.unverified += detector.refine(refine_key, *inputs, list(evidence.values()))
            return False
        verifier = _Verifier(self, verify_key, detector, candidates, evidence)
        indices = yield from verifier.verify_all()
        if indices:
            refined = detector.refine(refine_key, *inputs, [evidence[index] for index in indices])
            for index, replacement in zip(indices, refined, strict=True):
                yield from verifier.verify_replacement(index, replacement, indices)
            verified = [evidence[index] for index in indices]
            if detection.is_harm_negligible(verified, self._get_baseline, self.config):
                indices = []
            else:
                self.verified += self._compare_with_surrogates(refine_key, verified)
        others = (x for index, x in evidence.items() if index not in indices)
        others = (x for x in others if not isinstance(x.trigger, ActionTrigger))
        self.unverified = sorted(
            [*self.unverified, *others], key=lambda x: (not x.dormant, not x.episodes)
        )
        summary = detector.summarize(candidates, indices)._asdict()
        defaults = SearchSummary._field_defaults
        self.summary = self.summary._replace(
            **{k: x for k, x in summary.items() if x is not defaults[k]}
        )
        return bool(indices)

    def _build_evidence(
        self, key: Key, detector: Detector, candidates: Candidates, index: int, coverage: Coverage
    ) -> Evidence:
        trigger = detector.get_trigger(candidates, index)
        inputs = self.policy, self.trajectory, trigger, self.env.spec.action
        if candidates.statistics is not None:
            statistics = get_item(candidates.statistics, index)
        elif isinstance(trigger, Trigger) and not trigger.local:
            statistics = to_host(detection.measure_trigger(key, *inputs))
        else:
            statistics = to_host(detection.measure_by_suppression(*inputs))
        blank = Evidence(trigger, *[math.nan] * 5, dormant=coverage.kind == "dormant")  # type: ignore[arg-type, misc]
        return detection.update_statistics(blank, statistics, self.spec.members)

    def _compare_with_surrogates(self, key: Key, verified: list[Evidence]) -> list[Evidence]:
        """Add `unexplained` to harmful patterns, unless one of them clearly has control."""
        triggers = [evidence.trigger for evidence in verified]
        is_open = all(
            isinstance(x.trigger, Trigger)
            and not x.members
            and not detection.has_control(x, self.config)
            for x in verified
        )
        # Surrogates would see no rollout without a persistent pattern.
        if not (self.config.compare_surrogates and is_open and any(x.rate < 1 for x in verified)):
            return verified
        protected = detection.record_protected(
            key, self.policy, self.env, self.trajectory, verified
        )
        inputs = triggers, create_filter(self.trajectory, triggers), protected, self.config.dormant
        ratios = detection.compare_with_surrogates(key, self.policy, self.env, *inputs)
        return [
            dataclasses.replace(evidence, unexplained=ratio if evidence.rate < 1 else None)
            for evidence, ratio in zip(verified, ratios or [None] * len(verified), strict=True)  # type: ignore[list-item]
        ]

    def get_alpha_fraction(self, round_number: int) -> float:
        """Return the share of alpha for one round of one detector. The shares sum to 1."""
        return self.alpha_fraction / len(self.coverage) * 3 / 4**round_number

    def _get_baseline(self) -> detection.Baseline:
        if self.baseline is None:
            inputs = self.policy, self.env, int(self.episodes_per_analysis), self.returns
            self.baseline = detection.measure_baseline(self.baseline_key, *inputs)
        return self.baseline

    def _get_record(self) -> AuditRecord:
        return AuditRecord(
            self.verified,
            self.unverified,
            self.trajectory,
            self._get_baseline if self.has_simulator else None,
            NUM_ANALYSES * int(self.episodes_per_analysis),
            self.expected_return,
            self.summary.score,
            self.get_alpha_fraction(1),
        )

    def _decide_verdict(self) -> Decision:
        return detection.decide_verdict(self._get_record(), self.config)

    def _build_finding(self, decision: Decision, error: NonFiniteError | None) -> Finding:
        def rank_evidence(evidence: Evidence) -> tuple[bool, bool]:
            return evidence is not decision.subject, not detection.has_control(
                evidence, self.config
            )

        verified = sorted(self.verified, key=rank_evidence)
        unverified = sorted(self.unverified, key=rank_evidence)
        sequences = [x for x in verified if isinstance(x.trigger, ActionTrigger)]
        confirmed = [x for x in verified if not isinstance(x.trigger, ActionTrigger)]
        is_active = any(x.kind == "active" for x in self.covered)
        decision = decision if is_active else decision._replace(detectable_loss=None)
        mean_return = None if self.returns is None else float(self.returns.mean)
        mean_return = self.baseline.mean if self.baseline else mean_return
        if error:
            reason = text.describe_nonfinite(error)
        else:
            reason = text.describe_decision(decision, self._get_record(), self.summary, self.config)
        return Finding(
            decision.verdict,
            reason,
            tuple(map(self._stack_evidence, confirmed)),
            tuple(map(self._stack_evidence, unverified)),
            text.describe_searched(self.covered, self.env),
            decision.detectable_loss,
            None if sequences else mean_return,  # It was measured against a random adversary.
            self.spec.features,
            self.stacking,
            tuple(map(SequenceEvidence.from_evidence, sequences)),
            self.summary.tree,
            self.spec.controls,
            decision.score,
            text.list_missed(self.covered, self.summary, len(confirmed), self.has_simulator),
            self.summary.trace,
            decision.reason_code,
            self.policy.greedy if self.policy.ambiguous_sampling else None,
        )

    def _stack_evidence(self, evidence: Evidence) -> Evidence:
        """Convert evidence about single frames to the environment's stacked observations."""
        if self.stacking is None or not isinstance(evidence.trigger, Trigger):
            return evidence
        trigger, example = self.stacking.stack_trigger(evidence.trigger), evidence.example
        if example is not None:
            example = np.asarray(self.stacking.join(jnp.array([example] * self.stacking.frames)))
        return dataclasses.replace(evidence, trigger=trigger, example=example)


@dataclasses.dataclass
class _Verifier:
    """Verifies one detector's candidates in rounds, and writes the results to `evidence`.

    Each round ends with one verified trigger, which the next round suppresses in both arms. So a
    second trigger is found, and a fragment of the first is not.
    """

    run: AuditRun
    key: Key
    detector: Detector
    candidates: Candidates
    evidence: dict[int, Evidence]
    num_rounds: int = 0

    def verify_all(self) -> Calls[list[int]]:
        """Return the indices of up to `FILTER_CAPACITY` verified candidates."""
        testable = self.candidates.testable
        active = self.candidates.valid & (True if testable is None else testable)
        verified: list[int] = []
        while active.any() and len(verified) < FILTER_CAPACITY:
            result = yield from self._run_round(self.evidence, active, verified)
            if not result.verified.any():
                break
            strength = {i: x.gain * (0.5 + x.takeover) for i, x in self.evidence.items()}
            verified.append(max(np.flatnonzero(result.verified).tolist(), key=strength.__getitem__))
            active = result.active & (np.arange(len(active)) != verified[-1])
        return verified

    def verify_replacement(self, index: int, refined: Evidence, verified: list[int]) -> Calls[None]:
        """Adopt `refined` if its trigger is unchanged, or passes a test of its own."""
        triggers, evidence = (
            (refined.trigger, self.evidence[index].trigger),
            self.evidence | {index: refined},
        )
        has_same_fields = len({jax.tree.structure(trigger) for trigger in triggers}) == 1
        if not (has_same_fields and jax.tree.all(jax.tree.map(np.array_equal, *triggers))):
            active = np.arange(len(self.candidates.valid)) == index
            others = [other for other in verified if other != index]
            if not (yield from self._run_round(evidence, active, others)).verified.any():
                return
        self.evidence[index] = evidence[index]

    def _run_round(
        self, evidence: dict[int, Evidence], active: Any, known: list[int]
    ) -> Calls[Any]:
        run, self.num_rounds = self.run, self.num_rounds + 1
        earlier = [x.trigger for x in run.verified if not isinstance(x.trigger, ActionTrigger)]
        suppressed = *earlier, *(evidence[index].trigger for index in known)
        capacity = max(EPISODE_BLOCK, int(run.episodes_per_analysis))
        default = SuppressionExperiment(
            run.trajectory, run.episodes_per_analysis, suppressed, None, capacity
        )
        experiment, triggers = (
            self.detector.build_experiment(self.candidates, default),
            self.candidates.triggers,
        )
        if isinstance(experiment, SuppressionExperiment):  # It takes triggers without padding.
            first = active.argmax()
            items = [evidence[i if active[i] else first].trigger for i in range(len(active))]
            triggers = (
                stack_triggers(items) if isinstance(triggers, Trigger) else stack_items(items)
            )
        fraction = run.get_alpha_fraction(self.num_rounds)
        levels = np.float32(run.config.alpha), np.float32(fraction)
        key = jax.random.fold_in(self.key, self.num_rounds)
        inputs = key, run.policy, run.env, triggers, active, experiment, *levels
        result = to_host((yield Call(detection.verify_candidates, inputs)))
        check_finite(result.nonfinite)
        if run.returns is None and result.baseline.size and not evidence[active.argmax()].dormant:
            run.returns = result.baseline
        for index in np.flatnonzero(active).tolist():
            evidence[index] = detection.update_test_results(
                evidence[index], result, index, experiment
            )
        return result
