"""Parsing the cells of one label column: class names, numbers, separated names, lists and multi-hot vectors."""

import ast
import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from kd_jax.data.source import NamedLabels, normalize_name
from kd_jax.data.sources.options import SourceOptions
from kd_jax.data.sources.split_names import split_words
from kd_jax.data.sources.table import Table
from kd_jax.errors import UserError

PLURAL_LABEL_NAMES = ("labels", "tags", "classes", "categories")
_SPREADSHEET_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"}
_MISSING_VALUES = {"", "NaN", "N/A", "n/a", "<NA>", "NULL", "null", *_SPREADSHEET_ERRORS}
_MISSING_NUMBERS = _MISSING_VALUES | {"nan", "NA", "None", "inf", "-inf"}
_NUMBER_PATTERN = re.compile(r"[+-]?\d+(\.\d*(e[+-]?\d+)?|,0+|e[+-]\d+)?", re.IGNORECASE)
_LIST_PATTERN = re.compile(r"\[.*\]|\(.*\)|\{[^:]*\}|set\(\)", re.DOTALL)
_STRING_LITERAL_PATTERN = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")
_BOOLEAN_VALUES = {"0": False, "1": True, "false": False, "true": True}


class ParsedLabels(NamedTuple):
    """The labels of N images, the reason for that interpretation, and the class order if it is not alphabetical."""

    labels: NamedLabels
    evidence: str
    class_order: Sequence[str] = ()


def is_numeric(cells: Sequence[str]) -> bool:
    """Returns whether a column has at least one number, and otherwise only missing values."""
    distinct_cells = set(cells) - _MISSING_NUMBERS
    return bool(distinct_cells) and all(_NUMBER_PATTERN.fullmatch(cell) for cell in distinct_cells)


def normalize_number(cell: str) -> str:
    """Converts "1.0", "1,0" and "1.00E+00" to "1". Other text, such as "007" or "1.5", is unchanged."""
    if (
        (match := _NUMBER_PATTERN.fullmatch(cell))
        and match[1]
        and (numeric_value := float(cell.replace(",", "."))).is_integer()
    ):
        return str(int(numeric_value))
    return cell


def _parse_list(cell: str) -> list[str]:
    """Returns the elements of a Python, JSON or NumPy list. A cell without brackets is one element."""
    if not _LIST_PATTERN.fullmatch(cell):
        return [cell] if cell else []
    # NumPy prints no commas, so evaluating the whole cell would concatenate adjacent strings.
    if string_literals := _STRING_LITERAL_PATTERN.findall(cell):
        return [normalize_name(ast.literal_eval(string_literal)) for string_literal in string_literals]
    list_body = re.sub(r"np\.\w+\((.*?)\)", r"\1", cell.removeprefix("set")[1:-1])
    has_spaced_values = is_numeric(list_body.split()) or set(list_body.lower().split()) <= set(_BOOLEAN_VALUES)
    return [token.strip() for token in (list_body.split() if has_spaced_values else re.split("[,;]", list_body))]


def _are_combinations(tokens_by_cell: dict[str, list[str]]) -> bool | None:
    """Decides whether cells split at punctuation are label combinations. Returns None if that is ambiguous."""
    combinations = [tokens for tokens in tokens_by_cell.values() if len(tokens) > 1]
    if any(token in tokens_by_cell for tokens in combinations for token in tokens):
        return True
    token_counts = collections.Counter(token for tokens in combinations for token in set(tokens))
    # Commas also occur within class names, as in ImageNet's "tench, Tinca tinca".
    return None if max(token_counts.values(), default=0) > 1 or re.search("[;|]", "".join(tokens_by_cell)) else False


def _are_word_lists(words_by_cell: dict[str, list[str]], is_plural: bool) -> bool | None:
    """Decides whether the words of a cell are separate labels. Returns None if that is ambiguous."""
    word_counts = collections.Counter(word for words in words_by_cell.values() for word in set(words))
    are_all_words_cells = all(word in words_by_cell for word in word_counts)
    if all(word.isdecimal() for word in word_counts):
        return True
    if not is_plural:
        return None if are_all_words_cells else False
    has_variable_length = len({len(words) for words in words_by_cell.values()}) > 1
    is_combinatorial = len(words_by_cell) >= 2 * len(word_counts) or word_counts.total() >= 3 * max(
        len(word_counts), len(words_by_cell)
    )
    if are_all_words_cells or "" in words_by_cell or (has_variable_length and is_combinatorial):
        return True
    return None if max(word_counts.values()) > 1 else False


def _split_cells(
    table: Table, column: str, distinct_cells: Sequence[str], options: SourceOptions
) -> tuple[dict[str, list[str]], str] | None:
    """Returns the tokens of each distinct cell value and a description of the format, or None for single labels."""
    is_plural = bool(set(split_words(column)[-1:]) & set(PLURAL_LABEL_NAMES))
    if options.label_separator:
        tokens_by_cell = {
            cell: [token.strip() for token in cell.split(options.label_separator)] for cell in distinct_cells
        }
        return tokens_by_cell, f"labels separated by {options.label_separator!r}"
    list_cells = [cell for cell in distinct_cells if _LIST_PATTERN.fullmatch(cell)]
    if list_cells and (
        len(list_cells) == len(set(distinct_cells) - {""}) or any(map(_STRING_LITERAL_PATTERN.search, list_cells))
    ):
        try:
            return {cell: _parse_list(cell) for cell in distinct_cells}, "lists"
        except (SyntaxError, ValueError) as error:
            raise UserError(f"The column {column!r} of {table.name} has an invalid list: {error}.") from error
    if options.label_type == "single":
        return None
    has_punctuation = bool(re.search("[;,|]", "".join(distinct_cells)))
    separator = r"\s*[;,|]\s*" if has_punctuation else r"\s+"
    tokens_by_cell = {cell: [token for token in re.split(separator, cell) if token] for cell in distinct_cells}
    format_description = "labels separated by " + ("punctuation" if has_punctuation else "spaces")
    if options.label_type == "multi":
        return tokens_by_cell, format_description
    if all(len(tokens) <= 1 for tokens in tokens_by_cell.values()):
        return (tokens_by_cell, "at most one label") if is_plural else None
    if has_punctuation:
        is_multi_label = (
            is_plural
            or is_numeric([token for tokens in tokens_by_cell.values() for token in tokens])
            or _are_combinations(tokens_by_cell)
        )
    else:
        is_multi_label = _are_word_lists(tokens_by_cell, is_plural)
    if is_multi_label is None:
        example_cell = max(tokens_by_cell, key=lambda cell: len(tokens_by_cell[cell]))
        raise UserError(
            f"In the column {column!r} of {table.name}, {example_cell!r} may be one label or several. "
            "Set data.label_type=single or data.label_type=multi."
        )
    return (tokens_by_cell, format_description) if is_multi_label else None


def _parse_multi_hot_vectors(
    table: Table, column: str, cells: list[str], tokens_by_cell: dict[str, list[str]]
) -> ParsedLabels | None:
    """Returns the labels if the tokens are multi-hot vectors, and None if they are class names."""
    vectors = [tokens for tokens in tokens_by_cell.values() if tokens]
    distinct_tokens = {token.lower() for tokens in vectors for token in tokens}
    if is_numeric(list(distinct_tokens)):
        for index, cell in enumerate(cells):
            if any("." in token for token in tokens_by_cell[cell]):
                raise table.make_row_error(index, f"has {column}={cell!r}. Soft labels are not supported.")
    length_counts = collections.Counter(len(tokens_by_cell[cell]) for cell in cells if tokens_by_cell[cell])
    has_duplicate_tokens = any(len(set(tokens)) < len(tokens) for tokens in vectors)
    if (
        not vectors
        or not distinct_tokens <= set(_BOOLEAN_VALUES)
        or not (has_duplicate_tokens or set(length_counts) == {2})
    ):
        return None
    ((vector_length, _),) = length_counts.most_common(1)
    for index, cell in enumerate(cells):
        if len(tokens_by_cell[cell]) != vector_length:
            raise table.make_row_error(
                index, f"has {column}={cell!r}, but other multi-hot cells have {vector_length} values."
            )
    labels = [
        {str(index) for index, token in enumerate(tokens_by_cell[cell]) if _BOOLEAN_VALUES[token.lower()]}
        for cell in cells
    ]
    evidence = f"The column {column!r} contains 0/1 vectors, so the classes are their indices."
    return ParsedLabels(labels, evidence, [str(index) for index in range(vector_length)])


def parse_label_cells(table: Table, column: str, options: SourceOptions) -> ParsedLabels:
    """Parses a label column into one name per row, or one set of names per row if cells can hold several.

    A single label that is missing is an empty string.

    Args:
        table: The table to read.
        column: The name of the label column.
        options: `label_type` and `label_separator` override the detection of multi-label cells.

    Returns:
        The labels of each row, and a description of the detected format.

    Raises:
        UserError: If a cell may be one label or several, and `options` does not decide.
    """
    cells = table.columns[column]
    has_numbers = is_numeric(cells)
    missing_values = _MISSING_NUMBERS if has_numbers else _MISSING_VALUES
    cells = ["" if cell in missing_values else cell for cell in cells]
    # Among several labels per cell, "1,0" is two labels and not a number with a decimal comma.
    allows_lists = options.label_type == "multi" or options.label_separator or column.lower() in PLURAL_LABEL_NAMES
    if has_numbers and not (allows_lists and any("," in cell for cell in cells)):
        cells = [normalize_number(cell) for cell in cells]
    if not (tokens_and_format := _split_cells(table, column, list(dict.fromkeys(cells)), options)):
        return ParsedLabels(cells, f"The column {column!r} contains one label per image.")
    tokens_by_cell, cell_format = tokens_and_format
    tokens_by_cell = {
        cell: [normalize_number(token) for token in tokens if token] for cell, tokens in tokens_by_cell.items()
    }
    return _parse_multi_hot_vectors(table, column, cells, tokens_by_cell) or ParsedLabels(
        [set(tokens_by_cell[cell]) for cell in cells], f"The column {column!r} contains {cell_format}."
    )
