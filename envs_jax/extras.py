"""Optional simulators."""

import contextlib
import importlib
import io
import sys
from types import ModuleType
from unittest import mock


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an error that names the `extra` which installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{module} is not installed. In a checkout of jaxshield, run: pip install '.[{extra}]'"
        ) from error


def import_quietly(module: str, extra: str) -> ModuleType:
    """Call `import_extra` and discard stdout, where MJX and jaxmarl list missing packages."""
    # jaxmarl also resets both streams to `sys.__stdout__` and `sys.__stderr__`,
    # which would silence a notebook.
    with (
        contextlib.redirect_stdout(io.StringIO()) as discarded,
        contextlib.redirect_stderr(sys.stderr),
        mock.patch.object(sys, "__stdout__", discarded),
    ):
        return import_extra(module, extra)
