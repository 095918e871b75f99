"""Runs of the `data_free` recipe."""

import dataclasses

import jax
import numpy as np
import onnxruntime
import pytest

from kd_jax import inference, recipes, training, zoo
from kd_jax.amalgamate import Ensemble
from kd_jax.errors import UserError
from kd_jax.recipes.settings import RunSettings
from kd_jax.recipes.steps import data_free_models

SHORT_RUN_OVERRIDES = {
    "train.steps": 6,
    "train.batch_size": 8,
    "train.optimizer": "sgd",
    "generator.train.steps": 3,
    "generator.train.batch_size": 8,
    "generator.train.optimizer": "sgd",
    "report": False,
}
RUN_SETTINGS = RunSettings(seed=0, precision="float32", remat=False)
IMAGE_READERS = (
    "PIL.Image.open",
    "kd_jax.data.open_source",
    "kd_jax.data.open_unlabelled",
    "kd_jax.data.cache_decoded_images",
)


def run_without_image_reads(run_directory, overrides):
    with pytest.MonkeyPatch.context() as monkeypatch:
        for reader_name in IMAGE_READERS:
            monkeypatch.setattr(reader_name, lambda *_, **__: pytest.fail("A data-free run read a real image."))
        return recipes.run("data_free", run_directory, SHORT_RUN_OVERRIDES | overrides)


@pytest.fixture(scope="module")
def multi_label_overrides(create_model, tmp_path_factory):
    """Selects three labels of two untrained multi-label teachers that have different widths and share the label c."""
    directory = tmp_path_factory.mktemp("teachers")
    for model_name, classes in (("small_4", "abc"), ("small_8", "cde")):
        zoo.save(create_model(model_name, tuple(classes), multi_label=True), directory / model_name)
    return {"teachers": (str(directory / "small_4"), str(directory / "small_8")), "labels": "a,c,e"}


@pytest.fixture(scope="module")
def inversion_run(teacher_path, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("inversion")
    overrides = {
        "teachers": [teacher_path],
        "student.model": "small_8",
        "student.warm_start": False,
        "train.steps": 300,
        "train.batch_size": 32,
        "train.optimizer": "adamw",
        "generator.train.batch_size": 32,
        "generator.train.optimizer": "adamw",
    }
    return run_directory, run_without_image_reads(run_directory, overrides)


@pytest.fixture(scope="module")
def dual_gan_run(multi_label_overrides, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("dual_gan")
    overrides = multi_label_overrides | {"method": "dual_gan", "augment": "none", "report": True}
    return run_directory, recipes.run("data_free", run_directory, SHORT_RUN_OVERRIDES | overrides)


@pytest.fixture(scope="module")
def branched_run(create_model, tmp_path_factory):
    """Selects three labels of two untrained softmax teachers that have different image sizes."""
    directory = tmp_path_factory.mktemp("branched")
    for classes, image_size in (("01", 8), ("23", 12)):
        zoo.save(create_model("small_12", tuple(classes), image_size=image_size), directory / classes)
    overrides = {"teachers": [directory / "01", directory / "23"], "labels": "0,1,3", "data.source": "digits"}
    run_result = recipes.run("data_free", directory / "run", SHORT_RUN_OVERRIDES | overrides | {"report": True})
    return directory / "run", run_result


def test_inversion_student_classifies_real_digits(inversion_run, digits):
    predictions = zoo.logits_of(zoo.load(inversion_run[0]), digits.test.images).argmax(1)
    assert np.mean(predictions == digits.test.labels) > 0.7


def test_inversion_generator_does_not_collapse(inversion_run):
    assert not inversion_run[1]["metrics"]["collapsed"]


def test_inversion_student_agrees_with_teacher_on_generated_images(inversion_run):
    assert inversion_run[1]["metrics"]["agreement"] > 0.7


def test_run_warns_only_of_low_agreement(inversion_run, dual_gan_run):
    has_warning = [
        any("WARNING: the student's agreement" in note for note in run_result["notes"])
        for _, run_result in (inversion_run, dual_gan_run)
    ]
    assert has_warning == [False, True]


def test_dafl_saves_multi_label_student_of_selected_labels(multi_label_overrides, tmp_path):
    run_without_image_reads(tmp_path, multi_label_overrides | {"method": "dafl", "student.model": "small_4"})
    student = zoo.load(tmp_path)
    assert (student.classes, student.multi_label) == (("a", "c", "e"), True)


def test_dual_gan_trains_each_block_between_generator_and_fine_tuning(dual_gan_run):
    assert list(dual_gan_run[1]["stages"]) == ["generator", "block 1", "block 2", "block 3", "fine-tuning"]


def test_dual_gan_report_has_block_losses(dual_gan_run):
    assert "Converged loss by block" in (dual_gan_run[0] / "report.html").read_text()


def test_report_has_no_test_score_column_without_real_images(dual_gan_run):
    report_text = (dual_gan_run[0] / "report.html").read_text()
    assert "FLOPs per image" in report_text
    assert "Test score" not in report_text


def test_dual_gan_student_exports_with_same_probabilities(dual_gan_run, digits, tmp_path):
    images = digits.test.images[:2]
    inference.export(dual_gan_run[0], tmp_path / "student", "stablehlo")
    exported_function = jax.export.deserialize(bytearray((tmp_path / "student").read_bytes()))
    expected = 1 / (1 + np.exp(-zoo.logits_of(zoo.load(dual_gan_run[0]), images)))
    np.testing.assert_allclose(exported_function.call(images), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"method": "images"}, "requires config.transfer.source"),
        ({"method": "noise", "transfer.source": "digits"}, "config.transfer.source requires .* got 'noise'"),
        ({"method": "dual_gan", "calibrate": True}, "does not support config.calibrate=True"),
        ({"method": "ensemble"}, r"labels differ, got 1 softmax teacher\(s\)"),
    ],
)
def test_data_free_rejects_invalid_config(teacher_path, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        recipes.run("data_free", tmp_path, {"teachers": [teacher_path]} | overrides)


def test_open_teachers_names_unnamed_classes_by_index(teacher, tmp_path):
    zoo.save(dataclasses.replace(teacher, classes=()), tmp_path)
    assert data_free_models.open_teachers([str(tmp_path)])[0].classes == tuple("0123456789")


def test_open_teachers_rejects_unnamed_classes_among_several_teachers(teacher, teacher_path, tmp_path):
    zoo.save(dataclasses.replace(teacher, classes=()), tmp_path)
    with pytest.raises(UserError, match="has no class names"):
        data_free_models.open_teachers([str(teacher_path), str(tmp_path)])


def test_open_teachers_rejects_backbone_without_head(teacher, tmp_path):
    zoo.save(zoo.replace_head(teacher, ()), tmp_path)
    with pytest.raises(UserError, match="has no classification head"):
        data_free_models.open_teachers([str(tmp_path)])


def create_initial_student(model_name, teachers, labels=(), budget=0.6):
    settings = data_free_models.StudentSettings(model=model_name, warm_start=True)
    ensemble = Ensemble.from_teachers(teachers, labels)
    return data_free_models.create_student(settings, budget, ensemble, training.Plan(learning_rate=0.5), RUN_SETTINGS)


def test_create_student_gives_saved_model_head_of_selected_labels(teacher, teacher_path):
    student = create_initial_student(str(teacher_path), [teacher], ["1", "2"]).model
    assert student.variables["params"]["head"]["kernel"].shape == (32, 2)


def test_create_student_reduces_learning_rate_of_saved_model(teacher, teacher_path):
    assert create_initial_student(str(teacher_path), [teacher]).plan.learning_rate == pytest.approx(0.05)


@pytest.mark.parametrize(("teacher_size", "expected"), [(8, 64), (80, 80), (128, 96)])
def test_create_student_limits_saved_models_input_size_to_teachers(create_model, tmp_path, teacher_size, expected):
    zoo.save(create_model(image_size=96), tmp_path)
    student = create_initial_student(str(tmp_path), [create_model(image_size=teacher_size)]).model
    assert student.preprocessing.input_shape == (expected, expected, 1)


def test_create_student_notes_that_narrowest_network_exceeds_budget(teacher):
    assert "exceeds budget=0.6" in create_initial_student("auto", [teacher]).notes[0]


@pytest.mark.parametrize(
    ("model_name", "warm_start", "second_architecture", "expected_widths"),
    [
        ("auto", None, "small_12", [12, 8]),
        ("auto", False, "small_12", []),
        ("small_8", None, "small_12", []),
        ("auto", None, "small_8", []),
        ("auto", None, "conv4", []),
    ],
)
def test_create_branches_requires_narrower_network_of_every_teachers_family(
    create_model, model_name, warm_start, second_architecture, expected_widths
):
    teachers = [create_model("small_16", tuple("ab")), create_model(second_architecture, tuple("cd"))]
    settings = data_free_models.StudentSettings(model=model_name, warm_start=warm_start)
    branches = data_free_models.create_branches(settings, 0.6, Ensemble.from_teachers(teachers), RUN_SETTINGS)
    assert [branch.module.width for branch in branches] == expected_widths


def test_branched_student_has_selected_labels_and_narrower_teachers(branched_run):
    student = zoo.load(branched_run[0])
    assert student.classes == tuple("013")
    assert [branch.width for branch in student.module.teachers] == [8, 8]


def test_branched_student_report_has_test_score(branched_run):
    figures_text = (branched_run[0] / "figures.json").read_text()
    assert "Test score" in figures_text
    assert f"{branched_run[1]['metrics']['accuracy']:.1%}" in figures_text


def test_branched_student_exports_to_onnx_with_same_probabilities(branched_run, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(2, 12, 12, 1), dtype=np.uint8)
    inference.export(branched_run[0], tmp_path / "student.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "student.onnx")
    expected = jax.nn.softmax(zoo.logits_of(zoo.load(branched_run[0]), images))
    np.testing.assert_allclose(session.run(None, {session.get_inputs()[0].name: images})[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("multi_label", "overrides", "expected"),
    [
        (False, {}, (15.0, True)),
        (True, {}, (0.0, False)),
        (False, {"method": "dafl"}, (0.0, False)),
        (True, {"feature_weight": "2", "student.warm_start": "true"}, (2.0, True)),
    ],
)
def test_data_free_resolves_feature_weight_and_warm_start(
    teacher, tmp_path, monkeypatch, multi_label, overrides, expected
):
    def raise_settings(student, ensemble, task, generator_config, **_):
        kernels = (model.variables["params"]["head"]["kernel"] for model in (student, teacher))
        raise InterruptedError((task.feature_weight, np.array_equal(*kernels)))

    monkeypatch.setattr("kd_jax.amalgamate.synthesize", raise_settings)
    zoo.save(dataclasses.replace(teacher, multi_label=multi_label), tmp_path / "teacher")
    with pytest.raises(InterruptedError) as exception_info:
        recipes.run("data_free", tmp_path / "run", {"teachers": [tmp_path / "teacher"]} | overrides)
    assert exception_info.value.args[0] == expected
