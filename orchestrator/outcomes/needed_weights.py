"""Finds which of a sweep's weights other trials need, and where those weights lie now.

A trial needs the weights whose path is in its configuration, whether `${weights:...}` or the user put it there. When a
stale trial runs again, its files move to an archive. The name of a rerun's checkpoint says which rerun saved it. Any
other path, such as one to the trial's outputs, stands for what lay there when the trial that needs it began.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from orchestrator.core.errors import SpecError, StoreDamaged
from orchestrator.core.history import History
from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.archives import archive_names, read_archives
from orchestrator.store.sweeps import SweepStore, refreshes_of, sweeps_in

# Only the part of a path from the sweep's name on is matched, since the store may have moved after a trial ran.
TRIAL_PATH = re.compile(r'/(?P<sweep>[^/"]+)/trials/(?P<trial>\w+)(?:/checkpoints/(?P<checkpoint>[\w.-]+))?')


class _Place(NamedTuple):
    """A checkpoint in a sweep of the store. A path to a trial's other files gives an empty `checkpoint`."""

    sweep: str
    trial_id: str
    checkpoint: str


class NeededWeights:
    """The files of one sweep and of its archives that the store's trials need. Making one reads every other sweep.

    Of another sweep, the trials of its latest run count.

    Attributes:
        unreadable: The names of the sweeps whose needs are unknown.
    """

    def __init__(self, store: SweepStore, history: History, own_trials: Iterable[TrialRecord] = ()) -> None:
        """`own_trials` are the trials of this sweep whose needs count too."""
        self.unreadable: list[str] = []
        self._store = store
        self._own_names = {store.name, *archive_names(store.name, history)}
        self._archives_by_sweep: dict[str, dict[str, History]] = {}
        self._needed_by: dict[_Place, str] = {}
        others = self._other_sweeps()
        self._histories = {store.name: history, **others}
        self._add(store.name, own_trials)
        for name, other in others.items():
            self._add(name, other.members)

    def sweep_that_needs(self, sweep: str, trial_id: str, checkpoint: str) -> str | None:
        """Return the name of a sweep that needs a checkpoint of this sweep or of an archive, or None.

        An empty `checkpoint` asks about the trial's other files. A path to those may lead to any checkpoint too.
        """
        exact = self._needed_by.get(_Place(sweep=sweep, trial_id=trial_id, checkpoint=checkpoint))
        return exact or self._needed_by.get(_Place(sweep=sweep, trial_id=trial_id, checkpoint=""))

    def needs(self) -> Iterator[tuple[str, str, str]]:
        """Yield each need as three names: the sweep that has it, and the sweep and the trial whose files it needs."""
        for place, needing_sweep in self._needed_by.items():
            yield needing_sweep, place.sweep, place.trial_id

    def _other_sweeps(self) -> dict[str, History]:
        """Return the history of each other sweep. Archives are left out, since their trials never run again."""
        histories = {}
        for other in sweeps_in(self._store.location, self._store.files):
            if other.name in self._own_names:
                continue
            try:
                histories[other.name] = other.history()
            except (StoreDamaged, SpecError):
                self.unreadable.append(other.name)
        archives = {archive for name, history in histories.items() for archive in archive_names(name, history)}
        return {name: history for name, history in histories.items() if name not in archives}

    def _add(self, needing_sweep: str, trials: Iterable[TrialRecord]) -> None:
        for trial in trials:
            for place in _places_in(trial):
                if place.sweep in self._own_names:
                    self._needed_by[place] = needing_sweep
                archive = self._archive_with(place, trial)
                if archive and archive in self._own_names:
                    self._needed_by[place._replace(sweep=archive)] = needing_sweep

    def _archive_with(self, place: _Place, needing_trial: TrialRecord) -> str | None:
        """Return the archive to which files have moved since a trial began on them, or None if they have not."""
        history = self._histories.get(place.sweep)
        if not history or not needing_trial.spans:
            return None
        if place.sweep not in self._archives_by_sweep:
            self._archives_by_sweep[place.sweep] = read_archives(SweepStore(self._store.location, place.sweep), history)
        return _archive_as_of(needing_trial.spans[0].start, place, history, self._archives_by_sweep[place.sweep])


def moved_paths(location: str, trial: TrialRecord) -> dict[str, str]:
    """Return where the files of other trials that a stored trial read lie now, if they have moved into an archive.

    `location` is that of the store. The result maps a part of each old path, `/SWEEP/trials/ID`, to the new part.
    """
    moved = {}
    for place in _places_in(trial) if trial.spans else ():
        store = SweepStore(location, place.sweep)
        try:
            history = store.history()
        except (StoreDamaged, SpecError):
            continue
        archive = _archive_as_of(trial.spans[0].start, place, history, read_archives(store, history))
        if archive:
            moved[f"/{place.sweep}/trials/{place.trial_id}"] = f"/{archive}/trials/{place.trial_id}"
    return moved


def refuse_if_in_use(store: SweepStore, trial_ids: Iterable[str]) -> None:
    """Raise SpecError if a sweep that is running reads these trials' files, which are about to move to an archive."""
    moving_ids = set(trial_ids)
    for other in sweeps_in(store.location):
        if other.name == store.name or not other.holder():
            continue
        places = (place for trial in other.history().members for place in _places_in(trial))
        for place in places:
            if place.sweep == store.name and place.trial_id in moving_ids:
                raise SpecError(
                    f"Trial {place.trial_id} of {store.name} is to run again, but {other.name} is running on its "
                    f"weights. Wait for that sweep, or pause it with `sweep stop {other.address}`."
                )


def _archive_as_of(time: float, place: _Place, history: History, archives: dict[str, History]) -> str | None:
    """Return the archive with the files that a trial had at this time, or None if they are still in its own sweep."""
    trial_id = place.trial_id
    record = history.trials.get(trial_id)
    if not record:
        return None
    refreshes = refreshes_of(place.checkpoint)
    if refreshes:
        return record.archived_sweeps[refreshes] if refreshes < len(record.archived_sweeps) else None
    if record.spans and record.spans[0].start <= time:
        return None
    for name in reversed(record.archived_sweeps):
        archived = archives[name].trials.get(trial_id) if name in archives else None
        if archived and archived.spans and archived.spans[0].start <= time:
            return name
    return None


def _places_in(trial: TrialRecord) -> set[_Place]:
    """Return the files of trials that a trial's configuration names."""
    config_text = _expand_variables(json.dumps(trial.config, ensure_ascii=False))
    return {
        _Place(sweep=sweep, trial_id=trial_id, checkpoint=checkpoint)
        for sweep, trial_id, checkpoint in TRIAL_PATH.findall(config_text)
    }


def _expand_variables(text: str) -> str:
    """Replace each `${env:NAME}` by its value in this process, since the ledger stores only the reference."""
    return re.sub(r"\$\{(?:oc\.)?env:\s*(\w+)[^}]*\}", lambda match: os.environ.get(match[1], match[0]), text)
