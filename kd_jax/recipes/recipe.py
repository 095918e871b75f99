"""The interface between the runner and a recipe."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from kd_jax.data import ArrayOrLazy
from kd_jax.errors import get_option
from kd_jax.inference.held_out import TrainingClasses
from kd_jax.training import Stages

# Dotted config paths, each of a string or a list of strings; or a function from the flattened config to the strings.
type InputDeclaration = Sequence[str] | Callable[[Mapping[str, Any]], Sequence[str]]


@dataclasses.dataclass(frozen=True, eq=False)
class RunContext:
    """The inputs that the runner provides to a recipe.

    Attributes:
        stages: The run's stage cache. Training that goes through it is logged, checkpointed and reused.
        upstream_hashes: [N] hashes of the images that the declared input models were trained on. Pass them to
            `data.load` as `known` to keep these images out of the validation and test splits.
    """

    stages: Stages
    upstream_hashes: np.ndarray


@dataclasses.dataclass
class RecipeResult:
    """The outputs that a recipe returns to the runner.

    Attributes:
        save: Writes the model to the given directory.
        metrics: Name -> value, for results.json. Scores are fractions, not percentages.
        headlines: Title -> metric name, for the metrics to print. The primary metric comes last.
        notes: Sentences that describe the run's decisions.
        figures: Returns the report's figure specs. It is not called if `config.report` is false.
        training_hashes: [N] hashes of the images that this run trained on, which later runs must not use for
            evaluation. The runner adds `RunContext.upstream_hashes`.
        training_classes: For a few-shot model or segmenter, the training classes, which `evaluate` excludes, and
            the held-out classes.
        calibration_images: Sets of [N, H, W, C] uint8 images, in order of preference, from which the run stores a
            sample for int8 export. Never test images.
    """

    save: Callable[[Path], None]
    metrics: dict[str, float]
    headlines: dict[str, str]
    notes: list[str] = dataclasses.field(default_factory=list)
    figures: Callable[[], list[dict[str, Any]]] = list
    training_hashes: np.ndarray | None = None
    training_classes: TrainingClasses | None = None
    calibration_images: Sequence[ArrayOrLazy] = ()


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A training procedure, and the config fields that name its inputs.

    Attributes:
        run: Trains and evaluates a model, given the loaded config.
        input_models: The config fields that may name a saved model, such as `["teacher.source"]`, or a function from
            the flattened config to the model paths. A run never overwrites these models, and their training images
            become `RunContext.upstream_hashes`.
        data_sources: The config fields that identify the training data, or such a function. A run with different
            sources does not replace a completed run in the default run directory.
        is_incremental: Whether a run that only adds data sources, or only removes some, may replace that run.
    """

    run: Callable[[ConfigDict, RunContext], RecipeResult]
    input_models: InputDeclaration = ()
    data_sources: InputDeclaration = ()
    is_incremental: bool = False

    def list_input_models(self, fields: Mapping[str, Any]) -> list[str]:
        """Returns the non-empty values that `input_models` declares in the flattened config `fields`."""
        return _read_declared_values(self.input_models, fields, "input_models")

    def list_data_sources(self, fields: Mapping[str, Any]) -> list[str]:
        """Returns the non-empty values that `data_sources` declares in the flattened config `fields`."""
        return _read_declared_values(self.data_sources, fields, "data_sources")


def _read_declared_values(declaration: InputDeclaration, fields: Mapping[str, Any], parameter_name: str) -> list[str]:
    if callable(declaration):
        declared_values = list(declaration(fields))
    else:
        declared_values = []
        for path in [declaration] if isinstance(declaration, str) else declaration:
            field_value = get_option(f"config field in the recipe's {parameter_name}:", path, fields)
            declared_values += field_value if isinstance(field_value, tuple | list) else [field_value]
    return [str(field_value) for field_value in declared_values if field_value]
