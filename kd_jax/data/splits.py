"""Splitting the images of a source into training, validation and test sets."""

import dataclasses
import functools
import zlib
from collections.abc import Sequence

import numpy as np

from kd_jax.data.classes import choose_classes, remap_labels
from kd_jax.data.dataset import Dataset, Splits, group_indices_by_class
from kd_jax.data.duplicates import compute_duplicate_mask, drop_leaked_indices
from kd_jax.data.image_cache import read_decoded_rows
from kd_jax.data.image_hashes import EMPTY_HASHES, compute_image_hashes, match_image_hashes
from kd_jax.data.images import Geometry, choose_geometry
from kd_jax.data.source import SPLITS, Source
from kd_jax.errors import UserError, format_name_list

# By default, a validation split is sampled only if the median class has at least this many training images.
MIN_CLASS_SIZE_FOR_VALIDATION = 40
DEFAULT_VALIDATION_FRACTION = 0.1


@functools.lru_cache(8)
def _choose_source_geometry(source: Source, image_size: int, resize: str) -> Geometry:
    return choose_geometry(source.get_encoded_image, len(source), image_size, resize)


@dataclasses.dataclass(frozen=True, eq=False)
class SplitIndices:
    """The assignment of a source's images to splits. It holds no pixels, so it can be read at any geometry.

    Attributes:
        source: The source that the indices refer to.
        classes: The selected classes, in label order.
        train: The indices of the training images.
        val: The indices of the validation images.
        test: The indices of the test images.
    """

    source: Source
    classes: tuple[str, ...]
    train: np.ndarray
    val: np.ndarray
    test: np.ndarray

    def choose_geometry(self, image_size: int = 0, resize: str = "") -> Geometry:
        """Returns `choose_geometry` of the whole source, so that all selections from it share one image cache."""
        return _choose_source_geometry(self.source, image_size, resize)

    def read_datasets(self, geometry: Geometry, *index_arrays: np.ndarray) -> list[Dataset]:
        """Returns one dataset per array of source indices, decoded at `geometry`."""
        selected_count = len(self.train) + len(self.val) + len(self.test)
        labels = remap_labels(self.source, self.classes)
        return [
            Dataset(read_decoded_rows(self.source, geometry, indices, selected_count), labels[indices], self.classes)
            for indices in index_arrays
        ]

    def read(self, geometry: Geometry | None = None) -> Splits:
        """Returns the three splits, decoded at `geometry` or else at `self.choose_geometry()`."""
        return Splits(*self.read_datasets(geometry or self.choose_geometry(), self.train, self.val, self.test))

    def compute_test_duplicate_mask(self, upstream_hashes: np.ndarray = EMPTY_HASHES) -> np.ndarray:
        """Returns [len(test)] booleans that mark duplicates of a training image or of a hash in `upstream_hashes`."""
        return compute_duplicate_mask(self.source, self.test, self.train, upstream_hashes)


def _compute_split_size(example_count: int, fraction: float) -> int:
    """Returns `round(example_count * fraction)`, raised to 1 if `fraction > 0`, then capped at `example_count - 1`."""
    return min(max(round(example_count * fraction), int(fraction > 0)), max(example_count - 1, 0))


def _validate_split_arguments(
    source: Source, per_class: int, validation_fraction: float | None, test_fraction: float
) -> None:
    for parameter_name, fraction in (("validation", validation_fraction or 0), ("test", test_fraction)):
        if not 0 <= fraction < 1:
            raise UserError(f"{parameter_name} must be in [0, 1), got {fraction}.")
    if per_class < 0:
        raise UserError(f"per_class must be non-negative, got {per_class}.")
    if source.label_type == "multi" and per_class:
        raise UserError(f"per_class={per_class} needs single labels, but {source.name} is multi-label.")
    if source.layout == "image_files" and test_fraction:
        raise UserError(
            f"{source.name} has no class directories or label table, so each image is its own class and none can be "
            "held out for testing. Use the layout ROOT/CLASS/IMAGE."
        )


def _sample_classes(source: Source, class_selectors: Sequence[str | int], ways: int, seed: int) -> tuple[str, ...]:
    class_names = choose_classes(source.classes, class_selectors)
    if not 0 <= ways <= len(class_names):
        raise UserError(f"ways must be in [0, {len(class_names)}], the number of classes, got {ways}.")
    class_indices = np.random.default_rng(seed).permutation(len(class_names))[: ways or None]
    class_names = tuple(class_names[index] for index in sorted(class_indices))
    if source.label_type == "single" and len(class_names) < 2:
        raise UserError(
            f"A classifier requires at least 2 classes, but {source.name} has only {format_name_list(class_names)}."
        )
    return class_names


def _remove_training_duplicates(
    train_indices: np.ndarray, held_out_indices: np.ndarray, hashes: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Removes duplicates of held-out images from `train_indices` if every one has a duplicate and no class is emptied.

    Otherwise the caller drops the held-out duplicates, which maximizes the size of the training set.
    """
    if not np.isin(hashes[held_out_indices], hashes[train_indices]).all():
        return train_indices
    remaining_indices = train_indices[~np.isin(hashes[train_indices], hashes[held_out_indices])]
    keeps_classes = labels.ndim == 2 or set(labels[remaining_indices]) == set(labels[train_indices])
    return remaining_indices if len(remaining_indices) and keeps_classes else train_indices


def split_source(
    source: Source,
    *,
    classes: Sequence[str | int] = (),
    ways: int = 0,
    per_class: int = 0,
    validation: float | None = None,
    test: float = 0.2,
    seed: int = 0,
    exclude: Sequence[int] | np.ndarray = (),
    known: np.ndarray = EMPTY_HASHES,
) -> SplitIndices:
    """Assigns images to splits. A split that the source lacks is sampled from its training images, per class.

    A sampled split contains no duplicate of a training image, unless no other image exists. A predefined test
    split is kept complete, so that metrics are comparable with published ones.

    Args:
        source: The source to split.
        classes: A subset of the classes, as `choose_classes` takes it. Empty selects all.
        ways: The number of those classes to sample. 0 selects all.
        per_class: The number of labelled images per class, validation images included. 0 selects all.
        validation: The fraction of the labelled images for validation. By default 0.1 if the median class has
            `MIN_CLASS_SIZE_FOR_VALIDATION` images, and otherwise 0.
        test: The fraction of the images for testing, if the source has no test split.
        seed: The random seed. A class's sample does not depend on which other classes are selected.
        exclude: Indices of images that, with their duplicates, must not be used for training or validation.
        known: The hashes of a teacher's training images. Validation and test images are sampled from the others.

    Returns:
        The selected classes, and the ascending source indices of each split.
    """
    _validate_split_arguments(source, per_class, validation, test)
    class_names = _sample_classes(source, classes, ways, seed)
    labels = remap_labels(source, class_names)
    if labels.ndim == 1:
        indices_by_class = dict(zip(class_names, group_indices_by_class(labels, len(class_names))))
    else:
        indices_by_class = {"": np.arange(len(labels))}
    has_val, has_test = (split in source.splits for split in ("val", "test"))
    hashes = compute_image_hashes(source)
    is_excluded, is_upstream = np.isin(hashes, hashes[np.array(exclude, int)]), match_image_hashes(source, known)
    upstream_hashes = hashes[is_upstream]  # Stored hashes may be of encoded bytes, and `hashes` are of pixels.

    train_groups, val_groups, test_groups = [], [], []
    for class_name, indices in indices_by_class.items():
        indices = np.random.default_rng([seed, zlib.crc32(class_name.encode(errors="replace"))]).permutation(indices)
        train_indices, val_indices, test_indices = (indices[source.splits[indices] == split] for split in SPLITS)
        if not has_test:
            train_indices = train_indices[np.argsort(is_upstream[train_indices], kind="stable")]
            test_indices, train_indices = np.split(train_indices, [_compute_split_size(len(train_indices), test)])
        train_indices, val_indices = train_indices[~is_excluded[train_indices]], val_indices[~is_excluded[val_indices]]
        if not len(train_indices):
            raise UserError(f"The class {class_name!r} of {source.name} has no training image.")
        train_indices = train_indices[: per_class or None]
        # Validation images are taken from the end, so the teacher's training images are sorted first.
        train_groups.append(train_indices[np.argsort(~is_upstream[train_indices], kind="stable")])
        val_groups.append(val_indices)
        test_groups.append(test_indices)

    if validation is None:
        meets_min_class_size = np.median(list(map(len, train_groups))) >= MIN_CLASS_SIZE_FOR_VALIDATION
        validation = DEFAULT_VALIDATION_FRACTION if meets_min_class_size else 0.0
    should_sample_val = not has_val or per_class  # Predefined validation labels would exceed the per_class limit.
    if should_sample_val:
        val_groups = [group[len(group) - _compute_split_size(len(group), validation) :] for group in train_groups]
        train_groups = [group[: len(group) - len(val_indices)] for group, val_indices in zip(train_groups, val_groups)]
    train_indices, val_indices, test_indices = (
        np.sort(np.concatenate(split_groups)) for split_groups in (train_groups, val_groups, test_groups)
    )
    if not has_test:
        remaining_indices = _remove_training_duplicates(
            np.concatenate([train_indices, val_indices]), test_indices, hashes, labels
        )
        train_indices = train_indices[np.isin(train_indices, remaining_indices)]
        val_indices = val_indices[np.isin(val_indices, remaining_indices)]
    if should_sample_val:
        train_indices = _remove_training_duplicates(train_indices, val_indices, hashes, labels)
    val_indices = drop_leaked_indices(
        val_indices, hashes, np.concatenate([hashes[train_indices], upstream_hashes]), "validation"
    )
    if not has_test:
        test_indices = drop_leaked_indices(
            test_indices, hashes, np.concatenate([hashes[train_indices], hashes[val_indices], upstream_hashes]), "test"
        )
    return SplitIndices(source, class_names, train_indices, val_indices, test_indices)
