"""Intersection over union (IoU), from pixel counts that can be summed across episodes."""

import numpy as np

from kd_jax.constants import IGNORE_INDEX
from kd_jax.metrics.intervals import create_interval_entries

_BOOTSTRAP_SAMPLE_COUNT = 1000


def count_overlap_pixels(predicted_masks: np.ndarray, true_masks: np.ndarray) -> np.ndarray:
    """Counts the pixels in the intersection and in the union of binary masks.

    Args:
        predicted_masks: [..., H, W] masks of 0 and 1.
        true_masks: [..., H, W] masks of 0, 1 and `IGNORE_INDEX`, whose pixels are not counted.

    Returns:
        [..., (background, foreground), (intersection, union)] counts.
    """
    is_valid = true_masks != IGNORE_INDEX
    class_counts = []
    for label in (0, 1):
        predicted_mask, true_mask = (predicted_masks == label) & is_valid, true_masks == label
        overlap_masks = predicted_mask & true_mask, predicted_mask | true_mask
        class_counts.append(np.stack([mask.sum((-2, -1)) for mask in overlap_masks], -1))
    return np.stack(class_counts, -2)


def _compute_iou(overlap_counts: np.ndarray) -> np.ndarray:
    return overlap_counts[..., 0] / np.maximum(overlap_counts[..., 1], 1)


def mean_iou(counts: np.ndarray, classes: np.ndarray) -> float:
    """Returns the mean over classes of foreground IoU. Each class's counts are summed before dividing.

    Args:
        counts: [E, 2, 2] `count_overlap_pixels` of E episodes.
        classes: [E] class indices.
    """
    return float(np.mean([_compute_iou(counts[classes == label, 1].sum(0)) for label in np.unique(classes)]))


def foreground_background_iou(overlap_counts: np.ndarray) -> float:
    """Returns the mean of foreground and background IoU, from the [E, 2, 2] `count_overlap_pixels` of E episodes."""
    return float(_compute_iou(overlap_counts.sum(0)).mean())


def summarize_iou(overlap_counts: np.ndarray, classes: np.ndarray) -> dict[str, float]:
    """Returns "miou" and "fb_iou", each with NAME_count and a 95% bootstrap interval over episodes.

    Args:
        overlap_counts: [E, 2, 2] `count_overlap_pixels` of E episodes.
        classes: [E] class indices.
    """
    bootstrap_indices = np.random.default_rng(0).integers(
        len(overlap_counts), size=(_BOOTSTRAP_SAMPLE_COUNT, len(overlap_counts))
    )
    summary: dict[str, float] = {}
    for metric_name, metric_fn in (
        ("miou", mean_iou),
        ("fb_iou", lambda sampled_counts, _: foreground_background_iou(sampled_counts)),
    ):
        bounds = np.quantile(
            [
                metric_fn(overlap_counts[episode_indices], classes[episode_indices])
                for episode_indices in bootstrap_indices
            ],
            (0.025, 0.975),
        )
        summary |= create_interval_entries(
            metric_name, metric_fn(overlap_counts, classes), len(overlap_counts), *bounds
        )
    return summary
