"""The accuracy and rejection metrics that the `router` recipe reports."""

from collections.abc import Mapping

import numpy as np

from kd_jax import data, metrics, route, zoo
from kd_jax.data.lazy_decoding import create_lazy_dataset
from kd_jax.recipes.steps.router_data import DomainData
from kd_jax.recipes.steps.scoring import Scores, describe_duplicates
from kd_jax.route.pooling import compute_pooled_labels
from kd_jax.training import Stages

_HEADLINES = {
    "right domain (CD)": "cd",
    "if the domain were known": "oracle_cdcl",
    "right domain and label (CDCL)": "cdcl",
}


def read_test_splits(router: route.Router, domains: Mapping[str, DomainData]) -> dict[str, data.Dataset]:
    """Returns domain name -> test split at `router.geometry`."""
    if isinstance(router, route.FeatureRouter):
        return {
            domain_name: domain.read_lazily(domain.split_indices.test, router.geometry)
            for domain_name, domain in domains.items()
        }
    return {domain_name: domain.splits.test for domain_name, domain in domains.items()}


def predict_test_splits(
    router: route.Router, test_splits: Mapping[str, data.Dataset], stages: Stages
) -> tuple[dict[str, route.DomainPredictions], dict[str, float]]:
    """Runs a router on every domain's test split.

    Args:
        router: The router.
        test_splits: The result of `read_test_splits`.
        stages: The cache of a backbone's features.

    Returns:
        Domain name -> predictions; and, if the router has a gate, the metrics of the gate as a single classifier.
    """
    test_features, gate_logits = {}, {}
    if isinstance(router, route.FeatureRouter):
        cache = route.FeatureCache(router.backbone, stages)
        for domain_name, test in test_splits.items():
            test_features[domain_name] = cache.extract_features(test.images, f"{domain_name}, test features")
            gate_logits[domain_name] = router.gate_classifier.compute_logits(test_features[domain_name].embedding)
    elif isinstance(router, route.GateRouter):
        gate_logits = {
            domain_name: zoo.logits_of(router.gate, test.images) for domain_name, test in test_splits.items()
        }
    gate_metrics = _evaluate_gate(gate_logits, test_splits) if gate_logits else {}
    return route.predict_domains(router, test_splits, test_features), gate_metrics


def predict_with_student(student: zoo.Model, domains: Mapping[str, DomainData]) -> dict[str, route.DomainPredictions]:
    """Returns domain name -> the predictions of a classifier of all domains for that domain's test split."""
    geometry = student.preprocessing.geometry
    test_splits = {
        domain_name: domain.read_lazily(domain.split_indices.test, geometry) for domain_name, domain in domains.items()
    }
    logits = {domain_name: zoo.logits_of(student, test.images) for domain_name, test in test_splits.items()}
    return route.convert_logits_to_predictions(logits, test_splits)


def _evaluate_gate(logits: Mapping[str, np.ndarray], test_splits: Mapping[str, data.Dataset]) -> dict[str, float]:
    correctness_masks = [
        domain_predictions.is_correct
        for domain_predictions in route.convert_logits_to_predictions(logits, test_splits).values()
    ]
    image_counts = list(map(len, correctness_masks))
    return {
        **metrics.summarize_proportion("gate_alone_cdcl", np.concatenate(correctness_masks).mean(), sum(image_counts)),
        **metrics.summarize_macro_average(
            "balanced_gate_alone_cdcl", [mask.mean() for mask in correctness_masks], image_counts
        ),
    }


def score_predictions(
    predictions: Mapping[str, route.DomainPredictions],
    test_splits: Mapping[str, data.Dataset],
    duplicate_masks: Mapping[str, np.ndarray],
) -> Scores:
    """Returns the routing metrics with sample sizes and 95% intervals.

    Args:
        predictions: Domain name -> the predictions for its test split.
        test_splits: Domain name -> test split, in the same order.
        duplicate_masks: Domain name -> booleans that mark duplicates of training images. If only some images are,
            the predictions are also scored without them, with the metric prefix "deduplicated_".
    """
    routing_metrics, headlines = route.summarize_with_deduplication(predictions, duplicate_masks), {}
    is_duplicate = np.concatenate(list(duplicate_masks.values()))
    if metrics.should_deduplicate(is_duplicate):
        headlines["CDCL, without duplicates"] = metrics.DEDUPLICATED_PREFIX + "cdcl"
    labels = np.concatenate(compute_pooled_labels(list(test_splits.values())))
    if data.is_imbalanced(labels, sum(len(test.classes) for test in test_splits.values())):
        is_correct = np.concatenate([domain_predictions.is_correct for domain_predictions in predictions.values()])
        class_sizes = np.bincount(labels)
        recalls = np.bincount(labels, is_correct) / class_sizes.clip(1)
        routing_metrics |= metrics.summarize_macro_average("class_balanced_cdcl", recalls, class_sizes)
        headlines["CDCL, balanced over classes"] = "class_balanced_cdcl"
    return Scores(routing_metrics, headlines | _HEADLINES, describe_duplicates(is_duplicate))


def evaluate_rejection(
    router: route.Router, unseen_domains: Mapping[str, data.SplitIndices], stages: Stages
) -> dict[str, float]:
    """Measures how often a router rejects out-of-distribution images, which are decoded as `predict` decodes them.

    Args:
        router: The router.
        unseen_domains: Name -> splits, of which the test split is routed.
        stages: The cache of a backbone's features.

    Returns:
        rejected_NAME, with its interval, for each unseen domain.
    """
    rejection_metrics: dict[str, float] = {}
    for domain_name, split_indices in unseen_domains.items():
        test = create_lazy_dataset(split_indices.source, split_indices.classes, split_indices.test, router.geometry)
        if isinstance(router, route.FeatureRouter):
            features = route.FeatureCache(router.backbone, stages).extract_features(
                test.images, f"{domain_name}, unseen features"
            )
            routes = router.route_features(features, test.images)
        else:
            routes = router(test.images)
        rejected_fraction = float(np.mean(routes.domains == route.REJECTED))
        rejection_metrics |= metrics.summarize_proportion(f"rejected_{domain_name}", rejected_fraction, len(test))
    return rejection_metrics
