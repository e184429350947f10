"""64-bit computation inside a program that is traced with JAX's default 32-bit types.

`jax.enable_x64` alone is not enough: `vmap` and lowering process a jaxpr after the context has
exited, and truncate some types then. This primitive re-enters the context for each of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import batching, mlir
from jaxtyping import Array

_x64_call = core.Primitive("x64_call")
_x64_call.multiple_results = True


def call_with_x64(function: Callable[..., Sequence[Array]], *arrays: Array) -> list[Array]:
    """Evaluate `function(*arrays)` with 64-bit types. Inputs and results must be at most 32-bit.

    `function` must not close over tracers. The results have no derivative.
    """
    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(function)(*arrays)
    return _x64_call.bind(*jax.lax.stop_gradient(arrays), jaxpr=jaxpr)


def _evaluate_jaxpr(*arrays: Array, jaxpr: Any) -> list[Array]:
    with jax.enable_x64(True):
        return core.jaxpr_as_fun(jaxpr)(*arrays)


def _batch_call(arrays: Sequence[Array], axes: Sequence[Any], *, jaxpr: Any) -> tuple[list, list]:
    results = call_with_x64(jax.vmap(core.jaxpr_as_fun(jaxpr), tuple(axes)), *arrays)
    return results, [0] * len(results)


def _lower_call(context: Any, *arrays: Any, jaxpr: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(_evaluate_jaxpr)(context, *arrays, jaxpr=jaxpr)


_x64_call.def_impl(_evaluate_jaxpr)
_x64_call.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
batching.primitive_batchers[_x64_call] = _batch_call
mlir.register_lowering(_x64_call, _lower_call)
