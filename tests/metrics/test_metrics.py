import numpy as np
import pytest
import scipy.special
import scipy.stats
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st

from kd_jax import metrics
from kd_jax.constants import IGNORE_INDEX


def compute_coverage(summaries, metric_name, true_value):
    return np.mean(
        [summary[f"{metric_name}_low"] <= true_value <= summary[f"{metric_name}_high"] for summary in summaries]
    )


def test_mean_interval_uses_students_t():
    assert metrics.mean_interval([0.4, 0.6, 0.8]) == pytest.approx((0.6, 0.497), abs=5e-4)


def test_summarize_mean_matches_scipy():
    samples = [0.4, 0.5, 0.9]
    lower_bound, upper_bound = scipy.stats.ttest_1samp(samples, 0).confidence_interval()
    assert metrics.summarize_mean("x", samples) == pytest.approx(
        {"x": 0.6, "x_count": 3, "x_low": lower_bound, "x_high": upper_bound}
    )


@pytest.mark.parametrize(("correct_count", "image_count"), [(0, 1), (2, 2), (32, 60), (1998, 2002)])
def test_accuracy_interval_matches_scipy_wilson(correct_count, image_count):
    summary = metrics.summarize_with_intervals(
        np.eye(2)[(np.arange(image_count) < correct_count) * 1], np.ones(image_count, int)
    )
    expected = (image_count, *scipy.stats.binomtest(correct_count, image_count).proportion_ci(method="wilson"))
    assert [summary[f"accuracy_{suffix}"] for suffix in ("count", "low", "high")] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("class_sizes", [(2000, 2), (120, 40, 15, 6, 3), (10,) * 10])
def test_balanced_accuracy_interval_has_nominal_coverage(class_sizes):
    rng, class_count = np.random.default_rng(0), len(class_sizes)
    labels, recalls = np.repeat(np.arange(class_count), class_sizes), np.linspace(0.9, 0.4, class_count)
    predictions = (labels + (rng.random((400, len(labels))) > recalls[labels])) % class_count
    summaries = [
        metrics.summarize_with_intervals(np.eye(class_count)[trial_predictions], labels)
        for trial_predictions in predictions
    ]
    assert compute_coverage(summaries, "balanced_accuracy", recalls.mean()) >= 0.91


def test_balanced_accuracy_interval_is_wide_for_correct_rare_class():
    labels = np.repeat([0, 1], [2000, 2])
    summary = metrics.summarize_with_intervals(np.eye(2)[labels], labels)
    rare_class_low = scipy.stats.binomtest(2, 2).proportion_ci(method="wilson").low
    assert summary["balanced_accuracy_low"] == pytest.approx((1 + rare_class_low) / 2, abs=1e-3)


def test_map_interval_has_nominal_coverage():
    rng = np.random.default_rng(0)

    def sample_scores(image_count):
        labels = rng.random((image_count, 4)) < [0.1, 0.2, 0.3, 0.5]
        return 1.5 * labels + rng.normal(size=labels.shape), labels.astype(np.uint8)

    summaries = [metrics.summarize_with_intervals(*sample_scores(200)) for _ in range(300)]
    assert 0.91 <= compute_coverage(summaries, "map", metrics.compute_primary_metric(*sample_scores(50_000))) < 1


def test_iou_interval_matches_normal_approximation():
    overlap_counts = np.full((400, 2, 2), 100)
    overlap_counts[:, 1, 0] = np.random.default_rng(0).integers(100, size=400)
    summary = metrics.summarize_iou(overlap_counts, np.zeros(400))
    mean, half_width = metrics.mean_interval(overlap_counts[:, 1, 0] / 100)
    expected = [mean - half_width, mean, mean + half_width]
    assert [summary[key] for key in ("miou_low", "miou", "miou_high")] == pytest.approx(expected, abs=0.004)


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1))
def test_average_precision_matches_scikit_learn_with_ties(score_target_pairs):
    scores, targets = np.array([*score_target_pairs, (2, True)]).T
    expected = sklearn.metrics.average_precision_score(targets, scores)
    assert metrics.average_precision(scores[:, None], targets[:, None])[0] == pytest.approx(expected)


def test_top_k_scores_match_expected_values():
    actual = metrics.compute_top_k_scores(np.array([[3, 2, 1, 0]]), np.array([[1, 0, 1, 1]]), k=2)
    assert actual == pytest.approx({"precision": 1 / 2, "recall": 1 / 3, "f1": 0.4})


def test_balanced_accuracy_skips_classes_without_images():
    actual = metrics.summarize(np.eye(3)[[0, 0, 0, 0]], np.array([0, 0, 0, 1]))
    assert actual == {"accuracy": 0.75, "balanced_accuracy": 0.5}


def test_routing_metrics_count_equal_index_in_wrong_domain_as_wrong():
    actual = metrics.routing_metrics(np.array([0, 0, 1, 1, 1]), np.array([2, 1, 2, 2, 0]), np.zeros(5), np.full(5, 2))
    assert actual == pytest.approx({"cdcl": 0.2, "cdwl": 0.2, "cd": 0.4, "wdcl": 0.4, "wdwl": 0.2, "wd": 0.6})


def test_iou_sums_valid_pixels_before_dividing():
    target_masks = np.zeros((2, 1, 10), int)
    target_masks[:, 0, 0], target_masks[:, 0, 9] = 1, IGNORE_INDEX
    overlap_counts = metrics.count_overlap_pixels(
        np.stack([target_masks[0] == 1, np.ones((1, 10), bool)]), target_masks
    )
    assert overlap_counts[:, 1].tolist() == [[1, 1], [1, 9]]
    assert metrics.mean_iou(overlap_counts, np.zeros(2)) == pytest.approx(0.2)
    assert metrics.foreground_background_iou(overlap_counts) == pytest.approx((0.2 + 0.5) / 2)


def test_calibration_error_is_confidence_minus_accuracy():
    assert metrics.calibration_error(np.log([[0.75, 0.25]] * 4), np.array([0, 0, 1, 1])) == pytest.approx(0.25)


def test_top5_accuracy_matches_sklearn():
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(size=(200, 12)), rng.integers(12, size=200)
    expected = sklearn.metrics.top_k_accuracy_score(labels, scores, k=5)
    assert metrics.summarize_with_intervals(scores, labels)["top5_accuracy"] == pytest.approx(expected)


def test_top_k_accuracy_of_constant_scores_is_k_over_class_count():
    assert metrics.top_k_accuracy(np.zeros((10, 10)), np.arange(10)) == 0.5


def test_top5_accuracy_is_omitted_for_five_classes():
    assert "top5_accuracy" not in metrics.summarize_with_intervals(np.eye(5), np.arange(5))


@pytest.mark.parametrize("multi_label", [False, True])
def test_relative_logit_error_recovers_scale_factor(multi_label):
    logits = np.array([[1.0, -1.0], [-1.0, 1.0]])
    activation = scipy.special.expit if multi_label else lambda array: scipy.special.softmax(array, 1)
    assert metrics.relative_logit_error(activation(1.1 * logits), activation(logits), multi_label) == pytest.approx(0.1)


@pytest.mark.parametrize(("multi_label", "expected"), [(False, 1.0), (True, 0.75)])
def test_prediction_agreement_counts_equal_decisions(multi_label, expected):
    probabilities, reference = np.array([[0.9, 0.6], [0.2, 0.7]]), np.array([[0.8, 0.4], [0.1, 0.9]])
    assert metrics.prediction_agreement(probabilities, reference, multi_label) == expected
