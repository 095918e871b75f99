"""Mapping the values stored in masks to class indices, of which 0 is the background."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from kd_jax.constants import IGNORE_INDEX
from kd_jax.data.source import normalize_name
from kd_jax.errors import UserError

NO_BACKGROUND = -1
"""The `background_index` of masks in which every value is an object class."""

VOC_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_BACKGROUND_NAMES = frozenset({"background", "bg"})
_VOID_NAMES = frozenset({"void", "unlabelled", "unlabeled", "ignore", "ignored"})


@dataclasses.dataclass(frozen=True)
class MaskClasses:
    """The meaning of each value stored in a source's masks.

    Attributes:
        stored_names: The class name of each stored value.
        background_index: The stored value of the background, or `NO_BACKGROUND`.
        ignore_indices: The stored values of pixels that losses and metrics exclude.
        is_binary: Whether the masks are decoded as foreground and background.
    """

    stored_names: Mapping[int, str]
    background_index: int
    ignore_indices: tuple[int, ...]
    is_binary: bool

    @property
    def _object_indices(self) -> list[int]:
        return [index for index in self.stored_names if index not in (self.background_index, *self.ignore_indices)]

    @property
    def names(self) -> tuple[str, ...]:
        """The background's name, which is present even if no pixel has it, and then the object classes."""
        background_name = self.stored_names.get(self.background_index, "background")
        return background_name, *(self.stored_names[index] for index in self._object_indices)

    @property
    def index_map(self) -> dict[int, int] | None:
        """Maps each stored value to its index in `names`, or to `IGNORE_INDEX`. None if no value changes."""
        index_map = {
            stored_value: class_index
            for class_index, stored_value in enumerate([self.background_index, *self._object_indices])
        }
        index_map |= dict.fromkeys(self.ignore_indices, IGNORE_INDEX)
        return (
            None if all(stored_value == class_index for stored_value, class_index in index_map.items()) else index_map
        )


def read_class_names(path: Path) -> tuple[str, ...]:
    """Returns the non-empty lines of a UTF-8 text file."""
    try:
        return tuple(filter(None, map(normalize_name, path.read_text(encoding="utf-8-sig").splitlines())))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Convert it to UTF-8.") from error


def resolve_mask_classes(
    stored_names: Mapping[int, str], background_index: int | None, ignore_index: int | None
) -> MaskClasses:
    """Decides which stored values are the background and which are ignored.

    Args:
        stored_names: The class name of each stored value, in increasing order of value.
        background_index: As in `open_segmentation_source`.
        ignore_index: As in `open_segmentation_source`.

    Returns:
        The classes.

    Raises:
        UserError: If an index is out of range, both are equal, or the number of classes is not from 2 to 255.
    """
    valid_background_indices = (None, NO_BACKGROUND, IGNORE_INDEX, *stored_names)
    if background_index not in valid_background_indices:
        raise UserError(
            f"data.background_index must be a class index up to {max(stored_names, default=0)}, {IGNORE_INDEX}, "
            f"or {NO_BACKGROUND} for no background, got {background_index}."
        )
    if ignore_index is not None and ignore_index < 0:
        raise UserError(f"data.ignore_index must be non-negative, got {ignore_index}.")
    if ignore_index is not None and ignore_index == background_index:
        raise UserError(f"data.background_index and data.ignore_index must differ, got {ignore_index} for both.")

    def find_indices(candidate_names: frozenset[str]) -> list[int]:
        return [index for index, class_name in stored_names.items() if class_name.strip("_").lower() in candidate_names]

    void_indices = find_indices(_VOID_NAMES)
    if background_index is None:
        # A list that names its void class, and has another class at 0, is evidence that 0 is an object class.
        default_index = NO_BACKGROUND if ignore_index == 0 or (void_indices and 0 not in void_indices) else 0
        named_indices = [index for index in find_indices(_BACKGROUND_NAMES) if index != ignore_index]
        background_index = named_indices[0] if named_indices else default_index
    ignore_indices = {IGNORE_INDEX, *(void_indices if ignore_index is None else [ignore_index])} - {background_index}
    is_binary = list(stored_names) == [0, 1] and ignore_index is None and background_index != IGNORE_INDEX
    classes = MaskClasses(stored_names, background_index, tuple(sorted(ignore_indices)), is_binary)
    if not 2 <= (class_count := len(classes.names)) <= IGNORE_INDEX:
        raise UserError(f"Masks must have from 2 to {IGNORE_INDEX} classes with the background, got {class_count}.")
    return classes
