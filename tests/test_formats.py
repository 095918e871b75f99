"""The fixtures of each format version must open in every later kd_jax. Never regenerate them."""

import html
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from flax import traverse_util
from PIL import Image

from kd_jax import inference, meta, report, route, zoo
from kd_jax.errors import UserError

VERSION_1_FIXTURES = Path(__file__).parent / "fixtures/format1"
VERSION_1_PREDICTIONS = json.loads((VERSION_1_FIXTURES / "predictions.json").read_text())
# Models with intensity_range=[0, 4095].
VERSION_2_FIXTURES = Path(__file__).parent / "fixtures/format2"
VERSION_2_PREDICTIONS = json.loads((VERSION_2_FIXTURES / "predictions.json").read_text())
STORAGE_MODULES = {"classifier": zoo, "merged": zoo, "router": route, "few_shot": meta, "segmenter": meta}


def write_inputs(input_directory, convert_pixels=np.uint8):
    """Writes four 8-bit patterns after `convert_pixels`, both in class directories and as images with masks."""
    for index in range(4):
        pattern = (127 + 127 * np.sin(np.arange(64).reshape(8, 8) * (0.3 + index) ** 2)).astype(np.uint8)
        for subdirectory, pixels in (
            (f"classes/{index % 2}", convert_pixels(pattern)),
            ("segmentation/images", convert_pixels(pattern)),
            ("segmentation/masks", pattern > 99),
        ):
            (input_directory / subdirectory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(input_directory / subdirectory / f"{index}.png")


def convert_to_12_bits(pixels):
    return np.uint16(np.round(pixels / 255 * 4095))


def read_model_metadata(directory):
    return {path.relative_to(directory): json.loads(path.read_text()) for path in directory.rglob("model.json")}


def run_prediction(run_directory, input_directory):
    options_by_run = {
        "few_shot": {"support": input_directory / "classes"},
        "segmenter": {"support": input_directory / "segmentation", "output": input_directory / "out"},
    }
    prediction_rows = inference.predict(
        run_directory, input_directory / "classes", **options_by_run.get(run_directory.name, {})
    )
    return [
        {column: cell_value for column, cell_value in row.items() if column not in ("path", "mask")}
        for row in prediction_rows
    ]


def test_load_rejects_head_with_mismatched_weight_shapes(tmp_path):
    model_directory = shutil.copytree(VERSION_1_FIXTURES / "segmenter/model", tmp_path / "model")
    metadata_path = model_directory / "model.json"
    metadata_path.write_text(metadata_path.read_text().replace('"width": 64', '"width": 32'))
    with pytest.raises(UserError, match="do not fit"):
        meta.load(model_directory)


@pytest.mark.parametrize("run_name", VERSION_1_PREDICTIONS)
@pytest.mark.parametrize(
    "convert_pixels", [np.uint8, lambda pixels: np.uint16(pixels) * 256 + 255], ids=["8-bit", "16-bit"]
)
def test_version_1_model_reproduces_predictions(run_name, convert_pixels, tmp_path):
    write_inputs(tmp_path, convert_pixels)
    assert run_prediction(VERSION_1_FIXTURES / run_name, tmp_path) == [
        pytest.approx(row, abs=1e-3) for row in VERSION_1_PREDICTIONS[run_name]
    ]


@pytest.mark.parametrize("run_name", VERSION_1_PREDICTIONS)
def test_version_1_run_renders_report(run_name, tmp_path):
    run_directory = shutil.copytree(VERSION_1_FIXTURES / run_name, tmp_path / run_name)
    report.write_tables(run_directory)
    metric_names = traverse_util.flatten_dict(json.loads((run_directory / "results.json").read_text())["metrics"])
    report_html = (run_directory / "report.html").read_text()
    assert [path for path in metric_names if html.escape(path[-1]) not in report_html] == []


@pytest.mark.parametrize("run_name", VERSION_2_PREDICTIONS)
def test_version_2_model_reproduces_predictions(run_name, tmp_path):
    write_inputs(tmp_path, convert_to_12_bits)
    expected = [pytest.approx(row, abs=1e-3) for row in VERSION_2_PREDICTIONS[run_name]]
    assert run_prediction(VERSION_2_FIXTURES / run_name, tmp_path) == expected


@pytest.mark.parametrize(
    "run_directory",
    [
        *(VERSION_1_FIXTURES / fixture_name for fixture_name in VERSION_1_PREDICTIONS),
        *(VERSION_2_FIXTURES / fixture_name for fixture_name in VERSION_2_PREDICTIONS),
    ],
    ids=lambda path: f"{path.parent.name}-{path.name}",
)
def test_save_keeps_format_version_and_geometry(run_directory, tmp_path):
    storage_module = STORAGE_MODULES[run_directory.name]
    storage_module.save(storage_module.load(run_directory), tmp_path / "model")
    actual, expected = (
        {
            path: (metadata["format_version"], metadata.get("geometry"), metadata.get("preprocessing"))
            for path, metadata in read_model_metadata(directory).items()
        }
        for directory in (tmp_path, run_directory)
    )
    assert actual == expected


def test_evaluate_scales_12_bit_source_as_8_bit_source(tmp_path):
    write_inputs(tmp_path / "8")
    write_inputs(tmp_path / "12", convert_to_12_bits)
    expected = inference.evaluate(VERSION_1_FIXTURES / "classifier", tmp_path / "8/classes")
    assert inference.evaluate(VERSION_2_FIXTURES / "classifier", tmp_path / "12/classes") == expected


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_version_1_model_warns_about_12_bit_files_on_every_call(command, tmp_path, run_cli):
    write_inputs(tmp_path, convert_to_12_bits)
    messages = [run_cli(command, VERSION_1_FIXTURES / "classifier", tmp_path / "classes")[2] for _ in range(2)]
    assert [message.count("4 of 4 checked images may have another bit depth") for message in messages] == [1, 1]
