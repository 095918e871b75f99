"""Distillation methods by name, and their weighted sums."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from jax import Array

from kd_jax import losses
from kd_jax.distill import regressors
from kd_jax.distill.crd import CrdLoss
from kd_jax.distill.method_settings import convert_settings, get_parameter_defaults, validate_builtin_settings
from kd_jax.distill.method_syntax import parse_summands
from kd_jax.distill.refilled import Refilled
from kd_jax.distill.reviewkd import ReviewLoss
from kd_jax.distill.terms import INPUTS, LossTerm
from kd_jax.errors import UserError, validate_choice
from kd_jax.plugins import load_object

_LOGIT_INPUTS = ("student_logits", "teacher_logits")
_EMBEDDING_INPUTS = ("student_embedding", "teacher_embedding")
_FEATURE_MAP_INPUTS = ("student_map", "teacher_map")
_STRONG_LOGIT_INPUTS = ("student_strong_logits", "teacher_strong_logits")
# The loss weight's warmup lasts 20 of the standard benchmark's 240 epochs.
_WARMUP_FRACTION = 20 / 240


@dataclasses.dataclass(frozen=True)
class Method:
    """A distillation objective. Methods can be added and scaled; `Method()` is cross-entropy only.

    Attributes:
        terms: The terms that are added to cross-entropy.
        label_weight: The weight of cross-entropy. A sum of methods has the smallest of their weights.
        first_stage_terms: The terms of an optional first stage, which has no cross-entropy.
        first_stage: The fraction of the steps in the first stage. A sum of methods has the largest.
        mixup: The Beta parameter of mixup, unless the augmentation has one. A sum of methods has the largest.
        reuses_teacher_head: Whether the student gets a projector and the teacher's frozen head, as in SimKD.
    """

    terms: tuple[LossTerm, ...] = ()
    label_weight: float = 1.0
    first_stage_terms: tuple[LossTerm, ...] = ()
    first_stage: float = 0.0
    mixup: float = 0.0
    reuses_teacher_head: bool = False

    def __add__(self, other: Method) -> Method:
        """Concatenates the terms of both methods. `Method()` is the identity element."""
        if Method() in (self, other):
            return other if self == Method() else self
        return Method(
            self.terms + other.terms,
            min(self.label_weight, other.label_weight),
            self.first_stage_terms + other.first_stage_terms,
            max(self.first_stage, other.first_stage),
            max(self.mixup, other.mixup),
            self.reuses_teacher_head or other.reuses_teacher_head,
        )

    def __rmul__(self, factor: float) -> Method:
        """Scales the weights of `terms`. A factor of 0 also resets all other fields."""
        if factor == 0:
            return Method()
        terms = tuple(dataclasses.replace(term, weight=factor * term.weight) for term in self.terms)
        return dataclasses.replace(self, terms=terms)

    @property
    def all_terms(self) -> tuple[LossTerm, ...]:
        """The terms of both stages."""
        return self.first_stage_terms + self.terms

    @property
    def requires_strong_view(self) -> bool:
        """Whether each batch requires a second view, with RandAugment."""
        return bool(self.find_terms_requiring(*_STRONG_LOGIT_INPUTS))

    @property
    def requires_online_teacher(self) -> bool:
        """Whether the teacher's stored outputs are insufficient for this method."""
        feature_map_terms = self.find_terms_requiring("teacher_map", "teacher_maps", "teacher_pre_activations")
        return bool(feature_map_terms or self.mixup or self.requires_strong_view)

    def get_settings(self) -> dict[str, Any]:
        """Returns the values that `replace_settings` can replace: `label_weight`, `mixup`, and the terms' settings.

        If there are several terms, "TERM_SETTING" addresses one of them, and "SETTING" all that have it.
        """
        settings = {"label_weight": float(self.label_weight), "mixup": float(self.mixup)}
        for term in self.all_terms:
            settings = term.get_settings() | settings
        for term in self.all_terms if len(self.all_terms) > 1 else ():
            settings |= {
                f"{term.name}_{setting_name}": setting_value
                for setting_name, setting_value in term.get_settings().items()
            }
        return settings

    def replace_settings(self, **settings: Any) -> Method:
        """Returns a copy with new values for keys of `get_settings`, such as `temperature=2`."""
        settings = convert_settings(settings, self.get_settings())

        def configure_term(term: LossTerm) -> LossTerm:
            name_key_pairs = [
                (setting_name, key)
                for setting_name in term.get_settings()
                for key in (setting_name, f"{term.name}_{setting_name}")
            ]
            return term.replace_settings(
                {setting_name: settings[key] for setting_name, key in name_key_pairs if key in settings}
            )

        return dataclasses.replace(
            self,
            terms=tuple(map(configure_term, self.terms)),
            first_stage_terms=tuple(map(configure_term, self.first_stage_terms)),
            label_weight=settings.get("label_weight", self.label_weight),
            mixup=settings.get("mixup", self.mixup),
        )

    def find_terms_requiring(self, *input_names: str) -> list[str]:
        """Returns the names of the terms that require any of `input_names`."""
        return [term.name for term in self.all_terms if set(input_names) & set(term.required_inputs)]


def _sum_multi_level_kl(
    student_logits: Array,
    teacher_logits: Array,
    student_strong_logits: Array,
    teacher_strong_logits: Array,
    **settings: Any,
) -> Array:
    weak_view_loss = losses.multi_level_kl(student_logits, teacher_logits, **settings)
    return weak_view_loss + losses.multi_level_kl(student_strong_logits, teacher_strong_logits, **settings)


def _create_mlkd_term(term_name: str, weight: float, standardize: bool) -> LossTerm:
    settings = {**(losses.multi_level_kl.__kwdefaults__ or {}), "standardize": standardize}
    return LossTerm(
        term_name,
        _sum_multi_level_kl,
        weight,
        tuple(settings.items()),
        required_inputs=_LOGIT_INPUTS + _STRONG_LOGIT_INPUTS,
    )


def get_builtin_methods(refilled: Refilled = Refilled()) -> dict[str, Method]:
    """Returns the built-in methods by name. The baselines have their published weights.

    Args:
        refilled: The settings of the method "refilled".
    """
    terms = (
        LossTerm(
            "embedding",
            regressors.EmbeddingProjectionLoss(),
            10.0,
            required_inputs=("student_embedding", "teacher_whitened"),
        ),
        LossTerm("kd", losses.soft_target_kl, 0.9, required_inputs=_LOGIT_INPUTS),
        LossTerm("fitnet", regressors.FitNetLoss(), 100.0, blocks=(-2,), required_inputs=_FEATURE_MAP_INPUTS),
        LossTerm("at", losses.attention_transfer, 1000.0, required_inputs=_FEATURE_MAP_INPUTS),
        LossTerm("nst", losses.neuron_selectivity, 50.0, required_inputs=_FEATURE_MAP_INPUTS),
        LossTerm("vid", regressors.VidLoss(), 1.0, required_inputs=_FEATURE_MAP_INPUTS),
        LossTerm(
            "dkd",
            losses.decoupled_kl,
            1.0,
            warmup_fraction=_WARMUP_FRACTION,
            required_inputs=(*_LOGIT_INPUTS, "labels"),
        ),
        LossTerm("dist", losses.dist_correlation, 2.0, required_inputs=_LOGIT_INPUTS),
        LossTerm("standardized_kd", losses.standardized_kl, 9.0, required_inputs=_LOGIT_INPUTS),
        LossTerm("sp", losses.similarity_preserving, 3000.0, blocks=(-1,), required_inputs=_FEATURE_MAP_INPUTS),
        LossTerm("pkt", losses.probabilistic_transfer, 30000.0, required_inputs=_EMBEDDING_INPUTS),
        LossTerm("crd", CrdLoss(), 0.8, required_inputs=(*_EMBEDDING_INPUTS, "example_indices", "example_labels")),
        LossTerm(
            "reviewkd",
            ReviewLoss(),
            1.0,
            warmup_fraction=_WARMUP_FRACTION,
            required_inputs=(*_EMBEDDING_INPUTS, "student_maps", "teacher_pre_activations"),
        ),
        _create_mlkd_term("mlkd", 0.9, standardize=False),
        _create_mlkd_term("standardized_mlkd", 9.0, standardize=True),
    )
    label_weights = dict.fromkeys(("kd", "standardized_kd", "mlkd", "standardized_mlkd"), 0.1)
    return {
        "refilled": Method(
            terms=(refilled.create_ncm_term(),) if refilled.weight else (),
            first_stage_terms=(refilled.create_triplet_term(),) if refilled.first_stage else (),
            first_stage=refilled.first_stage,
        ),
        **{term.name: Method((term,), label_weights.get(term.name, 1.0)) for term in terms},
        "rkd": Method(
            (
                LossTerm("rkd_distance", losses.rkd_distance, 25.0, required_inputs=_EMBEDDING_INPUTS),
                LossTerm("rkd_angle", losses.rkd_angle, 50.0, required_inputs=_EMBEDDING_INPUTS),
            )
        ),
        "simkd": Method(
            (LossTerm("simkd", losses.hint_error, blocks=(-1,), required_inputs=_FEATURE_MAP_INPUTS),),
            label_weight=0.0,
            reuses_teacher_head=True,
        ),
        "function_matching": Method(
            (LossTerm("function_matching", losses.soft_target_kl, required_inputs=_LOGIT_INPUTS),),
            label_weight=0.0,
            mixup=1.0,
        ),
        "alone": Method(),
    }


def _create_builtin_method(method_name: str, settings: Mapping[str, Any], refilled: Refilled) -> Method:
    validate_builtin_settings(settings)
    if method_name != "refilled":
        return get_builtin_methods()[method_name].replace_settings(**settings)
    overrides = convert_settings(settings, dataclasses.asdict(refilled) | Method().get_settings())
    method_settings = {
        setting_name: overrides.pop(setting_name)
        for setting_name in Method().get_settings()
        if setting_name in overrides
    }
    return get_builtin_methods(dataclasses.replace(refilled, **overrides))[method_name].replace_settings(
        **method_settings
    )


def _load_custom_method(reference: str, settings: Mapping[str, Any]) -> Method:
    definition, settings = load_object(reference), dict(settings)
    if inspect.isclass(definition):
        defaults = get_parameter_defaults(definition)
        constructor_arguments = convert_settings(
            {parameter_name: settings.pop(parameter_name) for parameter_name in defaults if parameter_name in settings},
            defaults,
        )
        if missing_names := [
            parameter_name
            for parameter_name in defaults
            if (defaults | constructor_arguments)[parameter_name] is inspect.Parameter.empty
        ]:
            raise UserError(f"The setting {missing_names[0]} has no default, so a value is required.")
        definition = definition(**constructor_arguments)
    if isinstance(definition, Method):
        return definition.replace_settings(**settings)
    if not isinstance(definition, LossTerm):
        if not callable(definition):
            raise UserError(
                f"The referenced object must be a function, a Flax module, a LossTerm or a Method, "
                f"got {type(definition).__name__}."
            )
        # Without its setting, a parameter that has no default would be treated as an unknown input.
        required_settings = tuple(
            (parameter_name, settings[parameter_name])
            for parameter_name, default in get_parameter_defaults(definition).items()
            if default is inspect.Parameter.empty and parameter_name in settings and parameter_name not in INPUTS
        )
        definition = LossTerm(reference.rpartition(":")[2], definition, settings=required_settings)
    return Method((definition,)).replace_settings(**settings)


def parse_method(method_spec: str, refilled: Refilled = Refilled()) -> Method:
    """Parses a weighted sum of methods, such as "kd(temperature=2)+0.5*vid+my_losses:my_loss".

    Args:
        method_spec: Names joined by "+", each with an optional leading factor and optional settings. A name is a
            key of `get_builtin_methods`, or a `module:name` reference to a function, a Flax module, a `LossTerm` or
            a `Method`. The settings are those of `Method.get_settings`, or for "refilled" the fields of `Refilled`.
        refilled: The default settings of the method "refilled".

    Returns:
        The sum, without the methods whose factor is 0.
    """
    method_sum = Method()
    for factor, method_name, settings in parse_summands(method_spec):
        is_custom = ":" in method_name
        if not is_custom:
            validate_choice("distillation method", method_name, get_builtin_methods())
        try:
            method = (
                _load_custom_method(method_name, settings)
                if is_custom
                else _create_builtin_method(method_name, settings, refilled)
            )
        except UserError as error:
            raise UserError(f"Invalid method {method_name!r}: {error}") from error
        method_sum += factor * method
    if not (method_sum.all_terms or method_sum.label_weight):
        raise UserError(f"The method {method_spec!r} has no loss term, so label_weight must be positive, got 0.")
    return method_sum
