"""Parsing and combining methods, and the declarations of their terms."""

import functools

import jax
import numpy as np
import pytest

from kd_jax import distill
from kd_jax.errors import UserError

METHOD_NAMES = [name for name in distill.get_builtin_methods() if name != "alone"]


def test_parse_method_scales_term_weights():
    terms = distill.parse_method("kd + 0.5*rkd").terms
    assert [(term.name, term.weight) for term in terms] == [("kd", 0.9), ("rkd_distance", 12.5), ("rkd_angle", 25)]


def test_method_sum_has_smallest_label_weight():
    assert distill.parse_method("rkd+kd").label_weight == 0.1


@pytest.mark.parametrize("method_name", METHOD_NAMES)
def test_zero_factor_equals_baseline_method(method_name):
    assert distill.parse_method(f"0*{method_name}") == distill.parse_method("alone")


@pytest.mark.parametrize(
    ("method_text", "expected"),
    [("0*kd+vid", "vid"), ("kd+0.0*refilled+at", "kd+at"), ("refilled+0*standardized_kd", "refilled")],
)
def test_zero_factor_removes_method_from_sum(method_text, expected):
    assert distill.parse_method(method_text) == distill.parse_method(expected)


def test_zero_factor_keeps_label_weight_above_one():
    assert (distill.Method(label_weight=2.0) + distill.parse_method("0*kd")).label_weight == 2.0


def test_parse_method_loads_loss_term(tmp_path):
    (tmp_path / "custom.py").write_text(
        "from kd_jax import distill\nTERM = distill.LossTerm('norm', abs, 3.0, required_inputs=('labels',))"
    )
    (term,) = distill.parse_method(f"2*{tmp_path}/custom.py:TERM").terms
    assert (term.name, term.weight, term.required_inputs) == ("norm", 6.0, ("labels",))


def test_loss_term_infers_inputs_from_parameter_names():
    def compute_loss(student_logits, labels, scale, margin=1.0, **settings): ...

    assert distill.LossTerm("custom", compute_loss, settings=(("scale", 2),)).required_inputs == (
        "student_logits",
        "labels",
    )


def test_loss_term_passes_declared_inputs_only():
    term = distill.LossTerm(
        "custom", lambda **inputs: 0, required_inputs=("student_map", "teacher_maps"), blocks=(0, 2)
    )
    assert term.build_arguments({"student_map": "abc", "teacher_maps": "xyz", "labels": 0}) == [
        {"student_map": "a", "teacher_maps": "xyz"},
        {"student_map": "c", "teacher_maps": "xyz"},
    ]


@pytest.mark.parametrize("required_inputs", [(), ("logits",)])
def test_loss_term_rejects_unknown_input(required_inputs):
    with pytest.raises(UserError, match="custom requires the unknown input 'logits'"):
        distill.LossTerm("custom", lambda logits: logits, required_inputs=required_inputs)


@pytest.mark.parametrize(("progress", "expected"), [(0.0, 0.0), (0.25, 2 * np.exp(-0.5)), (1.0, 4 * np.exp(-2))])
def test_loss_term_weight_follows_warmup_and_decay(progress, expected):
    term = distill.LossTerm("custom", lambda labels: 0, 4.0, warmup_fraction=0.5, decay=2.0)
    assert term.compute_weight(progress) == pytest.approx(expected)


@functools.cache
def compute_refilled_loss(settings, stage):
    rng = np.random.default_rng(0)
    shapes = {
        "student_logits": (12, 5),
        "student_embedding": (12, 3),
        "teacher_embedding": (12, 6),
        "teacher_whitened": (12, 6),
        "teacher_centres": (5, 6),
        "whitened_centres": (5, 6),
    }
    inputs = {input_name: rng.normal(size=shape) / 3 for input_name, shape in shapes.items()} | {
        "labels": np.arange(12) % 4
    }
    term = settings.create_triplet_term() if stage == 1 else settings.create_ncm_term()
    return jax.jit(lambda: term.compute_weight(0.5) * term.loss(**term.build_arguments(inputs)[0]))().item()


@pytest.mark.parametrize(
    ("stage", "overrides"),
    [
        (1, {"triplet_weight": 1.0}),
        (1, {"student_temperature": 1.0}),
        (1, {"teacher_temperature": 1.0}),
        (1, {"negatives": "all"}),
        (1, {"teacher_length": 0.0}),
        (2, {"weight": 1.0}),
        (2, {"decay": 5.0}),
        (2, {"temperature": 1.0}),
        (2, {"score": "distance"}),
        (2, {"centres": "dataset"}),
        (2, {"teacher_length": 0.0}),
        (2, {"teacher_length": 5.0}),
    ],
)
def test_refilled_option_changes_loss_of_its_stage(stage, overrides):
    base_settings = {"centres": "batch", "teacher_length": 12.0}
    base_loss = compute_refilled_loss(distill.Refilled(**base_settings), stage)
    assert compute_refilled_loss(distill.Refilled(**base_settings | overrides), stage) != pytest.approx(
        base_loss, rel=1e-3
    )
