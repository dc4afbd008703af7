"""An offline stand-in for the wandb package. The config comes from the trial, and metrics go to it.

With `wandb: true`, the script imports this in place of the real package. What it does not implement is inert, which
means that it accepts any use and does nothing.
"""

from __future__ import annotations

import json
import os
import sys
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from . import _inert
from ._config import BeforeInit, Config, Error, as_mapping
from ._run import Run, needs_server, send_event

__version__ = os.environ.get("SWEEP_WANDB_VERSION", "0")
__all__ = ["Config", "Error", "Run", "agent", "config", "finish", "init", "log", "login", "run", "summary", "sweep"]


class _Session:
    """What one process has read of its environment. As the real client does, it reads that only once."""

    def __init__(self) -> None:
        self.process_id = os.getpid()
        self.variables = dict(os.environ)
        self.swept_params: dict[str, Any] = {}
        self.dotted_params: dict[str, Any] = {}  # the same values, named as on the command line
        if {"WANDB_SWEEP_PARAM_PATH", "SWEEP_WANDB_CONFIG", "SWEEP_PARAMS_FILE"} <= os.environ.keys():
            self.swept_params = _read_json(os.environ["SWEEP_WANDB_CONFIG"])
            self.dotted_params = _read_json(os.environ["SWEEP_PARAMS_FILE"])


def _read_json(path: str) -> dict[str, Any]:
    with open(path, encoding="utf-8") as file:
        return dict(json.load(file))


def _generate_id(length: int = 8) -> str:
    return uuid.uuid4().hex[:length]


# These names work in any submodule of wandb. All others there are inert.
_WORKING_NAMES: dict[str, object] = {"Run": Run, "Config": Config, "Error": Error, "generate_id": _generate_id}
_active_runs: list[Run] = []
_session: _Session | None = None

run: Run | None = None
config: object = BeforeInit("config")
summary: object = BeforeInit("summary")
log: object = BeforeInit("log")
Api = needs_server("Api")
use_artifact = needs_server("use_artifact")
restore = needs_server("restore")
sys.meta_path.insert(0, _inert.SubmoduleFinder(__name__, _WORKING_NAMES))


def _current_session() -> _Session:
    """Return this process's session. A forked child gets a new one, without its parent's runs."""
    global _session
    if _session is None or _session.process_id != os.getpid():
        _active_runs.clear()
        _session = _Session()
    return _session


def setup(*_: object, **__: object) -> _inert.Inert:
    """Begin this process's session, which fixes the environment that later runs see."""
    _current_session()
    return _inert.Inert()


def teardown(*_: object, **__: object) -> None:
    """Finish all runs and end the session, so that the next run reads the environment again."""
    global _session
    _finish_active_runs()
    _session = None


def init(*_: object, **options: Any) -> Run:
    """Start a run, or return the active one, as `reinit` says. The swept params override the script's config."""
    global run, config, summary, log
    session = _current_session()
    reinit = options.get("reinit")
    if reinit in (True, "finish_previous"):
        _finish_active_runs()
    if _active_runs and reinit != "create_new":
        return _active_runs[-1]
    run_config = Config(_script_config(options), session.swept_params, session.dotted_params)
    new_run = Run(options, session.variables, run_config, on_finish=_forget_run)
    if any(active.id == new_run.id for active in _active_runs):
        raise Error(f"run ID {new_run.id} is in use")
    _active_runs.append(new_run)
    if reinit != "create_new":
        run = new_run
        config = new_run.config
        summary = new_run.summary
        log = new_run.log
    send_event({"kind": "expect", "source": "tensorboard" if options.get("sync_tensorboard") else "wandb"})
    return new_run


def _script_config(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config that the script gives to `init`, over the values in config-defaults.yaml."""
    given = as_mapping(options.get("config"))
    included = options.get("config_include_keys") or given
    excluded = options.get("config_exclude_keys") or ()
    selected = {name: given[name] for name in included if name in given and name not in excluded}
    defaults = as_mapping("config-defaults.yaml") if os.path.isfile("config-defaults.yaml") else {}
    return {**defaults, **selected}


def _finish_active_runs() -> None:
    for active in list(_active_runs):
        active.finish()


def _forget_run(finished: Run) -> None:
    """Drop a finished run. If it was `wandb.run`, then `wandb.log` and the like need a new `init`."""
    global run, config, summary, log
    _active_runs[:] = [active for active in _active_runs if active is not finished]
    if finished is run:
        run = None
        config = BeforeInit("config")
        summary = BeforeInit("summary")
        log = BeforeInit("log")


def finish(*_: object, **__: object) -> None:
    """Finish `wandb.run`, if there is one."""
    if run:
        run.finish()


def login(*_: object, **__: object) -> bool:
    """Succeed without asking any server."""
    return True


def sweep(*_: object, **__: object) -> str:
    """Return the id of the running sweep, in place of creating one."""
    return os.environ.get("WANDB_SWEEP_ID", "sweep")


def agent(sweep_id: str, function: Callable[[], object] | None = None, *_: object, **__: object) -> None:
    """Call the function once, so that a script which starts an agent of its own runs this one trial."""
    if function:
        function()
        finish()


def __getattr__(name: str) -> object:
    return _inert.look_up(name, _WORKING_NAMES)
