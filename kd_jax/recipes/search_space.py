"""The search space of a hyperparameter search, and the config overrides of its points."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kd_jax.errors import UserError, import_extra
from kd_jax.files import flatten_config
from kd_jax.recipes.config import load_config

# A list of choices, or text: "LOW..HIGH", "log:LOW..HIGH" or comma-separated choices.
type SearchRange = str | Sequence[Any]

_INTERVAL_PATTERN = re.compile(r"(log:)?([-+\d.e]*\d)\.\.([-+\d.e]+)")
_CHOICE_SEPARATOR_PATTERN = re.compile(r",(?![^()\[\]]*[)\]])")  # A comma outside parentheses and brackets.
# With other values of these fields, the trials would be scored on different validation images.
_SPLIT_FIELDS = ("seed", "data.source", "data.seed", "data.validation", "data.test", "data.classes", "data.ways")


def _is_placeholder(parameter_name: str, overrides: Mapping[str, Any]) -> bool:
    return any(
        isinstance(override_value, str) and f"{{{parameter_name}}}" in override_value
        for override_value in overrides.values()
    )


def create_trial_overrides(overrides: Mapping[str, Any], point: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `overrides` with each value of `point` in place of its placeholder "{NAME}", or else as a field."""
    trial_overrides = dict(overrides)
    for parameter_name, sampled_value in point.items():
        if _is_placeholder(parameter_name, overrides):
            trial_overrides = {
                path: override_value.replace(f"{{{parameter_name}}}", str(sampled_value))
                if isinstance(override_value, str)
                else override_value
                for path, override_value in trial_overrides.items()
            }
        else:
            trial_overrides[parameter_name] = sampled_value
    return trial_overrides


def _parse_range(parameter_name: str, search_range: SearchRange, is_float_field: bool) -> Any:
    """Returns the Optuna distribution. An interval with integer bounds is discrete, unless `is_float_field`."""
    distributions = import_extra("optuna", "optuna").distributions
    try:
        if not isinstance(search_range, str):
            return distributions.CategoricalDistribution(list(search_range))
        if match := _INTERVAL_PATTERN.fullmatch(search_range):
            is_log, *bounds = match.groups()
            if is_float_field or not all(bound.lstrip("+-").isdigit() for bound in bounds):
                return distributions.FloatDistribution(*map(float, bounds), log=bool(is_log))
            return distributions.IntDistribution(*map(int, bounds), log=bool(is_log))
        if len(choices := _CHOICE_SEPARATOR_PATTERN.split(search_range)) < 2:
            raise ValueError("expected LOW..HIGH, log:LOW..HIGH or comma-separated choices")
        return distributions.CategoricalDistribution([choice.strip() for choice in choices])
    except (ValueError, TypeError) as error:
        raise UserError(f"The search range {parameter_name}={search_range!r} is invalid: {error}") from error


def parse_space(config: str, space: Mapping[str, SearchRange], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the Optuna distribution of each name in `space`, after loading the config with every bound and choice.

    Args:
        config: A built-in config's name, or a config file.
        space: Maps a config field, or a placeholder in a value of `overrides`, to its range.
        overrides: The config overrides of all trials.
    """
    if not space:
        raise UserError("The search space is empty. Specify at least one NAME=RANGE, such as train.steps=100..1000.")
    if split_fields := [parameter_name for parameter_name in space if parameter_name in _SPLIT_FIELDS]:
        raise UserError(f"{split_fields[0]} cannot be searched, since it changes the validation images.")
    fields = flatten_config(load_config(config).to_dict())
    distributions = {
        parameter_name: _parse_range(
            parameter_name, space[parameter_name], isinstance(fields.get(parameter_name), float)
        )
        for parameter_name in space
    }
    extreme_values = {
        parameter_name: getattr(distribution, "choices", None) or (distribution.low, distribution.high)
        for parameter_name, distribution in distributions.items()
    }
    first_point = {parameter_name: candidate_values[0] for parameter_name, candidate_values in extreme_values.items()}
    for parameter_name, candidate_values in extreme_values.items():
        for candidate_value in candidate_values:
            load_config(config, create_trial_overrides(overrides, first_point | {parameter_name: candidate_value}))
    return distributions
