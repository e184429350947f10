"""Orbax checkpoints: the directory of one tree, of one step, or of a `CheckpointManager`."""

import math
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxshield.graphs.builder import Arrays
from jaxshield.io.files import check_size_limit
from jaxshield.io.formats.trees import replace_arrays

_TREE_METADATA = "_METADATA"
_STEP_METADATA = "_CHECKPOINT_METADATA"
_STEP_NAME = re.compile(r"(?:\w+_)?(\d+)")


def _is_tree(directory: Path) -> bool:
    return (directory / _TREE_METADATA).is_file()


def _list_trees(directory: Path) -> list[Path]:
    """List the tree in `directory`, or else the tree items of the step that `directory` is."""
    if _is_tree(directory):
        return [directory]
    is_step = (directory / _STEP_METADATA).is_file()
    return sorted(filter(_is_tree, directory.iterdir())) if is_step else []


def list_steps(directory: Path) -> list[Path]:
    """List a `CheckpointManager`'s steps in increasing order, or the one that `directory` is."""
    if _list_trees(directory):
        return [directory]
    matches = ((_STEP_NAME.fullmatch(path.name), path) for path in directory.iterdir())
    steps = [(int(match[1]), path) for match, path in matches if match and _list_trees(path)]
    return [path for _, path in sorted(steps)]


def _restore_tree(directory: Path, read_file: Callable[[Path], bytes]) -> Any:
    import orbax.checkpoint as ocp  # This import takes a second.

    files = sorted(file for file in directory.rglob("*") if file.is_file() and file.stat().st_size)
    check_size_limit(sum(file.stat().st_size for file in files), "The directory's files total")
    for file in files:
        read_file(file)
    checkpointer = ocp.PyTreeCheckpointer()
    layout = checkpointer.metadata(directory.resolve()).item_metadata.tree
    shapes = [getattr(leaf, "shape", None) or () for leaf in jax.tree.leaves(layout)]
    check_size_limit(sum(4 * math.prod(shape) for shape in shapes), "The arrays expand to")
    restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), layout)
    return checkpointer.restore(
        directory.resolve(), ocp.args.PyTreeRestore(restore_args=restore_args)
    )


def restore_step(step: Path, read_file: Callable[[Path], bytes]) -> Any:
    """Restore the step's tree or, if it has several items, a dict of them by name."""
    items = {path.name: _restore_tree(path, read_file) for path in _list_trees(step)}
    return items if len(items) > 1 else items.popitem()[1]


def write_weights(
    source: Path, destination: Path, weights: Arrays, read_file: Callable[[Path], bytes]
) -> None:
    """Write the latest step of `source`, with new `weights`, to the same relative path."""
    import orbax.checkpoint as ocp

    step = list_steps(source)[-1]
    trees, tree = _list_trees(step), replace_arrays(restore_step(step, read_file), weights)
    for path in trees:
        target = destination.resolve() / path.relative_to(source)
        ocp.PyTreeCheckpointer().save(target, tree[path.name] if len(trees) > 1 else tree)
    # Step metadata, JSON items and brax's configuration are JSON files, which contain no code.
    json_files = [*step.glob("*.json"), *step.glob("*/metadata")]
    if step not in trees:
        json_files.append(step / _STEP_METADATA)
    for path in json_files:
        target = destination / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
