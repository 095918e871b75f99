"""Few-shot methods by name, and by the ID that a saved model stores."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from kd_jax.errors import UserError, get_option, validate_choice
from kd_jax.meta.classifier import FewShotClassifier
from kd_jax.meta.head import Head
from kd_jax.meta.heads import amortized, gradient, metric, relation, ridge_segmenters, segmenters, sequence
from kd_jax.models import ModuleRegistry
from kd_jax.plugins import load_object

HEADS: dict[str, Callable[..., Head]] = {
    "maml": gradient.Maml,
    "fomaml": functools.partial(gradient.Maml, first_order=True),
    "meta_lstm": gradient.MetaLstm,
    "siamese": metric.Siamese,
    "matching": metric.Matching,
    "protonet": metric.ProtoNet,
    "ridge": metric.RidgeClassifier,
    "relation": relation.Relation,
    "parn": relation.Parn,
    "feat": metric.Feat,
    "lstm": sequence.Lstm,
    "mann": sequence.Mann,
    "snail": sequence.Snail,
    "cnp": amortized.Cnp,
    "versa": amortized.Versa,
    "platipus": gradient.Platipus,
}
SEGMENTERS: dict[str, Callable[..., Head]] = {
    "oslsm": segmenters.Oslsm,
    "sg_one": segmenters.SgOne,
    "amp": segmenters.Amp,
    "amcg": segmenters.Amcg,
    "panet": segmenters.Panet,
    "patch_ridge": ridge_segmenters.RidgeSegmenter,
    "refined_ridge": ridge_segmenters.RefinedRidgeSegmenter,
}
# The keys are part of the format of model.json.
STORED_HEADS = ModuleRegistry(
    {
        "Maml": gradient.Maml,
        "MetaLstm": gradient.MetaLstm,
        "Platipus": gradient.Platipus,
        "Siamese": metric.Siamese,
        "Matching": metric.Matching,
        "ProtoNet": metric.ProtoNet,
        "RidgeClassifier": metric.RidgeClassifier,
        "Feat": metric.Feat,
        "Relation": relation.Relation,
        "Parn": relation.Parn,
        "Lstm": sequence.Lstm,
        "Mann": sequence.Mann,
        "Snail": sequence.Snail,
        "Cnp": amortized.Cnp,
        "Versa": amortized.Versa,
        "Oslsm": segmenters.Oslsm,
        "SgOne": segmenters.SgOne,
        "Amp": segmenters.Amp,
        "Amcg": segmenters.Amcg,
        "Panet": segmenters.Panet,
        "RidgeSegmenter": ridge_segmenters.RidgeSegmenter,
        "RefinedRidgeSegmenter": ridge_segmenters.RefinedRidgeSegmenter,
        # A network that contains a head. `models.NETWORKS` finds it, and the heads, through this registry.
        "FewShotClassifier": FewShotClassifier,
    }
)


def _create_default_head(head_name: str, constructors: Mapping[str, Callable[..., Head]]) -> Head:
    head = (load_object(head_name) if ":" in head_name else get_option("few-shot method", head_name, constructors))()
    if not isinstance(head, Head):
        raise UserError(f"method {head_name!r} must be a subclass of kd_jax.meta.Head, got {type(head).__name__}.")
    return head


def get_head_settings(head_name: str, constructors: Mapping[str, Callable[..., Head]] = HEADS) -> tuple[str, ...]:
    """Returns the names of the settings that `build_head(name, constructors)` accepts, such as "steps"."""
    fields = dataclasses.fields(_create_default_head(head_name, constructors))
    return tuple(field.name for field in fields if field.name not in ("parent", "name"))


def build_head(head_name: str, constructors: Mapping[str, Callable[..., Head]] = HEADS, **settings: Any) -> Head:
    """Creates a few-shot head.

    Args:
        head_name: A key of `constructors`, or a user's class as "my_file:MyHead".
        constructors: `HEADS` for classification and regression, or `SEGMENTERS`.
        **settings: Values for the head's fields, which `get_head_settings` lists.

    Raises:
        UserError: If `head_name` or a setting is unknown, or if `regression` is set for a head that only classifies.
    """
    head, valid_settings = _create_default_head(head_name, constructors), get_head_settings(head_name, constructors)
    for setting_name in settings:
        validate_choice(f"{head_name} setting", setting_name, valid_settings)
    if settings.get("regression") and not head.can_regress:
        regression_methods = [method for method, create_head in constructors.items() if create_head().can_regress]
        raise UserError(f"method {head_name!r} does not support regression=True. Use {', '.join(regression_methods)}.")
    return head.clone(**settings)


def has_inner_loop(method: str) -> bool:
    """Returns whether the few-shot `method` adapts by gradient steps."""
    return "steps" in get_head_settings(method)
