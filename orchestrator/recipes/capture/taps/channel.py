"""A script's end of the way to its worker: a file of events, a pipe to wake the worker, and a file for its answer."""

from __future__ import annotations

import contextlib
import json
import os
import time
from typing import Any

EVENTS, BELL, TAKEN = "events", "bell", "taken"  # the size of the last says how much of the first is dealt with
AWAITED = ("settled", "artifact")  # their files must stay as they are until they are copied


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == os.environ.get("LOCAL_RANK", "0") == "0"


def write(folder: str, event: dict[str, Any]) -> None:
    if not is_first_rank():
        return
    with contextlib.suppress(OSError):  # the trial is over
        with open(f"{folder}/{EVENTS}", "ab", buffering=0) as file:
            file.write(json.dumps(event).encode() + b"\n")
            end = file.tell()
        bell = os.open(f"{folder}/{BELL}", os.O_WRONLY | os.O_NONBLOCK)
        with contextlib.suppress(BlockingIOError), open(bell, "wb", buffering=0) as pipe:
            pipe.write(b".")
        started = time.monotonic()
        while event["kind"] in AWAITED and os.stat(f"{folder}/{TAKEN}").st_size < end:
            time.sleep(min(0.001 + (time.monotonic() - started) / 10, 0.05))
