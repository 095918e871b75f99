import json
import logging
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from kd_jax import data, distill, recipes, training, zoo
from kd_jax.errors import UserError
from kd_jax.recipes.steps import classifier_training, student_search, students
from kd_jax.recipes.steps.classifier_training import ClassifierTrainer
from kd_jax.zoo.hub import HubError

DIGITS_OVERRIDES = {"data.source": "digits", "data.classes": "0:3", "data.per_class": 12, "report": False}


@pytest.fixture(scope="module")
def candidate_paths(tmp_path_factory, create_model, teacher_path):
    """In ascending order of size: a network with constant outputs, a trained one, and one over the budget."""
    directory = tmp_path_factory.mktemp("candidates")
    constant_model = create_model("small_4")
    zero_params = jax.tree.map(np.zeros_like, constant_model.variables["params"])
    zoo.save(
        constant_model.replace_variables(constant_model.variables | {"params": zero_params}), directory / "constant"
    )
    zoo.save(create_model("small_16"), directory / "large")
    return str(directory / "constant"), str(teacher_path), str(directory / "large"), "never/opened"


@pytest.fixture
def automatic_overrides(monkeypatch, candidate_paths, teacher_path):
    monkeypatch.setattr(student_search, "CANDIDATES", candidate_paths)
    monkeypatch.setattr(student_search, "MIN_PRETRAINED_SIZE_MB", 0)
    monkeypatch.setattr(students, "_FROM_SCRATCH_WIDTHS", (4,))
    return DIGITS_OVERRIDES | {
        "teacher.source": teacher_path,
        "student.max_size_mb": 0.1,
        "data.size": 8,
        "data.blends": 0,
    }


def replace_fold_predictions(monkeypatch, *, is_pretrained_better):
    def predict_fold(trainer, fold):
        return np.eye(3)[(trainer.train.labels[fold.held_out] + (trainer.is_pretrained != is_pretrained_better)) % 3]

    monkeypatch.setattr(ClassifierTrainer, "predict_fold", predict_fold)


class TrainingStartedError(Exception):
    """Raised instead of training, with the initial model and the plan as its arguments."""


@pytest.fixture
def capture_training(monkeypatch, tmp_path):
    """Returns a function that runs a config until training starts, and returns the initial model and the plan."""

    def interrupt_training(model, *_, plan, **__):
        raise TrainingStartedError(model, plan)

    def run_until_training(config, overrides):
        monkeypatch.setattr(classifier_training, "MIN_PRETRAINED_SIZE_MB", 0)
        monkeypatch.setattr(classifier_training, "train_classifier", interrupt_training)
        with pytest.raises(TrainingStartedError) as exception_info:
            recipes.run(config, tmp_path, overrides)
        return exception_info.value.args

    return run_until_training


def test_automatic_run_saves_best_candidate_within_budget(automatic_overrides, candidate_paths, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    run_results = recipes.run(
        "distill", tmp_path, automatic_overrides | {"train.steps": 10, "train.optimizer": "adamw"}
    )
    assert f"The best pretrained student within 0.1 MB is {candidate_paths[1]}." in " ".join(run_results["notes"])
    assert zoo.count_variable_bytes(zoo.load(tmp_path)) <= 100_000
    assert run_results["metrics"]["accuracy"] > 0.9
    table_lines = next(message for message in caplog.messages if "Latency" in message).splitlines()
    assert [line.split("  ")[0] for line in table_lines[-3:-1]] == ["teacher", "student alone"]
    assert len(table_lines) == 1 + 3 + 3  # The header, the candidates and the run's models.
    stage_names = {json.loads(line)["stage"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()}
    assert {"fine-tuned, fold 1", "from scratch, fold 1"} <= stage_names


@pytest.mark.parametrize(("is_pretrained_better", "expected_learning_rate"), [(True, 1.5e-4), (False, 0.02)])
def test_cross_validation_decides_between_pretrained_and_new_student(
    monkeypatch, automatic_overrides, capture_training, is_pretrained_better, expected_learning_rate
):
    replace_fold_predictions(monkeypatch, is_pretrained_better=is_pretrained_better)
    model, plan = capture_training("distill", automatic_overrides)
    assert model.infer_output_shapes().embedding.shape[1] == (32 if is_pretrained_better else 16)
    assert plan.learning_rate == expected_learning_rate


@pytest.mark.parametrize(
    ("scores", "expected_size"),
    [((0.7, 0.8, 0.9), 192), ((0.7, 0.8, 0.805), 128), ((0.795, 0.8, 0.8), 96)],
)
def test_search_chooses_larger_input_only_if_probe_score_improves(monkeypatch, teacher_path, scores, expected_size):
    score_by_size = dict(zip((96, 128, 192), scores))
    monkeypatch.setattr(student_search, "CANDIDATES", (str(teacher_path),))
    monkeypatch.setattr(student_search, "cache_embeddings", lambda model, *_: model.preprocessing.input_shape[0])
    monkeypatch.setattr(student_search, "compute_probe_score", lambda input_size, *_: score_by_size[input_size])
    split_indices, image_settings = (
        data.split_source(data.open_source("digits")),
        recipes.settings.ImageSettings(size=0, resize=""),
    )
    best_candidate, _ = student_search.search_students(split_indices, image_settings, 10, training.Stages())
    assert best_candidate.model.preprocessing.input_shape == (expected_size, expected_size, 1)


@pytest.mark.parametrize(("max_size_mb", "expected_architecture"), [(1, "small_24"), (0.3, "small_16")])
def test_small_budget_selects_widest_new_network_that_fits(max_size_mb, expected_architecture):
    assert (
        students._choose_from_scratch_architecture(data.Geometry(32, 32, 3), 10, max_size_mb) == expected_architecture
    )


def test_budget_below_every_student_is_rejected(tmp_path, teacher_path):
    with pytest.raises(UserError, match=r"max_size_mb=0\.001 is less than the smallest student"):
        recipes.run(
            "distill", tmp_path, DIGITS_OVERRIDES | {"teacher.source": teacher_path, "student.max_size_mb": 0.001}
        )


def test_failed_download_names_offline_options(monkeypatch, tmp_path):
    def fail_download(model_name):
        raise HubError(model_name)

    monkeypatch.setattr(zoo, "open_model", fail_download)
    with pytest.raises(UserError, match=r"convnext_tiny.*config\.teacher\.source.*max_size_mb=1"):
        recipes.run("distill", tmp_path, DIGITS_OVERRIDES)


def test_fine_tuning_starts_from_fitted_probe(capture_training, teacher_path):
    model, plan = capture_training("classifier", DIGITS_OVERRIDES | {"model": teacher_path})
    assert training.score(model, data.load("digits", classes=("0:3",)).test)["accuracy"] > 0.9
    assert (plan.optimizer, plan.learning_rate, plan.batch_size) == ("muon", 1.5e-4, 32)
    assert (model.module.frozen_block_count, model.module.freeze_batch_norm) == (2, True)


@pytest.mark.parametrize(("optimizer", "expected_learning_rate"), [("adamw", 5e-5), ("sgd", 1e-3)])
def test_fine_tuning_learning_rate_depends_on_optimizer(
    capture_training, teacher_path, optimizer, expected_learning_rate
):
    _, plan = capture_training("classifier", DIGITS_OVERRIDES | {"model": teacher_path, "train.optimizer": optimizer})
    assert (plan.learning_rate, plan.weight_decay) == (expected_learning_rate, 0)


def test_assigned_fields_replace_fine_tuning_defaults(capture_training, teacher_path):
    overrides = {"model": teacher_path, "train.learning_rate": 0.02, "train.steps": 7}
    model, plan = capture_training("classifier", DIGITS_OVERRIDES | overrides)
    assert (model.module.frozen_block_count, model.module.freeze_batch_norm) == (0, False)
    assert (plan.optimizer, plan.learning_rate, plan.steps) == ("muon", 0.02, 7)


@pytest.mark.parametrize(
    ("teacher_classes", "is_pretrained", "expected_method"),
    [(tuple("0123456789"), True, "kd"), ((), False, "refilled+2*embedding")],
)
def test_default_method_uses_logits_only_if_teacher_has_the_classes(
    teacher, digits, teacher_classes, is_pretrained, expected_method
):
    student = SimpleNamespace(train=digits.train, is_pretrained=is_pretrained)
    assert (
        students.choose_default_method(student, teacher.replace(classes=teacher_classes), distill.Refilled())
        == expected_method
    )


def test_run_logs_architecture_with_parameter_count(capture_training, caplog):
    caplog.set_level(logging.INFO)
    capture_training("classifier", DIGITS_OVERRIDES | {"model": "conv4_4"})
    # Four 3x3 convolutions with BatchNorm, and a head of three classes.
    parameter_count = 9 * (1 * 4 + 3 * 4 * 4) + 4 * 2 * 4 + (4 + 1) * 3
    assert f"Network conv4_4: Conv4 with {parameter_count} parameters, for 8x8x1 inputs." in caplog.messages
