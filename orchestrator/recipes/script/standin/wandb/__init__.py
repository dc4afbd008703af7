"""An offline stand-in for the wandb package. The config comes from the trial, and metrics go to it."""

from __future__ import annotations

import json
import os
import sys
import uuid
from collections.abc import Callable
from typing import Any

from . import _inert
from ._config import BeforeInit, Config, Error, as_mapping
from ._run import Run, needs_server, tell

__version__ = os.environ.get("SWEEP_WANDB_VERSION", "0")
__all__ = ["Config", "Error", "Run", "agent", "config", "finish", "init", "log", "login", "run", "summary", "sweep"]

_REAL = {"Run": Run, "Config": Config, "Error": Error, "generate_id": lambda length=8: uuid.uuid4().hex[:length]}
_active: list[Run] = []
_session: dict[str, Any] = {}  # as the real client, it reads the variables once
run: Run | None = None
config: Any = BeforeInit("config")
summary: Any = BeforeInit("summary")
log: Any = BeforeInit("log")
Api, use_artifact, restore = needs_server("Api"), needs_server("use_artifact"), needs_server("restore")
sys.meta_path.insert(0, _inert.Submodules(__name__, _REAL))


def setup(*_: Any, **__: Any) -> Any:
    if _session.get("process") != os.getpid():
        _active.clear()
        _session.update(process=os.getpid(), settings=dict(os.environ), swept={})
        if "WANDB_SWEEP_PARAM_PATH" in os.environ and "SWEEP_PARAMS_FILE" in os.environ:
            with open(os.environ["SWEEP_PARAMS_FILE"], encoding="utf-8") as file:
                _session["swept"] = json.load(file)
    return _inert.Inert()


def teardown(*_: Any, **__: Any) -> None:
    for active in list(_active):
        active.finish()
    _session.clear()


def init(*_: Any, **options: Any) -> Run:
    global run, config, summary, log
    setup()
    reinit = options.get("reinit")
    if reinit in (True, "finish_previous"):
        for active in list(_active):
            active.finish()
    if _active and reinit != "create_new":
        return _active[-1]
    given = as_mapping(options.get("config"))
    given = {name: given[name] for name in options.get("config_include_keys") or given if name in given}
    given = {name: value for name, value in given.items() if name not in (options.get("config_exclude_keys") or ())}
    defaults = as_mapping("config-defaults.yaml") if os.path.isfile("config-defaults.yaml") else {}
    made = Run(options, _session["settings"], Config({**defaults, **given}, _session["swept"]), _ended)
    if any(active.id == made.id for active in _active):
        raise Error(f"run ID {made.id} is in use")
    _active.append(made)
    if reinit != "create_new":
        run, config, summary, log = made, made.config, made.summary, made.log
    tell({"kind": "expect", "source": "tensorboard" if options.get("sync_tensorboard") else "wandb"})
    return made


def _ended(finished: Run) -> None:
    global run, config, summary, log
    _active[:] = [active for active in _active if active is not finished]
    if finished is run:
        run, config, summary, log = None, BeforeInit("config"), BeforeInit("summary"), BeforeInit("log")


def finish(*_: Any, **__: Any) -> None:
    if run:
        run.finish()


def login(*_: Any, **__: Any) -> bool:
    return True


def sweep(*_: Any, **__: Any) -> str:
    return os.environ.get("WANDB_SWEEP_ID", "sweep")


def agent(sweep_id: str, function: Callable[[], Any] | None = None, *_: Any, **__: Any) -> None:
    """A script that starts an agent of its own runs this one trial."""
    if function:
        function()
        finish()


def __getattr__(name: str) -> Any:
    return _inert.member(name, _REAL)
