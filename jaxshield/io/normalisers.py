"""Observation normalisation statistics, which most libraries store apart from the weights."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxshield.io.files import read_npz
from jaxshield.io.pickles import PickledObject, get_type_name, is_pickle, read_pickle, to_array

_KEYS = {"mean", "var", "std", "epsilon", "clip", "count"}
_DEFAULT_VARIANCE_EPSILON = 1e-8


class Normaliser(NamedTuple):
    """The transformation `clip((observation - mean) / std, -clip, clip)`."""

    mean: Float[np.ndarray, "*obs"]
    std: Float[np.ndarray, "*obs"]
    clip: float | None = None


type Statistics = Normaliser | dict[str, Normaliser]
"""One normaliser, or one for each normalised key of a Dict observation."""


def _to_float64(name: str, value: Any) -> Float[np.ndarray, "..."]:
    try:
        return np.asarray(value, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"normaliser: {name} is not an array of numbers ({error}).") from error


def build_normaliser(statistics: Mapping[str, Any]) -> Normaliser:
    """Build a normaliser from `mean`, either `var` or `std`, and optional `epsilon` and `clip`.

    The divisor is `sqrt(var + epsilon)` with a default `epsilon` of 1e-8, or `std + epsilon` with
    a default of 0.
    """
    values = {key: x for key, x in statistics.items() if x is not None}
    if "mean" not in values or ("var" in values) == ("std" in values) or set(values) - _KEYS:
        raise ValueError(
            f"normaliser has the keys {', '.join(map(str, statistics))[:200] or '(none)'}; "
            "expected mean, either var or std, and optionally epsilon and clip."
        )
    values = {key: _to_float64(key, x) for key, x in values.items()}
    for key in ("epsilon", "clip"):
        if key in values and (values[key].size != 1 or not values[key].item() >= 0):
            raise ValueError(f"normaliser: {key} is {values[key]}, expected one number >= 0.")
    if "var" in values:
        with np.errstate(invalid="ignore"):
            std = np.sqrt(values["var"] + values.get("epsilon", _DEFAULT_VARIANCE_EPSILON))
    else:
        std = values["std"] + values.get("epsilon", 0.0)
    mean, clip = values["mean"], np.asarray(values.get("clip", np.inf)).item()
    if clip == 0:
        raise ValueError("normaliser: clip is 0, expected a positive number.")
    if mean.shape != std.shape:
        raise ValueError(f"normaliser: mean has shape {mean.shape}, but std has {std.shape}.")
    for key, array, lower_bound in (("mean", mean, -np.inf), ("std", std, 0.0)):
        if (invalid := np.flatnonzero(~((array > lower_bound) & (array < np.inf)))).size:
            raise ValueError(
                f"normaliser: {key}[{invalid[0]}] is {array.ravel()[invalid[0]]}, expected a "
                "finite mean and a finite positive std."
            )
    return Normaliser(mean, std, clip if clip < np.inf else None)


def from_mapping(statistics: Mapping[str, Any]) -> Statistics:
    """Parse the arguments of `build_normaliser`, or a mapping from observation keys to them."""
    if statistics and all(isinstance(x, Mapping) for x in statistics.values()):
        return {key: build_normaliser(x) for key, x in statistics.items()}
    return build_normaliser(statistics)


def from_file(content: bytes) -> Statistics | None:
    """Parse an `.npz` file, JSON or a VecNormalize pickle. None means `norm_obs=False`."""
    if content.startswith(b"PK"):
        return from_mapping(read_npz(content))
    if is_pickle(content):
        return _from_vec_normalize(read_pickle(content))
    try:
        statistics = json.loads(content)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"Expected a pickle, an .npz file or a JSON object: {error}") from error
    if not isinstance(statistics, dict):
        raise ValueError(f"The JSON value is a {type(statistics).__name__}, expected an object.")
    return from_mapping(statistics)


def _from_vec_normalize(wrapper: Any) -> Statistics | None:
    if not isinstance(wrapper, PickledObject) or not wrapper.name.endswith(".VecNormalize"):
        raise ValueError(f"The pickle contains a {get_type_name(wrapper)}, expected VecNormalize.")
    state = wrapper.state
    if not state["norm_obs"]:
        return None

    def convert_moments(moments: PickledObject) -> Normaliser:
        values = {key: moments.state[key] for key in ("mean", "var")}
        values |= {"epsilon": state["epsilon"], "clip": state["clip_obs"]}
        return build_normaliser({key: to_array(x) for key, x in values.items()})

    moments = state["obs_rms"]
    if not isinstance(moments, dict):
        return convert_moments(moments)
    return {key: convert_moments(moments[key]) for key in set(state.get("norm_obs_keys", moments))}
