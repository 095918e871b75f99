"""The files of one stage: a lock, checkpoints while it runs, and its result."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from kd_jax import parallel
from kd_jax.data import ArrayOrLazy, open_npy
from kd_jax.errors import UserError
from kd_jax.files import replace_path_atomically
from kd_jax.progress import Progress
from kd_jax.training.metric_logging import LogRecord
from kd_jax.zoo import serialization


def get_checkpoint_directory(directory: Path) -> Path:
    """Returns the checkpoint directory of the stage in `directory`."""
    return directory / "checkpoints"


def has_result(directory: Path) -> bool:
    """Returns whether the stage has a result on the primary process. All processes must call it."""
    return parallel.reduce_flag_across_processes(parallel.is_primary_process() and (directory / "result").exists())


@contextlib.contextmanager
def lock_stage(directory: Path) -> Iterator[bool]:
    """Waits until no other run computes the stage, and yields whether it is finished.

    On exit, the checkpoints of a finished stage are deleted.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory / "lock") if parallel.is_primary_process() else contextlib.nullcontext():
        yield has_result(directory)
        # `has_result` is also a barrier, which prevents other processes from reading the result before it is written.
        if has_result(directory) and parallel.is_primary_process():
            shutil.rmtree(get_checkpoint_directory(directory), ignore_errors=True)


def _make_corrupt_stage_error(directory: Path) -> UserError:
    return UserError(f"The cached stage {directory} is corrupt. Delete that directory to compute it again.")


def write_result(directory: Path, stage_name: str, arrays: dict[str, Any], records: Sequence[LogRecord] = ()) -> None:
    """Atomically stores a stage's result, on the primary process.

    Args:
        directory: The stage's directory.
        stage_name: The stage's name.
        arrays: Nested dictionaries of arrays.
        records: The stage's log records.
    """
    if parallel.is_primary_process():
        with replace_path_atomically(directory / "result") as temporary_path:
            serialization.write_artifact(temporary_path, "stage", {"name": stage_name, "rows": records}, arrays)


def read_result(directory: Path) -> tuple[dict[str, Any], list[LogRecord]]:
    """Returns the arrays and records that `write_result` stored."""
    try:
        metadata, arrays = serialization.read_artifact(directory / "result", "stage")
    except UserError as error:
        raise _make_corrupt_stage_error(directory) from error
    return arrays, metadata["rows"]


def write_batches(
    directory: Path, stage_name: str, batches: Iterator[dict[str, np.ndarray]], example_count: int
) -> None:
    """Stores one .npy file of `example_count` rows per key, holding only one batch in memory.

    Args:
        directory: The stage's directory.
        stage_name: The stage's name, for progress output.
        batches: Dictionaries of [B, ...] arrays with the same keys.
        example_count: The total number of rows in `batches`.
    """
    with (
        replace_path_atomically(directory / "result") as temporary_path,
        Progress(stage_name, example_count, "images") as progress,
    ):
        temporary_path.mkdir()
        for batch in batches:
            for array_name, array in batch.items():
                with (temporary_path / f"{array_name}.npy").open("ab") as file:
                    if not file.tell():
                        shape = (example_count, *array.shape[1:])
                        header = {"descr": array.dtype.str, "fortran_order": False, "shape": shape}
                        np.lib.format.write_array_header_1_0(file, header)
                    file.write(array.tobytes())
            progress.update(len(array))


def open_batches(directory: Path) -> dict[str, ArrayOrLazy]:
    """Returns the arrays that `write_batches` stored."""
    try:
        paths = sorted((directory / "result").iterdir())
        return {path.stem: open_npy(path, f"{directory.name}/{path.stem}") for path in paths}
    except (ValueError, EOFError) as error:
        raise _make_corrupt_stage_error(directory) from error
