"""Data-free distillation of one softmax teacher, and merging of several."""

from kd_jax.recipes import Sweep


def create_case(source, *teacher_names):
    """Returns the overrides that merge the named teachers of teachers.py, and score the student on `source`."""
    return {"teachers": [f"runs/teachers/{name}" for name in teacher_names], "data.source": f"data/{source}"}


MOBILENET_CASE = create_case("cifar100", "mobilenet")
# Task -> (cases, seed count).
TASKS = {
    "halves": ({"halves": create_case("fashion-mnist", "first_half", "second_half")}, 3),
    "untuned": (
        {
            "fruit, furniture, landscapes": create_case("cifar100", "fruit", "furniture", "landscapes"),
            "even and odd classes": create_case("fashion-mnist", "even_classes", "odd_classes"),
        },
        1,
    ),
    "tuned": (
        {
            "flowers, vehicles, carnivores": create_case("cifar100", "flowers", "vehicles", "carnivores"),
            "unrelated classes": create_case("cifar100", "photos_5", "photos_13", "photos_21"),
            "overlapping digits": create_case("mnist", "low_digits", "high_digits"),
        },
        1,
    ),
    "single_network": (
        {"halves": create_case("fashion-mnist", "first_half", "second_half") | {"student.model": "small_16"}},
        1,
    ),
    "pretrained": (
        {
            "default student": MOBILENET_CASE,
            "pretrained student": MOBILENET_CASE | {"student.model": "timm/mobilenetv3_small_100.lamb_in1k"},
        },
        1,
    ),
    "cifar": ({f"classes {index}::10": create_case("cifar100", f"cifar_{index}") for index in (1, 4, 7)}, 1),
    "fashion": ({"fashion": create_case("fashion-mnist", "fashion")}, 1),
}
METRICS = ("accuracy", "teacher_accuracy", "uncalibrated_accuracy", "flops_share", "collapsed")


def get_sweep(task="halves"):
    """Returns the sweep of a key of `TASKS`. "cifar" and "pretrained" have a quarter of the default steps."""
    cases, seed_count = TASKS[task]
    overrides = {"report": False} | ({"train.steps": 500} if task in ("cifar", "pretrained") else {})
    return Sweep("data_free", overrides, cases, seeds=range(seed_count), metrics=METRICS)
