"""Running a sweep: skipping completed runs, grouping the others, launching them and writing the tables."""

import collections
import functools
import itertools
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from kd_jax import __version__, distill, report
from kd_jax.data import open_source, parse_domain_specs
from kd_jax.data.source import hash_file_metadata, is_hidden
from kd_jax.errors import UserError
from kd_jax.files import flatten_config, read_json, write_json
from kd_jax.fingerprint import compute_fingerprint
from kd_jax.plugins import load_object
from kd_jax.recipes import launchers
from kd_jax.recipes.sweep_execution import COMPLETION_FILENAME, ERROR_FILENAME, RunRequest, execute_group
from kd_jax.recipes.sweep_grid import Sweep, SweepRun, load_sweep

logger = logging.getLogger(__name__)

# The runs of a group hold their data and their students in memory at the same time.
_MAX_GROUP_SIZE = 8


def _hash_referenced_input(field_value: str) -> str:
    """Hashes the files or the code that a config value refers to, if any."""
    try:
        ((path, _),) = parse_domain_specs([field_value]).values()
        path = os.path.expanduser(path)
        if os.path.isdir(path):
            directory_entries = os.walk(path, followlinks=True)
            file_paths = [
                os.path.join(parent_directory, filename)
                for parent_directory, _, filenames in directory_entries
                for filename in filenames
                if not is_hidden(filename)
            ]
            return hash_file_metadata(sorted(file_paths))
        if os.path.isfile(path):  # A label table also covers the images that it lists.
            images_hash = open_source(path).content_hash if path.lower().endswith((".csv", ".tsv", ".jsonl")) else ""
            return compute_fingerprint(hash_file_metadata([path]), images_hash)
        return compute_fingerprint(
            [load_object(object_spec) for object_spec in re.findall(r"[\w./-]*[A-Za-z_]\w*:[A-Za-z_]\w*", field_value)]
        )
    except UserError, OSError:  # The run reports the invalid input when it executes.
        return ""


def _hash_run_inputs(config: ConfigDict, hash_referenced_input: Callable[[str], str]) -> str:
    fields = flatten_config(config.to_dict())
    field_values = itertools.chain.from_iterable(
        field_value if isinstance(field_value, tuple) else (field_value,) for field_value in fields.values()
    )
    input_hashes = [hash_referenced_input(field_value) for field_value in field_values if isinstance(field_value, str)]
    return compute_fingerprint(__version__, fields, input_hashes)


def _compute_group_key(config: ConfigDict) -> str | None:
    """Returns a hash of what runs must have in common to share an online teacher, or None if the run has none."""
    if config.recipe != "distill":
        return None
    try:
        method = distill.parse_method(config.method)
    except UserError:
        return None
    is_online = config.teacher.online or config.data.mixup or config.data.cutmix
    if not method.all_terms or not (is_online or method.requires_online_teacher):
        return None
    return compute_fingerprint(config.seed, config.data.to_dict(), config.teacher.to_dict(), config.train.batch_size)


def _read_error_message(request: RunRequest, log_location: str) -> str:
    """Returns the error message of a run in another process, or "", from its files: submitit's results are pickles."""
    directory = Path(request.directory)
    if (directory / COMPLETION_FILENAME).exists():
        return ""
    if (directory / ERROR_FILENAME).exists():
        return f"see {directory / ERROR_FILENAME}"
    return f"the process exited without writing {COMPLETION_FILENAME}; see {log_location}"


def execute_runs(
    runs: Mapping[str, SweepRun],
    sweep_directory: Path,
    *,
    store: str | Path | None = None,
    slurm: Mapping[str, Any] | None = None,
    gpu_count: int = 0,
    share_teacher: bool = True,
) -> dict[str, str]:
    """Executes the unfinished `runs`, whose keys are directories in `sweep_directory`.

    See `sweep` for the options and result.
    """
    if slurm is not None and gpu_count:
        raise UserError(f"--gpus={gpu_count} cannot be combined with --slurm. Set gpus_per_node in --slurm instead.")
    store = Path(store or sweep_directory / "stages").expanduser().resolve()
    hash_referenced_input = functools.cache(_hash_referenced_input)
    requests_by_key = collections.defaultdict(list)
    for run_name, run in runs.items():
        directory, input_hash = sweep_directory / run_name, _hash_run_inputs(run.config, hash_referenced_input)
        completion_path = directory / COMPLETION_FILENAME
        if (
            completion_path.exists()
            and read_json(completion_path) == input_hash
            and (directory / "results.json").exists()
        ):
            logger.info("%s: already finished", run_name)
            continue
        completion_path.unlink(missing_ok=True)
        (directory / ERROR_FILENAME).unlink(missing_ok=True)
        group_key = _compute_group_key(run.config) if share_teacher else None
        requests_by_key[group_key or run_name].append(
            RunRequest(run.source, run.overrides, str(directory), str(store), input_hash)
        )
    groups = [
        group
        for matching_requests in requests_by_key.values()
        for group in itertools.batched(matching_requests, _MAX_GROUP_SIZE)
    ]
    requests = [request for group in groups for request in group]

    if groups and slurm is not None:
        launchers.launch_on_slurm(groups, sweep_directory / "slurm", slurm)
        error_messages = [_read_error_message(request, str(sweep_directory / "slurm")) for request in requests]
    elif groups and gpu_count:
        launchers.launch_on_gpus(groups, gpu_count)
        error_messages = [_read_error_message(request, "the output above") for request in requests]
    else:
        error_messages = [error_message for group in groups for error_message in execute_group(group)]
    return {
        str(Path(request.directory).relative_to(sweep_directory)): error_message
        for request, error_message in zip(requests, error_messages)
        if error_message
    }


def write_sweep_index(
    sweep_directory: Path,
    runs: Mapping[str, SweepRun],
    metrics: Sequence[str],
    table_cells: Sequence[Sequence[Any]] = (),
) -> None:
    """Writes the sweep.json from which `report.write_tables` takes its rows and columns; see `Sweep`."""
    labels = {run_name: run.labels for run_name, run in runs.items()}
    write_json(sweep_directory / "sweep.json", {"metrics": metrics, "runs": labels, "table_cells": table_cells})


def sweep(
    experiment: str | Path | Sweep,
    workdir: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    store: str | Path | None = None,
    slurm: Mapping[str, Any] | None = None,
    gpu_count: int = 0,
    share_teacher: bool = True,
) -> dict[str, str]:
    """Executes a sweep's unfinished runs and writes its tables, as `kd-jax sweep` does.

    Args:
        experiment: A `Sweep`, or a file for `load_sweep`.
        workdir: The parent of the run directories.
        overrides: Config overrides for all runs.
        store: The stage cache directory that the runs share. By default it is `workdir`/stages.
        slurm: submitit's parameters, such as {"slurm_partition": "gpu", "timeout_min": 600}, to run on Slurm.
        gpu_count: If positive, the runs are distributed over this many local GPUs, with one process each.
        share_teacher: Whether runs with the same online teacher, data and seed train in one program.

    Returns:
        The error message of each failed run, by the relative path of its directory.
    """
    sweep_definition = experiment if isinstance(experiment, Sweep) else load_sweep(experiment)
    sweep_directory, runs = Path(workdir).expanduser().resolve(), sweep_definition.create_runs(overrides or {})
    report.check_table_directory(sweep_directory)
    write_sweep_index(sweep_directory, runs, sweep_definition.metrics, sweep_definition.table_cells)
    error_messages = execute_runs(
        runs, sweep_directory, store=store, slurm=slurm, gpu_count=gpu_count, share_teacher=share_teacher
    )
    if len(error_messages) < len(runs):
        report.write_tables(sweep_directory)
    return error_messages
