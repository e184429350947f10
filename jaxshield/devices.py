"""Batch widths for the device, and sharding among devices in one process or many.

`using` sets a mesh with one axis. Under it, `shard_batch` gives each device some of a batch of
independent items, and `constrain_sharding` lets the compiler shard a batch that is reduced. All
other arrays are replicated, so every process can read every result.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from envs_jax import Env
from envs_jax.base import Keys

type Devices = int | Literal["all"] | Sequence[Any] | None
"""A count of devices, "all", some of `jax.devices()`, or None to leave the choice as it is."""

_AXIS, _REPLICATED = "jaxshield", P()
_CPU_BATCH_BYTES = 2**20  # A batch should stay in a processor's cache.
_ACCELERATOR_BATCH_SHARE = 1 / 256  # Activations and gradients are many times the inputs.
_CONTAINER_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def is_accelerator() -> bool:
    """Return whether JAX's default back end is a GPU or a TPU."""
    return jax.default_backend() != "cpu"


def get_memory_bytes() -> int:
    """Return the memory of one device, or for a CPU that of the host or its container."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CONTAINER_MEMORY_LIMIT.read_text() if _CONTAINER_MEMORY_LIMIT.exists() else "max"
    return physical if limit.strip() == "max" else min(physical, int(limit))


def get_batch_width(item_bytes: int, limit: int) -> int:
    """Return how many items with inputs of `item_bytes` to batch: from 1 to `limit`.

    The budget is 1 MiB on a CPU and 1/256 of an accelerator's memory. The environment variable
    `JAXSHIELD_BATCH_BYTES` overrides it, for programs that are not compiled yet.
    """
    default = (
        get_memory_bytes() * _ACCELERATOR_BATCH_SHARE if is_accelerator() else _CPU_BATCH_BYTES
    )
    setting = os.environ.get("JAXSHIELD_BATCH_BYTES", str(int(default)))
    if not setting.isdecimal():
        raise ValueError(f"JAXSHIELD_BATCH_BYTES is {setting!r}; expected a number of bytes.")
    return max(1, min(int(setting) // max(item_bytes, 1), limit))


def map_batched(function: Callable[[Any], Any], items: PyTree, item_bytes: int) -> PyTree:
    """`jax.lax.map`, vectorised over `get_batch_width` items at a time.

    The last batch is padded, because `lax.map(batch_size=)` compiles its remainder separately.
    """
    count = len(jax.tree.leaves(items)[0])
    num_batches = -(-count // get_batch_width(item_bytes, count))
    if num_batches == count:
        return jax.lax.map(function, items)
    if num_batches == 1:
        return jax.vmap(function)(items)
    indices = np.resize(np.arange(count), (num_batches, -(-count // num_batches)))
    results = jax.lax.map(
        lambda i: jax.vmap(function)(jax.tree.map(lambda x: jnp.asarray(x)[i], items)), indices
    )
    return jax.tree.map(lambda x: x.reshape(indices.size, *x.shape[2:])[:count], results)


def check_memory_budget(arrays: PyTree, copies: int = 1) -> None:
    """Raise a ValueError unless `copies` of `arrays`, or of their shapes, fit on the device."""
    # A compiled loop holds its result and a working copy.
    required = 2 * copies * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))
    if required > (available := get_memory_bytes()):
        raise ValueError(
            f"This search budget would need {required / 1e9:,.1f} GB of memory, and the device has "
            f"{available / 1e9:,.1f} GB. Lower the budget."
        )


def select_devices(devices: Devices) -> list[Any]:
    """Return the devices that `devices` names. A count takes equally many from each process."""
    present, processes = jax.devices(), jax.process_count()
    if isinstance(devices, str) and devices == "all":
        return present
    if isinstance(devices, int | np.integer) and not isinstance(devices, bool) and devices > 0:
        if devices > len(present):
            raise ValueError(
                f"{devices} devices were requested, and JAX has {len(present)}. On a CPU, set "
                f"JAX_NUM_CPU_DEVICES={devices} before JAX starts."
            )
        if devices % processes:
            raise ValueError(f"{processes} processes cannot share {devices} devices equally.")
        each = devices // processes
        return [x for process in range(processes) for x in jax.local_devices(process)[:each]]
    given: list[Any] = list(devices) if isinstance(devices, Sequence | np.ndarray) else []
    if not given or not all(isinstance(x, jax.Device) for x in given):
        raise ValueError(
            f'devices is a positive count, "all", or some of jax.devices(), not {devices!r}.'
        )
    if len(set(given)) < len(given):
        raise ValueError(f"devices names one device twice: {given}.")
    if {x.process_index for x in given} not in ({jax.process_index()}, set(range(processes))):
        raise ValueError("devices must all be this process's own, or include some of each process.")
    return given


@contextlib.contextmanager
def using(devices: Devices, env: Env | None = None) -> Iterator[None]:
    """Share the block's episodes, minibatches, masks and trees among `devices`.

    Arrays made in the block are replicated on all of them. An `env` that cannot be shared is
    refused.

    Example:
        >>> with using("all"):
        ...     fits = fit_masks(key, policy, states, actions, fills, penalties, num_restarts=8)
    """
    if devices is None:
        yield
        return
    mesh = jax.sharding.Mesh(select_devices(devices), _AXIS, (jax.sharding.AxisType.Auto,))
    if mesh.size > 1 and isinstance(env, Env) and not env.spec.pure:
        raise ValueError(
            "Only a pure JAX environment can be shared among devices, not a Gymnasium or Atari "
            "simulator or a log. Leave devices out."
        )
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(jax.set_mesh(mesh))
        except ValueError as error:
            raise ValueError(
                "Devices cannot be chosen under jit or vmap. Leave devices out, and put the outer "
                "call in `with jaxshield.devices.using(...)`."
            ) from error
        yield


def run_on_devices[T](devices: Devices, function: Callable[..., T], *args: Any) -> T:
    """`function(*args)` under `using`. The result's arrays are committed to no device."""
    if devices is None:
        return function(*args)
    args, env = _uncommit_arrays(args), next((x for x in args if isinstance(x, Env)), None)
    with using(devices, env):
        result = function(*args)
    return _uncommit_arrays(result)


def _uncommit_arrays[T](tree: T) -> T:
    """Copy the arrays that are committed to devices. If there are none, return `tree` itself."""

    def uncommit_leaf(x: Any) -> Any:
        if dataclasses.is_dataclass(x) and not isinstance(x, type):
            fields = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
            copied = _uncommit_arrays(fields)
            return x if copied is fields else dataclasses.replace(x, **copied)
        if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array) or not x.committed:
            return x
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            data, kind = jax.random.key_data(x), jax.random.key_impl(x)
            return jax.random.wrap_key_data(uncommit_leaf(data), impl=kind)
        return jnp.asarray(np.asarray(x))

    old, structure = jax.tree.flatten(tree)
    new = list(map(uncommit_leaf, old))
    same = all(a is b for a, b in zip(old, new, strict=True))
    return tree if same else jax.tree.unflatten(structure, new)


def count_devices() -> int:
    """Return the number of devices that share the work. Inside `shard_batch`, it is 1."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[_AXIS] if _AXIS in mesh.auto_axes else 1


def _replicate[T](tree: T) -> T:
    """Keep a sharding from propagating to a program's arguments and results."""
    return jax.lax.with_sharding_constraint(tree, _REPLICATED)


def constrain_sharding[T](batch: T, axis: int = 0) -> T:
    """Shard computations on `batch` along `axis`. Reductions over it are combined."""
    if count_devices() == 1:
        return batch
    return jax.lax.with_sharding_constraint(_replicate(batch), P(*[None] * axis, _AXIS))


def shard_batch[T](
    function: Callable[..., T], *items: PyTree, shared: tuple = (), out_axes: PyTree = 0
) -> T:
    """`function(*shared, *items)`, with each device taking some items, from their first axis.

    The devices communicate only at the end, so items must be independent. `out_axes` says
    where the items lie in the result, as for `vmap`. Some are repeated to fill the last shard.
    Pass other arrays in `shared`: JAX cannot index a replicated array that is only closed over.
    """
    if count_devices() == 1:
        return function(*shared, *items)
    sizes = {jnp.shape(x)[:1] for x in jax.tree.leaves(items)}
    if len(sizes) != 1 or sizes == {()}:
        raise ValueError(
            "To be sharded, every array of a state needs one row for each environment; "
            f"found leading sizes {sizes}."
        )
    ((size,),) = sizes
    padded = np.arange(size + -size % count_devices()) % size

    def gather_shards(axis: int, part: PyTree) -> PyTree:
        whole = jax.lax.all_gather(part, _AXIS, axis=axis, tiled=True)
        return jax.tree.map(lambda x: x[(slice(None),) * axis + (slice(size),)], whole)

    @jax.shard_map(in_specs=(_REPLICATED, P(_AXIS)), out_specs=_REPLICATED, check_vma=False)
    def run_shard(shared: tuple, items: tuple) -> T:
        return jax.tree.map(gather_shards, out_axes, function(*shared, *items))

    items = jax.tree.map(lambda x: x[padded], items) if size % count_devices() else items
    return jax.jit(lambda *both: _replicate(run_shard(*_replicate(both))))(shared, items)


def map_seeds[T](function: Callable[..., T], keys: Keys, devices: Devices = None) -> T:
    """`vmap(function)(keys)`, compiled, with each device taking whole seeds.

    Example:
        >>> keys = jax.random.split(jax.random.key(0), 8)
        >>> policies = map_seeds(lambda key: train(key, policy, env, config), keys, "all")
    """
    return run_on_devices(devices, _map_sharded, function, keys)


@functools.partial(jax.jit, static_argnames="function")
def _map_sharded[T](function: Callable[..., T], keys: Keys) -> T:
    return shard_batch(jax.vmap(function), keys)


def is_multi_process() -> bool:
    """Return whether the current mesh spans several processes."""
    mesh = jax.sharding.get_mesh()
    return not mesh.empty and mesh.is_multi_process


def broadcast_bytes(content: bytes) -> bytes:
    """Return process 0's `content`. Every process must call this, in the same order."""
    with jax.set_mesh(None):
        size = int(multihost_utils.broadcast_one_to_all(np.int32(len(content))))
        # Whole powers of two, so that few lengths are ever compiled.
        padded = np.frombuffer(content[:size].ljust(1 << size.bit_length()), np.uint8)
        return np.uint8(multihost_utils.broadcast_one_to_all(padded)).tobytes()[:size]
