"""Field groups common to several configs. docs/configs.md describes each field."""

from typing import Any

from kd_jax.configs._tracking import TrackedConfig
from ml_collections import ConfigDict, config_dict

SOURCE_OPTIONS = {
    "layout": "auto",
    "image_column": "",
    "image_directory": "",
    "label_column": "",
    "label_type": "auto",
    "label_separator": "",
    "split_column": "",
    "split_map": (),
}
MIXING_FIELDS = {"mixup": 0.0, "cutmix": 0.0}
SGD_FIELDS = {"optimizer": "sgd", "learning_rate": 0.1, "weight_decay": 5e-4, "schedule": "step", "warmup": 0.0}


def create_base_config(recipe: str, config_name: str, **fields: Any) -> TrackedConfig:
    """Returns an unlocked config with the fields that every recipe has.

    Args:
        recipe: A registered recipe name, or a reference such as "my_recipe.py:RECIPE".
        config_name: The config's name. For a dotted module name, only the last component is used.
        **fields: The recipe's other fields and their defaults. A dictionary becomes a group.
    """
    common_fields = {"seed": 0, "precision": "auto", "remat": False, "report": True, "tensorboard": False, "wandb": ""}
    return TrackedConfig(
        {"recipe": recipe, "name": config_name.rpartition(".")[2], **common_fields, **fields}
    ).clear_assignments()


def create_data_fields(**changes: Any) -> dict[str, Any]:
    """Returns the default `data` group of a classification recipe, with `changes` replacing or adding fields."""
    return {
        "source": "",
        **SOURCE_OPTIONS,
        "classes": (),
        "ways": 0,
        "per_class": 0,
        "validation": config_dict.placeholder(float),
        "test": 0.2,
        "seed": config_dict.placeholder(int),
        "size": 0,
        "resize": "",
        "crop": 1.0,
        "augment": "auto",
        **MIXING_FIELDS,
        "balance": "auto",
    } | changes


def create_train_fields(**changes: Any) -> dict[str, Any]:
    """Returns the default `train` group, with `changes` replacing or adding fields."""
    return {
        "steps": 1000,
        "epochs": 0,
        "batch_size": 64,
        "accumulation_steps": 1,
        "steps_per_call": 0,
        "optimizer": "muon",
        "nesterov": True,
        "learning_rate": 0.02,
        "weight_decay": 0.1,
        "schedule": "cosine",
        "milestones": (),
        "warmup": 0.05,
        "clip": 0.0,
        "ema_decay": 0.0,
    } | changes


def create_automatic_train_fields(**changes: Any) -> dict[str, Any]:
    """Returns a `train` group whose length, optimizer and frozen layers depend on whether the model is pretrained."""
    field_types = {"steps": int, "batch_size": int, "optimizer": str, "learning_rate": float, "weight_decay": float}
    field_types |= {"frozen_blocks": int, "freeze_batch_norm": bool}
    placeholders = {field_name: config_dict.placeholder(field_type) for field_name, field_type in field_types.items()}
    return create_train_fields(**placeholders | changes)


def derive_config(config: ConfigDict, config_name: str, **changes: Any) -> TrackedConfig:
    """Renames `config` and makes the nested `changes` its defaults. An unknown field raises `KeyError`."""
    config.lock().update({"name": config_name.rpartition(".")[2], **changes})
    return TrackedConfig(config.unlock()).clear_assignments()
