"""Adds records and snapshots to a ledger, in the order in which they were given.

A "generation" is a snapshot with the records that follow it, in files called "segments". The "head" is a small file
that says how many lines the newest generation has at least, so that a reader notices a loss.
"""

import contextlib
import enum
import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.core import platforms
from orchestrator.store.backends.disk import disk_errors
from orchestrator.store.claim import Claim
from orchestrator.store.ledger import Generation, Head, Ledger, add_checksum

S3_DELAY = 1.0  # the most seconds that a record which is not urgent waits for others to share its request
SYNC_EVERY = 0.25  # seconds between two fsyncs that nobody has asked for
HEAD_EVERY = 2.0  # seconds between two writes of the head


class Safety(enum.IntEnum):
    """What committed records must survive."""

    SOON = enum.auto()  # nothing yet: they follow within a moment, provided that commit is called again
    PROCESS = enum.auto()  # the loss of the process, as all do in a folder
    MACHINE = enum.auto()  # the loss of the machine


@dataclass
class Snapshot:
    """The lines that begin a new generation, with what has to be done around their writing."""

    lines: list[bytes]
    before: Callable[[], None]  # writes the files that the lines name. It may be called more than once
    after: Callable[[Generation], None]  # is called once the new generation is the truth


class LedgerWriter:
    """Writes one driver's generations: a growing file for each in a folder, and a segment for each batch on S3.

    One thread may append while another commits. A commit that has failed can be repeated.
    """

    def __init__(self, ledger: Ledger, claim: Claim) -> None:
        self.ledger = ledger
        self.files = ledger.files
        self.claim = claim
        self.generation = Generation(epoch=claim.epoch, number=0)
        self.segments = 0  # in this generation
        self._queue: deque[bytes | Snapshot] = deque()
        # A write that seemed to fail may yet land, so its lines are kept here, and its next try is exactly the same.
        self._batch: list[bytes] = []
        self._lines_written = 0  # in this generation
        self._lines_in_head = 0
        self._written_at = 0.0
        self._synced_at = 0.0
        self._head_written_at = 0.0
        self._descriptor: int | None = None  # of the growing file

    def append(self, item: bytes | Snapshot) -> None:
        """Queue a record's line or a snapshot for the next commit. The first item must be a snapshot."""
        self._queue.append(item)

    def commit(self, safety: Safety = Safety.SOON) -> None:
        """Write what has been queued so far, as safely as is asked. On S3, `Safety.SOON` may put the write off.

        This also syncs the file and updates the head when those are due. Raises StoreError if a write fails, and
        ClaimLost if another driver has taken over.
        """
        may_wait = safety is Safety.SOON and not self.files.local()
        if not may_wait or time.monotonic() - self._written_at > S3_DELAY:
            self._write_queued()
        head_is_behind = self._lines_written > self._lines_in_head
        head_is_due = head_is_behind and time.monotonic() - self._head_written_at > HEAD_EVERY
        # The head must not count lines that a power loss could still take away.
        if head_is_due or safety is Safety.MACHINE or time.monotonic() - self._synced_at > SYNC_EVERY:
            self._sync()
        if head_is_due:
            self._write_head(self.generation, self._lines_written)

    def close(self) -> None:
        """Close the generation's file, if one is open."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _write_queued(self) -> None:
        """Write any batch that a failed commit left, and then the items that are in the queue at this moment.

        Items that another thread appends meanwhile wait for the next commit.
        """
        items_left = len(self._queue)
        while items_left or self._batch:
            self.claim.check()
            if self._batch:
                self._write_batch()
            elif isinstance(self._queue[0], Snapshot):
                self._begin_generation(self._queue[0])
                self._queue.popleft()
                items_left -= 1
            else:
                self._fill_batch(items_left)
                items_left -= len(self._batch)
                self._write_batch()

    def _fill_batch(self, max_lines: int) -> None:
        """Move up to `max_lines` lines from the queue into the empty batch, with numbers and checksums.

        This stops early at a queued snapshot.
        """
        for number in range(self._lines_written, self._lines_written + max_lines):
            item = self._queue[0]
            if isinstance(item, Snapshot):
                break
            self._batch.append(add_checksum(item, number))
            self._queue.popleft()

    def _begin_generation(self, snapshot: Snapshot) -> None:
        """Write a snapshot and a second copy for repairs, and make its generation the one that records are added to."""
        self._sync()
        snapshot.before()
        generation = Generation(epoch=self.claim.epoch, number=self.generation.number + 1)
        data = b"".join(add_checksum(line, number) for number, line in enumerate(snapshot.lines))
        for name in (generation.segment(0), generation.spare):
            self.files.write(self.ledger.path(name), data)
        self._write_head(generation, len(snapshot.lines))
        self.claim.check()  # a driver that has taken over may need the files that `after` deletes
        self.close()
        self.generation = generation
        self.segments = 1
        self._lines_written = len(snapshot.lines)
        snapshot.after(generation)

    def _write_head(self, generation: Generation, lines: int) -> None:
        self.ledger.write_head(Head(generation=generation, lines=lines))
        self._lines_in_head = lines
        self._head_written_at = time.monotonic()

    def _write_batch(self) -> None:
        """Append the batch to the generation's file in a folder, or store it as the next segment on S3."""
        data = b"".join(self._batch)
        local_file = self.files.local(self.ledger.path(self.generation.segment(0)))
        if local_file:
            with disk_errors(local_file):
                if self._descriptor is None:
                    self._descriptor = os.open(local_file, os.O_WRONLY | os.O_APPEND)
                _append_all_or_nothing(self._descriptor, data)
        else:
            self.files.write(self.ledger.path(self.generation.segment(self.segments)), data)
            self.segments += 1
        self._lines_written += len(self._batch)
        self._batch = []
        self._written_at = time.monotonic()

    def _sync(self) -> None:
        """Force the lines that were appended since the last sync onto the disk."""
        if self._descriptor is not None and self._written_at > self._synced_at:
            with disk_errors(self.files.address(self.ledger.folder)):
                platforms.fsync(self._descriptor)
            self._synced_at = time.monotonic()


def _append_all_or_nothing(descriptor: int, data: bytes) -> None:
    """Append to a file. After an error, cut it back, so that no later record follows half a record."""
    size_before = os.fstat(descriptor).st_size
    try:
        while data:
            written = os.write(descriptor, data)
            data = data[written:]
    except OSError:
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, size_before)
        raise
