"""The host-side state of one task in training: its arrays, log, evaluations and checkpoints."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kd_jax import parallel
from kd_jax.errors import UserError
from kd_jax.training.checkpoints import Checkpoints
from kd_jax.training.metric_logging import LogRecord, MetricsAccumulator, make_non_finite_error
from kd_jax.training.program import derive_key
from kd_jax.training.state import Task, find_train_states, substitute_averages

_EVALUATION_COUNT = 5

type EvaluationFn = Callable[[dict[str, Any]], dict[str, float]]

_initialize_state = parallel.jit(
    lambda task, constants, seed: task.init(constants, derive_key(seed, 0)), fast_compile=True, static_argnums=0
)


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingJob:
    """One task to train. The fields are the arguments of `fit`."""

    task: Task
    constants: Any
    steps: int
    evaluate: EvaluationFn | None = None
    log: Callable[[LogRecord], None] | None = None
    checkpoint_directory: Path | None = None
    name: str = "training"


class Trainer:
    """The host-side state of one job. The constructor initializes it, or restores the latest checkpoint.

    Attributes:
        state_leaves: The flattened state, which the loop replaces after each call.
        batch_count: The number of batches trained on. It is also the checkpoint's step number.
        total_batch_count: The job's steps times its accumulation steps.
        evaluation_boundaries: The batch counts at which the job is evaluated.
        error: The error that ended the job early, if any.
    """

    def __init__(self, job: TrainingJob, seed: int) -> None:
        self.job = job
        self.constants = parallel.replicate(job.constants)
        state = _initialize_state(job.task, self.constants, np.uint32(seed))
        self.state_leaves, self.state_structure = jax.tree.flatten(
            jax.device_put(state, parallel.get_replicated_sharding())
        )
        accumulation_counts = {train_state.accumulation_steps for train_state in find_train_states(state)} or {1}
        if len(accumulation_counts) > 1:
            raise UserError(f"In {job.name}, accumulation_steps must be equal, got {sorted(accumulation_counts)}.")
        (self._accumulation_steps,) = accumulation_counts
        self.batch_count, self.total_batch_count = 0, job.steps * self._accumulation_steps
        evaluation_indices = range(1, _EVALUATION_COUNT + 1) if job.evaluate else ()
        self._evaluation_steps = {
            job.steps * evaluation_index // _EVALUATION_COUNT for evaluation_index in evaluation_indices
        } - {0}
        self.evaluation_boundaries = {step * self._accumulation_steps for step in self._evaluation_steps}
        self.metrics = MetricsAccumulator(
            job.name, job.steps, self._accumulation_steps, self._evaluation_steps, job.log or (lambda record: None)
        )
        self.error: UserError | None = None
        self.checkpoints = Checkpoints(job.checkpoint_directory) if job.checkpoint_directory else None
        if self.checkpoints and (checkpoint := self.checkpoints.restore(self.state_leaves)):
            self.batch_count, self.state_leaves, serialized_metrics = checkpoint
            self.metrics.restore(serialized_metrics)

    @property
    def is_active(self) -> bool:
        """Whether the job has neither finished nor failed."""
        return self.error is None and self.batch_count < self.total_batch_count

    def fetch_result(self) -> dict[str, Any]:
        """Returns `task.result` of the current state, in NumPy. Raises `UserError` if it is not finite."""
        state = substitute_averages(jax.tree.unflatten(self.state_structure, self.state_leaves))
        task_result = jax.tree.map(np.array, jax.device_get(self.job.task.result(state)))
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(task_result)):
            raise make_non_finite_error(self.job.name, "a weight", self.batch_count // self._accumulation_steps)
        return task_result

    def _evaluate_step(self, step: int) -> dict[str, float]:
        return self.job.evaluate(self.fetch_result()) if self.job.evaluate and step in self._evaluation_steps else {}

    def record_metrics(self, start: int, metric_names: tuple[str, ...], metric_values: np.ndarray) -> None:
        """Logs the [batches, metrics] `metric_values` from batch `start`, or sets `error` if one is not finite."""
        try:
            if self.error is None:
                self.metrics.add_metrics(start, metric_names, metric_values, self._evaluate_step)
        except UserError as error:
            self.error = error

    def save_checkpoint(self) -> None:
        """Starts to write a checkpoint, or sets `error` if the weights are not finite or the last write failed."""
        try:
            if self.checkpoints and self.error is None:
                self.fetch_result()
                self.checkpoints.save(self.batch_count, self.state_leaves, self.metrics.serialize())
        except UserError as error:
            self.error = error

    def wait_until_saved(self) -> None:
        """Blocks until the last checkpoint is on disk. Raises `UserError` if it could not be written."""
        if self.checkpoints:
            self.checkpoints.wait_until_saved()

    def finish_job(self) -> dict[str, Any]:
        """Waits for the last checkpoint, and returns the job's result or raises the `UserError` that ended it."""
        self.wait_until_saved()
        if self.error:
            raise self.error
        return self.fetch_result()
