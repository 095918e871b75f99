"""Reporting a training step that does not fit in memory, in terms of the settings that determine its size."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from kd_jax import parallel
from kd_jax.errors import UserError, is_out_of_memory_error, summarize_error
from kd_jax.training.trainer import TrainingJob
from kd_jax.zoo import Preprocessing


def validate_program_memory(program: Callable) -> None:
    """Raises `MemoryError` if a CPU program requires more memory than is available.

    An accelerator's allocator raises an error itself, but Linux overcommits host memory and then kills the process.
    """
    if (
        jax.default_backend() == "cpu"
        and isinstance(program, jax.stages.Compiled)
        and (analysis := program.memory_analysis())
    ):
        required_bytes = (analysis.temp_size_in_bytes + analysis.argument_size_in_bytes) * jax.local_device_count()
        if required_bytes > (available_bytes := parallel.get_available_device_memory()):
            raise MemoryError(
                f"a step requires {required_bytes / 1e9:.1f} GB, but {available_bytes / 1e9:.1f} GB are available"
            )


def _describe_step_size(job: TrainingJob, batch_shapes: Sequence[Any]) -> str:
    plan = getattr(job.task, "plan", None)
    batch_size = plan.batch_size if plan else next((shape.shape[0] for shape in batch_shapes), None)
    nodes = jax.tree.leaves(job.constants, is_leaf=lambda node: isinstance(node, Preprocessing))
    image_shapes = [node.input_shape for node in nodes if isinstance(node, Preprocessing)]
    size_descriptions = [f"batch size {batch_size}"] if batch_size else []
    size_descriptions += [f"image size {height}x{width}" for height, width, _ in sorted(image_shapes)[-1:]]
    return f" at {' and '.join(size_descriptions)}" if size_descriptions else ""


@contextlib.contextmanager
def translate_memory_errors(jobs: Sequence[TrainingJob], batch_shapes: Sequence[Any]) -> Iterator[None]:
    """Converts a host or device out-of-memory error into a `UserError` that names the batch size and the image size.

    Args:
        jobs: The jobs in training. The first one's plan and models supply the sizes.
        batch_shapes: The shapes of one step's batch, for a task without a plan.
    """
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not is_out_of_memory_error(error):
            raise
        raise UserError(
            f"Out of memory in {jobs[0].name}{_describe_step_size(jobs[0], batch_shapes)}: {summarize_error(error)}. "
            "Reduce train.batch_size (train.accumulation_steps keeps the effective batch) or data.size, or set remat."
        ) from error
