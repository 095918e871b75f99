"""Class-conditional Gaussians with a shared covariance (linear discriminant analysis), fitted in closed form."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kd_jax.data import group_indices_by_class

# The weight of the isotropic covariance in the estimate.
_SHRINKAGE = 0.4
# Keeps the covariance positive definite if every class has one distinct example.
_MIN_VARIANCE = 1e-8
_TEMPERATURE_GRID = 2 ** np.arange(0, 12.5, 0.5)


class ClassStatistics(NamedTuple):
    """The sufficient statistics of labelled feature vectors. Those of disjoint classes combine without the vectors.

    Attributes:
        counts: [num_classes] numbers of examples.
        means: [num_classes, D] float32 class means.
        scatter: [D, D] float32 sum of the outer products of each example's difference from its class mean.
    """

    counts: np.ndarray
    means: np.ndarray
    scatter: np.ndarray

    @classmethod
    def from_examples(cls, features: np.ndarray, labels: np.ndarray, class_count: int) -> ClassStatistics:
        """Computes the statistics of [N, D] `features`, whose [N] `labels` include each of `class_count` classes."""
        class_indices = group_indices_by_class(labels, class_count)
        means = np.stack([features[indices].mean(0) for indices in class_indices])
        residuals = features - means[labels]
        return cls(np.bincount(labels, minlength=class_count), means, residuals.T @ residuals)

    def merge_classes(self) -> ClassStatistics:
        """Returns the statistics of the same examples as a single class."""
        weights = self.counts.astype(np.float32)
        mean = np.average(self.means, 0, weights)
        offsets = self.means - mean
        return ClassStatistics(self.counts.sum(keepdims=True), mean[None], self.scatter + offsets.T * weights @ offsets)


def concatenate_statistics(statistics: Sequence[ClassStatistics]) -> ClassStatistics:
    """Returns the statistics of the concatenated classes of all entries of `statistics`."""
    class_counts, means, scatters = zip(*statistics)
    return ClassStatistics(np.concatenate(class_counts), np.concatenate(means), sum(scatters[1:], scatters[0]))


class GaussianClassifier(NamedTuple):
    """One Gaussian per class, with a shared covariance and equal class priors.

    It computes in NumPy, so an accelerator's reduced matmul precision does not affect it.

    Attributes:
        centre: [D] vector that is subtracted from the features, to limit rounding errors.
        whitening: [D, D] matrix that maps the shared covariance to the identity.
        whitened_means: [num_classes, D] centred and whitened class means.
    """

    centre: np.ndarray
    whitening: np.ndarray
    whitened_means: np.ndarray

    @classmethod
    def from_statistics(cls, statistics: ClassStatistics) -> GaussianClassifier:
        """Estimates the covariance from `statistics`, with shrinkage towards an isotropic one."""
        covariance = statistics.scatter.astype(np.float64) / statistics.counts.sum()
        identity_matrix, mean_variance = np.eye(len(covariance)), covariance.diagonal().mean()
        covariance = (1 - _SHRINKAGE) * covariance + (_SHRINKAGE * mean_variance + _MIN_VARIANCE) * identity_matrix
        whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
        centre, whitening = statistics.means.mean(0), whitening.astype(np.float32)
        return cls(centre, whitening, (statistics.means - centre) @ whitening)

    def compute_squared_distances(self, features: np.ndarray) -> np.ndarray:
        """Returns the [N, num_classes] squared Mahalanobis distances of [N, D] `features` to the class means."""
        whitened_features, means = (features - self.centre) @ self.whitening, self.whitened_means
        distances = (
            np.square(whitened_features).sum(1, keepdims=True)
            - 2 * whitened_features @ means.T
            + np.square(means).sum(1)
        )
        return np.maximum(distances, 0)

    def compute_logits(self, features: np.ndarray) -> np.ndarray:
        """Returns the [N, num_classes] log-likelihoods of [N, D] `features`, up to a constant."""
        return -self.compute_squared_distances(features) / 2


def compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    """Returns the log-probabilities of [N, num_classes] `logits`."""
    logits = logits - logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the divisor of [N, num_classes] `logits`, 1 or more, with the lowest cross-entropy for [N] `labels`."""

    def compute_cross_entropy(temperature: float) -> float:
        log_probabilities = compute_log_softmax(logits / temperature)
        return -float(log_probabilities[np.arange(len(labels)), labels].mean())

    return min(_TEMPERATURE_GRID.tolist(), key=compute_cross_entropy)
