"""`kd-jax inspect`, and the reader settings that it shares with `evaluate` and `predict`."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/format1"


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch, write_image_directory):
    """`sites` is ambiguous without data.split_map, and `street` without its special mask indices."""
    monkeypatch.chdir(tmp_path)
    write_image_directory(tmp_path / "sites/a", "01", 3)
    write_image_directory(tmp_path / "sites/b", "01", 2, transform=np.transpose)
    mask = np.arange(64, dtype=np.uint8).reshape(8, 8) // 22
    for directory, pixels in (("train", 100 * mask), ("trainannot", mask)):
        (tmp_path / "street" / directory).mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / "street" / directory / "0.png")


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_inspect_applies_source_options(run_cli):
    assert run_cli("inspect", "sites", "--config.data.split_map=a=train,b=test")[1].splitlines()[1:5] == [
        "layout     split_directories",
        "labels     single-label, 2 classes",
        "train      6 images: 0 (3), 1 (3)",
        "test       4 images: 0 (2), 1 (2)",
    ]


def test_inspect_applies_mask_indices(run_cli):
    stdout = run_cli("inspect", "street", "--config.data.background_index=-1", "--config.data.ignore_index=2")[1]
    assert "train      1 images: background (0), 0 (1), 1 (1)" in stdout.splitlines()


def test_evaluate_applies_source_options(run_cli):
    stdout = run_cli("evaluate", FIXTURE_DIRECTORY / "classifier", "sites", "--config.data.split_map=a=train,b=test")[1]
    assert json.loads(stdout)["images"] == 4


def test_predict_applies_source_options_to_support(run_cli):
    arguments = ("--support", "sites", "--config.data.layout=class_directories")
    stdout = run_cli("predict", FIXTURE_DIRECTORY / "few_shot", "sites/a/0/0.png", *arguments)[1]
    assert stdout.splitlines()[1].split(",")[1] in ("a", "b")


def test_predict_applies_mask_indices_to_support(run_cli):
    command = ("predict", FIXTURE_DIRECTORY / "segmenter", "street/train", "--support", "street")
    assert [run_cli(*command, *settings)[0] for settings in ((), ("--config.data.ignore_index=2",))] == [2, 0]


def test_predict_accepts_support_directory_of_one_image_per_class(run_cli):
    Path("support").mkdir()
    for class_name, label in (("one", "1"), ("zero", "0")):
        Path(f"sites/a/{label}/0.png").copy(f"support/{class_name}.png")
    stdout = run_cli("predict", FIXTURE_DIRECTORY / "few_shot", "support", "--support", "support")[1]
    assert [line.split(",")[1] for line in stdout.splitlines()[1:]] == ["one", "zero"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect sites", "data.split_map=a=train,b=test"),
        ("inspect street", "data.background_index"),
        ("inspect sites --config.data.layot=table", "Did you mean 'data.layout'?"),
        ("inspect street --config.data.ignore_index=void", "takes an integer"),
        ("inspect street --config.data.ignore_index=2 --config.data.layout=table", "Set only one"),
        ("evaluate MODEL sites/a --config.data.ignore_index=2", "ignore_index does not apply"),
        ("predict MODEL sites/a --config.data.layout=table", "applies to --support"),
    ],
)
def test_missing_or_invalid_reader_setting_is_named_in_error(command, message, run_cli):
    assert (
        message
        in run_cli(*(FIXTURE_DIRECTORY / "classifier" if token == "MODEL" else token for token in command.split()))[2]
    )


@pytest.mark.parametrize(
    "output", ["notes.txt", "new.jpg", "notes.png", "sites/b/0/0.png", "sites/a/0/0.png", "sites/a/0/new.png"]
)
def test_inspect_rejects_output_that_is_unrelated_or_in_source(output, run_cli):
    for filename in ("notes.txt", "notes.png"):
        Path(filename).write_text("user content")
    expected = read_files()
    assert "--output" in run_cli("inspect", "sites/a", "--output", output)[2]
    assert read_files() == expected


def test_inspect_replaces_existing_contact_sheet(run_cli):
    assert run_cli("inspect", "street", "--config.data.ignore_index=2", "--output", "sheet.png")[0] == 0
    earlier_bytes = Path("sheet.png").read_bytes()
    assert run_cli("inspect", "digits", "--output", "sheet.png")[0] == 0
    assert Path("sheet.png").read_bytes() != earlier_bytes


def test_contact_sheet_has_row_per_class(run_cli):
    colors = {"a": (255, 0, 0), "b": (0, 0, 255)}
    for class_name, color in colors.items():
        Path("colors", class_name).mkdir(parents=True)
        Image.new("RGB", (8, 8), color).save(f"colors/{class_name}/0.png")
    run_cli("inspect", "colors", "--output", "sheet.png")
    pixels = np.asarray(Image.open("sheet.png").convert("RGB"))
    red_row_indices, blue_row_indices = (np.nonzero((pixels == color).all(-1))[0] for color in colors.values())
    assert red_row_indices.max() < blue_row_indices.min()
