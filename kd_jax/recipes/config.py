"""Finding a config, and resolving its defaults, preset and overrides."""

import dataclasses
import difflib
import importlib
import json
import logging
import pkgutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict, config_dict

from kd_jax import configs
from kd_jax.configs._tracking import TrackedConfig, iterate_assigned_paths
from kd_jax.errors import UserError, make_unknown_name_error, validate_choice
from kd_jax.files import flatten_config
from kd_jax.plugins import call_file
from kd_jax.recipes import registry
from kd_jax.recipes.overrides import convert_value

logger = logging.getLogger(__name__)

_CLOSE_MATCH_CUTOFF = 0.8
_SIGNED_FIELDS = ("data.background_index",)


@dataclasses.dataclass(frozen=True)
class _LoadState:
    """The values that loading removes from a config, and needs in order to load it again.

    Attributes:
        presets: Method name -> nested values.
        defaults: Path -> the value before the preset was applied. "method" is the name that selected the preset.
    """

    presets: Mapping[str, Any]
    defaults: Mapping[str, Any]


def list_builtin_configs() -> dict[str, Any]:
    """Returns config name -> the module that defines its `get_config()`."""
    config_names = [module.name for module in pkgutil.iter_modules(configs.__path__) if not module.name.startswith("_")]
    return {config_name: importlib.import_module(f"kd_jax.configs.{config_name}") for config_name in config_names}


def load_config(source: str | Path | ConfigDict, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Resolves a config. `source` is not modified.

    The precedence, from lowest to highest, is: defaults, the preset that `method` selects, fields that the user
    assigned (whatever their values), and `overrides`.

    Args:
        source: A built-in config's name, a Python file that defines `get_config()`, or a `ConfigDict`, which may be
            an earlier result of this function.
        overrides: Dotted path -> value, such as {"train.steps": 500}. Strings are converted to the field's type.

    Returns:
        A locked config without a `presets` field.
    """
    config = _read_config(source)
    template = _create_template(config)
    previous_state = config.load_state if isinstance(config, TrackedConfig) else None
    load_state = previous_state or _LoadState(
        (config if "presets" in config else template).to_dict().get("presets", {}), {}
    )
    builtin_fields, source_fields = _flatten_fields(template), _flatten_fields(config)
    defaults = builtin_fields | source_fields | dict(load_state.defaults)
    custom_paths = defaults.keys() - builtin_fields.keys()
    field_types = {path: _get_field_type(config if path in custom_paths else template, path) for path in defaults}

    def convert_values(field_values: Mapping[str, Any]) -> dict[str, Any]:
        for path in field_values:
            validate_choice("config field", path, defaults)
        return {
            path: _convert_field(path, field_value, field_types[path], defaults[path], builtin_fields)
            for path, field_value in field_values.items()
        }

    assigned_fields = {path: source_fields[path] for path in iterate_assigned_paths(config) if path in source_fields}
    # A custom field's value defines its type, so only overrides of it are converted.
    assigned_fields |= convert_values(
        {path: field_value for path, field_value in assigned_fields.items() if path not in custom_paths}
    )
    assigned_fields |= convert_values(overrides or {})
    if "method" in defaults:  # A preset may be an alias of another method, so its value of this field takes precedence.
        defaults["method"] = assigned_fields.pop("method", defaults["method"])
    preset = convert_values(flatten_config(load_state.presets.get(defaults.get("method", ""), {})))
    preset |= _select_step_schedules(defaults | preset | assigned_fields, assigned_fields)
    fields = defaults | preset | assigned_fields

    if fields["name"] != defaults["name"]:
        raise UserError(f"config.name cannot be changed, got {fields['name']!r}. Start from that config instead.")
    _validate_recipe(fields, template.recipe)
    _validate_values(fields, custom_paths)
    if not previous_state and fields["recipe"] in registry.BUILTIN_RECIPES:
        _check_unused_fields(custom_paths, builtin_fields, fields["recipe"])
    load_state = dataclasses.replace(load_state, defaults={path: defaults[path] for path in preset})
    return _create_loaded_config(fields, field_types, assigned_fields, load_state)


def _read_config(source: str | Path | ConfigDict) -> ConfigDict:
    if isinstance(source, ConfigDict):
        return source
    builtin_configs = list_builtin_configs()
    if source in builtin_configs:
        return builtin_configs[str(source)].get_config()
    if not Path(source).is_file():
        raise make_unknown_name_error("config or file", str(source), builtin_configs)
    config = call_file(Path(source), "get_config")
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() in {source} must return a ConfigDict, got {type(config).__name__}.")
    return config


def _create_template(config: ConfigDict) -> ConfigDict:
    """Returns the built-in config that `config` starts from, which supplies field types and missing fields."""
    builtin_configs, recipe = list_builtin_configs(), config.get("recipe")
    for config_name in (config.get("name"), recipe):
        if config_name in builtin_configs:
            return builtin_configs[config_name].get_config()
    if not isinstance(recipe, str):
        raise UserError(
            f"config.recipe must name a recipe, got {recipe!r}. Set it, or start from a built-in config such as "
            "kd_jax.configs.distill."
        )
    return configs.create_base_config(recipe, recipe.rpartition(":")[2])


def _flatten_fields(config: ConfigDict) -> dict[str, Any]:
    return flatten_config(
        {field_name: field_value for field_name, field_value in config.to_dict().items() if field_name != "presets"}
    )


def _get_group(config: ConfigDict, path: str) -> tuple[ConfigDict, str]:
    """Returns the group that contains the field at a dotted path, and the field's name."""
    group_path, _, field_name = path.rpartition(".")
    return config[group_path] if group_path else config, field_name


def _get_field_type(config: ConfigDict, path: str) -> type:
    group, field_name = _get_group(config, path)
    field_type = group.get_type(field_name)
    return object if field_type is type(None) else field_type


def _convert_field(
    path: str, field_value: Any, field_type: type, default: Any, builtin_fields: Mapping[str, Any]
) -> Any:
    is_custom = path not in builtin_fields
    if field_value is None and builtin_fields.get(path, default) is None:
        return None
    item_type: type = str
    if path.endswith(".milestones"):
        item_type = float
    elif is_custom and isinstance(default, tuple | list) and default:
        item_type = float if any(isinstance(item, float) for item in default) else type(default[0])
    return convert_value(
        path, field_value, field_type, item_type=item_type, is_signed=is_custom or path in _SIGNED_FIELDS
    )


def _select_step_schedules(fields: Mapping[str, Any], assigned_fields: Mapping[str, Any]) -> dict[str, str]:
    """Returns {"GROUP.schedule": "step"} for each train group that has milestones."""
    schedules = {}
    for path, milestones in fields.items():
        schedule_path = path.removesuffix("milestones") + "schedule"
        if path.endswith(".milestones") and milestones and schedule_path in fields:
            if (schedule := assigned_fields.get(schedule_path, "step")) != "step":
                raise UserError(f"config.{path} requires config.{schedule_path}='step', got {schedule!r}.")
            schedules[schedule_path] = "step"
    return schedules


def _validate_recipe(fields: Mapping[str, Any], template_recipe: str) -> None:
    recipe_name = fields["recipe"]
    if recipe_name in registry.BUILTIN_RECIPES and recipe_name != template_recipe:
        raise UserError(
            f"config.recipe cannot be changed from {template_recipe!r} to another built-in recipe, "
            f"got {recipe_name!r}. Start from that recipe's config instead."
        )
    recipe = registry.get_recipe(recipe_name)
    recipe.list_input_models(fields)
    recipe.list_data_sources(fields)


def _validate_values(fields: Mapping[str, Any], custom_paths: Collection[str]) -> None:
    if "smoothing" in fields and "smoothing" not in custom_paths and fields["smoothing"] >= 1:
        raise UserError(f"config.smoothing must be in [0, 1), got {fields['smoothing']}.")
    for path in custom_paths:  # Check JSON serializability now, because config.json is written after training.
        try:
            json.dumps(fields[path])
        except TypeError as error:
            raise UserError(f"config.{path} must be JSON-serializable, got {fields[path]!r}.") from error


def _check_unused_fields(custom_paths: Collection[str], builtin_fields: Mapping[str, Any], recipe_name: str) -> None:
    """Rejects each of `custom_paths` that resembles a built-in field of its group, and warns about the others."""
    for path in sorted(custom_paths):
        group_path, _, field_name = path.rpartition(".")
        sibling_names = [
            builtin_path.rpartition(".")[2]
            for builtin_path in builtin_fields
            if builtin_path.rpartition(".")[0] == group_path
        ]
        if difflib.get_close_matches(field_name, sibling_names, cutoff=_CLOSE_MATCH_CUTOFF):
            raise make_unknown_name_error("config field", path, builtin_fields)
        logger.warning("config.%s is not read by the built-in recipe %s.", path, recipe_name)


def _create_loaded_config(
    fields: Mapping[str, Any], field_types: Mapping[str, type], assigned_paths: Collection[str], load_state: _LoadState
) -> ConfigDict:
    field_values = {
        path: config_dict.placeholder(field_types[path]) if field_value is None else field_value
        for path, field_value in fields.items()
    }
    config = TrackedConfig(unflatten_dict(field_values, sep=".")).clear_assignments()
    for path in assigned_paths:
        group, field_name = _get_group(config, path)
        group.assigned_names.add(field_name)
    vars(config)["load_state"] = load_state
    return config.lock()
