"""Loss functions, which return a float32 scalar. Arguments are ordered student, teacher, labels."""

from kd_jax.losses._math import compute_squared_distances, unit
from kd_jax.losses.centres import compute_class_centres, local_ncm_kl
from kd_jax.losses.contrastive import estimate_log_normalizer, memory_contrast
from kd_jax.losses.feature_maps import (
    align_spatial_sizes,
    attention_transfer,
    hierarchical_error,
    hint_error,
    neuron_selectivity,
    similarity_preserving,
    variational_information,
)
from kd_jax.losses.generation import (
    activation_loss,
    adversarial_loss,
    discrete_loss,
    entropy_loss,
    one_hot_loss,
    prediction_kl,
    spread_loss,
    statistics_loss,
)
from kd_jax.losses.logits import decoupled_kl, dist_correlation, multi_level_kl, soft_target_kl, standardized_kl
from kd_jax.losses.relations import cosine_distance, probabilistic_transfer, rkd_angle, rkd_distance
from kd_jax.losses.segmentation import (
    alignment_loss,
    compute_cosine_logits,
    compute_mask_prototypes,
    imprint,
    mask_cross_entropy,
    masked_average,
    resize_feature_maps,
    soft_iou_loss,
)
from kd_jax.losses.supervised import cross_entropy
from kd_jax.losses.triplet import triplet_kl

__all__ = [
    "activation_loss",
    "adversarial_loss",
    "align_spatial_sizes",
    "alignment_loss",
    "attention_transfer",
    "compute_class_centres",
    "compute_cosine_logits",
    "compute_mask_prototypes",
    "compute_squared_distances",
    "cosine_distance",
    "cross_entropy",
    "decoupled_kl",
    "discrete_loss",
    "dist_correlation",
    "entropy_loss",
    "estimate_log_normalizer",
    "hierarchical_error",
    "hint_error",
    "imprint",
    "local_ncm_kl",
    "mask_cross_entropy",
    "masked_average",
    "memory_contrast",
    "multi_level_kl",
    "neuron_selectivity",
    "one_hot_loss",
    "prediction_kl",
    "probabilistic_transfer",
    "resize_feature_maps",
    "rkd_angle",
    "rkd_distance",
    "similarity_preserving",
    "soft_iou_loss",
    "soft_target_kl",
    "spread_loss",
    "standardized_kl",
    "statistics_loss",
    "triplet_kl",
    "unit",
    "variational_information",
]
