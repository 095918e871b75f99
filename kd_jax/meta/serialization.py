"""Saving and loading learners."""

from pathlib import Path

import flax.linen as nn
import jax

from kd_jax import zoo
from kd_jax.meta.learner import Learner, initialize_head_params
from kd_jax.meta.registry import STORED_HEADS
from kd_jax.zoo import serialization

# Stored ID -> the values that a field has in files that do not store it, where they differ from the current defaults.
_ABSENT_FIELD_VALUES = {
    "Matching": {"stacked_directions": True},
    "Mann": {"clears_slot": False},
    "Oslsm": {"weight_hashing": False},
}


def save(learner: Learner, directory: str | Path) -> None:
    """Saves `learner` and its backbone in `directory`, which must be absent, empty or a saved model."""
    model_kind = "segmenter" if learner.head.input_kind == "maps" else "few_shot"
    metadata = {
        "head": STORED_HEADS.serialize(learner.head),
        "preprocessing": learner.preprocessing and serialization.serialize_preprocessing(learner.preprocessing),
        "has_backbone": learner.backbone is not None,
    }
    format_version = serialization.choose_format_version(
        learner.preprocessing.geometry if learner.preprocessing else None
    )
    with serialization.replace_model_directory(directory) as temporary_path:
        serialization.write_artifact(
            temporary_path, model_kind, metadata, learner.params, format_version=format_version
        )
        if learner.backbone:
            zoo.save(learner.backbone, temporary_path / "backbone")


def load(path: str | Path, module: nn.Module | None = None) -> Learner:
    """Loads a few-shot classifier, regressor or segmenter.

    Args:
        path: A model directory, or the run directory that contains it.
        module: Required only if the head or the backbone is a user's class, since loading imports no code.
    """
    model_kind = "segmenter" if serialization.read_metadata(path)["kind"] == "segmenter" else "few_shot"
    metadata, params = serialization.read_artifact(path, model_kind)
    model_directory = serialization.find_model_directory(path)
    with serialization.translate_load_errors(model_directory):
        backbone = zoo.load(model_directory / "backbone", module) if metadata["has_backbone"] else None
        preprocessing = metadata["preprocessing"] and serialization.deserialize_preprocessing(metadata["preprocessing"])
        head_fields = _ABSENT_FIELD_VALUES.get(metadata["head"].get("class"), {}) | metadata["head"]
        learner = Learner(STORED_HEADS.deserialize(head_fields, module), params, backbone, preprocessing)
        serialization.check_shapes(jax.eval_shape(initialize_head_params, learner, 0), params)
        return learner
