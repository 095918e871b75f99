"""Transferring batches to the devices: gathered from device-resident arrays, or prefetched from the host."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kd_jax import parallel
from kd_jax.data import ArrayOrLazy
from kd_jax.data.batches import BatchSource

# The remaining accelerator memory is reserved for weights and activations.
_RESIDENT_MEMORY_FRACTION = 0.4
_TRANSFER_CHUNK_BYTES = 2**28
_MAX_READER_THREADS = 16
_MAX_PREFETCH_BYTES = 2**30


@dataclasses.dataclass(frozen=True, eq=False)
class TransformedBatches:
    """Batches with a transform that `fit` applies on the device before `Task.step`.

    Attributes:
        batches: `Batches`, or a pytree of them.
        transform: A pytree, such as a `flax.struct.dataclass`, that is called as `transform(batch, key)` with the
            step's key, and returns the task's batch.
        is_shareable: Whether the transform is expensive enough that the runs of a sweep which have equal batches,
            transform and seed should train in one program, which applies it once.
    """

    batches: Any
    transform: Any
    is_shareable: bool = False


class StepRange(NamedTuple):
    """The `step_count` consecutive steps of one compiled call, from `start_step`, which is counted from 0."""

    start_step: int
    step_count: int


def _count_bytes(arrays: Any) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def _is_in_memory(array: Any) -> bool:
    return isinstance(array, np.ndarray | Array) and not isinstance(array, np.memmap)


def _fits_on_device(arrays: Any) -> bool:
    """Returns whether every process can hold all of `arrays` on each of its devices."""
    if parallel.should_use_cpu_kernels():  # Device memory is host memory, where lazy arrays do not fit.
        has_capacity = all(map(_is_in_memory, jax.tree.leaves(arrays)))
    else:
        has_capacity = _count_bytes(arrays) <= _RESIDENT_MEMORY_FRACTION * parallel.get_available_device_memory()
    return not parallel.reduce_flag_across_processes(not has_capacity)


_write_chunk = parallel.jit(
    lambda array, chunk, start: jax.lax.dynamic_update_slice_in_dim(array, chunk, start, 0), donate_argnums=0
)


def _copy_to_devices(array: ArrayOrLazy) -> Array:
    """Replicates an array. A `LazyArray` is read in chunks, since it may not fit in host memory."""
    chunk_length = max(1, _TRANSFER_CHUNK_BYTES * len(array) // max(_count_bytes(array), 1))
    if _is_in_memory(array) or len(array) <= chunk_length:
        return parallel.replicate(array[:])
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    device_array = jnp.zeros(array.shape, dtype, device=parallel.get_replicated_sharding())
    for start in range(0, len(array), chunk_length):
        device_array = _write_chunk(
            device_array, parallel.replicate(array[start : start + chunk_length]), np.int32(start)
        )
    return device_array


@parallel.jit
def _gather_batches(arrays: list[list[Array]], indices: list[Array]) -> list[Array]:
    batches = [
        array.at[source_indices].get(mode="promise_in_bounds")
        for source_arrays, source_indices in zip(arrays, indices)
        for array in source_arrays
    ]
    return jax.lax.with_sharding_constraint(batches, parallel.get_batch_sharding(axis=1))


class InputPipeline:
    """Yields the batches of each compiled call as a list of [steps, batch size, ...] device arrays.

    Args:
        batches: A pytree of `BatchSource`s, or None.

    Attributes:
        structure: Unflattens one step's arrays into the task's batch.
        batch_shapes: The shape and dtype of each array of one step.
    """

    def __init__(self, batches: Any) -> None:
        self._sources: list[BatchSource] = jax.tree.leaves(batches)
        self._arrays = [jax.tree.leaves(source.columns) for source in self._sources]
        self.structure = jax.tree.structure(jax.tree.map(lambda source: source.columns, batches))
        index_shapes = [source.get_indices(0, 1).shape[1:] for source in self._sources]
        self.batch_shapes = [
            jax.ShapeDtypeStruct((*index_shape, *array.shape[1:]), jax.dtypes.canonicalize_dtype(array.dtype))
            for index_shape, arrays in zip(index_shapes, self._arrays)
            for array in arrays
        ]

    @property
    def batch_bytes(self) -> int:
        """The size of one step's batch, in bytes."""
        return _count_bytes(self.batch_shapes)

    @functools.cached_property
    def _resident_arrays(self) -> list[list[Array]] | None:
        return jax.tree.map(_copy_to_devices, self._arrays) if _fits_on_device(self._arrays) else None

    def _read_from_host(self, start_step: int, step_count: int) -> list[Array]:
        """Reads this process's shard of `step_count` batches, and starts its transfer."""
        shards = []
        for source, arrays in zip(self._sources, self._arrays):
            indices = np.split(source.get_indices(start_step, step_count), jax.process_count(), 1)[jax.process_index()]
            shards += [array[indices.ravel()].reshape(*indices.shape, *array.shape[1:]) for array in arrays]
        return jax.make_array_from_process_local_data(parallel.get_batch_sharding(axis=1), shards)

    def iterate_batches(self, calls: Sequence[StepRange]) -> Iterator[list[Array]]:
        """Yields the batches of each of `calls`."""
        if not self._sources:
            yield from ([] for _ in calls)
        elif (arrays := self._resident_arrays) is not None:
            for call in calls:
                yield _gather_batches(arrays, [source.get_indices(*call) for source in self._sources])
        else:
            import grain  # Slow to import, and unused for resident data.

            # On a CPU, more reader threads would compete with the training step for cores.
            core_count = 2 if parallel.should_use_cpu_kernels() else os.process_cpu_count() or 2
            call_bytes = max(call.step_count for call in calls) * self.batch_bytes
            prefetch_depth = max(2, min(2 * core_count, _MAX_PREFETCH_BYTES // call_bytes))
            read_options = grain.ReadOptions(
                min(core_count, prefetch_depth, _MAX_READER_THREADS), prefetch_buffer_size=prefetch_depth
            )
            dataset = grain.MapDataset.range(len(calls)).map(lambda index: self._read_from_host(*calls[index]))
            yield from dataset.to_iter_dataset(read_options)
