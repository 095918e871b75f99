"""Evaluation of a router on labelled images."""

from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np

from kd_jax import metrics
from kd_jax.data import Dataset
from kd_jax.errors import UserError, format_name_list
from kd_jax.route.domain import Domain
from kd_jax.route.feature_router import FeatureRouter
from kd_jax.route.features import Features, extract_features
from kd_jax.route.gaussians import compute_log_softmax
from kd_jax.route.pooling import compute_class_offsets
from kd_jax.route.router import REJECTED, Router, Routes


class DomainPredictions(NamedTuple):
    """A router's predictions for N labelled images of one domain.

    Attributes:
        domain_index: The index of the true domain.
        true_labels: [N] class indices within the true domain.
        routes: The predicted domains and labels.
        oracle_labels: [N] labels that the router predicts if it is given the true domain.
    """

    domain_index: int
    true_labels: np.ndarray
    routes: Routes
    oracle_labels: np.ndarray

    @property
    def is_correct(self) -> np.ndarray:
        """[N] booleans: whether both the domain and the label are correct."""
        return (self.routes.domains == self.domain_index) & (self.routes.labels == self.true_labels)

    def select_images(self, mask: np.ndarray) -> DomainPredictions:
        """Returns the predictions for the images that the [N] booleans `mask` mark."""
        routes = Routes(*(array[mask] for array in self.routes))
        return DomainPredictions(self.domain_index, self.true_labels[mask], routes, self.oracle_labels[mask])

    def compute_metrics(self) -> dict[str, float]:
        """Returns the result of `metrics.routing_metrics`, with "oracle_cdcl" and the fraction "rejected"."""
        domains, labels = self.routes.domains, self.routes.labels
        return {
            **metrics.routing_metrics(domains, labels, np.array(self.domain_index), self.true_labels),
            "oracle_cdcl": float(np.mean(self.oracle_labels == self.true_labels)),
            "rejected": float(np.mean(domains == REJECTED)),
        }


class Assessment(NamedTuple):
    """The result of `assess`.

    Attributes:
        overall: The metrics over all test images. Those prefixed `balanced_` are unweighted means over domains.
        by_domain: Domain name -> the metrics of that domain's test images.
        routes: Domain name -> the router's predictions for that domain's test images.
    """

    overall: dict[str, float]
    by_domain: dict[str, dict[str, float]]
    routes: dict[str, Routes]

    @classmethod
    def from_predictions(cls, predictions: Mapping[str, DomainPredictions]) -> Assessment:
        """Computes the metrics of `predictions`, which maps the names of one or more domains to their predictions."""
        metrics_by_domain = {
            domain_name: domain_predictions.compute_metrics() for domain_name, domain_predictions in predictions.items()
        }
        metric_names = next(iter(metrics_by_domain.values()))
        fractions_by_metric = {
            metric_name: [domain_metrics[metric_name] for domain_metrics in metrics_by_domain.values()]
            for metric_name in metric_names
        }
        image_counts = [len(domain_predictions.true_labels) for domain_predictions in predictions.values()]
        overall_metrics = {
            metric_name: float(np.average(fractions, weights=image_counts))
            for metric_name, fractions in fractions_by_metric.items()
        }
        overall_metrics |= {
            f"balanced_{metric_name}": float(np.mean(fractions_by_metric[metric_name]))
            for metric_name in ("cd", "cdcl", "oracle_cdcl")
        }
        return cls(
            overall_metrics,
            metrics_by_domain,
            {domain_name: domain_predictions.routes for domain_name, domain_predictions in predictions.items()},
        )

    def summarize_with_intervals(self, prefix: str = "") -> dict[str, float]:
        """Returns `overall` with sample sizes and 95% intervals, and with `prefix` prepended to every key."""
        image_counts = [len(self.routes[domain_name].domains) for domain_name in self.by_domain]
        summary: dict[str, float] = {}
        for metric_name, fraction in self.overall.items():
            if metric_name.startswith("balanced_"):
                domain_fractions = [
                    domain_metrics[metric_name.removeprefix("balanced_")] for domain_metrics in self.by_domain.values()
                ]
                summary |= metrics.summarize_macro_average(prefix + metric_name, domain_fractions, image_counts)
            else:
                summary |= metrics.summarize_proportion(prefix + metric_name, fraction, sum(image_counts))
        return summary


def _predict_domain(
    router: Router, domain_index: int, test_dataset: Dataset, features: Features | None
) -> DomainPredictions:
    if isinstance(router, FeatureRouter):
        features = features or extract_features(router.backbone, test_dataset.images)
        routes = router.route_features(features, test_dataset.images)
        probabilities = router.domains[domain_index].compute_probabilities(features.embedding, test_dataset.images)
    else:
        routes, probabilities = (
            router(test_dataset.images),
            cast(Domain, router.domains[domain_index])(test_dataset.images),
        )
    return DomainPredictions(domain_index, test_dataset.labels, routes, probabilities.argmax(1))


def predict_domains(
    router: Router, test_datasets: Mapping[str, Dataset], test_features: Mapping[str, Features] | None = None
) -> dict[str, DomainPredictions]:
    """Runs a router on labelled images.

    Args:
        router: The router.
        test_datasets: Domain name -> dataset at `router.geometry`, for any non-empty subset of the domains.
        test_features: For a `FeatureRouter`, domain name -> the features of `test_datasets`. Computed by default.

    Returns:
        Domain name -> predictions, in the order of `router.domains`.
    """
    predictions = {
        domain.name: _predict_domain(router, domain_index, test_dataset, (test_features or {}).get(domain.name))
        for domain_index, domain in enumerate(router.domains)
        if (test_dataset := test_datasets.get(domain.name))
    }
    if not predictions:
        domain_names = format_name_list(domain.name for domain in router.domains)
        raise UserError(
            f"test_datasets must have images of one of the domains {domain_names}, got the keys {list(test_datasets)}."
        )
    return predictions


def convert_logits_to_predictions(
    logits: Mapping[str, np.ndarray], test_datasets: Mapping[str, Dataset]
) -> dict[str, DomainPredictions]:
    """Treats a classifier over the concatenated classes of all domains as a router.

    Args:
        logits: Domain name -> the classifier's [N, num_classes] logits for that domain's test images.
        test_datasets: Domain name -> test dataset, for every domain in the order of the classifier's classes.

    Returns:
        Domain name -> predictions. A domain's score is the highest probability among its classes.
    """
    class_offsets, predictions = (
        compute_class_offsets(test_dataset.classes for test_dataset in test_datasets.values()),
        {},
    )
    for domain_index, (domain_name, test_dataset) in enumerate(test_datasets.items()):
        probabilities = np.exp(compute_log_softmax(logits[domain_name]))
        domain_scores = np.maximum.reduceat(probabilities, class_offsets, 1)
        domain_indices = domain_scores.argmax(1)
        labels = probabilities.argmax(1) - class_offsets[domain_indices]
        routes = Routes(domain_indices, labels, domain_scores.max(1), domain_scores)
        oracle_labels = np.split(logits[domain_name], class_offsets[1:], 1)[domain_index].argmax(1)
        predictions[domain_name] = DomainPredictions(domain_index, test_dataset.labels, routes, oracle_labels)
    return predictions


def assess(router: Router, tests: Mapping[str, Dataset]) -> Assessment:
    """Evaluates a router.

    Args:
        router: The router.
        tests: Domain name -> test dataset at `router.geometry`, for any non-empty subset of the domains.

    Returns:
        The metrics of `metrics.routing_metrics`, the fraction of images that are `rejected`, and `oracle_cdcl`: the
        accuracy when every image is routed to its true domain.
    """
    return Assessment.from_predictions(predict_domains(router, tests))


def summarize_with_deduplication(
    predictions: Mapping[str, DomainPredictions], duplicate_masks: Mapping[str, np.ndarray], prefix: str = ""
) -> dict[str, float]:
    """Computes the metrics with their intervals on all images, and on those that are not duplicates.

    Args:
        predictions: The result of `predict_domains`.
        duplicate_masks: Domain name -> [N] booleans that mark duplicates of training images.
        prefix: Prepended to every key.

    Returns:
        PREFIXNAME for all images, preceded by PREFIXdeduplicated_NAME if some, but not all, images are duplicates.
    """
    summary = {}
    if metrics.should_deduplicate(np.concatenate(list(duplicate_masks.values()))):
        deduplicated_predictions = {
            domain_name: predictions[domain_name].select_images(~is_duplicate)
            for domain_name, is_duplicate in duplicate_masks.items()
            if not is_duplicate.all()
        }
        summary = Assessment.from_predictions(deduplicated_predictions).summarize_with_intervals(
            prefix + metrics.DEDUPLICATED_PREFIX
        )
    return summary | Assessment.from_predictions(predictions).summarize_with_intervals(prefix)
