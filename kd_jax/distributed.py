"""Connecting the processes of a multi-host run."""

import contextlib
import os
import re
import signal
import sys
from collections.abc import Iterator
from typing import Any

import jax

from kd_jax.errors import UserError, summarize_error

_LOOPBACK_ADDRESS = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):\d+")


def _is_cluster_launch() -> bool:
    """Returns whether this is one of several `srun` tasks, or runs on a Cloud TPU VM or a multi-host GKE TPU slice.

    A batch script whose allocation has several tasks is not a cluster launch until it calls `srun`.
    """
    # Importing JAX sets TPU_ML_PLATFORM on a TPU VM, and TPU_SKIP_MDS_QUERY if it must not query the VM's metadata.
    is_tpu_vm = "TPU_ML_PLATFORM" in os.environ and "TPU_SKIP_MDS_QUERY" not in os.environ
    is_gke_slice = "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 or is_tpu_vm or is_gke_slice


def initialize_processes(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> None:
    """Connects to the run's other processes, if there are any. Call it before any JAX computation.

    Under Slurm and on TPU pods, JAX detects the arguments. Elsewhere, pass all three or none.

    Args:
        coordinator: The HOST:PORT of process 0. It listens on all interfaces, unless HOST is a loopback address or
            `JAX_COORDINATOR_BIND_ADDRESS` is set.
        processes: The number of processes.
        process_id: This process's index, in [0, processes).
    """
    options: dict[str, Any] = {}
    if (coordinator, processes, process_id) != (None, None, None):
        if coordinator is None or processes is None or process_id is None or not 0 <= process_id < processes:
            raise UserError(
                "--coordinator HOST:PORT, --processes N and --process-id in [0, N) are required together, "
                f"got {coordinator=}, {processes=} and {process_id=}."
            )
        if not re.fullmatch(r".+:\d+", coordinator):
            raise UserError(f"--coordinator must be HOST:PORT, got {coordinator!r}.")
        options["cluster_detection_method"] = "deactivate"
        if _LOOPBACK_ADDRESS.fullmatch(coordinator):
            options["coordinator_bind_address"] = coordinator
    if jax.distributed.is_initialized() or not (options or _is_cluster_launch()):
        return
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    jax.distributed.initialize(coordinator, processes, process_id, heartbeat_timeout_seconds=30, **options)
    # JAX installs a SIGTERM handler, but the training loop handles that signal, equally for one process and for many.
    signal.signal(signal.SIGTERM, sigterm_handler)


@contextlib.contextmanager
def exit_on_peer_failure() -> Iterator[None]:
    """Exits with a message if another process fails. A normal interpreter exit would wait for that process."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not (jax.distributed.is_initialized() and re.search("gloo|nccl|unavailable|connection", str(error), re.I)):
            raise
        print(
            f"kd-jax: Lost the connection to another process. Rerun the same commands to resume. "
            f"({summarize_error(error)})",
            file=sys.stderr,
        )
        os._exit(1)
