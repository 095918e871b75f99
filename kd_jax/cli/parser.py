"""The command-line arguments."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from kd_jax import __version__
from kd_jax.cli import commands
from kd_jax.errors import UserError

_OVERRIDES_HELP = "Set any config field as in --config.train.steps=500. `kd-jax list CONFIG` prints the fields."
_SIZE_HELP = "the input size of a pretrained model (default: its training size, or 308 for masks)"
_READER_SETTINGS_HELP = (
    "Override the detection of {} as in `kd-jax run`, with --config.data.NAME=VALUE. NAME is layout, image_column, "
    "image_directory, label_column, label_type, label_separator, split_column or split_map; or, for masks, "
    "background_index or ignore_index."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _accept_overrides(command: argparse.ArgumentParser, help_text: str) -> None:
    command.epilog = help_text
    command.set_defaults(overrides={})


def _add_execution_arguments(command: argparse.ArgumentParser) -> None:
    """Adds the options of the commands that execute many runs."""
    command.add_argument("--store", metavar="DIRECTORY", help="a shared stage cache (default: WORKDIR/stages)")
    command.add_argument("--slurm", nargs="*", metavar="NAME=VALUE", help="submit to Slurm, with submitit's parameters")
    command.add_argument(
        "--gpus",
        dest="gpu_count",
        type=int,
        default=0,
        metavar="N",
        help="distribute the runs over N of this host's GPUs, with one process per GPU (default: 0, this process)",
    )
    command.add_argument(
        "--no-shared-teacher",
        dest="share_teacher",
        action="store_false",
        help="train each run separately, instead of sharing one online teacher's forward pass among runs",
    )


def _create_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="kd-jax", description="Distillation, data-free merging, routing and few-shot learning.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(command_name: str, function: Callable, summary: str) -> argparse.ArgumentParser:
        command = subparsers.add_parser(command_name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(function=function)
        return command

    def add_config_command(command_name: str, function: Callable, summary: str) -> argparse.ArgumentParser:
        command = add_command(command_name, function, summary)
        _accept_overrides(command, _OVERRIDES_HELP)
        return command

    def add_model_command(command_name: str, function: Callable, summary: str) -> argparse.ArgumentParser:
        command = add_command(command_name, function, summary)
        command.add_argument("model", help="a model or run directory; for few-shot use, also a pretrained model")
        command.add_argument("--module", metavar="FILE:NAME", help="the custom network or head, if the model has one")
        return command

    command = add_config_command("list", commands.print_components, "list built-in configs, methods, models, datasets")
    command.add_argument("config", nargs="?", help="print this config's fields instead")

    command = add_command("inspect", commands.inspect_source, "print the layout, classes and splits of a data source")
    command.add_argument("source", help="a data source, with labels or with masks")
    command.add_argument("--output", metavar="FILE.png", help="write a contact sheet with one row of images per class")
    _accept_overrides(command, _READER_SETTINGS_HELP.format("the source"))

    command = add_config_command("run", commands.run_config, "run a config; the same command resumes it")
    command.add_argument("config", help="a built-in config's name, or a config file")
    command.add_argument("--workdir", metavar="DIRECTORY", help="the run directory (default: runs/CONFIG)")
    command.add_argument("--store", metavar="DIRECTORY", help="a shared stage cache (default: WORKDIR/stages)")
    multi_host_group = command.add_argument_group("multi-host runs, outside Slurm and TPU pods")
    multi_host_group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    multi_host_group.add_argument("--processes", type=int, metavar="N", help="the number of processes")
    multi_host_group.add_argument("--process-id", type=int, metavar="I", help="this process's index, from 0 to N - 1")

    command = add_model_command("predict", commands.print_predictions, "classify or segment images, and print CSV")
    command.add_argument("paths", nargs="+", help="image files, or directories to search")
    command.add_argument("--top-k", type=int, metavar="N", help="print the N most probable labels of each image")
    command.add_argument("--support", metavar="DIRECTORY", help="the support set of a few-shot model or segmenter")
    command.add_argument("--output", metavar="DIRECTORY", help="where a segmenter writes masks (default: masks)")
    command.add_argument("--image-size", type=int, metavar="PIXELS", help=_SIZE_HELP)
    _accept_overrides(command, _READER_SETTINGS_HELP.format("the support set"))

    command = add_model_command("evaluate", commands.print_evaluation, "evaluate on labelled images, and print JSON")
    command.add_argument("source", help="a data source; uses its test split, else its validation split, else all of it")
    command.add_argument("--shots", type=int, metavar="N", help="support examples per few-shot class (default: 1)")
    command.add_argument("--support", metavar="DIRECTORY", help="score this support set instead of sampled episodes")
    command.add_argument("--image-size", type=int, metavar="PIXELS", help=_SIZE_HELP)
    _accept_overrides(command, _READER_SETTINGS_HELP.format("the source"))

    command = add_model_command("adapt", commands.adapt_model, "save a model and a support set as a classifier")
    command.add_argument("--support", required=True, metavar="DIRECTORY", help="one subdirectory of images per class")
    command.add_argument("--output", required=True, metavar="DIRECTORY", help="the classifier's model directory")
    command.add_argument("--image-size", type=int, metavar="PIXELS", help=_SIZE_HELP)
    _accept_overrides(command, _READER_SETTINGS_HELP.format("the support set"))

    command = add_model_command("export", commands.export_model, "export a classifier to ONNX, StableHLO or LiteRT")
    command.add_argument("--format", choices=("onnx", "stablehlo", "litert"), default="onnx", help="default: onnx")
    command.add_argument("--output", required=True, metavar="FILE", help="a new file, or an earlier export to replace")
    command.add_argument(
        "--quantize",
        choices=("int8", "int8_static", "int8_weight_only"),
        help="quantize an ONNX or LiteRT export; int8 chooses between the other two by measurement",
    )
    command.add_argument(
        "--calibration",
        nargs="+",
        metavar="PATH",
        help="sample images for --quantize (default: those that the run stored)",
    )

    command = add_config_command("sweep", commands.run_sweep, "run an experiment's grid of overrides and seeds")
    command.add_argument("experiment", help="a file that defines get_sweep(); FILE:ARGUMENT passes it an argument")
    command.add_argument("--workdir", metavar="DIRECTORY", help="the sweep directory (default: runs/EXPERIMENT)")
    _add_execution_arguments(command)

    command = add_config_command("search", commands.run_search, "search hyperparameters on validation data")
    command.add_argument("config", help="a built-in config's name, or a config file")
    command.add_argument(
        "space",
        nargs="+",
        metavar="NAME=RANGE",
        help="a config field, or a placeholder {NAME} in an override, with LOW..HIGH, log:LOW..HIGH or A,B,C",
    )
    command.add_argument("--workdir", metavar="DIRECTORY", help="the search directory (default: runs/CONFIG_search)")
    command.add_argument(
        "--metric", default="", metavar="NAME", help="a validation_* metric (default: the primary one)"
    )
    for flag, destination, default, summary in (
        ("--trials", "trial_count", 20, "the number of trials"),
        ("--seeds", "seed_count", 1, "the number of seeds per trial"),
        ("--parallel", "parallel_trials", 1, "the number of trials to execute together"),
    ):
        summary += f" (default: {default})"
        command.add_argument(flag, dest=destination, type=int, default=default, metavar="N", help=summary)
    _add_execution_arguments(command)

    command = add_command("report", commands.write_report, "write tables and plots for the runs in a directory")
    command.add_argument("directory", help="a run directory, or a directory that contains runs at any depth")
    return parser


def _split_overrides(tokens: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Separates `--config.a=v`, `--config.a v`, `--config.a` and `--noconfig.a` from the other tokens."""
    remaining_tokens, overrides, tokens = [], {}, list(tokens)
    while tokens:
        token = tokens.pop(0)
        flag, separator, flag_value = token.partition("=")
        if token.startswith("--noconfig."):
            overrides[token.removeprefix("--noconfig.")] = "false"
        elif token.startswith("--config."):
            if not separator:
                flag_value = tokens.pop(0) if tokens and not tokens[0].startswith("--") else "true"
            overrides[flag.removeprefix("--config.")] = flag_value
        else:
            remaining_tokens.append(token)
    return remaining_tokens, overrides


def parse_arguments(tokens: Sequence[str]) -> tuple[str, Callable[..., None], dict[str, Any]]:
    """Returns the subcommand's name, its function in `commands`, and that function's keyword arguments."""
    tokens, overrides = _split_overrides(tokens)
    arguments = vars(_create_parser().parse_args(tokens))
    command_name, command_function = arguments.pop("command"), arguments.pop("function")
    if "overrides" in arguments:
        arguments["overrides"] = overrides
    elif overrides:
        raise UserError(f"{command_name} takes no --config overrides, got --config.{next(iter(overrides))}.")
    return command_name, command_function, arguments
