"""Data-free knowledge amalgamation: distilling several teachers into one student without their training images."""

from kd_jax.amalgamate.calibration import Calibration, calibrate_ensemble
from kd_jax.amalgamate.diagnosis import Diagnosis, compute_ensemble_logits, diagnose, sample_images
from kd_jax.amalgamate.dual_gan_training import dual_gan
from kd_jax.amalgamate.ensemble import Ensemble
from kd_jax.amalgamate.generator_task import GeneratorConfig
from kd_jax.amalgamate.merge import MergeResult, imitate, synthesize, synthesize_branches
from kd_jax.amalgamate.objective import GeneratorLossWeights
from kd_jax.amalgamate.tasks import EnsembleDistillationTask
from kd_jax.amalgamate.warm_start import copy_teacher_weights, find_matching_teacher

__all__ = [
    "Calibration",
    "Diagnosis",
    "Ensemble",
    "EnsembleDistillationTask",
    "GeneratorConfig",
    "GeneratorLossWeights",
    "MergeResult",
    "calibrate_ensemble",
    "compute_ensemble_logits",
    "copy_teacher_weights",
    "diagnose",
    "dual_gan",
    "find_matching_teacher",
    "imitate",
    "sample_images",
    "synthesize",
    "synthesize_branches",
]
