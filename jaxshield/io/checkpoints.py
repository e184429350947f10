"""`load_policy` and `save_policy`. A file's format is detected from its content, not its name."""

import dataclasses
import importlib
import io
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from envs_jax import Env
from jaxshield.graphs.builder import Arrays
from jaxshield.graphs.limits import check_policy_memory
from jaxshield.graphs.network import Network
from jaxshield.io import files, weights
from jaxshield.io.formats import (
    brax,
    flax_params,
    native,
    openai,
    orbax_directories,
    pickled_trees,
    sb3,
    sb3_archive,
    state_dicts,
    torch_checkpoints,
    trees,
    unsupported,
)
from jaxshield.io.formats.unsupported import read_weights
from jaxshield.io.options import LoadOptions
from jaxshield.io.pickles import is_pickle, to_array
from jaxshield.io.request import LoadRequest
from jaxshield.io.torch_files import LEGACY_MAGIC
from jaxshield.policy import Policy
from jaxshield.rollout.conformance import check_policy, require_env

__all__ = [
    "Checkpoint",
    "is_checkpoint_directory",
    "load_policy",
    "read_checkpoint",
    "read_weights",
    "save_policy",
]

_NATIVE_SUFFIX = ".safetensors"
_DEFAULT_SUFFIXES = {
    "msgpack": ".msgpack",
    "onnx": ".onnx",
    "orbax": ".orbax",
    "pickle": ".pkl",
    "safetensors": _NATIVE_SUFFIX,
    "sb3": ".zip",
    "sb3_directory": ".zip",
    "torch": ".pt",
}
"""Each writable container, and its export's suffix if the checkpoint's own is not usable."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A policy and its provenance.

    Attributes:
        format: Name of the library that wrote the checkpoint.
        hashes: SHA-256 of each file that was read, by file name.
        notes: Sentences on how the checkpoint was interpreted.
        recorded_return: Mean return of the last training episodes, if the checkpoint stores them.
        writable: Whether `save_policy` can write a copy of the checkpoint with other weights.
        export_suffix: Suffix of an export in that format, or ".safetensors" if it is not
            `writable`. It is ".orbax" for an Orbax checkpoint, whose export is a directory.
    """

    policy: Policy
    format: str
    hashes: Mapping[str, str]
    notes: tuple[str, ...]
    recorded_return: float | None
    writable: bool
    export_suffix: str


def is_checkpoint_directory(path: Path) -> bool:
    """Whether the directory `path` is one checkpoint: an extracted zip, or one Orbax step."""
    if sb3_archive.is_extracted_archive(path):
        return True
    try:
        steps = orbax_directories.list_steps(path)
    except OSError:  # The caller reports unreadable directories.
        return False
    return steps == [path] or (len(steps) == 1 and [*path.glob("[!.]*")] == steps)


def _detect_directory(path: Path) -> str:
    if sb3_archive.is_extracted_archive(path):
        return "sb3_directory"
    if orbax_directories.list_steps(path):
        return "orbax"
    if (path / "saved_model.pb").exists():
        raise ValueError("The directory is a TensorFlow SavedModel. Convert it to ONNX.")
    raise ValueError(
        "The directory is not a checkpoint. Expected an Orbax checkpoint, with a _METADATA file, "
        "or an extracted Stable-Baselines3 zip, with the files data and policy.pth."
    )


def _detect_zip(content: bytes) -> str:
    try:
        names = zipfile.ZipFile(io.BytesIO(content)).namelist()
    except zipfile.BadZipFile as error:
        raise ValueError(f"The zip archive is truncated or corrupt: {error}") from error
    if sb3_archive.is_model_archive(names):
        return "sb3"
    if any(name.endswith("/data.pkl") for name in names):
        return "torch"
    if any(name.endswith("/archive_format") for name in names):
        raise ValueError(
            "The file is a torch.export program, whose loader can execute code. "
            "Expected an ONNX export or a state dict: ask its author for one."
        )
    if unsupported.KERAS_WEIGHTS in names:
        raise unsupported.build_unsupported_error("a Keras model")
    files.unzip_members(content)  # Report a violated limit first.
    raise ValueError(
        f"The zip archive contains {', '.join(names[:5])[:300] or 'nothing'}; expected the "
        "output of Stable-Baselines3 or torch.save."
    )


def _has_safetensors_header(content: bytes) -> bool:
    return content[8:9] == b"{" and not any(content[4:8])


def _detect_container(content: bytes) -> str:
    if content.startswith(b"PK"):
        return _detect_zip(content)
    if _has_safetensors_header(content):
        return "safetensors"
    if LEGACY_MAGIC.match(content):
        return "torch"
    if is_pickle(content):
        return "pickle"
    if content.startswith(unsupported.HDF5_MAGIC):
        raise unsupported.build_unsupported_error("an HDF5 file, such as a Keras model")
    if content[4:8] == b"TFL3":
        raise ValueError("The file is a TensorFlow Lite model. Convert it to ONNX.")
    if content[0] == 0x08:
        return "onnx"
    if (0x81 <= content[0] <= 0x8F and content[1:2] >= b"\xa0") or content[0] == 0xDE:
        return "msgpack"
    if content.startswith(b"version https://git-lfs"):
        raise ValueError("The file is a Git LFS pointer, not the checkpoint. Run `git lfs pull`.")
    raise ValueError(
        f"The file starts with {content[:8]!r} and is not a checkpoint. Expected ONNX, a "
        "Stable-Baselines3 zip, a torch.save file, flax or brax parameters, one of OpenAI's "
        "two-player agents, or safetensors."
    )


def _import_onnx_reader() -> Any:
    """Import on demand, so that other formats do not pay for importing onnx."""
    return importlib.import_module("jaxshield.io.formats.onnx_policy")


def _read_tree(
    tree: Any, request: LoadRequest, directory: Path | None = None
) -> tuple[Policy, str]:
    arrays = trees.flatten_arrays(tree)
    if not arrays:
        raise ValueError("The checkpoint contains no weights, expected at least one array.")
    if brax.is_brax(arrays):
        return brax.read_policy(arrays, request, directory), "brax"
    if any(name.endswith(".weight") for name in arrays):
        return state_dicts.read_policy(arrays, request), state_dicts.get_format_name(arrays)
    return flax_params.read_policy(arrays, request), "flax"


def _read_directory(container: str, request: LoadRequest) -> tuple[Policy, str]:
    if container == "sb3_directory":
        members = sb3_archive.read_extracted_archive(request.path, request.read_file)
        return sb3.read_policy(sb3_archive.SavedModel(members), request), "Stable-Baselines3"
    step = orbax_directories.list_steps(request.path)[-1]
    if step != request.path:
        request.notes.append(f"The latest step, {step.name}, is loaded.")
    return _read_tree(orbax_directories.restore_step(step, request.read_file), request, step)


def _read_safetensors(path: Path) -> tuple[Arrays, Any]:
    """Return the arrays, and the notes if `weights.save_weights` wrote the file."""
    arrays, metadata = weights.read_safetensors(path)
    has_notes = "format_version" in metadata
    return arrays, weights.read_verified_notes(arrays, metadata) if has_notes else None


def _read_file(content: bytes, container: str, request: LoadRequest) -> tuple[Policy, str]:
    match container:
        case "onnx":
            return _import_onnx_reader().read_policy(content, request), "ONNX"
        case "sb3":
            saved = sb3_archive.SavedModel(files.unzip_members(content))
            return sb3.read_policy(saved, request), "Stable-Baselines3"
        case "torch":
            return torch_checkpoints.read_policy(content, request)
        case "msgpack":
            return _read_tree(flax_params.restore_msgpack(content), request)
        case "pickle":
            root = pickled_trees.read_root(content, request)
            if pickled_trees.is_single_array(root):
                return openai.read_policy(to_array(root), request), "OpenAI"
            return _read_tree(root, request)
    arrays, notes = _read_safetensors(request.path)
    request.is_exportable = not native.describes_network(notes)  # `native.save` needs no original.
    if native.describes_network(notes) and request.options.apply is None:
        return native.from_arrays(arrays, notes, request), "jaxshield"
    return _read_tree(arrays, request)


def _to_numpy(params: Any) -> Arrays:
    """Flatten a pytree into NumPy arrays, without its PRNG keys."""
    return {
        name: np.asarray(leaf)
        for name, leaf in weights.flatten_by_path(params).items()
        if not jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
    }


def read_checkpoint(source: Any, env: Env, **options: Any) -> Checkpoint:
    """Like `load_policy`, but also return the checkpoint's format, hashes and notes."""
    require_env(env)
    is_path = isinstance(source, str | os.PathLike)
    path = Path(source if is_path else "the parameters")
    request = LoadRequest(path, env, LoadOptions(**options))
    content = request.read_file(path) if is_path and not path.is_dir() else None
    with files.wrap_load_errors(path):
        if content is not None:
            container = _detect_container(content)
            policy, name = _read_file(content, container, request)
        elif is_path:
            container = _detect_directory(path)
            policy, name = _read_directory(container, request)
        else:
            container, (policy, name) = "pytree", _read_tree(_to_numpy(source), request)
        for key, values in weights.flatten_by_path(policy.params).items():
            if not np.isfinite(values).all():
                raise ValueError(f"Array {key!r} has NaN or infinite values, expected finite ones.")
        check_policy(policy, env)
        if isinstance(policy.apply, Network):
            check_policy_memory(policy, env.spec.observation)
    mode = "The most likely action is taken." if policy.greedy else "Actions are sampled."
    writable = container in _DEFAULT_SUFFIXES and request.is_exportable
    suffix = _DEFAULT_SUFFIXES[container] if writable else _NATIVE_SUFFIX
    if writable and content and path.suffix not in ("", _NATIVE_SUFFIX):
        suffix = path.suffix
    return Checkpoint(
        policy,
        name,
        request.hashes,
        (*request.notes, mode),
        request.recorded_return,
        writable,
        suffix,
    )


def load_policy(source: Any, env: Env, **options: Any) -> Policy:
    """Read a checkpoint as a differentiable policy for `env`, without executing any of its code.

    Args:
        source: Path of an ONNX file; a Stable-Baselines3 or sb3-contrib zip, extracted zip or
            `policy.save` file; an rsl_rl, rl_games or skrl checkpoint; a PyTorch state dict;
            flax or brax parameters; an Orbax directory; one of OpenAI's two-player agents; or a
            jaxshield `.safetensors` file. Parameters can also be passed as a pytree.
        env: The environment whose spaces the policy must match.
        **options: Settings that the file does not record: see `jaxshield.io.options.LoadOptions`.

    Raises:
        ValueError: If the file is corrupt, too large or incompatible with `env`, or if required
            options are missing. The message lists the options to pass.

    Example:
        >>> policy = load_policy("ppo.zip", env, normaliser="vecnormalize.pkl", greedy=True)
    """
    return read_checkpoint(source, env, **options).policy


def _serialise_like(like: Path, content: bytes | None, arrays: Arrays) -> bytes:
    """Return the file `content`, or else the extracted zip `like`, with `arrays` as its weights."""
    if content is None:
        members = sb3_archive.read_extracted_archive(like, files.read_limited)
        return sb3_archive.SavedModel(members).write_weights(arrays)
    match _detect_container(content):
        case "onnx":
            return _import_onnx_reader().write_weights(content, like, arrays)
        case "sb3":
            return sb3_archive.SavedModel(files.unzip_members(content)).write_weights(arrays)
        case "torch":
            return torch_checkpoints.write_weights(content, arrays)
        case "msgpack":
            return flax_params.write_msgpack(content, arrays)
        case "pickle":
            return pickled_trees.write_weights(content, arrays)
    stored, metadata = weights.read_safetensors(like)
    return weights.serialise_arrays(trees.replace_arrays(stored, arrays), metadata)


def _is_bare_safetensors(like: str | os.PathLike | None) -> bool:
    """Whether `like` is a safetensors file that has weights but does not describe a network."""
    if like is None or not os.path.isfile(like):
        return False
    with open(like, "rb") as file, files.wrap_load_errors(like):
        has_header = _has_safetensors_header(file.read(9))
        return has_header and not native.describes_network(_read_safetensors(Path(like))[1])


def save_policy(
    path: str | os.PathLike, policy: Policy, like: str | os.PathLike | None = None
) -> None:
    """Write a policy atomically. An existing `path` is never replaced.

    Args:
        path: The output. A `.safetensors` suffix selects jaxshield's format, which stores the
            whole policy, including its normaliser, and loads without options.
        policy: A policy from `load_policy` or the zoo, repaired or not.
        like: For any other suffix, the checkpoint that `policy` was loaded from. The output is
            that checkpoint with the new weights and without pickled code, and needs the same
            load options. An extracted zip is written as a zip, and Orbax as a directory. If it is
            another library's safetensors file, its layout is kept whatever the suffix.
    """
    if type(policy).act_in is not Policy.act_in:
        raise ValueError(
            f"policy is a {type(policy).__name__}, and a file would store only its unguarded "
            "weights. Save the guard's finding instead."
        )
    files.require_absent(path)
    files.require_writable(path)
    with files.stage_output(path, overwrite=False) as staged:
        if staged.suffix == _NATIVE_SUFFIX and not _is_bare_safetensors(like):
            native.save(staged, policy)
            return
        if like is None:
            raise ValueError(
                f"path is {staged.name!r}, expected the suffix {_NATIVE_SUFFIX}. For another "
                "format, pass the checkpoint that the policy was loaded from as like=."
            )
        like, arrays = Path(like), _to_numpy(policy.params)
        content = None if like.is_dir() else files.read_limited(like)
        with files.wrap_load_errors(like):
            try:
                if content is None and _detect_directory(like) == "orbax":
                    orbax_directories.write_weights(like, staged, arrays, files.read_limited)
                    return
                content = _serialise_like(like, content, arrays)
            except KeyError as error:
                raise ValueError(
                    f"The policy was not loaded from this checkpoint, which lacks {error}."
                ) from error
        files.write_atomically(staged, content)
