"""Executing the runs of a sweep in this process, with one training program for those that share an online teacher."""

import collections
import dataclasses
import gc
import logging
import time
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from kd_jax import parallel
from kd_jax.files import read_json, write_json, write_text
from kd_jax.recipes.runner import run
from kd_jax.training.training_stage import RunHistory, StageDeferred, TrainingStage, continue_run, train_stages

logger = logging.getLogger(__name__)

COMPLETION_FILENAME, ERROR_FILENAME = "finished.json", "error.txt"


@dataclasses.dataclass(frozen=True)
class RunRequest:
    """The description of one run, for the process that executes it. All fields are JSON values.

    Attributes:
        source: The config's name or file.
        overrides: The config overrides, by dotted path.
        directory: The run directory.
        store: The stage cache directory.
        input_hash: Identifies the config and its inputs. It is written to the completion marker.
    """

    source: str
    overrides: Mapping[str, Any]
    directory: str
    store: str
    input_hash: str


class _Execution:
    """A run, which is started again after each stage that it defers.

    Attributes:
        deferred_stage: The stage that the run waits for, or None once it has finished or failed.
        error_message: The message of the run's error, or "".
    """

    def __init__(self, request: RunRequest, should_defer: bool) -> None:
        self.request, self.history = request, RunHistory(should_defer)
        self.deferred_stage: TrainingStage | None = None
        self.sharing_key = self.error_message = ""
        self.accumulated_seconds = 0.0

    def record_failure(self, error: Exception) -> None:
        """Records the run's error. With several processes it is raised, since it may be local to this process."""
        self.deferred_stage, self.error_message = None, str(error) or type(error).__name__
        if parallel.is_primary_process():
            write_text(Path(self.request.directory, ERROR_FILENAME), "".join(traceback.format_exception(error)))
        logger.warning("%s failed: %s", self.request.directory, self.error_message)
        if jax.process_count() > 1:
            raise error

    def run_recipe(self) -> None:
        """Runs the recipe until it finishes, fails or defers a stage."""
        request, start_time = self.request, time.monotonic()
        self.deferred_stage = None
        try:
            with continue_run(self.history):
                run(request.source, request.directory, request.overrides, store=request.store)
        except StageDeferred as deferral:
            self.deferred_stage, self.sharing_key = deferral.stage, deferral.stage.compute_sharing_key()
            self.accumulated_seconds += time.monotonic() - start_time
        except Exception as error:  # One failed run must not stop the remaining runs.
            self.record_failure(error)
        else:
            if parallel.is_primary_process():
                self._mark_complete()

    def _mark_complete(self) -> None:
        directory = Path(self.request.directory)
        if self.accumulated_seconds:
            run_results = read_json(directory / "results.json")
            total_seconds = round(run_results["seconds"] + self.accumulated_seconds, 1)
            write_json(directory / "results.json", run_results | {"seconds": total_seconds})
        (directory / ERROR_FILENAME).unlink(missing_ok=True)
        write_json(directory / COMPLETION_FILENAME, self.request.input_hash)


def _train_deferred_stages(executions: Sequence[_Execution]) -> None:
    """Trains the stages that `executions` wait for in one program, and continues each run."""
    stages = [execution.deferred_stage for execution in executions if execution.deferred_stage]
    start_time = time.monotonic()
    stage_results = []
    try:
        stage_results = train_stages(stages)
    except Exception as error:  # One run's loss cannot be traced, or the runs together exceed the memory.
        if len(executions) == 1 or jax.process_count() > 1:
            executions[0].record_failure(error)
            return
        logger.warning("Joint training failed, so the runs continue separately: %s", str(error))
    if not stage_results:
        gc.collect()  # The error's traceback refers to the failed program's device arrays.
        for execution in executions:
            execution.history.should_defer_shareable_stages = False
            execution.run_recipe()
        return
    training_seconds = time.monotonic() - start_time
    logger.info("%s: done in %.1f s, for %d of the sweep's runs", stages[0].job.name, training_seconds, len(stages))
    for execution, stage, stage_result in zip(executions, stages, stage_results):
        if stage_result.error:
            execution.record_failure(stage_result.error)
        else:
            execution.accumulated_seconds += training_seconds
            execution.history.record_training(stage, stage_result)
            execution.run_recipe()


def execute_group(requests: Sequence[RunRequest]) -> list[str]:
    """Executes runs, and trains in one program those of their stages that have equal shareable batches.

    Returns:
        Each run's error message, or "" if it succeeded.
    """
    executions = [_Execution(request, should_defer=len(requests) > 1) for request in requests]
    for execution in executions:
        logger.info("Starting %s", execution.request.directory)
        execution.run_recipe()
    while deferred_executions := [execution for execution in executions if execution.deferred_stage]:
        groups = collections.defaultdict(list)
        for execution in deferred_executions:
            groups[execution.sharing_key].append(execution)
        # Train the smallest group first: its runs' next stages, such as ReFilled's stage 2, may join a larger group.
        _train_deferred_stages(min(groups.values(), key=len))
    return [execution.error_message for execution in executions]
