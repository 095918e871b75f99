"""Sources of image files that are labelled by tables: a CSV file, Kaggle, Roboflow and Hugging Face imagefolder."""

import itertools
from collections.abc import Mapping
from pathlib import Path

from kd_jax.data.source import Source, create_file_source, is_image, list_files, list_subdirectories
from kd_jax.data.sources.annotations import parse_annotations
from kd_jax.data.sources.csv import read_csv_table
from kd_jax.data.sources.image_resolver import ImageResolver
from kd_jax.data.sources.jsonl import read_jsonl_table
from kd_jax.data.sources.options import SourceOptions
from kd_jax.data.sources.split_names import parse_split_name
from kd_jax.data.sources.table import Table, concatenate_tables
from kd_jax.errors import UserError, format_name_list

ROBOFLOW_FILENAME = "_classes.csv"
METADATA_FILENAMES = (ROBOFLOW_FILENAME, "metadata.csv", "metadata.jsonl")
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")


def _read_table(path: Path, resolver: ImageResolver, options: SourceOptions) -> Table:
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return read_jsonl_table(path, options)
    return read_csv_table(path, resolver, options)


def _is_label_table(path: Path, options: SourceOptions) -> bool:
    """Returns whether a file is a table that lists images. Kaggle's sample submissions hold placeholder labels."""
    if path.suffix.lower() not in _TABLE_SUFFIXES or "submission" in path.name.lower():
        return False
    if path.name in METADATA_FILENAMES:
        return True
    resolver = ImageResolver(path, options)
    try:
        table = _read_table(path, resolver, options)
    except UserError:
        # A table with a conventional name is still used, so that its error is reported.
        return bool(parse_split_name(path.stem, options)) or "label" in path.stem.lower()
    # Row numbers in another table, such as a list of classes, can equal a few file stems by coincidence.
    return any(map(is_image, table.images)) or 2 * len(table) > resolver.count_sibling_images(table.images)


def find_label_tables(source_directory: Path, options: SourceOptions) -> list[Path]:
    """Returns the image tables directly in `source_directory` or, if there are none, its subdirectories' metadata."""
    table_paths = [path for path in list_files(source_directory) if _is_label_table(path, options)]
    table_paths = [path for path in table_paths if path.name in METADATA_FILENAMES] or table_paths
    metadata_paths = (
        subdirectory / filename
        for subdirectory in list_subdirectories(source_directory)
        for filename in METADATA_FILENAMES
    )
    return table_paths or [path for path in metadata_paths if path.is_file()]


def _assign_table_splits(source_directory: Path, paths: list[Path], options: SourceOptions) -> dict[Path, str]:
    """Returns the split of each table, from its directory name or file name."""
    table_names = {path: path.stem if path.parent == source_directory else path.parent.name for path in paths}
    splits = {path: parse_split_name(table_name, options) or "" for path, table_name in table_names.items()}
    if len(paths) == 1 and not splits[paths[0]]:
        return {paths[0]: "train"}
    for first_path, second_path in itertools.combinations(paths, 2):
        is_mapped = options.get_mapped_split(table_names[first_path]) and options.get_mapped_split(
            table_names[second_path]
        )
        is_same_split = (
            splits[first_path] == splits[second_path] and first_path.parent == second_path.parent and not is_mapped
        )
        if is_same_split or not (splits[first_path] and splits[second_path]):
            relative_paths = format_name_list((path.relative_to(source_directory) for path in paths), 5)
            raise UserError(
                f"{source_directory} has several label tables: {relative_paths}. Set data.source to one of them, "
                "or assign each to a split with data.split_map=NAME=SPLIT."
            )
    return splits


def _read_tables(
    source_name: str, table_splits: Mapping[Path, str], options: SourceOptions, use_directory_splits: bool
) -> Source:
    resolvers = {path: ImageResolver(path, options) for path in table_splits}
    table = concatenate_tables(
        source_name, [_read_table(path, resolver, options) for path, resolver in resolvers.items()]
    )
    # In a Roboflow table, every column is a class, regardless of its name.
    if all(path.name == ROBOFLOW_FILENAME for path in table_splits):
        annotations = parse_annotations(table, table_splits, options, class_columns=list(table.columns))
    else:
        annotations = parse_annotations(table, table_splits, options)
    table, splits, evidence = table.take(annotations.indices), annotations.splits, annotations.evidence

    files: list[str] = []
    for path, row_group in itertools.groupby(range(len(table)), lambda index: table.locations[index][0]):
        indices = list(row_group)
        files += resolvers[path].resolve_paths(table.take(indices), [splits[index] for index in indices])
    if use_directory_splits and set(splits) == {"train"} and options.split_column != "none":
        directory_splits = [
            resolvers[path].get_directory_split(file) for (path, _), file in zip(table.locations, files)
        ]
        if all(directory_splits) and len(set(directory_splits)) > 1:
            splits = list(map(str, directory_splits))
            evidence.append("The splits are the names of the image directories.")

    examples: dict[str, tuple] = {}
    for index, example in enumerate(zip(files, annotations.labels, splits)):
        # A repeated row counts once, or it could be assigned to both the training and the test split.
        if examples.setdefault(files[index], example) != example:
            raise table.make_row_error(index, f"lists {table.images[index]} again, with another label or split.")
    sorted_files, labels, sorted_splits = zip(*(examples[file] for file in sorted(examples)))
    source = create_file_source(source_name, sorted_files, labels, sorted_splits, annotations.class_order)
    return source.add_evidence("table", evidence, annotations.warnings)


def read_table_file(path: Path, options: SourceOptions) -> Source:
    """Reads a CSV or JSON Lines file with an image column, label columns and an optional split column."""
    return _read_tables(str(path), {path: "train"}, options, use_directory_splits=path.name in METADATA_FILENAMES)


def read_table_directory(source_directory: Path, paths: list[Path], options: SourceOptions) -> Source:
    """Reads a source from one label table for all images, or from one per split.

    Args:
        source_directory: The source directory.
        paths: The tables that `find_label_tables` returned for `source_directory`.
        options: Overrides for source detection.
    """
    if not paths:
        raise UserError(
            f"data.layout=table, but {source_directory} has no CSV or JSON Lines file that lists its images."
        )
    table_splits = _assign_table_splits(source_directory, paths, options)
    evidence = [f"{path.relative_to(source_directory)} lists {split} images." for path, split in table_splits.items()]
    return _read_tables(str(source_directory), table_splits, options, use_directory_splits=True).add_evidence(
        "table", evidence
    )
