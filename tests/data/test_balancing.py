import numpy as np
import pytest

from kd_jax import data
from kd_jax.data import balancing
from kd_jax.errors import UserError


def create_labels(class_sizes):
    return np.random.default_rng(0).permutation(np.arange(len(class_sizes)).repeat(class_sizes))


@pytest.mark.parametrize(
    ("class_sizes", "expected"),
    [((20, 20), False), ((29, 20), False), ((30, 20), True), ((20, 0, 20), False), ((2000, 2), True), ((0, 0), False)],
)
def test_is_imbalanced_compares_largest_and_smallest_nonempty_class(class_sizes, expected):
    assert data.is_imbalanced(create_labels(class_sizes), len(class_sizes)) is expected


def test_is_imbalanced_is_false_for_multi_hot_labels():
    assert not data.is_imbalanced(np.eye(2, dtype=np.uint8)[create_labels((50, 1))], 2)


@pytest.mark.parametrize(
    ("balance", "labels", "message"),
    [
        ("false", np.arange(2), "balance must be 'auto', True or False, got 'false'"),
        (True, np.eye(2), r"balance=True requires one label per image, got labels of shape \(2, 2\)"),
    ],
)
def test_should_balance_rejects_invalid_argument(balance, labels, message):
    with pytest.raises(UserError, match=message):
        data.should_balance(balance, labels, 2)


@pytest.mark.parametrize(("balance", "class_sizes"), [(True, (5, 4)), (False, (50, 1))])
def test_should_balance_returns_explicit_boolean_argument(balance, class_sizes):
    assert data.should_balance(balance, create_labels(class_sizes), 2) is balance


@pytest.mark.parametrize(("class_sizes", "expected"), [((9, 0, 3), (6, 0, 6)), ((5, 0, 4), (5, 0, 4))])
def test_example_weights_equalize_only_unequal_classes(class_sizes, expected):
    labels = create_labels(class_sizes)
    np.testing.assert_allclose(np.bincount(labels, balancing.compute_example_weights(labels, 3)), expected)


@pytest.mark.parametrize(
    ("class_sizes", "expected"), [((7, 2, 1), (0.7, 0.2, 0.1)), ((4, 2, 0), (0.4, 0.2, 0.4)), ((4, 3, 3), ())]
)
def test_class_prior_assigns_maximum_frequency_to_empty_classes(class_sizes, expected):
    assert balancing.compute_class_prior("auto", create_labels(class_sizes), 3) == pytest.approx(expected)
