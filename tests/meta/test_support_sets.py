"""`predict`, `evaluate` and `adapt` with a pretrained backbone and a support set, and leakage in few-shot scores."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from kd_jax import data, inference, meta, recipes, zoo
from kd_jax.errors import UserError

HUB_NAME = "owner/backbone"
FIXTURE_RUN_DIRECTORY = Path(__file__).parents[1] / "fixtures/format1/few_shot"


@pytest.fixture(autouse=True)
def mock_hub(teacher, monkeypatch):
    """Makes `HUB_NAME` refer to the digit classifier."""
    monkeypatch.setattr(zoo, "import_pretrained", lambda source: {HUB_NAME: teacher}[source])


@pytest.fixture(scope="module")
def support_directory(tmp_path_factory, write_image_directory):
    return write_image_directory(tmp_path_factory.mktemp("support"), "789", 2)


@pytest.fixture(scope="module")
def query_directory(tmp_path_factory, write_image_directory):
    """Eight images per class, of which the first two are the support set."""
    return write_image_directory(tmp_path_factory.mktemp("queries"), "789", 8)


def test_predict_classifies_with_a_pretrained_backbone(support_directory, query_directory, run_cli):
    _, stdout, _ = run_cli("predict", HUB_NAME, "--support", support_directory, query_directory)
    records = list(csv.DictReader(stdout.splitlines()))
    assert sum(Path(record["path"]).parent.name == record["label"] for record in records) >= 22


def test_predict_top_k_lists_every_class_of_the_support_set(support_directory, query_directory):
    records = list(inference.predict(HUB_NAME, query_directory / "7/5.png", support=support_directory, top_k=5))
    assert sorted(record["label"] for record in records) == ["7", "8", "9"]
    assert sum(record["confidence"] for record in records) == pytest.approx(1)


def test_adapt_saves_a_classifier_with_the_same_predictions(support_directory, query_directory, tmp_path, run_cli):
    run_cli("adapt", HUB_NAME, "--support", support_directory, "--output", tmp_path)
    expected = inference.predict(HUB_NAME, query_directory, support=support_directory)
    assert list(inference.predict(tmp_path, query_directory)) == [
        pytest.approx(record, abs=1e-4) for record in expected
    ]


def test_adapt_rejects_replacing_another_model(support_directory, teacher_path):
    with pytest.raises(UserError, match="contains a model that adapt did not write"):
        inference.adapt(HUB_NAME, support_directory, teacher_path)


def test_evaluate_excludes_the_support_images(support_directory, query_directory, run_cli):
    metrics = json.loads(run_cli("evaluate", HUB_NAME, query_directory, "--support", support_directory)[1])
    assert metrics["images"] == 18
    assert metrics["accuracy"] > 0.85


def test_evaluate_reports_pretraining_data_as_unverified(query_directory):
    metrics = inference.evaluate(HUB_NAME, query_directory)
    assert (metrics["classes"], metrics["images"], metrics["held_out_verified"]) == (3, 24, False)
    assert metrics["accuracy"] > 0.7


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict {hub} {images}", "needs --support"),
        ("predict {hub} {images} --support {images} --image-size 5000", "size must be in [1, 2048]"),
        ("predict {saved} {images} --support {images} --image-size 16", "size=16 applies only to a pretrained model"),
        ("evaluate {hub} {images} --support {images} --shots 2", "cannot be combined with --support"),
    ],
)
def test_invalid_support_options_are_rejected(command, message, support_directory, run_cli):
    assert (
        message
        in run_cli(*command.format(hub=HUB_NAME, saved=FIXTURE_RUN_DIRECTORY, images=support_directory).split())[2]
    )


@pytest.mark.parametrize(("split", "expected"), [("test", (24, True)), ("", (18, False))])
def test_evaluate_keeps_duplicates_only_in_a_predefined_test_split(
    split, expected, support_directory, query_directory, tmp_path
):
    run_directory, training_source = (
        shutil.copytree(FIXTURE_RUN_DIRECTORY, tmp_path / "run"),
        data.open_source(support_directory),
    )
    inference.write_training_classes(run_directory, "0123456", "789")
    np.save(run_directory / "trained_on.npy", data.compute_training_hashes(training_source, np.arange(6)))
    shutil.copytree(query_directory, tmp_path / "data" / split)
    if split:
        shutil.copytree(support_directory, tmp_path / "data/train")
    metrics = inference.evaluate(run_directory, tmp_path / "data")
    assert (metrics["images"], "deduplicated_accuracy" in metrics) == expected


def test_deduplicated_accuracy_omits_duplicate_queries():
    # Both episodes have the support examples 0 and 3, and the queries 1, 4, 2 and 5, of which 4 is misclassified.
    targets = np.tile(np.eye(2), (2, 2, 1))
    predictions = np.tile(np.eye(2)[[0, 0, 0, 1]], (2, 1, 1))
    indices = np.tile(np.arange(6).reshape(2, 3), (2, 1, 1))
    episodes = meta.evaluation.EpisodePredictions(None, indices, predictions, None, targets)
    metrics = meta.summarize_episode_accuracy(episodes, np.isin(np.arange(6), [0, 2, 5]))
    assert (metrics["accuracy"], metrics["deduplicated_accuracy"]) == (0.75, 0.5)


def test_recipe_without_trainable_parameters_records_no_training_class(teacher_path, tmp_path):
    settings = {"data.source": "digits", "data.per_class": 8, "ways": 3, "queries": 7, "episodes": 600, "report": False}
    run_results = recipes.run(
        "few_shot", tmp_path, settings | {"method": "ridge", "model": teacher_path, "frozen": True}
    )
    assert run_results["metrics"]["accuracy"] > 0.7
    assert inference.read_training_classes(tmp_path).training == ()
