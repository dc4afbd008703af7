"""Sends events from a script to its worker, through three files in a folder that they share."""

from __future__ import annotations

import contextlib
import json
import os
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .events import Event

EVENTS_FILE = "events"  # one line of JSON for each event
WAKEUP_PIPE = "bell"  # a byte on it wakes the worker
HANDLED_FILE = "taken"  # its size says how many bytes of events the worker has dealt with
AWAITED_KINDS = ("settled", "artifact", "saving")  # files must stay as they are until the worker has looked
SHORTEST_SLEEP = 0.001
LONGEST_SLEEP = 0.05


def is_first_rank() -> bool:
    """Tell whether this process is rank 0, or runs alone."""
    return os.environ.get("RANK", "0") == "0" and os.environ.get("LOCAL_RANK", "0") == "0"


def write_event(folder: str, event: Event) -> None:
    """Send an event from rank 0. If it names files to copy, wait until the worker has dealt with it."""
    if not is_first_rank():
        return
    with contextlib.suppress(OSError):  # the trial is over
        with open(f"{folder}/{EVENTS_FILE}", "ab", buffering=0) as file:
            file.write(json.dumps(event).encode() + b"\n")
            end_of_event = file.tell()
        descriptor = os.open(f"{folder}/{WAKEUP_PIPE}", os.O_WRONLY | os.O_NONBLOCK)
        with contextlib.suppress(BlockingIOError), open(descriptor, "wb", buffering=0) as pipe:
            pipe.write(b".")
        if event["kind"] in AWAITED_KINDS:
            _wait_until_handled(folder, end_of_event)


def _wait_until_handled(folder: str, offset: int) -> None:
    """Wait until the worker has dealt with the events up to this byte offset. Raises OSError once it has closed."""
    started = time.monotonic()
    while os.stat(f"{folder}/{HANDLED_FILE}").st_size < offset:
        waited = time.monotonic() - started
        time.sleep(min(SHORTEST_SLEEP + waited / 10, LONGEST_SLEEP))
