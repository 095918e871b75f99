"""The `distill` defaults on 20 CIFAR-100 classes, and on four tasks that were not used for tuning."""

from kd_jax.recipes import Sweep

# All seeds have the same images, so they share the probes and the teacher's outputs. A final fit changes no score.
COMMON_OVERRIDES = {"data.seed": 0, "final_fit": False}
CIFAR_OVERRIDES = {"data.source": "data/cifar100", "data.classes": "::5", "data.per_class": 50}
CIFAR_CASES = {
    "default": {},
    "5,000 unlabelled images": {"data.unlabelled": "spare", "data.unlabelled_count": 5000},
    "1 MB": {"student.max_size_mb": 1},
}
UNTUNED_TASKS = {
    "garments": {"data.source": "data/garments", "data.per_class": 50},
    "Fashion-MNIST": {"data.source": "data/fashion-mnist-1000.npz", "data.per_class": 20},
    "Omniglot": {"data.source": "data/omniglot", "data.classes": "vinyals_test[:20]", "data.test": 0.5},
    "CIFAR-100": {"data.source": "data/cifar100", "data.classes": "3::10", "data.per_class": 20},
}
FINE_TUNING_OVERRIDES = {"model": "timm/mobilenetv3_small_100.lamb_in1k", "data.size": 128}
METRICS = ("teacher_accuracy", "baseline_accuracy", "accuracy", "teacher_used", "size_megabytes")


def get_sweep(sweep_name="cifar"):
    """Returns "cifar", "untuned", or "alternatives": the student that "untuned" does not choose, without a teacher."""
    if sweep_name == "cifar":
        return Sweep("distill", COMMON_OVERRIDES | CIFAR_OVERRIDES, CIFAR_CASES, seeds=(0,), metrics=METRICS)
    if sweep_name == "untuned":
        return Sweep("distill", COMMON_OVERRIDES, UNTUNED_TASKS, seeds=(0, 1), metrics=METRICS)
    cases = {task_name: overrides | {"train.steps": 1000} for task_name, overrides in UNTUNED_TASKS.items()}
    cases["Omniglot"] = UNTUNED_TASKS["Omniglot"] | FINE_TUNING_OVERRIDES
    return Sweep("classifier", COMMON_OVERRIDES | {"data.validation": 0.0}, cases, seeds=(0, 1), metrics=("accuracy",))
