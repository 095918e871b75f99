"""95% confidence intervals.

The `summarize_*` functions return a metric as four entries: NAME, its sample size NAME_count, and the bounds NAME_low
and NAME_high. `evaluate`, results.json and the report all use this convention.
"""

import numpy as np
from numpy.typing import ArrayLike

INTERVAL_SUFFIXES = ("_count", "_low", "_high")
_NORMAL_QUANTILE = 1.959964


def create_interval_entries(
    metric_name: str, estimate: float, sample_size: int, lower_bound: float, upper_bound: float
) -> dict[str, float]:
    """Returns a metric and its confidence interval under the keys NAME, NAME_count, NAME_low and NAME_high.

    Args:
        metric_name: The metric's key, NAME.
        estimate: The point estimate.
        sample_size: The sample size.
        lower_bound: The lower bound.
        upper_bound: The upper bound.
    """
    keys = [metric_name + suffix for suffix in ("", *INTERVAL_SUFFIXES)]
    return dict(zip(keys, (float(estimate), int(sample_size), float(lower_bound), float(upper_bound))))


def mean_interval(values: ArrayLike) -> tuple[float, float]:
    """Returns the mean of `values` and the half-width of its 95% Student's t interval, which is NaN for one value."""
    from scipy.special import stdtrit  # Slow to import, and `predict` does not need it.

    values = np.asarray(values, np.float64).ravel()
    if len(values) < 2:
        return float(values.mean()), np.nan
    return float(values.mean()), float(stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / len(values) ** 0.5)


def compute_wilson_interval(proportion: ArrayLike, sample_size: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bounds of the 95% Wilson score interval of a `proportion` of `sample_size` trials, elementwise."""
    proportion, correction = np.asarray(proportion, np.float64), _NORMAL_QUANTILE**2 / np.asarray(sample_size)
    centre = (proportion + correction / 2) / (1 + correction)
    half_width = np.sqrt(correction * proportion * (1 - proportion) + correction**2 / 4) / (1 + correction)
    return np.clip(centre - half_width, 0, proportion), np.clip(centre + half_width, proportion, 1)


def summarize_proportion(metric_name: str, proportion: float, sample_size: int) -> dict[str, float]:
    """Returns the four entries of a `proportion` of `sample_size` independent trials, with its Wilson interval."""
    return create_interval_entries(
        metric_name, proportion, sample_size, *map(float, compute_wilson_interval(proportion, sample_size))
    )


def summarize_mean(metric_name: str, samples: ArrayLike) -> dict[str, float]:
    """Returns the four entries of the mean of `samples`, such as per-episode accuracies, with Student's t interval."""
    mean, half_width = mean_interval(samples)
    return create_interval_entries(metric_name, mean, np.size(samples), mean - half_width, mean + half_width)


def summarize_macro_average(metric_name: str, proportions: ArrayLike, sample_sizes: ArrayLike) -> dict[str, float]:
    """Returns the four entries of an unweighted mean of per-group proportions, such as balanced accuracy.

    The groups' Wilson intervals are combined by the method of variance estimates recovery (MOVER). Unlike a
    bootstrap interval, it remains wide when a class has two images and both are classified correctly.

    Args:
        metric_name: The metric's name.
        proportions: [G] values in [0, 1].
        sample_sizes: [G] trials per group. Groups with none are ignored. NAME_count is their sum.
    """
    sample_sizes = np.asarray(sample_sizes)
    proportions, sample_sizes = np.asarray(proportions, np.float64)[sample_sizes > 0], sample_sizes[sample_sizes > 0]
    bounds = compute_wilson_interval(proportions, sample_sizes)
    lower_margin, upper_margin = (np.linalg.norm(bound - proportions) / len(sample_sizes) for bound in bounds)
    mean = proportions.mean()
    return create_interval_entries(metric_name, mean, sample_sizes.sum(), mean - lower_margin, mean + upper_margin)
