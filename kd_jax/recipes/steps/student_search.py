"""Choosing a pretrained student and its input size within a size budget, by cross-validated linear probes."""

import logging
from typing import NamedTuple

import numpy as np

from kd_jax import data, zoo
from kd_jax.data.image_cache import read_decoded_rows
from kd_jax.errors import UserError
from kd_jax.recipes.settings import ImageSettings
from kd_jax.recipes.steps.classifier_training import MIN_PRETRAINED_SIZE_MB, cache_embeddings, compute_size_mb
from kd_jax.recipes.steps.datasets import choose_decode_geometry
from kd_jax.recipes.steps.initialization import match_input_to_images, open_default_model
from kd_jax.training import Stages
from kd_jax.training.cross_validation import compute_probe_score
from kd_jax.training.linear_probe import sample_class_indices

logger = logging.getLogger(__name__)

# In ascending order of size. Each is used without the hidden layer that it may have after pooling.
CANDIDATES = (
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/mobilenetv4_conv_small.e2400_r224_in1k",
    "timm/mobilenetv2_100.ra_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "timm/convnext_tiny.in12k_ft_in1k",
)
_SMALL_SIZE, _MEDIUM_SIZE, _LARGE_SIZE = 96, 128, 192
# The gain in score that justifies a larger input.
_MIN_SIZE_GAIN = 0.01
_MIN_SAMPLE_SIZE = 1000
_MIN_IMAGES_PER_CLASS = 4


class Candidate(NamedTuple):
    """A pretrained network at one input size.

    Attributes:
        name: The hub name.
        input_size: The input size in pixels.
        model: The network, with a head of zeros for the task's classes.
        score: The leave-one-out score of a linear probe on its embedding.
    """

    name: str
    input_size: int
    model: zoo.Model
    score: float


def sample_probe_indices(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Returns the indices of the training images on which probes are compared."""
    return sample_class_indices(labels, max(_MIN_SAMPLE_SIZE, _MIN_IMAGES_PER_CLASS * class_count))


def search_students(
    split_indices: data.SplitIndices, image_settings: ImageSettings, max_size_mb: float, stages: Stages
) -> tuple[Candidate | None, list[Candidate]]:
    """Probes the candidates at one input size, and then the best of them at other sizes.

    The smallest candidate over the budget is probed too, to show what a larger budget would give.

    Args:
        split_indices: The images and classes. Only training images are read.
        image_settings: The resize mode and crop, and the input size or 0 to choose it.
        max_size_mb: The budget for the float32 weights, including the head.
        stages: The cache of the embeddings.

    Returns:
        The best candidate within the budget, or None if there is none; and every candidate that was probed.
    """
    if max_size_mb < MIN_PRETRAINED_SIZE_MB:  # No candidate fits, so none is downloaded.
        return None, []
    class_count, labels = len(split_indices.classes), data.remap_labels(split_indices.source, split_indices.classes)
    indices = split_indices.train[sample_probe_indices(labels[split_indices.train], class_count)]
    candidates: list[Candidate] = []

    def score_candidate(model_name: str, model: zoo.Model, input_size: int) -> Candidate:
        model = match_input_to_images(model, split_indices, input_size, image_settings.resize, image_settings.crop)
        # The images are decoded once, at the largest size, and resized on the device.
        largest_model = match_input_to_images(
            model, split_indices, image_settings.size or _LARGE_SIZE, image_settings.resize, image_settings.crop
        )
        geometry = largest_model.preprocessing.geometry
        images = read_decoded_rows(
            split_indices.source, choose_decode_geometry(geometry, split_indices), indices, len(indices)
        )
        embedding = cache_embeddings(model, images, stages, f"{model_name} at {input_size} px")
        candidates.append(
            Candidate(model_name, input_size, model, compute_probe_score(embedding, labels[indices], class_count))
        )
        logger.info("A linear probe on %s at %d px scores %.1f%%.", model_name, input_size, 100 * candidates[-1].score)
        return candidates[-1]

    eligible_candidates: list[Candidate] = []
    for model_name in CANDIDATES:
        try:
            backbone = zoo.remove_hidden_layer(open_default_model(model_name))
            model = zoo.replace_head(backbone, split_indices.classes, multi_label=labels.ndim == 2)
            candidate = score_candidate(model_name, model, image_settings.size or _MEDIUM_SIZE)
        except UserError as error:
            if not eligible_candidates:
                raise
            logger.warning("WARNING: The candidate %s and all larger ones are skipped. %s", model_name, error)
            break
        if compute_size_mb(model) > max_size_mb:
            break
        eligible_candidates.append(candidate)
    if eligible_candidates and labels.ndim == 1 and np.bincount(labels[indices]).max() < 2:
        return eligible_candidates[-1], []  # Leave-one-out scoring requires a class with 2 images.
    best_candidate = max(eligible_candidates, key=lambda candidate: candidate.score, default=None)
    if best_candidate is None or image_settings.size:
        return best_candidate, candidates
    for input_size, min_gain in ((_LARGE_SIZE, _MIN_SIZE_GAIN), (_SMALL_SIZE, -_MIN_SIZE_GAIN)):
        candidate = score_candidate(best_candidate.name, best_candidate.model, input_size)
        if candidate.score > best_candidate.score + min_gain:
            return candidate, candidates
    return best_candidate, candidates
