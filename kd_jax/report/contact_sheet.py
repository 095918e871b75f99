"""A contact sheet: a PNG file with one row of example images per class of a source."""

import io
import os
import textwrap
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from kd_jax import data
from kd_jax.data.images import sample_evenly_spaced_indices
from kd_jax.errors import UserError
from kd_jax.files import replace_path_atomically
from kd_jax.report.plots import create_image_grid_spec, render_figure

_MAX_CLASS_COUNT, _COLUMN_COUNT, _THUMBNAIL_SIZE = 20, 10, 96
_LABEL_WIDTH = 24
_MASK_TINT = np.array([255, 0, 255])
# The PNG "Title" field, which identifies a file that may be replaced.
_TITLE = "kd-jax contact sheet"


def _is_contact_sheet(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get("Title") == _TITLE
    except OSError:
        return False


def check_contact_sheet_path(output_path: str | Path, source: data.Source | data.SegmentationSource) -> None:
    """Raises a `UserError` unless `output_path` is a new PNG file or an earlier contact sheet, outside the source."""
    path = Path(output_path).expanduser()
    if path.suffix.lower() != ".png":
        raise UserError(f"--output must end in .png, got {output_path}.")
    if os.path.lexists(path) and not (path.is_file() and _is_contact_sheet(path)):
        raise UserError(
            f"{output_path} exists and is not an earlier contact sheet. Choose another --output, or delete it."
        )
    source_name = (source if isinstance(source, data.Source) else source.images).name
    if Path(source_name).is_dir() and path.resolve().is_relative_to(Path(source_name).resolve()):
        raise UserError(f"--output={output_path} is inside the source {source_name}, where it could be read as data.")


def write_contact_sheet(source: data.Source | data.SegmentationSource, output_path: str | Path) -> None:
    """Writes up to 10 evenly spaced images of each of up to 20 evenly spaced classes, as training scales them.

    Args:
        source: If it has masks, the pixels of each row's class are tinted magenta.
        output_path: A path that `check_contact_sheet_path` accepts.
    """
    check_contact_sheet_path(output_path, source)
    image_source = source if isinstance(source, data.Source) else source.labelled_images
    resize_mode = "pad" if isinstance(source, data.Source) else "stretch"
    geometry = data.choose_geometry(image_source.get_encoded_image, len(image_source), _THUMBNAIL_SIZE, resize_mode)
    labels = sample_evenly_spaced_indices(len(image_source.classes), _MAX_CLASS_COUNT)
    grid = np.full((len(labels), _COLUMN_COUNT, _THUMBNAIL_SIZE, _THUMBNAIL_SIZE, 3), 255, np.uint8)
    row_names = []
    for row, label in zip(grid, labels):
        indices = np.flatnonzero(
            image_source.labels[:, label] if image_source.label_type == "multi" else image_source.labels == label
        )
        row_names.append(textwrap.fill(f"{image_source.classes[label]} ({len(indices):,})", _LABEL_WIDTH))
        for cell, index in zip(row, indices[sample_evenly_spaced_indices(len(indices), _COLUMN_COUNT)].tolist()):
            cell[:] = data.read_image(image_source.get_encoded_image(index), geometry)
            if isinstance(source, data.SegmentationSource):
                is_in_class = source.read_mask(index, cell.shape[:2]) == label
                cell[is_in_class] = (cell[is_in_class] + _MASK_TINT) // 2
    png_bytes = render_figure(create_image_grid_spec(_TITLE, grid, row_names), "png")
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("Title", _TITLE)
    with replace_path_atomically(Path(output_path).expanduser()) as temporary_path:
        Image.open(io.BytesIO(png_bytes)).save(temporary_path, "PNG", pnginfo=png_info)
