"""Finding and parsing the split column of a table."""

import re

from kd_jax.data.sources.label_cells import normalize_number
from kd_jax.data.sources.label_columns import has_label_name, is_flag_column, parse_flag
from kd_jax.data.sources.options import SourceOptions
from kd_jax.data.sources.split_names import parse_split_name, split_words
from kd_jax.data.sources.table import Table, get_column_name, normalize_column_name
from kd_jax.errors import UserError, format_name_list

_SPLIT_COLUMN_NAMES = ("split", "set", "subset", "partition")
_SPLIT_FLAG_NAME = re.compile(r"(is|in|use_for|for)_.*")
_MAX_SPLIT_VALUES = 6


def _is_split_column(column_name: str, cells: list[str], options: SourceOptions) -> bool:
    normalized_name = normalize_column_name(column_name)
    if normalized_name in _SPLIT_COLUMN_NAMES or normalized_name.endswith("_split"):
        return True
    if _SPLIT_FLAG_NAME.fullmatch(normalized_name) and parse_split_name(column_name):
        return is_flag_column(cells)
    distinct_cells = set(cells) - {""}
    if has_label_name(column_name) or column_name == options.label_column or len(distinct_cells) > _MAX_SPLIT_VALUES:
        return False
    splits = {parse_split_name(cell) for cell in distinct_cells}
    return None not in splits and len(splits) > 1


def _validate_no_unmarked_split_flag(table: Table, options: SourceOptions) -> None:
    """Raises for a 0/1 column such as `test`, which may be a split, a class or something else."""
    has_label_column = bool(options.label_column) or any(map(has_label_name, table.columns))
    for column_name, cells in table.columns.items():
        split = parse_split_name(column_name) if len(split_words(column_name)) == 1 else None
        # Among 0/1 class columns, "train" is a common class.
        if split and (has_label_column or split != "train") and is_flag_column(cells):
            raise UserError(
                f"The 0/1 column {column_name!r} of {table.name} may mark the {split} split. "
                f"Set data.split_column={column_name} or data.split_column=none."
            )


def find_split_columns(table: Table, options: SourceOptions) -> list[str]:
    """Returns the columns that hold the splits: none, one of split names, or 0/1 columns such as `is_valid`."""
    if options.split_column not in ("", "none"):
        return [get_column_name("data.split_column", options.split_column, list(table.columns))]
    columns = [
        column_name for column_name, cells in table.columns.items() if _is_split_column(column_name, cells, options)
    ]
    if options.split_column == "none":
        return columns
    if not columns:
        _validate_no_unmarked_split_flag(table, options)
    if len(columns) > 1 and not all(
        parse_split_name(column_name) and is_flag_column(table.columns[column_name]) for column_name in columns
    ):
        raise UserError(
            f"{table.name} has several split columns: {format_name_list(columns)}. Choose one with data.split_column."
        )
    return columns


def _parse_split_flags(table: Table, splits_by_column: dict[str, str], options: SourceOptions) -> list[str]:
    """Parses 0/1 columns, given the split that each marks. Unmarked rows are "train", or "test" if that is marked."""
    splits = ["test" if "train" in splits_by_column.values() else "train"] * len(table)
    for column_name, split in splits_by_column.items():
        indices = [index for index, cell in enumerate(table.columns[column_name]) if parse_flag(cell)]
        if split != "train" and 2 * len(indices) > len(table) and not options.split_column:
            raise UserError(
                f"The column {column_name!r} of {table.name} marks {len(indices)} of {len(table)} rows, which is "
                f"unusual for a {split} split. Set data.split_column={column_name} or data.split_column=none."
            )
        for index in indices:
            splits[index] = split
    return splits


def parse_split_columns(table: Table, columns: list[str], options: SourceOptions) -> list[str]:
    """Returns "train", "val" or "test" for each row.

    Args:
        table: The table to read.
        columns: The non-empty result of `find_split_columns`.
        options: `split_map` assigns other cell values to splits.
    """
    flag_splits = {
        column_name: split
        for column_name in columns
        if (split := parse_split_name(column_name)) and is_flag_column(table.columns[column_name])
    }
    if flag_splits:
        return _parse_split_flags(table, flag_splits, options)
    cells = table.columns[columns[0]]
    splits_by_cell = {}
    for distinct_cell in dict.fromkeys(cells):
        if not (split := parse_split_name(normalize_number(distinct_cell), options)):
            raise table.make_row_error(
                cells.index(distinct_cell),
                f"has {columns[0]}={distinct_cell!r}, not train, val or test. Assign it with "
                "data.split_map=VALUE=SPLIT, or set data.split_column=none.",
            )
        splits_by_cell[distinct_cell] = split
    return [splits_by_cell[cell] for cell in cells]
