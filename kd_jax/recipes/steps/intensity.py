"""Setting the intensity range of loaded models and routers to that of their input data."""

import dataclasses
import logging
from collections.abc import Mapping

from kd_jax import data, zoo
from kd_jax.data.intensity import IntensityRange
from kd_jax.errors import UserError, format_name_list

logger = logging.getLogger(__name__)

# A domain that spans a smaller fraction of a shared range would keep fewer than 32 grey levels.
_MIN_SPAN_FRACTION = 1 / 8


def format_intensity_range(intensity_range: IntensityRange) -> str:
    """Returns text such as "0 to 4095"."""
    return "{:g} to {:g}".format(*intensity_range)


def measure_intensity_range(source: data.Source) -> IntensityRange | None:
    """Returns the stored values of `source` that become 0 and 255, or None if its images are 8-bit."""
    return data.choose_geometry(source.get_encoded_image, len(source)).intensity_range


def set_intensity_range(model: zoo.Model, intensity_range: IntensityRange | None) -> zoo.Model:
    """Returns `model` for images with `intensity_range`, and logs a warning if that replaces another range."""
    geometry = model.preprocessing.geometry
    if intensity_range and geometry.intensity_range not in (None, intensity_range):
        logger.warning(
            "WARNING: A loaded model has the intensity range %s. This run replaces it with the data's range, %s.",
            *map(format_intensity_range, (geometry.intensity_range, intensity_range)),
        )
    geometry = dataclasses.replace(geometry, intensity_range=intensity_range)
    return dataclasses.replace(model, preprocessing=dataclasses.replace(model.preprocessing, geometry=geometry))


def merge_intensity_ranges(ranges: Mapping[str, IntensityRange | None]) -> IntensityRange | None:
    """Returns the one range with which a router decodes every image, since decoding precedes routing.

    Args:
        ranges: Domain name -> its range, or None if it is 8-bit. No range changes an 8-bit image.

    Returns:
        The smallest range that covers all of them, or None if every domain is 8-bit.

    Raises:
        UserError: If a domain would keep fewer than 32 grey levels.
    """
    if not (
        defined_ranges := {
            domain_name: intensity_range for domain_name, intensity_range in ranges.items() if intensity_range
        }
    ):
        return None
    lower_bounds, upper_bounds = zip(*defined_ranges.values())
    if any(
        upper_bound - lower_bound < _MIN_SPAN_FRACTION * (max(upper_bounds) - min(lower_bounds))
        for lower_bound, upper_bound in defined_ranges.values()
    ):
        range_descriptions = (
            f"{domain_name} ({format_intensity_range(intensity_range)})"
            for domain_name, intensity_range in defined_ranges.items()
        )
        raise UserError(
            "A router has one intensity range, and the ranges of config.domains differ too much to be merged: "
            f"{format_name_list(range_descriptions)}. Convert their images to the same bit depth, or to 8 bits."
        )
    return min(lower_bounds), max(upper_bounds)
