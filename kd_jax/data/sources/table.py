"""A table of text cells: the common form of CSV, JSON Lines and Parquet annotations."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from kd_jax.data.source import normalize_case, normalize_name
from kd_jax.data.sources.split_names import split_words
from kd_jax.errors import UserError, make_unknown_name_error


@dataclasses.dataclass(frozen=True)
class Table:
    """The annotations of N images.

    Attributes:
        name: The file or directory, for messages.
        locations: The file and the line or row number of each image.
        images: The image path or ID of each row.
        columns: The N cells of each other column. A missing value is an empty string.
    """

    name: str
    locations: list[tuple[Path, int]]
    images: list[str]
    columns: dict[str, list[str]]

    def __len__(self) -> int:
        return len(self.locations)

    def format_location(self, index: int) -> str:
        """Returns the location of a row as "line 5 of labels.csv"."""
        path, row_number = self.locations[index]
        return f"{'row' if path.suffix.lower() == '.parquet' else 'line'} {row_number} of {path}"

    def make_row_error(self, index: int, error_message: str) -> UserError:
        """Returns an error whose message is the location of a row followed by `error_message`."""
        location = self.format_location(index)
        return UserError(f"{location[0].upper()}{location[1:]} {error_message}")

    def take(self, indices: Sequence[int]) -> Self:
        """Returns the table of the rows at `indices`."""
        return dataclasses.replace(
            self,
            locations=[self.locations[index] for index in indices],
            images=[self.images[index] for index in indices],
            columns={column_name: [cells[index] for index in indices] for column_name, cells in self.columns.items()},
        )


def concatenate_tables(table_name: str, tables: Sequence[Table]) -> Table:
    """Returns the rows of all tables. The cells of a column that a table lacks are empty."""
    column_names = dict.fromkeys(column for table in tables for column in table.columns)
    return Table(
        table_name,
        [location for table in tables for location in table.locations],
        [image for table in tables for image in table.images],
        {
            column: [cell for table in tables for cell in table.columns.get(column, [""] * len(table))]
            for column in column_names
        },
    )


def format_cell(cell_value: Any) -> str:
    """Converts a JSON or Parquet value to the text that pandas would write to a CSV file."""
    return "" if cell_value is None else normalize_name(str(cell_value))


def normalize_column_name(column_name: str) -> str:
    """Returns a column name in snake_case: "Class Name" and "className" both become "class_name"."""
    return "_".join(split_words(column_name)) if not re.search(r"\d", column_name) else normalize_case(column_name)


def get_column_name(parameter: str, requested_name: str, column_names: Sequence[str]) -> str:
    """Returns the column that the value `requested_name` of `parameter` refers to, ignoring case if necessary."""
    if requested_name in column_names:
        return requested_name
    for column in column_names:
        if normalize_case(column) == normalize_case(requested_name.strip()):
            return column
    raise make_unknown_name_error(parameter, requested_name, column_names)
