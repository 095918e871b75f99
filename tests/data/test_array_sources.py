"""IDX, NumPy and Parquet sources, and the validation of `Dataset`."""

import contextlib
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kd_jax import data
from kd_jax.data.sources.idx import read_idx
from kd_jax.errors import UserError

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
GREY_IMAGES = IMAGES[..., 0]
LABELS = np.array([0, 1, 0, 1, 1, 0])


def decode_images(source, channel_count=3):
    geometry = data.Geometry(8, 8, channel_count)
    return np.stack([data.read_image(source.get_encoded_image(index), geometry) for index in range(len(source))])


def encode_idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()


def write_idx_files(source_directory, prefix, images):
    (source_directory / f"{prefix}-images-idx3-ubyte").write_bytes(encode_idx(images))
    (source_directory / f"{prefix}-labels-idx1-ubyte").write_bytes(encode_idx(LABELS[: len(images)]))


def test_idx_source_reads_uncompressed_and_gzipped_files(tmp_path):
    (tmp_path / "train-images.idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(GREY_IMAGES[:4])))
    (tmp_path / "train-labels.idx1-ubyte.gz").write_bytes(gzip.compress(encode_idx(LABELS[:4])))
    write_idx_files(tmp_path, "t10k", GREY_IMAGES[4:])
    source = data.open_source(tmp_path)
    np.testing.assert_array_equal(decode_images(source, 1)[..., 0], GREY_IMAGES)
    assert source.labels.tolist() == [0, 1, 0, 1, 0, 1]
    assert source.split_counts == {"train": 4, "test": 2}


def test_idx_source_transposes_emnist(tmp_path):
    write_idx_files(tmp_path, "emnist-digits-train", GREY_IMAGES.transpose(0, 2, 1))
    np.testing.assert_array_equal(decode_images(data.open_source(tmp_path), 1)[..., 0], GREY_IMAGES)


def test_idx_image_file_selects_one_of_several_datasets(tmp_path):
    for prefix, image_count in (("emnist-digits-train", 4), ("emnist-digits-test", 2), ("emnist-letters-train", 6)):
        write_idx_files(tmp_path, prefix, GREY_IMAGES[:image_count])
    with pytest.raises(UserError, match=r"two IDX datasets.* data\.source"):
        data.open_source(tmp_path)
    assert data.open_source(tmp_path / "emnist-digits-train-images-idx3-ubyte").split_counts == {"train": 4, "test": 2}


@given(st.integers(0, 40), st.binary(max_size=6), st.sampled_from(["x", "x.gz"]))
def test_corrupt_idx_file_produces_an_array_or_user_error(tmp_path, offset, corrupt_bytes, filename):
    idx_bytes = encode_idx(np.ones((2, 3, 3)))
    (tmp_path / filename).write_bytes(idx_bytes[:offset] + corrupt_bytes + idx_bytes[offset + 3 :])
    with contextlib.suppress(UserError):
        assert read_idx(tmp_path / filename, 3).ndim == 3


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES, "labels": LABELS},
        {"X": IMAGES.transpose(0, 3, 1, 2), "y": LABELS.astype(float)},
        {"arr_0": IMAGES / 255, "arr_1": LABELS[:, None]},
        {"images": IMAGES.astype(np.int64), "labels": np.eye(2)[LABELS]},
        {"images": IMAGES, "labels": LABELS.astype(bytes)},
    ],
    ids=["canonical", "channels_first", "unit_floats", "one_hot", "strings"],
)
def test_npz_variants_produce_the_same_images_and_labels(tmp_path, arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    source = data.open_source(tmp_path / "data.npz")
    np.testing.assert_array_equal(decode_images(source), IMAGES)
    np.testing.assert_array_equal(source.labels, LABELS)
    assert source.classes == ("0", "1")


@pytest.mark.parametrize(("image_key", "label_key"), [("x_{}", "y_{}"), ("{}_images", "{}_labels")])
def test_npz_keys_produce_the_splits_and_class_names(tmp_path, image_key, label_key):
    arrays = {"classes": ["dog", "cat"]}
    for split, indices in (("test", slice(4, 6)), ("train", slice(4))):
        arrays |= {image_key.format(split): IMAGES[indices], label_key.format(split): LABELS[indices]}
    np.savez(tmp_path / "data.npz", **arrays)
    source = data.open_source(tmp_path)
    np.testing.assert_array_equal(decode_images(source), IMAGES)
    assert source.split_counts == {"train": 4, "test": 2}
    assert source.classes == ("dog", "cat")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES, "labels": LABELS.astype(object)}, "allow_pickle=False"),
        ({"images": IMAGES, "labels": LABELS[:5]}, r"\[6\] and \[5\]"),
        ({"images": IMAGES, "species": LABELS}, "data.label_column .* species"),
        ({"images": IMAGES.reshape(6, -1), "labels": LABELS}, r"shape \(6, 192\)"),
        ({"images": IMAGES, "labels": LABELS / 2}, "got 0.5"),
        ({"images": IMAGES, "labels": LABELS + 1, "classes": ["a", "b"]}, "label 2"),
    ],
)
def test_invalid_npz_raises_descriptive_error(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(UserError, match=message):
        data.open_source(tmp_path / "data.npz")


@pytest.mark.parametrize("filename", ["data.npz", "data.parquet"])
def test_corrupt_file_raises_user_error(tmp_path, filename):
    (tmp_path / filename).write_text("version https://git-lfs")
    with pytest.raises(UserError, match=f"Cannot read .*{filename}"):
        data.open_source(tmp_path / filename)


def test_load_accepts_an_array_source():
    multi_hot_labels = np.array([[1, 1], [0, 1], [0, 0]] * 2)
    train_dataset = data.load(
        data.create_array_source("arrays", IMAGES, multi_hot_labels, class_names="ab"), test=0
    ).train
    np.testing.assert_array_equal(train_dataset.images, IMAGES)
    np.testing.assert_array_equal(train_dataset.labels, multi_hot_labels)


def write_parquet(path, images, features=None, **columns):
    def encode_png(image):
        buffer = io.BytesIO()
        Image.fromarray(image).save(buffer, "PNG")
        return {"bytes": buffer.getvalue(), "path": None}

    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    path.parent.mkdir(exist_ok=True)
    pq.write_table(
        pa.table({"image": list(map(encode_png, images)), **columns}, metadata=metadata), path, row_group_size=2
    )


CLASS_LABEL = {"names": ["dog, hound", "dog"], "_type": "ClassLabel"}


@pytest.mark.parametrize("pattern", ["data/{}-0000{}-of-00002.parquet", "{}/000{}.parquet"])
def test_parquet_shards_produce_images_splits_and_class_names(tmp_path, pattern):
    shards = [("train", 0, slice(3)), ("train", 1, slice(3, 4)), ("validation", 0, slice(4, 6))]
    for split, shard_index, indices in shards:
        write_parquet(
            tmp_path / pattern.format(split, shard_index),
            IMAGES[indices],
            {"label": CLASS_LABEL},
            label=LABELS[indices],
        )
    write_parquet(tmp_path / pattern.format("test", 0), IMAGES[:2], {"label": CLASS_LABEL}, label=[-1, -1])
    source = data.open_source(tmp_path)
    np.testing.assert_array_equal(decode_images(source), IMAGES)
    np.testing.assert_array_equal(source.labels, LABELS)
    assert source.classes == ("dog, hound", "dog")
    assert source.split_counts == {"train": 4, "val": 2}


@pytest.mark.parametrize(
    ("features", "labels", "classes", "expected"),
    [
        (None, ["b", "a"], ("a", "b"), [1, 0]),
        (None, [[1, 0, 1], [0, 1, 0]], ("0", "1", "2"), [[1, 0, 1], [0, 1, 0]]),
        ({"labels": {"feature": CLASS_LABEL, "_type": "List"}}, [[0, 1], [1]], ("dog, hound", "dog"), [[1, 1], [0, 1]]),
    ],
)
def test_parquet_file_supports_string_vector_and_list_labels(tmp_path, features, labels, classes, expected):
    write_parquet(tmp_path / "data.parquet", IMAGES[:2], features, labels=labels)
    source = data.open_source(tmp_path / "data.parquet")
    assert source.classes == classes
    assert source.labels.tolist() == expected


def test_label_column_selects_among_parquet_class_labels(tmp_path):
    features = {"coarse_label": CLASS_LABEL, "fine_label": {"names": ["x", "y"], "_type": "ClassLabel"}}
    write_parquet(tmp_path / "data.parquet", IMAGES[:2], features, coarse_label=[0, 0], fine_label=[1, 0])
    with pytest.raises(UserError, match=r"data\.label_column .* coarse_label, fine_label"):
        data.open_source(tmp_path)
    assert data.open_source(tmp_path, data.SourceOptions(label_column="fine_label")).labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": LABELS + 1}, r"\[0, 1\] .* labels\[1\]=2"),
        ({"labels": LABELS - 1}, r"labels\[0\]=-1"),
        ({"labels": LABELS[:5]}, r"6 images .* \(5,\)"),
        ({"labels": LABELS[:, None]}, r"got \(6, 1\)"),
        ({"labels": LABELS.astype(float)}, "dtype float64"),
        ({"labels": np.full((6, 2), 2)}, "0 or 1, got 2"),
        ({"images": IMAGES / 255}, "uint8 .* float64"),
        ({"images": GREY_IMAGES}, r"shape \(6, 8, 8\)"),
        ({"images": IMAGES.transpose(0, 3, 1, 2)}, r"shape \(6, 3, 8, 8\)"),
        ({"classes": ("a", "a")}, "'a' more than once"),
    ],
)
def test_dataset_rejects_invalid_arrays(arguments, message):
    with pytest.raises(UserError, match=message):
        data.Dataset(**{"images": IMAGES, "labels": LABELS, "classes": ("a", "b")} | arguments)
