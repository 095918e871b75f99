"""Conversion of Flax modules to and from the JSON in `model.json`."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import Any

import flax.linen as nn

from kd_jax.errors import UserError, get_option

# Flax's internal fields, and settings that belong to a run rather than to the model.
_UNSTORED_FIELDS = {"parent", "name", "dtype", "remat", "frozen_block_count", "freeze_batch_norm"}


class ModuleRegistry:
    """Maps the IDs that saved models store to built-in module classes.

    A class may be renamed freely. Its stored ID and its field names are part of the file format.

    Args:
        classes: The class of each stored ID: a module, or a frozen dataclass that configures one.
        extension: Another built-in registry, as "module:NAME", which is imported only for a class or ID that is not
            in `classes`. A higher layer's modules can thus be stored without a static import.
    """

    def __init__(self, classes: Mapping[str, type], extension: str = "") -> None:
        self.classes = dict(classes)
        self._extension = extension

    def _load_extended_classes(self) -> dict[str, type]:
        return self.classes | (pkgutil.resolve_name(self._extension).classes if self._extension else {})

    def serialize(self, module: Any) -> Any:
        """Returns `{"class": stored_id, **fields}`, or `{"custom": class_name}` for an unregistered class.

        Fields are serialized recursively, except the settings of a run, such as `dtype`, which are omitted.
        """
        if isinstance(module, tuple):
            return [self.serialize(element) for element in module]
        if not dataclasses.is_dataclass(module):
            return module
        classes = self.classes if type(module) in self.classes.values() else self._load_extended_classes()
        stored_ids = {module_class: stored_id for stored_id, module_class in classes.items()}
        if type(module) not in stored_ids:
            return {"custom": type(module).__qualname__}
        field_names = sorted({field.name for field in dataclasses.fields(module)} - _UNSTORED_FIELDS)
        fields = {field_name: self.serialize(getattr(module, field_name)) for field_name in field_names}
        return {"class": stored_ids[type(module)], **fields}

    def deserialize(self, description: Any, custom: nn.Module | None = None) -> Any:
        """Returns the module that `serialize` described. It imports none of the user's code.

        Args:
            description: The result of `serialize`, as read from JSON.
            custom: The module to use where `description` names a user's class.
        """
        if isinstance(description, list):
            return tuple(self.deserialize(element, custom) for element in description)
        if not isinstance(description, dict):
            return description
        if "custom" in description:
            if custom is None:
                raise UserError(
                    f"This model has a custom architecture, {description['custom']}. Supply it again, as "
                    f"module=... in Python or --module my_file:{description['custom']} on the command line."
                )
            return custom
        fields = {
            field_name: self.deserialize(field_description, custom)
            for field_name, field_description in description.items()
            if field_name != "class"
        }
        classes = self.classes if description["class"] in self.classes else self._load_extended_classes()
        return get_option("architecture", description["class"], classes)(**fields)
