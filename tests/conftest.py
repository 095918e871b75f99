"""Shared fixtures: small datasets, models and process runners."""

import contextlib
import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Set before JAX and kd_jax are imported. The compilation cache lasts for one test session.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory(prefix="kd_jax-tests-")
    os.environ["KD_JAX_CACHE"] = _CACHE.name
# Compilation dominates the test duration, so reduce XLA optimization.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1 --xla_gpu_autotune_level=0"
)
# On a GPU, preallocation would exhaust other workers' memory, and the tolerances require full float32 matmul precision.
os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
# Imports and tracing allocate millions of long-lived objects, which each full garbage collection traverses.
gc.set_threshold(100_000)

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from PIL import Image

from kd_jax import data, models, runtime, training, zoo
from kd_jax.cli import main
from kd_jax.training import loop
from kd_jax.zoo import batched

runtime.tune_process()
jax.config.update("jax_disable_most_optimizations", True)
settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

SHORT_PLAN = training.Plan(steps=120, batch_size=32, optimizer="adamw", learning_rate=0.02)
# Unoptimized programs compile about 40% faster, and run about four times slower.
MAX_UNOPTIMIZED_STEPS = 50


def pytest_collection_modifyitems(items):
    """Schedules the slowest test file first, to balance the load across xdist workers."""
    items.sort(key=lambda item: item.path.name != "test_devices.py")


@contextlib.contextmanager
def enable_xla_optimization():
    """Enables XLA's code optimization for the programs that are compiled inside the block."""
    was_disabled = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", was_disabled)


@pytest.fixture(scope="session", autouse=True)
def selective_xla_optimization():
    """Optimizes only batched inference, and training jobs of more than `MAX_UNOPTIMIZED_STEPS` steps."""
    advance_trainers = loop._Loop.advance_trainers

    def advance_with_optimization(self, trainers, stop):
        # The plan is part of a cached program's key, so rounding errors do not depend on the order of the tests.
        plans = [getattr(trainer.job.task, "plan", None) for trainer in trainers]
        is_long_job = any(plan is None or plan.steps > MAX_UNOPTIMIZED_STEPS for plan in plans)
        with enable_xla_optimization() if is_long_job else contextlib.nullcontext():
            advance_trainers(self, trainers, stop)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(loop._Loop, "advance_trainers", advance_with_optimization)
        monkeypatch.setattr(batched, "_apply_to_batch", enable_xla_optimization()(batched._apply_to_batch))
        yield


@pytest.fixture(scope="session")
def tiny_model_name():
    """The config value of a two-layer network, which compiles faster than any built-in architecture."""
    return f"{Path(__file__).with_name('tiny_network.py')}:TinyNet"


@pytest.fixture(scope="session")
def digits():
    return data.load("digits", per_class=40, validation=0.25)


@pytest.fixture(scope="session")
def create_model(digits):
    def build_model(architecture="small_4", classes=digits.train.classes, seed=0, image_size=8, **options):
        preprocessing = zoo.Preprocessing(data.Geometry(image_size, image_size, 1), (0.3,), (0.4,))
        return zoo.create(models.build(architecture, len(classes)), preprocessing, classes, seed=seed, **options)

    return build_model


@pytest.fixture(scope="session")
def teacher(digits, create_model):
    return training.train_classifier(create_model("small_8"), digits.train, plan=SHORT_PLAN)


@pytest.fixture(scope="session")
def teacher_path(teacher, tmp_path_factory):
    path = tmp_path_factory.mktemp("teacher") / "model"
    zoo.save(teacher, path)
    return path


@pytest.fixture(scope="session")
def write_image_directory(digits):
    """Returns a function that writes `images_per_class` digit images per class to ROOT/CLASS/INDEX.png."""

    def write_images(source_directory, classes="012", images_per_class=10, transform=lambda image: image):
        for class_name in classes:
            (source_directory / class_name).mkdir(parents=True)
            for index, image in enumerate(
                digits.train.images[digits.train.labels == int(class_name)][:images_per_class]
            ):
                Image.fromarray(np.ascontiguousarray(transform(image[..., 0]))).save(
                    source_directory / class_name / f"{index}.png"
                )
        return source_directory

    return write_images


@pytest.fixture
def run_cli(capsys):
    """Returns a function that runs kd-jax in this process and returns (exit code, stdout, stderr)."""

    def run_command(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run_command


@pytest.fixture(scope="session")
def start_python():
    """Returns a function that starts a Python subprocess with `device_count` CPU devices."""

    def start_process(*arguments, device_count=1, cwd=None, **environment_overrides):
        environment = (
            os.environ | {"JAX_NUM_CPU_DEVICES": str(device_count), "JAX_PLATFORMS": "cpu"} | environment_overrides
        )
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=environment,
            cwd=cwd,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    return start_process


@pytest.fixture(scope="session")
def run_python(start_python):
    """Returns a function that runs a Python subprocess, asserts exit code 0 and returns its stdout and stderr."""

    def run_process(*arguments, **options):
        process = start_python(*arguments, **options)
        output = process.communicate(timeout=900)[0]
        assert process.returncode == 0, output
        return output

    return run_process
