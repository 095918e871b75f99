"""Calibrating softmax teachers of different classes against each other, on generated images only.

A teacher's confidence does not indicate whether an image belongs to its classes. One generator per teacher provides
images whose teacher is known, and a linear gate is fitted to all teachers' embeddings of those images.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from kd_jax import zoo
from kd_jax.amalgamate.ensemble import Ensemble, Gate
from kd_jax.amalgamate.generator import BoundGenerator, ConcatenatedGenerator
from kd_jax.amalgamate.generator_task import DEFAULT_GENERATOR_CONFIG, GeneratorConfig, GeneratorTask
from kd_jax.data import Augment, choose_augment
from kd_jax.data.augment import AugmentFunction
from kd_jax.errors import UserError
from kd_jax.models.branched import LabelIndices
from kd_jax.models.calibrated import concatenate_embeddings
from kd_jax.training import Stages

# The fraction of a generator's batches that its pool keeps. The earliest batches are mostly noise.
_POOL_FRACTION = 0.8
_MAX_GATE_IMAGES_PER_TEACHER = 1600
# The mean of a teacher's largest centred logit on its own pool, after scaling. Chosen for validation likelihood.
_MEAN_TOP_LOGIT = 3.0
# The factor of the teachers' offsets. Chosen for the validation accuracy of five tasks.
_OFFSET_SCALE = 4.5


class Calibration(NamedTuple):
    """The result of `calibrate_ensemble`.

    Attributes:
        ensemble: The teachers with their gate.
        images: [N, H, W, C] uint8 generated images: one pool of equal size per teacher, in the teachers' order.
        generator: The teachers' trained generators.
    """

    ensemble: Ensemble
    images: np.ndarray
    generator: ConcatenatedGenerator


def _train_teacher_generator(
    ensemble: Ensemble, teacher_index: int, config: GeneratorConfig, augment: Augment, seed: int, stages: Stages
) -> tuple[BoundGenerator, np.ndarray]:
    """Returns a generator of one teacher's selected labels, and the [N, H, W, C] pool of its training batches."""
    geometry, plan = ensemble.geometry, config.plan
    target_indices = tuple(index for index in ensemble.label_indices[teacher_index] if index >= 0)
    module = config.create_generator(geometry, len(target_indices))
    pool_batch_count = math.ceil(_POOL_FRACTION * plan.steps * plan.accumulation_steps)
    replay_batch_count = min(config.compute_replay_capacity(geometry), pool_batch_count)
    task = GeneratorTask(module, plan, config.weights, replay_batch_count, augment, target_indices)
    stage_outputs = stages.train(
        f"generator {teacher_index + 1}",
        task,
        ensemble.isolate_teacher(teacher_index),
        steps=plan.steps,
        steps_per_call=plan.steps_per_call,
        seed=seed * len(ensemble.teachers) + teacher_index,
    )
    return BoundGenerator(module, stage_outputs["generator"]), stage_outputs["images"]


def compute_gate(embeddings: np.ndarray, pool_logits: Sequence[np.ndarray], label_indices: LabelIndices) -> Gate:
    """Computes the gate from the teachers' outputs for their pools.

    A teacher's offset is, up to a term that all teachers share, proportional to the negative mean squared distance
    between the standardized embedding and the centroid of that teacher's pool. A discriminative classifier, such as
    logistic regression, would separate the pools by the texture of each generator, which real images lack.

    Args:
        embeddings: [num_teachers, N, E] concatenated embeddings of each teacher's pool.
        pool_logits: Each teacher's [N, num_classes] logits for its own pool.
        label_indices: [num_teachers, num_labels] indices into those logits, or -1.
    """
    mean_top_logits = np.array([np.mean(logits.max(1) - logits.mean(1)) for logits in pool_logits])
    mean, std = embeddings.mean((0, 1)), embeddings.std((0, 1))
    std = np.maximum(std, 0.01 * std.mean() + 1e-12)  # A nearly constant channel must not get a large weight.
    centroids = (embeddings.mean(1) - mean) / std
    has_label = np.array(label_indices) >= 0
    # A label that several teachers have gets the mean of their offsets.
    offset_weights = _OFFSET_SCALE / len(mean) * has_label / has_label.sum(0)
    kernel = (centroids / std).T @ offset_weights
    bias = -mean @ kernel - np.sum(centroids**2, 1) / 2 @ offset_weights
    logit_scales = _MEAN_TOP_LOGIT / np.maximum(mean_top_logits, 1e-6)
    return Gate(*(array.astype(np.float32) for array in (logit_scales, kernel, bias)))


def _compute_augmented_outputs(
    constants: tuple[Ensemble, Partial], batch: tuple[Array, Array]
) -> tuple[Array, list[Array]]:
    """Returns the concatenated embeddings and each teacher's logits, for images and the seeds of their augmentation."""
    ensemble, augment = constants
    images = jax.vmap(lambda image, seed: augment(image[None], jax.random.key(seed))[0])(*batch)
    teacher_outputs = ensemble.apply_teachers(images)
    return concatenate_embeddings(teacher_outputs), [outputs.logits for outputs in teacher_outputs]


def _fit_gate(ensemble: Ensemble, images: np.ndarray, augment: Augment) -> dict[str, np.ndarray]:
    """Returns the fields of a `Gate`, fitted to a sample of each teacher's pool in `images`."""
    constants = ensemble.convert_to_float32().fold_batch_norm(), Partial(augment)
    batch_size = zoo.choose_inference_batch_size(ensemble.geometry.shape)
    pool_embeddings, pool_logits = [], []
    for teacher_index, pool in enumerate(np.split(images, len(ensemble.teachers))):
        sample = pool[:: math.ceil(len(pool) / _MAX_GATE_IMAGES_PER_TEACHER)]
        inputs = sample, np.arange(len(sample), dtype=np.int32)
        embeddings, logits = zoo.map_batches(_compute_augmented_outputs, constants, inputs, batch_size)
        pool_embeddings.append(embeddings)
        pool_logits.append(logits[teacher_index])
    return compute_gate(np.stack(pool_embeddings), pool_logits, ensemble.label_indices)._asdict()


def attach_gate(ensemble: Ensemble, images: np.ndarray, augment: Augment, stages: Stages, stage_name: str) -> Ensemble:
    """Returns `ensemble` with a fitted gate.

    Args:
        ensemble: Softmax classifiers.
        images: The pools of `Calibration.images`.
        augment: The generators' augmentation. The pools match the teachers' BatchNorm statistics only after it.
        stages: The stage cache.
        stage_name: The stage name.
    """
    return dataclasses.replace(ensemble, gate=Gate(**stages.compute(stage_name, _fit_gate, ensemble, images, augment)))


def calibrate_ensemble(
    ensemble: Ensemble,
    generation: GeneratorConfig = DEFAULT_GENERATOR_CONFIG,
    *,
    augment: Augment | AugmentFunction | None = None,
    seed: int = 0,
    stages: Stages | None = None,
) -> Calibration:
    """Trains one generator per teacher, and fits the ensemble's gate to the generated images.

    Args:
        ensemble: Softmax teachers whose selected labels differ. The labels may overlap.
        generation: The hyperparameters of each generator. There is no student, so `weights.adversarial` is unused.
        augment: Applied to the generated images, in the generators' loss and for the gate. It should resemble the
            teachers' training augmentation. By default, that of `classifier` for `ensemble.geometry`.
        seed: Determines every PRNG key.
        stages: The cache of results and checkpoints. By default, a temporary one.

    Returns:
        The calibrated ensemble, the generated images and the generators.
    """
    if not ensemble.needs_calibration:
        raise UserError(
            "Calibration requires uncalibrated softmax teachers whose labels differ, got "
            f"{len(ensemble.teachers)} {'multi-label' if ensemble.multi_label else 'softmax'} teacher(s) with "
            f"{[sum(index >= 0 for index in indices) for indices in ensemble.label_indices]} of the "
            f"{len(ensemble.labels)} labels."
        )
    ensemble.validate_differentiable()
    stages = stages or Stages()
    augment = choose_augment("auto", ensemble.geometry.channels) if augment is None else Augment.create(augment)
    generators, pools = zip(
        *(
            _train_teacher_generator(ensemble, index, generation, augment, seed, stages)
            for index in range(len(ensemble.teachers))
        )
    )
    images = np.concatenate(pools)
    calibrated_ensemble = attach_gate(ensemble, images, augment, stages, "calibration")
    return Calibration(calibrated_ensemble, images, ConcatenatedGenerator(generators))
