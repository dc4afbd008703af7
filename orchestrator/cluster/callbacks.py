"""Runs the spec's `tune.callbacks`, and keeps the files that they write in the store."""

import contextlib
import functools
import logging
import time
from pathlib import Path
from typing import Any

from ray import tune

from orchestrator.core.errors import StoreError
from orchestrator.store.backends.files import files_under
from orchestrator.store.sweeps import SweepStore

log = logging.getLogger(__name__)
PAUSED = "sweep_paused"  # marks the result that pauses a Tune trial. It repeats the last, so callbacks do not get it
RESULTS = "sweep_results"  # the key under which an attempt's results so far travel to its actor, with the config
UPLOAD_EVERY = 30.0  # seconds, while a trial runs


class SpecCallbacks(tune.Callback):
    """An error in a callback would end Tune's run. Here it gets a warning, and the other calls go on."""

    def __init__(self, callbacks: list[tune.Callback], store: SweepStore) -> None:
        self._callbacks, self._store = callbacks, store
        self._uploaded: dict[str, float] = {}
        self._failed: set[tuple[int, str]] = set()
        for method in (name for name in vars(tune.Callback) if name == "setup" or name.startswith("on_")):
            setattr(self, method, functools.partial(self._relay, method))

    def _relay(self, method: str, **info: Any) -> None:
        trial, pauses = info.get("trial"), info.get("result", {}).get(PAUSED)
        if method == "on_trial_start":
            del info["trial"].config[RESULTS]
        if trial and trial.trial_id not in self._uploaded:  # a logger appends to what it wrote in an earlier run
            self._uploaded[trial.trial_id] = time.monotonic()
            self._copy(trial, upload=False)
        for number, callback in enumerate([] if pauses else self._callbacks):
            try:
                getattr(callback, method)(**info)
            except Exception as error:
                if (number, method) not in self._failed:
                    self._failed.add((number, method))
                    log.debug("A callback failed.", exc_info=True)
                    log.warning(
                        f"tune.callbacks: {type(callback).__name__}.{method} raised {error!r}. The sweep goes on."
                    )
        leaves = pauses or method in ("on_trial_complete", "on_trial_error")
        if trial and (leaves or time.monotonic() - self._uploaded[trial.trial_id] > UPLOAD_EVERY):
            self._uploaded[trial.trial_id] = time.monotonic()
            self._copy(trial, upload=True)

    def _copy(self, trial: Any, upload: bool) -> None:
        folder, local = self._store.trial_folder(trial.trial_id, "tune"), Path(trial.local_path)
        with contextlib.suppress(StoreError):  # the ledger's own writes report a store that is down
            if upload:
                self._store.files.upload({f"{folder}/{name}": path for name, path in files_under(local).items()})
            else:
                self._store.files.download(folder, local)

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune writes its callbacks to disk, and their arguments may be secrets
