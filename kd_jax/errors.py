"""The exception for invalid input, and functions that format its messages."""

import difflib
import importlib
import re
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType


class UserError(ValueError):
    """Invalid input. The message is one line that describes the error; the CLI prints it without a traceback."""


def format_name_list(names: Iterable[object], max_count: int = 20) -> str:
    """Returns the first `max_count` names, comma separated, followed by the number that were omitted."""
    strings = [str(name) for name in names]
    suffix = f" and {len(strings) - max_count} more" if len(strings) > max_count else ""
    return ", ".join(strings[:max_count]) + suffix


def summarize_error(error: object) -> str:
    """Returns the first 300 characters of another library's error message, on one line."""
    return " ".join(str(error).split())[:300]


def is_out_of_memory_error(error: BaseException) -> bool:
    """Returns whether `error` is a failed allocation on the host or on a device. XLA has no exception type for it."""
    is_from_xla = isinstance(error, RuntimeError | ValueError) and not isinstance(error, UserError)
    return isinstance(error, MemoryError) or (
        is_from_xla and bool(re.search("RESOURCE_EXHAUSTED|out.of.memory", str(error), re.IGNORECASE))
    )


def make_unknown_name_error(parameter: str, option_name: str, valid_names: Iterable[str]) -> UserError:
    """Returns the error for an unknown `option_name` of `parameter`. It lists `valid_names` and the closest match."""
    valid_names = list(valid_names)
    close_matches = difflib.get_close_matches(option_name, valid_names, n=1)
    hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    return UserError(f"Unknown {parameter} {option_name!r}.{hint} Valid values: {format_name_list(valid_names)}.")


def validate_choice(parameter: str, option_name: str, options: Collection[str]) -> None:
    """Raises `UserError` unless `option_name`, the value of `parameter`, is in `options`."""
    if option_name not in options:
        raise make_unknown_name_error(parameter, option_name, options)


def get_option[T](parameter: str, option_name: str, options: Mapping[str, T]) -> T:
    """Returns `options[name]`, or raises a `UserError` that names `parameter` and lists the options."""
    validate_choice(parameter, option_name, options)
    return options[option_name]


def import_extra(module_name: str, extra_name: str) -> ModuleType:
    """Imports the optional dependency `module_name`, or raises a `UserError` that names the `extra_name` to install."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise UserError(
            f"Cannot import {module_name} ({error}): install kd-jax with its [{extra_name}] extra."
        ) from error
