"""Times each job in kd_jax and in PyTorch, alternating between them, and prints the ratios.

    pip install ".[benchmarks]"
    python experiments/benchmarks/run.py --data DATA [JOB ...]

DATA holds `cifar100`, `omniglot`, `mnist` and `fashion-mnist`; see docs/speed.md. End-to-end jobs are timed from the
start of their process to its exit, with an empty cache, so they include start-up, decoding and compilation.
With BENCHMARK_GPU=1, both libraries run their networks in bfloat16 on a GPU.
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
import timing
from PIL import Image

from kd_jax import data, recipes

SCRIPT_DIRECTORY = Path(__file__).parent
# The allocator settings that kd_jax applies to itself. They also speed up PyTorch, so both libraries use them.
ALLOCATOR_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
DAFL_STEPS = 3000
# An argument that `run_benchmark` replaces with a new run directory.
RUN_DIRECTORY_PLACEHOLDER = "{workdir}"
COMPILED_VARIANTS = ("torch.compile",) if timing.ON_GPU else ()


def run_benchmark(script, *arguments):
    """Runs one job in a new process, and returns its metrics. "seconds" defaults to the wall time of the process."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        environment_overrides = (
            {"KD_JAX_CACHE": temporary_directory} if script == "jax_benchmarks.py" else ALLOCATOR_ENVIRONMENT
        )
        command = [
            sys.executable,
            SCRIPT_DIRECTORY / script,
            *(str(argument).replace(RUN_DIRECTORY_PLACEHOLDER, f"{temporary_directory}/run") for argument in arguments),
        ]
        start_time = time.perf_counter()
        stdout = subprocess.run(
            command, env=os.environ | environment_overrides, stdout=subprocess.PIPE, check=True
        ).stdout
        return {"seconds": time.perf_counter() - start_time} | json.loads(stdout.splitlines()[-1])


def compare_timings(title, jax_arguments, torch_arguments_by_variant, repeat_count):
    """Prints a row for each PyTorch variant. If the jobs report a gradient norm, the norms must agree."""
    runs_by_round = [
        [
            run_benchmark("jax_benchmarks.py", *jax_arguments),
            *(run_benchmark("torch_benchmarks.py", *arguments) for arguments in torch_arguments_by_variant.values()),
        ]
        for _ in range(repeat_count)
    ]

    def summarize_runs(runs):
        seconds = [run["seconds"] for run in runs]
        range_text = f" ({min(seconds):.3g} to {max(seconds):.3g})" if len(runs) > 1 else ""
        accuracy_text = f", {runs[0]['accuracy']:.1%}" if "accuracy" in runs[0] else ""
        return statistics.median(seconds), f"{statistics.median(seconds):.3g} s{range_text}{accuracy_text}"

    (jax_seconds, jax_text), *torch_summaries = map(summarize_runs, zip(*runs_by_round))
    for variant, (seconds, torch_text), run in zip(torch_arguments_by_variant, torch_summaries, runs_by_round[0][1:]):
        np.testing.assert_allclose(
            run.get("gradient_norm", 0),
            runs_by_round[0][0].get("gradient_norm", 0),
            rtol=2e-2 if timing.ON_GPU else 2e-3,
        )
        print(f"| {title} | {jax_text} | {variant} | {torch_text} | {seconds / jax_seconds:.2f} |", flush=True)


def compare_losses(options, output_directory):
    """Times the triplet, RKD and NST losses in both libraries, `options.repeats` times."""
    for loss_name in ("triplet", "rkd", "nst"):
        torch_arguments_by_variant = {
            variant: ["loss", loss_name, variant] for variant in ("the same formula", *COMPILED_VARIANTS)
        }
        compare_timings(
            f"{loss_name} loss and gradient", ["loss", loss_name], torch_arguments_by_variant, options.repeats
        )
    peak_megabytes = run_benchmark("jax_benchmarks.py", "triplet_memory", 4096)["peak_mb"]
    print(f"| triplet at batch 4096: peak memory of the process | {peak_megabytes} MB | | | |")


def compare_steps(options, output_directory):
    """Times a training step of each model in `timing.STEP_INPUT_SHAPES` in both libraries, `options.repeats` times."""
    for architecture in timing.STEP_INPUT_SHAPES:
        compare_timings(
            f"{architecture} training step",
            ["step", architecture],
            {
                variant: ["step", architecture, variant]
                for variant in ("default layout", "channels last", *COMPILED_VARIANTS)
            },
            options.repeats,
        )


def compare_maml(options, output_directory):
    """Times a MAML meta-step in kd_jax and in each PyTorch library, `options.repeats` times."""
    # higher and torchopt process the tasks sequentially, which leaves a GPU idle.
    libraries = ("torch.func", *(COMPILED_VARIANTS or ("higher", "torchopt")))
    compare_timings("MAML meta-step", ["maml"], {library: ["maml", library] for library in libraries}, options.repeats)


def save_npz(path, dataset):
    """Writes the images and labels of `dataset` to `path`, and returns `path`."""
    np.savez(path, images=dataset.images, labels=dataset.labels)
    return path


def compare_episodes(options, output_directory):
    """Times 600 test episodes in both libraries, on the omniglot directory in `options.data`."""
    test_dataset = data.load(options.data / "omniglot", side=28, classes=["vinyals_test"], test=0, validation=0).train
    npz_path = save_npz(output_directory / "omniglot.npz", test_dataset)
    compare_timings(
        "600 test episodes",
        ["episodes", npz_path],
        {f"embedding {variant}": ["episodes", npz_path, variant] for variant in ("each episode", "once")},
        options.repeats,
    )


def compare_refilled(options, output_directory):
    """Times `options.epochs` epochs of ReFilled in both libraries, on the cifar100 directory in `options.data`."""
    train_dataset = data.load(options.data / "cifar100", per_class=26).train
    train_dataset = train_dataset.take(np.random.default_rng(0).permutation(len(train_dataset))[:2560])
    for index, (image, label) in enumerate(zip(train_dataset.images, train_dataset.labels)):
        (output_directory / f"cifar/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(output_directory / f"cifar/{label}/{index}.png")
    npz_path = save_npz(output_directory / "cifar.npz", train_dataset)
    compare_timings(
        f"ReFilled, end-to-end run of {options.epochs} epochs",
        ["refilled", output_directory / "cifar", RUN_DIRECTORY_PLACEHOLDER, options.epochs],
        {
            f"teacher run {variant}": ["refilled", npz_path, variant, options.epochs]
            for variant in ("every step", "once")
        },
        options.repeats,
    )


def compare_data_free(options, output_directory):
    """Runs DAFL with each seed, then doubles kd_jax's step count until its accuracy reaches DAFL's best."""
    source = options.data / "fashion-mnist"
    recipes.run(
        "classifier",
        output_directory / "teacher",
        {"data.source": source, "model": "small_16", "data.augment": "gentle", "train.steps": 1500, "report": False},
    )
    job_arguments = (
        "dafl",
        output_directory / "teacher/model",
        save_npz(output_directory / "fashion.npz", data.load(source).test),
        DAFL_STEPS,
    )
    dafl_runs = [run_benchmark("torch_benchmarks.py", *job_arguments, seed) for seed in range(options.repeats)]
    for step_count in 100 * 2 ** np.arange(7):
        jax_run = run_benchmark(
            "jax_benchmarks.py",
            "data_free",
            output_directory / "teacher",
            source,
            step_count,
            RUN_DIRECTORY_PLACEHOLDER,
        )
        if jax_run["accuracy"] >= max(run["accuracy"] for run in dafl_runs):
            break
    cells = [
        "; ".join(f"{run['seconds']:.3g} s, {run['accuracy']:.1%}" for run in runs) for runs in ([jax_run], dafl_runs)
    ]
    ratio = statistics.median(run["seconds"] for run in dafl_runs) / jax_run["seconds"]
    print(f"| Data-free, {step_count} steps | {cells[0]} | DAFL, {DAFL_STEPS} steps | {cells[1]} | {ratio:.2f} |")


def compare_routing(options, output_directory):
    """Trains a router on five domains in `options.data`, and times its inference in both libraries."""
    domain_specs = ["mnist", "fashion-mnist#::2", "fashion-mnist#1::2", "cifar100#:20", "cifar100#20:30"]
    domains = [f"d{index}={options.data}/{spec}" for index, spec in enumerate(domain_specs)]
    overrides = {
        "domains": domains,
        "method": "gate",
        "experts": ["small_16"] * 3,
        "data.size": 28,
        "data.channels": 1,
        "train.steps": 100,
        "report": False,
    }
    recipes.run("router", output_directory / "router", overrides)
    test_datasets = [
        data.split_source(data.open_source(source), classes=classes).read(data.Geometry(28, 28, 1)).test
        for source, classes in data.parse_domain_specs(domains).values()
    ]
    test_datasets = [
        dataset.take(np.random.default_rng(0).permutation(len(dataset))[:1000]) for dataset in test_datasets
    ]
    images, labels = (
        np.concatenate([getattr(dataset, field) for dataset in test_datasets]) for field in ("images", "labels")
    )
    np.savez(output_directory / "routing.npz", images=images, labels=labels, domains=np.arange(5).repeat(1000))
    job_arguments = ["routing", output_directory / "router", output_directory / "routing.npz"]
    compare_timings(
        "Routing 5,000 images over five domains", job_arguments, {"every expert": job_arguments}, options.repeats
    )


JOBS = {
    "losses": compare_losses,
    "steps": compare_steps,
    "maml": compare_maml,
    "episodes": compare_episodes,
    "refilled": compare_refilled,
    "data_free": compare_data_free,
    "routing": compare_routing,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=40, help="the epoch count of the ReFilled run")
    parser.add_argument(
        "--workdir",
        type=Path,
        default=Path("runs/benchmarks"),
        help="the directory that caches the teacher and the experts",
    )
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # This process shares a GPU with the timed processes.
    options.workdir.mkdir(parents=True, exist_ok=True)
    print("| Job | kd_jax | PyTorch variant | PyTorch time | Ratio |\n|---|---|---|---|---|")
    for job_name in options.jobs:
        JOBS[job_name](options, options.workdir)
