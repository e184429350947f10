"""The containers of Stable-Baselines3: a `model.save` zip and a `policy.save` file.

Settings are read from the pickled fields and not from their JSON summaries, because
Stable-Baselines3 loads only the former.
"""

import base64
import io
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxshield.graphs.builder import Arrays
from jaxshield.io.files import check_size_limit, zip_members
from jaxshield.io.pickles import PickleParser
from jaxshield.io.torch_files import TorchFile

_EXTRACTOR = "features_extractor."
_TARGET_PREFIXES = {
    "actor.": "actor_target.",
    "q_net.": "q_net_target.",
    "quantile_net.": "quantile_net_target.",
}
_VARIABLE_FILES = "pytorch_variables.pth", "tensors.pth"
_VARIABLES = {"log_ent_coef", "ent_coef_tensor"}
_TEXT_MEMBERS = "_stable_baselines3_version", "system_info.txt"
_NETWORK_SETTINGS = {"policy_class", "policy_kwargs", "observation_space", "action_space"}


def is_model_archive(names: Any) -> bool:
    """Whether the member `names` are those of a `model.save` zip."""
    return "data" in names and "policy.pth" in names


def is_extracted_archive(path: Path) -> bool:
    """Whether `path` is a directory into which a `model.save` zip was extracted."""
    return (path / "data").is_file() and (path / "policy.pth").is_file()


def read_extracted_archive(directory: Path, read_file: Callable[[Path], bytes]) -> dict[str, bytes]:
    """Read the members of an extracted `model.save` zip."""
    paths = [
        path
        for path in sorted(directory.iterdir())
        if path.name in ("data", *_TEXT_MEMBERS) or path.suffix == ".pth"
    ]
    check_size_limit(sum(path.stat().st_size for path in paths), "The directory's files total")
    return {path.name: read_file(path) for path in paths}


def is_policy_file(file: TorchFile) -> bool:
    """Whether `policy.save` wrote `file`."""
    data = file.root.get("data") if isinstance(file.root, dict) else None
    return isinstance(data, dict) and "observation_space" in data and "state_dict" in file.root


class SavedPolicy:
    """A `policy.save` file.

    Attributes:
        settings: The model attributes that the file records.
        weights: The policy's state dict.
        code_fields: Names of the settings that reference or contain Python code.
        is_exportable: Whether an export can omit all of that code and remain loadable.
    """

    def __init__(self, file: TorchFile) -> None:
        self._file, self._prefix = file, "state_dict."
        arguments = file.root["data"]
        self.settings: dict[str, Any] = {
            "observation_space": arguments["observation_space"],
            "action_space": arguments["action_space"],
            "policy_kwargs": arguments,
        }
        self.weights = file.read_tensors(self._prefix)
        self.code_fields = ["data"] if file.code_names else []
        self.is_exportable = not file.code_names

    def list_shared_copies(self, name: str) -> list[str]:
        """List the keys under which a shared feature extractor stores the tensor `name`."""
        if _EXTRACTOR not in name:
            return [name]
        suffix = name[name.index(_EXTRACTOR) :]
        return [key for key in self.weights if key.endswith(suffix) and "_target." not in key]

    def write_weights(self, weights: Arrays) -> bytes:
        """Replace `weights`, in target networks too, so that further training keeps a repair."""
        if not self.is_exportable:
            raise ValueError(
                f"The settings {self.code_fields} contain pickled code that the policy needs, "
                "and an export never does. Save to a .safetensors file."
            )
        is_shared = self.settings["policy_kwargs"].get("share_features_extractor") is not False
        updates: dict[str, Any] = {}
        for name, values in weights.items():
            copies = self.list_shared_copies(name) if is_shared else [name]
            keys = [
                name,
                *(k for k in copies if np.array_equal(self.weights[k], self.weights[name])),
            ]
            keys += [
                name.replace(prefix, target, 1)
                for prefix, target in _TARGET_PREFIXES.items()
                if name.startswith(prefix) and name.replace(prefix, target, 1) in self.weights
            ]
            updates |= {self._prefix + key: values for key in keys}
        return self._file.write_tensors(updates)


class SavedModel(SavedPolicy):
    """The members of a `model.save` zip."""

    def __init__(self, members: Mapping[str, bytes]) -> None:
        self._members, self._fields = members, json.loads(members["data"])
        self.settings, self.code_fields = dict(self._fields), []
        parser = PickleParser()
        for name, field in self._fields.items():
            if isinstance(field, dict) and ":serialized:" in field:
                parser.code_names.clear()
                content = base64.b64decode(field[":serialized:"])
                self.settings[name] = parser.parse(io.BytesIO(content))
                self.code_fields += [name] if parser.code_names else []
        files = {name: TorchFile(x) for name, x in members.items() if name.endswith(".pth")}
        self.is_exportable = not _NETWORK_SETTINGS.intersection(self.code_fields)
        for name, file in files.items():
            if file.code_names:
                self.code_fields.append(name)
                self.is_exportable = False
        self._file, self._prefix = files.pop("policy.pth"), ""
        self.weights = self._file.read_tensors()
        # Stable-Baselines3 assigns these by attribute path, which can lead into the policy.
        for name, file in files.items():
            paths = set(file.root or ()) - _VARIABLES if name in _VARIABLE_FILES else {name}
            if paths and not name.endswith("optimizer.pth"):
                raise ValueError(
                    f"The archive contains {str(paths.pop())[:200]!r}, which could replace the "
                    "policy's weights. Expected only optimiser states and entropy coefficients."
                )

    def write_weights(self, weights: Arrays) -> bytes:
        """Build the zip with new weights, and without the settings that contain code."""
        fields = {name: x for name, x in self._fields.items() if name not in self.code_fields}
        members = {
            name: content
            for name, content in self._members.items()
            if name in _TEXT_MEMBERS or name.endswith(".pth")
        }
        members["policy.pth"] = super().write_weights(weights)
        return zip_members({"data": json.dumps(fields, indent=4).encode(), **members})
