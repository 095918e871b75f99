"""Training batches as a function of the seed and the step, so that resuming needs no iterator state."""

import dataclasses
import functools
from typing import Any, Protocol

import jax
import numpy as np

from kd_jax.errors import UserError
from kd_jax.parallel import validate_device_divisibility

MAX_BATCH_SIZE = 65_536


def check_batch_size(batch_size: int) -> None:
    """Raises `UserError` unless `batch_size` is in [1, MAX_BATCH_SIZE] and divisible by the device count."""
    if not 0 < batch_size <= MAX_BATCH_SIZE:
        raise UserError(f"batch_size must be in [1, {MAX_BATCH_SIZE}], got {batch_size}.")
    validate_device_divisibility(batch_size, "batch_size")


class BatchSource(Protocol):
    """Arrays, and the indices into their first axis that form each step's batch."""

    @property
    def columns(self) -> Any:
        """A pytree of arrays or `LazyArray`s of equal length."""

    def get_indices(self, start_step: int, step_count: int) -> np.ndarray:
        """Returns [step_count, batch size, ...] int32 indices for the steps from `start_step`, counted from 0."""


@functools.lru_cache(8)
def _get_permutation(example_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(example_count)


@dataclasses.dataclass(frozen=True, eq=False)
class Batches:
    """Full batches from a sequence of shuffled epochs. A batch may span two epochs.

    Attributes:
        columns: A pytree of arrays or `LazyArray`s of equal length.
        size: Examples per batch, over all devices.
        seed: Determines each epoch's permutation.
    """

    columns: Any
    size: int
    seed: int = 0

    def __post_init__(self) -> None:
        check_batch_size(self.size)

    def get_indices(self, start_step: int, step_count: int) -> np.ndarray:
        """Returns the [step_count, size] int32 example indices of the steps from `start_step`, counted from 0."""
        example_count = len(jax.tree.leaves(self.columns)[0])
        first_epoch, offset = divmod(start_step * self.size, example_count)
        stop = offset + step_count * self.size
        epoch_permutations = [
            _get_permutation(example_count, self.seed, first_epoch + epoch_index)[
                max(offset - epoch_index * example_count, 0) : stop - epoch_index * example_count
            ]
            for epoch_index in range(-(-stop // example_count))
        ]
        return np.concatenate(epoch_permutations, dtype=np.int32).reshape(step_count, self.size)
