"""The student of SimKD, which predicts with the teacher's classifier. Chen et al., 2022."""

import dataclasses
from typing import Any, cast

import numpy as np

from kd_jax import models, zoo
from kd_jax.errors import UserError


def validate_head_reuse(student: zoo.Model, teacher: zoo.Model) -> None:
    """Raises `UserError` unless `attach_teacher_head` supports the architectures of both models."""
    if not (isinstance(student.module, models.Network) and student.module.has_replaceable_head):
        raise UserError(f"simkd requires a built-in student with a linear head, got {type(student.module).__name__}.")
    network_class = type(teacher.module)
    inherits_forward_pass = all(
        getattr(network_class, method_name, None) is getattr(models.Network, method_name)
        for method_name in ("__call__", "compute_embedding", "pool")
    )
    if not (inherits_forward_pass or network_class is models.Projected):
        raise UserError(
            "simkd requires a built-in teacher whose logits are a linear function of its average-pooled last feature "
            f"map, got {network_class.__name__}."
        )


def attach_teacher_head(student: zoo.Model, teacher: zoo.Model, seed: int) -> zoo.Model:
    """Replaces the student's head with a new projector and a copy of the teacher's head.

    Args:
        student: The model whose head is replaced. Its backbone weights are preserved.
        teacher: The model whose head is copied. It must have all of the student's classes.
        seed: The seed of the projector's initialization.

    Returns:
        A model whose module is a `models.Projected`.
    """
    backbone = zoo.replace_head(student, ())
    teacher_feature_map = teacher.infer_output_shapes().features[-1]
    module = models.Projected(
        outputs=len(student.classes),
        dtype=cast(models.Network, student.module).dtype,
        backbone=backbone.module,
        width=teacher_feature_map.shape[-1],
        map_size=(teacher_feature_map.shape[1], teacher_feature_map.shape[2]),
    )
    variables: dict[str, Any] = zoo.create(module, student.preprocessing, seed=seed).variables
    for collection, arrays in backbone.variables.items():
        variables[collection] = variables.get(collection, {}) | {"backbone": arrays}
    class_indices = [teacher.classes.index(class_name) for class_name in student.classes]
    teacher_head = teacher.variables["params"]["head"]
    variables["params"]["head"] = {
        parameter_name: np.asarray(array)[..., class_indices] for parameter_name, array in teacher_head.items()
    }
    return dataclasses.replace(student, module=module, variables=variables)
