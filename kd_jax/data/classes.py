"""Selecting a subset of a source's classes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kd_jax.data.published_splits import PUBLISHED_SPLITS
from kd_jax.data.source import SPLITS, Source, normalize_case, normalize_name
from kd_jax.data.text_files import read_text
from kd_jax.errors import UserError, make_unknown_name_error

_HEADER_NAMES = ("class", "classes", "label", "labels", "name")
_SLICE_PATTERN = re.compile(r"(.*?)\[?(-?\d*):(-?\d*)(?::([1-9]\d*))?\]?")


def _read_class_list(path: Path, classes: Sequence[str]) -> list[str]:
    """Reads class names that are separated by newlines, commas, semicolons or tabs. `#` starts a comment."""
    classes_by_alias = {normalize_case(listed_class_name): listed_class_name for listed_class_name in classes} | {
        class_alias: class_alias for class_alias in classes
    }
    listed_classes: list[str] = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        line = normalize_name(line).replace("\\", "/")
        for cell in [line] if line in classes_by_alias else re.split("[,;\t]", line.partition("#")[0]):
            if not (class_alias := cell.strip().strip('"')):
                continue
            if class_name := classes_by_alias.get(class_alias) or classes_by_alias.get(normalize_case(class_alias)):
                listed_classes.append(class_name)
            elif listed_classes or normalize_case(class_alias) not in _HEADER_NAMES:
                raise make_unknown_name_error(f"class on line {line_number} of {path}:", class_alias, classes)
    return listed_classes


def _expand_selector(selector: str, classes: Sequence[str]) -> list[str]:
    published_name, _, split = selector.rpartition("_")
    if selector in classes:
        return [selector]
    if published_name in PUBLISHED_SPLITS and split in SPLITS:
        return [class_name for class_name in classes if PUBLISHED_SPLITS[published_name](class_name) == split]
    if os.path.isfile(selector):
        return _read_class_list(Path(selector), classes)
    if match := _SLICE_PATTERN.fullmatch(selector):
        bounds = [int(bound) if bound else None for bound in match.groups()[1:]]
        return list(_expand_selector(match[1], classes) if match[1] else classes)[slice(*bounds)]
    if nested_classes := [class_name for class_name in classes if class_name.startswith(selector + "/")]:
        return nested_classes
    raise make_unknown_name_error("class or class-list file", selector, classes)


def choose_classes(classes: Sequence[str], selectors: Sequence[str | int] = ()) -> tuple[str, ...]:
    """Selects classes.

    Args:
        classes: All class names.
        selectors: Each is a class, an Omniglot alphabet, a class-list file, a published split ("vinyals_test"), or a
            slice of all classes ("0:50", "::2") or of one of those ("vinyals_test[:100]"). Empty selects all.

    Returns:
        The selected names, in the order of `classes`.
    """
    selectors = [selectors] if isinstance(selectors, str) else selectors
    selected_classes = {
        class_name for selector in selectors for class_name in _expand_selector(normalize_name(str(selector)), classes)
    }
    if selectors and not selected_classes:
        raise UserError(f"The class selection {', '.join(map(str, selectors))} matches no class.")
    return tuple(class_name for class_name in classes if class_name in selected_classes or not selectors)


def remap_labels(source: Source, classes: Sequence[str]) -> np.ndarray:
    """Returns the labels of a source relative to `classes`.

    Returns:
        [N] indices into `classes`, with -1 for other classes. For a multi-label source, [N, len(classes)] multi-hot
        labels, with zeros for the classes that the source lacks.
    """
    if source.label_type == "multi":
        column_indices = [
            source.classes.index(class_name) if class_name in source.classes else -1 for class_name in classes
        ]
        return source.labels[:, column_indices] * (np.array(column_indices) >= 0)
    class_indices = {class_name: index for index, class_name in enumerate(classes)}
    return np.array([class_indices.get(class_name, -1) for class_name in source.classes], np.int32)[source.labels]
