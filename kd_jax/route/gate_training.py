"""The tuning of a `GateRouter` on validation images."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from kd_jax import data, zoo
from kd_jax.route.domain import Domain
from kd_jax.route.gate import MIN_PROBABILITY_RATIO, DomainScores, GateRouter, run_gate
from kd_jax.route.router import validate_false_rejection

_EXPERT_POWER_GRID = (0.0, 0.25, 0.5, 1.0, 1.5, 2.0)
# In increasing order of the number of experts that run.
_CANDIDATE_RATIO_GRID = (1.0, 0.5, 0.25, MIN_PROBABILITY_RATIO)
# The maximum decrease in validation accuracy that is accepted for a `candidate_share` that runs fewer experts.
_ACCURACY_TOLERANCE = 0.002
_REFERENCE_IMAGE_COUNT = 512


def fit_gate(
    domains: Sequence[Domain],
    gate: zoo.Model,
    train: Sequence[data.Dataset],
    val: Sequence[data.Dataset],
    false_rejection: float = 0.0,
) -> GateRouter:
    """Tunes a `GateRouter`'s `expert_power`, `candidate_share` and rejection thresholds on `val`.

    Args:
        domains: The domains, in the order of the gate's classes.
        gate: A trained classifier over the concatenated classes of all domains; see `pool_domains`.
        train: One dataset per domain, from which the reference embeddings are sampled.
        val: One validation dataset per domain.
        false_rejection: The fraction of validation images to reject, in [0, 1). 0 disables rejection.

    Returns:
        The router.
    """
    validate_false_rejection(false_rejection)
    router = GateRouter(tuple(domains), gate)
    validation_scores = [router.score_domains(dataset.images) for dataset in val]

    def compute_accuracy(candidate: GateRouter) -> float:
        """Returns the fraction of images with the correct domain and label, averaged over domains."""
        accuracies = [
            np.mean((routes.domains == domain_index) & (routes.labels == val[domain_index].labels))
            for domain_index, routes in enumerate(map(candidate.select_routes, validation_scores))
        ]
        return float(np.mean(accuracies))

    router = max(
        (dataclasses.replace(router, expert_power=power) for power in _EXPERT_POWER_GRID), key=compute_accuracy
    )
    min_accuracy = compute_accuracy(router) - _ACCURACY_TOLERANCE
    candidates = (dataclasses.replace(router, candidate_share=ratio) for ratio in _CANDIDATE_RATIO_GRID)
    router = next(candidate for candidate in candidates if compute_accuracy(candidate) >= min_accuracy)
    return _calibrate_rejection(router, train, validation_scores, false_rejection) if false_rejection else router


def _calibrate_rejection(
    router: GateRouter, train: Sequence[data.Dataset], validation_scores: Sequence[DomainScores], false_rejection: float
) -> GateRouter:
    """Sets each domain's threshold to the `false_rejection` quantile of the validation images routed to it.

    A domain to which no validation image is routed takes the quantile of all validation images.
    """
    reference_embeddings = np.stack([_build_reference_embeddings(router.gate, dataset) for dataset in train])
    router = dataclasses.replace(router, reference_embeddings=reference_embeddings)
    domain_indices = np.concatenate([router.select_routes(scores).domains for scores in validation_scores])
    embedding = np.concatenate([scores.embedding for scores in validation_scores])
    similarity = router.compute_knn_similarity(embedding, domain_indices)
    thresholds = [
        np.quantile(
            similarity[domain_indices == domain_index] if domain_index in domain_indices else similarity,
            false_rejection,
        )
        for domain_index in range(len(router.domains))
    ]
    return dataclasses.replace(router, thresholds=np.array(thresholds, np.float32))


def _build_reference_embeddings(gate: zoo.Model, train_dataset: data.Dataset) -> np.ndarray:
    """Returns [_REFERENCE_IMAGE_COUNT, D] embeddings of sampled images, padded with zero rows, whose cosines are 0."""
    indices = np.random.default_rng(0).permutation(len(train_dataset))[:_REFERENCE_IMAGE_COUNT]
    _, embedding = run_gate(gate, train_dataset.images[indices])
    return np.pad(embedding, ((0, _REFERENCE_IMAGE_COUNT - len(indices)), (0, 0)))
