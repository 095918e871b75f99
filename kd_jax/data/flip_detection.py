"""Deciding from training data whether a horizontal flip preserves the label."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from kd_jax.data.dataset import Dataset
from kd_jax.data.flip_features import compute_flip_features, create_thumbnails
from kd_jax.data.lazy_array import ArrayOrLazy

_MAX_IMAGE_COUNT = 2000
_MAX_IMAGE_BYTES = 2**26
_MIN_IMAGES_PER_CLASS, _MAX_IMAGES_PER_CLASS = 16, 300
_MAX_CLASS_COUNT = 1000
_CANDIDATE_PAIR_COUNT = 3
_CHUNK_BYTES, _MAX_CHUNK_SIZE = 2**24, 64
_FOLD_COUNT = 5
_SHRINKAGE = 8.0
# The family-wise false positive rate, with a Bonferroni correction for the number of class pairs.
_SIGNIFICANCE_LEVEL = 0.002
_MIN_EVIDENCE_PER_CLASS = -math.log(0.05)


@dataclasses.dataclass(frozen=True)
class FlipDecision:
    """Whether horizontal flips are a valid augmentation. `str` gives a one-line description.

    Attributes:
        preserves_label: False if the data shows that a flip changes the label, and otherwise True.
        reason: The evidence, as a phrase.
        mirror_classes: A class and the class that its mirror images resemble, if `preserves_label` is False.
    """

    preserves_label: bool
    reason: str
    mirror_classes: tuple[str, str] | None = None

    def __str__(self) -> str:
        return f"Horizontal flips {'preserve' if self.preserves_label else 'change'} the label: {self.reason}."


class _PairCounts(NamedTuple):
    """[K, K] counts of the images in class i and not in class j, classified as i or j."""

    image_counts: np.ndarray
    error_counts: np.ndarray
    mirrored_error_counts: np.ndarray
    swap_counts: np.ndarray  # Classified correctly when unmirrored, and incorrectly when mirrored.


def decide_flip(dataset: Dataset) -> FlipDecision:
    """Tests whether the mirror images of any class belong to another class.

    A cross-validated linear discriminant on fixed features separates each pair of classes. A pair is a mirror pair
    if mirrored images are classified significantly worse than unmirrored ones, and significantly worse than chance.
    All pairs are screened on a sample, and the three top-ranked are tested on up to 300 images per class. A mirror
    pair needs at least 5 images per class among 2 classes, and 11 among 100.

    The test does not find classes whose mirror images belong to no class, as with most letters and digits. It is
    deterministic. The screening reads up to 2,000 images, or 16 per class if that is more, of the 1,000 largest
    classes.

    Args:
        dataset: The training images, with single-label or multi-label targets.

    Returns:
        The decision and its reason.
    """
    memberships, class_names = _get_class_memberships(dataset)
    if len(class_names) < 2:
        return FlipDecision(True, "fewer than two classes have enough images to test")
    min_evidence = math.log(math.comb(len(class_names), 2) / _SIGNIFICANCE_LEVEL)
    max_image_count = min(_MAX_IMAGE_COUNT, _MAX_IMAGE_BYTES // math.prod(dataset.images.shape[1:]))
    candidate_pairs = [(0, 1)]
    if len(class_names) > 2:
        candidate_pairs = _select_candidate_pairs(_count_errors(dataset.images, memberships, max_image_count))
    for class_pair in candidate_pairs:
        pair_memberships = memberships[:, class_pair] & ~memberships[:, class_pair[::-1]]
        pair_counts = _count_errors(dataset.images, pair_memberships, max_image_count)
        if _compute_pair_evidence(pair_counts) > min_evidence:
            swap_rates = pair_counts.swap_counts / pair_counts.image_counts.clip(1)
            row, column = (0, 1) if swap_rates[0, 1] >= swap_rates[1, 0] else (1, 0)
            class_name, mirror_class_name = class_names[class_pair[row]], class_names[class_pair[column]]
            reason = (
                f"{pair_counts.mirrored_error_counts[row, column]} of "
                f"{pair_counts.image_counts[row, column]} images of "
                f"{class_name!r} are classified as {mirror_class_name!r} when mirrored, "
                f"and {pair_counts.error_counts[row, column]} when not"
            )
            return FlipDecision(False, reason, (class_name, mirror_class_name))
    return FlipDecision(True, _describe_negative_result(memberships.sum(0), min_evidence))


def _describe_negative_result(image_counts: np.ndarray, min_evidence: float) -> str:
    """Returns the reason that no mirror pair was found among classes with [K] `image_counts`."""
    # Each image contributes at most log(2) to the evidence of its class and of its pair.
    min_image_count = math.ceil(max(_MIN_EVIDENCE_PER_CLASS, min_evidence / 2) / math.log(2))
    is_testable = image_counts >= min_image_count
    requirement = f"too few images to test for mirror images, which needs {min_image_count} per class"
    if is_testable.sum() < 2:
        return f"the classes have {requirement}"
    reason = "no class was found to be the mirror image of another"
    return reason if is_testable.all() else f"{reason}, but some classes have {requirement}"


def _get_class_memberships(dataset: Dataset) -> tuple[np.ndarray, list[str]]:
    """Returns [N, K] booleans and K names, for the largest classes that have at least two images."""
    labels = np.asarray(dataset.labels)
    class_sizes = (labels > 0).sum(0) if dataset.multi_label else np.bincount(labels)
    class_indices = np.sort(np.argsort(-class_sizes, kind="stable")[:_MAX_CLASS_COUNT])
    class_indices = class_indices[class_sizes[class_indices] >= 2]
    class_names = [dataset.classes[index] for index in class_indices]
    if not dataset.multi_label:
        return (class_indices[:, None] == labels).T, class_names
    # A flip may remove a label without adding another one, so the absence of a label is a class too.
    memberships = labels[:, class_indices] > 0
    return np.concatenate([memberships, ~memberships], 1), [
        *class_names,
        *(f"not {class_name}" for class_name in class_names),
    ]


def _count_errors(images: ArrayOrLazy, memberships: np.ndarray, max_image_count: int) -> _PairCounts:
    """Classifies a class-balanced sample of the images, and their mirror images, within each pair of classes."""
    class_count = memberships.shape[1]
    sample_size = np.clip(max_image_count // class_count, _MIN_IMAGES_PER_CLASS, _MAX_IMAGES_PER_CLASS)
    # With one permutation for all classes, overlapping classes share their samples.
    ranks = np.random.default_rng(0).permutation(len(memberships))
    class_samples = [
        indices[np.argsort(ranks[indices])[:sample_size]] for indices in map(np.flatnonzero, memberships.T)
    ]
    indices = np.unique(np.concatenate(class_samples))
    memberships = memberships[indices]
    scores = _compute_out_of_fold_scores(_whiten_features(_compute_features(images, indices)), memberships)
    pair_counts = np.zeros((4, class_count, class_count), int)
    for class_index, is_member in enumerate(memberships.T):
        class_scores, is_counted = scores[:, is_member], ~memberships[is_member]
        is_error, is_mirrored_error = (class_scores > class_scores[..., class_index, None]) & is_counted
        pair_counts[:, class_index] = np.sum(
            [is_counted, is_error, is_mirrored_error, is_mirrored_error & ~is_error], 1
        )
    return _PairCounts(*pair_counts)


def _select_candidate_pairs(pair_counts: _PairCounts) -> list[tuple[int, int]]:
    """Returns the pairs in which mirroring adds errors most significantly, if it adds any."""
    image_counts, error_counts, mirrored_error_counts, swap_counts = (
        count_matrix + count_matrix.T for count_matrix in pair_counts
    )
    evidence = _compute_evidence(swap_counts, 2 * swap_counts - (mirrored_error_counts - error_counts))
    # Mirroring a class with one dominant orientation adds errors against every class, but fewer than in a mirror pair.
    priorities = np.triu(evidence * mirrored_error_counts / image_counts.clip(1))
    top_indices = np.argsort(-priorities, axis=None)[:_CANDIDATE_PAIR_COUNT]
    return [
        divmod(flat_index, len(priorities)) for flat_index in top_indices.tolist() if priorities.flat[flat_index] > 0
    ]


def _compute_pair_evidence(pair_counts: _PairCounts) -> float:
    """Returns the negative log of a bound on the p-value of the [2, 2] counts of two classes."""
    image_counts, error_counts, mirrored_error_counts, swap_counts = (
        count_matrix[[0, 1], [1, 0]] for count_matrix in pair_counts
    )
    # If flips preserve the label, mirroring is as likely to correct an error as to cause one (McNemar's test).
    changed_counts = 2 * swap_counts - (mirrored_error_counts - error_counts)
    # If only one class is affected, it has a fixed orientation and its mirror images belong to no class.
    if _compute_evidence(swap_counts, changed_counts).min() < _MIN_EVIDENCE_PER_CLASS:
        return 0.0
    joint_evidence = min(
        _compute_evidence(swap_counts.sum(), changed_counts.sum()),
        _compute_evidence(mirrored_error_counts.sum(), image_counts.sum()),
    )
    # The mirror images of "left" may be a subset of "other", so a significant swap rate in one class is sufficient.
    return float(max(joint_evidence, _compute_evidence(swap_counts, image_counts).max()))


def _compute_features(images: ArrayOrLazy, indices: np.ndarray) -> np.ndarray:
    """Returns the [2, M, D] features of the images at `indices`, which are read in chunks."""
    chunk_size = int(np.clip(_CHUNK_BYTES // math.prod(images.shape[1:]), 1, _MAX_CHUNK_SIZE))
    chunks = (np.asarray(images[indices[start : start + chunk_size]]) for start in range(0, len(indices), chunk_size))
    return np.concatenate([compute_flip_features(create_thumbnails(chunk)) for chunk in chunks], 1)


def _whiten_features(features: np.ndarray) -> np.ndarray:
    """Whitens [2, M, D] features by their shrunk covariance. It uses no labels, and pools both orientations."""
    flat_features = features.reshape(-1, features.shape[-1])
    flat_features = (flat_features - flat_features.mean(0)) / (flat_features.std(0) + 1e-4)
    shrinkage = _SHRINKAGE * max(0.5, flat_features.shape[1] / len(flat_features))
    covariance = flat_features.T @ flat_features / len(flat_features) + shrinkage * np.eye(
        flat_features.shape[1], dtype=np.float32
    )
    return (flat_features @ np.linalg.inv(np.linalg.cholesky(covariance)).T).reshape(features.shape)


def _compute_out_of_fold_scores(features: np.ndarray, memberships: np.ndarray) -> np.ndarray:
    """Returns [2, M, K] nearest-class-mean scores of each image and its mirror image, from the other folds."""
    # The folds are stratified by the rarest class of each image.
    rarest_classes = np.where(memberships, memberships.sum(0), np.inf).argmin(1)
    fold_indices = np.empty(len(memberships), int)
    fold_indices[np.argsort(rarest_classes, kind="stable")] = np.arange(len(fold_indices)) % _FOLD_COUNT
    scores = np.empty((2, *memberships.shape), np.float32)
    squared_norms = np.square(features[0]).sum(1)
    for fold_index in range(_FOLD_COUNT):
        weights = (memberships & (fold_indices != fold_index)[:, None]).T.astype(np.float32)
        class_sizes = weights.sum(1).clip(1)
        class_sums = weights @ features[0]
        # The unbiased estimate of each mean's squared norm. The biased estimate would penalize small classes.
        squared_mean_norms = (np.square(class_sums).sum(1) - weights @ squared_norms) / (
            class_sizes * (class_sizes - 1)
        ).clip(1)
        scores[:, fold_indices == fold_index] = (
            features[:, fold_indices == fold_index] @ class_sums.T / class_sizes - squared_mean_norms / 2
        )
    return scores


def _compute_evidence(success_counts: np.ndarray, trial_counts: np.ndarray) -> np.ndarray:
    """Returns the negative log of the Chernoff bound on P(Binomial(`trial_counts`, 0.5) >= `success_counts`)."""
    success_rate = np.clip(success_counts / np.maximum(trial_counts, 1), 0.5, 1 - 1e-9)
    return trial_counts * (
        success_rate * np.log(2 * success_rate) + (1 - success_rate) * np.log(2 * (1 - success_rate))
    )
