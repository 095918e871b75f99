"""Reading and validating the settings of a distillation loss."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from kd_jax.errors import UserError, validate_choice

_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a finite number", str: "a string"}


def get_parameter_defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """Returns the default of each named parameter of a function or class, or `Parameter.empty` if it has none."""
    return {
        parameter_name: parameter.default
        for parameter_name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }


def _convert_to_tuple(setting_value: Any) -> tuple[Any, ...]:
    return setting_value if isinstance(setting_value, tuple) else (setting_value,)


def _convert_setting(setting_name: str, setting_value: Any, default: Any) -> Any:
    if isinstance(default, tuple) and default:
        if not (elements := _convert_to_tuple(setting_value)):
            raise UserError(f"{setting_name} takes at least one value, got ().")
        return tuple(_convert_setting(setting_name, element, default[0]) for element in elements)
    if (setting_type := type(default)) not in _TYPE_DESCRIPTIONS:
        return setting_value
    if setting_type is float and type(setting_value) is int:
        return float(setting_value)
    if type(setting_value) is not setting_type or (setting_type is float and not math.isfinite(setting_value)):
        raise UserError(f"{setting_name} takes {_TYPE_DESCRIPTIONS[setting_type]}, got {setting_value!r}.")
    return setting_value


def convert_settings(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the names and types of settings.

    Args:
        settings: The new values by name.
        defaults: The current value of every valid name. An integer is converted if that is a float, and a scalar if
            it is a tuple.

    Returns:
        The converted `settings`.
    """
    for setting_name in settings:
        validate_choice("setting", setting_name, defaults)
    return {
        setting_name: _convert_setting(setting_name, setting_value, defaults[setting_name])
        for setting_name, setting_value in settings.items()
    }


def validate_builtin_settings(settings: Mapping[str, Any]) -> None:
    """Raises `UserError` for a number outside its range. The ranges of a user's settings are unknown."""
    for setting_name, setting_value in settings.items():
        if setting_name.endswith("blocks"):
            continue
        numeric_values = [element for element in _convert_to_tuple(setting_value) if type(element) in (int, float)]
        if setting_name.endswith(("temperature", "temperatures", "count", "width", "ratio")):
            if any(numeric_value <= 0 for numeric_value in numeric_values):
                raise UserError(f"{setting_name} must be positive, got {setting_value}.")
        elif setting_name.endswith(("momentum", "fraction")):
            if any(not 0 <= numeric_value <= 1 for numeric_value in numeric_values):
                raise UserError(f"{setting_name} must be in [0, 1], got {setting_value}.")
        elif any(numeric_value < 0 for numeric_value in numeric_values):
            raise UserError(f"{setting_name} must be non-negative, got {setting_value}.")
