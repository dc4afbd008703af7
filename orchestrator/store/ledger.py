"""The ledger: JSON lines in segments that only grow. Each driver writes segments of its own."""

import contextlib
import enum
import math
import os
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from orchestrator.core.errors import StoreError
from orchestrator.core.records import Record, Seal, decode, encode
from orchestrator.store.claim import Claim
from orchestrator.store.files import Files, disk_errors

SEGMENT = re.compile(r"(\d{6})-\d{8}\.jsonl")
S3_DELAY = 1.0  # the most that a record which is not urgent waits for company
SYNC_EVERY = 0.25


class Safety(enum.IntEnum):
    """What committed records must survive."""

    SOON = enum.auto()  # nothing yet: they follow within a moment, provided that commit is called again
    PROCESS = enum.auto()  # the loss of the process, as all do in a folder
    MACHINE = enum.auto()


class LedgerReader:
    """Gives each record once, so it can follow a running sweep."""

    def __init__(self, files: Files, folder: str) -> None:
        self.files, self.folder = files, folder
        self.offsets: dict[str, int] = {}
        self.counts: dict[int, int] = {}  # records read, by epoch
        self._seals: dict[int, int] = {}

    def read(self) -> list[Record]:
        sizes = self.files.list(self.folder)
        names = sorted(name for name in sizes if SEGMENT.fullmatch(name) and sizes[name] > self.offsets.get(name, 0))
        with ThreadPoolExecutor(16) as pool:
            parts = pool.map(lambda name: self.files.read(f"{self.folder}/{name}", self.offsets.get(name, 0)), names)
        found = [(int(name[:6]), x) for name, data in zip(names, parts, strict=True) for x in self._parse(name, data)]
        for _, record in found:
            if isinstance(record, Seal):
                self._seals |= dict.fromkeys(range(record.epoch), 0) | {int(x): n for x, n in record.counts.items()}
        records = []
        for epoch, record in found:
            # What a driver wrote after its successor had read the ledger does not count.
            if self.counts.get(epoch, 0) < self._seals.get(epoch, math.inf):
                self.counts[epoch] = self.counts.get(epoch, 0) + 1
                if not isinstance(record, Seal):
                    records.append(record)
        return records

    def _parse(self, name: str, data: bytes | None) -> Iterator[Record | Seal]:
        for line in (data or b"").splitlines(keepends=True):
            try:
                record = decode(line) if line.strip() else None
            except ValueError:
                if not line.endswith(b"\n") or b"\0" in line:
                    return  # cut off by a kill or a power loss, or still being written
                place = f"{self.files.address(f'{self.folder}/{name}')}, byte {self.offsets.get(name, 0)}"
                raise StoreError(f"The ledger is damaged at {place}. Remove that line to go on without it.") from None
            self.offsets[name] = self.offsets.get(name, 0) + len(line)
            if record:
                yield record


class LedgerWriter:
    """One thread may append while another commits."""

    def __init__(self, reader: LedgerReader, claim: Claim) -> None:
        """`reader` must have read the ledger since the claim was taken."""
        self.files, self.folder, self.claim = reader.files, reader.folder, claim
        self._seal = encode(Seal(claim.epoch, {str(epoch): count for epoch, count in reader.counts.items()}))
        self._waiting: list[bytes] = []
        self._segments = 0
        self._written = self._synced = 0.0
        self._path = self.files.local(self._segment())
        self._descriptor: int | None = None

    def append(self, record: Record) -> None:
        self._waiting.append(encode(record))

    def commit(self, safety: Safety = Safety.SOON) -> None:
        path, lines = self._path, self._waiting[:]
        if lines and (path or safety is not Safety.SOON or time.monotonic() - self._written > S3_DELAY):
            self.claim.check()
            data = self._seal + b"".join(lines)
            if path:
                with disk_errors(path):
                    self._append(path, data)
            else:
                self.files.write(self._segment(), data)
                self._segments += 1
            del self._waiting[: len(lines)]
            self._seal, self._written = b"", time.monotonic()
        due = self._written > self._synced and time.monotonic() - self._synced > SYNC_EVERY
        if (safety is Safety.MACHINE or due) and self._descriptor is not None:
            with disk_errors(path):
                os.fsync(self._descriptor)
            self._synced = time.monotonic()

    def _segment(self) -> str:
        return f"{self.folder}/{self.claim.epoch:06d}-{self._segments:08d}.jsonl"

    def _append(self, path: Path, data: bytes) -> None:
        if self._descriptor is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        size = os.fstat(self._descriptor).st_size
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError:
            with contextlib.suppress(OSError):  # leave no half record for a later one to follow
                os.ftruncate(self._descriptor, size)
            raise

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
