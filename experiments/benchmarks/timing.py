"""The inputs, timer and JSON output that the JAX and PyTorch benchmarks share."""

import json
import os
import re
import statistics
import sys
import time
from pathlib import Path

import numpy as np

ON_GPU = "BENCHMARK_GPU" in os.environ
PRECISION = "bfloat16" if ON_GPU else "float32"
STEP_INPUT_SHAPES = {
    "wrn_16_2": (64, 32, 32, 3),
    "resnet_20": (64, 32, 32, 3),
    "mobilenet_0.5": (32, 96, 96, 3),
    "conv4": (128, 28, 28, 1),
}
MAML_TASK_COUNT, MAML_LEARNING_RATE = 32, 0.4


def sample_normal(*shape, seed=0):
    """Returns standard normal float32 samples of `shape`, determined by `seed`."""
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def create_loss_inputs(loss_name, batch_size=512):
    """Returns the arguments of the loss `loss_name`: "triplet", "rkd" or "nst". Only "triplet" uses `batch_size`."""
    if loss_name == "nst":
        return sample_normal(64, 16, 16, 32), sample_normal(64, 16, 16, 64, seed=1)
    if loss_name == "rkd":
        return sample_normal(128, 64), sample_normal(128, 128, seed=1)
    return (
        sample_normal(batch_size, 64),
        sample_normal(batch_size, 128, seed=1),
        np.random.default_rng(0).integers(100, size=batch_size),
    )


def create_maml_inputs():
    """Returns the weights of four stride-2 convolutions and a head, and five support and query images per task."""
    weights = {
        f"kernel{index}": sample_normal(3, 3, 64 if index else 1, 64, seed=index) / (24 if index else 3)
        for index in range(4)
    }
    weights |= {f"bias{index}": np.zeros(64, np.float32) for index in range(4)}
    weights |= {"head": sample_normal(64, 5) / 8, "head_bias": np.zeros(5, np.float32)}
    return (
        weights,
        sample_normal(MAML_TASK_COUNT, 5, 28, 28, 1, seed=5),
        sample_normal(MAML_TASK_COUNT, 5, 28, 28, 1, seed=6),
    )


def measure_median_seconds(function, synchronize, end_to_end=False):
    """Returns the median duration of `function()`, excluding the first measurement, which includes compilation.

    Args:
        function: The function to time.
        synchronize: Called with the result of `function`. Returns when the device has finished.
        end_to_end: Whether `function` is a complete job, which is timed once, rather than one step.
    """
    # On a GPU, steps are dispatched asynchronously, as they are in training.
    call_count, durations = 20 if ON_GPU and not end_to_end else 1, []
    for _ in range(2 if end_to_end else 10):
        start_time = time.perf_counter()
        for _ in range(call_count):
            output = function()
        synchronize(output)
        durations.append((time.perf_counter() - start_time) / call_count)
    return statistics.median(durations[1:])


def run_requested_job(jobs):
    """Calls `jobs[sys.argv[1]]` with the remaining arguments, and prints its metrics as JSON."""
    metrics = jobs[sys.argv[1]](*sys.argv[2:]) or {}
    # `getrusage` is unsuitable, because a process inherits its peak memory from its parent.
    peak_kilobytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(json.dumps(metrics | {"peak_mb": peak_kilobytes // 1024}))
