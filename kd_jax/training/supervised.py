"""Supervised training and evaluation of a classifier."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kd_jax import metrics
from kd_jax.data import Augment, Batches, Dataset
from kd_jax.data.augment import AugmentFunction
from kd_jax.data.balancing import BalanceMode, compute_class_prior, is_imbalanced
from kd_jax.losses import cross_entropy
from kd_jax.training.plan import Plan
from kd_jax.training.stage_cache import Stages
from kd_jax.training.state import Metrics, TrainState, Variables
from kd_jax.zoo import Model, convert_for_inference, logits_of


def compute_label_loss(
    logits: Array, labels: Array, *, multi_label: bool, smoothing: float, class_prior: tuple[float, ...]
) -> Array:
    """Computes `losses.cross_entropy`, with logit adjustment (balanced softmax) if `class_prior` is not empty.

    The log prior is added to the logits, so the network itself learns the scores of equally frequent classes. Labels
    are smoothed towards the prior: a uniform target would raise a rare class's logit on every image of other classes.

    Args:
        logits: [B, C] scores.
        labels: [B] class indices, or [B, C] targets.
        multi_label: Whether the targets are multi-hot. It requires an empty `class_prior`.
        smoothing: Label smoothing, in [0, 1).
        class_prior: The C positive class frequencies of the training set, with sum 1, or ().

    Returns:
        A float32 scalar.
    """
    if not class_prior:
        return cross_entropy(logits, labels, multi_label=multi_label, smoothing=smoothing)
    prior = jnp.array(class_prior, jnp.float32)
    targets = labels if labels.ndim == 2 else jax.nn.one_hot(labels, len(prior))
    return cross_entropy(logits + jnp.log(prior), (1 - smoothing) * targets + smoothing * prior)


@dataclasses.dataclass(frozen=True)
class SupervisedTask:
    """Minimizes `compute_label_loss`. The constant is the initial model, and a batch is (images, labels)."""

    plan: Plan
    augment: Augment = Augment()
    smoothing: float = 0.0
    class_prior: tuple[float, ...] = ()

    def init(self, model: Model, key: Array) -> TrainState:
        return TrainState.create_from_variables(model.variables, self.plan)

    def step(
        self, state: TrainState, model: Model, batch: tuple[Array, Array], key: Array
    ) -> tuple[TrainState, Metrics]:
        """Trains on one batch, and returns the next state and the loss.

        Args:
            state: The current training state.
            model: The initial model, whose variables are replaced by those of `state`.
            batch: [B, H, W, C] images, and [B] class indices or [B, num_classes] multi-hot labels.
            key: The PRNG key of augmentation and dropout.
        """
        augment_key, dropout_key = jax.random.split(key)
        images, labels = self.augment(batch[0], augment_key), batch[1]
        if self.augment.is_mixing:
            class_count = model.infer_output_shapes().logits.shape[1]
            targets = labels.astype(jnp.float32) if model.multi_label else jax.nn.one_hot(labels, class_count)
            images, labels = self.augment.mix(images, targets, augment_key)

        def compute_loss(variables: Variables) -> tuple[Array, Metrics, Any]:
            outputs, batch_stats = model.replace_variables(variables).train(images, dropout_key)
            loss = compute_label_loss(
                outputs.logits,
                labels,
                multi_label=model.multi_label,
                smoothing=self.smoothing,
                class_prior=self.class_prior,
            )
            return loss, {}, batch_stats

        return state.minimize_loss(compute_loss)

    def result(self, state: TrainState) -> Variables:
        return state.variables


def score(model: Model, data: Dataset) -> dict[str, float]:
    """Evaluates a classifier.

    Args:
        model: A classifier of `data.classes`.
        data: The labelled images.

    Returns:
        The result of `metrics.summarize`: "accuracy" and related metrics, or "map" if the data is multi-label.
    """
    return metrics.summarize(logits_of(model, data.images), data.labels)


def choose_validation_metric_name(dataset: Dataset) -> str:
    """Returns the key in `score` by which to compare models on `dataset`: "balanced_accuracy" if it is imbalanced."""
    if is_imbalanced(dataset.labels, len(dataset.classes)):
        return "balanced_accuracy"
    return metrics.get_primary_metric_name(dataset.multi_label)


def _compute_validation_metrics(model: Model, dataset: Dataset, variables: Variables) -> dict[str, float]:
    all_metrics = score(convert_for_inference(model.replace_variables(variables)), dataset)
    metric_names = (metrics.get_primary_metric_name(dataset.multi_label), choose_validation_metric_name(dataset))
    return {f"validation_{metric_name}": all_metrics[metric_name] for metric_name in metric_names}


def make_validation_fn(model: Model, dataset: Dataset | None) -> functools.partial | None:
    """Returns the `evaluate` argument of `fit` for a task whose result is `model`'s variables, or None without data.

    It logs the primary metric, and "validation_balanced_accuracy" as well if `dataset` is imbalanced.
    """
    return functools.partial(_compute_validation_metrics, model, dataset) if dataset else None


def train_classifier(
    model: Model,
    train: Dataset,
    val: Dataset | None = None,
    *,
    plan: Plan = Plan(),
    augment: AugmentFunction = Augment(),
    smoothing: float = 0.0,
    balance: BalanceMode = "auto",
    seed: int = 0,
    stages: Stages | None = None,
    name: str = "classifier",
) -> Model:
    """Trains a classifier on labelled images.

    Args:
        model: The initial model.
        train: The training set.
        val: A validation set whose score is logged. It does not select the weights.
        plan: The length, batch size and optimizer.
        augment: An `Augment`, or a traceable `function(images, key)` on [B, H, W, C] floats in [0, 1].
        smoothing: Label smoothing, in [0, 1).
        balance: Whether to compensate for unequal class sizes by logit adjustment in the cross-entropy.
            "auto" does so if `data.is_imbalanced`.
        seed: Determines the batches, augmentation and dropout.
        stages: The cache in which the stage is stored and resumed. By default, a temporary one.
        name: The stage's name.

    Returns:
        The model after the last step.
    """
    model = dataclasses.replace(model, multi_label=train.multi_label)
    class_prior = compute_class_prior(balance, train.labels, len(train.classes))
    variables = (stages or Stages()).train(
        name,
        SupervisedTask(plan, Augment.create(augment), smoothing, class_prior),
        model.drop_class_names(),
        Batches((train.images, train.labels), plan.batch_size, seed),
        steps=plan.steps,
        seed=seed,
        steps_per_call=plan.steps_per_call,
        evaluate=make_validation_fn(model, val),
    )
    return model.replace_variables(variables)
