"""The mean, whitening matrix and class means of a teacher's embeddings."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kd_jax import losses
from kd_jax.data import ArrayOrLazy

_CHUNK_SIZE = 4096
_MIN_SHRINKAGE = 0.3

_compute_class_centres = jax.jit(losses.compute_class_centres, static_argnums=2)


class EmbeddingStatistics(NamedTuple):
    """Statistics of the teacher's embeddings of the labelled training images, in float32.

    Attributes:
        mean: [E].
        whitening: [E, E]. It gives the centred embeddings a mean squared L2 norm of 1.
        centres: [num_classes, E] class means.
    """

    mean: np.ndarray
    whitening: np.ndarray
    centres: np.ndarray

    def whiten(self, embedding: Array | np.ndarray) -> Array:
        """Centres and whitens [N, E] embeddings."""
        return jnp.matmul(embedding - self.mean, self.whitening, precision="highest")


def _split_into_chunks(example_count: int) -> list[slice]:
    return [slice(start, start + _CHUNK_SIZE) for start in range(0, example_count, _CHUNK_SIZE)]


def _accumulate_class_centres(embedding: ArrayOrLazy, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Returns `losses.compute_class_centres` of all examples in float64, as a weighted mean over chunks."""
    class_sums, class_sizes = np.zeros((num_classes, embedding.shape[1])), np.zeros((num_classes, 1))
    for chunk in _split_into_chunks(len(labels)):
        chunk_class_sizes = (
            labels[chunk].sum(0) if labels.ndim == 2 else np.bincount(labels[chunk], minlength=num_classes)
        )
        chunk_centres = np.asarray(_compute_class_centres(embedding[chunk], labels[chunk], num_classes), np.float64)
        class_sums += chunk_class_sizes[:, None] * chunk_centres
        class_sizes += chunk_class_sizes[:, None]
    return class_sums / np.maximum(class_sizes, 1)


def compute_embedding_statistics(embedding: ArrayOrLazy, labels: np.ndarray, num_classes: int) -> EmbeddingStatistics:
    """Computes the statistics in chunks, so `embedding` may be larger than memory.

    As in linear discriminant analysis, the whitening uses the within-class covariance. It attenuates the directions
    in which examples of one class differ, which the student's task does not need. Multi-label data uses the total
    covariance.

    Args:
        embedding: [N, E].
        labels: [N] class indices, or [N, num_classes] multi-hot labels.
        num_classes: The number of classes.
    """
    example_count, embedding_dim = embedding.shape
    centres = _accumulate_class_centres(embedding, labels, num_classes)
    embedding_sum, outer_products, within_class_products = (
        np.zeros(embedding_dim),
        np.zeros((embedding_dim, embedding_dim)),
        np.zeros((embedding_dim, embedding_dim)),
    )
    for chunk in _split_into_chunks(example_count):
        chunk_embeddings = embedding[chunk].astype(np.float64)
        embedding_sum += chunk_embeddings.sum(0)
        outer_products += chunk_embeddings.T @ chunk_embeddings
        if labels.ndim == 1:
            residuals = chunk_embeddings - centres[labels[chunk]]
            within_class_products += residuals.T @ residuals
    mean = embedding_sum / example_count
    covariance = outer_products / example_count - np.outer(mean, mean)
    eigenvalues, eigenvectors = np.linalg.eigh(
        within_class_products / example_count if labels.ndim == 1 else covariance
    )
    # A covariance estimated from few examples is unreliable, so it is shrunk towards a multiple of the identity.
    shrinkage = max(_MIN_SHRINKAGE, embedding_dim / example_count)
    ridge = shrinkage * eigenvalues.mean() + 1e-6 * np.trace(covariance) / embedding_dim + 1e-12
    whitening = eigenvectors / np.sqrt(eigenvalues.clip(0) + ridge) @ eigenvectors.T
    whitening /= max(np.sum(covariance @ whitening * whitening), 1e-12) ** 0.5
    return EmbeddingStatistics(*(array.astype(np.float32) for array in (mean, whitening, centres)))


@jax.jit
def _score_chunk(embedding: Array, statistics: EmbeddingStatistics) -> Array:
    normalized_centres = losses.unit(statistics.whiten(statistics.centres))
    return jnp.matmul(statistics.whiten(embedding), normalized_centres.T, precision="highest")


def compute_centre_scores(embedding: ArrayOrLazy, statistics: EmbeddingStatistics) -> np.ndarray:
    """Returns the [N, num_classes] dot products of whitened [N, E] embeddings with the normalized whitened centres."""
    return np.concatenate([_score_chunk(embedding[chunk], statistics) for chunk in _split_into_chunks(len(embedding))])
