import numpy as np
import pytest
from sklearn.linear_model import Ridge

from kd_jax.training import linear_probe
from kd_jax.training.linear_probe import fit_linear_probe, sample_class_indices


def create_clusters(class_sizes, embedding_dim=6, noise_std=1.0, seed=0):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    return 5 + 2 * np.eye(embedding_dim)[labels] + noise_std * np.random.default_rng(seed).normal(
        size=(len(labels), embedding_dim)
    ), labels


@pytest.mark.parametrize("class_sizes", [(8, 8, 8), (16, 4, 4)])
@pytest.mark.parametrize("embedding_dim", [6, 40])
def test_probe_matches_ridge_refitted_without_each_example(monkeypatch, class_sizes, embedding_dim):
    monkeypatch.setattr(linear_probe, "_PENALTIES", (0.5,))
    embedding, labels = create_clusters(class_sizes, embedding_dim)
    weights, targets = 8 / np.array(class_sizes)[labels], np.eye(3)[labels] - 0.5
    centred_embedding = embedding - np.average(embedding, 0, weights)
    ridge = Ridge(0.5 * np.average((centred_embedding**2).sum(1), weights=weights))
    expected_held_out_logits = np.concatenate(
        [ridge.fit(embedding[mask], targets[mask], weights[mask]).predict(embedding[~mask]) for mask in np.eye(24) == 0]
    )
    expected_train_logits = ridge.fit(embedding, targets, weights).predict(embedding)

    probe = fit_linear_probe(embedding, labels, 3)
    scale = np.linalg.norm(probe.kernel) / np.linalg.norm(ridge.coef_)
    np.testing.assert_allclose(probe.held_out_logits / scale, expected_held_out_logits, atol=1e-5)
    np.testing.assert_allclose(probe.compute_logits(embedding) / scale, expected_train_logits, atol=1e-5)


def test_probe_confidence_matches_accuracy_on_new_examples():
    probe = fit_linear_probe(*create_clusters((200, 200, 200), noise_std=1.5), 3)
    embedding, labels = create_clusters((1000, 1000, 1000), noise_std=1.5, seed=1)
    exponentials = np.exp(probe.compute_logits(embedding))
    confidence = (exponentials.max(1) / exponentials.sum(1)).mean()
    assert confidence == pytest.approx((exponentials.argmax(1) == labels).mean(), abs=0.04)


def test_multi_label_probe_has_its_threshold_at_zero():
    labels = np.random.default_rng(0).integers(2, size=(40, 3))
    probe = fit_linear_probe(labels + 3.0, labels, 3)
    np.testing.assert_array_equal(probe.compute_logits(labels + 3.0) > 0, labels)


def test_probe_of_constant_embedding_predicts_uniformly():
    logits = fit_linear_probe(np.ones((4, 5)), np.array([0, 0, 1, 1]), 2).compute_logits(np.ones((1, 5)))
    np.testing.assert_allclose(logits, 0, atol=1e-6)


def test_sample_class_indices_includes_all_examples_of_small_classes():
    labels = np.repeat([0, 1, 2], [100, 3, 50])
    np.testing.assert_array_equal(np.bincount(labels[sample_class_indices(labels, 23)]), [10, 3, 10])
