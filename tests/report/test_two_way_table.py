"""The two-way table of a sweep, with published values."""

import pytest

from kd_jax import report
from kd_jax.files import write_json

ACCURACIES = {"a/seed0": 0.70, "a/seed1": 0.72, "b/seed0": 0.5}
CELLS = [
    report.TableCell("teacher", "pair_1", "a", "teacher_accuracy", 0.9),
    report.TableCell("kd", "pair_1", "a", published_value=0.733),
    report.TableCell("kd", "pair_2", "b"),
    report.TableCell("crd", "pair_2", "unfinished", published_value=0.6),
]


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    for run_name, accuracy in ACCURACIES.items():
        (directory / run_name).mkdir(parents=True)
        metrics = {"accuracy": accuracy, "teacher_accuracy": 0.8}
        write_json(directory / run_name / "results.json", {"format_version": 1, "metrics": metrics, "headlines": {}})
        write_json(directory / run_name / "finished.json", "")
    labels_by_run = {run_name: {"case": run_name.partition("/")[0]} for run_name in (*ACCURACIES, "unfinished/seed0")}
    write_json(
        directory / "sweep.json",
        {"metrics": ["accuracy", "teacher_accuracy"], "runs": labels_by_run, "table_cells": CELLS},
    )
    report.write_tables(directory)
    return directory


def test_markdown_table_has_published_value_beside_mean(sweep_directory):
    assert (sweep_directory / "table.md").read_text("utf-8").splitlines() == [
        "| measured (published) | pair_1 | pair_2 |",
        "|---|---|---|",
        "| teacher | 80.0 ± 0.0 (90.0) |  |",
        "| kd | 71.0 ± 12.7 (73.3) | 50.0 |",
        "| crd |  | - (60.0) |",
    ]


def test_latex_table_has_published_value_beside_mean(sweep_directory):
    assert r"{kd} & {71.0 $\pm$ 12.7 (73.3)} & {50.0} \\" in (sweep_directory / "table.tex").read_text("utf-8")
