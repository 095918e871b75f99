"""Summaries of a source and of its splits, for display."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from kd_jax.data.classes import remap_labels
from kd_jax.data.depth_mismatch import describe_source_depth_mismatch
from kd_jax.data.image_files import get_oriented_size, open_image
from kd_jax.data.image_hashes import compute_image_hashes
from kd_jax.data.images import choose_geometry, read_images_in_parallel, sample_evenly_spaced_indices
from kd_jax.data.masks import SegmentationSource
from kd_jax.data.source import SPLITS, Source
from kd_jax.data.splits import SplitIndices
from kd_jax.errors import format_name_list

_MAX_SIZE_SAMPLES = 2000
_LABEL_TYPE_NAMES = {"single": "single-label", "multi": "multi-label", "mask": "masks"}


@dataclasses.dataclass(frozen=True)
class SourceSummary:
    """The detection result and statistics of a source. `dataclasses.asdict` of it is JSON-serializable.

    Attributes:
        name: The path or dataset name.
        layout: The storage layout.
        label_type: "single", "multi" or "mask".
        classes: The class names, in label order.
        evidence: One sentence per decision that detection made.
        warnings: One sentence per group of files or rows that was skipped, and one if bit depths are mixed.
        split_counts: The image count of each split that the source defines.
        class_counts: For each of those splits, the image count of each class. With masks, an image counts for
            each class that covers 1% of it.
        duplicates_within_splits: For each split, the number of images that repeat an earlier image of that split.
        duplicates_across_splits: `[split][earlier_split]` is the number of images of `split` that also occur in
            `earlier_split`, in the order train, val, test.
        conflicting_duplicate_count: The number of distinct images that occur with different labels.
        image_sizes: (height, width, count) entries, most frequent first, for up to 2,000 evenly spaced images.
        intensity_range: The stored values that become 0 and 255, or None for 8-bit images.
        mask_format: The layout, encodings and special indices of the masks. Empty for a source without masks.
    """

    name: str
    layout: str
    label_type: str
    classes: tuple[str, ...]
    evidence: tuple[str, ...]
    warnings: tuple[str, ...]
    split_counts: dict[str, int]
    class_counts: dict[str, dict[str, int]]
    duplicates_within_splits: dict[str, int]
    duplicates_across_splits: dict[str, dict[str, int]]
    conflicting_duplicate_count: int
    image_sizes: tuple[tuple[int, int, int], ...]
    intensity_range: tuple[float, float] | None
    mask_format: str = ""


def _count_classes(labels: np.ndarray, classes: Sequence[str]) -> dict[str, int]:
    image_counts = labels.sum(0) if labels.ndim == 2 else np.bincount(labels, minlength=len(classes))
    return dict(zip(classes, image_counts.tolist()))


def _count_image_sizes(source: Source) -> tuple[tuple[int, int, int], ...]:
    def read_size(index: int) -> tuple[int, int]:
        with open_image(source.get_encoded_image(index)) as image:
            return get_oriented_size(image)

    indices = sample_evenly_spaced_indices(len(source), _MAX_SIZE_SAMPLES)
    size_counts = collections.Counter(read_images_in_parallel(read_size, indices))
    return tuple((height, width, image_count) for (height, width), image_count in size_counts.most_common())


def _count_conflicting_duplicates(hashes: np.ndarray, labels: np.ndarray) -> int:
    distinct_examples = {(image_hash, label.tobytes()) for image_hash, label in zip(hashes.tolist(), labels)}
    return sum(
        label_count > 1
        for label_count in collections.Counter(image_hash for image_hash, _ in distinct_examples).values()
    )


def summarize_source(source: Source) -> SourceSummary:
    """Returns the detection result of a source with its counts, duplicates and image sizes.

    Finding duplicates decodes every image, unless the hashes are cached.
    """
    hashes = compute_image_hashes(source)
    split_hashes = {split: hashes[source.splits == split] for split in source.split_counts}
    splits = list(split_hashes)
    intensity_range = choose_geometry(source.get_encoded_image, len(source)).intensity_range
    depth_mismatch = describe_source_depth_mismatch(source, intensity_range)
    return SourceSummary(
        name=source.name,
        layout=source.layout,
        label_type=source.label_type,
        classes=source.classes,
        evidence=source.evidence,
        warnings=(*source.warnings, depth_mismatch) if depth_mismatch else source.warnings,
        split_counts=source.split_counts,
        class_counts={split: _count_classes(source.labels[source.splits == split], source.classes) for split in splits},
        duplicates_within_splits={
            split: len(image_hashes) - len(np.unique(image_hashes)) for split, image_hashes in split_hashes.items()
        },
        duplicates_across_splits={
            split: {
                earlier_split: int(np.isin(split_hashes[split], split_hashes[earlier_split]).sum())
                for earlier_split in splits[:index]
            }
            for index, split in enumerate(splits)
            if index
        },
        conflicting_duplicate_count=_count_conflicting_duplicates(hashes, source.labels),
        image_sizes=_count_image_sizes(source),
        intensity_range=intensity_range,
    )


def summarize_segmentation_source(source: SegmentationSource) -> SourceSummary:
    """Returns the summary of a source's images, with the classes and the format of its masks."""
    return dataclasses.replace(
        summarize_source(source.labelled_images),
        layout=str(source.layout),
        label_type="mask",
        evidence=("An image counts for each class that covers at least 1% of its mask.",),
        mask_format=str(source.detect_mask_format()),
    )


def _format_counts(image_counts: Mapping[str, int], max_entry_count: int) -> str:
    return format_name_list(
        (f"{group_name} ({image_count:,})" for group_name, image_count in image_counts.items()), max_entry_count
    )


def format_class_counts(split_indices: SplitIndices, max_classes: int = 10) -> str:
    """Formats the split sizes, and the classes with their training image counts, as one line.

    Args:
        split_indices: The result of `split_source`.
        max_classes: The number of classes to name. For more classes, the range of the counts is added.

    Returns:
        A line such as "80 train, 20 test images; 2 classes (training images): cat (50), dog (30)".
    """
    class_counts = _count_classes(
        remap_labels(split_indices.source, split_indices.classes)[split_indices.train], split_indices.classes
    )
    split_sizes = zip(SPLITS, map(len, (split_indices.train, split_indices.val, split_indices.test)))
    class_description = "classes, multi-label" if split_indices.source.label_type == "multi" else "classes"
    line = (
        f"{', '.join(f'{image_count:,} {split}' for split, image_count in split_sizes if image_count)} images; "
        f"{len(class_counts):,} {class_description} (training images): {_format_counts(class_counts, max_classes)}"
    )
    if len(class_counts) > max_classes:
        line += f"; {min(class_counts.values()):,} to {max(class_counts.values()):,} per class"
    return line


def format_source_summary(summary: SourceSummary, max_classes: int = 20) -> str:
    """Formats a summary as lines of text that name at most `max_classes` classes per split."""
    duplicate_descriptions = [
        f"{image_count:,} within {split}"
        for split, image_count in summary.duplicates_within_splits.items()
        if image_count
    ]
    duplicate_descriptions += [
        f"{image_count:,} of {split} also in {earlier_split}"
        for split, overlap_counts in summary.duplicates_across_splits.items()
        for earlier_split, image_count in overlap_counts.items()
        if image_count
    ]
    if summary.conflicting_duplicate_count:
        duplicate_descriptions.append(f"{summary.conflicting_duplicate_count:,} with conflicting labels")
    size_counts = {f"{width}x{height}": image_count for height, width, image_count in summary.image_sizes}

    def format_split(split: str) -> str:
        return f"{summary.split_counts[split]:,} images: {_format_counts(summary.class_counts[split], max_classes)}"

    fields = [
        ("source", summary.name),
        ("layout", summary.layout),
        ("labels", f"{_LABEL_TYPE_NAMES[summary.label_type]}, {len(summary.classes):,} classes"),
        *((split, format_split(split)) for split in summary.split_counts),
        ("duplicates", ", ".join(duplicate_descriptions) or "none"),
        ("sizes", _format_counts(size_counts, 5)),
        ("intensity", "{:g} to {:g}".format(*summary.intensity_range) if summary.intensity_range else "8-bit"),
        ("masks", summary.mask_format),
        *(("evidence", evidence_message) for evidence_message in summary.evidence),
        *(("warning", warning_message) for warning_message in summary.warnings),
    ]
    return "\n".join(f"{field_name:<11}{field_value}" for field_name, field_value in fields if field_value)
