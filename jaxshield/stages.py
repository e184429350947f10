"""Compiled stages, and control flow that composes them either on the host or under a trace.

A function that is written with `stage`, `run_if`, `while_loop`, `fori_loop` and `map_where` is
pure, so it works under `jit` and `vmap`. Called with concrete arrays, the same function runs one
stage at a time. It then compiles only the branches that it takes, shares each compiled stage with
other callers, reports progress and can resume.
"""

import concurrent.futures
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, PyTree

type Progress = Callable[[str, int, int], None]
"""Receives a stage's label, the number of completed units and the total number of units."""

type StageCache = Callable[[jax.stages.Traced, PyTree, Callable[[], PyTree]], PyTree]
"""Returns a stage's result, given its traced program, its arguments and a function to run it."""

stage_cache = contextvars.ContextVar[StageCache | None]("stage_cache", default=None)
"""The cache that resumable stages consult. `jaxshield.resumable` sets it."""

_progress = contextvars.ContextVar[Progress | None]("progress", default=None)
_compiler = concurrent.futures.ThreadPoolExecutor(2, "jaxshield-compiler")
_MAX_MEMORY_MAPS = 35_000


def is_tracing() -> bool:
    """Return whether the caller runs under a JAX transformation such as `jit` or `vmap`."""
    return type(jax.extend.core.find_top_trace(())).__name__ != "EvalTrace"


def _use_float32_matmul() -> contextlib.AbstractContextManager[Any]:
    """Accelerators round matrix products by default, which can change a policy's action."""
    if jax.default_backend() == "cpu" or jax.config.jax_default_matmul_precision:
        return contextlib.nullcontext()
    return jax.default_matmul_precision("float32")


def stage(
    function: Callable[..., Any] | None = None,
    *,
    static_argnames: str | Sequence[str] = (),
    resumable: bool = False,
) -> Any:
    """Decorate a pure function with `jax.jit`, with float32 matrix products and gradients.

    Args:
        function: The function to compile.
        static_argnames: As in `jax.jit`.
        resumable: Store the result under `jaxshield.resumable`. The arguments and the result must
            not hold the state of a host simulator.
    """
    if function is None:
        return functools.partial(stage, static_argnames=static_argnames, resumable=resumable)
    jitted = jax.jit(function, static_argnames=static_argnames)
    compilations: dict[Any, concurrent.futures.Future] = {}  # From `precompile`, by program.

    @functools.wraps(function)
    def run_stage(*args: Any, **kwargs: Any) -> Any:
        cache = stage_cache.get() if resumable else None
        with _use_float32_matmul():
            if not (cache or compilations) or is_tracing():
                return jitted(*args, **kwargs)
            traced = jitted.trace(*args, **kwargs)
            if (pending := compilations.get(traced.jaxpr)) and not pending.cancel():
                concurrent.futures.wait([pending])
            compute = functools.partial(jitted, *args, **kwargs)
            return cache(traced, (args, kwargs), compute) if cache else compute()

    attributes = {"trace": jitted.trace, "eval_shape": jitted.eval_shape}
    vars(run_stage).update(attributes, compilations=compilations)
    return run_stage


def _compile_program(lowered: jax.stages.Lowered) -> None:
    with _use_float32_matmul():  # JAX's compilation cache is keyed by this thread-local setting.
        lowered.compile()


def precompile(function: Any, *args: Any, **kwargs: Any) -> None:
    """Start compiling a `stage` on another thread. Array arguments may be `ShapeDtypeStruct`s."""
    if is_tracing() or not jax.sharding.get_abstract_mesh().empty:  # A mesh is thread-local.
        return
    with _use_float32_matmul():
        traced = function.trace(*args, **kwargs)
        if traced.jaxpr not in function.compilations:
            future = _compiler.submit(_compile_program, traced.lower())
            function.compilations[traced.jaxpr] = future
            future.add_done_callback(lambda _: function.compilations.pop(traced.jaxpr, None))


def run_if[T](predicate: Bool[ArrayLike, ""], function: Callable[[], T], default: T) -> T:
    """Return `function()` if `predicate` is true, and otherwise `default`."""
    if isinstance(predicate, jax.core.Tracer):
        return jax.lax.cond(predicate, function, lambda: default)
    return function() if predicate else default


def while_loop[T](predicate: Callable[[T], Any], body: Callable[[T], T], carry: T) -> T:
    """`jax.lax.while_loop` under a trace, and otherwise a Python loop."""
    if is_tracing():
        return jax.lax.while_loop(predicate, body, carry)
    while predicate(carry):
        carry = body(carry)
    return carry


def fori_loop[T](count: Any, body: Callable[[Any, T], T], carry: T) -> T:
    """Apply `body(index, carry)` for each index below `count`, as `while_loop` does."""
    if is_tracing():
        return jax.lax.fori_loop(0, count, body, carry)
    for index in np.arange(count, dtype=np.int32):
        carry = body(index, carry)
    return carry


def get_namespace() -> Any:
    """Return `jax.numpy` under a trace, and otherwise `numpy`, which needs no compilation."""
    return jnp if is_tracing() else np


def to_host[T](tree: T) -> T:
    """Copy concrete arrays to NumPy, whose operations need no compilation. Under a trace, don't."""
    return jax.tree.map(jnp.asarray, tree) if is_tracing() else jax.device_get(tree)


def get_item[T](stacked: T, index: Any) -> T:
    """Index the first axis of every leaf. Concrete leaves become NumPy arrays."""
    return jax.tree.map(lambda leaf: leaf[index], to_host(stacked))


def stack_items[T](items: Sequence[T]) -> T:
    """Stack pytrees of one structure on a new first axis. The inverse of `get_item`."""
    return jax.tree.map(lambda *leaves: get_namespace().stack(leaves), *items)


def map_where(function: Callable[[Any], Any], items: PyTree, where: Any) -> PyTree:
    """Apply `function` to the stacked `items` in turn. Results are zero where not `where`."""

    def create_zeros() -> PyTree:
        shapes = jax.eval_shape(function, get_item(items, 0))
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

    if is_tracing():
        zeros = create_zeros()
        return jax.lax.map(lambda x: run_if(x[1], lambda: function(x[0]), zeros), (items, where))
    results = {index: function(get_item(items, index)) for index in np.flatnonzero(where)}
    zeros = jax.tree.map(np.zeros_like, next(iter(results.values()))) if results else create_zeros()
    return stack_items([results.get(index, zeros) for index in np.arange(len(where))])


def run_on_host(function: Callable[..., Any], result_shapes: PyTree, *args: PyTree) -> PyTree:
    """Call a pure NumPy function: directly, or under a trace through `jax.pure_callback`."""

    def call_with_numpy(*args: PyTree) -> PyTree:
        return function(*jax.tree.map(np.asarray, args))

    if is_tracing():
        return jax.pure_callback(call_with_numpy, result_shapes, *args, vmap_method="sequential")
    return call_with_numpy(*args)


def ignore_progress(label: str, completed: int, total: int) -> None:
    """The default `Progress`, which reports nothing."""


@contextlib.contextmanager
def use_progress(progress: Progress) -> Iterator[None]:
    """Send the block's `report_progress` calls to `progress`, unless it is `ignore_progress`."""
    with _progress.set(_progress.get() if progress is ignore_progress else progress):
        yield


def report_progress(label: str, completed: Any, total: Any, result: PyTree = None) -> None:
    """Notify the active `Progress`, once `result` is computed. This does nothing under a trace."""
    if (progress := _progress.get()) and not is_tracing():
        jax.block_until_ready(result)
        progress(label, int(completed), int(total))


def clear_jit_caches_if_needed() -> None:
    """Free compiled code before the process reaches Linux's limit of 65,530 memory maps."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > _MAX_MEMORY_MAPS:
        jax.clear_caches()
