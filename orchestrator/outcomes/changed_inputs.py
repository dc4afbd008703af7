"""Finds what has changed among the things that trials have read, and leaves out what trials wrote themselves.

Whether a path is an input cannot be told from one trial: the first downloads a data set, and the others only read it.
So it is decided from all "peers", which are the stored trials that ran the same program.
"""

import bisect
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from orchestrator.core.reads import ABSENT, Ranges, Read, ReadTable, merge_ranges
from orchestrator.core.trial_record import TrialRecord
from orchestrator.trial.dependencies.present import Present


class Change(NamedTuple):
    """A difference between what a trial read and what it would read today."""

    read: Read
    name: str  # of the variable or the path that differs. In a listing, that is an entry of the folder
    verb: str  # what has happened to it, such as "changed"


class Peers:
    """The stored trials of one program, and the paths that are their outputs."""

    def __init__(self, table: ReadTable, trials: Sequence[TrialRecord]) -> None:
        self.table = table
        self.trials = trials
        self.rows = merge_ranges(rows for trial in trials for rows in trial.reads)
        self._written: dict[str, list[int]] = {}  # the rows that say so, by path
        self._made: set[str] = set()
        self._unseen_writes: dict[str, list[int]] = {}  # likewise, with a row for each version of the file
        for number, read in self.numbered_reads():
            if read.kind == "output":
                self._written.setdefault(read.name, []).append(number)
            elif read.kind == "made":
                self._made.add(read.name)
            elif read.kind == "changed":
                self._unseen_writes.setdefault(read.name, []).append(number)

    def numbered_reads(self) -> Iterator[tuple[int, Read]]:
        """Yield each row that some peer has, with its number."""
        for start, stop in self.rows:
            yield from enumerate(self.table.rows[start:stop], start)

    def is_output(self, name: str) -> bool:
        """Tell whether trials write to a path."""
        if name in self._written:
            return True
        if name not in self._unseen_writes:
            return False
        return self.was_made(name) or name in self._always_rewritten

    def was_made(self, name: str) -> bool:
        """Tell whether a path, or a folder above it, came into being while a trial ran."""
        while name and name not in self._made:
            name = name.rpartition("/")[0]
        return bool(name)

    def writers(self, name: str) -> list[TrialRecord]:
        """Return the trials that were seen to write a path."""
        rows = self._written.get(name, ())
        return [trial for trial in self.trials if any(has_row(trial.reads, row) for row in rows)]

    @cached_property
    def _always_rewritten(self) -> set[str]:
        """The files that native code writes: each changed more than once, and during every trial that read it.

        A file that the user edits during a run changes once, or stays as it is during some other trial.
        """
        names = {name for name, rows in self._unseen_writes.items() if len(rows) > 1}
        for number, read in self.numbered_reads():
            if read.kind in ("file", "module", "object") and read.name in names:
                readers = (trial for trial in self.trials if has_row(trial.reads, number))
                changes = self._unseen_writes[read.name]
                if any(not any(has_row(reader.reads, row) for row in changes) for reader in readers):
                    names.remove(read.name)
        return names


class ChangedInputs:
    """Compares the reads of some peers with the present, as seen from one place. It looks at each row only once."""

    def __init__(self, peers: Peers, present: Present) -> None:
        self._peers = peers
        self._present = present
        self._checked: Ranges = []
        self._changes: dict[int, list[Change]] = {}  # by row
        self._changed_outputs: dict[int, Read] = {}  # by row

    def of(self, trial: TrialRecord) -> list[Change]:
        """Return the changes that make a trial stale.

        A file that another trial wrote, such as a cache of prepared data, stands for that trial's inputs. So once the
        file is gone or different, a change to those counts too.
        """
        changes = self._direct_changes(trial)
        for number, read in list(self._changed_outputs.items()):
            if not changes and has_row(trial.reads, number):
                writers = self._peers.writers(read.name)
                if trial not in writers:
                    changes = [change for writer in writers for change in self._direct_changes(writer)]
                    if not changes and self._was_rebuilt(read, trial, writers):
                        changes = [Change(read=read, name=read.name, verb="changed")]
        return changes

    def _was_rebuilt(self, read: Read, reader: TrialRecord, writers: list[TrialRecord]) -> bool:
        """Tell whether a stale trial has run again since another read its file, and has written that differently."""
        reruns = [writer for writer in writers if writer.archived_sweeps and writer.spans]
        is_newer = any(writer.spans[0].start > reader.last_heard for writer in reruns)
        return is_newer and self._present.of(read).content != ABSENT

    def _direct_changes(self, trial: TrialRecord) -> list[Change]:
        self._check(trial.reads)
        changes = [change for row in self._changed_rows(trial.reads) for change in self._changes[row]]
        if not any(change.read.kind == "listing" for change in changes):
            return changes
        # A file that is missing from a listing, and that the trial then read, was fetched by the trial.
        names_read = {read.name for read in self._peers.table.select(trial.reads) if read.kind == "file"}
        return [change for change in changes if change.verb != "added" or change.name not in names_read]

    def _changed_rows(self, ranges: Ranges) -> list[int]:
        if sum(stop - start for start, stop in ranges) < len(self._changes):
            return [row for start, stop in ranges for row in range(start, stop) if row in self._changes]
        return [row for row in self._changes if has_row(ranges, row)]

    def _check(self, ranges: Ranges) -> None:
        """Compare those of these rows with the present that have not been compared yet."""
        rows = self._peers.table.rows
        for start, stop in _without(ranges, self._checked):
            for number in range(start, stop):
                read = rows[number]
                today = self._present.of(read)
                if today is not read or read.kind == "lost":
                    self._note_difference(number, read, today)
            bisect.insort(self._checked, [start, stop])

    def _note_difference(self, number: int, read: Read, today: Read) -> None:
        if read.kind == "listing":
            changes = list(self._listing_changes(read, today))
        elif read.kind != "variable" and self._peers.is_output(read.name):
            changes = []
            if read.content != ABSENT:
                self._changed_outputs[number] = read
        elif read.kind != "variable" and ABSENT in (read.content, today.content) and self._peers.was_made(read.name):
            changes = []
        else:
            changes = [Change(read=read, name=read.name, verb=verb_for(read, today))]
        if changes:
            self._changes[number] = changes

    def _listing_changes(self, read: Read, today: Read) -> Iterator[Change]:
        names_then = set(read.listed_names)
        for entry in sorted(names_then.symmetric_difference(today.listed_names)):
            name = read.listed_path(entry)
            was_listed = entry in names_then
            if name not in self._peers.table.outputs and not (was_listed and self._peers.was_made(name)):
                yield Change(read=read, name=name, verb="removed" if was_listed else "added")


def verb_for(read: Read, today: Read) -> str:
    """Return what has happened to a module, a file or a variable."""
    if today.content == ABSENT:
        return "removed"
    return "created" if read.content == ABSENT else "changed"


def has_row(ranges: Ranges, row: int) -> bool:
    """Tell whether one of some ordered ranges holds a row."""
    index = bisect.bisect_right(ranges, row, key=lambda pair: pair[0])
    return index > 0 and row < ranges[index - 1][1]


def _without(ranges: Ranges, excluded: Ranges) -> list[tuple[int, int]]:
    """Return the parts of some ranges that other, ordered ones do not cover."""
    parts = []
    for start, stop in ranges:
        index = bisect.bisect_right(excluded, start, key=lambda pair: pair[1])
        while start < stop:
            has_next = index < len(excluded)
            next_start, next_stop = excluded[index] if has_next else (stop, stop)
            if start < next_start:
                parts.append((start, min(next_start, stop)))
            start = next_stop
            index += 1
    return parts
