"""Building and meta-training the learner of the `few_shot` recipe."""

import dataclasses
from typing import Any

import jax

from kd_jax import data, meta, zoo
from kd_jax.errors import UserError
from kd_jax.recipes.settings import TrainSettings
from kd_jax.training import Plan, Stages, Variables

_PRETRAINING_WAYS, _VALIDATION_EPISODE_COUNT = 40, 200


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpisodeTrainSettings(TrainSettings):
    """The `train` group of the `few_shot` recipe. `batch_size` counts tasks."""

    backbone_learning_rate: float
    ways: int
    shots: int
    queries: int
    seed: int | None

    def create_task(
        self,
        ways: int,
        evaluation_shots: int,
        augment: data.Augment = data.Augment(),
        backbone_learning_rate: float | None = None,
    ) -> meta.MetaTraining:
        """Returns the training task.

        Args:
            ways: The number of classes per training episode.
            evaluation_shots: The shots per training episode if `shots` is 0.
            augment: The augmentation of training images.
            backbone_learning_rate: The backbone's peak learning rate, or None for the same as the head's.
        """
        plan = self.create_plan(is_batch_sharded=self.batch_size != 1)
        shape = data.EpisodeShape(ways, self.shots or evaluation_shots, self.queries)
        return meta.MetaTraining(plan, shape, augment, compute_rate_factor(backbone_learning_rate, plan))


def compute_rate_factor(backbone_learning_rate: float | None, plan: Plan) -> float:
    """Returns the `backbone_rate_factor` for a peak learning rate of `backbone_learning_rate`, or 1 if that is None."""
    return (
        backbone_learning_rate / plan.learning_rate
        if backbone_learning_rate is not None and plan.learning_rate
        else 1.0
    )


def is_trainable(learner: meta.Learner, *, is_frozen: bool) -> bool:
    """Returns whether meta-training would update any parameter of the head or the backbone."""
    return not is_frozen or bool(jax.tree.leaves(learner.params))


def create_head(
    method: str, shared_settings: dict[str, Any], options: dict[str, tuple[str, int]], *, is_regression: bool
) -> meta.Head:
    """Builds a few-shot head.

    Args:
        method: A built-in method, or "my_file:MyHead".
        shared_settings: Settings that every config has. The head receives those that it supports.
        options: Config field -> the head setting that it controls, and its value. A non-zero one must be supported.
        is_regression: Whether the head predicts real values, which raises `UserError` if it does not support that.
    """
    supported_settings = meta.get_head_settings(method)
    head_settings = {
        setting_name: setting_value
        for setting_name, setting_value in shared_settings.items()
        if setting_name in supported_settings
    }
    for field_name, (setting_name, setting_value) in options.items():
        if setting_name in supported_settings:
            head_settings[setting_name] = setting_value
        elif setting_value:
            raise UserError(f"config.{field_name}=True does not apply to config.method={method!r}.")
    if is_regression:
        head_settings["regression"] = True
    return meta.build_head(method, **head_settings)


@dataclasses.dataclass(frozen=True, eq=False)
class EpisodeValidator:
    """A function from a learner's variables to its "validation_accuracy" on a fixed sample of episodes.

    Attributes:
        learner: The head, and the backbone unless `episodes` holds features.
        episodes: The validation classes and their examples.
        shape: The ways, shots and queries of each episode.
    """

    learner: meta.Learner
    episodes: data.ClassEpisodes
    shape: data.EpisodeShape

    def __call__(self, variables: Variables) -> dict[str, float]:
        learner = self.learner.replace_variables(variables)
        predictions = meta.solve_all(learner, self.episodes, self.shape, _VALIDATION_EPISODE_COUNT)
        return {"validation_accuracy": float(meta.compute_episode_accuracies(predictions).mean())}


def pretrain_backbone(
    learner: meta.Learner,
    episodes: data.ClassEpisodes,
    task: meta.MetaTraining,
    *,
    step_fraction: float,
    learning_rate: float | None,
    seed: int,
    stages: Stages,
) -> meta.Learner:
    """Trains the backbone as a ProtoNet. Otherwise heads that take labels as input remain at chance accuracy.

    Args:
        learner: The initial head and backbone.
        episodes: The images of the training classes.
        task: The meta-training task, which supplies the shots, queries and augmentation.
        step_fraction: The number of steps, as a multiple of the task's.
        learning_rate: The backbone's peak learning rate, or None for that of a new network.
        seed: The seed of the episodes.
        stages: The stage cache.

    Returns:
        `learner` with the trained backbone.
    """
    plan = Plan(max(1, round(step_fraction * task.plan.steps)), batch_size=1, steps_per_call=task.plan.steps_per_call)
    shape = dataclasses.replace(task.shape, ways=min(_PRETRAINING_WAYS, len(episodes.class_index.example_counts)))
    protonet = meta.create_learner(meta.build_head("protonet"), learner.backbone, seed=seed)
    pretraining_task = meta.MetaTraining(plan, shape, task.augment, compute_rate_factor(learning_rate, plan))
    protonet = meta.meta_train(protonet, episodes, pretraining_task, seed=seed, stages=stages, name="pretraining")
    return dataclasses.replace(learner, backbone=protonet.backbone)


def prepare_episodes[Episodes: data.ClassEpisodes](
    learner: meta.Learner, episodes: Episodes, stages: Stages, *, is_frozen: bool
) -> tuple[meta.Learner, Episodes]:
    """Returns a learner and episodes to run it on: with `is_frozen`, the head and the backbone's cached features."""
    if not is_frozen:
        return learner, episodes
    features = meta.cache_backbone_features(learner, episodes.inputs, stages)
    return learner.drop_feature_extractor(), episodes.replace_inputs(features)


def convert_for_inference(learner: meta.Learner) -> meta.Learner:
    """Applies `zoo.convert_for_inference` to the backbone of a trained learner."""
    return dataclasses.replace(learner, backbone=learner.backbone and zoo.convert_for_inference(learner.backbone))
