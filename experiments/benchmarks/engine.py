"""Times the training engine on a CPU: the loop's cost per step, and a sweep with a shared online teacher.

python experiments/benchmarks/engine.py loop
python experiments/benchmarks/engine.py sweep --data data/cifar100
"""

import argparse
import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from kd_jax import data, models, runtime, training, zoo

STATE_LEAF_COUNT, CONSTANT_LEAF_COUNT = 50, 200
METHODS = ("kd", "dkd", "dist", "rkd")


@dataclasses.dataclass(frozen=True)
class TrivialTask:
    """A task with 250 array leaves and negligible arithmetic. Every leaf of the state is updated."""

    def init(self, constants, key):
        return constants[:STATE_LEAF_COUNT]

    def step(self, state, constants, batch, key):
        state = [0.5 * leaf + constant for leaf, constant in zip(state, constants)]
        return state, {"loss": state[0].sum() + batch.sum()}

    def result(self, state):
        return {"first": state[0]}


def measure_step_seconds(run_steps, step_count):
    """Returns the marginal seconds per step, which excludes the fixed cost of a run."""
    durations = []
    for run_step_count in (step_count, step_count, 2 * step_count):  # The first run includes JIT compilation.
        start_time = time.perf_counter()
        run_steps(run_step_count)
        durations.append(time.perf_counter() - start_time)
    return (durations[2] - durations[1]) / step_count


def benchmark_loop(options):
    """Prints the step time of `fit` and of a minimal jitted loop on a trivial task, over `options.repeats` rounds."""
    task, examples = TrivialTask(), np.ones((1000, 4), np.float32)
    constants = [np.full(4, index, np.float32) for index in range(CONSTANT_LEAF_COUNT)]
    baseline_step = jax.jit(task.step, donate_argnums=0)

    def run_baseline_loop(step_count):
        device_constants, batch, key = jax.device_put((constants, examples[:8], jax.random.key(0)))
        state = jax.tree.map(jnp.copy, task.init(device_constants, key))
        for _ in range(step_count):
            state, _ = baseline_step(state, device_constants, batch, key)
        jax.block_until_ready(state)

    def make_fit_fn(steps_per_call):
        batches = data.Batches(examples, 8)
        return lambda step_count: training.fit(
            task, constants, batches, steps=step_count, steps_per_call=steps_per_call
        )

    loops = {
        "A minimal jitted loop": (run_baseline_loop, 5000),
        "fit, 1 step per call": (make_fit_fn(1), 5000),
        "fit, 100 steps per call": (make_fit_fn(100), 50_000),
    }
    timings_by_round = [[1e3 * measure_step_seconds(*loop) for loop in loops.values()] for _ in range(options.repeats)]
    baseline_milliseconds = statistics.median(timings[0] for timings in timings_by_round)
    for title, timings in zip(loops, zip(*timings_by_round)):
        median_milliseconds = statistics.median(timings)
        range_text = f"{min(timings):.4f}-{max(timings):.4f}"
        print(
            f"| {title} | {median_milliseconds:.4f} ms ({range_text}) "
            f"| {baseline_milliseconds / median_milliseconds:.1f} |"
        )


def run_sweep(directory, flags):
    """Runs the sweep with an empty compilation cache, and returns its wall time and each student's weights."""
    with tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, "-m", "kd_jax", "sweep", directory / "experiment.py", "--workdir", f"{workdir}/runs"]
        start_time = time.perf_counter()
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{workdir}/compiled"}
        subprocess.run([*command, *flags], env=environment, check=True, capture_output=True)
        seconds = time.perf_counter() - start_time
        weight_paths = sorted(Path(workdir).glob("runs/*/seed0/model/model.safetensors"))
        return seconds, [
            array for path in weight_paths for _, array in sorted(safetensors.numpy.load_file(path).items())
        ]


def benchmark_sweep(options):
    """Compares joint and separate execution of a sweep on the source `options.data`."""
    train_dataset = data.load(options.data, classes=["::10"], per_class=100, validation=0).train
    teacher = zoo.create(
        models.build("wrn_40_2", 10), zoo.Preprocessing.measure(train_dataset.images), train_dataset.classes
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        zoo.save(teacher, directory / "teacher")
        overrides = {
            "data.source": str(options.data),
            "data.classes": "::10",
            "data.per_class": 100,
            "teacher.source": str(directory / "teacher"),
            "student.model": "wrn_16_1",
            "train.batch_size": 64,
            "train.steps": options.steps,
            "train.learning_rate": 0.01,
            "baseline": False,
            "report": False,
        }
        (directory / "experiment.py").write_text(
            "from kd_jax.recipes import Sweep\n"
            f"def get_sweep(): return Sweep('cifar100_paper', {overrides}, grid={{'method': {METHODS}}}, seeds=[0])\n"
        )
        for _ in range(options.repeats):
            joint_seconds, joint_weights = run_sweep(directory, [])
            separate_seconds, separate_weights = run_sweep(directory, ["--no-shared-teacher"])
            max_weight_difference = max(
                abs(joint_array - separate_array).max()
                for joint_array, separate_array in zip(joint_weights, separate_weights, strict=True)
            )
            print(
                f"| Joint {joint_seconds:.0f} s | Sequential {separate_seconds:.0f} s "
                f"| {separate_seconds / joint_seconds:.2f} | Largest weight difference {max_weight_difference:.1g} |"
            )


JOBS = {"loop": benchmark_loop, "sweep": benchmark_sweep}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--data", type=Path, default=Path("data/cifar100"))
    parser.add_argument("--steps", type=int, default=200, help="the step count of each run in the sweep")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    runtime.tune_process()
    JOBS[options.job](options)
