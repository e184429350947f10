"""Storing the results of finished stages on disk, so that a run survives an interruption."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxshield import devices
from jaxshield.io.fingerprint import HostFingerprints
from jaxshield.io.weights import load_weights, save_weights
from jaxshield.stages import stage_cache

STAGE_PREFIX = "stage-"
"""The start of the name of each stored result."""

_program_digests = weakref.WeakKeyDictionary[Any, tuple[bytes, bool]]()


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _get_raw_leaves(tree: PyTree) -> list[Any]:
    return [jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(tree)]


def _hash_stage(
    traced: jax.stages.Traced,
    arguments: PyTree,
    host_objects: list[Any],
    fingerprints: HostFingerprints | None,
) -> str:
    """Hash a stage's program, which includes its static arguments, and its array arguments.

    A program does not identify the simulator or black box that it calls. So the structures of such
    programs' arguments, which do, are numbered by their first use in `host_objects`.
    `fingerprints` detect that such an object behaves differently in another run.
    """
    if traced.jaxpr not in _program_digests:
        text = traced.lower().as_text()
        _program_digests[traced.jaxpr] = hashlib.sha256(text.encode()).digest(), "callback" in text
    program_digest, calls_host = _program_digests[traced.jaxpr]
    digest = hashlib.sha256(program_digest)
    if calls_host:
        if (structure := jax.tree.structure(arguments)) not in host_objects:
            host_objects.append(structure)
        digest.update(str(host_objects.index(structure)).encode())
        digest.update(fingerprints.hash_arguments(arguments).encode() if fingerprints else b"")
    for leaf in _get_raw_leaves((arguments, traced.jaxpr.consts)):
        if isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()[:32]


def _load_result(path: Path, shapes: PyTree) -> list[PyTree]:
    """Return the stored result in a list, or an empty list if it is missing or damaged."""
    leaves, structure = jax.tree.flatten(shapes)
    with contextlib.suppress(ValueError):
        if path.exists():
            stored, _ = load_weights(path, jax.eval_shape(_get_raw_leaves, shapes))
            pairs = zip(stored, leaves, strict=True)
            arrays = [jax.random.wrap_key_data(x) if _is_key(leaf) else x for x, leaf in pairs]
            return [jax.tree.unflatten(structure, arrays)]
    return []


def _load_first_process_result(path: Path, shapes: PyTree) -> list[PyTree]:
    """All processes must skip the same stages, whether or not they share a disk."""
    with tempfile.TemporaryDirectory() as directory:
        copy_from_first_process(path, copy := Path(directory, path.name))
        return _load_result(copy, shapes)


def copy_from_first_process(source: Path, target: Path) -> None:
    """Write at `target` what process 0 has at `source`, if that file exists."""
    is_sender = jax.process_index() == 0 and source.is_file()
    content = devices.broadcast_bytes(source.read_bytes() if is_sender else b"")
    if content and not (is_sender and source == target):
        target.write_bytes(content)


@contextlib.contextmanager
def resumable(folder: str | os.PathLike, *, check_hosts: bool = True) -> Iterator[None]:
    """Store each finished stage in `folder`, so that a rerun of the block skips it.

    A result is keyed by the stage's compiled program and its arguments, so a changed policy, key
    or setting is computed again. `folder` must belong to this block alone, and is removed when the
    block succeeds. Of several processes, only the first writes there.

    Args:
        folder: The directory for the stored results.
        check_hosts: Also key results by a fingerprint of each host simulator and black box, which
            costs one rollout of up to 8,192 steps. Without it, a change inside one goes undetected.

    Example:
        >>> with resumable("pong-seed-0"):
        ...     finding = audit(key, policy, env)
    """
    directory, is_writer = Path(folder), True
    host_objects: list[Any] = []
    fingerprints = HostFingerprints() if check_hosts else None
    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.iterdir():
        if not path.name.startswith((STAGE_PREFIX, ".jaxshield-")):
            raise ValueError(f"{directory} holds {path.name!r}; expected a directory of its own.")

    def get_or_compute(traced: Any, arguments: PyTree, compute: Callable[[], PyTree]) -> PyTree:
        nonlocal is_writer
        digest = _hash_stage(traced, arguments, host_objects, fingerprints)
        name = f"{STAGE_PREFIX}{traced.fun_name}-{digest}.safetensors"
        is_shared = devices.is_multi_process()
        is_writer = not is_shared or jax.process_index() == 0
        load = _load_first_process_result if is_shared else _load_result
        if stored := load(directory / name, traced.out_info):
            return stored[0]
        result = compute()
        arrays = _get_raw_leaves(result)
        if is_writer:
            save_weights(directory / name, arrays)
        return result

    with stage_cache.set(get_or_compute):
        yield
    if is_writer:
        shutil.rmtree(directory)
