"""int8 exports, their calibration images, and the checks that precede writing an export."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.special

from kd_jax import data, inference, zoo
from kd_jax.errors import UserError
from kd_jax.inference import exporting
from kd_jax.inference.calibration import CALIBRATION_FILENAME, load_calibration_images
from kd_jax.inference.exporters import onnx_format, weight_rounding


def run_onnx_file(path, images):
    return onnxruntime.InferenceSession(path).run(None, {"images": images})[0]


def create_numbered_images(first_value, image_count):
    """Returns `image_count` constant 2x2 images, with consecutive pixel values from `first_value`."""
    return (
        np.arange(first_value, first_value + image_count, dtype=np.uint8)[:, None, None, None].repeat(2, 1).repeat(2, 2)
    )


@pytest.fixture(scope="module")
def run_directory(teacher_path, digits, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    shutil.copytree(teacher_path, directory / "model")
    inference.write_calibration_images(directory, [digits.train.images])
    return directory


@pytest.fixture(scope="module")
def float_path(run_directory):
    inference.export(run_directory, run_directory / "float.onnx")
    return run_directory / "float.onnx"


@pytest.fixture
def reuse_float_graph(float_path, monkeypatch):
    """Skips the conversion, which takes most of an export's time."""
    monkeypatch.setattr(onnx_format, "convert_function", lambda *arguments: float_path.read_bytes())


@pytest.fixture(scope="module")
def expected_probabilities(teacher, digits):
    return scipy.special.softmax(zoo.logits_of(teacher, digits.test.images), 1)


@pytest.mark.usefixtures("reuse_float_graph")
@pytest.mark.parametrize(("target_error", "scheme"), [(1.0, "static"), (0.0, "weight_only")])
def test_int8_onnx_export_preserves_predictions(
    target_error, scheme, run_directory, digits, expected_probabilities, tmp_path, monkeypatch, run_cli
):
    monkeypatch.setattr(exporting, "_TARGET_LOGIT_ERROR", target_error)
    _, stdout, _ = run_cli("export", run_directory, "--quantize", "int8", "--output", tmp_path / "int8.onnx")
    model = onnx.load(tmp_path / "int8.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert f"Chose the int8 scheme {scheme}" in stdout
    assert {metadata_entry.key: json.loads(metadata_entry.value) for metadata_entry in model.metadata_props}[
        "quantization"
    ]["scheme"] == scheme
    assert max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims)).data_type == onnx.TensorProto.INT8
    probabilities = run_onnx_file(tmp_path / "int8.onnx", digits.test.images)
    assert np.mean(probabilities.argmax(1) == expected_probabilities.argmax(1)) > 0.96


def test_onnx_export_opens_as_teacher(float_path, teacher, digits):
    model = zoo.open_model(float_path)
    assert model.classes == teacher.classes
    actual, expected = (zoo.embeddings_of(source, digits.test.images) for source in (model, teacher))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("quantize", [None, "int8_static", "int8_weight_only"])
def test_litert_export_preserves_predictions(quantize, run_directory, digits, expected_probabilities, tmp_path):
    pytest.importorskip("litert_converter")
    interpreter_class = pytest.importorskip("ai_edge_litert.interpreter").Interpreter
    inference.export(run_directory, tmp_path / "model.tflite", "litert", quantize=quantize)
    interpreter = interpreter_class(model_path=str(tmp_path / "model.tflite"))
    assert (np.int8 in [tensor["dtype"] for tensor in interpreter.get_tensor_details()]) == bool(quantize)
    run_signature = interpreter.get_signature_runner()
    probabilities = [run_signature(images=image[None])["probabilities"][0] for image in digits.test.images]
    assert np.abs(probabilities - expected_probabilities).sum(1).mean() < (0.05 if quantize else 1e-5)


@pytest.mark.usefixtures("reuse_float_graph")
def test_export_rejects_program_that_differs_from_model(teacher, tmp_path):
    zoo.save(teacher.replace(preprocessing=teacher.preprocessing.replace(mean=(0.9,))), tmp_path / "model")
    with pytest.raises(UserError, match="differ from the JAX model's"):
        inference.export(tmp_path, tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.usefixtures("reuse_float_graph")
def test_export_rejects_inaccurate_quantization(run_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "_MAX_LOGIT_ERROR", 1e-6)
    with pytest.raises(UserError, match="best int8 scheme"):
        inference.export(run_directory, tmp_path / "model.onnx", quantize="int8")
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4"}, "Unknown --quantize 'int4'"),
        ({"quantize": "int8", "format": "stablehlo"}, "requires --format onnx or litert"),
        ({"quantize": "int8"}, "Set --calibration"),
        ({"quantize": "int8", "calibration": np.zeros((5, 8, 8), np.uint8)}, "at least 16 images, got 5"),
        ({"calibration": "photos"}, "applies to --quantize"),
    ],
)
def test_export_rejects_invalid_quantization_options(options, message, teacher_path, tmp_path):
    with pytest.raises(UserError, match=message):
        inference.export(teacher_path, tmp_path / "model.onnx", **options)


def test_write_calibration_images_prefers_first_image_set(tmp_path):
    image_sets = [create_numbered_images(0, 0), create_numbered_images(0, 10), np.full((300, 2, 2, 1), 99, np.uint8)]
    inference.write_calibration_images(tmp_path, image_sets)
    images = load_calibration_images(tmp_path / "model", None, data.Geometry(2, 2, 1))
    assert sorted(images[:, 0, 0, 0]) == [*range(10), *[99] * 246]


def test_write_calibration_images_deletes_existing_file_when_given_no_images(tmp_path):
    inference.write_calibration_images(tmp_path, [create_numbered_images(0, 20)])
    inference.write_calibration_images(tmp_path, [])
    assert not (tmp_path / CALIBRATION_FILENAME).exists()


def test_compensated_rounding_reduces_output_error():
    rng = np.random.default_rng(0)
    kernel, inputs = rng.normal(size=(6, 3, 3, 8)), 3 + rng.normal(size=(64, 5, 5, 8))
    accumulator = weight_rounding.InputMoments(kernel.shape)
    accumulator.add_batch(inputs)
    errors = []
    for moments in (accumulator.moments, None):
        kernel_error = np.multiply(*weight_rounding.round_kernel(kernel, moments)) - kernel
        errors.append(np.linalg.norm(np.einsum("bhwi,ohwi->bo", inputs[:, :3, :3], kernel_error)))
    assert errors[0] < 0.7 * errors[1]


def test_compensated_rounding_keeps_largest_level_of_each_channel():
    rng = np.random.default_rng(0)
    inputs = 3 + rng.normal(size=(100, 80))
    levels, _ = weight_rounding.round_kernel(rng.normal(size=(50, 80)), inputs.T @ inputs)
    np.testing.assert_array_equal(np.abs(levels).max(1), 127)
