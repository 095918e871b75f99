"""A few-shot learner: a backbone that embeds each image independently, and a head that adapts to each task."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from kd_jax import parallel, zoo
from kd_jax.data import Episode
from kd_jax.errors import UserError
from kd_jax.meta.head import Head
from kd_jax.meta.heads.gradient import GradientBasedHead
from kd_jax.meta.outer_loop import mean_over_tasks
from kd_jax.models import Outputs


def select_features(outputs: Outputs, input_kind: str, *, is_training: bool = False) -> Any:
    """Returns the backbone outputs that `Head.input_kind` names, in float32.

    Outside training, "maps" are float16, which halves the size of cached features. In training they are float32
    too, because gradients underflow in float16.

    Args:
        outputs: The backbone's outputs for N images.
        input_kind: "embedding", "map" or "maps".
        is_training: Whether gradients will be computed through the features.

    Returns:
        [N, E] embeddings, the last [N, H, W, C] feature map, or a tuple of the last three feature maps.
    """
    if input_kind == "maps":
        return tuple(level.astype(jnp.float32 if is_training else jnp.float16) for level in outputs.features[-3:])
    return (outputs.features[-1] if input_kind == "map" else outputs.embedding).astype(jnp.float32)


def _should_adapt_backbone(head: Head) -> bool:
    return isinstance(head, GradientBasedHead) and head.adapts_backbone


@struct.dataclass
class Learner:
    """A head with its parameters, and the backbone that computes its inputs. A pytree whose leaves are the weights.

    Attributes:
        head: The few-shot method.
        params: The head's parameters.
        backbone: The feature extractor, or the network that the head adapts. If None, the head takes the
            preprocessed images.
        preprocessing: If None, inputs reach the head unchanged: cached features, or the inputs of a regression.
    """

    head: Head = struct.field(pytree_node=False)
    params: Any
    backbone: zoo.Model | None = None
    preprocessing: zoo.Preprocessing | None = None

    @property
    def has_feature_extractor(self) -> bool:
        """Whether `embed` runs the backbone, which it does unless there is none or the head adapts it."""
        return self.backbone is not None and not _should_adapt_backbone(self.head)

    @property
    def _head_takes_images(self) -> bool:
        return self.preprocessing is not None and not self.has_feature_extractor

    def embed(self, images: Array) -> Any:
        """Returns the head's [N, ...] input features for [N, H, W, C] images, in inference mode."""
        if self.backbone and self.has_feature_extractor:
            return select_features(self.backbone(images), self.head.input_kind)
        return self.preprocessing(images) if self.preprocessing else images

    def embed_in_training(self, images: Array, key: Array) -> tuple[Any, dict[str, Any]]:
        """Returns the features in training mode, with dropout from `key`, and the backbone's new `batch_stats`."""
        if not (self.backbone and self.has_feature_extractor):
            return self.embed(images), self.variables["batch_stats"]
        outputs, batch_stats = self.backbone.train(images, key)
        return select_features(outputs, self.head.input_kind, is_training=True), batch_stats

    def _apply_head(self, method: str, *arguments: Any, key: Array | None = None) -> Any:
        # Outside training the key is fixed, so that a prediction depends only on its inputs.
        rngs = {"sample": jax.random.key(0) if key is None else key}
        # By default, accelerators round the operands of a matrix product to TF32 or bfloat16. That is acceptable
        # for an image network's convolutions, but not for distances, cosine similarities or linear solves.
        with contextlib.nullcontext() if self._head_takes_images else jax.default_matmul_precision("highest"):
            variables = {"params": self.params} | _get_backbone_collection(self)
            return self.head.apply(variables, *arguments, method=method, rngs=rngs)

    def adapt(self, support: Any, targets: Array) -> Any:
        """Returns one task's context, from [S, ...] outputs of `embed` and [S, ways] one-hot targets or masks."""
        return self._apply_head("adapt", support, targets)

    def predict(self, context: Any, queries: Any) -> Array:
        """Returns [Q, ...] predictions from the result of `adapt` and [Q, ...] outputs of `embed`."""
        return self._apply_head("predict", context, queries)

    def sample_predictions(self, context: Any, queries: Any) -> Array:
        """Returns [samples, Q, outputs]: one result of `predict` per sampled predictor."""
        return self._apply_head("sample_predictions", context, queries)

    def predict_episodes(self, episodes: Episode) -> Array:
        """Returns [tasks, Q, ...] predictions for a batch of episodes of features."""

        def predict_episode(episode: Episode) -> Array:
            return self.predict(self.adapt(episode.support, episode.support_targets), episode.queries)

        return jax.vmap(predict_episode)(episodes)

    def loss(self, episodes: Episode, key: Array) -> Array:
        """Returns the mean loss over episodes of features. If the head takes images, they get no gradient."""
        tasks = episodes, jax.random.split(key, len(episodes.support_targets))
        if self._head_takes_images:
            return mean_over_tasks(Learner._compute_task_loss, self, tasks)
        return jax.vmap(self._compute_task_loss)(tasks).mean()

    def _compute_task_loss(self, task: tuple[Episode, Array]) -> Array:
        episode, key = task
        return self._apply_head("loss", *episode, key=key)

    def drop_feature_extractor(self) -> Learner:
        """Returns a learner whose inputs are the outputs of this learner's `embed`."""
        return Learner(self.head, self.params, None if self.has_feature_extractor else self.backbone)

    def replace_variables(self, variables: dict[str, Any]) -> Learner:
        """Returns a copy with new `variables`. The backbone is kept if they have no "backbone" parameters."""
        params, backbone = variables.get("params", {}), self.backbone
        if backbone and "backbone" in params:
            backbone = backbone.replace_variables(
                {"params": params["backbone"], "batch_stats": variables.get("batch_stats", {})}
            )
        return dataclasses.replace(self, params=params.get("few_shot", {}), backbone=backbone)

    @property
    def variables(self) -> dict[str, Any]:
        """The "params" of the head (under "few_shot") and of the "backbone", and the backbone's "batch_stats"."""
        backbone_variables = self.backbone.variables if self.backbone else {}
        params = {"few_shot": self.params} | ({"backbone": backbone_variables["params"]} if backbone_variables else {})
        return {"params": params, "batch_stats": backbone_variables.get("batch_stats", {})}


def _get_backbone_collection(learner: Learner) -> dict[str, Any]:
    """Returns the Flax collection from which a head reads the backbone that it adapts."""
    return {} if learner.has_feature_extractor else {"backbone": {"model": learner.backbone}}


def initialize_head_params(learner: Learner, seed: Array | int) -> Any:
    """Returns random parameters for `learner.head`, by tracing its loss on a task of two examples."""
    head, key = learner.head, jax.random.key(seed)
    input_shape = learner.preprocessing.geometry.shape if learner.preprocessing else (1,)
    targets = jnp.ones((2, 1)) if head.regression else jnp.eye(2)
    if head.input_kind == "maps":
        targets = jnp.ones((2, *input_shape[:2]), jnp.uint8)
    examples = learner.embed(jnp.zeros((2, *input_shape))), targets
    _, variables = head.apply(
        _get_backbone_collection(learner),
        *examples,
        *examples,
        method="loss",
        rngs={"params": key, "sample": key},
        mutable="params",
    )
    return variables.get("params", {})


_initialize_head_params_jit = parallel.jit(initialize_head_params, fast_compile=True)


def create_learner(
    head: Head, backbone: zoo.Model | None = None, preprocessing: zoo.Preprocessing | None = None, *, seed: int = 0
) -> Learner:
    """Creates a learner whose head has random parameters.

    Args:
        head: The few-shot method, such as `build_head("protonet")`.
        backbone: The feature extractor. If None, the head takes the inputs itself.
        preprocessing: For a head that takes images without a backbone. A backbone's preprocessing overrides it.
        seed: Seeds the head's parameters.
    """
    if _should_adapt_backbone(head) and not backbone:
        raise UserError("A head with adapts_backbone=True requires a backbone, got backbone=None.")
    learner = Learner(head, {}, backbone, backbone.preprocessing if backbone else preprocessing)
    return dataclasses.replace(learner, params=jax.device_get(_initialize_head_params_jit(learner, seed)))


def set_inner_steps(learner: Learner, steps: int) -> Learner:
    """Returns `learner`, whose head must have an inner loop, with `steps` inner steps."""
    return dataclasses.replace(learner, head=learner.head.clone(steps=steps))
