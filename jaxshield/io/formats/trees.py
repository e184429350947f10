"""Nested flax, NNX and brax parameters, as a flat mapping from paths to arrays."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Shaped

from jaxshield.graphs.builder import Arrays, to_canonical_dtype
from jaxshield.io.files import check_size_limit
from jaxshield.io.pickles import PickledObject, flatten_containers, to_array
from jaxshield.io.torch_files import strip_compile_prefix
from jaxshield.io.weights import flatten_by_path

_MAX_ENTRIES = 10_000
_NNX_WRAPPER = re.compile(r"^_mapping/|/(_?raw_)?value$")
_TRAINING_STATE = re.compile(r"(^|/)((opt_state|target_params|rngs)(/|$)|step$)")


def get_weight_name(path: str) -> str:
    """Remove the components that NNX's `State` and `Variable`, or `torch.compile`, add."""
    return strip_compile_prefix(_NNX_WRAPPER.sub("", path))


def find_arrays(tree: Any) -> dict[str, Any]:
    """Map names such as `params/Dense_0/kernel` to arrays, in their stored dtypes.

    Other leaves are dropped, as are step counters, optimiser states, target networks and RNGs.
    """
    arrays, size = {}, 0
    for path, leaf in flatten_containers(tree, "/", _MAX_ENTRIES).items():
        name = get_weight_name(path)
        is_pickled = isinstance(leaf, PickledObject) and leaf.name.startswith(("numpy.", "jax."))
        if _TRAINING_STATE.search(name) or not (
            is_pickled or isinstance(leaf, np.ndarray | jax.Array)
        ):
            continue
        if name in arrays:
            raise ValueError(f"Two arrays have the name {name!r}, expected unique names.")
        array = arrays[name] = to_array(leaf) if is_pickled else leaf
        size += array.size * (8 if array.dtype.kind in "iu" else 4)
        check_size_limit(size, "The arrays expand to at least")
    return arrays


def flatten_arrays(tree: Any) -> dict[str, Shaped[np.ndarray, "..."]]:
    """Return `find_arrays(tree)` in canonical dtypes."""
    return {name: to_canonical_dtype(x) for name, x in find_arrays(tree).items()}


def replace_arrays(tree: Any, weights: Arrays) -> Any:
    """Return `tree` with `weights`, named as by `flatten_arrays`, in place of its own arrays.

    Raises:
        KeyError: If `tree` lacks one of the names.
    """
    leaves: Mapping[str, Any] = flatten_by_path(tree)
    paths = {get_weight_name(path): path for path in leaves}
    replacements = {
        paths[name]: values.reshape(leaves[paths[name]].shape).astype(leaves[paths[name]].dtype)
        for name, values in weights.items()
    }
    return jax.tree.unflatten(jax.tree.structure(tree), list({**leaves, **replacements}.values()))
