"""Atomic writes and the user's cache. A crash or a full disk never leaves a partially written file."""

import contextlib
import csv
import functools
import io
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import platformdirs

logger = logging.getLogger(__name__)

_SPREADSHEET_FORMULA = re.compile(r"(?![+-]?[\d.]+\Z)\s*[=+@-]|[\t\r]")


def get_cache_directory(cache_name: str) -> Path:
    """Returns the subdirectory `cache_name` of the user's cache, which `KD_JAX_CACHE` overrides.

    Its contents are safe to delete. It may be read-only or impossible to create, so write with `ensure_cache_entry`.
    """
    directory = Path(os.environ.get("KD_JAX_CACHE") or platformdirs.user_cache_dir("kd_jax")).resolve() / cache_name
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return directory


def is_writable_directory(directory: Path) -> bool:
    """Returns whether a file can be created in `directory`, which is created if it is missing."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True


@functools.cache
def _create_temporary_cache(unwritable_directory: Path) -> tempfile.TemporaryDirectory:
    """Returns a substitute for `unwritable_directory` that is deleted when the process exits."""
    logger.warning(
        "The cache directory %s is not writable, so a temporary one is used. Set KD_JAX_CACHE to a writable directory.",
        unwritable_directory,
    )
    return tempfile.TemporaryDirectory(prefix="kd_jax-cache-", ignore_cleanup_errors=True)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def replace_path_atomically(target: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or directory, which is renamed to `target` unless the block raises."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path, backup_path = (target.with_name(f".{prefix}-{target.name}") for prefix in ("draft", "old"))
    _remove_path(temporary_path)
    try:
        yield temporary_path
        if temporary_path.is_dir() and target.is_dir():  # A rename cannot replace a directory.
            _remove_path(backup_path)
            target.rename(backup_path)
        temporary_path.replace(target)
        _remove_path(backup_path)
    finally:
        _remove_path(temporary_path)


def ensure_cache_entry(entry_path: Path, write_entry: Callable[[Path], Any]) -> Path:
    """Creates a cache entry if it is missing. Other processes that need the same entry wait for it.

    Args:
        entry_path: The entry's path, in a directory from `get_cache_directory`.
        write_entry: Writes the entry, a file or a directory, at the temporary path that it is given.

    Returns:
        The entry's path: `entry_path`, or a path in a temporary directory if `entry_path` is missing and not writable.
    """
    if entry_path.exists():
        return entry_path
    if not is_writable_directory(entry_path.parent):
        entry_path = Path(
            _create_temporary_cache(entry_path.parent.parent).name, entry_path.parent.name, entry_path.name
        )
    with filelock.FileLock(entry_path.with_suffix(".lock")):
        if not entry_path.exists():
            with replace_path_atomically(entry_path) as temporary_path:
                write_entry(temporary_path)
    return entry_path


def write_text(path: Path, text: str) -> None:
    """Atomically writes `text` to `path` as UTF-8."""
    with replace_path_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, json_value: Any) -> None:
    """Atomically writes `json_value` to `path` as JSON. NumPy and JAX arrays become lists or scalars."""
    write_text(path, json.dumps(json_value, indent=1, ensure_ascii=False, default=lambda array: array.tolist()) + "\n")


def read_json(path: Path) -> Any:
    """Returns the parsed content of the JSON file `path`."""
    return json.loads(path.read_bytes())


def flatten_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns nested dictionaries as one dictionary with dotted keys."""
    from flax.traverse_util import flatten_dict  # Slow to import, and most importers of this module do not need it.

    return flatten_dict(dict(config), sep=".")


def format_csv_row(cells: Iterable[Any]) -> str:
    """Returns one CSV line. A string that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    line_buffer = io.StringIO()
    escaped_cells = (
        f"'{cell}" if isinstance(cell, str) and _SPREADSHEET_FORMULA.match(cell) else cell for cell in cells
    )
    csv.writer(line_buffer).writerow(escaped_cells)
    return line_buffer.getvalue().removesuffix("\r\n") + "\n"
