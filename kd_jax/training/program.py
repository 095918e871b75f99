"""The compiled program that runs several steps of one or more tasks per call."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kd_jax import parallel
from kd_jax.errors import UserError
from kd_jax.training.state import Task


def derive_key(seed: Array, step: Array | int) -> Array:
    """Returns the PRNG key of `step`, which is counted from 1. Step 0 initializes the state."""
    return jax.random.fold_in(jax.random.key(seed), step)


@dataclasses.dataclass(frozen=True)
class ProgramSpec:
    """The static arguments of a training program, which takes and returns flat lists of arrays.

    Attributes:
        tasks: The tasks that train on each batch.
        state_structure: The treedef of the tuple of the tasks' states.
        constant_structure: The treedef of (batch transform or None, tuple of the tasks' constants).
        batch_structure: The treedef of one step's batch.
        steps_per_call: The number of steps per call.
        uses_cpu_kernels: Whether the tasks trace their CPU formulations, which need a separate cache entry.
    """

    tasks: tuple[Task, ...]
    state_structure: Any
    constant_structure: Any
    batch_structure: Any
    steps_per_call: int
    uses_cpu_kernels: bool = dataclasses.field(default_factory=parallel.should_use_cpu_kernels)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CallMetrics:
    """The metrics of one call.

    Attributes:
        values: [steps, metrics] float32, the concatenation of the tasks' metrics.
        names: Each task's metric names.
    """

    values: Array
    names: tuple[tuple[str, ...], ...] = dataclasses.field(metadata={"static": True})

    def fetch_values(self) -> list[np.ndarray]:
        """Transfers the values to the host, and returns one [steps, metrics] array per task."""
        boundaries = np.cumsum([len(metric_names) for metric_names in self.names])[:-1]
        return np.split(np.asarray(self.values), boundaries, 1)


def _cast_state_leaves(new_states: Any, old_states: Any) -> list[Array]:
    """Returns the leaves of `new_states` with the dtypes of `old_states`, as a loop's carry and donation require."""
    structure: Any = jax.tree.structure(new_states)
    if structure != jax.tree.structure(old_states):
        raise UserError(f"Task.step must return a state with the structure that Task.init returns, got {structure}.")

    def cast_leaf(path: tuple, new_value: Any, old_leaf: Array) -> Array:
        new_leaf = jnp.asarray(new_value)
        if new_leaf.shape != old_leaf.shape or (
            new_leaf.dtype != old_leaf.dtype and jnp.result_type(new_leaf, old_leaf) != old_leaf.dtype
        ):
            raise UserError(
                f"Task.step changed state{jax.tree_util.keystr(path[1:])} "
                f"from {old_leaf.dtype}{list(old_leaf.shape)} to "
                f"{new_leaf.dtype}{list(new_leaf.shape)}. Initialize it with that dtype and shape in Task.init."
            )
        return new_leaf if new_leaf.dtype == old_leaf.dtype else new_leaf.astype(old_leaf.dtype)

    return jax.tree.leaves(jax.tree.map_with_path(cast_leaf, new_states, old_states))


def _run_steps(
    spec: ProgramSpec,
    state_leaves: list[Array],
    constant_leaves: list[Array],
    batches: list[Array],
    seed_and_step: Array,
) -> tuple[list[Array], CallMetrics]:
    seed, start_step = seed_and_step
    transform, constants = jax.tree.unflatten(spec.constant_structure, constant_leaves)
    keys = jax.vmap(derive_key, (None, 0))(seed, start_step + 1 + jnp.arange(spec.steps_per_call, dtype=jnp.uint32))

    def run_step(leaves: list[Array], batch_and_key: tuple[list[Array], Array]) -> tuple[list[Array], CallMetrics]:
        batch, key = jax.tree.unflatten(spec.batch_structure, batch_and_key[0]), batch_and_key[1]
        batch = batch if transform is None else transform(batch, key)
        states = jax.tree.unflatten(spec.state_structure, leaves)
        step_outputs = [
            task.step(state, task_constants, batch, key)
            for task, state, task_constants in zip(spec.tasks, states, constants)
        ]
        new_states, metrics = zip(*step_outputs)
        metric_names = tuple(tuple(sorted(task_metrics)) for task_metrics in metrics)
        metric_values = [
            task_metrics[metric_name]
            for task_metrics, task_names in zip(metrics, metric_names)
            for metric_name in task_names
        ]
        return _cast_state_leaves(new_states, states), CallMetrics(jnp.array(metric_values, jnp.float32), metric_names)

    if spec.steps_per_call > 1:
        return jax.lax.scan(run_step, state_leaves, (batches, keys))
    # A single step does not use `scan`, because XLA's CPU convolutions are slow inside loops.
    state_leaves, step_metrics = run_step(state_leaves, ([array[0] for array in batches], keys[0]))
    return state_leaves, CallMetrics(step_metrics.values[None], step_metrics.names)


def _create_abstract_arrays(arrays: Sequence[Any], sharding: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding) for array in arrays]


@functools.lru_cache(64)
def _compile_program(spec: ProgramSpec, *shapes: tuple[jax.ShapeDtypeStruct, ...]) -> jax.stages.Compiled:
    replicated_sharding = parallel.get_replicated_sharding()
    program = jax.jit(
        functools.partial(_run_steps, spec),
        donate_argnums=0,
        out_shardings=replicated_sharding,
        compiler_options=parallel.get_compiler_options(),
    )
    return program.lower(
        *map(list, shapes), jax.ShapeDtypeStruct((2,), np.uint32, sharding=replicated_sharding)
    ).compile()


def compile_program(
    spec: ProgramSpec, state_leaves: Sequence[Array], constant_leaves: Sequence[Array], batch_shapes: Sequence[Any]
) -> Callable[..., tuple[list[Array], CallMetrics]]:
    """Compiles a training program, once per process for equal specs and shapes.

    Args:
        spec: The tasks, the pytree structures and the number of steps.
        state_leaves: The flattened states.
        constant_leaves: The flattened transform and constants.
        batch_shapes: The shape and dtype of each array of one step's batch.

    Returns:
        `program(state_leaves, constant_leaves, batches, seed_and_step) -> (state_leaves, metrics)`, which donates
        `state_leaves`. `batches` has a [spec.steps_per_call, ...] array per batch shape, and `seed_and_step` is the
        uint32 array [seed, number of earlier steps].
    """
    if jax.config.values["jax_disable_jit"]:
        return functools.partial(_run_steps, spec)
    replicated_sharding = parallel.get_replicated_sharding()
    stacked_shapes = [jax.ShapeDtypeStruct((spec.steps_per_call, *shape.shape), shape.dtype) for shape in batch_shapes]
    return _compile_program(
        spec,
        tuple(_create_abstract_arrays(state_leaves, replicated_sharding)),
        tuple(_create_abstract_arrays(constant_leaves, replicated_sharding)),
        tuple(_create_abstract_arrays(stacked_shapes, parallel.get_batch_sharding(axis=1))),
    )
