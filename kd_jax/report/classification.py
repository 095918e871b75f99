"""Figure specifications that show a classifier's errors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kd_jax import metrics
from kd_jax.data import ArrayOrLazy, Dataset
from kd_jax.report.plots import create_figure_spec, encode_png

_MAX_CHART_CLASSES = 50


def create_confusion_matrix_spec(
    scores: np.ndarray, labels: np.ndarray, classes: Sequence[str], max_classes: int = 20
) -> dict[str, Any]:
    """Returns the specification of a confusion matrix, with each row as fractions of its true class.

    Args:
        scores: [N, C] logits or probabilities.
        labels: [N] class indices.
        classes: The C class names.
        max_classes: The maximum number of classes to show. Those with the most errors are selected.
    """
    predictions = scores.argmax(1)
    is_error = predictions != labels
    error_counts = np.bincount(np.concatenate([labels[is_error], predictions[is_error]]), minlength=len(classes))
    displayed_classes = np.sort(np.argsort(-error_counts, kind="stable")[:max_classes])
    # All other classes share one last index, so that memory does not grow with C².
    matrix_indices = np.full(len(classes), len(displayed_classes))
    matrix_indices[displayed_classes] = np.arange(len(displayed_classes))
    pair_counts = metrics.confusion_matrix(
        matrix_indices[predictions], matrix_indices[labels], len(displayed_classes) + 1
    )
    fractions = (pair_counts / np.maximum(pair_counts.sum(1, keepdims=True), 1))[:-1, :-1]
    title = "Confusion matrix, % of each true class"
    if len(displayed_classes) < len(classes):
        title += f" (the {len(displayed_classes)} of {len(classes):,} classes with the most errors)"
    return create_figure_spec(
        "matrix", title, labels=[classes[index] for index in displayed_classes.tolist()], values=fractions
    )


def create_misclassified_images_spec(
    images: ArrayOrLazy, logits: np.ndarray, labels: np.ndarray, classes: Sequence[str], max_images: int = 12
) -> dict[str, Any] | None:
    """Returns the specification of the misclassified images with the highest loss, or None if there are none.

    Args:
        images: [N, H, W, channels] uint8 images. Only those that are shown are read.
        logits: [N, C] logits.
        labels: [N] class indices.
        classes: The C class names.
        max_images: The maximum number of images to show.
    """
    error_indices = np.flatnonzero(logits.argmax(1) != labels)
    if not len(error_indices):
        return None
    log_normalizers = np.asarray(np.logaddexp.reduce(logits[error_indices].astype(np.float64), axis=1))
    loss_order = np.argsort(logits[error_indices, labels[error_indices]] - log_normalizers, kind="stable")[:max_images]
    displayed_indices = error_indices[loss_order]
    confidences = np.exp(logits[displayed_indices].max(1) - log_normalizers[loss_order])
    captions = [
        f"true: {classes[labels[index]]}\npredicted: {classes[logits[index].argmax()]} ({confidence:.0%})"
        for index, confidence in zip(displayed_indices, confidences)
    ]
    title = f"Misclassified images with the highest loss ({len(displayed_indices)} of {len(error_indices):,})"
    return create_figure_spec(
        "captioned_images", title, pngs=list(map(encode_png, images[displayed_indices])), captions=captions
    )


def create_per_class_chart(scores: dict[str, np.ndarray], test: Dataset) -> dict[str, Any]:
    """Returns a bar chart of the last model's lowest-scoring classes, given each model's [N, num_classes] scores."""
    class_metrics = {
        model_name: metrics.compute_per_class_metric(model_scores, test.labels)
        for model_name, model_scores in scores.items()
    }
    class_indices = np.argsort(list(class_metrics.values())[-1], kind="stable")[:_MAX_CHART_CLASSES]
    title = "Average precision by label" if test.multi_label else "Accuracy by class"
    title += f" (the {len(class_indices)} lowest)" if len(class_indices) < len(test.classes) else ""
    return create_figure_spec(
        "bars",
        title,
        labels=[test.classes[index] for index in class_indices],
        series={model_name: per_class_scores[class_indices] for model_name, per_class_scores in class_metrics.items()},
    )


def create_error_figures(logits: np.ndarray, test: Dataset) -> list[dict[str, Any]]:
    """Returns the confusion matrix and the highest-loss errors of [N, num_classes] logits, if single-label."""
    if test.multi_label:
        return []
    misclassified_spec = create_misclassified_images_spec(test.images, logits, test.labels, test.classes)
    return [
        create_confusion_matrix_spec(logits, test.labels, test.classes),
        *([misclassified_spec] if misclassified_spec else []),
    ]
