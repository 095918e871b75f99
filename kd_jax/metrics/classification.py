"""Metrics for single-label and multi-label classification.

Throughout, `scores` are [N, C] logits or probabilities, and `labels` are [N] class indices or [N, C] multi-hot labels.
"""

import numpy as np

from kd_jax.metrics.intervals import summarize_macro_average, summarize_proportion


def average_precision(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns each label's area under the precision-recall curve.

    Args:
        scores: [N, C] scores.
        targets: [N, C] multi-hot labels.

    Returns:
        [C] values, NaN for a label without a positive example.
    """

    def compute_for_label(label_scores: np.ndarray, label_targets: np.ndarray) -> float:
        positive_scores = np.sort(label_scores[label_targets > 0])
        if not len(positive_scores):
            return np.nan
        # Counting the scores that are >= each positive's makes the result independent of the order of ties.
        true_positive_counts = len(positive_scores) - np.searchsorted(positive_scores, positive_scores)
        retrieved_counts = len(label_scores) - np.searchsorted(np.sort(label_scores), positive_scores)
        return float(np.mean(true_positive_counts / retrieved_counts))

    return np.array([compute_for_label(*columns) for columns in zip(scores.T, targets.T)])


def compute_top_k_scores(scores: np.ndarray, targets: np.ndarray, k: int = 3) -> dict[str, float]:
    """Returns micro-averaged "precision", "recall" and "f1" of predicting each image's `k` highest-scoring labels.

    Args:
        scores: [N, C] scores.
        targets: [N, C] multi-hot labels.
        k: The number of labels predicted per image.
    """
    top_indices = np.argsort(-scores, 1)[:, :k]
    true_positive_count = float(np.take_along_axis(targets, top_indices, 1).sum())
    predicted_count, positive_count = top_indices.size, float(targets.sum())
    return {
        "precision": true_positive_count / predicted_count,
        "recall": true_positive_count / max(positive_count, 1),
        "f1": 2 * true_positive_count / (predicted_count + positive_count),
    }


def top_k_accuracy(scores: np.ndarray, labels: np.ndarray, k: int = 5) -> float:
    """Returns the fraction of images whose class is among the `k` highest scores. Ties are resolved as by `argmax`.

    Args:
        scores: [N, C] scores.
        labels: [N] class indices.
        k: The number of classes predicted per image.
    """
    return float(np.mean((np.argsort(-scores, 1, stable=True)[:, :k] == labels[:, None]).any(1)))


def compute_per_class_metric(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns [C] recalls, or average precisions if `labels` is multi-hot. A class without images has NaN."""
    if labels.ndim == 2:
        return average_precision(scores, labels)
    class_sizes = np.bincount(labels, minlength=scores.shape[1])
    correct_counts = np.bincount(labels, scores.argmax(1) == labels, scores.shape[1])
    return np.where(class_sizes > 0, correct_counts / np.maximum(class_sizes, 1), np.nan)


def confusion_matrix(predictions: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Counts the images of each pair of true and predicted class.

    Args:
        predictions: [N] predicted class indices.
        labels: [N] true class indices.
        num_classes: The number of classes, C.

    Returns:
        [C, C] counts, indexed by [true class, predicted class].
    """
    flat_indices = labels.astype(np.int64) * num_classes + predictions
    return np.bincount(flat_indices, minlength=num_classes**2).reshape(num_classes, num_classes)


def summarize(scores: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Computes a classifier's metrics.

    Args:
        scores: [N, C] logits or probabilities.
        labels: [N] class indices, or [N, C] multi-hot labels.

    Returns:
        "accuracy" and "balanced_accuracy"; for multi-hot labels, "map", "top3_precision", "top3_recall" and "top3_f1".
    """
    macro_average = float(np.nanmean(compute_per_class_metric(scores, labels)))
    if labels.ndim == 2:
        top3_metrics = {
            f"top3_{metric_name}": metric_value
            for metric_name, metric_value in compute_top_k_scores(scores, labels).items()
        }
        return {"map": macro_average} | top3_metrics
    return {"accuracy": float(np.mean(scores.argmax(1) == labels)), "balanced_accuracy": macro_average}


def summarize_with_intervals(scores: np.ndarray, labels: np.ndarray, prefix: str = "") -> dict[str, float]:
    """Computes a classifier's metrics with their sample sizes and 95% confidence intervals.

    Accuracy has a Wilson interval. Balanced accuracy and mAP combine one Wilson interval per class, whose trials are
    the class's positive examples; for mAP that is an approximation, which treats the labels as independent.

    Args:
        scores: [N, C] logits or probabilities.
        labels: [N] class indices, or [N, C] multi-hot labels.
        prefix: Prepended to every key, such as "teacher_".

    Returns:
        The entries of `summarize`; NAME_count, NAME_low and NAME_high for "accuracy", "balanced_accuracy" and "map";
        and for class indices, "imbalance_ratio", the size of the largest class divided by that of the smallest.
        With more than five classes, also "top5_accuracy" and its sample size and interval.
    """
    summary, per_class_metric = summarize(scores, labels), compute_per_class_metric(scores, labels)
    if labels.ndim == 2:
        summary |= summarize_macro_average("map", per_class_metric, (labels > 0).sum(0)) | {"map_count": len(labels)}
    else:
        class_sizes = np.bincount(labels, minlength=scores.shape[1])
        summary |= summarize_proportion("accuracy", summary["accuracy"], len(labels))
        summary |= summarize_macro_average("balanced_accuracy", per_class_metric, class_sizes)
        if scores.shape[1] > 5:
            summary |= summarize_proportion("top5_accuracy", top_k_accuracy(scores, labels), len(labels))
        summary["imbalance_ratio"] = float(class_sizes.max() / class_sizes[class_sizes > 0].min())
    return {prefix + metric_name: metric_value for metric_name, metric_value in summary.items()}


def get_primary_metric_name(multi_label: bool) -> str:
    """Returns the key of the primary metric in `summarize`: "map" if `multi_label`, otherwise "accuracy"."""
    return "map" if multi_label else "accuracy"


def compute_primary_metric(scores: np.ndarray, labels: np.ndarray) -> float:
    """Returns the accuracy of [N, C] `scores`, or their mAP if `labels` is multi-hot."""
    return summarize(scores, labels)[get_primary_metric_name(labels.ndim == 2)]


def calibration_error(logits: np.ndarray, labels: np.ndarray, bins: int = 10) -> float:
    """Returns the expected calibration error: |confidence - accuracy| per confidence bin, weighted by bin size.

    Args:
        logits: [..., C] logits.
        labels: [...] class indices.
        bins: The number of equal-width bins.
    """
    confidence = 1 / np.exp(logits - logits.max(-1, keepdims=True)).sum(-1).ravel()
    calibration_errors = confidence - (logits.argmax(-1) == labels).ravel()
    bin_indices = np.minimum(confidence * bins, bins - 1).astype(int)
    return float(np.abs(np.bincount(bin_indices, calibration_errors)).sum() / len(calibration_errors))
