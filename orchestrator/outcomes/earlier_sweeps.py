"""`search.learn_from`: finds the sweeps that it names, and reads their ledgers."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import Problem, SpecError, StoreError
from orchestrator.core.formatting import format_count
from orchestrator.core.redaction import Redactor
from orchestrator.core.scoring.objective import Objective, report_losses
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import format_value, is_within
from orchestrator.search import stored_trials
from orchestrator.search.warm_start.sources import Earlier
from orchestrator.spec import loading, reading
from orchestrator.spec.merging import locate, merge
from orchestrator.spec.space import walk
from orchestrator.spec.sweep import Spec
from orchestrator.store.sweeps import SweepStore

KEY, MOST = "search.learn_from", 8


def stores(spec: Spec) -> list[SweepStore]:
    """Without reading a ledger. Raises SpecError for a name that leads nowhere."""
    names = list(dict.fromkeys(spec.settings.search.learn_from))
    if len(names) > MOST:
        raise SpecError(f"{KEY} may name at most {MOST} sweeps.", spec.document.settings[KEY].origin)
    with _discreet(spec):
        return list({store.address: store for store in (_store(spec, name) for name in names)}.values())


@contextlib.contextmanager
def _discreet(spec: Spec) -> Iterator[None]:
    """A name may hold a value from the environment."""
    redact = Redactor(spec.secrets)
    try:
        yield
    except SpecError as error:
        raise SpecError([Problem(redact(x.place), redact(x.message)) for x in error.problems]) from None
    except StoreError as error:
        raise SpecError(redact(f"{KEY}: {error}"), spec.document.settings[KEY].origin) from None


def _needed(spec: Spec) -> dict[str, SweepStore]:
    return {name: x.results.store for name, x in spec.document.upstream.items()}  # type: ignore[attr-defined]


def _store(spec: Spec, name: str) -> SweepStore:
    origin, needed = spec.document.settings[KEY].origin, _needed(spec)
    if name in needed:
        return needed[name]
    usable = name.strip() and "\0" not in name
    path = locate(name, origin.folder) if usable and "://" not in name else None
    if path and os.path.isfile(path):
        return _of_spec(spec, reading.read_file(path, origin), path)
    if path or name.startswith("s3://"):
        store = SweepStore.at(str(path or name))
        if store.address in (x.address for x in needed.values()) or store.ledger.exists():
            return store
    text = f"{KEY}: {format_value(name, 200)} is neither a spec, nor the folder of a sweep that has run, nor a name in needs."
    raise SpecError(text + (did_you_mean(name, needed) or f" Paths start from {origin.folder}"), origin)


def _of_spec(spec: Spec, root: reading.Node, path: Path) -> SweepStore:
    """A command that says where to store most likely said so for the earlier sweep too."""
    moved = [node for node in spec.document.overrides if all(is_within(key, "store") for key in node.value)]
    found = []
    for overrides in (moved, []):
        document = merge(root, path, overrides)
        if not (settings := loading.read_settings(document)[0]):
            place = spec.document.settings[KEY].origin
            raise SpecError([place.problem(f"{KEY} names a file that is no valid spec."), *document.problems[:3]])
        found.append(SweepStore(settings.store_location, settings.name))
    found.append(SweepStore(spec.settings.store_location, found[0].name))
    return next((store for store in found if store.ledger.exists()), found[0])


class EarlierSweeps:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.sweeps, self.warnings = spec, list[Earlier](), list[Problem]()
        self._redact = Redactor(spec.secrets)
        for store in stores(spec):
            with _discreet(spec):
                self._read(store)

    def text(self) -> str:
        return "Earlier results: " + ", ".join(
            f"{x.name} ({format_count(len(x.records), 'trial')})" for x in self.sweeps
        )

    def _warn(self, text: str) -> None:
        self.warnings.append(self.spec.document.settings[KEY].origin.problem(self._redact(f"{KEY}: {text}")))

    def _read(self, store: SweepStore) -> None:
        spec, history = self.spec, store.history()
        records, itself = (
            history.members,
            (store.location, store.name) == (spec.settings.store_location, spec.settings.name),
        )
        if itself:  # then its trials of earlier spaces are meant
            own = stored_trials.members(stored_trials.stored_configurations(spec, history), history)
            inside = {record.id for record, _ in own}
            records = [record for record in history.trials.values() if record.id not in inside]
        if not any(record.reports for record in records):
            if not itself and store.address not in (x.address for x in _needed(spec).values()):
                self._warn(f"{store.address} has no results yet, so nothing is learned from it.")
            return
        ours, run = spec.settings.objective[0], history.runs[-1]
        theirs = Objective(**run.objective[0])
        objective = ours if any(report_losses(x.reports[-1], [ours]) for x in records if x.reports) else theirs
        self.sweeps.append(Earlier(self._redact(store.name), run.spec.get("recipe"), records, objective))
        if spec.searched and not _varied(records) & {key for _, key, _ in walk(spec.document.space)}:
            self._warn(f"{store.name} varied none of this sweep's axes, so it cannot guide the search.")


def _varied(records: list[TrialRecord]) -> set[str]:
    return {key for record in records for key, value in record.params.items() if value != records[0].params.get(key)}
