"""Prototypes and losses for few-shot segmentation.

Masks hold 0 for background, 1 for foreground, and `constants.IGNORE_INDEX` for pixels that are excluded. Their
resolution need not match that of the feature maps.
"""

import jax
import jax.numpy as jnp
from jax import Array

from kd_jax.losses._math import compute_gram_matrix, unit
from kd_jax.losses.supervised import cross_entropy


def resize_feature_maps(x: Array, spatial_size: tuple[int, ...]) -> Array:
    """Resizes feature maps bilinearly.

    Args:
        x: [..., H, W, C].
        spatial_size: The new height and width.

    Returns:
        [..., *size, C] maps.
    """
    return jax.image.resize(x, (*x.shape[:-3], *spatial_size, x.shape[-1]), "bilinear")


def masked_average(maps: Array, weights: Array) -> Array:
    """Computes the weighted mean feature over all pixels of all images.

    Args:
        maps: [N, h, w, C] feature maps.
        weights: [N, H, W] non-negative weights, which are resized to the maps.

    Returns:
        [C] means, which are zero if all weights are.
    """
    weights = resize_feature_maps(weights[..., None].astype(jnp.float32), maps.shape[1:3])
    return jnp.sum(maps * weights, (0, 1, 2)) / (weights.sum() + 1e-5)


def compute_mask_prototypes(feature_maps: Array, masks: Array) -> Array:
    """Computes the mean feature of the background and of the foreground.

    Args:
        feature_maps: [N, h, w, C] feature maps.
        masks: [N, H, W].

    Returns:
        [2, C] prototypes, the background first.
    """
    return jnp.stack([masked_average(feature_maps, masks == label) for label in (0, 1)])


def compute_cosine_logits(feature_maps: Array, weights: Array, *, scale: float = 20.0) -> Array:
    """Computes the scaled cosine similarity of each pixel's feature to each class.

    Args:
        feature_maps: [N, h, w, C] feature maps.
        weights: [num_classes, C] class vectors.
        scale: The factor on the cosines.

    Returns:
        [N, h, w, num_classes] logits.
    """
    return compute_gram_matrix(scale * unit(feature_maps), unit(weights))


def imprint(weights: Array, proxies: Array, *, rate: Array | float = 0.26) -> Array:
    """Interpolates between L2-normalized class weights and new proxies. Siam et al., 2019.

    Args:
        weights: [..., C] current class weights.
        proxies: [..., C] mean features of the new examples.
        rate: The weight of `proxies`. With 1 they replace `weights`.

    Returns:
        [..., C] L2-normalized weights.
    """
    return unit((1 - rate) * unit(weights) + rate * unit(proxies))


def mask_cross_entropy(logits: Array, masks: Array) -> Array:
    """The mean per-pixel cross-entropy.

    Args:
        logits: [N, h, w, num_classes], which are resized to the masks.
        masks: [N, H, W].

    Returns:
        A float32 scalar.
    """
    return cross_entropy(resize_feature_maps(logits, masks.shape[1:]), masks.astype(jnp.int32))


def soft_iou_loss(logits: Array, masks: Array) -> Array:
    """1 - the smoothed intersection over union of the foreground probabilities and the masks.

    Args:
        logits: [N, h, w, 2], which are resized to the masks.
        masks: [N, H, W].

    Returns:
        A float32 scalar.
    """
    probabilities = jax.nn.sigmoid(resize_feature_maps(logits[..., 1:] - logits[..., :1], masks.shape[1:])[..., 0])
    intersection, false_positives = (jnp.sum(probabilities * (masks == label)) for label in (1, 0))
    return 1 - (intersection + 1) / (jnp.sum(masks == 1) + false_positives + 1)


def alignment_loss(support_maps: Array, support_masks: Array, query_maps: Array, query_logits: Array) -> Array:
    """PANet's loss for segmenting the support set with prototypes of the predicted query masks. Wang et al., 2019.

    Args:
        support_maps: [N, h, w, C].
        support_masks: [N, H, W].
        query_maps: [Q, h, w, C].
        query_logits: [Q, h, w, 2].

    Returns:
        A float32 scalar.
    """
    return mask_cross_entropy(
        compute_cosine_logits(support_maps, compute_mask_prototypes(query_maps, query_logits.argmax(-1))), support_masks
    )
