"""Interpreting a table's columns as the labels and splits of its images."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kd_jax.data.source import NamedLabels
from kd_jax.data.sources.label_columns import choose_label_columns, parse_labels
from kd_jax.data.sources.options import SourceOptions
from kd_jax.data.sources.split_columns import find_split_columns, parse_split_columns
from kd_jax.data.sources.table import Table
from kd_jax.errors import UserError, format_name_list

# The cells of a split whose labels are withheld. Hugging Face datasets use -1.
_WITHHELD_LABELS = {"", "-1", "[]"}


class Annotations(NamedTuple):
    """The labelled rows of a table: their indices in it, their labels and splits, and how they were interpreted."""

    indices: list[int]
    labels: NamedLabels
    splits: list[str]
    class_order: Sequence[str]
    evidence: list[str]
    warnings: list[str]


def parse_annotations(
    table: Table, file_splits: Mapping[Path, str], options: SourceOptions, class_columns: Sequence[str] = ()
) -> Annotations:
    """Finds and parses the label and split columns.

    Args:
        table: The rows of one or more files.
        file_splits: The split of each file's rows. A split column subdivides the rows of "train" files.
        options: Overrides for the detection.
        class_columns: The 0/1 column of each class, if the format defines them. The table then has no split column.
    """
    if not len(table):
        raise UserError(f"{table.name} has no rows.")
    splits = [file_splits[path] for path, _ in table.locations]
    evidence, warnings = [], []
    train_indices = [index for index, split in enumerate(splits) if split == "train"]
    train_table = table.take(train_indices)
    split_columns = find_split_columns(train_table, options) if train_indices and not class_columns else []
    if split_columns and options.split_column != "none":
        for index, split in zip(train_indices, parse_split_columns(train_table, split_columns, options)):
            splits[index] = split
        evidence.append(f"The splits are in the column {format_name_list(map(repr, split_columns))}.")

    non_split_columns = {
        column_name: cells for column_name, cells in table.columns.items() if column_name not in split_columns
    }
    table = dataclasses.replace(table, columns=non_split_columns)
    label_columns = (
        list(class_columns) if class_columns and not options.label_column else choose_label_columns(table, options)
    )
    indices = list(range(len(table)))
    test_indices = [index for index in indices if splits[index] == "test"]
    test_cells = {table.columns[column_name][index] for column_name in label_columns for index in test_indices}
    if 0 < len(test_indices) < len(table) and len(test_cells) == 1 and test_cells <= _WITHHELD_LABELS:
        indices = [index for index in indices if splits[index] != "test"]
        warnings.append(f"Skipped the {len(test_indices)} test images of {table.name}, which have no labels.")

    parsed_labels = parse_labels(table.take(indices), label_columns, options)
    evidence.append(parsed_labels.evidence)
    if unused_columns := [column_name for column_name in table.columns if column_name not in label_columns]:
        evidence.append(f"Unused columns: {format_name_list(unused_columns, 10)}.")
    return Annotations(
        indices,
        parsed_labels.labels,
        [splits[index] for index in indices],
        parsed_labels.class_order,
        evidence,
        warnings,
    )
