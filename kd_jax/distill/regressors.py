"""Losses with trainable regressors, which are optimized with the student and not saved."""

import math

import flax.linen as nn
import jax
from jax import Array

from kd_jax import losses
from kd_jax.models.layers import Conv


class FitNetLoss(nn.Module):
    """FitNet: a convolution, BatchNorm and ReLU predict the teacher's feature map."""

    @nn.compact
    def __call__(self, student_map: Array, teacher_map: Array) -> Array:
        student_feature_map, teacher_feature_map = losses.align_spatial_sizes(student_map, teacher_map)
        channel_count = teacher_feature_map.shape[-1]
        x = jax.nn.standardize(Conv(channel_count, 1)(student_feature_map), (0, 1, 2))
        x = x * self.param("scale", nn.initializers.ones, channel_count) + self.param(
            "bias", nn.initializers.zeros, channel_count
        )
        return losses.hint_error(nn.relu(x), teacher_feature_map)


class VidLoss(nn.Module):
    """VID-I: three 1x1 convolutions predict the teacher's feature map, with a learned variance per channel."""

    @nn.compact
    def __call__(self, student_map: Array, teacher_map: Array) -> Array:
        x, teacher_feature_map = losses.align_spatial_sizes(student_map, teacher_map)
        channel_count = teacher_feature_map.shape[-1]
        mean = Conv(channel_count, 1)(nn.relu(Conv(channel_count, 1)(nn.relu(Conv(channel_count, 1)(x)))))
        raw_variance = self.param("variance", nn.initializers.constant(math.log(math.expm1(5.0))), (channel_count,))
        return losses.variational_information(mean, teacher_feature_map, variance=nn.softplus(raw_variance) + 1e-5)


class EmbeddingProjectionLoss(nn.Module):
    """The cosine distance from a linear projection of the student's embedding to the teacher's whitened one.

    Attributes:
        initial_scale: The factor of the projection's initial weights. With a small one, the projection reaches a
            useful direction within a few steps even at a fine-tuning learning rate.
    """

    initial_scale: float = 1.0

    @nn.compact
    def __call__(self, student_embedding: Array, teacher_whitened: Array) -> Array:
        initializer = nn.initializers.variance_scaling(self.initial_scale**2, "fan_in", "truncated_normal")
        layer = nn.Dense(teacher_whitened.shape[-1], precision="highest", kernel_init=initializer)
        projection = layer(student_embedding)
        return losses.cosine_distance(projection, teacher_whitened)
