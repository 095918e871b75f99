"""DINOv2 as the saved models of version 0.2.0 store it. Oquab et al., 2023."""

from typing import ClassVar

from kd_jax.models.vit import VisionTransformer


class Dinov2(VisionTransformer):
    """Its last feature map precedes the final LayerNorm, as the segmenters that were trained on it require."""

    should_normalize_last_features: ClassVar[bool] = False
