"""The student of a distillation run: a named model, or the best of the automatic choices."""

import dataclasses
from typing import NamedTuple

from kd_jax import data, distill, models, zoo
from kd_jax.errors import UserError
from kd_jax.recipes.settings import DataSettings, ImageSettings, RunSettings, TrainSettings
from kd_jax.recipes.steps.architectures import log_architecture
from kd_jax.recipes.steps.classifier_training import ClassifierTrainer, compute_size_mb, create_trainer
from kd_jax.recipes.steps.datasets import choose_decode_geometry
from kd_jax.recipes.steps.initialization import (
    choose_default_architecture,
    prepare_for_fine_tuning,
)
from kd_jax.recipes.steps.student_search import Candidate, search_students
from kd_jax.training import Stages
from kd_jax.training.cross_validation import compare_on_folds, create_folds

_FROM_SCRATCH_WIDTHS = (24, 16, 12, 8, 4)
_FROM_SCRATCH_STEPS = 1000
_FROM_SCRATCH_METHOD = "refilled+2*embedding"
# ReFilled's first stage would move a pretrained embedding away from its fitted head. The second stage's targets get
# about the scale of that head's logits.
_FINE_TUNING_METHOD = "refilled(first_stage=0,weight=2,temperature=1,teacher_length=16)+embedding(initial_scale=0.01)"


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudentSettings:
    """The `student` group."""

    model: str
    max_size_mb: float

    def __post_init__(self) -> None:
        if not self.max_size_mb > 0:
            raise UserError(f"config.student.max_size_mb must be positive, got {self.max_size_mb}.")


class Student(NamedTuple):
    """The chosen student.

    Attributes:
        name: Its architecture or hub name.
        trainer: Holds its initial weights and its training images.
        candidates: The pretrained networks that were probed.
        notes: Sentences that explain the choice.
    """

    name: str
    trainer: ClassifierTrainer
    candidates: list[Candidate]
    notes: list[str]


def _choose_from_scratch_architecture(geometry: data.Geometry, class_count: int, max_size_mb: float) -> str:
    """Returns the widest default network whose weights fit in `max_size_mb`."""
    for width in _FROM_SCRATCH_WIDTHS:
        architecture = choose_default_architecture(geometry, width)
        model = zoo.create_abstract_model(models.build(architecture, class_count), zoo.Preprocessing(geometry))
        if (size_mb := compute_size_mb(model)) <= max_size_mb:
            return architecture
    raise UserError(
        f"config.student.max_size_mb={max_size_mb} is less than the smallest student, which has {size_mb:.3g} MB for "
        f"{class_count:,} classes."
    )


def initialize_student(
    settings: StudentSettings,
    split_indices: data.SplitIndices,
    data_settings: DataSettings,
    run_settings: RunSettings,
    stages: Stages,
    *,
    train: TrainSettings,
    smoothing: float,
) -> Student:
    """Initializes the student that `settings.model` names or, for "auto", the one that is trained from scratch.

    Args:
        settings: The `student` group.
        split_indices: The images and classes.
        data_settings: The input size, augmentation and class balancing.
        run_settings: The seed, precision and `remat`.
        stages: The stage cache.
        train: The optimizer and the training length.
        smoothing: The label smoothing.
    """
    model_name = settings.model
    if model_name == "auto":
        geometry = split_indices.choose_geometry(data_settings.size, data_settings.resize)
        model_name = _choose_from_scratch_architecture(geometry, len(split_indices.classes), settings.max_size_mb)
    trainer = create_trainer(
        model_name,
        split_indices,
        data_settings,
        run_settings,
        stages,
        train=train,
        smoothing=smoothing,
        seed=run_settings.seed,
        from_scratch_steps=_FROM_SCRATCH_STEPS,
    )
    return Student(model_name, trainer, [], [])


def choose_automatic_student(
    from_scratch_student: Student,
    max_size_mb: float,
    split_indices: data.SplitIndices,
    image_settings: ImageSettings,
    run_settings: RunSettings,
) -> Student:
    """Returns the best pretrained student, unless `from_scratch_student` scores at least as high in cross-validation.

    Args:
        from_scratch_student: The result of `initialize_student` for "auto".
        max_size_mb: The budget for the float32 weights.
        split_indices: The images and classes. Only training images affect the choice.
        image_settings: The input size, resize mode and crop.
        run_settings: The precision and `remat`.
    """
    model_name, trainer = from_scratch_student.name, from_scratch_student.trainer
    best_candidate, candidates = search_students(split_indices, image_settings, max_size_mb, trainer.stages)
    if best_candidate is None:
        note = f"No pretrained student fits student.max_size_mb={max_size_mb:g}, so {model_name} is trained."
        return Student(model_name, trainer, candidates, [note])
    model = prepare_for_fine_tuning(
        best_candidate.model, split_indices.classes, run_settings, multi_label=best_candidate.model.multi_label
    )
    log_architecture(best_candidate.name, model)
    train, val = split_indices.read_datasets(
        choose_decode_geometry(model.preprocessing.geometry, split_indices), split_indices.train, split_indices.val
    )
    pretrained_trainer = dataclasses.replace(trainer, model=model, is_pretrained=True, train=train, val=val)
    note = f"The best pretrained student within {max_size_mb:g} MB is {best_candidate.name}."
    labels = train.labels
    if comparison := compare_on_folds(
        pretrained_trainer.predict_fold, trainer.predict_fold, labels, create_folds(labels)
    ):
        note += (
            f" In cross-validation on {comparison.image_count:,} images it scores {comparison.first_score:.1%} when "
            f"fine-tuned, and {model_name} scores {comparison.second_score:.1%} from scratch."
        )
        if comparison.first_score <= comparison.second_score:
            return Student(model_name, trainer, candidates, [f"{note} The student is {model_name}."])
    return Student(best_candidate.name, pretrained_trainer, candidates, [note])


def choose_default_method(student: ClassifierTrainer, teacher: zoo.Model, refilled: distill.Refilled) -> str:
    """Returns the method that "auto" stands for, as a string for `distill.parse_method`.

    Args:
        student: The student and its training images.
        teacher: The teacher, whose logits are used if it has the student's classes.
        refilled: The `refilled` group. If it differs from the defaults, ReFilled is used with those settings.
    """
    if student.train.multi_label:
        return "2*embedding"
    if refilled != distill.Refilled():
        return _FROM_SCRATCH_METHOD
    if set(student.train.classes) <= set(teacher.classes) and not teacher.multi_label:
        return "kd"
    return _FINE_TUNING_METHOD if student.is_pretrained else _FROM_SCRATCH_METHOD


def choose_mixed_image_count(student: ClassifierTrainer) -> int:
    """Returns the default number of mixed images. Fine-tuning is shorter than training from scratch, so needs fewer."""
    return min(max(2 * len(student.train), 1000), 4000) if student.is_pretrained else 6000


def distill_student(
    trainer: ClassifierTrainer,
    teacher_outputs: distill.TeacherOutputs,
    method: distill.Method,
    *,
    unlabelled_count: int,
    online: bool,
) -> list[zoo.Model]:
    """Returns the student after each stage of `method`, converted for inference.

    Args:
        trainer: The student's initial weights and training settings.
        teacher_outputs: The teacher's outputs for `trainer.train` and for any other transfer images.
        method: The distillation losses.
        unlabelled_count: The number of real unlabelled images, which lengthens the default fine-tuning.
        online: Whether the teacher runs on every batch.
    """
    arguments = trainer.create_arguments("student", trainer.create_plan(unlabelled_count))
    students = distill.distil(
        trainer.create_initial_model(), teacher_outputs, method, trainer.val, online=online, **arguments
    )
    return list(map(zoo.convert_for_inference, students))
