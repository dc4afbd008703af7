"""The run, with its config and its summary."""

from __future__ import annotations

import atexit
import json
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ._inert import Inert


class Error(Exception):
    """The script needs something that only W&B's servers have."""


def needs_server(name: str) -> Any:
    def refuse(*_: Any, **__: Any) -> None:
        raise Error(f"wandb.{name} needs W&B's servers, but this sweep runs offline. Give the script a local path.")

    return refuse


def _as_mapping(source: Any) -> dict[str, Any]:
    """wandb takes a mapping, an argparse namespace, a dataclass or the path of a file."""
    if isinstance(source, (str, os.PathLike)):
        import yaml

        with open(source, encoding="utf-8") as file:
            items = (yaml.safe_load(file) or {}).items()
        return {name: x["value"] if isinstance(x, dict) and "value" in x else x for name, x in items}
    if hasattr(source, "flag_values_dict"):  # absl
        return dict(source.flag_values_dict())
    if source is None or hasattr(source, "keys"):
        return dict(source or {})
    return {name: value for name, value in vars(source).items() if not name.startswith("__")}


def _numbers(data: Any, prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in data.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{name}.")
        elif hasattr(type(value), "__float__"):
            try:
                yield f"{prefix}{name}", float(value.item() if hasattr(value, "item") else value)
            except (TypeError, ValueError, RuntimeError, OverflowError):  # an array
                continue


def _send(data: Any, step: int) -> None:
    if "SWEEP_WANDB_LOG" in os.environ:
        with open(os.environ["SWEEP_WANDB_LOG"], "ab", buffering=0) as file:
            file.write(json.dumps({"metrics": dict(_numbers(data)), "step": step}).encode() + b"\n")


class _Record(dict):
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


def _swept() -> dict[str, Any]:
    if "SWEEP_PARAMS_FILE" not in os.environ:
        return {}
    with open(os.environ["SWEEP_PARAMS_FILE"], encoding="utf-8") as file:
        return dict(json.load(file))


SWEPT = _swept()
LOGGED: set[str] = set()


class Config(_Record):
    """As in a W&B sweep, the script's own defaults never replace a swept value."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in SWEPT or name not in self:
            super().__setitem__(name, value)

    def update(self, source: Any = None, allow_val_change: Any = None, **more: Any) -> None:  # type: ignore[override]
        for name, value in {**_as_mapping(source), **more}.items():
            self[name] = value

    def setdefaults(self, source: Any) -> None:
        for name, value in _as_mapping(source).items():
            self.setdefault(name, value)


class Summary(_Record):
    """A number that the script puts here counts like one that it logs, unless it sums up a logged metric."""

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, source: Any = (), **more: Any) -> None:  # type: ignore[override]
        values = dict(source, **more)
        super().update(values)
        _send({name: value for name, value in values.items() if name not in LOGGED}, self.get("_step", 0))


class Run:
    offline, disabled, resumed = True, False, False
    url = None
    use_artifact, restore = staticmethod(needs_server("use_artifact")), staticmethod(needs_server("restore"))

    def __init__(self) -> None:
        self.id = self.name = os.environ.get("WANDB_RUN_ID", "run")
        self.sweep_id = os.environ.get("WANDB_SWEEP_ID", "sweep")
        self.dir = os.environ.get("SWEEP_TRIAL_FOLDER", ".")
        self.project, self.entity, self.group, self.job_type, self.notes = "sweep", "local", "", "", ""
        self.tags: tuple[str, ...] = ()
        self.config, self.summary, self.step = Config(SWEPT), Summary(), 0
        self._uncommitted: dict[str, Any] = {}

    @property
    def path(self) -> str:
        return f"{self.entity}/{self.project}/{self.id}"

    def begin(self, options: dict[str, Any]) -> Run:
        for name in ("name", "project", "entity", "group", "job_type", "notes"):
            setattr(self, name, options.get(name) or getattr(self, name))
        self.tags = tuple(options.get("tags") or ())
        if os.path.isfile("config-defaults.yaml"):
            self.config.update("config-defaults.yaml")
        self.config.update(options.get("config"))
        atexit.register(self._commit)
        _send({}, 0)
        return self

    def log(self, data: Any, step: int | None = None, commit: bool | None = None, sync: Any = None) -> None:
        if step is not None and step != self.step:
            self._commit()
            self.step = int(step)
        self._uncommitted.update(data)
        LOGGED.update(data)
        dict.update(self.summary, data, _step=self.step)
        if commit is not False:
            self._commit()
            self.step += step is None

    def _commit(self) -> None:
        data, self._uncommitted = self._uncommitted, {}
        if data:
            _send(data, self.step)

    def finish(self, *_: Any, **__: Any) -> None:
        self._commit()
        vars(sys.modules[__package__ or "wandb"])["run"] = None

    def project_name(self) -> str:
        return self.project

    def get_url(self) -> None:
        return self.url

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *_: Any) -> None:
        self.finish()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return Inert()
