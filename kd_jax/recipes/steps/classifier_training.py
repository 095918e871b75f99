"""Training a classifier on labels, with the defaults that suit new or pretrained weights."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from kd_jax import data, models, zoo
from kd_jax.recipes.settings import DataSettings, RunSettings, TrainSettings
from kd_jax.recipes.steps.initialization import initialize_model, is_checkpoint_reference
from kd_jax.recipes.steps.training_choices import TrainingChoices, make_training_choices
from kd_jax.training import Plan, Stages, train_classifier
from kd_jax.training.cross_validation import FOLD_COUNT, MAX_FOLD_SIZE, Fold
from kd_jax.training.linear_probe import LinearProbe, fit_linear_probe

# Smaller saved networks are retrained quickly, and keep the from-scratch defaults.
MIN_PRETRAINED_SIZE_MB = 3.0
# Weight decay would also shrink the frozen blocks.
_FINE_TUNING_DEFAULTS: dict[str, Any] = {"batch_size": 32, "weight_decay": 0.0}
# One AdamW step of 5e-5 can undo much of a fitted head's accuracy, whereas Muon's orthogonal updates do not.
_FINE_TUNING_RATES = {"muon": 1.5e-4, "adamw": 5e-5, "sgd": 1e-3}
# Statistics of small batches of the user's images would invalidate the pretrained features, and the fitted head.
_FROZEN_LAYER_DEFAULTS = {"frozen_blocks": 2, "freeze_batch_norm": True}
_FINE_TUNING_EPOCHS = 3
_UNLABELLED_EPOCHS = 2
_FINE_TUNING_STEP_RANGE = (100, 1000)
_MAX_FOLD_EPOCHS = 100
_MIN_FOLD_STEPS = 200


def compute_size_mb(model: zoo.Model) -> float:
    """Returns the size of the float32 weights, in units of 10⁶ bytes. `model` may be abstract."""
    return 4 * sum(array.size for array in jax.tree.leaves(model.variables)) / 1e6


def _compute_embedding(model: zoo.Model, images: Array) -> dict[str, Array]:
    return {"embedding": model(images).embedding}


def cache_embeddings(model: zoo.Model, images: data.ArrayOrLazy, stages: Stages, stage_name: str) -> data.ArrayOrLazy:
    """Returns the [N, E] float32 embeddings of [N, H, W, C] `images`, from the stage `stage_name`."""
    backbone = zoo.fold_batch_norm(zoo.replace_head(zoo.convert_for_inference(model), ()))
    return stages.cache_model_outputs(stage_name, _compute_embedding, backbone, images)["embedding"]


def _set_head(model: zoo.Model, probe: LinearProbe) -> zoo.Model:
    """Returns a built-in network whose head has the weights of `probe`."""
    params = {**model.variables["params"], "head": {"kernel": probe.kernel, "bias": probe.bias}}
    return model.replace_variables({**model.variables, "params": params})


@dataclasses.dataclass(frozen=True, eq=False)
class ClassifierTrainer:
    """Trains one initial model on one training set, or on folds of it. All results are converted for inference.

    Attributes:
        model: The model before training.
        is_pretrained: Whether to fine-tune: with the defaults for that, and a head of zeros replaced by a probe.
        train: The labelled training images, decoded for `model`.
        val: Images whose score is logged during training.
        settings: The optimizer and the training length. Fields that are None get the defaults for `is_pretrained`.
        from_scratch_steps: The default number of steps for a model that is not pretrained.
        choices: The augmentation and class balancing.
        smoothing: The label smoothing.
        seed: Determines the batches and the augmentation.
        stages: The stage cache.
        stage_prefix: The prefix of the stage names.
    """

    model: zoo.Model
    is_pretrained: bool
    train: data.Dataset
    val: data.Dataset | None
    settings: TrainSettings
    from_scratch_steps: int
    choices: TrainingChoices
    smoothing: float
    seed: int
    stages: Stages
    stage_prefix: str = ""
    _fold_logits: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, init=False)

    def create_plan(self, unlabelled_count: int = 0) -> Plan:
        """Returns the plan. By default, fine-tuning is longer the more labelled or unlabelled images there are."""
        defaults: dict[str, Any] = {"steps": self.from_scratch_steps}
        if self.is_pretrained:
            batch_size = self.settings.batch_size or _FINE_TUNING_DEFAULTS["batch_size"]
            steps = max(_FINE_TUNING_EPOCHS * len(self.train), _UNLABELLED_EPOCHS * unlabelled_count) / batch_size
            defaults = _FINE_TUNING_DEFAULTS | {"steps": math.ceil(np.clip(steps, *_FINE_TUNING_STEP_RANGE))}
            if learning_rate := _FINE_TUNING_RATES.get(self.settings.optimizer or "muon"):
                defaults["learning_rate"] = learning_rate
        return self.settings.fill_defaults(defaults).create_plan(len(self.train))

    def create_arguments(self, stage_name: str, plan: Plan) -> dict[str, Any]:
        """Returns the keyword arguments that `train_classifier` and `distill.distil` have in common."""
        return {
            "plan": plan,
            "augment": self.choices.augment,
            "smoothing": self.smoothing,
            "balance": self.choices.balance,
            "seed": self.seed,
            "stages": self.stages,
            "name": self.stage_prefix + stage_name,
        }

    @functools.cached_property
    def _embeddings(self) -> data.ArrayOrLazy:
        return cache_embeddings(self.model, self.train.images, self.stages, f"{self.stage_prefix}initial embeddings")

    def _freeze_layers(self) -> zoo.Model:
        """Returns `model` with its frozen layers set. The defaults apply only with the default learning rate."""
        has_default_rate = self.is_pretrained and self.settings.learning_rate is None
        settings = self.settings.fill_defaults(_FROZEN_LAYER_DEFAULTS if has_default_rate else {})
        module = models.configure_networks(
            self.model.module,
            frozen_block_count=settings.frozen_blocks or 0,
            freeze_batch_norm=bool(settings.freeze_batch_norm),
        )
        return dataclasses.replace(self.model, module=module)

    def create_initial_model(self, indices: np.ndarray | None = None) -> zoo.Model:
        """Returns `model`, with a new head on pretrained weights fitted to the training images at `indices`, or all."""
        model = self._freeze_layers()
        if not self.is_pretrained or np.any(model.variables["params"]["head"]["kernel"]):
            return model
        indices = np.arange(len(self.train)) if indices is None else indices
        embeddings, labels = data.take_rows(self._embeddings, indices), self.train.labels[indices]
        return _set_head(model, fit_linear_probe(embeddings, labels, len(self.train.classes)))

    def train_on_labels(self, stage_name: str) -> zoo.Model:
        """Returns the model trained with cross-entropy on all of `train`."""
        arguments = self.create_arguments(stage_name, self.create_plan())
        model = train_classifier(self.create_initial_model(), self.train, self.val, **arguments)
        return zoo.convert_for_inference(model)

    def _create_fold_plan(self) -> Plan:
        """Returns a plan of as many epochs as `create_plan`, or fewer if that would repeat a small set many times."""
        plan = self.create_plan()
        image_count = max(len(self.train) * (1 - 1 / FOLD_COUNT), len(self.train) - MAX_FOLD_SIZE)
        max_steps = max(_MAX_FOLD_EPOCHS * image_count / plan.batch_size, _MIN_FOLD_STEPS)
        return plan.replace(steps=math.ceil(min(plan.steps * image_count / len(self.train), max_steps)))

    def predict_fold(self, fold: Fold) -> np.ndarray:
        """Trains on the images of `fold.train`, and returns the logits of those of `fold.held_out`."""
        if fold.name not in self._fold_logits:
            plan = self._create_fold_plan()
            stage_name = f"{'fine-tuned' if self.is_pretrained else 'from scratch'}, {fold.name}"
            model, arguments = self.create_initial_model(fold.train), self.create_arguments(stage_name, plan)
            model = zoo.convert_for_inference(train_classifier(model, self.train.take(fold.train), **arguments))
            self._fold_logits[fold.name] = zoo.logits_of(model, data.take_rows(self.train.images, fold.held_out))
        return self._fold_logits[fold.name]


def create_trainer(
    model_name: str,
    split_indices: data.SplitIndices,
    data_settings: DataSettings,
    run_settings: RunSettings,
    stages: Stages,
    *,
    train: TrainSettings,
    smoothing: float,
    seed: int,
    from_scratch_steps: int,
    subject: str = "",
) -> ClassifierTrainer:
    """Initializes a model, decodes its images, and validates the training settings. Nothing is trained yet.

    Args:
        model_name: An architecture, "auto", or saved or pretrained weights.
        split_indices: The images and classes.
        data_settings: The input size, augmentation and class balancing.
        run_settings: The precision and `remat`.
        stages: The stage cache.
        train: The optimizer and the training length.
        smoothing: The label smoothing.
        seed: The seed of a new network's weights, the batches and the augmentation.
        from_scratch_steps: The default number of steps for a model that is not pretrained.
        subject: The model that the notes refer to, if a run has several.
    """
    model, splits = initialize_model(model_name, split_indices, data_settings, run_settings, seed)
    choices = make_training_choices(data_settings, split_indices, splits.train, subject)
    is_pretrained = is_checkpoint_reference(model_name) and compute_size_mb(model) >= MIN_PRETRAINED_SIZE_MB
    trainer = ClassifierTrainer(
        model,
        is_pretrained,
        splits.train,
        splits.val,
        train,
        from_scratch_steps,
        choices,
        smoothing,
        seed,
        stages,
    )
    trainer.create_plan()
    return trainer
