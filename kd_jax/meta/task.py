"""Episodic training of any learner."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jax import Array

from kd_jax import parallel
from kd_jax.constants import IGNORE_INDEX
from kd_jax.data import Augment, Episode, EpisodeShape, LazyArray, create_episode_batches
from kd_jax.errors import UserError
from kd_jax.meta.learner import Learner
from kd_jax.training import Metrics, Plan, Stages, TrainState, Variables, label_parameters

# The fraction of the updates during which `Head.delayed_parameter_names` get no gradient.
_DELAY_FRACTION = 0.2


class MetaTrainingConstants(NamedTuple):
    """The initial learner, and the source that samples or assembles the episodes."""

    learner: Learner
    episodes: Any


@functools.lru_cache(64)  # `jit` retraces for a `TrainState` with a new optimizer object.
def _scale_backbone_updates(
    optimizer: optax.GradientTransformation, rate_factor: float
) -> optax.GradientTransformation:
    """Returns an optimizer with the state of `optimizer`, whose "backbone" updates are multiplied by `rate_factor`."""

    def compute_updates(gradients: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        updates, state = optax.with_extra_args_support(optimizer).update(gradients, state, params, **extra_args)
        return updates | {"backbone": optax.tree.scale(rate_factor, updates["backbone"])}, state

    return optax.GradientTransformationExtraArgs(optimizer.init, compute_updates)


@dataclasses.dataclass(frozen=True)
class MetaTraining:
    """The training task of all few-shot methods.

    Episodes are sampled inside the step, unless their examples stream from disk. A batch of several tasks is
    sharded over the devices by task, and a single task by image.

    Attributes:
        plan: The optimizer and schedule. `plan.batch_size` is the number of tasks per batch.
        shape: The ways, shots and queries of each training episode.
        augment: An `Augment` without mixup and cutmix, or a `function(images, key)`, which is converted to one.
            Cached features are not augmented.
        backbone_rate_factor: The backbone's learning rate divided by the plan's. A pretrained backbone requires a much
            lower rate than a new head.
    """

    plan: Plan
    shape: EpisodeShape
    augment: Augment = Augment()
    backbone_rate_factor: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "augment", Augment.create(self.augment))
        for field_name, alpha in (("mixup", self.augment.mixup), ("cutmix", self.augment.cutmix)):
            if alpha:
                raise UserError(f"{field_name} must be 0 in meta-training, where an image has one class, got {alpha}.")

    def init(self, frozen: MetaTrainingConstants, key: Array) -> TrainState:
        """Returns the state that trains the variables of `frozen.learner`."""
        variables = frozen.learner.variables
        parameter_labels = label_parameters(variables["params"], output_layers=frozen.learner.head.output_layer_names)
        state = TrainState.create_from_variables(variables, self.plan, parameter_labels)
        if self.backbone_rate_factor == 1 or not frozen.learner.backbone:
            return state
        return state.replace(tx=_scale_backbone_updates(state.tx, self.backbone_rate_factor))

    def _create_episodes(self, source: Any, batch: Any, key: Array) -> Episode:
        """Assembles episodes from a streamed `(classes, examples)` batch, or samples them if `batch` is None."""
        task_count = self.plan.batch_size
        if batch is None:
            episodes = source.sample(key, task_count, self.shape)
        else:
            classes, examples = jax.tree.map(lambda x: x.reshape(task_count, -1, *x.shape[1:]), batch)
            episodes = source.assemble_episodes(classes, examples, self.shape)
        return parallel.constrain_batch_sharding(episodes) if task_count > 1 else episodes

    def _augment_episodes(self, episodes: Episode, key: Array) -> tuple[Array, Episode]:
        """Returns [tasks * (S + Q), H, W, C] augmented images, and the episodes with masks transformed to match."""
        images = jnp.concatenate([episodes.support, episodes.queries], 1)
        images = parallel.constrain_batch_sharding(images.reshape(-1, *images.shape[2:]))
        has_masks = episodes.support_targets.ndim == 4
        if not has_masks:
            return self.augment(images, key), episodes
        masks = jnp.concatenate([episodes.support_targets, episodes.query_targets], 1)
        images, flat_masks = self.augment.apply_with_masks(
            images, masks.reshape(-1, *masks.shape[2:]), key, IGNORE_INDEX
        )
        support_masks, query_masks = _split_examples(flat_masks, episodes)
        return images, episodes._replace(support_targets=support_masks, query_targets=query_masks)

    def step(
        self, state: TrainState, frozen: MetaTrainingConstants, batch: Any, key: Array
    ) -> tuple[TrainState, Metrics]:
        """Trains on `plan.batch_size` episodes, and returns the new state and the loss.

        Args:
            state: The current training state.
            frozen: The initial learner and the episode source.
            batch: The streamed `(classes, examples)`, or None to sample the episodes in the step.
            key: The PRNG key of sampling, augmentation, dropout and the head.
        """
        episode_key, augment_key, dropout_key, head_key = jax.random.split(key, 4)
        episodes, images = self._create_episodes(frozen.episodes, batch, episode_key), None
        if frozen.learner.preprocessing:
            images, episodes = self._augment_episodes(episodes, augment_key)

        def freeze_delayed_parameter(path: tuple, x: Array) -> Array:
            if set(path).isdisjoint(frozen.learner.head.delayed_parameter_names):
                return x
            return jnp.where(state.step < _DELAY_FRACTION * self.plan.steps, jax.lax.stop_gradient(x), x)

        def compute_loss(variables: Variables) -> tuple[Array, Metrics, Any]:
            variables = dict(traverse_util.path_aware_map(freeze_delayed_parameter, variables))
            learner = frozen.learner.replace_variables(variables)
            if images is None:
                return learner.loss(episodes, head_key), {}, {}
            features, batch_stats = learner.embed_in_training(images, dropout_key)
            support, queries = _split_examples(features, episodes)
            return learner.loss(episodes._replace(support=support, queries=queries), head_key), {}, batch_stats

        return state.minimize_loss(compute_loss)

    def result(self, state: TrainState) -> Variables:
        """Returns the trained variables, for `Learner.replace_variables`."""
        return state.variables


def _split_examples(examples: Any, episodes: Episode) -> tuple[Any, Any]:
    """Splits a pytree of [tasks * (S + Q), ...] arrays into [tasks, S, ...] and [tasks, Q, ...], as in `episodes`."""
    task_count, support_size = episodes.support_targets.shape[:2]
    examples = jax.tree.map(lambda x: x.reshape(task_count, -1, *x.shape[1:]), examples)
    return jax.tree.map(lambda x: x[:, :support_size], examples), jax.tree.map(lambda x: x[:, support_size:], examples)


def meta_train(
    learner: Learner,
    episodes: Any,
    task: MetaTraining,
    *,
    embedded: bool = False,
    evaluate: Callable[[Variables], dict[str, float]] | None = None,
    seed: int = 0,
    stages: Stages | None = None,
    name: str = "meta-training",
) -> Learner:
    """Trains a learner on episodes.

    Args:
        learner: The initial learner, from `create_learner`.
        episodes: A `data.ClassEpisodes`, `data.MaskEpisodes` or `data.Sinusoids`. On-disk examples are streamed.
        task: The training plan, episode shape and augmentation.
        embedded: Whether `episodes` holds the result of `cache_backbone_features` instead of images. Only the head
            is then trained.
        evaluate: Computes validation metrics from variables that `learner.replace_variables` accepts.
        seed: Seeds episode sampling, augmentation, dropout and the head's sampling.
        stages: Stores the checkpoints and the result. The default is a temporary directory.
        name: The name of the stage in logs.

    Returns:
        `learner` with the trained variables.
    """
    plan, batches = task.plan, None
    if any(isinstance(array, LazyArray) for array in jax.tree.leaves(episodes)):
        batches = create_episode_batches(episodes.class_index, episodes.examples, plan.batch_size, task.shape, seed)
        episodes = dataclasses.replace(episodes, examples=None)
    constants = MetaTrainingConstants(learner.drop_feature_extractor() if embedded else learner, episodes)
    variables = (stages or Stages()).train(
        name,
        task,
        constants,
        batches,
        steps=plan.steps,
        steps_per_call=plan.steps_per_call,
        seed=seed,
        evaluate=evaluate,
    )
    return learner.replace_variables(variables)
