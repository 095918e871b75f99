"""The `data_free` recipe: merge teachers into one student without their training images."""

import dataclasses
import functools
import math
from typing import Any

from ml_collections import ConfigDict

from kd_jax import amalgamate, data, metrics, zoo
from kd_jax.errors import UserError, validate_choice
from kd_jax.recipes.overrides import convert_value
from kd_jax.recipes.recipe import Recipe, RecipeResult, RunContext
from kd_jax.recipes.settings import AugmentSettings, RunSettings, SourceSettings, TrainSettings, read_settings
from kd_jax.recipes.steps import data_free_models, data_free_scoring
from kd_jax.recipes.steps.data_free_data import load_real_images
from kd_jax.recipes.steps.intensity import set_intensity_range
from kd_jax.recipes.steps.training_choices import create_augment
from kd_jax.report import data_free_figures
from kd_jax.report.costs import create_cost_table
from kd_jax.training import Stages

METHODS = ("inversion", "ensemble", "dual_gan", "dafl", "noise", "images")
_METHODS_WITH_TRANSFER_IMAGES = ("inversion", "dafl", "images")
_SOFTMAX_FEATURE_WEIGHT = 15.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class _GeneratorSettings:
    width: int
    replay: int
    label_rate: float
    weights: amalgamate.GeneratorLossWeights
    train: TrainSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DualGanSettings:
    image_stream: float
    feature_stream: float
    teacher_weights: tuple[str, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TransferSettings:
    source: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DataSettings(SourceSettings):
    mixup: float
    cutmix: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Settings(RunSettings):
    teachers: tuple[str, ...]
    labels: tuple[str, ...]
    method: str
    calibrate: bool
    student: data_free_models.StudentSettings
    budget: float
    temperature: float
    feature_weight: float | None
    augment: str
    train: TrainSettings
    generator: _GeneratorSettings
    dual_gan: _DualGanSettings
    transfer: _TransferSettings
    data: _DataSettings

    def __post_init__(self) -> None:
        validate_choice("data-free method", self.method, METHODS)
        if self.method == "images" and not self.transfer.source:
            raise UserError("config.method='images' requires config.transfer.source, got ''.")
        if self.transfer.source and self.method not in _METHODS_WITH_TRANSFER_IMAGES:
            raise UserError(
                f"config.transfer.source requires a config.method in {_METHODS_WITH_TRANSFER_IMAGES}, "
                f"got {self.method!r}."
            )
        if self.method in ("ensemble", "dual_gan") and self.calibrate != (self.method == "ensemble"):
            raise UserError(f"config.method={self.method!r} does not support config.calibrate={self.calibrate}.")
        if not self.teachers:
            raise UserError("config.teachers is empty. Set --config.teachers to saved models, separated by commas.")


def run(config: ConfigDict, context: RunContext) -> RecipeResult:
    """Merges the teachers into one model, and scores it on real images if `data.source` is set."""
    settings = read_settings(_Settings, config)

    ensemble = amalgamate.Ensemble.from_teachers(data_free_models.open_teachers(settings.teachers), settings.labels)
    teachers = ensemble.teachers  # Excludes teachers that have none of the selected labels.
    # Loaded now so that an invalid source fails before training.
    real_images = load_real_images(settings.data, settings.transfer.source, ensemble, context.upstream_hashes)

    # Training reads only decoded or generated images, so the student gets its intensity range afterwards.
    training_teachers = tuple(
        set_intensity_range(zoo.set_precision(teacher, settings.precision), None) for teacher in teachers
    )
    training_ensemble = dataclasses.replace(ensemble, teachers=training_teachers)
    merge_result, notes = _merge_teachers(settings, training_ensemble, real_images.transfer_images, context.stages)
    student = set_intensity_range(zoo.convert_for_inference(merge_result.student), real_images.intensity_range)
    ensemble = merge_result.calibrated_ensemble or ensemble

    # An external teacher's FLOP count may be unknown.
    flops_ratio = zoo.count_flops(student) / (ensemble.count_flops() or math.nan)
    size_ratio = zoo.count_variable_bytes(student) / (sum(map(zoo.count_variable_bytes, teachers)) or math.nan)
    recipe_result = RecipeResult(
        functools.partial(zoo.save, student),
        {"flops_share": flops_ratio, "size_share": size_ratio},
        {"FLOPs, of the teachers'": "flops_share"} if math.isfinite(flops_ratio) else {},
        [f"Merged {len(teachers)} teacher(s) with {len(ensemble.labels)} labels by {settings.method}.", *notes],
    )
    figure_specs = []
    if merge_result.generator:
        images = amalgamate.sample_images(merge_result.generator, settings.generator.train.batch_size)
        figure_specs += data_free_scoring.add_generated_image_scores(recipe_result, images, ensemble, student)
        recipe_result.notes += data_free_models.describe_missing_batch_norm(teachers)
        if images.shape[1:] == student.preprocessing.geometry.shape:
            recipe_result.calibration_images = (images,)
    if merge_result.losses is not None:
        branch_indices = merge_result.branch_indices
        recipe_result.notes.append(f"The teachers branch off after blocks {', '.join(map(str, branch_indices))}.")
        figure_specs.append(data_free_figures.create_branch_table(merge_result.losses, branch_indices))
    test_scores = {}
    if real_images.test:
        figure_specs += data_free_scoring.add_real_image_scores(
            recipe_result, real_images.test, real_images.is_duplicate, ensemble, student
        )
        test_scores["student"] = recipe_result.metrics[metrics.get_primary_metric_name(ensemble.multi_label)]
    named_models = {f"teacher {index}": teacher for index, teacher in enumerate(teachers, 1)} | {"student": student}
    recipe_result.figures = lambda: [create_cost_table(named_models, test_scores), *figure_specs]
    return recipe_result


def _create_distillation_task(
    settings: _Settings, ensemble: amalgamate.Ensemble
) -> amalgamate.EnsembleDistillationTask:
    augment_settings = AugmentSettings(augment=settings.augment, mixup=settings.data.mixup, cutmix=settings.data.cutmix)
    # A flip may turn one class into another, which is harmless because the teachers label the augmented images.
    augment = create_augment(augment_settings, ensemble.geometry.channels)
    default_weight = 0.0 if ensemble.multi_label else _SOFTMAX_FEATURE_WEIGHT
    feature_weight = default_weight if settings.feature_weight is None else settings.feature_weight
    return amalgamate.EnsembleDistillationTask(
        settings.train.create_plan(), augment, settings.temperature, feature_weight
    )


def _create_generator_config(settings: _GeneratorSettings, student_steps_per_call: int) -> amalgamate.GeneratorConfig:
    plan = settings.train.create_plan()
    plan = plan.replace(steps_per_call=plan.steps_per_call or student_steps_per_call)
    return amalgamate.GeneratorConfig(settings.weights, plan, settings.width, settings.replay, settings.label_rate)


def _merge_teachers(
    settings: _Settings, ensemble: amalgamate.Ensemble, images: data.ArrayOrLazy | None, stages: Stages
) -> tuple[amalgamate.MergeResult, list[str]]:
    """Runs `settings.method`. Also returns notes on the choice of the student."""
    task = _create_distillation_task(settings, ensemble)
    generator_config = _create_generator_config(settings.generator, task.plan.steps_per_call)
    arguments: dict[str, Any] = {"seed": settings.seed, "stages": stages}
    if settings.method == "dual_gan":
        dual_gan = settings.dual_gan
        arguments["streams"] = (dual_gan.image_stream, dual_gan.feature_stream)
        arguments["teacher_weights"] = convert_value(
            "dual_gan.teacher_weights", dual_gan.teacher_weights, tuple, item_type=float
        )
        return amalgamate.dual_gan(ensemble, task, generator_config, budget=settings.budget, **arguments), []
    if settings.method == "ensemble":
        ensemble, _, generator = amalgamate.calibrate_ensemble(
            ensemble, generator_config, augment=task.augment, **arguments
        )
        return amalgamate.MergeResult(ensemble.convert_to_model(), generator, calibrated_ensemble=ensemble), []

    should_calibrate = settings.calibrate and ensemble.needs_calibration
    if (
        should_calibrate
        and settings.method == "inversion"
        and (branches := data_free_models.create_branches(settings.student, settings.budget, ensemble, settings))
    ):
        note = "The student has one branch per teacher, which starts from that teacher's weights."
        arguments["images"] = images
        return amalgamate.synthesize_branches(branches, ensemble, task, generator_config, **arguments), [note]

    student, plan, notes = data_free_models.create_student(
        settings.student, settings.budget, ensemble, task.plan, settings
    )
    task = dataclasses.replace(task, plan=plan)
    if settings.method in ("inversion", "dafl"):
        arguments |= {"images": images, "calibrate": settings.calibrate}
        return amalgamate.synthesize(student, ensemble, task, generator_config, **arguments), notes
    calibrated_ensemble = None
    if should_calibrate:
        calibrated_ensemble = amalgamate.calibrate_ensemble(
            ensemble, generator_config, augment=task.augment, **arguments
        ).ensemble
    merge_result = amalgamate.imitate(student, calibrated_ensemble or ensemble, task, images, **arguments)
    return merge_result._replace(calibrated_ensemble=calibrated_ensemble), notes


# The teachers are the student's only training signal, so they also identify the training data.
RECIPE = Recipe(run, input_models=["teachers"], data_sources=["teachers"])
