"""Measures time and peak memory on large image directories. It generates them in 10 GB of temporary disk space.

python experiments/reliability/large_folders.py streaming   # 0.4 and 4 GB of pixels: train, evaluate, predict
python experiments/reliability/large_folders.py photos      # decodes and caches 1,000 twelve-megapixel JPEGs
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

IMAGE_SIZE = 256
UNIQUE_IMAGE_COUNT = 20
# Runs the command line, and prints the fraction of the training loop's time that the host waits for a batch.
# The first batch is excluded, since it includes starting the reader threads.
INSTRUMENTED_SCRIPT = """
import sys, time
from kd_jax import cli
from kd_jax.training.input_pipeline import InputPipeline

def iterate_with_timing(self, calls, iterate_batches=InputPipeline.iterate_batches):
    batches, wait_seconds = iterate_batches(self, calls), 0
    yield next(batches)
    start_time = request_time = time.perf_counter()
    for index, batch in enumerate(batches, 1):
        now = time.perf_counter()
        wait_seconds += now - request_time
        if index == len(calls) - 1:  # The loop does not resume this generator after the last batch.
            print(f"input wait: {wait_seconds / (now - start_time):.1%} of the training time")
        yield batch
        request_time = time.perf_counter()

InputPipeline.iterate_batches = iterate_with_timing
sys.exit(cli.main())
"""


def write_image_directory(image_directory, image_count, image_size, suffix, noise_amplitude):
    """Writes two classes of smooth images with uniform noise, and returns their total size in GB.

    Encoding is slow, so all but `UNIQUE_IMAGE_COUNT` files are copies with different amounts of padding.
    """
    rng = np.random.default_rng(0)
    for index in range(image_count):
        path = image_directory / "ab"[index % 2] / f"{index}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < UNIQUE_IMAGE_COUNT:
            image = Image.fromarray(rng.integers(200, size=(24, 32, 3), dtype="u1")).resize(image_size, Image.BILINEAR)
            noise = rng.integers(noise_amplitude, size=(*image_size[::-1], 3), dtype="u1")
            Image.fromarray(image + noise).save(path, quality=92)
        else:
            path.write_bytes(path.with_stem(str(index % UNIQUE_IMAGE_COUNT)).read_bytes() + bytes(index))
    return sum(path.stat().st_size for path in image_directory.rglob("*.*")) / 1e9


def measure_process(title, output_directory, *arguments, **environment_variables):
    """Runs Python with `arguments`, and prints its wall time, peak resident memory and input wait."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"KD_JAX_CACHE": str(output_directory / "cache")} | environment_variables
    start_time = time.perf_counter()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
    wait_lines = [line.strip() for line in process.stdout if line.startswith("input wait")]
    _, wait_status, resource_usage = os.wait4(process.pid, 0)
    if wait_status:
        raise RuntimeError(f"{title} exited with status {os.waitstatus_to_exitcode(wait_status)}.")
    print(
        f"{title}: {time.perf_counter() - start_time:.1f} s, {resource_usage.ru_maxrss // 1024} MB",
        *wait_lines,
        flush=True,
    )


def measure_streaming(output_directory):
    """Measures training, evaluation and prediction on large datasets generated in `output_directory`."""
    for image_count in (2_000, 20_000):
        image_directory, run_directory = (
            output_directory / f"images{image_count}",
            output_directory / f"run{image_count}",
        )
        gigabytes = write_image_directory(image_directory, image_count, (IMAGE_SIZE, IMAGE_SIZE), ".bmp", 40)
        print(f"{image_count:,} images, {gigabytes:.1f} GB")
        overrides = {
            "data.source": image_directory,
            "data.size": IMAGE_SIZE,
            "model": "small_8_stride_8",
            "report": "false",
            "train.batch_size": 16,
            "train.steps": image_count // 100,
        }
        flags = [f"--config.{field}={field_value}" for field, field_value in overrides.items()]
        for arguments in (
            ("run", "classifier", "--workdir", run_directory, *flags),
            ("evaluate", run_directory, image_directory),
            ("predict", run_directory, image_directory),
        ):
            measure_process(
                arguments[0], output_directory, "-c", INSTRUMENTED_SCRIPT, *arguments, KD_JAX_MEMORY_MB="32"
            )


def measure_photo_decoding(output_directory):
    """Measures decoding and caching of large JPEGs generated in `output_directory`."""
    size_gb = write_image_directory(output_directory / "photos", 1000, (4000, 3000), ".jpg", 24)
    print(f"1,000 photographs, {size_gb:.1f} GB")
    script = "import sys; from kd_jax import data; data.load(sys.argv[1], side=int(sys.argv[2]))"
    for title, image_size in (("at the default student's size", 0), ("at ResNet-18's size", 235)):
        measure_process(title, output_directory, "-c", script, output_directory / "photos", image_size)


JOBS = {"streaming": measure_streaming, "photos": measure_photo_decoding}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        JOBS[sys.argv[1]](Path(temporary_directory))
