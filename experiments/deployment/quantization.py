"""Measures the size, accuracy and latency of float and int8 exports, on 20 classes of CIFAR-100.

Usage: python experiments/deployment/quantization.py CIFAR100 OUTPUT_DIRECTORY MODEL... [--formats onnx litert]

A MODEL is a run directory for the classes "::5"; or HUB_NAME:SIZE, which gets a logistic-regression head; or an
architecture, which is trained from scratch. Training uses 50 images per class, and calibration a sample of those.
"""

import argparse
import importlib
import time
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from kd_jax import data, inference, models, runtime, training, zoo
from kd_jax.inference.calibration import CALIBRATION_FILENAME


def fit_linear_head(hub_name: str, image_size: int, train: data.Dataset) -> zoo.Model:
    model = zoo.replace_head(zoo.open_model(hub_name, metadata={"size": image_size}), train.classes)
    embeddings = zoo.embeddings_of(zoo.fold_batch_norm(model), train.images)
    mean, scale = embeddings.mean(0), np.sqrt(embeddings.var(0).sum())
    regression = LogisticRegression().fit((embeddings - mean) / scale, train.labels, np.full(len(train), 10.0))
    kernel = (regression.coef_.T / scale).astype(np.float32)
    head = {"kernel": kernel, "bias": (regression.intercept_ - mean @ kernel).astype(np.float32)}
    return model.replace_variables(model.variables | {"params": model.variables["params"] | {"head": head}})


def train_from_scratch(architecture: str, train: data.Dataset) -> zoo.Model:
    network = models.build(architecture, len(train.classes))
    model = zoo.create(network, zoo.Preprocessing.measure(train.images), train.classes)
    return training.train_classifier(model, train, plan=training.Plan(steps=400, batch_size=64), smoothing=0.1)


def prepare_model(model_spec: str, train: data.Dataset, output_directory: Path) -> Path:
    """Returns the run directory of `model_spec`, and creates it if necessary."""
    if Path(model_spec).is_dir():
        return Path(model_spec)
    run_directory = output_directory / model_spec.rpartition("/")[2].replace(":", "_")
    if not (run_directory / CALIBRATION_FILENAME).exists():
        source, _, image_size = model_spec.partition(":")
        model = fit_linear_head(source, int(image_size), train) if image_size else train_from_scratch(source, train)
        zoo.save(model, run_directory / "model")
        inference.write_calibration_images(run_directory, [train.images])
    return run_directory


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("source")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--formats", nargs="+", default=["onnx"])
    arguments = parser.parse_args()
    runtime.tune_process()
    train, _, test = data.load(arguments.source, classes=["::5"], per_class=50, validation=0)
    print("| Model | Format | Scheme | MB | Logit error | Accuracy | ms per image | Export, s |")
    for model_spec in arguments.models:
        run_directory = prepare_model(model_spec, train, arguments.output_directory)
        model = zoo.load(run_directory)
        assert model.classes == test.classes
        images = np.stack([data.read_image(image, model.preprocessing.geometry) for image in test.images[:]])
        calibration_images = None if (run_directory / CALIBRATION_FILENAME).exists() else train.images[:]
        for export_format in arguments.formats:
            exporter = importlib.import_module(f"kd_jax.inference.exporters.{export_format}_format")
            for export_options in ({}, {"quantize": "int8", "calibration": calibration_images}):
                path = (
                    arguments.output_directory / f"{run_directory.name}{'_int8' * bool(export_options)}.{export_format}"
                )
                start_time = time.perf_counter()
                summary = inference.export(run_directory, path, export_format, **export_options)
                export_end_time = time.perf_counter()
                accuracy = np.mean(exporter.run_program(path.read_bytes(), images).argmax(1) == test.labels)
                milliseconds = (time.perf_counter() - export_end_time) / len(images) * 1e3
                print(
                    f"| {model_spec} | {export_format} | {summary.get('scheme', 'float')} "
                    f"| {summary['byte_count'] / 1e6:.3f} | {summary.get('logit_error', 0):.3f} | {100 * accuracy:.2f} "
                    f"| {milliseconds:.2f} | {export_end_time - start_time:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
