"""Few-shot segmentation, through the recipe and the commands, and the masks that it trains on."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from kd_jax import data, inference, meta, models, recipes, zoo
from kd_jax.data import masks
from kd_jax.errors import UserError
from kd_jax.models.dinov2 import Dinov2

CLASS_NAMES = ["background", *"abcdefgh"]
CLASS_COLOURS = np.uint8(
    [
        [20, 20, 20],
        [250, 0, 0],
        [0, 250, 0],
        [0, 0, 250],
        [250, 250, 0],
        [0, 250, 250],
        [250, 0, 250],
        [250, 250, 250],
        [250, 120, 0],
    ]
)
SETTINGS = {"data.size": 20, "model": "small_4", "frozen": False, "episodes": 40}


@pytest.fixture(scope="module")
def squares_directory(tmp_path_factory):
    """A source of images with two squares each. The colour of a square determines its class."""
    source_directory, rng = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    for directory_name in ("images", "masks"):
        (source_directory / directory_name).mkdir()
    for index in range(100):
        mask = np.zeros((16, 24), np.uint8)
        for label, offset in zip(rng.permutation(8)[:2] + 1, (0, 12)):
            top, left = rng.integers(8), offset + rng.integers(4)
            mask[top : top + 8, left : left + 8] = label
        Image.fromarray(CLASS_COLOURS[mask]).save(source_directory / f"images/{index}.png")
        palette_image = Image.fromarray(mask)
        palette_image.putpalette(CLASS_COLOURS[::-1].tobytes())
        palette_image.save(source_directory / f"masks/{index}.png")
    (source_directory / "classes.txt").write_text("\n".join(CLASS_NAMES))
    return source_directory


@pytest.fixture(scope="module")
def segmenter_run(squares_directory, tmp_path_factory):
    """The directory, results and training labels of a run on fold 1, where the class "absent" has no image."""
    parent_directory, training_labels, meta_train = tmp_path_factory.mktemp("segmenter"), [], meta.meta_train
    source_directory = shutil.copytree(squares_directory, parent_directory / "data")
    (source_directory / "classes.txt").write_text("\n".join([*CLASS_NAMES, "absent"]))

    def record_meta_train(learner, episodes, *args, **kwargs):
        training_labels.extend(episodes.mask_values)
        return meta_train(learner, episodes, *args, **kwargs)

    settings = SETTINGS | {"data.source": source_directory, "fold": 1, "train.steps": 150, "train.optimizer": "adamw"}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(meta, "meta_train", record_meta_train)
        run_results = recipes.run("few_shot_segmentation", parent_directory / "run", settings)
    return SimpleNamespace(
        directory=parent_directory / "run",
        source=source_directory,
        results=run_results,
        training_labels=training_labels,
    )


def test_segmenter_outperforms_both_baselines(segmenter_run):
    metrics = segmenter_run.results["metrics"]
    assert metrics["miou"] > max(metrics["copy_mask_miou"], metrics["all_foreground_miou"]) + 0.1


def test_training_excludes_the_classes_of_the_fold(segmenter_run):
    assert segmenter_run.training_labels == [1, 3, 4, 5, 7, 8]


def test_class_with_too_few_images_is_dropped_and_reported(segmenter_run):
    assert "Excluded absent" in segmenter_run.results["notes"][1]


def test_requested_test_class_with_too_few_images_is_rejected(segmenter_run, tmp_path):
    settings = SETTINGS | {"data.source": segmenter_run.source, "data.test_classes": "a,absent"}
    with pytest.raises(UserError, match="'absent' of the test data has too few"):
        recipes.run("few_shot_segmentation", tmp_path, settings)


def test_predict_writes_the_mask_at_the_query_size(segmenter_run, squares_directory, tmp_path):
    for directory_name in ("images", "masks"):
        (tmp_path / "support" / directory_name).mkdir(parents=True)
    shutil.copy(squares_directory / "images/0.png", tmp_path / "support/images")
    labels = np.asarray(Image.open(squares_directory / "masks/0.png"))
    expected = labels == labels.max()
    Image.fromarray(expected).save(tmp_path / "support/masks/0.png")
    Image.open(squares_directory / "images/0.png").resize((72, 48), Image.Resampling.NEAREST).save(
        tmp_path / "query.png"
    )

    (record,) = inference.predict(
        segmenter_run.directory, tmp_path / "query.png", support=tmp_path / "support", output=tmp_path / "output"
    )

    mask = np.asarray(Image.open(record["mask"]))
    assert mask.shape == (48, 72)
    assert np.mean((mask[1::3, 1::3] == 255) == expected) > 0.85


@pytest.fixture(scope="module")
def multi_class_support_directory(squares_directory, tmp_path_factory):
    """One image of `squares_directory`, which contains two classes."""
    support_directory = tmp_path_factory.mktemp("support")
    for directory_name in ("images", "masks"):
        (support_directory / directory_name).mkdir()
        shutil.copy(squares_directory / directory_name / "0.png", support_directory / directory_name)
    shutil.copy(squares_directory / "classes.txt", support_directory)
    return support_directory


class PixelBackbone(models.Network):
    """Every feature map is the normalized image."""

    def blocks(self):
        return [lambda x, train: x] * 3


@pytest.fixture
def support_options(multi_class_support_directory, monkeypatch):
    """The options of `predict` and `evaluate` for a `PixelBackbone`, which every hub name then refers to."""
    backbone = zoo.Model(PixelBackbone(), {"params": {}}, zoo.Preprocessing(data.Geometry(8, 8, 3)))
    monkeypatch.setattr(zoo, "import_pretrained", lambda source: backbone)
    return {"support": multi_class_support_directory, "image_size": 20}


def test_predict_segments_each_class_without_training(support_options, tmp_path):
    expected = np.asarray(Image.open(support_options["support"] / "masks/0.png"))[:, ::-1]
    records = list(inference.predict("owner/backbone", CLASS_COLOURS[expected], output=tmp_path, **support_options))
    expected_objects = [(CLASS_NAMES[label], label) for label in np.unique(expected)[1:]]
    assert [(record["label"], record["value"]) for record in records] == expected_objects
    np.testing.assert_array_equal(Image.open(records[0]["mask"]), expected)


def test_evaluate_with_support_averages_the_iou_of_each_class(support_options, tmp_path):
    source = shutil.copytree(support_options["support"], tmp_path / "source")
    labels = np.asarray(Image.open(source / "masks/0.png"))[:, ::-1]
    Image.fromarray(CLASS_COLOURS[labels]).save(source / "images/0.png")
    # The first class is annotated exactly, and the second in only 56 of its 64 pixels.
    mask = labels.copy()
    mask.flat[np.flatnonzero(mask == mask.max())[:8]] = 0
    Image.fromarray(mask).save(source / "masks/0.png")
    assert inference.evaluate("owner/backbone", source, **support_options)["miou"] == pytest.approx((1 + 56 / 64) / 2)


def test_one_way_segmenter_merges_the_classes_of_the_support_set(multi_class_support_directory, tmp_path):
    fixture_run_directory = Path(__file__).parents[1] / "fixtures/format1/segmenter"
    (record,) = inference.predict(
        fixture_run_directory,
        multi_class_support_directory / "images",
        support=multi_class_support_directory,
        output=tmp_path,
    )
    assert set(np.unique(Image.open(record["mask"]))) <= {0, 255}
    assert list(record) == ["path", "mask", "coverage"]


def test_pascal_5i_tests_on_the_voc_validation_list(squares_directory, tiny_model_name, tmp_path):
    voc_directory = tmp_path / "voc"
    shutil.copytree(squares_directory / "images", voc_directory / "JPEGImages")
    shutil.copytree(squares_directory / "masks", voc_directory / "SegmentationClass")
    (voc_directory / "ImageSets/Segmentation").mkdir(parents=True)
    (voc_directory / "ImageSets/Segmentation/val.txt").write_text("\n".join(map(str, range(40))))
    settings = {"data.source": voc_directory, "data.size": 8, "model": tiny_model_name, "episodes": 4, "report": False}
    run_results = recipes.run("pascal_5i", tmp_path / "run", settings | {"train.steps": 2, "data.augment": "none"})
    images = data.open_segmentation_source(voc_directory).images
    is_training_image = data.match_image_hashes(images, np.load(tmp_path / "run/trained_on.npy"))
    assert is_training_image.tolist() == [int(Path(image_path).stem) >= 40 for image_path in images.files]
    assert "episodes of aeroplane, bicycle, bird, boat, bottle." in run_results["notes"][0]


def test_voc_source_takes_its_validation_split_and_masks_from_voc(tmp_path):
    directory_stems = {"JPEGImages": "abcd", "SegmentationClass": "bc", "SegmentationClassAug": "ab"}
    for directory_name, stems in directory_stems.items():
        (tmp_path / directory_name).mkdir()
        for stem in stems:
            Image.new("L", (2, 2)).save(tmp_path / directory_name / f"{stem}.png")
    (tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    (tmp_path / "ImageSets/Segmentation/val.txt").write_text("b\n")
    source = data.open_segmentation_source(tmp_path)
    assert {
        Path(mask_path).relative_to(tmp_path).as_posix(): split
        for mask_path, split in zip(source.masks, source.images.splits)
    } == {
        "SegmentationClassAug/a.png": "train",
        "SegmentationClass/b.png": "val",
        "SegmentationClass/c.png": "train",
    }


@pytest.mark.parametrize(("min_area", "expected"), [(0.01, [True, False, False]), (0, [True, True, False])])
def test_class_presence_requires_min_area(min_area, expected):
    mask = (np.arange(400) == 0).astype(np.uint8).reshape(1, 20, 20)
    assert data.compute_class_presence(mask, 3, min_area)[0].tolist() == expected


def test_transformer_input_size_is_a_multiple_of_its_patch_size(squares_directory, tmp_path):
    zoo.save(zoo.create(Dinov2(width=64, depth=3), zoo.Preprocessing(data.Geometry(14, 14, 3))), tmp_path / "backbone")
    settings = {
        "data.source": squares_directory,
        "data.size": 40,
        "model": tmp_path / "backbone",
        "method": "patch_ridge",
    }
    recipes.run("few_shot_segmentation", tmp_path / "run", settings | {"episodes": 4, "report": False})
    assert meta.load(tmp_path / "run").preprocessing.geometry.shape == (28, 42, 3)


@pytest.mark.parametrize("mode", ["L", "P", "RGB"])
@pytest.mark.parametrize(
    ("pixels", "is_binary", "expected"),
    [
        ([0, 255, 255], True, [0, 1, 1]),
        ([0, 1, 255], True, [0, 1, 255]),
        ([0, 15, 255], True, [0, 1, 255]),
        ([0, 1, 2], True, [0, 1, 1]),
        ([3, 250, 9], True, [0, 1, 0]),
        ([0, 7, 255], False, [0, 7, 255]),
    ],
)
def test_read_mask_returns_class_indices(tmp_path, mode, pixels, is_binary, expected):
    Image.fromarray(np.uint8([pixels])).convert(mode).save(tmp_path / "mask.png")
    assert masks.read_mask(tmp_path / "mask.png", (1, 3), (1, 3), is_binary).tolist() == [expected]


def test_read_mask_rejects_a_size_mismatch(tmp_path):
    Image.new("L", (3, 1)).save(tmp_path / "mask.png")
    with pytest.raises(UserError, match="its size"):
        masks.read_mask(tmp_path / "mask.png", (2, 3), (1, 3), True)


def test_mask_episode_targets_one_class_in_distinct_images(squares_directory):
    source, shape = data.open_segmentation_source(squares_directory), data.EpisodeShape(1, 2, 1)
    labels = source.read_masks(data.Geometry(16, 24))[:]
    class_index = data.ClassIndex.create([np.flatnonzero(data.compute_class_presence(labels, 9)[:, 3])], ["c"], shape)
    classes, indices = data.sample_episode_indices(class_index, 50, shape, 0)
    episodes = data.MaskEpisodes(class_index, None, np.uint8([3])).assemble_episodes(
        classes, (indices, labels[indices]), shape
    )
    assert (episodes.support != episodes.queries).all()
    np.testing.assert_array_equal(episodes.query_targets, labels[episodes.queries] == 3)
