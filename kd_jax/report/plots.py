"""Creating and rendering figure specifications.

The parameter names of the `_plot_*` functions are keys of figures.json, so they cannot be renamed.
"""

import base64
import io
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

_CAPTIONED_COLUMN_COUNT = 4


def create_figure_spec(kind: str, title: str, **plot_arguments: Any) -> dict[str, Any]:
    """Returns a figure specification, as stored in figures.json.

    Args:
        kind: "table", "lines", "bars", "scatter", "matrix", "image" or "captioned_images".
        title: The figure's heading.
        **plot_arguments: `header` and `rows` for a table, and otherwise the parameters of `_plot_KIND`.
    """
    return {"kind": kind, "title": title, **plot_arguments}


def encode_png(image: np.ndarray) -> str:
    """Returns an [H, W, C] uint8 image as a base64 PNG file."""
    buffer = io.BytesIO()
    Image.fromarray(image.squeeze(-1) if image.shape[-1] == 1 else image).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def _decode_png(png: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")


def create_image_grid_spec(
    title: str, images: np.ndarray, rows: list[str] | None = None, columns: list[str] | None = None
) -> dict[str, Any]:
    """Returns the specification of a grid of images.

    Args:
        title: The figure's heading.
        images: [row count, column count, H, W, C] uint8 images.
        rows: A label per row.
        columns: A label per column.
    """
    padded_images = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=255)
    png = encode_png(np.concatenate(np.concatenate(padded_images, 1), 1))
    return create_figure_spec("image", title, png=png, grid=images.shape[:2], rows=rows or [], columns=columns or [])


def _create_panels(figure: Any, panel_count: int, panel_height: float = 2.8) -> list[Any]:
    column_count = min(panel_count, 3)
    row_count = math.ceil(panel_count / column_count)
    figure.set_size_inches(max(3.3 * column_count, 5.5), panel_height * row_count)
    return [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def _plot_lines(figure: Any, panels: list[dict]) -> None:
    """Plots one line chart per panel, which has the keys "title", "series" and "x_label".

    "series" maps each line's name to its "x" and "y", an optional half-width "band" and an optional flag "dots".
    """
    for axes, panel in zip(_create_panels(figure, len(panels)), panels):
        for series_name, series in panel["series"].items():
            x, y = series["x"], np.array(series["y"], float)
            (line,) = axes.plot(x, y, "o" if series.get("dots") else ".-" if len(x) < 15 else "-", label=series_name)
            if "band" in series:
                half_widths = np.nan_to_num(np.array(series["band"], float))
                axes.fill_between(x, y - half_widths, y + half_widths, color=line.get_color(), alpha=0.2, linewidth=0)
        axes.set(title=panel["title"], xlabel=panel.get("x_label", "step"))
        axes.legend(fontsize=7, frameon=False)


def _plot_bars(figure: Any, labels: list[str], series: dict[str, list[float]], errors: dict | None = None) -> None:
    figure.set_size_inches(7.5, 1 + len(labels) * (0.1 + 0.09 * len(series)))
    axes, bar_height = figure.add_subplot(), 0.8 / len(series)
    for series_index, (series_name, bar_lengths) in enumerate(series.items()):
        half_widths = np.nan_to_num(np.array(errors[series_name], float)) if errors else None
        axes.barh(
            np.arange(len(labels)) + series_index * bar_height,
            np.array(bar_lengths, float),
            bar_height,
            xerr=half_widths,
            label=series_name,
        )
    axes.set_yticks(np.arange(len(labels)) + 0.4 - bar_height / 2, labels)
    axes.set_ylim(len(labels), -0.6)
    if len(series) > 1:
        figure.legend(loc="outside upper center", ncols=4, frameon=False)


def _plot_scatter(figure: Any, panels: list[dict]) -> None:
    for axes, panel in zip(_create_panels(figure, len(panels), 3.2), panels):
        points, labels = np.array(panel["points"]), np.array(panel["labels"])
        for label in np.unique(labels):
            axes.scatter(*points[labels == label].T, s=9, label=label)
        axes.set(title=panel["title"], xticks=[], yticks=[])
    axes.legend(fontsize=7, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


def _plot_matrix(figure: Any, labels: list[str], values: list[list[float]]) -> None:
    figure.set_size_inches(3 + 0.5 * len(labels), 2.2 + 0.45 * len(labels))
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    axes.imshow(values, cmap="Blues", vmin=0, vmax=1.6)
    axes.set_xticks(range(len(labels)), labels, rotation=40, ha="right")
    axes.set_yticks(range(len(labels)), labels)
    for (row_index, column_index), fraction in np.ndenumerate(values):
        axes.text(column_index, row_index, f"{100 * fraction:.0f}", ha="center", va="center")


def _plot_image(figure: Any, png: str, grid: list[int], rows: list[str], columns: list[str]) -> None:
    image = _decode_png(png)
    figure.set_size_inches(8, min(0.5 + 7 * image.height / image.width, 16))
    axes = figure.add_subplot(frame_on=False)
    axes.imshow(
        image,
        extent=(0, grid[1], grid[0], 0),
        aspect=image.height / grid[0] / image.width * grid[1],
        interpolation="none",
    )
    axes.set_yticks(np.arange(len(rows)) + 0.5, rows)
    axes.set_xticks(np.arange(len(columns)) + 0.5, columns)


def _plot_captioned_images(figure: Any, pngs: list[str], captions: list[str]) -> None:
    row_count = math.ceil(len(pngs) / _CAPTIONED_COLUMN_COUNT)
    figure.set_size_inches(2.2 * _CAPTIONED_COLUMN_COUNT, 2.1 * row_count)
    for index, (png, caption) in enumerate(zip(pngs, captions), 1):
        axes = figure.add_subplot(row_count, _CAPTIONED_COLUMN_COUNT, index, xticks=[], yticks=[], frame_on=False)
        axes.imshow(_decode_png(png), interpolation="none")
        axes.set_xlabel(caption, fontsize=8)


_PLOT_FUNCTIONS: dict[str, Callable[..., None]] = {
    "lines": _plot_lines,
    "bars": _plot_bars,
    "scatter": _plot_scatter,
    "matrix": _plot_matrix,
    "image": _plot_image,
    "captioned_images": _plot_captioned_images,
}
# A class name such as "$x$" is not parsed as math. SVG text is not converted to paths, so the browser's fonts apply.
_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def render_figure(spec: dict[str, Any], file_format: str = "svg") -> bytes:
    """Renders a specification of any kind except "table", and returns the content of a `file_format` file."""
    import matplotlib  # Slow to import.
    from matplotlib.figure import Figure

    plot_arguments = {
        argument_name: argument_value
        for argument_name, argument_value in spec.items()
        if argument_name not in ("kind", "title")
    }
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure, buffer = Figure(layout="constrained"), io.BytesIO()
        _PLOT_FUNCTIONS[spec["kind"]](figure, **plot_arguments)
        figure.savefig(buffer, format=file_format, dpi=130, bbox_inches="tight")
    return buffer.getvalue()
