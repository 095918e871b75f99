"""The feature-matching loss: linear regressors predict each teacher's last feature maps from the student's."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import Array

from kd_jax import losses
from kd_jax.models import Outputs

_MATCHED_BLOCK_COUNT = 2


def _iterate_feature_map_pairs(
    student_outputs: Outputs, all_teacher_outputs: Sequence[Outputs]
) -> Iterator[tuple[str, Array, Array]]:
    """Yields each regressor's name and (student, teacher) feature maps, or embeddings if there are none."""
    for teacher_index, teacher_outputs in enumerate(all_teacher_outputs):
        feature_map_pairs = list(zip(student_outputs.features[::-1], teacher_outputs.features[::-1]))[
            :_MATCHED_BLOCK_COUNT
        ]
        for pair_index, feature_map_pair in enumerate(
            feature_map_pairs or [(student_outputs.embedding, teacher_outputs.embedding)]
        ):
            yield f"teacher{teacher_index}_map{pair_index}", *feature_map_pair


def initialize_regressors(student_outputs: Outputs, all_teacher_outputs: Sequence[Outputs]) -> dict[str, Array]:
    """Returns a zero [student channels, teacher channels] kernel per pair of feature maps. Accepts abstract outputs."""
    return {
        regressor_name: jnp.zeros((student_feature_map.shape[-1], teacher_feature_map.shape[-1]))
        for regressor_name, student_feature_map, teacher_feature_map in _iterate_feature_map_pairs(
            student_outputs, all_teacher_outputs
        )
    }


def _subtract_channel_means(features: Array) -> Array:
    """Flattens [..., C] features to [N, C], and subtracts each channel's mean."""
    flat_features = features.reshape(-1, features.shape[-1])
    return flat_features - flat_features.mean(0)


def compute_feature_loss(
    regressors: dict[str, Array], student_outputs: Outputs, all_teacher_outputs: Sequence[Outputs]
) -> Array:
    """Returns the mean fraction of the variance of the teachers' feature maps that the regressors leave unexplained.

    Args:
        regressors: The kernels, with the structure of `initialize_regressors`.
        student_outputs: The student's outputs for a batch.
        all_teacher_outputs: Each teacher's outputs for the same batch. The larger feature map of a pair is
            average-pooled to the smaller.
    """
    relative_errors = []
    for regressor_name, *feature_maps in _iterate_feature_map_pairs(student_outputs, all_teacher_outputs):
        aligned_feature_maps = losses.align_spatial_sizes(*feature_maps) if feature_maps[0].ndim == 4 else feature_maps
        inputs, targets = map(_subtract_channel_means, aligned_feature_maps)
        relative_errors.append(
            jnp.mean((inputs @ regressors[regressor_name] - targets) ** 2) / (jnp.mean(targets**2) + 1e-8)
        )
    return jnp.stack(relative_errors).mean()
