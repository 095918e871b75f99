"""`evaluate` reports intervals, and excludes a model's training classes and images."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from PIL import Image

from kd_jax import data, inference
from kd_jax.data.image_hashes import compute_training_hashes
from kd_jax.errors import UserError
from kd_jax.inference.held_out import select_held_out

FIXTURES = Path(__file__).parents[1] / "fixtures/format1"


def list_held_out_classes(run_directory, source_name):
    source = data.open_source(source_name)
    split_indices = select_held_out(run_directory / "model", source, source.classes, source.labels, 2)
    return np.array(source.classes)[split_indices.class_mask].tolist()


@pytest.fixture
def few_shot_run(tmp_path):
    """A format-1 run, which trained on seven classes of digits and tested on three."""
    return shutil.copytree(FIXTURES / "few_shot", tmp_path / "run")


@pytest.fixture
def segmentation_source(tmp_path, monkeypatch):
    """The source that the format-1 segmenter's config names. Every image has all four classes."""
    monkeypatch.chdir(tmp_path)
    source_directory, rng = tmp_path / "squares", np.random.default_rng(0)
    for index in range(20):
        mask = rng.permutation(np.arange(64, dtype=np.uint8) % 5).reshape(8, 8)
        for directory, pixels in (("images", 50 * mask), ("masks", mask)):
            (source_directory / directory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(source_directory / directory / f"{index}.png")
    (source_directory / "classes.txt").write_text("background\na\nb\nc\nd")
    return source_directory


def test_few_shot_evaluation_of_training_source_matches_run():
    expected = json.loads((FIXTURES / "few_shot/results.json").read_text())["metrics"]
    actual = inference.evaluate(FIXTURES / "few_shot", "digits")
    assert (actual["classes"], actual["accuracy_count"], actual["held_out_verified"]) == (3, 600, True)
    assert actual["accuracy"] == pytest.approx(expected["accuracy"], abs=expected["ci95"])


def test_select_held_out_excludes_recorded_training_classes_by_name(few_shot_run):
    inference.write_training_classes(few_shot_run, "0123456", "789")
    assert list_held_out_classes(few_shot_run, "digits") == ["7", "8", "9"]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_renamed_training_classes_are_excluded_by_image_hash(
    is_recorded, few_shot_run, tmp_path, write_image_directory
):
    source_directory = write_image_directory(tmp_path / "original", "0123", 3)
    config = json.loads((few_shot_run / "config.json").read_text())
    config["data"] |= {"source": str(source_directory), "classes": ["0", "1"]}
    (few_shot_run / "config.json").write_text(json.dumps(config))
    if is_recorded:
        source = data.open_source(source_directory)
        inference.write_training_classes(few_shot_run, "01", "23")
        np.save(few_shot_run / "trained_on.npy", compute_training_hashes(source, np.flatnonzero(source.labels < 2)))
    for class_name, new_class_name in zip("0123", "abcd"):
        shutil.copytree(source_directory / class_name, tmp_path / "renamed" / new_class_name)
    assert list_held_out_classes(few_shot_run, tmp_path / "renamed") == ["c", "d"]


def test_evaluate_rejects_source_with_too_few_held_out_classes(few_shot_run, tmp_path, write_image_directory):
    inference.write_training_classes(few_shot_run, "01", "23")
    with pytest.raises(UserError, match=r"has 1 held-out classes.*: 0, 1\."):
        inference.evaluate(few_shot_run, write_image_directory(tmp_path / "images", "012", 3))


@pytest.mark.parametrize("model_name", ["model", "copied_model"])
def test_select_held_out_warns_when_training_classes_are_unknown(model_name, few_shot_run, caplog):
    (few_shot_run / "config.json").unlink()
    source = data.open_source("digits")
    model_directory = (few_shot_run / "model").rename(few_shot_run / model_name)
    assert not select_held_out(model_directory, source, source.classes, source.labels, 2).is_verified
    assert "training classes are unknown" in caplog.text


def test_segmenter_evaluation_uses_held_out_class_and_images(segmentation_source):
    actual = inference.evaluate(FIXTURES / "segmenter", segmentation_source)
    assert (actual["classes"], actual["images"], actual["miou_count"]) == (1, 6, 600)
    assert actual["all_foreground_miou"] == pytest.approx(13 / 64)
    assert actual["miou_low"] < actual["miou"] < actual["miou_high"]


def test_segmenter_evaluation_rejects_renamed_classes_of_training_images(segmentation_source, tmp_path):
    renamed_source = shutil.copytree(segmentation_source, tmp_path / "renamed")
    (renamed_source / "classes.txt").write_text("background\nw\nx\ny\nz")
    with pytest.raises(UserError, match="has 0 held-out classes"):
        inference.evaluate(FIXTURES / "segmenter", renamed_source)


def test_router_evaluation_has_wilson_interval(tmp_path, write_image_directory):
    actual = inference.evaluate(FIXTURES / "router", f"a={write_image_directory(tmp_path, '012', 4)}")
    expected = scipy.stats.binomtest(round(12 * actual["cdcl"]), 12).proportion_ci(method="wilson")
    for metric_name in ("cdcl", "balanced_cdcl"):
        assert [actual[f"{metric_name}_{suffix}"] for suffix in ("count", "low", "high")] == pytest.approx(
            [12, *expected]
        )


def test_classifier_evaluation_scores_test_split_without_duplicates(tmp_path, write_image_directory):
    run_directory = shutil.copytree(FIXTURES / "classifier", tmp_path / "run")
    source_directory = write_image_directory(tmp_path / "data/test", "012", 4).parent
    shutil.copytree(source_directory / "test/0", source_directory / "train/0")
    source = data.open_source(source_directory)
    np.save(run_directory / "trained_on.npy", compute_training_hashes(source, np.flatnonzero(source.splits == "train")))
    actual = inference.evaluate(run_directory, source_directory)
    assert (actual["accuracy_count"], actual["deduplicated_accuracy_count"]) == (12, 8)

    shutil.rmtree(source_directory / "test/0")
    expected = inference.evaluate(run_directory, source_directory)
    del expected["images"]
    assert {metric_name: actual[f"deduplicated_{metric_name}"] for metric_name in expected} == expected
