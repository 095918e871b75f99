"""Segmentation from a support set, with a saved segmenter or a pretrained backbone."""

import colorsys
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax import Array
from PIL import Image

from kd_jax import data, meta, metrics, parallel, zoo
from kd_jax.constants import IGNORE_INDEX
from kd_jax.data.duplicates import drop_leaked_indices
from kd_jax.data.image_files import get_oriented_size, open_image
from kd_jax.errors import UserError, format_name_list
from kd_jax.files import replace_path_atomically
from kd_jax.inference.inputs import ImageInput, read_in_chunks
from kd_jax.inference.learners import open_learner, select_evaluated_data

_EPISODE_COUNT, _MAX_SHOTS = 600, 50
_HEAD_BATCH_SIZE, _CHUNK_SIZE = 4, 64
# Multiples of this fraction of the hue circle remain well separated for any class count.
_HUE_STEP = (5**0.5 - 1) / 2


@parallel.jit
def _adapt_to_objects(learner: meta.Learner, features: Any, targets: Array) -> Any:
    """Returns one context per object, for [objects, S, H, W] binary `targets`."""
    return jax.lax.map(functools.partial(learner.adapt, features), targets)


def _predict_object_logits(constants: tuple[meta.Learner, Any], features: Any) -> Array:
    """Returns [B, objects, h, w] logits of each object against all other classes."""
    learner, contexts = constants
    logits = jax.vmap(learner.predict, (0, None), out_axes=1)(contexts, features)
    return logits[..., 1] - logits[..., 0]


class _AdaptedSegmenter(NamedTuple):
    """A learner with its input geometry and one support set.

    Attributes:
        learner: The head and the backbone.
        geometry: The geometry at which to decode images.
        contexts: One context per object, stacked along a first axis.
        object_mask_values: Object class name -> mask value. If all classes form one object, its value is 1.
        is_multi_class: Whether the support set's classes are segmented separately.
    """

    learner: meta.Learner
    geometry: data.Geometry
    contexts: Any
    object_mask_values: dict[str, int]
    is_multi_class: bool

    def iterate_logits(self, images: data.ArrayOrLazy) -> Iterator[np.ndarray]:
        """Yields the [objects, h, w] logits of each image."""
        constants = self.learner.drop_feature_extractor(), self.contexts
        for start in range(0, len(images), _CHUNK_SIZE):
            features = meta.embed(self.learner, images[start : start + _CHUNK_SIZE])
            yield from zoo.map_batches(_predict_object_logits, constants, features, _HEAD_BATCH_SIZE)

    def create_mask(self, logits: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Returns a [*shape] uint8 mask: the value of the object with the largest positive logit, or else 0."""
        mask, max_logits = np.zeros(shape, np.uint8), np.zeros(shape, np.float32)
        for mask_value, object_logits in zip(self.object_mask_values.values(), logits):
            logit_image = Image.fromarray(object_logits).resize((shape[1], shape[0]), Image.Resampling.BILINEAR)
            resized_logits = np.asarray(logit_image)
            mask[resized_logits > max_logits] = mask_value
            max_logits = np.maximum(max_logits, resized_logits)
        return mask


def _merge_objects(masks: np.ndarray) -> np.ndarray:
    return np.where(masks == IGNORE_INDEX, IGNORE_INDEX, masks > 0).astype(np.uint8)


def _adapt_segmenter(
    model: str | Path, support: data.SegmentationSource, image_size: int, module: nn.Module | None
) -> _AdaptedSegmenter:
    if len(support.masks) > _MAX_SHOTS:
        raise UserError(
            f"{support.images.name} has {len(support.masks)} masks; the limit for a support set is {_MAX_SHOTS}."
        )
    learner, geometry = open_learner(model, support.images, is_segmenter=True, image_size=image_size, module=module)
    masks = support.read_masks(geometry)[:]
    is_multi_class = len(support.classes) > 2 and learner.head.separates_classes
    masks, class_names = (masks, support.classes) if is_multi_class else (_merge_objects(masks), ("", "object"))
    is_present = data.compute_class_presence(masks, len(class_names), min_area=0).any(0)
    object_mask_values = {
        class_name: mask_value
        for mask_value, class_name in enumerate(class_names)
        if mask_value and is_present[mask_value]
    }
    if not object_mask_values:
        raise UserError(f"The masks in {support.images.name} have no foreground pixel.")
    targets = np.uint8(
        [
            np.where(masks == IGNORE_INDEX, IGNORE_INDEX, masks == mask_value)
            for mask_value in object_mask_values.values()
        ]
    )
    features = meta.embed(learner, data.cache_decoded_images(support.images, geometry))
    contexts = jax.device_get(_adapt_to_objects(learner.drop_feature_extractor(), features, targets))
    return _AdaptedSegmenter(learner, geometry, contexts, object_mask_values, is_multi_class)


def _write_mask(mask: np.ndarray, path: Path, *, is_multi_class: bool) -> None:
    """Writes class indices as a palette PNG, or one object as white on black."""
    image = Image.fromarray(mask if is_multi_class else mask * np.uint8(255))
    if is_multi_class:
        colors = [
            colorsys.hsv_to_rgb(mask_value * _HUE_STEP % 1, 0.8, 255 * (mask_value > 0)) for mask_value in range(256)
        ]
        image.putpalette(np.uint8(colors).tobytes())
    with replace_path_atomically(path) as temporary_path:
        image.save(temporary_path)


def _choose_mask_paths(
    inputs: Sequence[ImageInput], output_directory: Path, support: data.SegmentationSource
) -> dict[str, Path]:
    """Returns input name -> mask path. The files' directory structure is reproduced below `output_directory`."""
    files_by_name = {image_name: image.absolute() for image_name, image in inputs if isinstance(image, Path)}
    common_directory = os.path.commonpath([file.parent for file in files_by_name.values()]) if files_by_name else ""
    mask_paths = {
        image_name: (
            output_directory
            / (files_by_name[image_name].relative_to(common_directory) if image_name in files_by_name else image_name)
        ).with_suffix(".mask.png")
        for image_name, _ in inputs
    }
    input_paths = {Path(file).resolve() for file in (*files_by_name, *support.masks, *support.images.files)}
    if len(set(mask_paths.values())) < len(mask_paths) or any(
        path.resolve() in input_paths for path in mask_paths.values()
    ):
        raise UserError(
            f"Masks in {output_directory} would overwrite an input or each other. "
            "Choose another --output, or rename images that differ only in their suffix."
        )
    return mask_paths


def _get_image_shape(image: Path | np.ndarray) -> tuple[int, ...]:
    """Returns the height and width after EXIF orientation."""
    if isinstance(image, np.ndarray):
        return image.shape[:2]
    with open_image(image) as opened_image:
        return get_oriented_size(opened_image)


def predict(
    model: str | Path,
    inputs: Sequence[ImageInput],
    *,
    support: str | Path | None = None,
    output: str | Path = "masks",
    image_size: int = 0,
    background_index: int | None = None,
    ignore_index: int | None = None,
    module: nn.Module | None = None,
) -> Iterator[dict[str, Any]]:
    """Writes a mask at each image's size.

    If `support` names several object classes and the head separates classes, the mask is a palette PNG of class
    indices. Otherwise every class is foreground, and the mask is 0 or 255.

    Args:
        model: The directory that contains model.json, or a pretrained model.
        inputs: The image files or arrays.
        support: A segmentation source with the support images and masks. Required.
        output: The output directory of the masks.
        image_size: The input size of a pretrained model in pixels, or 0 for the default.
        background_index: As in `data.open_segmentation_source`.
        ignore_index: As in `data.open_segmentation_source`.
        module: The user's network or head, if the model has one.

    Yields:
        A row per image with "path", "mask" (the path of the mask file) and "coverage" (the fraction of foreground
        pixels). With several classes, a row per image and class, which adds its "label" and its "value" in the mask.
    """
    if support is None:
        raise UserError("A segmenter needs --support DIRECTORY, with the subdirectories `images` and `masks`.")
    support_set = data.open_segmentation_source(support, background_index=background_index, ignore_index=ignore_index)
    mask_paths = _choose_mask_paths(inputs, Path(output).expanduser(), support_set)
    segmenter = _adapt_segmenter(model, support_set, image_size, module)
    for chunk, images in read_in_chunks(inputs, segmenter.geometry):
        for (image_name, image), logits in zip(chunk, segmenter.iterate_logits(images)):
            mask = segmenter.create_mask(logits, _get_image_shape(image))
            _write_mask(mask, mask_paths[image_name], is_multi_class=segmenter.is_multi_class)
            for label, mask_value in segmenter.object_mask_values.items():
                row = {
                    "path": image_name,
                    "mask": str(mask_paths[image_name]),
                    "coverage": float(np.mean(mask == mask_value)),
                }
                yield row | {"label": label, "value": mask_value} if segmenter.is_multi_class else row


def _evaluate_support_set(
    model: str | Path,
    source: data.SegmentationSource,
    support: data.SegmentationSource,
    image_size: int,
    module: nn.Module | None,
) -> dict[str, float]:
    segmenter = _adapt_segmenter(model, support, image_size, module)
    source_mask_values = {"object": 1}
    if segmenter.is_multi_class:
        if unknown_names := [
            class_name for class_name in segmenter.object_mask_values if class_name not in source.classes
        ]:
            raise UserError(f"{source.images.name} lacks the support classes {format_name_list(unknown_names, 5)}.")
        source_mask_values = {
            class_name: source.classes.index(class_name) for class_name in segmenter.object_mask_values
        }
    elif len(source.classes) > 2 and set(support.classes[1:]) != set(source.classes[1:]):
        raise UserError(
            f"The support set has one object, but {source.images.name} has {len(source.classes) - 1} object classes. "
            "Use the same classes.txt for --support and the source."
        )
    training_hashes = data.compute_training_hashes(support.images, np.arange(len(support.images)))
    if not zoo.is_pretrained_source(model):
        training_hashes = np.union1d(training_hashes, zoo.load_training_image_hashes(model))
    hashes = data.compute_image_hashes(source.images)
    leaked_hashes = hashes[data.match_image_hashes(source.images, training_hashes)]
    indices = drop_leaked_indices(data.get_evaluation_indices(source.images), hashes, leaked_hashes, "test")

    images = data.take_rows(data.cache_decoded_images(source.images, segmenter.geometry), indices)
    masks = source.read_masks(segmenter.geometry)
    overlap_counts = np.zeros((len(source_mask_values), 2))  # The intersection and the union of each object.
    for index, logits in zip(indices, segmenter.iterate_logits(images)):
        target_mask = masks[index : index + 1][0]
        target_mask = target_mask if segmenter.is_multi_class else _merge_objects(target_mask)
        predicted_mask = segmenter.create_mask(logits, target_mask.shape)
        for object_counts, (class_name, mask_value) in zip(overlap_counts, segmenter.object_mask_values.items()):
            object_target = np.where(
                target_mask == IGNORE_INDEX, IGNORE_INDEX, target_mask == source_mask_values[class_name]
            )
            object_counts += metrics.count_overlap_pixels(predicted_mask == mask_value, object_target)[1]
    ious = {
        f"iou_{class_name}": float(intersection / union)
        for class_name, (intersection, union) in zip(source_mask_values, overlap_counts)
        if union
    }
    return {"miou": float(np.mean([*ious.values()] or 0)), **ious, "classes": len(ious), "images": len(indices)}


def _evaluate_episodes(
    model: str | Path, source: data.SegmentationSource, shots: int, image_size: int, module: nn.Module | None
) -> dict[str, float]:
    learner, geometry = open_learner(model, source.images, is_segmenter=True, image_size=image_size, module=module)
    masks = source.read_masks(geometry)
    presence = data.compute_class_presence(masks, len(source.classes))
    # Class 0 is the background.
    held_out_split_indices = select_evaluated_data(
        model, source.images, source.classes[1:], presence[:, 1:], min_class_count=1
    )
    indices = np.intersect1d(
        np.flatnonzero(held_out_split_indices.image_mask), data.get_evaluation_indices(source.images)
    )
    is_evaluated = held_out_split_indices.class_mask & (presence[indices, 1:].sum(0) > shots)
    classes = {source.classes[mask_value]: int(mask_value) for mask_value in np.flatnonzero(is_evaluated) + 1}
    if not classes:
        raise UserError(
            f"No held-out class of {source.images.name} occurs in more than shots={shots} of the {len(indices)} "
            "evaluation images that the model was not trained on."
        )
    images = data.take_rows(data.cache_decoded_images(source.images, geometry), indices)
    episodes = data.MaskEpisodes.create(images, data.take_rows(masks, indices), presence[indices], classes, shots)
    return {
        **meta.evaluate_segmenter(learner, episodes, shots, _EPISODE_COUNT),
        "classes": len(classes),
        "images": len(indices),
        "held_out_verified": held_out_split_indices.is_verified,
    }


def evaluate(
    model: str | Path,
    source: str | Path,
    *,
    shots: int | None = None,
    support: str | Path | None = None,
    image_size: int = 0,
    background_index: int | None = None,
    ignore_index: int | None = None,
    module: nn.Module | None = None,
) -> dict[str, float]:
    """Evaluates episodes of held-out classes, or one support set, on images that the model was not trained on.

    The images are those of the source's test split, or else of its validation split, or else all.

    Args:
        model: The directory that contains model.json, or a pretrained model.
        source: A segmentation source.
        shots: The number of support images per episode. The default is 1.
        support: A segmentation source to use instead of sampled episodes. Its images count as training images.
        image_size: The input size of a pretrained model in pixels, or 0 for the default.
        background_index: As in `data.open_segmentation_source`, for both sources.
        ignore_index: As in `data.open_segmentation_source`, for both sources.
        module: The user's network or head, if the model has one.

    Returns:
        The counts "classes" and "images". With `support`, also "iou_CLASS" for each class that is present or
        predicted, and their mean "miou". Otherwise the metrics of `meta.evaluate_segmenter`, and "held_out_verified".
    """
    open_source = functools.partial(
        data.open_segmentation_source, background_index=background_index, ignore_index=ignore_index
    )
    if support is None:
        return _evaluate_episodes(model, open_source(source), 1 if shots is None else shots, image_size, module)
    return _evaluate_support_set(model, open_source(source), open_source(support), image_size, module)
