"""The six standard CIFAR-100 teacher-student pairs, with the published accuracy beside each result. Needs a GPU.

`benchmark.py` trains the teachers by the same protocol. `benchmark.py:DIRECTORY` loads them from PyTorch checkpoints
named DIRECTORY/ARCHITECTURE.pth.
"""

from kd_jax.recipes import Sweep
from kd_jax.report import TableCell

TEACHER_STUDENT_PAIRS = (
    ("resnet32x4", "resnet8x4"),
    ("resnet_56", "resnet_20"),
    ("wrn_40_2", "wrn_16_2"),
    ("vgg13", "vgg8"),
    ("resnet32x4", "shufflenet_v2"),
    ("resnet50_cifar", "mobilenetv2_cifar"),
)
# Percentages, in the order of `TEACHER_STUDENT_PAIRS`, from the RepDistiller, mdistiller, SimKD and
# logit-standardization-KD projects.
PUBLISHED_TEACHER_ACCURACIES = (79.42, 72.34, 75.61, 74.64, 79.42, 79.34)
PUBLISHED_ACCURACIES = {
    "alone": (72.50, 69.06, 73.26, 70.36, 71.82, 64.60),
    "kd": (73.33, 70.66, 74.92, 72.98, 74.45, 67.35),
    "sp": (72.94,),
    "pkt": (73.64,),
    "crd": (75.51, 71.16, 75.48, 73.94, 75.65, 69.11),
    "reviewkd": (75.63,),
    "simkd": (78.08,),
    "dkd": (76.32, 71.97, 76.23, 74.68, 77.07, 70.35),
    "standardized_mlkd": (78.28, 72.33, 76.95, 75.22, 78.76, 71.19),
    "function_matching": (),
    "cifar100_fast": (),
}
# (row, student) -> the published run's differences from the common protocol.
PUBLISHED_CONFIG_OVERRIDES = {
    ("reviewkd", "resnet8x4"): {"method": "reviewkd(weight=5)"},
    ("standardized_mlkd", "resnet8x4"): {"train.epochs": 480},
}


def create_case(row_name, teacher_architecture, student_architecture, teacher_directory):
    """Returns the config overrides for `row_name`, `teacher_architecture` and `student_architecture`."""
    overrides = {"teacher.model": teacher_architecture, "student.model": student_architecture}
    if teacher_directory:
        overrides |= {
            "teacher.source": f"{teacher_directory}/{teacher_architecture}.pth",
            "teacher.architecture": teacher_architecture,
        }
    if row_name == "cifar100_fast":
        return overrides | {"config": row_name}
    if student_architecture.startswith(("mobilenet", "shufflenet")):
        overrides["train.learning_rate"] = 0.01
    return overrides | {"method": row_name} | PUBLISHED_CONFIG_OVERRIDES.get((row_name, student_architecture), {})


def get_sweep(teacher_directory=""):
    """Returns the sweep over all pairs and methods."""
    cases, table_cells = {}, []
    for pair_index, (teacher_architecture, student_architecture) in enumerate(TEACHER_STUDENT_PAIRS):
        column_name = f"{teacher_architecture} to {student_architecture}"
        teacher_accuracy = PUBLISHED_TEACHER_ACCURACIES[pair_index] / 100
        table_cells.append(
            TableCell("teacher", column_name, f"{column_name}, alone", "teacher_accuracy", teacher_accuracy)
        )
        for row_name, accuracies in PUBLISHED_ACCURACIES.items():
            case_name = f"{column_name}, {row_name}"
            cases[case_name] = create_case(row_name, teacher_architecture, student_architecture, teacher_directory)
            published_accuracy = accuracies[pair_index] / 100 if pair_index < len(accuracies) else None
            table_cells.append(TableCell(row_name, column_name, case_name, "accuracy", published_accuracy))
    return Sweep(
        "cifar100_benchmark",
        {"data.source": "data/cifar100", "report": False},
        cases,
        metrics=("accuracy", "teacher_accuracy"),
        table_cells=table_cells,
    )
