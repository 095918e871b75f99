"""`predict` on NumPy arrays."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kd_jax import inference
from kd_jax.errors import UserError

IMAGES = np.random.default_rng(0).integers(256, size=(4, 12, 10), dtype=np.uint8)
RGB_IMAGES = np.repeat(IMAGES[..., None], 3, -1)


def predict_without_paths(model, inputs):
    return [(row["label"], pytest.approx(row["confidence"], abs=1e-5)) for row in inference.predict(model, inputs)]


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    image_directory = tmp_path_factory.mktemp("images")
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(image_directory / f"{index}.png")
    return sorted(image_directory.iterdir())


@pytest.mark.parametrize(
    ("inputs", "image_count"),
    [
        (IMAGES[0], 1),
        (IMAGES[0, ..., None], 1),
        (RGB_IMAGES[0], 1),
        (IMAGES, 4),
        (RGB_IMAGES, 4),
        (RGB_IMAGES / 255, 4),
        (IMAGES.astype(np.int64), 4),
        ([IMAGES[0], RGB_IMAGES[1:]], 4),
    ],
)
def test_predict_on_arrays_matches_predict_on_files(inputs, image_count, teacher_path, image_paths):
    actual = [(row["label"], row["confidence"]) for row in inference.predict(teacher_path, inputs)]
    assert actual == predict_without_paths(teacher_path, image_paths)[:image_count]


def test_predict_names_arrays_by_input_index(teacher_path, image_paths):
    prediction_rows = inference.predict(teacher_path, [IMAGES[0], image_paths[0], IMAGES[:2]])
    assert [row["path"] for row in prediction_rows] == ["array_0", str(image_paths[0]), "array_2", "array_3"]


@pytest.mark.parametrize("shape", [(64,), (3, 8, 8), (2, 3, 8, 8), (1, 1, 8, 8, 1)])
def test_predict_rejects_ambiguous_or_invalid_array_shape(shape, teacher_path):
    with pytest.raises(UserError, match=str(shape)):
        inference.predict(teacher_path, np.zeros(shape, np.uint8))


def test_segmenter_writes_equal_masks_for_array_and_file(image_paths, tmp_path):
    for directory, pixels in (("images", IMAGES[0]), ("masks", IMAGES[0] > 127)):
        (tmp_path / directory).mkdir()
        Image.fromarray(pixels).save(tmp_path / directory / "0.png")
    model = Path(__file__).parents[1] / "fixtures/format1/segmenter"
    prediction_rows = inference.predict(
        model, [IMAGES[1], image_paths[1]], support=tmp_path, output=tmp_path / "output"
    )
    array_mask, file_mask = (np.asarray(Image.open(row["mask"])) for row in prediction_rows)
    np.testing.assert_array_equal(array_mask, file_mask)
