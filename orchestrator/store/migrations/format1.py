"""Reads a ledger in format 1: plain JSON lines, in segments of each driver's own, with every logged step among them.

An "epoch" numbers one driver's hold on the sweep, and a "segment" is one of its files. A driver that lost the sweep
could go on writing, so each driver's first line is a Seal, which says how many records of each earlier one count.
"""

import io
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from orchestrator.core import records
from orchestrator.core.encoding import decode
from orchestrator.core.history import History
from orchestrator.core.records import Record
from orchestrator.store.backends.disk import disk_errors
from orchestrator.store.ledger import FORMAT1_FILE_NAME, Ledger, epoch_of
from orchestrator.store.ledger_secrets import StoredSecrets

FILES_PER_FETCH = 256
_LOG_LINE = re.compile(rb'\{"kind":"log","step":\d+,"metrics":\{[^\0]*\},"time":[\d.]+,"id":"(?P<id>\w+)"\}\n')


@dataclass
class Gap:
    """A place in a ledger where records are lost."""

    file: str
    problem: str  # ends a sentence that begins with the file, as in "is missing"
    text: bytes = b""  # what stands in the place of the records


class Reader:
    """Iterates over the records that count, with a Gap wherever some are lost.

    With `skip_logs`, each Log comes without its values, which saves parsing most of the ledger.
    """

    def __init__(self, ledger: Ledger, names: Iterable[str], skip_logs: bool = False) -> None:
        self.ledger = ledger
        self.ignored = 0  # the number of records that a driver wrote after its successor had read the ledger
        self._skip_logs = skip_logs
        self._secrets = StoredSecrets()
        self._segments_by_epoch: dict[int, list[str]] = {}
        for name in sorted(names):
            if FORMAT1_FILE_NAME.fullmatch(name):
                self._segments_by_epoch.setdefault(epoch_of(name), []).append(name)

    def __iter__(self) -> Iterator[Record | Gap]:
        sealed_counts = self._sealed_counts()
        for epoch in sorted(self._segments_by_epoch.keys() | sealed_counts.keys()):
            yield from self._read_epoch(epoch, sealed_counts.get(epoch))

    def apply_to(self, history: History) -> Iterator[Record]:
        """Apply each record to the history, and then yield it. Raise StoreDamaged at a gap."""
        for item in self:
            if isinstance(item, Gap):
                raise self.ledger.damage(item.file, item.problem)
            try:
                history.apply(item)
            except (LookupError, TypeError):
                raise self.ledger.damage(self.ledger.folder, f"has no place for {item}") from None
            yield item

    def _sealed_counts(self) -> dict[int, int]:
        """Return, by epoch, how many of a driver's records count according to the Seals of later drivers.

        The last driver has no entry, since all its records count.
        """
        counts: dict[int, int] = {}
        for names in self._segments_by_epoch.values():
            first_item = next(self._read_segments(names[:1]), None)
            if isinstance(first_item, records.Seal):
                counts |= dict.fromkeys(range(first_item.epoch), 0)  # an earlier epoch that the Seal omits has none
                counts |= {int(epoch): count for epoch, count in first_item.counts.items()}
        return counts

    def _read_epoch(self, epoch: int, sealed_count: int | None) -> Iterator[Record | Gap]:
        """Yield one driver's records, up to the `sealed_count` that its successor saw, and a Gap if there are fewer.

        A `sealed_count` of None means no limit. Records past the limit are only counted, in `self.ignored`.
        """
        names = self._segments_by_epoch.get(epoch, [])
        limit = math.inf if sealed_count is None else sealed_count
        count = 0
        has_gap = False
        for item in self._read_segments(names):
            if count >= limit:
                if not isinstance(item, Gap):
                    self.ignored += 1
                continue
            count += 1
            if isinstance(item, Gap):
                has_gap = True
            if not isinstance(item, records.Seal):
                yield item

        if sealed_count is None or count >= sealed_count or has_gap:
            return
        if names:
            yield Gap(file=self.ledger.path(names[-1]), problem=f"has lost {sealed_count - count:,} records")
        else:
            yield self._missing_segment(epoch, 0)

    def _read_segments(self, names: list[str]) -> Iterator[Record | records.Seal | Gap]:
        """Yield every line of one driver's segments, with a Gap for each missing segment and each unreadable line."""
        expected_index = 0
        for name, lines in self._open_segments(names):
            index = int(name.removesuffix(".jsonl").partition("-")[2])
            if index != expected_index:
                yield self._missing_segment(epoch_of(name), expected_index)
            expected_index = index + 1
            offset = 0
            for line in lines:
                try:
                    if line.strip():
                        yield self._decode(line)
                except ValueError:
                    was_cut_off_by_kill = name == names[-1] and not line.endswith(b"\n")
                    if not was_cut_off_by_kill:
                        yield Gap(file=self.ledger.path(name), problem=f"has no record at byte {offset:,}", text=line)
                offset += len(line)

    def _decode(self, line: bytes) -> Record | records.Seal:
        skipped_log = _LOG_LINE.fullmatch(line) if self._skip_logs else None
        if skipped_log:
            return records.Log(step=0, metrics={}, time=0, id=skipped_log["id"].decode())
        return decode(self._secrets.hide(line))

    def _missing_segment(self, epoch: int, index: int) -> Gap:
        return Gap(file=self.ledger.path(f"{epoch:06d}-{index:08d}.jsonl"), problem="is missing")

    def _open_segments(self, names: list[str]) -> Iterator[tuple[str, Iterable[bytes]]]:
        """Yield each segment's name and lines.

        A folder has few segments, of any size, so they are streamed. A bucket has many small ones, which are fetched
        in parallel.
        """
        folder = self.ledger.files.local(self.ledger.folder)
        if folder:
            for name in names:
                with disk_errors(folder / name), open(folder / name, "rb") as file:
                    yield name, file
            return
        for start in range(0, len(names), FILES_PER_FETCH):
            batch = names[start : start + FILES_PER_FETCH]
            for name, data in zip(batch, self.ledger.fetch(dict.fromkeys(batch, 0)), strict=True):
                if data is None:
                    raise self.ledger.damage(self.ledger.path(name), "is missing")
                yield name, io.BytesIO(data)


def read_without_logs(ledger: Ledger, names: Iterable[str], history: History) -> None:
    """Apply a ledger's records to the history, but keep none of the logged metrics."""
    for record in Reader(ledger, names, skip_logs=True).apply_to(history):
        if isinstance(record, records.Log):
            history.trials[record.id].logs.clear()
