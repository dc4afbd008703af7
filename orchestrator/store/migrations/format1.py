"""Reads a ledger in format 1: plain JSON lines, in segments of each driver's own, with every logged step among them."""

import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from orchestrator.core import records
from orchestrator.core.encoding import decode
from orchestrator.core.history import History
from orchestrator.core.records import Record
from orchestrator.store.backends.files import disk_errors
from orchestrator.store.ledger import OLD_NAME, Ledger

_LOG = re.compile(rb'\{"kind":"log","step":\d+,"metrics":\{[^\0]*\},"time":[\d.]+,"id":"(\w+)"\}\n')


@dataclass
class Gap:
    """Where records are lost."""

    file: str
    what: str
    text: bytes = b""  # what stands there instead


class Reader:
    def __init__(self, ledger: Ledger, names: Iterable[str], skip_logs: bool = False) -> None:
        self.ledger, self._skip_logs = ledger, skip_logs
        self.ignored = 0  # records that a driver wrote after its successor had read the ledger
        found = sorted(name for name in names if OLD_NAME.fullmatch(name))
        self._epochs = {epoch: list(own) for epoch, own in itertools.groupby(found, lambda name: int(name[:6]))}

    def __iter__(self) -> Iterator[Record | Gap]:
        limits, counts = self._limits(), Counter[int]()
        for epoch in sorted(self._epochs.keys() | limits.keys()):
            names, gaps, limit = self._epochs.get(epoch, []), 0, limits.get(epoch, math.inf)
            for item in self._items(names):
                if counts[epoch] >= limit:
                    self.ignored += not isinstance(item, Gap)
                    continue
                counts[epoch], gaps = counts[epoch] + 1, gaps + isinstance(item, Gap)
                if not isinstance(item, records.Seal):
                    yield item
            if counts[epoch] < limits.get(epoch, 0) and not gaps:
                last = names[-1] if names else f"{epoch:06d}-00000000.jsonl"
                yield Gap(
                    self.ledger.path(last), f"has lost {limit - counts[epoch]:,} records" if names else "is missing"
                )

    def _limits(self) -> dict[int, int]:
        """Each driver's first line says how many records of the earlier ones count."""
        limits: dict[int, int] = {}
        for names in self._epochs.values():
            if isinstance(seal := next(self._items(names[:1]), None), records.Seal):
                limits |= dict.fromkeys(range(seal.epoch), 0) | {int(x): n for x, n in seal.counts.items()}
        return limits

    def _items(self, names: list[str]) -> Iterator[Record | records.Seal | Gap]:
        for index, (name, lines) in enumerate(self._files(names)):
            if int(name[7:15]) != (before := int(names[index - 1][7:15]) + 1 if index else 0):
                yield Gap(self.ledger.path(f"{name[:7]}{before:08d}.jsonl"), "is missing")
            offset = 0
            for line in lines:
                try:
                    if self._skip_logs and (log := _LOG.fullmatch(line)):
                        yield records.Log(0, {}, 0, log[1].decode())
                    elif line.strip():
                        yield decode(line)
                except ValueError:
                    if line.endswith(b"\n") or name != names[-1]:  # else a kill has cut it off
                        yield Gap(self.ledger.path(name), f"has no record at byte {offset:,}", line)
                offset += len(line)

    def _files(self, names: list[str]) -> Iterator[tuple[str, Iterable[bytes]]]:
        """A folder has few, of any size, and a bucket has many small ones."""
        for at in range(0, len(names), 256):
            if not (folder := self.ledger.files.local(self.ledger.folder)):
                batch = dict.fromkeys(names[at : at + 256], 0)
                for name, data in zip(batch, self.ledger.fetch(batch), strict=True):
                    if data is None:
                        raise self.ledger.damage(self.ledger.path(name), "is missing")
                    yield name, io.BytesIO(data)
                continue
            for name in names[at : at + 256]:
                with disk_errors(folder / name), open(folder / name, "rb") as file:
                    yield name, file

    def apply_to(self, history: History) -> Iterator[Record]:
        """Gives each record once it is applied. Raises Damaged."""
        for item in self:
            if isinstance(item, Gap):
                raise self.ledger.damage(item.file, item.what)
            try:
                history.apply(item)
            except (LookupError, TypeError):
                raise self.ledger.damage(self.ledger.folder, f"has no place for {item}") from None
            yield item


def skim(ledger: Ledger, names: Iterable[str], history: History) -> None:
    """Without the logged metrics."""
    for record in Reader(ledger, names, skip_logs=True).apply_to(history):
        if isinstance(record, records.Log):
            history.trials[record.id].logs.clear()
