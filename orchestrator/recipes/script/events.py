"""Receives the events by which a script's taps, our wrappers of its libraries' calls, tell of metrics and saves.

`taps.channel` is the sending end.
"""

import contextlib
import json
import marshal
import os
from collections.abc import Sequence
from pathlib import Path

from orchestrator.recipes.capture import taps
from orchestrator.recipes.capture.taps.channel import EVENTS_FILE, HANDLED_FILE, WAKEUP_PIPE
from orchestrator.recipes.capture.taps.events import Event

MARSHAL_VERSION = 2  # which the script's Python can read, however old it is
PIPE_CAPACITY = 2**16


class EventReceiver:
    """The worker's end of the files that it shares with a script's taps.

    Attributes:
        variables: The environment variables that make a script's interpreter install the taps.
        wakeup_descriptor: A pipe that can be read when new events have come.
    """

    def __init__(self, folder: Path, objectives: tuple[str, ...], sources: Sequence[str]) -> None:
        """Create the shared files in `folder`, with one that tells the taps the objectives and the sources to read."""
        self.variables = {"SWEEP_TAPS": taps.__file__, "SWEEP_EVENTS": str(folder)}
        (folder / "settings").write_bytes(marshal.dumps((objectives, tuple(sources)), MARSHAL_VERSION))
        os.mkfifo(folder / WAKEUP_PIPE)
        self.wakeup_descriptor = os.open(folder / WAKEUP_PIPE, os.O_RDWR | os.O_NONBLOCK)
        self._events_file = (folder / EVENTS_FILE).open("x+b")
        self._handled_file = (folder / HANDLED_FILE).open("x+b")
        self._partial_line = b""

    def read(self) -> list[Event]:
        """Return the events that have come since the last call, without waiting."""
        with contextlib.suppress(BlockingIOError):
            os.read(self.wakeup_descriptor, PIPE_CAPACITY)
        data = self._partial_line + self._events_file.read()
        *lines, self._partial_line = data.split(b"\n")
        return [json.loads(line) for line in lines]

    def acknowledge(self) -> None:
        """Let a script that waits at any of the events read so far go on.

        The script compares the size of the handled file with the offset of its event, so this sets that size to the
        number of bytes of whole events that have been read.
        """
        self._handled_file.truncate(self._events_file.tell() - len(self._partial_line))

    def close(self) -> None:
        """Close the files. The script then waits for no event any more."""
        os.unlink(self._handled_file.name)
        os.close(self.wakeup_descriptor)
        self._events_file.close()
        self._handled_file.close()
