"""The features of a frozen backbone, computed once and stored as a stage."""

import functools
from typing import Any

import jax
from jax import Array

from kd_jax import zoo
from kd_jax.data import ArrayOrLazy
from kd_jax.meta.learner import Learner, select_features
from kd_jax.training import Stages


def _compute_features(input_kind: str, backbone: zoo.Model, images: Array) -> dict[str, Array]:
    features = select_features(backbone(images), input_kind)
    return {str(index): array for index, array in enumerate(jax.tree.leaves(features))}


def cache_backbone_features(learner: Learner, images: ArrayOrLazy, stages: Stages) -> Any:
    """Computes the head's input features with the backbone frozen, in its activation dtype and with BatchNorm folded.

    Args:
        learner: Must have a backbone.
        images: [N, H, W, C] uint8 images.
        stages: Stores the features. Heads with the same backbone and `input_kind` share them.

    Returns:
        [N, ...] float32 features, or a tuple of three float16 feature maps if `input_kind` is "maps". Large arrays
        stay on disk.
    """
    input_kind = learner.head.input_kind
    backbone = zoo.fold_batch_norm(learner.backbone)  # type: ignore[arg-type]
    feature_fn = functools.partial(_compute_features, input_kind)
    features = tuple(stages.cache_model_outputs("backbone's features", feature_fn, backbone, images).values())
    return features if input_kind == "maps" else features[0]
