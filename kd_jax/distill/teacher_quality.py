"""Estimating a teacher's quality on the student's task from the training images only."""

import math
from typing import NamedTuple

import jax
import numpy as np

from kd_jax import losses
from kd_jax.data import group_indices_by_class
from kd_jax.data.balancing import compute_example_weights
from kd_jax.distill.teacher_outputs import TeacherOutputs
from kd_jax.training.cross_validation import compute_probe_score, compute_selection_score
from kd_jax.training.linear_probe import sample_class_indices

# The baseline is much more accurate than raw pixels, so the teacher's error must be below that of raw pixels.
MAX_ERROR_RATIO = 0.9
# Below this ratio a teacher outscores a student that is trained from scratch, so cross-validation is unnecessary.
LOW_ERROR_RATIO = 0.25
_LOGIT_SCORE_TOLERANCE = 0.1
_MAX_IMAGES = 1000
_MAX_CLASSES = 200
_THUMBNAIL_SIZE = 16
_READ_BATCH_SIZE = 64


class TeacherQuality(NamedTuple):
    """Triplet error rates: how often an anchor is nearer to a negative than to a positive. Chance level is 0.5.

    Attributes:
        teacher_error: The rate in the teacher's embedding.
        pixel_error: The rate in downsampled pixels.
    """

    teacher_error: float
    pixel_error: float

    @property
    def is_acceptable(self) -> bool:
        """Whether `teacher_error` is at most `MAX_ERROR_RATIO` times `pixel_error`."""
        return self.teacher_error <= MAX_ERROR_RATIO * self.pixel_error

    @property
    def has_low_error(self) -> bool:
        """Whether `teacher_error` is at most `LOW_ERROR_RATIO` times `pixel_error`."""
        return self.teacher_error <= LOW_ERROR_RATIO * self.pixel_error


def _compute_triplet_error(features: np.ndarray, labels: np.ndarray, example_weights: np.ndarray) -> float:
    """Returns the fraction of all triplets that the cosines of the centred features misorder. A tie counts as 0.5.

    A triplet's weight is the product of its `example_weights`. They also apply to the centring: the unweighted mean
    lies inside a dominant class, whose examples would then have unrelated directions.
    """
    features = features.reshape(len(features), -1).astype(np.float64)
    normalized_features = np.asarray(
        jax.jit(losses.unit)(features - np.average(features, 0, example_weights)), np.float64
    )
    pair_errors, pair_weights = [], []
    for anchor_index, similarities in enumerate(normalized_features @ normalized_features.T):
        is_positive = labels == labels[anchor_index]
        sort_indices = np.argsort(similarities[~is_positive])
        negative_similarities = similarities[~is_positive][sort_indices]
        cumulative_weights = np.cumulative_sum(example_weights[~is_positive][sort_indices], include_initial=True)
        is_positive[anchor_index] = False
        ranks = [np.searchsorted(negative_similarities, similarities[is_positive], side) for side in ("left", "right")]
        pair_errors.append(1 - cumulative_weights[ranks].mean(0) / cumulative_weights[-1])
        pair_weights.append(example_weights[anchor_index] * example_weights[is_positive])
    return float(np.average(np.concatenate(pair_errors), weights=np.concatenate(pair_weights)))


def _create_thumbnails(images: np.ndarray) -> np.ndarray:
    """Average-pools [N, H, W, C] images by the largest integer factors that leave `_THUMBNAIL_SIZE` pixels."""
    image_count, height, width, channel_count = images.shape
    y_factor, x_factor = (max(1, axis_length // _THUMBNAIL_SIZE) for axis_length in (height, width))
    images = images[:, : height // y_factor * y_factor, : width // x_factor * x_factor]
    return images.reshape(image_count, -1, y_factor, width // x_factor, x_factor, channel_count).mean(
        (2, 4), np.float32
    )


def evaluate_teacher(teacher_outputs: TeacherOutputs) -> TeacherQuality | None:
    """Compares the teacher's embedding with raw pixels, on at most 1,000 labelled images of at most 200 classes.

    If the sampled classes have unequal sizes, they are weighted equally.

    Args:
        teacher_outputs: The result of `study`.

    Returns:
        Both triplet error rates, or None if the data is multi-label or fewer than two classes have two images.
    """
    labelled_set = teacher_outputs.transfer_sets[0]
    if labelled_set.labels.ndim == 2:
        return None
    indices_by_class = group_indices_by_class(labelled_set.labels, len(teacher_outputs.classes))
    indices_by_class = [class_indices for class_indices in indices_by_class if len(class_indices) > 1]
    if len(indices_by_class) < 2:
        return None
    indices_by_class = indices_by_class[:: math.ceil(len(indices_by_class) / _MAX_CLASSES)]
    indices = np.concatenate(
        [class_indices[: _MAX_IMAGES // len(indices_by_class)] for class_indices in indices_by_class]
    )
    index_batches = np.array_split(indices, math.ceil(len(indices) / _READ_BATCH_SIZE))
    pixels = np.concatenate([_create_thumbnails(labelled_set.images[batch_indices]) for batch_indices in index_batches])
    labels = labelled_set.labels[indices]
    example_weights = compute_example_weights(labels, len(teacher_outputs.classes))
    return TeacherQuality(
        teacher_error=_compute_triplet_error(labelled_set.outputs["embedding"][indices], labels, example_weights),
        pixel_error=_compute_triplet_error(pixels, labels, example_weights),
    )


def has_inaccurate_logits(teacher_outputs: TeacherOutputs) -> bool:
    """Returns whether the teacher has logits for the classes, and they score 10 points below a probe on its embedding.

    That happens if its class names, such as "0" to "9", equal those of an unrelated data set or are in another order.

    Args:
        teacher_outputs: The result of `study`.
    """
    if not teacher_outputs.has_logits:
        return False
    labelled_set = teacher_outputs.transfer_sets[0]
    indices = sample_class_indices(labelled_set.labels, _MAX_IMAGES)
    labels, logits = (
        labelled_set.labels[indices],
        teacher_outputs.select_logits(labelled_set.outputs["logits"][indices]),
    )
    probe_score = compute_probe_score(labelled_set.outputs["embedding"][indices], labels, len(teacher_outputs.classes))
    return compute_selection_score(logits, labels) < probe_score - _LOGIT_SCORE_TOLERANCE
