"""The code and the hardware that produced a row."""

import contextlib
import importlib.metadata
import subprocess
from pathlib import Path

import jax

_ROOT = Path(__file__).parents[2]


def _get_commit() -> str:
    """Return the checkout's commit, or the version of an installed package."""
    if (_ROOT / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            return subprocess.check_output(command, cwd=_ROOT, text=True).strip()
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return f"jaxshield {importlib.metadata.version('jaxshield')}"
    return "unknown"


def get_provenance() -> dict[str, str]:
    """Return the `commit`, `jax_version` and `device` that every row has."""
    device = jax.devices()[0].device_kind
    return {"commit": _get_commit(), "jax_version": jax.__version__, "device": device}


def get_dependency_versions() -> dict[str, str]:
    """Return the installed versions of the libraries that compute or simulate in a trial."""
    versions = {}
    for name in ("jax", "jaxlib", "numpy", "scipy", "flax", "optax", "distrax", "gymnasium"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
