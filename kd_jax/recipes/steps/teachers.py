"""The teacher of a distillation run: loaded, or trained first."""

import dataclasses
import functools
import logging
from collections.abc import Callable

import numpy as np

from kd_jax import data, zoo
from kd_jax.recipes.settings import DataSettings, RunSettings, TrainSettings
from kd_jax.recipes.steps.architectures import log_architecture
from kd_jax.recipes.steps.classifier_training import create_trainer
from kd_jax.recipes.steps.initialization import (
    initialize_model,
    match_input_to_images,
    open_default_model,
    set_input_size,
)
from kd_jax.recipes.steps.intensity import set_intensity_range
from kd_jax.training import Stages

logger = logging.getLogger(__name__)

DEFAULT_TEACHER = "timm/convnext_tiny.in12k_ft_in1k"
_FROM_SCRATCH_STEPS = 1500


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeacherSettings:
    """The `teacher` group. The fields from `model` on describe the teacher to train if `source` is empty."""

    source: str
    module: str
    architecture: str
    metadata: str
    size: int
    online: bool
    finetune_rate: float
    model: str
    classes: tuple[str, ...]
    per_class: int
    disjoint: bool
    augment: str
    seed: int
    train: TrainSettings


def select_teacher_images(settings: TeacherSettings, student_split_indices: data.SplitIndices) -> data.SplitIndices:
    """Returns the teacher's training images, which exclude the student's validation and test images."""
    excluded_indices = [student_split_indices.val, student_split_indices.test]
    if settings.disjoint:
        excluded_indices.append(student_split_indices.train)
    split_indices = data.split_source(
        student_split_indices.source,
        classes=settings.classes,
        per_class=settings.per_class,
        validation=0,
        test=0,
        seed=settings.seed,
        exclude=np.concatenate(excluded_indices),
    )
    return dataclasses.replace(split_indices, test=split_indices.test[:0], val=split_indices.val[:0])


def _choose_default_teacher_size(native_geometry: data.Geometry) -> int:
    """Returns the input size of `DEFAULT_TEACHER`. Low-resolution images gain little from further upsampling."""
    return 96 if max(native_geometry.height, native_geometry.width) < data.DEFAULT_IMAGE_SIZE else 160


def _assign_source_classes(teacher: zoo.Model, source: data.Source) -> tuple[zoo.Model, list[str]]:
    """Names the outputs of a weights file after the classes of `source` if their counts are equal, with a note."""
    if teacher.infer_output_shapes().logits.shape[1] != len(source.classes):
        return teacher, []
    note = (
        f"The teacher's weights file has no class names, so its {len(source.classes):,} outputs are assumed to be the "
        "data's classes in their order. Set config.teacher.metadata to name them."
    )
    return dataclasses.replace(teacher, classes=tuple(source.classes), multi_label=source.labels.ndim == 2), [note]


def prepare_teacher(
    settings: TeacherSettings,
    student_split_indices: data.SplitIndices,
    data_settings: DataSettings,
    run_settings: RunSettings,
    *,
    smoothing: float,
    stages: Stages,
) -> tuple[zoo.Model, Callable[[], zoo.Model], list[str]]:
    """Loads or initializes the teacher, and defers its training so that the caller can validate the run first.

    Args:
        settings: The `teacher` group.
        student_split_indices: The student's images, whose source the teacher is trained on.
        data_settings: The input size, augmentation and class balancing of a teacher that is trained.
        run_settings: The precision and `remat`.
        smoothing: The label smoothing.
        stages: The stage cache.

    Returns:
        The teacher before any training, a function that returns the trained teacher, and notes for the run.
    """
    if settings.source == "auto":
        input_size = settings.size or _choose_default_teacher_size(student_split_indices.choose_geometry())
        teacher = match_input_to_images(
            open_default_model(DEFAULT_TEACHER), student_split_indices, input_size, data_settings.resize
        )
        log_architecture(DEFAULT_TEACHER, teacher)
        return teacher, lambda: teacher, [f"The teacher is {DEFAULT_TEACHER} at {input_size} px."]
    if settings.source:
        module = zoo.load_custom_module(settings.source, settings.module) if settings.module else None
        teacher = zoo.open_model(
            settings.source, settings.architecture or None, module=module, metadata=settings.metadata or None
        )
        teacher = set_input_size(teacher, settings.size)
        teacher = set_intensity_range(teacher, student_split_indices.choose_geometry().intensity_range)
        log_architecture(settings.source, teacher)
        notes: list[str] = []
        if settings.architecture and not teacher.classes:
            teacher, notes = _assign_source_classes(teacher, student_split_indices.source)
        return teacher, lambda: teacher, notes
    split_indices = select_teacher_images(settings, student_split_indices)
    logger.info("Teacher: %s", data.format_class_counts(split_indices))
    if settings.train.steps == settings.train.epochs == 0:
        teacher, _ = initialize_model(settings.model, split_indices, data_settings, run_settings, settings.seed)
        return teacher, lambda: teacher, []
    if settings.augment:
        data_settings = dataclasses.replace(data_settings, augment=settings.augment, mixup=0.0, cutmix=0.0)
    trainer = create_trainer(
        settings.model,
        split_indices,
        data_settings,
        run_settings,
        stages,
        train=settings.train,
        smoothing=smoothing,
        seed=settings.seed,
        from_scratch_steps=_FROM_SCRATCH_STEPS,
        subject="the teacher",
    )
    return trainer.model, functools.partial(trainer.train_on_labels, "teacher"), trainer.choices.notes
