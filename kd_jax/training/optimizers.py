"""Optax optimizers and learning rate schedules built from a `Plan`."""

import collections
import functools
from collections.abc import Collection
from typing import Any, Literal

import jax
import optax

from kd_jax.training.plan import Plan

type ParameterLabel = Literal["hidden", "output", "vector"]

_DEFAULT_MILESTONES = (0.5, 0.7)
# A kernel with fewer rows or columns than this has too few singular values to benefit from orthogonalization.
_MIN_MUON_DIMENSION = 8


def label_parameters(params: Any, output_layers: Collection[str] = ("head",)) -> Any:
    """Assigns each parameter the label that selects its update rule.

    Args:
        params: A pytree of arrays.
        output_layers: The exact names of the layers or arrays that produce outputs.

    Returns:
        A pytree of the same structure with "vector" for arrays of rank below 2, "output" for kernels of
        `output_layers`, and "hidden" for other kernels. Only "hidden" kernels get Muon's update, and vectors get no
        decoupled weight decay.
    """

    def get_label(path: tuple, parameter: jax.Array) -> ParameterLabel:
        if parameter.ndim < 2:
            return "vector"
        path_names = (jax.tree_util.keystr((path_entry,), simple=True) for path_entry in path)
        return "output" if any(path_name in output_layers for path_name in path_names) else "hidden"

    return jax.tree.map_with_path(get_label, params)


def create_schedule(plan: Plan) -> optax.Schedule:
    """Returns the learning rate as a function of the number of completed updates."""
    if callable(plan.schedule):
        return plan.schedule
    peak_learning_rate, warmup_steps = plan.learning_rate, int(plan.warmup * plan.steps)
    decay_steps = plan.steps - warmup_steps
    if plan.milestones or plan.schedule == "step":
        boundaries = [round(fraction * plan.steps) - warmup_steps for fraction in plan.milestones]
        boundaries = boundaries or [int(fraction * decay_steps) for fraction in _DEFAULT_MILESTONES]
        scales = {
            boundary: 0.1**milestone_count for boundary, milestone_count in collections.Counter(boundaries).items()
        }
        decay_schedule = optax.piecewise_constant_schedule(peak_learning_rate, scales)
    elif plan.schedule == "cosine":
        decay_schedule = optax.cosine_decay_schedule(peak_learning_rate, decay_steps)
    else:
        decay_schedule = optax.constant_schedule(peak_learning_rate)
    if not warmup_steps:
        return decay_schedule
    warmup_schedule = optax.linear_schedule(peak_learning_rate / (warmup_steps + 1), peak_learning_rate, warmup_steps)
    return optax.join_schedules([warmup_schedule, decay_schedule], [warmup_steps])


def _select_kernels(labels: Any) -> Any:
    return jax.tree.map(lambda label: label != "vector", labels)


def _create_muon(schedule: optax.Schedule, weight_decay: float, labels: Any) -> optax.GradientTransformation:
    def get_dimensions(label: ParameterLabel, kernel: Any) -> Any:
        if isinstance(kernel, optax.MaskedNode):  # Optax also passes trees without AdamW's parameters.
            return kernel
        if label != "hidden" or min(kernel.shape[-1], kernel.size // kernel.shape[-1]) < _MIN_MUON_DIMENSION:
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(kernel.ndim - 1)), kernel.ndim - 1)

    # `consistent_rms` scales Muon's update to the magnitude of Adam's, so that both use the same learning rate.
    muon = optax.contrib.muon(
        schedule,
        beta=0.9,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=functools.partial(jax.tree.map, get_dimensions, labels),
    )
    # Optax decays either none of AdamW's parameters or all of them, vectors included, so the decay is added here.
    decay_transformation = optax.add_decayed_weights(
        lambda step: -weight_decay * schedule(step), _select_kernels(labels)
    )
    return optax.chain(muon, decay_transformation)


def _create_base_optimizer(plan: Plan, labels: Any) -> optax.GradientTransformation:
    if isinstance(plan.optimizer, optax.GradientTransformation):
        return plan.optimizer
    schedule = create_schedule(plan)
    if callable(plan.optimizer):
        return plan.optimizer(schedule)
    if plan.optimizer == "sgd":
        sgd = optax.sgd(schedule, momentum=0.9, nesterov=plan.nesterov)
        return optax.chain(optax.add_decayed_weights(plan.weight_decay), sgd)
    if plan.optimizer == "adamw":
        return optax.adamw(schedule, weight_decay=plan.weight_decay, mask=_select_kernels(labels))
    return _create_muon(schedule, plan.weight_decay, labels)


@functools.lru_cache(256)  # `jit` retraces for a `TrainState` with a new optimizer object.
def _create_optimizer(plan: Plan, labels: tuple[ParameterLabel, ...], structure: Any) -> optax.GradientTransformation:
    optimizer = _create_base_optimizer(plan, jax.tree.unflatten(structure, labels))
    if plan.clip:
        optimizer = optax.chain(optax.clip_by_global_norm(plan.clip), optimizer)
    if plan.accumulation_steps > 1:
        optimizer = optax.MultiSteps(optimizer, plan.accumulation_steps).gradient_transformation()
    return optimizer


def create_optimizer(plan: Plan, labels: Any) -> optax.GradientTransformation:
    """Returns the plan's optimizer, with gradient clipping and accumulation. Equal arguments give the same object.

    Args:
        plan: The hyperparameters.
        labels: A label per parameter, as `label_parameters` returns.
    """
    leaves, structure = jax.tree.flatten(labels)
    return _create_optimizer(plan, tuple(leaves), structure)
