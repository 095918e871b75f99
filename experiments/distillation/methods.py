"""Every distillation method at its published weights, with equal steps and a teacher that has the student's classes."""

from _sizes import BENCHMARK_OVERRIDES, PROTOCOL_SGD, SAME_TASK

from kd_jax.distill import get_builtin_methods
from kd_jax.recipes import Sweep

TUNED_DKD, FITNET_TERM = "dkd(temperature=8)", "fitnet(blocks=-1, weight=10)"
# The fast recipe's method, the best DKD trial of `reduced_tuning.py`, and two controls.
REDUCED_CASES = {
    "cifar100_fast": {"method": f"function_matching+{FITNET_TERM}"},
    "tuned dkd": {"method": TUNED_DKD},
    "tuned dkd with the same fitnet term": {"method": f"{TUNED_DKD}+{FITNET_TERM}"},
    "dkd with SGD": PROTOCOL_SGD | {"method": "dkd"},
}


def get_sweep(experiment_size="small"):
    """Returns the sweep over distillation methods. `experiment_size` is "small" or "full"."""
    cases = {method: {"method": method} for method in get_builtin_methods()}
    config, overrides = SAME_TASK[experiment_size]
    if experiment_size == "small":
        cases, overrides = cases | REDUCED_CASES, BENCHMARK_OVERRIDES
    return Sweep(config, overrides, cases, metrics=("accuracy", "teacher_accuracy"))
