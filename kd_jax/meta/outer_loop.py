"""The mean loss over tasks that each adapt their own weights, in the fastest formulation for the backend."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kd_jax.parallel import should_use_cpu_kernels

type TaskLoss = Callable[[Any, Any], Array]


def mean_over_tasks(loss_fn: TaskLoss, params: Any, tasks: Any) -> Array:
    """Averages `loss_fn(params, task)` over a batch of tasks.

    Accelerators use `vmap`. A CPU runs the tasks sequentially, so that one task's weights and activations stay in
    the cache and memory does not grow with the number of tasks.

    Args:
        loss_fn: Returns the scalar loss of one task.
        params: Any pytree, shared by all tasks.
        tasks: A pytree of [tasks, ...] arrays. It gets no gradient.

    Returns:
        The scalar mean, differentiable with respect to `params`.
    """
    average_fn = _average_with_scan if should_use_cpu_kernels() else _average_with_vmap
    return average_fn(loss_fn, params, jax.lax.stop_gradient(tasks))


def _average_with_vmap(loss_fn: TaskLoss, params: Any, tasks: Any) -> Array:
    return jax.vmap(loss_fn, (None, 0))(params, tasks).mean()


def _accumulate_mean(task_fn: Callable[[Any], Any], tasks: Any) -> Any:
    """Returns the mean of the pytree `task_fn(task)`. Each device scans over its own shard of `tasks`."""
    task_count = len(jax.tree.leaves(tasks)[0])
    shard_count = math.gcd(task_count, jax.device_count())
    task_fn = jax.jit(task_fn)  # With `jit`, `eval_shape` and `scan` share one trace.
    initial_sum = optax.tree.zeros_like(jax.eval_shape(task_fn, jax.tree.map(lambda x: x[0], tasks)))

    def add_task(running_sum: Any, task: Any) -> tuple[Any, None]:
        return optax.tree.add(running_sum, task_fn(task)), None

    def sum_shard(shard: Any) -> Any:
        # Unrolled by 2 because one task's matrix products are too small to saturate two cores.
        return jax.lax.scan(add_task, initial_sum, shard, unroll=2)[0]

    if shard_count == 1:
        return jax.tree.map(lambda x: x / task_count, sum_shard(tasks))
    shard_sums = jax.vmap(sum_shard)(jax.tree.map(lambda x: x.reshape(shard_count, -1, *x.shape[1:]), tasks))
    return jax.tree.map(lambda x: x.sum(0) / task_count, shard_sums)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _average_with_scan(loss_fn: TaskLoss, params: Any, tasks: Any) -> Array:
    return _accumulate_mean(functools.partial(loss_fn, params), tasks)


@_average_with_scan.defjvp
def _average_with_scan_jvp(
    loss_fn: TaskLoss, primals: tuple[Any, Any], tangents: tuple[Any, Any]
) -> tuple[Array, Array]:
    """Accumulates the gradient inside the scan. JAX's default rule would store every task's activations."""
    params, tasks = primals
    loss, gradient = _accumulate_mean(functools.partial(jax.value_and_grad(loss_fn), params), tasks)
    return loss, jnp.asarray(optax.tree.vdot(gradient, tangents[0]), loss.dtype)
