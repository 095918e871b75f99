"""Arrays that may be larger than memory, whose rows are read on indexing."""

import dataclasses
import math
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from kd_jax.fingerprint import compute_fingerprint


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArray:
    """A selection of the rows of a stored array. Indexing with an integer array or a slice reads them.

    Attributes:
        read: Maps [B] row indices of the stored array to a [B, *row_shape] array.
        indices: [N] indices of the selected rows in the stored array.
        row_shape: The shape of one row.
        dtype: The dtype of the rows.
        content_hash: Identifies the content of the stored array.
    """

    read: Callable[[np.ndarray], np.ndarray]
    indices: np.ndarray
    row_shape: tuple[int, ...]
    dtype: np.dtype
    content_hash: str

    @property
    def shape(self) -> tuple[int, ...]:
        """(N, *row_shape)."""
        return len(self.indices), *self.row_shape

    @property
    def digest(self) -> str:
        """A hash of the selected rows, which `compute_fingerprint` uses instead of reading them."""
        return compute_fingerprint(self.content_hash, self.indices)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, indices: np.ndarray | slice) -> np.ndarray:
        return self.read(self.indices[indices])


ArrayOrLazy = np.ndarray | LazyArray


def fits_in_memory(byte_count: int) -> bool:
    """Returns whether `byte_count` is within `KD_JAX_MEMORY_MB` (default 1024), above which arrays are streamed."""
    return byte_count <= float(os.environ.get("KD_JAX_MEMORY_MB", 1024)) * 2**20


def take_rows(array: ArrayOrLazy, indices: np.ndarray) -> ArrayOrLazy:
    """Selects rows of an array.

    Args:
        array: An [N, ...] array.
        indices: [B] row indices.

    Returns:
        The [B, ...] rows: a `LazyArray` if `array` is one and they do not fit in memory, and otherwise a NumPy array.
    """
    if isinstance(array, np.ndarray):
        return array[indices]
    if fits_in_memory(len(indices) * math.prod(array.row_shape) * array.dtype.itemsize):
        return array[indices]
    return dataclasses.replace(array, indices=array.indices[indices])


def open_npy(path: Path, content_hash: str) -> ArrayOrLazy:
    """Opens a .npy file.

    Args:
        path: A file that holds a C-ordered array.
        content_hash: Identifies the content of the file.

    Returns:
        A NumPy array if it fits in memory, and otherwise a `LazyArray`.
    """
    memory_map = np.load(path, mmap_mode="r")
    shape, dtype, offset, row_bytes = memory_map.shape, memory_map.dtype, memory_map.offset, memory_map[:1].nbytes

    def read_rows(indices: np.ndarray) -> np.ndarray:
        # Uses preadv, because the pages of a memory map would count towards the resident set size.
        rows = np.empty((len(indices), *shape[1:]), dtype)
        for position, index in enumerate(indices):
            os.preadv(descriptor, [rows[position : position + 1].data], offset + int(index) * row_bytes)
        return rows

    if fits_in_memory(memory_map.nbytes):
        return np.load(path)
    descriptor = os.open(path, os.O_RDONLY)  # Stays open, because the array may outlive a temporary directory.
    weakref.finalize(read_rows, os.close, descriptor)
    return LazyArray(read_rows, np.arange(shape[0]), shape[1:], dtype, content_hash)


def concatenate_rows(arrays: Sequence[ArrayOrLazy]) -> ArrayOrLazy:
    """Concatenates arrays along the first axis.

    Args:
        arrays: Arrays of the same row shape and dtype.

    Returns:
        A NumPy array if the result fits in memory, and otherwise a `LazyArray` that reads from `arrays`.
    """
    offsets, row_shape, dtype = np.cumsum([0, *map(len, arrays)]), arrays[0].shape[1:], arrays[0].dtype

    def read_rows(indices: np.ndarray) -> np.ndarray:
        rows = np.empty((len(indices), *row_shape), dtype)
        array_indices = np.searchsorted(offsets, indices, "right") - 1
        for array_index in np.unique(array_indices):
            is_selected = array_indices == array_index
            rows[is_selected] = arrays[array_index][indices[is_selected] - offsets[array_index]]
        return rows

    all_indices = np.arange(offsets[-1])
    return take_rows(
        LazyArray(read_rows, all_indices, row_shape, dtype, compute_fingerprint(list(arrays))), all_indices
    )
