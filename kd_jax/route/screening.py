"""Predicting, without training, whether a network trained from scratch can outperform a pretrained backbone.

The prediction is a heuristic. It scores a linear classifier of fixed colour and edge features, and assumes that a
trained network has at least half of that classifier's error.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kd_jax import data
from kd_jax.data.flip_features import THUMBNAIL_SIZE, compute_flip_features
from kd_jax.route.gaussians import ClassStatistics, GaussianClassifier, concatenate_statistics
from kd_jax.route.pooling import compute_pooled_labels
from kd_jax.training import Stages

GEOMETRY = data.Geometry(THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)
_MAX_ERROR_RATIO = 2.0
_BATCH_SIZE = 256


class ScreeningFeatures(NamedTuple):
    """One domain's training and validation sets, and the [N, D] colour and edge features of each."""

    train: data.Dataset
    val: data.Dataset
    train_features: np.ndarray
    val_features: np.ndarray


def _compute_features(images_by_split: dict[str, data.ArrayOrLazy]) -> dict[str, np.ndarray]:
    return {
        split: np.concatenate(
            [
                compute_flip_features(images[start_index : start_index + _BATCH_SIZE])[0]
                for start_index in range(0, len(images), _BATCH_SIZE)
            ]
        )
        for split, images in images_by_split.items()
    }


def extract_screening_features(
    train: data.Dataset, val: data.Dataset, stages: Stages, stage_name: str
) -> ScreeningFeatures:
    """Computes the features of `train` and `val`, which have the shape of `GEOMETRY`, in the stage `stage_name`."""
    features = stages.compute(stage_name, _compute_features, {"train": train.images, "val": val.images})
    return ScreeningFeatures(train, val, features["train"], features["val"])


def compute_baseline_accuracy(domains: Sequence[ScreeningFeatures]) -> float:
    """Fits a linear classifier over the concatenated classes of one or more `domains`.

    Returns:
        The fraction of validation images with the correct domain and label, averaged over domains.
    """
    feature_stds = np.concatenate([domain.train_features for domain in domains]).std(0) + 1e-6
    statistics = [
        ClassStatistics.from_examples(
            domain.train_features / feature_stds, domain.train.labels, len(domain.train.classes)
        )
        for domain in domains
    ]
    classifier = GaussianClassifier.from_statistics(concatenate_statistics(statistics))
    accuracies = [
        np.mean(classifier.compute_logits(domain.val_features / feature_stds).argmax(1) == labels)
        for domain, labels in zip(domains, compute_pooled_labels([domain.val for domain in domains]))
    ]
    return float(np.mean(accuracies))


def should_train_from_scratch(baseline_accuracy: float, pretrained_accuracy: float) -> bool:
    """Returns whether a trained network may exceed `pretrained_accuracy`, given the linear `baseline_accuracy`."""
    return 1 - baseline_accuracy < _MAX_ERROR_RATIO * (1 - pretrained_accuracy)
