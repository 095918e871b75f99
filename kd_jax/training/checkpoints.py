"""Asynchronous Orbax checkpoints of a running stage."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from kd_jax import parallel
from kd_jax.errors import UserError, summarize_error


class Checkpoints:
    """A checkpoint manager that retains the two latest checkpoints in `directory`.

    Orbax takes seconds to import, so it is loaded only when there is a checkpoint to write or read. For that reason,
    the training loop and not an Orbax policy decides when the first one is due.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = Path(directory).resolve()
        self._has_saved = False

    @functools.cached_property
    def _manager(self) -> Any:
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(2),
            cleanup_tmp_directories=True,
            # Jobs that train jointly save the same step at the same time, and must not share barriers.
            multiprocessing_options=ocp.options.MultiprocessingOptions(
                barrier_sync_key_prefix=self._directory.parent.name
            ),
        )
        return ocp.CheckpointManager(self._directory, options=options)

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            self._has_saved = False
            raise UserError(
                f"Cannot write a checkpoint in {self._directory}. The disk may be full. Earlier checkpoints are kept. "
                f"({summarize_error(error)})"
            ) from error

    def save(self, step: int, arrays: list[jax.Array], metadata: dict[str, Any]) -> None:
        """Copies `arrays` to the host, and writes them with the JSON `metadata` in the background."""
        import orbax.checkpoint as ocp

        save_args = ocp.args.Composite(state=ocp.args.StandardSave(arrays), log=ocp.args.JsonSave(metadata))
        with self._translate_write_errors():
            self._manager.save(step, args=save_args)
            self._has_saved = True

    def wait_until_saved(self) -> None:
        """Blocks until the last checkpoint is on disk."""
        if self._has_saved:
            with self._translate_write_errors():
                self._manager.wait_until_finished()

    def restore(self, template: list[jax.Array]) -> tuple[int, list[jax.Array], dict[str, Any]] | None:
        """Returns the latest step, arrays and metadata, or None if there is no checkpoint.

        The arrays have the shapes of `template`, and are replicated on the current devices.
        """
        if not parallel.reduce_flag_across_processes(self._directory.exists()):
            return None
        if (step := self._manager.latest_step()) is None:
            return None
        import orbax.checkpoint as ocp

        abstract_arrays = [
            jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=parallel.get_replicated_sharding())
            for array in template
        ]
        restore_args = ocp.args.Composite(state=ocp.args.StandardRestore(abstract_arrays), log=ocp.args.JsonRestore())
        try:
            restored_items = self._manager.restore(step, args=restore_args)
        except Exception as error:  # Orbax raises errors of many types on corrupt files.
            raise UserError(
                f"The checkpoint {self._directory / str(step)} is corrupt. "
                "Delete that directory to resume from the previous checkpoint."
            ) from error
        return step, restored_items["state"], restored_items["log"]
