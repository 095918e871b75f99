"""A model's size, FLOPs and latency."""

import math
import time
from collections.abc import Iterator

import jax
import numpy as np
from jax.extend import core

from kd_jax import parallel
from kd_jax.zoo.external.network import find_runtimes
from kd_jax.zoo.model import Model

_predict = parallel.jit(lambda model, images: model(images).logits if model.classes else model(images).embedding)


def count_variable_bytes(model: Model) -> int:
    """Returns the size in bytes of the parameters and BatchNorm statistics, or 0 for a user's function."""
    external_byte_count = sum(runtime.byte_count for runtime in find_runtimes(model.module))
    return external_byte_count + sum(array.nbytes for array in jax.tree.leaves(model.variables))


def _iterate_multiplication_counts(jaxpr: core.Jaxpr) -> Iterator[int]:
    """Yields the number of multiplications in each convolution and matrix product."""
    for equation in jaxpr.eqns:
        primitive_name = equation.primitive.name
        shapes = [getattr(variable.aval, "shape", ()) for variable in (*equation.invars, *equation.outvars)]
        if primitive_name == "dot_general":
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            yield math.prod(shapes[-1]) * math.prod(shapes[0][axis] for axis in contracted_axes)
        elif primitive_name == "conv_general_dilated":
            yield math.prod(shapes[-1]) * math.prod(shapes[1][:-1])
        else:
            for inner_jaxpr in core.jaxprs_in_params(equation.params):
                yield from _iterate_multiplication_counts(inner_jaxpr)


def count_flops(model: Model) -> int:
    """Returns the FLOPs for one image: twice the multiplications in convolutions and matrix products.

    The result is 0 if they are unknown, as for a user's function.
    """
    with parallel.disable_cpu_kernels():
        jaxpr = jax.make_jaxpr(lambda model: model(model.create_dummy_images()))(model).jaxpr
    input_shape = model.preprocessing.input_shape
    external_flops = sum(runtime.count_flops(input_shape) for runtime in find_runtimes(model.module))
    return external_flops + 2 * sum(_iterate_multiplication_counts(jaxpr))


def measure_latency(model: Model) -> float:
    """Returns the median inference time in seconds for one image, on this process's first device."""
    model = jax.device_put(model, jax.local_devices()[0])
    images, durations = model.create_dummy_images(), []
    for _ in range(8):
        start_time = time.perf_counter()
        _predict(model, images).block_until_ready()
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations[1:]))  # The first call includes JIT compilation.
