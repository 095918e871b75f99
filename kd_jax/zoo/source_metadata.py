"""The class names and preprocessing that a user supplies for a model whose file lacks them."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kd_jax.errors import UserError, format_name_list, validate_choice
from kd_jax.files import read_json
from kd_jax.zoo.model import Model
from kd_jax.zoo.preprocessing import Preprocessing
from kd_jax.zoo.serialization import translate_load_errors

logger = logging.getLogger(__name__)

DEFAULT_INPUT_SIZE = 224
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _convert_to_tuple(value: Any) -> tuple:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


@dataclasses.dataclass(frozen=True)
class SourceMetadata:
    """Overrides for what `open_model` reads from a source. A field that is None keeps the source's value.

    Attributes:
        classes: The name of each logit.
        multi_label: Whether each logit is an independent binary label.
        size: The network's input size after cropping: one number, or [height, width].
        channels: 1 or 3.
        resize: "crop", "pad" or "stretch".
        crop: The fraction of the decoded height and width that the central crop keeps.
        mean: The mean of pixels in [0, 1]: one value, or one per channel.
        std: The standard deviation of pixels in [0, 1]: one value, or one per channel.
        layout: "NHWC" or "NCHW", the input layout of an ONNX file, a function or a PyTorch module.
        output: The name of the ONNX output that holds the logits or probabilities.
    """

    classes: list[str] | None = None
    multi_label: bool | None = None
    size: int | list[int] | None = None
    channels: int | None = None
    resize: str | None = None
    crop: float | None = None
    mean: float | list[float] | None = None
    std: float | list[float] | None = None
    layout: str | None = None
    output: str | None = None

    @classmethod
    def from_json(cls, metadata: Mapping[str, Any] | str | Path | None) -> SourceMetadata:
        """Returns the fields of a mapping or of a JSON file. None gives no overrides."""
        with translate_load_errors("", f"Cannot read the metadata {metadata}"):
            is_path = isinstance(metadata, str | Path)
            fields = dict(read_json(Path(str(metadata)).expanduser()) if is_path else metadata or {})  # type: ignore
        for field_name in fields:
            validate_choice("metadata field", field_name, [field.name for field in dataclasses.fields(cls)])
        if fields.get("layout") is not None:
            validate_choice("metadata layout", str(fields["layout"]), ("NHWC", "NCHW"))
        for field_name, expected_type, type_name in (
            ("classes", list | tuple, "a list"),
            ("multi_label", bool, "a boolean"),
        ):
            if not isinstance(fields.get(field_name), expected_type | None):  # type: ignore[operator]
                raise UserError(f"The metadata field {field_name} must be {type_name}, got {fields[field_name]!r}.")
        return cls(**fields)

    def update_preprocessing(self, preprocessing: Preprocessing) -> Preprocessing:
        """Returns `preprocessing` with the fields that are set."""
        with translate_load_errors("", "The metadata's preprocessing is invalid"):
            height, width, channels = preprocessing.input_shape
            geometry = dataclasses.replace(
                preprocessing.geometry,
                channels=self.channels or channels,
                resize=self.resize or preprocessing.geometry.resize,
            )
            mean = preprocessing.mean if self.mean is None else tuple(map(float, _convert_to_tuple(self.mean)))
            std = preprocessing.std if self.std is None else tuple(map(float, _convert_to_tuple(self.std)))
            crop = preprocessing.crop if self.crop is None else self.crop
            preprocessing = Preprocessing(geometry, mean, std, crop)
            preprocessing.validate()
            if self.size is None and self.crop is None:
                return preprocessing
            if self.size is not None:
                height, width = self.size if isinstance(self.size, list | tuple) else (self.size, self.size)
            return Preprocessing.from_center_crop((height, width, geometry.channels), crop, mean, std, geometry.resize)

    def update_classes(self, model: Model) -> Model:
        """Returns `model` with `classes` and `multi_label`, if they are set."""
        if self.multi_label is not None:
            model = dataclasses.replace(model, multi_label=self.multi_label)
        if self.classes is None:
            return model
        classes, logit_count = tuple(map(str, self.classes)), model.infer_output_shapes().logits.shape[1]
        if len(classes) != logit_count:
            raise UserError(f"The metadata has {len(classes)} classes, but the model has {logit_count} logits.")
        if duplicate_names := [
            class_name for class_name, occurrence_count in Counter(classes).items() if occurrence_count > 1
        ]:
            raise UserError(f"The metadata field classes has duplicate names: {format_name_list(duplicate_names, 4)}.")
        return dataclasses.replace(model, classes=classes)

    def choose_normalization(self, model_name: str, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Returns ImageNet's mean and std for 3 `channels`, or else 0 and 1. Warns unless the fields override both."""
        mean, std = (_IMAGENET_MEAN, _IMAGENET_STD) if channels == 3 else ((0.0,), (1.0,))
        statistics = {"mean": mean, "std": std}
        if default_assignments := [
            f"{statistic_name}={statistic_value}"
            for statistic_name, statistic_value in statistics.items()
            if getattr(self, statistic_name) is None
        ]:
            logger.warning(
                "WARNING: %s does not specify mean or std, so pixels in [0, 1] are normalized with %s. "
                "Set other values in the metadata (teacher.metadata).",
                model_name,
                " and ".join(default_assignments),
            )
        return mean, std
