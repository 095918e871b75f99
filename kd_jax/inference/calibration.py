"""The images on which an export is quantized and checked."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kd_jax import data
from kd_jax.errors import UserError
from kd_jax.files import replace_path_atomically
from kd_jax.inference.inputs import ImageInput, ImageSources, list_image_inputs, read_in_chunks
from kd_jax.zoo.serialization import translate_load_errors

CALIBRATION_FILENAME = "calibration_images.npy"
_MIN_IMAGE_COUNT, _MAX_IMAGE_COUNT = 16, 256
_MAX_STORED_BYTES = 2**25


def _sample_indices(population_size: int, max_count: int) -> np.ndarray:
    """Returns a fixed random sample in random order, since images are often sorted by class."""
    return np.random.default_rng(0).permutation(population_size)[:max_count]


def write_calibration_images(run_directory: Path, image_sets: Sequence[data.ArrayOrLazy]) -> None:
    """Replaces a run's calibration images. They are stored outside the model directory, so it contains no images.

    Args:
        run_directory: The output directory.
        image_sets: [N, H, W, C] uint8 images of one shape, in order of preference. Up to 256 of them are stored, within
            32 MiB. If there are none, any earlier file is deleted.
    """
    sampled_images: list[np.ndarray] = []
    for images in (images for images in image_sets if len(images)):
        max_count = int(np.clip(_MAX_STORED_BYTES // np.prod(images.shape[1:]), _MIN_IMAGE_COUNT, _MAX_IMAGE_COUNT))
        if remaining_count := max_count - len(sampled_images):
            sampled_images.extend(images[np.sort(_sample_indices(len(images), remaining_count))])
    (run_directory / CALIBRATION_FILENAME).unlink(missing_ok=True)
    if sampled_images:
        with replace_path_atomically(run_directory / CALIBRATION_FILENAME) as path, path.open("wb") as file:
            np.save(file, np.stack(sampled_images))


def _list_stored_images(model_directory: Path) -> list[ImageInput]:
    model_directory = model_directory.resolve()
    path = model_directory.parent / CALIBRATION_FILENAME
    if model_directory.name != "model" or not path.is_file():
        raise UserError(
            f"--quantize requires sample images, and the run directory of {model_directory} has no "
            f"{CALIBRATION_FILENAME}. Set --calibration to a directory of representative input images."
        )
    with translate_load_errors(path, f"Cannot read {path}"):
        return list_image_inputs(np.load(path))


def load_calibration_images(model_directory: Path, sources: ImageSources | None, geometry: data.Geometry) -> np.ndarray:
    """Returns 16 to 256 images in random order, as [N, *geometry.shape] uint8.

    Args:
        model_directory: The directory that contains model.json.
        sources: Image files, directories or arrays; or None for the images that the model's run stored.
        geometry: The model's input geometry.
    """
    inputs = _list_stored_images(model_directory) if sources is None else list_image_inputs(sources)
    if len(inputs) < _MIN_IMAGE_COUNT:
        raise UserError(f"--calibration must provide at least {_MIN_IMAGE_COUNT} images, got {len(inputs)}.")
    inputs = [inputs[index] for index in _sample_indices(len(inputs), _MAX_IMAGE_COUNT)]
    return np.concatenate([images for _, images in read_in_chunks(inputs, geometry)])
