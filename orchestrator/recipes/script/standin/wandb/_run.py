"""A run, with its summary."""

from __future__ import annotations

import atexit
import os
import sys
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from ._config import Config, Error, Record
from ._inert import Inert


def needs_server(name: str) -> Any:
    def refuse(*_: Any, **__: Any) -> None:
        raise Error(f"wandb.{name} needs W&B's servers, but this sweep runs offline. Give the script a local path.")

    return refuse


def tell(event: dict[str, Any]) -> None:
    if taps := sys.modules.get("sweep_taps"):
        taps.listener.send(event)


class Summary(Record):
    """A number that the script puts here counts like one that it logs, unless it sums up a logged metric."""

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, source: Any = (), **more: Any) -> None:  # type: ignore[override]
        super().update(values := dict(source, **more))
        if run := vars(self).get("_run"):
            run._send({name: value for name, value in values.items() if name not in run._logged})


class Run:
    offline, disabled, resumed = True, False, False
    url = None
    use_artifact, restore = staticmethod(needs_server("use_artifact")), staticmethod(needs_server("restore"))

    def __init__(
        self, options: dict[str, Any], settings: Mapping[str, str], config: Config, ended: Callable[[Run], None]
    ) -> None:
        """`settings` are the variables as they were when the session began. In a sweep, `id` is ignored."""
        self.sweep_id, asked = settings.get("WANDB_SWEEP_ID"), options.get("id")
        self.id = (None if self.sweep_id else asked) or settings.get("WANDB_RUN_ID") or uuid.uuid4().hex[:8]
        # A script that has removed the variable means to start a run of its own, such as one for each fold.
        self._is_trials = os.environ.get("SWEEP_TRIAL_ID") in (asked, os.environ.get("WANDB_RUN_ID") and self.id)
        self._session = uuid.uuid4().hex
        self.dir = os.environ.get("SWEEP_TRIAL_FOLDER", ".")
        named = {"name": self.id, "project": "sweep", "entity": "local", "group": "", "job_type": "", "notes": ""}
        for name, default in named.items():
            setattr(self, name, options.get(name) or default)
        self.tags = tuple(options.get("tags") or ())
        self.config, self.summary, self.step = config, Summary(), 0
        vars(self.summary)["_run"] = self
        self._uncommitted: dict[str, Any] = {}
        self._logged: set[str] = set()
        self._ended: Callable[[Run], None] | None = ended
        atexit.register(self._commit)

    @property
    def path(self) -> str:
        return f"{self.entity}/{self.project}/{self.id}"

    def log(self, data: Any, step: int | None = None, commit: bool | None = None, sync: Any = None) -> None:
        if not self._ended:
            raise Error(f"Run ({self.id}) is finished. The call to `log` will be ignored.")
        if step is not None and step != self.step:
            self._commit()
            self.step = int(step)
        self._uncommitted.update(data)
        self._logged.update(data)
        dict.update(self.summary, data, _step=self.step)
        if commit is not False:
            self._commit()
            self.step += step is None

    def _commit(self) -> None:
        data, self._uncommitted = self._uncommitted, {}
        self._send(data)

    def _send(self, data: dict[str, Any]) -> None:
        if data and "sweep_taps" in sys.modules:
            from sweep_taps.wrapping import metrics, numbers

            flags = {name: float(value) for name, value in data.items() if isinstance(value, bool)}
            values = {**numbers(data, "."), **flags}
            tell(metrics("wandb", values, self.step, other_run=not self._is_trials, session=self._session))

    def finish(self, *_: Any, **__: Any) -> None:
        self._commit()
        ended, self._ended = self._ended, None
        if ended:
            ended(self)

    def project_name(self) -> str:
        return str(self.project)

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
