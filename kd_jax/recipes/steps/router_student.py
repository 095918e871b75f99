"""Distilling a router into one classifier over the classes of all domains."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from kd_jax import data, distill, models, route, zoo
from kd_jax.distill.embedding_statistics import compute_embedding_statistics
from kd_jax.distill.teacher_outputs import TransferSet
from kd_jax.recipes.settings import ModelSettings, RunSettings, TrainSettings
from kd_jax.recipes.steps import students
from kd_jax.recipes.steps.architectures import log_architecture
from kd_jax.recipes.steps.classifier_training import MIN_PRETRAINED_SIZE_MB, ClassifierTrainer, compute_size_mb
from kd_jax.recipes.steps.initialization import (
    choose_default_architecture,
    is_checkpoint_reference,
    prepare_for_fine_tuning,
)
from kd_jax.recipes.steps.intensity import set_intensity_range
from kd_jax.recipes.steps.router_data import DomainData
from kd_jax.recipes.steps.router_features import open_backbone
from kd_jax.recipes.steps.training_choices import make_training_choices
from kd_jax.route.pooling import concatenate_domains
from kd_jax.training import Stages, score
from kd_jax.training.supervised import choose_validation_metric_name
from kd_jax.zoo.model import remove_hidden_layer

_DEFAULT_PRETRAINED_STUDENT = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
_DISTILLATION_METHOD = "kd+2*embedding"
_FROM_SCRATCH_STEPS = 2000
_MIN_PROBABILITY = 1e-8


@dataclasses.dataclass(frozen=True, kw_only=True)
class RouterStudentSettings(ModelSettings):
    """The `student` group of the `router` recipe. An empty `model` disables distillation."""

    size: int
    blends: int | None
    train: TrainSettings


def _read_all_domains(domains: Mapping[str, DomainData], split: str, geometry: data.Geometry) -> data.Dataset:
    datasets = [domain.read_cached(getattr(domain.split_indices, split), geometry) for domain in domains.values()]
    return concatenate_domains(list(domains), datasets)


def create_student_trainer(
    settings: RouterStudentSettings,
    domains: Mapping[str, DomainData],
    geometry: data.Geometry,
    run_settings: RunSettings,
    stages: Stages,
    *,
    smoothing: float,
    has_backbone: bool,
) -> ClassifierTrainer:
    """Initializes the student, decodes its images, and validates its training settings. Nothing is trained yet.

    Args:
        settings: The `student` group.
        domains: Domain name -> data, sorted by name.
        geometry: The default input geometry of a network that is trained from scratch.
        run_settings: The seed, precision and `remat`.
        stages: The stage cache.
        smoothing: The label smoothing.
        has_backbone: Whether the run uses a pretrained backbone. If so, the student "auto" is pretrained too.
    """
    model_name, pretrained_model = settings.model, None
    if model_name == "auto" and has_backbone:
        pretrained_model = remove_hidden_layer(
            open_backbone(_DEFAULT_PRETRAINED_STUDENT, settings.size, geometry.resize)
        )
    elif model_name != "auto" and is_checkpoint_reference(model_name):
        pretrained_model = open_backbone(model_name, settings.size, geometry.resize)
    if pretrained_model:
        pretrained_model = set_intensity_range(pretrained_model, geometry.intensity_range)
        geometry = pretrained_model.preprocessing.geometry
    elif settings.size:
        geometry = dataclasses.replace(geometry, height=settings.size, width=settings.size)

    train, val = (_read_all_domains(domains, split, geometry) for split in ("train", "val"))
    if pretrained_model:
        model = prepare_for_fine_tuning(pretrained_model, train.classes, run_settings)
    else:
        architecture = choose_default_architecture(geometry) if model_name == "auto" else model_name
        module = models.build(architecture, len(train.classes), **run_settings.module_options)
        model = zoo.create(
            module, zoo.Preprocessing.measure(train.images, geometry), train.classes, seed=run_settings.seed
        )
        log_architecture(architecture, model)

    # A greyscale domain selects the weaker augmentation. Mixup and CutMix would require running the router online.
    domain = min(
        domains.values(), key=lambda candidate_domain: candidate_domain.split_indices.choose_geometry().channels
    )
    data_settings = dataclasses.replace(domain.settings, mixup=0.0, cutmix=0.0)
    trainer = ClassifierTrainer(
        model=model,
        is_pretrained=bool(pretrained_model) and compute_size_mb(model) >= MIN_PRETRAINED_SIZE_MB,
        train=train,
        val=val,
        settings=settings.train,
        from_scratch_steps=_FROM_SCRATCH_STEPS,
        choices=make_training_choices(data_settings, domain.split_indices, train, "the student"),
        smoothing=smoothing,
        seed=run_settings.seed,
        stages=stages,
    )
    trainer.create_plan()
    return trainer


def distill_router(
    router: route.FeatureRouter | route.GateRouter,
    domains: Mapping[str, DomainData],
    trainer: ClassifierTrainer,
    mixed_image_count: int | None,
) -> zoo.Model:
    """Trains the student on the router's class probabilities and on the embedding of its backbone or gate.

    Args:
        router: The teacher.
        domains: Domain name -> data, in the order of `router.domains`.
        trainer: The result of `create_student_trainer`.
        mixed_image_count: The number of mixed images to add if the training set is smaller, or None for the default.

    Returns:
        The trained classifier, whose classes are named DOMAIN/CLASS.
    """
    network = router.backbone if isinstance(router, route.FeatureRouter) else router.gate
    train, cache = trainer.train, route.FeatureCache(network, trainer.stages)

    def compute_teacher_outputs(images: data.ArrayOrLazy, stage_name: str) -> dict[str, np.ndarray]:
        embedding = cache.extract_features(images, stage_name).embedding
        if isinstance(router, route.FeatureRouter):
            probabilities = router.compute_class_probabilities(embedding, images)
        else:
            probabilities = router.compute_class_probabilities(images)
        return {"embedding": embedding, "logits": np.log(probabilities + _MIN_PROBABILITY).astype(np.float32)}

    images_by_domain = {
        domain_name: domain.read_lazily(domain.split_indices.train, router.geometry).images
        for domain_name, domain in domains.items()
    }
    domain_outputs = [
        compute_teacher_outputs(images, f"{domain_name}, transfer features")
        for domain_name, images in images_by_domain.items()
    ]
    labelled_outputs = {
        output_name: np.concatenate([domain_output[output_name] for domain_output in domain_outputs])
        for output_name in ("embedding", "logits")
    }
    transfer_sets = [TransferSet(train.images, train.images, train.labels, dict(labelled_outputs))]

    mixed_image_count = students.choose_mixed_image_count(trainer) if mixed_image_count is None else mixed_image_count
    if len(train) < mixed_image_count:
        student_mixed_images, teacher_mixed_images = (
            distill.create_mixed_images(images, mixed_image_count, trainer.choices.augment)
            for images in (train.images, data.concatenate_rows(list(images_by_domain.values())))
        )
        student_mixed_images = data.take_rows(student_mixed_images, np.arange(mixed_image_count))
        mixed_image_outputs = compute_teacher_outputs(teacher_mixed_images, "features of mixed images")
        pseudo_labels = mixed_image_outputs["logits"].argmax(1).astype(train.labels.dtype)
        transfer_sets.append(
            TransferSet(student_mixed_images, student_mixed_images, pseudo_labels, dict(mixed_image_outputs))
        )

    # Training reads only the stored outputs, and the teacher's class names.
    teacher = dataclasses.replace(network, classes=train.classes)
    statistics = compute_embedding_statistics(labelled_outputs["embedding"], train.labels, len(train.classes))
    teacher_outputs = distill.TeacherOutputs(teacher, train.classes, statistics, tuple(transfer_sets))
    method = distill.parse_method(_DISTILLATION_METHOD)
    return students.distill_student(trainer, teacher_outputs, method, unlabelled_count=0, online=False)[-1]


def select_student(trainer: ClassifierTrainer, distilled_model: zoo.Model) -> tuple[zoo.Model, list[str]]:
    """Falls back to the initial pretrained student if distillation lowers its validation score.

    Args:
        trainer: The result of `create_student_trainer`.
        distilled_model: The result of `distill_router`.

    Returns:
        `distilled_model`, unless the initial model, which has a linear probe as its head, has a higher validation
        score; and a note with both scores if they were compared.
    """
    if not (trainer.is_pretrained and trainer.val):
        return distilled_model, []
    initial_model = zoo.convert_for_inference(trainer.create_initial_model())
    metric_name = choose_validation_metric_name(trainer.val)
    initial_score, distilled_score = (
        score(model, trainer.val)[metric_name] for model in (initial_model, distilled_model)
    )
    note = f"The student's validation score is {initial_score:.1%} before distillation and {distilled_score:.1%} after."
    if initial_score > distilled_score:
        return initial_model, [f"{note} The model from before distillation is saved."]
    return distilled_model, [note]
