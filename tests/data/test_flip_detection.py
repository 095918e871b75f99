import numpy as np
import pytest
from PIL import Image, ImageDraw

from kd_jax import data
from kd_jax.data.flip_detection import decide_flip
from kd_jax.data.flip_features import compute_flip_features

IMAGE_SIZE = 24


def create_textures(image_count, rng, colour=60):
    """Returns smooth random images whose distribution is mirror-symmetric."""
    coarse_images = (rng.normal(colour, 25, (image_count, 6, 6, 3))).clip(0, 255).astype(np.uint8)
    return np.stack([np.asarray(Image.fromarray(image).resize((IMAGE_SIZE, IMAGE_SIZE))) for image in coarse_images])


def create_arrows(image_count, direction, rng, max_shift=0, noise_std=0, is_textured=False):
    """Returns arrows that point left if `direction` is -1, and right if it is 1."""
    images = []
    for background in create_textures(image_count, rng) * is_textured:
        image = Image.fromarray(background)
        x, y = IMAGE_SIZE // 2 + rng.integers(-max_shift, max_shift + 1, 2)
        colour = tuple(rng.integers(150, 256, 3).tolist())
        ImageDraw.Draw(image).line([(x - 6 * direction, y), (x, y)], colour, 3)
        ImageDraw.Draw(image).polygon([(x + 6 * direction, y), (x, y - 5), (x, y + 5)], colour)
        images.append(rng.normal(np.asarray(image), noise_std))
    return np.clip(images, 0, 255).astype(np.uint8)


def create_dataset(**images_by_class):
    labels = np.repeat(np.arange(len(images_by_class)), [len(images) for images in images_by_class.values()])
    return data.Dataset(np.concatenate(list(images_by_class.values())), labels, tuple(images_by_class))


def create_texture_classes(class_count, image_count, rng):
    return {
        f"texture{index}": create_textures(image_count, rng, rng.uniform(50, 90, 3)) for index in range(class_count)
    }


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    "arrow_options", [{}, {"noise_std": 60}, {"max_shift": 5}, {"max_shift": 5, "noise_std": 15, "is_textured": True}]
)
def test_decide_flip_rejects_left_and_right_arrows(arrow_options, rng):
    dataset = create_dataset(
        left=create_arrows(20, -1, rng, **arrow_options), right=create_arrows(20, 1, rng, **arrow_options)
    )
    assert not decide_flip(dataset).preserves_label


def test_decide_flip_detects_hue_arrows_on_high_contrast_background(rng):
    def create_images(direction):
        is_arrow = create_arrows(20, direction, rng, max_shift=5) > 0
        backgrounds = rng.integers(256, size=(20, IMAGE_SIZE // 3, IMAGE_SIZE // 3, 1)).repeat(3, 1).repeat(3, 2)
        return np.where(is_arrow, rng.integers(90, 166, (20, 1, 1, 3)), backgrounds).astype(np.uint8)

    assert not decide_flip(create_dataset(left=create_images(-1), right=create_images(1))).preserves_label


def test_decide_flip_finds_one_mirror_pair_among_many_classes(rng):
    left_arrows, right_arrows = (
        create_arrows(20, direction, rng, max_shift=4, is_textured=True) for direction in (-1, 1)
    )
    decision = decide_flip(create_dataset(left=left_arrows, **create_texture_classes(20, 12, rng), right=right_arrows))
    assert set(decision.mirror_classes) == {"left", "right"}


def test_decide_flip_finds_mirror_images_that_are_subset_of_class(rng):
    other_images = np.concatenate([create_arrows(20, 1, rng, 2), create_arrows(20, 1, rng, 2).transpose(0, 2, 1, 3)])
    assert decide_flip(create_dataset(other=other_images, left=create_arrows(20, -1, rng, 2))).mirror_classes == (
        "left",
        "other",
    )


def test_decide_flip_accepts_class_with_fixed_orientation(rng):
    dataset = create_dataset(arrow=create_arrows(40, 1, rng, is_textured=True), texture=create_textures(40, rng))
    assert decide_flip(dataset).preserves_label


@pytest.mark.parametrize(("class_count", "image_count"), [(1, 5), (3, 1), (2, 2), (2, 5), (10, 3), (3, 30)])
def test_decide_flip_accepts_symmetric_classes(class_count, image_count, rng):
    datasets = [create_dataset(**create_texture_classes(class_count, image_count, rng)) for _ in range(2)]
    assert [decide_flip(dataset).preserves_label for dataset in datasets] == [True, True]


def test_decide_flip_accepts_constant_images():
    images = np.zeros((10, 5, 7, 1), np.uint8)
    assert decide_flip(create_dataset(first=images, second=images)).preserves_label


@pytest.mark.parametrize(("label_names", "expected"), [(("red", "left"), False), (("red", "arrow"), True)])
def test_decide_flip_tests_each_label_of_multi_label_data(label_names, expected, rng):
    arrows = [create_arrows(25, direction, rng, max_shift=3, is_textured=True) for direction in (-1, 1)]
    images = np.concatenate([*arrows, create_textures(25, rng)])
    labels = {"left": np.arange(75) < 25, "arrow": np.arange(75) < 50, "red": rng.random(75) < 0.5}
    images[labels["red"], :3, :, 0] = 255
    dataset = data.Dataset(
        images, np.stack([labels[label_name] for label_name in label_names], 1).astype(np.uint8), label_names
    )
    assert decide_flip(dataset).preserves_label == expected


def test_flip_decision_describes_its_evidence(rng):
    left_arrows = create_arrows(10, -1, rng)
    assert str(decide_flip(create_dataset(left=left_arrows, right=left_arrows[:, :, ::-1]))) == (
        "Horizontal flips change the label: 10 of 10 images of 'left' are classified as 'right' when mirrored, "
        "and 0 when not."
    )


@pytest.mark.parametrize(
    ("image_counts", "expected"),
    [
        ((4, 4), "the classes have too few images to test for mirror images, which needs 5 per class"),
        ((5, 5), "no class was found to be the mirror image of another"),
        (
            (6, 6, 3),
            "no class was found to be the mirror image of another, "
            "but some classes have too few images to test for mirror images, which needs 6 per class",
        ),
    ],
)
def test_flip_decision_reports_classes_with_too_few_images(image_counts, expected, rng):
    images_by_class = {str(index): create_textures(image_count, rng) for index, image_count in enumerate(image_counts)}
    assert decide_flip(create_dataset(**images_by_class)).reason == expected


def test_mirrored_features_equal_features_of_mirrored_images(rng):
    images = rng.integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    np.testing.assert_allclose(
        compute_flip_features(images)[1], compute_flip_features(images[:, :, ::-1])[0], atol=1e-3
    )
