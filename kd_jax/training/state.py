"""The training state of one network, and the interface of a training method."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.training import train_state
from jax import Array

from kd_jax.training.optimizers import create_optimizer, label_parameters
from kd_jax.training.plan import Plan

type Metrics = dict[str, Array]
type Variables = dict[str, Any]


class TrainState(train_state.TrainState):
    """Flax's train state with batch statistics, gradient accumulation and a moving average of the weights.

    Attributes:
        step: The number of completed optimizer updates. With accumulation, several batches share one value.
        batch_stats: The network's mutable collection.
        ema_variables: The exponential moving average of `variables`, or None if `ema_decay` is 0.
    """

    batch_stats: Any
    ema_variables: Any = None
    ema_decay: float = struct.field(pytree_node=False, default=0.0)
    accumulation_steps: int = struct.field(pytree_node=False, default=1)

    @classmethod
    def create_from_variables(cls, variables: Mapping[str, Any], plan: Plan, labels: Any = None) -> TrainState:
        """Creates the initial state.

        Args:
            variables: "params", and "batch_stats" if the network has any.
            plan: Selects the optimizer.
            labels: A label per parameter. The default is `label_parameters(variables["params"])`.
        """
        params = variables["params"]
        state = cls.create(
            apply_fn=None,
            params=params,
            batch_stats=variables.get("batch_stats", {}),
            tx=create_optimizer(plan, label_parameters(params) if labels is None else labels),
            ema_decay=plan.ema_decay,
            accumulation_steps=plan.accumulation_steps,
        )
        return state.replace(step=jnp.zeros((), jnp.int32), ema_variables=state.variables if plan.ema_decay else None)

    @property
    def variables(self) -> Variables:
        """The "params" and "batch_stats" collections."""
        return {"params": self.params, "batch_stats": self.batch_stats}

    def apply_gradients(self, *, grads: Any, extra_args: Mapping[str, Any] | None = None, **changes: Any) -> TrainState:
        """Passes one batch's `grads` and `extra_args` to the optimizer, and replaces the fields in `changes`."""
        optimizer = optax.with_extra_args_support(self.tx)
        updates, opt_state = optimizer.update(grads, self.opt_state, self.params, **(extra_args or {}))
        params = optax.apply_updates(self.params, updates)
        state = self.replace(step=self.step + 1, params=params, opt_state=opt_state, **changes)
        if self.accumulation_steps > 1:
            state = state.replace(step=state.opt_state.gradient_step)
        if not self.ema_decay:
            return state
        # Bias correction, as in Adam, excludes the initial weights from the average.
        ema_rate = (1 - self.ema_decay) / (1 - self.ema_decay ** jnp.maximum(state.step, 1))
        ema_rate = jnp.where(state.step > self.step, ema_rate, 0)

        def update_average(variable: Array, average: Array) -> Array:
            is_float = jnp.issubdtype(variable.dtype, jnp.floating)
            return (
                optax.incremental_update(variable, average, ema_rate.astype(variable.dtype)) if is_float else variable
            )

        return state.replace(ema_variables=jax.tree.map(update_average, state.variables, self.ema_variables))

    def minimize_loss(self, objective: Callable[[Variables], tuple[Array, Metrics, Any]]) -> tuple[TrainState, Metrics]:
        """Takes one gradient step.

        Args:
            objective: Maps variables to the scalar loss, its named terms, and the new batch statistics.

        Returns:
            The next state, and the terms together with "loss".
        """

        def compute_loss(params: Any) -> tuple[Array, Any]:
            loss, loss_terms, batch_stats = objective({"params": params, "batch_stats": self.batch_stats})
            return loss, (loss_terms | {"loss": loss}, batch_stats)

        gradients, (metrics, batch_stats) = jax.grad(compute_loss, has_aux=True)(self.params)
        # Optimizers with Polyak step sizes or line searches require `extra_args`.
        extra_args = {"value": metrics["loss"], "grad": gradients, "value_fn": lambda params: compute_loss(params)[0]}
        return self.apply_gradients(grads=gradients, extra_args=extra_args, batch_stats=batch_stats), metrics


def _is_train_state(node: Any) -> bool:
    return isinstance(node, TrainState)


def find_train_states(state: Any) -> list[TrainState]:
    """Returns every `TrainState` in a task's state."""
    return list(filter(_is_train_state, jax.tree.leaves(state, is_leaf=_is_train_state)))


def substitute_averages(state: Any) -> Any:
    """Returns a task's state with each network's variables replaced by their moving average, if it has one."""

    def substitute_average(node: Any) -> Any:
        return node.replace(**node.ema_variables) if _is_train_state(node) and node.ema_decay else node

    return jax.tree.map(substitute_average, state, is_leaf=_is_train_state)


class Task(Protocol):
    """A training method: a frozen dataclass of settings with three pure functions.

    `frozen` is a pytree of constants, such as initial weights, teachers, or data to sample from.
    """

    def init(self, frozen: Any, key: Array) -> Any:
        """Returns the initial state: a pytree with one `TrainState` per trained network."""

    def step(self, state: Any, frozen: Any, batch: Any, key: Array) -> tuple[Any, Metrics]:
        """Returns the next state, with the same shapes and dtypes, and scalar metrics to log.

        Args:
            state: The result of `init` or of the previous step.
            frozen: The constants.
            batch: One batch, or None if training has no batches.
            key: The step's PRNG key.
        """

    def result(self, state: Any) -> dict[str, Any]:
        """Returns the output of training, as nested dictionaries of arrays."""
