"""Keeps the results of finished chunks in the store, so that a preparation that was killed need not repeat them.

A part holds the results of consecutive chunks, and is named after the number of its first. Each result comes with the
digest of its chunk, so it is never taken for that of other rows.
"""

import pickle
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from orchestrator.store.backends.protocol import Files

PART_SECONDS = 20.0
PART_FILE = "results"


class Parts:
    """The stored results of one pass over the data. Chunks must be asked for, and added, in their order."""

    def __init__(self, files: Files, folder: str, scratch: Path) -> None:
        """`folder` is the parts' place in the store, and `scratch` a local folder that is removed by `close`."""
        self._files = files
        self._folder = folder
        self._scratch = scratch
        self._stored_parts = files.folders(folder)
        self._stored_results: Iterator[tuple[int, bytes]] = iter(())  # the rest of the part that is being read
        self._draft = scratch / "draft"
        self._draft_name: str | None = None  # of the part that is being written
        self._last_stored_at = time.monotonic()
        scratch.mkdir()

    def find(self, number: int, chunk_digest: int) -> bytes | None:
        """Return the stored result of a chunk, or None if there is none."""
        if str(number) in self._stored_parts:
            self._stored_results = self._read_part(str(number))
        stored_digest, result = next(self._stored_results, (None, None))
        return result if stored_digest == chunk_digest else None

    def add(self, number: int, chunk_digest: int, result: bytes, was_stored: bool) -> None:
        """Add a chunk's result to the next part, and store that part once it holds PART_SECONDS of work."""
        if self._draft_name is None:
            if was_stored:
                self._last_stored_at = time.monotonic()
                return
            self._draft_name = str(number)
        with self._draft.open("ab") as file:
            pickle.dump((chunk_digest, result), file)
        if time.monotonic() - self._last_stored_at >= PART_SECONDS:
            self._files.upload({f"{self._folder}/{self._draft_name}/{PART_FILE}": self._draft}, move=True)
            self._draft.unlink(missing_ok=True)
            self._draft_name = None
            self._last_stored_at = time.monotonic()

    def close(self) -> None:
        """Remove the local files. The stored parts stay."""
        self._stored_results = iter(())
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _read_part(self, name: str) -> Iterator[tuple[int, bytes]]:
        """Yield the digest and the result of each chunk in a part. One that is missing or cut short ends early."""
        copy = self._scratch / PART_FILE
        copy.unlink(missing_ok=True)
        self._files.download(f"{self._folder}/{name}", self._scratch)
        try:
            with copy.open("rb") as file:
                while True:
                    yield pickle.load(file)
        except (FileNotFoundError, EOFError, pickle.UnpicklingError):
            return


def last_stored_parts(files: Files, folder: str) -> dict[str, int]:
    """Return the number of the chunk with which each pass's last stored part begins. `folder` holds the passes."""
    last_parts = {}
    for pass_name in files.folders(folder):
        numbers = [int(name) for name in files.folders(f"{folder}/{pass_name}") if name.isdecimal()]
        if numbers:
            last_parts[pass_name] = max(numbers)
    return last_parts
