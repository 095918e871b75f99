"""The `distill` recipe: load or train a teacher, train a baseline, and distil a student."""

import dataclasses
import functools

import numpy as np
from ml_collections import ConfigDict

from kd_jax import distill, models, zoo
from kd_jax.distill.teacher_quality import has_inaccurate_logits
from kd_jax.errors import UserError
from kd_jax.recipes.recipe import Recipe, RecipeResult, RunContext
from kd_jax.recipes.settings import DataSettings, RunSettings, TrainSettings, read_settings
from kd_jax.recipes.steps import datasets, students
from kd_jax.recipes.steps.classifier_training import ClassifierTrainer
from kd_jax.recipes.steps.distillation_report import evaluate_distillation
from kd_jax.recipes.steps.initialization import prepare_for_fine_tuning
from kd_jax.recipes.steps.teachers import TeacherSettings, prepare_teacher, select_teacher_images
from kd_jax.recipes.steps.transfer_data import DistillationData, select_unlabelled_images
from kd_jax.report.embeddings import create_embedding_plot

_FINE_TUNING = "teacher_finetune"
# The methods whose result is the teacher with a new head, not a student.
TEACHER_ONLY = (*distill.PROBES, _FINE_TUNING)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DataSettings(DataSettings):
    unlabelled: str
    unlabelled_count: int
    blends: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Settings(RunSettings):
    data: _DataSettings
    teacher: TeacherSettings
    student: students.StudentSettings
    method: str
    refilled: distill.Refilled
    guard: bool
    baseline: bool
    final_fit: bool
    smoothing: float
    train: TrainSettings
    report: bool


def _parse_method(settings: _Settings, student: ClassifierTrainer, teacher: zoo.Model) -> distill.Method | None:
    """Returns the method after checking it against both models, or None for a method in `TEACHER_ONLY`."""
    if settings.method not in TEACHER_ONLY:
        method_expression = (
            students.choose_default_method(student, teacher, settings.refilled)
            if settings.method == "auto"
            else settings.method
        )
        method = distill.parse_method(method_expression, settings.refilled)
        distill.validate_method(method, student.model, teacher)
        return method
    zoo.require_native(teacher, f"config.method={settings.method!r}")
    has_replaceable_head = isinstance(teacher.module, models.Network) and teacher.module.has_replaceable_head
    if settings.method == _FINE_TUNING and not has_replaceable_head:
        raise UserError(
            f"config.method={_FINE_TUNING!r} requires a built-in teacher architecture, whose head can be replaced, "
            f"got {type(teacher.module).__name__}."
        )
    return None


def _train_with_teacher(
    settings: _Settings, method: distill.Method | None, trainer: ClassifierTrainer, inputs: DistillationData
) -> list[zoo.Model]:
    """Returns the student after each stage of `method` or, if it is None, the teacher with a new head."""
    if method:
        unlabelled_count = len(inputs.unlabelled.indices) if inputs.unlabelled else 0
        return students.distill_student(
            trainer, inputs.all_outputs, method, unlabelled_count=unlabelled_count, online=settings.teacher.online
        )
    if settings.method != _FINE_TUNING:
        return [distill.fit_probe(inputs.labelled_outputs, settings.method)]
    train, val = inputs.labelled_teacher_images, inputs.teacher_splits.val if trainer.val else None
    model = prepare_for_fine_tuning(inputs.teacher, train.classes, settings, multi_label=train.multi_label)
    train_settings = dataclasses.replace(
        settings.train, optimizer="adamw", learning_rate=settings.teacher.finetune_rate
    )
    trainer = dataclasses.replace(
        trainer, model=model, is_pretrained=True, train=train, val=val, settings=train_settings
    )
    return [trainer.train_on_labels("fine-tuning")]


def run(config: ConfigDict, context: RunContext) -> RecipeResult:
    """Distils a student, and scores it, the teacher and the baseline on the test split."""
    settings, stages = read_settings(_Settings, config), context.stages

    # Load the data and build the models. Everything is validated before anything is trained.
    # Cross-validation replaces the default validation split, unless an input model may have seen the training images.
    split_settings = settings.data
    if split_settings.validation is None and settings.teacher.source and not len(context.upstream_hashes):
        split_settings = dataclasses.replace(split_settings, validation=0.0)
    split_indices = datasets.select_splits(split_settings, settings.seed, context.upstream_hashes)
    teacher, train_teacher, teacher_notes = prepare_teacher(
        settings.teacher, split_indices, settings.data, settings, smoothing=settings.smoothing, stages=stages
    )
    student = students.initialize_student(
        settings.student,
        split_indices,
        settings.data,
        settings,
        stages,
        train=settings.train,
        smoothing=settings.smoothing,
    )
    method = _parse_method(settings, student.trainer, teacher)
    unlabelled_images = select_unlabelled_images(
        settings.data.unlabelled, settings.data.unlabelled_count, split_indices, settings.teacher
    )
    if settings.student.model == "auto" and method:
        max_size_mb = settings.student.max_size_mb
        student = students.choose_automatic_student(student, max_size_mb, split_indices, settings.data, settings)
    trainer, geometry = student.trainer, student.trainer.model.preprocessing.geometry

    # Train. A probe contains the teacher and is saved, so its teacher runs in float32.
    teacher = zoo.set_precision(train_teacher(), "float32" if settings.method in distill.PROBES else settings.precision)
    mixed_image_count = (
        students.choose_mixed_image_count(trainer) if settings.data.blends is None else settings.data.blends
    )
    inputs = DistillationData(
        split_indices, geometry, teacher, unlabelled_images, mixed_image_count, trainer.choices.augment, stages
    )
    if settings.method == "auto":
        if has_inaccurate_logits(inputs.labelled_outputs):
            inputs = dataclasses.replace(inputs, teacher=teacher.drop_class_names())
            teacher_notes.append("The teacher's logits are not used: a probe on its embedding is much more accurate.")
        method = _parse_method(settings, trainer, inputs.teacher)
    baseline = trainer.train_on_labels("student alone") if settings.baseline else None
    stage_models: list[zoo.Model] = []
    explanation = ""
    if method == distill.Method():
        pass  # The method has no distillation loss.
    elif method and settings.guard:
        stage_models, explanation = distill.train_with_guard(
            inputs.evaluation_outputs,
            functools.partial(_train_with_teacher, settings, method, trainer, inputs),
            predict_baseline=trainer.predict_fold,
            is_student_pretrained=trainer.is_pretrained,
            baseline=baseline,
            val=inputs.splits.val,
            teacher_val_images=inputs.teacher_splits.val.images,
            stages=stages,
        )
    else:
        stage_models = _train_with_teacher(settings, method, trainer, inputs)
    model = saved_model = stage_models[-1] if stage_models else baseline or trainer.train_on_labels("student alone")

    notes = [
        datasets.describe_splits(inputs.splits, geometry),
        *(inputs.describe_transfer_sets() if stage_models and method else []),
    ]
    notes += [*teacher_notes, *student.notes, *trainer.choices.notes, *([explanation] if explanation else [])]

    final_split_indices = None
    if settings.final_fit:
        final_split_indices, final_notes = datasets.select_final_fit(split_indices)
        notes += final_notes
    if final_split_indices:
        final_inputs = dataclasses.replace(
            inputs, added_indices=np.setdiff1d(final_split_indices.train, split_indices.train)
        )
        final_trainer = dataclasses.replace(
            trainer, train=final_inputs.labelled_images, val=None, stage_prefix="final fit, "
        )
        if stage_models:
            saved_model = _train_with_teacher(settings, method, final_trainer, final_inputs)[-1]
        else:
            saved_model = final_trainer.train_on_labels("student alone")

    recipe_result = RecipeResult(
        functools.partial(zoo.save, saved_model), {"teacher_used": float(bool(stage_models))}, {}, notes
    )
    trained_split_indices = [final_split_indices or split_indices]
    if stage_models and not settings.teacher.source:
        trained_split_indices.append(select_teacher_images(settings.teacher, split_indices))
    recipe_result.training_hashes = datasets.collect_training_hashes(*trained_split_indices)
    splits = inputs.splits if method else inputs.teacher_splits
    recipe_result.calibration_images = (splits.val.images, splits.train.images)

    # Evaluate. Only the final fit, which is not scored, reads a test image above.
    if not splits.test:
        return recipe_result
    model_title = settings.method if method is None else "distilled student" if stage_models else "student"
    is_duplicate = split_indices.compute_test_duplicate_mask(context.upstream_hashes)
    recipe_result = evaluate_distillation(
        recipe_result, model_title, model, splits, inputs, student, baseline, is_duplicate
    )
    if settings.report and len(stage_models) > 1 and len(np.unique(splits.test.labels)) > 1:
        models_by_title = {"before stage 1": zoo.convert_for_inference(trainer.model), "after stage 1": stage_models[0]}
        plot, nmi = create_embedding_plot(models_by_title, splits.test, stages)
        recipe_result.metrics |= {"nmi_before": nmi["before stage 1"], "nmi_after": nmi["after stage 1"]}
        create_figures = recipe_result.figures
        recipe_result.figures = lambda: [*create_figures(), plot]
    return recipe_result


RECIPE = Recipe(run, input_models=["student.model", "teacher.source", "teacher.model"], data_sources=["data.source"])
