"""Reading images as uint8 arrays of one geometry, and choosing that geometry."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, ImageOps

from kd_jax.data import intensity
from kd_jax.data.image_files import (
    EncodedImage,
    convert_to_opaque,
    get_oriented_size,
    is_high_depth,
    is_high_depth_array,
    open_image,
    read_high_depth_samples,
)
from kd_jax.errors import UserError, format_name_list, get_option

DECODER_VERSION = 2
"""Part of the cache key of decoded images. Increment it whenever `read_image` returns other pixels for any input."""

MAX_IMAGE_SIZE = 2048
DEFAULT_IMAGE_SIZE = 64
# Includes formats that cannot be decoded, so that such a file causes an error instead of being skipped.
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"}
    | {".ppm", ".pgm", ".pbm", ".heic", ".heif", ".hif", ".jxl", ".dng", ".cr2", ".nef", ".arw"}
)
_RESIZE_FUNCTIONS: dict[str, Callable[..., Image.Image]] = {
    "crop": ImageOps.fit,
    "pad": ImageOps.pad,
    "stretch": Image.Image.resize,
}
_MAX_WORKER_COUNT = 16
_HEADER_SAMPLE_COUNT = 400
_INTENSITY_SAMPLE_COUNT = 100


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The specification for converting images to uint8 arrays of one shape.

    Attributes:
        height: The output height in pixels.
        width: The output width in pixels.
        channels: 1 for greyscale or 3 for RGB.
        resize: The method for fitting another aspect ratio: "crop", "pad" or "stretch".
        intensity_range: The stored values that become 0 and 255 in images that are not 8-bit, or None for a
            dataset of 8-bit images. Any pair of numbers is converted to a tuple of floats.
    """

    height: int
    width: int
    channels: int = 3
    resize: str = "crop"
    intensity_range: intensity.IntensityRange | None = None

    def __post_init__(self) -> None:
        get_option("resize rule", self.resize, _RESIZE_FUNCTIONS)
        for field_name in ("height", "width"):
            if not 0 < (field_value := getattr(self, field_name)) <= MAX_IMAGE_SIZE:
                raise UserError(f"The image {field_name} must be from 1 to {MAX_IMAGE_SIZE}, got {field_value}.")
        if self.channels not in (1, 3):
            raise UserError(f"channels must be 1 or 3, got {self.channels}.")
        if self.intensity_range is not None:
            object.__setattr__(self, "intensity_range", _validate_intensity_range(self.intensity_range))

    @property
    def shape(self) -> tuple[int, int, int]:
        """(height, width, channels)."""
        return self.height, self.width, self.channels


def _validate_intensity_range(intensity_range: Sequence[float]) -> intensity.IntensityRange:
    message = f"intensity_range must be two finite numbers in increasing order, got {intensity_range!r}."
    try:
        minimum, maximum = map(float, intensity_range)
    except (TypeError, ValueError) as error:
        raise UserError(message) from error
    if not -math.inf < minimum < maximum < math.inf:
        raise UserError(message)
    return minimum, maximum


def read_image(encoded_image: EncodedImage, geometry: Geometry) -> np.ndarray:
    """Decodes an image, applies its EXIF orientation, composites it over white, and resizes it.

    An 8-bit image is already scaled for display, so `geometry.intensity_range` never changes it. Other images are
    scaled by that range. If it is None, an integer file is read as 16-bit, a float file as 0 to 1 if its maximum
    is at most 1 and otherwise as 0 to 255, and an array by the nominal range of its values.
    `depth_mismatch` finds the images for which these rules are wrong.

    Args:
        encoded_image: A path, a binary stream, or an [H, W] or [H, W, C] array of any numeric dtype.
        geometry: The output shape, resize rule and intensity range.

    Returns:
        A uint8 array of shape `geometry.shape`.

    Raises:
        UserError: If the image cannot be decoded.
    """
    output_size, intensity_range = (geometry.width, geometry.height), geometry.intensity_range
    if intensity_range is not None and (samples := read_high_depth_samples(encoded_image)) is not None:
        encoded_image = intensity.scale_intensities(samples, intensity_range)
    with open_image(encoded_image) as image:
        image.draft(None, (2 * max(output_size),) * 2)  # A JPEG decodes many times faster at a reduced scale.
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode[0] in "IF":
            image = _scale_image_by_mode(image)
        image = convert_to_opaque(image, "L" if geometry.channels == 1 else "RGB")
        if image.size != output_size:
            image = _RESIZE_FUNCTIONS[geometry.resize](image, output_size, Image.Resampling.BICUBIC)
        return np.asarray(image).reshape(geometry.shape)


def _scale_image_by_mode(image: Image.Image) -> Image.Image:
    """Converts an integer or float image to mode "L". Saved models without an intensity range depend on this rule."""
    if image.mode != "F":  # Pillow would clip 16-bit values to 255 instead of scaling them.
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    return (image.point(lambda pixel_value: 255 * pixel_value) if np.max(image.getextrema()) <= 1 else image).convert(
        "L"
    )


def read_images_in_parallel[T](read_fn: Callable[[int], T], indices: Sequence[int]) -> list[T]:
    """Calls `read_fn` for each index in a thread pool.

    Args:
        read_fn: Reads one image, and raises a `UserError` that names it on failure.
        indices: The arguments to `read_fn`.

    Returns:
        The results, in the order of `indices`.

    Raises:
        UserError: One error that lists the unreadable images.
    """
    error_messages: list[str] = []

    def read_shard(shard: Sequence[int]) -> list[T]:
        shard_outputs = []
        for index in shard:
            try:
                shard_outputs.append(read_fn(index))
            except UserError as error:
                error_messages.append(str(error))
        return shard_outputs

    worker_count = min(os.cpu_count() or 1, _MAX_WORKER_COUNT)
    shard_size = max(1, math.ceil(len(indices) / worker_count))
    shards = [indices[start : start + shard_size] for start in range(0, len(indices), shard_size)]
    with ThreadPoolExecutor(worker_count) as pool:
        outputs = [output for shard_outputs in pool.map(read_shard, shards) for output in shard_outputs]
    if error_messages:
        raise UserError(f"Cannot read {format_name_list(sorted(error_messages), 10)}. Repair or remove these images.")
    return outputs


def sample_evenly_spaced_indices(example_count: int, max_sample_count: int) -> list[int]:
    """Returns up to `max_sample_count` distinct, evenly spaced indices from 0 to `example_count - 1`."""
    return np.unique(np.linspace(0, example_count - 1, max_sample_count).astype(int)).tolist() if example_count else []


def choose_geometry(
    get_image: Callable[[int], EncodedImage],
    image_count: int,
    image_size: int = 0,
    resize: str = "",
    mean_size: int = 0,
) -> Geometry:
    """Chooses a geometry for a dataset from an evenly spaced sample of up to 400 images.

    Args:
        get_image: Returns the image at an index.
        image_count: The number of images.
        image_size: The height and width. If 0, images of up to 64x64 pixels keep their median size, and larger
            images keep their median aspect ratio at about 64x64 pixels.
        resize: The resize rule. If empty, it is "crop" when 90% of the images have nearly the chosen aspect
            ratio, and otherwise "stretch", which discards no content.
        mean_size: If not 0 and `image_size` is 0, images keep their median aspect ratio at about `mean_size`² pixels.

    Returns:
        The geometry. It has one channel if every sampled image is greyscale, and an `intensity_range` if any
        sampled image is not 8-bit.
    """

    def read_header(index: int) -> tuple[int, int, bool, bool]:
        encoded_image = get_image(index)
        if is_high_depth_array(encoded_image) and (samples := read_high_depth_samples(encoded_image)) is not None:
            return samples.shape[0], samples.shape[1], samples.shape[2:] in ((), (2,)), True
        with open_image(encoded_image) as image:
            needs_range = is_high_depth(image)  # Must precede `get_oriented_size`, which loads a PNG.
            return *get_oriented_size(image), Image.getmodebase(image.mode) == "L" and image.mode != "P", needs_range

    indices = np.array(sample_evenly_spaced_indices(image_count, _HEADER_SAMPLE_COUNT))
    heights, widths, is_greyscale, needs_range = np.array(read_images_in_parallel(read_header, indices.tolist())).T
    height, width = float(np.median(heights)), float(np.median(widths))
    if image_size:
        height = width = image_size
    elif mean_size or height * width > DEFAULT_IMAGE_SIZE**2:
        height_scale = np.clip(np.median(heights / widths), 0.25, 4) ** 0.5
        height, width = (
            (mean_size or DEFAULT_IMAGE_SIZE) * height_scale,
            (mean_size or DEFAULT_IMAGE_SIZE) / height_scale,
        )
    distortion = np.abs(np.log(heights / widths * width / height))
    return Geometry(
        max(1, round(height)),
        max(1, round(width)),
        channels=1 if is_greyscale.all() else 3,
        resize=resize or ("crop" if np.quantile(distortion, 0.9) < np.log(1.4) else "stretch"),
        intensity_range=_measure_intensity_range(get_image, indices[needs_range > 0]) if needs_range.any() else None,
    )


def _measure_intensity_range(get_image: Callable[[int], EncodedImage], indices: np.ndarray) -> intensity.IntensityRange:
    def read_intensities(index: int) -> np.ndarray:
        samples = read_high_depth_samples(get_image(index))
        assert samples is not None
        return intensity.sample_intensities(samples)

    indices = indices[sample_evenly_spaced_indices(len(indices), _INTENSITY_SAMPLE_COUNT)]
    return intensity.choose_intensity_range(np.concatenate(read_images_in_parallel(read_intensities, indices.tolist())))
