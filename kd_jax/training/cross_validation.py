"""Comparing two training procedures by cross-validation, with no more folds than their difference requires."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kd_jax import metrics
from kd_jax.data import ArrayOrLazy, is_imbalanced
from kd_jax.training.linear_probe import fit_linear_probe, sample_class_indices

FOLD_COUNT = 3
# The held-out images that suffice for a comparison, and the most that one fold holds out.
_SUFFICIENT_HELD_OUT_COUNT = 300
MAX_FOLD_SIZE = 1000


@dataclasses.dataclass(frozen=True, eq=False)
class Fold:
    """One split of the training images.

    Attributes:
        name: Identifies the fold in stage names.
        train: The ascending indices of the images to train on. They include every class.
        held_out: The ascending indices of the images to score.
    """

    name: str
    train: np.ndarray
    held_out: np.ndarray


# Trains on `fold.train`, and returns the [len(fold.held_out), num_classes] scores of the held-out images.
type FoldPredictor = Callable[[Fold], np.ndarray]


class Comparison(NamedTuple):
    """The results of `compute_selection_score` for two procedures, on the same `image_count` held-out images."""

    first_score: float
    second_score: float
    image_count: int


def compute_selection_score(scores: np.ndarray, labels: np.ndarray) -> float:
    """Returns the metric by which models are selected: accuracy, balanced accuracy for imbalanced classes, or mAP.

    Args:
        scores: [N, num_classes] logits.
        labels: [N] class indices, or [N, num_classes] multi-hot labels.
    """
    has_class_imbalance, primary_metric_name = (
        is_imbalanced(labels, scores.shape[1]),
        metrics.get_primary_metric_name(labels.ndim == 2),
    )
    return metrics.summarize(scores, labels)["balanced_accuracy" if has_class_imbalance else primary_metric_name]


def compute_probe_score(embedding: ArrayOrLazy, labels: np.ndarray, class_count: int) -> float:
    """Returns the leave-one-out score of a linear probe on [N, E] embeddings with their labels."""
    probe = fit_linear_probe(embedding, labels, class_count)
    return compute_selection_score(probe.held_out_logits, probe.held_out_labels)


def create_folds(labels: np.ndarray) -> list[Fold]:
    """Returns up to `FOLD_COUNT` stratified folds. The only image of a class is never held out.

    Args:
        labels: [N] class indices, or [N, num_classes] multi-hot labels.
    """
    ordered_indices = np.random.default_rng(0).permutation(len(labels))
    if labels.ndim == 1:
        ordered_indices = ordered_indices[np.argsort(labels[ordered_indices], kind="stable")]
        ordered_indices = ordered_indices[np.bincount(labels)[labels[ordered_indices]] > 1]
    folds = []
    for fold_index in range(min(FOLD_COUNT, len(ordered_indices)) if len(ordered_indices) > 1 else 0):
        eligible_indices = np.sort(ordered_indices[fold_index::FOLD_COUNT])
        held_out = eligible_indices[sample_class_indices(labels[eligible_indices], MAX_FOLD_SIZE)]
        folds.append(Fold(f"fold {fold_index + 1}", np.setdiff1d(np.arange(len(labels)), held_out), held_out))
    return folds


def compare_on_folds(
    first_predictor: FoldPredictor, second_predictor: FoldPredictor, labels: np.ndarray, folds: list[Fold]
) -> Comparison | None:
    """Scores two procedures on successive folds, until they differ significantly or enough images are held out.

    A significant difference exceeds 1/√n on n images: two standard errors if the two disagree on a quarter of them.

    Args:
        first_predictor: One procedure.
        second_predictor: The other procedure.
        labels: The labels of all training images.
        folds: The result of `create_folds(labels)`.

    Returns:
        Both scores over the folds that were used, or None if there is no fold.
    """
    comparison, fold_outputs = None, []
    for fold in folds:
        fold_outputs.append((first_predictor(fold), second_predictor(fold), labels[fold.held_out]))
        first_scores, second_scores, held_out_labels = map(np.concatenate, zip(*fold_outputs))
        comparison = Comparison(
            compute_selection_score(first_scores, held_out_labels),
            compute_selection_score(second_scores, held_out_labels),
            len(held_out_labels),
        )
        is_significant = abs(comparison.first_score - comparison.second_score) > 1 / math.sqrt(comparison.image_count)
        if is_significant or comparison.image_count >= _SUFFICIENT_HELD_OUT_COUNT:
            break
    return comparison
