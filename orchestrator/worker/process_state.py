"""Resets the settings that a trial changed in its process, so that the next one on a warm worker does not see them."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from orchestrator.worker import process_settings
from orchestrator.worker.logging_state import LoggerState, LoggingSnapshot
from orchestrator.worker.process_settings import Setting


@dataclass(slots=True)
class _SavedSetting:
    """A setting with the value to which it is set back."""

    setting: Setting
    value: object

    def restore(self) -> bool:
        """Set the setting back if it has changed. Return whether it then has the saved value."""
        with contextlib.suppress(Exception):  # one that cannot be read may still be written
            if self.setting.read() == self.value:
                return True
        try:
            self.setting.write(self.value)
            return bool(self.setting.read() == self.value)
        except Exception:
            return False


class ProcessSnapshot:
    """The process's settings at one moment.

    Attributes:
        environment: The environment variables that `restore` leaves.
        search_path: The entries of `sys.path` that `restore` leaves.
        serves_lasting_object: It has taken in state that an object of `trial.cached` gave to its library.
    """

    def __init__(self) -> None:
        self._settings: list[_SavedSetting] = []
        for setting in (
            *process_settings.torch_settings(),
            *process_settings.python_settings(),
            *process_settings.numeric_library_settings(),
        ):
            with contextlib.suppress(RuntimeError):  # torch refuses to read a precision that was set in two ways
                self._settings.append(_SavedSetting(setting, setting.read()))
        self._library_globals = [
            _SavedSetting(setting, setting.read()) for setting in process_settings.library_globals()
        ]
        self._settings += self._library_globals
        self.environment = dict(os.environ)
        self.search_path = list(sys.path)
        self.serves_lasting_object = False
        self._logging = LoggingSnapshot()

    def values(self) -> list[object]:
        """Return the saved value of each setting."""
        return [saved.value for saved in self._settings]

    @contextlib.contextmanager
    def outliving_trial(self) -> Iterator[None]:
        """Keep the state that the block gives to libraries, which a lasting object such as an Accelerator needs."""
        values_before = [saved.setting.read() for saved in self._library_globals]
        yield
        for saved, value_before in zip(self._library_globals, values_before, strict=True):
            value_now = saved.setting.read()
            if value_now != value_before:
                saved.value = value_now
                self.serves_lasting_object = True

    def restore(self, is_local: Callable[[str], bool], is_final: bool = True) -> bool:
        """Set the process back to this snapshot, and cancel any alarm. Return False if a setting would not go back.

        `is_local` tells whether a file is the user's own code. Unless this `is_final`, the present settings will be
        brought back later, so their log handlers stay open.
        """
        signal.setitimer(signal.ITIMER_REAL, 0)
        successes = [saved.restore() for saved in self._settings]  # all are tried, also after a failure
        self._restore_environment()
        self._restore_search_path(is_local)
        self._logging.restore(is_local, is_final)
        return all(successes)

    def _restore_environment(self) -> None:
        if os.environ == self.environment:
            return
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        for name, value in self.environment.items():
            if os.environ.get(name) != value:
                os.environ[name] = value

    def _restore_search_path(self, is_local: Callable[[str], bool]) -> None:
        """Set `sys.path` back, but keep the folders that libraries have added, since they will not add them again."""
        if sys.path == self.search_path:
            return
        added = [folder for folder in sys.path if folder not in self.search_path]
        # `is_local` judges files, so it is asked about a made-up file in each folder.
        self.search_path += [folder for folder in added if not is_local(f"{os.path.abspath(folder)}/any.py")]
        sys.path[:] = self.search_path


class ImportEffects:
    """The switches and the environment variables that the first import of the user's file has set.

    Some were set by the libraries that it imported. Those stay loaded, and so do not set them at a second import.
    """

    def __init__(self, before: ProcessSnapshot, after: ProcessSnapshot) -> None:
        self._environment = dict(after.environment)
        self._switches = [
            saved
            for saved, value_before in zip(after._settings, before.values(), strict=False)
            if isinstance(saved.value, bool | int | float | str) and saved.value != value_before
        ]

    def repeat(self) -> None:
        """Set them again."""
        for saved in self._switches:
            saved.restore()
        for name, value in self._environment.items():
            os.environ.setdefault(name, value)


def current_settings() -> list[object]:
    """Return what a snapshot would set back. Two results are equal if nothing has changed."""
    snapshot = ProcessSnapshot()
    return [snapshot.values(), snapshot.environment, snapshot.search_path, LoggerState.of(logging.root)]
