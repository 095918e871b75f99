"""The student's training step, for every distillation method."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from kd_jax.distill.batches import DistillationBatch
from kd_jax.distill.embedding_statistics import EmbeddingStatistics
from kd_jax.distill.terms import LossTerm
from kd_jax.models import Outputs
from kd_jax.training import Metrics, Plan, TrainState, Variables
from kd_jax.training.supervised import compute_label_loss
from kd_jax.zoo import Model

_RESERVED_LOG_KEYS = ("stage", "step", "loss", "cross_entropy")


class OutputShapes(NamedTuple):
    """The shapes of a model's `Outputs` for one example, without the batch axis."""

    logits: tuple[int, ...]
    embedding: tuple[int, ...]
    features: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def from_model(cls, model: Model) -> OutputShapes:
        """Infers the shapes without running `model`."""
        return cls(*jax.tree.map(lambda array: array.shape[1:], model.infer_output_shapes()))

    def create_zeros(self) -> Outputs:
        """Returns all-zero outputs for a batch of one."""
        logits, embedding, *features = (jnp.zeros((1, *shape)) for shape in (*self[:2], *self.features))
        return Outputs(logits, embedding, tuple(features))


@struct.dataclass
class DistillationConstants:
    """The values that a `DistillationTask` reads and never changes.

    Attributes:
        student: The student with its initial variables.
        statistics: The statistics of the teacher's embeddings.
        teacher_class_indices: For each class of the student, the index of the teacher's logit. It is empty if no
            term requires `teacher_logits`.
        example_labels: The labels of the concatenated transfer sets.
        teacher_shapes: The shapes of `DistillationBatch.teacher`, from which the terms' modules are initialized.
    """

    student: Model
    statistics: EmbeddingStatistics
    teacher_class_indices: np.ndarray
    example_labels: np.ndarray
    teacher_shapes: OutputShapes = struct.field(pytree_node=False)


def _collect_inputs(
    constants: DistillationConstants,
    batch: DistillationBatch,
    student_outputs: Outputs,
    strong_student_outputs: Outputs,
) -> dict[str, Any]:
    """Returns every input in `INPUTS` except `prng_key`. XLA removes those that no term reads."""
    statistics, class_indices, teacher_outputs = constants.statistics, constants.teacher_class_indices, batch.teacher
    strong_teacher_outputs = (batch.strong_view or batch).teacher
    return {
        "student_logits": student_outputs.logits,
        "student_strong_logits": strong_student_outputs.logits,
        "student_embedding": student_outputs.embedding,
        "student_map": student_outputs.features,
        "student_maps": student_outputs.features,
        "teacher_logits": teacher_outputs.logits[:, class_indices] if len(class_indices) else None,
        "teacher_strong_logits": strong_teacher_outputs.logits[:, class_indices] if len(class_indices) else None,
        "teacher_embedding": teacher_outputs.embedding,
        "teacher_map": teacher_outputs.features,
        "teacher_maps": teacher_outputs.features,
        "teacher_pre_activations": batch.teacher_pre_activations,
        "teacher_whitened": statistics.whiten(teacher_outputs.embedding),
        "teacher_centres": statistics.centres,
        "whitened_centres": statistics.whiten(statistics.centres),
        "labels": batch.labels,
        "example_indices": batch.example_indices,
        "example_count": len(constants.example_labels),
        "example_labels": constants.example_labels,
    }


def _assign_log_keys(terms: Sequence[LossTerm]) -> list[str]:
    """Returns each term's name, with the suffix "_2", "_3" and so on if the log already has that key."""
    log_keys = list(_RESERVED_LOG_KEYS)
    for term in terms:
        candidate_keys = itertools.chain(
            [term.name], (f"{term.name}_{suffix_index}" for suffix_index in itertools.count(2))
        )
        log_keys.append(next(key for key in candidate_keys if key not in log_keys))
    return log_keys[len(_RESERVED_LOG_KEYS) :]


@dataclasses.dataclass(frozen=True)
class DistillationTask:
    """Trains the student on `DistillationBatch`es.

    The state's `params` and `batch_stats` each have the keys "student" and "terms". Under "terms" they hold the
    parameters and all other collections of the terms' modules, keyed by "TERM_INDEX.CALL_INDEX". The parameters of
    `frozen_layers` are in `batch_stats["frozen"]`, which no optimizer or weight decay updates.

    Attributes:
        terms: The terms that are added to cross-entropy.
        label_weight: The weight of cross-entropy.
        plan: The optimizer and the number of steps.
        smoothing: The label smoothing of cross-entropy.
        class_prior: The logit adjustment of cross-entropy; see `compute_label_loss`. The terms get unadjusted logits.
        frozen_layers: The top-level layers of the student that are not trained.
    """

    terms: tuple[LossTerm, ...]
    label_weight: float
    plan: Plan
    smoothing: float = 0.0
    class_prior: tuple[float, ...] = ()
    frozen_layers: tuple[str, ...] = ()

    def init(self, constants: DistillationConstants, key: Array) -> TrainState:
        """Initializes the terms' modules on one all-zero example, and creates the train state."""
        student_outputs = OutputShapes.from_model(constants.student).create_zeros()
        teacher_outputs, zero_index = constants.teacher_shapes.create_zeros(), jnp.zeros(1, int)
        images = jnp.asarray(constants.student.create_dummy_images())
        batch = DistillationBatch(images, zero_index, zero_index, zero_index, teacher_outputs, teacher_outputs.features)
        inputs = _collect_inputs(constants, batch, student_outputs, student_outputs) | {"prng_key": key}
        term_params, term_state = {}, {}
        for term_index, term in enumerate(self.terms):
            if isinstance(term.loss, nn.Module):
                for call_index, arguments in enumerate(term.build_arguments(inputs)):
                    variables = dict(term.loss.init(jax.random.fold_in(key, 8 * term_index + call_index), **arguments))
                    term_params[f"{term_index}.{call_index}"] = variables.pop("params", {})
                    term_state[f"{term_index}.{call_index}"] = variables
        student_params = dict(constants.student.variables["params"])
        frozen_params = {layer_name: student_params.pop(layer_name) for layer_name in self.frozen_layers}
        student_stats = constants.student.variables.get("batch_stats", {})
        return TrainState.create_from_variables(
            {
                "params": {"student": student_params, "terms": term_params},
                "batch_stats": {"student": student_stats, "terms": term_state, "frozen": frozen_params},
            },
            self.plan,
        )

    def _apply_term(
        self, term_index: int, variables: Variables, inputs: dict[str, Any], key: Array
    ) -> tuple[Array, dict[str, Any]]:
        """Returns the unweighted value of `terms[term_index]`, and the updated collections of its module."""
        term, call_losses, term_state = self.terms[term_index], [], {}
        for call_index, arguments in enumerate(term.build_arguments(inputs | {"prng_key": key})):
            if isinstance(term.loss, nn.Module):
                variable_key = f"{term_index}.{call_index}"
                collections = variables["batch_stats"]["terms"][variable_key]
                call_loss, term_state[variable_key] = term.loss.apply(
                    {"params": variables["params"]["terms"][variable_key], **collections},
                    **arguments,
                    mutable=list(collections),
                )
            else:
                call_loss = term.loss(**arguments)
            call_losses.append(call_loss)
        return jnp.sum(jnp.array(call_losses)), term_state

    def _sum_label_losses(self, view_outputs: Sequence[Outputs], targets: Array, multi_label: bool) -> Array:
        """Returns the cross-entropy of the labelled examples, summed over the views."""
        compute_view_loss = functools.partial(
            compute_label_loss, multi_label=multi_label, smoothing=self.smoothing, class_prior=self.class_prior
        )
        return jnp.stack([compute_view_loss(outputs.logits[: len(targets)], targets) for outputs in view_outputs]).sum()

    def step(
        self, state: TrainState, constants: DistillationConstants, batch: DistillationBatch, key: Array
    ) -> tuple[TrainState, Metrics]:
        """Applies one update to the student and to the parameters of the loss terms.

        Args:
            state: The training state.
            constants: The student and the teacher statistics that the loss terms read.
            batch: The result of `DistillationTransform`.
            key: The PRNG key of this step.

        Returns:
            The new state, and the total loss with each unweighted term.
        """
        _, dropout_key = jax.random.split(key)  # `DistillationTransform` uses the first key.

        def compute_loss(variables: Variables) -> tuple[Array, Metrics, Any]:
            student = constants.student.replace_variables(_get_student_variables(variables))
            student_outputs, student_stats = student.train(batch.images, dropout_key)
            view_outputs = [student_outputs]
            if batch.strong_view:
                student = student.replace_variables(student.variables | {"batch_stats": student_stats})
                strong_key = jax.random.fold_in(dropout_key, len(self.terms))
                strong_outputs, student_stats = student.train(batch.strong_view.images, strong_key)
                view_outputs.append(strong_outputs)
            inputs = _collect_inputs(constants, batch, student_outputs, view_outputs[-1])
            loss, metrics = jnp.zeros(()), {}
            term_state: dict[str, Any] = {}
            if self.label_weight:
                metrics["cross_entropy"] = self._sum_label_losses(view_outputs, batch.targets, student.multi_label)
                loss += self.label_weight * metrics["cross_entropy"]
            for term_index, (term, log_key) in enumerate(zip(self.terms, _assign_log_keys(self.terms))):
                term_key = jax.random.fold_in(dropout_key, term_index)
                metrics[log_key], state_updates = self._apply_term(term_index, variables, inputs, term_key)
                term_state |= state_updates
                loss += term.compute_weight(state.step / self.plan.steps) * metrics[log_key]
            return loss, metrics, variables["batch_stats"] | {"student": student_stats, "terms": term_state}

        return state.minimize_loss(compute_loss)

    def result(self, state: TrainState) -> Variables:
        """Returns the student's variables, without those of the terms."""
        return _get_student_variables(state.variables)


def _get_student_variables(variables: Variables) -> Variables:
    params, batch_stats = variables["params"], variables["batch_stats"]
    return {"params": params["student"] | batch_stats["frozen"], "batch_stats": batch_stats["student"]}
