"""Reads the end of what a child process has printed, for an error message."""

import os
from pathlib import Path
from typing import IO


def log_tail(log: Path | IO[bytes], max_bytes: int) -> str:
    """Return the last `max_bytes` of a log, given by its path or as an open binary file, as text.

    Bytes that are not valid UTF-8, as where the cut splits a character, become replacement characters.
    """
    if isinstance(log, Path):
        with log.open("rb") as file:
            return log_tail(file, max_bytes)
    size = log.seek(0, os.SEEK_END)
    log.seek(max(size - max_bytes, 0))
    return log.read().decode(errors="replace")
