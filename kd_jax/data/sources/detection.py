"""Source detection: choosing the reader for a path or dataset name."""

import dataclasses
import logging
import os
import re
from pathlib import Path

import numpy as np

from kd_jax.data.source import Source, create_file_source, find_images, list_files, list_subdirectories
from kd_jax.data.sources import arrays, directory, idx, labelled_files, npz, parquet, tfds
from kd_jax.data.sources.options import DEFAULT_OPTIONS, SourceOptions
from kd_jax.data.sources.split_names import SPLIT_NAMES
from kd_jax.errors import UserError, format_name_list

logger = logging.getLogger(__name__)

_TFDS_NAME = re.compile(r"[a-z]\w+(/[\w.-]+)?(:[\d.*]+)?")


def _detect_file_layout(path: Path) -> str:
    if idx.IDX_IMAGE_FILENAME.fullmatch(path.name):
        return "idx"
    if path.suffix.lower() in (".npy", ".pkl", ".pickle", ".xlsx", ".zip"):
        raise UserError(f"Cannot read {path}: a source file must be CSV, JSON Lines, Parquet, .npz or IDX.")
    return {".npz": "npz", ".parquet": "parquet"}.get(path.suffix.lower(), "table")


def _list_npz_files(source_directory: Path) -> list[Path]:
    return [path for path in list_files(source_directory) if path.suffix.lower() == ".npz"]


def _detect_container_layout(source_directory: Path, options: SourceOptions) -> str | None:
    """Returns the layout of a directory whose images are in IDX, Parquet or `.npz` files, and otherwise None."""
    if any(idx.IDX_IMAGE_FILENAME.fullmatch(path.name) for path in list_files(source_directory)):
        return "idx"
    if parquet.find_parquet_files(source_directory, options):
        return "parquet"
    return "npz" if _list_npz_files(source_directory) and not find_images(source_directory) else None


def _read_layout(layout: str, path: Path, options: SourceOptions) -> Source:
    match layout, path.is_file():
        case "idx", _:
            return idx.read_idx_source(path)
        case "parquet", _:
            return parquet.read_parquet_source(path, options)
        case "npz", is_file:
            if len(files := [path] if is_file else _list_npz_files(path)) != 1:
                raise UserError(f"{path} has {len(files)} .npz files. Set data.source to one file.")
            return npz.read_npz_source(files[0], options)
        case "table", True:
            return labelled_files.read_table_file(path, options)
        case _, True:
            raise UserError(f"data.layout={layout} needs a directory, but {path} is a file.")
        case "table", False:
            return labelled_files.read_table_directory(path, labelled_files.find_label_tables(path, options), options)
        case "omniglot", False:
            return directory.read_omniglot(path)
        case "image_files", False:
            return directory.read_image_files(path)
    return directory.read_directories(path, options)


def _have_same_classes(directory_source: Source, table_source: Source) -> bool:
    """Returns whether the class directories and the table partition their common images in the same way."""
    if table_source.label_type == "multi":
        return False
    directory_labels = dict(zip(map(os.path.normpath, directory_source.files), directory_source.labels.tolist()))
    table_labels = zip(table_source.files, table_source.labels.tolist())
    label_pairs = {(directory_labels[file], label) for file, label in table_labels if file in directory_labels}
    is_one_to_one = (
        len(label_pairs)
        == len({label_pair[0] for label_pair in label_pairs})
        == len({label_pair[1] for label_pair in label_pairs})
    )
    return bool(label_pairs) and (is_one_to_one or set(table_source.classes) <= set(directory_source.classes))


def _read_tables_or_directories(source_directory: Path, table_paths: list[Path], options: SourceOptions) -> Source:
    """Reads a directory that has label tables, and whose subdirectories may also be classes."""
    try:
        directory_source = directory.read_directories(source_directory, options)
    except UserError:
        directory_source = None
    has_table_options = any((options.label_column, options.image_column, options.image_directory, options.split_column))
    if directory_source is None or len(directory_source.classes) < 2 or has_table_options:
        return labelled_files.read_table_directory(source_directory, table_paths, options)
    table_names = format_name_list((path.relative_to(source_directory) for path in table_paths), 3)
    try:
        table_source = labelled_files.read_table_directory(source_directory, table_paths, options)
    except UserError as error:
        warning = f"The classes are the directory names, because {table_names} cannot be used: {error}"
        return directory_source.add_evidence(directory_source.layout, [], [warning])
    if not _have_same_classes(directory_source, table_source):
        raise UserError(
            f"The classes of {source_directory} may be its directories "
            f"({format_name_list(directory_source.classes, 3)}) or the labels in {table_names} "
            f"({format_name_list(table_source.classes, 3)}). "
            f"Set data.layout={directory_source.layout} or data.layout=table."
        )
    if len(table_source.split_counts) > len(directory_source.split_counts):
        return table_source
    return directory_source.add_evidence(directory_source.layout, [f"{table_names} has the same classes."])


def _find_wrapped_directory(source_directory: Path, options: SourceOptions) -> Path | None:
    """Returns the only subdirectory of `source_directory` if it holds the dataset, as after extracting an archive."""
    subdirectories = list_subdirectories(source_directory)
    if (
        len(subdirectories) != 1
        or subdirectories[0].name.lower() in SPLIT_NAMES
        or options.get_mapped_split(subdirectories[0].name)
    ):
        return None
    (subdirectory,) = subdirectories
    return (
        None
        if directory.list_top_level_images(subdirectory) and not _has_local_tables(subdirectory, options)
        else subdirectory
    )


def _has_local_tables(source_directory: Path, options: SourceOptions) -> bool:
    return any(path.parent == source_directory for path in labelled_files.find_label_tables(source_directory, options))


def _read_directory(source_directory: Path, options: SourceOptions) -> Source:
    if options.layout == "auto":
        if any((source_directory / subset).is_dir() for subset in directory.OMNIGLOT_SUBSETS):
            return directory.read_omniglot(source_directory)
        if layout := _detect_container_layout(source_directory, options):
            return _read_layout(layout, source_directory, options)
    table_paths = (
        [] if options.layout not in ("auto", "table") else labelled_files.find_label_tables(source_directory, options)
    )
    if table_paths and options.layout == "auto":
        return _read_tables_or_directories(source_directory, table_paths, options)
    has_only_images = not list_subdirectories(source_directory) and directory.list_top_level_images(source_directory)
    if options.layout == "auto" and has_only_images:
        return directory.read_image_files(source_directory)
    may_be_wrapped = not table_paths and options.layout in ("auto", "table", "class_directories", "split_directories")
    if may_be_wrapped and (subdirectory := _find_wrapped_directory(source_directory, options)):
        return _read_directory(subdirectory, options)
    return _read_layout("class_directories" if options.layout == "auto" else options.layout, source_directory, options)


def _validate_tfds_name(source_spec: str | Path) -> str:
    if isinstance(source_spec, Path) or not _TFDS_NAME.fullmatch(source_spec):
        raise UserError(f"The path {source_spec} does not exist.")
    return source_spec


def _apply_label_type(source: Source, label_type: str) -> Source:
    """Enforces `label_type` for layouts that have no label cells to interpret."""
    if label_type in ("auto", source.label_type):
        return source
    if label_type == "single":
        raise UserError(f"data.label_type=single, but {source.name} is multi-label.")
    return dataclasses.replace(source, labels=np.eye(len(source.classes), dtype=np.uint8)[source.labels])


def open_source(source_spec: str | Path, options: SourceOptions = DEFAULT_OPTIONS) -> Source:
    """Detects the layout of a dataset, and lists its images, labels and splits without decoding any image.

    Args:
        source_spec: A directory; a CSV, JSON Lines, Parquet, `.npz` or IDX file; "digits"; or a TFDS dataset name.
        options: Overrides for the detection.

    Returns:
        The source, with the layout, classes, splits, label type and the evidence that decided them.

    Raises:
        UserError: If the source is unreadable, or ambiguous. The message then names the option that resolves it.
    """
    if not str(source_spec):
        raise UserError("The source name is empty. Set --config.data.source to a directory, a file or a TFDS name.")
    path = Path(os.path.expanduser(source_spec))
    if path.is_file():
        source = _read_layout(_detect_file_layout(path) if options.layout == "auto" else options.layout, path, options)
    elif path.is_dir():
        source = _read_directory(path, options)
    elif source_spec == "digits":
        source = arrays.read_digits()
    else:
        source = tfds.read_tfds_source(_validate_tfds_name(source_spec), options)
    for warning in source.warnings:
        logger.warning(warning)
    return _apply_label_type(source, options.label_type)


def open_unlabelled(source_spec: str | Path, options: SourceOptions = DEFAULT_OPTIONS) -> Source:
    """Lists every image below a directory, or every image of any other source. The labels are placeholders.

    Args:
        source_spec: A path or dataset name that `open_source` accepts.
        options: Overrides for the detection. Unused for a directory of image files and for a TFDS dataset.
    """
    path = Path(os.path.expanduser(source_spec))
    if str(source_spec) and source_spec != "digits" and not path.exists():
        return tfds.read_unlabelled_tfds_source(_validate_tfds_name(source_spec))
    if not str(source_spec) or not path.is_dir() or _detect_container_layout(path, options):
        return open_source(source_spec, options)
    if not (files := find_images(path)):
        raise UserError(f"{source_spec} contains no image.")
    return create_file_source(str(source_spec), files, [""] * len(files), ["train"] * len(files))
