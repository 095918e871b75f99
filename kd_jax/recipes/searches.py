"""Hyperparameter search on validation data: Optuna proposes the trials, and they execute as the runs of a sweep."""

import itertools
import logging
import math
import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kd_jax import report
from kd_jax.errors import UserError, import_extra, validate_choice
from kd_jax.files import read_json, write_json
from kd_jax.recipes.config import load_config
from kd_jax.recipes.search_space import SearchRange, create_trial_overrides, parse_space
from kd_jax.recipes.sweep_grid import SweepRun
from kd_jax.recipes.sweeps import execute_runs, write_sweep_index

logger = logging.getLogger(__name__)

BEST_TRIAL_FILENAME = "best.json"
_VALIDATION_PREFIX = "validation_"
# The first of these metrics that a run reports is the default objective.
_DEFAULT_METRICS = ("validation_balanced_accuracy", "validation_accuracy", "validation_map")
_MINIMIZED_SUFFIXES = ("mse", "loss", "error")
_RANDOM_TRIAL_COUNT = 5


def _round_value(sampled_value: Any) -> Any:
    """Rounds a float to three significant digits, so that the printed overrides reproduce a trial exactly."""
    return float(f"{sampled_value:.3g}") if isinstance(sampled_value, float) else sampled_value


def _choose_metric(run_directory: Path, requested_metric: str) -> str:
    """Returns `requested_metric` or the default, after checking that the run reports it."""
    metric_names = [
        metric_name
        for metric_name in read_json(run_directory / "results.json")["metrics"]
        if metric_name.startswith(_VALIDATION_PREFIX)
    ]
    if not metric_names:
        raise UserError(
            f"The run in {run_directory} has no {_VALIDATION_PREFIX}* metric, and a search never uses test metrics. "
            "Hold out validation images, as with --config.data.validation=0.2."
        )
    metric = requested_metric or next(
        metric_name for metric_name in (*_DEFAULT_METRICS, *metric_names) if metric_name in metric_names
    )
    validate_choice("validation metric", metric, metric_names)
    return metric


def _read_mean_metric(run_directories: Sequence[Path], metric: str) -> float:
    """Returns the mean over the runs, or NaN if a run omitted the metric, as it does for a non-finite value."""
    return statistics.fmean(
        read_json(path / "results.json")["metrics"].get(metric, math.nan) for path in run_directories
    )


def search(
    config: str,
    space: Mapping[str, SearchRange],
    workdir: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    trial_count: int = 20,
    seed_count: int = 1,
    metric: str = "",
    parallel_trials: int = 1,
    **sweep_options: Any,
) -> dict[str, Any]:
    """Searches for the overrides with the best validation metric, as `kd-jax search` does.

    The sampler is seeded, so a repeated call proposes the same trials, skips the completed ones and resumes. A larger
    `trial_count` extends a search. A failed trial counts as the worst, and the search continues.

    Args:
        config: A built-in config's name, or a config file.
        space: Maps a name to a list of choices, or to "LOW..HIGH", "log:LOW..HIGH" or "A,B,C". A name is a config
            field, or a placeholder such as "{T}" in a value of `overrides`.
        workdir: The parent of the run directories. The sweep tables and best.json are also written to it.
        overrides: Config overrides for all trials.
        trial_count: The number of trials.
        seed_count: The number of consecutive seeds, from the config's, over which each trial is averaged.
        metric: The objective, whose name starts with "validation_". By default it is the accuracy or mAP, and balanced
            accuracy for imbalanced classes. It is maximized, unless its name ends with "mse", "loss" or "error".
        parallel_trials: The number of trials that are proposed and executed together.
        **sweep_options: `store`, `slurm`, `gpu_count` and `share_teacher`, as for `sweep`.

    Returns:
        The contents of best.json: "trial", "metric", its "value", and the trial's "overrides" and "run_directories".
    """
    for flag, flag_value in (("--trials", trial_count), ("--seeds", seed_count), ("--parallel", parallel_trials)):
        if flag_value < 1:
            raise UserError(f"{flag} must be at least 1, got {flag_value}.")
    if metric and not metric.startswith(_VALIDATION_PREFIX):
        raise UserError(f"--metric must start with {_VALIDATION_PREFIX}, so that no test data is used, got {metric!r}.")
    search_directory, overrides = Path(workdir).expanduser().resolve(), dict(overrides or {})
    distributions = parse_space(config, space, overrides)
    report.check_table_directory(search_directory)
    optuna = import_extra("optuna", "optuna")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIAL_COUNT, seed=0)
    study = optuna.create_study(sampler=sampler, direction="maximize")
    all_runs: dict[str, SweepRun] = {}
    error_messages: dict[str, str] = {}
    trial_summaries: dict[Any, Any] = {}

    def create_trial_runs(trial: Any) -> dict[str, SweepRun]:
        point = {parameter_name: _round_value(trial.params[parameter_name]) for parameter_name in distributions}
        fields = create_trial_overrides(overrides, point)
        first_seed = load_config(config, fields).seed
        runs, labels = {}, {"trial": trial.number, **point}
        for seed in range(first_seed, first_seed + seed_count):
            seed_fields = fields | {"seed": seed}
            run_name = f"trial{trial.number}/seed{seed}"
            runs[run_name] = SweepRun(labels, load_config(config, seed_fields), config, seed_fields)
        return runs

    for trial_indices in itertools.batched(range(trial_count), parallel_trials):
        trials = [study.ask(distributions) for _ in trial_indices]
        runs_by_trial = list(map(create_trial_runs, trials))
        batch_runs = {run_name: run for runs in runs_by_trial for run_name, run in runs.items()}
        all_runs |= batch_runs
        error_messages |= execute_runs(batch_runs, search_directory, **sweep_options)
        for trial, runs in zip(trials, runs_by_trial):
            run_directories, metric_value = [search_directory / run_name for run_name in runs], math.nan
            if not error_messages.keys() & runs:
                metric = metric if trial_summaries else _choose_metric(run_directories[0], metric)
                metric_value = _read_mean_metric(run_directories, metric)
            if math.isnan(metric_value):
                study.tell(trial, -math.inf)  # The sampler would ignore a FAIL state, and propose similar values again.
                continue
            study.tell(trial, -metric_value if metric.endswith(_MINIMIZED_SUFFIXES) else metric_value)
            first_run = next(iter(runs.values()))
            trial_summaries[trial.number] = {
                "trial": trial.number,
                "metric": metric,
                "value": metric_value,
                "overrides": {
                    path: os.fspath(override) if isinstance(override, Path) else override
                    for path, override in first_run.overrides.items()
                },
                "run_directories": [str(directory) for directory in run_directories],
            }
            labels = ", ".join(f"{label_name}={label}" for label_name, label in first_run.labels.items())
            logger.info("%s: %s=%.4g; the best trial is %d", labels, metric, metric_value, study.best_trial.number)
        write_sweep_index(search_directory, all_runs, [metric] if metric else [])
    if not trial_summaries:
        first_message = next(iter(error_messages.values()), f"{metric} is not finite.")
        raise UserError(f"All {trial_count} trials failed. The first error is: {first_message}")
    report.write_tables(search_directory)
    best_trial = trial_summaries[study.best_trial.number]
    write_json(search_directory / BEST_TRIAL_FILENAME, best_trial)
    return best_trial
