"""Source summaries."""

import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

from kd_jax import data


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    source_directory = tmp_path_factory.mktemp("summary")
    brightness_by_path_stem = {
        "train/cat/0": 0,
        "train/cat/1": 0,
        "train/cat/2": 1,
        "train/dog/0": 2,
        "test/dog/0": 1,
        "test/dog/1": 3,
    }
    for path_stem, brightness in brightness_by_path_stem.items():
        (source_directory / path_stem).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 5) if brightness == 3 else (8, 8), 50 * brightness).save(
            source_directory / f"{path_stem}.png"
        )
    return data.open_source(source_directory)


def test_summary_counts_classes_duplicates_and_sizes(source):
    actual = json.loads(json.dumps(dataclasses.asdict(data.summarize_source(source))))
    expected = {
        "layout": "split_directories",
        "label_type": "single",
        "class_counts": {"train": {"cat": 3, "dog": 1}, "test": {"cat": 0, "dog": 2}},
        "duplicates_within_splits": {"train": 1, "test": 0},
        "duplicates_across_splits": {"test": {"train": 1}},
        "conflicting_duplicate_count": 1,
        "image_sizes": [[8, 8, 5], [5, 9, 1]],
    }
    assert {field_name: actual[field_name] for field_name in expected} == expected


def test_format_source_summary_lists_counts_duplicates_and_sizes(source):
    assert data.format_source_summary(data.summarize_source(source)).splitlines()[3:7] == [
        "train      4 images: cat (3), dog (1)",
        "test       2 images: cat (0), dog (2)",
        "duplicates 1 within train, 1 of test also in train, 1 with conflicting labels",
        "sizes      8x8 (5), 9x5 (1)",
    ]


def test_format_class_counts_abbreviates_many_classes():
    labels = np.array([0, 0, 0, 1, 1, 2])
    images = np.arange(6, dtype=np.uint8).reshape(6, 1, 1)
    split_indices = data.split_source(data.create_array_source("arrays", images, labels, class_names="abc"), test=0)
    expected = "6 train images; 3 classes (training images): a (3), b (2) and 1 more; 1 to 3 per class"
    assert data.format_class_counts(split_indices, max_classes=2) == expected


def test_summary_reports_the_intensity_range_of_12_bit_images():
    images = np.linspace(0, 4000, 32).astype(np.uint16).reshape(2, 4, 4)
    assert data.summarize_source(data.create_array_source("arrays", images, [0, 1])).intensity_range == (0, 4095)


def test_segmentation_summary_reports_the_mask_classes(tmp_path):
    for directory in ("images", "masks"):
        (tmp_path / directory).mkdir()
        Image.fromarray(255 * np.tri(8, dtype=np.uint8)).save(tmp_path / directory / "0.png")
    summary_text = data.format_source_summary(
        data.summarize_segmentation_source(data.open_segmentation_source(tmp_path))
    )
    assert summary_text.splitlines()[2:4] == [
        "labels     masks, 2 classes",
        "train      1 images: background (1), object (1)",
    ]
    assert "background index: 0 (background)" in summary_text
