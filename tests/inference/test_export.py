import dataclasses
import json
import shutil

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image, ImageOps

from kd_jax import data, inference, models, zoo
from kd_jax.errors import UserError
from kd_jax.inference.exporters.program import create_metadata

PILLOW_FUNCTIONS = {
    "PIL.ImageOps.fit": ImageOps.fit,
    "PIL.ImageOps.pad": ImageOps.pad,
    "PIL.Image.Image.resize": Image.Image.resize,
}


def read_with_pillow(path, metadata):
    """Builds a program's input from only the metadata, as a consumer without kd_jax does."""
    preprocessing_steps, geometry = metadata["input"], metadata["geometry"]
    image = Image.open(path)
    image.draft(None, (preprocessing_steps["jpeg_draft_size"],) * 2)
    image = ImageOps.exif_transpose(image) if preprocessing_steps["exif_transpose"] else image
    image = Image.alpha_composite(
        Image.new("RGBA", image.size, preprocessing_steps["alpha_background"]), image.convert("RGBA")
    )
    image = PILLOW_FUNCTIONS[preprocessing_steps["resize_function"]](
        image.convert(preprocessing_steps["color_mode"]),
        (geometry["width"], geometry["height"]),
        Image.Resampling[preprocessing_steps["resize_filter"].upper()],
    )
    return np.atleast_3d(np.asarray(image, preprocessing_steps["dtype"]))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    """A large JPEG with an EXIF orientation, a translucent PNG and a small greyscale PNG."""
    image_directory, rng, exif = tmp_path_factory.mktemp("images"), np.random.default_rng(0), Image.Exif()
    exif[274] = 6
    Image.fromarray(rng.integers(256, size=(200, 300, 3), dtype=np.uint8)).save(image_directory / "0.jpg", exif=exif)
    Image.fromarray(rng.integers(256, size=(30, 50, 4), dtype=np.uint8)).save(image_directory / "1.png")
    Image.fromarray(rng.integers(256, size=(7, 5), dtype=np.uint8)).save(image_directory / "2.png")
    return sorted(image_directory.iterdir())


@pytest.fixture(scope="module")
def export_directory(teacher_path, tmp_path_factory):
    """A directory with a trained model, and an export of it named after each format."""
    run_directory = tmp_path_factory.mktemp("exports")
    shutil.copytree(teacher_path, run_directory / "model")
    for export_format in ("onnx", "stablehlo"):
        inference.export(run_directory, run_directory / export_format, export_format)
    return run_directory


@pytest.mark.parametrize("architecture", ["small_8", "mobilenet_0.1", "conv4_4"])
def test_exports_match_predict(architecture, tmp_path, export_directory, image_paths, run_cli):
    run_directory = export_directory if architecture == "small_8" else tmp_path
    if architecture != "small_8":
        preprocessing = zoo.Preprocessing(data.Geometry(20, 16, 3), (0.2, 0.3, 0.4), (0.3,), crop=0.8)
        zoo.save(zoo.create(models.build(architecture, 3), preprocessing, ("a", "猫", "c")), run_directory / "model")
        for export_format in ("onnx", "stablehlo"):
            output_path = run_directory / export_format
            assert run_cli("export", run_directory, "--format", export_format, "--output", output_path)[0] == 0
    prediction_rows = list(inference.predict(run_directory, image_paths))

    onnx.checker.check_model(run_directory / "onnx", full_check=True)
    session = onnxruntime.InferenceSession(run_directory / "onnx")
    metadata = {key: json.loads(json_text) for key, json_text in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata == json.loads((run_directory / "stablehlo.json").read_text())
    images = np.stack([read_with_pillow(path, metadata) for path in image_paths])
    program = jax.export.deserialize(bytearray((run_directory / "stablehlo").read_bytes()))
    onnx_probabilities = [session.run(None, {"images": batch})[0] for batch in (images[:1], images)]
    for probabilities in (*onnx_probabilities, np.asarray(program.call(images))):
        expected = prediction_rows[: len(probabilities)]
        assert [metadata["classes"][index] for index in probabilities.argmax(1)] == [row["label"] for row in expected]
        np.testing.assert_allclose(probabilities.max(1), [row["confidence"] for row in expected], atol=1e-5)


@pytest.mark.parametrize(
    ("intensity_range", "dtype"),
    [((0, 1023), np.uint16), ((0, 4095), np.uint16), ((0, 65535), np.uint16), ((-0.8, 1.9), np.float32)],
)
def test_exports_scale_raw_values_as_predict_does(intensity_range, dtype, teacher, digits, tmp_path):
    geometry = dataclasses.replace(teacher.preprocessing.geometry, intensity_range=intensity_range)
    zoo.save(teacher.replace(preprocessing=teacher.preprocessing.replace(geometry=geometry)), tmp_path / "model")
    min_intensity, max_intensity = intensity_range
    pixels = digits.test.images[:4]
    images = (
        (min_intensity + pixels / 255 * (max_intensity - min_intensity))
        .round(0 if dtype == np.uint16 else 6)
        .astype(dtype)
    )
    images[pixels == 255] = min(2 * max_intensity, 65535)
    images[pixels == 0] = np.nan if dtype == np.float32 else 0
    for index, image in enumerate(images):
        Image.fromarray(image[..., 0]).save(tmp_path / f"{index}.tif")
    expected = jax.nn.softmax(zoo.logits_of(teacher, pixels))
    for inputs in (tmp_path, images):
        confidences = [row["confidence"] for row in inference.predict(tmp_path, inputs)]
        np.testing.assert_allclose(confidences, expected.max(1), atol=1e-5)

    inference.export(tmp_path, tmp_path / "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "onnx")
    batch = images.astype(json.loads(session.get_modelmeta().custom_metadata_map["input"])["dtype"])
    np.testing.assert_allclose(session.run(None, {"images": batch})[0], expected, atol=1e-5)
    if dtype == np.float32:
        inference.export(tmp_path, tmp_path / "stablehlo", "stablehlo")
        program = jax.export.deserialize(bytearray((tmp_path / "stablehlo").read_bytes()))
        np.testing.assert_allclose(program.call(batch), expected, atol=1e-5)


@pytest.mark.parametrize("resize", ["crop", "pad", "stretch"])
@pytest.mark.parametrize("channels", [1, 3])
def test_metadata_reproduces_input_with_pillow(resize, channels, teacher, image_paths):
    geometry = data.Geometry(20, 16, channels, resize)
    metadata = create_metadata(zoo.Model(teacher.module, {}, zoo.Preprocessing(geometry), ("a",)))
    for path in image_paths:
        np.testing.assert_array_equal(read_with_pillow(path, metadata), data.read_image(path, geometry))


@pytest.mark.parametrize(
    ("export_format", "output_path"),
    [
        ("onnx", "model/model.safetensors"),
        ("onnx", "model/model.json"),
        ("onnx", "unrelated.onnx"),
        ("onnx", "empty"),
        ("onnx", "model"),
        ("stablehlo", "model/model.safetensors"),
        ("stablehlo", "model/model"),
        ("stablehlo", "notes"),
        ("stablehlo", "stablehlo"),
    ],
)
def test_export_rejects_output_that_is_not_an_export(export_format, output_path, export_directory, tmp_path):
    run_directory = shutil.copytree(export_directory, tmp_path / "copy")
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "unrelated", [], [])), run_directory / "unrelated.onnx")
    (run_directory / "empty").touch()
    (run_directory / "notes.json").write_text('{"classes": ["a"]}')
    (run_directory / "stablehlo").write_text("A file beside the sidecar of an earlier export.")
    expected = read_files(run_directory)
    with pytest.raises(UserError, match="--output"):
        inference.export(run_directory, run_directory / output_path, export_format)
    assert read_files(run_directory) == expected


@pytest.mark.parametrize("export_format", ["onnx", "stablehlo"])
def test_export_replaces_earlier_export(export_format, export_directory, tmp_path):
    run_directory = shutil.copytree(export_directory, tmp_path / "copy")
    metadata = json.loads((run_directory / "model/model.json").read_text())
    (run_directory / "model/model.json").write_text(
        json.dumps(metadata | {"classes": [f"renamed{index}" for index in range(10)]})
    )
    inference.export(run_directory, run_directory / export_format, export_format)
    assert b"renamed9" in (run_directory / {"onnx": "onnx", "stablehlo": "stablehlo.json"}[export_format]).read_bytes()
