"""Reading and updating the tensors of a `torch.save` file without PyTorch."""

import io
import math
import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Shaped

from jaxshield.io.files import check_size_limit, unzip_members, zip_members
from jaxshield.io.pickles import (
    LEGACY_TORCH_PICKLE_COUNT,
    PickledObject,
    PickleParser,
    flatten_containers,
    get_type_name,
    to_shape,
)

LEGACY_MAGIC = re.compile(
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", re.DOTALL
)
"""The start of a file in PyTorch's format from before version 1.6."""

_MAX_ENTRIES = 100_000
_COMPILE_PREFIX = re.compile(r"(?<![^.])_orig_mod\.")  # Inserted by `torch.compile`.
_STORAGE_DTYPES = {
    "torch.BFloat16Storage": jnp.bfloat16,
    "torch.BoolStorage": np.bool_,
    "torch.ByteStorage": np.uint8,
    "torch.CharStorage": np.int8,
    "torch.DoubleStorage": np.float64,
    "torch.FloatStorage": np.float32,
    "torch.HalfStorage": np.float16,
    "torch.IntStorage": np.int32,
    "torch.LongStorage": np.int64,
    "torch.ShortStorage": np.int16,
}

type Tensor = Shaped[np.ndarray, "..."]


class _StorageRecorder(PickleParser):
    """Records the dtype that each storage is first declared with, as `torch.load` does."""

    def __init__(self) -> None:
        super().__init__()
        self.storage_types: dict[str, str] = {}

    def _evaluate(self, opcode: str, argument: Any) -> Any:
        value = super()._evaluate(opcode, argument)
        match opcode, value:
            case "BINPERSID", PickledObject(_, ("storage", PickledObject(name), str(key), *_)):
                self.storage_types.setdefault(key, name.replace(".cuda.", "."))
        return value


class TorchFile:
    """A parsed `torch.save` file, in the zip format or the legacy format.

    Attributes:
        root: The saved object.
        entries: Each tensor or unrecognised object in `root`, by its dotted path. The
            `_orig_mod.` components that `torch.compile` adds are removed.
        code_names: Global names in the pickle that are not known to be plain data.
        is_torchscript: Whether the archive is a TorchScript program.
    """

    def __init__(self, content: bytes) -> None:
        parser = _StorageRecorder()
        self._storage_types, self.code_names = parser.storage_types, parser.code_names
        self._storages: dict[str, memoryview] = {}
        self._members: dict[str, bytearray] = {}
        self._legacy_content = bytearray()
        self._is_big_endian = self.is_torchscript = False
        parse = self._parse_zip if content.startswith(b"PK") else self._parse_legacy
        self.root = parse(content, parser)
        self.entries: dict[str, PickledObject] = {}
        for path, leaf in flatten_containers(self.root, ".", _MAX_ENTRIES).items():
            if isinstance(leaf, PickledObject):
                if (name := strip_compile_prefix(path)) in self.entries:
                    raise ValueError(f"Key {name!r} is stored with and without '_orig_mod.'.")
                self.entries[name] = leaf

    def _parse_zip(self, content: bytes, parser: PickleParser) -> Any:
        members = self._members = {k: bytearray(x) for k, x in unzip_members(content).items()}
        # PyTorch takes the directory from the first member, and ignores the case of names.
        directory = next(iter(members), "").partition("/")[0]
        if f"{directory}/data.pkl" not in members:
            raise ValueError(f"The archive lacks {directory[:200]}/data.pkl, which PyTorch writes.")
        if len({name.lower() for name in members}) < len(members):
            raise ValueError("The archive has member names that differ only in case.")
        records = {name.removeprefix(f"{directory}/").lower(): x for name, x in members.items()}
        byte_order = bytes(records.get("byteorder", b"little"))
        if byte_order not in (b"little", b"big"):
            raise ValueError(f"byteorder is {byte_order[:20]!r}, expected 'little' or 'big'.")
        self._is_big_endian, self.is_torchscript = byte_order == b"big", "constants.pkl" in records
        root = parser.parse(io.BytesIO(members[f"{directory}/data.pkl"]))
        for key in self._storage_types:
            self._storages[key] = memoryview(members[f"{directory}/data/{key}"])
        return root

    def _parse_legacy(self, content: bytes, parser: PickleParser) -> Any:
        """Five pickles, then each storage as a little-endian element count and its elements."""
        stream = io.BytesIO(content)
        pickles = [parser.parse(stream)]
        if not LEGACY_MAGIC.match(content):
            raise ValueError("The file lacks PyTorch's magic number, expected a torch.save file.")
        pickles += [parser.parse(stream) for _ in range(LEGACY_TORCH_PICKLE_COUNT - 1)]
        *_, root, keys = pickles
        self._legacy_content, offset = bytearray(content), stream.tell()
        for key in keys:
            element_count = int.from_bytes(content[offset : offset + 8], "little")
            start = offset + 8
            offset = start + element_count * self._get_dtype(key).itemsize
            if offset > len(content):
                raise ValueError(f"Storage {key[:200]!r} is truncated or corrupt.")
            self._storages[key] = memoryview(self._legacy_content)[start:offset]
        return root

    def _get_dtype(self, storage_key: str) -> np.dtype:
        name = self._storage_types[storage_key]
        if name not in _STORAGE_DTYPES or (self._is_big_endian and "BFloat16" in name):
            raise ValueError(f"A tensor is stored as {name}, expected a float or integer storage.")
        dtype = np.dtype(_STORAGE_DTYPES[name])
        return dtype.newbyteorder(">") if self._is_big_endian else dtype

    def _get_view(self, name: str) -> tuple[Tensor, bool]:
        """Return a writable view of a tensor's storage, and the tensor's lazy negation flag."""
        entry: Any = self.entries[name]
        if entry.name == "torch._utils._rebuild_parameter":
            entry = entry.arguments[0]
        match entry:
            case PickledObject(
                "torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor",
                (
                    PickledObject(_, ("storage", PickledObject(kind), str(key), _, count, *views)),
                    int(offset),
                    shape,
                    strides,
                    *rest,
                ),
            ) if not any(views):
                dtype, storage, shape = self._get_dtype(key), self._storages[key], to_shape(shape)
            case _:
                raise ValueError(
                    f"Key {name!r} is a {get_type_name(entry)}, expected a dense tensor."
                )
        is_same_type = kind.replace(".cuda.", ".") == self._storage_types[key]
        if not is_same_type or not isinstance(count, int) or count * dtype.itemsize != len(storage):
            raise ValueError(f"Tensor {name!r} is corrupt: its storage has another type or size.")
        if math.prod(shape) * dtype.itemsize > len(storage):
            raise ValueError(f"Tensor {name!r} of shape {shape} is larger than its storage.")
        flags = dict(rest[2] or {}) if len(rest) > 2 else {}
        # PyTorch sets a flag if its key is present. Conjugation does not change real numbers.
        if unknown := sorted(map(str, flags.keys() - {"neg", "conj"})):
            raise ValueError(f"Tensor {name!r} has metadata {unknown[0][:50]!r}, expected none.")
        byte_strides = tuple(stride * dtype.itemsize for stride in to_shape(strides))
        view = np.ndarray(shape, dtype, storage, offset * dtype.itemsize, byte_strides)
        return view, "neg" in flags

    def read_tensors(self, prefix: str = "") -> dict[str, Tensor]:
        """Return copies of the tensors whose path starts with `prefix`, without the prefix."""
        views = {name: self._get_view(name) for name in self.entries if name.startswith(prefix)}
        check_size_limit(sum(view.nbytes for view, _ in views.values()), "The tensors expand to")
        return {
            name.removeprefix(prefix): np.array(
                -view if is_negated else view, view.dtype.type, order="C"
            )
            for name, (view, is_negated) in views.items()
        }

    def write_tensors(self, tensors: Mapping[str, Tensor]) -> bytes:
        """Return the file's content with `tensors` in place of those with the same paths."""
        updates = []
        for name, values in tensors.items():
            view, is_negated = self._get_view(name)
            if view.shape != values.shape:
                raise ValueError(f"Tensor {name!r} has shape {view.shape}, not {values.shape}.")
            updates.append((name, view, (-values if is_negated else values).astype(view.dtype)))
        for _, view, values in updates:
            view[...] = values
        for name, view, values in updates:
            if not np.array_equal(view, values, equal_nan=True):
                raise ValueError(
                    f"Tensor {name!r} shares its storage, so it cannot hold independent values. "
                    "Save to a .safetensors file."
                )
        return bytes(self._legacy_content) or zip_members(self._members)


def strip_compile_prefix(name: str) -> str:
    """Remove the `_orig_mod.` components from a state dict key."""
    return _COMPILE_PREFIX.sub("", name)
