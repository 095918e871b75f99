"""Splitting the classes and the images of a segmentation source."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from kd_jax import data
from kd_jax.data.class_splits import CLOTHING_CLASSES, get_fold_classes
from kd_jax.data.duplicates import drop_leaked_indices
from kd_jax.errors import UserError
from kd_jax.recipes.settings import AugmentSettings

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SegmentationDataSettings(AugmentSettings):
    """The `data` group of the `few_shot_segmentation` recipe."""

    source: str
    background_index: int | None
    ignore_index: int | None
    classes: tuple[str, ...]
    test_classes: tuple[str, ...]
    folds: str
    test: float
    min_area: float
    size: int

    def __post_init__(self) -> None:
        if not 0 < self.test < 1:
            raise UserError(f"config.data.test must be in (0, 1), got {self.test}.")
        if not 0 <= self.min_area < 1:
            raise UserError(f"config.data.min_area must be in [0, 1), got {self.min_area}.")


def open_source(settings: SegmentationDataSettings) -> data.SegmentationSource:
    """Opens `settings.source`, and logs the format of its masks."""
    source = data.open_segmentation_source(
        settings.source, background_index=settings.background_index, ignore_index=settings.ignore_index
    )
    logger.info("Source: %s (%s)", source.images.name, source.detect_mask_format())
    return source


def split_classes(
    source_classes: tuple[str, ...], settings: SegmentationDataSettings, fold: int
) -> tuple[Sequence[str], Sequence[str]]:
    """Returns the training and test classes. The fold's classes stay held out even if `test_classes` is set.

    Args:
        source_classes: The source's class names, with the background first.
        settings: The requested `classes` and `test_classes`, and the `folds` scheme.
        fold: The index of the held-out fold.
    """
    foreground_classes = source_classes[1:]
    default_classes = CLOTHING_CLASSES if set(CLOTHING_CLASSES) <= set(foreground_classes) else foreground_classes
    selected_classes = (
        data.choose_classes(foreground_classes, settings.classes) if settings.classes else default_classes
    )
    held_out_classes = get_fold_classes(selected_classes, fold, settings.folds)
    test_classes = (
        data.choose_classes(foreground_classes, settings.test_classes) if settings.test_classes else held_out_classes
    )
    train_classes = [
        class_name for class_name in selected_classes if class_name not in (*held_out_classes, *test_classes)
    ]
    if not train_classes or not test_classes:
        raise UserError(
            f"config.fold={fold} leaves no training class or no test class among the {len(selected_classes)} "
            "classes. List the classes in classes.txt, the background first."
        )
    return train_classes, test_classes


def split_images(
    source: data.Source, test_fraction: float, seed: int, upstream_hashes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the training images and of the test images, which exclude duplicates of the former.

    Args:
        source: The images and masks. If it has a training split, testing uses its test or else its validation split.
        test_fraction: The fraction of the images to sample for testing otherwise.
        seed: The seed of that sample.
        upstream_hashes: [N] hashes of the backbone's training images, which are excluded from testing too.
    """
    if "train" in source.split_counts and len(source.split_counts) > 1:
        train_indices, test_indices = np.flatnonzero(source.splits == "train"), data.get_evaluation_indices(source)
    else:
        permutation = np.random.default_rng(seed).permutation(len(source))
        test_indices, train_indices = np.split(permutation, [round(test_fraction * len(source))])
    hashes = data.compute_image_hashes(source)
    duplicate_indices = test_indices[data.compute_duplicate_mask(source, test_indices, train_indices, upstream_hashes)]
    return train_indices, drop_leaked_indices(test_indices, hashes, hashes[duplicate_indices], "test")
