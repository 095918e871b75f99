"""`predict` and `evaluate` for a saved model of any kind, or for a pretrained model with a support set."""

from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import flax.linen as nn

from kd_jax import data, runtime, zoo
from kd_jax.data import SourceOptions
from kd_jax.errors import UserError, get_option
from kd_jax.inference import classifier, few_shot, router, segmenter
from kd_jax.inference.inputs import ImageSources, list_image_inputs
from kd_jax.zoo import serialization

# The `kind` in model.json -> the module that implements `predict` and `evaluate`, and the options that they take.
_KINDS: dict[str, tuple[ModuleType, Collection[str]]] = {
    "classifier": (classifier, ("module", "source_options", "top_k")),
    "router": (router, ("source_options",)),
    "few_shot": (few_shot, ("module", "support", "shots", "image_size", "source_options", "top_k")),
    "segmenter": (
        segmenter,
        ("module", "support", "shots", "image_size", "output", "background_index", "ignore_index"),
    ),
}
# The command-line form of each option that configures a reader.
_READER_FLAGS = {
    "source_options": "A --config.data setting for labels or layout",
    "background_index": "--config.data.background_index",
    "ignore_index": "--config.data.ignore_index",
}


def _resolve_model(
    model: str | Path, labelled_source: str | Path | None, **options: Any
) -> tuple[ModuleType, str | Path, dict[str, Any]]:
    """Returns the implementation for the model's kind, its directory or hub name, and the options that are not None.

    A pretrained model is a segmenter if `labelled_source` has masks, and otherwise a few-shot classifier.
    """
    runtime.tune_process()
    if not zoo.is_pretrained_source(model):
        model_kind, model_location = (
            serialization.read_metadata(model)["kind"],
            serialization.find_model_directory(model),
        )
    elif labelled_source is None:
        raise UserError(f"{model} is not a saved model. If it is a pretrained model, it needs --support DIRECTORY.")
    else:
        model_kind, model_location = "segmenter" if data.has_mask_layout(labelled_source) else "few_shot", model  # type: ignore[assignment]
    implementation, valid_options = get_option("model kind", model_kind, _KINDS)
    options = {option_name: option_value for option_name, option_value in options.items() if option_value is not None}
    for option_name in options:
        if option_name not in valid_options:
            flag = _READER_FLAGS.get(option_name, f"--{option_name.replace('_', '-')}")
            raise UserError(f"{flag} does not apply to {model}, which is a {model_kind} model.")
    return implementation, model_location, options


def predict(
    model: str | Path,
    paths: ImageSources,
    *,
    module: nn.Module | None = None,
    top_k: int | None = None,
    support: str | Path | None = None,
    output: str | Path | None = None,
    image_size: int | None = None,
    source_options: SourceOptions | None = None,
    background_index: int | None = None,
    ignore_index: int | None = None,
) -> Iterator[dict[str, Any]]:
    """Predicts with a saved model, as `kd-jax predict` does.

    Args:
        model: A model directory or its run directory; or, with `support`, a pretrained model such as a hub name.
        paths: An image file, a directory to search, a NumPy array, or a list of these. An array is one [H, W] or
            [H, W, C] image, or an [N, H, W] or [N, H, W, C] batch, and is resized and scaled as a file is.
        module: The user's network or few-shot head, if the model has one.
        top_k: The number of rows per image, in descending order of confidence. It is capped at the class count.
        support: The directory of labelled examples for a few-shot model or segmenter.
        output: The directory that a segmenter writes masks to. The default is "masks".
        image_size: The input size of a pretrained model in pixels.
        source_options: Overrides for the detection of `support`, if it has no masks.
        background_index: As in `data.open_segmentation_source`, if `support` has masks.
        ignore_index: As in `data.open_segmentation_source`, if `support` has masks.

    Returns:
        An iterator of rows in input order, with "path", "label" and "confidence". A router adds "domain". A
        multi-label classifier gives one row per predicted label. A segmenter gives "path", "mask" and "coverage";
        for several object classes it gives a row per class, with its "label" and its "value" in the mask.
        The "path" of an array is "array_I", where I is the image's index among all input images.

    Raises:
        UserError: After the last row, if any image could not be read.
    """
    if top_k is not None and top_k < 1:
        raise UserError(f"--top-k must be at least 1, got {top_k}.")
    inputs = list_image_inputs(paths)
    implementation, model_directory, options = _resolve_model(
        model,
        support,
        module=module,
        image_size=image_size,
        top_k=top_k,
        support=support,
        output=output,
        source_options=source_options,
        background_index=background_index,
        ignore_index=ignore_index,
    )
    if support is None and (reader_option_names := sorted(options.keys() & _READER_FLAGS)):
        raise UserError(f"{_READER_FLAGS[reader_option_names[0]]} applies to --support, which is not set.")
    return implementation.predict(model_directory, inputs, **options)


def evaluate(
    model: str | Path,
    source: str | Path,
    *,
    module: nn.Module | None = None,
    shots: int | None = None,
    support: str | Path | None = None,
    image_size: int | None = None,
    source_options: SourceOptions | None = None,
    background_index: int | None = None,
    ignore_index: int | None = None,
) -> dict[str, float]:
    """Evaluates a saved model, as `kd-jax evaluate` does.

    A classifier or router is evaluated on the source's test split, or else its validation split, or else all images
    that it was not trained on. A few-shot model or segmenter is evaluated on 600 episodes of held-out classes.

    Args:
        model: A model directory or its run directory, or a pretrained model to evaluate as a few-shot model.
        source: A labelled data source. A router takes comma-separated `NAME=SOURCE` entries.
        module: The user's network or few-shot head, if the model has one.
        shots: The number of support examples per class, for a few-shot model or segmenter. The default is 1.
        support: A directory of labelled examples to evaluate with, instead of sampled episodes.
        image_size: The input size of a pretrained model in pixels.
        source_options: Overrides for the detection of `source`, if it has no masks.
        background_index: As in `data.open_segmentation_source`, if `source` has masks.
        ignore_index: As in `data.open_segmentation_source`, if `source` has masks.

    Returns:
        The metrics. NAME_count is the number of images or episodes used for the metric NAME, and NAME_low and NAME_high
        bound its 95% confidence interval. An interval over episodes does not include the uncertainty that comes from
        the source's finite number of images. "held_out_verified" is False if the training classes are unknown.
        If only some images of the source's test split duplicate the model's training images, deduplicated_NAME is
        the metric without them.
    """
    if shots is not None and support is not None:
        raise UserError(f"--shots={shots} applies to sampled episodes, and cannot be combined with --support.")
    implementation, model_directory, options = _resolve_model(
        model,
        support or source,
        module=module,
        shots=shots,
        support=support,
        image_size=image_size,
        source_options=source_options,
        background_index=background_index,
        ignore_index=ignore_index,
    )
    return implementation.evaluate(model_directory, source, **options)
