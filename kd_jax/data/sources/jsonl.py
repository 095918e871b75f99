"""Parsing JSON Lines files of images and labels, such as Hugging Face's `metadata.jsonl`."""

import json
from pathlib import Path

from kd_jax.data.source import is_image
from kd_jax.data.sources.options import SourceOptions
from kd_jax.data.sources.table import Table, format_cell, get_column_name
from kd_jax.data.text_files import read_text
from kd_jax.errors import UserError, format_name_list


def read_jsonl_table(path: Path, options: SourceOptions) -> Table:
    """Parses a file with one JSON object per line. The image column is `file_name`, or the first with a file name."""
    records = {}
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                records[line_number] = json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(f"Line {line_number} of {path} is not valid JSON: {error.msg}.") from error
            if not isinstance(records[line_number], dict):
                raise UserError(f"Line {line_number} of {path} must be a JSON object, got {line[:40]!r}.")
    if not records:
        raise UserError(f"{path} has no rows.")
    column_names = list(dict.fromkeys(column_name for record in records.values() for column_name in record))
    columns = {
        column_name: [format_cell(record.get(column_name)) for record in records.values()]
        for column_name in column_names
    }
    if options.image_column:
        image_column = get_column_name("data.image_column", options.image_column, column_names)
    else:
        candidate_columns = (
            column_name
            for column_name in ("file_name", *column_names)
            if any(map(is_image, columns.get(column_name, ())))
        )
        if not (image_column := next(candidate_columns, "")):
            raise UserError(
                f"No key of {path} contains image paths. Set data.image_column: {format_name_list(column_names)}."
            )
    image_paths = columns.pop(image_column)
    return Table(str(path), [(path, line_number) for line_number in records], image_paths, columns)
