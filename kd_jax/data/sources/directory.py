"""Sources whose classes and splits are given by directory or file names."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from kd_jax.data.source import (
    Source,
    create_file_source,
    find_images,
    is_hidden,
    is_image,
    list_subdirectories,
    normalize_name,
)
from kd_jax.data.sources.options import SourceOptions
from kd_jax.data.sources.split_names import SPLIT_NAMES, parse_split_name
from kd_jax.errors import UserError, format_name_list

OMNIGLOT_SUBSETS = ("images_background", "images_evaluation")
_CONTAINER_NAMES = {"images", "image", "imgs", "img", "data"}
_ANNOTATION_NAMES = {"masks", "labels", "annotations"}


def list_top_level_images(directory: Path) -> list[str]:
    """Returns the paths of the images directly in a directory, sorted by name."""
    return [
        str(directory / filename)
        for filename in sorted(os.listdir(directory))
        if is_image(filename) and not is_hidden(filename)
    ]


def _list_subdirectory_names(directory: Path) -> frozenset[str]:
    return frozenset(normalize_name(subdirectory.name) for subdirectory in list_subdirectories(directory))


def _has_class_directories(directory: Path) -> bool:
    """A directory named "train" with many images and few subdirectories is the class "train", not a split."""
    image_count = len(list_top_level_images(directory))
    return len(list_subdirectories(directory)) > (1 + image_count // 10 if image_count else 0)


def _find_class_parent(directory: Path) -> Path:
    """Returns the directory that holds a split's classes: archives add a level, as in seg_train/seg_train/CLASS."""
    subdirectories = list_subdirectories(directory)
    is_wrapper = len(subdirectories) == 1 and subdirectories[0].name.lower() in {
        directory.name.lower(),
        *_CONTAINER_NAMES,
    }
    return subdirectories[0] if is_wrapper and _has_class_directories(subdirectories[0]) else directory


def _find_split_directories(subdirectories: list[Path], options: SourceOptions) -> dict[Path, str]:
    """Returns the split of each subdirectory that is a split directory.

    A name that only contains a split word ("toy_train") needs more evidence: a sibling for another split, and either
    subdirectory names in common with such a sibling or no other sibling that holds images.
    """
    candidate_splits = {
        subdirectory: split
        for subdirectory in subdirectories
        if (split := parse_split_name(subdirectory.name, options)) and _has_class_directories(subdirectory)
    }
    class_names = {
        subdirectory: _list_subdirectory_names(_find_class_parent(subdirectory)) for subdirectory in candidate_splits
    }

    def is_split_directory(subdirectory: Path) -> bool:
        if subdirectory.name.lower() in SPLIT_NAMES or options.get_mapped_split(subdirectory.name):
            return True
        if options.layout == "split_directories":
            return True
        siblings = [
            sibling for sibling in candidate_splits if candidate_splits[sibling] != candidate_splits[subdirectory]
        ]
        if any(class_names[subdirectory] & class_names[sibling] for sibling in siblings):
            return True
        return bool(siblings) and not any(
            find_images(sibling) for sibling in subdirectories if sibling not in candidate_splits
        )

    return {subdirectory: split for subdirectory, split in candidate_splits.items() if is_split_directory(subdirectory)}


def _validate_class_directories(source_directory: Path, subdirectories: list[Path]) -> None:
    """Raises `UserError` if `subdirectories` appear to be splits, or images and their annotations."""
    directory_names = [subdirectory.name for subdirectory in subdirectories]
    hint = "If they are classes, set data.layout=class_directories."
    splits = [parse_split_name(directory_name) for directory_name in directory_names]
    exact_splits = {
        SPLIT_NAMES[directory_name.lower()]
        for directory_name in directory_names
        if directory_name.lower() in SPLIT_NAMES
    }
    if len(exact_splits) > 1 or (all(splits) and len(set(splits)) > 1):
        raise UserError(
            f"The directories {format_name_list(directory_names, 5)} of {source_directory} are named like splits, "
            f"but have no class directories or label table. {hint}"
        )
    lowercase_names = {directory_name.lower() for directory_name in directory_names}
    if lowercase_names & _CONTAINER_NAMES and lowercase_names & _ANNOTATION_NAMES:
        raise UserError(
            f"The directories {format_name_list(directory_names, 5)} of {source_directory} are named like images "
            "and their annotations. " + hint
        )
    nested_directory_names = _list_subdirectory_names(subdirectories[0])
    if min(len(subdirectories), len(nested_directory_names)) > 1 and all(
        _list_subdirectory_names(subdirectory) == nested_directory_names and _has_class_directories(subdirectory)
        for subdirectory in subdirectories
    ):
        raise UserError(
            f"The directories {format_name_list(directory_names, 5)} of {source_directory} all contain "
            f"{format_name_list(sorted(nested_directory_names), 5)}, so they may be splits or classes. If they are "
            f"splits, set data.split_map={directory_names[0]}=train,{directory_names[1]}=test. {hint}"
        )


def _create_source(source_directory: Path, class_directories: list[tuple[str, Path, str]]) -> Source:
    """Creates a source from (class name, directory, split) entries. A class may be empty in some splits only."""
    examples = [
        (file, normalize_name(class_name), split)
        for class_name, directory, split in class_directories
        for file in find_images(directory)
    ]
    classes = {class_name for _, class_name, _ in examples}
    empty_directories = [
        directory for class_name, directory, _ in class_directories if normalize_name(class_name) not in classes
    ]
    if empty_directories:
        raise UserError(f"The class directory {format_name_list(empty_directories)} is empty: it contains no image.")
    if not examples:
        raise UserError(f"{source_directory} has no images in class directories. Use the layout ROOT/CLASS/IMAGE.")
    return create_file_source(str(source_directory), *zip(*examples))


def _format_skipped_path_warnings(
    parent_directories: Iterable[Path], skipped_directories: Iterable[Path] = ()
) -> list[str]:
    """Returns a warning about the top-level images of `parents` and about `directories`, if there are any."""
    paths = sorted(
        [
            *(path for parent_directory in parent_directories for path in list_top_level_images(parent_directory)),
            *map(str, skipped_directories),
        ]
    )
    return [f"Skipped paths outside the class directories: {format_name_list(paths, 10)}"] if paths else []


def _read_split_directories(source_directory: Path, splits_by_directory: Mapping[Path, str]) -> Source:
    splits_by_class_parent = {_find_class_parent(directory): split for directory, split in splits_by_directory.items()}
    class_directories = [
        (subdirectory.name, subdirectory, split)
        for class_parent, split in splits_by_class_parent.items()
        for subdirectory in list_subdirectories(class_parent)
    ]
    non_split_directories = [
        subdirectory
        for subdirectory in list_subdirectories(source_directory)
        if subdirectory not in splits_by_directory and find_images(subdirectory)
    ]
    assignments = ", ".join(f"{directory.name} is {split}" for directory, split in splits_by_directory.items())
    return _create_source(source_directory, class_directories).add_evidence(
        "split_directories",
        [f"Directories with split names contain the class directories: {assignments}."],
        _format_skipped_path_warnings([source_directory, *splits_by_class_parent], non_split_directories),
    )


def _find_splits_within_classes(subdirectories: list[Path], options: SourceOptions) -> list[tuple[str, Path, str]]:
    """Returns the entries of the layout ROOT/CLASS/SPLIT, or an empty list for any other layout."""
    class_directories = []
    for subdirectory in subdirectories:
        split_directories = list_subdirectories(subdirectory)
        splits = [
            options.get_mapped_split(path.name) or SPLIT_NAMES.get(path.name.lower(), "") for path in split_directories
        ]
        if not splits or not all(splits) or list_top_level_images(subdirectory):
            return []
        class_directories += [
            (subdirectory.name, directory, split) for directory, split in zip(split_directories, splits)
        ]
    return class_directories if len({split for _, _, split in class_directories}) > 1 else []


def read_directories(source_directory: Path, options: SourceOptions) -> Source:
    """Reads ROOT/CLASS/..., ROOT/SPLIT/CLASS/... or ROOT/CLASS/SPLIT/...

    Raises:
        UserError: If the subdirectories of `source_directory` may be something other than classes.
    """
    subdirectories = list_subdirectories(source_directory)
    if subdirectories and options.layout != "class_directories":
        if splits_by_directory := _find_split_directories(subdirectories, options):
            return _read_split_directories(source_directory, splits_by_directory)
        if class_directories := _find_splits_within_classes(subdirectories, options):
            evidence = ["Each class directory contains only directories with split names."]
            return _create_source(source_directory, class_directories).add_evidence(
                "split_directories", evidence, _format_skipped_path_warnings([source_directory])
            )
        if options.layout == "split_directories":
            raise UserError(
                f"data.layout=split_directories, but no directory of {source_directory} has a split name and class "
                "directories. Assign the splits with data.split_map=NAME=train,NAME=test."
            )
        _validate_class_directories(source_directory, subdirectories)
    return _create_source(
        source_directory, [(subdirectory.name, subdirectory, "train") for subdirectory in subdirectories]
    ).add_evidence(
        "class_directories",
        [f"Each subdirectory of {source_directory} is a class."],
        _format_skipped_path_warnings([source_directory]),
    )


def read_image_files(source_directory: Path) -> Source:
    """Reads the images directly in `source_directory`. The file name without its extension is the class."""
    if not (files := list_top_level_images(source_directory)):
        raise UserError(f"{source_directory} contains no image.")
    classes = [normalize_name(Path(file).stem) for file in files]
    return create_file_source(str(source_directory), files, classes, ["train"] * len(files)).add_evidence(
        "image_files", [f"The stem of each image file in {source_directory} is a class."]
    )


def read_omniglot(source_directory: Path) -> Source:
    """Reads ROOT/SUBSET/ALPHABET/CHARACTER. The two subsets hold different classes, so they are not splits."""
    class_directories = [
        (f"{alphabet.name}/{character.name}", character, "train")
        for subset in OMNIGLOT_SUBSETS
        if (source_directory / subset).is_dir()
        for alphabet in list_subdirectories(source_directory / subset)
        for character in list_subdirectories(alphabet)
    ]
    evidence = [f"{source_directory} contains {' or '.join(OMNIGLOT_SUBSETS)}, so each ALPHABET/CHARACTER is a class."]
    return _create_source(source_directory, class_directories).add_evidence("omniglot", evidence)
