"""Formats that define their network as code: TorchScript, pickled modules and Keras models.

`load_policy` rejects them by name. `read_weights` extracts their arrays without executing anything.
"""

import io
import os
import re
from typing import Any

import numpy as np
from jaxtyping import Shaped

from envs_jax import import_extra
from jaxshield.io.files import check_size_limit, read_limited, unzip_members, wrap_load_errors
from jaxshield.io.torch_files import TorchFile

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
KERAS_WEIGHTS = "model.weights.h5"

_MODULE_ATTRIBUTE = re.compile(r"(?<![^.])_(modules|parameters|buffers)\.")
_KERAS_3_VARIABLE = re.compile(r"(?:.*/)?layers/([^/]+)/vars/(\d+)")
_KERAS_2_VARIABLE = re.compile(r"(?!optimizer)(?:.*/)?([^/]+)/([^/:]+)(?::0)?")


def build_unsupported_error(description: str) -> ValueError:
    """Build the error for a file that is `description`, such as "a TorchScript program"."""
    return ValueError(
        f"The file is {description}, whose network is defined by code that jaxshield does not "
        "execute. If you have the model's source, export it to ONNX. Otherwise extract the "
        "weights with jaxshield.io.checkpoints.read_weights(path), which executes nothing, and "
        "pass them to load_policy: see 'Other formats' in docs/checkpoints.md."
    )


def _read_keras_weights(content: bytes) -> dict[str, Shaped[np.ndarray, "..."]]:
    h5py, datasets = import_extra("h5py", "minari"), dict[str, Any]()

    def collect_dataset(path: str, node: Any) -> None:
        match = (_KERAS_3_VARIABLE if "/vars/" in path else _KERAS_2_VARIABLE).fullmatch(path)
        if match and isinstance(node, h5py.Dataset):
            name = f"{match[1]}/{ {'0': 'kernel', '1': 'bias'}.get(match[2], match[2]) }"
            if node.external or node.is_virtual or name in datasets:
                raise ValueError(f"Array {path!r} is stored externally or has a duplicate name.")
            datasets[name] = node

    with h5py.File(io.BytesIO(content)) as file:
        file.visititems(collect_dataset)
        check_size_limit(sum(node.nbytes for node in datasets.values()), "The arrays expand to")
        return {name: np.asarray(node, np.float32) for name, node in datasets.items()}


def read_weights(path: str | os.PathLike) -> dict[str, Shaped[np.ndarray, "..."]]:
    """Extract the arrays of a PyTorch, TorchScript or Keras file without executing its code.

    Returns:
        PyTorch tensors under their state dict keys, or Keras variables as `layer/kernel` and
        `layer/bias`. `load_policy` accepts the result, with options that describe the network.
    """
    content = read_limited(path)
    with wrap_load_errors(path):
        if content.startswith(b"PK"):
            content = unzip_members(content).get(KERAS_WEIGHTS, content)
        if content.startswith(HDF5_MAGIC):
            return _read_keras_weights(content)
        file = TorchFile(content)
        file.entries = {
            _MODULE_ATTRIBUTE.sub("", name): entry
            for name, entry in file.entries.items()
            if entry.name.startswith("torch._utils.")
        }
        return file.read_tensors()
