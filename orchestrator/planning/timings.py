"""Finds the stored trials that tell how long a planned trial will take."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from orchestrator.core.history import History
from orchestrator.core.trial_record import TrialRecord
from orchestrator.search.budget.run_times import RunTimes, run_extent
from orchestrator.search.warm_start.sources import EarlierSweep
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec

THIS_SWEEP = "this sweep"
PROGRAM_KEYS = ("function", "script", "command")  # the keys by which a spec names the user's own code


class CannotEstimate(Exception):
    """No estimate is possible. The text says what is lacking, in a form that can follow "since"."""


class _Source(NamedTuple):
    name: str  # as the estimate's text gives it
    times: RunTimes


class Timings:
    """Predicts how long a trial takes from stored trials like it.

    A source is a set of stored trials: those of this spec, those of this sweep's earlier specs, or those of an earlier
    sweep. The sources are asked in that order, and the first that has a similar trial gives the time.

    Attributes:
        used: The sources that have answered a call of `whole_run_seconds`, by name and in the order of first use.
    """

    def __init__(
        self,
        spec: Spec,
        history: History,
        stored_configurations: Sequence[Sequence[TrialSpec]],
        earlier: Sequence[EarlierSweep],
    ) -> None:
        self.used: dict[str, RunTimes] = {}
        self._recipe = spec.recipe
        self._program = _program_names(spec.cells[0].first.shown())

        stored = list(history.trials.values())
        ids_in_spec = {trial.id for trials in stored_configurations for trial in trials}
        in_spec = [record for record in stored if record.id in ids_in_spec]
        self._sources = [_Source(name=THIS_SWEEP, times=RunTimes(in_spec, self._recipe))]
        if history.runs and history.runs[-1].spec.get("recipe") == self._recipe.name:
            self._add_other_source("this sweep's earlier specs", stored)
        for sweep in earlier:
            if sweep.recipe == self._recipe.name:
                self._add_other_source(sweep.name, sweep.records)

    def _add_other_source(self, name: str, records: Sequence[TrialRecord]) -> None:
        """Add a source of trials from outside the spec, of which only those that ran the same program count."""
        same_program = [record for record in records if _program_names(record.config) == self._program]
        self._sources.append(_Source(name=name, times=RunTimes(same_program, self._recipe)))

    def whole_run_seconds(self, trial: TrialSpec) -> float:
        """Return the seconds of a whole run of the trial. Raise CannotEstimate if no trial like it has run."""
        for source in self._sources:
            seconds = source.times.whole_run_seconds(trial)
            if seconds is not None:
                self.used[source.name] = source.times
                return seconds
        if any(source.times.samples for source in self._sources):
            raise CannotEstimate("some trials have a model or data that none has run with")
        raise CannotEstimate("no trial has trained" if self._recipe.knows_run_length else "no trial has completed")

    def sampled_records(self) -> list[TrialRecord]:
        """Return the timed trials of every source that has answered a call of `whole_run_seconds` so far."""
        return [sample.record for times in self.used.values() for sample in times.samples]

    def share_done(self, record: TrialRecord) -> float:
        """Return how much of its run a stored trial has done, from 0 to 1.

        If the recipe does not know a run's length, the longest run in `sampled_records` is taken as that. Call
        `whole_run_seconds` first in that case: until then there are no such runs, and an unfinished trial gets 0.
        """
        if record.state == "completed":
            return 1.0
        if self._recipe.knows_run_length:
            reached, end = run_extent(record, self._recipe)
            return min(reached / end, 1) if end else 1.0
        run_lengths = [sampled.progress for sampled in self.sampled_records()]
        return min(record.progress / max(run_lengths), 1) if any(run_lengths) else 0.0


def _program_names(config: Mapping[str, object]) -> list[str]:
    """Return what a config says about the user's own code, without folders, since the code may have moved."""
    return [os.path.basename(str(config.get(key))) for key in PROGRAM_KEYS]
