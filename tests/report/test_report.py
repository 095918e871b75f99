import base64
import io
import re

import numpy as np
import pytest
import sklearn.metrics
from PIL import Image

from kd_jax import metrics, report
from kd_jax.files import write_json


def create_results(predictions, labels, prefix=""):
    return {
        "format_version": 1,
        "metrics": metrics.summarize_with_intervals(np.eye(2)[predictions], np.array(labels), prefix),
        "headlines": {"test accuracy": f"{prefix}accuracy"},
        "notes": [],
        "seconds": 1,
        "devices": "1 x cpu",
    }


def write_run(directory, run_results, figures=()):
    write_json(directory / "results.json", run_results)
    write_json(directory / "config.json", {"name": "example"})
    write_json(directory / "figures.json", figures)
    (directory / "metrics.jsonl").touch()


def test_summary_has_interval_and_sample_size():
    run_results = create_results([0] * 16 + [1] * 30 + [0] * 14, [0] * 30 + [1] * 30)
    assert report.format_summary_metrics(run_results) == {"test accuracy": "53.3% (95% CI 40.9% to 65.4%, n=60)"}


@pytest.mark.parametrize("prefix", ["", "teacher_"])
@pytest.mark.parametrize(("rare_prediction", "expected"), [(0, "50.0% ("), (1, "100.0% (95% CI 67.1%")])
def test_summary_adds_balanced_accuracy_for_unequal_classes(prefix, rare_prediction, expected):
    run_results = create_results([0] * 2000 + [rare_prediction] * 2, [0] * 2000 + [1] * 2, prefix)
    assert report.format_summary_metrics(run_results)["test accuracy, balanced"].startswith(expected)


def test_summary_formats_results_without_intervals():
    run_results = {"metrics": {"accuracy": 0.998, "balanced_accuracy": 0.5}, "headlines": {"test": "accuracy"}}
    assert report.format_summary_metrics(run_results) == {"test": "99.8%", "test, balanced": "50.0%"}


def test_report_page_has_one_row_per_metric(tmp_path):
    write_run(tmp_path, create_results([0, 0, 0, 0], [0, 0, 0, 1]))
    page = report.write_run_report(tmp_path).read_text()
    expected = [("accuracy", "75.0%"), ("balanced_accuracy", "50.0%"), ("imbalance_ratio", "3")]
    assert re.findall("<tr><td>(.*?)</td><td>(.*?)</td>", page) == expected


@pytest.mark.parametrize("metric_names", [("accuracy", "balanced_accuracy"), ("balanced_accuracy", "accuracy")])
def test_table_starts_with_primary_metric_in_any_summary_order(metric_names, tmp_path):
    write_run(
        tmp_path,
        create_results([0, 0, 0, 0], [0, 0, 0, 1])
        | {"headlines": {metric_name: metric_name for metric_name in metric_names}},
    )
    lines = report.write_tables(tmp_path).splitlines()
    assert lines[::2] == ["| seeds | accuracy | balanced_accuracy |", "| 1 | 75.0 | 50.0 |"]


def test_confusion_matrix_matches_scikit_learn():
    predictions, labels = np.random.default_rng(0).integers(4, size=(2, 50))
    spec = report.create_confusion_matrix_spec(np.eye(4)[predictions], labels, "abcd")
    np.testing.assert_allclose(spec["values"], sklearn.metrics.confusion_matrix(labels, predictions, normalize="true"))


def test_confusion_matrix_is_truncated_to_classes_with_most_errors():
    labels, predictions = np.array([[0, 1, 1, 1, 1, 2, 3, 3], [0, 3, 3, 1, 0, 2, 1, 3]])
    spec = report.create_confusion_matrix_spec(np.eye(4)[predictions], labels, "abcd", max_classes=2)
    assert spec["labels"] == ["b", "d"]
    np.testing.assert_allclose(spec["values"], [[0.25, 0.5], [0.5, 0.5]])


@pytest.fixture
def misclassified_spec():
    images = np.arange(4, dtype=np.uint8)[:, None, None, None] * np.ones((4, 4, 1), np.uint8)
    logits = np.log([[0.4, 0.6], [0.9, 0.1], [0.3, 0.7], [0.8, 0.2]])
    return report.create_misclassified_images_spec(images, logits, np.array([0, 0, 0, 1]), ("cat", "$x"), max_images=2)


def test_misclassified_images_are_ordered_by_loss(misclassified_spec):
    images = [Image.open(io.BytesIO(base64.b64decode(png))) for png in misclassified_spec["pngs"]]
    assert [image.getpixel((0, 0)) for image in images] == [3, 2]
    assert misclassified_spec["captions"] == ["true: $x\npredicted: cat (80%)", "true: cat\npredicted: $x (70%)"]


def test_misclassified_images_are_omitted_without_errors():
    assert report.create_misclassified_images_spec(np.zeros((2, 4, 4, 1)), np.eye(2), np.arange(2), "ab") is None


def test_report_page_renders_captions_from_figures_json(misclassified_spec, tmp_path):
    write_run(tmp_path, create_results([0, 1], [0, 1]), [misclassified_spec])
    (svg,) = re.findall('base64,(.*?)"', report.write_run_report(tmp_path).read_text())
    assert "predicted: $x (70%)" in base64.b64decode(svg).decode()
