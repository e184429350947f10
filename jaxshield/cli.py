"""The `jaxshield` command. JAX is imported only after the arguments have been parsed."""

import contextlib
import importlib
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence

import platformdirs

from jaxshield.commands import processes
from jaxshield.commands.arguments import build_parser
from jaxshield.commands.status import (
    BAD_INPUT,
    CRASHED,
    INPUT_ERRORS,
    INTERRUPTED,
    strip_control_codes,
)

_CACHE_BYTES = 2**30


def _print_error(message: object) -> None:
    print(f"jaxshield: {strip_control_codes(message)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _exit_on_interrupt() -> Iterator[None]:
    """Exit immediately on SIGINT. Python's handler would wait for compiled code to return.

    All writes are atomic, so no cleanup is needed.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def wait_for_sigint() -> None:
        with reader:
            while received := reader.recv(1):
                if received[0] == signal.SIGINT:
                    print(file=sys.stderr)
                    _print_error("interrupted.")
                    os._exit(INTERRUPTED)

    threading.Thread(target=wait_for_sigint, daemon=True).start()
    previous_handler = signal.signal(signal.SIGINT, lambda *_: None)
    previous_wakeup_fd = signal.set_wakeup_fd(writer.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_wakeup_fd)
        signal.signal(signal.SIGINT, previous_handler)
        writer.close()


def _configure_compilation_cache() -> None:
    """Set the cache variables that JAX reads at import, unless the user has set them."""
    directory = platformdirs.user_cache_path("jaxshield") / "compiled"
    with contextlib.suppress(OSError):  # With a read-only home, run without a cache.
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(directory))
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Only a finished command gives 0 or 1."""
    args = build_parser().parse_args(argv)
    if "jax" not in sys.modules:
        _configure_compilation_cache()
    try:
        with _exit_on_interrupt(), processes.configure_processes(args):
            module = importlib.import_module(f"jaxshield.commands.{args.command}")
            return module.run_command(args)
    except INPUT_ERRORS as error:
        _print_error(error)
        return BAD_INPUT
    except BaseException:  # A simulator's sys.exit(0) must not be reported as not_found.
        traceback.print_exc()
        _print_error("crashed. There is no verdict.")
        return CRASHED
