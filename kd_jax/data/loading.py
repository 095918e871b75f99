"""Loading a source as decoded datasets, for training or for evaluating a saved model."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kd_jax.data.classes import remap_labels
from kd_jax.data.dataset import Splits
from kd_jax.data.duplicates import drop_leaked_indices
from kd_jax.data.image_hashes import EMPTY_HASHES, compute_image_hashes, match_image_hashes
from kd_jax.data.source import Source
from kd_jax.data.sources.detection import open_source
from kd_jax.data.sources.options import DEFAULT_OPTIONS, SourceOptions
from kd_jax.data.splits import split_source
from kd_jax.errors import UserError, format_name_list

logger = logging.getLogger(__name__)


def load(
    source: str | Path | Source,
    *,
    side: int = 0,
    resize: str = "",
    options: SourceOptions = DEFAULT_OPTIONS,
    **split_arguments: Any,
) -> Splits:
    """Opens, splits and decodes a source.

    Args:
        source: A name or path as `open_source` takes it, or a source such as that of `create_array_source`.
        side: The height and width to decode at. 0 chooses them from the images.
        resize: "crop", "pad" or "stretch". Empty chooses from the images.
        options: Overrides for source detection.
        **split_arguments: The keyword arguments of `split_source`.

    Returns:
        The training, validation and test datasets.
    """
    split_indices = split_source(
        source if isinstance(source, Source) else open_source(source, options), **split_arguments
    )
    return split_indices.read(split_indices.choose_geometry(side, resize))


def get_evaluation_indices(source: Source) -> np.ndarray:
    """Returns the indices of the test split, or else of the validation split, or else of all images."""
    return np.flatnonzero(source.splits == next(split for split in ("test", "val", "train") if split in source.splits))


def select_evaluation_indices(
    source: Source, classes: Sequence[str], upstream_hashes: np.ndarray = EMPTY_HASHES
) -> np.ndarray:
    """Returns the `get_evaluation_indices` that a model can be scored on.

    Args:
        source: The source to evaluate on.
        classes: The model's classes. Images of other classes are skipped, with a warning.
        upstream_hashes: The hashes of the model's training images, which are excluded unless the source has a
            predefined test split.
    """
    all_indices, labels = get_evaluation_indices(source), remap_labels(source, classes)
    indices = all_indices[labels[all_indices] >= 0] if labels.ndim == 1 else all_indices
    if not len(indices) or not set(classes) & set(source.classes):
        raise UserError(f"{source.name} has none of the model's classes, which are {format_name_list(classes)}.")
    if skipped_count := len(all_indices) - len(indices):
        skipped_classes = format_name_list(
            (class_name for class_name in source.classes if class_name not in classes), 5
        )
        logger.warning(
            "Skipped %d images of classes that are not among the model's classes: %s", skipped_count, skipped_classes
        )
    if not len(upstream_hashes):
        return indices
    hashes = compute_image_hashes(source)
    return drop_leaked_indices(
        indices, hashes, hashes[match_image_hashes(source, upstream_hashes)], "test", keep_all="test" in source.splits
    )
