"""The optional real images of the `data_free` recipe."""

import dataclasses
import logging
from typing import NamedTuple

import numpy as np

from kd_jax import amalgamate, data
from kd_jax.data.intensity import IntensityRange
from kd_jax.errors import format_name_list
from kd_jax.fingerprint import compute_fingerprint
from kd_jax.recipes.settings import SourceSettings
from kd_jax.recipes.steps import datasets
from kd_jax.recipes.steps.intensity import format_intensity_range, measure_intensity_range
from kd_jax.recipes.steps.transfer_data import load_transfer_images

logger = logging.getLogger(__name__)


class RealImages(NamedTuple):
    """The result of `load_real_images`.

    Attributes:
        test: The N images to score the student on, if any.
        is_duplicate: [N] booleans that mark duplicates of the teachers' training images.
        transfer_images: The [M, H, W, C] uint8 images to train on, if any.
        intensity_range: The range to save with the student.
    """

    test: data.Dataset | None
    is_duplicate: np.ndarray
    transfer_images: data.ArrayOrLazy | None
    intensity_range: IntensityRange | None


def load_real_images(
    settings: SourceSettings, transfer_name: str, ensemble: amalgamate.Ensemble, upstream_hashes: np.ndarray
) -> RealImages:
    """Decodes the evaluation images and the transfer images for `ensemble`, each in its source's range.

    The student's intensity range is that of the evaluation images, so that `predict` reproduces its score; otherwise
    that of the transfer images; otherwise that of the first teacher that has one.

    Args:
        settings: The evaluation source, which may be "".
        transfer_name: The source of the transfer images, or "".
        ensemble: The teachers.
        upstream_hashes: Hashes of the teachers' training images.
    """
    evaluation_source, test, is_duplicate, transfer_images, intensity_ranges = None, None, np.zeros(0, bool), None, []
    if settings.source:
        evaluation_source = datasets.open_source(settings)
        evaluation_split = _extract_evaluation_split(evaluation_source)
        evaluation_indices = data.select_evaluation_indices(evaluation_split, ensemble.labels, upstream_hashes)
        split_indices = data.SplitIndices(
            evaluation_split, ensemble.labels, evaluation_indices[:0], evaluation_indices[:0], evaluation_indices
        )
        intensity_ranges.append(measure_intensity_range(evaluation_source))
        (test,) = split_indices.read_datasets(
            dataclasses.replace(ensemble.geometry, intensity_range=intensity_ranges[0]), evaluation_indices
        )
        is_duplicate = split_indices.compute_test_duplicate_mask(upstream_hashes)
        _log_class_counts(test)
    if transfer_name:
        transfer_source = (
            evaluation_source
            if evaluation_source and transfer_name == settings.source
            else data.open_unlabelled(transfer_name)
        )
        transfer_images = load_transfer_images(transfer_source, evaluation_source, ensemble.geometry)
        intensity_ranges.append(measure_intensity_range(transfer_source))
    intensity_ranges += [teacher.preprocessing.geometry.intensity_range for teacher in ensemble.teachers]
    distinct_ranges = list(dict.fromkeys(filter(None, intensity_ranges)))
    if len(distinct_ranges) > 1:
        logger.warning(
            "WARNING: The images and the teachers have different intensity ranges: %s. "
            "The student uses the first range.",
            format_name_list(map(format_intensity_range, distinct_ranges)),
        )
    return RealImages(test, is_duplicate, transfer_images, next(iter(distinct_ranges), None))


def _extract_evaluation_split(source: data.Source) -> data.Source:
    """Returns a source of only the evaluation images, so that the training images are neither hashed nor decoded."""
    indices = data.get_evaluation_indices(source)
    if len(indices) == len(source):
        return source
    return dataclasses.replace(
        source,
        labels=source.labels[indices],
        splits=source.splits[indices],
        get_encoded_image=lambda index: source.get_encoded_image(int(indices[index])),
        content_hash=compute_fingerprint(source.content_hash, indices),
        files=[source.files[index] for index in indices] if source.files else (),
    )


def _log_class_counts(test: data.Dataset) -> None:
    image_counts = test.labels.sum(0) if test.multi_label else np.bincount(test.labels, minlength=len(test.classes))
    logger.info("%s test images; %s", f"{len(test):,}", datasets.format_counts(test.classes, image_counts))
