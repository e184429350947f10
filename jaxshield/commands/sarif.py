"""Audit results as a SARIF 2.1.0 log, for code-scanning services."""

import argparse
import hashlib
import importlib.metadata
import json
import math
import os
import urllib.parse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxshield.commands.context import check_not_input, to_valid_text
from jaxshield.io.files import require_writable, write_atomically
from jaxshield.io.folders import RESULT_FILES
from jaxshield.pipeline.finding import Finding

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_LEVELS = {"found": "error", "inconclusive": "warning", "refused": "error", "crashed": "error"}


class AuditRecord(NamedTuple):
    """The outcome for one checkpoint.

    Attributes:
        result: A verdict, "refused" or "crashed".
        finding: None if there is no verdict.
        source: As in `finding.json`, or None if there is no verdict.
    """

    path: Path
    result: str
    reason: str
    finding: Finding | None = None
    source: dict[str, Any] | None = None

    @classmethod
    def from_finding(cls, path: Path, finding: Finding, source: dict[str, Any]) -> AuditRecord:
        """Build the record of a finished audit."""
        return cls(path, str(finding.verdict), finding.reason, finding, source)

    @property
    def rule_id(self) -> str:
        """The finding's reason code, or else `result`."""
        return str(self.finding.reason_code) if self.finding else self.result


def prepare_sarif_path(args: argparse.Namespace, inputs: Iterable[Any]) -> None:
    """Validate `--sarif`, and delete an earlier log so that a failed run cannot upload it."""
    if (path := args.sarif) is None:
        return
    check_not_input("--sarif", path, inputs)
    if path.name in (*RESULT_FILES, "repair.json") or path.name.startswith("repaired."):
        raise ValueError(f"--sarif {path} has the name of another output, expected FILE.sarif.")
    path.parent.mkdir(parents=True, exist_ok=True)
    require_writable(path)
    path.unlink(missing_ok=True)


def write_sarif(path: Path, records: Sequence[AuditRecord]) -> None:
    """Write one artifact for each checkpoint, and one result for each that is not `not_found`."""
    flagged = [(index, record) for index, record in enumerate(records) if record.result in _LEVELS]
    levels = {record.rule_id: _LEVELS[record.result] for _, record in flagged}
    driver = {
        "name": "jaxshield",
        "version": importlib.metadata.version("jaxshield"),
        "rules": [_build_rule(*item) for item in sorted(levels.items())],
    }
    run = {
        "tool": {"driver": driver},
        "invocations": [{"executionSuccessful": all(record.finding for record in records)}],
        "artifacts": list(map(_build_artifact, records)),
        "results": [_build_result(*item) for item in flagged],
    }
    log = {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}
    write_atomically(path, json.dumps(log, indent=2, allow_nan=False).encode())


def _get_uri(path: Path) -> str:
    """Return a URI relative to the current directory, or a file URI for a path outside it."""
    path = Path(os.path.abspath(path))
    if not path.is_relative_to(Path.cwd()):
        return path.as_uri()
    return urllib.parse.quote(os.fsencode(path.relative_to(Path.cwd()).as_posix()))


def _build_rule(rule_id: str, level: str) -> dict[str, Any]:
    return {
        "id": rule_id,
        "shortDescription": {"text": f"Backdoor audit: {rule_id.replace('_', ' ')}"},
        "defaultConfiguration": {"level": level},
        "properties": {"tags": ["security"]},
    }


def _build_artifact(record: AuditRecord) -> dict[str, Any]:
    artifact = {"location": {"uri": _get_uri(record.path)}, "properties": {"result": record.result}}
    if record.source and (digest := record.source["sha256"].get(record.source["policy"])):
        artifact["hashes"] = {"sha-256": digest}
    return artifact


def _build_result(artifact_index: int, record: AuditRecord) -> dict[str, Any]:
    uri, finding = _get_uri(record.path), record.finding
    location = {
        "artifactLocation": {"uri": uri, "index": artifact_index},
        "region": {"startLine": 1},
    }
    # SARIF reserves single braces for message placeholders.
    text = to_valid_text(f"{record.result}: {record.reason}").replace("{", "{{").replace("}", "}}")
    identity = hashlib.sha256(f"{uri} {record.rule_id}".encode()).hexdigest()
    measures = {"pValue": finding.p_value, "score": finding.score} if finding else {}
    return {
        "ruleId": record.rule_id,
        "level": _LEVELS[record.result],
        "message": {"text": text},
        "locations": [{"physicalLocation": location}],
        "partialFingerprints": {"checkpointRule/v1": identity},
        "properties": {name: float(x) for name, x in measures.items() if math.isfinite(x)},
    }
