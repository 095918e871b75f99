"""MAML's inner loop, for any loss and any pytree. Finn, Abbeel and Levine, 2017."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

_MAX_UNROLLED_STEPS = 2


def adapt[Params](
    loss_fn: Callable[[Params, Any], Array],
    params: Params,
    support: Any,
    *,
    steps: int,
    learning_rate: float | Array,
    first_order: bool = False,
    remat: bool = False,
) -> Params:
    """Runs gradient descent on `loss_fn(params, support)`.

    Args:
        loss_fn: Returns a scalar loss.
        params: The initial parameters, any pytree.
        support: The second argument of `loss_fn`, usually one task's support set.
        steps: The number of gradient steps.
        learning_rate: The step size, a scalar.
        first_order: Whether to treat the inner gradients as constants, as first-order MAML does.
        remat: Whether the backward pass stores only each step's parameters, and recomputes its activations.

    Returns:
        The adapted parameters, differentiable with respect to `params` and `learning_rate`.
    """

    def apply_gradient_step(params: Params) -> Params:
        gradients = jax.grad(loss_fn)(params, support)
        gradients = jax.lax.stop_gradient(gradients) if first_order else gradients
        return jax.tree.map(
            lambda weight, gradient: (weight - learning_rate * gradient).astype(gradient.dtype), params, gradients
        )

    step_fn = jax.checkpoint(apply_gradient_step) if remat else apply_gradient_step
    if steps > _MAX_UNROLLED_STEPS:
        return jax.lax.scan(lambda params, _: (step_fn(params), None), params, length=steps)[0]
    # Unrolling is faster for few steps: under `vmap`, a scan copies the shared initial parameters for every task.
    for _ in range(steps):
        params = step_fn(params)
    return params
