"""The `classifier` recipe: train one network on labelled images."""

import dataclasses
import functools

from ml_collections import ConfigDict

from kd_jax import report, zoo
from kd_jax.recipes.recipe import Recipe, RecipeResult, RunContext
from kd_jax.recipes.settings import DataSettings, RunSettings, TrainSettings, read_settings
from kd_jax.recipes.steps import datasets, scoring
from kd_jax.recipes.steps.classifier_training import create_trainer
from kd_jax.report.costs import create_cost_table

_FROM_SCRATCH_STEPS = 2000


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Settings(RunSettings):
    data: DataSettings
    model: str
    smoothing: float
    final_fit: bool
    train: TrainSettings


def run(config: ConfigDict, context: RunContext) -> RecipeResult:
    """Trains a classifier and scores it on the test split."""
    settings = read_settings(_Settings, config)

    split_indices = datasets.select_splits(settings.data, settings.seed, context.upstream_hashes)
    trainer = create_trainer(
        settings.model,
        split_indices,
        settings.data,
        settings,
        context.stages,
        train=settings.train,
        smoothing=settings.smoothing,
        seed=settings.seed,
        from_scratch_steps=_FROM_SCRATCH_STEPS,
    )
    geometry = trainer.model.preprocessing.geometry
    splits = datasets.read_splits(split_indices, geometry)
    notes = [datasets.describe_splits(splits, geometry), *trainer.choices.notes]

    model = saved_model = trainer.train_on_labels("classifier")
    final_split_indices = None
    if settings.final_fit:
        final_split_indices, final_notes = datasets.select_final_fit(split_indices)
        notes += final_notes
    if final_split_indices:
        final_train = datasets.read_splits(final_split_indices, geometry).train
        saved_model = dataclasses.replace(trainer, train=final_train, val=None).train_on_labels("final fit")

    recipe_result = RecipeResult(functools.partial(zoo.save, saved_model), {}, {}, notes)
    recipe_result.training_hashes = datasets.collect_training_hashes(final_split_indices or split_indices)
    recipe_result.calibration_images = (splits.val.images, splits.train.images)
    if test := splits.test:
        logits, title = zoo.logits_of(model, test.images), "test mAP" if test.multi_label else "test accuracy"
        is_duplicate = split_indices.compute_test_duplicate_mask(context.upstream_hashes)
        scores = scoring.score_predictions(test, [scoring.Predictions(title, logits)], is_duplicate)
        recipe_result.metrics = scores.metrics | scoring.compute_validation_metrics(model, splits.val)
        recipe_result.headlines, recipe_result.notes = scores.headlines, notes + scores.notes
        recipe_result.figures = lambda: [
            create_cost_table({"model": model}, {"model": recipe_result.metrics[recipe_result.headlines[title]]}),
            report.create_per_class_chart({"model": logits}, test),
            *report.create_error_figures(logits, test),
        ]
    return recipe_result


RECIPE = Recipe(run, input_models=["model"], data_sources=["data.source"])
