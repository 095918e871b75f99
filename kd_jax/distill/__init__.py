"""Knowledge distillation from any teacher: ReFilled, its baselines, and user-defined losses."""

from kd_jax.distill.guard import GuardResult, train_with_guard
from kd_jax.distill.methods import Method, get_builtin_methods, parse_method
from kd_jax.distill.mixed_images import create_mixed_images
from kd_jax.distill.probes import PROBES, fit_probe
from kd_jax.distill.refilled import Refilled
from kd_jax.distill.student import distil, validate_method
from kd_jax.distill.teacher_outputs import TeacherOutputs, add_unlabelled_images, compute_teacher_scores, study
from kd_jax.distill.teacher_quality import TeacherQuality, evaluate_teacher
from kd_jax.distill.terms import INPUTS, LossTerm

__all__ = [
    "INPUTS",
    "PROBES",
    "GuardResult",
    "LossTerm",
    "Method",
    "Refilled",
    "TeacherOutputs",
    "TeacherQuality",
    "add_unlabelled_images",
    "compute_teacher_scores",
    "create_mixed_images",
    "distil",
    "evaluate_teacher",
    "fit_probe",
    "get_builtin_methods",
    "parse_method",
    "study",
    "train_with_guard",
    "validate_method",
]
