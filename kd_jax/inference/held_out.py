"""The training classes and images of a few-shot model or segmenter, which `evaluate` excludes."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kd_jax import data, zoo
from kd_jax.data import class_splits
from kd_jax.errors import UserError, format_name_list
from kd_jax.files import read_json, write_json
from kd_jax.zoo import serialization

logger = logging.getLogger(__name__)

TRAINING_CLASSES_FILENAME = "training_classes.json"


class TrainingClasses(NamedTuple):
    """The class names of a run's source: the training classes and the held-out classes."""

    training: tuple[str, ...]
    held_out: tuple[str, ...]


class HeldOutSelection(NamedTuple):
    """The classes and images of a source that may be evaluated.

    Attributes:
        class_mask: [C] booleans, True for a held-out class.
        image_mask: [N] booleans, True for an image that was not trained on.
        is_verified: Whether the model's training classes were recorded or could be derived.
    """

    class_mask: np.ndarray
    image_mask: np.ndarray
    is_verified: bool


def write_training_classes(run_directory: Path, training_names: Iterable[str], held_out_names: Iterable[str]) -> None:
    """Writes training_classes.json.

    Args:
        run_directory: The directory that contains `model`.
        training_names: The classes that the model was trained on, named as in the source, without rotated variants.
        held_out_names: The source's other classes.
    """
    write_json(
        run_directory / TRAINING_CLASSES_FILENAME,
        {"training": sorted(training_names), "held_out": sorted(held_out_names)},
    )


def read_training_classes(run_directory: Path) -> TrainingClasses | None:
    """Returns the content of training_classes.json, or None if `run_directory` has no such file."""
    if not (path := run_directory / TRAINING_CLASSES_FILENAME).is_file():
        return None
    with serialization.translate_load_errors(path):
        stored_classes = read_json(path)
        return TrainingClasses(tuple(stored_classes["training"]), tuple(stored_classes["held_out"]))


def _derive_few_shot_split(config: dict[str, Any]) -> tuple[TrainingClasses, np.ndarray]:
    data_config = config["data"]
    source = data.open_source(data_config["source"])
    requested_classes = (data_config["classes"], data_config["val_classes"], data_config["test_classes"])
    _, (training_names, *_) = class_splits.split_classes(source, requested_classes, config["ways"], config["seed"])
    hashes = data.compute_training_hashes(source, np.flatnonzero(data.remap_labels(source, training_names) >= 0))
    return TrainingClasses(training_names, tuple(set(source.classes) - set(training_names))), hashes


def _derive_segmentation_split(config: dict[str, Any]) -> tuple[TrainingClasses, np.ndarray]:
    data_config = config["data"]
    source = data.open_segmentation_source(data_config["source"])
    foreground_classes = candidate_names = source.classes[1:]
    if data_config["classes"]:
        candidate_names = tuple(data.choose_classes(foreground_classes, data_config["classes"]))
    elif set(class_splits.CLOTHING_CLASSES) <= set(foreground_classes):
        candidate_names = class_splits.CLOTHING_CLASSES
    training_names = set(candidate_names) - set(
        class_splits.get_fold_classes(candidate_names, config["fold"], data_config["folds"])
    )
    if data_config["test_classes"]:
        training_names -= set(data.choose_classes(foreground_classes, data_config["test_classes"]))
    image_count = len(source.images)
    indices = np.random.default_rng(config["seed"]).permutation(image_count)[round(data_config["test"] * image_count) :]
    classes = TrainingClasses(tuple(training_names), tuple(set(foreground_classes) - training_names))
    return classes, data.compute_training_hashes(source.images, indices)


# These functions reproduce the splits of runs without training_classes.json, so they must not change with the recipes.
_DERIVE_SPLIT = {"few_shot": _derive_few_shot_split, "few_shot_segmentation": _derive_segmentation_split}


def _load_training_split(model_directory: Path) -> tuple[TrainingClasses | None, np.ndarray]:
    """Returns the training classes, or None if they are unknown, and the hashes of the training images."""
    run_directory = model_directory.resolve().parent
    hashes = zoo.load_training_image_hashes(model_directory)
    error_message = f"{model_directory} is not in its run directory"
    if model_directory.resolve().name == "model":
        if classes := read_training_classes(run_directory):
            return classes, hashes
        try:
            config = read_json(run_directory / "config.json")
            classes, derived_hashes = _DERIVE_SPLIT[config["recipe"]](config)
        except (OSError, ValueError, KeyError) as error:
            error_message = f"they cannot be derived from config.json: {str(error).rstrip('.')}"
        else:
            source = config["data"]["source"]
            logger.info("Derived the training classes from config.json, assuming that %s is unchanged.", source)
            return classes, np.union1d(hashes, derived_hashes)
    logger.warning(
        "WARNING: The training classes are unknown (%s). "
        "If the source contains any, the metrics are inflated by data leakage.",
        error_message,
    )
    return None, hashes


def select_held_out(
    model_directory: Path, source: data.Source, classes: Sequence[str], labels: np.ndarray, min_class_count: int
) -> HeldOutSelection:
    """Finds the classes and images of a source that the model was not trained on, and logs the exclusions.

    A class is excluded if it has a training class's name. It is also excluded if it occurs in a training image and its
    name is not recorded as held out, since it may be a renamed training class.

    Args:
        model_directory: A few-shot model or segmenter.
        source: The N images to evaluate on.
        classes: The C class names.
        labels: [N] class indices, or [N, C] booleans that mark the classes in each image.
        min_class_count: The number of classes that an episode needs.

    Raises:
        UserError: If the exclusions leave fewer than `min_class_count` classes.
    """
    training_classes, training_hashes = _load_training_split(model_directory)
    training_names, held_out_names = training_classes or ((), ())
    is_training_image = (
        data.match_image_hashes(source, training_hashes) if len(training_hashes) else np.zeros(len(source), bool)
    )
    training_image_labels = labels[is_training_image]
    has_training_image = (
        training_image_labels.any(0) if labels.ndim == 2 else np.isin(np.arange(len(classes)), training_image_labels)
    )
    is_excluded = np.isin(classes, training_names) | (has_training_image & ~np.isin(classes, held_out_names))

    if is_excluded.any():
        excluded_names_text = format_name_list(np.array(classes)[is_excluded], 10)
        if (remaining_count := int((~is_excluded).sum())) < min_class_count:
            raise UserError(
                f"{source.name} has {remaining_count} held-out classes, and evaluation needs {min_class_count}. "
                f"These match the model's training classes by name or by image: {excluded_names_text}."
            )
        logger.warning(
            "Excluded %d classes that match training classes by name or image: %s",
            is_excluded.sum(),
            excluded_names_text,
        )
    return HeldOutSelection(~is_excluded, ~is_training_image, training_classes is not None)
