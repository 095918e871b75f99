"""The training hyperparameters: length, batch size, optimizer and learning rate schedule."""

import dataclasses
from collections.abc import Callable
from typing import Any

import optax

from kd_jax.errors import UserError, validate_choice

OPTIMIZERS = ("sgd", "adamw", "muon")
SCHEDULES = ("cosine", "constant", "step")
MAX_STEPS_PER_CALL = 10_000


@dataclasses.dataclass(frozen=True)
class Plan:
    """The hyperparameters of one training stage.

    Attributes:
        steps: The number of optimizer updates.
        batch_size: Examples per batch, over all devices.
        optimizer: "sgd" (momentum 0.9), "adamw", or "muon" (AdamW for output layers and vectors). Also a function
            from a learning rate schedule to an Optax optimizer, such as `optax.lion`, or a complete
            `optax.GradientTransformation`, which ignores `learning_rate`. Both ignore `weight_decay`.
        learning_rate: The peak learning rate.
        weight_decay: SGD adds it to every gradient, as an L2 penalty. AdamW and Muon decay only kernels.
        schedule: "cosine", "constant", "step" (see `milestones`), or an Optax schedule, which replaces
            `learning_rate` and `warmup`.
        warmup: The fraction of `steps` over which the learning rate increases linearly.
        clip: The maximum global gradient norm. 0 disables clipping.
        milestones: The points of tenfold learning rate decay: fractions of `steps` if below 1, otherwise step numbers,
            which are stored as fractions. Setting them selects the "step" schedule, whose default is 50% and 70%
            of the steps after the warmup.
        nesterov: Whether SGD uses Nesterov momentum.
        ema_decay: If positive, the trained model is the exponential moving average of the weights with this decay.
        accumulation_steps: Batches whose gradients are averaged into one update.
        steps_per_call: Batches per compiled call. 0 selects the device's default. It affects only rounding errors.
    """

    steps: int = 1000
    batch_size: int = 64
    optimizer: str | optax.GradientTransformation | Callable[[optax.Schedule], optax.GradientTransformation] = "muon"
    learning_rate: float = 0.01
    weight_decay: float = 0.1
    schedule: str | optax.Schedule = "cosine"
    warmup: float = 0.05
    clip: float = 0.0
    milestones: tuple[float, ...] = ()
    nesterov: bool = True
    ema_decay: float = 0.0
    accumulation_steps: int = 1
    # Excluded from comparison, so that it is not part of the cache key of a compiled program or a stage.
    steps_per_call: int = dataclasses.field(default=0, compare=False)

    def __post_init__(self) -> None:
        for field_name in ("steps", "accumulation_steps"):
            if (field_value := getattr(self, field_name)) < 1:
                raise UserError(f"{field_name} must be at least 1, got {field_value}.")
        for field_name in ("learning_rate", "weight_decay", "clip"):
            if not (field_value := getattr(self, field_name)) >= 0:
                raise UserError(f"{field_name} must be non-negative, got {field_value}.")
        for field_name in ("warmup", "ema_decay"):
            if not 0 <= (field_value := getattr(self, field_name)) < 1:
                raise UserError(f"{field_name} must be in [0, 1), got {field_value}.")
        validate_steps_per_call(self.steps_per_call)
        if isinstance(self.optimizer, str):
            validate_choice("optimizer", self.optimizer, OPTIMIZERS)
        elif not (callable(self.optimizer) or isinstance(self.optimizer, optax.GradientTransformation)):
            raise UserError(
                "optimizer must be a name, an optax.GradientTransformation or a function that returns one, "
                f"got {type(self.optimizer).__name__}. For optax.MultiSteps, set accumulation_steps instead."
            )
        if isinstance(self.schedule, str):
            validate_choice("schedule", self.schedule, SCHEDULES)
        elif self.milestones:
            raise UserError(f"milestones={self.milestones} cannot be combined with a schedule function.")
        if not all(0 < milestone <= self.steps for milestone in self.milestones):
            raise UserError(f"milestones must be in (0, steps={self.steps}], got {self.milestones}.")
        if 1 in self.milestones and min(self.milestones) < 1:
            raise UserError(f"milestones that are fractions must be below 1, got {self.milestones}.")
        # A milestone at the last step has no effect, and as the fraction 1.0 it would later be read as step 1.
        milestone_fractions = tuple(
            milestone if milestone < 1 else milestone / self.steps
            for milestone in self.milestones
            if milestone < self.steps
        )
        if self.milestones and not milestone_fractions:
            object.__setattr__(self, "schedule", "constant")
        object.__setattr__(self, "milestones", milestone_fractions)

    def replace(self, **changes: Any) -> Plan:
        """Returns a copy with the fields in `changes` replaced. Milestones keep their fractions of `steps`."""
        return dataclasses.replace(self, **changes)


def validate_steps_per_call(steps_per_call: int) -> None:
    """Raises `UserError` unless `steps_per_call` is in [0, MAX_STEPS_PER_CALL]."""
    if not 0 <= steps_per_call <= MAX_STEPS_PER_CALL:
        raise UserError(f"steps_per_call must be in [0, {MAX_STEPS_PER_CALL}], got {steps_per_call}.")
