"""Executing groups of a sweep's runs in other processes: one per GPU of this host, or as Slurm jobs."""

import dataclasses
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kd_jax import distributed
from kd_jax.errors import UserError, import_extra, summarize_error
from kd_jax.recipes.sweep_execution import COMPLETION_FILENAME, RunRequest, execute_group

type RunGroup = Sequence[RunRequest]

_DEFAULT_TIMEOUT_MINUTES = 24 * 60
_MAX_TIMEOUT_COUNT = 20
_WORKER_COMMAND = "import sys; from kd_jax.recipes import launchers; launchers.run_gpu_worker(*sys.argv[1:])"


def _enable_worker_logging(prefix: str = "") -> None:
    handler, logger = logging.StreamHandler(), logging.getLogger("kd_jax")
    handler.setFormatter(logging.Formatter(f"{prefix}%(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _list_gpu_ids(gpu_count: int) -> list[str]:
    """Returns the first `gpu_count` entries of `CUDA_VISIBLE_DEVICES`, or of the host's GPUs if it is not set."""
    if (visible_ids := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpu_ids = [gpu_id.strip() for gpu_id in visible_ids.split(",") if gpu_id.strip()]
    else:
        gpu_ids = [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    if not 0 < gpu_count <= len(gpu_ids):
        raise UserError(f"--gpus must be in [1, {len(gpu_ids)}], the number of visible GPUs, got {gpu_count}.")
    return gpu_ids[:gpu_count]


def run_gpu_worker(queue_directory: str, gpu_id: str) -> None:
    """Executes the groups in `queue_directory` that no other worker has claimed. This is a worker's entry point."""
    _enable_worker_logging(f"[GPU {gpu_id}] ")
    try:
        for path in sorted(Path(queue_directory).glob("*.json")):
            try:
                claimed_path = path.rename(path.with_suffix(".claimed"))
            except FileNotFoundError:
                continue
            execute_group([RunRequest(**fields) for fields in json.loads(claimed_path.read_bytes())])
    except KeyboardInterrupt:  # The parent process reports the interrupt.
        sys.exit(130)


def launch_on_gpus(groups: Sequence[RunGroup], gpu_count: int) -> None:
    """Executes `groups` in one process per GPU, and waits for them. SIGTERM and SIGINT checkpoint all workers."""
    gpu_ids = _list_gpu_ids(gpu_count)[: len(groups)]
    with tempfile.TemporaryDirectory(prefix="kd_jax-sweep-") as queue_directory:
        for group_index, group in enumerate(groups):
            requests_json = json.dumps(list(map(dataclasses.asdict, group)), default=str)
            Path(queue_directory, f"{group_index:06}.json").write_text(requests_json)
        # Workers have their own process group, so that Ctrl-C reaches each of them once, as the SIGTERM below.
        workers = [
            subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER_COMMAND, queue_directory, gpu_id],
                env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu_id},
                process_group=0,
            )
            for gpu_id in gpu_ids
        ]
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            for worker in workers:
                worker.wait()
        finally:
            signal.signal(signal.SIGTERM, previous_handler)
            for worker in workers:
                worker.terminate()
            for worker in workers:
                worker.wait()


class _SlurmTask:
    """The callable of a submitit job. submitit requeues only callables that have a `checkpoint` method."""

    def __call__(self, group: RunGroup) -> None:
        _enable_worker_logging()
        distributed.initialize_processes()
        with distributed.exit_on_peer_failure():
            execute_group([request for request in group if not Path(request.directory, COMPLETION_FILENAME).exists()])

    def checkpoint(self, group: RunGroup) -> Any:
        """Resubmits the same runs. The training loop has written its checkpoint before submitit gets the signal."""
        return import_extra("submitit", "slurm").helpers.DelayedSubmission(self, group)


def launch_on_slurm(groups: Sequence[RunGroup], log_directory: Path, parameters: Mapping[str, Any]) -> None:
    """Submits `groups` as one job array, and waits for it. A job that times out or is preempted is requeued.

    Args:
        groups: The run groups, each of which becomes one job.
        log_directory: The directory of submitit's logs and job files.
        parameters: submitit's parameters. With `cluster="local"`, the jobs run in local processes.
    """
    parameters = dict(parameters)
    cluster = parameters.pop("cluster", "slurm")
    requeue_limit = {f"{cluster}_max_num_timeout": parameters.pop("max_num_timeout", _MAX_TIMEOUT_COUNT)}
    try:
        executor = import_extra("submitit", "slurm").AutoExecutor(log_directory, cluster=cluster, **requeue_limit)
        executor.update_parameters(**{"timeout_min": _DEFAULT_TIMEOUT_MINUTES} | parameters)
    except (RuntimeError, NameError, AssertionError, ValueError) as error:
        raise UserError(f"Cannot submit to Slurm: {summarize_error(error)} ({cluster=})") from error
    for job in executor.map_array(_SlurmTask(), groups):
        job.wait()
