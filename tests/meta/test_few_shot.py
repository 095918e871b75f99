"""Few-shot classification and regression, through the recipe and the commands."""

import csv
import json
from pathlib import Path

import chex
import numpy as np
import pytest

from kd_jax import inference, meta, recipes, zoo

SETTINGS = {
    "data.source": "digits",
    "data.classes": "0:6",
    "ways": 3,
    "episodes": 50,
    "model": "small_8",
    "train.steps": 60,
    "train.optimizer": "adamw",
}


@pytest.fixture(scope="module")
def protonet_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("protonet")
    return run_directory, recipes.run("few_shot", run_directory, SETTINGS)["metrics"]


@pytest.fixture(scope="module")
def query_directory(tmp_path_factory, write_image_directory):
    return write_image_directory(tmp_path_factory.mktemp("queries"), "67", 20)


def test_protonet_accuracy_on_held_out_classes_exceeds_chance(protonet_run):
    _, metrics = protonet_run
    assert metrics["accuracy"] > 0.5
    assert 0 < metrics["ci95"] < 0.1


def test_predict_learns_classes_from_an_imbalanced_support_set(
    protonet_run, query_directory, tmp_path, write_image_directory, run_cli
):
    write_image_directory(tmp_path, "6", 2)
    write_image_directory(tmp_path, "7", 5)
    exit_code, stdout, _ = run_cli("predict", protonet_run[0], "--support", tmp_path, query_directory)
    records = list(csv.DictReader(stdout.splitlines()))
    assert exit_code == 0
    assert len(records) == 40
    assert np.mean([Path(record["path"]).parent.name == record["label"] for record in records]) > 0.8


def test_predict_requires_a_support_set(protonet_run, query_directory, run_cli):
    assert "needs --support" in run_cli("predict", protonet_run[0], query_directory)[2]


def test_evaluate_scores_episodes_of_a_new_source(protonet_run, query_directory):
    assert inference.evaluate(protonet_run[0], query_directory, shots=2)["accuracy"] > 0.7


@pytest.fixture(scope="module")
def frozen_versa_run(tmp_path_factory, teacher_path):
    run_directory = tmp_path_factory.mktemp("versa")
    settings = SETTINGS | {"model": teacher_path, "frozen": True, "method": "versa", "report": False}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("KD_JAX_MEMORY_MB", "0")  # A memory limit of 0 streams the cached features from disk.
        return run_directory, recipes.run("few_shot", run_directory, settings)["metrics"]


def test_versa_learns_from_streamed_frozen_features(frozen_versa_run):
    _, metrics = frozen_versa_run
    assert metrics["accuracy"] > 0.6
    assert 0 < metrics["calibration_error"] < 1


def test_frozen_backbone_is_saved_unchanged(frozen_versa_run, teacher):
    params = {layer_name: layer for layer_name, layer in teacher.variables["params"].items() if layer_name != "head"}
    actual = zoo.load(frozen_versa_run[0] / "model/backbone").variables
    chex.assert_trees_all_equal(actual, teacher.variables | {"params": params})


def test_pretraining_trains_the_backbone_and_then_freezes_it(tmp_path, monkeypatch):
    initial_learners, trained_learners, meta_train = [], [], meta.meta_train

    def record_meta_train(learner, *args, **kwargs):
        initial_learners.append(learner)
        trained_learners.append(meta_train(learner, *args, **kwargs))
        return trained_learners[-1]

    monkeypatch.setattr(meta, "meta_train", record_meta_train)
    settings = {"pretraining": 0.5, "train.steps": 4, "train.optimizer": "sgd", "data.augment": "none", "report": False}
    recipes.run("few_shot", tmp_path, SETTINGS | settings)

    saved_learner, (pretrained_learner, _) = meta.load(tmp_path), trained_learners
    chex.assert_trees_all_equal(saved_learner.backbone.variables, pretrained_learner.backbone.variables)
    initial_kernel, saved_kernel = (
        learner.backbone.variables["params"]["block0"]["Conv_0"]["kernel"]
        for learner in (initial_learners[0], saved_learner)
    )
    assert np.abs(saved_kernel - initial_kernel).max() > 1e-3
    assert saved_learner.params["log_scale"] != initial_learners[1].params["log_scale"]


@pytest.fixture(scope="module")
def sinusoid_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("sinusoid")
    settings = {"train.steps": 600, "train.optimizer": "adamw", "episodes": 100}
    return run_directory, recipes.run("sinusoid", run_directory, settings)["metrics"]


def test_maml_fits_sinusoids(sinusoid_run):
    assert sinusoid_run[1]["mse"] < 2  # A constant prediction of 0 has an MSE of 4.25.


def test_sinusoid_report_plots_error_against_inner_steps(sinusoid_run):
    run_directory, metrics = sinusoid_run
    fit_figure, inner_step_figure = json.loads((run_directory / "figures.json").read_text())
    assert (fit_figure["title"], inner_step_figure["title"]) == ("Fits", "By number of inner steps")
    (series,) = inner_step_figure["panels"][0]["series"].values()
    mse_by_step_count = dict(zip(series["x"], series["y"]))
    assert mse_by_step_count[10] == pytest.approx(metrics["mse"], rel=1e-3)
    assert mse_by_step_count[0] > 1.5 * mse_by_step_count[10]
