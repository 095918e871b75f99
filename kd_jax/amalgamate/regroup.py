"""The dual GAN's regrouping step: one branched network from the student's blocks and the teachers' later blocks."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np

from kd_jax import zoo
from kd_jax.amalgamate.dual_gan import get_channel_count
from kd_jax.amalgamate.ensemble import Ensemble
from kd_jax.models import Branched, Network


def _create_abstract_branched_model(
    backbone: zoo.Model, ensemble: Ensemble, branch_indices: Sequence[int]
) -> zoo.Model:
    """Returns the branched model, with `ShapeDtypeStruct`s as its variables."""
    module = Branched(
        len(ensemble.labels),
        trunk=cast(Network, backbone.module),
        tails=tuple(cast(Network, teacher.module) for teacher in ensemble.teachers),
        points=tuple(branch_indices),
        widths=tuple(map(get_channel_count, ensemble.teachers, branch_indices)),
        columns=ensemble.label_indices,
        multi_label=ensemble.multi_label,
    )
    variables = zoo.create_abstract_model(module, backbone.preprocessing).variables
    return zoo.Model(module, variables, backbone.preprocessing, ensemble.labels, ensemble.multi_label)


def compute_flops_ratio(backbone: zoo.Model, ensemble: Ensemble, branch_indices: Sequence[int]) -> float:
    """Returns the FLOPs of the model that `assemble_branched_model` would build, divided by those of `ensemble`.

    Args:
        backbone: The student's shared blocks.
        ensemble: The teachers.
        branch_indices: For each teacher, the number of backbone blocks that precede its branch.
    """
    return zoo.count_flops(_create_abstract_branched_model(backbone, ensemble, branch_indices)) / ensemble.count_flops()


def choose_branch_indices(
    backbone: zoo.Model, ensemble: Ensemble, block_losses: np.ndarray, budget: float = 0.0
) -> tuple[int, ...]:
    """Branches each teacher off after the block with its lowest loss.

    That rule can keep nearly every block of every teacher. While the FLOPs exceed `budget`, the earliest remaining
    block is excluded and the rule is applied again.

    Args:
        backbone: The student's shared blocks.
        ensemble: The teachers.
        block_losses: [num_blocks, num_teachers] converged losses.
        budget: The maximum ratio of the result's FLOPs to the ensemble's. 0 is no limit.

    Returns:
        For each teacher, the number of backbone blocks that precede its branch.
    """
    for excluded_count in range(len(block_losses)):
        branch_indices = tuple((excluded_count + 1 + block_losses[excluded_count:].argmin(0)).tolist())
        if not budget or compute_flops_ratio(backbone, ensemble, branch_indices) <= budget:
            break
    return branch_indices


def assemble_branched_model(
    backbone: zoo.Model, ensemble: Ensemble, adapter_params: Sequence[dict[str, Any]], branch_indices: Sequence[int]
) -> zoo.Model:
    """Joins the backbone, the adapters and the teachers' later blocks, and drops the blocks that are unused.

    Args:
        backbone: The student's shared blocks.
        ensemble: The teachers, with BatchNorm not folded, since the result is trained and saved.
        adapter_params: For each block, the "adapters" of `DualBlockTask.result`.
        branch_indices: For each teacher, the number of backbone blocks that precede its branch.

    Returns:
        A `Branched` classifier of `ensemble.labels`.
    """
    abstract_model = _create_abstract_branched_model(backbone, ensemble, branch_indices)

    def collect_submodule_variables(collection: str) -> dict[str, Any]:
        variables = {"trunk": backbone.variables.get(collection)}
        for index, (teacher, branch_index) in enumerate(zip(ensemble.teachers, branch_indices)):
            variables[f"tails_{index}"] = teacher.variables.get(collection)
            variables[f"filter{index}"] = adapter_params[branch_index - 1][str(index)]
        return variables

    all_variables = {collection: collect_submodule_variables(collection) for collection in abstract_model.variables}

    def get_variable(path: tuple, _: Any) -> Any:
        return functools.reduce(lambda tree, path_entry: tree[path_entry.key], path, all_variables)

    return abstract_model.replace_variables(jax.tree.map_with_path(get_variable, abstract_model.variables))
