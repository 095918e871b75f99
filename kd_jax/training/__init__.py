"""The training loop, stage cache and optimizers that every method uses."""

from kd_jax.training.input_pipeline import TransformedBatches
from kd_jax.training.loop import fit
from kd_jax.training.optimizers import label_parameters
from kd_jax.training.plan import Plan
from kd_jax.training.signals import Interrupted
from kd_jax.training.stage_cache import Stages
from kd_jax.training.state import Metrics, Task, TrainState, Variables
from kd_jax.training.supervised import SupervisedTask, make_validation_fn, score, train_classifier

__all__ = [
    "Interrupted",
    "Metrics",
    "Plan",
    "Stages",
    "SupervisedTask",
    "Task",
    "TrainState",
    "TransformedBatches",
    "Variables",
    "fit",
    "label_parameters",
    "make_validation_fn",
    "score",
    "train_classifier",
]
