"""The worker's end of the way by which the libraries in a script tell of metrics and saves."""

import contextlib
import json
import marshal
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.recipes.capture import taps
from orchestrator.recipes.capture.taps.channel import BELL, EVENTS, TAKEN


class Events:
    def __init__(self, folder: Path, objectives: tuple[str, ...], sources: Sequence[str]) -> None:
        self.variables = {"SWEEP_TAPS": taps.__file__, "SWEEP_EVENTS": str(folder)}
        (folder / "settings").write_bytes(marshal.dumps((objectives, tuple(sources)), 2))
        os.mkfifo(folder / BELL)
        self.bell = os.open(folder / BELL, os.O_RDWR | os.O_NONBLOCK)
        self._events, self._taken = (open(folder / name, "x+b") for name in (EVENTS, TAKEN))  # noqa: SIM115
        self._partial = b""

    def read(self) -> list[dict[str, Any]]:
        with contextlib.suppress(BlockingIOError):
            os.read(self.bell, 2**16)
        *lines, self._partial = (self._partial + self._events.read()).split(b"\n")
        return [json.loads(line) for line in lines]

    def release(self) -> None:
        """The script may go on from all that has been read."""
        self._taken.truncate(self._events.tell() - len(self._partial))

    def close(self) -> None:
        os.unlink(self._taken.name)  # nothing waits any more
        os.close(self.bell)
        self._events.close()
        self._taken.close()
