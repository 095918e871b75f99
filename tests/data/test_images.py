import io
import warnings

import numpy as np
import pytest
from PIL import ExifTags, Image

from kd_jax import data
from kd_jax.data import image_files
from kd_jax.errors import UserError

PIXELS = np.kron(np.array([[0, 255], [90, 170]], np.uint8), np.ones((8, 16), np.uint8))
GREY_IMAGE, GEOMETRY = Image.fromarray(PIXELS), data.Geometry(16, 32)


@pytest.mark.parametrize(
    ("filename", "image"),
    [
        *((f"{mode}.png", GREY_IMAGE.convert(mode)) for mode in ("L", "LA", "P", "RGB", "RGBA")),
        ("uint16.png", Image.fromarray(PIXELS.astype(np.uint16) * 257)),
        ("uint16.tiff", Image.fromarray(PIXELS.astype(np.uint16) * 257)),
        ("float.tiff", Image.fromarray(PIXELS.astype(np.float32) / 255)),
        ("cmyk.JPG", GREY_IMAGE.convert("CMYK")),
        ("grey.bmp", GREY_IMAGE),
        ("grey.gif", GREY_IMAGE),
    ],
)
def test_read_image_decodes_every_mode_to_rgb(tmp_path, filename, image):
    image.save(tmp_path / filename)
    np.testing.assert_allclose(data.read_image(tmp_path / filename, GEOMETRY), PIXELS[..., None].repeat(3, -1), atol=3)


def test_read_image_decodes_heic(tmp_path):
    GREY_IMAGE.convert("RGB").save(tmp_path / "photo.HEIC", quality=100)
    (path,) = data.find_images(tmp_path)
    np.testing.assert_allclose(data.read_image(tmp_path / path, GEOMETRY)[..., 0], PIXELS, atol=3)


@pytest.fixture(params=["jpg", "png", "tiff", "webp", "heic"])
def rotated_path(request, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / f"rotated.{request.param}"
    options = {} if request.param == "tiff" else {"quality": 100}
    GREY_IMAGE.rotate(90, expand=True).save(path, exif=exif.tobytes(), **options)
    return path


def test_read_image_applies_exif_orientation(rotated_path):
    np.testing.assert_allclose(data.read_image(rotated_path, GEOMETRY)[..., 0], PIXELS, atol=5)


def test_choose_geometry_applies_exif_orientation(rotated_path):
    assert data.choose_geometry(lambda _: rotated_path, 1).shape[:2] == (16, 32)


def test_read_image_composites_transparency_over_white(tmp_path):
    Image.new("RGBA", (32, 16), (0, 0, 0, 0)).save(tmp_path / "transparent.png")
    np.testing.assert_array_equal(data.read_image(tmp_path / "transparent.png", GEOMETRY), 255)


@pytest.mark.parametrize(
    ("resize", "position", "expected"),
    [("crop", (0, 0), 200), ("pad", (0, 0), 0), ("pad", (4, 0), 100), ("stretch", (0, 0), 100)],
)
def test_read_image_applies_resize_rule(resize, position, expected):
    wide_image = np.pad(np.full((8, 8), 200, np.uint8), ((0, 0), (4, 4)), constant_values=100)
    actual = data.read_image(wide_image, data.Geometry(8, 8, 1, resize))[..., 0]
    assert int(actual[position]) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(300, 400, 3), (310, 400)], data.Geometry(56, 73, 3, "crop")),
        ([(100, 400), (400, 100), (200, 200)], data.Geometry(64, 64, 1, "stretch")),
        ([(10, 12, 1)], data.Geometry(10, 12, 1, "crop")),
    ],
)
def test_choose_geometry_infers_geometry_from_image_shapes(shapes, expected):
    assert data.choose_geometry(lambda index: np.zeros(shapes[index], np.uint8), len(shapes)) == expected


def test_read_image_rejects_too_many_pixels(tmp_path, monkeypatch):
    GREY_IMAGE.save(tmp_path / "large.png")
    monkeypatch.setattr(image_files, "MAX_PIXELS", 500)
    with pytest.raises(UserError, match=r"large\.png.*32x16 is more than 500 pixels"):
        data.read_image(tmp_path / "large.png", GEOMETRY)


def test_open_image_does_not_warn_at_pixel_limit():
    header_stream = io.BytesIO(b"P5 16000 8000 255 ")
    with warnings.catch_warnings(action="error"), image_files.open_image(header_stream) as image:
        assert image.width * image.height == image_files.MAX_PIXELS


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((3, 8, 8), np.uint8), r"got \(3, 8, 8\)"),
        (np.zeros(8, np.float32), r"got \(8,\)"),
        (np.zeros((8, 8), np.complex64), "got complex64"),
    ],
)
def test_read_image_rejects_invalid_array(array, message):
    with pytest.raises(UserError, match=message):
        data.read_image(array, GEOMETRY)


@pytest.mark.parametrize(
    ("arguments", "message"), [((8, 5000), "width must be from 1 to 2048, got 5000"), ((8, 8, 2), "channels.*got 2")]
)
def test_geometry_rejects_invalid_shape(arguments, message):
    with pytest.raises(UserError, match=message):
        data.Geometry(*arguments)
