"""The distillation configs that need a GPU: traced with their real networks, and trained with small ones."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from kd_jax import data, distill, models, recipes, training, zoo
from kd_jax.distill.batches import DistillationTransform
from kd_jax.distill.embedding_statistics import EmbeddingStatistics
from kd_jax.distill.task import DistillationConstants, DistillationTask, OutputShapes
from kd_jax.recipes.sweep_grid import load_sweep
from kd_jax.training.optimizers import create_schedule

CONFIG_NAMES = ("cifar100_benchmark", "cifar100_fast", "cifar100_paper", "cub_paper")
EXPERIMENT_DIRECTORY = Path(__file__).parents[2] / "experiments" / "distillation"
CLASS_COUNT = 100


@pytest.mark.parametrize("config_name", CONFIG_NAMES)
def test_training_step_traces_at_full_size(config_name):
    config = recipes.load_config(config_name)
    image_size, batch_size = config.data.size or 32, config.train.batch_size
    preprocessing = zoo.Preprocessing(data.Geometry(image_size, image_size, 3), crop=config.data.crop)
    teacher, student = (
        zoo.create_abstract_model(models.build(group.model, CLASS_COUNT, dtype="bfloat16"), preprocessing)
        for group in (config.teacher, config.student)
    )
    shapes, method = OutputShapes.from_model(teacher), distill.parse_method(config.method)
    (embedding_size,) = shapes.embedding
    statistics = EmbeddingStatistics(
        np.zeros(embedding_size), np.eye(embedding_size), np.zeros((CLASS_COUNT, embedding_size))
    )
    constants = DistillationConstants(student, statistics, np.arange(CLASS_COUNT), np.zeros(50_000, int), shapes)
    transform = DistillationTransform(
        teacher, data.choose_augment(config.data.augment, 3, mixup=method.mixup), CLASS_COUNT
    )
    # The identity optimizer shortens the trace. `test_config_trains_small_networks` runs the config's optimizer.
    task = DistillationTask(method.all_terms, method.label_weight, training.Plan(optimizer=optax.identity()))
    images = jax.ShapeDtypeStruct((batch_size, image_size, image_size, 3), np.uint8)
    sub_batch = {"images": images, "labels": np.zeros(batch_size, int), "example_indices": np.arange(batch_size)}

    def run_step(constants, transform, sub_batch, key):
        return task.step(task.init(constants, key), constants, transform((sub_batch,), key), key)[1]

    loss = jax.eval_shape(run_step, constants, transform, sub_batch, jax.random.key(0))["loss"]
    assert (loss.shape, loss.dtype) == ((), np.float32)


@pytest.mark.parametrize("config_name", CONFIG_NAMES)
def test_config_trains_small_networks(config_name, teacher_path, tmp_path):
    overrides = {
        "data.source": "digits",
        "data.classes": (),
        "data.per_class": 4,
        "data.size": 8,
        # The trace test covers augment, crop and resize. With equal values, the ReFilled configs compile once.
        "data.augment": "none",
        "data.crop": 1.0,
        "data.resize": "crop",
        "teacher.source": teacher_path,
        "student.model": "small_4",
        "train.steps": 4,
        "train.batch_size": 8,
        "baseline": False,
        "report": False,
    }
    run_results = recipes.run(config_name, tmp_path, overrides)
    assert run_results["metrics"]["teacher_used"] == 1
    assert '"loss"' in (tmp_path / "metrics.jsonl").read_text()


@pytest.mark.parametrize(("epoch", "expected"), [(0, 0.05), (149.9, 0.05), (150, 5e-3), (180, 5e-4), (239.9, 5e-5)])
def test_benchmark_learning_rate_follows_protocol(epoch, expected):
    plan = recipes.read_settings(recipes.TrainSettings, recipes.load_config("cifar100_benchmark").train).create_plan(
        64_000
    )
    assert (plan.steps, create_schedule(plan)(round(1000 * epoch))) == (240_000, pytest.approx(expected))


def test_benchmark_sweep_has_valid_run_for_every_table_cell():
    sweep = load_sweep(f"{EXPERIMENT_DIRECTORY}/benchmark.py")
    configs = {run.labels["case"]: run.config for run in sweep.create_runs({"seed": 0}).values()}
    assert {cell.case for cell in sweep.table_cells} == configs.keys()
    assert all(
        distill.parse_method(config.method) and models.build(config.student.model) for config in configs.values()
    )


def test_paper_sweep_gives_every_method_equal_epochs():
    runs = load_sweep(EXPERIMENT_DIRECTORY / "cifar100.py").create_runs({"seed": 0}).values()
    assert {run.config.method: run.config.train.epochs for run in runs} == {"refilled": 400, "kd": 400, "alone": 400}
