import hashlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from kd_jax import data
from kd_jax.data import image_hashes
from kd_jax.data.source import create_file_source

PIXELS = np.random.default_rng(0).integers(256, size=(12, 16), dtype=np.uint8)
IMAGE = Image.fromarray(PIXELS)


def open_directory(directory):
    files = data.find_images(directory)
    return create_file_source(str(directory), files, [""] * len(files), ["train"] * len(files))


def find_first_duplicate_indices(directory):
    """Returns, for each file in order of name, the index of the first file with the same hash."""
    hashes = data.compute_image_hashes(open_directory(directory)).tolist()
    return [hashes.index(image_hash) for image_hash in hashes]


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def test_same_pixels_have_same_hash_in_every_format(tmp_path):
    IMAGE.save(tmp_path / "grey.png")
    IMAGE.convert("RGB").save(tmp_path / "rgb.bmp")
    IMAGE.convert("RGBA").save(tmp_path / "rgba.tiff")
    IMAGE.save(tmp_path / "palette.gif")
    IMAGE.rotate(90, expand=True).save(tmp_path / "rotated.png", exif=create_exif(6))
    assert find_first_duplicate_indices(tmp_path) == [0] * 5


def test_hash_depends_on_pixel_values_and_shape(tmp_path):
    changed_pixels = PIXELS.copy()
    changed_pixels[5, 5] ^= 1
    for index, pixels in enumerate([PIXELS, changed_pixels, PIXELS.reshape(16, 12)]):
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    assert find_first_duplicate_indices(tmp_path) == [0, 1, 2]


def test_high_depth_images_are_hashed_at_full_precision(tmp_path):
    for filename, offset in [("0.png", 0), ("1.tiff", 0), ("2.png", 1)]:
        Image.fromarray(PIXELS.astype(np.uint16) * 256 + offset).save(tmp_path / filename)
    assert find_first_duplicate_indices(tmp_path) == [0, 0, 2]


@pytest.mark.parametrize("max_decoded_pixels", [100, 1000], ids=["large", "small"])
def test_jpeg_hash_equals_hash_of_lossless_copy(tmp_path, monkeypatch, max_decoded_pixels):
    monkeypatch.setattr(image_hashes, "_MAX_DECODED_LOSSY_PIXELS", max_decoded_pixels)
    IMAGE.save(tmp_path / "0.jpg")
    with Image.open(tmp_path / "0.jpg") as decoded_image:
        decoded_image.save(tmp_path / "1.png")
    IMAGE.save(tmp_path / "2.jpg", quality=30)
    assert find_first_duplicate_indices(tmp_path) == [0, 0, 2]


def test_large_jpegs_are_compared_without_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr(image_hashes, "_MAX_DECODED_LOSSY_PIXELS", 100)
    IMAGE.save(tmp_path / "0.jpg")
    IMAGE.save(tmp_path / "1.jpg", comment="other metadata", exif=create_exif(1))
    IMAGE.save(tmp_path / "2.jpg", exif=create_exif(3))
    IMAGE.rotate(180).save(tmp_path / "3.jpg")
    monkeypatch.setattr(image_hashes, "_hash_pixels", lambda _: pytest.fail("A JPEG was decoded."))
    assert find_first_duplicate_indices(tmp_path) == [0, 0, 2, 3]


def test_corrupt_files_are_compared_by_bytes(tmp_path):
    for index, file_bytes in enumerate([b"first", b"first", b"second"]):
        (tmp_path / f"{index}.png").write_bytes(file_bytes)
    assert find_first_duplicate_indices(tmp_path) == [0, 0, 2]


@pytest.fixture
def source_with_copy(tmp_path):
    IMAGE.save(tmp_path / "0.png")
    IMAGE.save(tmp_path / "1.bmp")
    IMAGE.rotate(180).save(tmp_path / "2.png")
    return open_directory(tmp_path)


def test_stored_byte_hash_matches_file_and_its_copy(source_with_copy, tmp_path):
    stored_hashes = np.frombuffer(hashlib.sha256((tmp_path / "0.png").read_bytes()).digest()[:8], "<u8")
    assert image_hashes.match_image_hashes(source_with_copy, stored_hashes).tolist() == [True, True, False]


def test_training_hashes_match_copy_in_another_source(source_with_copy, tmp_path_factory):
    directory = tmp_path_factory.mktemp("training")
    IMAGE.rotate(180).save(directory / "0.tiff")
    stored_hashes = image_hashes.compute_training_hashes(open_directory(directory), np.array([0]))
    assert image_hashes.match_image_hashes(source_with_copy, stored_hashes).tolist() == [False, False, True]


def test_byte_hashes_are_sha256_prefixes(source_with_copy, tmp_path):
    expected = b"".join(hashlib.sha256(path.read_bytes()).digest()[:8] for path in sorted(tmp_path.iterdir()))
    assert image_hashes.compute_byte_hashes(source_with_copy).astype("<u8").tobytes() == expected
