"""`cifar100_fast` on one standard pair, from a teacher that is trained with the same optimizer. Needs a GPU."""

from benchmark import TEACHER_STUDENT_PAIRS

from kd_jax.recipes import Sweep, load_config

TEACHER_EPOCHS = 80


def get_sweep(student_architecture="resnet8x4"):
    """Returns the sweep for the pair whose student architecture is `student_architecture`."""
    teacher_architecture = {pair_student: pair_teacher for pair_teacher, pair_student in TEACHER_STUDENT_PAIRS}[
        student_architecture
    ]
    teacher_schedule = load_config("cifar100_fast").train.to_dict() | {"epochs": TEACHER_EPOCHS}
    overrides = {
        "data.source": "data/cifar100",
        "teacher.model": teacher_architecture,
        "student.model": student_architecture,
        "report": False,
    }
    overrides |= {f"teacher.train.{field}": field_value for field, field_value in teacher_schedule.items()}
    return Sweep("cifar100_fast", overrides, metrics=("accuracy", "teacher_accuracy"))
