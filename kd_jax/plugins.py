"""Loading a user's code, referenced in a config as `module:name` or `path/file.py:name`."""

import contextlib
import importlib
import importlib.machinery
import runpy
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from kd_jax.errors import UserError


@contextlib.contextmanager
def _prepend_import_path(directory: Path) -> Iterator[None]:
    sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        sys.path.remove(str(directory))


def _import_file(path: Path) -> ModuleType:
    """Imports `path` under a module name that includes a hash of the path, so equal file names do not collide."""
    module_name = f"{path.stem}_{zlib.crc32(bytes(path)):x}"
    if module_name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(module_name, str(path))
        module = sys.modules[module_name] = ModuleType(module_name)
        module.__file__ = str(path)
        try:
            with _prepend_import_path(path.parent):
                loader.exec_module(module)
        except BaseException:
            del sys.modules[module_name]
            raise
    return sys.modules[module_name]


def load_object(reference: str) -> Any:
    """Returns the object that `module:name` or `path/file.py:name` refers to.

    A module is searched for in the working directory first, then on `sys.path`.
    """
    module_reference, _, object_name = reference.rpartition(":")
    try:
        if module_reference.endswith(".py"):
            return getattr(_import_file(Path(module_reference).expanduser().resolve()), object_name)
        with _prepend_import_path(Path.cwd()):
            return getattr(importlib.import_module(module_reference), object_name)
    except (OSError, ImportError, AttributeError, SyntaxError, ValueError, TypeError) as error:
        raise UserError(f"Cannot load {reference}: {error}.") from error


def call_file(path: Path, function_name: str, *arguments: str) -> Any:
    """Executes the Python file `path`, such as a config or an experiment, and calls `function_name(*arguments)`."""
    try:
        with _prepend_import_path(path.resolve().parent):
            return runpy.run_path(str(path))[function_name](*arguments)
    except UserError:
        raise
    except Exception as error:  # Importing the user's file may raise any exception.
        raise UserError(f"Cannot call {function_name}() in {path}: {type(error).__name__}: {error}") from error
