"""The feature gate: a router that classifies the features of a frozen backbone with closed-form statistics."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from kd_jax import data, zoo
from kd_jax.route.feature_domain import FeatureDomain
from kd_jax.route.features import Features, concatenate_features, extract_features
from kd_jax.route.gaussians import GaussianClassifier, compute_log_softmax, concatenate_statistics, fit_temperature
from kd_jax.route.pooling import compute_class_offsets, compute_pooled_labels
from kd_jax.route.rejection import OutlierDetector, fit_rejection_thresholds
from kd_jax.route.router import REJECTED, Routes, validate_false_rejection


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureRouter:
    """A `Router` that predicts the domain whose classes have the highest total probability under `gate_classifier`.

    Attributes:
        domains: The domains.
        backbone: The frozen network, whose input geometry is the router's.
        temperature: The divisor of the logits of `gate_classifier`.
        thresholds: [num_domains, 2]. An image is rejected if either distance of `outlier_detector` exceeds the
            threshold of its predicted domain. None disables rejection.
    """

    domains: tuple[FeatureDomain, ...]
    backbone: zoo.Model
    temperature: float = 1.0
    thresholds: np.ndarray | None = None

    @property
    def geometry(self) -> data.Geometry:
        """The size and channel count of the input images."""
        return self.backbone.preprocessing.geometry

    @functools.cached_property
    def gate_classifier(self) -> GaussianClassifier:
        """The linear classifier over the concatenated classes of all domains."""
        statistics = concatenate_statistics([domain.embedding_statistics for domain in self.domains])
        return GaussianClassifier.from_statistics(statistics)

    @functools.cached_property
    def outlier_detector(self) -> OutlierDetector:
        """The Gaussians that measure the distances for rejection."""
        return OutlierDetector.from_domains(self.domains, self.gate_classifier)

    def compute_domain_probabilities(self, embedding: np.ndarray) -> np.ndarray:
        """Returns the [N, num_domains] probabilities of [N, D] embeddings."""
        log_probabilities = compute_log_softmax(self.gate_classifier.compute_logits(embedding) / self.temperature)
        class_offsets = compute_class_offsets(domain.classes for domain in self.domains)
        return np.add.reduceat(np.exp(log_probabilities), class_offsets, 1).clip(0, 1)

    def compute_class_probabilities(self, embedding: np.ndarray, images: data.ArrayOrLazy) -> np.ndarray:
        """Returns the probabilities of the concatenated classes of all domains, and ignores rejection.

        Args:
            embedding: [N, D] embeddings of `images`.
            images: [N, H, W, C] uint8 images, on all of which every domain's experts run.

        Returns:
            [N, num_classes] products of the domain's probability and the label's probability within the domain.
        """
        domain_probabilities = self.compute_domain_probabilities(embedding)
        return np.concatenate(
            [
                domain_probabilities[:, index, None] * domain.compute_probabilities(embedding, images)
                for index, domain in enumerate(self.domains)
            ],
            1,
        )

    def route_features(self, features: Features, images: data.ArrayOrLazy) -> Routes:
        """Routes images with precomputed features.

        Args:
            features: The result of `extract_features` for `backbone` and `images`.
            images: [N, H, W, C] uint8 images. Only those that are routed to a domain with experts are read.
        """
        domain_probabilities = self.compute_domain_probabilities(features.embedding)
        domain_indices, confidence = domain_probabilities.argmax(1), domain_probabilities.max(1)
        labels = np.zeros(len(images), int)
        for domain_index in np.unique(domain_indices):
            image_indices = np.flatnonzero(domain_indices == domain_index)
            probabilities = self.domains[domain_index].compute_probabilities(
                features.embedding[image_indices], _select_rows_lazily(images, image_indices)
            )
            labels[image_indices] = probabilities.argmax(1)
            confidence[image_indices] *= probabilities.max(1)
        if self.thresholds is not None:
            distances = self.outlier_detector.compute_distances(features, domain_indices)
            domain_indices = np.where((distances > self.thresholds[domain_indices]).any(1), REJECTED, domain_indices)
        return Routes(domain_indices, labels, confidence, domain_probabilities)

    def __call__(self, images: data.ArrayOrLazy) -> Routes:
        """Routes [N, H, W, C] uint8 images."""
        return self.route_features(extract_features(self.backbone, images), images)


def _select_rows_lazily(images: data.ArrayOrLazy, indices: np.ndarray) -> data.ArrayOrLazy:
    """Returns the rows of `images` at `indices`. Unlike `data.take_rows`, it never reads a lazy array."""
    if isinstance(images, np.ndarray):
        return images[indices]
    return dataclasses.replace(images, indices=images.indices[indices])


def fit_feature_gate(
    domains: Sequence[FeatureDomain],
    backbone: zoo.Model,
    val: Sequence[data.Dataset],
    val_features: Sequence[Features],
    false_rejection: float = 0.0,
) -> FeatureRouter:
    """Fits a `FeatureRouter`'s temperature and rejection thresholds. It reads no image.

    Args:
        domains: The domains, whose statistics are of the features of `backbone`.
        backbone: The frozen network.
        val: One validation dataset per domain.
        val_features: The result of `extract_features` for each validation dataset.
        false_rejection: The expected fraction of in-distribution images to reject, in [0, 1). 0 disables rejection.

    Returns:
        The router.
    """
    validate_false_rejection(false_rejection)
    router = FeatureRouter(tuple(domains), backbone)
    features = concatenate_features(val_features)
    logits = router.gate_classifier.compute_logits(features.embedding)
    router = dataclasses.replace(
        router, temperature=fit_temperature(logits, np.concatenate(compute_pooled_labels(val)))
    )
    if not false_rejection:
        return router
    domain_indices = router.compute_domain_probabilities(features.embedding).argmax(1)
    distances = router.outlier_detector.compute_distances(features, domain_indices)
    thresholds = fit_rejection_thresholds(distances, domain_indices, len(domains), false_rejection)
    return dataclasses.replace(router, thresholds=thresholds)
