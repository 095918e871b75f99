"""Classification from a support set, with a saved few-shot model or a pretrained backbone."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import scipy.special
from jax import Array

from kd_jax import data, meta, metrics, parallel, runtime, zoo
from kd_jax.data.duplicates import drop_leaked_indices
from kd_jax.data.sources.options import DEFAULT_OPTIONS
from kd_jax.errors import UserError
from kd_jax.inference.classifier import iterate_label_rows
from kd_jax.inference.inputs import ImageInput, read_in_chunks
from kd_jax.inference.learners import open_learner, select_evaluated_data
from kd_jax.meta.heads.gradient import GradientBasedHead
from kd_jax.zoo import serialization

_EPISODE_COUNT, _MAX_WAYS, _MAX_QUERIES = 600, 5, 15
_HEAD_BATCH_SIZE = 16
_adapt_to_support = parallel.jit(meta.Learner.adapt)


def _predict_from_features(constants: tuple[meta.Learner, Any], features: Array) -> Array:
    learner, context = constants
    return learner.predict(context, features)


class _AdaptedLearner(NamedTuple):
    """A learner with its input geometry, and the context and class names of one support set."""

    learner: meta.Learner
    geometry: data.Geometry
    context: Any
    classes: tuple[str, ...]

    def compute_logits(self, images: data.ArrayOrLazy) -> np.ndarray:
        """Returns [N, classes] logits. The backbone runs in the program that was compiled for the support set."""
        constants = self.learner.drop_feature_extractor(), self.context
        return zoo.map_batches(_predict_from_features, constants, meta.embed(self.learner, images), _HEAD_BATCH_SIZE)


def _open_single_label_source(source_name: str | Path, options: data.SourceOptions) -> data.Source:
    source = data.open_source(source_name, options)
    if source.labels.ndim == 2:
        raise UserError(f"A few-shot model requires one label per image, but source {source_name} is multi-label.")
    return source


def _select_images(source: data.Source, indices: np.ndarray) -> data.SplitIndices:
    """Returns `SplitIndices` whose `train` is `indices`, with only the classes that occur among them."""
    classes = tuple(source.classes[label] for label in np.unique(source.labels[indices]))
    if len(classes) < 2:
        raise UserError(f"A few-shot model requires at least 2 classes, got {len(classes)} from {source.name}.")
    return data.SplitIndices(source, classes, indices, indices[:0], indices[:0])


def _adapt_learner(
    model: str | Path, support: data.Source, image_size: int, module: nn.Module | None
) -> _AdaptedLearner:
    split_indices = _select_images(support, np.arange(len(support)))
    learner, geometry = open_learner(model, support, is_segmenter=False, image_size=image_size, module=module)
    if learner.head.input_kind == "maps":
        raise UserError(f"The model in {model} is a segmenter, but a few-shot classifier is required.")
    if isinstance(learner.head, GradientBasedHead) and learner.head.transductive:
        raise UserError(
            f"The model in {model} is transductive, so an image's label would depend on the other images. "
            "Train it with transductive=false."
        )
    support_set = split_indices.read(geometry).train
    targets = np.eye(len(support_set.classes), dtype=np.float32)[support_set.labels]
    context = _adapt_to_support(learner.drop_feature_extractor(), meta.embed(learner, support_set.images), targets)
    return _AdaptedLearner(learner, geometry, jax.device_get(context), support_set.classes)


def predict(
    model: str | Path,
    inputs: Sequence[ImageInput],
    *,
    support: str | Path | None = None,
    image_size: int = 0,
    top_k: int | None = None,
    source_options: data.SourceOptions = DEFAULT_OPTIONS,
    module: nn.Module | None = None,
) -> Iterator[dict[str, Any]]:
    """Labels each image with one of the classes of `support`.

    Args:
        model: The directory that contains model.json, or a pretrained model.
        inputs: The image files or arrays.
        support: A single-label source with at least two classes. Required.
        image_size: The input size of a pretrained model in pixels, or 0 for the default.
        top_k: The number of rows per image. The default is 1.
        source_options: Overrides for the detection of `support`.
        module: The user's network or head, if the model has one.

    Yields:
        Rows with "path", "label" and "confidence".
    """
    if support is None:
        raise UserError("A few-shot model needs --support DIRECTORY, with one image or one subdirectory per class.")
    adapted_learner = _adapt_learner(model, _open_single_label_source(support, source_options), image_size, module)
    for chunk, images in read_in_chunks(inputs, adapted_learner.geometry):
        for (image_name, _), probabilities in zip(
            chunk, scipy.special.softmax(adapted_learner.compute_logits(images), -1)
        ):
            yield from iterate_label_rows(image_name, probabilities, adapted_learner.classes, top_k)


def adapt(
    model: str | Path,
    support: str | Path,
    output: str | Path,
    *,
    image_size: int | None = None,
    source_options: data.SourceOptions | None = None,
    module: nn.Module | None = None,
) -> None:
    """Saves a model that is adapted to a support set as an ordinary classifier, as `kd-jax adapt` does.

    The classifier's predictions equal those of `predict(model, ..., support=support)`.

    Args:
        model: A few-shot model's directory or run directory, or a pretrained model such as "facebook/dinov2-small".
        support: A single-label source with at least two classes.
        output: The classifier's model directory. It must be absent, empty or an earlier result of this function.
        image_size: The input size of a pretrained model in pixels. By default it is chosen from the support images.
        source_options: Overrides for the detection of `support`.
        module: The user's network or head, if the model has one. Loading the classifier requires it too.
    """
    runtime.tune_process()
    output = Path(output).expanduser()
    _validate_output_directory(output)
    if data.has_mask_layout(support):
        raise UserError(f"support={str(support)!r} has masks, but only class labels can be saved as a classifier.")
    source = _open_single_label_source(support, source_options or DEFAULT_OPTIONS)
    learner, _, context, classes = _adapt_learner(model, source, image_size or 0, module)
    zoo.save(meta.create_classifier(learner, context, classes), output)


def _validate_output_directory(output_directory: Path) -> None:
    """Rejects a directory whose replacement would delete anything other than an earlier result of `adapt`."""
    serialization.check_replaceable(output_directory)
    if (output_directory / serialization.METADATA_FILENAME).is_file():
        architecture = serialization.read_metadata(output_directory).get("architecture", {})
        if architecture.get("class") != "FewShotClassifier":
            raise UserError(
                f"output={str(output_directory)!r} contains a model that adapt did not write, so it is not replaced."
            )


def _evaluate_support_set(
    model: str | Path, source: data.Source, support: data.Source, image_size: int, module: nn.Module | None
) -> dict[str, float]:
    adapted_learner = _adapt_learner(model, support, image_size, module)
    training_hashes = data.compute_training_hashes(support, np.arange(len(support)))
    if not zoo.is_pretrained_source(model):
        training_hashes = np.union1d(training_hashes, zoo.load_training_image_hashes(model))
    indices = data.select_evaluation_indices(source, adapted_learner.classes, training_hashes)
    split_indices = data.SplitIndices(source, adapted_learner.classes, indices[:0], indices[:0], indices)
    test_dataset, is_duplicate = (
        split_indices.read(adapted_learner.geometry).test,
        split_indices.compute_test_duplicate_mask(training_hashes),
    )
    test_metrics = metrics.summarize_with_deduplication(
        adapted_learner.compute_logits(test_dataset.images), test_dataset.labels, is_duplicate
    )
    return test_metrics | {"images": len(test_dataset)}


def _evaluate_episodes(
    model: str | Path, source: data.Source, shots: int, image_size: int, module: nn.Module | None
) -> dict[str, float]:
    learner, geometry = open_learner(model, source, is_segmenter=False, image_size=image_size, module=module)
    held_out_split_indices = select_evaluated_data(model, source, source.classes, source.labels, min_class_count=2)
    has_test_split, is_duplicate = "test" in source.splits, ~held_out_split_indices.image_mask
    indices = np.flatnonzero(
        ((source.splits == "test") | (not has_test_split)) & held_out_split_indices.class_mask[source.labels]
    )
    if is_duplicate[indices].any():
        hashes = data.compute_image_hashes(source)
        indices = drop_leaked_indices(indices, hashes, hashes[is_duplicate], "test", keep_all=has_test_split)
    test_dataset = _select_images(source, indices).read(geometry).train

    query_count = int(np.clip(np.bincount(test_dataset.labels).min() - shots, 1, _MAX_QUERIES))
    episode_shape = data.EpisodeShape(min(_MAX_WAYS, len(test_dataset.classes)), shots, query_count)
    predictions = meta.solve_all(
        learner, data.ClassEpisodes.from_dataset(test_dataset, episode_shape), episode_shape, _EPISODE_COUNT
    )
    return meta.summarize_episode_accuracy(predictions, is_duplicate[indices]) | {
        "ways": episode_shape.ways,
        "shots": shots,
        "episodes": _EPISODE_COUNT,
        "classes": len(test_dataset.classes),
        "images": len(test_dataset),
        "held_out_verified": held_out_split_indices.is_verified,
    }


def evaluate(
    model: str | Path,
    source: str | Path,
    *,
    shots: int | None = None,
    support: str | Path | None = None,
    image_size: int = 0,
    source_options: data.SourceOptions = DEFAULT_OPTIONS,
    module: nn.Module | None = None,
) -> dict[str, float]:
    """Evaluates episodes of up to five held-out classes, or one support set, on the source's test split if it has one.

    Duplicates of training images are excluded, unless they are in a predefined test split. The metrics without them
    then have the prefix "deduplicated_".

    Args:
        model: The directory that contains model.json, or a pretrained model.
        source: A single-label data source.
        shots: The number of support images per class in an episode. The default is 1.
        support: A single-label source to use instead of sampled episodes. Its images count as training images.
        image_size: The input size of a pretrained model in pixels, or 0 for the default.
        source_options: Overrides for the detection of `source`.
        module: The user's network or head, if the model has one.

    Returns:
        With `support`, a classifier's metrics. Otherwise "accuracy" with its interval, the ways and shots, the episode,
        class and image counts, and "held_out_verified".
    """
    opened_source = _open_single_label_source(source, source_options)
    if support is None:
        return _evaluate_episodes(model, opened_source, 1 if shots is None else shots, image_size, module)
    return _evaluate_support_set(
        model, opened_source, _open_single_label_source(support, DEFAULT_OPTIONS), image_size, module
    )
