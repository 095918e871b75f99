"""Running a config's recipe in a run directory."""

import contextlib
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from kd_jax import __version__, data, inference, parallel, report, runtime
from kd_jax.files import flatten_config
from kd_jax.recipes import run_directory
from kd_jax.recipes.config import load_config
from kd_jax.recipes.recipe import RecipeResult, RunContext
from kd_jax.recipes.registry import get_recipe
from kd_jax.recipes.wandb_logging import WandbLogger
from kd_jax.training import Stages
from kd_jax.training.training_stage import get_active_history
from kd_jax.zoo.training_hashes import load_training_image_hashes


def run(
    config: str | Path | ConfigDict,
    workdir: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    store: str | Path | None = None,
) -> dict[str, Any]:
    """Runs a config, as `kd-jax run` does.

    Args:
        config: A built-in config's name, a config file or a `ConfigDict`.
        workdir: The run directory, by default runs/CONFIG. A repeated run resumes, and reuses unchanged stages.
        overrides: Dotted path -> value, such as {"train.steps": 500}.
        store: The stage cache directory, which runs may share. By default it is `workdir`/stages.

    Returns:
        The contents of results.json.
    """
    runtime.tune_process()
    start_time = time.monotonic()
    directory = Path(workdir or run_directory.get_default_run_directory(config)).expanduser().resolve()
    config = load_config(config, overrides)
    recipe, fields = get_recipe(config.recipe), flatten_config(config.to_dict())
    run_directory.check_replaceable(directory, recipe, fields, is_explicit=bool(workdir))
    upstream_hashes = _merge_hashes(*map(load_training_image_hashes, recipe.list_input_models(fields)))
    with contextlib.ExitStack() as stack:
        log = wandb_logger = None
        if parallel.is_primary_process():
            stack.enter_context(run_directory.lock_run_directory(directory))
            log = stack.enter_context(run_directory.open_metrics_log(directory, config.tensorboard))
            if project := config.get("wandb"):
                history = get_active_history()
                is_buffered = bool(history and history.should_defer_shareable_stages)
                wandb_logger = WandbLogger(project, directory, config.to_dict(), log, is_buffered=is_buffered)
                log = stack.enter_context(wandb_logger).log_record
        stages = Stages(store or directory / "stages", log)
        recipe_result = recipe.run(config, RunContext(stages, upstream_hashes))
        figures = recipe_result.figures() if config.report else []
        run_results = _summarize_run(recipe_result, stages, time.monotonic() - start_time)
        if parallel.is_primary_process():
            run_directory.write_run(
                directory,
                recipe_result.save,
                run_results=run_results,
                config_values=config.to_dict(),
                figures=figures,
                training_hashes=_merge_hashes(upstream_hashes, recipe_result.training_hashes),
                training_classes=recipe_result.training_classes,
            )
            inference.write_calibration_images(directory, recipe_result.calibration_images)
        if wandb_logger:
            wandb_logger.log_summary(run_results["metrics"])
    if parallel.is_primary_process() and config.report:
        report.write_run_report(directory)
    return run_results


def _merge_hashes(*hashes: np.ndarray | None) -> np.ndarray:
    return np.unique(np.concatenate([data.EMPTY_HASHES, *(array for array in hashes if array is not None)]))


def _summarize_run(recipe_result: RecipeResult, stages: Stages, elapsed_seconds: float) -> dict[str, Any]:
    return {
        "format_version": report.RUN_FORMAT_VERSION,
        "metrics": {
            metric_name: float(metric_value)
            for metric_name, metric_value in recipe_result.metrics.items()
            if math.isfinite(metric_value)
        },
        "headlines": recipe_result.headlines,
        "notes": recipe_result.notes,
        "stages": stages.stage_statuses,
        "step_seconds": stages.step_seconds,
        "seconds": round(elapsed_seconds, 1),
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "version": __version__,
    }
