"""Checks the arguments that recipes pass to the training functions, which are replaced so that nothing is trained."""

import pytest

from kd_jax import recipes, zoo
from kd_jax.errors import UserError

TRAINING_OPTIONS = {
    "data.mixup": 0.2,
    "data.cutmix": 1.0,
    "precision": "bfloat16",
    "train.ema_decay": 0.9,
    "report": False,
}


class TrainingStartedError(Exception):
    pass


@pytest.fixture
def capture_call(monkeypatch, tmp_path):
    """Runs a config until it calls `target`, and returns that call's positional and keyword arguments."""

    def run_until_call(target, config, overrides):
        def raise_arguments(*args, **kwargs):
            raise TrainingStartedError(args, kwargs)

        monkeypatch.setattr(target, raise_arguments)
        with pytest.raises(TrainingStartedError) as exception_info:
            recipes.run(config, tmp_path / "run", overrides)
        return exception_info.value.args

    return run_until_call


def test_classifier_receives_training_options(capture_call, teacher_path):
    overrides = TRAINING_OPTIONS | {"data.source": "digits", "model": teacher_path}
    (model, *_), kwargs = capture_call(
        "kd_jax.recipes.steps.classifier_training.train_classifier", "classifier", overrides
    )
    assert (kwargs["augment"].mixup, kwargs["augment"].cutmix, kwargs["plan"].ema_decay) == (0.2, 1.0, 0.9)
    assert model.module.dtype == "bfloat16"


def test_distill_runs_loaded_teacher_in_training_precision(capture_call, teacher_path):
    overrides = TRAINING_OPTIONS | {"teacher.source": teacher_path, "baseline": False}
    (teacher, _), _ = capture_call("kd_jax.distill.study", "quickstart", overrides)
    assert teacher.module.dtype == "bfloat16"


def test_probe_is_fitted_on_float32_teacher(capture_call, teacher_path):
    overrides = TRAINING_OPTIONS | {"teacher.source": teacher_path, "baseline": False, "method": "teacher_svm"}
    (teacher, _), _ = capture_call("kd_jax.distill.study", "quickstart", overrides)
    assert teacher.module.dtype == "float32"


@pytest.mark.parametrize(("teacher_augment", "expected_mixup"), [("", 0.2), ("cifar", 0.0)])
def test_trained_teacher_inherits_mixup_unless_it_sets_augment(capture_call, teacher_augment, expected_mixup):
    overrides = {"data.mixup": 0.2, "teacher.augment": teacher_augment, "teacher.model": "small_8"}
    _, kwargs = capture_call("kd_jax.recipes.steps.classifier_training.train_classifier", "quickstart", overrides)
    assert kwargs["augment"].mixup == expected_mixup


def test_data_free_receives_training_options(capture_call, teacher_path):
    overrides = TRAINING_OPTIONS | {"teachers": [teacher_path], "method": "dual_gan"}
    (ensemble, imitation, _), _ = capture_call("kd_jax.amalgamate.dual_gan", "data_free", overrides)
    assert (imitation.augment.mixup, imitation.augment.cutmix, imitation.plan.ema_decay) == (0.2, 1.0, 0.9)
    assert ensemble.teachers[0].module.dtype == "bfloat16"


def test_data_free_opens_hub_name_as_pretrained_model(capture_call):
    args, _ = capture_call("kd_jax.zoo.pretrained.import_pretrained", "data_free", {"teachers": "owner/model"})
    assert args[0] == "owner/model"


def test_router_gate_receives_cutmix_option(capture_call, create_model, tmp_path):
    for domain_name, classes in (("a", "012"), ("b", "345")):
        zoo.save(create_model(classes=tuple(classes)), tmp_path / domain_name)
    overrides = {
        "domains": ["a=digits#0:3", "b=digits#3:6"],
        "saved_experts": [f"{domain_name}={tmp_path / domain_name}" for domain_name in "ab"],
        "gate.model": "small_4",
        "data.size": 8,
        "data.channels": 1,
        "data.cutmix": 1.0,
    }
    _, kwargs = capture_call("kd_jax.recipes.router.train_classifier", "router", overrides)
    assert (kwargs["name"], kwargs["augment"].cutmix) == ("gate", 1.0)


def test_few_shot_rejects_flag_that_head_lacks(tmp_path):
    with pytest.raises(UserError, match=r"config\.transductive=True does not apply to config\.method='protonet'"):
        recipes.run("few_shot", tmp_path, {"data.source": "digits", "transductive": True})
