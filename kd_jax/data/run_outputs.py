"""Recognizing the output of runs inside a data directory, so that it is not read as data."""

import os
from pathlib import Path

_SWEEP_FILE_SUFFIXES = (".json", ".csv", ".html", ".md", ".txt")


def _has_run_marker(directory: Path) -> bool:
    """A run creates `.lock` when it starts, and writes `results.json` and `config.json` when it finishes."""
    is_finished = (directory / "results.json").is_file() and (directory / "config.json").is_file()
    return is_finished or (directory / ".lock").is_file()


def is_run_output(directory: Path) -> bool:
    """Returns whether a directory is a run directory, a subdirectory of one, or a parent of run directories only."""
    if directory.name in ("stages", "tensorboard"):
        return _has_run_marker(directory.parent)
    if directory.name == "model" and (directory / "model.json").is_file():
        return True
    if _has_run_marker(directory):
        has_outputs = (directory / "stages").is_dir() or (directory / "model" / "model.json").is_file()
        return has_outputs or set(os.listdir(directory)) <= {".lock", "metrics.jsonl", "tensorboard", "error.txt"}
    has_run = False
    with os.scandir(directory) as entries:
        for entry in entries:
            # A sweep writes its shared stage cache, summary tables and report next to its run directories.
            if entry.name.startswith(".") or entry.name == "stages" or entry.name.endswith(_SWEEP_FILE_SUFFIXES):
                continue
            if not (entry.is_dir(follow_symlinks=False) and is_run_output(Path(entry))):
                return False
            has_run = True
    return has_run
