"""Sends SIGKILL to a run of each recipe at random times, and compares its weights with an uninterrupted run's.

    python experiments/reliability/kills.py [CONFIG ...] [--kills 20] [--steps-per-call 0] [--jobs 2]

A run that finishes before its timeout is compared, and then starts again with an empty image cache.
The exit status is 1 if any weights differ.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kd_jax import recipes
from kd_jax.files import flatten_config

COMMON_OVERRIDES = "train.optimizer=adamw train.steps=200 report=false"
OVERRIDES_BY_CONFIG = {
    "quickstart": "teacher.model=small_8 teacher.train.optimizer=adamw guard=false",
    "data_free": "teachers={teacher} student.model=small_4 generator.train.optimizer=adamw",
    "router": "domains=a=digits#:3,b=digits#3:6 experts=small_4 data.size=8 gate.model=small_4 gate.train.steps=200",
    "few_shot": "data.source=digits ways=3 model=small_4 episodes=10",
}


def build_run_arguments(config, overrides, steps_per_call):
    """Returns the arguments of `kd-jax run`, with `steps_per_call` set in every train group of `config`."""
    field_paths = [
        field_path
        for field_path in flatten_config(recipes.load_config(config).to_dict())
        if field_path.endswith(".steps_per_call")
    ]
    assignments = [
        *f"{COMMON_OVERRIDES} {overrides}".split(),
        *(f"{field_path}={steps_per_call}" for field_path in field_paths),
    ]
    return [config, *(f"--config.{assignment}" for assignment in assignments)]


def run_with_timeout(arguments, directory, timeout=None):
    """Returns whether the run finishes within `timeout` seconds. Otherwise it receives SIGKILL."""
    command = [sys.executable, "-m", "kd_jax", "run", *arguments, "--workdir", directory / "run"]
    environment = os.environ | {"KD_JAX_CACHE": str(directory / "cache"), "KD_JAX_CHECKPOINT_SECONDS": "0.2"}
    try:
        process = subprocess.run(command, env=environment, timeout=timeout, capture_output=True, text=True)
    except subprocess.TimeoutExpired:
        return False
    if process.returncode:
        raise RuntimeError(f"{arguments[0]} exited with status {process.returncode}:\n{process.stderr}")
    return True


def read_weights_and_reset(directory):
    """Returns the contents of the run's weight files, and deletes the run directory and the image cache."""
    weights = [path.read_bytes() for path in sorted((directory / "run/model").rglob("*.safetensors"))]
    for subdirectory in ("run", "cache/data"):
        shutil.rmtree(directory / subdirectory, ignore_errors=True)
    return weights


def run_crash_test(arguments, directory, total_kill_count):
    """Returns whether every run that was killed and resumed saved the weights of an uninterrupted run."""
    config, start_time = arguments[0], time.monotonic()
    run_with_timeout(arguments, directory)
    max_timeout = 0.6 * (time.monotonic() - start_time)
    expected_weights = read_weights_and_reset(directory)
    rng, kill_count, comparison_results = random.Random(config), 0, []
    while kill_count < total_kill_count:
        if run_with_timeout(arguments, directory, rng.uniform(1, max_timeout)):
            comparison_results.append(read_weights_and_reset(directory) == expected_weights)
        else:
            kill_count += 1
    run_with_timeout(arguments, directory)
    comparison_results.append(read_weights_and_reset(directory) == expected_weights)
    run_count, identical_count = len(comparison_results), sum(comparison_results)
    print(f"{config}: {kill_count} SIGKILLs in {run_count} runs, {identical_count} of them bit-identical", flush=True)
    return bool(expected_weights) and all(comparison_results)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="*", choices=OVERRIDES_BY_CONFIG, help="default: all")
    parser.add_argument("--kills", type=int, default=20, help="the number of SIGKILLs per config")
    parser.add_argument(
        "--steps-per-call", type=int, default=0, help="steps_per_call of every train group; 0 is the device default"
    )
    parser.add_argument("--jobs", type=int, default=2, help="the number of configs that are tested concurrently")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory, ThreadPoolExecutor(options.jobs) as executor:
        output_directory = Path(temporary_directory)
        configs = options.configs or list(OVERRIDES_BY_CONFIG)
        if "data_free" in configs:
            run_with_timeout(build_run_arguments("classifier", "data.source=digits model=small_8", 0), output_directory)
        futures = []
        for config in configs:
            overrides = OVERRIDES_BY_CONFIG[config].format(teacher=output_directory / "run")
            arguments = build_run_arguments(config, overrides, options.steps_per_call)
            futures.append(executor.submit(run_crash_test, arguments, output_directory / config, options.kills))
        return 0 if all(future.result() for future in futures) else 1


if __name__ == "__main__":
    sys.exit(main())
