"""Sends what a trial prints to the worker's Ray log and to the trial's own log, without secrets."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, TextIO

from orchestrator.core.errors import StoreError
from orchestrator.core.redaction import Redactor
from orchestrator.worker.descriptor_filter import DescriptorFilter


class TrialOutput:
    """The worker's standard output and error. Making one replaces sys.stdout and sys.stderr for good.

    Attributes:
        redact: Removes the present trial's secrets from a text.
        writes: How often anything has been printed, which shows that a trial is alive.
    """

    def __init__(self, descriptor_filter: DescriptorFilter | None = None) -> None:
        """`descriptor_filter` is told of each trial's secrets, for what child processes and native code print."""
        self._descriptor_filter = descriptor_filter
        self.redact = Redactor()
        self.writes = 0
        self._lock = threading.RLock()
        self._log_path: Callable[[], Path] | None = None  # is None between trials
        self._log_file: IO[str] | None = None
        self._tee_by_descriptor = {1: Tee(sys.stdout, self), 2: Tee(sys.stderr, self)}
        sys.stdout = self._tee_by_descriptor[1]
        sys.stderr = self._tee_by_descriptor[2]
        self._redirect_log_handlers()

    def _redirect_log_handlers(self) -> None:
        """Point the handlers that libraries have made so far at the tees, or they would write around the redaction."""
        for logger in logging.root.manager.loggerDict.values():
            for handler in getattr(logger, "handlers", ()):
                if type(handler) is not logging.StreamHandler:
                    continue
                with contextlib.suppress(AttributeError, OSError, ValueError):  # its stream may have no descriptor
                    tee = self._tee_by_descriptor.get(handler.stream.fileno())
                    if tee is not None:
                        handler.setStream(tee)

    def begin(self, secrets: dict[str, str], log_path: Callable[[], Path]) -> None:
        """Begin a trial's log. `log_path` is called only at the first write, so a silent trial gets no file."""
        self.redact = Redactor(secrets)
        if self._descriptor_filter:
            self._descriptor_filter.hide(secrets)
        self._log_path = log_path

    def end(self) -> None:
        """Write out any unfinished lines, and close the trial's log."""
        for tee in self._tee_by_descriptor.values():
            tee.finish_line()
        with self._lock, contextlib.suppress(OSError):
            log_file = self._log_file
            self._log_file = None
            self._log_path = None
            if log_file:
                log_file.close()

    def write_to_log(self, text: str) -> None:
        """Append a text that holds no secrets to the trial's own log. Between trials this does nothing."""
        with self._lock, contextlib.suppress(OSError, StoreError):  # a log is not worth failing a trial
            if not self._log_path or not text:
                return
            if self._log_file is None:
                self._log_file = self._log_path().open("a", encoding="utf-8", errors="replace", buffering=1)
            self._log_file.write(text)


class Tee:
    """Stands in for sys.stdout or sys.stderr, and copies what is written to the trial's log."""

    def __init__(self, stream: TextIO, output: TrialOutput) -> None:
        self._stream = stream
        self._output = output
        self._unfinished_line = ""  # the end of it that may become a secret

    def write(self, text: str) -> int:
        """Pass a text on. An end that may be the start of a secret is held back, since one may arrive in pieces."""
        pending = self._unfinished_line + text
        if text:
            self._output.writes += 1
        end = self._output.redact.settled_length(pending)
        self._unfinished_line = pending[end:]
        self._pass_on(pending[:end])
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def finish_line(self) -> None:
        """Pass on what has been held back, and end its line."""
        line = self._unfinished_line
        self._unfinished_line = ""
        self._pass_on(f"{line}\n" if line else "")

    def _pass_on(self, text: str) -> None:
        redacted = self._output.redact(text)
        self._stream.write(redacted)
        self._output.write_to_log(redacted)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)
