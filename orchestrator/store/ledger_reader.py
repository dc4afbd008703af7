"""Reads a ledger, and follows it while it grows.

A "generation" is a snapshot with the records that follow it, in files called "segments". Only the newest one counts.
The "head" is a small file that names that generation, and says how many lines it has at least.
"""

import io
import json

from orchestrator.core import records, snapshot
from orchestrator.core.encoding import decode
from orchestrator.core.errors import StoreDamaged
from orchestrator.core.history import History
from orchestrator.store.ledger import Generation, Head, Ledger, generation_of, newest_generation, segments, verify_line
from orchestrator.store.ledger_secrets import StoredSecrets
from orchestrator.store.migrations import format1

MAX_RETRIES = 20  # against a driver that replaces the files while they are read


class LedgerReader:
    """Builds a sweep's history from its ledger. Each `read` takes in only what is new.

    Attributes:
        names: The size of each ledger file at the last read, by its name.
        garbage: Names within the sweep's folder that its driver meant to delete, and may not have.
        trial_lines: With `keep_lines`, the snapshot's line for each trial that has not changed since.
    """

    def __init__(self, ledger: Ledger, keep_lines: bool = False) -> None:
        self.ledger = ledger
        self.names: dict[str, int] = {}
        self._keep_lines = keep_lines
        self._secrets = StoredSecrets()
        self._reset()

    def _reset(self) -> None:
        """Forget all that has been read."""
        self.history = History()
        self.generation: Generation | None = None
        self.garbage: list[str] = []
        self.trial_lines: dict[str, bytes] = {}
        self._lines_read = 0
        self._snapshot_lines = 1  # only the header, until that says how many there are
        self._offsets: dict[str, int] = {}  # the bytes that have been read of each segment

    @property
    def is_format1(self) -> bool:
        """Whether the ledger that was read is in format 1."""
        return bool(self.names) and not self.generation

    @property
    def is_compact(self) -> bool:
        """Whether the ledger is one snapshot, without later records or files of older generations."""
        has_later_records = self._lines_read > self._snapshot_lines
        return not has_later_records and all(generation_of(name) == self.generation for name in self.names)

    def read(self) -> History:
        """Return the history as it is now. It is the same object for as long as the generation lasts.

        A driver that replaces the files makes them look damaged. So StoreDamaged is raised only once the damage has
        been seen twice and the files have stayed the same.
        """
        failures = 0
        while True:
            try:
                self._catch_up()
                return self.history
            except StoreDamaged:
                self._reset()
                failures += 1
                if failures > MAX_RETRIES:
                    raise
                if failures > 1 and self.names.keys() == self.ledger.listing().keys():
                    raise

    def _catch_up(self) -> None:
        """Apply what has been added since the last read, or start over if there is a new generation."""
        # The head is read before the listing, since it is written after the files that it speaks of. It is checked
        # only when reading from scratch.
        head = None if self.generation else self.ledger.read_head()
        self.names = self.ledger.listing()
        newest = newest_generation(self.names)
        self._check_listing(head, newest)
        if newest != self.generation or not newest:  # format 1 has no generation, and is read whole each time
            self._reset()
            self.generation = newest
        if newest:
            self._read_generation(newest, head)
        else:
            format1.read_without_logs(self.ledger, self.names, self.history)

    def _check_listing(self, head: Head | None, newest: Generation | None) -> None:
        """Raise StoreDamaged if a whole generation is missing, or if the two formats are mixed."""
        ledger = self.ledger
        if head and (not newest or newest < head.generation):
            raise ledger.damage(ledger.path(head.generation.segment(0)), "is missing")
        if not self.names and ledger.has_trials():
            raise ledger.damage(ledger.folder, "is missing, and the trials' files are still there")
        if ledger.is_mixed(self.names):
            raise ledger.damage(ledger.folder, "has files in format 1 that were written after its migration")

    def _read_generation(self, generation: Generation, head: Head | None) -> None:
        """Apply a generation's unread lines. Raise StoreDamaged if it has fewer than its snapshot or the head says."""
        ledger = self.ledger
        segment_names = self._segment_names(generation)
        last_segment = segment_names[-1]
        unread = {}
        for name in segment_names:
            offset = self._offsets.get(name, 0)
            if self.names[name] > offset:
                unread[name] = offset
        for name, data in zip(unread, ledger.fetch(unread), strict=True):
            if data is None:
                raise ledger.damage(ledger.path(name), "is missing")
            self._read_segment(name, data, may_be_torn=name == last_segment)

        expected_lines = self._snapshot_lines
        if head and head.generation == generation:
            expected_lines = max(expected_lines, head.lines)
        if self._lines_read < expected_lines:
            problem = f"ends after line {self._lines_read:,} of at least {expected_lines:,}"
            raise ledger.damage(ledger.path(last_segment), problem)

    def _segment_names(self, generation: Generation) -> list[str]:
        """Return the names of a generation's segments in order. Raise StoreDamaged if it has none, or has a gap."""
        names_by_index = segments(self.names, generation)
        for index in range(max(len(names_by_index), 1)):
            if index not in names_by_index:
                raise self.ledger.damage(self.ledger.path(generation.segment(index)), "is missing")
        return list(names_by_index.values())

    def _read_segment(self, name: str, data: bytes, may_be_torn: bool) -> None:
        """Verify and apply the lines in `data`, which is the unread part of a segment.

        `may_be_torn` allows an unfinished last line, which is left for the next read. Any other bad line raises
        StoreDamaged.
        """
        may_hold_secrets = self._secrets.may_be_in(data)
        for line in io.BytesIO(data):
            if may_be_torn and not line.endswith(b"\n"):
                return  # it was cut off by a kill or a power loss, or is still being written
            offset = self._offsets.get(name, 0)
            verified = verify_line(line)
            if not verified:
                raise self.ledger.damage(self.ledger.path(name), f"fails its checksum at byte {offset:,}")
            number, content = verified
            if number != self._lines_read:
                raise self.ledger.damage(self.ledger.path(name), f"has lost or repeated lines at byte {offset:,}")
            if may_hold_secrets:
                content = self._secrets.hide(content)
            if number == 0:
                self._apply_header(content)
            elif number < self._snapshot_lines:
                self._apply_snapshot_line(content)
            else:
                self._apply_record(content)
            self._offsets[name] = offset + len(line)
            self._lines_read += 1

    def _apply_header(self, line: bytes) -> None:
        header = json.loads(line)
        self._snapshot_lines = header["lines"]
        self.history.count = header["records"]
        self.garbage = header["garbage"]

    def _apply_snapshot_line(self, line: bytes) -> None:
        trial_id = snapshot.restore(self.history, line)
        if trial_id and self._keep_lines:
            self.trial_lines[trial_id] = line

    def _apply_record(self, line: bytes) -> None:
        """Apply a record that follows the snapshot, and note what it means for `trial_lines` and `garbage`."""
        record = decode(line)
        assert not isinstance(record, records.Seal)
        self.history.apply(record)
        self.trial_lines.pop(getattr(record, "id", ""), None)
        if isinstance(record, records.Drop):
            self.garbage.append(f"trials/{record.id}/checkpoints/{record.name}")
        elif isinstance(record, records.Refresh):  # its checkpoints move to an archive
            self.garbage = [name for name in self.garbage if not name.startswith(f"trials/{record.id}/")]
