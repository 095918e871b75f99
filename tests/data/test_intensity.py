import dataclasses
import io
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from kd_jax import data
from kd_jax.data.depth_mismatch import describe_depth_mismatch
from kd_jax.errors import UserError

# Three images of which only the first spans the range, so that scaling each image separately is wrong.
IMAGES = np.arange(256.0).reshape(16, 16) * np.array([1, 0.5, 0.125])[:, None, None] // 1
COLOUR_IMAGES = np.stack([IMAGES, IMAGES.mT, IMAGES[:, ::-1]], -1)
CONVERSIONS = {
    "8 bits in uint16": lambda pixels: pixels.astype(np.uint16),
    "8 bits in int32": lambda pixels: pixels.astype(np.int32),
    "10 bits": lambda pixels: (pixels * 4).astype(np.uint16),
    "12 bits": lambda pixels: (pixels * 16).astype(np.uint16),
    "12 bits big-endian": lambda pixels: (pixels * 16).astype(">u2"),
    "14 bits": lambda pixels: (pixels * 64).astype(np.uint16),
    "16 bits": lambda pixels: (pixels * 257).astype(np.uint16),
    "24 bits": lambda pixels: (pixels * 65793).astype(np.int32),
    "offset": lambda pixels: (pixels * 4 + 29000).astype(np.uint16),
    "Hounsfield units": lambda pixels: (pixels * 16 - 1024).astype(np.int32),
    "float to 1": lambda pixels: np.float32(pixels / 255),
    "float to 1.02": lambda pixels: np.float32(pixels / 250),
    "float to 255": np.float32,
    "float to 4095": lambda pixels: np.float32(pixels * 4095 / 255),
    "float to 0.001": lambda pixels: np.float32(pixels / 255000),
    "z-scores": lambda pixels: np.float32((pixels - pixels.mean()) / pixels.std()),
}


def encode_image(array, image_format="TIFF"):
    stream = io.BytesIO()
    Image.fromarray(array).save(stream, image_format)
    return stream


def encode_48_bit_png(array):
    def encode_chunk(chunk_type, payload):
        return (
            struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", zlib.crc32(chunk_type + payload))
        )

    header = struct.pack(">IIBBBBB", array.shape[1], array.shape[0], 16, 2, 0, 0, 0)
    compressed_rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in array))
    chunks = encode_chunk(b"IHDR", header) + encode_chunk(b"IDAT", compressed_rows) + encode_chunk(b"IEND", b"")
    return io.BytesIO(b"\x89PNG\r\n\x1a\n" + chunks)


def read_dataset(encoded_images):
    geometry = data.choose_geometry(encoded_images.__getitem__, len(encoded_images))
    return np.stack([data.read_image(image, geometry) for image in encoded_images]).squeeze().astype(int)


@pytest.mark.parametrize("conversion_name", CONVERSIONS)
def test_decoded_file_is_independent_of_bit_depth(conversion_name):
    np.testing.assert_allclose(
        read_dataset([encode_image(image) for image in CONVERSIONS[conversion_name](IMAGES)]), IMAGES, atol=1
    )


@pytest.mark.parametrize("images", [IMAGES, IMAGES[..., None], COLOUR_IMAGES], ids=["HW", "HW1", "HW3"])
@pytest.mark.parametrize("convert", [*CONVERSIONS.values(), np.int64, np.float64, np.float16])
def test_decoded_array_is_independent_of_bit_depth(images, convert):
    np.testing.assert_allclose(read_dataset(convert(images)), images.squeeze(), atol=1)


@pytest.mark.parametrize("scale_factor", [1, 16, 257])
def test_decoding_48_bit_png_preserves_low_bytes(scale_factor):
    actual = read_dataset([encode_48_bit_png(image * scale_factor) for image in COLOUR_IMAGES])
    np.testing.assert_allclose(actual, COLOUR_IMAGES, atol=1)


def test_decoding_preserves_brightness_of_low_intensity_images():
    np.testing.assert_allclose(read_dataset(np.uint16(IMAGES[1:] * 16)), IMAGES[1:], atol=1)


@pytest.mark.parametrize(("outlier", "expected_pixel"), [(np.nan, 0), (np.inf, 255), (65535, 255), (-3e38, 0)])
def test_outlier_does_not_change_other_pixels(outlier, expected_pixel):
    images, expected = np.float32(IMAGES / 255), IMAGES.copy()
    images[0, 3, 3], expected[0, 3, 3] = outlier, expected_pixel
    np.testing.assert_array_equal(read_dataset([encode_image(image) for image in images]), expected)


@pytest.mark.parametrize("fill_value", [np.nan, 0, -5])
def test_constant_images_decode_to_black(fill_value):
    np.testing.assert_array_equal(read_dataset(np.full((2, 4, 4), fill_value, np.float32)), 0)


def test_alpha_channel_is_scaled_separately():
    images = np.concatenate([COLOUR_IMAGES * 16, np.full((3, 16, 16, 1), 65535)], -1).astype(np.uint16)
    np.testing.assert_allclose(read_dataset(images), COLOUR_IMAGES, atol=1)


def test_8_bit_data_has_no_intensity_range():
    assert data.choose_geometry(lambda index: encode_image(np.uint8(IMAGES[index]), "PNG"), 3).intensity_range is None


def test_8_bit_file_is_unchanged_by_intensity_range():
    geometry = data.Geometry(16, 16, 1, intensity_range=(0, 4095))
    np.testing.assert_array_equal(data.read_image(encode_image(np.uint8(IMAGES[0])), geometry)[..., 0], IMAGES[0])


@pytest.mark.parametrize(
    ("stored_pixels", "expected"),
    [
        (np.uint16([0, 255, 4095, 65535]), [0, 0, 15, 255]),
        (np.int32([-1, 256, 4095, 70000]), [0, 1, 15, 255]),
        (np.float32([-1, 0.1, 0.5, 1]), [0, 25, 127, 255]),
        (np.float32([0, 1.02, 100.9, 4095]), [0, 1, 100, 255]),
    ],
)
def test_file_without_intensity_range_is_scaled_by_its_type(stored_pixels, expected):
    assert data.read_image(encode_image(stored_pixels[None]), data.Geometry(1, 4, 1)).ravel().tolist() == expected


@pytest.mark.parametrize("array", [COLOUR_IMAGES[2] / 255, np.int64(COLOUR_IMAGES[2])], ids=["float", "int64"])
def test_decoding_array_without_intensity_range_preserves_brightness(array):
    np.testing.assert_array_equal(data.read_image(array, data.Geometry(16, 16)), COLOUR_IMAGES[2])


@pytest.mark.parametrize("conversion_name", CONVERSIONS)
def test_describe_depth_mismatch_accepts_training_images(conversion_name):
    images = [encode_image(image) for image in CONVERSIONS[conversion_name](IMAGES)]
    intensity_range = data.choose_geometry(images.__getitem__, 3).intensity_range
    assert describe_depth_mismatch(images.__getitem__, range(3), intensity_range) == ""


@pytest.mark.parametrize(
    ("intensity_range", "expected_formats"),
    [
        (None, {"8-bit", "16 bits", "float to 1", "float to 255"}),
        ((0, 1), {"8-bit", "float to 1"}),
        ((0, 1023), {"8-bit", "10 bits"}),
        ((0, 4095), {"8-bit", "12 bits"}),
        ((0, 65535), {"8-bit", "16 bits"}),
        ((-1.1, 3.2), {"z-scores"}),
    ],
)
def test_describe_depth_mismatch_accepts_only_matching_bit_depths(intensity_range, expected_formats):
    format_names = ("10 bits", "12 bits", "14 bits", "16 bits", "float to 1", "float to 255", "z-scores")
    encoded_images = {format_name: encode_image(CONVERSIONS[format_name](IMAGES)[0]) for format_name in format_names}
    encoded_images["8-bit"] = encode_image(np.uint8(IMAGES[0]))
    assert {
        format_name
        for format_name in encoded_images
        if not describe_depth_mismatch(encoded_images.get, [format_name], intensity_range)
    } == expected_formats


def test_describe_depth_mismatch_reports_single_mismatched_image():
    images = [*np.uint16(IMAGES * 16), np.uint16(IMAGES[0] * 257)]
    assert describe_depth_mismatch(images.__getitem__, range(4), (0, 4095)) == (
        "1 of 4 checked images may have another bit depth than expected: an image has values from 0 to 65535, "
        "and the expected range is 0 to 4095."
    )


def test_geometry_hash_and_equality_are_unchanged_by_json_round_trip():
    geometry = data.Geometry(8, 8, intensity_range=(np.float32(-1.1), 4095))
    assert data.Geometry(**json.loads(json.dumps(dataclasses.asdict(geometry)))) in {geometry}


@pytest.mark.parametrize("intensity_range", [(1, 1), (2, 1), (0, np.inf), (0, np.nan), (0, 1, 2), 4095, ("a", "b")])
def test_geometry_rejects_invalid_intensity_range(intensity_range):
    with pytest.raises(UserError, match="intensity_range must be"):
        data.Geometry(8, 8, intensity_range=intensity_range)
