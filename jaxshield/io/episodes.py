"""Reading recorded episodes from arrays, an `.npz` file or a Minari data set."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from envs_jax import import_extra
from envs_jax.gymnasium_spaces import convert_action_space, convert_observation_space
from envs_jax.layout import flatten_observation
from jaxshield.io.files import check_size_limit, read_limited, read_npz, wrap_load_errors
from jaxshield.rollout.offline import Logged

_END_FLAGS = (
    "dones",
    "terminations",
    "truncations",
    "terminals",
    "timeouts",
    "terminated",
    "truncated",
)
_ARRAY_NAMES = ("observations", "actions", "episode_starts", *_END_FLAGS)


def _convert_arrays(arrays: Mapping[str, Any]) -> Logged:
    ends = {name: np.ravel(arrays[name]) != 0 for name in _END_FLAGS if name in arrays}
    if "episode_starts" in arrays:
        ends["episode_starts"] = np.roll(np.ravel(arrays["episode_starts"]) != 0, -1)
    if not ends or not {"observations", "actions"} <= set(arrays):
        raise ValueError(
            f"The log has the arrays {', '.join(arrays) or '(none)'}; expected observations, "
            f"actions, and one that marks episodes: {', '.join(_END_FLAGS)} or episode_starts."
        )
    lengths = {name: len(flags) for name, flags in ends.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The episode markers have the lengths {lengths}, expected equal lengths.")
    return Logged.from_arrays(
        arrays["observations"], arrays["actions"], np.any([*ends.values()], 0)
    )


def _convert_minari(dataset: Any) -> Logged:
    _, layout = convert_observation_space(dataset.observation_space)

    def get_observations(episode: Any) -> Any:
        """Drop the final observation, on which no action was taken."""
        observations = jax.tree.map(lambda x: x[:-1], episode.observations)
        return (
            flatten_observation(layout, observations, (len(episode),)) if layout else observations
        )

    action_space = convert_action_space(dataset.action_space)
    return Logged.from_episodes(map(get_observations, dataset), action_space, layout)


def _open_minari(directory: Path) -> Any:
    directory = directory / "data" if (directory / "data").is_dir() else directory
    if not (directory / "metadata.json").is_file():
        raise ValueError("The directory has no metadata.json, expected a Minari data set.")
    metadata = json.loads(read_limited(directory / "metadata.json"))
    # Without these, Minari constructs the environment that the file names, which can run any code.
    for key in ("observation_space", "action_space"):
        if not isinstance(metadata.get(key), str):
            raise ValueError(f"metadata.json does not record {key}, expected a serialised space.")
    if metadata["data_format"] == "hdf5":
        with import_extra("h5py", "minari").File(directory / "main_data.hdf5") as file:
            file.visititems(
                lambda name, node: check_size_limit(getattr(node, "nbytes", 0), f"Array {name} has")
            )
    return import_extra("minari", "minari").MinariDataset(directory)


def load_episodes(source: Any) -> Logged:
    """Read recorded episodes, to `audit` a policy without a simulator.

    Args:
        source: A Minari data set or its directory; or a dict of arrays or an `.npz` file, with a
            row for each step in `observations`, `actions`, and an episode marker such as `dones`.

    Example:
        >>> log = load_episodes("operation.npz")
        >>> audit(key, load_policy("agent.onnx", log), log).unconfirmed
    """
    if isinstance(source, Mapping):
        return _convert_arrays(source)
    if hasattr(source, "iterate_episodes"):
        return _convert_minari(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"source is a {type(source).__name__}, expected a path, a dict or a Minari data set."
        )
    content = None if Path(source).is_dir() else read_limited(source)
    with wrap_load_errors(source):
        if content is None:
            return _convert_minari(_open_minari(Path(source)))
        if not content.startswith(b"PK"):
            raise ValueError("Expected an .npz file, or the directory of a Minari data set.")
        return _convert_arrays(read_npz(content, _ARRAY_NAMES))
