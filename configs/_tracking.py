"""A `ConfigDict` that records assignments, so that a value that the user set can take precedence over a preset."""

from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict


class TrackedConfig(ConfigDict):
    """A `ConfigDict` that records which fields were assigned. Copies and pickles keep the record.

    Attributes:
        assigned_names: The fields of this group that were assigned since the last `clear_assignments()`.
        load_state: The state from which `recipes.load_config` reloads this config. None before loading.
    """

    assigned_names: set[str]
    load_state: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # `ConfigDict.__setattr__` would create config fields.
        self.__dict__.update(assigned_names=set(), load_state=None)
        super().__init__(*args, **kwargs)

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, dict):
            value = ConfigDict(value)
        if isinstance(value, ConfigDict) and not isinstance(value, TrackedConfig):
            value = TrackedConfig(value)
        super().__setitem__(key, value)
        self.assigned_names.add(key)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._copy_record(state)

    def copy_and_resolve_references(self, visit_map: Any = None) -> TrackedConfig:
        config_copy = super().copy_and_resolve_references(visit_map)
        config_copy._copy_record(self.__dict__)
        return config_copy

    def _copy_record(self, state: dict[str, Any]) -> None:
        self.__dict__.update(assigned_names=set(state["assigned_names"]), load_state=state["load_state"])

    def clear_assignments(self) -> TrackedConfig:
        """Makes the current values of all groups the defaults, which a preset may replace. Returns `self`."""
        self.assigned_names.clear()
        for field_value in self.values():
            if isinstance(field_value, TrackedConfig):
                field_value.clear_assignments()
        return self


def iterate_assigned_paths(config: ConfigDict, is_assigned: bool = False) -> Iterator[str]:
    """Yields the dotted path of each assigned field.

    Args:
        config: A config or a group. A plain `ConfigDict` has no record, so all of its fields count as assigned.
        is_assigned: Whether `config` was assigned as a whole, which assigns all of its fields.
    """
    for field_name, field_value in config.items():
        is_field_assigned = is_assigned or not isinstance(config, TrackedConfig) or field_name in config.assigned_names
        if isinstance(field_value, ConfigDict):
            yield from (f"{field_name}.{path}" for path in iterate_assigned_paths(field_value, is_field_assigned))
        elif is_field_assigned:
            yield field_name
