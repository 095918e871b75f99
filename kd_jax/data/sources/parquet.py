"""Sources that are Parquet files with embedded images, as Hugging Face datasets are stored."""

import dataclasses
import functools
import io
import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kd_jax.data.source import Source, encode_labels, hash_file_metadata, list_files, list_subdirectories
from kd_jax.data.sources.annotations import parse_annotations
from kd_jax.data.sources.options import SourceOptions
from kd_jax.data.sources.split_names import parse_split_name
from kd_jax.data.sources.table import Table, concatenate_tables, format_cell, get_column_name
from kd_jax.errors import UserError, format_name_list, summarize_error
from kd_jax.fingerprint import compute_fingerprint

# Decoding threads read consecutive ranges of rows, so each needs about one row group at a time.
_MAX_CACHED_ROW_GROUPS = 16
_MAX_CACHED_BYTES = 2**30


def _open_file(path: Path) -> Any:
    import pyarrow as pa  # Slow to import, and most sources do not need it.
    import pyarrow.parquet as pq

    try:
        return pq.ParquetFile(path)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {summarize_error(error)}") from error


def _list_image_columns(schema: Any) -> list[str]:
    """Returns the columns of bytes, and of Hugging Face's struct of `bytes` and `path`."""
    return [
        field.name
        for field in schema
        if str(field.type) in ("binary", "large_binary") or "bytes" in getattr(field.type, "names", ())
    ]


def find_parquet_files(source_directory: Path, options: SourceOptions) -> list[Path]:
    """Returns the Parquet files with an image column in `source_directory` and its `data` and split subdirectories."""
    subdirectories = [
        path
        for path in list_subdirectories(source_directory)
        if path.name == "data" or parse_split_name(path.name, options)
    ]
    paths = [
        path
        for directory in (source_directory, *subdirectories)
        for path in list_files(directory)
        if path.suffix == ".parquet"
    ]
    return [path for path in paths if _list_image_columns(_open_file(path).schema_arrow)]


def _choose_image_column(path: Path, schema: Any, options: SourceOptions) -> str:
    if not (columns := _list_image_columns(schema)):
        raise UserError(f"{path} has no column of image bytes. Its columns are {format_name_list(schema.names)}.")
    if options.image_column:
        return get_column_name("data.image_column", options.image_column, columns)
    if len(columns) > 1 and "image" not in columns:
        raise UserError(f"{path} has the image columns {format_name_list(columns)}. Choose one with data.image_column.")
    return "image" if "image" in columns else columns[0]


def _read_class_names(schema: Any) -> dict[str, list[str]]:
    """Returns the names of each `ClassLabel` column, or list of `ClassLabel`, from Hugging Face's schema metadata."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    class_names = {}
    for column, feature in metadata.get("info", {}).get("features", {}).items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            class_names[column] = [format_cell(class_name) for class_name in feature["names"]]
    return class_names


def _replace_class_indices(path: Path, cell_value: Any, class_names: list[str]) -> Any:
    """Replaces a class index, or each one in a list, by its name. The index -1 means unlabelled."""
    if isinstance(cell_value, list):
        return [_replace_class_indices(path, element, class_names) for element in cell_value]
    if not isinstance(cell_value, int):
        return cell_value
    if not -1 <= cell_value < len(class_names):
        raise UserError(f"{path} has the label {cell_value}, but only {len(class_names)} class names.")
    return class_names[cell_value] if cell_value >= 0 else None


def _read_table(path: Path) -> Table:
    file = _open_file(path)
    image_columns, class_names = _list_image_columns(file.schema_arrow), _read_class_names(file.schema_arrow)
    # pandas stores an unnamed index as `__index_level_0__`.
    column_names = [
        column_name
        for column_name in file.schema_arrow.names
        if column_name not in image_columns and not column_name.startswith("__index")
    ]
    columns = {}
    for column_name, column_values in file.read(column_names).to_pydict().items():
        if column_name in class_names:
            column_values = [
                _replace_class_indices(path, cell_value, class_names[column_name]) for cell_value in column_values
            ]
        columns[column_name] = list(map(format_cell, column_values))
    row_count = file.metadata.num_rows
    return Table(str(path), [(path, index + 1) for index in range(row_count)], [""] * row_count, columns)


def _apply_schema_defaults(schema: Any, options: SourceOptions) -> SourceOptions:
    """Sets the label column if the schema declares one `ClassLabel` column, whose names are then never split."""
    columns = list(_read_class_names(schema))
    column = options.label_column or ("label" if "label" in columns else columns[0] if len(columns) == 1 else "")
    if column not in columns:
        return options
    is_scalar = not hasattr(schema.field(column).type, "value_type")
    is_single_label = is_scalar and options.label_type == "auto" and not options.label_separator
    return dataclasses.replace(
        options, label_column=column, label_type="single" if is_single_label else options.label_type
    )


class _ImageReader:
    """Thread-safe random access to the encoded images of Parquet files, which are read by row group."""

    def __init__(self, image_columns: Mapping[Path, str]) -> None:
        self._image_columns = image_columns
        self._row_group_starts = {}
        max_row_group_bytes = 1
        for path in image_columns:
            metadata = _open_file(path).metadata
            row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
            self._row_group_starts[path] = np.cumsum([0, *(row_group.num_rows for row_group in row_groups)])
            max_row_group_bytes = max([max_row_group_bytes, *(row_group.total_byte_size for row_group in row_groups)])
        cache_size = min(_MAX_CACHED_ROW_GROUPS, max(2, _MAX_CACHED_BYTES // max_row_group_bytes))
        self._get_row_group = functools.lru_cache(cache_size)(self._read_row_group)
        self._lock = threading.Lock()

    def _read_row_group(self, path: Path, group_index: int) -> Any:
        return _open_file(path).read_row_group(group_index, [self._image_columns[path]]).column(0)

    def read_image(self, path: Path, row_index: int) -> io.BytesIO:
        row_group_starts = self._row_group_starts[path]
        group_index = int(np.searchsorted(row_group_starts, row_index, "right")) - 1
        with self._lock:
            cell_value = self._get_row_group(path, group_index)[row_index - int(row_group_starts[group_index])].as_py()
        image_bytes = cell_value["bytes"] if isinstance(cell_value, dict) else cell_value
        if not image_bytes:
            raise UserError(f"row {row_index + 1} of {path} (it has no image bytes)")
        return io.BytesIO(image_bytes)


def _assign_file_splits(source_path: Path, paths: list[Path], options: SourceOptions) -> dict[Path, str]:
    """Returns the split in each file's name or directory name. If no file has one, all are "train"."""
    if source_path.is_file():
        return {source_path: "train"}
    splits = {
        path: parse_split_name(path.parent.name if path.parent != source_path else "", options)
        or parse_split_name(path.stem.partition("-")[0], options)
        or parse_split_name(path.stem, options)
        for path in paths
    }
    return {path: split for path, split in splits.items() if split} or dict.fromkeys(paths, "train")


def read_parquet_source(source_path: Path, options: SourceOptions) -> Source:
    """Reads a Parquet file, or a directory of shards named like `train-00000-of-00002.parquet`."""
    paths = [source_path] if source_path.is_file() else find_parquet_files(source_path, options)
    if not paths:
        raise UserError(f"data.layout=parquet, but {source_path} has no Parquet file with a column of images.")
    file_splits = _assign_file_splits(source_path, paths, options)
    schemas = {path: _open_file(path).schema_arrow for path in file_splits}
    image_columns = {path: _choose_image_column(path, schema, options) for path, schema in schemas.items()}
    table = concatenate_tables(str(source_path), [_read_table(path) for path in file_splits])
    first_schema = next(iter(schemas.values()))
    options = _apply_schema_defaults(first_schema, options)
    annotations = parse_annotations(table, file_splits, options)
    class_names = _read_class_names(first_schema).get(options.label_column)
    classes, labels = encode_labels(annotations.labels, class_names or annotations.class_order)
    locations = table.take(annotations.indices).locations
    reader = _ImageReader(image_columns)

    def get_image(index: int) -> io.BytesIO:
        path, row_number = locations[index]
        return reader.read_image(path, row_number - 1)

    content_hash = compute_fingerprint(
        hash_file_metadata(file_splits), list(image_columns.values()), np.array(annotations.indices)
    )
    evidence = [f"The images are the column {image_columns[locations[0][0]]!r} of {len(file_splits)} Parquet files."]
    if class_names:
        evidence.append("The class names are in the Hugging Face metadata of the schema.")
    warnings = annotations.warnings
    if unassigned_files := [path.name for path in paths if path not in file_splits]:
        warnings.append(
            f"Skipped files that data.split_map assigns to no split: {format_name_list(unassigned_files, 5)}"
        )
    source = Source(str(source_path), classes, labels, np.array(annotations.splits), get_image, content_hash)
    return source.add_evidence("parquet", [*evidence, *annotations.evidence], warnings)
