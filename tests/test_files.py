"""The fallback to a temporary cache when the cache directory is not writable."""

import numpy as np
import pytest

from kd_jax import data, files, inference, runtime


@pytest.fixture
def unwritable_cache(tmp_path, monkeypatch):
    """Sets the cache directory to a path below a regular file, so that creating it fails for every user."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("KD_JAX_CACHE", str(tmp_path / "file/cache"))


def test_training_data_loads_with_unwritable_cache(tmp_path, write_image_directory, request):
    source_directory = write_image_directory(tmp_path / "images", "01", 3)
    expected = data.load(source_directory).train.images[:]
    request.getfixturevalue("unwritable_cache")
    np.testing.assert_array_equal(data.load(source_directory).train.images[:], expected)


def test_predictions_are_unchanged_with_unwritable_cache(teacher_path, digits, monkeypatch, request):
    images = digits.test.images[:4]
    expected = list(inference.predict(teacher_path, images))
    request.getfixturevalue("unwritable_cache")
    monkeypatch.setattr(runtime, "tune_process", runtime.tune_process.__wrapped__)
    assert list(inference.predict(teacher_path, images)) == expected


def test_read_only_cache_serves_existing_entry_and_redirects_new_entry(tmp_path, monkeypatch):
    (tmp_path / "existing").write_text("cached")
    monkeypatch.setattr(files, "is_writable_directory", lambda directory: False)
    paths = [
        files.ensure_cache_entry(tmp_path / entry_name, lambda path: path.write_text("new"))
        for entry_name in ("existing", "new")
    ]
    assert [path.read_text() for path in paths] == ["cached", "new"]
    assert list(tmp_path.iterdir()) == [tmp_path / "existing"]
