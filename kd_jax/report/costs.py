"""The table of model sizes, speeds and scores."""

from collections.abc import Mapping
from typing import Any

from kd_jax import zoo
from kd_jax.report.plots import create_figure_spec


def create_cost_table(
    models: Mapping[str, zoo.Model], scores: Mapping[str, float], probe_scores: Mapping[str, float] | None = None
) -> dict[str, Any]:
    """Returns a table of each model's input size, size, FLOPs and measured latency. An unknown value is left blank.

    Args:
        models: Title -> model.
        scores: Title -> test score, for the models that have one. If none has, the column is omitted.
        probe_scores: Title -> the cross-validated score of a linear probe. If given, the table has another column.
    """
    all_columns = {"Probe, cross-validated": probe_scores, "Test score": scores}
    score_columns = {column_title: column for column_title, column in all_columns.items() if column}
    rows = []
    for title, model in models.items():
        byte_count, flop_count = zoo.count_variable_bytes(model), zoo.count_flops(model)
        rows.append(
            [
                title,
                "{}x{}".format(*model.preprocessing.input_shape),
                f"{byte_count / 1e6:.2f} MB" if byte_count else "",
                f"{flop_count / 1e6:,.1f} M" if flop_count else "",
                f"{zoo.measure_latency(model) * 1e3:.2f} ms",
                *(
                    f"{column_scores[title]:.1%}" if title in column_scores else ""
                    for column_scores in score_columns.values()
                ),
            ]
        )
    header = ["", "Input", "Size", "FLOPs per image", "Latency, one image", *score_columns]
    return create_figure_spec("table", "Size and speed", header=header, rows=rows)
