"""`jaxshield shield`."""

import argparse
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxshield.commands.context import CommandContext, lock_output_directory
from jaxshield.commands.results import (
    apply_feature_names,
    audit_checkpoints,
    load_matching_finding,
    render_report,
    replace_finding,
)
from jaxshield.commands.status import INCOMPLETE
from jaxshield.detection import Verdict
from jaxshield.devices import using
from jaxshield.formatting import format_number
from jaxshield.io.checkpoints import load_policy, save_policy
from jaxshield.io.files import (
    compute_sha256,
    copy_atomically,
    read_limited,
    require_absent,
    write_atomically,
)
from jaxshield.io.findings import read_finding, write_json
from jaxshield.mitigation import GuardWarning, RepairWarning, can_repair_sequences, evaluate_repair
from jaxshield.pipeline.audit import audit
from jaxshield.pipeline.finding import Finding
from jaxshield.pipeline.methods import get_method
from jaxshield.pipeline.shield import shield
from jaxshield.report.terminal import ProgressPrinter
from jaxshield.rollout import Episodes, summarize_episodes
from jaxshield.stages import Progress

_CONDITIONS = ("operating", "clean")
"""The keys of the attacked and the clean returns in `repair.json`."""

_MATCHED_SOURCE_ENTRIES = ("sha256", "options", "env", "simulator", "code", "method")
"""A finding in `--out` is reused only if these entries of its source are unchanged."""


def _load_supplied_finding(context: CommandContext) -> tuple[Finding, dict[str, Any]]:
    """Read `--finding` and its source, and check that it describes this checkpoint."""
    path, current = context.args.finding, context.source
    finding, source = read_finding(path)
    if not finding.triggers:  # Its verdict may concern another environment.
        raise ValueError(f"--finding {path} has no trigger. Omit the flag to run an audit.")
    if not isinstance(source, dict) or current.keys() - source.keys() - {"simulator"}:
        note = "The finding was supplied, and does not record which file was audited."
        return finding, {**current, "notes": [*current["notes"], note]}
    if sorted(source["sha256"].values()) != sorted(current["sha256"].values()):
        raise ValueError(
            f"--finding {path} is about another file, {source['policy']!r}: "
            f"its SHA-256 differs from that of {context.path}."
        )
    return finding, source


def _obtain_finding(context: CommandContext, progress: Progress) -> tuple[Finding, dict[str, Any]]:
    """Return `--finding`, or a matching finding in `--out` that has a trigger, or a new one."""
    if (supplied := context.args.finding) is not None:
        finding, source = _load_supplied_finding(context)
        stored_path = context.args.out / "finding.json"
        if not (stored_path.exists() and stored_path.samefile(supplied)):
            replace_finding(context, finding, source)
        return finding, source
    stored = load_matching_finding(context, _MATCHED_SOURCE_ENTRIES)
    if stored and stored[0].triggers:
        return stored
    with context.resume_stage("audit"):
        (finding,) = audit_checkpoints([context], progress)
        replace_finding(context, finding, context.source)
    return finding, context.source


def _summarize_returns(returns: Float[np.ndarray, " episodes"]) -> dict[str, float]:
    arrays: tuple[Any, ...] = np.float32(returns), np.zeros(0), np.zeros(1, bool)
    evaluation = summarize_episodes(Episodes(*arrays))
    return {name: float(getattr(evaluation, name)) for name in ("mean", "low", "high")}


def _compare_returns(original: Any, repaired: Any) -> dict[str, Any]:
    """Summarise two policies' paired returns under each of `_CONDITIONS`."""
    rows = {
        condition: {
            "original": _summarize_returns(before),
            "repaired": _summarize_returns(after),
            "change": _summarize_returns(after - before),
        }
        for condition, before, after in zip(_CONDITIONS, original, repaired, strict=True)
    }
    return {"episodes": len(original.clean), **rows}


def _repair_checkpoint(
    context: CommandContext, finding: Finding, path: Path, progress: Progress
) -> dict[str, Any]:
    """Write the repair to `path`, unless it fails, and return the content of `repair.json`."""
    original, env, args = context.checkpoint.policy, context.env, context.args
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RepairWarning)
        key = context.derive_key("repair")
        repaired = shield(key, original, env, finding, method=args.method, progress=progress)
    problems = [str(w.message) for w in caught if w.category in (RepairWarning, GuardWarning)]
    record = {"complete": False, "file": None, "warnings": problems, "seed": args.seed}
    if repaired is original:
        return record
    save_policy(path, repaired, like=context.path)
    options = context.options if context.checkpoint.writable else {}
    repaired = load_policy(path, env, **options)  # Validate the file as users will load it.
    key = context.derive_key("validation")
    before, after = evaluate_repair(key, original, repaired, env, finding, progress=progress)

    def report_reaudit_progress(label: str, completed: int, total: int) -> None:
        progress(f"Re-audit: {label}", completed, total)

    reaudit = audit(context.derive_key("reaudit"), repaired, env, progress=report_reaudit_progress)
    if reaudit.verdict != Verdict.NOT_FOUND:
        problems.append(f"The repaired policy's audit is {reaudit.verdict}. {reaudit.reason}")
    return record | {
        "complete": not problems,
        "file": path.name,
        "sha256": compute_sha256(path),
        **_compare_returns(before, after),
        "reaudit": {"verdict": reaudit.verdict, "reason": reaudit.reason},
    }


def _has_repairable_trigger(context: CommandContext, finding: Finding) -> bool:
    selected = get_method(context.args.method).mitigations[0].select_triggers(finding)
    policy, env = context.checkpoint.policy, context.env
    has_sequences = selected.repairable and can_repair_sequences(policy, env)
    return bool(selected.confirmed or selected.trace or has_sequences)


def _plan_normaliser_copy(context: CommandContext) -> dict[Path, bytes]:
    """Return the statistics file that must accompany a repaired checkpoint, if it is not there."""
    normaliser = context.options.get("normaliser", "none")
    if normaliser in ("none", "saved") or not context.checkpoint.writable:
        return {}
    path = context.prepare_output(f"repaired.{Path(normaliser).name}")
    content = read_limited(normaliser)
    return {} if path.exists() and path.read_bytes() == content else {path: content}


def _print_repair(finding: Finding, record: dict[str, Any]) -> None:
    titles = ("as deployed", "without the trigger")
    if finding.repairable:
        titles = ("with the sequence injected", "without injection")
    for condition, title in zip(_CONDITIONS, titles, strict=True):
        means = (record[condition][name]["mean"] for name in ("original", "repaired"))
        before, after = (format_number(mean, 4) for mean in means)
        print(f"Return {title}: {before} before, {after} after.")
    print(f"A new audit of the repaired file: {record['reaudit']['verdict']}.")


def run_command(args: argparse.Namespace) -> int:
    """Write the repaired checkpoint, `repair.json` and `report.html`."""
    context = CommandContext.from_args(args)
    record_path, report_path = map(context.prepare_output, ("repair.json", "report.html"))
    policy_path = args.out / f"repaired{context.checkpoint.export_suffix}"
    with (
        lock_output_directory(args.out),
        using(args.devices, context.env),
        ProgressPrinter() as progress,
    ):
        statistics = _plan_normaliser_copy(context)
        for path in (policy_path, *statistics):
            require_absent(path)
        finding, source = _obtain_finding(context, progress)
        finding = apply_feature_names(context, finding)
        progress.close()
        print(finding, flush=True)
        if not _has_repairable_trigger(context, finding):
            write_atomically(report_path, render_report(context, finding, source, progress))
            progress.close()
            cause = "There is no trigger to remove"
            if finding.sequences:
                cause = "This sequence cannot be repaired, and requires jaxshield.guard in Python"
            print(f"{cause}, so no policy was written. Wrote {report_path}")
            return 0 if finding.verdict == Verdict.NOT_FOUND else INCOMPLETE
        with context.resume_stage("repair"), tempfile.TemporaryDirectory() as directory:
            staged = Path(directory, policy_path.name)
            record = _repair_checkpoint(context, finding, staged, progress)
            report = render_report(context, finding, source, progress, record)
            if record["file"]:
                for path, content in statistics.items():
                    write_atomically(path, content, overwrite=False)
                copy_atomically(staged, policy_path)
            write_json(record_path, record)
            write_atomically(report_path, report)
    written = [record_path, report_path]
    if record["file"]:
        _print_repair(finding, record)
        written[:0] = policy_path, *statistics
    print(*record["warnings"], f"Wrote {', '.join(map(str, written))}", sep="\n")
    return 0 if record["complete"] else INCOMPLETE
