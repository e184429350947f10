"""Weights stored as safetensors files, which contain arrays and text but no code.

Each array is named by its path in the pytree, such as `params/actor/kernel`. The metadata contains
`format_version`, a `sha256` of the arrays, and free-form JSON `notes`.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jaxtyping import PyTree, Shaped

from jaxshield.io.files import (
    MAX_BYTES,
    check_size_limit,
    require_version,
    wrap_load_errors,
    write_atomically,
)

FORMAT_VERSION = "1"


def flatten_by_path(params: PyTree) -> dict[str, Any]:
    """Map the slash-separated path of each leaf of `params` to the leaf."""
    leaves = jax.tree.leaves_with_path(params)
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}
    if len(named) != len(leaves):
        raise ValueError("params has two leaves with the same path when keys are joined by '/'.")
    return named


def _compute_checksum(arrays: dict[str, Shaped[np.ndarray, "..."]]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def save_weights(path: str | os.PathLike, params: PyTree, notes: Any = None) -> None:
    """Write `params` atomically, with JSON-serialisable `notes` in the metadata."""
    arrays = {name: np.array(x, order="C") for name, x in flatten_by_path(params).items()}
    metadata = {"format_version": FORMAT_VERSION, "notes": json.dumps(notes)}
    write_atomically(path, serialise_arrays(arrays, metadata))


def serialise_arrays(
    arrays: dict[str, Shaped[np.ndarray, "..."]], metadata: dict[str, str]
) -> bytes:
    """Return a safetensors file. If `metadata` is jaxshield's, it gets the checksum of `arrays`."""
    if "format_version" in metadata:
        metadata = {**metadata, "sha256": _compute_checksum(arrays)}
    return safetensors.numpy.save(arrays, metadata or None)


def load_weights(path: str | os.PathLike, like: PyTree) -> tuple[PyTree, Any]:
    """Read weights with the structure and shapes of `like`, and their notes."""
    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no weights file at {path}.")
    with wrap_load_errors(path):
        # The network may have any size, so the limit applies only to the excess over `like`.
        expected_bytes = sum(8 * np.size(x) for x in jax.tree.leaves(like))
        check_size_limit(os.path.getsize(path), "The file size is", MAX_BYTES + expected_bytes)
        arrays, metadata = read_safetensors(path)
        notes = read_verified_notes(arrays, metadata)
        return unflatten_like(like, arrays), notes


def read_safetensors(
    path: str | os.PathLike,
) -> tuple[dict[str, Shaped[np.ndarray, "..."]], dict[str, str]]:
    """Read the arrays and the metadata of any safetensors file."""
    try:
        with safetensors.safe_open(path, "numpy") as file:  # Unlike `load`, it reads bfloat16.
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return arrays, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"The file is corrupt, or is not a safetensors file: {error}") from error


def read_verified_notes(
    arrays: dict[str, Shaped[np.ndarray, "..."]], metadata: dict[str, str]
) -> Any:
    """Verify the version and checksum that `save_weights` wrote, and return the notes."""
    require_version(metadata.get("format_version"), FORMAT_VERSION)
    if _compute_checksum(arrays) != metadata.get("sha256"):
        raise ValueError("The file is corrupt: its arrays do not match the stored sha256.")
    return json.loads(metadata.get("notes", "null"))


def unflatten_like(like: PyTree, arrays: Mapping[str, Shaped[np.ndarray, "..."]]) -> PyTree:
    """Arrange `arrays`, keyed by path, as a pytree with the structure and shapes of `like`."""
    expected = {name: np.shape(x) for name, x in flatten_by_path(like).items()}
    stored = {name: x.shape for name, x in arrays.items()}
    for name in sorted(stored.keys() | expected.keys()):
        if stored.get(name) != expected.get(name):
            raise ValueError(
                f"The file does not fit this network: {name} is {stored.get(name, 'absent')} "
                f"in the file and {expected.get(name, 'absent')} in the network."
            )
    return jax.tree.unflatten(jax.tree.structure(like), [jnp.asarray(arrays[k]) for k in expected])
