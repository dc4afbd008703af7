"""Defines what a trial has read, and the table in which a sweep keeps each such fact once for all its trials.

A trial may read 100,000 files, and its rivals mostly read the same ones. So a trial holds only ranges of the table's
row numbers.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

Kind = Literal["module", "file", "listing", "object", "variable", "output", "made", "changed", "lost"]
Ranges = list[list[int]]  # pairs of a first row and the row after the last, in order

ABSENT = "absent"  # the content of a file that was not there, and of a variable that was not set
UNKNOWN = "unknown"  # the content of a file that changed before it could be hashed
NAME_SEPARATOR = "\0"


class Read(NamedTuple):
    """One fact about what a trial read or wrote.

    | kind     | Says                                             | `content`         | `detail`                   |
    | -------- | ------------------------------------------------ | ----------------- | -------------------------- |
    | module   | It ran this Python file                          | Its digest        | The digest of its syntax   |
    | file     | It read this file, or looked for it in vain      | Its digest        | Its stamp                  |
    | listing  | It listed this folder                            | The names found   | The glob that it looked by |
    | object   | It was given this s3:// address                  | Its ETags' digest |                            |
    | variable | It asked for this environment variable           | Its digest        |                            |
    | output   | It wrote or removed this path                    |                   |                            |
    | made     | This folder or file came into being while it ran |                   |                            |
    | changed  | Something unseen wrote this file while it ran    |                   | The file's new stamp       |
    | lost     | This row was lost from a damaged ledger          |                   |                            |
    """

    kind: Kind
    name: str  # a variable, an address, or a path from the root of the trial's code, so that a project can move
    content: str = ""
    detail: str = ""
    given: str = ""  # the path as the program gave it, if that was relative or lay outside the root

    @property
    def listed_names(self) -> list[str]:
        """The paths that a listing found, relative to its folder."""
        return self.content.split(NAME_SEPARATOR) if self.content else []

    def listed_path(self, name: str) -> str:
        """Return the path from the root of one of a listing's names."""
        return name if self.name == "." else f"{self.name}/{name}"


LOST = Read(kind="lost", name="")


class ReadTable:
    """The distinct reads of all trials of a sweep. No row is ever removed.

    Attributes:
        rows: The reads, by their number.
        outputs: The name of each path that some trial has written or made.
    """

    def __init__(self) -> None:
        self.rows: list[Read] = []
        self.outputs: set[str] = set()
        self._numbers: dict[Read, int] = {}  # filled on demand, since only a driver looks rows up
        self._numbered_rows = 0

    def add(self, first: int, rows: Iterable[Iterable[str]]) -> None:
        """Append rows from the number `first` on. Any rows that are missing before that were lost."""
        self.reserve(first)
        added = [Read._make(row) for row in rows]
        self.rows[first : first + len(added)] = added
        self.outputs.update(read.name for read in added if read.kind in ("output", "made"))

    def restamp(self, stamps: Iterable[tuple[int, str]]) -> None:
        """Give the files in these rows new stamps."""
        for number, stamp in stamps:
            self.reserve(number + 1)
            self.rows[number] = self.rows[number]._replace(detail=stamp)
        self._numbers = {}
        self._numbered_rows = 0

    def reserve(self, length: int) -> None:
        """Make the table at least this long, so that the numbers of lost rows are never given to other reads."""
        self.rows += [LOST] * (length - len(self.rows))

    def number(self, reads: Iterable[Read]) -> tuple[list[Read], Ranges]:
        """Return those of the reads that the table lacks, and the rows that all will have once those are added."""
        for number in range(self._numbered_rows, len(self.rows)):
            self._numbers[self.rows[number]] = number
        self._numbered_rows = len(self.rows)
        new_reads = []
        numbers = []
        for read in dict.fromkeys(map(self._without_outputs, reads)):
            number = self._numbers.get(read, len(self.rows) + len(new_reads))
            if number >= len(self.rows):
                new_reads.append(read)
            numbers.append(number)
        return new_reads, merge_ranges([number, number + 1] for number in numbers)

    def select(self, ranges: Ranges) -> Iterator[Read]:
        """Yield the reads in these rows."""
        for start, stop in ranges:
            yield from self.rows[start:stop]

    def _without_outputs(self, read: Read) -> Read:
        """Take trials' outputs out of a listing. A folder that each trial adds to would else give a row for each."""
        if read.kind != "listing":
            return read
        names = [name for name in read.listed_names if read.listed_path(name) not in self.outputs]
        return read._replace(content=NAME_SEPARATOR.join(names))


def merge_ranges(ranges: Iterable[list[int]]) -> Ranges:
    """Return the fewest ranges that cover the same rows."""
    merged: Ranges = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return merged
