"""Does the work of `sweep delete`: it works out what would go and what forbids that, and then removes it."""

import contextlib
import math

from orchestrator.core.errors import SpecError, StoreDamaged, SweepError
from orchestrator.core.formatting import format_bytes, format_count, format_params
from orchestrator.core.history import History
from orchestrator.outcomes.archives import archive_names, is_dated_name
from orchestrator.outcomes.needed_weights import NeededWeights
from orchestrator.outcomes.proxy_sweeps import rung_stores, running_rung
from orchestrator.outcomes.surplus_weights import SurplusWeights, TrialSurplus
from orchestrator.outcomes.sweep_outcome import SweepOutcome, latest_winner
from orchestrator.reporting.surplus_text import describe_surplus
from orchestrator.spec.settings import Tracking
from orchestrator.store import removal
from orchestrator.store.claim import Claim
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore, sweeps_in
from orchestrator.tracking import erasing
from orchestrator.tracking.targets import written_to
from orchestrator.tracking.tracker import PATIENCE_LOCAL, Trackers

MAX_LISTED_TRIALS = 10
STORE_ONLY_HINT = "With --store-only the trackers are left as they are."


class _Deletion:
    """The base of both kinds of deletion, WholeSweep and WeightsBeyondKeep.

    Making an instance deletes nothing. It only plans the deletion, and raises SpecError if that is not allowed.

    A subclass has `items`, the lines that say what would go, and `carry_out`, which deletes and returns a summary.

    Attributes:
        targets: The trackers from which the deletion removes things too.
        remarks: Sentences to show the user beside the items.
    """

    def __init__(self, store: SweepStore, tracking: Tracking, store_only: bool) -> None:
        self.store = store
        experiment = store.tracked().get("experiment_name", tracking.experiment)  # an override may have named it
        self.tracking = tracking.model_copy(update={"experiment": experiment})
        self.targets = [] if store_only else written_to(tracking, store)
        self.remarks: list[str] = []
        self._refuse_if_running()

    def _refuse_if_running(self) -> None:
        if self.store.holder() or running_rung(self.store):
            raise SpecError(f"{self.store.name} is running. Pause it first, with `sweep stop`.")

    def _remark_on_unreadable(self, sweeps: list[str]) -> None:
        self.remarks += [f"{name} cannot be read, so it is unknown whether it needs these weights." for name in sweeps]

    def _tracker_items(self, subject: str) -> list[str]:
        return [f"{subject} in {target.title} at {target.shown}" for target in self.targets]


class WholeSweep(_Deletion):
    """The deletion of a sweep, with its proxy's rungs, its replaced stale trials, and its runs in the trackers."""

    def __init__(self, store: SweepStore, tracking: Tracking, store_only: bool) -> None:
        super().__init__(store, tracking, store_only)
        self.history = self._read_history()
        dated_sweeps = [other for other in sweeps_in(store.location) if is_dated_name(other.name, store.name)]
        own_archives = archive_names(store.name, self.history)
        self._archives = [other for other in dated_sweeps if other.name in own_archives]
        self._refuse_if_needed()
        self._rungs = [WholeSweep(rung_store, tracking, store_only) for rung_store in rung_stores(store)]
        staying = [other.name for other in dated_sweeps if other.name not in own_archives]
        if staying:
            self.remarks.append(f"What it set aside stays, as sweeps of their own: {', '.join(staying)}")

    def _refuse_if_needed(self) -> None:
        """Raise SpecError if another sweep of the store needs the files of a trial that would go."""
        needed = NeededWeights(self.store, self.history)
        self._remark_on_unreadable(needed.unreadable)
        for needing_sweep, sweep, trial_id in needed.needs():
            if trial_id in self.store.files.folders(f"{sweep}/trials"):
                raise SpecError(
                    f"The sweep {needing_sweep} needs the weights of trial {trial_id} of {sweep}. "
                    "Delete that sweep first, or run it on other weights. Nothing was deleted."
                )

    @property
    def items(self) -> list[str]:
        """The lines that say what would be deleted."""
        winner = latest_winner(self.store, self.history) if self.history.runs else None
        trial_count = format_count(len(self.history.trials), "trial")
        sweep_item = f"{self.store.address}: {trial_count}, {format_bytes(self.store.size())}"
        if winner:
            sweep_item += f", with its winner {winner}"
        archive_items = [
            f"{archive.address}: its replaced stale trials, {format_bytes(archive.size())}"
            for archive in self._archives
        ]
        rung_items = [
            f"{rung.store.address}: {format_count(len(rung.history.trials), 'trial')} of its proxy"
            for rung in self._rungs
        ]
        return [sweep_item, *rung_items, *archive_items, *self._tracker_items("its runs")]

    def carry_out(self) -> str:
        """Delete the sweep, from the trackers first, and return a summary."""
        store = self.store
        parts = [store, *self._archives, *(rung.store for rung in self._rungs)]
        size = store.size([part.name for part in parts])
        self._refuse_if_running()
        claim = Claim(store.files, store.claims)
        try:
            history = self._read_history()
            if history.count != self.history.count:
                raise SpecError(f"{store.name} has run meanwhile. Nothing was deleted.")
            if history.runs:
                self._erase_from_trackers(history)
            for rung in self._rungs:
                rung.carry_out()
            for archive in self._archives:  # first, since only the sweep's ledger says that they are its own
                removal.delete_contents(archive)
                removal.delete_folder(archive)
            removal.delete_contents(store)
        finally:
            claim.release()
        foreign_files = removal.delete_folder(store)
        summary = f"Deleted {store.name}, which took {format_bytes(size)}."
        if foreign_files:
            file_count = format_count(len(foreign_files), "file")
            summary += f" {file_count} that no sweep wrote, such as {foreign_files[0]}, stay in its folder."
        return summary

    def _read_history(self) -> History:
        """Return the history. A damaged one counts as empty, unless it is needed to find the runs in the trackers."""
        try:
            return self.store.history()
        except StoreDamaged as error:
            if self.targets:
                raise SpecError(f"{error}\n{STORE_ONLY_HINT}") from None
            return History()

    def _erase_from_trackers(self, history: History) -> None:
        for target in self.targets:
            try:
                erasing.erase(target, self.store, history, self.tracking.experiment or self.store.name)
            except SweepError as error:
                raise SweepError(f"{error}\nThe store is untouched. {STORE_ONLY_HINT}") from None


class WeightsBeyondKeep(_Deletion):
    """The deletion of the weights that lie beyond `checkpoints.keep`. Scores, logs and other outputs stay.

    `results` is read with the spec, so its `records` are the trials inside the space. The deletion is refused if the
    spec seems to lack the overrides that the sweep ran with: if it has no stored trial, or not the latest winner.
    """

    def __init__(self, results: SweepOutcome, tracking: Tracking, store_only: bool) -> None:
        store = results.store
        history = results.history
        super().__init__(store, tracking, store_only)
        self.targets = [target for target in self.targets if target.name == "mlflow"]  # the others hold no weights
        self._record_count = history.count

        inside_ids = {trial.id for trial in results.records}
        winner = latest_winner(store, history)
        if history.trials and not inside_ids:
            raise SpecError(
                f"No stored trial lies inside this space, so all weights would go. Give the overrides that they ran "
                f"with, or the folder: {store.address}"
            )
        if winner and winner not in inside_ids:
            raise SpecError(
                f"Trial {winner} won the latest run, and lies outside this space. Give the spec that it ran with, or "
                f"the folder: {store.address}. If this spec is the one that counts, run it first. Nothing was deleted."
            )
        self._surplus = SurplusWeights(results)
        self._remark_on_unreadable(self._surplus.unreadable)
        self.remarks += [f"The weights that the sweep {name} needs stay." for name in self._surplus.needed_by]

    @property
    def items(self) -> list[str]:
        """The lines that say what would be deleted. There are none if no weights lie beyond `checkpoints.keep`."""
        trials = self._surplus.trials
        if not trials:
            return []
        lines = [self._headline()]
        lines += [_trial_line(trial) for trial in trials[:MAX_LISTED_TRIALS]]
        if len(trials) > MAX_LISTED_TRIALS:
            lines.append(f"  … and {len(trials) - MAX_LISTED_TRIALS:,} more")
        return lines + self._tracker_items("any copies")

    def carry_out(self) -> str:
        """Delete the weights from the store and the archives, let the trackers follow, and return a summary."""
        summary = f"Deleted {self._headline()}."
        self._refuse_if_running()
        if self.store.history().count != self._record_count:
            raise SpecError(f"{self.store.name} has run meanwhile. Nothing was deleted.")
        trials_by_sweep: dict[str, list[TrialSurplus]] = {}
        for trial in self._surplus.trials:
            trials_by_sweep.setdefault(trial.store.name, []).append(trial)
        with contextlib.closing(Journal(self.store)) as journal:
            _delete_weights(journal, trials_by_sweep.pop(self.store.name, []))
            for trials in trials_by_sweep.values():
                with contextlib.closing(Journal(trials[0].store)) as archive_journal:
                    _delete_weights(archive_journal, trials)
            trackers = Trackers(self.tracking, self.store, self.targets)
            trackers.start()
            lagging = trackers.finish(journal.count, patience=PATIENCE_LOCAL, backlog=lambda: math.inf)
            if lagging:
                raise SweepError(f"{summary} {lagging[0].where} keeps its copies until `sweep sync` succeeds.")
        return summary

    def _headline(self) -> str:
        return f"the weights of {self.store.name} beyond checkpoints.keep: {describe_surplus(self._surplus)}"


def _trial_line(trial: TrialSurplus) -> str:
    """Return the line that lists a trial. A replaced stale trial has the id of its successor, and so is marked."""
    line = f"  {trial.record.id}  {format_params(trial.record.params)}"
    return f"{line}  (replaced stale trial, in {trial.store.name})" if trial.kind == "archived" else line


def _delete_weights(journal: Journal, trials: list[TrialSurplus]) -> None:
    """Delete weights from the sweep or the archive that the journal holds."""
    for trial in trials:
        for checkpoint in trial.checkpoints:
            journal.drop(trial.record.id, checkpoint)
    journal.finish()
    for trial in trials:
        for folder in trial.script_saves:
            journal.store.files.delete(folder)
