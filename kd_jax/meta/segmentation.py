"""Evaluating a segmenter, together with two baselines that need no model."""

import collections

import numpy as np

from kd_jax import losses, metrics
from kd_jax.data import EpisodeShape, MaskEpisodes
from kd_jax.meta.evaluation import iterate_episode_predictions
from kd_jax.meta.learner import Learner

# The number of episodes whose logits are upsampled to the mask size per batch.
_UPSAMPLING_BATCH_SIZE = 50


def convert_logits_to_masks(logits: np.ndarray, mask_shape: tuple[int, ...]) -> np.ndarray:
    """Converts [..., h, w, 2] background and foreground logits to [..., *mask_shape] boolean masks."""
    return np.asarray(losses.resize_feature_maps(logits[..., 1:] - logits[..., :1], mask_shape)[..., 0] > 0)


def evaluate_segmenter(
    learner: Learner, source: MaskEpisodes, shots: int, episode_count: int, seed: int = 0
) -> dict[str, float]:
    """Computes mean IoU and foreground-background IoU on episodes with one query each.

    Args:
        learner: If it has no preprocessing, `source` must hold features instead of images.
        source: The classes, inputs and masks to sample from.
        shots: The number of support images per episode.
        episode_count: The number of episodes.
        seed: Seeds the sampling.

    Returns:
        The learner's `metrics.summarize_iou`: "miou" and "fb_iou" with their intervals. Each baseline adds the same
        entries with a prefix. "all_foreground_" predicts every pixel. "copy_mask_" predicts the pixels that are
        foreground in at least half of the support masks.
    """
    overlaps_by_prefix = collections.defaultdict(list)
    classes = []
    for chunk in iterate_episode_predictions(learner, source, EpisodeShape(1, shots, 1), episode_count, seed):
        classes.append(chunk.classes[:, 0])
        for start_index in range(0, len(chunk.classes), _UPSAMPLING_BATCH_SIZE):
            batch_slice = slice(start_index, start_index + _UPSAMPLING_BATCH_SIZE)
            query_masks = chunk.query_targets[batch_slice]
            predictions = {
                "": convert_logits_to_masks(chunk.predictions[batch_slice], query_masks.shape[2:]),
                "all_foreground_": np.ones_like(query_masks),
                "copy_mask_": (chunk.support_targets[batch_slice] == 1).mean(1, keepdims=True) >= 0.5,
            }
            for prefix, predicted_masks in predictions.items():
                overlaps_by_prefix[prefix].append(metrics.count_overlap_pixels(predicted_masks, query_masks)[:, 0])
    return {
        prefix + metric_name: metric_value
        for prefix, overlaps in overlaps_by_prefix.items()
        for metric_name, metric_value in metrics.summarize_iou(
            np.concatenate(overlaps), np.concatenate(classes)
        ).items()
    }
