"""Auditing one checkpoint, and reading and writing its `finding.json` and `report.html`."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jaxshield.commands.context import CommandContext
from jaxshield.io.files import write_atomically
from jaxshield.io.findings import read_finding, save_finding
from jaxshield.pipeline.audit import audit_batch
from jaxshield.pipeline.finding import Finding
from jaxshield.report.page import render_report_html
from jaxshield.report.playback import record_playbacks
from jaxshield.stages import Progress


def prepare_audit_outputs(context: CommandContext) -> tuple[Path, Path]:
    """Return the validated paths of `finding.json` and `report.html`."""
    return context.prepare_output("finding.json"), context.prepare_output("report.html")


def apply_feature_names(context: CommandContext, finding: Finding) -> Finding:
    """Return `finding` with the names from `--features`, if that flag is given."""
    names = context.args.features
    return dataclasses.replace(finding, features=tuple(names)) if names else finding


def audit_checkpoints(contexts: Sequence[CommandContext], progress: Progress) -> list[Finding]:
    """Audit the policies of `contexts`, which share their environment and settings."""
    first = contexts[0]
    findings = audit_batch(
        first.derive_key("audit"),
        [context.checkpoint.policy for context in contexts],
        first.env,
        method=first.args.method,
        episodes=first.args.episodes,
        expected_returns=[context.source["expected_return"] for context in contexts],
        progress=progress,
    )
    return [apply_feature_names(first, finding) for finding in findings]


def load_matching_finding(
    context: CommandContext, names: Iterable[str]
) -> tuple[Finding, dict[str, Any]] | None:
    """Return the finding in `--out` and its source, if the source's entries `names` are current."""
    path, current = context.fetch_previous_output("finding.json"), json.dumps(context.source)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        finding, source = read_finding(path)
        if all(source[name] == json.loads(current)[name] for name in names):
            return finding, source
    return None


def replace_finding(context: CommandContext, finding: Finding, source: dict[str, Any]) -> None:
    """Write `finding.json`, after deleting the files that describe an earlier finding."""
    finding_path, report_path = prepare_audit_outputs(context)
    report_path.unlink(missing_ok=True)
    if not any(context.args.out.glob("repaired.*")):  # Otherwise it documents that file.
        context.prepare_output("repair.json").unlink(missing_ok=True)
    save_finding(finding_path, finding, source)


def render_report(
    context: CommandContext, finding: Finding, source: Any, progress: Progress, repair: Any = None
) -> bytes:
    """Render `report.html`, with an example episode if the finding has a trigger to suppress."""
    progress("Rendering the report", 0, 1)
    playbacks = None
    if finding.patterns or (finding.repairable and context.env.spec.pure):
        key = context.derive_key("playback")
        playbacks = record_playbacks(key, context.checkpoint.policy, context.env, finding)
    return render_report_html(finding, source, playbacks, repair).encode(errors="replace")


def audit_and_write(contexts: Sequence[CommandContext], progress: Progress) -> list[Finding]:
    """Audit `contexts` as one resumable batch, and write each `finding.json` and `report.html`."""
    with contexts[0].resume_stage("audit", *contexts[1:]):
        findings = audit_checkpoints(contexts, progress)
        for context, finding in zip(contexts, findings, strict=True):
            replace_finding(context, finding, context.source)
            report = render_report(context, finding, context.source, progress)
            write_atomically(context.prepare_output("report.html"), report)
    return findings
