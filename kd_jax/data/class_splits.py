"""Splitting the classes of a source, rather than its images, for meta-learning."""

from collections.abc import Sequence

import numpy as np

from kd_jax.data.classes import choose_classes
from kd_jax.data.published_splits import PUBLISHED_SPLITS
from kd_jax.data.source import SPLITS, Source
from kd_jax.errors import UserError, format_name_list, validate_choice

# The class counts of each published split, which identify its dataset.
_PUBLISHED_CLASS_COUNTS = {"vinyals": (1028, 172, 423), "cifar_fs": (64, 16, 20)}
CLOTHING_CLASSES = (
    *("bag", "blazer", "blouse", "coat", "dress", "hair", "jacket", "jeans", "pants", "purse"),
    *("scarf", "shirt", "shoes", "skin", "skirt", "stockings", "suit", "sweater", "t-shirt", "vest"),
)


def _choose_default_split(source: Source, ways: int, seed: int) -> tuple[str, list[list[str]]]:
    for published_name, class_counts in _PUBLISHED_CLASS_COUNTS.items():
        class_splits = [
            [class_name for class_name in source.classes if PUBLISHED_SPLITS[published_name](class_name) == split]
            for split in SPLITS
        ]
        if tuple(map(len, class_splits)) == class_counts:
            return published_name, class_splits
    class_splits = [
        [source.classes[label] for label in np.unique(source.labels[source.splits == split])] for split in SPLITS
    ]
    if class_splits[2] and sum(map(len, class_splits)) == len(source.classes):
        return "source", class_splits
    shuffled_classes = np.random.default_rng(seed).permutation(source.classes).tolist()
    test_count = max(ways, len(shuffled_classes) // 5)
    val_count = max(ways, len(shuffled_classes) // 7) if len(shuffled_classes) >= 4 * ways else 0
    return "drawn", [
        shuffled_classes[test_count + val_count :],
        shuffled_classes[test_count : test_count + val_count],
        shuffled_classes[:test_count],
    ]


def split_classes(
    source: Source, selections: Sequence[Sequence[str]], ways: int, seed: int
) -> tuple[str, list[tuple[str, ...]]]:
    """Splits the classes into disjoint training, validation and test classes.

    Args:
        source: A single-label source.
        selections: The `choose_classes` entries of each of the three splits. A split without entries gets its default
            classes, except those that are selected for another split.
        ways: The number of classes per episode, which is the minimum size of a sampled split.
        seed: The random seed of a sampled split.

    Returns:
        The origin of the default classes, and the sorted class names of each split. The origin is "vinyals" or
        "cifar_fs" (published splits), "source" (the source's splits have disjoint classes) or "drawn" (sampled).
    """
    if source.label_type == "multi":
        raise UserError(f"Few-shot classification needs one label per image, but {source.name} is multi-label.")
    selected_classes = [
        set(choose_classes(source.classes, selection_entries)) if selection_entries else set()
        for selection_entries in selections
    ]
    if overlapping_classes := [
        class_name
        for class_name in source.classes
        if sum(class_name in split_names for split_names in selected_classes) > 1
    ]:
        raise UserError(
            "Training, validation and test classes must be disjoint, "
            f"but overlap in {format_name_list(overlapping_classes, 5)}."
        )
    origin, default_splits = _choose_default_split(source, ways, seed)
    all_selected_classes = set().union(*selected_classes)
    # Sampling must not reserve classes for a split that has a selection.
    if all_selected_classes and origin == "drawn":
        remaining_classes = [
            class_name
            for split_names in default_splits[::-1]
            for class_name in split_names
            if class_name not in all_selected_classes
        ]
        test_count = max(ways, len(remaining_classes) // 5)
        if selected_classes[2]:
            test_count = 0
        elif selected_classes[0]:
            test_count = len(remaining_classes)
        default_splits = [remaining_classes[test_count:], [], remaining_classes[:test_count]]
    return origin, [
        tuple(sorted(selected_names or set(default_classes) - all_selected_classes))
        for selected_names, default_classes in zip(selected_classes, default_splits)
    ]


def get_fold_classes(classes: Sequence[str], fold: int, rule: str) -> tuple[str, ...]:
    """Returns the quarter of `classes` that a fold holds out.

    Args:
        classes: The foreground class names.
        fold: The fold index, from 0 to 3.
        rule: "interleaved" for every fourth class, or "consecutive" for a contiguous range.
    """
    if fold not in range(4):
        raise UserError(f"fold must be 0, 1, 2 or 3, got {fold}.")
    validate_choice("fold rule", rule, ("interleaved", "consecutive"))
    if rule == "interleaved":
        return tuple(classes[fold::4])
    return tuple(classes[fold * len(classes) // 4 : (fold + 1) * len(classes) // 4])
