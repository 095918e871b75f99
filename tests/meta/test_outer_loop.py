"""`mean_over_tasks`, compared with a Python loop that differentiates each task."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kd_jax import meta, parallel


def compute_mean_squared_error(params, examples):
    return jnp.mean((jnp.tanh(examples @ params["kernel"] + params["bias"]) - 0.5) ** 2)


def compute_task_loss(params, task):
    return compute_mean_squared_error(
        meta.adapt(compute_mean_squared_error, params, task["support"], steps=2, learning_rate=0.3), task["queries"]
    )


compute_task_gradient = parallel.jit(jax.value_and_grad(compute_task_loss), fast_compile=True)


def create_params_and_tasks(task_count):
    rng = np.random.default_rng(task_count)
    params = {"kernel": rng.normal(size=(4, 3)), "bias": rng.normal(size=3)}
    tasks = {"support": rng.normal(size=(task_count, 2, 4)), "queries": rng.normal(size=(task_count, 5, 4))}
    return jax.tree.map(np.float32, (params, tasks))


@pytest.mark.parametrize(("task_count", "device_count"), [(1, 1), (5, 1), (6, 4), (8, 4)])
def test_mean_over_tasks_matches_per_task_values_and_gradients(task_count, device_count, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: device_count)
    params, tasks = create_params_and_tasks(task_count)
    task_outputs = [
        compute_task_gradient(params, {array_name: array[index] for array_name, array in tasks.items()})
        for index in range(task_count)
    ]
    loss, gradient = jax.tree.map(lambda *x: np.mean(x, 0), *task_outputs)
    compute_mean = functools.partial(meta.mean_over_tasks, compute_task_loss, tasks=tasks)

    # `jax.value_and_grad` uses the `custom_jvp` rule of `mean_over_tasks`, which computes the loss separately.
    actual = parallel.jit(lambda x: (compute_mean(x), *jax.value_and_grad(compute_mean)(x)), fast_compile=True)(params)

    chex.assert_trees_all_close(actual, (loss, loss, gradient), rtol=1e-4, atol=1e-7)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Accelerators vectorize over the tasks.")
def test_mean_over_tasks_memory_is_independent_of_task_count():
    def measure_temporary_bytes(task_count):
        gradient_fn = jax.jit(jax.grad(functools.partial(meta.mean_over_tasks, compute_task_loss)))
        return gradient_fn.lower(*create_params_and_tasks(task_count)).compile().memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(256) <= 1.5 * measure_temporary_bytes(8)
