"""The `--config.data.NAME` settings of the commands that read a source without a config."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from kd_jax import data
from kd_jax.errors import UserError, validate_choice

_SOURCE_FIELD_TYPES = {field.name: type(field.default) for field in dataclasses.fields(data.SourceOptions)}
_MASK_FIELD_NAMES = ("background_index", "ignore_index")


def parse_reader_settings(overrides: Mapping[str, str]) -> dict[str, Any]:
    """Converts overrides such as {"data.layout": "table"} as `kd-jax run` does.

    Returns:
        Those of the keyword arguments "source_options", "background_index" and "ignore_index" that are set.
    """
    if not overrides:
        return {}
    from kd_jax.recipes.overrides import convert_value  # Slow to import, and `predict` rarely needs it.

    source_fields, mask_arguments = {}, {}
    for path, field_value in overrides.items():
        validate_choice(
            "reader setting", path, [f"data.{field_name}" for field_name in (*_SOURCE_FIELD_TYPES, *_MASK_FIELD_NAMES)]
        )
        field_name = path.removeprefix("data.")
        if field_name in _SOURCE_FIELD_TYPES:
            source_fields[field_name] = convert_value(path, field_value, _SOURCE_FIELD_TYPES[field_name])
        elif field_value.lower() != "none":
            mask_arguments[field_name] = convert_value(path, field_value, int, is_signed=True)
    source_options = data.SourceOptions(**source_fields)
    if source_options == data.SourceOptions():
        return mask_arguments
    if mask_arguments:
        raise UserError(
            f"data.{next(iter(mask_arguments))} applies to a source with masks, and "
            f"data.{next(iter(source_fields))} to a source without masks. Set only one of them."
        )
    return {"source_options": source_options}


def open_any_source(source_spec: str, overrides: Mapping[str, str]) -> data.Source | data.SegmentationSource:
    """Opens a source with masks if `overrides` or else its layout indicate masks, and otherwise a labelled source."""
    reader_arguments = parse_reader_settings(overrides)
    if "source_options" in reader_arguments:
        return data.open_source(source_spec, reader_arguments["source_options"])
    if reader_arguments or data.has_mask_layout(source_spec):
        return data.open_segmentation_source(source_spec, **reader_arguments)
    return data.open_source(source_spec)
