import dataclasses
import errno
import resource

import numpy as np
import pytest

from kd_jax import data
from kd_jax.data import image_cache
from kd_jax.data.image_cache import read_decoded_rows
from kd_jax.data.source import Source
from kd_jax.errors import UserError

IMAGES = np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8)
GEOMETRY = data.Geometry(32, 32)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("KD_JAX_CACHE", str(tmp_path))
    return tmp_path


def create_source(get_image=IMAGES.__getitem__):
    return Source("noise", ("a",), np.zeros(40, np.int32), np.full(40, "train"), get_image, "content hash")


def test_cache_hit_does_not_decode_images():
    data.cache_decoded_images(create_source(), GEOMETRY)
    source = create_source(lambda _: pytest.fail("An image was decoded."))
    np.testing.assert_array_equal(data.cache_decoded_images(source, GEOMETRY)[:], IMAGES)


def test_decoder_version_invalidates_cache(monkeypatch):
    data.cache_decoded_images(create_source(), GEOMETRY)
    monkeypatch.setattr(image_cache, "DECODER_VERSION", image_cache.DECODER_VERSION + 1)
    actual = data.cache_decoded_images(create_source(lambda index: 255 - IMAGES[index]), GEOMETRY)[:]
    np.testing.assert_array_equal(actual, 255 - IMAGES)


def test_intensity_range_invalidates_cache():
    source = create_source(lambda index: np.float32(IMAGES[index]))
    data.cache_decoded_images(source, data.Geometry(32, 32, intensity_range=(0, 1023)))
    actual = data.cache_decoded_images(source, data.Geometry(32, 32, intensity_range=(0, 255)))[:]
    np.testing.assert_array_equal(actual, IMAGES)


@pytest.mark.parametrize(
    ("pattern", "is_deleted"), [("*", True), ("*.array_record*", True), ("*.array_record*", False)]
)
def test_incomplete_cache_entry_is_rebuilt(cache_directory, pattern, is_deleted):
    data.cache_decoded_images(create_source(), GEOMETRY)
    files = [path for path in cache_directory.rglob(pattern) if path.is_file()]
    assert files
    for path in files:
        if is_deleted:
            path.unlink()
        else:
            path.write_bytes(b"")
    np.testing.assert_array_equal(data.cache_decoded_images(create_source(), GEOMETRY)[:], IMAGES)


def test_write_error_names_cache_environment_variable():
    data.cache_decoded_images(create_source(), data.Geometry(4, 4))  # Imports TFDS, which may write bytecode.
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, original_limits[1]))
    try:
        with pytest.raises(UserError, match=r"decoded pixels of noise \(0.1 MB\).*KD_JAX_CACHE"):
            data.cache_decoded_images(create_source(), GEOMETRY)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def test_disk_full_error_in_hashing_names_cache_environment_variable(monkeypatch):
    def raise_disk_full_error(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "save", raise_disk_full_error)
    with pytest.raises(UserError, match=r"No space left on device.*KD_JAX_CACHE"):
        data.compute_image_hashes(create_source())


def test_small_selection_of_large_images_decodes_only_its_rows(tmp_path, write_image_directory):
    source = data.open_source(write_image_directory(tmp_path / "images"))
    geometry, indices, decoded_indices = data.Geometry(80, 80, 1), np.array([3, 11, 29]), set()

    def get_encoded_image(index):
        decoded_indices.add(index)
        return source.get_encoded_image(index)

    expected_images = data.cache_decoded_images(source, geometry)[indices]
    recording_source = dataclasses.replace(source, get_encoded_image=get_encoded_image)
    np.testing.assert_array_equal(read_decoded_rows(recording_source, geometry, indices, 3), expected_images)
    assert decoded_indices == {3, 11, 29}
