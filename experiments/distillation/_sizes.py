"""The config and overrides of same-task distillation on CIFAR-100, by experiment size.

At the size "small", the student takes 200 steps on 20 labelled images of each of 20 classes, which takes seconds on a
CPU. Its teacher must exist: `kd-jax run experiments/distillation/reduced_teacher.py --workdir runs/reduced_teacher`.
The size "full" is the ReFilled paper's recipe, and needs a GPU. No method uses unlabelled images.
"""

_COMMON_OVERRIDES = {"data.source": "data/cifar100", "report": False}
REDUCED_OVERRIDES = _COMMON_OVERRIDES | {
    "data.classes": "2::5",
    "data.per_class": 20,
    "data.seed": 0,
    "teacher.source": "runs/reduced_teacher",
    "student.model": "small_8_stride_2",
    "train.steps": 200,
    "train.batch_size": 64,
    "train.learning_rate": 0.05,
}
# The comparison of methods has the 120 epochs of `cifar100_fast`.
BENCHMARK_OVERRIDES = REDUCED_OVERRIDES | {"train.steps": 750}
# The optimizer of the standard benchmark, instead of Muon.
PROTOCOL_SGD = {"config": "cifar100_benchmark"}
SAME_TASK = {
    "small": ("cifar100_fast", REDUCED_OVERRIDES),
    "full": ("cifar100_paper", _COMMON_OVERRIDES | {"baseline": False}),
}
