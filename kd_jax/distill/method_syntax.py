"""The syntax of a method string, such as "kd(temperature=2)+0.5*vid"."""

import ast
import re
from typing import Any, NamedTuple

from kd_jax.errors import UserError

# The settings start at the first "(" after the last path separator of a name, since a path may contain parentheses.
_SUMMAND_PATTERN = re.compile(
    r"\s*(?:(?P<factor>\d*\.?\d+(?:e-?\d+)?)\s*\*)?\s*(?P<name>(?:[^=]*[/\\])?[^(]*?)\s*(?P<settings>\(.*?)?\s*",
    re.DOTALL,
)
_BOOLEAN_LITERALS = {"true": True, "false": False}


class Summand(NamedTuple):
    """One `FACTOR*NAME(SETTING=VALUE, ...)` of a method string."""

    factor: float
    name: str
    settings: dict[str, Any]


def _split_sum(method_spec: str) -> list[str]:
    """Splits `method_spec` at each "+" that is outside parentheses."""
    summands, parenthesis_depth = [""], 0
    for character in method_spec:
        parenthesis_depth += (character == "(") - (character == ")")
        if character == "+" and not parenthesis_depth:
            summands.append("")
        else:
            summands[-1] += character
    return summands


def _evaluate_literal(node: ast.expr) -> Any:
    """Returns a hashable value: a list becomes a tuple, and an unquoted identifier a boolean or a string."""
    if isinstance(node, ast.Name):
        return _BOOLEAN_LITERALS.get(node.id, node.id)
    if isinstance(node, ast.Tuple | ast.List):
        return tuple(map(_evaluate_literal, node.elts))
    if isinstance(node, ast.Dict | ast.Set):
        raise ValueError
    return ast.literal_eval(node)


def _parse_settings(method_name: str, settings_text: str) -> dict[str, Any]:
    try:
        match ast.parse(f"method{settings_text}", mode="eval").body:
            case ast.Call(ast.Name(), [], keywords):
                settings = {keyword.arg: _evaluate_literal(keyword.value) for keyword in keywords if keyword.arg}
                if len(settings) == len(keywords):
                    return settings
        raise ValueError
    except (ValueError, SyntaxError) as error:
        raise UserError(
            f"The settings of method {method_name!r} must have the form (NAME=VALUE, ...), with distinct names and "
            f"with numbers, booleans, strings or tuples as values; got {settings_text!r}."
        ) from error


def parse_summands(method_spec: str) -> list[Summand]:
    """Returns the summands of a method string, without checking their names."""
    summands = []
    for summand_text in _split_sum(method_spec):
        factor, method_name, settings_text = _SUMMAND_PATTERN.fullmatch(summand_text).groups()  # type: ignore[union-attr]
        summands.append(
            Summand(
                float(factor or 1), method_name, _parse_settings(method_name, settings_text) if settings_text else {}
            )
        )
    return summands
