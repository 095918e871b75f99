"""Resolving the image paths and IDs of a table to files."""

import collections
import functools
import os
from pathlib import Path

from kd_jax.data.source import find_images, normalize_name
from kd_jax.data.sources.label_cells import normalize_number
from kd_jax.data.sources.options import SourceOptions
from kd_jax.data.sources.split_names import parse_split_name
from kd_jax.data.sources.table import Table
from kd_jax.errors import UserError, format_name_list


class ImageResolver:
    """Finds the files that a table's cells refer to, below the table's directory or `options.image_directory`."""

    def __init__(self, table_path: Path, options: SourceOptions) -> None:
        self.directory = table_path.parent / os.path.expanduser(options.image_directory)
        self._options = options
        if not self.directory.is_dir():
            raise UserError(f"data.image_directory={options.image_directory} is not a directory: {self.directory}.")

    @functools.cached_property
    def _files_by_name(self) -> dict[str, list[tuple[str, str]]]:
        """Maps each file name, with and without its extension, to (normalized relative path, path) pairs."""
        files_by_name = collections.defaultdict(list)
        for file in find_images(self.directory):
            relative_path = normalize_name(os.path.relpath(file, self.directory))
            for path_alias in (relative_path, os.path.splitext(relative_path)[0]):
                files_by_name[os.path.basename(path_alias)].append((path_alias, os.path.normpath(file)))
        return files_by_name

    def find_matches(self, cell: str, match_suffix: bool = True) -> list[str]:
        """Returns the images whose relative path, with or without its extension, is `cell` or ends with it."""
        cell = os.path.normpath(cell.replace("\\", "/"))
        if cell not in self._files_by_name:  # pandas writes the ID 12 as 12.0 in a float column.
            cell = normalize_number(cell)
        return [
            file
            for path_alias, file in self._files_by_name.get(os.path.basename(cell), ())
            if path_alias == cell or (match_suffix and path_alias.endswith("/" + cell))
        ]

    def count_sibling_images(self, cells: list[str]) -> int:
        """Returns the number of images in the smallest directory that holds a match for one of `cells`."""
        directories = {os.path.dirname(file) for cell in cells for file in self.find_matches(cell)}
        return min((len(find_images(directory or ".")) for directory in directories), default=0)

    def resolve_paths(self, table: Table, splits: list[str]) -> list[str]:
        """Returns the file of each row. Among several matches, one in a directory named for the row's split is used."""
        files = [os.path.normpath(self.directory / cell.replace("\\", "/")) for cell in table.images]
        missing_indices = [index for index, file in enumerate(files) if not os.path.isfile(file)]
        # If other rows are complete paths, a missing file must not be replaced by one from another directory.
        should_match_suffix = len(missing_indices) == len(files)
        for index in missing_indices:
            cell = table.images[index]
            matches = self.find_matches(cell, should_match_suffix)
            if not matches:
                hint = " If the images are elsewhere, set data.image_directory." if index == 0 else ""
                raise table.make_row_error(index, f"names {cell!r}, which is not a file in {self.directory}.{hint}")
            if len(matches) > 1:
                matches = [file for file in matches if self.get_directory_split(file) == splits[index]] or matches
            if len(matches) > 1:
                raise table.make_row_error(
                    index,
                    f"names {cell!r}, which matches {format_name_list(matches, 3)}. "
                    "Set data.image_directory, or write complete file names.",
                )
            files[index] = matches[0]
        return files

    def get_directory_split(self, file: str) -> str | None:
        """Returns the split in the name of the outermost directory of `file` below `self.directory` that has one."""
        directory_names = os.path.relpath(file, self.directory).split(os.sep)[:-1]
        return next(
            filter(None, (parse_split_name(directory_name, self._options) for directory_name in directory_names)), None
        )
