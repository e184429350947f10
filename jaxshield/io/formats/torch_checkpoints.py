"""Dispatch among the libraries whose checkpoints `torch.save` writes."""

import re
from typing import NamedTuple

from jaxshield.graphs.builder import Arrays
from jaxshield.io.formats import rl_games, rsl_rl, sb3, skrl, state_dicts
from jaxshield.io.formats.sb3_archive import SavedPolicy, is_policy_file
from jaxshield.io.formats.unsupported import build_unsupported_error
from jaxshield.io.pickles import PickledObject, require_no_code
from jaxshield.io.request import LoadRequest
from jaxshield.io.torch_files import TorchFile
from jaxshield.policy import Policy

_ROBOTICS_READERS = {
    "rsl_rl": rsl_rl.read_policy,
    "rl_games": rl_games.read_policy,
    "skrl": skrl.read_policy,
}
_RSL_RL_ACTORS = "actor_state_dict", "student_state_dict", "model_state_dict"
_STATE_DICT_KEYS = (
    "model_weights",
    "model_state_dict",
    "state_dict",
    "actor_state_dict",
    "policy_state_dict",
    "model",
)


class _Location(NamedTuple):
    """The library that wrote a file, and the path prefix of the policy's state dict in it."""

    library: str
    prefix: str


def _locate_state_dict(file: TorchFile) -> _Location:
    root = file.root
    if isinstance(root, tuple | list):  # CleanRL's TD3 and DDPG save `(actor, critic, ...)`.
        return _Location("PyTorch", "0.")
    if not isinstance(root, dict):
        return _Location("PyTorch", "")
    for name in file.entries:  # With several GPUs, rl_games saves a checkpoint for each rank.
        if match := re.match(r"((0\.)?model\.)a2c_network\.", name):
            return _Location("rl_games", match[1])
    for rank in ("", "0."):
        if {f"{rank}actor.trunk.0.weight", f"{rank}critic_target.Q1.0.weight"} <= {*file.entries}:
            return _Location("rl_games", f"{rank}actor.")
    mappings = [key for key, value in root.items() if isinstance(value, dict)]
    if {"iter", "infos"} <= root.keys() and (
        actors := [k for k in _RSL_RL_ACTORS if k in mappings]
    ):
        return _Location("rsl_rl", f"{actors[0]}.")
    if modules := [key for key in ("policy", "q_network") if key in mappings]:
        return _Location("skrl", f"{modules[0]}.")
    prefix = next((f"{key}." for key in _STATE_DICT_KEYS if key in mappings), "")
    names = [name.removeprefix(prefix) for name in file.entries if name.startswith(prefix)]
    if names and all(name.startswith("module.") for name in names):  # `DataParallel`.
        prefix += "module."
    return _Location("PyTorch", prefix)


def read_policy(content: bytes, request: LoadRequest) -> tuple[Policy, str]:
    """Return the policy and the name of its format."""
    file = TorchFile(content)
    if file.is_torchscript:
        raise build_unsupported_error("a TorchScript program")
    if is_policy_file(file):
        return sb3.read_policy(SavedPolicy(file), request), "Stable-Baselines3"
    library, prefix = _locate_state_dict(file)
    if any(re.search(r"(^|\.)_parameters\.", k) for k in file.entries if k.startswith(prefix)):
        class_name = f" ({file.root.name})" if isinstance(file.root, PickledObject) else ""
        raise build_unsupported_error(f"a pickled torch.nn.Module{class_name}")
    request.record_code_names(file.code_names)
    if library in _ROBOTICS_READERS:
        return _ROBOTICS_READERS[library](file, prefix, request), library
    weights = file.read_tensors(prefix)
    return state_dicts.read_policy(weights, request), state_dicts.get_format_name(weights)


def write_weights(content: bytes, weights: Arrays) -> bytes:
    """Return the file with `weights` in place of the policy's."""
    file = TorchFile(content)
    if is_policy_file(file):
        return SavedPolicy(file).write_weights(weights)
    require_no_code(file.code_names)
    library, prefix = _locate_state_dict(file)
    prefixes = [prefix]
    if library == "skrl":
        prefixes += skrl.list_copies(file, prefix)
        prefixes += [f"target_{prefix}"] * (f"target_{prefix[:-1]}" in file.root)
    return file.write_tensors({p + name: x for p in prefixes for name, x in weights.items()})
