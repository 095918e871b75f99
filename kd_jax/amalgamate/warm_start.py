"""Initializing a student with the weights of a teacher of the same architecture family."""

import numpy as np
from flax import traverse_util

from kd_jax import zoo
from kd_jax.amalgamate.ensemble import Ensemble


def find_matching_teacher(student: zoo.Model, ensemble: Ensemble) -> zoo.Model | None:
    """Returns the first teacher whose module has the class of the student's, at any width or depth, or None."""
    return next((teacher for teacher in ensemble.teachers if type(teacher.module) is type(student.module)), None)


def _copy_leading_channels(student_array: np.ndarray, teacher_array: np.ndarray) -> np.ndarray:
    """Returns `student_array` with its leading input and output channels replaced by those of `teacher_array`."""
    if student_array.ndim != teacher_array.ndim or student_array.shape[:-2] != teacher_array.shape[:-2]:
        return student_array
    shared_slices = tuple(slice(min(lengths)) for lengths in zip(student_array.shape, teacher_array.shape))
    merged_array = np.array(student_array)
    if merged_array.ndim > 1:
        # In a wider student, the copied output channels must not depend on the additional, random input channels.
        merged_array[..., shared_slices[-1]] = 0
    merged_array[shared_slices] = teacher_array[shared_slices]
    return merged_array


def copy_teacher_weights(student: zoo.Model, teacher: zoo.Model) -> zoo.Model:
    """Copies the leading channels of each of the teacher's layers into the student's layer of the same path.

    This is weight selection: Xu et al., "Initializing Models with Larger Ones", 2024. The student's other layers, and
    kernels of another spatial size, keep their values. The head is copied only if the models have the same classes.

    Args:
        student: The model to initialize.
        teacher: A model of the same architecture family, whose BatchNorm layers are not folded.

    Returns:
        `student` with the new variables.
    """
    student_arrays, teacher_arrays = map(traverse_util.flatten_dict, (student.variables, teacher.variables))
    for path in student_arrays.keys() & teacher_arrays.keys():
        if path[1] != "head" or student.classes == teacher.classes:
            student_arrays[path] = _copy_leading_channels(student_arrays[path], np.asarray(teacher_arrays[path]))
    return student.replace_variables(student.variables | traverse_util.unflatten_dict(student_arrays))
