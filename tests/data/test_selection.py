"""Selection of classes, splits, batches and episodes."""

import shutil

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kd_jax import data
from kd_jax.data import image_cache
from kd_jax.data.class_splits import get_fold_classes, split_classes
from kd_jax.data.image_hashes import compute_byte_hashes
from kd_jax.errors import UserError

DIGITS = data.open_source("digits")


def create_source(image_ids, labels, splits=None):
    """Returns a source of 1x1 images. Images with the same ID are duplicates."""
    return data.create_array_source("arrays", np.array(image_ids, np.uint8).reshape(-1, 1, 1), labels, splits)


@given(st.integers(1, 100), st.sampled_from([None, 0.0, 0.3]), st.integers(0, 99))
def test_split_source_returns_disjoint_splits_with_per_class_labelled_images(per_class, validation, seed):
    split_indices = data.split_source(DIGITS, per_class=per_class, validation=validation, seed=seed)
    indices = np.concatenate([split_indices.train, split_indices.val, split_indices.test])
    assert len(set(indices)) == len(indices)
    assert (np.bincount(DIGITS.labels[np.concatenate([split_indices.train, split_indices.val])]) == per_class).all()
    assert len(set(DIGITS.labels[split_indices.train])) == 10


@pytest.mark.parametrize(("per_class", "expected_count"), [(39, 0), (40, 40)])
def test_split_source_samples_validation_split_only_with_at_least_40_images_per_class(per_class, expected_count):
    assert len(data.split_source(DIGITS, per_class=per_class).val) == expected_count


def test_split_source_reproduces_the_released_splits():
    split_indices = data.split_source(DIGITS, classes=["3", "7"], per_class=3, validation=0.3, test=0.01, seed=5)
    actual = [split_indices.train.tolist(), split_indices.val.tolist(), split_indices.test.tolist()]
    assert actual == [[17, 1200, 1378, 1504], [449, 1304], [61, 477, 1089, 1373]]


def test_split_of_a_class_is_independent_of_the_class_subset():
    full_split_indices, subset_split_indices = (
        data.split_source(DIGITS, classes=classes, seed=3) for classes in ((), ("5:",))
    )
    assert set(subset_split_indices.test) == {index for index in full_split_indices.test if DIGITS.labels[index] >= 5}


def test_class_subset_is_relabelled_from_zero():
    split_indices = data.split_source(DIGITS, classes=["5:"])
    assert split_indices.classes == tuple("56789")
    np.testing.assert_array_equal(split_indices.read().train.labels, DIGITS.labels[split_indices.train] - 5)


@pytest.mark.parametrize(
    ("parameter_name", "invalid_value"), [("test", 1.0), ("validation", -0.1), ("per_class", -1), ("ways", 11)]
)
def test_split_source_error_names_parameter_and_value(parameter_name, invalid_value):
    with pytest.raises(UserError, match=f"^{parameter_name} .* got {invalid_value}"):
        data.split_source(DIGITS, **{parameter_name: invalid_value})


def test_find_disjoint_indices_excludes_copies_of_reserved_images(tmp_path, write_image_directory):
    labelled_source = data.open_source(write_image_directory(tmp_path / "labelled", "01", 3))
    shutil.copytree(tmp_path / "labelled", tmp_path / "unlabelled/copies")
    write_image_directory(tmp_path / "unlabelled/new", "2", 3)
    source = data.open_unlabelled(tmp_path)
    actual = [source.files[index] for index in data.find_disjoint_indices(source, labelled_source, np.arange(6))]
    assert actual == data.find_images(tmp_path / "unlabelled/new")


@given(st.integers(0, 99), st.sampled_from([1, 2, 3]))
def test_sampled_splits_share_no_duplicate_images(seed, copy_count):
    image_ids = np.repeat(np.arange(40), copy_count)
    split_indices = data.split_source(create_source(image_ids, image_ids % 2), validation=0.1, test=0.1, seed=seed)
    train_ids, val_ids, test_ids = (
        set(image_ids[indices]) for indices in (split_indices.train, split_indices.val, split_indices.test)
    )
    assert min(len(val_ids), len(test_ids)) > 0
    assert len(train_ids | val_ids | test_ids) == len(train_ids) + len(val_ids) + len(test_ids)


def test_sampled_splits_share_no_duplicates_across_file_formats(tmp_path, write_image_directory):
    for path in list(write_image_directory(tmp_path, "01").rglob("*.png")):
        with Image.open(path) as image:
            image.save(path.with_suffix(".bmp"))
    train_images, _, test_images = (
        {image.tobytes() for image in split.images} for split in data.load(tmp_path, test=0.3)
    )
    assert test_images
    assert train_images.isdisjoint(test_images)


def test_split_source_recognizes_the_byte_hashes_of_a_released_teacher():
    source = create_source(range(10), np.arange(10) % 2)
    assert data.split_source(source, known=compute_byte_hashes(source)[:8]).test.tolist() == [8, 9]


def test_duplicate_mask_marks_copies_in_the_test_split_of_the_source():
    source = create_source([10, 20, 20, 30, 40], [0, 1, 1, 0, 1], ["train"] * 2 + ["test"] * 3)
    split_indices = data.split_source(source)
    assert split_indices.test.tolist() == [2, 3, 4]
    assert split_indices.compute_test_duplicate_mask().tolist() == [True, False, False]
    assert split_indices.compute_test_duplicate_mask(data.compute_image_hashes(source)[4:]).tolist() == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize("arguments", [{}, {"seed": 1}, {"per_class": 50}, {"test": 0.0}])
def test_split_source_excludes_teacher_training_images_from_held_out_splits(arguments):
    teacher_indices = data.split_source(DIGITS).train
    split_indices = data.split_source(DIGITS, known=data.compute_image_hashes(DIGITS)[teacher_indices], **arguments)
    assert len(split_indices.val) >= 50
    assert {*split_indices.val, *split_indices.test}.isdisjoint(teacher_indices)


def test_select_evaluation_indices_excludes_training_images():
    training_hashes = data.compute_image_hashes(DIGITS)[:1700]
    actual = data.select_evaluation_indices(DIGITS, DIGITS.classes, training_hashes)
    np.testing.assert_array_equal(actual, np.arange(1700, len(DIGITS)))


@pytest.mark.parametrize(
    "class_list_text",
    ["cat\nDog house\n", "\ufeffCAT\r\n\r\n dog house \r\n", '# Pets\ncat;"Dog house";\n', "class\nDog\xa0house,cat"],
)
def test_choose_classes_reads_class_list_variants(tmp_path, class_list_text):
    (tmp_path / "list.txt").write_bytes(class_list_text.encode())
    assert data.choose_classes(("ant", "cat", "Dog house"), [tmp_path / "list.txt"]) == ("cat", "Dog house")


@pytest.mark.parametrize(
    ("selector", "expected"),
    [("vinyals_test", ("ULOG/0",)), ("Greek", ("Greek/0", "Greek/1")), ("vinyals_train[:1]", ("Greek/0",))],
)
def test_choose_classes_selects_alphabets_and_published_splits(selector, expected):
    assert data.choose_classes(("Greek/0", "Greek/1", "ULOG/0"), [selector]) == expected


@pytest.mark.parametrize("selections", [((), (), ()), (("0:6",), (), ()), ((), (), ("1", "2", "3"))])
def test_split_classes_partitions_the_classes(selections):
    _, class_splits = split_classes(DIGITS, selections, 3, 0)
    assert sorted(class_name for class_names in class_splits for class_name in class_names) == list(DIGITS.classes)
    assert len(class_splits[2]) >= 3


@pytest.mark.parametrize(("rule", "expected"), [("interleaved", ("b", "f")), ("consecutive", ("c", "d"))])
def test_get_fold_classes_applies_fold_rule(rule, expected):
    assert get_fold_classes("abcdefgh", 1, rule) == expected


def test_batches_use_a_different_permutation_in_each_epoch():
    batches = data.Batches(np.arange(10), 4, seed=1)
    first_epoch, second_epoch = batches.get_indices(0, 5).reshape(2, 10).tolist()
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(10))
    assert first_epoch != second_epoch


def test_batch_depends_only_on_the_seed_and_step():
    batches = data.Batches(np.arange(10), 4, seed=1)
    np.testing.assert_array_equal(batches.get_indices(3, 1), batches.get_indices(0, 5)[3:4])


def test_streamed_batches_equal_in_memory_batches(monkeypatch):
    in_memory_dataset = data.load("digits").train
    monkeypatch.setenv("KD_JAX_MEMORY_MB", "0")
    monkeypatch.setattr(image_cache, "_BLOCK_BYTES", 500)
    monkeypatch.setattr(image_cache, "_SHARD_BYTES", 40_000)
    streamed_dataset = data.load("digits").train
    assert isinstance(streamed_dataset.images, data.LazyArray)
    indices = data.Batches(streamed_dataset.images, 32).get_indices(5, 7).ravel()
    np.testing.assert_array_equal(streamed_dataset.images[indices], in_memory_dataset.images[indices])


def test_cifar_augmentation_translates_by_integer_offsets_up_to_four():
    images = np.zeros((400, 32, 32, 1), np.uint8)
    images[:, 10, 10] = 255
    indices, rows, columns, _ = np.asarray(jax.jit(data.AUGMENTATIONS["cifar"])(images, jax.random.key(0))).nonzero()
    assert indices.tolist() == list(range(400))
    assert set(rows) == set(range(6, 15))
    assert set(columns) == {*range(6, 15), *range(17, 26)}


GEOMETRIC_AUGMENT = data.Augment(shift=0.1, zoom=(1.0, 1.4), rotate=30, flip=True)


@pytest.fixture(scope="module")
def augmented_rectangles():
    """Rectangular masks, and the augmented images and masks."""
    masks = np.zeros((8, 32, 32), np.uint8)
    masks[:, 8:20, 6:14] = 1
    augment = jax.jit(GEOMETRIC_AUGMENT.apply_with_masks, static_argnums=3)
    return masks, *map(np.asarray, augment(255 * masks[..., None], masks, jax.random.key(0), 255))


def test_augment_transforms_masks_with_their_images(augmented_rectangles):
    masks, images, augmented_masks = augmented_rectangles
    assert np.mean((images[..., 0] > 0.5) != (augmented_masks == 1)) < 0.005
    assert np.mean((augmented_masks == 1) != masks) > 0.05


def test_augment_is_independent_of_the_image_size(augmented_rectangles):
    masks, images, _ = augmented_rectangles
    upsampled_images = jax.jit(GEOMETRIC_AUGMENT)(255 * masks.repeat(2, 1).repeat(2, 2)[..., None], jax.random.key(0))
    assert abs(np.asarray(upsampled_images).reshape(8, 32, 2, 32, 2, 1).mean((2, 4)) - images).mean() < 0.005


EPISODE_LABELS = np.repeat(np.arange(4), [5, 9, 5, 7])
EPISODE_SHAPE = data.EpisodeShape(3, 2, 3)


@pytest.fixture(scope="module")
def class_index():
    dataset = data.Dataset(np.zeros((len(EPISODE_LABELS), 1, 1, 1), np.uint8), EPISODE_LABELS, tuple("abcd"))
    return data.ClassIndex.from_dataset(dataset, EPISODE_SHAPE)


def test_episodes_sample_each_class_without_replacement(class_index):
    classes, indices = data.sample_episode_indices(class_index, 200, EPISODE_SHAPE, seed=0)
    assert {len(set(episode.ravel())) for episode in indices} == {15}
    assert (EPISODE_LABELS[indices] == classes[..., None]).all()
    assert set(indices.ravel()) == set(range(len(EPISODE_LABELS)))


def test_episode_targets_identify_the_class_of_each_query(class_index):
    classes, indices = data.sample_episode_indices(class_index, 200, EPISODE_SHAPE, seed=0)
    episode = data.ClassEpisodes(class_index, EPISODE_LABELS).assemble_episodes(
        classes, EPISODE_LABELS[indices], EPISODE_SHAPE
    )
    np.testing.assert_array_equal(np.take_along_axis(classes, episode.query_targets.argmax(-1), 1), episode.queries)


@pytest.mark.parametrize(
    ("shape", "message"), [((2, 1, 2), "class 'b' .* images, 2"), ((3, 1, 1), "2 classes, too few")]
)
def test_class_index_rejects_episode_shape_larger_than_dataset(shape, message):
    with pytest.raises(UserError, match=message):
        data.ClassIndex.create([np.arange(5), np.arange(2)], "ab", data.EpisodeShape(*shape))
