"""Creating the model that a recipe starts from: a new network, or saved or pretrained weights."""

import dataclasses
import math
from pathlib import Path

from kd_jax import data, models, zoo
from kd_jax.errors import UserError
from kd_jax.recipes.settings import ImageSettings, RunSettings
from kd_jax.recipes.steps.architectures import log_architecture
from kd_jax.recipes.steps.datasets import read_splits
from kd_jax.recipes.steps.intensity import set_intensity_range
from kd_jax.zoo.hub import HubError


def choose_default_architecture(geometry: data.Geometry, width: int = 24, stem_output_size: int = 32) -> str:
    """Returns a network of under 1 MB whose stem downsamples `geometry` to about `stem_output_size` pixels."""
    stride = round(math.sqrt(geometry.height * geometry.width) / stem_output_size)
    return f"small_{width}_stride_{stride}" if stride > 1 else f"small_{width}"


def is_checkpoint_reference(model_name: str) -> bool:
    """Returns whether `model_name` refers to saved or pretrained weights rather than to an architecture."""
    is_saved = (Path(model_name) / zoo.serialization.WEIGHTS_FILENAME).is_file() or (
        Path(model_name) / "model"
    ).is_dir()
    return is_saved or not models.is_architecture_name(model_name)


def set_input_size(model: zoo.Model, input_size: int) -> zoo.Model:
    """Returns `model` with an input of about `input_size`² pixels and the same aspect ratio. 0 keeps the size."""
    if not input_size:
        return model
    preprocessing, geometry = model.preprocessing, model.preprocessing.geometry
    scale = input_size / math.sqrt(preprocessing.input_shape[0] * preprocessing.input_shape[1])
    geometry = dataclasses.replace(geometry, height=round(geometry.height * scale), width=round(geometry.width * scale))
    return dataclasses.replace(model, preprocessing=dataclasses.replace(preprocessing, geometry=geometry))


def match_input_to_images(
    model: zoo.Model, split_indices: data.SplitIndices, input_size: int, resize: str = "", crop: float = 1.0
) -> zoo.Model:
    """Returns `model` with the images' aspect ratio and intensity range, and an input of about `input_size`² pixels.

    Args:
        model: A network that accepts any input size.
        split_indices: The images.
        input_size: The geometric mean of the input's height and width.
        resize: The resize mode, or "" to choose it from the images.
        crop: The fraction of the decoded height and width that the network receives.
    """
    channels = model.preprocessing.geometry.channels
    geometry = dataclasses.replace(split_indices.choose_geometry(resize=resize), channels=channels)
    preprocessing = dataclasses.replace(model.preprocessing, geometry=geometry, crop=crop)
    return set_input_size(dataclasses.replace(model, preprocessing=preprocessing), input_size)


def open_default_model(model_name: str) -> zoo.Model:
    """Opens a hub model that an "auto" setting selected. If the download fails, the error names the offline options."""
    try:
        return zoo.open_model(model_name)
    except HubError as error:
        raise UserError(
            f"The default teacher and student are pretrained, and {model_name} is not in the Hugging Face cache and "
            "could not be downloaded. Without network access: copy that cache from another machine (HF_HOME); or set "
            "config.teacher.source to a saved model, or to '' to train a teacher first, and config.student.model to a "
            "local model, or config.student.max_size_mb=1 for a student that is trained from scratch."
        ) from error


def prepare_for_fine_tuning(
    model: zoo.Model, classes: tuple[str, ...], run_settings: RunSettings, *, multi_label: bool = False
) -> zoo.Model:
    """Returns `model` with a head for `classes` and the run's training settings.

    Args:
        model: A built-in network with saved or pretrained weights.
        classes: The class names of the head. If empty, the head is removed.
        run_settings: The precision and `remat`.
        multi_label: Whether the head is multi-label.
    """
    zoo.require_native(model, "Fine-tuning")
    return zoo.set_precision(
        zoo.replace_head(model, classes, multi_label=multi_label, remat=run_settings.remat), run_settings.precision
    )


def initialize_model(
    model_name: str,
    split_indices: data.SplitIndices,
    image_settings: ImageSettings,
    run_settings: RunSettings,
    seed: int,
    *,
    has_head: bool = True,
) -> tuple[zoo.Model, data.Splits]:
    """Creates a model to train on `split_indices`.

    Args:
        model_name: An architecture, "auto", or saved or pretrained weights.
        split_indices: The images and classes.
        image_settings: The input size, resize mode and crop.
        run_settings: The precision and `remat`.
        seed: The seed of a new network's weights.
        has_head: False for a backbone without a classification layer.

    Returns:
        The model, and the images of `split_indices` decoded for it.
    """
    classes, multi_label = split_indices.classes if has_head else (), split_indices.source.labels.ndim == 2
    if is_checkpoint_reference(model_name):
        model = set_input_size(zoo.open_model(model_name), image_settings.size)
        model = set_intensity_range(model, split_indices.choose_geometry().intensity_range)
        model = prepare_for_fine_tuning(model, classes, run_settings, multi_label=multi_label)
        preprocessing = model.preprocessing
        geometry = dataclasses.replace(
            preprocessing.geometry, resize=image_settings.resize or preprocessing.geometry.resize
        )
        crop = image_settings.crop if image_settings.crop < 1 else preprocessing.crop
        preprocessing = dataclasses.replace(preprocessing, geometry=geometry, crop=crop)
        model = dataclasses.replace(model, preprocessing=preprocessing)
        log_architecture(model_name, model)
        return model, read_splits(split_indices, geometry)
    geometry = split_indices.choose_geometry(image_settings.size, image_settings.resize)
    architecture = choose_default_architecture(geometry) if model_name == "auto" else model_name
    module = models.build(architecture, len(classes), **run_settings.module_options)
    splits = read_splits(split_indices, geometry)
    preprocessing = zoo.Preprocessing.measure(splits.train.images, geometry, image_settings.crop)
    model = zoo.create(module, preprocessing, classes, multi_label=multi_label, seed=seed)
    log_architecture(architecture, model)
    return model, splits
