"""Settings that override source detection."""

import dataclasses

from kd_jax.data.source import SPLITS, normalize_case
from kd_jax.errors import UserError, validate_choice

LAYOUTS = ("class_directories", "split_directories", "image_files", "table", "parquet", "npz", "idx", "omniglot")


@dataclasses.dataclass(frozen=True)
class SourceOptions:
    """Overrides for source detection. With the defaults, the evidence in the source decides.

    Attributes:
        layout: "auto", or one of `LAYOUTS`.
        image_column: The table column, or the `.npz` array, that holds the images.
        image_directory: The directory of a table's images, relative to the table.
        label_column: The column, array or TFDS feature that holds the labels. For a table, it may also be several
            0/1 columns, separated by commas.
        label_type: "auto", "single" (one class per image) or "multi" (a set of classes per image).
        label_separator: The string between the labels in a cell. Setting it implies `label_type="multi"`.
        split_column: The column that holds the splits, or "none" to ignore split columns.
        split_map: Entries `NAME=SPLIT` that assign a directory name, file name or split column value to "train",
            "val" or "test".
    """

    layout: str = "auto"
    image_column: str = ""
    image_directory: str = ""
    label_column: str = ""
    label_type: str = "auto"
    label_separator: str = ""
    split_column: str = ""
    split_map: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        validate_choice("data.layout", self.layout, ("auto", *LAYOUTS))
        validate_choice("data.label_type", self.label_type, ("auto", "single", "multi"))
        if self.label_separator and self.label_type == "single":
            raise UserError(f"data.label_separator={self.label_separator!r} conflicts with data.label_type=single.")
        for mapping_entry in self.split_map:
            source_split_name, _, split = mapping_entry.rpartition("=")
            if not source_split_name or split not in SPLITS:
                raise UserError(
                    f"data.split_map takes entries NAME=train, NAME=val or NAME=test, got {mapping_entry!r}."
                )

    def get_mapped_split(self, source_split_name: str) -> str | None:
        """Returns the split that `split_map` assigns to `source_split_name`, ignoring letter case, or None."""
        split_name_pairs = (mapping_entry.rsplit("=", 1) for mapping_entry in self.split_map)
        return next(
            (
                split
                for mapped_name, split in split_name_pairs
                if normalize_case(mapped_name) == normalize_case(source_split_name)
            ),
            None,
        )


DEFAULT_OPTIONS = SourceOptions()
