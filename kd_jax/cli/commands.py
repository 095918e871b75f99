"""One function per subcommand, which calls the Python API and prints the result.

Parameter names are argparse destinations. Imports are local, so that `--help` imports neither JAX nor NumPy.
"""

import json
import shlex
import sys
from pathlib import Path
from typing import Any

from kd_jax.errors import UserError


def _print_columns(title: str, descriptions_by_name: dict[str, str]) -> None:
    print(title)
    for component_name, description in descriptions_by_name.items():
        print(f"  {component_name:<{max(map(len, descriptions_by_name))}}  {description}".rstrip())


def _load_custom_module(model: str, reference: str | None) -> Any:
    from kd_jax import zoo

    return zoo.load_custom_module(model, reference) if reference else None


def _parse_slurm_parameters(tokens: list[str] | None) -> dict[str, int | str] | None:
    assignments = (token.partition("=")[::2] for token in tokens or ())
    return (
        None
        if tokens is None
        else {
            parameter_name: int(parameter_value) if parameter_value.isdigit() else parameter_value
            for parameter_name, parameter_value in assignments
        }
    )


def print_components(config: str | None, overrides: dict[str, str]) -> None:
    """Implements `kd-jax list`: prints the built-in components, or the fields of `config`."""
    from kd_jax import recipes
    from kd_jax.cli.listing import list_components
    from kd_jax.files import flatten_config

    if config:
        fields = flatten_config(recipes.load_config(config, overrides).to_dict())
        _print_columns(config, {field_name: repr(field_value) for field_name, field_value in fields.items()})
    else:
        for title, descriptions_by_name in list_components().items():
            _print_columns(title, descriptions_by_name)


def run_config(
    config: str, workdir: str | None, store: str | None, overrides: dict[str, str], **distributed_options: Any
) -> None:
    """Implements `kd-jax run`: runs `config`, and prints its notes and summary metrics.

    Args:
        config: A built-in config name or a config file.
        workdir: The run directory, or None for the default.
        store: The stage cache directory, or None for WORKDIR/stages.
        overrides: The `--config.*` values, by dotted field name.
        **distributed_options: The arguments of `distributed.initialize_processes`.
    """
    from kd_jax import distributed, parallel, recipes, report

    distributed.initialize_processes(**distributed_options)
    run_directory = Path(workdir or recipes.get_default_run_directory(config))
    with distributed.exit_on_peer_failure():
        run_results = recipes.run(config, workdir, overrides, store=store)
    if parallel.is_primary_process():
        _print_columns("\n".join(run_results["notes"]), report.format_summary_metrics(run_results))
        report_path = run_directory / "report.html"
        print(f"Saved {run_directory / 'model'}" + (f" and {report_path}" if report_path.exists() else ""))


def inspect_source(source: str, output: str | None, overrides: dict[str, str]) -> None:
    """Implements `kd-jax inspect`: prints what was detected in `source`, and writes any contact sheet."""
    from kd_jax import data, report
    from kd_jax.cli.reader_settings import open_any_source

    opened_source = open_any_source(source, overrides)
    if output is not None:
        report.check_contact_sheet_path(output, opened_source)
    if isinstance(opened_source, data.Source):
        summary = data.summarize_source(opened_source)
    else:
        summary = data.summarize_segmentation_source(opened_source)
    print(data.format_source_summary(summary))
    if output is not None:
        report.write_contact_sheet(opened_source, output)
        print(f"Saved {output}")


def print_predictions(
    model: str, paths: list[str], module: str | None, overrides: dict[str, str], **options: Any
) -> None:
    """Implements `kd-jax predict`: prints the predictions as CSV.

    Args:
        model: The model or run directory.
        paths: The input files or directories.
        module: The `module:name` reference of a custom architecture or head, or None.
        overrides: The `--config.data.*` reader settings, by dotted field name.
        **options: Further arguments of `inference.predict`.
    """
    from kd_jax import inference
    from kd_jax.cli.reader_settings import parse_reader_settings
    from kd_jax.files import format_csv_row

    options |= parse_reader_settings(overrides)
    for row_index, row in enumerate(
        inference.predict(model, paths, module=_load_custom_module(model, module), **options)
    ):
        cells = [round(cell, 4) if isinstance(cell, float) else cell for cell in row.values()]
        sys.stdout.write(("" if row_index else format_csv_row(row)) + format_csv_row(cells))


def print_evaluation(model: str, source: str, module: str | None, overrides: dict[str, str], **options: Any) -> None:
    """Implements `kd-jax evaluate`: prints the metrics as JSON.

    Args:
        model: The model or run directory.
        source: The data source to evaluate on.
        module: The `module:name` reference of a custom architecture or head, or None.
        overrides: The `--config.data.*` reader settings, by dotted field name.
        **options: Further arguments of `inference.evaluate`.
    """
    from kd_jax import inference
    from kd_jax.cli.reader_settings import parse_reader_settings

    options |= parse_reader_settings(overrides)
    metrics = inference.evaluate(model, source, module=_load_custom_module(model, module), **options)
    print(json.dumps(metrics, indent=1))


def adapt_model(
    model: str, support: str, output: str, image_size: int | None, module: str | None, overrides: dict[str, str]
) -> None:
    """Implements `kd-jax adapt`: saves a few-shot or pretrained model, adapted to a support set, as a classifier.

    Args:
        model: The model or run directory, or a pretrained model.
        support: The labelled examples.
        output: The classifier's model directory.
        image_size: The input size of a pretrained model, or None for the default.
        module: The `module:name` reference of a custom architecture or head, or None.
        overrides: The `--config.data.*` reader settings, by dotted field name.
    """
    from kd_jax import inference
    from kd_jax.cli.reader_settings import parse_reader_settings

    options = parse_reader_settings(overrides)
    if options.pop("background_index", None) is not None or options.pop("ignore_index", None) is not None:
        raise UserError("--config.data.background_index and ignore_index apply to masks, which adapt does not accept.")
    inference.adapt(model, support, output, image_size=image_size, module=_load_custom_module(model, module), **options)
    print(f"Saved {output}")


def export_model(model: str, output: str, module: str | None, **options: Any) -> None:
    """Implements `kd-jax export`: writes the classifier to `output`.

    Args:
        model: The model or run directory.
        output: The output path.
        module: The `module:name` reference of a custom architecture or head, or None.
        **options: Further arguments of `inference.export`.
    """
    from kd_jax import inference

    summary = inference.export(model, output, module=_load_custom_module(model, module), **options)
    print(f"The float program's probabilities match the JAX model's within {summary['probability_error']:.1e}.")
    if "scheme" in summary:
        message = (
            "Chose the int8 scheme {scheme}, which keeps {agreement:.1%} of the predictions on {image_count} images."
        )
        print(message.format_map(summary))
    print(f"Saved {output} ({summary['byte_count'] / 1e6:.2f} MB)")


def run_sweep(
    experiment: str, workdir: str | None, slurm: list[str] | None, overrides: dict[str, str], **options: Any
) -> None:
    """Implements `kd-jax sweep`: executes the unfinished runs of `experiment`, and prints the table.

    Args:
        experiment: The experiment file, optionally followed by `:ARGUMENT`.
        workdir: The sweep directory, or None for a directory under runs/ named after `experiment`.
        slurm: NAME=VALUE parameters of the Slurm jobs, or None to run locally.
        overrides: The `--config.*` values for all runs, by dotted field name.
        **options: Further arguments of `recipes.sweep`.
    """
    from kd_jax import recipes

    sweep_directory = Path(workdir or Path("runs") / Path(experiment).name.replace(".py", "").replace(":", "_"))
    failures = recipes.sweep(experiment, sweep_directory, overrides, slurm=_parse_slurm_parameters(slurm), **options)
    if (sweep_directory / "table.md").exists():
        print((sweep_directory / "table.md").read_text("utf-8"), end="")
    if failures:
        run_name, error_message = next(iter(failures.items()))
        raise UserError(
            f"{len(failures)} of the runs failed; the same command retries them. "
            f"The first failed run is {run_name}: {error_message}"
        )


def run_search(
    config: str,
    space: list[str],
    workdir: str | None,
    slurm: list[str] | None,
    overrides: dict[str, str],
    **options: Any,
) -> None:
    """Implements `kd-jax search`: executes the unfinished trials, and prints the table and the best command.

    Args:
        config: A built-in config name or a config file.
        space: NAME=RANGE entries.
        workdir: The search directory, or None for a directory under runs/ named after `config`.
        slurm: NAME=VALUE parameters of the Slurm jobs, or None to run locally.
        overrides: The `--config.*` values for all trials, by dotted field name.
        **options: Further arguments of `recipes.search`.
    """
    from kd_jax import recipes

    search_directory = Path(workdir or f"{recipes.get_default_run_directory(config)}_search").expanduser()
    ranges = dict(range_spec.partition("=")[::2] for range_spec in space)
    best_trial = recipes.search(
        config, ranges, search_directory, overrides, slurm=_parse_slurm_parameters(slurm), **options
    )
    print((search_directory / "table.md").read_text("utf-8"))
    print("The best is trial {trial}, with {metric}={value:.4g}, in {run_directories[0]}:".format_map(best_trial))
    flags = (f"--config.{path}={field_value}" for path, field_value in best_trial["overrides"].items())
    print(shlex.join(["kd-jax", "run", config, *flags]))


def write_report(directory: str) -> None:
    """Implements `kd-jax report`: writes the tables for the runs in `directory`, and prints the Markdown table."""
    from kd_jax.report import write_tables

    print(write_tables(directory), end="")
