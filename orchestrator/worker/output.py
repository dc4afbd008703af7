"""What a trial prints goes to the worker's Ray log and to the trial's own log, without secrets."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from orchestrator.core.errors import StoreError
from orchestrator.core.redaction import Redactor


class TrialOutput:
    """Making one takes over sys.stdout and sys.stderr."""

    def __init__(self) -> None:
        self.redact = Redactor({})
        self._lock = threading.RLock()
        self._path: Callable[[], Path] | None = None
        self._file: IO[str] | None = None
        self._tees = sys.stdout, sys.stderr = Tee(sys.stdout, self), Tee(sys.stderr, self)
        self.writes = 0
        self._take_over_handlers()

    def _take_over_handlers(self) -> None:
        """Those that libraries made before now would write around the redaction."""
        for logger in logging.root.manager.loggerDict.values():
            for handler in getattr(logger, "handlers", ()):
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    if type(handler) is logging.StreamHandler and (descriptor := handler.stream.fileno()) in (1, 2):
                        handler.setStream(self._tees[descriptor - 1])

    def begin(self, redact: Redactor, path: Callable[[], Path]) -> None:
        """The file is made at the first write."""
        self.redact, self._path = redact, path

    def end(self) -> None:
        for tee in self._tees:
            tee.finish()
        with self._lock, contextlib.suppress(OSError):
            file, self._file, self._path = self._file, None, None
            if file:
                file.close()

    def copy(self, text: str) -> None:
        with self._lock, contextlib.suppress(OSError, StoreError):  # a log is not worth a trial
            if self._path and text:
                self._file = self._file or self._path().open("a", encoding="utf-8", errors="replace", buffering=1)
                self._file.write(text)


class Tee:
    """Stands in for sys.stdout or sys.stderr."""

    def __init__(self, stream: Any, output: TrialOutput) -> None:
        self._stream, self._output, self._held = stream, output, ""

    def write(self, text: str) -> int:
        whole, self._held = self._held + text, ""
        self._output.writes += bool(text)
        if self._output.redact:  # a secret may arrive in pieces, so only whole lines pass
            cut = max(whole.rfind("\n"), whole.rfind("\r")) + 1
            whole, self._held = whole[:cut], whole[cut:]
        self._send(whole)
        return len(text)

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))

    def finish(self) -> None:
        held, self._held = self._held, ""
        self._send(held and held + "\n")

    def _send(self, text: str) -> None:
        text = self._output.redact(text)
        self._stream.write(text)
        self._output.copy(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
