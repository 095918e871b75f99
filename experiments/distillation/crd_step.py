"""Times a training step of CRD against one of KD, with an online teacher and 50,000 examples in the memory banks."""

import argparse
import functools
import statistics
import time

import jax
import numpy as np

from kd_jax import data, distill, models, parallel, runtime, training, zoo
from kd_jax.distill.batches import DistillationTransform
from kd_jax.distill.embedding_statistics import EmbeddingStatistics
from kd_jax.distill.task import DistillationConstants, DistillationTask, OutputShapes

EXAMPLE_COUNT, CLASS_COUNT, BATCH_SIZE = 50_000, 100, 64


def run_step(task, state, constants, transform, sub_batch, key):
    return task.step(state, constants, transform((sub_batch,), key), key)[0]


def create_step_inputs(teacher_name, student_name):
    """Returns the constants, the transform and a batch of random images, on the device."""
    preprocessing, rng = zoo.Preprocessing(data.Geometry(32, 32, 3)), np.random.default_rng(0)
    teacher, student = (
        zoo.create(models.build(architecture, CLASS_COUNT, dtype="auto"), preprocessing)
        for architecture in (teacher_name, student_name)
    )
    shapes, labels = OutputShapes.from_model(teacher), np.arange(EXAMPLE_COUNT) % CLASS_COUNT
    (embedding_size,) = shapes.embedding
    unused_statistics = EmbeddingStatistics(
        np.zeros(embedding_size), np.eye(embedding_size), np.zeros((CLASS_COUNT, embedding_size))
    )
    constants = DistillationConstants(student, unused_statistics, np.arange(CLASS_COUNT), labels, shapes)
    transform = DistillationTransform(zoo.fold_batch_norm(teacher), data.choose_augment("cifar", 3), CLASS_COUNT)
    indices = rng.choice(EXAMPLE_COUNT, BATCH_SIZE, replace=False)
    images = rng.integers(0, 256, (BATCH_SIZE, 32, 32, 3), np.uint8)
    sub_batch = {"images": images, "labels": labels[indices], "example_indices": indices}
    return jax.device_put((constants, transform, sub_batch))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="resnet_56", help="the default pair is the benchmark's fastest")
    parser.add_argument("--student", default="resnet_20")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    runtime.tune_process()
    inputs, key = create_step_inputs(arguments.teacher, arguments.student), jax.random.key(0)
    step_functions, states = {}, {}
    for method_name in ("kd", "crd"):
        method = distill.parse_method(method_name)
        task = DistillationTask(method.terms, method.label_weight, training.Plan(optimizer="sgd"))
        step_functions[method_name] = parallel.jit(functools.partial(run_step, task), donate_argnums=0)
        states[method_name] = parallel.jit(task.init, fast_compile=True)(inputs[0], key)

    durations = {method_name: [] for method_name in states}
    for _ in range(1 + arguments.repeats):  # The first call includes JIT compilation.
        for method_name, step_function in step_functions.items():
            start_time = time.perf_counter()
            states[method_name] = jax.block_until_ready(step_function(states[method_name], *inputs, key))
            durations[method_name].append(1000 * (time.perf_counter() - start_time))
    median_milliseconds = {
        method_name: statistics.median(milliseconds[1:]) for method_name, milliseconds in durations.items()
    }
    for method_name, milliseconds in durations.items():
        print(
            f"{method_name}: {median_milliseconds[method_name]:.1f} ms "
            f"({min(milliseconds[1:]):.1f} to {max(milliseconds[1:]):.1f})"
        )
    print(f"crd / kd: {median_milliseconds['crd'] / median_milliseconds['kd']:.2f}")


if __name__ == "__main__":
    main()
