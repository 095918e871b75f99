"""Times distillation from WRN-40-2 to WRN-16-2 on a GPU: `kd-jax run` and `kd-jax sweep` compared with PyTorch.

    pip install ".[cuda,benchmarks]"
    python experiments/benchmarks/gpu.py --data data/cifar100

Each process starts with an empty compilation cache and already decoded images. Its wall time includes start-up,
compilation, training with the teacher run on every batch, and scoring the test images. The teacher has random weights,
which does not affect the time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

METHODS = ("kd", "dkd", "dist", "standardized_kd")
SEEDS = (0, 1)
TORCH_SCRIPT = Path(__file__).with_name("torch_gpu_distillation.py")
TORCH_VARIANT_TITLES = {"eager": "PyTorch eager", "graph": "PyTorch compiled, in one CUDA graph"}


def prepare_inputs(source, directory):
    """Writes the teacher, PyTorch's input arrays and the sweep's experiment file, without using the GPU."""
    import jax

    jax.config.update("jax_platforms", "cpu")
    from kd_jax import data, models, zoo

    train, _, test = data.load(source, validation=0)
    np.savez(directory / "arrays.npz", images=train.images, labels=train.labels, test_images=test.images)
    preprocessing = zoo.Preprocessing.measure(train.images)
    zoo.save(
        zoo.create(models.build("wrn_40_2", len(train.classes)), preprocessing, train.classes), directory / "teacher"
    )
    (directory / "experiment.py").write_text(
        "from kd_jax.recipes import Sweep\n"
        f"def get_sweep(): return Sweep('cifar100_paper', grid={{'method': {METHODS}}}, seeds={SEEDS})\n"
    )


def time_process(arguments, cache_directory):
    """Runs Python with empty compilation caches, and returns its wall time and standard output."""
    environment_overrides = {
        "JAX_COMPILATION_CACHE_DIR": f"{cache_directory}/jax",
        "TORCHINDUCTOR_CACHE_DIR": f"{cache_directory}/inductor",
        "TRITON_CACHE_DIR": f"{cache_directory}/triton",
        "BENCHMARK_GPU": "1",
    }
    start_time = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    stdout = subprocess.run(command, env=os.environ | environment_overrides, stdout=subprocess.PIPE, check=True).stdout
    seconds = time.perf_counter() - start_time
    print(f"Finished in {seconds:.1f} s: {' '.join(command[1:5])}", file=sys.stderr, flush=True)
    return seconds, stdout


def time_kd_jax(options, directory, batch_size, step_count, is_sweep):
    """Returns the wall time, and the seconds per step of one student."""
    overrides = {
        "data.source": options.data,
        "teacher.source": directory / "teacher",
        "student.model": "wrn_16_2",
        "method": "kd",
        "train.batch_size": batch_size,
        "train.steps": step_count,
        "train.learning_rate": 0.05,
        "train.nesterov": False,
        "baseline": False,
        "report": False,
    }
    command = ("sweep", directory / "experiment.py") if is_sweep else ("run", "cifar100_paper")
    flags = [f"--config.{field}={field_value}" for field, field_value in overrides.items()]
    with tempfile.TemporaryDirectory() as workdir:
        seconds, _ = time_process(["-P", "-m", "kd_jax", *command, "--workdir", f"{workdir}/run", *flags], workdir)
        run_results = [json.loads(path.read_bytes()) for path in Path(workdir, "run").rglob("results.json")]
    step_seconds = statistics.mean(run_result["step_seconds"]["student"] for run_result in run_results)
    return seconds, step_seconds / (len(METHODS) if is_sweep else 1)  # A sweep's step trains all methods.


def time_torch(variant, directory, batch_size, step_count, is_sweep):
    """Returns the wall time, and the seconds per step of one student."""
    methods = METHODS * len(SEEDS) if is_sweep else ("kd",)
    with tempfile.TemporaryDirectory() as cache_directory:
        arguments = [TORCH_SCRIPT, directory / "arrays.npz", variant, batch_size, step_count, *methods]
        seconds, stdout = time_process(arguments, cache_directory)
    return seconds, json.loads(stdout.splitlines()[-1])["step_seconds"]


def print_comparison(options, directory, batch_size, is_sweep):
    """Prints one row per PyTorch variant, for a single KD run or, if `is_sweep`, for a sweep of methods and seeds."""
    step_count = options.images // batch_size
    title = f"{'4 methods, 2 seeds' if is_sweep else 'KD'}, batch {batch_size}, {step_count:,} steps"
    job_arguments = directory, batch_size, step_count, is_sweep
    variants = ["graph"] if is_sweep else list(TORCH_VARIANT_TITLES)
    timings_by_round = [
        [time_kd_jax(options, *job_arguments), *(time_torch(variant, *job_arguments) for variant in variants)]
        for _ in range(options.repeats)
    ]
    (jax_seconds, jax_step_seconds), *torch_timings = np.median(timings_by_round, 0)
    for variant, (torch_seconds, torch_step_seconds) in zip(variants, torch_timings):
        wall_time_cells = f"{jax_seconds:.1f} s | {torch_seconds:.1f} s | {torch_seconds / jax_seconds:.2f}"
        step_time_cells = (
            f"{jax_step_seconds * 1e3:.2f} ms | {torch_step_seconds * 1e3:.2f} ms "
            f"| {torch_step_seconds / jax_step_seconds:.2f}"
        )
        print(f"| {title} | {TORCH_VARIANT_TITLES[variant]} | {wall_time_cells} | {step_time_cells} |", flush=True)


JOBS = {"batch64": (64, False), "batch512": (512, False), "sweep": (64, True)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--data", type=Path, default=Path("data/cifar100"))
    parser.add_argument(
        "--images", type=int, default=256_000, help="training images per run; 240 epochs are 12,000,000"
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        prepare_inputs(options.data, Path(temporary_directory))
        print(
            "| Job | Variant | kd_jax | PyTorch | Ratio | kd_jax step | PyTorch step | Ratio |\n" + "|---" * 8 + "|",
            flush=True,
        )
        for job_name in options.jobs:
            print_comparison(options, Path(temporary_directory), *JOBS[job_name])
