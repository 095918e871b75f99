"""The guard and the probes on classes of unequal sizes."""

import itertools
import re

import numpy as np
import pytest

from kd_jax import data, distill, zoo
from kd_jax.distill.guard import train_with_guard
from kd_jax.distill.teacher_quality import _compute_triplet_error


def select_two_classes(dataset, class_sizes):
    """Returns the first images of the digits 3 and 8. A class that has too few images repeats them."""
    indices = [
        np.resize(np.flatnonzero(dataset.labels == digit), class_size) for digit, class_size in zip((3, 8), class_sizes)
    ]
    return data.Dataset(dataset.images[np.concatenate(indices)], np.repeat([0, 1], class_sizes), ("common", "rare"))


@pytest.fixture(scope="module")
def binary_outputs(teacher, digits):
    """The teacher lacks these class names, so it classifies with a linear probe."""
    return distill.study(teacher, select_two_classes(digits.train, (298, 2)))


def test_weighted_triplet_error_matches_enumeration():
    rng = np.random.default_rng(0)
    labels, features, example_weights = (
        np.array([0] * 6 + [1, 1, 2, 2]),
        rng.normal(size=(10, 3)),
        rng.uniform(0.1, 3, 10),
    )
    centred_features = features - example_weights @ features / example_weights.sum()
    normalized_features = centred_features / np.linalg.norm(centred_features, axis=1, keepdims=True)
    pair_errors, pair_weights = [], []
    for anchor_index, positive_index in itertools.permutations(range(10), 2):
        if labels[anchor_index] == labels[positive_index]:
            similarities, is_negative = (
                normalized_features @ normalized_features[anchor_index],
                labels != labels[anchor_index],
            )
            pair_errors.append(
                np.average(similarities > similarities[positive_index], weights=example_weights * is_negative)
            )
            pair_weights.append(example_weights[anchor_index] * example_weights[positive_index])
    assert _compute_triplet_error(features, labels, example_weights) == pytest.approx(
        np.average(pair_errors, weights=pair_weights)
    )


def test_guard_accepts_trained_teacher_without_validation_images(binary_outputs, teacher):
    students = [teacher]
    assert train_with_guard(binary_outputs, lambda: students).students is students


def test_guard_prefers_trained_teacher_to_baseline_that_predicts_majority_class(binary_outputs, digits, create_model):
    val, model = select_two_classes(digits.test, (95, 5)), create_model(classes=("common", "rare"))
    head = {"kernel": 0 * model.variables["params"]["head"]["kernel"], "bias": np.float32([1, 0])}
    baseline = model.replace_variables(model.variables | {"params": model.variables["params"] | {"head": head}})
    explanation = train_with_guard(binary_outputs, lambda: [model], baseline=baseline, val=val).explanation
    assert explanation.endswith("and the baseline 50.0%. The teacher is used.")
    assert float(re.search(r"the teacher scores ([\d.]+)%", explanation)[1]) > 85


@pytest.mark.parametrize("probe_name", ["teacher_logistic", "teacher_svm"])
def test_linear_probe_matches_probe_on_balanced_resample(teacher, digits, probe_name):
    # The imbalanced and the balanced dataset repeat the same 30 images of each class.
    imbalanced_logits, balanced_logits = (
        zoo.logits_of(distill.fit_probe(distill.study(teacher, train), probe_name), digits.val.images)
        for train in (select_two_classes(digits.train, class_sizes) for class_sizes in ((270, 30), (150, 150)))
    )
    np.testing.assert_allclose(imbalanced_logits, balanced_logits, atol=0.01)
