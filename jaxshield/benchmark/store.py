"""Results on disk, addressed by a hash of their inputs, which several processes can share."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxshield.io.files import write_atomically


class ResultStore:
    """JSON results in `directory`. `context` lists the inputs that all of them depend on."""

    def __init__(self, directory: Path, context: Any) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._context = directory, context

    def _get_path(self, inputs: Any, suffix: str) -> Path:
        digest = hashlib.sha256(json.dumps([self._context, inputs]).encode()).hexdigest()
        return self._directory / f"{digest[:32]}{suffix}"

    @contextlib.contextmanager
    def try_lock(self, inputs: Any, blocking: bool = False) -> Iterator[bool]:
        """Yield whether the lock for `inputs` was acquired. A process that dies releases it."""
        with contextlib.ExitStack() as stack:
            lock = filelock.FileLock(self._get_path(inputs, ".lock"))
            with contextlib.suppress(filelock.Timeout):
                stack.enter_context(lock.acquire(blocking=blocking))
            yield lock.is_locked

    def get_or_compute(self, inputs: Any, compute: Callable[[], Any]) -> Any:
        """Return the stored result for `inputs`, or else store `compute()`, unless that raises."""
        path = self._get_path(inputs, ".json")
        with self.try_lock(inputs, blocking=True):
            with contextlib.suppress(FileNotFoundError, ValueError):  # A corrupt file is replaced.
                return json.loads(path.read_bytes())
            content = json.dumps(compute()).encode()
            write_atomically(path, content)
            return json.loads(content)
