"""Converting override values, which may be command-line strings, to the types of config fields."""

import ast
import math
from typing import Any

from kd_jax.errors import UserError

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}


def _parse_literal(text: str) -> Any:
    """Returns the Python literal in `text`, or `text` itself if it is not one."""
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return text


def _split_items(value: Any) -> list[Any]:
    if not isinstance(value, str):
        return [value] if isinstance(value, int | float) else list(value)
    text = value.strip()
    if isinstance(literal := _parse_literal(text), tuple | list):
        return list(literal)
    unbracketed_text = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
    return [item.strip().strip("'\"") for item in unbracketed_text.split(",") if item.strip()]


def _convert_scalar(value: Any, value_type: type, is_signed: bool) -> Any:
    if value_type is bool:
        return _BOOLEANS[str(value).lower()]
    if value_type in (int, float):
        number = float(value)
        is_in_range = math.isfinite(number) if is_signed else 0 <= number < 2**31
        if not is_in_range or value_type(number) != number:
            raise ValueError(f"value must be a {value_type.__name__} in the valid range, got {value!r}.")
        return value_type(number)
    if value_type is str:
        return str(value)
    return _parse_literal(value) if isinstance(value, str) else value


def convert_value(path: str, value: Any, field_type: type, *, item_type: type = str, is_signed: bool = False) -> Any:
    """Returns `value` as a `field_type`.

    Args:
        path: The field's dotted path, for the error message.
        value: A value or its command-line form, in which commas separate list items.
        field_type: The field's type. For one that is not bool, int, float, str, tuple or list, a string is parsed as
            a Python literal.
        item_type: The type of the items of a tuple or list.
        is_signed: Whether any finite number is valid. Otherwise a number must be in [0, 2**31).
    """
    is_sequence = field_type in (tuple, list)
    scalar_type = item_type if is_sequence else field_type
    try:
        if is_sequence:
            return field_type(_convert_scalar(item, item_type, is_signed) for item in _split_items(value))
        return _convert_scalar(value, field_type, is_signed)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        expected_description = _TYPE_DESCRIPTIONS.get(scalar_type, scalar_type.__name__)
        expected_description += " in [0, 2**31)" if scalar_type in (int, float) and not is_signed else ""
        expected_description = (
            f"a list in which each item is {expected_description}" if is_sequence else expected_description
        )
        raise UserError(f"config.{path} takes {expected_description}, got {value!r}.") from error
