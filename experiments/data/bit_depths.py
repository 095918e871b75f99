"""Trains on the same Fashion-MNIST images stored at each bit depth, and compares `predict` with the ONNX export.

python experiments/data/bit_depths.py data/fashion-mnist    # needs the [onnx] extra
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from kd_jax import data, inference, recipes

SEEDS, IMAGE_COUNT = (0, 1), 2000
# Maps each format to its maximum pixel value and dtype.
FORMATS = {
    "8-bit": (255, np.uint8),
    "10-bit": (1023, np.uint16),
    "12-bit": (4095, np.uint16),
    "16-bit": (65535, np.uint16),
    "float": (1.0, np.float32),
}


def write_images(dataset, directory, max_value, dtype):
    """Writes the first `IMAGE_COUNT` images as TIFF files, and returns their paths and pixel values."""
    intensities = dataset.images[:IMAGE_COUNT] / 255 * max_value
    images = (intensities if dtype == np.float32 else intensities.round()).astype(dtype)
    paths = [directory / dataset.classes[label] / f"{index}.tif" for index, label in enumerate(dataset.labels)]
    for path, image in zip(paths, images):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(path)
    return paths[:IMAGE_COUNT], images


def compare_with_onnx(run_directory, paths, images):
    """Returns the largest difference between the confidences of `predict` and of ONNX Runtime."""
    inference.export(run_directory, run_directory / "model.onnx", "onnx")
    session = onnxruntime.InferenceSession(run_directory / "model.onnx")
    inputs = images if images.dtype == np.uint8 else images.astype(np.float32)
    (probabilities,) = session.run(None, {session.get_inputs()[0].name: inputs})
    confidences = [row["confidence"] for row in inference.predict(run_directory, paths)]
    return np.abs(probabilities.max(1) - confidences).max()


if __name__ == "__main__":
    train, _, test = data.load(sys.argv[1], per_class=IMAGE_COUNT // 10, validation=0)
    print("| Storage | Accuracy by seed | Largest difference between predict and ONNX |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for format_name, encoding in FORMATS.items():
            source, run_directory = (
                Path(temporary_directory, format_name, "images"),
                Path(temporary_directory, format_name, "run"),
            )
            write_images(train, source / "train", *encoding)
            paths, images = write_images(test, source / "test", *encoding)
            overrides = {"data.source": source, "model": "small_8", "train.steps": 400, "report": False}
            results = [recipes.run("classifier", run_directory, overrides | {"seed": seed}) for seed in SEEDS]
            accuracies = ", ".join(f"{100 * result['metrics']['accuracy']:.1f}" for result in results)
            max_difference = compare_with_onnx(run_directory, paths[:200], images[:200])
            print(f"| {format_name} | {accuracies} | {max_difference:.0e} |", flush=True)
