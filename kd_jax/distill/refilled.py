"""ReFilled's settings, and the loss terms of its two stages."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax import Array

from kd_jax import losses
from kd_jax.distill.terms import LossTerm
from kd_jax.errors import UserError, validate_choice


@dataclasses.dataclass(frozen=True)
class Refilled:
    """The settings of ReFilled (Ye, Lu and Zhan, CVPR 2020).

    Attributes:
        first_stage: The fraction of the steps in stage 1, which minimizes `triplet_kl`.
        triplet_weight: The weight of `triplet_kl`.
        student_temperature: Divides the student's triplet logits in `triplet_kl`.
        teacher_temperature: Divides the teacher's triplet logits in `triplet_kl`.
        negatives: The negative mining of `triplet_kl`: "nearest" or "all".
        weight: λ, the weight of `local_ncm_kl` in stage 2. With 0, stage 2 minimizes cross-entropy only.
        decay: λ is multiplied by exp(-decay * progress), where progress goes from 0 to 1 over stage 2.
        temperature: The temperature of `local_ncm_kl`.
        score: The score of `local_ncm_kl`: "dot" or "distance".
        centres: Whether class means are computed over the "batch" or the whole "dataset".
        teacher_length: The teacher's embedding is whitened and scaled to this root-mean-square L2 norm, since
            the norm acts as a second temperature. With 0, the raw embedding is used.
    """

    first_stage: float = 0.1
    triplet_weight: float = 500.0
    student_temperature: float = 4.0
    teacher_temperature: float = 4.0
    negatives: str = "nearest"
    weight: float = 10.0
    decay: float = 0.0
    temperature: float = 2.0
    score: str = "dot"
    centres: str = "dataset"
    teacher_length: float = 20.0

    def __post_init__(self) -> None:
        validate_choice("negatives", self.negatives, ("nearest", "all"))
        validate_choice("score", self.score, ("dot", "distance"))
        validate_choice("centres", self.centres, ("batch", "dataset"))
        if not 0 <= self.first_stage < 1:
            raise UserError(f"refilled.first_stage must be in [0, 1), got {self.first_stage}.")

    def create_triplet_term(self) -> LossTerm:
        """Returns the term of stage 1."""
        setting_names = ("student_temperature", "teacher_temperature", "negatives")
        teacher_input = "teacher_whitened" if self.teacher_length else "teacher_embedding"
        return LossTerm(
            "triplet_kl",
            _compute_whitened_triplet_kl if self.teacher_length else losses.triplet_kl,
            self.triplet_weight,
            tuple((setting_name, getattr(self, setting_name)) for setting_name in setting_names),
            required_inputs=("student_embedding", teacher_input, "labels"),
        )

    def create_ncm_term(self) -> LossTerm:
        """Returns the nearest-class-mean term of stage 2."""
        settings = {"temperature": self.temperature, "score": self.score, "use_centres": self.centres == "dataset"}
        loss_fn: Callable[..., Array] = _compute_raw_ncm_kl
        teacher_inputs = ("teacher_embedding", "teacher_centres")
        if self.teacher_length:
            loss_fn, teacher_inputs = _compute_whitened_ncm_kl, ("teacher_whitened", "whitened_centres")
            settings["norm"] = self.teacher_length
        return LossTerm(
            "local_ncm_kl",
            loss_fn,
            self.weight,
            tuple(settings.items()),
            decay=self.decay,
            required_inputs=("student_logits", *teacher_inputs, "labels"),
        )


def _compute_whitened_triplet_kl(
    student_embedding: Array, teacher_whitened: Array, labels: Array, **settings: Any
) -> Array:
    return losses.triplet_kl(student_embedding, teacher_whitened, labels, **settings)


def _compute_raw_ncm_kl(
    student_logits: Array,
    teacher_embedding: Array,
    labels: Array,
    teacher_centres: Array,
    use_centres: bool,
    **settings: Any,
) -> Array:
    centres = teacher_centres if use_centres else None
    return losses.local_ncm_kl(student_logits, teacher_embedding, labels, centres=centres, **settings)


def _compute_whitened_ncm_kl(
    student_logits: Array, teacher_whitened: Array, labels: Array, whitened_centres: Array, norm: float, **settings: Any
) -> Array:
    return _compute_raw_ncm_kl(student_logits, norm * teacher_whitened, labels, norm * whitened_centres, **settings)
