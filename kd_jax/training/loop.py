"""The training loop of every method."""

import contextlib
import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kd_jax import parallel
from kd_jax.errors import UserError
from kd_jax.progress import Progress
from kd_jax.training import memory
from kd_jax.training.input_pipeline import InputPipeline, StepRange, TransformedBatches
from kd_jax.training.metric_logging import LogRecord
from kd_jax.training.plan import validate_steps_per_call
from kd_jax.training.program import CallMetrics, ProgramSpec, compile_program
from kd_jax.training.signals import DeferredSignals, Interrupted
from kd_jax.training.state import Task
from kd_jax.training.trainer import EvaluationFn, Trainer, TrainingJob

# On accelerators, a call has at most this many steps, and batches of at most this size in total.
_MAX_AUTOMATIC_STEPS_PER_CALL = 50
_MAX_AUTOMATIC_CALL_BYTES = 2**24
# The interval at which processes synchronize their save and stop flags. Each synchronization stalls the devices.
_SYNC_INTERVAL_STEPS = 10


def _choose_steps_per_call(requested_length: int, batch_bytes: int, segment_lengths: Sequence[int]) -> int:
    """Returns the length of a full call, given the lengths of the segments between evaluations."""
    if requested_length:
        return min(requested_length, max(segment_lengths))
    if parallel.should_use_cpu_kernels():
        return 1
    max_length = min(
        _MAX_AUTOMATIC_STEPS_PER_CALL, _MAX_AUTOMATIC_CALL_BYTES // max(batch_bytes, 1), max(segment_lengths)
    )
    # A length that divides every segment leaves no remainder, so the single-step program is not compiled.
    divisors = (
        call_length
        for call_length in range(max_length, max_length // 4, -1)
        if math.gcd(*segment_lengths) % call_length == 0
    )
    return next(divisors, max(max_length, 1))


def _split_into_calls(boundaries: Sequence[int], start_step: int, call_length: int) -> list[StepRange]:
    """Splits each segment after `start_step` into calls of `call_length` steps, then single-step calls."""
    calls = []
    for segment_start, segment_stop in itertools.pairwise(max(boundary, start_step) for boundary in boundaries):
        remainder_start = segment_stop - (segment_stop - segment_start) % call_length
        calls += [StepRange(step, call_length) for step in range(segment_start, remainder_start, call_length)]
        calls += [StepRange(step, 1) for step in range(remainder_start, segment_stop)]
    return calls


class _Loop:
    """Advances trainers that share their batches, transform and seed."""

    def __init__(self, batches: Any, seed: int, steps_per_call: int, signals: DeferredSignals) -> None:
        transformed_batches = batches if isinstance(batches, TransformedBatches) else TransformedBatches(batches, None)
        self.pipeline = InputPipeline(transformed_batches.batches)
        self._transform = parallel.replicate(transformed_batches.transform)
        self._seed, self._steps_per_call, self._signals = seed, steps_per_call, signals
        self._checkpoint_interval = float(os.environ.get("KD_JAX_CHECKPOINT_SECONDS", 60))
        self._last_save_time = time.monotonic()

    def _run_calls(self, trainers: Sequence[Trainer], stop_batch_count: int) -> Iterator[tuple[StepRange, CallMetrics]]:
        """Dispatches one compiled call per iteration, and yields its metrics without waiting for them."""
        constants = (self._transform, tuple(trainer.constants for trainer in trainers))
        constant_leaves, constant_structure = jax.tree.flatten(constants)
        state_structure = jax.tree_util.treedef_tuple(trainer.state_structure for trainer in trainers)
        tasks = tuple(trainer.job.task for trainer in trainers)
        state_leaves = [leaf for trainer in trainers for leaf in trainer.state_leaves]
        leaf_offsets = list(itertools.accumulate((len(trainer.state_leaves) for trainer in trainers), initial=0))

        @functools.cache
        def get_program(call_length: int) -> Callable[..., tuple[list[jax.Array], CallMetrics]]:
            spec = ProgramSpec(tasks, state_structure, constant_structure, self.pipeline.structure, call_length)
            program = compile_program(spec, state_leaves, constant_leaves, self.pipeline.batch_shapes)
            memory.validate_program_memory(program)
            return program

        evaluation_boundaries = {
            boundary
            for trainer in trainers
            for boundary in trainer.evaluation_boundaries
            if boundary < stop_batch_count
        }
        boundaries = sorted({0, stop_batch_count} | evaluation_boundaries)
        call_length = _choose_steps_per_call(
            self._steps_per_call, self.pipeline.batch_bytes, np.diff(boundaries).tolist()
        )
        calls = _split_into_calls(boundaries, trainers[0].batch_count, call_length)
        get_program(calls[0].step_count)  # `get_program` checks the memory before the first batches are allocated.
        for call, batches in zip(calls, self.pipeline.iterate_batches(calls)):
            seed_and_step = np.array([self._seed, call.start_step], np.uint32)
            state_leaves, metrics = get_program(call.step_count)(state_leaves, constant_leaves, batches, seed_and_step)
            metrics.values.copy_to_host_async()
            for trainer, (leaf_start, leaf_stop) in zip(trainers, itertools.pairwise(leaf_offsets)):
                trainer.state_leaves, trainer.batch_count = (
                    state_leaves[leaf_start:leaf_stop],
                    call.start_step + call.step_count,
                )
            yield call, metrics

    def _is_checkpoint_due(self, call: StepRange) -> bool:
        is_sync_point = (
            call.start_step // _SYNC_INTERVAL_STEPS != (call.start_step + call.step_count) // _SYNC_INTERVAL_STEPS
        )
        if jax.process_count() > 1 and not is_sync_point:
            return False
        is_due = self._signals.is_pending or time.monotonic() - self._last_save_time > self._checkpoint_interval
        return parallel.reduce_flag_across_processes(is_due)

    def _save_checkpoints(self, trainers: Sequence[Trainer]) -> None:
        """Starts a checkpoint of each trainer. If a signal is pending, waits for the writes and handles the signal."""
        for trainer in trainers:
            trainer.save_checkpoint()
        self._last_save_time = time.monotonic()
        if parallel.reduce_flag_across_processes(self._signals.is_pending):
            for trainer in trainers:
                trainer.wait_until_saved()
            self._signals.forward_to_handlers()
            if parallel.reduce_flag_across_processes(self._signals.should_stop):
                first_trainer = trainers[0]
                raise Interrupted(
                    f"Stopped {first_trainer.job.name} at step {first_trainer.batch_count} "
                    f"of {first_trainer.total_batch_count}."
                )

    def advance_trainers(self, trainers: Sequence[Trainer], stop: int) -> None:
        """Trains from the trainers' common batch count until `stop`, or until one of them fails."""
        progress_label = trainers[0].job.name + (f" ({len(trainers)} runs)" if len(trainers) > 1 else "")
        is_primary = parallel.is_primary_process()
        pending_calls: list[tuple[StepRange, CallMetrics]] = []

        def read_oldest_metrics() -> None:
            call, metrics = pending_calls.pop(0)
            for trainer, metric_names, metric_values in zip(trainers, metrics.names, metrics.fetch_values()):
                trainer.record_metrics(call.start_step, metric_names, metric_values)
            losses = [
                record["loss"] for trainer in trainers for record in trainer.metrics.records[-1:] if "loss" in record
            ]
            progress.update(call.step_count, "loss " + " ".join(f"{loss:.4g}" for loss in losses) if losses else "")

        with Progress(
            progress_label, stop, "steps", initial_count=trainers[0].batch_count, is_enabled=is_primary
        ) as progress:
            for call, metrics in self._run_calls(trainers, stop):
                pending_calls.append((call, metrics))
                # Metrics are read one call late, so that the devices never wait for the host.
                if len(pending_calls) > 1:
                    read_oldest_metrics()
                should_save = self._is_checkpoint_due(call)
                if should_save or any(trainer.batch_count in trainer.evaluation_boundaries for trainer in trainers):
                    read_oldest_metrics()
                if should_save:
                    self._save_checkpoints(trainers)
                if any(trainer.error for trainer in trainers):
                    break
            if pending_calls:
                read_oldest_metrics()


def fit_jointly(
    jobs: Sequence[TrainingJob],
    batches: Any,
    store_result: Callable[[TrainingJob, dict[str, Any]], None],
    *,
    seed: int = 0,
    steps_per_call: int = 0,
) -> dict[TrainingJob, UserError]:
    """Trains several jobs on the same batches and keys in one program, so that a batch's transform runs once.

    The jobs may differ in length and in the checkpoint that they resume from: the lowest batch counts run first.

    Args:
        jobs: The jobs to train.
        batches: See `fit`.
        store_result: Called as soon as a job succeeds, with the job and the result that `fit` would return.
        seed: With the step number, determines each step's key.
        steps_per_call: Batches per compiled call, or 0 for the device's default.

    Returns:
        The error of each job that failed on a non-finite value or a checkpoint write.
    """
    validate_steps_per_call(steps_per_call)
    signals = DeferredSignals()
    errors: dict[TrainingJob, UserError] = {}
    loop = _Loop(batches, seed, steps_per_call, signals)
    with memory.translate_memory_errors(jobs, loop.pipeline.batch_shapes):
        trainers = [Trainer(job, seed) for job in jobs]
        with signals, contextlib.ExitStack() as exit_stack:
            # After an error, wait for pending checkpoint writes, unless they could block on a failed process.
            for trainer in trainers if jax.process_count() == 1 else ():
                exit_stack.callback(trainer.wait_until_saved)
            while trainers:
                if all(trainer.is_active for trainer in trainers):
                    start_batch_count = min(trainer.batch_count for trainer in trainers)
                    stop_batch_count = min(
                        trainer.total_batch_count if trainer.batch_count == start_batch_count else trainer.batch_count
                        for trainer in trainers
                    )
                    loop.advance_trainers(
                        [trainer for trainer in trainers if trainer.batch_count == start_batch_count], stop_batch_count
                    )
                for trainer in [trainer for trainer in trainers if not trainer.is_active]:
                    trainers.remove(trainer)
                    try:
                        task_result = trainer.finish_job()
                    except UserError as error:
                        errors[trainer.job] = error
                    else:
                        store_result(trainer.job, task_result)
    return errors


def fit(
    task: Task,
    frozen: Any = None,
    batches: Any = None,
    *,
    steps: int,
    seed: int = 0,
    steps_per_call: int = 0,
    evaluate: EvaluationFn | None = None,
    log: Callable[[LogRecord], None] | None = None,
    folder: Path | None = None,
    name: str = "training",
) -> dict[str, Any]:
    """Trains a task on all devices.

    Args:
        task: The training method.
        frozen: A pytree of constants, copied to the devices once and passed to every step. It is not checkpointed.
        batches: `Batches`, a pytree of them, `TransformedBatches`, or None if the step generates its input.
        steps: The number of optimizer updates.
        seed: With the step number, determines each step's key.
        steps_per_call: Batches per compiled call. 0 chooses 1 on a CPU, and up to 50 on an accelerator.
        evaluate: Maps the current result to metrics for the log. It is called five times.
        log: Called with each record of mean metrics, including those from before a resumption.
        folder: The checkpoint directory. A checkpoint is written every `KD_JAX_CHECKPOINT_SECONDS` (default 60) and
            on SIGTERM or SIGINT, and training resumes from the latest.
        name: The job's name in progress output and error messages.

    Returns:
        `task.result` of the final state as NumPy arrays, with averaged weights if the plan has an `ema_decay`.

    Raises:
        UserError: If a metric or weight is not finite, or the step does not fit in memory.
        Interrupted: After the checkpoint that follows a termination signal.
    """
    job = TrainingJob(task, frozen, steps, evaluate, log, folder, name)
    results: dict[TrainingJob, dict[str, Any]] = {}
    if errors := fit_jointly([job], batches, results.__setitem__, seed=seed, steps_per_call=steps_per_call):
        raise errors[job]
    return results[job]
