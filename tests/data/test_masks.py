import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFilter

from kd_jax import data
from kd_jax.data.mask_decoding import MaskEncoding, decode_mask, read_mask
from kd_jax.errors import UserError

SHAPE, GEOMETRY = (16, 24), data.Geometry(16, 24)
OBJECT_MASK = np.pad(np.ones((8, 10), np.uint8), ((2, 6), (3, 11)))
NOISE_IMAGE = np.random.default_rng(0).integers(256, size=(*SHAPE, 3), dtype=np.uint8)
# Four vertical stripes of the values 0 to 3.
STRIPE_MASK = np.tile(np.arange(24, dtype=np.uint8) // 6, (16, 1))


def create_palette_image(indices, colors, transparency=None):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(colors).tobytes())
    if transparency is not None:
        image.info["transparency"] = transparency
    return image


def create_alpha_image(colors, alpha, channel_count=3):
    return Image.fromarray(np.dstack([np.broadcast_to(np.uint8(colors), (*SHAPE, channel_count)), np.uint8(alpha)]))


def replace_corner(mask, pixel_value):
    mask = mask.copy()
    mask[-1, -1] = pixel_value
    return mask


BINARY_MASKS = {
    "white.png": (Image.fromarray(OBJECT_MASK * 255), MaskEncoding.BINARY),
    "white.jpg": (Image.fromarray(OBJECT_MASK * 255), MaskEncoding.BINARY),
    "uint16.png": (Image.fromarray(OBJECT_MASK * np.uint16(65535)), MaskEncoding.BINARY),
    "probabilities.tiff": (Image.fromarray(np.float32(0.1 + 0.8 * OBJECT_MASK)), MaskEncoding.BINARY),
    "one_bit.png": (Image.fromarray(OBJECT_MASK > 0), MaskEncoding.INDICES),
    "indices.png": (Image.fromarray(OBJECT_MASK), MaskEncoding.INDICES),
    "red.png": (Image.fromarray(OBJECT_MASK[..., None] * np.uint8([255, 0, 0])), MaskEncoding.BINARY),
    "outlier_one.png": (Image.fromarray(replace_corner(OBJECT_MASK * 255, 1)), MaskEncoding.BINARY),
    "outlier_grey.png": (Image.fromarray(replace_corner(OBJECT_MASK * 255, 100)), MaskEncoding.BINARY),
    "alpha_white.png": (create_alpha_image(255, OBJECT_MASK * 255), MaskEncoding.ALPHA),
    "alpha_black.png": (create_alpha_image(0, OBJECT_MASK * 255), MaskEncoding.ALPHA),
    "alpha_grey.png": (create_alpha_image(255, OBJECT_MASK * 255, channel_count=1), MaskEncoding.ALPHA),
    "alpha_overlay.png": (create_alpha_image([255, 0, 0], OBJECT_MASK * 100), MaskEncoding.ALPHA),
    "alpha_cutout.png": (create_alpha_image(NOISE_IMAGE, OBJECT_MASK * 255), MaskEncoding.ALPHA),
    "alpha_opaque.png": (create_alpha_image(OBJECT_MASK[..., None] * 255, np.full(SHAPE, 255)), MaskEncoding.BINARY),
    "alpha_border.png": (
        create_alpha_image(OBJECT_MASK[..., None] * 255, (STRIPE_MASK < 3) * 255),
        MaskEncoding.BINARY,
    ),
    "white_first.png": (create_palette_image(1 - OBJECT_MASK, [[255] * 3, [0] * 3]), MaskEncoding.BINARY),
    "white_first.gif": (create_palette_image(1 - OBJECT_MASK, [[255] * 3, [0] * 3]), MaskEncoding.BINARY),
    "red_first.png": (create_palette_image(1 - OBJECT_MASK, [[255, 0, 0], [0] * 3]), MaskEncoding.BINARY),
    "palette_alpha.png": (create_palette_image(1 - OBJECT_MASK, [[0] * 3, [255] * 3], 1), MaskEncoding.ALPHA),
    "class_palette.png": (create_palette_image(OBJECT_MASK, [[255] * 3, [0, 0, 128]]), MaskEncoding.PALETTE_INDICES),
}


@pytest.mark.parametrize("filename", BINARY_MASKS)
def test_read_mask_decodes_every_binary_encoding(tmp_path, filename):
    BINARY_MASKS[filename][0].save(tmp_path / filename)
    np.testing.assert_array_equal(read_mask(tmp_path / filename, SHAPE, SHAPE, is_binary=True), OBJECT_MASK)


@pytest.mark.parametrize("filename", BINARY_MASKS)
def test_decode_mask_reports_encoding(filename):
    image, expected = BINARY_MASKS[filename]
    assert decode_mask(image, is_binary=True)[1] is expected


def test_decode_mask_thresholds_anti_aliased_edges():
    image = Image.fromarray(OBJECT_MASK * 255).filter(ImageFilter.GaussianBlur(0.5))
    np.testing.assert_array_equal(decode_mask(image, is_binary=True)[0], OBJECT_MASK)


def test_decode_mask_keeps_indexed_object_despite_bright_outlier_pixel():
    actual, _ = decode_mask(Image.fromarray(replace_corner(OBJECT_MASK, 200)), is_binary=True)
    np.testing.assert_array_equal(actual[:-1], OBJECT_MASK[:-1])


def test_decode_mask_keeps_small_object_in_large_ignored_region():
    mask = np.pad(np.ones((2, 2), np.uint8), 10, constant_values=255)
    np.testing.assert_array_equal(decode_mask(Image.fromarray(mask), is_binary=True)[0], mask)


def test_decode_mask_reads_transparent_image_as_empty():
    np.testing.assert_array_equal(decode_mask(create_alpha_image(255, np.zeros(SHAPE)), is_binary=True)[0], 0)


@pytest.mark.parametrize(
    "image",
    [
        create_palette_image(STRIPE_MASK, [[255, 255, 255], [0, 0, 0], [128, 0, 0], [0, 128, 0]]),
        create_palette_image(STRIPE_MASK, [[grey_level] * 3 for grey_level in (255, 170, 85, 0)]),
        create_palette_image(3 - STRIPE_MASK, [[grey_level] * 3 for grey_level in (3, 2, 1, 0)]),
    ],
    ids=["colours", "display greys", "reordered by an encoder"],
)
def test_decode_mask_reads_class_indices_from_palette(image):
    np.testing.assert_array_equal(decode_mask(image, is_binary=False)[0], STRIPE_MASK)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (Image.fromarray(NOISE_IMAGE), "class indices, not colours"),
        (create_alpha_image(255, OBJECT_MASK * 255), "alpha channel marks one object"),
        (Image.fromarray(OBJECT_MASK * np.uint16(300)), "below 255, got 300"),
        (Image.fromarray(OBJECT_MASK.T), r"its size is \(16, 24\)"),
    ],
)
def test_read_mask_rejects_invalid_class_mask(tmp_path, image, message):
    image.save(tmp_path / "mask.png")
    with pytest.raises(UserError, match=rf"mask\.png.*{message}"):
        read_mask(tmp_path / "mask.png", SHAPE, SHAPE, is_binary=False)


def save_image(path, pixels, orientation=1, is_rotated=True):
    """Saves `pixels` with the EXIF tag `orientation`. If `is_rotated`, applies the inverse rotation first."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.rot90(pixels, {1: 0, 6: 1, 3: 2, 8: 3}[orientation] * is_rotated)).save(path, exif=exif)


@pytest.mark.parametrize(
    ("image_suffix", "image_orientation", "mask_suffix", "mask_orientation", "is_mask_rotated"),
    [
        ("jpg", 3, "png", 3, True),
        ("jpg", 6, "png", 6, True),
        ("jpg", 3, "png", 1, True),
        ("jpg", 6, "png", 1, True),
        ("jpg", 6, "png", 6, False),
        ("tiff", 6, "png", 1, True),
        ("tiff", 8, "tiff", 8, True),
    ],
)
def test_masks_align_with_oriented_images(
    tmp_path, image_suffix, image_orientation, mask_suffix, mask_orientation, is_mask_rotated
):
    save_image(tmp_path / f"images/0.{image_suffix}", NOISE_IMAGE, image_orientation)
    save_image(tmp_path / f"masks/0.{mask_suffix}", OBJECT_MASK * 255, mask_orientation, is_mask_rotated)
    np.testing.assert_array_equal(data.open_segmentation_source(tmp_path).read_masks(GEOMETRY)[:], OBJECT_MASK[None])


def write_split_layout(source_directory, class_names="", mask=STRIPE_MASK, directories=("{}", "{}annot")):
    for split in ("train", "val", "test"):
        for directory, pixels in zip(directories, (NOISE_IMAGE, mask)):
            save_image(source_directory / directory.format(split) / "0.png", pixels)
    if class_names:
        (source_directory / "classes.txt").write_text("\n".join(class_names.split()))
    return source_directory


@pytest.mark.parametrize("directories", [("{}", "{}annot"), ("{}", "{}_labels"), ("{}/images", "{}/masks")])
def test_segmentation_source_preserves_predefined_splits(tmp_path, directories):
    source = data.open_segmentation_source(
        write_split_layout(tmp_path, mask=OBJECT_MASK * 255, directories=directories)
    )
    assert dict(zip(source.images.splits, source.masks)) == {
        split: str(tmp_path / directories[1].format(split) / "0.png") for split in ("train", "val", "test")
    }


@pytest.mark.parametrize(
    ("class_names", "settings", "expected_names"),
    [
        ("wall road car person", {}, [None, "road", "car", "person"]),
        ("sky road car Void", {}, ["sky", "road", "car", 255]),
        ("sky road car other", {"background_index": -1, "ignore_index": 3}, ["sky", "road", "car", 255]),
        ("sky road car", {"background_index": 1, "ignore_index": 3}, ["sky", None, "car", 255]),
        ("sky road background car", {}, ["sky", "road", None, "car"]),
        ("unlabelled road car person", {}, [None, "road", "car", "person"]),
        ("unlabelled road car person", {"ignore_index": 0}, [255, "road", "car", "person"]),
        ("", {"background_index": -1, "ignore_index": 3}, ["0", "1", "2", 255]),
    ],
)
def test_masks_are_renumbered_by_background_and_ignore_index(tmp_path, class_names, settings, expected_names):
    source = data.open_segmentation_source(write_split_layout(tmp_path, class_names), **settings)
    names_by_index = dict(enumerate(source.classes)) | {0: None, 255: 255}
    assert [names_by_index[class_index] for class_index in source.read_masks(GEOMETRY)[:][0, 0, ::6]] == expected_names


def test_background_index_inverts_black_object_on_white(tmp_path):
    source = data.open_segmentation_source(
        write_split_layout(tmp_path, mask=255 - 255 * OBJECT_MASK), background_index=255
    )
    np.testing.assert_array_equal(source.read_masks(GEOMETRY)[:][0], OBJECT_MASK)


@pytest.mark.parametrize(
    ("class_names", "settings", "message"),
    [
        ("", {}, "values 0, 1, 2, 3.*data.background_index.*data.ignore_index"),
        ("a b c d", {"background_index": 4}, "data.background_index must be.*got 4"),
        ("a b c d", {"ignore_index": -2}, "data.ignore_index must be.*got -2"),
        ("a b c d", {"background_index": 1, "ignore_index": 1}, "must differ, got 1"),
        ("a b c", {"background_index": 1}, r"0\.png \(its values 3 are not in classes.txt"),
    ],
)
def test_segmentation_source_rejects_ambiguous_or_invalid_indices(tmp_path, class_names, settings, message):
    with pytest.raises(UserError, match=message):
        data.open_segmentation_source(write_split_layout(tmp_path, class_names), **settings).read_masks(GEOMETRY)


def test_mask_format_describes_detection(tmp_path):
    assert str(
        data.open_segmentation_source(write_split_layout(tmp_path, "sky road car void")).detect_mask_format()
    ) == (
        "layout: image and mask directories per split; encoding: class indices (3 sampled); "
        "background index: none; ignored indices: 3 (void), 255"
    )
