"""Adds records and snapshots to a ledger, in the order in which they were given."""

import contextlib
import enum
import itertools
import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.core import platforms
from orchestrator.store.backends.files import disk_errors
from orchestrator.store.claim import Claim
from orchestrator.store.ledger import Generation, Head, Ledger, signed

S3_DELAY = 1.0  # the most that a record which is not urgent waits for company
SYNC_EVERY = 0.25
HEAD_EVERY = 2.0


class Safety(enum.IntEnum):
    """What committed records must survive."""

    SOON = enum.auto()  # nothing yet: they follow within a moment, provided that commit is called again
    PROCESS = enum.auto()  # the loss of the process, as all do in a folder
    MACHINE = enum.auto()


@dataclass
class Snapshot:
    lines: list[bytes]
    before: Callable[[], None]  # writes the files that it names. It may be called again
    after: Callable[[Generation], None]


class LedgerWriter:
    """One thread may append while another commits. A commit that has failed can be repeated."""

    def __init__(self, ledger: Ledger, claim: Claim) -> None:
        self.ledger, self.files, self.claim = ledger, ledger.files, claim
        self.generation = Generation(claim.epoch, 0)
        self.segments = 0  # in this generation
        self._waiting = deque[bytes | Snapshot]()
        self._batch: list[bytes] = []  # a write that seemed to fail may yet land, so its next try is the same
        self._lines = self._in_head = 0
        self._written = self._synced = self._head_written = 0.0
        self._descriptor: int | None = None

    def append(self, item: bytes | Snapshot) -> None:
        """The first must be a snapshot."""
        self._waiting.append(item)

    def commit(self, safety: Safety = Safety.SOON) -> None:
        count = len(self._waiting)
        if self.files.local() or safety is not Safety.SOON or time.monotonic() - self._written > S3_DELAY:
            while count or self._batch:
                self.claim.check()
                if not self._batch and isinstance(first := self._waiting[0], Snapshot):
                    self._begin(first)
                    self._waiting.popleft()
                    count -= 1
                    continue
                for number in itertools.count(self._lines) if not self._batch else ():
                    if not count or isinstance(line := self._waiting[0], Snapshot):
                        break
                    self._batch.append(signed(line, number))
                    self._waiting.popleft()
                    count -= 1
                self._write_batch()
        head_due = self._lines > self._in_head and time.monotonic() - self._head_written > HEAD_EVERY
        if head_due or safety is Safety.MACHINE or time.monotonic() - self._synced > SYNC_EVERY:
            self._sync()
        if head_due:
            self._write_head(self.generation, self._lines)

    def _begin(self, snapshot: Snapshot) -> None:
        self._sync()
        snapshot.before()
        generation = Generation(self.claim.epoch, self.generation.number + 1)
        data = b"".join(map(signed, snapshot.lines, itertools.count()))
        for name in (generation.segment(0), generation.spare):
            self.files.write(self.ledger.path(name), data)
        self._write_head(generation, len(snapshot.lines))
        self.claim.check()  # a successor may need what is deleted next
        self.close()
        self.generation, self.segments, self._lines = generation, 1, len(snapshot.lines)
        snapshot.after(generation)

    def _write_head(self, generation: Generation, lines: int) -> None:
        self.ledger.write_head(Head(generation, lines))
        self._in_head, self._head_written = lines, time.monotonic()

    def _write_batch(self) -> None:
        if path := self.files.local(self.ledger.path(self.generation.segment(0))):
            with disk_errors(path):
                if self._descriptor is None:
                    self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
                _append(self._descriptor, b"".join(self._batch))
        else:
            self.files.write(self.ledger.path(self.generation.segment(self.segments)), b"".join(self._batch))
            self.segments += 1
        self._lines, self._batch, self._written = self._lines + len(self._batch), [], time.monotonic()

    def _sync(self) -> None:
        if self._descriptor is not None and self._written > self._synced:
            with disk_errors(self.files.address(self.ledger.folder)):
                platforms.fsync(self._descriptor)
            self._synced = time.monotonic()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _append(descriptor: int, data: bytes) -> None:
    size = os.fstat(descriptor).st_size
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    except OSError:
        with contextlib.suppress(OSError):  # leave no half record for a later one to follow
            os.ftruncate(descriptor, size)
        raise
