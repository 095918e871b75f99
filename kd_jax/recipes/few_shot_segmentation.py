"""The `few_shot_segmentation` recipe: train on three folds of classes, and test on the fourth."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from kd_jax import data, meta, models, zoo
from kd_jax.data.image_hashes import compute_training_hashes
from kd_jax.errors import UserError
from kd_jax.recipes.recipe import Recipe, RecipeResult, RunContext
from kd_jax.recipes.settings import RunSettings, TrainSettings, read_settings
from kd_jax.recipes.steps import datasets, few_shot_training, segmentation_data
from kd_jax.recipes.steps.architectures import log_architecture
from kd_jax.recipes.steps.initialization import is_checkpoint_reference, prepare_for_fine_tuning
from kd_jax.recipes.steps.intensity import set_intensity_range
from kd_jax.recipes.steps.training_choices import create_augment
from kd_jax.report import few_shot_figures

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TrainSettings(TrainSettings):
    backbone_learning_rate: float
    shots: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Settings(RunSettings):
    data: segmentation_data.SegmentationDataSettings
    method: str
    model: str
    frozen: bool
    fold: int
    shots: int
    episodes: int
    train: _TrainSettings

    def __post_init__(self) -> None:
        if self.episodes < 1:
            raise UserError(f"config.episodes must be at least 1, got {self.episodes}.")
        if self.frozen and not is_checkpoint_reference(self.model):
            raise UserError(f"config.model={self.model!r} has no trained weights to freeze. Set --config.frozen=false.")


def run(config: ConfigDict, context: RunContext) -> RecipeResult:
    """Meta-trains a segmenter, and scores it on episodes of held-out classes in held-out images."""
    settings, stages = read_settings(_Settings, config), context.stages
    head, plan = meta.build_head(settings.method, meta.SEGMENTERS), settings.train.create_plan()

    # Load the data. The images are split as well as the classes, so that no test episode has a training image.
    source = segmentation_data.open_source(settings.data)
    train_classes, test_classes = segmentation_data.split_classes(source.classes, settings.data, settings.fold)
    pretrained_model = zoo.open_model(settings.model) if is_checkpoint_reference(settings.model) else None
    geometry = meta.choose_segmentation_geometry(source.images, pretrained_model, settings.data.size)
    images, masks = data.cache_decoded_images(source.images, geometry), source.read_masks(geometry)
    class_presence = data.compute_class_presence(masks, len(source.classes), settings.data.min_area)
    train_indices, test_indices = segmentation_data.split_images(
        source.images, settings.data.test, settings.seed, context.upstream_hashes
    )

    def drop_rare_classes(class_names: Sequence[str], indices: np.ndarray, shots: int) -> Sequence[str]:
        """Returns the classes with over `shots` images, or all if none has, so that `MaskEpisodes` raises."""
        return [
            class_name
            for class_name in class_names
            if class_presence[indices, source.classes.index(class_name)].sum() > shots
        ] or class_names

    def create_episodes(
        class_names: Sequence[str], indices: np.ndarray, shots: int, split_description: str
    ) -> data.MaskEpisodes:
        class_indices = {class_name: source.classes.index(class_name) for class_name in class_names}
        counts_text = datasets.format_counts(
            class_names, class_presence[indices][:, list(class_indices.values())].sum(0)
        )
        logger.info("%s: %s images; %s", split_description.capitalize(), f"{len(indices):,}", counts_text)
        examples = data.take_rows(images, indices), data.take_rows(masks, indices)
        return data.MaskEpisodes.create(*examples, class_presence[indices], class_indices, shots, split_description)

    requested_classes = (*train_classes, *test_classes)
    train_classes = drop_rare_classes(train_classes, train_indices, settings.train.shots)
    if not settings.data.test_classes:
        test_classes = drop_rare_classes(test_classes, test_indices, settings.shots)
    train_episodes = create_episodes(train_classes, train_indices, settings.train.shots, "training data")
    test_episodes = create_episodes(test_classes, test_indices, settings.shots, "test data")

    # Build the model and train it.
    augment = create_augment(settings.data, geometry.channels)
    backbone_learning_rate = settings.train.backbone_learning_rate if pretrained_model else None
    rate_factor = few_shot_training.compute_rate_factor(backbone_learning_rate, plan)
    task = meta.MetaTraining(plan, data.EpisodeShape(1, settings.train.shots, 1), augment, rate_factor)
    backbone = _create_backbone(pretrained_model or settings.model, train_episodes.inputs, geometry, settings)
    log_architecture(settings.model, backbone)
    learner = meta.create_learner(head, backbone, seed=settings.seed)
    prepare_episodes = functools.partial(few_shot_training.prepare_episodes, stages=stages, is_frozen=settings.frozen)
    if is_trainable := few_shot_training.is_trainable(learner, is_frozen=settings.frozen):
        _, train_episodes = prepare_episodes(learner, train_episodes)
        learner = meta.meta_train(
            learner, train_episodes, task, embedded=settings.frozen, seed=settings.seed, stages=stages
        )
    learner = few_shot_training.convert_for_inference(learner)

    # Evaluate the learner on the test episodes.
    evaluated_learner, evaluated_episodes = prepare_episodes(learner, test_episodes)
    metrics = meta.evaluate_segmenter(
        evaluated_learner, evaluated_episodes, settings.shots, settings.episodes, settings.seed
    )
    summary_metrics = {
        "all foreground": "all_foreground_miou",
        "copying the support mask": "copy_mask_miou",
        f"mean IoU, {settings.shots}-shot": "miou",
    }
    training_description = f"trained on {len(train_classes)} classes and" if is_trainable else "without training,"
    notes = [
        f"{settings.method}, {training_description} tested on {settings.episodes:,} episodes of "
        f"{', '.join(test_classes)}."
    ]
    if rare_classes := [
        class_name for class_name in requested_classes if class_name not in (*train_classes, *test_classes)
    ]:
        notes.append(f"Excluded {', '.join(rare_classes)}: too few images of their split contain these classes.")
    recipe_result = RecipeResult(functools.partial(meta.save, learner), metrics, summary_metrics, notes)
    if not is_trainable:
        train_classes, train_indices = (), train_indices[:0]
    recipe_result.training_hashes = compute_training_hashes(source.images, train_indices)
    recipe_result.training_classes = datasets.list_training_classes(source.classes[1:], train_classes)
    recipe_result.figures = lambda: [
        few_shot_figures.create_mask_overlays(learner, test_episodes, test_classes, settings.shots)
    ]
    return recipe_result


def _create_backbone(
    model: zoo.Model | str, images: data.ArrayOrLazy, geometry: data.Geometry, run_settings: RunSettings
) -> zoo.Model:
    """Prepares a pretrained `model`, or creates an architecture with the input normalization of `images`."""
    if isinstance(model, str):
        module = models.build(model, **run_settings.module_options)
        return zoo.create(module, zoo.Preprocessing.measure(images, geometry), seed=run_settings.seed)
    model = set_intensity_range(model, geometry.intensity_range)
    return meta.set_input_geometry(prepare_for_fine_tuning(model, (), run_settings), geometry)


RECIPE = Recipe(run, input_models=["model"], data_sources=["data.source"])
