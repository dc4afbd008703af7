"""Says which weights lie beyond `checkpoints.keep`: what the summary adds up, and `sweep delete --weights` frees.

A run never deletes what an earlier one has finished with, so such weights gather in three places: in ranked trials that
are not among the best, in trials outside the space, and in the archives of stale trials that have run again.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from pydantic import ValidationError

from orchestrator.core.trial_record import ENDED, TrialRecord
from orchestrator.core.values import flatten
from orchestrator.outcomes.archives import read_archives
from orchestrator.outcomes.needed_weights import NeededWeights
from orchestrator.outcomes.sweep_outcome import SweepOutcome, latest_winner
from orchestrator.search.kept_weights import best_with_weights, chosen_weights, may_continue_past_limit, stored_weights
from orchestrator.spec.settings import Checkpoints
from orchestrator.store.sweeps import SCRIPT_CHECKPOINT, SCRIPT_SPARES, SweepStore

FOLDER_DEPTH = 3  # the parts of a name such as ID/checkpoints/NAME
Kind = Literal["ranked", "outside", "archived"]


@dataclass(kw_only=True)
class TrialSurplus:
    """The weights of one trial that lie beyond `checkpoints.keep`."""

    kind: Kind
    store: SweepStore  # the sweep's, or an archive's
    record: TrialRecord
    checkpoints: list[str]
    script_saves: list[str] = field(default_factory=list)  # folders among its outputs, by their names in the store

    @property
    def folders(self) -> list[str]:
        """All its folders, by their names in the store."""
        return [*(self.store.checkpoint(self.record.id, name) for name in self.checkpoints), *self.script_saves]


class SurplusWeights:
    """The weights of a sweep that lie beyond `checkpoints.keep`, without those that a trial of the store needs.

    The ranking and the value of `keep` are those of the outcome. The weights of its winner are never among them, and
    neither are those of the latest run's winner.

    Attributes:
        trials: The trials that have such weights.
        needed_by: The sweeps for whose sake some weights are left out, as an ordered set.
        unreadable: The sweeps of the store whose needs are unknown.
    """

    def __init__(self, outcome: SweepOutcome) -> None:
        self.trials: list[TrialSurplus] = []
        self.needed_by: dict[str, None] = {}
        self.unreadable: list[str] = []
        self._outcome = outcome
        self._options = _checkpoint_options(outcome)
        self._sizes_by_sweep: dict[str, Counter[str]] = {}
        if not outcome.history.runs:
            return
        self._winner_ids = {outcome.best, latest_winner(outcome.store, outcome.history)}
        found = [trial for trial in (*self._ranked(), *self._outside(), *self._archived()) if trial.folders]
        if not found:
            return
        needed = NeededWeights(outcome.store, outcome.history, own_trials=outcome.records)
        self.unreadable = needed.unreadable
        for trial in found:
            self._leave_out_needed(trial, needed)
        self.trials = [trial for trial in found if trial.folders]

    @cached_property
    def size(self) -> int:
        """The bytes that these weights take."""
        folders = [folder for trial in self.trials for folder in trial.folders]
        if folders and self._outcome.store.files.local():
            return self._outcome.store.size(folders)
        return sum(self._folder_size(folder) or 0 for folder in folders)

    def _ranked(self) -> Iterator[TrialSurplus]:
        """Yield what each ranked trial holds beyond the weights that a run of this spec would keep."""
        ranking = self._outcome.ranking
        keep = len(ranking.order) if self._options.keep == "all" else self._options.keep
        ended_ids = {record.id for record in self._outcome.records if record.state in ENDED}
        if keep:
            keep = max([keep, *self._outcome.evaluations.values()])
        best = best_with_weights(ranking, ended_ids, keep, self._outcome.replicates.grid)
        best += [*ranking.order[:keep], *(ranking.pareto if keep else [])]
        best_ids = {scored.trial.id for scored in best} | self._winner_ids
        unjudged = [*self._outcome.missing_evaluations, *self._outcome.failed_evaluations]
        best_ids |= {scored.trial.id for scored, _ in unjudged}  # the next run needs their weights
        spares_left = self._options.most_spares
        for scored in ranking.order:
            record = scored.trial
            if record.id not in ended_ids:  # its rank may change, and other trials may yet start from it
                yield self._surplus("ranked", record, record.set_aside, with_script_saves=False)
                continue
            spares = [point for point in record.checkpoints.values() if point.fork and point.fork["spare"]]
            starting_points = spares[::-1][:spares_left]
            spares_left -= len(starting_points)
            is_among_best = record.id in best_ids
            resume_point = record.resume_point
            if resume_point and (may_continue_past_limit(record) or (is_among_best and self._stopped_early(record))):
                starting_points.append(resume_point)

            kept = self._weights(record) if is_among_best else set()
            for point in starting_points:  # a trial that starts there takes over the best weights before it
                kept |= {point.name, *self._weights(record, point.reports)}
            if record.id in self._winner_ids and record.id != self._outcome.best:  # it won by another objective
                kept.update(record.checkpoints)
            names = [name for name in stored_weights(record) if name not in kept]
            yield self._surplus("ranked", record, [*names, *record.set_aside], with_script_saves=not is_among_best)

    def _weights(self, record: TrialRecord, count: int | None = None) -> set[str]:
        """Return the weights that `checkpoints.save` asks for among those of a trial's first `count` reports."""
        return chosen_weights(record, stored_weights(record, count), self._options.save, self._outcome.objectives)

    def _stopped_early(self, record: TrialRecord) -> bool:
        """Tell whether a trial completed at a hard stop, past which a later run may continue it."""
        hard_stop_key = self._outcome.recipe.keys.hard_stop
        return bool(hard_stop_key and flatten(record.config).get(hard_stop_key))

    def _outside(self) -> Iterator[TrialSurplus]:
        inside_ids = {record.id for record in self._outcome.records}
        for record in self._outcome.history.trials.values():
            if record.id not in inside_ids and record.id not in self._winner_ids:
                yield self._surplus("outside", record, [*record.checkpoints, *record.set_aside])

    def _archived(self) -> Iterator[TrialSurplus]:
        store = self._outcome.store
        for name, archived in read_archives(store, self._outcome.history).items():
            archive = SweepStore(store.location, name)
            for record in self._outcome.history.trials.values():
                if name in record.archived_sweeps and record.id in archived.trials:
                    old = archived.trials[record.id]
                    yield self._surplus("archived", old, [*old.checkpoints, *old.set_aside], store=archive)

    def _surplus(
        self,
        kind: Kind,
        record: TrialRecord,
        checkpoints: list[str],
        with_script_saves: bool = True,
        store: SweepStore | None = None,
    ) -> TrialSurplus:
        """Return these checkpoints of a trial, with the folders among its outputs in which its script has saved.

        A trial that runs no script has no such folders, even if its outputs have some of the same names.
        """
        store = store or self._outcome.store
        surplus = TrialSurplus(kind=kind, store=store, record=record, checkpoints=list(checkpoints))
        if with_script_saves and record.config.get("command"):
            folders = [store.trial_folder(record.id, "outputs", name) for name in (SCRIPT_CHECKPOINT, SCRIPT_SPARES)]
            surplus.script_saves = [folder for folder in folders if self._folder_size(folder) is not None]
        return surplus

    def _folder_size(self, folder: str) -> int | None:
        """Return the bytes in one of a trial's checkpoints or output folders, or None if it has no files.

        In a bucket all trials of a sweep are listed at once, which takes far fewer requests than one for each folder.
        """
        files = self._outcome.store.files
        if files.local():
            sizes = files.list(folder)
            return sum(sizes.values()) if sizes else None
        sweep, _, within_trials = folder.partition("/trials/")
        if sweep not in self._sizes_by_sweep:
            self._sizes_by_sweep[sweep] = Counter()
            for name, size in files.list(f"{sweep}/trials").items():
                self._sizes_by_sweep[sweep]["/".join(name.split("/")[:FOLDER_DEPTH])] += size
        return self._sizes_by_sweep[sweep].get(within_trials)

    def _leave_out_needed(self, trial: TrialSurplus, needed: NeededWeights) -> None:
        def is_needed(checkpoint: str) -> bool:
            sweep = needed.sweep_that_needs(trial.store.name, trial.record.id, checkpoint)
            if sweep:
                self.needed_by[sweep] = None
            return sweep is not None

        trial.checkpoints = [name for name in trial.checkpoints if not is_needed(name)]
        if trial.script_saves and is_needed(""):
            trial.script_saves = []


def _checkpoint_options(outcome: SweepOutcome) -> Checkpoints:
    """Return the spec's `checkpoints`. Where a reference hides their values, every ranked trial keeps all it has."""
    try:
        return Checkpoints(**outcome.spec.get("checkpoints", {}))
    except (ValidationError, TypeError):
        return Checkpoints(keep="all", save="all")
