"""The trained gate's inference time and memory with 2, 5 and 20 domains of five CIFAR-100 classes each.

    python experiments/routing/scaling.py data/cifar100

It runs on one CPU device, and on two with each batch sharded. Training is short, since only inference is measured.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from kd_jax import data, recipes, route, runtime


def measure_inference(run_directory):
    """Prints the inference times and peak memory of the router in `run_directory`, on its images.npy."""
    runtime.tune_process()
    router, images = route.load(run_directory), np.load(f"{run_directory}/images.npy")
    cells = []
    # The rule-based router runs every expert on every image.
    for timed_router in (router, route.RuleRouter(router.domains, router.geometry, "fusion")):
        timed_router(images)  # The first call includes JIT compilation.
        start_time = time.perf_counter()
        timed_router(images)
        cells.append(f"{time.perf_counter() - start_time:.2f} s")
    # Not getrusage, whose peak is inherited from the parent process.
    peak_kilobytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(" | ".join(cells), f"| {peak_kilobytes // 1024} MB |")


def main(source):
    """Prints the inference cost for 2, 5 and 20 domains of five classes each. `source` needs 100 classes."""
    print("| Domains | Devices | 1,000 images | Running every expert | Peak memory |\n|---|---|---|---|---|")
    for domain_count in (2, 5, 20):
        run_directory, domains = (
            f"runs/scaling/{domain_count}",
            [f"d{index}={source}#{5 * index}:{5 * index + 5}" for index in range(domain_count)],
        )
        overrides = {
            "domains": domains,
            "method": "gate",
            "experts": "small_16",
            "train.steps": 10,
            "gate.train.steps": 400,
            "report": False,
        }
        recipes.run("router", run_directory, overrides, store="runs/scaling/stages")
        images = data.load(source, classes=[f":{5 * domain_count}"], per_class=1).test.images
        np.save(f"{run_directory}/images.npy", np.random.default_rng(0).permutation(images)[:1000])
        for device_count in "12":
            print(f"| {domain_count} | {device_count} | ", end="", flush=True)
            environment = os.environ | {"JAX_NUM_CPU_DEVICES": device_count}
            subprocess.run([sys.executable, __file__, "--measure", run_directory], env=environment, check=True)


if __name__ == "__main__":
    (measure_inference if sys.argv[1] == "--measure" else main)(sys.argv[-1])
