"""Several teachers combined into one classifier over a subset of their labels."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from flax import struct
from jax import Array

from kd_jax import losses, zoo
from kd_jax.data import Geometry, choose_classes
from kd_jax.errors import UserError
from kd_jax.models import CalibratedEnsemble, Outputs
from kd_jax.models.branched import LabelIndices, merge_logits
from kd_jax.models.calibrated import concatenate_embeddings, merge_scaled_logits
from kd_jax.zoo.external.network import find_runtimes


class Gate(NamedTuple):
    """The affine transformation that makes the logits of softmax teachers comparable.

    Attributes:
        logit_scales: [num_teachers] factors of the teachers' centred logits.
        kernel: [E, num_labels] weights that map the teachers' concatenated embeddings to each label's offset.
        bias: [num_labels] constant offsets.
    """

    logit_scales: Any
    kernel: Any
    bias: Any


@struct.dataclass
class Ensemble:
    """A pytree of frozen teachers. Preprocessing and activation dtype are per teacher.

    Attributes:
        teachers: Classifiers with named classes, either all multi-label or all softmax.
        labels: The names of the ensemble's outputs. Each is a class of at least one teacher.
        gate: The `Gate` that `calibrate_ensemble` fits, or None if the teachers are not calibrated.
    """

    teachers: tuple[zoo.Model, ...]
    labels: tuple[str, ...] = struct.field(pytree_node=False)
    gate: Gate | None = None

    @classmethod
    def from_teachers(cls, teachers: Sequence[zoo.Model], labels: Sequence[str] = ()) -> Ensemble:
        """Validates the teachers and creates their ensemble.

        Args:
            teachers: Classifiers with named classes, either all multi-label or all softmax.
            labels: A selection of their classes, in the syntax of `data.choose_classes`. By default, all of them.

        Returns:
            The ensemble of the teachers that have at least one selected label.
        """
        class_counts = [len(teacher.classes) for teacher in teachers]
        if not class_counts or not all(class_counts):
            raise UserError(
                f"teachers must be one or more classifiers with named classes, got class counts {class_counts}."
            )
        if len(set(multi_label := [teacher.multi_label for teacher in teachers])) > 1:
            raise UserError(f"Multi-label and softmax teachers cannot be merged, got teachers with {multi_label=}.")
        all_labels = list(dict.fromkeys(class_name for teacher in teachers for class_name in teacher.classes))
        selected_labels = choose_classes(all_labels, labels)
        if len(selected_labels) < 2 and not teachers[0].multi_label:
            raise UserError(f"labels must select at least 2 classes of softmax teachers, got {list(selected_labels)}.")
        return cls(
            tuple(teacher for teacher in teachers if set(teacher.classes) & set(selected_labels)), selected_labels
        )

    @property
    def multi_label(self) -> bool:
        """Whether the logits are for independent sigmoids, as opposed to a softmax."""
        return self.teachers[0].multi_label

    @property
    def label_indices(self) -> LabelIndices:
        """For each teacher, its class index of each of `labels`, or -1 if it lacks that label."""
        return tuple(
            tuple(teacher.classes.index(label) if label in teacher.classes else -1 for label in self.labels)
            for teacher in self.teachers
        )

    @property
    def needs_calibration(self) -> bool:
        """Whether there is no gate, and some softmax teacher lacks one of `labels`."""
        return self.gate is None and not self.multi_label and min(map(min, self.label_indices)) < 0

    @property
    def preprocessing(self) -> zoo.Preprocessing:
        """The preprocessing of the teacher with the most input channels, and among those the most pixels."""

        def get_input_size(preprocessing: zoo.Preprocessing) -> tuple[int, int]:
            height, width, channels = preprocessing.geometry.shape
            return channels, height * width

        return max((teacher.preprocessing for teacher in self.teachers), key=get_input_size)

    @property
    def geometry(self) -> Geometry:
        """The size and channel count at which images are generated."""
        return self.preprocessing.geometry

    @property
    def pixel_statistics(self) -> tuple[Array, Array]:
        """The per-channel mean and standard deviation of the training pixels, as `preprocessing` records them."""
        return jnp.array(self.preprocessing.mean), jnp.array(self.preprocessing.std)

    def validate_differentiable(self) -> None:
        """Raises a `UserError` that names the first external teacher, since a generator needs input gradients."""
        for teacher in self.teachers:
            if runtimes := find_runtimes(teacher.module):
                raise UserError(
                    f"Generating images requires the teachers' gradients, but {runtimes[0].name} is an external model. "
                    "Distil it on real images, with method=images, transfer.source and calibrate=false."
                )

    def convert_to_model(self) -> zoo.Model:
        """Returns a calibrated ensemble as one classifier with the same outputs, which `zoo.save` accepts."""
        if self.gate is None:
            raise UserError("convert_to_model requires the ensemble that calibrate_ensemble returns, got gate=None.")
        head = {"kernel": self.gate.kernel, "bias": self.gate.bias}
        variables: dict[str, Any] = {"params": {"head": head, "logit_scales": self.gate.logit_scales}}
        transforms = []
        for index, teacher in enumerate(self.teachers):
            preprocessing = teacher.preprocessing
            mean, std = (tuple(map(float, moments)) for moments in (preprocessing.mean, preprocessing.std))
            transforms.append((preprocessing.geometry.shape, preprocessing.input_shape, mean, std))
            for collection, layers in teacher.variables.items():
                if layers:
                    variables.setdefault(collection, {})[f"teachers_{index}"] = layers
        module = CalibratedEnsemble(
            len(self.labels),
            # Flax shares the variables of a module instance that occurs twice.
            teachers=tuple(teacher.module.clone() for teacher in self.teachers),
            transforms=tuple(transforms),
            label_indices=self.label_indices,
        )
        return zoo.Model(module, variables, zoo.Preprocessing(self.geometry, (0.0,), (1.0,)), self.labels)

    def isolate_teacher(self, teacher_index: int) -> Ensemble:
        """Returns the ensemble of one teacher, whose labels are its class indices.

        Labels are part of the `jit` cache key, so teachers of one shape then share their compiled programs.
        """
        teacher = self.teachers[teacher_index]
        labels = tuple(map(str, range(len(teacher.classes))))
        return Ensemble((dataclasses.replace(teacher, classes=labels),), labels)

    def fold_batch_norm(self) -> Ensemble:
        """Returns an inference-only ensemble with the same outputs. It has no statistics loss, and cannot be saved."""
        return dataclasses.replace(self, teachers=tuple(map(zoo.fold_batch_norm, self.teachers)))

    def convert_to_float32(self) -> Ensemble:
        """Returns the ensemble with float32 activations."""
        teachers = tuple(zoo.set_precision(teacher, "float32") for teacher in self.teachers)
        return dataclasses.replace(self, teachers=teachers)

    def apply_teachers(self, images: Array) -> list[Outputs]:
        """Returns each teacher's outputs for [B, H, W, C] images, which are uint8 or floats in [0, 1]."""
        return [teacher(images) for teacher in self.teachers]

    def merge_outputs(self, teacher_outputs: Sequence[Outputs]) -> Array:
        """Merges the result of `apply_teachers` into [B, num_labels] logits; see `merge_logits` and `Gate`."""
        if self.gate is None:
            return merge_logits([outputs.logits for outputs in teacher_outputs], self.label_indices, self.multi_label)
        offsets = jnp.matmul(concatenate_embeddings(teacher_outputs), self.gate.kernel, precision="highest")
        return (
            merge_scaled_logits(teacher_outputs, self.gate.logit_scales, self.label_indices) + offsets + self.gate.bias
        )

    def __call__(self, images: Array) -> Array:
        """Returns [B, num_labels] logits for [B, H, W, C] images, which are uint8 or floats in [0, 1]."""
        return self.merge_outputs(self.apply_teachers(images))

    def apply_with_statistics_loss(self, images: Array) -> tuple[list[Outputs], Array]:
        """Returns `apply_teachers(images)` and the mean `statistics_loss` of the unfolded BatchNorm layers, or 0."""
        layer_losses = []

        def intercept_batch_norm(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
            layer = context.module
            # A folded BatchNorm is still called, but has no statistics.
            if (
                isinstance(layer, nn.BatchNorm)
                and context.method_name == "__call__"
                and "batch_stats" in layer.variables
            ):
                statistics = layer.variables["batch_stats"]
                layer_losses.append(
                    losses.statistics_loss(args[0], mean=statistics["mean"], variance=statistics["var"])
                )
            return method(*args, **kwargs)

        with nn.intercept_methods(intercept_batch_norm):
            teacher_outputs = self.apply_teachers(images)
        return teacher_outputs, jnp.stack(layer_losses).mean() if layer_losses else jnp.zeros(())

    def count_flops(self) -> int:
        """Returns the sum of the teachers' FLOPs for one image."""
        return sum(map(zoo.count_flops, self.teachers))
