"""Metrics computed from predictions, in NumPy."""

from kd_jax.metrics.classification import (
    average_precision,
    calibration_error,
    compute_per_class_metric,
    compute_primary_metric,
    compute_top_k_scores,
    confusion_matrix,
    get_primary_metric_name,
    summarize,
    summarize_with_intervals,
    top_k_accuracy,
)
from kd_jax.metrics.deduplication import DEDUPLICATED_PREFIX, should_deduplicate, summarize_with_deduplication
from kd_jax.metrics.fidelity import prediction_agreement, relative_logit_error
from kd_jax.metrics.intervals import (
    INTERVAL_SUFFIXES,
    compute_wilson_interval,
    mean_interval,
    summarize_macro_average,
    summarize_mean,
    summarize_proportion,
)
from kd_jax.metrics.routing import routing_metrics
from kd_jax.metrics.segmentation import count_overlap_pixels, foreground_background_iou, mean_iou, summarize_iou

__all__ = [
    "DEDUPLICATED_PREFIX",
    "INTERVAL_SUFFIXES",
    "average_precision",
    "calibration_error",
    "compute_per_class_metric",
    "compute_primary_metric",
    "compute_top_k_scores",
    "compute_wilson_interval",
    "confusion_matrix",
    "count_overlap_pixels",
    "foreground_background_iou",
    "get_primary_metric_name",
    "mean_interval",
    "mean_iou",
    "prediction_agreement",
    "relative_logit_error",
    "routing_metrics",
    "should_deduplicate",
    "summarize",
    "summarize_iou",
    "summarize_macro_average",
    "summarize_mean",
    "summarize_proportion",
    "summarize_with_deduplication",
    "summarize_with_intervals",
    "top_k_accuracy",
]
