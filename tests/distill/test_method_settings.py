"""Settings in a method string, for built-in and user-defined losses."""

import pytest

from kd_jax import distill, recipes
from kd_jax.errors import UserError

CUSTOM_LOSSES_SOURCE = """
import flax.linen as nn

def scale_labels(labels, scale, offset=1.0, weight=1.0):
    return weight * (scale * labels + offset)

class ScaledLabels(nn.Module):
    scale: float
    offset: float = 1.0

    def __call__(self, labels):
        return self.scale * labels + self.offset

INSTANCE = ScaledLabels(1.0)
"""


@pytest.fixture(scope="module")
def loss_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("losses") / "copy (1)" / "custom.py"
    path.parent.mkdir()
    path.write_text(CUSTOM_LOSSES_SOURCE)
    return path


def test_parse_method_applies_settings_to_terms_and_method():
    method = distill.parse_method("2*kd(temperature=2, weight=1e+1, label_weight=0.5) + at(blocks=[-2, -1])")
    kd_term, attention_term = method.terms
    assert kd_term.build_arguments({"student_logits": 0, "teacher_logits": 0})[0]["temperature"] == 2.0
    assert (kd_term.weight, method.label_weight, attention_term.blocks) == (20.0, 0.5, (-2, -1))


def test_prefixed_setting_overrides_shared_setting_for_one_term():
    terms = distill.parse_method("rkd(rkd_angle_weight=3, weight=2)").terms
    assert {term.name: term.weight for term in terms} == {"rkd_distance": 2.0, "rkd_angle": 3.0}


def test_refilled_settings_override_refilled_group():
    method = distill.parse_method("refilled(score=distance, first_stage=0.5)", distill.Refilled(weight=3.0))
    assert method == distill.parse_method("refilled", distill.Refilled(weight=3.0, score="distance", first_stage=0.5))


@pytest.mark.parametrize(
    ("method_text", "expected"),
    [
        ("scale_labels(scale=3)", 31),
        ("scale_labels(scale=3, offset=-2, weight=2)", 56),
        ("ScaledLabels(scale=3, offset=-2)", 28),
        ("INSTANCE(scale=3)", 31),
    ],
)
def test_parse_method_passes_settings_to_custom_loss(loss_path, method_text, expected):
    (term,) = distill.parse_method(f"{loss_path}:{method_text}").terms
    assert term.weight * term.loss(**term.build_arguments({"labels": 10})[0]) == expected


def test_custom_module_rejects_missing_required_setting(loss_path):
    with pytest.raises(UserError, match="ScaledLabels': The setting scale has no default"):
        distill.parse_method(f"{loss_path}:ScaledLabels")


def test_config_override_preserves_method_settings():
    config = recipes.load_config("distill", {"method": "dkd(non_target_weight=2,temperature=3)"})
    assert dict(distill.parse_method(config.method).terms[0].settings) == {"non_target_weight": 2, "temperature": 3}


@pytest.mark.parametrize(
    ("method_text", "error_pattern"),
    [
        ("kd(temprature=2)", "'kd': Unknown setting 'temprature'. Did you mean 'temperature'"),
        ("kd(blocks=1)", "Unknown setting 'blocks'"),
        ("kd(teacher_logits=1)", "Unknown setting 'teacher_logits'"),
        ("kd(temperature=hot)", "temperature takes a finite number, got 'hot'"),
        ("kd(temperature=1e999)", "temperature takes a finite number, got inf"),
        ("kd(temperature=0)", "temperature must be positive, got 0"),
        ("kd(weight=-1)", "weight must be non-negative, got -1"),
        ("kd(warmup_fraction=20)", r"warmup_fraction must be in \[0, 1\], got 20"),
        ("at(blocks=())", "blocks takes at least one value"),
        ("at(blocks=0.5)", "blocks takes an integer, got 0.5"),
        ("refilled(score=cosine)", "Unknown score 'cosine'"),
        ("alone(label_weight=0)", "has no loss term, so label_weight must be positive"),
        ("kd(2)", r"must have the form \(NAME=VALUE"),
        ("kd(temperature=2", r"must have the form \(NAME=VALUE"),
        ("kd(weight=1, weight=2)", "distinct names"),
        ("kd(weight=abs(1))", r"must have the form \(NAME=VALUE"),
    ],
)
def test_parse_method_rejects_invalid_settings(method_text, error_pattern):
    with pytest.raises(UserError, match=error_pattern):
        distill.parse_method(method_text)
