"""Parsing CSV files of images and labels, as spreadsheets and data frames save them."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path

from kd_jax.data.source import is_image, normalize_name
from kd_jax.data.sources.image_resolver import ImageResolver
from kd_jax.data.sources.options import SourceOptions
from kd_jax.data.sources.split_names import split_words
from kd_jax.data.sources.table import Table, get_column_name
from kd_jax.data.text_files import read_text
from kd_jax.errors import UserError, format_name_list

# A line number and the cells of that line.
type _Row = tuple[int, list[str]]

_IMAGE_COLUMN_WORDS = {"image", "img", "file", "filename", "fname", "path", "filepath", "id", "photo"}


def _parse_rows(path: Path, csv_text: str, delimiter: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(csv_text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [normalize_name(cell) for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UserError(f"Cannot read {path} as CSV: {error}.") from error
    return [(line_number, cells) for line_number, cells in rows if any(cells)]


def _find_image_rows(rows: list[_Row], refers_to_image: Callable[[str], object]) -> list[int]:
    return [index for index, (_, cells) in enumerate(rows) if len(cells) > 1 and any(map(refers_to_image, cells))]


def _read_rows(path: Path, resolver: ImageResolver) -> tuple[list[_Row], int, Callable[[str], object]]:
    """Returns the non-empty rows, the index of the first one with an image, and the predicate for image cells.

    The delimiter is the one that gives the most rows with an image. Cells are matched as file names, then as IDs.
    """
    csv_text = read_text(path)
    candidate_parses = [_parse_rows(path, csv_text, delimiter) for delimiter in ",;\t|" if delimiter in csv_text]
    predicates: tuple[Callable[[str], object], ...] = (is_image, resolver.find_matches)
    for predicate in predicates:
        matches = [(rows, _find_image_rows(rows, predicate)) for rows in candidate_parses]
        rows, indices = max(matches, key=lambda match: len(match[1]), default=([], []))
        if indices:
            return rows, indices[0], predicate
    raise UserError(
        f"{path} has no row with an image file and a label. If it lists image IDs, set data.image_directory."
    )


def _is_data_row(cells: list[str], later_rows: list[_Row], refers_to_image: Callable[[str], object]) -> bool:
    """Returns whether a row without a recognized image is a data row whose image is missing, and not the header."""
    next_cells = later_rows[0][1]
    if len(cells) != len(next_cells):
        return False
    has_id = any(re.search(r"\d", cell) and refers_to_image(later_cell) for cell, later_cell in zip(cells, next_cells))
    return has_id and any(
        cell == later_cell for _, row in later_rows if row != cells for cell, later_cell in zip(cells, row)
    )


def _choose_image_column(
    path: Path, column_names: list[str], columns: list[list[str]], refers_to_image: Callable[[str], object]
) -> int:
    """Returns the index of the column that refers to the most distinct images."""
    image_counts = [sum(bool(refers_to_image(cell)) for cell in set(cells)) for cells in columns]
    if refers_to_image is is_image:
        return next(index for index, image_count in enumerate(image_counts) if 2 * image_count > max(image_counts))
    # Small integers in a label or row-number column can equal file stems by coincidence.
    indices = [index for index, image_count in enumerate(image_counts) if image_count]
    indices = [index for index in indices if _IMAGE_COLUMN_WORDS & set(split_words(column_names[index]))] or indices
    indices = [
        index
        for index in indices
        if image_counts[index] == max(image_counts[candidate_index] for candidate_index in indices)
    ]
    if any(columns[index] != columns[indices[0]] for index in indices):
        raise UserError(
            f"The columns {format_name_list(repr(column_names[index]) for index in indices)} of {path} all match image "
            "files. Choose one with data.image_column."
        )
    return indices[0]


def read_csv_table(path: Path, resolver: ImageResolver, options: SourceOptions) -> Table:
    """Parses a CSV file. The header is optional, and lines above it are ignored as a title.

    Args:
        path: The CSV file.
        resolver: Determines which cells refer to image files.
        options: `image_column` overrides the detection of the image column.

    Returns:
        The image cells, and the other columns that are named and not empty.
    """
    rows, first_row_index, refers_to_image = _read_rows(path, resolver)
    while first_row_index and _is_data_row(rows[first_row_index - 1][1], rows[first_row_index:], refers_to_image):
        first_row_index -= 1
    has_header = first_row_index and (sum(map(bool, rows[first_row_index - 1][1])) > 1)
    header = rows[first_row_index - 1][1] if has_header else []
    rows = [row for row in rows[first_row_index:] if row[1] != header]
    column_count = max(len(cells) for _, cells in rows)
    columns = [[cells[index] if index < len(cells) else "" for _, cells in rows] for index in range(column_count)]
    column_names = (
        (header + [""] * column_count)[:column_count]
        if header
        else [f"column {index + 1}" for index in range(column_count)]
    )
    if options.image_column:
        image_index = column_names.index(get_column_name("data.image_column", options.image_column, column_names))
    else:
        image_index = _choose_image_column(path, column_names, columns, refers_to_image)
    table = Table(str(path), [(path, line_number) for line_number, _ in rows], columns[image_index], {})
    for index, (column_name, cells) in enumerate(zip(column_names, columns)):
        if header and index >= len(header) and any(cells):
            row_index = next(row_index for row_index, cell in enumerate(cells) if cell)
            raise table.make_row_error(
                row_index,
                f"has more cells than the header, which has {len(header)}. Quote cells that contain the delimiter.",
            )
        if column_name in table.columns:
            raise UserError(f"{path} has two columns named {column_name!r}.")
        if index != image_index and column_name and any(cells):
            table.columns[column_name] = cells
    return table
