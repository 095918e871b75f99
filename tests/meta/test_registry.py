import json

import pytest

from kd_jax import meta
from kd_jax.errors import UserError
from kd_jax.meta.registry import STORED_HEADS

ALL_HEADS = meta.HEADS | meta.SEGMENTERS


def test_build_head_reports_unknown_setting_name():
    with pytest.raises(UserError, match=r"maml setting 'stpes'.*'steps'"):
        meta.build_head("maml", stpes=7)


def test_build_head_applies_settings_over_the_method_defaults():
    head = meta.build_head("fomaml", steps=7)
    assert (head.steps, head.first_order) == (7, True)


def test_build_head_rejects_regression_for_a_classifier():
    with pytest.raises(UserError, match=r"'protonet' does not support regression.*maml"):
        meta.build_head("protonet", regression=True)


def test_build_head_rejects_a_class_that_is_not_a_head():
    with pytest.raises(UserError, match=r"'collections:Counter' must be a subclass of kd_jax\.meta\.Head"):
        meta.build_head("collections:Counter")


def test_get_head_settings_lists_inherited_fields_without_flax_fields():
    assert set(meta.get_head_settings("lstm")) == {"regression", "ways", "width"}


@pytest.mark.parametrize("head_name", ALL_HEADS)
def test_builtin_head_round_trips_through_json(head_name):
    head = meta.build_head(head_name, ALL_HEADS)
    assert STORED_HEADS.deserialize(json.loads(json.dumps(STORED_HEADS.serialize(head)))) == head


def test_subclass_named_like_a_builtin_head_is_stored_as_custom():
    subclass = type("ProtoNet", (meta.HEADS["protonet"],), {"__module__": __name__})
    assert STORED_HEADS.serialize(subclass()) == {"custom": "ProtoNet"}


def test_build_head_rejects_a_setting_of_another_head():
    with pytest.raises(UserError, match="protonet setting 'steps'"):
        meta.build_head("protonet", steps=7)
