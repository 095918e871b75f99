"""The feature gate's detection of out-of-distribution images, by two Mahalanobis distances.

The relative distance of the embedding detects unknown classes. The distance of the low-level features
detects images of another modality, such as digits among photographs, for which the first has a low recall.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kd_jax.route.feature_domain import FeatureDomain
from kd_jax.route.features import Features
from kd_jax.route.gaussians import GaussianClassifier, concatenate_statistics

# The fraction of `false_rejection` that is allotted to the low-level distance.
_LOW_LEVEL_FRACTION = 0.25
# A domain to which fewer validation images are routed is standardized with those of all domains.
_MIN_IMAGES_PER_DOMAIN = 8
_MIN_SCALE = 1e-6


class OutlierDetector(NamedTuple):
    """The Gaussians from which an image's distances are measured.

    Attributes:
        class_gaussians: One Gaussian of embeddings per class of any domain.
        background_gaussian: One Gaussian of all training embeddings.
        low_level_gaussians: One Gaussian of low-level features per domain.
    """

    class_gaussians: GaussianClassifier
    background_gaussian: GaussianClassifier
    low_level_gaussians: GaussianClassifier

    @classmethod
    def from_domains(cls, domains: Sequence[FeatureDomain], class_gaussians: GaussianClassifier) -> OutlierDetector:
        """Creates the detector of `domains`, whose concatenated classes `class_gaussians` models."""
        background_statistics = concatenate_statistics(
            [domain.embedding_statistics for domain in domains]
        ).merge_classes()
        return cls(
            class_gaussians,
            GaussianClassifier.from_statistics(background_statistics),
            GaussianClassifier.from_statistics(
                concatenate_statistics([domain.low_level_statistics for domain in domains])
            ),
        )

    def compute_distances(self, features: Features, domain_indices: np.ndarray) -> np.ndarray:
        """Measures the two squared distances of N images.

        Args:
            features: The images' features.
            domain_indices: [N] indices of the predicted domains.

        Returns:
            [N, 2] distances: to the nearest class minus that to the background, and to the predicted domain's
            low-level features.
        """
        class_distances = self.class_gaussians.compute_squared_distances(features.embedding).min(1)
        background_distances = self.background_gaussian.compute_squared_distances(features.embedding)[:, 0]
        domain_distances = self.low_level_gaussians.compute_squared_distances(features.low_level)
        low_level_distances = domain_distances[np.arange(len(domain_indices)), domain_indices]
        return np.stack([class_distances - background_distances, low_level_distances], 1)


def fit_rejection_thresholds(
    distances: np.ndarray, domain_indices: np.ndarray, domain_count: int, false_rejection: float
) -> np.ndarray:
    """Chooses the distances above which an image is rejected.

    Distances are standardized per domain, so that one quantile of all validation images sets every threshold.

    Args:
        distances: [N, 2] results of `OutlierDetector.compute_distances` for validation images.
        domain_indices: [N] indices of their predicted domains.
        domain_count: The number of domains.
        false_rejection: The expected fraction of in-distribution images to reject.

    Returns:
        [domain_count, 2] float32 thresholds.
    """
    z_scores, means, scales = np.zeros_like(distances), np.zeros((domain_count, 2)), np.zeros((domain_count, 2))
    for domain_index in range(domain_count):
        is_routed = domain_indices == domain_index
        is_reference = is_routed if is_routed.sum() >= _MIN_IMAGES_PER_DOMAIN else np.ones_like(is_routed)
        reference_distances = distances[is_reference]
        means[domain_index], scales[domain_index] = reference_distances.mean(0), reference_distances.std(0) + _MIN_SCALE
        z_scores[is_routed] = _compute_leave_one_out_scores(reference_distances)[is_routed[is_reference]]
    low_level_threshold = _compute_upper_quantile(z_scores[:, 1], _LOW_LEVEL_FRACTION * false_rejection)
    # Images that the low-level distance rejects count towards `false_rejection`.
    embedding_scores = np.where(z_scores[:, 1] >= low_level_threshold, z_scores[:, 0].max(), z_scores[:, 0])
    score_thresholds = np.array([_compute_upper_quantile(embedding_scores, false_rejection), low_level_threshold])
    return (means + score_thresholds * scales).astype(np.float32)


def _compute_leave_one_out_scores(distances: np.ndarray) -> np.ndarray:
    """Returns the z-score of each row of [N, 2] `distances` relative to the other rows, as a new image would have."""
    reference_count = max(len(distances) - 1, 1)
    residuals = distances - distances.mean(0)
    held_out_residuals = residuals * len(distances) / reference_count
    variances = (np.square(residuals).sum(0) - residuals * held_out_residuals).clip(0) / reference_count
    return held_out_residuals / (np.sqrt(variances) + _MIN_SCALE)


def _compute_upper_quantile(scores: np.ndarray, fraction: float) -> float:
    """Returns the threshold that a new score exceeds with probability `fraction`, at most the maximum of `scores`."""
    return float(np.quantile(scores, 1 - fraction, method="weibull"))
