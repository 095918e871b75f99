"""Listing and decoding the images that `predict` is given."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kd_jax import data
from kd_jax.data.depth_mismatch import describe_depth_mismatch, log_depth_mismatch
from kd_jax.errors import UserError, format_name_list

type ImageSources = str | Path | np.ndarray | Iterable[str | Path | np.ndarray]

_CHUNK_BYTES, _MAX_CHUNK_SIZE = 2**25, 4096
_MAX_CHANNELS = 4


class ImageInput(NamedTuple):
    """An image file or array, and its name in the output."""

    name: str
    image: Path | np.ndarray


def _split_array(array: np.ndarray) -> list[np.ndarray]:
    """Returns the [H, W] or [H, W, C] images in one image or one batch."""
    has_channel_axis = array.ndim > 2 and array.shape[-1] <= _MAX_CHANNELS
    if array.ndim not in (2, 3, 4) or (array.ndim == 4 and not has_channel_axis):
        raise UserError(
            "An image array must have shape [H, W], [H, W, C], [N, H, W] or [N, H, W, C] "
            f"with C <= {_MAX_CHANNELS}, got {array.shape}."
        )
    if array.ndim == 3 and not has_channel_axis and len(array) == 3:
        raise UserError(
            f"An array of shape {array.shape} may be one channels-first image or three greyscale images. "
            "Pass [H, W, 3] or [3, H, W, 1]."
        )
    return [array] if array.ndim - has_channel_axis == 2 else list(array)


def _list_image_files(path: str) -> list[str]:
    if not os.path.exists(path):
        raise UserError(f"The path {path} does not exist.")
    files = data.find_images(path) if os.path.isdir(path) else [path]
    if not files:
        raise UserError(f"The directory {path} contains no image.")
    return files


def list_image_inputs(sources: ImageSources) -> list[ImageInput]:
    """Expands directories to the image files below them, and batches to their images."""
    inputs: list[ImageInput] = []
    for source in [sources] if isinstance(sources, str | os.PathLike) or _is_pixel_array(sources) else sources:
        if isinstance(source, str | os.PathLike):
            inputs += [ImageInput(file, Path(file)) for file in _list_image_files(os.path.expanduser(source))]
        elif _is_pixel_array(source):
            images = enumerate(_split_array(np.asarray(source)), len(inputs))
            inputs += [ImageInput(f"array_{index}", image) for index, image in images]
        else:
            raise UserError(f"paths must contain paths or numeric arrays, got {type(source).__name__}.")
    return inputs


def _is_pixel_array(value: object) -> bool:
    """Excludes an array of path strings, which is a list of inputs."""
    return hasattr(value, "__array__") and np.asarray(value).dtype.kind in "buif"


def read_in_chunks(
    inputs: Sequence[ImageInput], geometry: data.Geometry
) -> Iterator[tuple[list[ImageInput], np.ndarray]]:
    """Yields the readable inputs and their [B, H, W, C] uint8 images, in chunks of bounded memory.

    A warning is logged for each chunk whose images do not fit `geometry.intensity_range`.

    Raises:
        UserError: After the last chunk, with the names of the unreadable inputs.
    """
    error_messages = []

    def read_input(index: int) -> np.ndarray | None:
        image_name, image = inputs[index]
        try:
            return data.read_image(image, geometry)
        except UserError as error:  # The message includes a file's path, but not an array's name.
            error_messages.append(str(error) if isinstance(image, Path) else f"{image_name}: {error}")
            return None

    chunk_size = 2 ** int(np.log2(np.clip(_CHUNK_BYTES / np.prod(geometry.shape), 1, _MAX_CHUNK_SIZE)))
    for start in range(0, len(inputs), chunk_size):
        indices = range(start, min(start + chunk_size, len(inputs)))
        log_depth_mismatch(
            describe_depth_mismatch(lambda index: inputs[index].image, indices, geometry.intensity_range)
        )
        images = data.read_images_in_parallel(read_input, indices)
        if images_by_index := {index: image for index, image in zip(indices, images) if image is not None}:
            yield [inputs[index] for index in images_by_index], np.stack(list(images_by_index.values()))
    if error_messages:
        raise UserError(f"Cannot read {format_name_list(sorted(error_messages), 10)}.")
