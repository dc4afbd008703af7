"""The ledger's files: numbered lines with checksums, in generations that each begin with a snapshot.

The newest generation is the truth. Each driver begins one of its own, so a driver that has lost its claim adds nothing.
"""

import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from orchestrator.core.encoding import to_json
from orchestrator.core.errors import StoreDamaged
from orchestrator.store.backends.files import Files

NAME = re.compile(r"(\d{6,})-(\d{6,})-(?:(\d{6,})\.jsonl|spare)")
OLD_NAME = re.compile(r"(\d{6})-(\d{8})\.jsonl")  # format 1
OLD_FORMAT = {"version": 1}
_END = re.compile(rb',"line":(\d+),"crc":"([0-9a-f]{8})"\}')
_START = re.compile(rb'\{"kind":')


class Generation(NamedTuple):
    epoch: int
    number: int

    def segment(self, index: int) -> str:
        return f"{self.epoch:06d}-{self.number:06d}-{index:06d}.jsonl"

    @property
    def spare(self) -> str:
        """A second copy of its snapshot, which only a repair reads."""
        return f"{self.epoch:06d}-{self.number:06d}-spare"


class Head(NamedTuple):
    """The ledger is known to have come at least so far. Without it, a lost file would pass for a shorter history."""

    generation: Generation
    lines: int


def generation_of(name: str) -> Generation | None:
    return Generation(int(found[1]), int(found[2])) if (found := NAME.fullmatch(name)) else None


def newest_generation(names: Iterable[str]) -> Generation | None:
    return max(filter(None, map(generation_of, names)), default=None)


def segments(names: Iterable[str], generation: Generation) -> dict[int, str]:
    found = (match for name in names if (match := NAME.fullmatch(name)) and generation_of(name) == generation)
    return dict(sorted((int(match[3]), match[0]) for match in found if match[3]))


def signed(line: bytes, number: int) -> bytes:
    """Still one JSON object. The checksum is of all that precedes it."""
    body = b'%b,"line":%d' % (line[:-2], number)
    return b'%b,"crc":"%08x"}\n' % (body, zlib.crc32(body))


def verified(line: bytes) -> tuple[int, bytes] | None:
    """The number and the content of a line that is whole, newline included."""
    body = line[:-19]
    if line[-19:] != b',"crc":"%08x"}\n' % zlib.crc32(body):
        return None
    content, _, number = body.rpartition(b',"line":')
    return (int(number), content + b"}\n") if number.isdigit() else None


def whole_lines(data: bytes) -> Iterator[tuple[int, bytes]]:
    """All that are left in a damaged file, also where a newline was hit."""
    done = 0
    for end in _END.finditer(data):
        starts = _START.finditer(data, done, end.start())
        if found := next(filter(None, (verified(data[x.start() : end.end()] + b"\n") for x in starts)), None):
            done = end.end()
            yield found


class Ledger:
    def __init__(self, files: Files, sweep: str) -> None:
        self.files, self.sweep = files, sweep
        self.folder, self.head = f"{sweep}/ledger", f"{sweep}/head.json"

    def exists(self) -> bool:
        return bool(self.listing() or self.files.read(self.head) or self.has_trials())

    def has_trials(self) -> bool:
        """Whether the sweep has files that a ledger must have named."""
        return any(self.files.list(f"{self.sweep}/{part}") for part in ("metrics", "trials"))

    def listing(self) -> dict[str, int]:
        return {
            x: size for x, size in self.files.list(self.folder).items() if NAME.fullmatch(x) or OLD_NAME.fullmatch(x)
        }

    def is_mixed(self, names: Collection[str]) -> bool:
        """Whether files of format 1 came after the migration, and are not just left over from it."""
        old = [int(name[:6]) for name in names if OLD_NAME.fullmatch(name)]
        if not old or not (newest := newest_generation(names)):
            return False
        return (
            max(old) >= newest.epoch or json.loads(self.files.read(f"{self.sweep}/format.json") or "{}") == OLD_FORMAT
        )

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def damage(self, name: str, what: str) -> StoreDamaged:
        return StoreDamaged(f"{self.files.address(name)} {what}", self.files.address(self.sweep))

    def fetch(self, starts: dict[str, int]) -> list[bytes | None]:
        """Each of these files, from the byte that is given."""
        if len(starts) < 2:
            return [self.files.read(self.path(name), start) for name, start in starts.items()]
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(self.files.read, map(self.path, starts), starts.values()))

    def read_head(self) -> Head | None:
        if (data := self.files.read(self.head)) is None:
            return None
        if not (found := verified(data)):
            raise self.damage(self.head, "fails its checksum")
        return Head(Generation(*json.loads(found[1])["generation"]), found[0])

    def write_head(self, head: Head) -> None:
        line = to_json({"kind": "head", "generation": head.generation}).encode() + b"\n"
        self.files.write(self.head, signed(line, head.lines))

    def last_epoch(self) -> int:
        """A new claim must outrank it, also when the old claims have been deleted."""
        try:
            head = self.read_head()
        except StoreDamaged:
            head = None
        return max([head.generation.epoch if head else 0, *(int(name.partition("-")[0]) for name in self.listing())])
