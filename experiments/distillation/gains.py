"""The student's improvement over the baseline, for the three configs that train a teacher.

On digits, it is also measured without unlabelled images, and with an online teacher.
"""

from kd_jax.recipes import Sweep

DEFAULT_CASE, LABELLED_ONLY_CASE = {"default": {}}, {"labelled images only": {"data.unlabelled": ""}}
ONLINE_CASE = {"online teacher": {"teacher.online": True}}
METRICS = ("teacher_accuracy", "baseline_accuracy", "accuracy")
# Task -> (config, data source, method, teacher, student).
TASKS = {
    "digits": ("quickstart", "digits", "refilled", "small_32", "small_4"),
    "omniglot": ("omniglot_cross_task", "data/omniglot", "refilled+2*embedding", "small_24", "small_8"),
    "cifar100": ("cifar100_cross_task", "data/cifar100", "refilled+2*embedding", "small_32", "small_16"),
}


def get_sweep(task="digits"):
    """Returns the student improvement sweep. `task` is "digits", "omniglot" or "cifar100"."""
    config, *override_values = TASKS[task]
    overrides = dict(zip(("data.source", "method", "teacher.model", "student.model"), override_values, strict=True))
    cases = DEFAULT_CASE | (LABELLED_ONLY_CASE | ONLINE_CASE if task == "digits" else {})
    seeds = range(5 if task == "digits" else 3)
    return Sweep(config, overrides | {"teacher.source": "", "report": False}, cases, seeds=seeds, metrics=METRICS)
