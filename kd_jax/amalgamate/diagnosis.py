"""Evaluation of a data-free run on generated images only."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from kd_jax import parallel, zoo
from kd_jax.amalgamate.ensemble import Ensemble
from kd_jax.amalgamate.generator import BoundGenerator, ConcatenatedGenerator
from kd_jax.data import ArrayOrLazy

# The thresholds of mode collapse.
_MIN_DIVERSITY, _MIN_BALANCE, _MAX_LABEL_FRACTION = 0.01, 0.5, 0.95
# Differs from any likely training seed, so that the evaluation's images are not training images.
_EVALUATION_SEED = 2**31 - 1

_generate_images = parallel.jit(lambda generator, key, batch_size: generator(key, batch_size).images, static_argnums=2)


class Diagnosis(NamedTuple):
    """The result of `diagnose`.

    Attributes:
        images: The [N, H, W, C] uint8 images.
        logits: The ensemble's [N, num_labels] logits for them.
        label_frequencies: [num_labels] fractions of the images for which the ensemble predicts each label.
        balance: The perplexity of the predicted labels divided by `num_labels`. It is 1 if they are uniform.
        diversity: The mean over pixels, scaled to [0, 1], of the standard deviation across images.
        agreement: The fraction of images on which the student predicts the ensemble's label. For multi-label
            teachers, the micro-averaged F1 score of the student's labels against the ensemble's.
    """

    images: np.ndarray
    logits: np.ndarray
    label_frequencies: np.ndarray
    balance: float
    diversity: float
    agreement: float

    @property
    def collapse(self) -> str:
        """The kind of mode collapse: "one image", "one label", "few labels", or "" if there is none."""
        if self.diversity < _MIN_DIVERSITY:
            return "one image"
        if (
            len(self.label_frequencies) > 1
            and self.label_frequencies.max() > _MAX_LABEL_FRACTION * self.label_frequencies.sum()
        ):
            return "one label"
        return "few labels" if self.balance < _MIN_BALANCE else ""


def _merge_with_and_without_gate(ensemble: Ensemble, images: Array) -> tuple[Array, Array]:
    teacher_outputs, uncalibrated_ensemble = ensemble.apply_teachers(images), dataclasses.replace(ensemble, gate=None)
    return ensemble.merge_outputs(teacher_outputs), uncalibrated_ensemble.merge_outputs(teacher_outputs)


def compute_logits_with_and_without_gate(ensemble: Ensemble, images: ArrayOrLazy) -> tuple[np.ndarray, np.ndarray]:
    """Returns `compute_ensemble_logits` of `ensemble` and of its uncalibrated teachers, from one forward pass."""
    batch_size = zoo.choose_inference_batch_size(ensemble.geometry.shape)
    inference_ensemble = ensemble.convert_to_float32().fold_batch_norm()
    return zoo.map_batches(_merge_with_and_without_gate, inference_ensemble, images, batch_size)


def compute_ensemble_logits(ensemble: Ensemble, images: ArrayOrLazy) -> np.ndarray:
    """Returns [N, num_labels] logits for [N, H, W, C] uint8 images, always computed in float32."""
    return compute_logits_with_and_without_gate(ensemble, images)[0]


def sample_images(
    generator: BoundGenerator | ConcatenatedGenerator, batch_size: int, min_image_count: int = 1024
) -> np.ndarray:
    """Generates images from fixed keys that training does not use.

    Args:
        generator: The trained generator.
        batch_size: The batch size that it was trained with, since it normalizes by batch statistics.
        min_image_count: The minimum number of images. It is rounded up to whole batches of each generator.

    Returns:
        [N, H, W, C] uint8 images.
    """
    generator_count = len(generator.generators) if isinstance(generator, ConcatenatedGenerator) else 1
    generator = parallel.replicate(generator)
    keys = jax.random.split(
        jax.random.key(_EVALUATION_SEED), math.ceil(min_image_count / (batch_size * generator_count))
    )
    batches = [parallel.gather(_generate_images(generator, key, batch_size)) for key in keys]
    return np.round(np.concatenate(batches) * 255).astype(np.uint8)


def _predict_labels(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    """Returns an [N, num_labels] boolean mask of the predicted labels."""
    return logits > 0 if multi_label else logits == logits.max(1, keepdims=True)


def diagnose(images: np.ndarray, ensemble: Ensemble, student: zoo.Model) -> Diagnosis:
    """Measures the diversity of generated images, and the student's agreement with the teachers on them.

    Args:
        images: [N, H, W, C] uint8 images, such as those of `sample_images`.
        ensemble: The teachers.
        student: A classifier of `ensemble.labels`.

    Returns:
        The metrics. `Diagnosis.collapse` reports mode collapse.
    """
    logits = compute_ensemble_logits(ensemble, images)
    teacher_labels = _predict_labels(logits, ensemble.multi_label)
    student_labels = _predict_labels(zoo.logits_of(student, images), ensemble.multi_label)
    frequencies = teacher_labels.sum(0)[teacher_labels.any(0)] / max(teacher_labels.sum(), 1)
    perplexity = np.exp(-np.sum(frequencies * np.log(frequencies))) if len(frequencies) else 0.0
    agreement = 2 * np.sum(teacher_labels & student_labels) / max(teacher_labels.sum() + student_labels.sum(), 1)
    return Diagnosis(
        images,
        logits,
        label_frequencies=teacher_labels.mean(0),
        balance=float(perplexity / len(ensemble.labels)),
        diversity=float(images.std(0, np.float32).mean() / 255),
        agreement=float(agreement),
    )
