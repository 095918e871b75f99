"""Segmentation by ridge regression from the support's patch features to its masks."""

import math
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from kd_jax import losses
from kd_jax.constants import IGNORE_INDEX
from kd_jax.meta.heads.segmenters import FeatureMaps, Segmenter
from kd_jax.meta.ridge import solve_ridge

# The affinity matrix of one image has shape [patch count, patch count].
_MAX_PATCH_COUNT = 4096
_LOGIT_SCALE = 10.0


def _align_features(feature_maps: FeatureMaps) -> list[Array]:
    """Returns L2-normalized float32 maps, at the size of the second deepest or at most `_MAX_PATCH_COUNT` patches."""
    height, width = feature_maps[-2:][0].shape[1:3]
    scale = min(1.0, math.sqrt(_MAX_PATCH_COUNT / (height * width)))
    grid_shape = max(1, int(scale * height)), max(1, int(scale * width))
    return [losses.unit(losses.resize_feature_maps(level.astype(jnp.float32), grid_shape)) for level in feature_maps]


def _fit_patch_regression(feature_maps: Array, masks: Array, penalty: float) -> Array:
    """Returns [C] weights that map each patch of [S, h, w, C] `feature_maps` to its foreground fraction in `masks`."""
    region_masks = jnp.stack([masks == 1, masks != IGNORE_INDEX], -1).astype(jnp.float32)
    foreground_areas, valid_areas = losses.resize_feature_maps(region_masks, feature_maps.shape[1:3]).reshape(-1, 2).T
    foreground_fractions = foreground_areas / jnp.maximum(valid_areas, 1e-6)
    features = feature_maps.reshape(len(foreground_fractions), -1)
    return solve_ridge(features, foreground_fractions[:, None], valid_areas / len(valid_areas), penalty)[:, 0]


def _propagate_scores(scores: Array, feature_maps: list[Array], sharpness: float, step_count: int) -> Array:
    """Replaces [Q, h, w, K] scores by their mean over the similar patches of the same image, `step_count` times."""
    level_tokens = [level.reshape(len(level), -1, level.shape[-1]) for level in feature_maps]
    affinities = nn.softmax(
        sharpness * sum(tokens @ tokens.swapaxes(1, 2) for tokens in level_tokens) / len(level_tokens)
    )
    flat_scores = scores.reshape(len(scores), -1, scores.shape[-1])
    for _ in range(step_count):
        flat_scores = affinities @ flat_scores
    return flat_scores.reshape(scores.shape)


class RidgeSegmenter(Segmenter):
    """Ridge regression on the deepest features, smoothed by the query's patch affinities. It has no parameters.

    Attributes:
        penalty: The weight of the L2 penalty, relative to the mean squared error over the support's patches.
        sharpness: Multiplies the cosine similarities between patches before their softmax.
        propagation_steps: The number of times that scores are averaged over similar patches.
        threshold: The fraction of an image's maximum score above which a patch is foreground.
        min_score: The minimum score of a foreground patch, so that an image without the object can have an empty mask.
    """

    separates_classes = True
    penalty: float = 0.004
    sharpness: float = 10.0
    propagation_steps: int = 4
    threshold: float = 0.65
    min_score: float = 0.075

    def adapt(self, support: FeatureMaps, targets: Array) -> Any:
        return _fit_patch_regression(_align_features(support)[-1], targets, self.penalty)

    def compute_scores(self, weights: Array, feature_maps: list[Array]) -> tuple[Array, Array]:
        """Returns the [Q, h, w, 1] regression scores of L2-normalized `feature_maps`, before and after propagation."""
        scores = feature_maps[-1] @ weights[:, None]
        return scores, _propagate_scores(scores, feature_maps, self.sharpness, self.propagation_steps)

    def compute_threshold(self, scores: Array) -> Array:
        """Returns the [Q, 1, 1, K] minimum foreground score of each image, for [Q, h, w, K] `scores`."""
        return jnp.maximum(self.threshold * scores.max((1, 2), keepdims=True), self.min_score)

    def predict(self, context: Any, queries: FeatureMaps) -> Array:
        _, scores = self.compute_scores(context, _align_features(queries))
        logits = 4 * _LOGIT_SCALE * (scores - self.compute_threshold(scores))
        return jnp.concatenate([jnp.zeros_like(logits), logits], -1)


class RefinedRidgeSegmenter(RidgeSegmenter):
    """`RidgeSegmenter` with a trained decoder, which corrects its logits at twice the resolution.

    The decoder also reads a second regression and propagation, which use the features of the trained neck.
    """

    def _compute_neck_features(self, feature_maps: list[Array]) -> Array:
        return losses.unit(self.build_feature_pyramid(tuple(feature_maps))[-1])

    def adapt(self, support: FeatureMaps, targets: Array) -> Any:
        """Returns the regression weights on the backbone's features and on the neck's."""
        feature_maps = _align_features(support)
        regression_inputs = feature_maps[-1], self._compute_neck_features(feature_maps)
        return tuple(_fit_patch_regression(features, targets, self.penalty) for features in regression_inputs)

    @nn.compact
    def predict(self, context: Any, queries: FeatureMaps) -> Array:
        (backbone_weights, neck_weights), feature_maps = context, _align_features(queries)
        neck_features = self._compute_neck_features(feature_maps)
        raw_scores, scores = self.compute_scores(backbone_weights, feature_maps)
        input_scores = jnp.concatenate([raw_scores, neck_features @ neck_weights[:, None]], -1)
        neck_scores = _propagate_scores(input_scores, [neck_features], self.sharpness, 1)
        all_scores = jnp.concatenate([scores, input_scores, neck_scores], -1)
        relative_scores = all_scores / self.compute_threshold(all_scores) - 1

        x = nn.Dense(self.width // 4, name="squeeze")(neck_features)
        x = jnp.concatenate([relative_scores, all_scores, x], -1)
        for index in range(2):
            x = nn.gelu(nn.Conv(self.width // 2, (3, 3), name=f"conv{index}")(x))
        query_count, height, width, _ = x.shape
        corrections = nn.Dense(4, kernel_init=nn.initializers.zeros, name="head")(x)
        corrections = corrections.reshape(query_count, height, width, 2, 2).swapaxes(2, 3)
        base_logits = losses.resize_feature_maps(_LOGIT_SCALE * relative_scores[..., :1], (2 * height, 2 * width))
        logits = base_logits + 4 * corrections.reshape(base_logits.shape)
        return jnp.concatenate([jnp.zeros_like(logits), logits], -1)
