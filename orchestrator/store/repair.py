"""Makes a damaged sweep usable again, with all that is whole. A trial that may have lost a record is run again."""

import contextlib
import json
import re
import time
from collections.abc import Iterable, Iterator

from orchestrator.core import records, snapshot
from orchestrator.core.encoding import decode
from orchestrator.core.errors import StoreDamaged
from orchestrator.core.history import History
from orchestrator.core.records import Record
from orchestrator.core.trial_record import TrialRecord
from orchestrator.store.journal import Journal
from orchestrator.store.ledger import Generation, newest_generation, segments, whole_lines
from orchestrator.store.migrations import format1, to_format2
from orchestrator.store.migrations.format1 import Gap
from orchestrator.store.sweeps import SweepStore

DURING_AN_ATTEMPT = (records.Report, records.Log, records.Checkpoint, records.Verdict)
ERROR = "Some of its records were lost to damage in the store. The next run repeats it."


def repair(store: SweepStore) -> list[str]:
    """Gives what was wrong and what was done, in sentences. A sweep that is whole gives none."""
    with contextlib.suppress(StoreDamaged):
        if not any(_bad_parts(store, trial) for trial in store.history().trials.values()):
            return []
    salvage = _Salvage(store)
    with contextlib.closing(Journal(store, salvage.history_for)) as journal:
        journal.finish()
    return salvage.notes


def _bad_parts(store: SweepStore, trial: TrialRecord) -> dict[str, str]:
    found = {}
    for part in trial.parts:
        try:
            store.metrics.read(trial.id, part)
        except StoreDamaged as error:
            found[part.name] = f"{error.what}, so trial {trial.id} loses {part.rows:,} logged values."
    return found


class _Salvage:
    def __init__(self, store: SweepStore) -> None:
        self.store, self.ledger, self.history = store, store.ledger, History()
        self.notes: list[str] = []
        self._is_mixed = self.ledger.is_mixed(self.ledger.listing())  # now, before the format is raised
        self._suspects: dict[str, set[str]] = {}  # each with the checkpoints that it had before the damage

    def history_for(self, journal: Journal) -> History:
        store, history, epoch, names = self.store, self.history, journal.claim.epoch, self.ledger.listing()
        kept, aside = to_format2.keep_ledger(store, epoch, names), f"{store.name}/set-aside/{epoch:06d}"
        if self._is_mixed:
            self.notes.append("The sweep is now as the earlier release left it, and the rest is set aside.")
            store.files.rename(store.metrics.root, f"{aside}/metrics")
        if not self._is_mixed and (newest := newest_generation(names)):
            for _ in self._apply(self._read(newest, names)):
                pass
        elif names:
            store.files.delete(store.metrics.root)  # of a migration that met the damage
            to_format2.write_parts(store, epoch, history, self._apply(format1.Reader(self.ledger, names)))
        else:
            self.notes.append("The whole ledger is gone, so every trial has to run again.")
        self._fail_suspects()
        self._set_strays_aside(aside)
        for run in history.runs:
            run.trials = {name: None for name in run.trials if name in history.trials}
        history.count += 1  # so that trackers look again
        self.notes = [*(self.notes or ["Nothing was lost."]), f"What was replaced is kept in {kept}"]
        return history

    def _read(self, generation: Generation, names: Iterable[str]) -> Iterator[Record | Gap]:
        own = [generation.spare, *segments(names, generation).values()]
        contents = [data or b"" for data in self.ledger.fetch(dict.fromkeys(own, 0))]
        lines = {number: line for data in contents for number, line in whole_lines(data)}
        past = {number for number, line in lines.items() if line.startswith((b'{"kind":"past ', b'{"kind":"snapshot"'))}
        header = json.loads(lines[0]) if 0 in lines else {"lines": max(past, default=0) + 1, "records": 0}
        for number in sorted(past):
            snapshot.restore(self.history, lines[number])
        self.history.count, end = header["records"], max(lines, default=0) + 1
        if lost := header["lines"] - len(past | {0}):
            self.notes.append(
                f"{lost:,} lines of the snapshot are lost in both copies. Their trials have to run again."
            )
        with contextlib.suppress(StoreDamaged):
            head = self.ledger.read_head()
            if head and head.generation > generation:
                self.notes.append("The newest ledger files are gone, so the sweep is as it was at an earlier time.")
            end = max(end, head.lines if head and head.generation == generation else 0)
        if found := re.search(rb',"line":(\d+),"crc":"[^\n]*\n[^\n]*\Z', contents[-1][-4096:]):  # a damaged last line
            end = max(end, min(int(found[1]), end) + 1)
        for number in range(header["lines"], end):
            if number in lines:
                yield decode(lines[number])  # type: ignore[misc]
            elif number - 1 in lines or number == header["lines"]:
                alone = number + 1 in lines or number + 1 == end
                texts = (re.search(rb'[^\n]*,"line":%d,"crc[^\n]*\n' % number, data) for data in contents if alone)
                until = next((x for x in range(number, end) if x in lines), None)
                what = f"has lost {until - number:,} records" if until else "has lost its latest records"
                yield Gap(
                    self.ledger.folder, f"{what}, from line {number + 1:,} on", next((x[0] for x in texts if x), b"")
                )

    def _apply(self, items: Iterable[Record | Gap]) -> Iterator[Record]:
        history = self.history
        for item in items:
            if isinstance(item, Gap):
                self._suspect_at(item)
                continue
            trial = history.trials.get(getattr(item, "id", ""))
            if trial and isinstance(item, DURING_AN_ATTEMPT) and trial.state != "running":  # its start is lost
                self._suspects[trial.id] = set()  # which of its reports stand is unknown, so it begins anew
                history.apply(
                    records.Start(trial.id, trial.last_heard if trial.spans else 0, 0, False, None, 0, None, None)
                )
            try:
                history.apply(item)
            except (LookupError, TypeError):  # it rests on one that is lost
                continue
            yield item

    def _suspect_at(self, gap: Gap) -> None:
        """Every trial that was running, unless what is left shows whose one record this was."""
        self.notes.append(f"{self.store.files.address(gap.file)} {gap.what}.")
        running = [trial for trial in self.history.trials.values() if trial.state == "running"]
        named = set(re.findall(rb'"id":"([0-9a-f]{12})"', gap.text))
        if len(named) == 1 and gap.text.count(b'"kind":') <= 1 and gap.text.count(b"\0") < 8:
            owner = self.history.trials.get(named.pop().decode())
            if owner and gap.text.startswith((b'{"kind":"log"', b'{"kind":"drop"')):  # no result rests on these
                owner.count += 1
                return
            running = [owner] if owner else running
        for trial in running:
            self._suspects.setdefault(trial.id, set(trial.checkpoints))

    def _fail_suspects(self) -> None:
        for name, earlier in self._suspects.items():
            trial = self.history.trials[name]
            trial.checkpoints = {key: saved for key, saved in trial.checkpoints.items() if key in earlier}
            self.history.apply(records.StateChange(name, "failed", error=ERROR, time=time.time()))
            self.notes.append(f"Trial {name} may have lost a record. It counts as failed, and the next run repeats it.")

    def _set_strays_aside(self, folder: str) -> None:
        """Files that no trial accounts for would mix with those of the next run."""
        store, trials = self.store, self.history.trials
        for part in ("trials", "metrics"):
            for name in sorted(store.files.folders(f"{store.name}/{part}") - {x for x in trials if trials[x].starts}):
                store.files.rename(f"{store.name}/{part}/{name}", f"{folder}/{part}/{name}")
        for trial in trials.values():
            for saved in [x for x in trial.checkpoints.values() if x.files > 0 and store.lacks(x)]:
                self.notes.append(f"Trial {trial.id} goes without its checkpoint {saved.name}, whose files are gone.")
                del trial.checkpoints[saved.name]
            for name, note in (bad := _bad_parts(store, trial)).items():
                self.notes.append(note)
                if data := store.files.read(path := f"{store.metrics.folder(trial.id)}/{name}"):
                    store.files.write(f"{folder}/metrics/{trial.id}/{name}", data)
                    store.files.delete(path)
            trial.parts = [part for part in trial.parts if part.name not in bad]
