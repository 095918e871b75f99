"""Knowledge review: each stage of the teacher supervises the student's stages from that depth on."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from kd_jax import losses
from kd_jax.models.layers import conv_norm


def _resize_nearest(feature_map: Array, spatial_size: tuple[int, ...]) -> Array:
    return jax.image.resize(feature_map, (len(feature_map), *spatial_size, feature_map.shape[-1]), "nearest")


class _FusionLevel(nn.Module):
    """Attention-based fusion of one student stage with the fused map of the deeper stages."""

    hidden_width: int

    @nn.compact
    def __call__(
        self, student_feature_map: Array, deeper_feature_map: Array | None, target: Array
    ) -> tuple[Array, Array]:
        """Returns the prediction of `target`, and the fused map for the next shallower level."""
        fused_feature_map = conv_norm(student_feature_map, True, self.hidden_width, 1)
        if deeper_feature_map is not None:
            deeper_feature_map = _resize_nearest(deeper_feature_map, fused_feature_map.shape[1:3])
            attention = nn.Dense(2, dtype=fused_feature_map.dtype, name="attention")
            gates = nn.sigmoid(attention(jnp.concatenate([fused_feature_map, deeper_feature_map], -1)))
            fused_feature_map = gates[..., :1] * fused_feature_map + gates[..., 1:] * deeper_feature_map
        spatial_size = tuple(map(max, fused_feature_map.shape[1:3], target.shape[1:3]))
        return conv_norm(_resize_nearest(fused_feature_map, spatial_size), True, target.shape[-1]), fused_feature_map


class ReviewLoss(nn.Module):
    """ReviewKD: the sum of `losses.hierarchical_error` over the embedding and the last stages. Chen et al., 2021.

    Attributes:
        max_hidden_width: The fused maps have the width of the student's embedding, up to this many channels.
        max_stage_count: The number of stages that are compared, if both networks have at least that many.
    """

    max_hidden_width: int = 512
    max_stage_count: int = 4

    @nn.compact
    def __call__(
        self,
        student_embedding: Array,
        student_maps: tuple[Array, ...],
        teacher_embedding: Array,
        teacher_pre_activations: tuple[Array, ...],
    ) -> Array:
        hidden_width = min(self.max_hidden_width, student_embedding.shape[-1])
        levels = [
            (student_embedding[:, None, None].astype(student_maps[-1].dtype), teacher_embedding[:, None, None]),
            *zip(student_maps[::-1][: self.max_stage_count], teacher_pre_activations[::-1]),
        ]
        loss, fused_feature_map = jnp.zeros(()), None
        for level_index, (student_feature_map, target) in enumerate(levels):
            prediction, fused_feature_map = _FusionLevel(hidden_width, name=f"level{level_index}")(
                student_feature_map, fused_feature_map, target
            )
            loss += losses.hierarchical_error(prediction, target)
        return loss
