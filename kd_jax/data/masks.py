"""Segmentation sources, which pair images with masks."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from kd_jax.constants import IGNORE_INDEX
from kd_jax.data.image_cache import cache_decoded_arrays
from kd_jax.data.image_files import get_oriented_size, open_image
from kd_jax.data.images import DEFAULT_IMAGE_SIZE, Geometry, read_images_in_parallel, sample_evenly_spaced_indices
from kd_jax.data.lazy_array import ArrayOrLazy, LazyArray
from kd_jax.data.mask_classes import NO_BACKGROUND, VOC_CLASSES, MaskClasses, read_class_names, resolve_mask_classes
from kd_jax.data.mask_decoding import MASK_DECODER_VERSION, MaskEncoding, decode_mask, read_mask
from kd_jax.data.mask_layout import MaskLayout, find_mask_pairs
from kd_jax.data.source import Source, create_file_source, hash_file_metadata
from kd_jax.errors import UserError, format_name_list
from kd_jax.fingerprint import compute_fingerprint

_MIN_AREA_FRACTION = 0.01
_MASKS_PER_READ = 64
_MASK_SAMPLE_COUNT = 100


@dataclasses.dataclass(frozen=True)
class MaskFormat:
    """The detected format of the masks of a source. `str` gives a one-line description.

    Attributes:
        layout: The directory layout.
        encoding_counts: The number of sampled masks in each encoding, in decreasing order.
        classes: The meaning of the stored values.
    """

    layout: MaskLayout
    encoding_counts: Mapping[MaskEncoding, int]
    classes: MaskClasses

    def __str__(self) -> str:
        def describe_index(index: int) -> str:
            class_name = self.classes.stored_names.get(index)
            return "none" if index == NO_BACKGROUND else f"{index} ({class_name})" if class_name else str(index)

        encodings = ", ".join(
            f"{encoding} ({mask_count} sampled)" for encoding, mask_count in self.encoding_counts.items()
        )
        return (
            f"layout: {self.layout}; encoding: {encodings}; "
            f"background index: {describe_index(self.classes.background_index)}; "
            f"ignored indices: {', '.join(map(describe_index, self.classes.ignore_indices)) or 'none'}"
        )


@dataclasses.dataclass(frozen=True, eq=False)
class SegmentationSource:
    """Images with masks.

    Attributes:
        images: The images that have a mask, with their splits.
        masks: The mask file of each image.
        mask_classes: The meaning of the values stored in the mask files.
        layout: The directory layout.
    """

    images: Source
    masks: Sequence[str]
    mask_classes: MaskClasses
    layout: MaskLayout

    @property
    def classes(self) -> tuple[str, ...]:
        """The class name of each value that `read_masks` returns. Index 0 is always the background."""
        return self.mask_classes.names

    @functools.cached_property
    def labelled_images(self) -> Source:
        """`images` as a multi-label source, labelled by `compute_class_presence` of each mask at 64x64 pixels."""

        def read_presence(index: int) -> np.ndarray:
            mask = self.read_mask(index, (DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE))
            return compute_class_presence(mask[None], len(self.classes))[0]

        labels = np.array(read_images_in_parallel(read_presence, range(len(self.masks))), np.uint8)
        return dataclasses.replace(self.images, classes=self.classes, labels=labels)

    def read_mask(self, index: int, shape: tuple[int, ...]) -> np.ndarray:
        """Returns one mask as in `read_masks`, stretched to `shape` (H, W), without using the cache."""
        with open_image(self.images.get_encoded_image(index)) as image:
            image_shape = get_oriented_size(image)
        classes = self.mask_classes
        return read_mask(Path(self.masks[index]), image_shape, shape, classes.is_binary, classes.index_map)

    def read_masks(self, geometry: Geometry) -> LazyArray:
        """Decodes every mask, unless the cache already holds the result.

        Args:
            geometry: Gives the height and width to which masks are stretched.

        Returns:
            [N, H, W] uint8 indices into `classes`, with `IGNORE_INDEX` at ignored pixels.
        """
        shape, is_binary, index_map = geometry.shape[:2], self.mask_classes.is_binary, self.mask_classes.index_map
        read_resized_mask = functools.partial(self.read_mask, shape=shape)
        content_hash = compute_fingerprint(
            self.images.content_hash, hash_file_metadata(self.masks), is_binary, index_map, MASK_DECODER_VERSION
        )
        return cache_decoded_arrays(
            f"{self.images.name} masks", content_hash, len(self.masks), shape, read_resized_mask
        )

    def detect_mask_format(self) -> MaskFormat:
        """Returns the layout, the special indices, and the encodings of up to 100 evenly spaced masks."""

        def detect_encoding(index: int) -> MaskEncoding:
            with open_image(Path(self.masks[index])) as image:
                return decode_mask(image, self.mask_classes.is_binary)[1]

        indices = sample_evenly_spaced_indices(len(self.masks), _MASK_SAMPLE_COUNT)
        encoding_counts = collections.Counter(read_images_in_parallel(detect_encoding, indices))
        return MaskFormat(self.layout, dict(encoding_counts.most_common()), self.mask_classes)


def open_segmentation_source(
    source_spec: str | Path, *, background_index: int | None = None, ignore_index: int | None = None
) -> SegmentationSource:
    """Lists a directory of images and masks.

    Line i of ROOT/classes.txt names mask value i. Without that file, a PASCAL VOC directory has the VOC classes.
    Other masks are binary, unless one of the two indices is set: each stored value is then a class of that name.

    Args:
        source_spec: A directory in one of the layouts of `find_mask_pairs`.
        background_index: The stored value of the background, or -1 if there is none. The default is the class named
            "background"; otherwise none if a class other than 0 is named "void", "unlabelled" or "ignore";
            otherwise 0.
        ignore_index: The stored value of pixels that are neither trained on nor scored, in addition to 255.
            The default is every class with one of those three names, except the background.

    Returns:
        The source, whose masks are renumbered on reading so that the background is 0 and ignored pixels are 255.

    Raises:
        UserError: If the layout or an index is invalid, or if the background and ignored values are ambiguous.
    """
    source_directory = Path(source_spec).expanduser()
    if not str(source_spec) or not source_directory.is_dir():
        raise UserError(f"The directory of images and masks, {str(source_spec)!r}, does not exist.")
    layout, mask_pairs = find_mask_pairs(source_directory)
    mask_files = [mask_pair.mask for mask_pair in mask_pairs]
    if (source_directory / "classes.txt").exists():
        stored_names = dict(enumerate(read_class_names(source_directory / "classes.txt")))
    elif layout is MaskLayout.VOC:
        stored_names = dict(enumerate(VOC_CLASSES))
    elif background_index is not None or ignore_index is not None:
        stored_names = {stored_value: str(stored_value) for stored_value in _list_stored_values(mask_files)}
    else:
        if layout is MaskLayout.SPLITS:
            _validate_binary_masks(source_directory, mask_files)
        stored_names = {0: "background", 1: "object"}
    images = create_file_source(
        str(source_directory),
        [mask_pair.image for mask_pair in mask_pairs],
        [""] * len(mask_pairs),
        [mask_pair.split for mask_pair in mask_pairs],
    )
    mask_classes = resolve_mask_classes(stored_names, background_index, ignore_index)
    return SegmentationSource(images, mask_files, mask_classes, layout)


def _list_stored_values(mask_files: Sequence[str]) -> list[int]:
    def read_stored_values(index: int) -> np.ndarray:
        with open_image(Path(mask_files[index])) as image:
            return np.unique(decode_mask(image, is_binary=False)[0]).astype(int)

    return np.unique(np.concatenate(read_images_in_parallel(read_stored_values, range(len(mask_files))))).tolist()


def _validate_binary_masks(source_directory: Path, mask_files: Sequence[str]) -> None:
    """Rejects masks of several unnamed classes, in which 0 may be an object and another value void, as in CamVid."""

    def read_class_indices(index: int) -> set[int]:
        with open_image(Path(mask_files[index])) as image:
            if decode_mask(image, is_binary=True)[1] in (MaskEncoding.BINARY, MaskEncoding.ALPHA):
                return set()
            return set(np.unique(decode_mask(image, is_binary=False)[0]).tolist())

    indices = sample_evenly_spaced_indices(len(mask_files), _MASK_SAMPLE_COUNT)
    stored_values = set().union(*read_images_in_parallel(read_class_indices, indices))
    if len(stored_values - {0, IGNORE_INDEX}) > 1:
        raise UserError(
            f"The masks in {source_directory} contain the values {format_name_list(sorted(stored_values))}, and "
            f"there is no classes.txt. Add one, or set data.background_index ({NO_BACKGROUND} for none) and "
            f"data.ignore_index (CamVid needs {NO_BACKGROUND} and 11)."
        )


def compute_class_presence(masks: ArrayOrLazy, num_classes: int, min_area: float = _MIN_AREA_FRACTION) -> np.ndarray:
    """Finds the classes that each mask is an example of.

    Args:
        masks: [N, H, W] uint8 class indices.
        num_classes: The number of classes, including the background.
        min_area: The fraction of a mask that a class must cover. With 0, one pixel suffices.

    Returns:
        [N, num_classes] booleans.

    Raises:
        UserError: If a mask holds a value that is neither a class index nor `IGNORE_INDEX`.
    """
    chunks = (masks[start : start + _MASKS_PER_READ] for start in range(0, len(masks), _MASKS_PER_READ))
    pixel_counts = np.stack([np.bincount(mask.ravel(), minlength=256) for chunk in chunks for mask in chunk])
    if invalid_values := sorted({*np.flatnonzero(pixel_counts.any(0)).tolist()} - {*range(num_classes), IGNORE_INDEX}):
        raise UserError(
            f"The masks contain the values {format_name_list(invalid_values, 5)}, but there are only {num_classes} "
            "classes. Add them to classes.txt, or set data.ignore_index."
        )
    return pixel_counts[:, :num_classes] >= max(min_area * masks.shape[1] * masks.shape[2], 1)
