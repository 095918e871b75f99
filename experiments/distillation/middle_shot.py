"""Middle-shot learning: five unseen classes, 10 or 30 images each, and a new student for every episode.

Each seed selects one episode, which is evaluated on all test images of its classes. ProtoNet and FEAT need no training
per episode, so they are trained once, and each seed evaluates them on 100 episodes with 15 queries per class.
"""

from kd_jax.recipes import Sweep

# Size -> (teacher model, student model, teacher steps, student steps, episode count).
SETTINGS_BY_SIZE = {
    "small": ("small_16_stride_2", "small_8_stride_2", 500, 100, 3),
    "full": ("resnet12", "conv4", 60_000, 2000, 100),
}


def get_sweep(experiment_size="small"):
    """Returns the middle-shot sweep. `experiment_size` is "small" or "full"."""
    teacher_architecture, student_architecture, teacher_steps, student_steps, episode_count = SETTINGS_BY_SIZE[
        experiment_size
    ]
    distillation_overrides = {
        "data.classes": "cifar_fs_test",
        "data.ways": 5,
        "data.validation": 0.0,
        "data.unlabelled": "",
        "guard": False,
        "baseline": False,
        "teacher.source": "",
        "teacher.classes": "cifar_fs_train",
        "teacher.model": teacher_architecture,
        "teacher.train.steps": teacher_steps,
        "student.model": student_architecture,
        "train.steps": student_steps,
    }
    few_shot_overrides = {
        "config": "few_shot",
        "model": teacher_architecture,
        "train.steps": teacher_steps,
        "train.shots": 5,
        "train.ways": 16,
        "train.seed": 0,
        "episodes": 100,
    }
    cases = {}
    for shots in (10, 30):
        for method in ("alone", "teacher_1nn", "teacher_svm", "teacher_finetune", "refilled"):
            cases[f"{shots}-shot {method}"] = distillation_overrides | {"method": method, "data.per_class": shots}
        for method in ("protonet", "feat"):
            cases[f"{shots}-shot {method}"] = few_shot_overrides | {"method": method, "shots": shots}
    return Sweep(
        "cifar100_cross_task",
        {"data.source": "data/cifar100", "report": False},
        cases,
        seeds=range(episode_count),
        metrics=("accuracy",),
    )
