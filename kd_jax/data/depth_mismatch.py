"""Detecting images whose stored values do not fit the intensity range that they are read with."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kd_jax.data.image_files import EncodedImage, get_image_name, read_high_depth_samples
from kd_jax.data.images import read_images_in_parallel, sample_evenly_spaced_indices
from kd_jax.data.intensity import IntensityRange, compute_inlier_range, find_nominal_range, sample_intensities
from kd_jax.data.source import Source
from kd_jax.errors import UserError

logger = logging.getLogger(__name__)

_SOURCE_SAMPLE_COUNT = 100
# Both limits are fractions of the expected intensity range. 12-bit values reach 1/16 of the 16-bit range.
_MAX_EXCESS_FRACTION, _MIN_PEAK_FRACTION = 0.5, 1 / 15


class _Measurement(NamedTuple):
    """An image's value range without outliers (None if it is 8-bit), and the range that the decoder assumes."""

    name: str
    value_range: IntensityRange | None
    expected_range: IntensityRange

    @property
    def is_mismatch(self) -> bool:
        """Whether the values exceed `expected_range` by half of its width, or decode to nearly 0."""
        expected_minimum, expected_maximum = self.expected_range
        if self.value_range is None:  # An 8-bit copy of z-scores or of offset values has an unknown scale.
            return expected_minimum != 0
        relative_minimum, relative_maximum = (
            (bound - expected_minimum) / (expected_maximum - expected_minimum) for bound in self.value_range
        )
        return max(-relative_minimum, relative_maximum - 1) > _MAX_EXCESS_FRACTION or (
            relative_minimum < relative_maximum < _MIN_PEAK_FRACTION
        )


def _measure_image(image: EncodedImage, intensity_range: IntensityRange | None) -> _Measurement:
    image_name = get_image_name(image)
    if (samples := read_high_depth_samples(image)) is None:
        return _Measurement(image_name, None, intensity_range or (0, 255))
    value_range = compute_inlier_range(sample_intensities(samples))
    if intensity_range is None:  # Apply the default ranges of `read_image`.
        is_array = isinstance(image, np.ndarray)
        if samples.dtype.kind in "iu":
            intensity_range = 0, 255 if is_array else 65535
        else:
            is_unit_range = find_nominal_range(*value_range, maxima=[1]) if is_array else samples.max() <= 1
            intensity_range = 0, 1 if is_unit_range else 255
    return _Measurement(image_name, value_range, intensity_range)


def _fits_lower_depth(measurement: _Measurement) -> bool:
    """Returns whether the values fit a much smaller nominal range, which is also true of a dim image."""
    nominal_range = find_nominal_range(*measurement.value_range) if measurement.value_range else None
    minimum, maximum = measurement.expected_range
    return nominal_range is not None and nominal_range[1] < (maximum - minimum) / 3


def describe_depth_mismatch(
    get_image: Callable[[int], EncodedImage], indices: Sequence[int], intensity_range: IntensityRange | None
) -> str:
    """Checks whether images have the bit depth that `intensity_range` assumes.

    An image fails if it exceeds the range by half of its width, or stays within the lowest fifteenth of it. The
    images that are not 8-bit also fail together if they all fit a lower bit depth.

    Args:
        get_image: Returns the image at an index. Unreadable images are skipped.
        indices: The images to check.
        intensity_range: The intensity range with which the images are decoded.

    Returns:
        A sentence that counts the failing images and describes the first, or "" if there is none.
    """

    def measure_readable_image(index: int) -> _Measurement | None:
        with contextlib.suppress(UserError):
            return _measure_image(get_image(index), intensity_range)
        return None

    measurements = list(filter(None, read_images_in_parallel(measure_readable_image, indices)))
    mismatches = [measurement for measurement in measurements if measurement.is_mismatch]
    nonconstant_measurements = [
        measurement
        for measurement in measurements
        if measurement.value_range and measurement.value_range[0] < measurement.value_range[1]
    ]
    if len(nonconstant_measurements) > len(mismatches) and all(map(_fits_lower_depth, nonconstant_measurements)):
        mismatches = nonconstant_measurements
    if not mismatches:
        return ""
    image_name, value_range, (expected_minimum, expected_maximum) = mismatches[0]
    description = "has values from {:g} to {:g}".format(*value_range) if value_range else "is 8-bit"
    return (
        f"{len(mismatches):,} of {len(measurements):,} checked images may have another bit depth than expected: "
        f"{image_name} {description}, and the expected range is {expected_minimum:g} to {expected_maximum:g}."
    )


def describe_source_depth_mismatch(source: Source, intensity_range: IntensityRange | None) -> str:
    """Returns `describe_depth_mismatch` of up to 100 evenly spaced images of a source."""
    indices = sample_evenly_spaced_indices(len(source), _SOURCE_SAMPLE_COUNT)
    return describe_depth_mismatch(source.get_encoded_image, indices, intensity_range)


def log_depth_mismatch(description: str) -> None:
    """Logs a result of `describe_depth_mismatch` as a warning, unless it is empty."""
    if description:
        logger.warning(
            "WARNING: %s If their bit depth differs, their predictions are invalid: rescale them to that range.",
            description,
        )
