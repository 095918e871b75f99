import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kd_jax.training.cross_validation import compare_on_folds, compute_selection_score, create_folds


@given(st.lists(st.integers(1, 9), min_size=2, max_size=6))
def test_folds_hold_out_each_image_once_and_train_on_every_class(class_sizes):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    folds = create_folds(labels)
    held_out_indices = sorted(index for fold in folds for index in fold.held_out)
    assert held_out_indices == np.flatnonzero(np.array(class_sizes)[labels] > 1).tolist()
    for fold in folds:
        assert sorted([*fold.train, *fold.held_out]) == list(range(len(labels)))
        assert set(labels[fold.train]) == set(labels)


def test_fold_of_large_dataset_holds_out_1000_images():
    assert [len(fold.held_out) for fold in create_folds(np.arange(9000) % 2)] == [1000] * 3


@pytest.mark.parametrize(
    ("image_count", "error_count", "expected"),
    [(90, 15, (1.0, 0.5, 30)), (90, 3, (1.0, 0.9, 90)), (1200, 4, (1.0, 0.99, 400))],
)
def test_compare_on_folds_stops_at_large_score_difference_or_sufficient_image_count(image_count, error_count, expected):
    labels = np.arange(image_count) % 2

    def predict_with_errors(fold):
        return np.eye(2)[labels[fold.held_out] ^ (np.arange(len(fold.held_out)) < error_count)]

    folds = create_folds(labels)
    comparison = compare_on_folds(lambda fold: np.eye(2)[labels[fold.held_out]], predict_with_errors, labels, folds)
    assert comparison == pytest.approx(expected)


def test_selection_score_of_imbalanced_classes_is_balanced_accuracy():
    assert compute_selection_score(np.tile([1.0, 0.0], (10, 1)), np.repeat([0, 1], [9, 1])) == 0.5
