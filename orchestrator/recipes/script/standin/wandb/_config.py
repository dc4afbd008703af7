"""Defines a run's config, in which the swept values are locked."""

from __future__ import annotations

import copy
import dataclasses
import enum
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn


class Error(Exception):
    """The script has asked for something that the real client refuses, or that only W&B's servers can do."""


class BeforeInit:
    """Stands for `wandb.config`, `wandb.log` and the like while there is no run. Any use of it raises Error."""

    def __init__(self, name: str) -> None:
        vars(self)["_name"] = name  # setting an attribute would raise

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise Error(f"You must call wandb.init() before wandb.{self._name}")

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __call__ = _refuse
    __getitem__ = _refuse
    __setitem__ = _refuse
    __setattr__ = _refuse


def as_mapping(source: Any) -> dict[str, Any]:
    """Return the values of anything that wandb takes as a config: a mapping, a namespace, a dataclass or a path."""
    if isinstance(source, (str, os.PathLike)):
        return _read_config_file(source)
    if source is None or isinstance(source, BeforeInit):
        return {}
    if hasattr(source, "flag_values_dict"):  # absl's flags
        return dict(source.flag_values_dict())
    if hasattr(source, "keys"):
        return dict(source)
    return {name: value for name, value in vars(source).items() if not name.startswith("__")}


def _read_config_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the values in a YAML file, in which each may be wrapped as `{value: ...}`."""
    import yaml

    with open(path, encoding="utf-8") as file:
        entries = yaml.safe_load(file) or {}
    return {
        name: entry["value"] if isinstance(entry, dict) and "value" in entry else entry
        for name, entry in entries.items()
        if name != "wandb_version"
    }


def _to_json_value(value: Any) -> Any:
    """Return a value as the real client keeps it in a config, which holds only what JSON can."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, enum.Enum):
        return value.name
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {name: _to_json_value(item) for name, item in value.items()}
    if isinstance(value, (Sequence, set)) and not isinstance(value, str):
        return [_to_json_value(item) for item in value]
    if callable(value) and hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    if value is None or isinstance(value, (str, int, float)):
        return value
    return str(value)


def _with_swept_values(script_value: Any, swept_value: Any) -> Any:
    """Return the script's value with the swept one laid over it. Two mappings are merged, at any depth."""
    if not isinstance(script_value, dict) or not isinstance(swept_value, dict):
        return copy.deepcopy(swept_value)
    overrides = {name: _with_swept_values(script_value.get(name), item) for name, item in swept_value.items()}
    return {**script_value, **overrides}


def _as_the_script_names_them(
    script_values: Mapping[str, Any], swept: Mapping[str, Any], dotted: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the swept values, with dotted names for each mapping that the script's own config has no place for.

    That is so if the script has those dotted names itself, as from argparse, or a single value of the mapping's name.
    """
    listed = {}
    for name, value in swept.items():
        members = {key: item for key, item in dotted.items() if key.startswith(f"{name}.") and key not in swept}
        own_value = script_values.get(name)
        has_dotted_names = any(key.startswith(f"{name}.") for key in script_values)
        has_single_value = own_value is not None and not isinstance(own_value, dict)
        wants_dotted_names = bool(members) and (has_dotted_names or has_single_value)
        if wants_dotted_names:
            listed.update(members)
        if not wants_dotted_names or isinstance(own_value, dict):
            listed[name] = value
    return listed


class AttributeDict(dict):
    """A dict whose items are attributes too. A subclass keeps its own state in `vars(self)`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"wandb's {type(self).__name__.lower()} has no {name}") from None

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return type(self), (dict(self),)

    def as_dict(self) -> dict[str, Any]:
        return dict(self)

    # Scripts use these private names of the real client too.
    _as_dict = as_dict
    _items = property(as_dict)


class Config(AttributeDict):
    """A run's config. The script's changes to a swept value are ignored.

    A nested param is a mapping. It also answers to its dotted name, which is not listed unless the script uses that.
    """

    def __init__(
        self,
        values: Mapping[str, Any] | None = None,
        swept: Mapping[str, Any] | None = None,
        dotted: Mapping[str, Any] | None = None,
    ) -> None:
        """`values` are the script's. `swept` are the trial's params, and `dotted` the same under dotted names."""
        script_values = {name.strip("-"): _to_json_value(value) for name, value in (values or {}).items()}
        listed = _as_the_script_names_them(script_values, swept or {}, dotted or {})
        super().__init__(_with_swept_values(script_values, listed))
        vars(self)["_dotted"] = dict(dotted or {})
        vars(self)["_locked"] = {*listed, *(dotted or ())}

    def __missing__(self, name: str) -> Any:
        return vars(self)["_dotted"][name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in vars(self)["_dotted"]

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, vars(self)["_dotted"].get(name, default))

    def __setitem__(self, name: str, value: object) -> None:
        self.update({name: value})

    def update(self, source: object = None, allow_val_change: bool | None = None, **more: object) -> None:  # type: ignore[override]
        """Set the values that are not swept. Raise Error for a change to an existing one, unless that is allowed."""
        given = {**as_mapping(source), **more}
        values = {name.strip("-"): _to_json_value(value) for name, value in given.items() if name not in self._locked}
        for name, value in values.items():
            if not allow_val_change and self.get(name, value) != value:
                raise Error(f"Attempted to change value of key {name!r}. Pass allow_val_change=True to config.update.")
        super().update(values)

    def setdefaults(self, source: object) -> None:
        """Set the values that the config does not have yet."""
        self.update({name: value for name, value in as_mapping(source).items() if name not in self})
