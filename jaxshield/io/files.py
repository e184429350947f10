"""Size-limited reads of untrusted files, and atomic writes."""

import contextlib
import hashlib
import io
import json
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

MAX_BYTES = 512 * 2**20
"""Size limit for a file, and for its decompressed content."""

_BOUNDED_METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED


@contextlib.contextmanager
def stage_output(path: str | os.PathLike, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path, and move what was written there to `path` on success.

    Raises:
        FileExistsError: If `overwrite` is False and `path` exists at the time of the move.
    """
    path = Path(path)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".jaxshield-") as directory:
        yield (staged := Path(directory, path.name))
        if not overwrite and staged.is_file():
            # Unlike a rename, a hard link fails atomically if the destination exists.
            with contextlib.suppress(OSError):  # That case, or no hard links: both handled below.
                os.link(staged, path)
                return
        if not overwrite:
            require_absent(path)
        staged.replace(path)


def write_atomically(path: str | os.PathLike, content: bytes, overwrite: bool = True) -> None:
    """Write all of `content` to `path`, or leave `path` unchanged."""
    with stage_output(path, overwrite) as staged, staged.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_json_list(path: str | os.PathLike, items: Iterable[object]) -> None:
    """Write a JSON array atomically, with one item on each line."""
    lines = ",\n".join(map(json.dumps, items))
    write_atomically(path, f"[\n{lines}\n]\n".encode())


def copy_atomically(source: Path, path: Path) -> None:
    """Copy the file or directory `source` to `path`, which must not exist."""
    if source.is_dir():
        with stage_output(path, overwrite=False) as staged:
            shutil.copytree(source, staged)
    else:
        write_atomically(path, source.read_bytes(), overwrite=False)


def compute_sha256(path: Path) -> str:
    """Hash a file or, for a directory, `sha256sum`'s listing of its files in order of name."""
    if not path.is_dir():
        return hashlib.sha256(path.read_bytes()).hexdigest()
    names = sorted(x.relative_to(path).as_posix() for x in path.rglob("*") if x.is_file())
    listing = "".join(f"{compute_sha256(path / name)}  {name}\n" for name in names)
    return hashlib.sha256(os.fsencode(listing)).hexdigest()


def require_absent(path: str | os.PathLike) -> None:
    """Raise FileExistsError if `path` exists."""
    if os.path.lexists(path):
        raise FileExistsError(f"{path} already exists. Remove it, or choose another path.")


def require_writable(path: str | os.PathLike) -> None:
    """Validate an output path before the computation whose result it will receive."""
    path = Path(path)
    if path.is_dir():
        raise ValueError(f"Cannot write {path}: it is a directory, expected a file name.")
    if not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: the directory {path.parent} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"Cannot write {path}: the directory {path.parent} is read-only.")


def read_limited(path: str | os.PathLike, limit: int = MAX_BYTES) -> bytes:
    """Read a regular, non-empty file of at most `limit` bytes."""
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"There is no file at {path}.")
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file.")
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty.")
    check_size_limit(path.stat().st_size, f"The size of {path} is", limit)
    return path.read_bytes()


def check_size_limit(size: int, subject: str, limit: int = MAX_BYTES) -> None:
    """Raise if `size` bytes exceed `limit`. `subject` starts the error message."""
    if size > limit:
        raise ValueError(f"{subject} {size:,} bytes, above the limit of {limit // 2**20} MiB.")


def require_version(found: object, supported: object) -> None:
    """Raise unless a jaxshield file's format version is `supported`."""
    if found is None:
        raise ValueError("The file has no format version: it is corrupt, or not a jaxshield file.")
    if found != supported:
        raise ValueError(f"The file has format version {found!r}, expected {supported!r}.")


def unzip_members(content: bytes) -> dict[str, bytes]:
    """Decompress every member of a zip archive, up to `MAX_BYTES` in total."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            check_size_limit(sum(x.file_size for x in members), "The archive expands to")
            if len({member.filename for member in members}) < len(members):
                raise ValueError("The archive has duplicate member names, expected unique names.")
            # Python inflates the other methods without a bound, whatever size is declared.
            if methods := {x.compress_type for x in members}.difference(_BOUNDED_METHODS):
                raise ValueError(
                    f"The archive uses compression method {min(methods)}, expected deflate or none."
                )
            return {m.filename: archive.open(m).read(m.file_size + 1) for m in members}
    except (zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise ValueError(f"The zip archive is truncated or corrupt: {error}") from error


def zip_members(members: Mapping[str, bytes | bytearray]) -> bytes:
    """Build an uncompressed zip archive: the inverse of `unzip_members`."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, member in members.items():
            archive.writestr(zipfile.ZipInfo(name), member)
    return content.getvalue()


def read_npz(content: bytes, names: Container[str] | None = None) -> dict[str, Any]:
    """Parse an `.npz` file. If `names` is given, the other arrays are skipped and map to None."""
    members = {name.removesuffix(".npy"): x for name, x in unzip_members(content).items()}
    return {
        name: np.lib.format.read_array(io.BytesIO(member), allow_pickle=False)
        if names is None or name in names
        else None
        for name, member in members.items()
    }


@contextlib.contextmanager
def wrap_load_errors(path: str | os.PathLike) -> Iterator[None]:
    """Re-raise any exception as a ValueError that names `path`."""
    try:
        yield
    except (ValueError, ModuleNotFoundError, FileNotFoundError) as error:
        raise ValueError(f"Cannot load {path}. {error}") from error
    except Exception as error:  # A parser can raise any exception on an untrusted file.
        cause = f"{type(error).__name__}: {error}"[:300]
        raise ValueError(f"Cannot load {path}. The file is corrupt ({cause}).") from error
