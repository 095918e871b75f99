"""Selecting and reading the labelled data of a recipe."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from kd_jax import data
from kd_jax.data.image_hashes import compute_training_hashes
from kd_jax.errors import UserError, format_name_list
from kd_jax.inference.held_out import TrainingClasses
from kd_jax.recipes.settings import SourceSettings, SplitSettings
from kd_jax.recipes.steps.intensity import format_intensity_range

logger = logging.getLogger(__name__)

_MAX_LOGGED_CLASSES = 10


def open_source(settings: SourceSettings) -> data.Source:
    """Opens `settings.source`, and logs its warnings, its layout and the evidence for it."""
    source = data.open_source(settings.source, settings.options)
    logger.info(" ".join([f"Source: {source.name} (layout: {source.layout}).", *source.evidence]))
    return source


def format_counts(classes: Sequence[str], image_counts: np.ndarray) -> str:
    """Returns text such as "2 classes: cat (50), dog (30)", for splits that `data.split_source` did not create."""
    class_descriptions = (
        f"{class_name} ({image_count:,})" for class_name, image_count in zip(classes, image_counts.tolist())
    )
    return f"{len(classes):,} classes: {format_name_list(class_descriptions, _MAX_LOGGED_CLASSES)}"


def select_splits(settings: SplitSettings, run_seed: int, upstream_hashes: np.ndarray) -> data.SplitIndices:
    """Opens `settings.source` and splits it, and logs the classes with their image counts.

    Args:
        settings: The source, the classes and the split sizes.
        run_seed: The seed of the split if `settings.seed` is None.
        upstream_hashes: [N] hashes of images that must not be used for validation or testing.
    """
    split_indices = data.split_source(
        open_source(settings),
        classes=settings.classes,
        ways=settings.ways,
        per_class=settings.per_class,
        validation=settings.validation,
        test=settings.test,
        seed=run_seed if settings.seed is None else settings.seed,
        known=upstream_hashes,
    )
    if settings.test and not len(split_indices.test):
        raise UserError(
            f"{split_indices.source.name} has no test image of the selected classes, and too few images to hold out "
            f"config.data.test={settings.test}."
        )
    logger.info(data.format_class_counts(split_indices))
    return split_indices


def select_final_fit(split_indices: data.SplitIndices) -> tuple[data.SplitIndices | None, list[str]]:
    """Moves the validation images, and test images that were sampled from the training split, into training.

    Returns:
        The enlarged splits, and a note with the added image count; or None and no note if there is no image to add.
    """
    added_indices = np.concatenate(
        [split_indices.val, split_indices.test[split_indices.source.splits[split_indices.test] == "train"]]
    )
    if not len(added_indices):
        return None, []
    train_indices = np.sort(np.concatenate([split_indices.train, added_indices]))
    note = (
        f"The saved model was retrained with {len(added_indices):,} held-out images added. "
        "The metrics were computed before retraining."
    )
    return dataclasses.replace(split_indices, train=train_indices, val=added_indices[:0], test=added_indices[:0]), [
        note
    ]


def collect_training_hashes(*trained_split_indices: data.SplitIndices) -> np.ndarray:
    """Returns the [N] pixel hashes and byte hashes of the training images of all `trained_split_indices`."""
    return np.concatenate(
        [compute_training_hashes(split_indices.source, split_indices.train) for split_indices in trained_split_indices]
    )


def list_training_classes(source_classes: Sequence[str], training_classes: Sequence[str]) -> TrainingClasses:
    """Returns the `training_classes` classes, and the other `source_classes` as held out."""
    return TrainingClasses(tuple(training_classes), tuple(sorted(set(source_classes) - set(training_classes))))


def choose_decode_geometry(model_geometry: data.Geometry, split_indices: data.SplitIndices) -> data.Geometry:
    """Returns `model_geometry`, or the images' native geometry if they are small enough to upsample on the device.

    In both cases, `intensity_range` is that of the images.
    """
    native_geometry = split_indices.choose_geometry(resize=model_geometry.resize)
    max_area = min(data.DEFAULT_IMAGE_SIZE**2 * 0.9, model_geometry.height * model_geometry.width)
    has_same_aspect_ratio = (
        native_geometry.height * model_geometry.width == native_geometry.width * model_geometry.height
    )
    if native_geometry.height * native_geometry.width < max_area and has_same_aspect_ratio:
        return native_geometry
    return dataclasses.replace(model_geometry, intensity_range=native_geometry.intensity_range)


def read_splits(split_indices: data.SplitIndices, model_geometry: data.Geometry) -> data.Splits:
    """Decodes the selected images for a model whose input has `model_geometry`."""
    return split_indices.read(choose_decode_geometry(model_geometry, split_indices))


def describe_splits(splits: data.Splits, geometry: data.Geometry) -> str:
    """Returns the note that gives the class count, the split sizes and the model's input `geometry`."""
    train, val, test = splits
    label_kind = "labels (multi-label)" if train.multi_label else "classes"
    conversion_text = geometry.resize
    if geometry.intensity_range:
        conversion_text += f", intensities from {format_intensity_range(geometry.intensity_range)}"
    return (
        f"Data: {len(train.classes)} {label_kind}; {len(train):,} images for training, {len(val):,} for validation and "
        f"{len(test):,} for testing, at {geometry.height}x{geometry.width}x{geometry.channels} ({conversion_text})."
    )
