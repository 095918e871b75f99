"""The run directory: overwrite protection, locking, and the files that a run writes."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from ml_collections import ConfigDict

from kd_jax import inference, report
from kd_jax.errors import UserError, format_name_list, import_extra
from kd_jax.files import flatten_config, read_json, replace_path_atomically, write_json
from kd_jax.inference.held_out import TrainingClasses
from kd_jax.recipes.recipe import Recipe
from kd_jax.zoo import serialization
from kd_jax.zoo.training_hashes import TRAINING_HASHES_FILENAME


def get_default_run_directory(config: str | Path | ConfigDict) -> Path:
    """Returns runs/NAME, where NAME is a built-in config's name, a config file's stem, or a `ConfigDict`'s `name`."""
    if isinstance(config, ConfigDict):
        config = config.get("name") or str(config.get("recipe")).rpartition(":")[2]
    return Path("runs", Path(config).stem)


def check_replaceable(directory: Path, recipe: Recipe, fields: Mapping[str, Any], *, is_explicit: bool) -> None:
    """Raises `UserError` unless the run would replace only an earlier run of the same job.

    Args:
        directory: The absolute run directory.
        recipe: Declares the input models and the data sources.
        fields: The flattened config.
        is_explicit: Whether the user named `directory`, which permits replacing a model trained on other data.
    """
    serialization.check_replaceable(directory / "model")
    report.check_run_directory(directory)
    if not (directory / "model").exists():
        return
    for model_reference in recipe.list_input_models(fields):
        model_path = Path(model_reference).expanduser().resolve()
        if model_path == directory or model_path.is_relative_to(directory / "model"):
            raise UserError(f"This run would replace its input model, {model_reference}. Choose another --workdir.")
    if not (directory / "results.json").exists():
        return
    with serialization.translate_load_errors(directory):
        previous_fields = {**fields, **flatten_config(read_json(directory / "config.json"))}
    if previous_fields["recipe"] != fields["recipe"]:
        raise UserError(f"{directory} contains a finished {previous_fields['recipe']} run. Choose another --workdir.")
    previous_sources = recipe.list_data_sources(previous_fields)
    previous_paths, current_paths = (
        set(map(os.path.abspath, sources)) for sources in (previous_sources, recipe.list_data_sources(fields))
    )
    is_same_job = (
        (previous_paths <= current_paths or current_paths <= previous_paths)
        if recipe.is_incremental
        else previous_paths == current_paths
    )
    if not (is_explicit or is_same_job):
        raise UserError(
            f"{directory} contains a model of other data ({format_name_list(previous_sources, 5)}). "
            f"Choose another --workdir, or pass --workdir {directory} to replace it."
        )


@contextlib.contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Creates `directory` and holds its lock. Raises `UserError` if another run holds it."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another run is using {directory}. Wait for it, or choose another --workdir.") from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def open_metrics_log(directory: Path, tensorboard: bool) -> Iterator[Callable[[dict], None]]:
    """Yields a function that appends a record to metrics.jsonl and, if `tensorboard`, to the TensorBoard log.

    The file is opened at the first record, so a run that fails validation leaves the previous log intact.
    """
    with contextlib.ExitStack() as stack:
        summary_writer, metrics_file = None, None
        if tensorboard:
            writer_class = import_extra("tensorboardX", "tensorboard").SummaryWriter
            summary_writer = stack.enter_context(writer_class(str(directory / "tensorboard")))

        def write_record(record: dict) -> None:
            nonlocal metrics_file
            metrics_file = metrics_file or stack.enter_context((directory / "metrics.jsonl").open("w", buffering=1))
            metrics_file.write(json.dumps(record) + "\n")
            if summary_writer:
                for metric_name in record.keys() - {"stage", "step"}:
                    summary_writer.add_scalar(f"{record['stage']}/{metric_name}", record[metric_name], record["step"])

        yield write_record
        if not metrics_file:
            (directory / "metrics.jsonl").write_text("")


def write_run(
    directory: Path,
    save_model: Callable[[Path], None],
    *,
    run_results: Mapping[str, Any],
    config_values: Mapping[str, Any],
    figures: list[dict[str, Any]],
    training_hashes: np.ndarray,
    training_classes: TrainingClasses | None,
) -> None:
    """Replaces the model and the JSON files in `directory`, and deletes the outdated report.

    Args:
        directory: The run directory.
        save_model: Writes the model to the directory that it is given.
        run_results: The content of results.json.
        config_values: The content of config.json.
        figures: The figure specifications, for figures.json.
        training_hashes: [N] hashes of the training images. If empty, no hash file is written.
        training_classes: The content of training_classes.json, or None to write no such file.
    """
    # results.json marks a completed run, so it is replaced last and never coexists with a different model.
    with replace_path_atomically(directory / "results.json") as temporary_path:
        write_json(temporary_path, run_results)
        save_model(directory / "model")
        (directory / "results.json").unlink(missing_ok=True)
        write_json(directory / "config.json", config_values)
        write_json(directory / "figures.json", figures)
        (directory / TRAINING_HASHES_FILENAME).unlink(missing_ok=True)
        if len(training_hashes):
            np.save(directory / TRAINING_HASHES_FILENAME, training_hashes)
        (directory / inference.TRAINING_CLASSES_FILENAME).unlink(missing_ok=True)
        if training_classes:
            inference.write_training_classes(directory, *training_classes)
    (directory / "report.html").unlink(missing_ok=True)
