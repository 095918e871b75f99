"""The stage cache: results stored under a hash of all their inputs.

It is used to resume a run, to share a teacher among the runs of a sweep, and to add a domain to a router.
"""

import logging
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kd_jax import parallel
from kd_jax.data import ArrayOrLazy
from kd_jax.fingerprint import compute_fingerprint
from kd_jax.training import stage_storage
from kd_jax.training.loop import fit
from kd_jax.training.metric_logging import LogRecord
from kd_jax.training.state import Task
from kd_jax.training.trainer import EvaluationFn, TrainingJob
from kd_jax.training.training_stage import RunHistory, TrainingStage, get_active_history, train_stages
from kd_jax.zoo import Model, choose_inference_batch_size, iterate_batch_outputs

logger = logging.getLogger(__name__)


class Stages:
    """A cache of finished stages.

    Args:
        folder: The cache directory. Runs with the same directory share their stages. By default, a temporary one
            that is deleted with this object.
        log: Called with each log record and its "stage" name, whether the stage is computed or reused.

    Attributes:
        stage_statuses: Maps each stage's name to "computed" or "reused".
        step_seconds: Maps the name of each stage that this run trained to its median step duration.
    """

    def __init__(self, folder: str | Path | None = None, log: Callable[[LogRecord], None] | None = None) -> None:
        if folder is None:
            folder = tempfile.mkdtemp(prefix="kd_jax-")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.cache_directory = Path(folder).expanduser().resolve()
        self._history = get_active_history() or RunHistory()
        self.stage_statuses: dict[str, str] = {}
        self.step_seconds = self._history.step_seconds
        self._log = log or (lambda record: None)

    def _get_stage_directory(self, *inputs: Any) -> Path:
        return self.cache_directory / compute_fingerprint(*inputs)

    def _record_status(self, stage_name: str, stage_directory: Path, was_cached: bool, start_time: float) -> None:
        if (
            was_cached and stage_directory in self._history.status_by_directory
        ):  # An earlier attempt of this run recorded the stage's status.
            self.stage_statuses[stage_name] = self._history.status_by_directory[stage_directory]
            return
        self.stage_statuses[stage_name] = "reused" if was_cached else "computed"
        if self._history.should_defer_shareable_stages:
            self._history.status_by_directory[stage_directory] = self.stage_statuses[stage_name]
        logger.info("%s: %s", stage_name, "reused" if was_cached else f"done in {time.monotonic() - start_time:.1f} s")

    def _ensure_result(self, stage_name: str, stage_directory: Path, write_result: Callable[[], None]) -> None:
        start_time = time.monotonic()
        with stage_storage.lock_stage(stage_directory) as is_cached:
            if not is_cached:
                write_result()
        self._record_status(stage_name, stage_directory, is_cached, start_time)

    def train(
        self,
        name: str,
        task: Task,
        frozen: Any = None,
        batches: Any = None,
        *,
        steps: int,
        seed: int = 0,
        steps_per_call: int = 0,
        evaluate: EvaluationFn | None = None,
    ) -> dict[str, Any]:
        """Returns the cached result of `fit` with these arguments, and trains or resumes if there is none.

        Args:
            name: The stage's name.
            task: The training method.
            frozen: A pytree of constants that is passed to every step.
            batches: `Batches`, a pytree of them, `TransformedBatches`, or None if the step generates its input.
            steps: The number of optimizer updates.
            seed: With the step number, determines each step's key.
            steps_per_call: Batches per compiled call, or 0 for the device's default. It is not in the cache key.
            evaluate: Maps the current result to metrics for the log.

        Returns:
            `task.result` of the final state, as NumPy arrays.
        """

        def log_record(record: LogRecord) -> None:
            self._log({"stage": name} | record)

        start_time = time.monotonic()
        stage_directory = self._get_stage_directory(task, frozen, batches, steps, seed, evaluate, fit)
        job = TrainingJob(task, frozen, steps, evaluate, log_record, name=name)
        stage = TrainingStage(stage_directory, job, batches, seed, steps_per_call)
        self._history.defer_if_shareable(stage)
        (stage_result,) = train_stages([stage])
        if stage_result.error:
            raise stage_result.error
        if stage_result.step_seconds:
            self.step_seconds[name] = stage_result.step_seconds
        self._record_status(name, stage_directory, stage_result.was_cached, start_time)
        task_result, records = stage_storage.read_result(stage_directory)
        for record in records if stage_result.was_cached else ():
            log_record(record)
        return task_result

    def compute(self, name: str, function: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
        """Returns the cached value of `function(*arguments)`, which must be nested dictionaries of arrays."""
        stage_directory = self._get_stage_directory(function, arguments)
        self._ensure_result(
            name, stage_directory, lambda: stage_storage.write_result(stage_directory, name, function(*arguments))
        )
        return stage_storage.read_result(stage_directory)[0]

    def cache_model_outputs(
        self, stage_name: str, function: Callable, model: Model, images: ArrayOrLazy
    ) -> dict[str, ArrayOrLazy]:
        """Returns a model's cached outputs for every image.

        Args:
            stage_name: The stage's name.
            function: Maps (model, [B, H, W, C] images) to a dictionary of [B, ...] arrays.
            model: The first argument of `function`.
            images: [N, H, W, C] uint8 images.

        Returns:
            A dictionary of [N, ...] arrays, which are lazy if they are too large for memory.
        """
        stage_directory = self._get_stage_directory(function, model, images)

        def write_outputs() -> None:
            if parallel.is_primary_process():
                batch_size = choose_inference_batch_size(model.preprocessing.input_shape)
                batches = iterate_batch_outputs(function, model, images, batch_size)
                stage_storage.write_batches(stage_directory, stage_name, batches, len(images))

        self._ensure_result(stage_name, stage_directory, write_outputs)
        return stage_storage.open_batches(stage_directory)
