"""Data detection, default selection and reporting in recipes, on generated data with training mocked."""

import dataclasses
import json
import logging

import numpy as np
import pytest
from kd_jax.configs import _fields
from PIL import Image

from kd_jax import amalgamate, data, inference, recipes, route, zoo
from kd_jax.data.image_hashes import compute_byte_hashes, match_image_hashes
from kd_jax.errors import UserError
from kd_jax.recipes.steps.intensity import merge_intensity_ranges

SMALL_RUN_OVERRIDES = {"data.size": 8, "report": False}


def write_images(source_directory, class_counts, *, max_value=255, seed=0):
    """Writes 8x8 greyscale noise as ROOT/CLASS/N.png, in 16-bit files if `max_value` exceeds 255."""
    rng = np.random.default_rng(seed)
    for class_name, image_count in class_counts.items():
        (source_directory / class_name).mkdir(parents=True, exist_ok=True)
        for index in range(image_count):
            pixels = rng.integers(max_value + 1, size=(8, 8)).astype(np.uint16 if max_value > 255 else np.uint8)
            Image.fromarray(pixels).save(source_directory / class_name / f"{index}.png")
    return source_directory


def write_colour_images(source_directory, *, is_mirrored):
    """Writes two classes, which are bright on the left and right if `is_mirrored`, else at the top and bottom."""
    rng = np.random.default_rng(0)
    for class_name, half_slice in (("first", slice(4)), ("second", slice(4, 8))):
        (source_directory / class_name).mkdir(parents=True)
        for index in range(40):
            pixels = rng.integers(60, size=(8, 8, 3), dtype=np.uint8)
            pixels[(slice(None), half_slice) if is_mirrored else half_slice] += 150
            Image.fromarray(pixels).save(source_directory / class_name / f"{index}.png")
    return source_directory


@pytest.fixture
def training_calls(monkeypatch):
    """Replaces `train_classifier` with a function that returns its model, and records its keyword arguments."""
    calls = []

    def record_call(model, *_, **arguments):
        calls.append(arguments)
        return model

    monkeypatch.setattr("kd_jax.recipes.steps.classifier_training.train_classifier", record_call)
    return calls


@pytest.fixture
def run_classifier(training_calls, tmp_path):
    def run_on_source(source, overrides=None, directory=tmp_path / "run"):
        defaults = SMALL_RUN_OVERRIDES | {"model": "small_4", "data.source": source}
        return recipes.run("classifier", directory, defaults | (overrides or {}))

    return run_on_source


@pytest.fixture(scope="module")
def router_directory(tmp_path_factory):
    """An untrained router for an 8-bit domain with imbalanced classes and a 12-bit domain."""
    temporary_directory = tmp_path_factory.mktemp("router")
    domains = [
        write_images(temporary_directory / "photos", {"a": 30, "b": 10}),
        write_images(temporary_directory / "scans", {"a": 10, "b": 10}, max_value=4095),
    ]
    overrides = SMALL_RUN_OVERRIDES | {
        "domains": domains,
        "experts": "small_4",
        "gate.model": "small_4",
        "data.channels": 1,
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("kd_jax.recipes.router.train_classifier", lambda model, *_, **__: model)
        recipes.run("router", temporary_directory / "run", overrides)
    return temporary_directory / "run"


def load_intensity_range(directory):
    return zoo.load(directory).preprocessing.geometry.intensity_range


def test_config_has_the_fields_and_defaults_of_source_options():
    assert dataclasses.asdict(data.SourceOptions()) == _fields.SOURCE_OPTIONS


def test_roboflow_run_prints_classes_counts_and_interval(tmp_path, run_cli, training_calls):
    for seed, (split, image_count) in enumerate({"train": 9, "valid": 3, "test": 6}.items()):
        write_images(tmp_path / "data", {split: image_count}, seed=seed)
        csv_lines = [f"{index}.png, {int(index % 3 > 0)}, {int(index % 3 == 0)}" for index in range(image_count)]
        (tmp_path / "data" / split / "_classes.csv").write_text("\n".join(["filename, apple, bus", *csv_lines]))
    flags = [f"--config.data.source={tmp_path / 'data'}", "--config.model=small_4", "--config.report=false"]
    exit_code, stdout, stderr = run_cli("run", "classifier", "--workdir", tmp_path / "run", *flags)
    assert exit_code == 0
    assert zoo.load(tmp_path / "run").classes == ("apple", "bus")
    assert "9 train, 3 val, 6 test images; 2 classes (training images): apple (6), bus (3)" in stderr
    assert "test accuracy, balanced" in stdout
    assert "n=6)" in stdout


def test_run_passes_source_options_to_reader(tmp_path, run_classifier):
    source_directory = write_images(tmp_path / "data", {"images": 12})
    csv_lines = [f"images/{index}.png,{'ab'[index % 2]},{'xyz'[index % 3]}" for index in range(12)]
    (source_directory / "table.csv").write_text("\n".join(["path,label,kind", *csv_lines]))
    run_classifier(source_directory / "table.csv", {"data.label_column": "kind"})
    assert zoo.load(tmp_path / "run").classes == ("x", "y", "z")


@pytest.mark.parametrize(
    ("is_mirrored", "augment", "expected_flip"), [(True, "auto", False), (False, "auto", True), (True, "photo", True)]
)
def test_only_auto_augment_omits_flips_of_mirror_classes(
    tmp_path, run_classifier, training_calls, is_mirrored, augment, expected_flip
):
    source = write_colour_images(tmp_path / "data", is_mirrored=is_mirrored)
    run_results = run_classifier(source, {"data.augment": augment, "data.test": 0})
    assert training_calls[0]["augment"].flip == expected_flip
    assert any("flips are off" in note for note in run_results["notes"]) != expected_flip


@pytest.mark.parametrize(
    ("rare_count", "mode", "expected"), [(3, "auto", True), (3, False, False), (12, "auto", False), (12, True, True)]
)
def test_balance_field_selects_balancing(tmp_path, run_classifier, training_calls, rare_count, mode, expected):
    run_classifier(write_images(tmp_path / "data", {"a": 12, "b": rare_count}), {"data.balance": mode})
    assert training_calls[0]["balance"] is expected


def test_twelve_bit_range_is_saved_with_new_and_loaded_weights(tmp_path, run_classifier, teacher_path):
    source = write_images(tmp_path / "data", {"a": 5, "b": 5}, max_value=4095)
    for model in ("small_4", teacher_path):
        run_classifier(source, {"model": model, "data.test": 0})
        assert load_intensity_range(tmp_path / "run") == (0, 4095)


def test_distill_decodes_each_source_with_per_source_range(tmp_path, teacher_path, training_calls, monkeypatch):
    pixel_means = []

    def record_means(student, teacher_outputs, *_, **__):
        pixel_means.extend(
            images[:].mean()
            for transfer_set in teacher_outputs.transfer_sets
            for images in (transfer_set.images, transfer_set.teacher_images)
        )
        return [student]

    monkeypatch.setattr("kd_jax.distill.distil", record_means)
    overrides = SMALL_RUN_OVERRIDES | {
        "data.source": write_images(tmp_path / "data", {"a": 5, "b": 5}, max_value=4095),
        "data.unlabelled": write_images(tmp_path / "unlabelled", {"a": 10}, max_value=1023),
        "data.test": 0,
        "teacher.source": teacher_path,
        "student.model": "small_4",
        "guard": False,
    }
    recipes.run("distill", tmp_path / "run", overrides)
    np.testing.assert_allclose(pixel_means, [127.5] * 4, atol=10)
    recipes.run("distill", tmp_path / "probe", overrides | {"method": "teacher_svm"})
    assert load_intensity_range(tmp_path / "probe") == (0, 4095)


def test_data_free_student_reproduces_its_score_on_high_bit_depth_images(
    tmp_path, teacher_path, monkeypatch, write_image_directory
):
    transfer_means = []

    def return_teacher(student, ensemble, imitation_settings, images, **_):
        transfer_means.append(images[:].mean())
        return amalgamate.MergeResult(ensemble.teachers[0])

    monkeypatch.setattr("kd_jax.amalgamate.imitate", return_teacher)
    source = write_image_directory(tmp_path / "data", transform=lambda image: image.astype(np.uint16) * 16)
    overrides = {"teachers": [teacher_path], "method": "images", "student.model": "small_4", "data.source": source}
    overrides |= {"transfer.source": write_images(tmp_path / "transfer", {"a": 10}, max_value=1023), "report": False}
    metrics = recipes.run("data_free", tmp_path / "run", overrides)["metrics"]
    assert transfer_means == [pytest.approx(127.5, abs=10)]
    assert metrics["teacher_accuracy"] > 0.85
    assert inference.evaluate(tmp_path / "run", source)["accuracy"] == metrics["accuracy"]


def test_router_saves_range_of_its_high_bit_depth_domain(router_directory):
    assert route.load(router_directory).geometry.intensity_range == (0, 4095)


def test_router_reports_recall_averaged_over_imbalanced_classes(router_directory):
    metrics = json.loads((router_directory / "results.json").read_text())["metrics"]
    router, recalls = route.load(router_directory), []
    for domain_index, domain in enumerate(router.domains):
        test = data.split_source(data.open_source(router_directory.parent / domain.name)).read(router.geometry).test
        routes = router(test.images)
        is_correct = (routes.domains == domain_index) & (routes.labels == test.labels)
        recalls += [is_correct[test.labels == label].mean() for label in range(2)]
    assert (metrics["class_balanced_cdcl"], metrics["cdcl_count"]) == (pytest.approx(np.mean(recalls)), 12)


def test_merged_range_covers_similar_ranges():
    assert merge_intensity_ranges({"a": (-2, 3), "b": None, "c": (-3, 2)}) == (-3, 3)


def test_merging_dissimilar_ranges_names_the_domains():
    with pytest.raises(UserError, match=r"ct \(0 to 4095\), xray \(0 to 65535\)"):
        merge_intensity_ranges({"ct": (0, 4095), "xray": (0, 65535)})


def test_test_split_is_scored_with_and_without_duplicates(tmp_path, run_classifier):
    write_images(tmp_path / "data/train", {"a": 5, "b": 5})
    write_images(tmp_path / "data/test", {"a": 2, "b": 2}, seed=1)
    for index in range(3):
        with Image.open(tmp_path / f"data/train/a/{index}.png") as image:
            image.save(tmp_path / f"data/test/a/copy_{index}.bmp")
    run_results = run_classifier(tmp_path / "data", {"report": True})
    metrics = run_results["metrics"]
    assert (metrics["accuracy_count"], metrics["deduplicated_accuracy_count"]) == (7, 4)
    assert list(run_results["headlines"].values()) == ["deduplicated_accuracy", "accuracy"]
    assert "Confusion matrix" in (tmp_path / "run/report.html").read_text()
    for path in tmp_path.glob("data/test/a/*.bmp"):
        path.unlink()
    assert metrics["deduplicated_accuracy"] == inference.evaluate(tmp_path / "run", tmp_path / "data")["accuracy"]


def test_byte_hashes_of_released_run_are_excluded_from_test_split(tmp_path, run_classifier):
    source_directory = write_images(tmp_path / "data", {"a": 10, "b": 10})
    source = data.open_source(source_directory)
    run_classifier(source_directory, directory=tmp_path / "upstream")
    hashes_path = tmp_path / "upstream/trained_on.npy"
    is_upstream_image = match_image_hashes(source, np.load(hashes_path))
    np.save(hashes_path, compute_byte_hashes(source)[is_upstream_image])
    run_classifier(source_directory, {"model": tmp_path / "upstream", "data.seed": 1})
    is_training_image = match_image_hashes(source, np.load(tmp_path / "run/trained_on.npy"))
    assert is_upstream_image.sum() == 16
    np.testing.assert_array_equal(is_training_image, is_upstream_image)


def test_run_directory_inside_data_directory_is_not_a_class(tmp_path, run_classifier):
    source_directory = write_images(tmp_path / "data", {"a": 5, "b": 5})
    for _ in range(2):
        run_classifier(source_directory, directory=source_directory / "run")
        assert zoo.load(source_directory / "run").classes == ("a", "b")


def test_run_deletes_stale_training_classes(tmp_path, run_classifier):
    source_directory = write_images(tmp_path / "data", {"a": 5, "b": 5})
    run_classifier(source_directory)
    inference.write_training_classes(tmp_path / "run", "a", "b")
    run_classifier(source_directory)
    assert inference.read_training_classes(tmp_path / "run") is None


def test_few_shot_evaluation_of_training_source_uses_held_out_classes(tmp_path, monkeypatch):
    monkeypatch.setattr("kd_jax.meta.meta_train", lambda learner, *_, **__: learner)
    source_directory = write_images(tmp_path / "data", dict.fromkeys("abcde", 4))
    overrides = {
        "data.source": source_directory,
        "data.classes": "a,b,c",
        "data.test_classes": "d,e",
        "data.rotations": "true",
    }
    overrides |= SMALL_RUN_OVERRIDES | {"model": "small_4", "ways": 2, "queries": 3, "episodes": 600}
    recipes.run("few_shot", tmp_path / "run", overrides)
    assert inference.read_training_classes(tmp_path / "run") == (("a", "b", "c"), ("d", "e"))
    metrics = inference.evaluate(tmp_path / "run", source_directory)
    assert (metrics["classes"], metrics["images"], metrics["held_out_verified"]) == (2, 8, True)


def test_segmentation_uses_predefined_splits_and_mask_indices(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("kd_jax.meta.meta_train", lambda learner, *_, **__: learner)
    source_directory, rng = tmp_path / "data", np.random.default_rng(0)
    for seed, (split, image_count) in enumerate({"train": 5, "test": 3}.items()):
        write_images(source_directory, {split: image_count}, max_value=4095, seed=seed)
        (source_directory / f"{split}annot").mkdir()
        for index in range(image_count):
            mask = rng.permutation(np.arange(64, dtype=np.uint8) % 5).reshape(8, 8)
            Image.fromarray(mask).save(source_directory / f"{split}annot/{index}.png")
    overrides = {
        "data.source": source_directory,
        "data.background_index": "-1",
        "data.ignore_index": "4",
        "method": "panet",
    }
    overrides |= SMALL_RUN_OVERRIDES | {"model": "small_4", "frozen": False, "episodes": 4}
    with caplog.at_level(logging.INFO, "kd_jax"):
        metrics = recipes.run("few_shot_segmentation", tmp_path / "run", overrides)["metrics"]
    assert "background index: none; ignored indices: 4" in caplog.text
    assert inference.read_training_classes(tmp_path / "run") == (("1", "2", "3"), ("0",))
    images = data.open_segmentation_source(source_directory, background_index=-1).images
    is_training_image = match_image_hashes(images, np.load(tmp_path / "run/trained_on.npy"))
    np.testing.assert_array_equal(is_training_image, images.splits == "train")
    # Class 0 covers 13 of the 52 pixels that are not ignored.
    assert (metrics["all_foreground_miou"], metrics["all_foreground_miou_count"]) == (0.25, 4)
