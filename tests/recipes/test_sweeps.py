import contextlib
import csv
import json
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy

from kd_jax import recipes, report
from kd_jax.errors import UserError
from kd_jax.recipes import sweeps
from kd_jax.training import loop

SHORT_DISTILLATION_OVERRIDES = {
    "train.steps": 4,
    "train.optimizer": "sgd",
    "guard": False,
    "baseline": False,
    "report": False,
}
EXPERIMENT_FILES = [
    path
    for path in sorted((Path(__file__).parents[2] / "experiments").glob("*/*.py"))
    if "\ndef get_sweep" in path.read_text()
]
CUSTOM_LOSSES_SOURCE = """
import jax.numpy as jnp

def non_finite_loss(student_logits):
    return jnp.nan * student_logits.sum()

def untraceable_loss(student_logits):
    return float(student_logits.sum())
"""


def find_result_paths(sweep_directory):
    return sorted(sweep_directory.glob("*/seed*/results.json"))


def load_weights(sweep_directory, slug):
    (path,) = sweep_directory.glob(f"{slug}-????/seed0/model/model.safetensors")
    return np.concatenate([array.ravel() for _, array in sorted(safetensors.numpy.load_file(path).items())])


@pytest.fixture(scope="module")
def classifier_overrides(tiny_model_name):
    return {"data.source": "digits", "model": tiny_model_name, "train.optimizer": "sgd", "report": False}


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory, write_image_directory, tiny_model_name):
    """A sweep of two seeds with one valid and one invalid case: its definition, directory and errors."""
    temporary_directory = tmp_path_factory.mktemp("sweep")
    overrides = SHORT_DISTILLATION_OVERRIDES | {
        "data.source": write_image_directory(temporary_directory / "images", "0123"),
        "data.classes": "2:",
        "data.unlabelled": "",
        "teacher.classes": ":2",
        "student.model": tiny_model_name,
        "teacher.model": tiny_model_name,
        "teacher.train.steps": 4,
        "teacher.train.optimizer": "sgd",
    }
    cases = {"invalid": {"method": "kd"}, "=a_b|": {"method": "embedding"}}
    definition = recipes.Sweep("quickstart", overrides, cases=cases, seeds=(0, 1))
    errors = recipes.sweep(definition, temporary_directory / "runs")
    return (
        definition,
        temporary_directory / "runs",
        errors,
        [json.loads(path.read_text()) for path in find_result_paths(temporary_directory / "runs")],
    )


def test_sweep_continues_after_failed_run(finished_sweep):
    _, _, errors, run_results = finished_sweep
    assert ["compares logits" in message for message in errors.values()] == [True, True]
    assert len(run_results) == 2


def test_sweep_reuses_teacher_stage(finished_sweep):
    assert [run_results["stages"]["teacher"] for run_results in finished_sweep[3]] == ["computed", "reused"]


def test_sweep_table_has_mean_and_t_interval(finished_sweep):
    _, sweep_directory, _, all_run_results = finished_sweep
    (row,) = csv.DictReader((sweep_directory / "table.csv").read_text().splitlines())
    first_accuracy, second_accuracy = (run_results["metrics"]["accuracy"] for run_results in all_run_results)
    assert float(row["accuracy"]) == pytest.approx((first_accuracy + second_accuracy) / 2)
    assert float(row["accuracy_ci95"]) == pytest.approx(12.706 * abs(first_accuracy - second_accuracy) / 2, rel=1e-3)


def test_sweep_tables_escape_case_titles(finished_sweep):
    sweep_directory = finished_sweep[1]
    assert r"=a_b\|" in report.write_tables(sweep_directory)
    assert "'=a_b|" in (sweep_directory / "table.csv").read_text()
    assert r"=a\_b" in (sweep_directory / "table.tex").read_text()


def test_sweep_skips_completed_runs_until_their_data_changes(finished_sweep):
    definition, sweep_directory, _, _ = finished_sweep

    def get_modification_times():
        return np.array([path.stat().st_mtime_ns for path in find_result_paths(sweep_directory)])

    initial_times = get_modification_times()
    recipes.sweep(definition, sweep_directory)
    np.testing.assert_array_equal(get_modification_times(), initial_times)
    (sweep_directory.parent / "images/3/0.png").unlink()
    recipes.sweep(definition, sweep_directory)
    assert (get_modification_times() > initial_times).all()


def test_editing_a_custom_loss_changes_the_input_hash(tmp_path):
    hashes = []
    for directory, factor in (("first", 1), ("second", 2)):
        (path := tmp_path / directory / "losses_v2.py").parent.mkdir()
        path.write_text(f"def loss(student_logits): return {factor} * student_logits.sum()")
        with contextlib.chdir(path.parent):
            hashes.append(sweeps._hash_referenced_input("kd+0.5*losses_v2:loss"))
        del sys.modules["losses_v2"]
    assert hashes[0] != hashes[1]


def test_sweep_does_not_overwrite_unrelated_files(tmp_path):
    (tmp_path / "table.tex").write_text("the user's table")
    with pytest.raises(UserError, match="overwrit"):
        recipes.sweep(recipes.Sweep("quickstart"), tmp_path)


@pytest.fixture
def create_online_sweep(teacher_path, tiny_model_name, tmp_path):
    (tmp_path / "custom.py").write_text(CUSTOM_LOSSES_SOURCE)
    overrides = SHORT_DISTILLATION_OVERRIDES | {
        "teacher.source": teacher_path,
        "teacher.online": True,
        "data.unlabelled": "",
    }
    overrides |= {"train.learning_rate": 0.002, "refilled.first_stage": 0.25, "student.model": tiny_model_name}

    def create_sweep(*methods):
        cases = {
            method_name: {
                "method": f"{tmp_path}/custom.py:{method_name}" if method_name in CUSTOM_LOSSES_SOURCE else method_name
            }
            for method_name in methods
        }
        return recipes.Sweep("quickstart", overrides, cases=cases, seeds=(0,))

    return create_sweep


def test_jointly_trained_runs_match_separate_runs(create_online_sweep, tmp_path, monkeypatch):
    task_counts, compile_program = [], loop.compile_program
    monkeypatch.setattr(
        loop,
        "compile_program",
        lambda spec, *arguments: task_counts.append(len(spec.tasks)) or compile_program(spec, *arguments),
    )
    errors = recipes.sweep(create_online_sweep("kd", "refilled", "non_finite_loss"), tmp_path / "joint")
    assert task_counts[:2] == [1, 3]  # The programs train ReFilled's stage 1, and then all three runs.
    assert ["non_finite_loss is not finite at step 1." in message for message in errors.values()] == [True]
    assert not recipes.sweep(create_online_sweep("kd", "refilled"), tmp_path / "separate", share_teacher=False)
    for method in ("kd", "refilled"):
        actual, expected = (load_weights(tmp_path / sweep_name, method) for sweep_name in ("joint", "separate"))
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    for actual_path, expected_path in zip(
        find_result_paths(tmp_path / "joint"), find_result_paths(tmp_path / "separate"), strict=True
    ):
        assert json.loads(actual_path.read_text())["stages"] == json.loads(expected_path.read_text())["stages"]
        assert len(actual_path.with_name("metrics.jsonl").read_text().splitlines()) == 4


def test_untraceable_loss_fails_only_its_run(create_online_sweep, tmp_path):
    errors = recipes.sweep(create_online_sweep("kd", "untraceable_loss"), tmp_path / "runs")
    assert [run_name.partition("-")[0] for run_name in errors] == ["untraceable_loss"]
    assert len(find_result_paths(tmp_path / "runs")) == 1


def test_gpu_workers_execute_each_run_once_on_one_device(classifier_overrides, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,7")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    definition = recipes.Sweep("classifier", classifier_overrides, grid={"train.steps": (2, 0)}, seeds=(0,))
    errors = recipes.sweep(definition, tmp_path, gpu_count=2)
    assert [run_name.partition("-")[0] for run_name in errors] == ["0"]
    assert (tmp_path / "table.md").read_text().splitlines()[2].startswith("| 2 | 1 |")
    prefixes = [line.partition(" Starting")[0] for line in capfd.readouterr().err.splitlines() if " Starting" in line]
    assert len(prefixes) == 2
    assert set(prefixes) <= {"[GPU 3]", "[GPU 5]"}
    with pytest.raises(UserError, match=r"--gpus must be in \[1, 3\].*got 4"):
        recipes.sweep(definition, tmp_path, gpu_count=4)


def test_preempted_slurm_job_resumes_to_identical_weights(classifier_overrides, tmp_path, monkeypatch):
    overrides = classifier_overrides | {"train.steps": 600}
    recipes.run("classifier", tmp_path / "uninterrupted-0000/seed0", overrides)
    monkeypatch.setenv("KD_JAX_PROGRESS_SECONDS", "0")

    def read_job_log():
        return "".join(path.read_text() for path in tmp_path.glob("sweep/slurm/*.err"))

    def preempt_job():
        """Sends Slurm's preemption signals after the job starts training."""
        deadline = time.monotonic() + 300
        while "steps/s" not in read_job_log() and time.monotonic() < deadline:
            time.sleep(0.01)
        for process in psutil.Process().children(recursive=True):
            if process.status() != psutil.STATUS_ZOMBIE and "submitit.core._submit" in process.cmdline():
                process.send_signal(signal.SIGTERM)
                process.send_signal(signal.SIGUSR2)

    threading.Thread(target=preempt_job, daemon=True).start()
    definition = recipes.Sweep("classifier", overrides, seeds=(0,))
    assert not recipes.sweep(definition, tmp_path / "sweep", slurm={"cluster": "local", "timeout_min": 10})
    assert read_job_log().count("Starting") == 2
    assert read_job_log().count("classifier: 2 of 600 steps") == 1  # The second attempt did not start from step 0.
    np.testing.assert_array_equal(load_weights(tmp_path / "sweep", "run"), load_weights(tmp_path, "uninterrupted"))


@pytest.mark.parametrize("path", EXPERIMENT_FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_experiment_file_defines_a_valid_sweep(path):
    for argument in ("", ":full")[: 1 + ("get_sweep(size" in path.read_text())]:
        runs = recipes.load_sweep(f"{path}{argument}").create_runs({"seed": 3})
        assert {run.config.seed for run in runs.values()} == {3}
