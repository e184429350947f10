"""`jaxshield audit`."""

import argparse
from pathlib import Path

from jaxshield.commands.context import CommandContext, lock_output_directory
from jaxshield.commands.directory import audit_directory
from jaxshield.commands.results import audit_and_write, prepare_audit_outputs
from jaxshield.commands.sarif import AuditRecord, prepare_sarif_path, write_sarif
from jaxshield.commands.status import VERDICT_STATUS
from jaxshield.devices import using
from jaxshield.io.folders import is_checkpoint_collection
from jaxshield.report.terminal import ProgressPrinter


def run_command(args: argparse.Namespace) -> int:
    """Write `finding.json` and `report.html`, and return the verdict's exit status."""
    if is_checkpoint_collection(Path(args.policy)):
        return audit_directory(args)
    prepare_sarif_path(args, (args.policy, args.normaliser, args.log))
    context = CommandContext.from_args(args)
    paths = prepare_audit_outputs(context)
    with (
        lock_output_directory(args.out),
        using(args.devices, context.env),
        ProgressPrinter() as progress,
    ):
        (finding,) = audit_and_write([context], progress)
    if args.sarif:
        write_sarif(args.sarif, [AuditRecord.from_finding(context.path, finding, context.source)])
    print(f"{finding}\nWrote {', '.join(str(path) for path in (*paths, args.sarif) if path)}")
    return VERDICT_STATUS[finding.verdict]
