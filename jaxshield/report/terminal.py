"""Progress output for terminals and logs."""

import sys
import time
from typing import Any

from tqdm import tqdm


class ProgressPrinter:
    """A `Progress` that writes to stderr: a bar on a terminal, and otherwise a line every 10 s.

    As a context manager, it clears the last bar on exit.
    """

    def __init__(self) -> None:
        self._label, self._last_print_time = "", 0.0
        self._bar: tqdm | None = None

    def __call__(self, label: str, completed: int, total: int) -> None:
        is_new_label, self._label = label != self._label, label
        if not sys.stderr.isatty():
            if is_new_label or time.monotonic() - self._last_print_time > 10:
                print(f"{label} {completed}/{total}", file=sys.stderr, flush=True)
                self._last_print_time = time.monotonic()
            return
        if is_new_label or self._bar is None:
            self.close()
            self._bar = tqdm(desc=label, total=total, leave=False, mininterval=0)
        self._bar.total, self._bar.n = total, completed
        self._bar.refresh()

    def close(self) -> None:
        """Clear the bar, so that other text can be printed."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def __enter__(self) -> ProgressPrinter:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
