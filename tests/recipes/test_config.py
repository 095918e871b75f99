import contextlib
import copy
import dataclasses
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kd_jax.configs import few_shot, quickstart
from ml_collections import ConfigDict

from kd_jax import amalgamate, distill, recipes
from kd_jax.errors import UserError
from kd_jax.files import flatten_config

DISTILL_FIELDS = flatten_config(recipes.load_config("distill").to_dict())
DEFAULT_LEARNING_RATE, MAML_LEARNING_RATE = 0.01, 0.02
COPY_FUNCTIONS = {
    "identity": lambda config: config,
    "deepcopy": copy.deepcopy,
    "pickle": lambda config: pickle.loads(pickle.dumps(config)),
    "resolved": lambda config: config.copy_and_resolve_references(),
}


@pytest.mark.parametrize("config_name", recipes.list_builtin_configs())
def test_load_config_is_idempotent_for_every_preset(config_name):
    for method in [None, *recipes.list_builtin_configs()[config_name].get_config().get("presets", {})]:
        config = recipes.load_config(config_name, {"method": method} if method else {})
        assert config.name == config_name
        assert recipes.load_config(config) == config


def test_preset_replaces_default():
    assert recipes.load_config("few_shot").train.learning_rate == DEFAULT_LEARNING_RATE
    assert recipes.load_config("few_shot", {"method": "maml"}).train.learning_rate == MAML_LEARNING_RATE


def test_preset_replaces_value_of_derived_builtin_config():
    assert recipes.load_config("cifar100_cross_task", {"method": "refilled_paper"}).train.optimizer == "sgd"
    assert recipes.load_config("sinusoid", {"method": "meta_lstm"}).train.steps == 1000


def test_override_equal_to_default_takes_precedence_over_preset():
    config = recipes.load_config("few_shot", {"train.learning_rate": DEFAULT_LEARNING_RATE, "method": "maml"})
    assert (config.model, config.train.learning_rate) == ("none", DEFAULT_LEARNING_RATE)


def test_file_assignment_equal_to_default_takes_precedence_over_preset(tmp_path):
    (tmp_path / "custom.py").write_text(
        "from kd_jax.configs import few_shot\n"
        "def get_config():\n"
        "    config = few_shot.get_config()\n"
        "    config.method = 'maml'\n"
        f"    config.train.learning_rate = {DEFAULT_LEARNING_RATE}\n"
        "    return config\n"
    )
    config = recipes.load_config(tmp_path / "custom.py")
    assert (config.model, config.train.learning_rate) == ("none", DEFAULT_LEARNING_RATE)


@pytest.mark.parametrize("copy_function", COPY_FUNCTIONS)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_assignment_equal_to_default_takes_precedence_over_preset(is_loaded, copy_function):
    source = recipes.load_config("few_shot") if is_loaded else few_shot.get_config()
    source.train.learning_rate = DEFAULT_LEARNING_RATE
    config = recipes.load_config(COPY_FUNCTIONS[copy_function](source), {"method": "maml"})
    assert (config.model, config.train.learning_rate) == ("none", DEFAULT_LEARNING_RATE)


@pytest.mark.parametrize("group_type", [dict, ConfigDict])
def test_assigned_group_takes_precedence_over_preset(group_type):
    source = few_shot.get_config()
    source.inner = group_type({"steps": 1})
    assert recipes.load_config(source, {"method": "maml"}).inner.to_dict() == {
        "steps": 1,
        "test_steps": 0,
        "learning_rate": 0.004,
    }


def test_override_equal_to_preset_is_preserved_when_method_changes():
    loaded_config = recipes.load_config("few_shot", {"method": "maml", "train.learning_rate": MAML_LEARNING_RATE})
    assert recipes.load_config(loaded_config, {"method": "relation"}).train.learning_rate == MAML_LEARNING_RATE


@pytest.mark.parametrize(
    ("config_name", "first_method", "second_method"),
    [
        ("few_shot", "protonet", "maml"),
        ("few_shot", "maml", "protonet"),
        ("few_shot", "maml", "relation"),
        ("distill", "refilled_paper", "kd"),
    ],
)
def test_loaded_config_switches_preset(config_name, first_method, second_method):
    loaded_config = recipes.load_config(config_name, {"method": first_method, "seed": 3})
    assert recipes.load_config(loaded_config, {"method": second_method}) == recipes.load_config(
        config_name, {"method": second_method, "seed": 3}
    )


def test_config_read_from_json_loads_to_same_values():
    config = recipes.load_config("distill", {"method": "refilled_paper", "train.milestones": "0.3,0.6"})
    stored_config = ConfigDict(json.loads(json.dumps(config.to_dict())))
    assert recipes.load_config(stored_config).to_dict() == config.to_dict()


@pytest.mark.parametrize("override_text", ["a b,c", "('a b', 'c')", '["a b","c"]', "(a b, c,)"])
def test_list_override_accepts_commas_and_literals(override_text):
    assert recipes.load_config("data_free", {"labels": override_text}).labels == ("a b", "c")


@given(
    st.sampled_from(sorted(DISTILL_FIELDS)),
    st.text(max_size=8) | st.sampled_from(["nan", "1e400", "(1,", "[[]]", "-1", "1.5", "None"]),
)
def test_arbitrary_override_loads_or_raises_user_error(field, override_text):
    with contextlib.suppress(UserError):
        assert (
            flatten_config(recipes.load_config("distill", {field: override_text}).to_dict()).keys()
            == DISTILL_FIELDS.keys()
        )


@pytest.mark.parametrize(
    ("default", "override_text", "expected"),
    [(0.5, "-2", -2.0), ((1, 2), "3,4", (3, 4)), ([1, 0.5], "0.25", [0.25]), (None, "7", 7), (False, "yes", True)],
)
def test_added_field_takes_override_of_its_type(default, override_text, expected):
    source = quickstart.get_config()
    source.extra = {"value": default}
    assert recipes.load_config(recipes.load_config(source), {"extra.value": override_text}).extra.value == expected


def test_added_field_that_builtin_recipe_ignores_logs_warning(caplog):
    source = quickstart.get_config()
    source.train.lr = 0.1
    recipes.load_config(source)
    assert "config.train.lr is not read" in caplog.text


def test_added_field_that_resembles_builtin_field_is_rejected():
    source = quickstart.get_config()
    source.train.stpes = 5
    with pytest.raises(UserError, match=r"Did you mean 'train\.steps'"):
        recipes.load_config(source)


def test_added_field_must_be_json_serializable():
    source = quickstart.get_config()
    source.callback = print
    with pytest.raises(UserError, match=r"config\.callback must be JSON-serializable"):
        recipes.load_config(source)


def test_milestones_select_step_schedule_of_their_group():
    config = recipes.load_config("quickstart", {"teacher.train.milestones": "0.5,200"})
    assert config.teacher.train.milestones == (0.5, 200)
    assert (config.teacher.train.schedule, config.train.schedule) == ("step", "cosine")


def test_milestones_conflict_with_assigned_schedule():
    with pytest.raises(UserError, match=r"train\.milestones requires config\.train\.schedule='step', got 'cosine'"):
        recipes.load_config("classifier", {"train.milestones": 0.5, "train.schedule": "cosine"})


@pytest.mark.parametrize(
    ("overrides", "expected_steps", "expected_milestones"),
    [
        ({"train.steps": 80, "train.epochs": 10}, 80, (0.25, 6 / 80)),
        ({"train.steps": 0, "train.epochs": 10}, 200, (0.25, 0.6)),
        ({"train.steps": 0, "train.epochs": 10, "train.accumulation_steps": 4}, 50, (0.25, 0.6)),
    ],
)
def test_create_plan_converts_epochs_to_steps(overrides, expected_steps, expected_milestones):
    config = recipes.load_config("classifier", overrides | {"train.batch_size": 50, "train.milestones": "0.25,6"})
    plan = recipes.read_settings(recipes.TrainSettings, config.train).create_plan(image_count=1000)
    assert (plan.steps, plan.milestones) == (expected_steps, expected_milestones)


def test_create_plan_rejects_epochs_without_dataset():
    config = recipes.load_config("data_free", {"train.steps": 0, "train.epochs": 3})
    with pytest.raises(UserError, match="epochs=3"):
        recipes.read_settings(recipes.TrainSettings, config.train).create_plan()


def test_refilled_defaults_match_python_api():
    assert recipes.load_config("distill").refilled.to_dict() == dataclasses.asdict(distill.Refilled())


def test_generator_defaults_match_python_api():
    generator_fields, default_config = recipes.load_config("data_free").generator, amalgamate.GeneratorConfig()
    assert generator_fields.weights.to_dict() == dataclasses.asdict(default_config.weights)
    assert generator_fields.train.learning_rate == default_config.plan.learning_rate


@pytest.mark.parametrize(("optimizer", "expected_decay"), [("sgd", 5e-4), ("adamw", 0.1)])
def test_default_weight_decay_depends_on_optimizer(optimizer, expected_decay):
    config = recipes.load_config("classifier", {"train.optimizer": optimizer})
    assert recipes.read_settings(recipes.TrainSettings, config.train).create_plan().weight_decay == expected_decay
