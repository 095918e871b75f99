"""The kd_jax implementation of each benchmark. run.py calls one per process."""

from pathlib import Path

import jax
import numpy as np
import timing

from kd_jax import data, losses, meta, models, parallel, recipes, route, runtime, training, zoo


def time_step(function, *arguments):
    """Returns the median seconds of `function(*arguments)`, with `arguments` already on the device."""
    arguments = jax.device_put(arguments)
    return timing.measure_median_seconds(lambda: function(*arguments), jax.block_until_ready)


def time_end_to_end(job):
    """Returns the median seconds of `job()`, with the timer in end-to-end mode."""
    return timing.measure_median_seconds(job, jax.block_until_ready, end_to_end=True)


def run_triplet_gradient(batch_size):
    """Computes one triplet loss gradient for memory measurement. `batch_size` is an integer or its string."""
    jax.block_until_ready(jax.jit(jax.grad(losses.triplet_kl))(*timing.create_loss_inputs("triplet", int(batch_size))))


def benchmark_loss(loss_name):
    """Returns the seconds and gradient norm of the loss `loss_name`: "triplet", "rkd" or "nst"."""

    def compute_rkd_loss(student_embedding, teacher_embedding):
        return 25 * losses.rkd_distance(student_embedding, teacher_embedding) + 50 * losses.rkd_angle(
            student_embedding, teacher_embedding
        )

    loss_function = {"triplet": losses.triplet_kl, "rkd": compute_rkd_loss, "nst": losses.neuron_selectivity}[loss_name]
    compute_loss_and_gradient = parallel.jit(jax.value_and_grad(loss_function))
    inputs = timing.create_loss_inputs(loss_name)
    return {
        "seconds": time_step(compute_loss_and_gradient, *inputs),
        "gradient_norm": float(np.linalg.norm(compute_loss_and_gradient(*inputs)[1])),
    }


def benchmark_step(architecture):
    """Returns the seconds per SGD step of `architecture`, a key of `timing.STEP_INPUT_SHAPES`."""
    input_shape = timing.STEP_INPUT_SHAPES[architecture]
    model = zoo.create(
        models.build(architecture, 100, dtype=timing.PRECISION), zoo.Preprocessing(data.Geometry(*input_shape[1:]))
    )
    task = training.SupervisedTask(training.Plan(optimizer="sgd"))
    key = jax.random.key(0)
    batch = timing.sample_normal(*input_shape), np.arange(input_shape[0]) % 100
    return {"seconds": time_step(parallel.jit(task.step), task.init(model, key), model, batch, key)}


def benchmark_maml():
    """Returns the seconds and gradient norm of a MAML meta-step.

    The initial head has a different vector per class, so that the inner step updates every weight.
    """
    head, inputs = meta.build_head("maml", transductive=True), timing.create_maml_inputs()

    def compute_loss(weights, images):
        return head.compute_prediction_loss(head.apply_network(weights, images), np.eye(5, dtype="float32"))

    def compute_task_loss(weights, task):
        support, queries = task
        return compute_loss(
            meta.adapt(compute_loss, weights, support, steps=1, learning_rate=timing.MAML_LEARNING_RATE), queries
        )

    def compute_meta_loss(weights, *tasks):
        return meta.mean_over_tasks(compute_task_loss, weights, parallel.constrain_batch_sharding(tasks))

    compute_gradient = parallel.jit(jax.grad(compute_meta_loss))
    return {
        "seconds": time_step(compute_gradient, *inputs),
        "gradient_norm": float(np.linalg.norm(compute_gradient(*inputs)["kernel0"])),
    }


def benchmark_episodes(npz_path):
    """Returns the seconds for 600 ProtoNet episodes on the "images" and "labels" in `npz_path`."""
    with np.load(npz_path) as file:
        test_data = data.Dataset(file["images"], file["labels"], tuple(map(str, np.unique(file["labels"]))))
    backbone = zoo.create(models.build("conv4", dtype=timing.PRECISION), zoo.Preprocessing(data.Geometry(28, 28, 1)))
    episode_shape = data.EpisodeShape()
    learner = meta.create_learner(meta.build_head("protonet"), backbone)
    source = data.ClassEpisodes.from_dataset(test_data, episode_shape)
    return {"seconds": time_end_to_end(lambda: meta.solve_all(learner, source, episode_shape, 600))}


def benchmark_refilled(source, run_directory, epoch_count):
    """Runs ReFilled from WRN-40-2 to WRN-16-1 on `source` for `epoch_count` epochs, writing to `run_directory`."""
    overrides = {
        "data.source": source,
        "data.test": 0.0,
        "teacher.train.epochs": 0,
        "teacher.online": False,
        "baseline": False,
        "report": False,
        "precision": timing.PRECISION,
        "teacher.model": "wrn_40_2",
        "teacher.per_class": 1,
        "student.model": "wrn_16_1",
        "train.epochs": epoch_count,
        "train.batch_size": 256,
    }
    recipes.run("cifar100_paper", run_directory, overrides)


def benchmark_data_free(teacher_directory, source, step_count, run_directory):
    """Runs the data_free recipe on `teacher_directory` for `step_count` steps. Returns the accuracy on `source`."""
    overrides = {
        "teachers": [teacher_directory],
        "data.source": source,
        "student.model": "small_8",
        "train.steps": step_count,
        "report": False,
        "precision": timing.PRECISION,
    }
    return {"accuracy": recipes.run("data_free", run_directory, overrides)["metrics"]["accuracy"]}


def benchmark_routing(run_directory, npz_path):
    """Returns the seconds and accuracy of the router in `run_directory` on the test arrays in `npz_path`."""
    router, test_data = route.load(Path(run_directory)), dict(np.load(npz_path))
    routes = router(test_data["images"])
    accuracy = float(np.mean((routes.domains == test_data["domains"]) & (routes.labels == test_data["labels"])))
    return {"seconds": time_end_to_end(lambda: router(test_data["images"])), "accuracy": accuracy}


JOBS = {
    "triplet_memory": run_triplet_gradient,
    "loss": benchmark_loss,
    "step": benchmark_step,
    "maml": benchmark_maml,
    "episodes": benchmark_episodes,
    "refilled": benchmark_refilled,
    "data_free": benchmark_data_free,
    "routing": benchmark_routing,
}

if __name__ == "__main__":
    runtime.tune_process()
    timing.run_requested_job(JOBS)
