"""Reads all that is intact in a damaged generation of a ledger, and says where records are lost.

A "generation" is a snapshot with the records that follow it. Its lines are numbered from 0, and line 0 is a header that
says how many of them belong to the snapshot.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator

from orchestrator.core import records, snapshot
from orchestrator.core.encoding import decode
from orchestrator.core.errors import StoreDamaged
from orchestrator.core.history import History
from orchestrator.core.records import Record
from orchestrator.store.ledger import Generation, Ledger, intact_lines, segments
from orchestrator.store.migrations.format1 import Gap

SNAPSHOT_LINE_STARTS = (b'{"kind":"past ', b'{"kind":"snapshot"')
TAIL_BYTES = 4096  # of the last file, in which the number of its last line is looked for
_LAST_LINE_NUMBER = re.compile(rb',"line":(\d+),"crc":"[^\n]*\n[^\n]*\Z')


class DamagedGeneration:
    """The intact lines of one generation, from its segments and the spare copy of its snapshot.

    Attributes:
        notes: Sentences for the user about losses that belong to no single gap.
    """

    def __init__(self, ledger: Ledger, generation: Generation, names: Iterable[str]) -> None:
        """Read the generation's intact lines, and work out how long it and its snapshot were.

        `names` are all the ledger's files.
        """
        self.notes: list[str] = []
        self._ledger = ledger
        self._generation = generation
        file_names = [generation.spare, *segments(names, generation).values()]
        self._contents = [data or b"" for data in ledger.fetch(dict.fromkeys(file_names, 0))]
        self._lines = {number: line for data in self._contents for number, line in intact_lines(data)}

        self._intact_snapshot = {
            number for number, line in self._lines.items() if line.startswith(SNAPSHOT_LINE_STARTS)
        }
        if 0 in self._lines:
            header = json.loads(self._lines[0])
            self._snapshot_length = header["lines"]
            self._records_in_snapshot = header["records"]
        else:  # the header is lost, so the snapshot is taken to end with its last intact line
            self._snapshot_length = max(self._intact_snapshot, default=0) + 1
            self._records_in_snapshot = 0

        intact_count = len(self._intact_snapshot | {0})  # no trial is lost with the header
        lost_count = self._snapshot_length - intact_count
        if lost_count:
            self.notes.append(
                f"{lost_count:,} lines of the snapshot are lost in both copies. Their trials have to run again."
            )
        self._length = self._original_length()

    def restore_snapshot(self, history: History) -> None:
        """Fill an empty history with what is left of the snapshot."""
        for number in sorted(self._intact_snapshot):
            snapshot.restore(history, self._lines[number])
        history.count = self._records_in_snapshot

    def later_records(self) -> Iterator[Record | Gap]:
        """Yield the records that follow the snapshot, with one Gap for each run of lost lines."""
        for number in range(self._snapshot_length, self._length):
            if number in self._lines:
                record = decode(self._lines[number])
                assert not isinstance(record, records.Seal)
                yield record
            elif number - 1 in self._lines or number == self._snapshot_length:  # the first of a run of lost lines
                yield self._gap_from(number)

    def _original_length(self) -> int:
        """Return how many lines the generation is known to have had, by its lines and by the ledger's head.

        If the head names a newer generation, this also adds a note that the newest files are gone.
        """
        length = max(self._lines, default=0) + 1
        with contextlib.suppress(StoreDamaged):
            head = self._ledger.read_head()
            if head and head.generation > self._generation:
                self.notes.append("The newest ledger files are gone, so the sweep is as it was at an earlier time.")
            if head and head.generation == self._generation:
                length = max(length, head.lines)
        # A damaged last line may still show its number. That can be damaged too, so it adds at most one line.
        last_number = _LAST_LINE_NUMBER.search(self._contents[-1][-TAIL_BYTES:])
        if last_number and int(last_number[1]) >= length:
            length += 1
        return length

    def _gap_from(self, first_lost: int) -> Gap:
        """Return the Gap for the run of lost lines that begins with this one."""
        next_intact = next((number for number in range(first_lost, self._length) if number in self._lines), None)
        loss = f"has lost {next_intact - first_lost:,} records" if next_intact else "has lost its latest records"
        is_single_line = first_lost + 1 in self._lines or first_lost + 1 == self._length
        return Gap(
            file=self._ledger.folder,
            problem=f"{loss}, from line {first_lost + 1:,} on",
            text=self._damaged_text(first_lost) if is_single_line else b"",
        )

    def _damaged_text(self, number: int) -> bytes:
        """Return the line that bears this number though it fails its checksum, or nothing if there is none."""
        for data in self._contents:
            match = re.search(rb'[^\n]*,"line":%d,"crc[^\n]*\n' % number, data)
            if match:
                return match[0]
        return b""
