"""A run's config, in which swept values are locked."""

from __future__ import annotations

import copy
import dataclasses
import enum
import os
from collections.abc import Mapping, Sequence
from typing import Any


class Error(Exception):
    """What the real client refuses, and what only W&B's servers can do."""


class BeforeInit:
    """Stands for `wandb.config`, `wandb.log` and the like while there is no run."""

    def __init__(self, name: str) -> None:
        vars(self)["_name"] = name

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise Error(f"You must call wandb.init() before wandb.{self._name}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._refuse()

    __call__ = __getitem__ = __setitem__ = __setattr__ = _refuse


def as_mapping(source: Any) -> dict[str, Any]:
    """wandb takes a mapping, an argparse namespace, a dataclass or the path of a file."""
    if isinstance(source, (str, os.PathLike)):
        import yaml

        with open(source, encoding="utf-8") as file:
            items = (yaml.safe_load(file) or {}).items()
        return {
            name: x["value"] if isinstance(x, dict) and "value" in x else x
            for name, x in items
            if name != "wandb_version"
        }
    if source is None or isinstance(source, BeforeInit):
        return {}
    if hasattr(source, "flag_values_dict"):  # absl
        return dict(source.flag_values_dict())
    if hasattr(source, "keys"):
        return dict(source)
    return {name: value for name, value in vars(source).items() if not name.startswith("__")}


def _plain(value: Any) -> Any:
    """A config holds only what JSON can."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, enum.Enum):
        return value.name
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, (Sequence, set)) and not isinstance(value, str):
        return [_plain(item) for item in value]
    if callable(value) and hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    return value if value is None or isinstance(value, (str, int, float)) else str(value)


def _merged(own: Any, swept: Any) -> Any:
    if isinstance(own, dict) and isinstance(swept, dict):
        return {**own, **{name: _merged(own.get(name), value) for name, value in swept.items()}}
    return copy.deepcopy(swept)


class Record(dict):
    """Its items are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"wandb's {type(self).__name__.lower()} has no {name}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __reduce__(self) -> Any:
        return type(self), (dict(self),)

    def as_dict(self) -> dict[str, Any]:
        return dict(self)

    _as_dict = as_dict
    _items = property(as_dict)


class Config(Record):
    def __init__(self, values: Mapping[str, Any] | None = None, swept: Mapping[str, Any] | None = None) -> None:
        own = {name.strip("-"): _plain(value) for name, value in (values or {}).items()}
        super().__init__(_merged(own, swept or {}))
        vars(self)["_locked"] = set(swept or ())

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, source: Any = None, allow_val_change: Any = None, **more: Any) -> None:  # type: ignore[override]
        given = {**as_mapping(source), **more}
        values = {name.strip("-"): _plain(value) for name, value in given.items() if name not in self._locked}
        for name, value in values.items():
            if not allow_val_change and self.get(name, value) != value:
                raise Error(f"Attempted to change value of key {name!r}. Pass allow_val_change=True to config.update.")
        super().update(values)

    def setdefaults(self, source: Any) -> None:
        self.update({name: value for name, value in as_mapping(source).items() if name not in self})
