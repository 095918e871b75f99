import contextlib
import json
import shutil

import flax.linen as nn
import numpy as np
import pytest
from flax import traverse_util
from hypothesis import given
from hypothesis import strategies as st

from kd_jax import zoo
from kd_jax.errors import UserError


class CustomNet(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x, *, training):
        x = nn.BatchNorm(use_running_average=not training)(nn.Dense(12)(x.reshape(len(x), -1)))
        return nn.Dense(self.outputs)(nn.relu(x))


@pytest.fixture
def model_directory(teacher_path, tmp_path):
    return shutil.copytree(teacher_path, tmp_path / "model")


@pytest.fixture(scope="module")
def custom_model(teacher):
    return zoo.create(CustomNet(10), teacher.preprocessing, teacher.classes)


@pytest.fixture
def custom_model_directory(custom_model, tmp_path):
    zoo.save(custom_model, tmp_path / "model")
    return tmp_path / "model"


def test_load_restores_metadata_from_run_directory(teacher, teacher_path):
    loaded_model = zoo.load(teacher_path.parent)
    assert loaded_model.classes == teacher.classes
    assert loaded_model.preprocessing == teacher.preprocessing


def test_load_reproduces_logits(teacher, teacher_path, digits):
    actual = zoo.logits_of(zoo.load(teacher_path), digits.val.images)
    np.testing.assert_array_equal(actual, zoo.logits_of(teacher, digits.val.images))


def test_loaded_custom_module_embeds_with_input_of_last_dense_layer(custom_model, custom_model_directory, digits):
    images, dense_params = digits.val.images, custom_model.variables["params"]["Dense_0"]
    # A newly initialized BatchNorm is the identity.
    expected = np.maximum(
        ((images / 255 - 0.3) / 0.4).reshape(len(images), -1) @ dense_params["kernel"] + dense_params["bias"], 0
    )
    actual = zoo.embeddings_of(zoo.load(custom_model_directory, CustomNet(10)), images)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_load_requires_custom_module(custom_model_directory):
    with pytest.raises(UserError, match="a custom architecture, CustomNet"):
        zoo.load(custom_model_directory)


def test_load_reports_mismatched_shapes(custom_model_directory):
    with pytest.raises(UserError, match=r"params/Dense_1/bias: expected \(3,\), got \(10,\)"):
        zoo.load(custom_model_directory, CustomNet(3))


def test_load_rejects_flipped_bit(model_directory):
    weights = bytearray((model_directory / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (model_directory / "model.safetensors").write_bytes(weights)
    with pytest.raises(UserError, match="checksum"):
        zoo.load(model_directory)


def test_load_rejects_newer_format_version(model_directory):
    (model_directory / "model.json").write_text('{"format_version": 3}')
    with pytest.raises(UserError, match="format version 3"):
        zoo.load(model_directory)


@given(st.data())
def test_load_with_corrupt_metadata_returns_valid_model_or_user_error(teacher_path, model_directory, strategy):
    metadata = traverse_util.flatten_dict(json.loads((teacher_path / "model.json").read_text()))
    corrupt_values = [None, -1, 0, 3, 1e30, "", "os.system", [], [1, 2], {}, {"class": "Path"}]
    metadata[strategy.draw(st.sampled_from(sorted(metadata)))] = strategy.draw(st.sampled_from(corrupt_values))
    (model_directory / "model.json").write_text(json.dumps(traverse_util.unflatten_dict(metadata)))
    with contextlib.suppress(UserError):
        assert zoo.load(model_directory).infer_output_shapes().logits.shape == (1, 10)


@pytest.mark.parametrize("path", ["thesis.txt", "model/notes.txt"])
def test_save_does_not_replace_unrelated_files(path, teacher, model_directory, tmp_path):
    unrelated_file = tmp_path / path
    unrelated_file.write_text("contents")
    with pytest.raises(UserError, match="will not be replaced"):
        zoo.save(teacher, unrelated_file.parent)
    assert unrelated_file.read_text() == "contents"


def test_save_does_not_replace_directory_with_only_hidden_entries(teacher, tmp_path):
    (tmp_path / ".git").mkdir()
    with pytest.raises(UserError, match="will not be replaced"):
        zoo.save(teacher, tmp_path)


def test_save_on_full_disk_keeps_previous_model(teacher, model_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        zoo.save(teacher, model_directory)
    assert zoo.load(model_directory).classes == teacher.classes
    assert list(model_directory.parent.iterdir()) == [model_directory]
