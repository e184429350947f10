"""Exit statuses, and the sanitising of printed text."""

import re

FOUND, BAD_INPUT, INCOMPLETE, CRASHED, INTERRUPTED = 1, 2, 3, 4, 130
VERDICT_STATUS = {"not_found": 0, "found": FOUND, "inconclusive": INCOMPLETE}
INPUT_ERRORS = ValueError, OSError, ModuleNotFoundError


def strip_control_codes(message: object) -> str:
    """Replace terminal control codes, which a name from an untrusted file can contain."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", str(message))
