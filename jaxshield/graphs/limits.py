"""Limits on the intermediate arrays of an untrusted network, at the batch size of an audit."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jaxtyping import PyTree

from jaxshield.policy import Policy

MAX_PEAK_BYTES = 2 * 2**30
"""Limit on the intermediate arrays that are live at once in a batched forward pass."""

MAX_TOTAL_BYTES = 16 * 2**30
"""Limit on all the intermediate arrays of that pass, which bounds its time and its gradient."""

MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _BATCH_VALUES = 64, 4096, 2**20
_VIEWS = {"optimization_barrier", "reshape", "squeeze", "stop_gradient"}


def get_batch_size(input_size: int) -> int:
    """Return the batch size at which the limits apply. Larger inputs run in smaller batches."""
    return min(max(_BATCH_VALUES // max(input_size, 1), MIN_BATCH_SIZE), _MAX_BATCH_SIZE)


def _count_bytes(variable: Any) -> int:
    return math.prod(variable.aval.shape) * variable.aval.dtype.itemsize


def _measure_jaxpr(jaxpr: Any) -> tuple[int, int]:
    """Return the peak and total bytes of the arrays that `jaxpr` computes, without fusion."""
    last_uses = {id(x): i for i, equation in enumerate(jaxpr.eqns) for x in equation.invars}
    last_uses |= {id(x): len(jaxpr.eqns) for x in jaxpr.outvars}
    released = [0] * (len(jaxpr.eqns) + 1)
    live = peak = total = 0
    for i, equation in enumerate(jaxpr.eqns):
        output_bytes = sum(map(_count_bytes, equation.outvars))
        nested = [
            _measure_jaxpr(getattr(x, "jaxpr", x))
            for x in jax.tree.leaves(list(equation.params.values()))
            if isinstance(x, core.Jaxpr | core.ClosedJaxpr)
        ]
        if equation.primitive.name not in _VIEWS:
            peak = max(peak, live + max([output_bytes, *(x[0] for x in nested)]))
            total += max([output_bytes, *(x[1] * equation.params.get("length", 1) for x in nested)])
        for x in equation.outvars:
            released[last_uses.get(id(x), i)] += _count_bytes(x)
        live += output_bytes - released[i]
    return peak, total


def check_batched_memory(function: Callable[..., Any], example: PyTree, batch_size: int) -> None:
    """Trace `function` on a batch of inputs shaped like `example`, and enforce the limits."""
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch_size, *x.shape), x.dtype), example)
    peak, total = _measure_jaxpr(jax.make_jaxpr(jax.vmap(function))(batch).jaxpr)
    for size, limit, scope in (
        (peak, MAX_PEAK_BYTES, "at once"),
        (total, MAX_TOTAL_BYTES, "in all"),
    ):
        if size > limit:
            raise ValueError(
                f"On a batch of {batch_size:,} observations, the network's intermediate arrays "
                f"take {size / 2**30:,.1f} GiB {scope}, above the limit of {limit // 2**30} GiB."
            )


def check_policy_memory(policy: Policy, observation: jax.ShapeDtypeStruct) -> None:
    """Enforce the limits on one step of `policy`, including its recurrent state."""
    if policy.frames:
        observation = jax.ShapeDtypeStruct((policy.frames, *observation.shape), observation.dtype)

    def apply(inputs: tuple) -> list[Any]:
        return jax.tree.leaves(policy.apply(policy.params, *inputs))

    example = (observation,) if policy.carry is None else (policy.carry, observation)
    check_batched_memory(apply, example, get_batch_size(observation.size))
