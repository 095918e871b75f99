import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from kd_jax import data
from kd_jax.data import randaugment
from kd_jax.errors import UserError

KEY = jax.random.key(0)
MIXING_BATCH_SIZE = 400
# Example i has the value i in channel 0 and i² in channel 1, so two pixel means constrain its targets.
EXAMPLE_VALUES = (np.linspace(0, 1, MIXING_BATCH_SIZE)[:, None] ** [1, 2]).astype(np.float32)
MIXING_AUGMENTS = {
    "mixup": data.Augment(mixup=0.4),
    "cutmix": data.Augment(cutmix=1.0),
    "both": data.Augment(mixup=1.0, cutmix=1.0),
}
# Each operation takes an image and a signed strength in [-1, 1].
PILLOW_OPERATIONS = {
    "brightness": lambda image, strength: ImageEnhance.Brightness(image).enhance(1 + 0.9 * strength),
    "saturation": lambda image, strength: ImageEnhance.Color(image).enhance(1 + 0.9 * strength),
    "contrast": lambda image, strength: ImageEnhance.Contrast(image).enhance(1 + 0.9 * strength),
    "sharpness": lambda image, strength: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * strength),
    "posterize": lambda image, strength: ImageOps.posterize(image, 8 - round(4 * abs(strength))),
    "solarize": lambda image, strength: ImageOps.solarize(image, 255 * (1 - abs(strength))),
    "autocontrast": lambda image, strength: ImageOps.autocontrast(image),
    "equalize": lambda image, strength: ImageOps.equalize(image),
}

mix_batch = jax.jit(data.Augment.mix, static_argnums=0)
apply_colour_operations = jax.jit(randaugment.apply_colour_operations)


def mix_constant_images(method, image_size=6):
    images = np.broadcast_to(EXAMPLE_VALUES[:, None, None], (MIXING_BATCH_SIZE, image_size, image_size, 2))
    return jax.device_get(mix_batch(MIXING_AUGMENTS[method], images, np.eye(MIXING_BATCH_SIZE, dtype=np.float32), KEY))


def create_operations(operation_names, strengths):
    indices = [
        [randaugment.OPERATION_NAMES.index(operation_name)] * len(strengths) for operation_name in operation_names
    ]
    return randaugment.Operations(np.int32(indices), np.float32([strengths] * len(operation_names)))


def create_colour_test_images(channel_count):
    """Returns two low-contrast random images and one constant image."""
    images = np.random.default_rng(0).triangular(30, 170, 230, (3, 32, 40, channel_count)).astype(np.uint8)
    images[2] = 90
    return images


def apply_pillow_operations(pixels, operation_names, strength):
    image = Image.fromarray(pixels.squeeze())
    for operation_name in operation_names:
        image = PILLOW_OPERATIONS[operation_name](image, strength) if operation_name != "identity" else image
    return np.asarray(image).reshape(pixels.shape)


def invert_images(images, key):
    return 1 - images


@pytest.mark.parametrize("method", MIXING_AUGMENTS)
def test_mix_targets_match_pixel_proportions(method):
    images, targets = mix_constant_images(method)
    np.testing.assert_allclose(images.mean((1, 2)), targets @ EXAMPLE_VALUES, atol=1e-5)
    np.testing.assert_allclose(targets.sum(1), 1, atol=1e-6)


def test_mixup_ratios_follow_beta_distribution():
    ratios = np.diagonal(mix_constant_images("mixup")[1])
    assert ratios.mean() == pytest.approx(0.5, abs=0.06)
    assert ratios.var() == pytest.approx(1 / (4 * (2 * 0.4 + 1)), abs=0.015)


def test_cutmix_pastes_one_rectangle_of_the_second_image():
    images, targets = mix_constant_images("cutmix")
    second_indices = (targets - np.eye(len(targets))).argmax(1)
    first_values, second_values = EXAMPLE_VALUES[:, :1, None], EXAMPLE_VALUES[second_indices, :1, None]
    masks = (images[..., 0] - first_values) / (second_values - first_values)
    is_large = np.diagonal(targets) < 0.75
    np.testing.assert_allclose(masks[is_large].max((1, 2)), 1, atol=1e-3)
    np.testing.assert_allclose(masks[is_large], (masks.max(2)[:, :, None] * masks.max(1)[:, None])[is_large], atol=1e-3)


def test_mix_chooses_mixup_or_cutmix_per_example():
    images, _ = mix_constant_images("both")
    is_constant = np.ptp(images, (1, 2))[:, 0] == 0
    assert is_constant.mean() == pytest.approx(0.5, abs=0.08)


def test_mix_is_independent_of_image_size():
    small_images, small_targets = mix_constant_images("both", image_size=6)
    large_images, large_targets = mix_constant_images("both", image_size=18)
    np.testing.assert_allclose(large_targets, small_targets, atol=1e-5)
    np.testing.assert_allclose(large_images.reshape(-1, 6, 3, 6, 3, 2).mean((2, 4)), small_images, atol=1e-5)


def test_mix_returns_inputs_when_disabled():
    images = np.ones((2, 4, 4, 1))
    mixed_images, targets = data.AUGMENTATIONS["cifar"].mix(images, None, KEY)
    assert mixed_images is images
    assert targets is None


@pytest.mark.parametrize(
    ("parameter_name", "invalid_value"), [("mixup", -1.0), ("cutmix", float("nan")), ("randaugment", 31)]
)
def test_augment_rejects_out_of_range_parameter(parameter_name, invalid_value):
    with pytest.raises(UserError, match=f"{parameter_name} must be .* got {invalid_value}"):
        data.Augment(**{parameter_name: invalid_value})


def test_user_function_receives_float_images():
    augment = data.choose_augment(f"{__file__}:invert_images", channels=1)
    np.testing.assert_allclose(augment(np.full((1, 2, 2, 1), 51, np.uint8), KEY), 0.8, atol=1e-6)


def test_augment_rejects_user_function_that_changes_shape():
    augment = data.Augment.create(lambda images, key: images[:, 1:])
    with pytest.raises(UserError, match=r"shape \(1, 2, 2, 1\), got \(1, 1, 2, 1\)"):
        augment(np.zeros((1, 2, 2, 1), np.float32), KEY)


def test_with_masks_rejects_user_function():
    with pytest.raises(UserError, match="invert_images cannot transform segmentation masks"):
        data.Augment.create(invert_images).apply_with_masks(np.zeros((1, 2, 2, 1)), np.zeros((1, 2, 2), int), KEY, 255)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    "operation_names",
    [*((operation_name, "identity") for operation_name in PILLOW_OPERATIONS), ("solarize", "autocontrast")],
    ids="+".join,
)
def test_colour_operations_match_pillow(operation_names, channel_count):
    images, strengths = create_colour_test_images(channel_count), [0.3, -0.7, 0.3]
    actual = apply_colour_operations(np.float32(images / 255), create_operations(operation_names, strengths))
    expected = [apply_pillow_operations(image, operation_names, strength) for image, strength in zip(images, strengths)]
    # Pillow truncates each result to an integer level, and also rounds the baseline of an enhancement.
    tolerance = (
        1e-3 if operation_names[0] in ("posterize", "equalize") or operation_names == ("solarize", "identity") else 1.5
    )
    np.testing.assert_allclose(255 * np.asarray(actual), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("operation_names", "expected"),
    [
        (["shear_x"], (2, 4 + 0.3 * 2)),
        (["shear_y"], (2 + 0.3 * 4, 4)),
        (["translate_x"], (2, 4 + 20 * 150 / 331)),
        (["translate_y"], (2 + 10 * 150 / 331, 4)),
        (["rotate"], (3**0.5 + 2, 2 * 3**0.5 - 1)),
        (["equalize"], (2, 4)),
        (["shear_x", "shear_y"], (3.2, 4 + 0.3 * 3.2)),
    ],
)
def test_transform_coordinates_matches_expected_values(operation_names, expected):
    y, x = randaugment.transform_coordinates(2.0, 4.0, create_operations(operation_names, [1.0]), height=10, width=20)
    assert (y.item(), x.item()) == pytest.approx(expected, abs=1e-5)


def test_sample_operations_is_uniform_over_14_operations():
    operations = jax.jit(randaugment.sample_operations, static_argnums=(1, 2))(KEY, 7000, 9)
    np.testing.assert_allclose(np.bincount(np.ravel(operations.indices)), [1000] * 14, atol=120)
    np.testing.assert_allclose(np.unique(operations.strengths), [-0.3, 0.3], atol=1e-6)


@pytest.fixture(scope="module")
def randaugment_outputs():
    """The outputs of "randaugment" and "cifar" for one key, on images whose only bright region is the mask."""
    masks = np.zeros((64, 16, 16), np.uint8)
    masks[:, 4:12, 3:8] = 1
    augment = data.choose_augment("randaugment", channels=1)

    def apply_augmentations(images):
        crops = data.AUGMENTATIONS["cifar"](images, KEY)
        return (
            *augment.apply_with_masks(images, masks, KEY, 255),
            crops,
            augment._sample_operations(KEY, len(images)).indices,
        )

    return jax.device_get(jax.jit(apply_augmentations)(150 * masks[..., None]))


def test_randaugment_transforms_masks_with_images(randaugment_outputs):
    images, masks, _, operation_indices = randaugment_outputs
    # Every colour operation except solarization keeps the masked region brighter than the background.
    is_monotonic = (operation_indices != randaugment.OPERATION_NAMES.index("solarize")).all(0)
    images, masks = images[is_monotonic], masks[is_monotonic]
    thresholds = (images.min((1, 2), keepdims=True) + images.max((1, 2), keepdims=True)) / 2
    np.testing.assert_array_equal((images > thresholds)[..., 0], masks == 1)


def test_randaugment_without_geometric_operations_keeps_cifar_crop(randaugment_outputs):
    _, masks, crops, operation_indices = randaugment_outputs
    operation_names = np.array(randaugment.OPERATION_NAMES)[operation_indices]
    is_geometric = ~np.isin(operation_names, ["identity", *PILLOW_OPERATIONS]).all(0)
    matches_crop = ((masks == 1) == (crops[..., 0] > 0)).all((1, 2))
    assert matches_crop[~is_geometric].all()
    assert matches_crop[is_geometric].mean() < 0.5
