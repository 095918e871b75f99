"""Tables and a plot that compare runs, with the mean and 95% confidence interval over seeds."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from kd_jax.errors import UserError
from kd_jax.files import flatten_config, format_csv_row, read_json, write_text
from kd_jax.metrics import mean_interval
from kd_jax.report.formatting import format_metric
from kd_jax.report.pages import read_results, write_page, write_run_report
from kd_jax.report.plots import create_figure_spec, render_figure

# Metric name -> (mean, half-width of the interval).
type _Intervals = dict[str, tuple[float, float]]

_MARKER_FILENAME = ".tables"
# The primary metric of each built-in recipe. A data-free run without test images has only "agreement".
_PRIMARY_METRICS = ("accuracy", "map", "cdcl", "miou", "mse", "agreement")
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
} | {character: "\\" + character for character in "&%$#_{}"}


class TableCell(NamedTuple):
    """One cell of a sweep's two-way table. Rows and columns appear in the order of their first cells.

    Attributes:
        row: The row's title.
        column: The column's title.
        case: The key in `Sweep.cases` whose runs are averaged. The sweep must have no grid.
        metric: One of `Sweep.metrics`.
        published_value: A value from the literature, which is shown in parentheses. It is a fraction, as the metric is.
    """

    row: str
    column: str
    case: str
    metric: str = "accuracy"
    published_value: float | None = None


def _find_runs(root_directory: Path) -> tuple[dict[Path, dict[str, Any]], list[str], list[TableCell]]:
    """Returns each finished run's labels, and a sweep's metric names and table cells.

    Outside a sweep, the labels are the config fields that differ between the runs.
    """
    if (root_directory / "sweep.json").exists():
        sweep = read_json(root_directory / "sweep.json")
        finished_names = [
            run_name for run_name in sweep["runs"] if (root_directory / run_name / "finished.json").exists()
        ]
        cells = [TableCell(*fields) for fields in sweep.get("table_cells", ())]
        return (
            {root_directory / run_name: sweep["runs"][run_name] for run_name in finished_names},
            sweep["metrics"],
            cells,
        )
    configs = {
        path.parent: flatten_config(read_json(path.parent / "config.json"))
        for path in sorted(root_directory.rglob("results.json"))
    }
    fields = dict.fromkeys(field_name for config in configs.values() for field_name in config if field_name != "seed")
    varying_fields = [
        field_name
        for field_name in fields
        if len({json.dumps(config.get(field_name)) for config in configs.values()}) > 1
    ]
    labels = {
        path: {field_name: config.get(field_name, "") for field_name in varying_fields}
        for path, config in configs.items()
    }
    return labels, [], []


def _list_summary_metrics(all_results: list[dict[str, Any]]) -> list[str]:
    """Returns the names of the runs' summary metrics, with the primary metric first."""
    metric_names = dict.fromkeys(
        metric_name for run_results in all_results for metric_name in reversed(run_results["headlines"].values())
    )
    return list(
        dict.fromkeys(
            [*(metric_name for metric_name in _PRIMARY_METRICS if metric_name in metric_names), *metric_names]
        )
    )


def _compute_intervals(group_results: list[dict[str, Any]], metric_names: list[str]) -> _Intervals:
    """Averages each metric over the runs in `group_results` that have it."""
    values_by_metric = {
        metric_name: [
            run_results["metrics"][metric_name]
            for run_results in group_results
            if metric_name in run_results["metrics"]
        ]
        for metric_name in metric_names
    }
    return {
        metric_name: mean_interval(metric_values)
        for metric_name, metric_values in values_by_metric.items()
        if metric_values
    }


def _format_cell(metric_name: str, mean: float, half_width: float) -> str:
    return " ± ".join(
        format_metric(metric_name, statistic).rstrip("%")
        for statistic in (mean, half_width)
        if not math.isnan(statistic)
    )


def _build_two_way_table(
    cells: list[TableCell], grid_points: list[dict[str, Any]], intervals: list[_Intervals]
) -> tuple[list[str], list[list[str]]]:
    """Returns the header and the rows. A cell without a finished run has a dash."""
    case_intervals = {
        point["case"]: point_intervals
        for point, point_intervals in zip(grid_points, intervals)
        if point.keys() == {"case"}
    }
    columns = list(dict.fromkeys(cell.column for cell in cells))
    rows = {cell.row: dict.fromkeys(columns, "") for cell in cells}
    for row, column, case, metric, published_value in cells:
        interval = case_intervals.get(case, {}).get(metric)
        rows[row][column] = _format_cell(metric, *interval) if interval else "-"
        if published_value is not None:
            rows[row][column] += f" ({_format_cell(metric, published_value, math.nan)})"
    has_published_values = any(cell.published_value is not None for cell in cells)
    header = ["measured (published)" if has_published_values else "", *columns]
    return header, [[title, *cell_texts.values()] for title, cell_texts in rows.items()]


def _format_markdown(header: list[str], rows: list[list[str]]) -> str:
    def format_row(cells: list[str]) -> str:
        escaped_cells = (re.sub(r"([\\|<>*`\[])", r"\\\1", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join(escaped_cells)} |\n"

    return format_row(header) + "|---" * len(header) + "|\n" + "".join(map(format_row, rows))


def _format_latex(header: list[str], rows: list[list[str]]) -> str:
    def format_row(cells: list[str]) -> str:
        return " & ".join("{" + cell.translate(str.maketrans(_LATEX_ESCAPES)) + "}" for cell in cells) + " \\\\\n"

    body = f"\\hline\n{format_row(header)}\\hline\n{''.join(map(format_row, rows))}\\hline\n"
    return f"\\begin{{tabular}}{{{'l' * len(header)}}}\n{body}\\end{{tabular}}\n"


def _format_csv(header: list[str], rows: list[list[str]], metric_names: list[str], intervals: list[_Intervals]) -> str:
    """Appends a mean column and a half-width column per metric to `header` and `rows`."""
    lines = [
        format_csv_row(
            [*header, *(column for metric_name in metric_names for column in (metric_name, f"{metric_name}_ci95"))]
        )
    ]
    for row, row_intervals in zip(rows, intervals):
        statistics = (
            statistic
            for metric_name in metric_names
            for statistic in row_intervals.get(metric_name, (math.nan, math.nan))
        )
        lines.append(format_csv_row([*row, *("" if math.isnan(statistic) else statistic for statistic in statistics)]))
    return "".join(lines)


def _create_plot_spec(
    grid_points: list[dict[str, Any]], intervals: list[_Intervals], metric_name: str
) -> dict[str, Any]:
    """Plots `metric_name` as lines if the last label of every grid point is a number, and otherwise as bars."""
    means, half_widths = zip(*(point_intervals.get(metric_name, (math.nan, math.nan)) for point_intervals in intervals))
    x_label = list(grid_points[0])[-1] if grid_points[0] else ""
    if not all(type(point.get(x_label)) in (int, float) for point in grid_points):
        labels = [", ".join(map(str, point.values())) for point in grid_points]
        return create_figure_spec(
            "bars", metric_name, labels=labels, series={metric_name: means}, errors={metric_name: half_widths}
        )
    series_by_name: dict[str, dict[str, list]] = {}
    for point, mean, half_width in sorted(
        zip(grid_points, means, half_widths), key=lambda point_statistics: point_statistics[0][x_label]
    ):
        series = series_by_name.setdefault(
            ", ".join(map(str, list(point.values())[:-1])) or metric_name, {"x": [], "y": [], "band": []}
        )
        for field, coordinate in zip(series, (point[x_label], mean, half_width)):
            series[field].append(coordinate)
    return create_figure_spec(
        "lines", metric_name, panels=[{"title": metric_name, "x_label": x_label, "series": series_by_name}]
    )


def check_table_directory(root_directory: Path) -> None:
    """Raises `UserError` if `write_tables(root_directory)` would overwrite files that kd_jax did not write."""
    filenames = ["table.md", "table.csv", "table.tex", "plot.png"]
    if not (root_directory / "results.json").exists():
        filenames.append("report.html")
    if not (root_directory / _MARKER_FILENAME).exists() and (
        existing_filenames := [filename for filename in filenames if (root_directory / filename).exists()]
    ):
        raise UserError(
            f"{root_directory / existing_filenames[0]} was not written by kd_jax, and would be overwritten. "
            "Move or delete it."
        )


def write_tables(folder: str | Path) -> str:
    """Writes table.md, table.csv, table.tex, plot.png and report.html, with one row per group of seeds.

    The CSV has fractions; the other tables have percentages. The plot shows the first metric that a sweep lists, or
    else the primary metric. If the sweep has `table_cells`, they lay out every table except the CSV.

    Args:
        folder: A run directory, or a directory that contains run directories at any depth. The files are written to it.

    Returns:
        The Markdown table.
    """
    root_directory = Path(folder).expanduser()
    labels_by_run, metric_names, cells = _find_runs(root_directory)
    if not labels_by_run:
        raise UserError(
            f"There is no finished run in {root_directory}."
            if root_directory.is_dir()
            else f"The directory {root_directory} does not exist."
        )
    results_by_labels: dict[str, list[dict]] = {}
    for run_directory, labels in labels_by_run.items():
        results_by_labels.setdefault(json.dumps(labels), []).append(read_results(run_directory))
    metric_names = metric_names or _list_summary_metrics(
        [run_results for group in results_by_labels.values() for run_results in group]
    )
    grid_points = [json.loads(labels) for labels in results_by_labels]
    intervals = [_compute_intervals(group, metric_names) for group in results_by_labels.values()]
    label_header = [*grid_points[0], "seeds"]
    label_rows = [
        [*map(str, point.values()), str(len(group))] for point, group in zip(grid_points, results_by_labels.values())
    ]
    header = label_header + metric_names
    rows = [
        label_cells
        + [
            _format_cell(metric_name, *row_intervals[metric_name]) if metric_name in row_intervals else ""
            for metric_name in metric_names
        ]
        for label_cells, row_intervals in zip(label_rows, intervals)
    ]
    if cells:
        header, rows = _build_two_way_table(cells, grid_points, intervals)

    check_table_directory(root_directory)
    (root_directory / _MARKER_FILENAME).touch()
    markdown = _format_markdown(header, rows)
    write_text(root_directory / "table.md", markdown)
    write_text(root_directory / "table.tex", _format_latex(header, rows))
    write_text(root_directory / "table.csv", _format_csv(label_header, label_rows, metric_names, intervals))
    plots = [_create_plot_spec(grid_points, intervals, metric_name) for metric_name in metric_names[:1]]
    for plot in plots:
        (root_directory / "plot.png").write_bytes(render_figure(plot, "png"))
    if root_directory in labels_by_run:
        write_run_report(root_directory)
    else:
        table = create_figure_spec("table", "Mean and 95% confidence interval over seeds", header=header, rows=rows)
        write_page(root_directory / "report.html", f"kd_jax: {root_directory.resolve().name}", [table, *plots])
    return markdown
