"""The built-in configs, and the field groups from which to build a config for a custom recipe.

A config module holds values only. `kd-jax list` prints the first line of its docstring.
"""

from kd_jax.configs._fields import create_base_config, create_data_fields, create_train_fields

__all__ = ["create_base_config", "create_data_fields", "create_train_fields"]
