"""Gives trials that formats 1 and 2 have stored a record of the files that they name.

What those trials read is not known. Their named files are taken to be as they are now, so that the next change shows.
"""

import functools
import os
from collections.abc import Iterable

from orchestrator.core.history import History
from orchestrator.core.reads import Read
from orchestrator.core.trial_record import TrialRecord
from orchestrator.driver.read_intake import used_record
from orchestrator.search.stored_trials import Member
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.journal import Journal
from orchestrator.trial.dependencies.named import accesses_in_config
from orchestrator.trial.dependencies.places import Place
from orchestrator.trial.dependencies.recorder import ReadRecorder
from orchestrator.trial.dependencies.recording import inputs_among
from orchestrator.trial.dependencies.relevance import IgnoredFolders
from orchestrator.trial.reads import Access


def record_named_files(journal: Journal, members: Iterable[Member]) -> None:
    """For each trial that ran before reads were recorded, record the files that its command and params name."""
    history = journal.history
    store = os.path.realpath(journal.store.location)
    reads_of = functools.cache(_reads_of)
    for stored, trial in members:
        record = history.trials[stored.id]
        if trial.recipe.takes_params and _ran_unrecorded(record, history):
            folder = os.path.realpath(getattr(trial.config, "folder", None) or os.getcwd())
            place = Place(root=os.path.realpath(trial.code_root), folder=folder, store=store)
            named = tuple(accesses_in_config(trial.config.model_dump(), folder))
            reads = reads_of(place, named, _paths_in_id(trial))
            if reads:
                journal.emit(used_record(record.id, trial, reads, history.reads))


def _ran_unrecorded(record: TrialRecord, history: History) -> bool:
    """Tell whether a trial has no reads because it ran before format 3, whose runs all name their owner."""
    if record.reads or not record.spans:
        return False
    first_recording_run = next((run for run in history.runs if run.owner), None)
    return not first_recording_run or record.spans[-1].start < first_recording_run.time


def _paths_in_id(trial: TrialSpec) -> frozenset[str]:
    return frozenset(os.path.realpath(path) for file in trial.inputs.values() for path, _ in file.parts)


def _reads_of(place: Place, named: tuple[Access, ...], in_id: frozenset[str]) -> list[Read]:
    ignored = IgnoredFolders(place, os.environ, more=[place.store])
    recorder = ReadRecorder(place, ignored=ignored, in_id=in_id, copy={}, variables=os.environ, secrets={})
    return inputs_among(recorder, named)
