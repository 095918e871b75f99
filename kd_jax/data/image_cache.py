"""The disk cache of decoded images, keyed by the content hash of their source."""

import contextlib
import dataclasses
import functools
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import numpy as np

from kd_jax.data.depth_mismatch import describe_source_depth_mismatch, log_depth_mismatch
from kd_jax.data.images import DECODER_VERSION, DEFAULT_IMAGE_SIZE, Geometry, read_image, read_images_in_parallel
from kd_jax.data.intensity import IntensityRange
from kd_jax.data.lazy_array import ArrayOrLazy, LazyArray, take_rows
from kd_jax.data.source import Source
from kd_jax.errors import UserError, summarize_error
from kd_jax.files import ensure_cache_entry, get_cache_directory, read_json, write_json
from kd_jax.fingerprint import compute_fingerprint
from kd_jax.progress import Progress

# Part of the cache key. Increment it whenever the files of a cache entry change their format.
_STORAGE_VERSION = 2
_BLOCK_BYTES = 2**15
_SHARD_BYTES = 2**25
_BLOCKS_PER_READ = 64
_MAX_SUBSET_FRACTION = 0.5
_MANIFEST_FILENAME = "manifest.json"


@contextlib.contextmanager
def translate_cache_errors(description: str) -> Iterator[None]:
    """Converts a storage failure, such as a full disk, to a `UserError` that names `description` and the error."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # ArrayRecord reports a failed write as a RuntimeError.
        raise UserError(
            f"Cannot cache {description}: {summarize_error(error)}. "
            "If the cache disk is full or read-only, free space or set KD_JAX_CACHE to another directory."
        ) from error


@functools.lru_cache(8)
def _check_source_depth(source: Source, intensity_range: IntensityRange | None) -> None:
    """Logs a depth mismatch once per source object and range. The result is cached, so a later run opens no image."""

    def write_description(path: Path) -> None:
        write_json(path, describe_source_depth_mismatch(source, intensity_range))

    cache_key = compute_fingerprint(source.content_hash, intensity_range, DECODER_VERSION)
    with translate_cache_errors(f"the bit depth of {source.name}"):
        log_depth_mismatch(
            read_json(ensure_cache_entry(get_cache_directory("depths") / f"{cache_key}.json", write_description))
        )


def cache_decoded_images(source: Source, geometry: Geometry, indices: np.ndarray | None = None) -> LazyArray:
    """Decodes the images of a source, unless the cache already holds the result.

    In both cases, it logs a warning if sampled images do not fit `geometry.intensity_range`.

    Args:
        source: The images.
        geometry: The geometry to pass to `read_image`.
        indices: The N images to decode, as a separate cache entry. By default, all images.

    Returns:
        [N, H, W, C] uint8 images, which are read from disk on indexing.

    Raises:
        UserError: If images are unreadable, or the cache cannot be written.
    """

    def decode_image(index: int) -> np.ndarray:
        return read_image(source.get_encoded_image(index if indices is None else int(indices[index])), geometry)

    _check_source_depth(source, geometry.intensity_range)
    content_hash = compute_fingerprint(source.content_hash, dataclasses.astuple(geometry), DECODER_VERSION)
    if indices is None:
        return cache_decoded_arrays(source.name, content_hash, len(source), geometry.shape, decode_image)
    subset_hash = compute_fingerprint(content_hash, indices)
    return cache_decoded_arrays(source.name, subset_hash, len(indices), geometry.shape, decode_image)


def read_decoded_rows(source: Source, geometry: Geometry, indices: np.ndarray, selected_count: int) -> ArrayOrLazy:
    """Returns the decoded [N, H, W, C] images at `indices`, through the cache.

    All selections from a source share one cache entry, except small selections of large images, which would be much
    faster to decode than the whole source.

    Args:
        source: The images.
        geometry: The geometry to pass to `read_image`.
        indices: [N] indices into `source`.
        selected_count: The number of the source's images that the run reads at this geometry, in all splits.
    """
    is_large = geometry.height * geometry.width > DEFAULT_IMAGE_SIZE**2
    if not (is_large and selected_count <= _MAX_SUBSET_FRACTION * len(source)):
        return take_rows(cache_decoded_images(source, geometry), indices)
    if not len(indices):
        return np.zeros((0, *geometry.shape), np.uint8)
    return take_rows(cache_decoded_images(source, geometry, indices), np.arange(len(indices)))


def cache_decoded_arrays(
    source_name: str,
    content_hash: str,
    array_count: int,
    shape: tuple[int, ...],
    decode_array: Callable[[int], np.ndarray],
) -> LazyArray:
    """Stores `decode_array(index)` for every index, unless the cache already holds the result.

    Args:
        source_name: The name of the data in progress reports and in errors.
        content_hash: The cache key. It must change whenever the results of `decode_array` do.
        array_count: The number of arrays.
        shape: The shape of each array.
        decode_array: Returns the uint8 array at an index. It is called from several threads.

    Returns:
        The [array_count, *shape] uint8 array, which is read from disk on indexing.
    """
    from kd_jax.data import builder  # TFDS is slow to import, and `predict` does not need it.

    array_bytes = math.prod(shape)
    block_size = max(1, _BLOCK_BYTES // array_bytes)
    blocks_per_shard = max(1, _SHARD_BYTES // (block_size * array_bytes))
    shard_size = block_size * blocks_per_shard
    cache_key = compute_fingerprint(content_hash, shape, block_size, shard_size, _STORAGE_VERSION)

    def iterate_blocks(shard_start: int, progress: Progress) -> Iterator[np.ndarray]:
        shard_stop, read_size = min(shard_start + shard_size, array_count), block_size * _BLOCKS_PER_READ
        for start in range(shard_start, shard_stop, read_size):
            try:
                arrays = np.stack(
                    read_images_in_parallel(decode_array, range(start, min(start + read_size, shard_stop)))
                )
            except UserError:
                # `read_images_in_parallel` raises one error for all unreadable images.
                read_images_in_parallel(decode_array, range(start, array_count))
                raise
            progress.update(len(arrays))
            yield from (arrays[offset : offset + block_size] for offset in range(0, len(arrays), block_size))

    def write_entry(directory: Path) -> None:
        with Progress(f"Decoding {source_name}", array_count, "images") as progress:
            shards = [functools.partial(iterate_blocks, start, progress) for start in range(0, array_count, shard_size)]
            builder.write_shards(directory, shards)

    with translate_cache_errors(f"the decoded pixels of {source_name} ({array_count * array_bytes / 1e6:,.1f} MB)"):
        shards = builder.open_shards(_ensure_complete_entry(get_cache_directory("data") / cache_key, write_entry))

    def read_rows(indices: np.ndarray) -> np.ndarray:
        arrays = np.empty((len(indices), *shape), np.uint8)
        sorted_positions = np.argsort(indices, kind="stable")
        block_indices, group_starts = np.unique(indices[sorted_positions] // block_size, return_index=True)
        for block_index, positions in zip(block_indices.tolist(), np.split(sorted_positions, group_starts[1:])):
            shard_index, record_index = divmod(block_index, blocks_per_shard)
            block = np.frombuffer(shards[shard_index][record_index]["pixels"], np.uint8).reshape(-1, *shape)
            arrays[positions] = block[indices[positions] % block_size]
        return arrays

    return LazyArray(read_rows, np.arange(array_count), shape, np.dtype(np.uint8), cache_key)


def _ensure_complete_entry(target_directory: Path, write_entry: Callable[[Path], None]) -> Path:
    """Like `ensure_cache_entry`, but also rebuilds a directory whose files were deleted or truncated."""

    def write_entry_with_manifest(directory: Path) -> None:
        write_entry(directory)
        files = [path for path in directory.rglob("*") if path.is_file()]
        file_sizes = {path.relative_to(directory).as_posix(): path.stat().st_size for path in files}
        write_json(directory / _MANIFEST_FILENAME, file_sizes)

    entry_directory = ensure_cache_entry(target_directory, write_entry_with_manifest)
    if _is_complete(entry_directory):
        return entry_directory
    with filelock.FileLock(entry_directory.with_suffix(".lock")):
        if entry_directory.exists() and not _is_complete(
            entry_directory
        ):  # Another process may have removed or rebuilt `entry_directory` before the lock was acquired.
            shutil.rmtree(entry_directory)
    return ensure_cache_entry(target_directory, write_entry_with_manifest)


def _is_complete(directory: Path) -> bool:
    try:
        file_sizes = read_json(directory / _MANIFEST_FILENAME)
        return all(
            (directory / relative_path).stat().st_size == expected_size
            for relative_path, expected_size in file_sizes.items()
        )
    except FileNotFoundError, ValueError:
        return False
