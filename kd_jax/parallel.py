"""Devices: the mesh, sharding, compilation, and support for users' `pmap` loops."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kd_jax.errors import UserError

BATCH_AXIS = "batch"

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        # XLA's default kernel for a convolution's weight gradient is up to four times slower than its previous kernel.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE",
        # The default vector width, 256 bits, uses half of each AVX-512 register.
        "xla_cpu_prefer_vector_width": 512,
    },
}
_are_cpu_kernels_disabled = contextvars.ContextVar("are_cpu_kernels_disabled", default=False)


def should_use_cpu_kernels() -> bool:
    """Returns whether to use the implementations that are fast on a CPU, instead of those for accelerators."""
    return jax.default_backend() == "cpu" and not _are_cpu_kernels_disabled.get()


@contextlib.contextmanager
def disable_cpu_kernels() -> Iterator[None]:
    """Selects the accelerator code path inside the block. Its operations are also those that exporters support."""
    token = _are_cpu_kernels_disabled.set(True)
    try:
        yield
    finally:
        _are_cpu_kernels_disabled.reset(token)


def create_mesh(local: bool = False) -> Mesh:
    """Returns a mesh with one automatic axis over all devices, or over this process's devices if `local`."""
    return Mesh(np.array(jax.local_devices() if local else jax.devices()), (BATCH_AXIS,))


def get_replicated_sharding(local: bool = False) -> NamedSharding:
    """Returns the sharding that copies an array to every device of `create_mesh(local)`."""
    return NamedSharding(create_mesh(local), PartitionSpec())


def get_batch_sharding(local: bool = False, axis: int = 0) -> NamedSharding:
    """Returns the sharding that splits `axis` over the devices of `create_mesh(local)`."""
    return NamedSharding(create_mesh(local), PartitionSpec(*[None] * axis, BATCH_AXIS))


def replicate(tree: Any) -> Any:
    """Copies a pytree of arrays, which must be equal in all processes, to every device."""
    sharding = get_replicated_sharding()
    return jax.tree.map(lambda array: jax.make_array_from_process_local_data(sharding, np.asarray(array)), tree)


def constrain_batch_sharding(tree: Any) -> Any:
    """Inside a compiled function, splits the first axis of each array over the devices."""
    return jax.lax.with_sharding_constraint(tree, get_batch_sharding())


def is_primary_process() -> bool:
    """Returns whether this is process 0, the only process that writes files."""
    return jax.process_index() == 0


def reduce_flag_across_processes(flag: bool) -> bool:
    """Returns whether `flag` is set in any process. Blocks until all processes have called it."""
    return bool(multihost_utils.process_allgather(np.bool_(flag)).any()) if jax.process_count() > 1 else flag


def gather(array: jax.Array) -> np.ndarray:
    """Returns a host copy of `array`, which is all-gathered if it is sharded over processes."""
    return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))


def validate_device_divisibility(batch_size: int, parameter_name: str) -> None:
    """Raises `UserError` unless `batch_size`, the value of `parameter_name`, is a multiple of the device count."""
    if batch_size % jax.device_count():
        raise UserError(
            f"{parameter_name} must be divisible by the device count, {jax.device_count()}, got {batch_size}."
        )


def get_available_device_memory() -> int:
    """Returns the free bytes of this process's first device, or of the host if the device is a CPU."""
    if memory_statistics := jax.local_devices()[0].memory_stats():
        return memory_statistics["bytes_limit"] - memory_statistics["bytes_in_use"]
    import psutil

    return psutil.virtual_memory().available


@functools.cache
def _is_option_supported(option_name: str, option_value: Any) -> bool:
    """Returns whether XLA accepts `option_name` with `option_value`, which depends on the JAX version."""
    try:
        jax.jit(lambda: 0, compiler_options={option_name: option_value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def get_compiler_options() -> dict[str, Any]:
    """Returns the XLA options that were measured to be fastest on the default backend."""
    options = _COMPILER_OPTIONS.get(jax.default_backend(), {})
    return {
        option_name: option_value
        for option_name, option_value in options.items()
        if _is_option_supported(option_name, option_value)
    }


def jit(function: Callable[..., Any], *, fast_compile: bool = False, **options: Any) -> Callable[..., Any]:
    """Applies `jax.jit` with `get_compiler_options()`, for outermost calls. The first call initializes the backend.

    Args:
        function: The function to compile.
        fast_compile: Skip CPU code optimization, for work such as initialization that runs faster than it compiles.
        **options: Passed to `jax.jit`.
    """

    @functools.cache
    def get_compiled_function() -> Callable[..., Any]:
        is_unoptimized = fast_compile and jax.default_backend() == "cpu"
        fast_compile_options = {"xla_backend_optimization_level": 0} if is_unoptimized else {}
        return jax.jit(function, compiler_options=get_compiler_options() | fast_compile_options, **options)

    return functools.wraps(function)(lambda *args, **kwargs: get_compiled_function()(*args, **kwargs))


def global_batch(loss: Callable[..., jax.Array], axis_name: str) -> Callable[..., jax.Array]:
    """Wraps a loss so that it is computed over the whole batch inside `jax.pmap`.

    Every device gets the single-device value, and a `pmean` of the gradients gives the single-device gradient.

    Args:
        loss: The loss function. Positional arguments are gathered along axis 0; keyword arguments are unchanged.
        axis_name: The axis name of the `pmap`.
    """

    @functools.wraps(loss)
    def compute_global_loss(*arrays: Any, **keyword_arguments: Any) -> jax.Array:
        return loss(*jax.lax.all_gather(arrays, axis_name, tiled=True), **keyword_arguments)

    return compute_global_loss
