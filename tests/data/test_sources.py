"""Detection of directory layouts."""

import os
import shutil
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from kd_jax import data
from kd_jax.errors import UserError

GREYSCALE_GEOMETRY = data.Geometry(8, 8, 1)


def write_images(source_directory, *relative_paths):
    """Writes a distinct 8x8 image at each relative path."""
    for relative_path in relative_paths:
        (source_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(
            np.random.default_rng(zlib.crc32(relative_path.encode())).integers(0, 256, (8, 8), np.uint8)
        ).save(source_directory / relative_path)


def write_files(source_directory, files):
    for relative_path, file_text in files.items():
        (source_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (source_directory / relative_path).write_text(file_text)


def list_examples(source_directory, **options):
    """Returns the (class, split) of each relative image path."""
    source = data.open_source(source_directory, data.SourceOptions(**options))
    return {
        os.path.relpath(file, source_directory): (source.classes[label], split)
        for file, label, split in zip(source.files, source.labels, source.splits)
    }


def load_pixels(source_directory):
    return data.cache_decoded_images(data.open_source(source_directory), GREYSCALE_GEOMETRY)[:]


def test_open_source_skips_hidden_and_non_image_files(tmp_path):
    write_images(tmp_path, "cat/0.png", "train/0.PNG")
    ignored_files = ("__MACOSX/train/._0.png", ".cache/x.png", "train/._1.png", "train/notes.txt", "train/Thumbs.db")
    write_files(tmp_path, dict.fromkeys(ignored_files, "not an image"))
    (tmp_path / "train/loop").symlink_to(tmp_path / "train")
    assert list_examples(tmp_path) == {"cat/0.png": ("cat", "train"), "train/0.PNG": ("train", "train")}


def test_open_source_normalizes_unicode_class_names(tmp_path):
    write_images(tmp_path, unicodedata.normalize("NFD", "café au lait/0.png"), "猫/0.png")
    assert data.open_source(tmp_path).classes == ("café au lait", "猫")


def test_open_source_descends_into_wrapper_directories(tmp_path):
    write_images(tmp_path, "archive/photos/cat/0.png", "archive/photos/dog/0.png")
    assert data.open_source(tmp_path).classes == ("cat", "dog")


@pytest.mark.parametrize(
    "directory_patterns",
    [
        ("Train/{}", "TEST/{}"),
        ("training_set/{}", "test_set/{}"),
        ("train_data/{}", "test_data/{}"),
        ("TrainSet/{}", "testset/{}"),
        ("train2017/{}", "eval/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("train/images/{}", "test/images/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_open_source_detects_split_directories(tmp_path, directory_patterns):
    expected = {
        f"{directory_pattern.format(class_name)}/0.png": (class_name, split)
        for directory_pattern, split in zip(directory_patterns, ("train", "test"))
        for class_name in ("cat", "dog")
    }
    write_images(tmp_path, *expected)
    assert list_examples(tmp_path) == expected


def test_open_source_warns_about_images_outside_the_splits(tmp_path):
    write_images(tmp_path, "seg_train/a/0.png", "seg_train/b/0.png", "seg_test/a/0.png", "seg_pred/seg_pred/0.png")
    source = data.open_source(tmp_path)
    assert source.split_counts == {"train": 2, "test": 1}
    assert "seg_pred" in source.warnings[0]


def test_open_source_keeps_classes_whose_names_contain_split_words(tmp_path):
    write_images(tmp_path, "toy_train/red/0.png", "test_tube/glass/0.png", "car/blue/0.png")
    assert data.open_source(tmp_path).classes == ("car", "test_tube", "toy_train")


SIBLING_IMAGES = [f"{site}/{name}/0.png" for site in ("north", "south") for name in ("cat", "dog")]


@pytest.mark.parametrize(
    ("image_paths", "message"),
    [
        (SIBLING_IMAGES, "data.split_map=north=train,south=test"),
        (["train/cat.0.png", "test/1.png"], "named like splits"),
        (["train_images/0.png", "test_images/1.png"], "named like splits"),
        (["images/0.png", "masks/0.png"], "annotations"),
    ],
)
def test_open_source_rejects_ambiguous_directories_unless_layout_is_set(tmp_path, image_paths, message):
    write_images(tmp_path, *image_paths)
    with pytest.raises(UserError, match=f"{message}.*data.layout=class_directories"):
        data.open_source(tmp_path)
    expected = {image_path: (image_path.partition("/")[0], "train") for image_path in image_paths}
    assert list_examples(tmp_path, layout="class_directories") == expected


def test_split_map_assigns_directories(tmp_path):
    write_images(tmp_path, *SIBLING_IMAGES)
    examples = list_examples(tmp_path, split_map=("north=train", "south=val"))
    assert list(examples.values()) == [("cat", "train"), ("dog", "train"), ("cat", "val"), ("dog", "val")]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"layout": "parkay"}, "data.layout 'parkay'"), ({"split_map": ("a=dev",)}, "data.split_map .* 'a=dev'")],
)
def test_source_options_reject_invalid_values(options, message):
    with pytest.raises(UserError, match=message):
        data.SourceOptions(**options)


def test_load_preserves_predefined_splits(tmp_path):
    image_counts = {"train": 5, "valid": 2, "test": 3}
    write_images(
        tmp_path,
        *(
            f"{split}/{class_name}/{index}.png"
            for split in image_counts
            for class_name in "ab"
            for index in range(image_counts[split])
        ),
    )
    assert [len(split) for split in data.load(tmp_path)] == [10, 4, 6]


def test_load_rejects_class_without_training_images(tmp_path):
    write_images(tmp_path, "train/a/0.png", "test/a/0.png", "test/b/0.png")
    with pytest.raises(UserError, match=r"class 'b' .* no training image"):
        data.load(tmp_path)


def test_open_source_uses_file_stems_as_classes_of_a_flat_directory(tmp_path):
    write_images(tmp_path, "cat.png", "sea lion.jpg")
    assert list_examples(tmp_path) == {"cat.png": ("cat", "train"), "sea lion.jpg": ("sea lion", "train")}


def test_load_rejects_a_flat_directory(tmp_path):
    write_images(tmp_path, "cat.0.png", "cat.1.png")
    with pytest.raises(UserError, match="no class directories"):
        data.load(tmp_path)


@pytest.mark.parametrize("run_directory", [".", "run", "runs/first"])
@pytest.mark.parametrize(
    "output_files",
    [
        (".lock",),
        (".lock", "stages/0a/result/stage.json"),
        ("results.json", "config.json", "metrics.jsonl", "model/model.json", "stages/0a/lock", "tensorboard/events"),
    ],
    ids=["started", "unfinished", "finished"],
)
def test_open_source_ignores_run_directories(tmp_path, run_directory, output_files):
    write_images(tmp_path, "cat/0.png", "dog/0.png")
    write_files(tmp_path / run_directory, dict.fromkeys(output_files, "{}"))
    assert data.open_source(tmp_path).classes == ("cat", "dog")


def test_open_source_keeps_classes_named_like_run_outputs(tmp_path):
    write_images(tmp_path, "model/0.png", "stages/0.png")
    assert data.open_source(tmp_path).classes == ("model", "stages")


def test_open_source_reads_omniglot_characters_as_classes(tmp_path):
    write_images(
        tmp_path,
        *(
            f"images_{character_path}/0.png"
            for character_path in ("background/Greek/0", "background/Greek/1", "evaluation/ULOG/0")
        ),
    )
    assert data.open_source(tmp_path).classes == ("Greek/0", "Greek/1", "ULOG/0")


def test_image_cache_names_every_unreadable_image(tmp_path):
    write_images(tmp_path, "a/0.png", "b/0.png")
    (tmp_path / "a/truncated.png").write_bytes((tmp_path / "a/0.png").read_bytes()[:60])
    (tmp_path / "b/phone.heic").write_bytes(b"ftypheic")
    with pytest.raises(UserError, match=r"truncated\.png.*phone\.heic"):
        load_pixels(tmp_path)


def test_image_cache_detects_a_change_that_preserves_size_and_mtime(tmp_path):
    write_images(tmp_path, "a/0.bmp", "b/0.bmp")
    load_pixels(tmp_path)
    stat_result = os.stat(tmp_path / "b/0.bmp")
    shutil.copyfile(tmp_path / "a/0.bmp", tmp_path / "b/0.bmp")
    os.utime(tmp_path / "b/0.bmp", ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    np.testing.assert_array_equal(*load_pixels(tmp_path))
