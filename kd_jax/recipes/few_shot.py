"""The `few_shot` recipe: meta-train on some classes, and test on episodes of other classes."""

import dataclasses
import functools

import numpy as np
from ml_collections import ConfigDict

from kd_jax import data, meta, metrics, zoo
from kd_jax.data import EpisodeShape
from kd_jax.errors import UserError
from kd_jax.recipes.recipe import Recipe, RecipeResult, RunContext
from kd_jax.recipes.settings import RunSettings, read_settings
from kd_jax.recipes.steps import datasets, few_shot_data, few_shot_training
from kd_jax.recipes.steps.initialization import choose_default_architecture, initialize_model, is_checkpoint_reference
from kd_jax.recipes.steps.training_choices import choose_training_augment
from kd_jax.report import few_shot_figures
from kd_jax.training import Stages

_OMNIGLOT_IMAGE_SIZE, _MAX_CURVE_EPISODES = 28, 100
# The default inner learning rates: of a whole image network, and of a linear classifier on a backbone's embedding.
_NETWORK_INNER_LEARNING_RATE, _LINEAR_INNER_LEARNING_RATE = 0.004, 0.05


@dataclasses.dataclass(frozen=True, kw_only=True)
class _InnerLoopSettings:
    steps: int
    test_steps: int
    learning_rate: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Settings(RunSettings):
    data: few_shot_data.FewShotDataSettings
    method: str
    model: str
    frozen: bool
    pretraining: float
    ways: int
    shots: int
    queries: int
    episodes: int
    train: few_shot_training.EpisodeTrainSettings
    inner: _InnerLoopSettings
    adapt_backbone: bool
    per_class_outputs: bool
    transductive: bool
    full_context: bool

    def __post_init__(self) -> None:
        if self.episodes < 1:
            raise UserError(f"config.episodes must be at least 1, got {self.episodes}.")
        if self.adapt_backbone and (self.model == "none" or self.frozen):
            raise UserError(
                "config.adapt_backbone=True requires a trainable backbone, "
                f"got config.model={self.model!r} and config.frozen={self.frozen}."
            )

    @property
    def inner_learning_rate(self) -> float:
        if self.inner.learning_rate is not None:
            return self.inner.learning_rate
        return (
            _NETWORK_INNER_LEARNING_RATE if self.adapt_backbone or self.model == "none" else _LINEAR_INNER_LEARNING_RATE
        )

    @property
    def shape(self) -> EpisodeShape:
        return EpisodeShape(self.ways, self.shots, self.queries)

    @property
    def max_ways(self) -> int:
        return max(self.ways, self.train.ways)

    @property
    def training_seed(self) -> int:
        return self.seed if self.train.seed is None else self.train.seed


def run(config: ConfigDict, context: RunContext) -> RecipeResult:
    """Meta-trains a classifier, or a regressor if `data.source` is "sinusoid", and scores it on test episodes."""
    settings = read_settings(_Settings, config)
    is_regression = settings.data.source == "sinusoid"
    if is_regression and (settings.adapt_backbone or settings.per_class_outputs):
        raise UserError(
            "config.adapt_backbone and config.per_class_outputs do not apply to data.source='sinusoid', "
            f"got adapt_backbone={settings.adapt_backbone} and per_class_outputs={settings.per_class_outputs}."
        )
    head = few_shot_training.create_head(
        settings.method,
        {
            "ways": settings.max_ways,
            "steps": settings.inner.steps,
            "learning_rate": settings.inner_learning_rate,
        },
        {
            "adapt_backbone": ("adapts_backbone", settings.adapt_backbone),
            "per_class_outputs": ("output_count", settings.max_ways if settings.per_class_outputs else 0),
            "transductive": ("transductive", settings.transductive),
            "full_context": ("full_context", settings.full_context),
        },
        is_regression=is_regression,
    )
    return (
        _run_regression(settings, head, context.stages)
        if is_regression
        else _run_classification(settings, head, context)
    )


def _set_test_steps(learner: meta.Learner, settings: _Settings) -> meta.Learner:
    if settings.inner.test_steps and meta.has_inner_loop(settings.method):
        return meta.set_inner_steps(learner, settings.inner.test_steps)
    return learner


def _create_backbone(settings: _Settings, split_indices: data.SplitIndices, split_name: str) -> zoo.Model:
    """Returns the initial backbone. With model="none", only its preprocessing is used."""
    image_settings, model_name = settings.data, settings.model
    if (
        split_name == few_shot_data.OMNIGLOT_SPLIT
        and not image_settings.size
        and not is_checkpoint_reference(model_name)
    ):
        image_settings = dataclasses.replace(image_settings, size=_OMNIGLOT_IMAGE_SIZE)
    if model_name in ("auto", "none"):
        # An episode has many images, so the backbone has a lower resolution than a classifier's, and more channels.
        geometry = split_indices.choose_geometry(image_settings.size, image_settings.resize)
        model_name = choose_default_architecture(geometry, 32, stem_output_size=16)
    backbone, _ = initialize_model(
        model_name, split_indices, image_settings, settings, settings.training_seed, has_head=False
    )
    if not zoo.is_pretrained_source(model_name) or image_settings.crop < 1:
        return backbone
    # Use the same input geometry as `predict HUB_NAME --support`.
    geometry = meta.choose_classification_geometry(split_indices.source, backbone, image_settings.size)
    geometry = dataclasses.replace(geometry, resize=image_settings.resize or geometry.resize)
    return meta.set_input_geometry(backbone, geometry)


def _train_learner(
    learner: meta.Learner,
    split_indices: data.SplitIndices,
    train: data.Dataset,
    val: data.Dataset,
    settings: _Settings,
    stages: Stages,
) -> tuple[meta.Learner, dict[str, float], list[str]]:
    """Returns the trained learner, its validation metrics, and the notes on the augmentation."""
    ways, seed = min(settings.train.ways or settings.ways, len(train.classes)), settings.training_seed
    if settings.per_class_outputs or "ways" in meta.get_head_settings(settings.method):
        ways = settings.max_ways  # The head has parameters for this number of classes.
    augment, notes = choose_training_augment(settings.data, split_indices, train)
    backbone_learning_rate = settings.train.backbone_learning_rate if is_checkpoint_reference(settings.model) else None
    task = settings.train.create_task(ways, settings.shots, augment, backbone_learning_rate)
    episodes, is_frozen = data.ClassEpisodes.from_dataset(train, task.shape, "training data"), settings.frozen
    val_episodes = val.classes and data.ClassEpisodes.from_dataset(val, settings.shape, "validation data")

    if settings.pretraining > 0 and learner.backbone and not is_frozen:
        learner = few_shot_training.pretrain_backbone(
            learner,
            episodes,
            task,
            step_fraction=settings.pretraining,
            learning_rate=backbone_learning_rate,
            seed=seed,
            stages=stages,
        )
        is_frozen = not settings.adapt_backbone
    prepare_episodes = functools.partial(few_shot_training.prepare_episodes, stages=stages, is_frozen=is_frozen)
    validator = None
    if val_episodes:
        validator = few_shot_training.EpisodeValidator(*prepare_episodes(learner, val_episodes), settings.shape)
    _, episodes = prepare_episodes(learner, episodes)
    learner = meta.meta_train(learner, episodes, task, embedded=is_frozen, evaluate=validator, seed=seed, stages=stages)

    if validator:
        validator = dataclasses.replace(validator, learner=_set_test_steps(validator.learner, settings))
    validation_metrics = validator(learner.variables) if validator else {}
    return few_shot_training.convert_for_inference(learner), validation_metrics, notes


def _run_classification(settings: _Settings, head: meta.Head, context: RunContext) -> RecipeResult:
    if settings.model == "none" and not meta.has_inner_loop(settings.method):
        raise UserError(f"config.model='none' requires a gradient-based config.method, got {settings.method!r}.")
    if settings.frozen and not is_checkpoint_reference(settings.model):
        raise UserError(f"config.frozen requires a saved or pretrained config.model, got {settings.model!r}.")
    shape, stages = settings.shape, context.stages

    # Build the model and load the data.
    indices_by_class_split, split_name = few_shot_data.select_class_splits(settings.data, settings.ways, settings.seed)
    train_split_indices, val_split_indices, test_split_indices = indices_by_class_split
    backbone = _create_backbone(settings, train_split_indices, split_name)
    learner = meta.create_learner(
        head, None if settings.model == "none" else backbone, backbone.preprocessing, seed=settings.training_seed
    )
    is_trainable = few_shot_training.is_trainable(learner, is_frozen=settings.frozen)
    if not is_trainable:
        train_split_indices = dataclasses.replace(train_split_indices, classes=(), train=train_split_indices.train[:0])
    test_split_indices, is_duplicate = few_shot_data.find_leaked_images(
        test_split_indices, train_split_indices.train, context.upstream_hashes, split_name
    )
    geometry = datasets.choose_decode_geometry(backbone.preprocessing.geometry, test_split_indices)
    train, val, test = few_shot_data.read_class_splits(
        (train_split_indices, val_split_indices, test_split_indices), geometry, settings.data.rotations, split_name
    )
    test_episodes = data.ClassEpisodes.from_dataset(test, shape, "test data")

    validation_metrics: dict[str, float] = {}
    notes: list[str] = []
    if is_trainable:
        learner, validation_metrics, notes = _train_learner(learner, train_split_indices, train, val, settings, stages)
    learner = _set_test_steps(learner, settings)

    # Evaluate. Rotated classes repeat the images in the same order.
    evaluated_learner, test_episodes = few_shot_training.prepare_episodes(
        learner, test_episodes, stages, is_frozen=settings.frozen
    )
    episode_predictions = meta.solve_all(evaluated_learner, test_episodes, shape, settings.episodes, settings.seed)
    scores = meta.summarize_episode_accuracy(episode_predictions, np.resize(is_duplicate, len(test)))
    scores |= validation_metrics | {"transductive": settings.transductive}
    title, summary_metrics = f"{settings.ways}-way {settings.shots}-shot accuracy", {}
    if head.reports_calibration:
        scores["calibration_error"] = metrics.calibration_error(
            episode_predictions.predictions, episode_predictions.query_targets.argmax(-1)
        )
        summary_metrics["calibration error"] = "calibration_error"
    if (deduplicated_name := f"{metrics.DEDUPLICATED_PREFIX}accuracy") in scores:
        summary_metrics[f"{title}, without duplicates"] = deduplicated_name
    summary_metrics[title] = "accuracy"
    test_description = f"tested on {settings.episodes:,} episodes of {len(test.classes):,}"
    notes.insert(
        0,
        f"{settings.method}, trained on {len(train.classes):,} classes and {test_description} others "
        f"(split: {split_name})."
        if is_trainable
        else f"{settings.method}, without training, {test_description} classes (split: {split_name}).",
    )
    if is_duplicate.any():
        notes.append(
            f"WARNING: {is_duplicate.sum():,} of the {len(is_duplicate):,} images of the test classes duplicate "
            "training images, so the accuracy on all images may be inflated by data leakage."
        )
    if settings.transductive:
        notes.append("TRANSDUCTIVE: the queries were normalized with the query batch's statistics.")

    def compute_accuracies(learner: meta.Learner) -> np.ndarray:
        episode_count = min(settings.episodes, _MAX_CURVE_EPISODES)
        return meta.compute_episode_accuracies(meta.solve_all(learner, test_episodes, shape, episode_count))

    recipe_result = RecipeResult(functools.partial(meta.save, learner), scores, summary_metrics, notes)
    recipe_result.training_hashes = datasets.collect_training_hashes(train_split_indices)
    recipe_result.training_classes = datasets.list_training_classes(
        train_split_indices.source.classes, train_split_indices.classes
    )
    recipe_result.figures = lambda: [
        few_shot_figures.create_accuracy_chart(settings.method, scores["accuracy"], scores["ci95"]),
        *few_shot_figures.create_inner_step_plots(settings.method, evaluated_learner, "accuracy", compute_accuracies),
    ]
    return recipe_result


def _run_regression(settings: _Settings, head: meta.Head, stages: Stages) -> RecipeResult:
    shape, seed = EpisodeShape(1, settings.shots, settings.queries), settings.training_seed
    task = settings.train.create_task(1, settings.shots)

    learner = meta.meta_train(meta.create_learner(head, seed=seed), data.Sinusoids(), task, seed=seed, stages=stages)
    learner = _set_test_steps(learner, settings)

    def compute_errors(learner: meta.Learner) -> np.ndarray:
        episodes, prediction_samples = meta.fit_sinusoids(learner, shape, settings.episodes, settings.seed)
        return np.mean((prediction_samples.mean(1) - episodes.query_targets) ** 2, (1, 2))

    scores = metrics.summarize_mean("mse", compute_errors(learner))
    return RecipeResult(
        functools.partial(meta.save, learner),
        scores | {"ci95_mse": scores["mse_high"] - scores["mse"]},
        {"mean squared error": "mse"},
        [f"{settings.method} on {settings.episodes:,} sinusoids, from {settings.shots} points each."],
        lambda: [
            few_shot_figures.create_sinusoid_plot(learner, shape, settings.seed),
            *few_shot_figures.create_inner_step_plots(settings.method, learner, "mean squared error", compute_errors),
        ],
    )


RECIPE = Recipe(run, input_models=["model"], data_sources=["data.source"])
