"""The trained gate: a small gating network selects candidate domains, and only their experts run."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from kd_jax import data, losses, zoo
from kd_jax.route.domain import Domain
from kd_jax.route.pooling import compute_class_offsets
from kd_jax.route.router import REJECTED, Routes

# A domain whose gate probability is below this fraction of the top domain's gets a score of 0.
MIN_PROBABILITY_RATIO = 0.1
_KNN_RANK = 3


def _apply_gate(gate: zoo.Model, images: Array) -> tuple[Array, Array]:
    outputs = gate(images)
    return jax.nn.softmax(outputs.logits), losses.unit(outputs.embedding)


def run_gate(gate: zoo.Model, images: data.ArrayOrLazy) -> tuple[np.ndarray, np.ndarray]:
    """Returns [N, num_classes] probabilities and [N, D] L2-normalized embeddings, both computed in float32."""
    return zoo.map_model_batches(_apply_gate, zoo.set_precision(gate, "float32"), images)


class DomainScores(NamedTuple):
    """The outputs of the gate and of the candidate domains' experts.

    `agreement`, `labels` and `confidence` are 0 where a domain's experts did not run.

    Attributes:
        prior: [N, num_domains] gate probabilities, summed over each domain's classes.
        agreement: [N, num_domains] geometric means of the probabilities that the experts and the gate give to the
            experts' label, within the domain.
        labels: [N, num_domains] labels that the experts predict.
        confidence: [N, num_domains] probabilities that the experts give to those labels.
        embedding: [N, D] L2-normalized gate embeddings.
    """

    prior: np.ndarray
    agreement: np.ndarray
    labels: np.ndarray
    confidence: np.ndarray
    embedding: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class GateRouter:
    """A `Router` that scores each domain by `prior * agreement**expert_power`; see `DomainScores`.

    Attributes:
        domains: The domains, in the order of the gate's classes.
        gate: A classifier over the concatenated classes of all domains.
        expert_power: The exponent of the agreement. With 0, only the gate chooses the domain.
        reference_embeddings: [num_domains, num_references, D] L2-normalized gate embeddings of training images.
        thresholds: [num_domains]. An image is rejected if its `compute_knn_similarity` is below the threshold of its
            predicted domain. None disables rejection.
        candidate_share: A domain's experts run if its gate probability is at least this fraction of the top domain's.
    """

    domains: tuple[Domain, ...]
    gate: zoo.Model
    expert_power: float = 1.0
    reference_embeddings: np.ndarray | None = None
    thresholds: np.ndarray | None = None
    candidate_share: float = MIN_PROBABILITY_RATIO

    @property
    def geometry(self) -> data.Geometry:
        """The size and channel count of the input images."""
        return self.gate.preprocessing.geometry

    def score_domains(self, images: data.ArrayOrLazy) -> DomainScores:
        """Runs the gate on [N, H, W, C] uint8 images, and each domain's experts where that domain is a candidate."""
        probabilities, embedding = run_gate(self.gate, images)
        class_offsets = compute_class_offsets(domain.classes for domain in self.domains)
        probabilities_by_domain = np.split(probabilities, class_offsets[1:], 1)
        prior = np.stack([class_probabilities.sum(1) for class_probabilities in probabilities_by_domain], 1)
        agreement = np.zeros_like(prior)
        labels = np.zeros(prior.shape, int)
        confidence = np.zeros_like(prior)
        for domain_index, domain in enumerate(self.domains):
            if len(image_indices := np.flatnonzero(prior[:, domain_index] >= self.candidate_share * prior.max(1))):
                matrix_indices = image_indices, domain_index
                expert_probabilities = domain(data.take_rows(images, image_indices))
                labels[matrix_indices] = expert_probabilities.argmax(1)
                confidence[matrix_indices] = expert_probabilities.max(1)
                gate_confidence = (
                    probabilities_by_domain[domain_index][image_indices, labels[matrix_indices]] / prior[matrix_indices]
                )
                agreement[matrix_indices] = np.sqrt(confidence[matrix_indices] * gate_confidence) + 1e-9
        return DomainScores(prior, agreement, labels, confidence, embedding)

    def select_routes(self, domain_scores: DomainScores) -> Routes:
        """Chooses each image's domain and label from the result of `score_domains`, without rejection."""
        prior, agreement, labels, confidence, _ = domain_scores
        top_prior = prior.max(1, keepdims=True)
        # A domain whose experts did not run takes the top domain's agreement: it lowers the confidence but ranks lower.
        top_domain_agreement = np.take_along_axis(agreement, prior.argmax(1, keepdims=True), 1)
        agreement = np.where(prior >= self.candidate_share * top_prior, agreement, top_domain_agreement)
        posterior = np.where(prior >= MIN_PROBABILITY_RATIO * top_prior, prior * agreement**self.expert_power, 0)
        posterior /= posterior.sum(1, keepdims=True)
        domain_indices = posterior.argmax(1)
        matrix_indices = np.arange(len(posterior)), domain_indices
        return Routes(
            domain_indices, labels[matrix_indices], posterior[matrix_indices] * confidence[matrix_indices], posterior
        )

    def compute_class_probabilities(self, images: data.ArrayOrLazy) -> np.ndarray:
        """Returns [N, num_classes] probabilities of the concatenated classes of all domains. Every expert runs."""
        posterior = self.select_routes(self.score_domains(images)).scores
        return np.concatenate(
            [posterior[:, index, None] * domain(images) for index, domain in enumerate(self.domains)], 1
        )

    def compute_knn_similarity(self, embedding: np.ndarray, domain_indices: np.ndarray) -> np.ndarray:
        """Computes each image's cosine similarity to the third nearest reference embedding of its domain.

        The product is taken in NumPy, so an accelerator's reduced matmul precision does not affect it.

        Args:
            embedding: [N, D] L2-normalized gate embeddings.
            domain_indices: [N] indices of the predicted domains.

        Returns:
            [N] similarities, which are 0 if the router has no `reference_embeddings`.
        """
        similarity = np.zeros(len(domain_indices), np.float32)
        for domain_index, domain_embeddings in enumerate(
            () if self.reference_embeddings is None else self.reference_embeddings
        ):
            cosines = embedding[domain_indices == domain_index] @ domain_embeddings.T
            similarity[domain_indices == domain_index] = np.partition(cosines, -_KNN_RANK)[:, -_KNN_RANK]
        return similarity

    def __call__(self, images: data.ArrayOrLazy) -> Routes:
        """Routes [N, H, W, C] uint8 images."""
        domain_scores = self.score_domains(images)
        routes = self.select_routes(domain_scores)
        if self.thresholds is None:
            return routes
        similarity = self.compute_knn_similarity(domain_scores.embedding, routes.domains)
        is_out_of_distribution = similarity < self.thresholds[routes.domains]
        return routes._replace(domains=np.where(is_out_of_distribution, REJECTED, routes.domains))
