"""Tests of the feature gate's NumPy code, on synthetic features."""

import dataclasses

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.covariance import ShrunkCovariance

from kd_jax import data, route
from kd_jax.errors import UserError
from kd_jax.report.router_figures import create_router_figures
from kd_jax.route import screening
from kd_jax.route.gaussians import ClassStatistics, GaussianClassifier, concatenate_statistics, fit_temperature

FEATURE_COUNT = 12
CLASS_MEANS = 5 * np.eye(FEATURE_COUNT)
# Domain name -> rows of CLASS_MEANS. Both domains name their classes "0", "1" and so on.
DOMAIN_CLASSES = {"first": (0, 1, 2), "second": (3, 4)}


def sample_domain(mean_indices, examples_per_class, seed, low_level_offset=0.0):
    """Returns a dataset of blank images, and Gaussian features around the rows `mean_indices` of CLASS_MEANS."""
    rng, labels = np.random.default_rng([seed, *mean_indices]), np.arange(len(mean_indices)).repeat(examples_per_class)
    embedding = CLASS_MEANS[list(mean_indices)][labels] + rng.normal(size=(len(labels), FEATURE_COUNT))
    low_level = low_level_offset + rng.normal(size=(len(labels), 4))
    dataset = data.Dataset(np.zeros((len(labels), 1, 1, 1), np.uint8), labels, tuple(range(len(mean_indices))))
    return dataset, route.Features(embedding.astype(np.float32), low_level.astype(np.float32))


def fit_router(false_rejection=0.0, val_per_class=200, val_seed=1):
    val_samples = [sample_domain(indices, val_per_class, val_seed) for indices in DOMAIN_CLASSES.values()]
    domains = [
        route.FeatureDomain.from_features(domain_name, *sample_domain(indices, 100, seed=0), *val_sample)
        for (domain_name, indices), val_sample in zip(DOMAIN_CLASSES.items(), val_samples)
    ]
    return route.fit_feature_gate(domains, None, *zip(*val_samples), false_rejection)


def route_sample(router, mean_indices, **options):
    dataset, features = sample_domain(mean_indices, 400, seed=1000, **options)
    return router.route_features(features, dataset.images), dataset.labels


def compute_rejected_fraction(router, mean_indices, **options):
    return np.mean(route_sample(router, mean_indices, **options)[0].domains == route.REJECTED)


@pytest.fixture(scope="module")
def labelled_features():
    dataset, features = sample_domain((0, 1, 2, 3), 20, seed=0)
    return features.embedding[5:], dataset.labels[5:]


def test_squared_distances_match_scipy_mahalanobis_distances(labelled_features):
    features, labels = labelled_features
    class_means = np.stack([features[labels == label].mean(0) for label in range(4)])
    precision = ShrunkCovariance(shrinkage=0.4, assume_centered=True).fit(features - class_means[labels]).precision_
    classifier = GaussianClassifier.from_statistics(ClassStatistics.from_examples(features, labels, 4))
    expected = cdist(features, class_means, "mahalanobis", VI=precision) ** 2
    np.testing.assert_allclose(classifier.compute_squared_distances(features), expected, rtol=1e-3)


def test_concatenated_statistics_equal_statistics_of_all_examples(labelled_features):
    features, labels = labelled_features
    is_first_subset = labels < 2
    first_statistics = ClassStatistics.from_examples(features[is_first_subset], labels[is_first_subset], 2)
    second_statistics = ClassStatistics.from_examples(features[~is_first_subset], labels[~is_first_subset] - 2, 2)
    expected = ClassStatistics.from_examples(features, labels, 4)
    for actual_array, expected_array in zip(concatenate_statistics([first_statistics, second_statistics]), expected):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-3)


def test_merge_classes_gives_total_covariance(labelled_features):
    features, labels = labelled_features
    statistics = ClassStatistics.from_examples(features, labels, 4).merge_classes()
    np.testing.assert_allclose(statistics.scatter / statistics.counts, np.cov(features.T, bias=True), atol=1e-4)


def test_classifier_separates_classes_with_one_example():
    features = np.eye(3, dtype=np.float32)
    classifier = GaussianClassifier.from_statistics(ClassStatistics.from_examples(features, np.arange(3), 3))
    assert classifier.compute_logits(features + 0.1).argmax(1).tolist() == [0, 1, 2]


def test_fit_temperature_recovers_logit_scale():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(4000, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert fit_temperature(16 * logits, labels) == 16


@pytest.mark.parametrize(("domain_index", "mean_indices"), list(enumerate(DOMAIN_CLASSES.values())))
def test_feature_router_predicts_domain_and_label(domain_index, mean_indices):
    routes, labels = route_sample(fit_router(), mean_indices)
    assert np.mean((routes.domains == domain_index) & (routes.labels == labels)) > 0.98


def test_feature_router_takes_labels_from_ensemble():
    router = fit_router()
    first_domain = dataclasses.replace(router.domains[0], ensemble=lambda images: np.eye(3)[[2] * len(images)])
    routes, _ = route_sample(dataclasses.replace(router, domains=(first_domain, router.domains[1])), (0, 1))
    assert set(routes.labels[routes.domains == 0]) == {2}


def test_feature_router_rejects_nothing_by_default():
    assert compute_rejected_fraction(fit_router(), (8, 9), low_level_offset=10.0) == 0


@pytest.mark.parametrize("val_per_class", [10, 200])
def test_mean_false_rejection_matches_requested_fraction(val_per_class):
    routers = [fit_router(0.1, val_per_class, val_seed) for val_seed in range(1, 31)]
    rejected_fractions = [compute_rejected_fraction(router, (0, 1, 2, 3, 4)) for router in routers]
    assert np.mean(rejected_fractions) == pytest.approx(0.1, abs=0.025)


def test_feature_router_rejects_unknown_classes():
    assert compute_rejected_fraction(fit_router(0.05), (8, 9)) > 0.7


def test_feature_router_rejects_known_classes_with_distant_low_level_features():
    assert compute_rejected_fraction(fit_router(0.05), (0, 1), low_level_offset=4.0) > 0.95


def test_fit_feature_gate_rejects_out_of_range_false_rejection():
    with pytest.raises(UserError, match=r"false_rejection must be in \[0, 1\), got 5"):
        fit_router(5)


def test_feature_domain_rejects_class_without_training_image():
    dataset, features = sample_domain((0, 1), 5, seed=0)
    dataset = dataclasses.replace(dataset, classes=("0", "1", "absent"))
    with pytest.raises(UserError, match="no image of absent in the domain birds"):
        route.FeatureDomain.from_features("birds", dataset, features, dataset, features)


@pytest.mark.parametrize(
    ("baseline_accuracy", "pretrained_accuracy", "expected"), [(0.6, 0.9, False), (0.85, 0.9, True), (1.0, 1.0, False)]
)
def test_screening_permits_training_if_baseline_error_is_below_twice_pretrained_error(
    baseline_accuracy, pretrained_accuracy, expected
):
    assert screening.should_train_from_scratch(baseline_accuracy, pretrained_accuracy) == expected


def test_baseline_accuracy_requires_correct_domain():
    def create_features(seed):
        (train, train_features), (val, val_features) = (sample_domain((0, 1), 200, seed + index) for index in (0, 1))
        return screening.ScreeningFeatures(train, val, train_features.embedding, val_features.embedding)

    identical_domains = [create_features(0), create_features(2)]
    assert screening.compute_baseline_accuracy(identical_domains[:1]) > 0.98
    assert screening.compute_baseline_accuracy(identical_domains) == pytest.approx(0.5, abs=0.06)


def test_classifier_logits_convert_to_domain_and_label():
    test_datasets = {
        domain_name: sample_domain(indices, 1, seed=0)[0].take(np.array([0]))
        for domain_name, indices in DOMAIN_CLASSES.items()
    }
    logits = dict.fromkeys(test_datasets, np.array([[1.0, 2.0, 0.0, 3.0, 0.0]]))
    predictions = route.convert_logits_to_predictions(logits, test_datasets)
    assert [domain_predictions.is_correct.item() for domain_predictions in predictions.values()] == [False, True]
    assert [domain_predictions.oracle_labels.item() for domain_predictions in predictions.values()] == [1, 0]


@pytest.mark.parametrize(("domain_count", "expected_kind"), [(3, "matrix"), (20, "table")])
def test_confusion_matrix_of_many_domains_is_table(domain_count, expected_kind):
    dataset = sample_domain((0,), 1, seed=0)[0]
    test_datasets = {f"domain_{index}": dataset for index in range(domain_count)}
    predictions = route.convert_logits_to_predictions(
        dict(zip(test_datasets, np.eye(domain_count)[:, None])), test_datasets
    )
    assert create_router_figures(route.Assessment.from_predictions(predictions))[1]["kind"] == expected_kind
