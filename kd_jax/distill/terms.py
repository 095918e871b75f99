"""A weighted term of a distillation loss, and the inputs that it can declare."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from kd_jax.distill.method_settings import get_parameter_defaults
from kd_jax.errors import UserError

INPUTS = {
    "student_logits": "[B, num_classes]",
    "student_embedding": "[B, D]",
    "student_map": "[B, H, W, C]; the loss is called once per entry of `blocks`",
    "student_maps": "a tuple with the [B, H, W, C] feature map of every block, from the first to the last",
    "teacher_logits": "[B, num_classes]; the teacher must have all of the student's classes",
    "teacher_embedding": "[B, E]",
    "teacher_map": "as student_map; makes the teacher online",
    "teacher_maps": "as student_maps; makes the teacher online",
    "teacher_pre_activations": "teacher_maps before the last ReLU of each block; makes the teacher online",
    "student_strong_logits": "student_logits for a second view with RandAugment, on which cross-entropy is also taken",
    "teacher_strong_logits": "teacher_logits for that view. Either input makes the teacher online",
    "teacher_whitened": "teacher_embedding, centred, whitened within classes, and scaled to a mean squared norm of 1",
    "teacher_centres": "[num_classes, E], the class means of teacher_embedding over the labelled training set",
    "whitened_centres": "[num_classes, E], the class means of teacher_whitened",
    "labels": "[B] class indices; pseudo-labels for unlabelled images, and the dominant class for mixed images",
    "example_indices": "[B] indices in [0, example_count): labelled examples first, then unlabelled ones",
    "example_count": "the number of labelled and unlabelled training examples, as a Python int",
    "example_labels": "[example_count], the label or pseudo-label of every training example",
    "prng_key": "a PRNG key that is different for each step and each term",
}
"""The name of each input that a `LossTerm` can require -> its description."""

_PER_BLOCK_INPUTS = frozenset({"student_map", "teacher_map"})
_CONFIGURABLE_FIELDS = ("weight", "warmup_fraction", "decay")


@dataclasses.dataclass(frozen=True)
class LossTerm:
    """One weighted term of the student's loss.

    Attributes:
        name: Identifies the term in logs and error messages.
        loss: A function or Flax module that takes `required_inputs` as keyword arguments and returns a scalar.
            A module's parameters are trained with the student. Its other collections, such as BatchNorm
            statistics or a memory bank, are mutable in every step. Both are checkpointed, and neither is part
            of the saved student.
        weight: The factor of the term in the total loss.
        settings: Additional keyword arguments of `loss`, as (name, value) pairs.
        blocks: The indices of the feature maps over which a loss on `student_map` or `teacher_map` is summed.
            A module has separate variables for each.
        warmup_fraction: The fraction of the stage over which the weight increases linearly from zero.
        decay: The weight is multiplied by exp(-decay * progress), where progress goes from 0 to 1 over the stage.
        required_inputs: Names from `INPUTS`. If empty, they are inferred from the parameter names of `loss`.
    """

    name: str
    loss: Callable[..., Array]
    weight: float = 1.0
    settings: tuple[tuple[str, Any], ...] = ()
    blocks: tuple[int, ...] = (-3, -2, -1)
    warmup_fraction: float = 0.0
    decay: float = 0.0
    required_inputs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "required_inputs", tuple(self.required_inputs or self._infer_inputs()))
        for input_name in self.required_inputs:
            if input_name not in INPUTS:
                raise UserError(
                    f"The loss {self.name} requires the unknown input {input_name!r}. "
                    f"Valid inputs: {', '.join(INPUTS)}."
                )

    def _get_loss_parameters(self) -> dict[str, Any]:
        return get_parameter_defaults(self.loss.__call__ if isinstance(self.loss, nn.Module) else self.loss)

    def _get_module_fields(self) -> dict[str, Any]:
        if not isinstance(self.loss, nn.Module):
            return {}
        field_names = (field.name for field in dataclasses.fields(self.loss) if field.name not in ("parent", "name"))
        return {field_name: getattr(self.loss, field_name) for field_name in field_names}

    def _get_loss_keywords(self) -> dict[str, Any]:
        parameters = self._get_loss_parameters()
        return {
            parameter_name: parameters[parameter_name] for parameter_name in parameters if parameter_name not in INPUTS
        } | dict(self.settings)

    def _infer_inputs(self) -> list[str]:
        """Returns the parameters of `loss` that are in `INPUTS`, or that have neither a default nor a setting."""
        return [
            parameter_name
            for parameter_name, default in self._get_loss_parameters().items()
            if parameter_name in INPUTS
            or (default is inspect.Parameter.empty and parameter_name not in dict(self.settings))
        ]

    def get_settings(self) -> dict[str, Any]:
        """Returns the values that `replace_settings` can replace.

        These are `weight`, `warmup_fraction`, `decay` and any `blocks`; the fields of a module; and the parameters of
        `loss` that are not inputs. If names collide, the last in that order takes precedence.
        """
        field_names = (
            *_CONFIGURABLE_FIELDS,
            *(["blocks"] if _PER_BLOCK_INPUTS.intersection(self.required_inputs) else []),
        )
        term_settings = {
            field_name: self.blocks if field_name == "blocks" else float(getattr(self, field_name))
            for field_name in field_names
        }
        return term_settings | self._get_module_fields() | self._get_loss_keywords()

    def replace_settings(self, settings: Mapping[str, Any]) -> LossTerm:
        """Returns a copy with new values for keys of `get_settings`."""
        overrides = dict(settings)
        loss_keywords = {
            keyword: overrides.pop(keyword) for keyword in self._get_loss_keywords() if keyword in overrides
        }
        if module_fields := {
            field_name: overrides.pop(field_name) for field_name in self._get_module_fields() if field_name in overrides
        }:
            overrides["loss"] = self.loss.clone(**module_fields)  # type: ignore[attr-defined]
        return dataclasses.replace(self, settings=tuple((dict(self.settings) | loss_keywords).items()), **overrides)

    def count_required_feature_maps(self, role: str) -> int:
        """Returns the number of feature maps that the model in `role`, "student" or "teacher", must return."""
        if f"{role}_map" in self.required_inputs:
            return max(-block_index if block_index < 0 else block_index + 1 for block_index in self.blocks)
        return int(bool({f"{role}_maps", f"{role}_pre_activations"}.intersection(self.required_inputs)))

    def build_arguments(self, inputs: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Builds the keyword arguments of each call of `loss`.

        Args:
            inputs: Values by their names in `INPUTS`. `student_map` and `teacher_map` hold all feature maps.

        Returns:
            One dictionary per entry of `blocks` if the term requires `student_map` or `teacher_map`, otherwise one.
        """
        block_indices = self.blocks if _PER_BLOCK_INPUTS.intersection(self.required_inputs) else (0,)
        return [
            {
                input_name: inputs[input_name][block_index] if input_name in _PER_BLOCK_INPUTS else inputs[input_name]
                for input_name in self.required_inputs
            }
            | dict(self.settings)
            for block_index in block_indices
        ]

    def compute_weight(self, progress: Array | float) -> Array:
        """Returns the weight after warmup and decay, where `progress` is the completed fraction of the stage."""
        warmup_factor = jnp.minimum(progress / self.warmup_fraction, 1) if self.warmup_fraction else 1
        return self.weight * warmup_factor * jnp.exp(-self.decay * progress)
