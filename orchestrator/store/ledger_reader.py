"""Reads a ledger, and follows it while it grows."""

import io
import json

from orchestrator.core import records, snapshot
from orchestrator.core.encoding import decode
from orchestrator.core.errors import StoreDamaged
from orchestrator.core.history import History
from orchestrator.store.ledger import Generation, Ledger, generation_of, newest_generation, segments, verified
from orchestrator.store.migrations import format1

TRIES = 20  # against a driver that replaces the files while they are read


class LedgerReader:
    def __init__(self, ledger: Ledger, keep_lines: bool = False) -> None:
        self.ledger, self._keep_lines = ledger, keep_lines
        self.names: dict[str, int] = {}  # of all files, with their sizes
        self._forget()

    def _forget(self) -> None:
        self.history = History()
        self.generation: Generation | None = None
        self.garbage: list[str] = []  # what its driver may not have come to delete
        self.trial_lines: dict[str, bytes] = {}  # of the trials that have not changed since the snapshot
        self._lines, self._snapshot_lines, self._offsets = 0, 1, dict[str, int]()

    @property
    def is_old(self) -> bool:
        """Whether it is in format 1."""
        return bool(self.names) and not self.generation

    @property
    def is_compact(self) -> bool:
        return self._lines <= self._snapshot_lines and all(generation_of(x) == self.generation for x in self.names)

    def read(self) -> History:
        """The same object for as long as the generation lasts."""
        tries = 0
        while True:
            try:
                self._catch_up()
                return self.history
            except StoreDamaged:
                self._forget()
                if (tries := tries + 1) > TRIES or (tries > 1 and self.names.keys() == self.ledger.listing().keys()):
                    raise

    def _catch_up(self) -> None:
        ledger = self.ledger
        head = None if self.generation else ledger.read_head()  # first, since it is written last
        self.names = ledger.listing()
        newest = newest_generation(self.names)
        if head and (not newest or newest < head.generation):
            raise ledger.damage(ledger.path(head.generation.segment(0)), "is missing")
        if not self.names and ledger.has_trials():
            raise ledger.damage(ledger.folder, "is missing, and the trials' files are still there")
        if ledger.is_mixed(self.names):
            raise ledger.damage(ledger.folder, "has files of an earlier release that came after its migration")
        if newest != self.generation or not newest:
            self._forget()
            self.generation = newest
        if not newest:
            return format1.skim(ledger, self.names, self.history)
        found = segments(self.names, newest)
        if (lost := next((x for x in range(len(found) or 1) if x not in found), None)) is not None:
            raise ledger.damage(ledger.path(newest.segment(lost)), "is missing")
        starts = {x: self._offsets.get(x, 0) for x in found.values() if self.names[x] > self._offsets.get(x, 0)}
        last = found[len(found) - 1]
        for name, data in zip(starts, ledger.fetch(starts), strict=True):
            if data is None:
                raise ledger.damage(ledger.path(name), "is missing")
            self._take(name, data, may_be_torn=name == last)
        expected = max(self._snapshot_lines, head.lines if head and head.generation == newest else 0)
        if self._lines < expected:
            raise ledger.damage(ledger.path(last), f"ends after line {self._lines:,} of at least {expected:,}")
        return None

    def _take(self, name: str, data: bytes, may_be_torn: bool) -> None:
        for line in io.BytesIO(data):
            if may_be_torn and not line.endswith(b"\n"):
                return  # cut off by a kill or a power loss, or still being written
            offset, found = self._offsets.get(name, 0), verified(line)
            if not found or found[0] != self._lines:
                what = "has lost or repeated lines" if found else "fails its checksum"
                raise self.ledger.damage(self.ledger.path(name), f"{what} at byte {offset:,}")
            self._apply(found[1])
            self._offsets[name], self._lines = offset + len(line), self._lines + 1

    def _apply(self, line: bytes) -> None:
        if not self._lines:
            header = json.loads(line)
            self._snapshot_lines, self.history.count, self.garbage = (
                header["lines"],
                header["records"],
                header["garbage"],
            )
        elif self._lines < self._snapshot_lines:
            if (trial := snapshot.restore(self.history, line)) and self._keep_lines:
                self.trial_lines[trial] = line
        else:
            record = decode(line)
            assert not isinstance(record, records.Seal)
            self.history.apply(record)
            self.trial_lines.pop(getattr(record, "id", ""), None)
            if isinstance(record, records.Drop):
                self.garbage.append(f"trials/{record.id}/checkpoints/{record.name}")
            elif isinstance(record, records.Refresh):  # its checkpoints' names will be used again
                self.garbage = [x for x in self.garbage if not x.startswith(f"trials/{record.id}/")]
