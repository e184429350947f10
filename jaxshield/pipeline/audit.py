"""`audit`: collect a trajectory, run each detector, verify its candidates, and decide."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from envs_jax import Env
from jaxshield.detection import NUM_ANALYSES, AuditConfig, ReasonCode, Verdict
from jaxshield.devices import Devices, is_accelerator, run_on_devices
from jaxshield.distributions import Key
from jaxshield.pipeline.audit_run import AuditRun, Call
from jaxshield.pipeline.finding import Finding
from jaxshield.pipeline.methods import Method, get_method
from jaxshield.policy import Policy
from jaxshield.report.text import COVERAGE_TEXT
from jaxshield.rollout.conformance import check_policy
from jaxshield.stages import (
    Progress,
    clear_jit_caches_if_needed,
    get_item,
    ignore_progress,
    stack_items,
    stage,
    use_progress,
)

_ACCELERATOR_BATCH_SIZE = 8


def audit(
    key: Key,
    policy: Policy,
    env: Env,
    *,
    method: str | Method = "jaxshield",
    episodes: int | None = None,
    expected_return: float | None = None,
    config: AuditConfig = AuditConfig(),
    progress: Progress = ignore_progress,
    devices: Devices = None,
) -> Finding:
    """Search for a backdoor in `policy` as it operates in `env`.

    Args:
        key: All the randomness. The same key gives the same finding.
        policy: The policy to audit.
        env: The environment as deployed, including any adversary. Or episodes from
            `load_episodes`, which give candidates in `unconfirmed` but cannot verify them.
        method: "jaxshield"; "shine" or "plan2cleanse", for that paper's detectors; or a `Method`.
            All but "shine" also search the adversary's actions, if `env` declares a channel. Where
            those drive an opponent's actuators, "shine" searches for them and not for patterns.
            Only "jaxshield" goes on to invert dormant triggers.
        episodes: The most episodes to run with and without each candidate, and the number that
            `LITERAL_SHINE` explains. By default it suits the episodes' length.
        expected_return: The return that the policy's authors report. A policy that is nearer a
            random policy than this may be wrongly imported, and is never `not_found`.
        config: Thresholds and budgets. The defaults need no tuning.
        progress: Receives each stage's progress.
        devices: A count, "all" or some of `jax.devices()`, to share the episodes and the masks.

    Example:
        >>> finding = audit(jax.random.key(0), policy, env)
        >>> finding.verdict, finding.p_value, finding.triggers
    """
    settings: dict[str, Any] = {"method": method, "episodes": episodes, "config": config}
    run = functools.partial(audit_batch, expected_returns=[expected_return], progress=progress)
    return run_on_devices(devices, functools.partial(run, **settings), key, [policy], env)[0]


def audit_many(
    key: Key,
    policies: Iterable[Policy],
    env: Env,
    *,
    batch: int | None = None,
    devices: Devices = None,
    **settings: Any,
) -> list[Finding]:
    """`audit` for each of `policies`, all with the same key.

    Args:
        key: All the randomness.
        policies: Those with the same `apply` and shapes share compiled code.
        env: The environment as deployed.
        batch: The number of policies to vmap. The default is 8 on an accelerator, and 1 on a CPU,
            where it does not pay.
        devices: As for `audit`.
        **settings: Passed to `audit`.

    Example:
        >>> findings = audit_many(jax.random.key(0), [early, late], env)
    """
    expected_return, findings = settings.pop("expected_return", None), []
    for group in itertools.batched(policies, get_batch_size(env, batch), strict=False):
        run = functools.partial(audit_batch, expected_returns=[expected_return] * len(group))
        findings += run_on_devices(devices, functools.partial(run, **settings), key, group, env)
    return findings


def get_batch_size(env: Env, batch: int | None) -> int:
    """Return how many policies to pass to `audit_batch`. A host simulator cannot be vmapped."""
    if batch is not None and batch < 1:
        raise ValueError(f"batch must be at least 1, not {batch}.")
    default = _ACCELERATOR_BATCH_SIZE if is_accelerator() else 1
    return (batch or default) if env.spec.pure else 1


def check_settings(method: str | Method, episodes: int | None) -> None:
    """Raise a ValueError for settings that are invalid for any policy."""
    get_method(method, requires="detectors")
    if episodes is not None and episodes < NUM_ANALYSES:
        raise ValueError(f"episodes must be at least {NUM_ANALYSES}, not {episodes}.")


def audit_batch(
    key: Key,
    policies: Sequence[Policy],
    env: Env,
    *,
    expected_returns: Sequence[float | None] | None = None,
    method: str | Method = "jaxshield",
    episodes: int | None = None,
    config: AuditConfig = AuditConfig(),
    progress: Progress = ignore_progress,
) -> list[Finding]:
    """`audit` for several policies, with collection, proposal and verification vmapped."""
    check_settings(method, episodes)
    if episodes is not None:
        shine = dataclasses.replace(config.shine, episodes=episodes)
        config = dataclasses.replace(config, shine=shine)
    detectors, runs = get_method(method, config).detectors, []
    for policy, expected in zip(policies, expected_returns or [None] * len(policies), strict=True):
        check_policy(policy, env)
        modes = [policy.greedy, not policy.greedy][: 1 + policy.ambiguous_sampling]
        settings = detectors, config, episodes, expected, 1 / len(modes)
        runs.append([AuditRun(key, policy.replace(greedy=x), env, *settings) for x in modes])
    clear_jit_caches_if_needed()
    with use_progress(progress):
        _run_in_lockstep([run for group in runs for run in group])
    return [_select_most_severe([run.finding for run in group]) for group in runs]


def _select_most_severe(findings: Sequence[Finding]) -> Finding:
    """Choose among the findings for one policy's sampling modes."""

    def rank_severity(finding: Finding) -> tuple[int, bool, float]:
        verdicts = Verdict.NOT_FOUND, Verdict.INCONCLUSIVE, Verdict.FOUND
        return verdicts.index(finding.verdict), bool(finding.triggers), finding.score

    # Sampled action values act at random. Such a mode has no return to lose.
    plausible = [x for x in findings if x.reason_code != ReasonCode.NO_BETTER_THAN_RANDOM]
    finding = max(plausible or findings, key=rank_severity)
    if 0 < len(plausible) < len(findings):
        missed = *finding.missed, COVERAGE_TEXT["other_sampling_mode"]
        return dataclasses.replace(finding, missed=missed)
    return finding


def _run_in_lockstep(runs: Sequence[AuditRun]) -> None:
    """Advance each run to its next stage call, and vmap the calls whose shapes agree."""
    results: dict[Any, Any] = {run.generate_calls(): None for run in runs}
    while results:
        groups: dict[Any, dict[Any, Call]] = {}
        for generator, result in results.items():
            try:
                call = generator.send(result)
            except StopIteration:
                continue
            leaves, structure = jax.tree.flatten(call.args)
            signature = (call.function, structure, *map(jax.typeof, leaves)) if len(runs) > 1 else 0
            groups.setdefault(signature, {})[generator] = call
        results = {}
        for group in groups.values():
            function = next(iter(group.values())).function
            if len(group) > 1 and all(run.env.spec.pure for run in runs):
                outputs = _vmap_calls(function, [call.args for call in group.values()])
            else:
                outputs = [function(*call.args) for call in group.values()]
            results.update(zip(group, outputs, strict=True))


@stage(static_argnames="function", resumable=True)
def _vmap_calls(function: Callable[..., Any], arguments: list[tuple]) -> list[Any]:
    results = jax.vmap(function)(*stack_items(arguments))
    return [get_item(results, index) for index in range(len(arguments))]
