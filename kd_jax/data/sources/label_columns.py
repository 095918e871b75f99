"""Choosing the label columns of a table, and deciding between single-label and multi-label."""

import collections
import re
from collections.abc import Sequence

from kd_jax.data.source import normalize_case
from kd_jax.data.sources.label_cells import (
    PLURAL_LABEL_NAMES,
    ParsedLabels,
    is_numeric,
    normalize_number,
    parse_label_cells,
)
from kd_jax.data.sources.options import SourceOptions
from kd_jax.data.sources.split_names import split_words
from kd_jax.data.sources.table import Table, get_column_name, normalize_column_name
from kd_jax.errors import UserError, format_name_list

_LABEL_NAMES = ("label", "class", "category", "target", "class_name", "tag", *PLURAL_LABEL_NAMES)
_LABEL_WORDS = {*_LABEL_NAMES, "classname", "species", "breed", "diagnosis"}
_ROW_NUMBER_NAMES = ("id", "index", "unnamed: 0")
_FLAG_PATTERN = re.compile(r"(?:(?P<true>1|true|yes)|0|false|no|)(?:[.,]0+)?(?:e[+-]?0+)?", re.IGNORECASE)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")
# In a table with at least this many rows, a column of mostly distinct values holds captions, IDs or measurements.
_MIN_ROWS_FOR_DISTINCTNESS_CHECK = 20
_MAX_DISTINCT_FRACTION = 0.8


def parse_flag(cell: str) -> bool | None:
    """Parses 0/1, false/true or no/yes as spreadsheets write them. Empty is False, and other text is None."""
    match = _FLAG_PATTERN.fullmatch(cell)
    return bool(match["true"]) if match else None


def is_flag_column(cells: Sequence[str]) -> bool:
    """Returns whether `parse_flag` accepts every cell."""
    return all(parse_flag(cell) is not None for cell in set(cells))


def has_label_name(column: str) -> bool:
    """Returns whether a column has a conventional label name, such as `label` or `Class Name`."""
    return normalize_column_name(column) in _LABEL_NAMES


def _are_columns_equivalent(table: Table, first_column: str, second_column: str) -> bool:
    """Returns whether the values of two columns correspond one to one."""
    cell_pairs = {
        tuple(map(normalize_number, cell_pair))
        for cell_pair in set(zip(table.columns[first_column], table.columns[second_column]))
    }
    return (
        len(cell_pairs)
        == len({cell_pair[0] for cell_pair in cell_pairs})
        == len({cell_pair[1] for cell_pair in cell_pairs})
    )


def _find_class_name_column(table: Table, candidate_columns: list[str]) -> str | None:
    """Returns the column of names if the candidates are equivalent encodings of one label, such as ID and name."""
    if not all(
        _are_columns_equivalent(table, candidate_columns[0], candidate_column)
        for candidate_column in candidate_columns[1:]
    ):
        return None
    text_columns = [column for column in candidate_columns if not is_numeric(table.columns[column])]
    if len(text_columns) > 1:
        text_columns = [column for column in text_columns if "name" in split_words(column)]
    return text_columns[0] if len(text_columns) == 1 else None


def choose_label_columns(table: Table, options: SourceOptions) -> list[str]:
    """Returns one column of labels, or several columns that should hold one 0/1 flag per class."""
    if options.label_column:
        requested_columns = (
            [options.label_column] if options.label_column in table.columns else options.label_column.split(",")
        )
        return [get_column_name("data.label_column", column, list(table.columns)) for column in requested_columns]
    columns = [column for column in table.columns if column.lower() not in _ROW_NUMBER_NAMES] or list(table.columns)
    if not columns:
        raise UserError(
            f"{table.name} has no label column: one is required in addition to the image and split columns."
        )
    candidate_columns = [column for column in columns if has_label_name(column)]
    if not candidate_columns and all(is_flag_column(table.columns[column]) for column in columns):
        return columns
    label_like_columns = [column for column in columns if _LABEL_WORDS & set(split_words(column))]
    candidate_columns = candidate_columns or label_like_columns or columns
    if len(candidate_columns) > 1:
        name_column = _find_class_name_column(table, candidate_columns)
        return [name_column] if name_column else candidate_columns
    if is_numeric(table.columns[candidate_columns[0]]):
        for column in columns:
            is_label_like = column in label_like_columns or column.lower() == "name"
            if is_label_like and _find_class_name_column(table, [candidate_columns[0], column]) == column:
                return [column]
    return candidate_columns


def _parse_flag_columns(table: Table, columns: list[str]) -> ParsedLabels:
    labels: list[set[str]] = [set() for _ in range(len(table))]
    for column in columns:
        for index, cell in enumerate(table.columns[column]):
            if (flag := parse_flag(cell)) is None:
                raise UserError(
                    f"Cannot infer the label column: on {table.format_location(index)}, {column!r} is "
                    f"{cell!r}, not 0 or 1. Set data.label_column to one of {format_name_list(columns)}."
                )
            if flag:
                labels[index].add(column)
    return ParsedLabels(labels, f"Each of the 0/1 columns {format_name_list(columns, 5)} is a class.")


def _validate_class_names(table: Table, class_names: set[str]) -> None:
    if corrupt_names := sorted(class_name for class_name in class_names if _CONTROL_CHARACTER.search(class_name)):
        raise UserError(f"The label {corrupt_names[0]!r} in {table.name} contains a control character.")
    # Single letters are exempt: "a" and "A" are different classes in handwriting datasets.
    normalized_names = {
        class_name: normalize_case(class_name).removesuffix(".")
        for class_name in class_names
        if len(class_name) > 1 or class_name.isdigit()
    }
    normalized_name_counts = collections.Counter(normalized_names.values())
    if conflicting_names := sorted(
        class_name
        for class_name, normalized_name in normalized_names.items()
        if normalized_name_counts[normalized_name] > 1
    ):
        raise UserError(
            f"Labels in {table.name} differ only in letter case, spacing or a final period: "
            f"{format_name_list(conflicting_names)}. Use one spelling for each."
        )


def _validate_single_labels(table: Table, column: str, labels: list[str], options: SourceOptions) -> None:
    if "" in labels:
        raise table.make_row_error(labels.index(""), f"has no label in the column {column!r}.")
    distinct_count = len(set(labels))
    if options.label_column or len(labels) < _MIN_ROWS_FOR_DISTINCTNESS_CHECK:
        return
    is_continuous = is_numeric(labels) and any("." in label for label in labels)
    if distinct_count > _MAX_DISTINCT_FRACTION * len(labels) and (is_continuous or not has_label_name(column)):
        raise UserError(
            f"The column {column!r} of {table.name} has {distinct_count} distinct values in {len(labels)} rows, such "
            f"as {labels[0]!r}. If they are classes, set data.label_column={column}."
        )


def parse_labels(table: Table, columns: list[str], options: SourceOptions) -> ParsedLabels:
    """Parses the label `columns` of a table.

    Unless `options` sets the label type, the result is single-label exactly if every row has one label.
    """
    parsed_labels = (
        _parse_flag_columns(table, columns) if len(columns) > 1 else parse_label_cells(table, columns[0], options)
    )
    label_sets = [label if isinstance(label, set) else {label} for label in parsed_labels.labels]
    class_names = set[str]().union(*label_sets)
    if not class_names:
        raise UserError(f"The label columns {format_name_list(columns)} of {table.name} assign no class to any image.")
    _validate_class_names(table, class_names)
    if options.label_type == "multi" or options.label_separator:
        return parsed_labels
    if (index := next((index for index, label_set in enumerate(label_sets) if len(label_set) != 1), None)) is not None:
        if options.label_type == "single":
            raise table.make_row_error(index, f"has {len(label_sets[index])} labels, but data.label_type=single.")
        reason = f"The source is multi-label: {table.format_location(index)} has {len(label_sets[index])} labels."
        return parsed_labels._replace(evidence=f"{parsed_labels.evidence} {reason}")
    labels = [min(label_set) for label_set in label_sets]
    if len(columns) == 1:
        _validate_single_labels(table, columns[0], labels, options)
    reason = " Every row has exactly one label." if isinstance(parsed_labels.labels[0], set) else ""
    return parsed_labels._replace(labels=labels, evidence=parsed_labels.evidence + reason)
