"""Losses between feature maps. The larger map is average-pooled to the size of the smaller."""

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array

from kd_jax.losses._math import cast_and_detach_teacher, compute_gram_matrix, unit

_PYRAMID_SIZES = (4, 2, 1)


def _create_pooling_matrix(input_size: int, output_size: int) -> np.ndarray:
    """Returns the [output_size, input_size] weights of adaptive average pooling."""
    window_index, input_index = np.arange(output_size)[:, None], np.arange(input_size)
    is_in_window = (input_index >= window_index * input_size // output_size) & (
        input_index * output_size < (window_index + 1) * input_size
    )
    return (is_in_window / is_in_window.sum(1, keepdims=True)).astype(np.float32)


def _pool_to_size(feature_map: Array, spatial_size: tuple[int, ...]) -> Array:
    if feature_map.shape[1:3] == spatial_size:
        return feature_map
    pooling_matrices = map(_create_pooling_matrix, feature_map.shape[1:3], spatial_size)
    return jnp.einsum("bhwc,yh,xw->byxc", feature_map, *pooling_matrices, precision="highest")


def align_spatial_sizes(student_map: Array, teacher_map: Array) -> tuple[Array, Array]:
    """Average-pools two feature maps to their smaller height and width.

    Args:
        student_map: [B, H, W, C].
        teacher_map: [B, H', W', C']. Gets no gradient.

    Returns:
        Both maps in float32, with unchanged channel counts.
    """
    chex.assert_rank([student_map, teacher_map], 4)
    spatial_size = tuple(map(min, student_map.shape[1:3], teacher_map.shape[1:3]))
    student_feature_map, teacher_feature_map = cast_and_detach_teacher(student_map, teacher_map)
    return _pool_to_size(student_feature_map, spatial_size), _pool_to_size(teacher_feature_map, spatial_size)


def attention_transfer(student_map: Array, teacher_map: Array) -> Array:
    """The mean squared difference of the L2-normalized channel means of f². Zagoruyko and Komodakis, 2017.

    Args:
        student_map: [B, H, W, C].
        teacher_map: [B, H', W', C']. Gets no gradient.

    Returns:
        A float32 scalar.
    """
    student_attention, teacher_attention = (
        unit(jnp.mean(feature_map**2, -1).reshape(len(feature_map), -1))
        for feature_map in align_spatial_sizes(student_map, teacher_map)
    )
    return jnp.mean((student_attention - teacher_attention) ** 2)


def neuron_selectivity(student_map: Array, teacher_map: Array) -> Array:
    """The squared MMD, with kernel (x·y)², between L2-normalized channel maps. Huang and Wang, 2017.

    Args:
        student_map: [B, H, W, C].
        teacher_map: [B, H', W', C']. Gets no gradient.

    Returns:
        A float32 scalar.
    """
    student_feature_map, teacher_feature_map = (
        feature_map.reshape(len(feature_map), -1, feature_map.shape[-1])
        for feature_map in align_spatial_sizes(student_map, teacher_map)
    )

    def compute_mean_kernel(x: Array, y: Array) -> Array:
        # Scaling the small Gram matrix takes fewer operations than scaling the maps.
        x_scale, y_scale = (
            1 / jnp.maximum(jnp.sum(flat_feature_map * flat_feature_map, 1), 1e-12) for flat_feature_map in (x, y)
        )
        dot_products = jnp.einsum("bpc,bpd->bcd", x, y, precision="highest")
        return jnp.mean(dot_products**2 * x_scale[:, :, None] * y_scale[:, None])

    return (
        compute_mean_kernel(student_feature_map, student_feature_map)
        + compute_mean_kernel(teacher_feature_map, teacher_feature_map)
        - 2 * compute_mean_kernel(student_feature_map, teacher_feature_map)
    )


def hint_error(student_map: Array, teacher_map: Array) -> Array:
    """FitNet's mean squared error. Romero et al., 2015.

    Args:
        student_map: [B, H, W, C], the output of the student's regressor.
        teacher_map: [B, H', W', C]. Gets no gradient.

    Returns:
        A float32 scalar.
    """
    student_feature_map, teacher_feature_map = align_spatial_sizes(student_map, teacher_map)
    return jnp.mean((student_feature_map - teacher_feature_map) ** 2)


def hierarchical_error(student_map: Array, teacher_map: Array) -> Array:
    """ReviewKD's weighted mean of the squared errors at full size and pooled to 4, 2 and 1. Chen et al., 2021.

    Sizes that are not below the maps' height are skipped. Each level has half the weight of the previous one.

    Args:
        student_map: [B, H, W, C], the output of the student's regressor.
        teacher_map: [B, H', W', C]. Gets no gradient.

    Returns:
        A float32 scalar.
    """
    difference = jnp.subtract(*align_spatial_sizes(student_map, teacher_map))
    pooled_differences = (
        _pool_to_size(difference, (pooled_size, pooled_size))
        for pooled_size in _PYRAMID_SIZES
        if pooled_size < difference.shape[1]
    )
    level_errors = jnp.stack([jnp.mean(level_difference**2) for level_difference in (difference, *pooled_differences)])
    return jnp.average(level_errors, weights=0.5 ** np.arange(len(level_errors)))


def similarity_preserving(student_map: Array, teacher_map: Array) -> Array:
    """The mean squared difference of the [B, B] Gram matrices, with L2-normalized rows. Tung and Mori, 2019.

    Args:
        student_map: [B, H, W, C], which is flattened and not pooled.
        teacher_map: [B, H', W', C']. Gets no gradient.

    Returns:
        A float32 scalar.
    """
    flat_feature_maps = (
        feature_map.reshape(len(feature_map), -1) for feature_map in cast_and_detach_teacher(student_map, teacher_map)
    )
    student_similarities, teacher_similarities = (
        unit(compute_gram_matrix(flat_feature_map, flat_feature_map)) for flat_feature_map in flat_feature_maps
    )
    return jnp.mean((student_similarities - teacher_similarities) ** 2)


def variational_information(student_map: Array, teacher_map: Array, *, variance: Array) -> Array:
    """VID's mean of ((μ - f)² / v + log v) / 2. Ahn et al., 2019.

    Args:
        student_map: [B, H, W, C], the predicted mean μ.
        teacher_map: [B, H', W', C]. Gets no gradient.
        variance: [C] positive variances v.

    Returns:
        A float32 scalar.
    """
    mean, teacher_feature_map = align_spatial_sizes(student_map, teacher_map)
    return jnp.mean((mean - teacher_feature_map) ** 2 / variance + jnp.log(variance)) / 2
