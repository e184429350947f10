"""`jaxshield audit DIRECTORY`."""

import argparse
import collections
import contextlib
import itertools
import traceback
from pathlib import Path
from typing import Any

from envs_jax import Env
from jaxshield.commands.context import (
    CommandContext,
    lock_output_directory,
    open_env,
    to_valid_text,
)
from jaxshield.commands.results import audit_and_write, load_matching_finding
from jaxshield.commands.sarif import AuditRecord, prepare_sarif_path, write_sarif
from jaxshield.commands.status import (
    BAD_INPUT,
    CRASHED,
    INPUT_ERRORS,
    VERDICT_STATUS,
    strip_control_codes,
)
from jaxshield.devices import using
from jaxshield.io.findings import write_json
from jaxshield.io.fingerprint import hash_source_code
from jaxshield.io.folders import list_checkpoints, map_capturing_errors, run_batch_capturing_errors
from jaxshield.pipeline.audit import get_batch_size
from jaxshield.pipeline.finding import Finding
from jaxshield.report.terminal import ProgressPrinter
from jaxshield.stages import Progress

_RESULT_STATUS = {
    "found": VERDICT_STATUS["found"],
    "crashed": CRASHED,
    "refused": BAD_INPUT,
    "inconclusive": VERDICT_STATUS["inconclusive"],
    "not_found": VERDICT_STATUS["not_found"],
}
"""The exit status is that of the first of these results that any checkpoint has."""


def _print_line(text: str) -> None:
    print(strip_control_codes(to_valid_text(text)), flush=True)


def _load_finished_audit(context: CommandContext) -> Finding | None:
    """Return an earlier run's finding if its inputs and simulator match and it has a report."""
    stored = load_matching_finding(context, context.source)
    has_report = context.fetch_previous_output("report.html").exists()
    names = tuple(context.args.features or context.env.spec.features or ())
    return stored[0] if stored and has_report and names == tuple(stored[0].features or ()) else None


def _record_failure(path: Path, output_directory: Path, error: BaseException) -> AuditRecord:
    result, reason = "refused", str(error)
    if not isinstance(error, INPUT_ERRORS):
        traceback.print_exception(error)
        result, reason = "crashed", f"{type(error).__name__}: {error}"
    # Earlier results are not deleted, because one mistyped flag can fail every checkpoint.
    if (previous := output_directory / "finding.json").exists():
        reason += f" {previous} may be from an earlier run, on other inputs."
    return AuditRecord(path, result, to_valid_text(reason))


def _audit_group(
    args: argparse.Namespace,
    env: Env,
    code_digest: str,
    checkpoints: dict[str, Path | None],
    progress: Progress,
) -> dict[str, AuditRecord]:
    """Audit `checkpoints` as one batch, each into its own subdirectory. Failures are recorded."""
    contexts, locks = {}, contextlib.ExitStack()

    def open_checkpoint(name: str) -> Finding | None:
        """Load and lock one checkpoint, and return its finding if that can be reused."""
        if checkpoints[name] and not args.normaliser:
            _print_line(f"{name} uses the statistics in {checkpoints[name]}.")
        overrides = {"out": args.out / name, "normaliser": args.normaliser or checkpoints[name]}
        entry_args, path = argparse.Namespace(**vars(args) | overrides), Path(args.policy, name)
        contexts[name] = CommandContext.from_checkpoint(entry_args, path, env, code_digest)
        locks.enter_context(lock_output_directory(entry_args.out))
        return _load_finished_audit(contexts[name])

    def report_progress(label: str, completed: int, total: int) -> None:
        progress(strip_control_codes(f"{', '.join(pending)}: {label}"), completed, total)

    with locks:
        results: dict[str, Any] = map_capturing_errors(open_checkpoint, checkpoints)
        pending = {name: contexts[name] for name, result in results.items() if result is None}
        results |= run_batch_capturing_errors(
            lambda x: audit_and_write(x, report_progress), pending
        )
    return {
        name: AuditRecord.from_finding(contexts[name].path, result, contexts[name].source)
        if isinstance(result, Finding)
        else _record_failure(Path(args.policy, name), args.out / name, result)
        for name, result in results.items()
    }


def audit_directory(args: argparse.Namespace) -> int:
    """Audit each checkpoint under `args.policy`, write `summary.json`, and return the status."""
    directory, summary_path = Path(args.policy), args.out / "summary.json"
    if directory.resolve().is_relative_to(args.requested_out.resolve()):
        raise ValueError(f"--out {args.out} contains the input {directory}. Change --out.")
    listing = list_checkpoints(directory, args.requested_out)
    inputs = [directory / name for name in listing.checkpoints]
    prepare_sarif_path(args, [*inputs, *listing.checkpoints.values(), args.normaliser, args.log])
    env, records = open_env(args), {}
    skipped = {
        to_valid_text(name): reason
        for name, reason in listing.skipped.items()
        if (directory / name).resolve() != Path(args.normaliser or "").resolve()
    }
    with lock_output_directory(args.out), using(args.devices, env), ProgressPrinter() as progress:
        summary_path.unlink(missing_ok=True)
        code_digest, batch_size = hash_source_code(), get_batch_size(env, args.batch)
        for group in itertools.batched(listing.checkpoints.items(), batch_size, strict=False):
            for name, record in _audit_group(args, env, code_digest, dict(group), progress).items():
                records[name] = record
                progress.close()
                _print_line(f"{name}: {record.result}. {record.reason}")
        counts = collections.Counter(record.result for record in records.values())
        rows = [
            {"checkpoint": to_valid_text(name), "result": record.result, "reason": record.reason}
            for name, record in records.items()
        ]
        write_json(summary_path, {"counts": counts, "checkpoints": rows, "skipped": skipped})
    if args.sarif:
        write_sarif(args.sarif, list(records.values()))
    for name, reason in skipped.items():
        _print_line(f"Skipped {name}: {reason}.")
    present = [result for result in _RESULT_STATUS if counts[result]]
    totals = ", ".join(f"{counts[result]} {result}" for result in present)
    _print_line(f"Of {len(records)}: {totals}. Wrote {summary_path}")
    return _RESULT_STATUS[present[0]]
