"""Typed, immutable counterparts of the config groups that recipes share. docs/configs.md describes each field."""

import dataclasses
import math
import typing
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from kd_jax import data
from kd_jax.errors import UserError
from kd_jax.training import Plan

_FROM_SCRATCH_DEFAULTS = {
    "steps": 1000,
    "batch_size": 64,
    "optimizer": "muon",
    "learning_rate": 0.02,
    "weight_decay": 0.1,
}
# SGD's weight decay is an L2 penalty, which at Muon's default of 0.1 would shrink the weights to zero.
_SGD_DEFAULTS = {"weight_decay": 5e-4}


def read_settings[T](settings_class: type[T], config: ConfigDict) -> T:
    """Copies a config, or one of its groups, into a dataclass.

    Args:
        settings_class: A dataclass whose fields have the names of config fields. A field whose type is a dataclass is
            read from the group with its name, or from `config` itself if its metadata has "is_inline". A field with a
            default may be absent from `config`.
        config: A loaded config or a group of one. Fields that `settings_class` lacks are ignored.

    Returns:
        An instance of `settings_class`.
    """
    field_values, field_types = {}, typing.get_type_hints(settings_class)
    for field in dataclasses.fields(settings_class):  # type: ignore[arg-type]
        field_name, field_type = field.name, field_types[field.name]
        if field.metadata.get("is_inline"):
            field_values[field_name] = read_settings(field_type, config)
        elif field_name in config:
            is_group = dataclasses.is_dataclass(field_type)
            field_values[field_name] = read_settings(field_type, config[field_name]) if is_group else config[field_name]
    return settings_class(**field_values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The top-level fields that every recipe reads."""

    seed: int
    precision: str
    remat: bool

    @property
    def module_options(self) -> dict[str, Any]:
        """The keyword arguments of `models.build` for a network that will be trained."""
        return {"dtype": self.precision, "remat": self.remat}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """A group that names one network, such as `student`."""

    model: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class SourceSettings:
    """The `data` fields that name a labelled source and override its detection."""

    source: str = ""
    options: data.SourceOptions = dataclasses.field(default=data.SourceOptions(), metadata={"is_inline": True})


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitSettings(SourceSettings):
    """The `data` fields that select a source's classes and split its images."""

    classes: tuple[str, ...] = ()
    ways: int = 0
    per_class: int
    validation: float | None
    test: float
    seed: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """The `data` fields that set a model's input size. A `size` of 0 or an empty `resize` is chosen automatically."""

    size: int
    resize: str
    crop: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.crop <= 1:
            raise UserError(f"config.data.crop must be in (0, 1], got {self.crop}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AugmentSettings:
    """The `data` fields that select the training augmentation."""

    augment: str
    mixup: float = 0.0
    cutmix: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings(SplitSettings, ImageSettings, AugmentSettings):
    """The `data` group of a classification recipe."""

    balance: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """A `train` group. Unlike a `Plan`, it may give its length and milestones in epochs.

    A field whose default depends on the model is None in the config. Unless `fill_defaults` replaces it,
    `create_plan` uses the default for a network that is trained from scratch.
    """

    steps: int
    epochs: int
    batch_size: int
    accumulation_steps: int
    steps_per_call: int
    optimizer: str
    nesterov: bool
    learning_rate: float
    weight_decay: float
    schedule: str
    milestones: tuple[float, ...]
    warmup: float
    clip: float
    ema_decay: float
    frozen_blocks: int | None = None
    freeze_batch_norm: bool | None = None

    def fill_defaults(self, defaults: Mapping[str, Any]) -> TrainSettings:
        """Returns a copy in which each field that is None has its value in `defaults`."""
        return dataclasses.replace(
            self,
            **{
                field_name: default_value
                for field_name, default_value in defaults.items()
                if getattr(self, field_name) is None
            },
        )

    def create_plan(self, image_count: int = 0, *, is_batch_sharded: bool = True) -> Plan:
        """Returns the plan, with its length and milestones in steps.

        Args:
            image_count: The number of images in an epoch. Required if `steps` is 0 and `epochs` is not.
            is_batch_sharded: Whether `batch_size` must be a multiple of the device count.
        """
        defaults = _FROM_SCRATCH_DEFAULTS | (_SGD_DEFAULTS if self.optimizer == "sgd" else {})
        if (resolved_settings := self.fill_defaults(defaults)) != self:
            return resolved_settings.create_plan(image_count, is_batch_sharded=is_batch_sharded)
        if is_batch_sharded:
            data.check_batch_size(self.batch_size)
        if min(self.batch_size, self.accumulation_steps) < 1:
            raise UserError(
                f"batch_size and accumulation_steps must be at least 1, got {self.batch_size} and "
                f"{self.accumulation_steps}."
            )
        is_in_epochs = not self.steps and self.epochs > 0
        if is_in_epochs and not image_count:
            raise UserError(f"epochs={self.epochs} requires a fixed training set, and this stage has none. Set steps.")

        def count_steps(duration: float) -> int:
            images_per_step = self.batch_size * self.accumulation_steps
            return math.ceil(duration * image_count / images_per_step if is_in_epochs else duration)

        plan_arguments = {field.name: getattr(self, field.name) for field in dataclasses.fields(Plan)}
        plan_arguments["steps"] = count_steps(self.epochs if is_in_epochs else self.steps)
        plan_arguments["milestones"] = tuple(
            milestone if milestone < 1 else count_steps(milestone) for milestone in self.milestones
        )
        return Plan(**plan_arguments)
