"""Choosing the intensity range of images that are not 8-bit, and scaling them to uint8."""

from collections.abc import Sequence

import numpy as np
from jax import Array

IntensityRange = tuple[float, float]
"""The stored values that become 0 and 255."""

_NOMINAL_MAXIMA = (1, *(2**bit_count - 1 for bit_count in (8, 10, 12, 14, 16)))
# Resampling and calibration can exceed a nominal range by this fraction of it.
_OVERSHOOT_FRACTION = 0.1
# Values that span a smaller fraction of their nominal range would keep fewer than 32 grey levels.
_MIN_SPAN_FRACTION = 1 / 8
_MAX_VALUES_PER_IMAGE = 2**14
_OUTLIER_QUANTILE = 0.002
_OUTLIER_DISTANCE = 3


def _has_alpha(samples: np.ndarray) -> bool:
    return samples.shape[2:] in ((2,), (4,))


def sample_intensities(samples: np.ndarray) -> np.ndarray:
    """Returns a bounded, deterministic 1-D sample of the finite colour values of an [H, W] or [H, W, C] image."""
    intensities = (samples[..., :-1] if _has_alpha(samples) else samples).ravel()
    if len(intensities) > _MAX_VALUES_PER_IMAGE:
        intensities = intensities[np.random.default_rng(0).integers(len(intensities), size=_MAX_VALUES_PER_IMAGE)]
    return intensities[np.isfinite(intensities)].astype(np.float64)


def compute_inlier_range(intensities: np.ndarray) -> IntensityRange:
    """Returns the minimum and maximum without isolated extremes, such as hot pixels and no-data markers."""
    if not len(intensities):
        return 0.0, 0.0
    lower_quantile, upper_quantile = np.quantile(
        intensities, [_OUTLIER_QUANTILE, 1 - _OUTLIER_QUANTILE], method="nearest"
    )
    if margin := _OUTLIER_DISTANCE * (upper_quantile - lower_quantile):
        intensities = intensities[(intensities >= lower_quantile - margin) & (intensities <= upper_quantile + margin)]
    return float(intensities.min()), float(intensities.max())


def find_nominal_range(
    minimum: float, maximum: float, maxima: Sequence[int] = _NOMINAL_MAXIMA
) -> IntensityRange | None:
    """Returns the range from 0 to the smallest of `maxima` that covers `minimum` and `maximum`, if there is one."""
    nominal_maximum = next(
        (nominal_maximum for nominal_maximum in maxima if maximum <= nominal_maximum * (1 + _OVERSHOOT_FRACTION)), None
    )
    if nominal_maximum is None or minimum < -_OVERSHOOT_FRACTION * maximum:
        return None
    return 0.0, float(max(nominal_maximum, maximum))


def choose_intensity_range(intensities: np.ndarray) -> IntensityRange:
    """Chooses one intensity range for a dataset.

    Args:
        intensities: The concatenated results of `sample_intensities` for images of the dataset.

    Returns:
        The smallest nominal range that covers the values: 0 to 1, or that of 8, 10, 12, 14 or 16 bits. Images then
        decode identically at every bit depth. Values that fit no nominal range, such as z-scores, or that span
        less than 1/8 of it, such as thermal images with an offset, use their measured minimum and maximum.
    """
    minimum, maximum = compute_inlier_range(intensities)
    nominal_range = find_nominal_range(minimum, maximum)
    if minimum == maximum:
        return nominal_range or (minimum, minimum + abs(minimum))
    return (
        nominal_range
        if nominal_range and maximum - minimum >= _MIN_SPAN_FRACTION * nominal_range[1]
        else (minimum, maximum)
    )


def infer_array_range(samples: np.ndarray) -> IntensityRange:
    """Returns the intensity range of a single [H, W] or [H, W, C] array, which keeps its contrast where possible."""
    intensities = sample_intensities(samples)
    maxima = _NOMINAL_MAXIMA[1:] if samples.dtype.kind in "iu" else _NOMINAL_MAXIMA
    return find_nominal_range(*compute_inlier_range(intensities), maxima) or choose_intensity_range(intensities)


def quantize_intensities[T: (np.ndarray, Array)](intensities: T, intensity_range: IntensityRange) -> T:
    """Maps NumPy or JAX floats linearly to integer-valued floats, clipped to [0, 255]. NaN becomes 0."""
    xp, (minimum, maximum) = intensities.__array_namespace__(), intensity_range
    clipped_intensities = xp.clip(xp.where(xp.isnan(intensities), minimum, intensities), minimum, maximum)
    return xp.round((clipped_intensities - minimum) / (maximum - minimum) * 255)


def scale_intensities(samples: np.ndarray, intensity_range: IntensityRange) -> np.ndarray:
    """Scales an image linearly to uint8.

    Args:
        samples: An [H, W] or [H, W, C] array of any numeric dtype. If C is 2 or 4, the last channel is alpha,
            which is scaled by its nominal range.
        intensity_range: The values that become 0 and 255. Values outside it are clipped, and NaN becomes 0.

    Returns:
        A uint8 array of the same shape.
    """
    intensities = samples.astype(np.result_type(samples.dtype, np.float32))
    pixels = quantize_intensities(intensities, intensity_range).astype(np.uint8)
    if _has_alpha(samples):
        pixels[..., -1] = scale_intensities(samples[..., -1], infer_array_range(samples[..., -1]))
    return pixels
