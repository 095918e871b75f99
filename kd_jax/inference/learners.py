"""Opening the learner of a few-shot command: a saved one, or a pretrained backbone with a head without parameters."""

import logging
from collections.abc import Sequence
from pathlib import Path

import flax.linen as nn
import numpy as np

from kd_jax import data, meta, zoo
from kd_jax.errors import UserError
from kd_jax.inference.held_out import HeldOutSelection, select_held_out

logger = logging.getLogger(__name__)


def open_learner(
    model: str | Path, source: data.Source, *, is_segmenter: bool, image_size: int, module: nn.Module | None
) -> tuple[meta.Learner, data.Geometry]:
    """Opens a learner that takes images.

    Args:
        model: A saved few-shot model or segmenter, or a source of `zoo.import_pretrained`.
        source: The images for which a pretrained backbone's input is chosen.
        is_segmenter: Whether a pretrained backbone gets a segmentation head instead of a classification head.
        image_size: The input size of a pretrained backbone in pixels, or 0 for the default.
        module: The user's network or head, if a saved model has one.

    Returns:
        The learner, and the geometry at which to decode its images.
    """
    if zoo.is_pretrained_source(model):
        backbone = zoo.replace_head(zoo.import_pretrained(model), ())
        choose_geometry = meta.choose_segmentation_geometry if is_segmenter else meta.choose_classification_geometry
        backbone = meta.set_input_geometry(backbone, choose_geometry(source, backbone, image_size))
        head = meta.build_head("patch_ridge", meta.SEGMENTERS) if is_segmenter else meta.build_head("ridge")
        return meta.Learner(head, {}, backbone, backbone.preprocessing), backbone.preprocessing.geometry
    if image_size:
        raise UserError(
            f"image_size={image_size} applies only to a pretrained model, and {model} has a fixed input size."
        )
    learner = meta.load(model, module)
    if not learner.preprocessing:
        raise UserError(f"The model in {model} is a sinusoid regressor, and does not accept images.")
    return learner, learner.preprocessing.geometry


def select_evaluated_data(
    model: str | Path, source: data.Source, classes: Sequence[str], labels: np.ndarray, min_class_count: int
) -> HeldOutSelection:
    """Calls `select_held_out` for a saved model. For a pretrained one, it selects every class and image."""
    if not zoo.is_pretrained_source(model):
        return select_held_out(Path(model), source, classes, labels, min_class_count)
    logger.info("The pretraining data of %s is unknown, and may include these classes or images.", model)
    return HeldOutSelection(np.ones(len(classes), bool), np.ones(len(source), bool), is_verified=False)
