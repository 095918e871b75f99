"""The classification metrics that recipes report."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kd_jax import data, metrics, zoo
from kd_jax.training import make_validation_fn


class Predictions(NamedTuple):
    """One model's [N, num_classes] test scores, its printed title, and the prefix of its metrics' names."""

    title: str
    scores: np.ndarray
    metric_prefix: str = ""


class Scores(NamedTuple):
    """The fields of a `RecipeResult` that scoring contributes."""

    metrics: dict[str, float]
    headlines: dict[str, str]
    notes: list[str]


def describe_duplicates(is_duplicate: np.ndarray) -> list[str]:
    """Returns a note if any of the [N] booleans marks a test image as a duplicate of a training image."""
    if not is_duplicate.any():
        return []
    if is_duplicate.all():
        return [
            f"WARNING: all {len(is_duplicate):,} test images duplicate training images, "
            "so the metrics are inflated by data leakage."
        ]
    return [f"{is_duplicate.sum():,} of the {len(is_duplicate):,} test images duplicate training images."]


def score_predictions(test: data.Dataset, predictions: Sequence[Predictions], is_duplicate: np.ndarray) -> Scores:
    """Scores models on the test split, with sample sizes and 95% intervals.

    Args:
        test: The N test images.
        predictions: One entry per teacher and baseline, followed by one for the run's model.
        is_duplicate: [N] booleans that mark duplicates of training images. If only some images are, each model is
            also scored without them, with the further metric prefix "deduplicated_".
    """
    scores = Scores({}, {}, describe_duplicates(is_duplicate))
    metric_name = metrics.get_primary_metric_name(test.multi_label)
    for title, model_scores, prefix in predictions:
        scores.metrics.update(metrics.summarize_with_deduplication(model_scores, test.labels, is_duplicate, prefix))
        if metrics.should_deduplicate(is_duplicate):
            scores.headlines[f"{title}, without duplicates"] = prefix + metrics.DEDUPLICATED_PREFIX + metric_name
        scores.headlines[title] = prefix + metric_name
    return scores


def compute_validation_metrics(model: zoo.Model, val: data.Dataset) -> dict[str, float]:
    """Returns the primary metric on `val`, for hyperparameter tuning, or {} if `val` is empty."""
    evaluate = make_validation_fn(model, val)
    return evaluate(model.variables) if evaluate else {}
