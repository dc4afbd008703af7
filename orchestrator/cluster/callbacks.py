"""Runs the spec's `tune.callbacks`, and keeps the files that they write in the store."""

import contextlib
import functools
import logging
import time
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial

from orchestrator.cluster.tune_trainable import PAUSED_KEY, RESULTS_KEY
from orchestrator.core.errors import StoreError
from orchestrator.store.backends.disk import files_under
from orchestrator.store.sweeps import SweepStore

log = logging.getLogger(__name__)

UPLOAD_EVERY = 30.0  # seconds, while a trial runs


class SpecCallbacks(tune.Callback):
    """One callback that relays Tune's calls to all of the spec's.

    An error in a callback would end Tune's run. Here it gets a warning, and the other calls go on.
    """

    def __init__(self, callbacks: list[tune.Callback], store: SweepStore) -> None:
        self._callbacks = callbacks
        self._store = store
        self._last_transfer: dict[str, float] = {}  # when each trial's files were last downloaded or uploaded
        self._warned_of: set[tuple[int, str]] = set()  # each is a callback's index and a method's name
        for method in vars(tune.Callback):
            if method == "setup" or method.startswith("on_"):
                setattr(self, method, functools.partial(self._relay, method))

    def _relay(self, method: str, **arguments: Any) -> None:
        """Pass one of Tune's calls on to the spec's callbacks, and keep the trial's Tune folder in the store.

        The folder is downloaded before the first call for a trial. It is uploaded when an attempt ends, and otherwise
        at most every UPLOAD_EVERY seconds. The result that pauses a trial only repeats the one before, so the
        callbacks do not get it.
        """
        trial = arguments.get("trial")
        is_pause = arguments.get("result", {}).get(PAUSED_KEY)
        if method == "on_trial_start":
            del arguments["trial"].config[RESULTS_KEY]  # a logger would take it for a param
        if trial and trial.trial_id not in self._last_transfer:  # a logger appends to what it wrote in an earlier run
            self._download(trial)
        if not is_pause:
            self._call_each(method, arguments)
        if not trial:
            return
        attempt_has_ended = is_pause or method in ("on_trial_complete", "on_trial_error")
        if attempt_has_ended or time.monotonic() - self._last_transfer[trial.trial_id] > UPLOAD_EVERY:
            self._upload(trial)

    def _call_each(self, method: str, arguments: dict[str, object]) -> None:
        """Call a method of every callback. An error becomes a warning, once for each callback and method."""
        for index, callback in enumerate(self._callbacks):
            try:
                getattr(callback, method)(**arguments)
            except Exception as error:
                if (index, method) in self._warned_of:
                    continue
                self._warned_of.add((index, method))
                log.debug("A callback failed.", exc_info=True)
                log.warning(f"tune.callbacks: {type(callback).__name__}.{method} raised {error!r}. The sweep goes on.")

    def _download(self, trial: Trial) -> None:
        self._last_transfer[trial.trial_id] = time.monotonic()
        with contextlib.suppress(StoreError):  # the ledger's own writes report a store that is down
            self._store.files.download(self._store.trial_folder(trial.trial_id, "tune"), Path(trial.local_path))

    def _upload(self, trial: Trial) -> None:
        self._last_transfer[trial.trial_id] = time.monotonic()
        folder = self._store.trial_folder(trial.trial_id, "tune")
        sources = {f"{folder}/{name}": path for name, path in files_under(Path(trial.local_path)).items()}
        with contextlib.suppress(StoreError):  # the ledger's own writes report a store that is down
            self._store.files.upload(sources)

    def __getstate__(self) -> dict[str, object]:
        return {}  # Tune writes its callbacks to disk, and their arguments may be secrets
