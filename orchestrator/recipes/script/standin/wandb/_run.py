"""Defines a run and its summary, which send their numbers to the trial."""

from __future__ import annotations

import atexit
import os
import sys
import uuid
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from ._config import AttributeDict, Config, Error
from ._inert import Inert


def needs_server(name: str) -> Callable[..., NoReturn]:
    """Return a function that raises Error, to stand for a part of wandb that cannot work offline."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise Error(f"wandb.{name} needs W&B's servers, but this sweep runs offline. Give the script a local path.")

    return refuse


def send_event(event: Mapping[str, object]) -> None:
    """Send an event to the worker through the taps, if this interpreter has them."""
    taps = sys.modules.get("sweep_taps")
    if taps:
        taps.listener.send(event)


class Summary(AttributeDict):
    """A run's summary. A number that the script puts here counts as logged, unless `log` has had that name."""

    def __setitem__(self, name: str, value: object) -> None:
        self.update({name: value})

    def update(self, source: Any = (), **more: object) -> None:  # type: ignore[override]
        values = dict(source, **more)
        super().update(values)
        run = vars(self).get("_run")  # a copy of a summary has none
        if run:
            run._send({name: value for name, value in values.items() if name not in run._logged_names})


class Run:
    """What `wandb.init` returns. Any attribute that is not defined here is inert."""

    offline = True
    disabled = False
    resumed = False
    url = None
    use_artifact = staticmethod(needs_server("use_artifact"))
    restore = staticmethod(needs_server("restore"))

    def __init__(
        self, options: dict[str, Any], variables: Mapping[str, str], config: Config, on_finish: Callable[[Run], None]
    ) -> None:
        """`options` are those of `wandb.init`, and `variables` is the environment as it was when the session began."""
        self.sweep_id = variables.get("WANDB_SWEEP_ID")
        requested_id = options.get("id")
        honoured_id = None if self.sweep_id else requested_id  # in a sweep, the real client ignores it too
        self.id = honoured_id or variables.get("WANDB_RUN_ID") or uuid.uuid4().hex[:8]
        self.dir = os.environ.get("SWEEP_TRIAL_FOLDER", ".")
        self.name = options.get("name") or self.id
        self.project = options.get("project") or "sweep"
        self.entity = options.get("entity") or "local"
        self.group = options.get("group") or ""
        self.job_type = options.get("job_type") or ""
        self.notes = options.get("notes") or ""
        self.tags = tuple(options.get("tags") or ())
        self.config = config
        self.summary = Summary()
        vars(self.summary)["_run"] = self
        self.step = 0
        self._is_run_of_trial = _is_run_of_trial(self.id, requested_id)
        self._session = uuid.uuid4().hex
        self._uncommitted: dict[str, object] = {}
        self._logged_names: set[str] = set()
        self._on_finish = on_finish
        self._is_finished = False
        atexit.register(self._commit)

    @property
    def path(self) -> str:
        return f"{self.entity}/{self.project}/{self.id}"

    def log(
        self, data: Mapping[str, object], step: int | None = None, commit: bool | None = None, sync: object = None
    ) -> None:
        """Log values. With `commit=False` they wait for the rest of their step. Without a step, calls are counted."""
        if self._is_finished:
            raise Error(f"Run ({self.id}) is finished. The call to `log` will be ignored.")
        if step is not None and step != self.step:
            self._commit()
            self.step = int(step)
        self._uncommitted.update(data)
        self._logged_names.update(data)
        dict.update(self.summary, data, _step=self.step)  # Summary's own update would send `_step` as a metric
        if commit is not False:
            self._commit()
            if step is None:
                self.step += 1

    def _commit(self) -> None:
        """Send the values that have been logged for the present step."""
        data = self._uncommitted
        self._uncommitted = {}
        self._send(data)

    def _send(self, data: dict[str, object]) -> None:
        """Send the numbers among these values to the worker. Booleans count as 0 and 1."""
        if not data or "sweep_taps" not in sys.modules:
            return
        from sweep_taps.wrapping import flat_numbers, metrics_event

        booleans = {name: float(value) for name, value in data.items() if isinstance(value, bool)}
        values = {**flat_numbers(data, "."), **booleans}
        send_event(metrics_event("wandb", values, self.step, run=self._session, other_run=not self._is_run_of_trial))

    def finish(self, *_: object, **__: object) -> None:
        """Send what is left, and end the run. A second call does nothing."""
        self._commit()
        if not self._is_finished:
            self._is_finished = True
            self._on_finish(self)

    def project_name(self) -> str:
        return str(self.project)

    def get_url(self) -> None:
        return self.url

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()

    def __getattr__(self, name: str) -> Inert:
        if name.startswith("__"):
            raise AttributeError(name)
        return Inert()


def _is_run_of_trial(run_id: str, requested_id: str | None) -> bool:
    """Tell whether a run is the trial's own.

    A script that has removed WANDB_RUN_ID means to start a run of its own, such as one for each fold, unless it asks
    for the trial's id.
    """
    inherited_id = run_id if os.environ.get("WANDB_RUN_ID") else None
    return os.environ.get("SWEEP_TRIAL_ID") in (requested_id, inherited_id)
