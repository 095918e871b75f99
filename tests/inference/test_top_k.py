"""`predict` with `top_k`."""

import csv

import numpy as np
import pytest
import scipy.special

from kd_jax import inference, zoo
from kd_jax.errors import UserError


def test_top_k_rows_have_largest_probabilities_in_order(teacher, teacher_path, digits):
    images = digits.test.images[:2]
    probabilities = scipy.special.softmax(zoo.logits_of(teacher, images), 1)
    expected = [
        {"path": f"array_{index}", "label": label, "confidence": pytest.approx(probability, abs=1e-5)}
        for index in range(2)
        for probability, label in sorted(zip(probabilities[index], teacher.classes), reverse=True)[:3]
    ]
    assert list(inference.predict(teacher_path, images, top_k=3)) == expected


def test_top_k_flag_is_capped_at_class_count(teacher_path, write_image_directory, run_cli, tmp_path):
    _, stdout, _ = run_cli("predict", teacher_path, write_image_directory(tmp_path, "0", 1), "--top-k", 99)
    assert sorted(row["label"] for row in csv.DictReader(stdout.splitlines())) == list("0123456789")


def test_top_k_ignores_multi_label_threshold(teacher, digits, tmp_path):
    zoo.save(teacher.replace(multi_label=True), tmp_path / "model")
    assert len(list(inference.predict(tmp_path, digits.test.images[0], top_k=10))) == 10


def test_predict_rejects_non_positive_top_k(teacher_path):
    with pytest.raises(UserError, match="--top-k must be at least 1, got 0"):
        inference.predict(teacher_path, np.zeros((8, 8), np.uint8), top_k=0)
