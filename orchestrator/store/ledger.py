"""Names and checks the ledger's files: numbered lines with checksums, in generations that begin with a snapshot.

The newest generation is the truth. Each driver begins one of its own, so a driver that has lost its claim adds nothing.

An "epoch" is the number of a driver's claim, its lock on the sweep. A generation's files are its "segments", and the
"head" is a small file that says how many lines there must be. Format 1 is the older layout, without generations.
"""

import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from orchestrator.core.encoding import to_json
from orchestrator.core.errors import StoreDamaged
from orchestrator.store.backends.protocol import Files

FILE_NAME = re.compile(r"(?P<epoch>\d{6,})-(?P<number>\d{6,})-(?:(?P<segment>\d{6,})\.jsonl|spare)")
FORMAT1_FILE_NAME = re.compile(r"\d{6}-\d{8}\.jsonl")  # an epoch and a segment
HEAD_FILE = "head.json"
FORMAT_FILE = "format.json"
PER_TRIAL_FOLDERS = ("metrics", "trials")  # a sweep's folders that have a subfolder for each trial
READ_THREADS = 16

_LINE_START = re.compile(rb'\{"kind":')
_LINE_END = re.compile(rb',"line":\d+,"crc":"[0-9a-f]{8}"\}')
_CHECKSUM_SUFFIX = b',"crc":"%08x"}\n'
_CHECKSUM_SUFFIX_LENGTH = len(_CHECKSUM_SUFFIX % 0)


class Generation(NamedTuple):
    """A snapshot with the records that follow it. A newer generation compares as greater."""

    epoch: int  # of the claim that its driver held
    number: int  # among that driver's generations, from 1

    def segment(self, index: int) -> str:
        """Return the name of one of its files. Segment 0 begins with the snapshot."""
        return f"{self.epoch:06d}-{self.number:06d}-{index:06d}.jsonl"

    @property
    def spare(self) -> str:
        """The name of a second copy of its snapshot, which only a repair reads."""
        return f"{self.epoch:06d}-{self.number:06d}-spare"


class Head(NamedTuple):
    """How far the ledger is known to have come. Without this, a lost file would pass for a shorter history."""

    generation: Generation
    lines: int


def generation_of(name: str) -> Generation | None:
    """Return the generation to which a ledger file belongs, or None if the name is not one of format 2."""
    match = FILE_NAME.fullmatch(name)
    if not match:
        return None
    return Generation(epoch=int(match["epoch"]), number=int(match["number"]))


def epoch_of(name: str) -> int:
    """Return the epoch of the driver that wrote a ledger file, in either format."""
    return int(name.partition("-")[0])


def newest_generation(names: Iterable[str]) -> Generation | None:
    """Return the newest generation among these ledger files, or None if none of them is in format 2."""
    generations = (generation_of(name) for name in names)
    return max((generation for generation in generations if generation), default=None)


def segments(names: Iterable[str], generation: Generation) -> dict[int, str]:
    """Return the names of one generation's segments, by their index and in that order."""
    names_by_index = {}
    for name in names:
        match = FILE_NAME.fullmatch(name)
        if match and match["segment"] and generation_of(name) == generation:
            names_by_index[int(match["segment"])] = name
    return dict(sorted(names_by_index.items()))


def add_checksum(line: bytes, number: int) -> bytes:
    """Add two keys to a line of JSON: its number, and then a checksum of all the bytes before that key."""
    unclosed = line[:-2]  # without the closing brace and the newline
    body = b'%b,"line":%d' % (unclosed, number)
    return body + _CHECKSUM_SUFFIX % zlib.crc32(body)


def verify_line(line: bytes) -> tuple[int, bytes] | None:
    """Undo `add_checksum`. Return the line's number and its content, or None if it is damaged or lacks its newline."""
    body = line[:-_CHECKSUM_SUFFIX_LENGTH]
    if line[-_CHECKSUM_SUFFIX_LENGTH:] != _CHECKSUM_SUFFIX % zlib.crc32(body):
        return None
    unclosed, _, number = body.rpartition(b',"line":')
    if not number.isdigit():
        return None
    return int(number), unclosed + b"}\n"


def intact_lines(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the content of every intact line in a damaged file.

    The damage may have hit a newline, so lines are found by how they begin and end.
    """
    consumed = 0
    for end in _LINE_END.finditer(data):
        for start in _LINE_START.finditer(data, consumed, end.start()):
            verified = verify_line(data[start.start() : end.end()] + b"\n")
            if verified:
                consumed = end.end()
                yield verified
                break


class Ledger:
    """The ledger files of one sweep. `LedgerReader` and `LedgerWriter` give meaning to their lines."""

    def __init__(self, files: Files, sweep: str) -> None:
        self.files = files
        self.sweep = sweep
        self.folder = f"{sweep}/ledger"
        self.head = f"{sweep}/{HEAD_FILE}"

    def exists(self) -> bool:
        """Tell whether the sweep has a ledger, or has files that show that it had one."""
        return bool(self.listing() or self.files.read(self.head) or self.has_trials())

    def has_trials(self) -> bool:
        """Tell whether the sweep has files of trials, which a ledger must have named."""
        return any(self.files.list(f"{self.sweep}/{folder}") for folder in PER_TRIAL_FOLDERS)

    def listing(self) -> dict[str, int]:
        """Return the size of each ledger file in either format, by its name."""
        sizes = self.files.list(self.folder)
        return {
            name: size for name, size in sizes.items() if FILE_NAME.fullmatch(name) or FORMAT1_FILE_NAME.fullmatch(name)
        }

    def is_mixed(self, names: Collection[str]) -> bool:
        """Tell whether an old release wrote ledger files in format 1 after the sweep was migrated to format 2.

        `names` are the ledger's files. Format 1 files that the migration merely has not deleted yet do not count: those
        have an epoch below the newest generation's, and the sweep's format file no longer says 1.
        """
        format1_epochs = [epoch_of(name) for name in names if FORMAT1_FILE_NAME.fullmatch(name)]
        if not format1_epochs:
            return False
        newest = newest_generation(names)
        if not newest:
            return False
        if max(format1_epochs) >= newest.epoch:
            return True
        declared_format = json.loads(self.files.read(f"{self.sweep}/{FORMAT_FILE}") or "{}")
        return declared_format == {"version": 1}

    def path(self, name: str) -> str:
        """Return a ledger file's name within the store."""
        return f"{self.folder}/{name}"

    def damage(self, path: str, problem: str) -> StoreDamaged:
        """Return the error that says what is wrong with a file. `problem` ends the sentence, as in "is missing"."""
        return StoreDamaged(f"{self.files.address(path)} {problem}", self.files.address(self.sweep))

    def fetch(self, offsets: dict[str, int]) -> list[bytes | None]:
        """Read each named ledger file from its offset on, in parallel. A file that is gone gives None."""
        if len(offsets) < 2:
            return [self.files.read(self.path(name), offset) for name, offset in offsets.items()]
        paths = [self.path(name) for name in offsets]
        with ThreadPoolExecutor(READ_THREADS) as pool:
            return list(pool.map(self.files.read, paths, offsets.values()))

    def read_head(self) -> Head | None:
        """Return the stored head, or None if there is none. Raises StoreDamaged."""
        data = self.files.read(self.head)
        if data is None:
            return None
        verified = verify_line(data)
        if not verified:
            raise self.damage(self.head, "fails its checksum")
        line_count, content = verified
        return Head(generation=Generation(*json.loads(content)["generation"]), lines=line_count)

    def write_head(self, head: Head) -> None:
        """Store the head as one line, whose line number stands for the number of lines in the generation."""
        line = to_json({"kind": "head", "generation": head.generation}).encode() + b"\n"
        self.files.write(self.head, add_checksum(line, head.lines))

    def last_epoch(self) -> int:
        """Return the highest epoch in the ledger. A new claim must exceed it, even if the old claims were deleted."""
        try:
            head = self.read_head()
        except StoreDamaged:
            head = None
        epochs = [epoch_of(name) for name in self.listing()]
        if head:
            epochs.append(head.generation.epoch)
        return max(epochs, default=0)
