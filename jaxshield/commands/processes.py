"""The setup that `--devices` requires before JAX initialises: CPU devices or a cluster."""

import argparse
import contextlib
import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def _join_cluster() -> None:
    """Initialise `jax.distributed`. It detects Slurm, Open MPI, Kubernetes and Cloud TPU."""
    import jax

    count, index = (os.environ.get(name) for name in ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID"))
    try:
        if count and index:
            jax.distributed.initialize(
                None, int(count), int(index), cluster_detection_method="deactivate"
            )
        else:
            jax.distributed.initialize()
    except ValueError as error:
        raise ValueError(
            f"--devices cluster failed: {error} Set JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and "
            "JAX_PROCESS_ID."
        ) from error


@contextlib.contextmanager
def configure_processes(args: argparse.Namespace) -> Iterator[None]:
    """Set up the devices. Every process runs the command, but only process 0 writes output.

    The others get a temporary `args.out`. `args.requested_out` is always the value of `--out`.
    """
    devices, args.requested_out = getattr(args, "devices", None), getattr(args, "out", None)
    if isinstance(devices, int) and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(devices))
    with contextlib.ExitStack() as stack:
        if devices == "cluster":
            import jax

            _join_cluster()
            args.devices = "all"
            if jax.process_index():
                args.out = args.out and Path(stack.enter_context(tempfile.TemporaryDirectory()))
                args.sarif = None
                stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        yield
