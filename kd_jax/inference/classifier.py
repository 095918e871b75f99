"""Prediction and evaluation with a saved classifier."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
from jax import Array

from kd_jax import data, metrics, zoo
from kd_jax.data.sources.options import DEFAULT_OPTIONS
from kd_jax.inference.inputs import ImageInput, read_in_chunks

_MULTI_LABEL_THRESHOLD = 0.5


def compute_probabilities(model: zoo.Model, images: Array) -> Array:
    """Maps [B, H, W, C] uint8 images to [B, classes] probabilities."""
    return model.probabilities(model(images).logits)


def iterate_label_rows(
    image_name: str, probabilities: np.ndarray, classes: Sequence[str], top_k: int | None
) -> Iterator[dict[str, Any]]:
    """Yields the output rows of one image, in descending order of confidence.

    Args:
        image_name: The image's "path".
        probabilities: [num_classes].
        classes: The class names.
        top_k: The maximum number of rows. None is 1.
    """
    for index in np.argsort(-probabilities, stable=True)[: top_k or 1]:
        yield {"path": image_name, "label": classes[index], "confidence": float(probabilities[index])}


def predict(
    model_directory: Path, inputs: Sequence[ImageInput], *, module: nn.Module | None = None, top_k: int | None = None
) -> Iterator[dict[str, Any]]:
    """Classifies images, and yields a row per image.

    Args:
        model_directory: The directory that contains model.json.
        inputs: The image files or arrays.
        module: The user's network, if the model has one.
        top_k: The number of rows per image, regardless of their confidence.

    Yields:
        "path", "label" and "confidence". Without `top_k`, a multi-label model yields a row per predicted label, or one
        with an empty label.
    """
    model = zoo.load(model_directory, module)
    for chunk, images in read_in_chunks(inputs, model.preprocessing.geometry):
        for (image_name, _), probabilities in zip(chunk, zoo.map_model_batches(compute_probabilities, model, images)):
            row_count = top_k or (int(np.sum(probabilities >= _MULTI_LABEL_THRESHOLD)) if model.multi_label else 1)
            if row_count:
                yield from iterate_label_rows(image_name, probabilities, model.classes, row_count)
            else:
                yield {"path": image_name, "label": "", "confidence": float(1 - probabilities.max())}


def evaluate(
    model_directory: Path,
    source: str | Path,
    *,
    source_options: data.SourceOptions = DEFAULT_OPTIONS,
    module: nn.Module | None = None,
) -> dict[str, float]:
    """Evaluates a classifier on a source's evaluation images.

    Args:
        model_directory: The directory that contains model.json.
        source: A labelled data source.
        source_options: Overrides for the detection of `source`.
        module: The user's network, if the model has one.

    Returns:
        The result of `metrics.summarize_with_deduplication`, and the image count as "images".
    """
    model = zoo.load(model_directory, module)
    training_hashes = zoo.load_training_image_hashes(model_directory)
    opened_source = data.open_source(source, source_options)
    indices = data.select_evaluation_indices(opened_source, model.classes, training_hashes)
    # The training split is empty because the model need not have been trained on this source.
    split_indices = data.SplitIndices(opened_source, model.classes, indices[:0], indices[:0], indices)
    test_dataset = split_indices.read(model.preprocessing.geometry).test
    is_duplicate = np.zeros(len(test_dataset), bool)
    if len(training_hashes):  # Hashing reads every image of the source.
        is_duplicate = split_indices.compute_test_duplicate_mask(training_hashes)
    logits = zoo.logits_of(model, test_dataset.images)
    return metrics.summarize_with_deduplication(logits, test_dataset.labels, is_duplicate) | {
        "images": len(test_dataset)
    }
