"""Finding the checkpoints in a directory tree, and auditing all of them."""

import collections
import functools
import inspect
import itertools
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from envs_jax import Env
from jaxshield.devices import Devices, run_on_devices
from jaxshield.distributions import Key
from jaxshield.io import normalisers
from jaxshield.io.checkpoints import Checkpoint, is_checkpoint_directory, read_checkpoint
from jaxshield.io.files import read_limited, wrap_load_errors
from jaxshield.pipeline.audit import audit, audit_batch, check_settings, get_batch_size
from jaxshield.pipeline.finding import Finding

_NON_CHECKPOINT_NAME = re.compile(
    r".*\.(cfg|csv|gif|html|ini|ipynb|jpe?g|jsonl?|lock|log|md|mp4|npz|pdf|png|pyc?|rst|sarif|sh"
    r"|svg|toml|tsv|txt|ya?ml|onnx[._]data)|.*replay_buffer.*\.pkl|events\.out\.tfevents.*"
    r"|readme|licen[cs]e|notice|makefile|thumbs\.db|_checkpoint_metadata",
    re.IGNORECASE,
)
RESULT_FILES = "finding.json", "report.html", "summary.json"
_STATISTICS_WORD = re.compile(r"vec|(vec)?norm(ali[sz](e|er|ation))?|obs|rms|stat(istic)?s")


class CheckpointListing(NamedTuple):
    """A directory's files, named by their relative paths. Hidden files are omitted.

    Attributes:
        checkpoints: Maps each checkpoint to its statistics file, or None.
        skipped: Maps each other file to the reason why it is not audited.
    """

    checkpoints: dict[str, Path | None]
    skipped: dict[str, str]


def is_checkpoint_collection(path: Path) -> bool:
    """Return whether `path` is a directory that is not itself one checkpoint."""
    return path.is_dir() and not is_checkpoint_directory(path)


def _walk_directory(directory: Path, visited: set[Path]) -> Iterator[Path]:
    visited.add(directory.resolve())
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or path.name in ("__MACOSX", "__pycache__"):
            continue
        if not is_checkpoint_collection(path) or not os.access(path, os.R_OK | os.X_OK):
            yield path
        elif path.resolve() not in visited:
            yield from _walk_directory(path, visited)


def _is_statistics(path: Path) -> bool:
    if path.suffix not in (".json", ".npz", ".pickle", ".pkl") or "replay_buffer" in path.name:
        return False
    last_word = re.split(r"[\W_]", path.stem.lower())[-1]
    if _STATISTICS_WORD.fullmatch(last_word) and path.suffix in (".json", ".npz"):
        return True  # Even if it is corrupt, so that its checkpoint is not audited without it.
    try:
        with wrap_load_errors(path):
            normalisers.from_file(read_limited(path))
    except ValueError:
        return False
    return True


def _split_name(path: Path) -> tuple[str, ...]:
    words = re.findall(r"[^\W_]+", str(path).lower())
    return tuple(word for word in words if not _STATISTICS_WORD.fullmatch(word))


def _index_unique(paths: list[Path], get_label: Callable[[Path], Hashable]) -> dict[Hashable, Path]:
    counts = collections.Counter(map(get_label, paths))
    return {get_label(x): x for x in paths if counts[get_label(x)] == 1}


def _pair_statistics(checkpoints: list[Path], statistics: list[Path]) -> dict[Path, Path | None]:
    """Match statistics to the only checkpoint with the same name, or in the same directory."""

    def get_name_words(path: Path) -> Hashable:
        return _split_name(path.with_suffix(""))

    files, named = (
        _index_unique(statistics, get_name_words),
        _index_unique(checkpoints, get_name_words),
    )
    pairs = {x: files.get(words) for words, x in named.items()}
    for x in _index_unique(checkpoints, lambda x: x.parent).values():
        sibling = files.get(_split_name(x.parent))
        if sibling and sibling.parent == x.parent:
            pairs[x] = pairs.get(x) or sibling
    return {x: pairs.get(x) for x in checkpoints}


def list_checkpoints(
    directory: str | os.PathLike, output_directory: Path | None = None
) -> CheckpointListing:
    """List `directory` recursively, omitting `RESULT_FILES` under `output_directory`.

    A file of unknown type is listed as a checkpoint, so that a corrupt one causes an error instead
    of being skipped.
    """
    directory = Path(directory)
    if not is_checkpoint_collection(directory):
        raise ValueError(f"{directory} is not a directory of checkpoints.")
    paths = [
        x
        for x in _walk_directory(directory, set())
        if not (
            output_directory
            and x.resolve().is_relative_to(output_directory.resolve())
            and x.name in RESULT_FILES
        )
    ]
    statistics = list(filter(_is_statistics, paths))
    other = [x for x in paths if x.is_file() and _NON_CHECKPOINT_NAME.fullmatch(x.name)]
    checkpoints = sorted(set(paths) - {*statistics, *other})
    if not checkpoints:
        raise ValueError(f"{directory} contains no checkpoint.")
    paired = _pair_statistics(checkpoints, statistics)
    used = set(paired.values())
    skipped = dict.fromkeys(other, "not a checkpoint, by its name")
    skipped |= dict.fromkeys(statistics, "statistics that are not named after one checkpoint")
    return CheckpointListing(
        {
            x.relative_to(directory).as_posix(): statistics_path
            for x, statistics_path in paired.items()
        },
        {
            x.relative_to(directory).as_posix(): reason
            for x, reason in sorted(skipped.items())
            if x not in used
        },
    )


def map_capturing_errors[T](
    function: Callable[[str], T], names: Iterable[str]
) -> dict[str, T | BaseException]:
    """Map each of `names` to `function(name)`, or to the exception that the call raised."""
    results: dict[str, T | BaseException] = {}
    for name in names:
        results |= run_batch_capturing_errors(lambda batch: [function(*batch)], {name: name})
    return results


def run_batch_capturing_errors[T, R](
    function: Callable[[Sequence[T]], Sequence[R]], items: Mapping[str, T]
) -> dict[str, R | BaseException]:
    """Call `function` on all `items` at once. If it raises, call it on each item separately.

    Returns:
        Each item's result, or the exception that it raised when called alone.
    """
    try:
        return dict(zip(items, function(list(items.values())), strict=True)) if items else {}
    except (Exception, SystemExit) as error:  # A simulator can call sys.exit.
        if len(items) == 1:
            return dict.fromkeys(items, error)
    return {name: run_batch_capturing_errors(function, {name: items[name]})[name] for name in items}


def audit_folder(
    key: Key,
    folder: str | os.PathLike,
    env: Env,
    *,
    options: dict[str, Any] | None = None,
    batch: int | None = None,
    devices: Devices = None,
    **settings: Any,
) -> dict[str, Finding | Exception]:
    """Map each checkpoint's path in `folder` to its finding, or to the error that it raised.

    Args:
        key: All the randomness. Each finding is that of `audit` with this key.
        folder: Checkpoints, at any depth. Each uses the statistics file that is named after it.
        env: The environment as deployed.
        options: Passed to `load_policy`, for every checkpoint.
        batch: As for `audit_many`.
        devices: As for `audit`.
        **settings: Passed to `audit`. `expected_return` defaults to what each file records.

    Example:
        >>> for name, result in audit_folder(jax.random.key(0), "runs", env).items():
        ...     print(name, result)
    """
    arguments = inspect.signature(audit).bind(key, None, env, **settings)
    arguments.apply_defaults()
    check_settings(arguments.arguments["method"], arguments.arguments["episodes"])
    batch_settings = {k: v for k, v in settings.items() if k != "expected_return"}
    checkpoints = list_checkpoints(folder).checkpoints

    def load_checkpoint(name: str) -> Checkpoint:
        statistics = {"normaliser": checkpoints[name]} if checkpoints[name] else {}
        return read_checkpoint(Path(folder, name), env, **statistics | (options or {}))

    def audit_checkpoints(loaded: Sequence[Checkpoint]) -> list[Finding]:
        returns = [settings.get("expected_return", x.recorded_return) for x in loaded]
        run = functools.partial(audit_batch, expected_returns=returns, **batch_settings)
        return run_on_devices(devices, run, key, [x.policy for x in loaded], env)

    results: dict[str, Any] = {}
    for names in itertools.batched(checkpoints, get_batch_size(env, batch), strict=False):
        results |= map_capturing_errors(load_checkpoint, names)
        loaded = {name: results[name] for name in names if isinstance(results[name], Checkpoint)}
        results |= run_batch_capturing_errors(audit_checkpoints, loaded)
    return results
