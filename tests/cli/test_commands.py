import csv
import json
import logging
import shutil
import sys
from pathlib import Path
from unittest import mock

import filelock
import jax
import numpy as np
import pytest

from kd_jax import inference, recipes
from kd_jax.cli import commands, main

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/format1"
SHORT_RUN_FLAGS = ["--config.train.steps=60", "--config.train.optimizer=adamw", "--config.model=small_8"]


def read_metrics(run_directory):
    return json.loads((run_directory / "results.json").read_text())["metrics"]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory, write_image_directory):
    """75 digits, with class names that need escaping in HTML, in Matplotlib and in CSV."""
    source_directory = write_image_directory(tmp_path_factory.mktemp("images"), images_per_class=25)
    (source_directory / "0").rename(source_directory / "<script>$x$")
    (source_directory / "1").rename(source_directory / "=1+1")
    return source_directory


@pytest.fixture(scope="module")
def run_command(image_directory):
    return ["run", "classifier", f"--config.data.source={image_directory}", *SHORT_RUN_FLAGS]


@pytest.fixture(scope="module")
def finished_run(run_command, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("run")
    assert main([*run_command, "--config.tensorboard", "--workdir", str(run_directory)]) == 0
    return run_directory


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_run_trains_accurate_classifier(finished_run):
    assert read_metrics(finished_run)["accuracy"] > 0.85


def test_run_writes_tensorboard_events(finished_run):
    assert any(b"classifier/loss" in path.read_bytes() for path in (finished_run / "tensorboard").iterdir())


@pytest.mark.parametrize("text", ["<script", "http"])
def test_report_page_has_no_script_or_external_reference(text, finished_run):
    assert text not in (finished_run / "report.html").read_text()


def test_predict_prints_csv_with_escaped_labels(finished_run, image_directory, run_cli):
    prediction_rows = list(csv.DictReader(run_cli("predict", finished_run / "model", image_directory)[1].splitlines()))
    assert list(prediction_rows[0]) == ["path", "label", "confidence"]
    assert {row["label"] for row in prediction_rows} == {"<script>$x$", "'=1+1", "2"}
    assert np.mean([Path(row["path"]).parent.name == row["label"].lstrip("'") for row in prediction_rows]) > 0.85


def test_evaluate_excludes_training_images(finished_run, image_directory, run_cli):
    _, stdout, stderr = run_cli("evaluate", finished_run, image_directory)
    actual = json.loads(stdout)
    assert actual["accuracy"] == read_metrics(finished_run)["accuracy"]
    assert actual["images"] == actual["accuracy_count"] == 15
    assert " 60 " in stderr


def test_report_prints_table(run_copy, run_cli):
    assert f"| 1 | {100 * read_metrics(run_copy)['accuracy']:.1f} |" in run_cli("report", run_copy)[1]


def test_run_rejects_replacing_its_input_model(run_command, run_copy, run_cli):
    assert "would replace" in run_cli(*run_command, "--workdir", run_copy, "--config.model", run_copy)[2]


def test_run_preserves_unrelated_file_in_model_directory(run_command, run_copy, run_cli):
    (run_copy / "model/user.onnx").write_text("user content")
    assert "user.onnx" in run_cli(*run_command, "--workdir", run_copy)[2]
    assert (run_copy / "model/user.onnx").read_text() == "user content"


def test_run_from_saved_model_keeps_its_test_images_held_out(
    run_command, finished_run, image_directory, tmp_path, run_cli
):
    overrides = ["--config.model", finished_run, "--config.seed=1", "--noconfig.report"]
    assert run_cli(*run_command, "--workdir", tmp_path, *overrides)[0] == 0
    assert inference.evaluate(tmp_path, image_directory)["images"] == 15


def test_run_restores_cached_results_after_another_config(run_command, finished_run, run_copy, run_cli):
    command = [*run_command, "--workdir", run_copy, "--noconfig.report"]
    expected_log = (finished_run / "metrics.jsonl").read_text()
    assert run_cli(*command, "--config.seed=1")[0] == 0
    assert (run_copy / "metrics.jsonl").read_text() != expected_log
    _, stdout, stderr = run_cli(*command)
    assert "classifier: reused" in stderr
    assert f"{read_metrics(finished_run)['accuracy']:.1%}" in stdout
    assert (run_copy / "metrics.jsonl").read_text() == expected_log
    assert read_metrics(run_copy) == read_metrics(finished_run)


def test_predict_reports_unreadable_image_after_other_rows(teacher_path, image_directory, tmp_path, run_cli):
    (tmp_path / "corrupt.jpg").write_text("not an image")
    exit_code, stdout, stderr = run_cli("predict", teacher_path, tmp_path / "corrupt.jpg", image_directory / "2")
    assert (exit_code, len(stdout.splitlines())) == (2, 26)
    assert "corrupt.jpg" in stderr


def test_option_of_another_model_kind_is_rejected(teacher_path, run_cli):
    assert "--shots does not apply" in run_cli("evaluate", teacher_path, "digits", "--shots", 2)[2]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run quickstart --config.train.step=5", "Did you mean 'train.steps'?"),
        ("run quickstart --config.train.steps=many", "takes an integer"),
        ("run quickstart --config.train.batch_size=100000", "got 100000"),
        ("run quickstart --config.method=refiled", "Did you mean 'refilled'?"),
        ("run quickstart --config.student.model=big", "Unknown model"),
        ("run quickstart --config.data.augment=wild", "Unknown augmentation"),
        ("run quickstart --config.data.unlabelled=./nonexistent", "does not exist"),
        ("run quickstart --config.teacher.classes=0:5 --config.method=kd", "kd compares logits"),
        ("run quickstart --config.data.seed=-1", "takes an integer in [0, 2**31)"),
        ("run quickstart --config.smoothing=5", "config.smoothing must be in [0, 1)"),
        ("run quickstart --config.recipe=router", "cannot be changed"),
        ("run data_free --config.teachers=2023,2024", "2023 is not a saved model"),
        ("run quikstart", "Did you mean 'quickstart'?"),
        ("run classifier", "The source name is empty"),
        ("run classifier --config.data.source=./nonexistent", "./nonexistent does not exist"),
        ("run classifier --config.data.source=empty", "class directory empty/1 is empty"),
        (
            "run distill --config.data.source=digits --config.teacher.source=./nonexistent",
            "nonexistent is not a saved model",
        ),
        ("run data_free", "config.teachers is empty"),
        ("run router --config.domains=digits", "two domains"),
        ("run few_shot --config.data.source=digits --config.shots=500", "too few"),
        ("predict nonexistent empty", "nonexistent is not a saved model"),
        ("report empty", "no finished run"),
        ("sweep nonexistent.py", "does not exist"),
        ("frobnicate", "invalid choice"),
    ],
)
def test_invalid_input_prints_one_line_before_training(
    command, message, run_cli, tmp_path, monkeypatch, write_image_directory
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kd_jax.training.Stages.train", lambda *_, **__: pytest.fail("Training started."))
    (write_image_directory(tmp_path / "empty", "0") / "1").mkdir()
    exit_code, stdout, stderr = run_cli(*command.split())
    *log_lines, error_line = stderr.splitlines()
    assert (exit_code, stdout) == (2, "")
    assert error_line.startswith("kd-jax: ")
    assert message in error_line
    assert len(log_lines) <= 6  # The source, its class counts and the networks may precede the error.


@pytest.mark.parametrize(
    "allocate",
    [lambda: np.empty(2**60, np.uint8), lambda: bytearray(2**60), lambda: jax.numpy.zeros(2**48, np.uint8).item(0)],
    ids=["numpy", "python", "xla"],
)
def test_out_of_memory_error_prints_one_line(allocate, run_cli, monkeypatch):
    monkeypatch.setattr(commands, "write_report", lambda directory: allocate())
    exit_code, _, stderr = run_cli("report", "runs")
    assert (exit_code, stderr.count("\n")) == (1, 1)
    assert stderr.startswith("kd-jax: Out of memory: ")


def test_unexpected_error_propagates(run_cli, monkeypatch):
    monkeypatch.setattr(commands, "write_report", lambda directory: int(directory))
    with pytest.raises(ValueError, match="invalid literal"):
        run_cli("report", "runs")


def test_log_record_is_flushed_before_command_returns(tmp_path, monkeypatch):
    log_path, log_snapshots = tmp_path / "log", []

    def write_and_read_log(directory):
        logging.getLogger("kd_jax.training").info("step 1")
        log_snapshots.append(log_path.read_text())

    monkeypatch.setattr(commands, "write_report", write_and_read_log)
    with log_path.open("w") as log_file, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", log_file)
        main(["report", "runs"])
    assert log_snapshots == ["step 1\n"]


def test_run_rejects_locked_directory(tmp_path, run_cli):
    with filelock.FileLock(tmp_path / ".lock"):
        assert "Another run is using" in run_cli("run", "quickstart", "--workdir", tmp_path)[2]


def test_run_preserves_unrelated_config_file(tmp_path, run_cli):
    (tmp_path / "config.json").write_text("user content")
    assert "would be overwritten" in run_cli("run", "quickstart", "--workdir", tmp_path)[2]
    assert (tmp_path / "config.json").read_text() == "user content"


@pytest.mark.parametrize(
    ("recipe", "command", "message"),
    [
        ("router", "run quickstart --workdir runs/router", "finished router run"),
        ("router", "run router --config.saved_experts=a=runs/router/model/gate", "would replace"),
        ("few_shot", "run few_shot --config.data.source=images", "other data"),
    ],
)
def test_run_rejects_replacing_model_of_another_job(
    recipe, command, message, tmp_path, run_cli, monkeypatch, write_image_directory
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURE_DIRECTORY / recipe, tmp_path / "runs" / recipe)
    write_image_directory(tmp_path / "images")
    assert message in run_cli(*command.split())[2]


@pytest.mark.parametrize(("flags", "expected"), [((), (0, True)), (("--gpus", 4, "--no-shared-teacher"), (4, False))])
def test_sweep_forwards_launch_options(flags, expected, run_cli, tmp_path, monkeypatch):
    sweep = mock.create_autospec(recipes.sweep, return_value={})
    monkeypatch.setattr(recipes, "sweep", sweep)
    run_cli("sweep", "experiment.py", "--workdir", tmp_path, *flags)
    assert (sweep.call_args.kwargs["gpu_count"], sweep.call_args.kwargs["share_teacher"]) == expected


def test_list_prints_builtin_components(run_cli):
    stdout = run_cli("list")[1]
    expected = (*recipes.list_builtin_configs(), "dkd", "dual_gan", "cms_cmm", "snail", "wrn_D_W", "digits")
    assert [expected_name for expected_name in expected if expected_name not in stdout] == []


def test_list_prints_config_fields_with_overrides(run_cli):
    lines = run_cli("list", "distill", "--config.teacher.train.steps", 7)[1].splitlines()
    assert ["teacher.train.steps", "7"] in [line.split() for line in lines]


def test_cli_import_loads_neither_jax_nor_numpy(run_python):
    script = "import sys, kd_jax.cli, kd_jax.files; print({'jax', 'numpy'} & set(sys.modules))"
    assert run_python("-c", script).strip() == "set()"
