"""Training stages into the stage cache, individually or jointly with the stages of other runs.

To share a program among runs, a sweep starts each run inside `continue_run`. The run then raises
`StageDeferred` at its first unfinished stage with shareable batches. The sweep passes the stages with equal
sharing keys to `train_stages`, and starts those runs again, which find the results in the cache.
"""

import contextlib
import contextvars
import dataclasses
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kd_jax.errors import UserError
from kd_jax.fingerprint import compute_fingerprint
from kd_jax.training import stage_storage
from kd_jax.training.input_pipeline import TransformedBatches
from kd_jax.training.loop import fit_jointly
from kd_jax.training.metric_logging import LogRecord
from kd_jax.training.trainer import TrainingJob


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingStage:
    """A job, the arguments of `fit_jointly`, and the cache directory of its result."""

    directory: Path
    job: TrainingJob
    batches: Any
    seed: int
    steps_per_call: int

    def compute_sharing_key(self) -> str:
        """Returns a hash that is equal for stages that can train in one program."""
        return compute_fingerprint(self.batches, self.seed, self.steps_per_call)


class StageResult(NamedTuple):
    """A stage's cache status, its median step duration if it was measured, and its error if it failed."""

    was_cached: bool
    step_seconds: float | None = None
    error: UserError | None = None


class _TimedLog:
    """Collects a job's log records with their arrival times."""

    def __init__(self, job: TrainingJob) -> None:
        self._log = job.log or (lambda record: None)
        self._arrival_times: list[float] = []
        self.records: list[LogRecord] = []

    def __call__(self, record: LogRecord) -> None:
        self.records.append(record)
        self._arrival_times.append(time.monotonic())
        self._log(record)

    def compute_step_seconds(self) -> float | None:
        # The records of one call, and those from before a resumption, arrive together. Only the last of each is used.
        is_last = np.diff(self._arrival_times, append=np.inf) > 1e-3
        arrival_times, logged_steps = (
            np.array(self._arrival_times)[is_last],
            np.array([record["step"] for record in self.records])[is_last],
        )
        return (
            round(float(np.median(np.diff(arrival_times) / np.diff(logged_steps))), 6)
            if len(logged_steps) > 1
            else None
        )


def train_stages(stages: Sequence[TrainingStage]) -> list[StageResult]:
    """Trains each stage that has no result, and stores the results. All `stages` must have equal sharing keys."""
    stage_results: dict[Path, StageResult] = {}
    unique_stages = {stage.directory: stage for stage in stages}
    with contextlib.ExitStack() as lock_stack:
        directory_by_job: dict[TrainingJob, Path] = {}
        log_by_directory: dict[Path, _TimedLog] = {}
        for directory, stage in sorted(unique_stages.items()):  # One locking order prevents a deadlock between sweeps.
            if lock_stack.enter_context(stage_storage.lock_stage(directory)):
                stage_results[directory] = StageResult(was_cached=True)
            else:
                log_by_directory[directory] = _TimedLog(stage.job)
                checkpoint_directory = stage_storage.get_checkpoint_directory(directory)
                job = dataclasses.replace(
                    stage.job, log=log_by_directory[directory], checkpoint_directory=checkpoint_directory
                )
                directory_by_job[job] = directory

        def store_result(job: TrainingJob, task_result: dict[str, Any]) -> None:
            directory = directory_by_job[job]
            stage_storage.write_result(directory, job.name, task_result, log_by_directory[directory].records)
            stage_results[directory] = StageResult(
                was_cached=False, step_seconds=log_by_directory[directory].compute_step_seconds()
            )

        if directory_by_job:
            batches, seed, steps_per_call = stages[0].batches, stages[0].seed, stages[0].steps_per_call
            # The locks are ordered by hash. The jobs keep the caller's order, so that other seeds reuse the program.
            stage_directories = [stage.directory for stage in stages]
            jobs = sorted(directory_by_job, key=lambda job: stage_directories.index(directory_by_job[job]))
            errors = fit_jointly(jobs, batches, store_result, seed=seed, steps_per_call=steps_per_call)
            stage_results |= {
                directory_by_job[job]: StageResult(was_cached=False, error=error) for job, error in errors.items()
            }
    return [stage_results[stage.directory] for stage in stages]


class StageDeferred(BaseException):
    """A run reached a stage that may train jointly. It is not an `Exception`, so recipes do not catch it."""

    def __init__(self, stage: TrainingStage) -> None:
        super().__init__(stage.job.name)
        self.stage = stage


@dataclasses.dataclass
class RunHistory:
    """The stages that the attempts of one run have completed.

    Attributes:
        should_defer_shareable_stages: Whether the run raises `StageDeferred` instead of training a shareable stage.
        status_by_directory: Maps the directory of each stage that the run has reported to "computed" or "reused".
        step_seconds: Maps the name of each trained stage to its median step duration.
    """

    should_defer_shareable_stages: bool = False
    status_by_directory: dict[Path, str] = dataclasses.field(default_factory=dict)
    step_seconds: dict[str, float] = dataclasses.field(default_factory=dict)

    def record_training(self, stage: TrainingStage, stage_result: StageResult) -> None:
        """Records the `stage_result` of a `stage` that the run deferred."""
        self.status_by_directory[stage.directory] = "reused" if stage_result.was_cached else "computed"
        if stage_result.step_seconds:
            self.step_seconds[stage.job.name] = stage_result.step_seconds

    def defer_if_shareable(self, stage: TrainingStage) -> None:
        """Raises `StageDeferred` if `stage` has no result and the sweep should train it jointly."""
        is_shareable = isinstance(stage.batches, TransformedBatches) and stage.batches.is_shareable
        if self.should_defer_shareable_stages and is_shareable and not stage_storage.has_result(stage.directory):
            # The run's log is closed by the time the stage trains. The next attempt logs the stored records.
            raise StageDeferred(dataclasses.replace(stage, job=dataclasses.replace(stage.job, log=None)))


_active_history: contextvars.ContextVar[RunHistory | None] = contextvars.ContextVar("run_history", default=None)


def get_active_history() -> RunHistory | None:
    """Returns the history of the enclosing `continue_run`, if any."""
    return _active_history.get()


@contextlib.contextmanager
def continue_run(history: RunHistory) -> Iterator[None]:
    """Makes every `Stages` that is created inside the block use `history`."""
    with _active_history.set(history):
        yield
