"""Does the work of `sweep delete`: it works out what would go and what forbids that, and then removes it."""

import contextlib
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from orchestrator.core.errors import SpecError, StoreDamaged, SweepError
from orchestrator.core.formatting import format_bytes, format_count, format_params
from orchestrator.core.history import History
from orchestrator.core.records import Definition
from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.sweep_outcome import SweepOutcome, from_history
from orchestrator.spec.settings import Tracking
from orchestrator.store import removal
from orchestrator.store.claim import Claim
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SCRIPT_CHECKPOINT, SCRIPT_SPARES, SweepStore, sweeps_in
from orchestrator.tracking import erasing
from orchestrator.tracking.targets import written_to
from orchestrator.tracking.tracker import PATIENCE_LOCAL, Trackers

MAX_LISTED_TRIALS = 10
STORE_ONLY_HINT = "With --store-only the trackers are left as they are."


class WeightsReference(NamedTuple):
    """A checkpoint of a trial. A path in a config that names no checkpoint gives an empty name."""

    trial_id: str
    checkpoint: str


class _ScriptSaves(NamedTuple):
    """A folder among a trial's outputs in which its script has saved by itself."""

    trial_id: str
    folder: str


class _Deletion:
    """The base of both kinds of deletion, WholeSweep and OutsideWeights.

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
        self._other_sweeps = [other for other in sweeps_in(store.location) if other.name != store.name]

    def _refuse_if_running(self) -> None:
        if self.store.holder():
            raise SpecError(f"{self.store.name} is running. Pause it first, with `sweep stop`.")

    def _refuse_if_needed(
        self, would_break: Callable[[WeightsReference], bool], remaining_trials: Iterable[Definition] = ()
    ) -> None:
        """Raise SpecError if another trial needs weights that would be deleted.

        A trial needs the weights whose path is in its config. The trials of the store's other sweeps are checked, and
        so are `remaining_trials`, those of this sweep that stay. `would_break` tells whether given weights would go.
        """
        trials_of_this_sweep = ((self.store.name, trial) for trial in remaining_trials)
        for sweep_name, trial in itertools.chain(trials_of_this_sweep, self._trials_of_other_sweeps()):
            for reference in self._references_in(trial):
                if would_break(reference):
                    raise SpecError(
                        f"The sweep {sweep_name} needs the weights of trial {reference.trial_id} of {self.store.name}. "
                        "Delete that sweep first, or run it on other weights. Nothing was deleted."
                    )

    def _references_in(self, trial: Definition) -> list[WeightsReference]:
        """Return the files of this sweep's trials that a trial's config names.

        Only the part of a path from the sweep's name on is matched, since the store may have moved after the trial ran.
        """
        pattern = rf"/{re.escape(self.store.name)}/trials/(\w+)(?:/checkpoints/([\w.-]+))?"
        config_text = _expand_variables(json.dumps(trial.config, ensure_ascii=False))
        return [
            WeightsReference(trial_id=trial_id, checkpoint=checkpoint)
            for trial_id, checkpoint in re.findall(pattern, config_text)
        ]

    def _trials_of_other_sweeps(self) -> Iterator[tuple[str, Definition]]:
        """Yield the trials in the latest search space of each other sweep of the store, with that sweep's name.

        A sweep that cannot be read is skipped, and a sentence about it is added to `remarks`.
        """
        for other in self._other_sweeps:
            try:
                members = other.history().members
            except (StoreDamaged, SpecError):
                self.remarks.append(f"{other.name} cannot be read, so it is unknown whether it needs these weights.")
                continue
            for trial in members:
                yield other.name, trial

    def _tracker_items(self, subject: str) -> list[str]:
        return [f"{subject} in {target.title} at {target.shown}" for target in self.targets]


class WholeSweep(_Deletion):
    """The deletion of a sweep, with its runs in the trackers."""

    def __init__(self, store: SweepStore, tracking: Tracking, store_only: bool) -> None:
        super().__init__(store, tracking, store_only)
        self.history = self._read_history()
        trials_with_files = store.files.folders(f"{store.name}/trials")
        self._refuse_if_needed(lambda reference: reference.trial_id in trials_with_files)
        # Results that were set aside, as by a refresh, lie in sweeps named after this one with a date and time.
        archive_name = re.compile(rf"{re.escape(store.name)}\.\d{{8}}-.*")
        archives = [other.name for other in self._other_sweeps if archive_name.fullmatch(other.name)]
        if archives:
            self.remarks.append(f"What it set aside stays, as sweeps of their own: {', '.join(archives)}")

    @property
    def items(self) -> list[str]:
        """The lines that say what would be deleted."""
        winner = from_history(self.store, self.history).best if self.history.runs else None
        trial_count = format_count(len(self.history.trials), "trial")
        sweep_item = f"{self.store.address}: {trial_count}, {format_bytes(self.store.size())}"
        if winner:
            sweep_item += f", with its winner {winner}"
        return [sweep_item, *self._tracker_items("its runs")]

    def carry_out(self) -> str:
        """Delete the sweep, from the trackers first, and return a summary."""
        store = self.store
        size = store.size()
        self._refuse_if_running()
        claim = Claim(store.files, store.claims)
        try:
            history = self._read_history()
            if history.count != self.history.count:
                raise SpecError(f"{store.name} has run meanwhile. Nothing was deleted.")
            if history.runs:
                self._erase_from_trackers(history)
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


class OutsideWeights(_Deletion):
    """The deletion of the weights of the stored trials that a spec's space leaves out.

    Their scores, logs and other outputs stay. `results` is read with the spec, so its `records` are the trials inside
    the space. The deletion is refused if no stored trial is inside, if another trial needs the weights, or if the
    latest run's winner would lose its weights.
    """

    def __init__(self, results: SweepOutcome, tracking: Tracking, store_only: bool) -> None:
        store = results.store
        history = results.history
        super().__init__(store, tracking, store_only)
        self.targets = [target for target in self.targets if target.name == "mlflow"]  # the others hold no weights
        self._record_count = history.count

        inside_ids = {trial.id for trial in results.records}
        outside = [trial for trial in history.trials.values() if trial.id not in inside_ids]
        self._checkpoints = [
            WeightsReference(trial_id=trial.id, checkpoint=name) for trial in outside for name in trial.checkpoints
        ]
        self._script_saves = [saves for trial in outside for saves in self._script_saves_of(trial)]
        owner_ids = [checkpoint.trial_id for checkpoint in self._checkpoints]
        owner_ids += [saves.trial_id for saves in self._script_saves]
        self._trials = {trial_id: history.trials[trial_id] for trial_id in owner_ids}  # those that lose weights

        if self._trials and not inside_ids:
            raise SpecError(
                f"No stored trial lies inside this space, so all weights would go. Give the overrides that they ran "
                f"with, or the folder: {store.address}"
            )
        self._refuse_if_needed(self._would_break, remaining_trials=results.records)
        winner = from_history(store, history).best
        if winner in self._trials:
            raise SpecError(
                f"Trial {winner} won the latest run, and lies outside this space. Give the spec that it ran with, or "
                f"the folder: {store.address}. If this spec is the one that counts, run it first. Nothing was deleted."
            )

    @property
    def items(self) -> list[str]:
        """The lines that say what would be deleted. There are none if no such trial has weights."""
        if not self._trials:
            return []
        trials = list(self._trials.values())
        lines = [self._headline()]
        lines += [f"  {trial.id}  {format_params(trial.params)}" for trial in trials[:MAX_LISTED_TRIALS]]
        if len(trials) > MAX_LISTED_TRIALS:
            lines.append(f"  … and {len(trials) - MAX_LISTED_TRIALS:,} more")
        return lines + self._tracker_items("any copies")

    def carry_out(self) -> str:
        """Delete the weights from the store, let the trackers follow, and return a summary."""
        summary = f"Deleted {self._headline()}."
        self._refuse_if_running()
        if self.store.history().count != self._record_count:
            raise SpecError(f"{self.store.name} has run meanwhile. Nothing was deleted.")
        with contextlib.closing(Journal(self.store)) as journal:
            for trial_id, checkpoint in self._checkpoints:
                journal.drop(trial_id, checkpoint)
            journal.finish()
            for saves in self._script_saves:
                self.store.files.delete(saves.folder)
            trackers = Trackers(self.tracking, self.store, self.targets)
            trackers.start()
            lagging = trackers.finish(journal.count, patience=PATIENCE_LOCAL, backlog=lambda: math.inf)
            if lagging:
                raise SweepError(f"{summary} {lagging[0].where} keeps its copies until `sweep sync` succeeds.")
        return summary

    def _headline(self) -> str:
        """Return the phrase that says whose weights go, and how much space they take."""
        folders = [self.store.checkpoint(trial_id, checkpoint) for trial_id, checkpoint in self._checkpoints]
        folders += [saves.folder for saves in self._script_saves]
        trial_count = format_count(len(self._trials), "trial")
        size = format_bytes(self.store.size(folders))
        return f"the weights of {trial_count} outside the ranking of {self.store.name}: {size}"

    def _script_saves_of(self, trial: TrialRecord) -> list[_ScriptSaves]:
        """Return the output folders in which a trial's script has saved weights.

        A trial that runs no script gives none, even if its outputs have folders of the same names.
        """
        if not trial.config.get("command"):
            return []
        folders = [self.store.trial_folder(trial.id, "outputs", name) for name in (SCRIPT_CHECKPOINT, SCRIPT_SPARES)]
        return [_ScriptSaves(trial_id=trial.id, folder=folder) for folder in folders if self.store.files.list(folder)]

    def _would_break(self, reference: WeightsReference) -> bool:
        """Tell whether a reference names a checkpoint that goes, or any other path in a trial that loses weights."""
        if reference.checkpoint:
            return reference in self._checkpoints
        return reference.trial_id in self._trials


def _expand_variables(text: str) -> str:
    """Replace each `${env:NAME}` by its value in this process, since the ledger stores only the reference."""
    return re.sub(r"\$\{(?:oc\.)?env:\s*(\w+)[^}]*\}", lambda match: os.environ.get(match[1], match[0]), text)
