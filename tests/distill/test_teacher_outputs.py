"""Stored teacher outputs, and what is computed from them: statistics, quality and probes."""

import dataclasses

import numpy as np
import pytest

from kd_jax import data, distill, training, zoo
from kd_jax.distill import embedding_statistics
from kd_jax.distill.teacher_quality import has_inaccurate_logits


def test_study_stores_outputs_of_unfolded_teacher(teacher_outputs, teacher, digits):
    stored_logits = teacher_outputs.transfer_sets[0].outputs["logits"]
    np.testing.assert_allclose(stored_logits, zoo.logits_of(teacher, digits.train.images), atol=1e-4)


def test_study_cache_key_covers_teacher_data_and_size(teacher, digits, create_model):
    stages = training.Stages()

    def get_stage_status(model, train):
        distill.study(model, train, stages=stages)
        return stages.stage_statuses["teacher's outputs"]

    resized_teacher = dataclasses.replace(teacher, preprocessing=create_model(image_size=12).preprocessing)
    cases = [
        (teacher, digits.train),
        (create_model("small_8"), digits.train),
        (teacher, digits.val),
        (resized_teacher, digits.train),
        (teacher, digits.train),
    ]
    assert [get_stage_status(*case) for case in cases] == ["computed"] * 4 + ["reused"]


def test_teacher_scores_of_bfloat16_teacher_are_computed_in_float32(teacher_outputs, teacher, digits):
    bfloat16_outputs = dataclasses.replace(teacher_outputs, teacher=zoo.set_precision(teacher, "bfloat16"))
    scores = distill.compute_teacher_scores(bfloat16_outputs, digits.val.images, training.Stages(), "scores")
    np.testing.assert_allclose(scores, zoo.logits_of(teacher, digits.val.images), atol=1e-5)


def test_pseudo_labels_match_most_true_labels(teacher, digits):
    unlabelled_set = distill.study(teacher, digits.train, digits.val.images).transfer_sets[1]
    assert np.mean(unlabelled_set.labels == digits.val.labels) > 0.85


@pytest.mark.parametrize("multi_label", [False, True])
def test_embedding_statistics_match_definition_across_chunks(monkeypatch, multi_label):
    monkeypatch.setattr(embedding_statistics, "_CHUNK_SIZE", 20)
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(40) % 3)
    embedding = (rng.normal(size=(40, 4)) * [1, 2, 3, 4] + 5 * labels[:, None]).astype(np.float32)
    centres = np.stack([embedding[labels == label].mean(0) for label in range(3)])
    covariance = np.cov((embedding if multi_label else embedding - centres[labels]).T, bias=True)
    expected_precision = np.linalg.inv(covariance + 0.3 * np.trace(covariance) / 4 * np.eye(4))
    expected_precision /= np.trace(expected_precision @ np.cov(embedding.T, bias=True))

    encoded_labels = np.eye(3, dtype=np.float32)[labels] if multi_label else labels
    statistics = embedding_statistics.compute_embedding_statistics(embedding, encoded_labels, 3)
    np.testing.assert_allclose(statistics.centres, centres, atol=1e-5)
    np.testing.assert_allclose(statistics.whitening @ statistics.whitening, expected_precision, atol=1e-6)


def test_evaluate_teacher_accepts_trained_model(teacher_outputs):
    assert distill.evaluate_teacher(teacher_outputs).is_acceptable


def test_evaluate_teacher_rejects_untrained_model(digits, create_model):
    assert not distill.evaluate_teacher(distill.study(create_model("small_8"), digits.train)).is_acceptable


@pytest.mark.parametrize("probe_name", distill.PROBES)
@pytest.mark.parametrize("classes", [(), ("3", "5")])
def test_probe_is_accurate_after_save_and_load(teacher, probe_name, classes, tmp_path):
    train, _, test = data.load("digits", classes=classes, per_class=10)
    zoo.save(distill.fit_probe(distill.study(teacher, train), probe_name), tmp_path / "probe")
    assert np.mean(zoo.logits_of(zoo.load(tmp_path / "probe"), test.images).argmax(1) == test.labels) > 0.85


def test_nearest_neighbour_probe_matches_cosine_search(teacher):
    train, _, test = data.load("digits", per_class=10)
    probe = distill.fit_probe(distill.study(teacher, train), "teacher_1nn")
    train_embeddings, test_embeddings = (zoo.embeddings_of(teacher, split.images) for split in (train, test))
    expected = train.labels[(test_embeddings @ train_embeddings.T / np.linalg.norm(train_embeddings, axis=1)).argmax(1)]
    np.testing.assert_array_equal(zoo.logits_of(probe, test.images).argmax(1), expected)


@pytest.mark.parametrize("class_shift", [0, 1])
def test_logits_are_inaccurate_if_class_names_are_permuted(teacher_outputs, teacher, class_shift):
    renamed_teacher = teacher.replace(classes=tuple(np.roll(teacher.classes, class_shift)))
    renamed_outputs = dataclasses.replace(teacher_outputs, teacher=renamed_teacher)
    assert has_inaccurate_logits(renamed_outputs) == bool(class_shift)
