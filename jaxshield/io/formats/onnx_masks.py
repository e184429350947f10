"""The check that an ONNX graph uses its action-mask input only to remove actions.

The import feeds the mask to the graph, so its actions are exact whatever this check finds.
Detectors search only the observation, so a graph that reads a trigger from the mask is rejected.
"""

import itertools
import math

import numpy as np
from jaxtyping import Bool
from scipy.special import softmax

from envs_jax import Discrete
from jaxshield.graphs.graph import find_dependents
from jaxshield.graphs.operations import is_float
from jaxshield.io.formats.onnx_wiring import PROBE_COUNT, REARRANGING, Wiring

_MAX_ENUMERATED_SIZE = 10
_MASKING_OPS = REARRANGING | {
    *("Add", "Cast", "Clip", "Div", "Exp", "Log", "LogSoftmax", "Max", "Mul", "Pad", "Softmax"),
    *("ReduceLogSumExp", "ReduceMax", "ReduceSum", "Sub", "Where"),
}


def _generate_masks(
    space: Discrete, rng: np.random.Generator
) -> Bool[np.ndarray, "masks components n"]:
    """Return every mask that leaves each component an action, or for large spaces a sample."""
    valid = space.valid_mask.reshape(-1, space.n)
    if valid.sum() > _MAX_ENUMERATED_SIZE:
        count = 2**_MAX_ENUMERATED_SIZE
        priority = np.where(valid, rng.random((count, *valid.shape)), -1)
        return priority >= priority.max(-1, keepdims=True) * rng.random((count, 1, 1)) ** 0.5
    masks = np.zeros((2 ** valid.sum(), *valid.shape), bool)
    masks[:, valid] = list(itertools.product([False, True], repeat=valid.sum()))
    return masks[masks.any(-1).all(-1)]


def is_standard_masking(wiring: Wiring, mask: str, logits: str, space: Discrete) -> bool:
    """Whether the input `mask` only removes actions from `logits`, as `Policy` itself does.

    The mask must be combined with the network's scores by arithmetic that does not branch on them.
    That arithmetic is then evaluated on random scores, under each of `_generate_masks`.
    """
    nodes = wiring.list_producers(logits)
    masked = find_dependents(nodes, [mask])
    observed = find_dependents(nodes, wiring.inputs.keys() - {mask})
    mixed = [node for node in nodes if node.outputs[0] in masked & observed]
    scores = {name for node in mixed for name in node.data_inputs} & observed - masked
    if any(node.op not in _MASKING_OPS for node in mixed) or not all(
        name in wiring.values and is_float(wiring.values[name]) for name in scores
    ):
        return False
    rng, valid = np.random.default_rng(0), space.valid_mask.reshape(-1, space.n)
    allowed = _generate_masks(space, rng)
    allowed = np.tile(allowed, (math.ceil(PROBE_COUNT / len(allowed)), 1, 1))
    count = len(allowed)
    overrides = {
        name: np.tile(rng.uniform(0.1, 3, (count, wiring.get_size(name))), (2, 1))
        for name in sorted(scores)
    }
    overrides[mask] = np.concatenate([allowed[:, valid], np.ones((count, valid.sum()))])
    with_mask, without_mask = wiring.evaluate_probes([logits], overrides)[0].reshape(
        2, *allowed.shape
    )
    expected = softmax(np.where(allowed, without_mask, -np.inf), -1)
    return np.allclose(softmax(with_mask, -1), expected, atol=1e-4)
