"""Finding images that occur more than once, by the hashes of their decoded pixels."""

import logging

import numpy as np

from kd_jax.data.image_hashes import EMPTY_HASHES, compute_image_hashes, match_image_hashes
from kd_jax.data.source import Source

logger = logging.getLogger(__name__)


def compute_duplicate_mask(
    source: Source,
    indices: np.ndarray,
    train_indices: np.ndarray | None = None,
    upstream_hashes: np.ndarray = EMPTY_HASHES,
) -> np.ndarray:
    """Marks the images that duplicate a training image.

    Args:
        source: The source that both index arrays refer to.
        indices: [M] indices of the images to check.
        train_indices: The indices of the training images. By default, the source's predefined training split.
        upstream_hashes: Hashes of further training images, such as those of a teacher or a saved model.

    Returns:
        [M] booleans, aligned with `indices`.
    """
    hashes = compute_image_hashes(source)
    training_hashes = hashes[source.splits == "train" if train_indices is None else train_indices]
    return np.isin(hashes[indices], training_hashes) | match_image_hashes(source, upstream_hashes)[indices]


def drop_leaked_indices(
    indices: np.ndarray, hashes: np.ndarray, training_hashes: np.ndarray, split_name: str, keep_all: bool = False
) -> np.ndarray:
    """Excludes images that duplicate a training image, and logs a warning with their count.

    Args:
        indices: [M] source indices of a validation or test split.
        hashes: [N] hashes of all images of the source.
        training_hashes: The hashes of the training images.
        split_name: The name of the split, for the warning.
        keep_all: Log the warning, but exclude nothing.

    Returns:
        The remaining indices, or all `indices` if `keep_all` is set or none would remain.
    """
    is_leaked = np.isin(hashes[indices], training_hashes)
    if is_leaked.any() and (keep_all or is_leaked.all()):
        message = "WARNING: %d of the %d %s images duplicate training images, so metrics are inflated by data leakage."
        logger.warning(message, is_leaked.sum(), len(indices), split_name)
        return indices
    if is_leaked.any():
        logger.warning("Excluded %d %s images that duplicate training images.", is_leaked.sum(), split_name)
    return indices[~is_leaked]


def find_disjoint_indices(source: Source, other_source: Source, other_indices: np.ndarray) -> np.ndarray:
    """Returns the training indices of `source` whose images are not reserved by `other_source`.

    The reserved images are those at `other_indices`, and the validation and test splits of `other_source`.
    """
    reserved_indices = np.concatenate([other_indices, np.flatnonzero(other_source.splits != "train")])
    reserved_hashes = compute_image_hashes(other_source)[reserved_indices]
    return np.flatnonzero((source.splits == "train") & ~np.isin(compute_image_hashes(source), reserved_hashes))
