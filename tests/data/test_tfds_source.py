"""TFDS sources, on generated datasets that have the features of the catalog's datasets."""

import json

import numpy as np
import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordReader
from PIL import Image

from kd_jax import data

CLASS_NAMES = ["dark", "light"]


@pytest.fixture
def prepare_dataset(tmp_path, monkeypatch):
    """Returns a function that prepares the dataset "squares".

    Example i has the brightness 200 * (i % 2) and the labels `get_labels(i % 2, split)`.
    """
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))

    def prepare_squares(features, get_labels, splits=("train", "test")):
        def generate_examples(split):
            for index in range(4):
                yield index, {"image": Image.new("RGB", (5, 5), (index % 2 * 200,) * 3), **get_labels(index % 2, split)}

        with tfds.core.registered.skip_registration():

            class Squares(tfds.core.GeneratorBasedBuilder):
                VERSION = tfds.core.Version("1.0.0")

                def _info(self):
                    all_features = tfds.features.FeaturesDict({"image": tfds.features.Image(), **features})
                    return tfds.core.DatasetInfo(builder=self, features=all_features)

                def _split_generators(self, _):
                    return {split: self._generate_examples(split) for split in splits}

                def _generate_examples(self, split):
                    return generate_examples(split)

        builder = Squares(data_dir=tmp_path, file_format="array_record")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        return tmp_path / "squares/1.0.0"

    return prepare_squares


def assert_labels_match_images(source, classes=tuple(CLASS_NAMES)):
    brightness = [
        data.read_image(source.get_encoded_image(index), data.Geometry(5, 5)).max() for index in range(len(source))
    ]
    is_light = np.array(brightness) == 200
    np.testing.assert_array_equal(source.labels, np.eye(2)[is_light * 1] if source.label_type == "multi" else is_light)
    assert source.classes == classes


def create_class_label():
    return tfds.features.ClassLabel(names=CLASS_NAMES)


@pytest.mark.parametrize(
    ("features", "get_labels", "label_type"),
    [
        ({"label": create_class_label()}, lambda label, _: {"label": label}, "single"),
        ({"label": tfds.features.Text()}, lambda label, _: {"label": CLASS_NAMES[label]}, "single"),
        (
            {"label": tfds.features.ClassLabel(num_classes=2), "label_name": tfds.features.Text()},
            lambda label, _: {"label": label, "label_name": CLASS_NAMES[label]},
            "single",
        ),
        (
            {"objects": tfds.features.Sequence({"label": create_class_label()})},
            lambda label, _: {"objects": [{"label": label}] * 2},
            "multi",
        ),
        (
            {key: tfds.features.Sequence(create_class_label()) for key in ("labels", "labels_no_difficult")},
            lambda label, _: {"labels": [0, 1], "labels_no_difficult": [label]},
            "multi",
        ),
    ],
    ids=["cifar", "lfw", "caltech_birds", "coco", "voc"],
)
def test_tfds_label_features_produce_the_named_labels(prepare_dataset, features, get_labels, label_type):
    prepare_dataset(features, get_labels)
    source = data.open_source("squares")
    assert_labels_match_images(source)
    assert source.label_type == label_type
    assert source.split_counts == {"train": 4, "test": 4}


def test_tfds_omniglot_classes_match_the_published_split(prepare_dataset):
    features = {"label": tfds.features.ClassLabel(names=["Gurmukhi_40", "Gurmukhi_41"]), "alphabet_char_id": np.int64}
    prepare_dataset(features, lambda label, _: {"label": label, "alphabet_char_id": 40 + label})
    assert data.choose_classes(data.open_source("squares").classes, ["vinyals_test"]) == ("Gurmukhi/character42",)


def test_tfds_unlabelled_split_is_read_only_by_open_unlabelled(prepare_dataset):
    def get_labels(label, split):
        return {"label": -1 if split == "unlabelled" else label}

    prepare_dataset({"label": create_class_label()}, get_labels, ("train", "test", "unlabelled"))
    assert data.open_source("squares").split_counts == {"train": 4, "test": 4}
    assert data.open_unlabelled("squares").split_counts == {"train": 8, "test": 4}


def test_tfds_reads_an_existing_tfrecord_copy(prepare_dataset):
    directory = prepare_dataset({"label": create_class_label()}, lambda label, _: {"label": label})
    for path in list(directory.glob("*.array_record-*")):
        records = ArrayRecordReader(str(path)).read_all()
        tfrecord_bytes = b"".join(
            len(record).to_bytes(8, "little") + bytes(4) + record + bytes(4) for record in records
        )
        path.with_name(path.name.replace("array_record", "tfrecord")).write_bytes(tfrecord_bytes)
        path.unlink()
    dataset_info = json.loads((directory / "dataset_info.json").read_text())
    (directory / "dataset_info.json").write_text(json.dumps(dataset_info | {"fileFormat": "tfrecord"}))
    assert_labels_match_images(data.open_source("squares"))
