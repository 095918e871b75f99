"""The self-contained HTML report of one run."""

import base64
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from kd_jax.errors import UserError, summarize_error
from kd_jax.files import read_json, write_text
from kd_jax.report.formatting import format_metric_rows, format_summary_entries
from kd_jax.report.plots import create_figure_spec, render_figure

RUN_FORMAT_VERSION = 1
_MAX_CURVES_PER_PANEL = 8


def read_results(run_directory: Path) -> dict[str, Any]:
    """Returns the content of results.json, or raises `UserError` if it is corrupt or its format is too new."""
    path = run_directory / "results.json"
    try:
        run_results = read_json(path)
        format_version = int(run_results["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is corrupt or was not written by kd_jax. Move or delete it.") from error
    if format_version > RUN_FORMAT_VERSION:
        raise UserError(
            f"{path} has format_version {format_version}, and this kd_jax reads up to {RUN_FORMAT_VERSION}. "
            "Upgrade kd_jax."
        )
    return run_results


def check_run_directory(run_directory: Path) -> None:
    """Raises `UserError` if a run in `run_directory` would overwrite files that no earlier run wrote."""
    if (run_directory / "results.json").exists():
        read_results(run_directory)
    elif not (run_directory / ".lock").exists():
        for filename in ("config.json", "metrics.jsonl", "report.html", "figures.json"):
            if (path := run_directory / filename).exists():
                raise UserError(
                    f"{path} was not written by a kd_jax run, and would be overwritten. Choose another --workdir."
                )


def write_page(
    path: Path,
    title: str,
    figures: Sequence[dict[str, Any]],
    *,
    summary: Mapping[str, tuple[str, str]] | None = None,
    notes: Sequence[str] = (),
    config: str = "",
) -> None:
    """Writes an HTML page that references no other file.

    Args:
        path: The output file.
        title: The page's heading.
        figures: Specifications from `create_figure_spec`.
        summary: Maps each metric's title to its (value, interval). It is shown first.
        notes: Paragraphs shown after the summary.
        config: Text shown in a collapsed section at the end.
    """
    import jinja2  # Slow to import.

    def render_svg(spec: dict[str, Any]) -> str:
        return base64.b64encode(render_figure(spec)).decode()

    template = jinja2.Template(resources.files(__package__).joinpath("page.html").read_text("utf-8"), autoescape=True)
    sections = {"summary": summary or {}, "notes": notes, "figures": figures, "config": config}
    write_text(path, template.render(title=title, render_svg=render_svg, **sections))


def _build_training_curves(run_directory: Path) -> list[dict[str, Any]]:
    """Returns at most one specification, with a panel per logged metric and a line per stage."""
    series_by_metric: dict[str, dict] = {}
    for record in map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines()):
        for metric_name in (metric_name for metric_name in record if metric_name not in ("stage", "step")):
            series_by_stage = series_by_metric.setdefault(metric_name, {})
            if record["stage"] in series_by_stage or len(series_by_stage) < _MAX_CURVES_PER_PANEL:
                series = series_by_stage.setdefault(record["stage"], {"x": [], "y": []})
                series["x"].append(record["step"])
                series["y"].append(record[metric_name])
    panels = [{"title": metric_name, "series": series} for metric_name, series in series_by_metric.items()]
    return [create_figure_spec("lines", "Training", panels=panels)] if panels else []


def write_run_report(run_directory: Path) -> Path:
    """Writes report.html from the other files in `run_directory`, and returns its path."""
    run_results = read_results(run_directory)
    try:
        config = read_json(run_directory / "config.json")
        figures = read_json(run_directory / "figures.json") + _build_training_curves(run_directory)
    except (ValueError, KeyError) as error:
        raise UserError(
            f"The run directory {run_directory} has a corrupt file ({summarize_error(error)}). Run its command again."
        ) from error
    metric_rows = format_metric_rows(run_results["metrics"])
    write_page(
        run_directory / "report.html",
        f"kd_jax: {config['name']}",
        [*figures, create_figure_spec("table", "All metrics", header=["Metric", "Value", ""], rows=metric_rows)],
        summary=format_summary_entries(run_results),
        notes=[*run_results["notes"], f"Ran for {run_results['seconds']} s on {run_results['devices']}."],
        config=json.dumps(config, indent=2, ensure_ascii=False),
    )
    return run_directory / "report.html"
